"""Pydantic's checks outside a model, such as `PositiveInt` on a parameter. Only input gets them."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Sequence
from datetime import date, datetime
from functools import cached_property
from types import GenericAlias
from typing import Any

from durable_actors.model.values import wire
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.pydantic_types.validation import reported
from durable_actors.model.values.scope import annotation_parts
from durable_actors.model.values.shape import Misfit, Shape, Walk

_CONVERTERS = ("BeforeValidator", "WrapValidator", "PlainValidator")


def stands_for(cls: Any) -> Any:
    """A class such as `FutureDatetime` has no objects of its own. It checks those of another."""
    if not isinstance(cls, type) or not hasattr(cls, "__get_pydantic_core_schema__"):
        return cls
    if any(getattr(cls, name) is not getattr(object, name) for name in ("__init__", "__new__")):
        return cls
    is_stock = cls.__module__.startswith("pydantic.")
    bases = {"Datetime": datetime, "Date": date, "Str": str} if is_stock else {}
    return next((base for end, base in bases.items() if cls.__name__.endswith(end)), Any)


def checked(shape: Shape, annotation: Any) -> Shape | None:
    """`shape` with the checks of an annotation outside a model, such as `PositiveInt`, if any."""
    has_checks = "pydantic" in sys.modules and any(
        map(_is_check, annotation_parts(annotation, True))
    )
    return Checked(shape, annotation) if has_checks else None


class Checked(Shape):
    """Checks input. What it packs has a label that says that it is not input."""

    def __init__(self, shape: Shape, annotation: Any) -> None:
        self.name, self._shape, self._annotation = shape.name, shape, annotation
        self._checks = [part for part in annotation_parts(annotation, False) if _is_check(part)]
        self.converts = any(type(each).__name__ in _CONVERTERS for each in self._checks)

    @cached_property
    def _adapter(self) -> Any:
        """None if only the keys of a typed dict have checks, or pydantic cannot read it."""
        if not self._checks:
            return None
        with contextlib.suppress(Exception):
            adapter = sys.modules["pydantic"].TypeAdapter(
                GenericAlias(tuple, self._annotation), config={"arbitrary_types_allowed": True}
            )
            return adapter if adapter.pydantic_complete else None

    @property
    def unchecked(self) -> Shape:
        return self._shape

    def outline(self) -> tuple[object, Sequence[Shape]]:
        return constraints_of(self._annotation), [self._shape]

    def _check(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python([value])[0] if self._adapter else value
        except sys.modules["pydantic_core"].ValidationError as error:
            misfit = reported(error, self.name, None, [value])
            misfit.path = misfit.path[1:]
            raise misfit from None
        except Exception as error:
            raise Misfit(f"checking it raised {type(error).__name__}") from None

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        return wire.named(wire.CHECKED, self._shape.dump(value, depth, walk))

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        is_input = not (walk.is_typed or walk.is_replay or walk.may_be_old)
        walk.is_checked |= is_input
        try:
            value = self._shape.load(tree, depth, walk)
        except Misfit:
            if not (is_input and self.converts and self._adapter):
                raise
            value = ANY.load(tree, depth, Walk())
        walk.has_validated |= is_input
        return self._check(value) if is_input else value


def constraints_of(*annotations: Any) -> list[str]:
    """Such as a bound or a pattern, in words that are the same in any process."""
    checks = [part for each in annotations for part in annotation_parts(each, False)]
    checks = [
        each for part in filter(_is_check, checks) for each in getattr(part, "metadata", [part])
    ]
    return [re.sub(" at 0x\\w+", "", repr(each)) for each in checks if not hasattr(each, "func")]


def _is_check(part: Any) -> bool:
    if type(part).__module__.startswith(("pydantic.", "annotated_types")):
        # A `Field(...)` may have only a description. A model's class has such a type too.
        return not isinstance(part, type) and bool(getattr(part, "metadata", True))
    return stands_for(part) is not part
