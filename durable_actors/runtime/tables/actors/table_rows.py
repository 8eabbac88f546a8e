"""The rows of one actor's `Table` fields."""

from __future__ import annotations

from functools import lru_cache
from typing import Generic, TypeVar

from durable_actors.model.actors.changes import RowChanges
from durable_actors.model.errors import CodecFailed
from durable_actors.model.payloads import encoding
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

_PAGE_BYTES = 1024 * 1024


@lru_cache(maxsize=1024)
def _digest(table: str) -> bytes:
    return keys.digest(table)[:8]


def name_of(number: int, table: str) -> bytes:
    """The name that one of an actor's tables has in the store."""
    return keys.ROWS + number.to_bytes(8) + _digest(table)


class TableRows(Generic[V]):
    __slots__ = ("_ends", "_number", "_pipeline", "_store", "max_value_size")

    def __init__(self, tables: Tables[V], number: int, max_value_size: int = 0) -> None:
        self._store, self._pipeline, self._number = tables.store, tables.pipeline, number
        self.max_value_size = max_value_size
        #: By table and direction, a key before which there is no row. Without it, the reader of a
        #: queue would pass every row that it has deleted since the last fold.
        self._ends: dict[tuple[str, bool], bytes] = {}

    def _name(self, table: str) -> bytes:
        return name_of(self._number, table)

    def _plain(self, data: bytes) -> bytes:
        if self._pipeline.codec is not None and encoding.is_encoded(
            data := self._pipeline.read(data)
        ):
            encoding.plain(self._pipeline.codec, data)  # which says why
            raise CodecFailed("the codec cannot decode a row")
        return data

    def get(self, table: str, key: bytes) -> bytes | None:
        data = self._store.get(self._name(table), key)
        return None if data is None else self._plain(data)

    def page(
        self, table: str, start: bytes | None, reverse: bool, most: int
    ) -> list[tuple[bytes, bytes]]:
        end = self._ends.get((table, reverse))
        is_from_end = start is None or (end is not None and (start > end) == reverse)
        rows, size = list[tuple[bytes, bytes]](), 0
        for key, data in self._store.scan(
            self._name(table), end if is_from_end else start, reverse
        ):
            rows.append((key, self._plain(data)))
            size += len(data)
            if len(rows) == most or (size > _PAGE_BYTES and len(rows) > 1):
                break
        if is_from_end and rows:
            self._ends[table, reverse] = rows[0][0]
        return rows

    # The rest needs a store that can be written.

    def apply(self: TableRows[Store], table: str, changes: RowChanges) -> None:
        name = self._name(table)
        if changes.is_cleared:
            self._store.drop(name)
        for key, data in changes.rows.items():
            self._store.put(name, key, self._pipeline.write(data, self._number))
        written = [key for key, data in changes.rows.items() if data is not None]
        for reverse, outermost in ((False, min), (True, max)):
            if (end := self._ends.get((table, reverse))) is not None:
                self._ends[table, reverse] = outermost([end, *written])

    def drop(self: TableRows[Store], table: str) -> None:
        self._store.drop(self._name(table))
