"""Cuts a sealed value into a manifest and pieces, and joins them again."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterable
from hashlib import blake2b
from struct import Struct

from durable_actors.store.checksums import (
    SEAL_BYTES,
    Bytes,
    damaged,
    is_manifest,
    seal,
    seal_manifest,
)

#: The keys of all pieces begin with the first of these, and come before the second.
NAME, END = b"\0", b"\1"

#: The seal of the whole value, and the number of its pieces.
_MANIFEST = Struct(f">{SEAL_BYTES}sI")
#: LMDB takes the system's page size, up to a limit.
PAGE = min(mmap.PAGESIZE, 32 * 1024)
#: The largest value that needs only one page, after the page's header.
ONE_PAGE = PAGE - 16

Row = tuple[bytes, bytes]


def is_piece(key: Bytes) -> bool:
    return key[:1] == NAME


def prefix_of(key: Bytes) -> bytes:
    """How the keys of a value's pieces begin."""
    return NAME + blake2b(key, digest_size=16).digest()


def cut(key: bytes, sealed: bytes) -> tuple[bytes, list[Row]]:
    """The manifest, which is stored under the key, and the pieces."""
    prefix, size = prefix_of(key), ONE_PAGE - SEAL_BYTES
    pieces = []
    for index, start in enumerate(range(SEAL_BYTES, len(sealed), size)):
        place = prefix + index.to_bytes(4)
        pieces.append((place, seal(place, sealed[start : start + size])))
    return seal_manifest(key, _MANIFEST.pack(sealed[:SEAL_BYTES], len(pieces))), pieces


def count_pieces(key: Bytes, stored: Bytes) -> int:
    """How many pieces belong to what is stored under a key."""
    if len(stored) != SEAL_BYTES + _MANIFEST.size or not is_manifest(key, stored):
        return 0
    return int(_MANIFEST.unpack_from(stored, SEAL_BYTES)[1])


def whole(
    key: Bytes, stored: Bytes, fetch: Callable[[list[bytes]], Iterable[Bytes | None]]
) -> Bytes:
    """The sealed value for what is stored under a key. `fetch` gives the rows with some keys.

    The seal is that of the whole value, so it also tells if a piece is stale or out of place.
    """
    if len(stored) != SEAL_BYTES + _MANIFEST.size or not is_manifest(key, stored):
        return stored
    first, count = _MANIFEST.unpack_from(stored, SEAL_BYTES)
    prefix, parts = prefix_of(key), [first]
    for piece in fetch([prefix + index.to_bytes(4) for index in range(count)]):
        if piece is None:
            raise damaged(key)
        parts.append(piece[SEAL_BYTES:])
    return b"".join(parts)
