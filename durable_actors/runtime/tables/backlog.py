"""An instance's backlog: the unread signals that are in no history.

A signal is stored here once, under its name and number, however many runs pass it on. It leaves in
the commit in which a workflow takes it. Those of one name are taken in order, so the ones that were
set aside are always the oldest that are left.

Signals that come together share a row, which takes less room. The row has the number of its last
signal, and goes when that is taken. Until then, its queue's `first` says which are left. A
store that is short of room cannot wait for that, and rewrites the row.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import (
    NEVER_FITTED,
    SignalRead,
    SignalReceived,
    SignalSetAside,
    SignalWanted,
)
from durable_actors.model.limits import Urgency
from durable_actors.model.payloads.fields import UserText
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.fold import unused_in_pages
from durable_actors.store.pieces.manifests import PAGE
from durable_actors.store.room.accounts import cost_of
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

#: The first byte of a key. The row with an empty key counts all the signals and their bytes.
_QUEUES, _SIGNALS = b"n", b"s"
#: A row of more than a page ends once it has this many signals or bytes, or a little sooner.
_ROW_SIGNALS, _ROW_BYTES = 32, 32 * 1024
#: About what a signal takes besides its value.
_BYTES_EACH = 100
_MOST_TO_DRAIN = 64 * 1024 * 1024
MISSING = "a signal is missing from its backlog"

_encode = msgspec.msgpack.Encoder().encode


class SignalQueue(msgspec.Struct, array_like=True, omit_defaults=True):
    """The accounts of one name."""

    name: str
    #: No signal of this name has a lower number.
    first: int
    count: int = 0
    #: How many of them were set aside, the highest number among those, and the latest reason.
    set_aside: int = 0
    set_aside_up_to: int = 0
    reason: UserText = ""


#: Signals of one name with their numbers, in order.
Numbered = list[tuple[int, SignalReceived]]


_decode_row = msgspec.msgpack.Decoder(Numbered).decode


class Backlog(Generic[V]):
    def __init__(self, tables: Tables[V], number: int) -> None:
        self._store, self._pipeline = tables.store, tables.pipeline
        self._table, self._holder = keys.BACKLOG + number.to_bytes(8), keys.backlog_holder(number)
        #: By name, a line of code, and the number up to which it has set aside all that is left.
        #: Later runs do not give it those again. This is not stored, so changed code gets them.
        self._refused: dict[str, tuple[str, int]] = {}

    def count(self) -> int:
        return int.from_bytes((self._store.get(self._table, b"") or b"")[:8])

    def size(self) -> int:
        return int.from_bytes((self._store.get(self._table, b"") or b"")[8:])

    def has(self, name: str) -> bool:
        return self._queue(name) is not None

    def queues(self) -> Iterator[SignalQueue]:
        read = self._pipeline.reader(SignalQueue)
        return (read(data) for _, data in self._store.scan(self._table, _QUEUES, within=_QUEUES))

    def is_whole(self) -> bool:
        queues = list(self.queues())
        is_counted = self.count() == sum(queue.count for queue in queues)
        return is_counted and all(self._count_rows(queue) == queue.count for queue in queues)

    def _count_rows(self, queue: SignalQueue) -> int:
        key = _key(queue.name, queue.first)
        rows = (
            _decode_row(data) for _, data in self._store.scan(self._table, key, within=key[:-8])
        )
        return sum(number >= queue.first for row in rows for number, _ in row)

    def read(self, wanted: SignalWanted, is_known: bool) -> SignalRead:
        """With `is_known`, the history says that the signal is here."""
        name = wanted.name
        if (queue := self._queue(name)) is not None:
            line, refused = self._refused.get(name, (None, 0))
            first = max(wanted.first, queue.first, refused + 1 if line == wanted.line else 0)
            for number, stored in self._row_from(name, first):
                if first <= number <= wanted.last:
                    signal = self._pipeline.read(stored)
                    expected = NEVER_FITTED if number <= queue.set_aside_up_to else signal.expected
                    return SignalRead(
                        name, number, signal.value, signal.headers, expected, signal.key
                    )
        if is_known:
            raise StoreDamaged(MISSING)
        return SignalRead(name)

    def _row_from(self, name: str, number: int) -> Numbered:
        """The row with the first signal from this number on, as it is stored."""
        key = _key(name, number)
        if (data := self._store.get(self._table, key)) is None:
            _, data = next(self._store.scan(self._table, key, within=key[:-8]), (b"", None))
        return [] if data is None else _decode_row(data)

    def _queue(self, name: str) -> SignalQueue | None:
        data = self._store.get(self._table, _QUEUES + keys.digest(name))
        return None if data is None else self._pipeline.reader(SignalQueue)(data)

    # The rest needs a store that can be written.

    def add(self: Backlog[Store], signals: Numbered) -> None:
        """None that is here already may have a number between two of these."""
        name, first = signals[0][1].name, signals[0][0]
        queue = self._queue(name) or SignalQueue(name, first)
        if first <= queue.set_aside_up_to:
            self._mark_set_aside(queue)
        if first < queue.first:
            self._split(queue, queue.first)  # or those that were taken would be back too
            queue.first = first
        if first <= queue.set_aside_up_to:  # all are tried again, to keep the accounts simple
            queue.set_aside, queue.set_aside_up_to, queue.reason = 0, 0, ""
        if first <= self._refused.get(name, ("", 0))[1]:
            del self._refused[name]
        write, start = self._pipeline.write, 0
        packed = [_encode((number, write(each, self._holder, number))) for number, each in signals]
        while start < len(packed):
            end = _end_of_row(packed, start)
            row = _encode(list(map(msgspec.Raw, packed[start:end])))
            self._store.put(self._table, _key(name, signals[end - 1][0]), row)
            start = end
        self._put_queue(queue, len(signals), sum(size_of(each) for _, each in signals))

    def remove(self: Backlog[Store], name: str, number: int, line: str) -> None:
        queue = self._queue(name)
        assert queue is not None
        if number <= queue.set_aside_up_to:
            queue.set_aside -= 1
        if queue.set_aside:
            self._split(queue, number)
            if self._refused.get(name, (None, 0))[0] == line:
                self._refused[name] = line, number
        else:
            queue.first, queue.set_aside_up_to, queue.reason = number + 1, 0, ""
            self._refused.pop(name, None)
            if self._store.is_short:
                self._trim(name, number)
        self._pipeline.let_go(self._holder, number)
        self._store.put(self._table, _key(name, number), None)
        self._put_queue(queue, change=-1)

    def set_aside(self: Backlog[Store], event: SignalSetAside) -> None:
        queue = self._queue(event.name)
        assert queue is not None
        if event.signal > queue.set_aside_up_to:
            queue.set_aside, queue.set_aside_up_to = queue.set_aside + 1, event.signal
        queue.reason = event.reason
        self._refused[event.name] = event.line, event.signal
        self._put_queue(queue, change=0)

    def _mark_set_aside(self: Backlog[Store], queue: SignalQueue) -> None:
        """Let those signals themselves say so, since the accounts are about to forget it."""
        number = queue.first
        while number <= queue.set_aside_up_to and (row := self._row_from(queue.name, number)):
            for number, signal in row:
                if number <= queue.set_aside_up_to:
                    signal.expected = NEVER_FITTED
            self._store.put(self._table, _key(queue.name, number), _encode(row))
            number += 1

    def _split(self: Backlog[Store], queue: SignalQueue, number: int) -> None:
        """Give each signal that is left in the row of this one a row of its own."""
        row = self._row_from(queue.name, number)
        for each in row if len(row) > 1 else ():
            if each[0] >= queue.first:
                self._store.put(self._table, _key(queue.name, each[0]), _encode([each]))

    def _trim(self: Backlog[Store], name: str, number: int) -> None:
        """Rewrite the row of a signal without those that are taken, if that frees a page."""
        row = self._row_from(name, number)
        left = [each for each in row if each[0] > number]
        if left and sum(size_of(signal) for _, signal in row[: -len(left)]) >= PAGE:
            cost = cost_of(len(data := _encode(left)), 1)
            if self._store.fits(cost + _ROW_BYTES, Urgency.PROGRESS):  # the step itself comes first
                self._store.expect(cost)
                self._store.put(self._table, _key(name, left[-1][0]), data)

    def _put_queue(self: Backlog[Store], queue: SignalQueue, change: int, size: int = 0) -> None:
        queue.count += change
        data = _encode(self._pipeline.write(queue, self._holder)) if queue.count else None
        self._store.put(self._table, _QUEUES + keys.digest(queue.name), data)
        totals = self._store.get(self._table, b"") or b""
        count, before = int.from_bytes(totals[:8]), int.from_bytes(totals[8:])
        if change < 0:  # it counts as one of the average size, which spares reading it
            size = -before // count
        self._store.put(
            self._table, b"", (count + change).to_bytes(8) + (before + size).to_bytes(8)
        )
        count_bytes(self._store, size)


def _end_of_row(signals: list[bytes], start: int) -> int:
    """Of the places where a row may end, the one that makes the best use of its pages."""
    size, best, least = 3, start + 1, 1.0  # with the header of its array
    for end in range(start + 1, len(signals)):
        size += len(signals[end - 1])
        if (waste := (unused := unused_in_pages(size)) / (size + unused)) <= least:
            best, least = end, waste
        if size >= _ROW_BYTES or (end - start >= _ROW_SIGNALS and size > PAGE):
            return best
    return len(signals)


def size_of(signal: SignalReceived) -> int:
    """About what it takes in the store."""
    return len(signal.value) + _BYTES_EACH


def bytes_in_all(store: View) -> int:
    """Roughly, for all the backlogs of a store."""
    return int.from_bytes(store.get(keys.META, b"backlogs") or b"")


def room_to_drain(store: Store, more: int = 0) -> int:
    """Backlogs must leave room for the histories of the runs that will work through them."""
    return min(more + bytes_in_all(store), most_to_drain(store))


def most_to_drain(store: Store) -> int:
    return min(store.space.limit // 4, _MOST_TO_DRAIN)


def count_bytes(store: Store, change: int) -> None:
    store.put(keys.META, b"backlogs", max(bytes_in_all(store) + change, 0).to_bytes(8))


def drop(store: Store, number: int) -> None:
    table = keys.BACKLOG + number.to_bytes(8)
    count_bytes(store, -int.from_bytes((store.get(table, b"") or b"")[8:]))
    store.drop(table)


def _key(name: str, number: int) -> bytes:
    return _SIGNALS + keys.digest(name) + number.to_bytes(8)
