"""The streams of an instance: numbered items, of which retention may delete the oldest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, TypeVar

from durable_actors.model.errors import StoreDamaged
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

#: An item begins with this and the uptime of its publication, except in format 1.
_STAMPED = b"\xc1at:"


class Stream(Generic[V]):
    def __init__(self, tables: Tables[V], number: int, name: str | bytes) -> None:
        """`name` may be given as its digest."""
        self._store, self._pipeline, self._number = tables.store, tables.pipeline, number
        self._table = keys.STREAMS + number.to_bytes(8)
        self._digest = name if isinstance(name, bytes) else keys.digest(name)
        bounds = self._store.get(self._table, self._digest) or b""
        self.length, self.first = int.from_bytes(bounds[:8]), int.from_bytes(bounds[8:])

    def items(self, start: int) -> Iterator[tuple[float, bytes]]:
        """Each with its uptime, which is -1 if it is not known."""
        for offset in range(start, self.length):
            uptime, stored = self._stored(offset)
            yield uptime, self._pipeline.read(stored)

    def oldest(self) -> float | None:
        return self._stored(self.first)[0] if self.first < self.length else None

    def _stored(self, offset: int) -> tuple[float, bytes]:
        if (data := self._store.get(self._table, self._digest + offset.to_bytes(8))) is None:
            raise StoreDamaged("an item of a stream is missing from the store")
        if not data.startswith(_STAMPED):
            return -1, data
        return keys.uptime_in(data[len(_STAMPED) :]), data[len(_STAMPED) + 8 :]

    # The rest needs a store that can be written.

    def append(self: Stream[Store], value: bytes, uptime: float) -> None:
        data = _STAMPED + keys.stamp(uptime) + self._pipeline.write(value, self._number)
        self._store.put(self._table, self._digest + self.length.to_bytes(8), data)
        self.length += 1
        self._put_bounds()

    def delete_oldest(self: Stream[Store]) -> None:
        self._pipeline.let_go_of(self._stored(self.first)[1], self._number)
        self._store.put(self._table, self._digest + self.first.to_bytes(8), None)
        self.first += 1
        self._put_bounds()

    def _put_bounds(self: Stream[Store]) -> None:
        first = self.first.to_bytes(8) if self.first else b""
        self._store.put(self._table, self._digest, self.length.to_bytes(8) + first)


def streams_of(tables: Tables[V], number: int) -> Iterator[bytes]:
    """The digests of their names. Writes and commits may come between two of these."""
    table, start = keys.STREAMS + number.to_bytes(8), b"\0"
    while (row := next(tables.store.scan(table, start), None)) is not None:
        yield row[0][:16]
        start = row[0][:16] + b"\xff"
