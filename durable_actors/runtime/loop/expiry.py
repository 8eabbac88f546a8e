"""Deletes the keys and stream items that have outlived `Retention.keys` or `Retention.streams`.

Each has the uptime of its writing, and a queue has each instance by the oldest of its own. When an
instance's turn comes, a *pass* goes through its rows, a slice in each commit. It does not load the
actor. The next pass is at least a quarter of the lifetime away, so a row is looked at five times
at most, and lasts up to a quarter longer than it must.

A closed instance keeps what it has until it is purged, except for the keys that a line of
replacements shares, since that line may go on for ever.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice
from typing import ClassVar

import msgspec

from durable_actors.model.limits import Urgency
from durable_actors.model.requests import Rejection, Traits
from durable_actors.model.settings import Retention
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.rows import KeptResult
from durable_actors.runtime.tables.streams import Stream, streams_of
from durable_actors.runtime.turn.services import Services

#: Rows looked at in one commit. Their deletion must fit in the room that is kept for purges.
SLICE = 250
#: And this many more for each row that was written since the last slice, so as to keep up.
_PER_NEW_ROW = 6
_PAGE = 50
_AFTER_FAILURE = 0.5

_decode_result = msgspec.msgpack.Decoder(KeptResult).decode


class Expire(msgspec.Struct):
    """The engine's own request. Like a purge, it may use the last room of a full store."""

    traits: ClassVar[Traits] = Traits(urgency=Urgency.PURGING)


class Expiry:
    def __init__(self, services: Services) -> None:
        self._services, self._tables = services, services.tables
        given = {}
        if isinstance(retention := services.settings.retention, Retention):
            given = {keys.KEYS: retention.key_seconds, keys.STREAMS: retention.stream_seconds}
        self._lifetimes = {kind: time for kind, time in given.items() if time is not None}
        self._pass: Iterator[None] | None = None
        self._is_asked = False
        self._not_before = 0.0
        #: As of the last slice, the count of rows written; and as of when `_due` was worked out.
        self._written = self._looked_at = 0
        self._due: float | None = None

    def due(self) -> float:
        """The uptime of the next slice."""
        if self._is_asked or not self._lifetimes:
            return math.inf
        if self._due is None or self._looked_at != self._tables.expiring_rows:
            self._looked_at = self._tables.expiring_rows
            self._due = self._next()[0] if self._pass is None else 0.0
        return max(self._due, self._not_before)

    def ask_if_due(self) -> None:
        """At the beginning of each turn."""
        self._tables.requeued.clear()
        if self._lifetimes and self.due() <= self._services.batch.now.uptime:
            self._is_asked = True
            self._services.ask_self(Expire(), self._on_answer)

    def on_expire(self, request: Expire) -> None:
        new, self._written = self._tables.expiring_rows - self._written, self._tables.expiring_rows
        for _ in range(SLICE + min(_PER_NEW_ROW * new, 40 * SLICE)):
            if self._pass is None:
                due, kind, number = self._next()
                if due > self._services.batch.now.uptime or number in self._tables.requeued:
                    return
                self._pass = self._go_through(kind, number)
            if next(self._pass, True):
                self._pass = None

    def roll_back(self) -> None:
        self._pass = self._due = None

    def _on_answer(self, answer: object) -> None:
        self._is_asked, self._due = False, None
        if isinstance(answer, Rejection):
            self._not_before = self._services.batch.now.uptime + _AFTER_FAILURE

    def _next(self) -> tuple[float, bytes, int]:
        firsts = (
            (since + lifetime, kind, number)
            for kind, lifetime in self._lifetimes.items()
            for since, number in islice(self._tables.expiring(kind), 1)
        )
        return min(firsts, default=(math.inf, b"", 0))

    def _go_through(self, kind: bytes, number: int) -> Iterator[None]:
        """Pauses after each row. The instance may be written to, or purged, meanwhile."""
        tables, lifetime = self._tables, self._lifetimes[kind]
        began, written = self._services.batch.now.uptime, tables.expiring_rows
        delete = self._delete_keys if kind == keys.KEYS else self._delete_items
        oldest = math.inf
        for uptime in delete(number, began - lifetime):
            oldest = min(oldest, uptime)
            yield
        if tables.expiring_rows != written:  # a new row may be behind the place that it has reached
            oldest = min(oldest, began)
        is_left = oldest < math.inf and (
            tables.record(number) is not None or self._is_actors(number)
        )
        tables.move_expiring(
            kind, number, max(oldest, began - 0.75 * lifetime) if is_left else None
        )

    def _delete_keys(self, number: int, up_to: float) -> Iterator[float]:
        """Yields the uptime of each row that stays, and infinity for the others."""
        tables = self._tables
        names = [] if number else [keys.MESSAGE_KEYS]
        if (record := tables.record(number)) is not None:
            own = [keys.KEYS, keys.UPDATES] if record.status.is_open else []
            names += [kind + number.to_bytes(8) for kind in own]
            names += [] if record.legacy is None else [keys.LEGACY + record.legacy.to_bytes(8)]
        for table, key, data in self._rows(names):
            result = _decode_result(data) if table.startswith(keys.UPDATES) else None
            if result and result.ending == "running":  # its end puts it in the queue again
                yield math.inf
                continue
            stamped = result.uptime if result else keys.uptime_in(data) if data else None
            if (uptime := self._or_upgrade(stamped)) <= up_to:
                tables.pipeline.let_go_of(result, number)
                tables.store.put(table, key, None)
            yield math.inf if uptime <= up_to else uptime

    def _rows(self, names: list[bytes]) -> Iterator[tuple[bytes, bytes, bytes]]:
        store = self._tables.store
        for table in names:
            start = b"\0"
            while page := [key for key, _ in islice(store.scan(table, start), _PAGE)]:
                start = page[-1] + b"\0"
                for key in page:
                    if (data := store.get(table, key)) is not None:
                        yield table, key, data

    def _delete_items(self, number: int, up_to: float) -> Iterator[float]:
        tables = self._tables
        for digest in streams_of(tables, number):
            while True:
                record = tables.record(number)
                if not (record.status.is_open if record else self._is_actors(number)):
                    return
                stream = Stream(tables, number, digest)
                if (stamped := stream.oldest()) is None:
                    yield math.inf
                    break
                if (uptime := self._or_upgrade(stamped if stamped >= 0 else None)) > up_to:
                    yield uptime
                    break
                stream.delete_oldest()
                yield math.inf

    def _is_actors(self, number: int) -> bool:
        """Whether it is that of an actor, or 0, under which all actors have their keys."""
        return not number or self._services.actors.address_of(number) is not None

    def _or_upgrade(self, uptime: float | None) -> float:
        """A row of format 1 counts as written when its store was upgraded."""
        if uptime is None:
            uptime = self._tables.upgraded_at()
        return self._services.batch.now.uptime if uptime is None else uptime
