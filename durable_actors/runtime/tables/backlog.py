"""An instance's backlog: the unread signals that are in no history.

A signal is stored here once, under its name and number, however many runs pass it on. It leaves in
the commit in which a workflow takes it. Those of one name are taken in order, so the ones that were
set aside are always the oldest that are left.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import SignalRead, SignalReceived, SignalSetAside, SignalWanted
from durable_actors.model.payloads.fields import UserText
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

#: The first byte of a key. The row with an empty key counts all the signals.
_QUEUES, _SIGNALS = b"n", b"s"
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


class Backlog(Generic[V]):
    def __init__(self, tables: Tables[V], number: int) -> None:
        self._store, self._pipeline = tables.store, tables.pipeline
        self._table, self._holder = keys.BACKLOG + number.to_bytes(8), keys.backlog_holder(number)
        #: By name, a line of code, and the number up to which it has set aside all that is left.
        #: Later runs do not give it those again. This is not stored, so changed code gets them.
        self._refused: dict[str, tuple[str, int]] = {}

    def count(self) -> int:
        return int.from_bytes(self._store.get(self._table, b"") or b"")

    def queues(self) -> Iterator[SignalQueue]:
        read = self._pipeline.reader(SignalQueue)
        return (read(data) for _, data in self._store.scan(self._table, _QUEUES, within=_QUEUES))

    def is_whole(self) -> bool:
        rows = sum(1 for _ in self._store.scan(self._table, _SIGNALS, within=_SIGNALS))
        return rows == self.count() == sum(queue.count for queue in self.queues())

    def signal(self, name: str, number: int) -> SignalReceived | None:
        data = self._store.get(self._table, _key(name, number))
        return None if data is None else self._pipeline.reader(SignalReceived)(data)

    def read(self, wanted: SignalWanted, is_known: bool) -> SignalRead:
        """With `is_known`, the history says that the signal is here."""
        name = wanted.name
        if (queue := self._queue(name)) is not None:
            line, refused = self._refused.get(name, (None, 0))
            first = _key(name, max(wanted.first, queue.first, (line == wanted.line) * refused + 1))
            for key, data in self._store.scan(self._table, first, within=first[:-8]):
                if (number := int.from_bytes(key[-8:])) > wanted.last:
                    break
                signal = self._pipeline.reader(SignalReceived)(data)
                return SignalRead(name, number, signal.value, signal.headers)
        if is_known:
            raise StoreDamaged(MISSING)
        return SignalRead(name)

    def _queue(self, name: str) -> SignalQueue | None:
        data = self._store.get(self._table, _QUEUES + keys.digest(name))
        return None if data is None else self._pipeline.reader(SignalQueue)(data)

    # The rest needs a store that can be written.

    def add(self: Backlog[Store], number: int, signal: SignalReceived) -> None:
        queue = self._queue(signal.name) or SignalQueue(signal.name, number)
        queue.first = min(queue.first, number)
        if number <= queue.set_aside_up_to:  # all are tried again, to keep the accounts simple
            queue.set_aside, queue.set_aside_up_to, queue.reason = 0, 0, ""
        if number <= self._refused.get(signal.name, ("", 0))[1]:
            del self._refused[signal.name]
        stored = self._pipeline.write(signal, self._holder, number)
        self._store.put(self._table, _key(signal.name, number), _encode(stored))
        self._put_queue(queue, change=1)

    def remove(self: Backlog[Store], name: str, number: int, line: str) -> None:
        queue = self._queue(name)
        assert queue is not None
        if number <= queue.set_aside_up_to:
            queue.set_aside -= 1
        if not queue.set_aside:
            queue.first, queue.set_aside_up_to, queue.reason = number + 1, 0, ""
            self._refused.pop(name, None)
        elif self._refused.get(name, (None, 0))[0] == line:
            self._refused[name] = line, number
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

    def _put_queue(self: Backlog[Store], queue: SignalQueue, change: int) -> None:
        queue.count += change
        data = _encode(self._pipeline.write(queue, self._holder)) if queue.count else None
        self._store.put(self._table, _QUEUES + keys.digest(queue.name), data)
        self._store.put(self._table, b"", (self.count() + change).to_bytes(8))


def _key(name: str, number: int) -> bytes:
    return _SIGNALS + keys.digest(name) + number.to_bytes(8)
