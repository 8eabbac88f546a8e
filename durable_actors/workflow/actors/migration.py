"""The state that `migrate` is given, and the stored form of what it gives back.

It works on plain data, which lacks all of an object but its fields, and would have to be validated
to become one again. So an object that it has left alone keeps its stored form, wherever it is put.
So does a numbered member of an enum, whose number may have gone to another since. Any other plain
data must be taken by its class just as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.values import ANY, Walk, check_whole, shape_of, wire
from durable_actors.model.values.plain import Plain, needs_annotation
from durable_actors.model.values.shape import Misfit
from durable_actors.workflow.actors.fields import StateField
from durable_actors.workflow.actors.tables import exactly

_ADVICE = "Have migrate make that object itself"


class _Number(int):
    """The value of an enum's member. Whatever is worked out from it is a plain `int`."""

    tree: Any


class _Returned(Plain):
    """Packs what `migrate` may return: plain data, `_Number`s and objects."""

    def dump_other(self, value: Any, depth: int, walk: Walk) -> Any:
        if isinstance(value, _Number):
            return value.tree
        if needs_annotation(type(value)):
            return shape_of(type(value)).dump_whole(value, depth, Walk())
        return super().dump_other(value, depth, walk)

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return None


_RETURNED = _Returned()


class _Remembering(_Returned):
    """Unpacks objects as plain data, and packs those that have not changed as objects again."""

    def __init__(self) -> None:
        super().__init__()
        self.keeps_objects = True
        #: The number and name of each member of an enum that it has unpacked.
        self.members: set[tuple[int, str]] = set()
        #: By the id of its plain data, each object: that data, its packed form then, and its tree.
        self._objects: dict[int, tuple[object, bytes, Any]] = {}

    def load_other(self, tree: Any, depth: int, walk: Walk) -> Any:
        value = super().load_other(tree, depth, walk)
        if type(value) in (dict, list):
            self._objects[id(value)] = value, _RETURNED.pack(value), tree
        elif type(value) is int and "[" in wire.detail(tree):
            self.members.add((value, wire.detail(tree).partition("[")[0]))
            value = _Number(value)
            value.tree = tree
        return value

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if (known := self._objects.get(id(value))) is not None:
            _, packed, tree = known
            if self.keeps_objects and _RETURNED.pack(value) == packed:
                return tree
            if wire.code_of(tree) == wire.RECORD and (header := wire.read_header(tree[0].data)).own:
                problem = f"a stored {header.name} has {header.own[0]!r}, which plain data lacks"
                raise Misfit(problem, _ADVICE)
        return super().dump(value, depth, walk)


def _members_in(data: bytes) -> set[tuple[int, str]]:
    (reader := _Remembering()).unpack(data)
    return reader.members


class Migration:
    def __init__(self, state: Mapping[str, bytes]) -> None:
        self._state, self._shape = state, _Remembering()
        self.plain = {name: self._shape.unpack(data) for name, data in state.items()}
        self._given = {name: _RETURNED.pack(value) for name, value in self.plain.items()}

    def packed(self, name: str, field: StateField, value: object) -> bytes:
        """The stored form of what `migrate` has given for a field. Raises `BadValue`."""
        shape, label = field.shape, field.label
        with contextlib.suppress(BadValue):
            if _RETURNED.pack(value) == self._given.get(name):
                exactly(shape, self._state[name], label)
                return self._state[name]
        with contextlib.suppress(BadValue):
            return shape.pack(value, label)
        mixed = self._pack(value, label, keeps_objects=True)
        try:
            made = shape.unpack(mixed, label, Walk(is_first=True, is_own=True))
        except BadValue:  # the class of an object has changed
            plain = self._pack(value, label, keeps_objects=False)
            made = shape.unpack(plain, label, Walk(is_first=True))
        try:
            check_whole(ANY.unpack(mixed), made, label)
        except BadValue as error:
            raise BadValue(f"{error} Or have migrate make that object itself.") from None
        # A model that validates plain data goes by the number alone.
        now = _members_in(data := shape.pack(made, label))
        for number, member in _members_in(mixed) - now:
            if number in dict(now):
                raise BadValue(f"{label}: the member {member} has another value now. {_ADVICE}.")
        return data

    def _pack(self, value: object, label: str, keeps_objects: bool) -> bytes:
        self._shape.keeps_objects = keeps_objects
        return self._shape.pack(value, label)
