"""The fields of models and of pydantic's dataclasses.

pydantic lets a field hold what its annotation does not describe, and types that only it can read.
So a field is stored in the first of these ways that gives it back: by its annotation, as it is, or
as the JSON that its type parses.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from enum import Enum
from functools import partial
from types import UnionType
from typing import Annotated, Any, get_args, get_origin

from msgspec.msgpack import Ext

from durable_actors.model.values import hooks, wire
from durable_actors.model.values.attributes import Attribute
from durable_actors.model.values.derived import Derived
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.pydantic_types.validation import Parsed, is_model
from durable_actors.model.values.records import (
    Field,
    is_empty_container,
)
from durable_actors.model.values.scope import scope_of
from durable_actors.model.values.shape import LazyShape, Misfit, Shape, Walk


def field_of(cls: Any, info: Any, shape: Shape, shape_of: Callable[[Any], Shape]) -> Field:
    """For the `FieldInfo` of a model or a pydantic dataclass, or for a private attribute."""
    factory, is_constant = info.default_factory, "Undefined" not in type(info.default).__name__
    default = info.get_default if is_constant and not factory else None
    config = hooks.config_of(cls)
    is_parsed = config.get("validate_default")
    if default and hasattr(info, "annotation") and (info.validate_default or is_parsed):
        default = partial(Parsed("", info.rebuild_annotation()).parse, info.default)
    # A private attribute need not have an annotation that says what it holds.
    as_is = ANY if hasattr(info, "annotation") else Attribute(scope_of(cls), shape_of)
    kinds = _kinds(getattr(info, "annotation", None), config.get("use_enum_values", False))
    field = _AnyWay(shape, info, as_is, shape_of, kinds)
    return Field(
        field, not (is_constant or factory), factory if is_empty_container(factory) else default
    )


class _AnyWay(LazyShape):
    """A field. The name in a mark that begins with "~" says in which other way it is stored.

    The mark also has the field's `kinds`, since it excuses the value only from that annotation.
    """

    def __init__(
        self,
        shape: Shape,
        info: Any,
        attribute: Shape,
        shape_of: Callable[[Any], Shape],
        kinds: set[str],
    ) -> None:
        self.name, self.target = shape.name, shape
        self.direct, self.leaves = shape.direct, shape.leaves
        self._kinds, self._detail = kinds, " ".join(sorted(kinds))
        self._others = {
            "~": attribute,
            "~default": LazyShape("", partial(shape_of, type(info.default))),
        }
        if hasattr(info, "rebuild_annotation"):  # a private attribute has no type to parse
            self._others["~parsed"] = Parsed("", info.annotation)
            self._others["~annotated"] = Parsed("", info.rebuild_annotation())

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        try:
            return self.target.dump(value, depth, walk)
        except Misfit:
            for name, shape in self._others.items():
                with contextlib.suppress(Misfit):
                    return wire.named(
                        f"{name}[{self._detail}", shape.dump_whole(value, depth, Walk())
                    )
            raise

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if type(tree) is list and tree and type(tree[0]) is Ext and tree[0].code == wire.NAMED:
            way, _, kinds = str(tree[0].data, "utf-8").partition("[")
            if way in self._others:
                if kinds != self._detail and not self._kinds.issuperset(kinds.split()):
                    return self.target.load(tree[1], depth, walk)
                return self._others[way].load_whole(
                    tree[1], depth, Walk(is_exact=way == "~default")
                )
            if way == wire.WHOLE:
                return Derived()
        return self.target.load(tree, depth, walk)


def _kinds(annotation: Any, has_enum_values: bool) -> set[str]:
    """What an annotation is made of, in words that no renaming changes."""
    origin, args = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Annotated:
        return _kinds(args[0], has_enum_values)
    found = {kind for each in args for kind in _kinds(each, has_enum_values)}
    if origin is UnionType or not isinstance(origin, type):
        return found | _kinds(type(origin), has_enum_values) if isinstance(origin, Enum) else found
    if issubclass(origin, Enum):
        return {"value" if has_enum_values else "enum"}
    is_known = origin.__module__.partition(".")[0] in (*sys.stdlib_module_names, "pydantic")
    return found | {origin.__name__ if is_known and not is_model(origin) else "class"}
