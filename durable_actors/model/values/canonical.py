"""The canonical form of packed values, which only says whether two of them mean the same.

Idempotency keys follow from it, so it has all that could tell an activity one value from another.
It leaves out only the order of sets, dicts and fields, and the fields that were left at their
default. So a class may gain such a field without changing any key. It is never read back.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
from msgspec.msgpack import Ext

from durable_actors.model.values import wire
from durable_actors.model.values.records import Default, RecordShape
from durable_actors.model.values.shape import Shape

encode = msgspec.msgpack.Encoder(order="sorted").encode

_NO_PARTS = wire.ATOMS | {Ext}
#: Comes before a list of objects or dicts that is spelled by column.
_COLUMNS = Ext(wire.TABLE, b"")
_MOST_PLANS = 256
#: The marks of a model's field that is stored as pydantic's JSON, and words in them for its type.
_PARSED = ("~parsed", "~annotated")
_SETS = frozenset({"set", "frozenset", "Set", "MutableSet"})
_ORDERED = frozenset({"list", "tuple", "deque", "Sequence", "MutableSequence", "class"})


class _Plan(NamedTuple):
    """What counts in the objects that have one header."""

    #: The class's name, under a key that no field has.
    label: dict[str, str]
    #: The name and place of each cell, and any default: its encoded form, and its tree.
    cells: list[tuple[str, int, bytes | None, Any]]


class Canonical:
    """Gives the canonical forms of the trees that some shapes make."""

    def __init__(self, shapes: Callable[[], Iterable[Shape]]) -> None:
        self._shapes = shapes
        self._plans: dict[bytes, _Plan] = {}

    def of(self, tree: Any) -> Any:
        if type(tree) in _NO_PARTS:
            return tree
        if type(tree) is dict:
            return {k: v if type(v) in _NO_PARTS else self.of(v) for k, v in tree.items()}
        code = tree[0].code if tree and type(tree[0]) is Ext else 0
        if code == wire.RECORD:
            return self._record(tree)
        if code == wire.DECIMALS or (not code and wire.ATOMS.issuperset(map(type, tree))):
            return tree
        if code == wire.TABLE:
            return self._table(tree[0].data, tree[1:])
        if code == wire.NAMED and wire.class_name(tree) == wire.CHECKED:
            return self.of(tree[1])
        if code == wire.NAMED:
            member = wire.detail(tree).partition("[")[0]
            name, kinds = wire.class_name(tree), set(member.split())
            is_sets = name in _PARSED and kinds & _SETS and not kinds & _ORDERED
            return [name, member, _sorted(tree[1]) if is_sets else self.of(tree[1])]
        if code in (wire.SET, wire.FROZENSET, wire.PAIRS):
            parts = self._each(tree[1:])
            items = zip(parts[::2], parts[1::2], strict=True) if code == wire.PAIRS else parts
            return [tree[0], *sorted(items, key=encode)]
        return self._list(tree)

    def _each(self, trees: list[Any]) -> list[Any]:
        return [each if type(each) in _NO_PARTS else self.of(each) for each in trees]

    def _list(self, tree: list[Any]) -> list[Any]:
        """A list that could be stored compactly is spelled so, whether or not it was."""
        kinds = set(map(type, tree))
        if kinds == {Ext} and all(each.code == wire.DECIMAL for each in tree):
            return [Ext(wire.DECIMALS, b" ".join(each.data for each in tree))]
        if kinds <= _NO_PARTS:
            return tree
        if kinds == {dict} and all(each.keys() == tree[0].keys() for each in tree) and tree[0]:
            columns = {key: self._list([each[key] for each in tree]) for key in tree[0]}
            return [_COLUMNS, len(tree), columns]
        if all(wire.code_of(each) == wire.RECORD for each in tree):
            plans = [self._plan(each[0].data) for each in tree]
            if all(plan == plans[0] for plan in plans):
                cells = zip(*(each[1:] for each in tree), strict=True)
                return self._table(tree[0][0].data, [*map(list, cells)], len(tree))
        return self._each(tree)

    def _record(self, tree: list[Any]) -> dict[str, Any]:
        label, cells = self._plans.get(tree[0].data) or self._plan(tree[0].data)
        kept: dict[str, Any] = label.copy()
        for name, place, default, _ in cells:
            cell = tree[place + 1]
            form = cell if type(cell) in _NO_PARTS else self.of(cell)
            if default is None or encode(form) != default:
                kept[name] = form
        return kept

    def _table(self, header: bytes, columns: list[Any], length: int = 0) -> list[Any]:
        label, cells = self._plans.get(header) or self._plan(header)
        kept: dict[str, Any] = label.copy()
        length = length or _length(columns[0])
        for name, place, default, tree in cells:
            form = self.of(columns[place])
            if default is None or encode(form) != encode(self._list([tree] * length)):
                kept[name] = form
        return [_COLUMNS, length, kept]

    def _plan(self, data: bytes) -> _Plan:
        if (plan := self._plans.get(data)) is not None:
            return plan
        header = wire.read_header(data)
        known = self._defaults.get(header.name.partition("[")[0], {})
        plan = _Plan({"": header.name} if header.name else {}, [])
        for place, name in enumerate(header.fields + header.hidden):
            default = known.get(name)
            # An activity can see which of a model's fields were set.
            if default is None or (default.is_tracked and name not in header.unset):
                plan.cells.append((name, place, None, None))
            else:
                plan.cells.append((name, place, encode(self.of(default.tree)), default.tree))
        if len(self._plans) < _MOST_PLANS:
            self._plans[data] = plan
        return plan

    @cached_property
    def _defaults(self) -> dict[str, dict[str, Default | None]]:
        """By the name of a class and of its field. Namesakes that disagree have none."""
        found: dict[str, dict[str, Default | None]] = {}
        pending = list(self._shapes())
        seen = set(pending)
        for shape in pending:  # which grows
            if isinstance(shape, RecordShape):
                known = found.setdefault(shape.name.partition("[")[0], {})
                for name, default in shape.defaults().items():
                    known[name] = default if known.get(name, default) == default else None
            new = [part for part in shape.outline()[1] if part not in seen]
            seen.update(new)
            pending += new
        return found


def _sorted(tree: Any) -> Any:
    """For what pydantic has made of sets: lists, in an order that differs between processes."""
    if type(tree) is dict:
        return {key: _sorted(part) for key, part in tree.items()}
    return sorted(map(_sorted, wire.rows(tree)), key=encode) if type(tree) is list else tree


def _length(column: list[Any]) -> int:
    code = wire.code_of(column)
    if code == wire.DECIMALS:
        return len(column[0].data.split())
    return _length(column[1]) if code == wire.TABLE else len(column)
