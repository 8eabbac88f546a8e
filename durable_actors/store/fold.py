"""Moves a layer from the journal into the sorted data, a slice at a time.

Every write here can be repeated. If the process dies part-way, the journal still holds the
whole layer, it hides whatever was written so far, and the next fold writes that again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import lmdb
import msgspec

from durable_actors.store.checksums import seal
from durable_actors.store.layer import Layer

#: A log is cut into chunks of about this size, so that it can be read piece by piece.
_CHUNK_BYTES = 128 * 1024
_SLICE_WRITES = 1_000
_SLICE_BYTES = 2 * 1024 * 1024

Write = tuple[bytes, bytes | None]


class Fold:
    def __init__(self, layer: Layer, last_record: int) -> None:
        self.layer = layer
        self.last_record = last_record
        self._to_drop = sorted(layer.dropped)
        self._writes = _writes(layer)
        self._slice: list[Write] = []

    def write_slice(self, txn: lmdb.Transaction[bytes], data: Any, journal: Any) -> bool:
        """Write the current slice, and return whether the fold is then complete."""
        if self._to_drop:
            cursor = txn.cursor(data)
            for name in self._to_drop[:_SLICE_WRITES]:
                cursor.set_range(name)
                while cursor.key().startswith(name):
                    cursor.delete()
            return False
        if writes := self._slice or self._next_slice():
            for key, value in writes:
                if value is None:
                    txn.delete(key, db=data)
            txn.cursor(data).putmulti([write for write in writes if write[1] is not None])  # type: ignore[misc]
            return False
        # The journal is trimmed in one go: a part of it would hide newer data beneath.
        cursor, last = txn.cursor(journal), self.last_record.to_bytes(8)
        while cursor.first() and cursor.key() <= last:
            cursor.delete()
        return True

    def advance(self) -> None:
        """Move on, once the current slice is committed."""
        del self._to_drop[:_SLICE_WRITES]
        self._slice = []

    def _next_slice(self) -> list[Write]:
        size = 0
        for write in self._writes:
            self._slice.append(write)
            size += len(write[1] or b"")
            if size >= _SLICE_BYTES or len(self._slice) >= _SLICE_WRITES:
                break
        return self._slice


def _writes(layer: Layer) -> Iterator[Write]:
    for name, rows in sorted(layer.rows.items()):
        for key in sorted(rows):
            value = rows[key]
            yield name + key, None if value is None else seal(name + key, value)
    for name in sorted(layer.logs):
        stretch = layer.logs[name]
        start = size = 0
        for end, entry in enumerate(stretch.entries, 1):
            size += len(entry)
            if size >= _CHUNK_BYTES or end == len(stretch.entries):
                key = name + (stretch.first + start).to_bytes(8)
                yield key, seal(key, msgspec.msgpack.encode(stretch.entries[start:end]))
                start, size = end, 0
