"""The state that `migrate` is given, and the stored form of what it gives back.

It works on plain data, which lacks all of an object but its fields, and would have to be validated
to become one again. So an object that it has left alone keeps its stored form, wherever it is put.
Any other plain data must be taken by its class just as it is.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.values import ANY, Walk, check_whole, shape_of
from durable_actors.model.values.plain import Plain, needs_annotation
from durable_actors.workflow.actors.fields import StateField
from durable_actors.workflow.actors.tables import exactly


class _Remembering(Plain):
    """Unpacks objects as plain data, and packs those that have not changed as objects again."""

    def __init__(self) -> None:
        super().__init__()
        #: By the id of its plain data, each object: that data, its packed form then, and its tree.
        self._objects: dict[int, tuple[object, bytes, Any]] = {}

    def load_other(self, tree: Any, depth: int, walk: Walk) -> Any:
        value = super().load_other(tree, depth, walk)
        if type(value) in (dict, list):
            self._objects[id(value)] = value, ANY.pack(value), tree
        return value

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if (known := self._objects.get(id(value))) is not None:
            with contextlib.suppress(BadValue):  # it may have been given an object to hold
                if ANY.pack(value) == known[1]:
                    return known[2]
        return super().dump(value, depth, walk)

    def dump_other(self, value: Any, depth: int, walk: Walk) -> Any:
        if needs_annotation(type(value)):
            return shape_of(type(value)).dump_whole(value, depth, Walk())
        return super().dump_other(value, depth, walk)

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return None


class Migration:
    def __init__(self, state: Mapping[str, bytes]) -> None:
        self._state, self._shape = state, _Remembering()
        self.plain = {name: self._shape.unpack(data) for name, data in state.items()}

    def packed(self, name: str, field: StateField, value: object) -> bytes:
        """The stored form of what `migrate` has given for a field. Raises `BadValue`."""
        stored, shape, label = self._state.get(name), field.shape, field.label
        with contextlib.suppress(BadValue):
            if stored is not None and ANY.pack(ANY.unpack(stored)) == ANY.pack(value):
                exactly(shape, stored, label)
                return stored
        with contextlib.suppress(BadValue):
            return shape.pack(value, label)
        plain = ANY.unpack(mixed := self._shape.pack(value, label))
        try:
            made = shape.unpack(mixed, label, Walk(is_first=True, is_own=True))
        except BadValue:  # the class of an object has changed
            made = shape.unpack(ANY.pack(plain), label, Walk(is_first=True))
        try:
            check_whole(plain, made, label)
        except BadValue as error:
            raise BadValue(f"{error} Or have migrate make that object itself.") from None
        return shape.pack(made, label)
