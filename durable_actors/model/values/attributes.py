"""Attributes that are not fields, and the containers of `collections`, which they often are."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from durable_actors.model.values import wire
from durable_actors.model.values.containers import Items, Pairs, wrong_type
from durable_actors.model.values.plain import Plain, needs_annotation
from durable_actors.model.values.scope import Scope
from durable_actors.model.values.shape import Misfit, Shape, Walk

COLLECTIONS = (deque, OrderedDict, defaultdict, Counter)
_FACTORIES = {each.__name__: each for each in (list, dict, set, int, float, str, Decimal)}


class Collection(Shape):
    """One of `COLLECTIONS`. Its mark has its `maxlen` or the name of its `default_factory`."""

    def __init__(self, cls: Any, key: Shape, value: Shape) -> None:
        self.name, self._cls, self._base = cls.__name__, cls, list if cls is deque else dict
        self._plain = (
            Items(self.name, frozenset({list}), key)
            if cls is deque
            else Pairs(self.name, key, value)
        )

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if type(value) is not self._cls:
            raise wrong_type(value, [self._cls], self.name)
        if (factory := getattr(value, "default_factory", None)) not in (None, *_FACTORIES.values()):
            raise Misfit(
                "the factory of a defaultdict cannot be stored",
                f"Use one of {', '.join(_FACTORIES)}",
            )
        detail = factory.__name__ if factory else getattr(value, "maxlen", None)
        name = self.name if detail is None else f"{self.name}[{detail}"
        return wire.named(name, self._plain.dump(self._base(value), depth, walk))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if wire.kind_of(tree) is self._base and not walk.is_exact and self._cls is not defaultdict:
            walk.has_validated = True
            return self._cls(self._plain.load(tree, depth, walk))
        if wire.class_name(tree) != self.name:
            raise self.wrong_tree(tree)
        items, detail = self._plain.load(tree[1], depth, walk), wire.detail(tree)
        if self._cls is defaultdict:
            return defaultdict(_FACTORIES.get(detail), items)
        return deque(items, int(detail)) if detail else self._cls(items)

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return self.name, [self._plain]


class Attribute(Plain):
    """It has no annotation, so a class in it is found by its name in its owner's module."""

    def __init__(self, scope: Scope, shape_of: Callable[[Any], Shape]) -> None:
        super().__init__()
        self._scope, self._shape_of = scope, shape_of
        self._collections = {each.__name__: Collection(each, self, self) for each in COLLECTIONS}

    def _find(self, name: str) -> Shape | None:
        cls = self._scope.local.get(name) or self._scope.module.get(name)
        if name not in self._collections and isinstance(cls, type) and needs_annotation(cls):
            return self._shape_of(cls)
        return self._collections.get(name)

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if walk.links and id(value) in walk.links:
            return wire.named(wire.LINKED, list(walk.links[id(value)]))
        return super().dump(value, depth, walk)

    def dump_other(self, value: Any, depth: int, walk: Walk) -> Any:
        shape = self._find(type(value).__name__)
        return (shape.dump if shape else super().dump_other)(value, depth, walk)

    def load_other(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.links and wire.class_name(tree) == wire.LINKED:
            return walk.links(tree[1])
        if (shape := self._find(name := wire.class_name(tree))) is None:
            raise Misfit(f"found {name}, which its owner's module lacks", "Put that name back")
        return shape.load(tree, depth, walk)
