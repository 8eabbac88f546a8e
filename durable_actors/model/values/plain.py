"""Shapes for values that describe themselves, and so need no annotation to come back."""

from __future__ import annotations

import contextlib
from decimal import Decimal
from enum import Enum
from typing import Any

from msgspec.msgpack import Ext

from durable_actors.model.values import leaves, wire
from durable_actors.model.values.containers import SEQUENCES_AND_SETS, Items, Pairs, wrong_type
from durable_actors.model.values.leaves import LEAF_TYPES
from durable_actors.model.values.shape import Misfit, Shape, Unreadable, Walk, type_name
from durable_actors.model.values.wire import ATOMS

BUILT_IN = ATOMS | LEAF_TYPES | SEQUENCES_AND_SETS | {dict}
# What type checkers accept beyond subclasses.
_PROMOTED: dict[type, tuple[type, ...]] = {float: (int,), complex: (int, float)}


class FrozenDict(dict[Any, Any]):
    """A record that was a key or set member, read without its class."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))


def _freeze(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        return FrozenDict(zip(value, map(_freeze, value.values()), strict=True))
    if kind is list or kind is tuple:
        return tuple(map(_freeze, value))
    return frozenset(value) if kind is set else value


def needs_annotation(cls: type) -> bool:
    """Whether it is a dataclass, an enum, a named tuple or a model."""
    marks = ("__dataclass_fields__", "__pydantic_fields_set__", "_field_defaults")
    return issubclass(cls, Enum) or any(hasattr(cls, mark) for mark in marks)


class Plain(Shape):
    """Any built-in value. `advice` is given for one that would need an annotation."""

    name = "Any"
    direct, leaves = ATOMS, LEAF_TYPES

    def __init__(self, advice: str = "Annotate it with its class") -> None:
        self._advice = advice
        key = _Key(self)
        sequence = Items(self.name, frozenset({list, tuple}), self)
        members = Items(self.name, frozenset({set, frozenset}), key)
        self._containers: dict[type, Shape] = {dict: Pairs(self.name, key, self)}
        self._containers |= {list: sequence, tuple: sequence, set: members, frozenset: members}

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if container := self._containers.get(kind := type(value)):
            return container.dump(value, depth, walk)
        if kind in BUILT_IN:
            return value if kind in ATOMS else leaves.dump_leaf(value)
        if kind is FrozenDict:
            return self.dump(dict(value), depth, walk)
        return self.dump_other(value, depth, walk)

    def dump_other(self, value: Any, depth: int, walk: Walk) -> Any:
        kind = type(value)
        if needs_annotation(kind):
            raise Misfit(f"found {kind.__name__}, with no annotation to rebuild it", self._advice)
        if bases := [base for base in kind.__mro__ if base in BUILT_IN]:
            raise wrong_type(value, bases, self.name)
        raise Misfit(
            f"found {kind.__name__}, which cannot be stored",
            "Use built-in types, or an annotated dataclass, enum, named tuple or pydantic model",
        )

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if type(tree) is Ext:
            return leaves.load_leaf(tree)
        if (kind := wire.kind_of(tree)) in self._containers:
            return self._containers[kind].load(tree, depth, walk)
        return tree if kind in ATOMS else self.load_other(tree, depth, walk)

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        if kind is Decimal:
            return leaves.dump_decimals(values)
        return self._containers[dict].dump_table(kind, values, depth, walk)

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        if tree[0].code == wire.DECIMALS:
            return leaves.load_decimals(tree)
        return self._containers[dict].load_table(tree, depth, walk)


class Unannotated(Plain):
    """For an annotation that cannot be resolved. Its reader expects a class, and not plain data."""

    def load_other(self, tree: Any, depth: int, walk: Walk) -> Any:
        found = wire.class_name(tree)
        raise Unreadable(f"found {found}, with no annotation to rebuild it", self._advice)


class _Key(Shape):
    """A plain value that has to be hashable."""

    name = "Hashable"
    direct = ATOMS

    def __init__(self, plain: Plain) -> None:
        self._plain, self.dump = plain, plain.dump  # type: ignore[method-assign]

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        return _freeze(self._plain.load(tree, depth, walk))


ANY: Shape = Plain()
ANY.takes_objects = True
_UNDER_A_BASE = Plain("It is a subclass of what is annotated: annotate its own class")


def pack_raw(data: object) -> bytes:
    """For plain data that a person wrote, which its reader is to validate as such."""
    return wire.encode(wire.named(wire.RAW, wire.decode(ANY.pack(data))))


class InstanceOf(Shape):
    """A built-in value of a given class: `int`, `date`, `os.PathLike` and so on."""

    def __init__(self, cls: type) -> None:
        self.name = type_name(cls)
        self._classes = (cls, *_PROMOTED.get(cls, ()))
        self._kinds = frozenset(kind for kind in BUILT_IN if issubclass(kind, self._classes))
        self.direct, self.leaves = self._kinds & ATOMS, self._kinds & LEAF_TYPES

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) in self.leaves:
            return leaves.dump_leaf(value)
        if type(value) in self._kinds:
            return ANY.dump(value, depth, walk)
        if not issubclass(type(value), self._classes):
            raise wrong_type(value, self._classes, self.name)
        return _UNDER_A_BASE.dump(value, depth, walk)

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if type(tree) is Ext and type(value := leaves.load_leaf(tree)) in self._kinds:
            return value
        if wire.kind_of(tree) in self._kinds:
            return ANY.load(tree, depth, walk)
        if walk.is_raw and float in self._kinds and type(tree) is Ext and tree.code == wire.DECIMAL:
            return float(value)  # it was read exactly for the sake of another member of a union
        if walk.reads_json and self.leaves and type(tree) in (str, int, float):
            with contextlib.suppress(TypeError, ValueError):
                return leaves.from_json(self._classes[0], tree)
        return self.load_other(tree, depth, walk)

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        return kind is Decimal and kind in self._kinds and leaves.dump_decimals(values)

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        is_ours = tree[0].code == wire.DECIMALS and Decimal in self._kinds
        return is_ours and leaves.load_decimals(tree)
