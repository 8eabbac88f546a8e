"""LMDB notices no flipped bit, so every stored value carries checksums of its key and itself."""

from __future__ import annotations

from collections.abc import Callable
from struct import Struct
from zlib import crc32

from durable_actors.model.errors import StoreDamaged

Bytes = bytes | memoryview

_SEAL = Struct(">II")
SEAL_BYTES = _SEAL.size
_INVERTED = 0xFFFFFFFF


def seal(key: bytes, value: bytes) -> bytes:
    of_key = crc32(key)
    return _SEAL.pack(of_key, crc32(value, of_key)) + value


def seal_in_place(key: bytes, buffer: bytearray) -> None:
    """Seal a value that begins after `SEAL_BYTES`, without making a copy of it."""
    with memoryview(buffer) as view:
        of_key = crc32(key)
        _SEAL.pack_into(view, 0, of_key, crc32(view[SEAL_BYTES:], of_key))


def seal_manifest(key: bytes, manifest: bytes) -> bytes:
    """Its second checksum is inverted, so that no value can pass for a manifest."""
    of_key = crc32(key)
    return _SEAL.pack(of_key, crc32(manifest, of_key) ^ _INVERTED) + manifest


def is_manifest(key: Bytes, stored: Bytes) -> bool:
    return seal_manifest(bytes(key), bytes(stored[_SEAL.size :])) == stored


def checksum_of(sealed: Bytes) -> bytes:
    """The one that covers both the key and the value."""
    return bytes(sealed[_SEAL.size // 2 : _SEAL.size])


def has_sound_key(key: Bytes, sealed: Bytes) -> bool:
    """Either checksum vouches for it, so that damage to one does not spread to its neighbours."""
    if len(sealed) < _SEAL.size:
        return False
    first, second = _SEAL.unpack_from(sealed)
    of_key = crc32(key)
    return bool(first == of_key or second ^ crc32(sealed[_SEAL.size :], of_key) in (0, _INVERTED))


def unseal(key: Bytes, sealed: Bytes, join: Callable[[Bytes, Bytes], Bytes] | None = None) -> bytes:
    """`join` gives the sealed value for a manifest. It is asked only if the seal does not match."""
    value, of_key = bytes(sealed[_SEAL.size :]), crc32(key)
    if _SEAL.pack(of_key, crc32(value, of_key)) != sealed[: _SEAL.size]:
        if join is None:
            raise damaged(key)
        return unseal(key, join(key, sealed))
    return value


def damaged(key: Bytes) -> StoreDamaged:
    return StoreDamaged(
        f"the store's record {key[:40].hex()} is damaged; `durable-actors verify` tells more"
    )
