"""Shapes for lists, tuples, sets and dicts, and for the abstract types that cover them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Sequence
from itertools import chain
from typing import Any

import msgspec

from durable_actors.model.values import compiled, copies, wire
from durable_actors.model.values.shape import Misfit, Shape, Walk, WrongType, deeper, type_name

SEQUENCES_AND_SETS: frozenset[type] = frozenset({list, tuple, set, frozenset})
_ONLY_STR = frozenset({str})
_DICTS = compiled.Recipe("s = v", "[*s] != keys", "v = {}")

# Members and keys are values, so a path cannot name them.
_LABELS: dict[type, str] = {set: "[<member>]", frozenset: "[<member>]"}
_KEY, _VALUE = "[<a key itself>]", "[<key>]"


def wrong_type(value: object, kinds: Collection[type], expected: str) -> Misfit:
    """Why `value`, whose exact type is not in `kinds`, is refused."""
    found = type(value)
    for kind in kinds:
        if issubclass(found, kind):
            return Misfit(
                f"found {found.__name__}, a subclass that would come back as {kind.__name__}",
                f"Convert it to {kind.__name__}, or annotate its own class",
            )
        if found is not kind and repr(found) == repr(kind):
            return Misfit(
                f"found an object of another definition of {kind.__name__}",
                "Its module was reloaded, or its cell was run again: make the object again",
            )
    found_name = type_name(found)
    return WrongType(
        f"{found.__module__}.{found_name}" if found_name == expected else found_name, expected
    )


def _hashed(kind: type, items: Any) -> Any:
    try:
        return kind(items)
    except RecursionError:
        raise
    except Exception:
        raise Misfit("a key or set member does not come back hashable") from None


class Items(Shape):
    """Any number of one thing, in one of the containers `kinds`, which is kept."""

    def __init__(self, name: str, kinds: frozenset[type], item: Shape) -> None:
        self.name, self._kinds, self._item = name, kinds, item

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        kind, item = type(value), self._item
        if kind not in self._kinds:
            raise wrong_type(value, self._kinds, self.name)
        if depth >= copies.DEEP and not walk.is_measured:
            copies.check(walk)
        items, depth = list(value), deeper(depth)  # a copy: another thread may be changing it
        if kind is list:
            return item.dump_list(items, depth, walk)
        return wire.join_items(
            kind, item.each(item.dump, items, depth, walk, _LABELS.get(kind, ""))
        )

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        kind, item = wire.kind_of(tree), self._item
        if kind is list and list in self._kinds:
            return item.load_list(tree, deeper(depth), walk)
        if walk.reads_json and kind is list:
            kind = next(each for each in (tuple, set, frozenset) if each in self._kinds)
            value = self.load(wire.join_items(kind, wire.rows(tree)), depth, walk)
            if len(value) < len(wire.rows(tree)) and not walk.is_raw:
                raise Misfit(f"found a list with repeats, expected {self.name}")
            return value
        # A real tuple is no part of a tree: the parser makes them of arrays used as keys.
        if kind not in self._kinds or type(tree) is not list:
            return self.load_other(tree, depth, walk)
        label = _LABELS.get(kind, "")
        return _hashed(kind, item.each(item.load, tree[1:], deeper(depth), walk, label))

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return sorted(kind.__name__ for kind in self._kinds), [self._item]


class FixedTuple(Shape):
    def __init__(self, items: Sequence[Shape]) -> None:
        self.name = f"tuple[{', '.join(item.name for item in items) or '()'}]"
        self._items = items

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is not tuple:
            raise wrong_type(value, [tuple], self.name)
        return wire.join_items(tuple, self._apply("dump", value, depth, walk))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.reads_json and wire.kind_of(tree) is list:
            tree = wire.join_items(tuple, wire.rows(tree))
        if wire.code_of(tree) != wire.TUPLE:
            return self.load_other(tree, depth, walk)
        return tuple(self._apply("load", tree[1:], depth, walk))

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return "tuple", self._items

    def _apply(self, step: str, items: Sequence[Any], depth: int, walk: Walk) -> list[Any]:
        if len(items) != len(self._items):
            raise Misfit(f"found a tuple of length {len(items)}, expected {self.name}")
        return [
            shape.each(getattr(shape, step), [item], deeper(depth), walk, f"[{index}]")[0]
            for index, (shape, item) in enumerate(zip(self._items, items, strict=True))
        ]


class Pairs(Shape):
    """A dict."""

    def __init__(self, name: str, key: Shape, value: Shape) -> None:
        self.name, self._key, self._value = name, key, value
        self._layouts: dict[tuple[str, ...], compiled.Compiled] = {}

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is not dict:
            raise wrong_type(value, [dict], self.name)
        if depth >= copies.DEEP and not walk.is_measured:
            copies.check(walk)
        # A copy, so that keys and values pair up even if another thread writes.
        pairs, key, item, depth = value.copy(), self._key, self._value, deeper(depth)
        if self._has_plain_keys(pairs):
            return self._convert(item.dump, pairs, depth, walk)
        keys = key.each(key.dump, pairs, depth, walk, _KEY)
        return wire.join_pairs(keys, item.each(item.dump, pairs.values(), depth, walk, _VALUE))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        key, item = self._key, self._value
        if type(tree) is dict and self._has_plain_keys(tree):
            return self._convert(item.load, tree.copy(), deeper(depth), walk)
        if wire.kind_of(tree) is not dict:
            return self.load_other(tree, depth, walk)
        keys, values = (tree, tree.values()) if type(tree) is dict else (tree[1::2], tree[2::2])
        read = self._load_json_key if walk.reads_json and type(tree) is dict else key.load
        keys = key.each(read, keys, deeper(depth), walk, _KEY)
        values = item.each(item.load, values, deeper(depth), walk, _VALUE)
        return _hashed(dict, zip(keys, values, strict=True))

    def _load_json_key(self, tree: Any, depth: int, walk: Walk) -> Any:
        """JSON puts a number in quotes if it is a key."""
        try:
            return self._key.load(tree, depth, walk)
        except Misfit:
            with contextlib.suppress(ValueError, TypeError):
                if str(number := msgspec.json.decode(tree, type=int | float)) == tree:
                    return self._key.load(number, depth, walk)
            raise

    def dump_table(self, kind: type, values: list[Any], depth: int, walk: Walk) -> Any:
        if kind is not dict or not self._has_plain_keys(chain.from_iterable(values)):
            return None
        quick = self._layout(tuple(values[0]))
        return quick and quick.dump_table(values, deeper(depth), walk)

    def load_table(self, tree: list[Any], depth: int, walk: Walk) -> Any:
        if tree[0].code != wire.TABLE:
            return None
        if (header := wire.read_header(tree[0].data)).name:
            is_plain = not (header.hidden or header.is_root)
            if walk.is_exact or not (is_plain and walk.may_strip and self._value.takes_objects):
                return None
            walk.stripped = header.name
        quick = str in self._key.direct and self._layout(header.fields)
        return quick and quick.load_table(tree, deeper(depth), walk)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return "dict", [self._key, self._value]

    def _layout(self, keys: tuple[str, ...]) -> compiled.Compiled | None:
        if (quick := self._layouts.get(keys)) is None and len(keys) <= compiled.MOST_COLUMNS:
            if not 0 < len(text := "".join(keys)) <= 1024 or not text.isprintable():
                return None
            if len(self._layouts) > 256:
                self._layouts.clear()
            header, shapes = wire.Header("", keys), [self._value] * len(keys)
            quick = self._layouts[keys] = compiled.functions(_DICTS, header, shapes, keys=[*keys])
        return quick

    def _has_plain_keys(self, keys: Any) -> bool:
        return str in self._key.direct and _ONLY_STR.issuperset(map(type, keys))

    def _convert(self, step: Any, pairs: dict[str, Any], depth: int, walk: Walk) -> Any:
        direct = self._value.direct
        try:
            for key, part in pairs.items():
                if type(part) not in direct:
                    pairs[key] = step(part, depth, walk)
        except Misfit as misfit:
            raise misfit.within(_VALUE) from None
        return pairs
