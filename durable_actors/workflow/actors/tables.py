"""`Table`, a field of an actor that is read and written by the row.

The stored rows stay as they are for as long as a method runs. What it changes is kept here, over
them, until it returns. So is a value that could be changed in place, to be packed again then.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, ItemsView, Iterator, MutableMapping, ValuesView
from typing import Any, NamedTuple, NoReturn, Protocol, TypeVar

from durable_actors.model.actors.changes import RowChanges
from durable_actors.model.errors import BadValue
from durable_actors.model.limits import check_size
from durable_actors.model.values import Shape, Walk, divergence
from durable_actors.model.values.wire import ATOMS
from durable_actors.workflow.actors import row_keys
from durable_actors.workflow.run import BaseRun, Halt

K = TypeVar("K")
V = TypeVar("V")

_FIRST_PAGE, _LARGEST_PAGE = 4, 256
_MISSING: Any = object()


class Rows(Protocol):
    """The stored rows of one actor, which its host gives to a method."""

    #: The limit on a row, and on whatever else a method keeps or answers.
    max_value_size: int

    def get(self, table: str, key: bytes) -> bytes | None: ...

    def page(
        self, table: str, start: bytes | None, reverse: bool, most: int
    ) -> list[tuple[bytes, bytes]]:
        """Rows from the key `start` on, or down. Large ones may come only two at a time."""


class NoRows:
    """For a history that is replayed away from its store."""

    def __init__(self, max_value_size: int) -> None:
        self.max_value_size = max_value_size

    def get(self, *where: object) -> NoReturn:
        raise LookupError("a history does not hold them, so replay it on its store, with check")

    page = get


class TableType(NamedTuple):
    name: str
    #: As "Account.payouts".
    label: str
    keys: Shape
    values: Shape

    def check_key(self, code: bytes) -> None:
        """Raise `BadValue` unless a stored key fits."""
        if type(key := row_keys.decode(code)) not in self.keys.direct:
            self.keys.pack(key, f"a key of {self.label}")


def exactly(shape: Shape, data: bytes, what: str) -> Any:
    """A stored value, which is never validated again and never guessed at."""
    walk = Walk(is_replay=True, is_typed=True, may_strip=False)
    value = shape.unpack(data, what, walk)
    # Plain data that has been given a class since may get a made-up id.
    if walk.has_validated and (path := divergence(value, shape.unpack(data, what))) is not None:
        raise BadValue(
            f"{what}{path}: it differs each time that the stored data is read. Give that field a "
            "constant default, or fill it in with migrate."
        )
    return value


class Table(MutableMapping[K, V]):
    """A mapping in the order of its keys. A method pays only for the rows that it touches.

    Keys are `int`, `str`, `bytes` or tuples of them. Declare one as a field with no default.

    >>> class Gateway(Actor):
    ...     outbox: Table[int, bytes]
    """

    def __init__(self, *state: Any) -> None:
        if len(state) != 4:
            raise TypeError(
                "a Table is only declared, with no default, as in rows: Table[int, str]"
            )
        self._type: TableType = state[0]
        self._run: BaseRun = state[1]
        self._rows: Rows = state[2]
        self._length: int = state[3]
        self._has_stored, self._is_cleared = self._length > 0, False
        #: The stored form of each row that has been written or kept, or None if it had none.
        self._was: dict[bytes, bytes | None] = {}
        #: Their values now. A row that was deleted has none.
        self._values: dict[bytes, Any] = {}
        #: In order, the keys that have a value and no stored row.
        self._added: list[bytes] = []
        #: A key and its stored row, so that `rows[key] += 1` reads the store once.
        self._last_read: tuple[bytes | None, bytes | None] = None, None

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<table {self._type.label} of {self._length:,} rows>"

    def __contains__(self, key: object) -> bool:
        code = self._code(key)
        return code in self._values if code in self._was else self._stored(code) is not None

    def __getitem__(self, key: K) -> V:
        if (code := self._code(key)) in self._was:
            value: V = self._values.get(code, _MISSING)
        else:
            value = _MISSING if (data := self._stored(code)) is None else self._load(code, data)
        if value is _MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: K, value: V) -> None:
        code = self._code(key)
        self._pack(value)  # so that the error has this line
        if code not in self._was:
            self._was[code] = self._stored(code)
            is_new = self._was[code] is None
        else:
            is_new = code not in self._values
        if is_new and self._was[code] is None:
            insort(self._added, code)
        self._values[code] = value
        self._length += is_new

    def __delitem__(self, key: K) -> None:
        if (code := self._code(key)) in self._was:
            if self._values.pop(code, _MISSING) is _MISSING:
                raise KeyError(key)
            if self._was[code] is None:
                del self._added[bisect_left(self._added, code)]
        elif (data := self._stored(code)) is None:
            raise KeyError(key)
        else:
            self._was[code] = data
        self._length -= 1

    def __iter__(self) -> Iterator[K]:
        return (row_keys.decode(code) for code, _ in self._walk(None, None, False))

    def __reversed__(self) -> Iterator[K]:
        return (row_keys.decode(code) for code, _ in self._walk(None, None, True))

    def items(self) -> ItemsView[K, V]:
        return _Items(self)

    def values(self) -> ValuesView[V]:
        return _Values(self)

    def clear(self) -> None:
        """Delete all rows, without reading them."""
        self._is_cleared |= self._has_stored
        self._has_stored, self._length = False, 0
        self._was, self._values, self._added = {}, {}, []

    def scan(
        self,
        start: K | tuple[Any, ...] | None = None,
        stop: K | tuple[Any, ...] | None = None,
        reverse: bool = False,
    ) -> Iterator[tuple[K, V]]:
        """The pairs whose keys are at least `start` and less than `stop`, read as they are needed.

        With `reverse`, the same pairs come last first. A bound may be the beginning of a tuple.
        Rows may be changed meanwhile.
        """
        low, high = (None if key is None else row_keys.encode(key) for key in (start, stop))
        for bound in (start, stop):
            if bound is not None and type(bound) is not tuple:
                self._code(bound)
        return (
            (row_keys.decode(code), self._values[code] if data is None else self._load(code, data))
            for code, data in self._walk(low, high, reverse)
        )

    def _code(self, key: object) -> bytes:
        code = row_keys.encode(key)
        if type(key) not in self._type.keys.direct:
            self._type.keys.pack(key, f"a key of {self._type.label}")
        return code

    def _pack(self, value: object) -> bytes:
        what = f"a row of {self._type.label}"
        return check_size(self._type.values.pack(value, what), self._rows.max_value_size, what)

    def _read(self, read: Callable[..., Any], *arguments: object) -> Any:
        """What is wrong with the store is no error of the method, so it cannot be caught."""
        if self._run.disabled:
            raise Halt
        try:
            return read(self._type.name, *arguments)
        except Exception as error:
            self._run.halt(f"the rows of {self._type.label} cannot be read: {error}")

    def _stored(self, code: bytes) -> bytes | None:
        if not self._has_stored:
            return None
        if self._last_read[0] != code:
            self._last_read = code, self._read(self._rows.get, code)
        return self._last_read[1]

    def _load(self, code: bytes, data: bytes) -> Any:
        try:
            value = exactly(self._type.values, data, f"a row of {self._type.label}")
        except BadValue as error:
            self._run.halt(f"a stored row does not fit its annotation: {error}")
        if type(value) not in ATOMS:
            self._was[code], self._values[code] = data, value
        return value

    def _walk(
        self, low: bytes | None, high: bytes | None, reverse: bool
    ) -> Iterator[tuple[bytes, bytes | None]]:
        """Each key with its stored form, or with None if its value is in `_values`."""
        last = high if reverse else low
        stored, is_first = self._pages(last, reverse), True
        row = next(stored, None)
        while True:
            if reverse:
                at = len(self._added) - 1 if last is None else bisect_left(self._added, last) - 1
            else:
                find = bisect_left if is_first else bisect_right
                at = 0 if last is None else find(self._added, last)
            added = self._added[at] if 0 <= at < len(self._added) else None
            if (
                row is not None
                and self._has_stored
                and (added is None or (row[0] < added) != reverse)
            ):
                (last, data), row = row, next(stored, None)
            elif added is not None:
                last, data = added, None
            else:
                return
            is_first = False
            if (low is not None and last < low) or (
                not reverse and high is not None and last >= high
            ):
                return
            if last != high and (last not in self._was or last in self._values):
                yield last, None if last in self._values else data

    def _pages(self, start: bytes | None, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        size, seen = _FIRST_PAGE, None
        while self._has_stored:
            page = self._read(self._rows.page, start, reverse, size)
            if not (page := [row for row in page if row[0] != seen]):
                return
            yield from page
            start = seen = page[-1][0]
            size = min(2 * size, _LARGEST_PAGE)

    def _changes(self) -> RowChanges | None:
        rows = {}
        for code, was in self._was.items():
            if (data := self._pack(self._values[code]) if code in self._values else None) != was:
                rows[code] = data
        return (
            RowChanges(self._length, rows, self._is_cleared) if rows or self._is_cleared else None
        )


class _Items(ItemsView[K, V]):
    _mapping: Table[K, V]

    def __iter__(self) -> Iterator[tuple[K, V]]:
        return self._mapping.scan()


class _Values(ValuesView[V]):
    _mapping: Table[Any, V]

    def __iter__(self) -> Iterator[V]:
        return (value for _, value in self._mapping.scan())
