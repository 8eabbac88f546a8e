"""Reading a store: layers in memory, newest first, over the folded data in LMDB."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import lmdb

from durable_actors.model.errors import StoreDamaged
from durable_actors.store import folder, head, keys
from durable_actors.store.checksums import Bytes, damaged, has_sound_key, unseal
from durable_actors.store.environment import DAMAGE, Environment
from durable_actors.store.fold import entries_in, sealed_rows
from durable_actors.store.head import Head
from durable_actors.store.inspection import ADVICE
from durable_actors.store.layer import Layer, Stretch, decode_layer
from durable_actors.store.order import KeyOrder
from durable_actors.store.pieces import manifests


class View:
    """Tables of rows, and logs of entries, each known by a name that is no other's prefix."""

    def __init__(self, shared: Environment, version: int) -> None:
        self._shared = shared
        self.format = version
        self._layers: list[Layer] = []
        #: A writer's first layer, with what it has not yet committed.
        self._pending = Layer()
        self._order = KeyOrder()
        self._txn: lmdb.Transaction[memoryview] | None = None
        self._head = Head.read(self._reader().get(head.KEY, db=self._main))

    def _tree(self, name: bytes | None) -> Any:
        return self._shared.tree(name)

    @property
    def _main(self) -> Any:
        return self._tree(None)

    @property
    def _data(self) -> Any:
        return self._tree(b"data")

    @property
    def _journal(self) -> Any:
        return self._tree(b"journal")

    @property
    def _keys(self) -> Any:
        return self._tree(keys.NAME) if self.format > 1 else None

    def _reader(self) -> lmdb.Transaction[memoryview]:
        """What it returns points into the map, and must be copied before the next write."""
        if self._txn is None:
            self._txn = self._shared.begin(buffers=True)
        return self._txn

    def _end_reading(self) -> None:
        if self._txn is not None:
            self._txn.abort()
            self._txn = None

    def _whole(self, key: Bytes, stored: Bytes) -> Bytes:
        return manifests.whole(key, stored, lambda places: map(self._reader().get, places))

    def _read_journal(self) -> tuple[Layer, int]:
        """The journal merged into one layer, and its size."""
        tail, number, size = Layer(), self._head.folded, 0
        for key, stored in self._reader().cursor(self._journal):
            if int.from_bytes(key) <= self._head.folded:
                continue  # a full store trims its journal in steps
            if key != (number + 1).to_bytes(8):
                break
            sealed = self._whole(key, stored)
            tail.absorb(decode_layer(unseal(key, sealed)))
            number, size = number + 1, size + len(sealed)
        if number != self._head.last:
            raise StoreDamaged(f"commit {number + 1} is missing from the store's journal; {ADVICE}")
        return tail, size

    def contents(self) -> Iterator[tuple[bytes, bytes]]:
        """The sealed rows, in order, that folding the journal would leave."""
        tail, _ = self._read_journal()
        return heapq.merge(self._untouched_by(tail), sorted(sealed_rows(tail)))

    def _untouched_by(self, tail: Layer) -> Iterator[tuple[bytes, bytes]]:
        changed = {name + key for name, rows in tail.rows.items() for key in rows}
        # An interrupted fold may have written some of the tail's chunks already.
        changed.update(key for key, _ in sealed_rows(tail))
        txn, lengths = self._reader(), set(map(len, tail.dropped))
        for place, value in txn.cursor():
            key, sealed = bytes(place), bytes(value)
            if not has_sound_key(key, sealed):
                raise damaged(key)
            if manifests.is_piece(key):
                continue
            if key not in changed and not any(key[:length] in tail.dropped for length in lengths):
                if self.format > 1:
                    keys.confirm(key, sealed, txn.get(key, db=self._keys))
                sealed = bytes(self._whole(key, sealed))
                unseal(key, sealed)
                yield key, sealed

    def file_size(self) -> int:
        return (self._shared.path / folder.DATA).stat().st_size

    def get(self, table: bytes, key: bytes) -> bytes | None:
        for layer in self._layers:
            rows = layer.rows.get(table)
            if rows is not None and key in rows:
                return rows[key]
            if table in layer.dropped:
                return None
        try:
            txn, wanted = self._reader(), table + key
            cursor = txn.cursor()
            sealed = cursor.value() if _seek(cursor, wanted) == wanted else None
            if self.format > 1:
                keys.confirm(wanted, sealed, txn.get(wanted, db=self._keys))
            return None if sealed is None else unseal(wanted, sealed, self._whole)
        except DAMAGE:
            raise damaged(table + key) from None

    def scan(
        self, table: bytes, start: bytes | None = None, reverse: bool = False, within: bytes = b""
    ) -> Iterator[tuple[bytes, bytes]]:
        """Rows in key order, from `start` on. Finish reading before the next write.

        It ends at the first key that does not begin with `within`, even that of a deleted row.
        """
        sources, layers = [], []
        for layer in self._layers:
            if rows := layer.rows.get(table):
                layers.append(rows)
                sources.append(self._order.scan(rows, start, reverse, layer is not self._pending))
            if table in layer.dropped:
                break
        else:
            sources.append(self._folded(table, start, reverse))
        previous = None
        for key, value in heapq.merge(*sources, key=itemgetter(0), reverse=reverse):
            if not key.startswith(within):
                return
            for rows in layers:
                if key in rows:
                    value = rows[key]
                    break
            if key != previous and value is not None:
                yield key, value
            previous = key

    def entries(self, log: bytes, start: int = 0) -> Iterator[bytes]:
        """A log's entries from index `start` on. Finish reading before the next write."""
        recent, is_whole = self._stretches(log)
        position = start
        if not is_whole and not (recent and recent[0].first <= start):
            # A fold that is under way may have copied some recent entries already.
            end = recent[0].first if recent else None
            for stretch in self.chunks(log, start):
                if end is not None and stretch.first >= end:
                    break
                yield from _entries_from(log, stretch, position)
                position = max(position, stretch.first + len(stretch.entries))
        for stretch in recent:
            yield from _entries_from(log, stretch, position)
            position = max(position, stretch.first + len(stretch.entries))

    def length(self, log: bytes) -> int:
        recent, is_whole = self._stretches(log)
        if recent or is_whole:
            return recent[-1].first + len(recent[-1].entries) if recent else 0
        for key, chunk in self._folded(log, None, reverse=True):
            return int.from_bytes(key) + len(entries_in(chunk))
        return 0

    def last_entry(self, log: bytes) -> bytes | None:
        recent, is_whole = self._stretches(log)
        if recent or is_whole:
            return recent[-1].entries[-1] if recent else None
        for _, chunk in self._folded(log, None, reverse=True):
            return entries_in(chunk)[-1]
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

    def chunks(self, log: bytes, start: int) -> Iterator[Stretch]:
        """What has been folded of a log, from the chunk that has the entry `start` on."""
        first = start.to_bytes(8)
        if start:
            first = next((key for key, _ in self._folded(log, first, reverse=True)), first)
        for key, chunk in self._folded(log, first, reverse=False):
            yield Stretch(int.from_bytes(key), entries_in(chunk))

    def _folded(
        self, name: bytes, start: bytes | None, reverse: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        bound = name + (start if start is not None else b"\xff" * 300 if reverse else b"")
        try:
            cursor = self._reader().cursor()
            key = _seek(cursor, bound)
            if reverse and key != bound:
                key = _key_at(cursor, cursor.prev() if key else cursor.last())
            escort = None
            if self.format > 1:
                escort = keys.Escort(self._reader().cursor(self._keys), name, bound, reverse)
            while key.startswith(name):
                if escort is not None:
                    escort.passes(key, cursor.value())
                yield key[len(name) :], unseal(key, cursor.value(), self._whole)
                passed, key = key, _key_at(cursor, cursor.prev() if reverse else cursor.next())
                if key and (key >= passed if reverse else key <= passed):
                    raise damaged(key)
            if escort is not None:
                escort.ends()
        except DAMAGE:
            raise damaged(bound) from None


def _seek(cursor: lmdb.Cursor[memoryview], wanted: bytes) -> bytes:
    """Go to the first key from `wanted` on, and return it, or nothing if there is none.

    A row whose key is damaged would pass for one that is absent. But it is still in its place, so
    it is one of the two between which the search ends.
    """
    key = _key_at(cursor, cursor.set_range(wanted))
    if key != wanted:
        before = _key_at(cursor, cursor.prev() if key else cursor.last())
        if before >= wanted or b"" < key < wanted:
            raise damaged(wanted)
        if key:
            cursor.next() if before else cursor.first()
    return key


def _key_at(cursor: lmdb.Cursor[memoryview], is_there: bool) -> bytes:
    if not is_there:
        return b""
    key, sealed = cursor.item()
    if not has_sound_key(key, sealed):
        raise damaged(key)
    return bytes(key)


def _entries_from(log: bytes, stretch: Stretch, position: int) -> list[bytes]:
    if stretch.first > position:
        raise StoreDamaged(f"the store's log {log.hex()} has lost its entry {position}")
    return stretch.entries[position - stretch.first :]
