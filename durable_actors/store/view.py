"""Reading a store: layers in memory, newest first, over the folded data in LMDB."""

from __future__ import annotations

import heapq
import sys
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from operator import itemgetter
from pathlib import Path
from typing import Any

import lmdb
import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.store.checksums import unseal
from durable_actors.store.layer import Layer, Stretch

_decode_layer = msgspec.msgpack.Decoder(Layer).decode
_decode_chunk = msgspec.msgpack.Decoder(list[bytes]).decode


def open_environment(folder: Path, readonly: bool) -> lmdb.Environment:
    try:
        return lmdb.open(
            str(folder),
            # A map costs address space only. It is doubled when it fills.
            map_size=2**34 if sys.maxsize > 2**32 else 2**28,
            max_dbs=2,
            mode=0o700,
            readonly=readonly,
            create=False,
            readahead=False,
            lib_version=0,
        )
    except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
        raise StoreDamaged(f"the store at {folder} cannot be opened: {error}") from None


class View:
    """Tables of rows, and logs of entries, each known by a name that is no other's prefix."""

    def __init__(self, env: lmdb.Environment, data: Any) -> None:
        self._env = env
        self._data = data
        self._layers: list[Layer] = []
        self._txn: lmdb.Transaction[bytes] | None = None

    def _reader(self) -> lmdb.Transaction[bytes]:
        if self._txn is None:
            self._txn = self._env.begin(db=self._data)
        return self._txn

    def _read_journal(self, journal: Any) -> tuple[Layer, int, int]:
        """The journal merged into one layer, its last record's number, and its size."""
        tail, last, size = Layer(), 0, 0
        for key, sealed in self._reader().cursor(journal):
            if last and int.from_bytes(key) != last + 1:
                raise StoreDamaged(f"the store's journal has a gap after record {last}")
            tail.absorb(_decode_layer(unseal(key, sealed)))
            last, size = int.from_bytes(key), size + len(sealed)
        return tail, last, size

    def get(self, table: bytes, key: bytes) -> bytes | None:
        for layer in self._layers:
            rows = layer.rows.get(table)
            if rows is not None and key in rows:
                return rows[key]
            if table in layer.dropped:
                return None
        sealed = self._reader().get(table + key)
        return None if sealed is None else unseal(table + key, sealed)

    def scan(
        self, table: bytes, start: bytes | None = None, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """Rows in key order, from `start` on. Finish reading before the next write."""
        sources = []
        for layer in self._layers:
            if rows := layer.rows.get(table):
                sources.append(_in_order(rows, start, reverse))
            if table in layer.dropped:
                break
        else:
            sources.append(self._folded(table, start, reverse))
        previous = None
        # The merge is stable, so of equal keys the newest layer's comes first.
        for key, value in heapq.merge(*sources, key=itemgetter(0), reverse=reverse):
            if key != previous and value is not None:
                yield key, value
            previous = key

    def entries(self, log: bytes, start: int = 0) -> Iterator[bytes]:
        """A log's entries from index `start` on. Finish reading before the next write."""
        recent, is_whole = self._stretches(log)
        position = start
        if not is_whole:
            # A fold that is under way may have copied some recent entries already.
            end = recent[0].first if recent else None
            for stretch in self._chunks(log, start):
                if end is not None and stretch.first >= end:
                    break
                yield from _entries_from(log, stretch, position)
                position = max(position, stretch.first + len(stretch.entries))
        for stretch in recent:
            yield from _entries_from(log, stretch, position)
            position = max(position, stretch.first + len(stretch.entries))

    def last_entry(self, log: bytes) -> bytes | None:
        recent, is_whole = self._stretches(log)
        if recent or is_whole:
            return recent[-1].entries[-1] if recent else None
        for _, chunk in self._folded(log, None, reverse=True):
            return _decode_chunk(chunk)[-1]
        return None

    def _stretches(self, log: bytes) -> tuple[list[Stretch], bool]:
        """A log's entries in memory, oldest first, and whether they are all that it has."""
        found: list[Stretch] = []
        for layer in self._layers:
            if (stretch := layer.logs.get(log)) is not None:
                found.insert(0, stretch)
            if log in layer.dropped or (stretch is not None and not stretch.first):
                return found, True
        return found, False

    def _chunks(self, log: bytes, start: int) -> Iterator[Stretch]:
        first = start.to_bytes(8)
        if start:
            first = next((key for key, _ in self._folded(log, first, reverse=True)), first)
        for key, chunk in self._folded(log, first, reverse=False):
            yield Stretch(int.from_bytes(key), _decode_chunk(chunk))

    def _folded(
        self, name: bytes, start: bytes | None, reverse: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        cursor = self._reader().cursor()
        if not reverse:
            found = cursor.set_range(name + (start or b""))
        elif not cursor.set_range(bound := name + (b"\xff" * 300 if start is None else start)):
            found = cursor.last()
        else:
            found = cursor.key() == bound or cursor.prev()
        while found and (key := cursor.key()).startswith(name):
            yield key[len(name) :], unseal(key, cursor.value())
            found = cursor.prev() if reverse else cursor.next()


def _in_order(
    rows: dict[bytes, bytes | None], start: bytes | None, reverse: bool
) -> Iterator[tuple[bytes, bytes | None]]:
    keys = sorted(rows)
    if start is not None:
        keys = keys[: bisect_right(keys, start)] if reverse else keys[bisect_left(keys, start) :]
    return ((key, rows[key]) for key in (reversed(keys) if reverse else keys))


def _entries_from(log: bytes, stretch: Stretch, position: int) -> list[bytes]:
    if stretch.first > position:
        raise StoreDamaged(f"the store's log {log.hex()} has lost its entry {position}")
    return stretch.entries[position - stretch.first :]
