"""Shapes for lists, tuples, sets and dicts, and for the abstract types that cover them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from msgspec.msgpack import Ext

from durable_actors.model.values import wire
from durable_actors.model.values.leaves import load_leaf
from durable_actors.model.values.shape import Memo, Misfit, Shape, WrongType, damaged, deeper

SEQUENCES_AND_SETS: frozenset[type] = frozenset({list, tuple, set, frozenset})
_ONLY_STR = frozenset({str})

# Members and keys are values, so a path cannot name them.
_MEMBER, _KEY, _VALUE = "[<member>]", "[<a key itself>]", "[<key>]"


def wrong_type(value: object, kinds: Collection[type], expected: str) -> Misfit:
    """Why `value`, whose exact type is not in `kinds`, is refused."""
    for kind in kinds:
        if issubclass(type(value), kind):
            return Misfit(
                f"found {type(value).__name__}, expected {expected}, and a subclass would "
                f"come back as {kind.__name__}",
                f"Convert it to {kind.__name__}, or annotate its own class if that is a "
                "dataclass, enum, named tuple or pydantic model",
            )
    return WrongType(type(value), expected)


def _each(
    shape: Shape,
    step: Callable[[Any, int, Memo], Any],
    items: Collection[Any],
    depth: int,
    memo: Memo,
    label: str | None,
) -> list[Any]:
    """Apply `step`, the shape's `dump` or `load`, to the items of a container at `depth`."""
    depth = deeper(depth)
    direct = shape.direct
    if direct.issuperset(map(type, items)):
        return list(items)
    done: list[Any] = []
    try:
        # A copy, since another thread may be changing the container.
        for item in tuple(items):
            done.append(item if type(item) in direct else step(item, depth, memo))
    except Misfit as misfit:
        raise misfit.within(label or f"[{len(done)}]") from None
    return done


def _unhashable() -> Misfit:
    return Misfit("a key or set member does not come back hashable")


class Items(Shape):
    """Any number of one thing, in one of the containers `kinds`, which is kept."""

    def __init__(self, name: str, kinds: frozenset[type], item: Shape) -> None:
        self.name = name
        self._kinds = kinds
        self._item = item

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        kind, item = type(value), self._item
        if kind not in self._kinds:
            raise wrong_type(value, self._kinds, self.name)
        label = None if kind is list or kind is tuple else _MEMBER
        return wire.join_items(kind, _each(item, item.dump, value, depth, memo, label))

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        kind, item = wire.kind_of(tree), self._item
        # A real tuple is no part of a tree: the parser makes them of arrays used as keys.
        if kind not in self._kinds or type(tree) is not list:
            raise wrong_tree(tree, self.name)
        label = None if kind is list or kind is tuple else _MEMBER
        items = _each(item, item.load, wire.split_items(kind, tree), depth, memo, label)
        try:
            return items if kind is list else kind(items)
        except RecursionError:
            raise
        except Exception:
            raise _unhashable() from None


class FixedTuple(Shape):
    def __init__(self, items: Sequence[Shape]) -> None:
        self.name = f"tuple[{', '.join(item.name for item in items) or '()'}]"
        self._dumps = [item.dump for item in items]
        self._loads = [item.load for item in items]

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        if type(value) is not tuple:
            raise wrong_type(value, [tuple], self.name)
        return wire.join_items(tuple, self._apply(self._dumps, value, depth, memo))

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        if wire.kind_of(tree) is not tuple or type(tree) is not list:
            raise wrong_tree(tree, self.name)
        return tuple(self._apply(self._loads, wire.split_items(tuple, tree), depth, memo))

    def _apply(
        self, steps: Sequence[Callable[..., Any]], items: Sequence[Any], depth: int, memo: Memo
    ) -> list[Any]:
        if len(items) != len(steps):
            raise Misfit(f"found a tuple of length {len(items)}, expected {self.name}")
        depth = deeper(depth)
        done: list[Any] = []
        try:
            for step, item in zip(steps, items, strict=True):
                done.append(step(item, depth, memo))
        except Misfit as misfit:
            raise misfit.within(f"[{len(done)}]") from None
        return done


class Pairs(Shape):
    """A dict."""

    def __init__(self, name: str, key: Shape, value: Shape) -> None:
        self.name = name
        self._key = key
        self._value = value

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        if type(value) is not dict:
            raise wrong_type(value, [dict], self.name)
        value = value.copy()  # keys and values must pair up even if another thread writes
        if self._is_flat(value, depth):
            return value
        return wire.join_pairs(
            _each(self._key, self._key.dump, value, depth, memo, _KEY),
            _each(self._value, self._value.dump, value.values(), depth, memo, _VALUE),
        )

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        if type(tree) is dict and self._is_flat(tree, depth):
            return tree.copy()
        if wire.kind_of(tree) is not dict:
            raise wrong_tree(tree, self.name)
        keys, values = wire.split_pairs(tree)
        if len(keys) != len(values):
            raise damaged()
        keys = _each(self._key, self._key.load, keys, depth, memo, _KEY)
        values = _each(self._value, self._value.load, values, depth, memo, _VALUE)
        try:
            return dict(zip(keys, values, strict=True))
        except RecursionError:
            raise
        except Exception:
            raise _unhashable() from None

    def _is_flat(self, pairs: dict[Any, Any], depth: int) -> bool:
        """Whether this is the commonest kind of dict, which is its own tree."""
        deeper(depth)
        return (
            str in self._key.direct
            and _ONLY_STR.issuperset(map(type, pairs))
            and self._value.direct.issuperset(map(type, pairs.values()))
        )


def wrong_tree(tree: Any, expected: str) -> Misfit:
    """Name the type that `tree` spells, and the one that was wanted."""
    return WrongType(type(load_leaf(tree)) if type(tree) is Ext else wire.kind_of(tree), expected)
