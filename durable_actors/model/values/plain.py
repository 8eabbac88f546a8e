"""Shapes for values that describe themselves, and so need no annotation to come back."""

from __future__ import annotations

import dataclasses
from enum import Enum
from typing import Any

from msgspec.msgpack import Ext

from durable_actors.model.values.containers import SEQUENCES_AND_SETS, Items, Pairs, wrong_tree
from durable_actors.model.values.leaves import LEAF_TYPES, dump_leaf, load_leaf
from durable_actors.model.values.shape import Memo, Misfit, Shape, WrongType, damaged, type_name
from durable_actors.model.values.wire import ATOMS, kind_of

_BUILT_IN = ATOMS | LEAF_TYPES | SEQUENCES_AND_SETS | {dict}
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


class Plain(Shape):
    """Any built-in value. `advice` is given for one that would need an annotation."""

    name = "Any"
    direct = ATOMS

    def __init__(self, advice: str = "Annotate it with its class") -> None:
        self._advice = advice
        key = _Key(self)
        sequence = Items(self.name, frozenset({list, tuple}), self)
        members = Items(self.name, frozenset({set, frozenset}), key)
        self._containers: dict[type, Shape] = {
            list: sequence,
            tuple: sequence,
            set: members,
            frozenset: members,
            dict: Pairs(self.name, key, self),
        }

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        kind = type(value)
        if kind in ATOMS:
            return value
        if kind in self._containers:
            return self._containers[kind].dump(value, depth, memo)
        if kind in LEAF_TYPES:
            return dump_leaf(value)
        if kind is FrozenDict:
            return self.dump(dict(value), depth, memo)
        return self.dump_other(value, depth, memo)

    def dump_other(self, value: Any, depth: int, memo: Memo) -> Any:
        kind = type(value)
        if (
            dataclasses.is_dataclass(kind)
            or issubclass(kind, Enum)
            or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
            or hasattr(kind, "__pydantic_fields_set__")
        ):
            raise Misfit(f"found {kind.__name__}, with no annotation to rebuild it", self._advice)
        for base in kind.__mro__:
            if base in _BUILT_IN:
                raise Misfit(
                    f"found {kind.__name__}, a subclass that would come back as {base.__name__}",
                    f"Convert it to {base.__name__}",
                )
        raise Misfit(
            f"found {kind.__name__}, which cannot be stored",
            "Use built-in types, or an annotated dataclass, enum, named tuple or pydantic model",
        )

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        kind = kind_of(tree)
        if kind in ATOMS:
            return tree
        if kind in self._containers:
            return self._containers[kind].load(tree, depth, memo)
        if kind is Ext:
            return load_leaf(tree)
        raise damaged()


class _Key(Shape):
    """A plain value that has to be hashable."""

    name = "Hashable"
    direct = ATOMS

    def __init__(self, plain: Plain) -> None:
        self._plain = plain

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        return self._plain.dump(value, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        return _freeze(self._plain.load(tree, depth, memo))


ANY: Shape = Plain()


class Instance(Shape):
    """A built-in value of a given class: `int`, `date`, `os.PathLike` and so on."""

    def __init__(self, cls: type) -> None:
        self.name = type_name(cls)
        self._classes = (cls, *_PROMOTED.get(cls, ()))
        self._kinds = frozenset(kind for kind in _BUILT_IN if issubclass(kind, self._classes))
        self.direct = self._kinds & ATOMS

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        kind = type(value)
        if kind in self._kinds:
            return ANY.dump(value, depth, memo)
        if not issubclass(kind, self._classes):
            raise WrongType(kind, self.name)
        return _UNDER_A_BASE.dump(value, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        if type(tree) is Ext:
            value = load_leaf(tree)
            if type(value) in self._kinds:
                return value
        elif kind_of(tree) in self._kinds:
            return ANY.load(tree, depth, memo)
        raise wrong_tree(tree, self.name)


_UNDER_A_BASE = Plain("It is a subclass of what is annotated: annotate its own class")
