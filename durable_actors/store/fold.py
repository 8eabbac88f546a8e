"""Moves a layer from the journal into the sorted data, a slice at a time.

Every write here can be repeated. If the process dies part-way, the journal still holds the
whole layer, it hides whatever was written so far, and the next fold writes that again. Deletions
come first, since in a full store they make the room for the rest.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

import lmdb
import msgspec

from durable_actors.store import keys
from durable_actors.store.checksums import SEAL_BYTES, seal
from durable_actors.store.layer import Layer
from durable_actors.store.pieces.manifests import ONE_PAGE, PAGE
from durable_actors.store.pieces.writing import FREED_PAGES, Pieces, Room

#: A log is cut into chunks of about this size, so that it can be read piece by piece.
_CHUNK_BYTES = 32 * 1024
#: What a row may take in the two trees besides its value, in pages that are half full.
ROW_BYTES = 120 + 2 * keys.KEY_BYTES
_SLICE_WRITES = 1_000
_SLICE_BYTES = 2 * 1024 * 1024

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[bytes]).decode
#: The first byte of a zlib stream. No array begins with it.
_COMPRESSED = b"\x78"


class _Drop(NamedTuple):
    name: bytes


#: A key alone is a deletion.
Write = _Drop | bytes | tuple[bytes, bytes]


class Fold:
    def __init__(self, layer: Layer, last_record: int, compresses: bool = False) -> None:
        self.layer = layer
        self.last_record = last_record
        self._writes = chain(_deletions(layer), sealed_rows(layer, compresses))
        #: Writes that are not yet committed, and how many of them the last slice did.
        self._ahead: list[Write] = []
        self._done = 0
        self._most = _SLICE_WRITES
        #: How many have been committed.
        self.slices = 0

    @property
    def is_written(self) -> bool:
        """Whether all that is left is to trim the journal."""
        if not self._ahead:
            size = 0
            for write in self._writes:
                self._ahead.append(write)
                size += len(write[-1]) if isinstance(write, tuple) else 0
                if size >= _SLICE_BYTES or len(self._ahead) >= _SLICE_WRITES:
                    break
        return not self._ahead

    def write_slice(
        self, txn: lmdb.Transaction[bytes], data: Any, key_tree: Any, room: Room = Room.AMPLE
    ) -> None:
        pieces, puts = Pieces(txn, data, key_tree, room), []
        self._done, budget = 0, self._most
        for write in self._ahead:
            # A key leaves the second tree first, since it must never be there without its row.
            if isinstance(write, bytes):
                if pieces.exist and not pieces.release(write):
                    break
                txn.delete(write, db=key_tree)
                txn.delete(write, db=data)
            elif isinstance(write, _Drop):
                budget = _drop(txn.cursor(key_tree), write.name, budget)
                budget = _drop(txn.cursor(data), write.name, budget, pieces)
                if not budget:
                    break  # the next slice goes on with it
            # A fold that is done again may have no room for a second copy of a row.
            elif not (pieces.is_cramped and pieces.has(*write)):
                key, sealed = write
                if pieces.exist and not pieces.release(key):
                    break
                puts.append((key, pieces.add(key, sealed)) if len(sealed) > room else write)
            self._done, budget = self._done + 1, budget - 1
            if not budget:
                break
        txn.cursor(data).putmulti(puts)
        keys.note(txn, key_tree, puts)

    def advance(self) -> None:
        """Move on, once the current slice is committed."""
        del self._ahead[: self._done]
        self.slices += 1

    def shrink(self) -> bool:
        """Make slices smaller, since each needs free pages to copy those that it changes."""
        was, self._most = self._most, max(self._most // 4, 1)
        return was > 1


def _drop(
    cursor: lmdb.Cursor[bytes], name: bytes, budget: int, pieces: Pieces | None = None
) -> int:
    """Delete a table's rows from one tree. Returns what is left of the budget."""
    cursor.set_range(name)
    while budget and (key := cursor.key()).startswith(name):
        if pieces is not None and pieces.exist and not pieces.release(key):
            return 0
        cursor.delete()
        budget -= 1
    return budget


def trim(cursor: lmdb.Cursor[bytes], pieces: Pieces, last_record: int) -> None:
    """Delete the journal's folded records, or if the store is cramped, only the first of them.

    The head must say that all are folded, since a part of them would hide newer data beneath it.
    """
    last, freed = last_record.to_bytes(8), 0
    most = FREED_PAGES if pieces.is_cramped else sys.maxsize
    while cursor.first() and cursor.key() <= last:
        if pieces.exist:
            freed += pieces.erase(cursor.key(), most - freed)
        pages = len(cursor.value()) // PAGE + 1 if pieces.is_cramped else 0
        if freed and freed + pages > most:
            return
        cursor.delete()
        freed += pages


def waste(size: int, rows: int) -> int:
    """The most that stays empty in the pages of so many bytes, rows and logs, whole or cut."""
    return min(size, PAGE * rows + PAGE * size // _CHUNK_BYTES)


def unused_in_pages(size: int) -> int:
    """What stays empty if a row of this size has pages of its own."""
    return (ONE_PAGE - SEAL_BYTES - size) % PAGE


def _deletions(layer: Layer) -> Iterator[Write]:
    yield from map(_Drop, sorted(layer.dropped))
    for name, rows in sorted(layer.rows.items()):
        yield from sorted(name + key for key, value in rows.items() if value is None)


def sealed_rows(layer: Layer, compresses: bool = False) -> Iterator[tuple[bytes, bytes]]:
    for name, rows in sorted(layer.rows.items()):
        for key in sorted(rows):
            if (value := rows[key]) is not None:
                yield name + key, seal(name + key, value)
    for name in sorted(layer.logs):
        stretch = layer.logs[name]
        start = size = 0
        for end, entry in enumerate(stretch.entries, 1):
            size += len(entry)
            if size >= _CHUNK_BYTES or end == len(stretch.entries):
                key = name + (stretch.first + start).to_bytes(8)
                chunk = _encode(stretch.entries[start:end])
                yield (
                    key,
                    seal(key, min(chunk, zlib.compress(chunk), key=len) if compresses else chunk),
                )
                start, size = end, 0


def entries_in(chunk: bytes) -> list[bytes]:
    return _decode(zlib.decompress(chunk) if chunk[:1] == _COMPRESSED else chunk)
