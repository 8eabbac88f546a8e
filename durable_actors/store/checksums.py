"""LMDB notices no flipped bit, so every stored value carries checksums of its key and itself."""

from __future__ import annotations

from struct import Struct
from zlib import crc32

from durable_actors.model.errors import StoreDamaged

Bytes = bytes | memoryview

_SEAL = Struct(">II")


def seal(key: bytes, value: bytes) -> bytes:
    of_key = crc32(key)
    return _SEAL.pack(of_key, crc32(value, of_key)) + value


def has_sound_key(key: Bytes, sealed: Bytes) -> bool:
    return len(sealed) >= _SEAL.size and _SEAL.unpack_from(sealed)[0] == crc32(key)


def unseal(key: Bytes, sealed: Bytes) -> bytes:
    value, of_key = bytes(sealed[_SEAL.size :]), crc32(key)
    if _SEAL.pack(of_key, crc32(value, of_key)) != sealed[: _SEAL.size]:
        raise damaged(key)
    return value


def damaged(key: Bytes) -> StoreDamaged:
    return StoreDamaged(
        f"the store's record {key[:40].hex()} is damaged; `durable-actors verify` tells more"
    )
