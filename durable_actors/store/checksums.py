"""LMDB notices no flipped bit, so every stored value carries a checksum of itself and its key."""

from __future__ import annotations

from zlib import crc32

from durable_actors.model.errors import StoreDamaged


def seal(key: bytes, value: bytes) -> bytes:
    return crc32(value, crc32(key)).to_bytes(4) + value


def unseal(key: bytes, sealed: bytes) -> bytes:
    value = sealed[4:]
    if crc32(value, crc32(key)).to_bytes(4) != sealed[:4]:
        raise StoreDamaged(f"the store's record {key.hex()} fails its checksum")
    return value
