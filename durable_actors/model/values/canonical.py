"""The canonical form of packed values, which only says whether two of them mean the same.

Idempotency keys follow from it, so it has all that could tell an activity one value from another.
It leaves out only the order of sets, dicts and fields, and the fields that were left at their
default. So a class may gain such a field without changing any key. It is never read back.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.msgpack import Ext

from durable_actors.model.values import wire
from durable_actors.model.values.annotations import shape_of
from durable_actors.model.values.equality import attributes_of, is_record, parts_of
from durable_actors.model.values.records import RecordShape

encode = msgspec.msgpack.Encoder(order="sorted").encode

_NO_PARTS = wire.ATOMS | {Ext}
#: Comes before a list of objects or dicts that is spelled by column.
_COLUMNS = Ext(wire.TABLE, b"")
_MOST_PLANS = 256


class _Plan(NamedTuple):
    """What counts in the objects that have one header."""

    #: The class's name, under a key that no field has.
    label: dict[str, str]
    #: The name and place of each cell, and the encoded form of its default if it has one.
    cells: list[tuple[str, int, bytes | None]]


class Canonical:
    """Gives the canonical forms of the trees of one annotation."""

    def __init__(self) -> None:
        self._plans: dict[bytes, _Plan] = {}

    def of(self, tree: Any, values: Callable[[], object]) -> Any:
        """`values` gives what the tree stands for. It is called to find a class that is new."""
        if type(tree) in _NO_PARTS:
            return tree
        if type(tree) is dict:
            return {k: v if type(v) in _NO_PARTS else self.of(v, values) for k, v in tree.items()}
        code = tree[0].code if tree and type(tree[0]) is Ext else 0
        if code == wire.RECORD:
            return self._record(tree, values)
        if code == wire.DECIMALS or (not code and wire.ATOMS.issuperset(map(type, tree))):
            return tree
        if code == wire.TABLE:
            return self._table(tree[0].data, tree[1:], values)
        if code == wire.NAMED:
            member = wire.detail(tree).partition("[")[0]
            return [wire.class_name(tree), member, self.of(tree[1], values)]
        if code in (wire.SET, wire.FROZENSET, wire.PAIRS):
            parts = self._each(tree[1:], values)
            items = zip(parts[::2], parts[1::2], strict=True) if code == wire.PAIRS else parts
            return [tree[0], *sorted(items, key=encode)]
        return self._list(tree, values)

    def _each(self, trees: list[Any], values: Callable[[], object]) -> list[Any]:
        return [each if type(each) in _NO_PARTS else self.of(each, values) for each in trees]

    def _list(self, tree: list[Any], values: Callable[[], object]) -> list[Any]:
        """A list that could be stored compactly is spelled so, whether or not it was."""
        kinds = set(map(type, tree))
        if kinds == {Ext} and all(each.code == wire.DECIMAL for each in tree):
            return [Ext(wire.DECIMALS, b" ".join(each.data for each in tree))]
        if kinds <= _NO_PARTS:
            return tree
        if kinds == {dict} and all(each.keys() == tree[0].keys() for each in tree) and tree[0]:
            columns = {key: self._list([each[key] for each in tree], values) for key in tree[0]}
            return [_COLUMNS, len(tree), columns]
        if all(wire.code_of(each) == wire.RECORD for each in tree):
            plans = [self._plan(each[0].data, values) for each in tree]
            if all(plan == plans[0] for plan in plans):
                cells = zip(*(each[1:] for each in tree), strict=True)
                return self._table(tree[0][0].data, [*map(list, cells)], values, len(tree))
        return self._each(tree, values)

    def _record(self, tree: list[Any], values: Callable[[], object]) -> dict[str, Any]:
        label, cells = self._plans.get(tree[0].data) or self._plan(tree[0].data, values)
        kept: dict[str, Any] = label.copy()
        for name, place, default in cells:
            cell = tree[place + 1]
            form = cell if type(cell) in _NO_PARTS else self.of(cell, values)
            if default is None or encode(form) != default:
                kept[name] = form
        return kept

    def _table(
        self, header: bytes, columns: list[Any], values: Callable[[], object], length: int = 0
    ) -> list[Any]:
        label, cells = self._plans.get(header) or self._plan(header, values)
        kept: dict[str, Any] = label.copy()
        for name, place, default in cells:
            column = columns[place]
            if default is None or any(
                encode(self.of(cell, values)) != default for cell in wire.rows(column)
            ):
                kept[name] = self.of(column, values)
        return [_COLUMNS, length or _length(columns[0]), kept]

    def _plan(self, data: bytes, values: Callable[[], object]) -> _Plan:
        if (plan := self._plans.get(data)) is not None:
            return plan
        header = wire.read_header(data)
        cls = _classes_in(values()).get(header.name) if header.name else None
        defaults = {} if cls is None else self._defaults(cls)
        if hasattr(cls, "__pydantic_fields_set__"):  # which an activity can see too
            defaults = {name: defaults[name] for name in header.unset if name in defaults}
        names = header.fields + header.hidden
        plan = _Plan(
            {"": header.name} if header.name else {},
            [(name, place, defaults.get(name)) for place, name in enumerate(names)],
        )
        if len(self._plans) < _MOST_PLANS:
            self._plans[data] = plan
        return plan

    def _defaults(self, cls: type) -> dict[str, bytes]:
        shape = shape_of(cls)
        found = shape.defaults() if isinstance(shape, RecordShape) else ()
        return {name: encode(self.of(tree, partial(list, [value]))) for name, value, tree in found}


def _length(column: list[Any]) -> int:
    code = wire.code_of(column)
    if code == wire.DECIMALS:
        return len(column[0].data.split())
    return _length(column[1]) if code == wire.TABLE else len(column)


def _classes_in(value: object) -> dict[str, type]:
    """The classes of the objects that `value` holds, by name."""
    found: dict[str, type] = {}
    pending, seen = [value], set()
    while pending:
        each = pending.pop()
        if type(each) not in wire.ATOMS and id(each) not in seen:
            seen.add(id(each))
            if is_record(each) or (isinstance(each, tuple) and hasattr(each, "_fields")):
                found.setdefault(type(each).__name__, type(each))
            pairs = attributes_of(each).items() if is_record(each) else parts_of(each)
            pending += (part for pair in pairs for part in pair)
    return found
