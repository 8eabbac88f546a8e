"""Shapes for classes with named fields. Each is stored as a dict by field name.

Fields are matched by name, so they can be reordered, and one with a default can be added.
Their shapes are built on first use, which is what lets a class refer to itself.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

from durable_actors.model.values.containers import wrong_tree, wrong_type
from durable_actors.model.values.equality import equal
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.scope import signature_of
from durable_actors.model.values.shape import Memo, Misfit, Shape, WrongType, damaged, deeper
from durable_actors.model.values.wire import kind_of, split_pairs


class Field(NamedTuple):
    shape: Shape
    required: bool


def rejected(cls: type, error: Exception) -> Misfit:
    # The error's own text may quote the value.
    return Misfit(
        f"rebuilding {cls.__name__} raised {type(error).__name__}",
        "Make the class accept the values of its own fields",
    )


def changed(cls: type) -> Misfit:
    return Misfit(
        f"{cls.__name__} would not come back equal when rebuilt from its fields",
        "Keep its state in fields that building it again leaves as they are",
    )


def check_class(value: object, cls: type) -> None:
    if type(value) is cls:
        return
    if issubclass(type(value), cls):
        raise Misfit(
            f"found {type(value).__name__}, a subclass that would come back as {cls.__name__}",
            "Annotate the subclass, or a union of the subclasses",
        )
    raise WrongType(type(value), cls.__name__)


def by_name(tree: Any, expected: str) -> dict[str, Any]:
    """The trees in a stored dict, by their str keys."""
    if type(tree) is dict:
        return tree
    if kind_of(tree) is not dict:
        raise wrong_tree(tree, expected)
    keys, values = split_pairs(tree)
    if len(keys) != len(values):
        raise damaged()
    names = [ANY.load(key, 0, {}) for key in keys]
    if not {str}.issuperset(map(type, names)):
        raise Misfit(f"found a dict with a key that is not a str, expected {expected}")
    return dict(zip(names, values, strict=True))


class Record(Shape):
    #: Whether undeclared fields are kept rather than refused.
    _open = False

    def __init__(self, cls: type, fields: Callable[[], dict[str, Field]]) -> None:
        self.name = cls.__name__
        self._cls: Any = cls
        self._find_fields = fields

    @cached_property
    def _fields(self) -> dict[str, Field]:
        return self._find_fields()

    def _convert(self, parts: dict[str, Any], load: bool, depth: int, memo: Memo) -> dict[str, Any]:
        """Load or dump each field."""
        fields = self._fields
        if parts.keys() != fields.keys():
            self._check_names(parts)
        depth = deeper(depth)
        done = {}
        for name, part in parts.items():
            shape = fields[name].shape if name in fields else ANY
            if type(part) in shape.direct:
                done[name] = part
                continue
            try:
                done[name] = (shape.load if load else shape.dump)(part, depth, memo)
            except Misfit as misfit:
                raise misfit.within(f".{name}" if name in fields else "[<key>]") from None
        return done

    def _check_names(self, parts: dict[str, Any]) -> None:
        for name, field in self._fields.items():
            if field.required and name not in parts:
                raise Misfit(
                    f"the field {name!r} of {self.name} is missing",
                    "Supply it, or give it a default",
                )
        if not {str}.issuperset(map(type, parts)):
            raise Misfit(f"found a dict with a key that is not a str, expected {self.name}")
        if not self._open and not parts.keys() <= self._fields.keys():
            raise Misfit(
                f"found a field that {self.name} does not have (it has "
                f"{', '.join(self._fields) or 'none'})",
                "Leave it out, or put the field back",
            )


class TypedDictShape(Record):
    # Type checkers allow extra keys, through a subtype, and keeping them loses nothing.
    _open = True

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        if type(value) is not dict:
            raise wrong_type(value, [dict], self.name)
        return self._convert(value.copy(), False, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        return self._convert(by_name(tree, self.name), True, depth, memo)


class NamedTupleShape(Record):
    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        check_class(value, self._cls)
        return self._convert(dict(zip(self._fields, value, strict=False)), False, depth, memo)

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        values = self._convert(by_name(tree, self.name), True, depth, memo)
        values = self._cls._field_defaults | values
        # Not the constructor, which a subclass may have given other parameters.
        return tuple.__new__(self._cls, [values[name] for name in self._fields])


class DataclassShape(Record):
    """Calls the constructor, so that `__post_init__` checks plain data and sets up what it
    derives, then puts the stored fields back in case it changed them.

    A constructor that needs more than the fields (an `InitVar`, or one written by hand)
    cannot be called, so such a class only has its fields set.
    """

    def __init__(self, cls: type, fields: Callable[[], dict[str, Field]]) -> None:
        super().__init__(cls, fields)
        self._declared = dataclasses.fields(cls)
        self._init_names = {field.name for field in self._declared if field.init}
        self._constructible = _takes(cls, self._init_names)
        self._runs_code = self._constructible and hasattr(cls, "__post_init__")

    def dump(self, value: Any, depth: int, memo: Memo) -> Any:
        check_class(value, self._cls)
        parts = {name: getattr(value, name) for name in self._fields if hasattr(value, name)}
        tree = self._convert(parts, False, depth, memo)
        if self._runs_code and not equal(self.load(tree, depth, memo), value):
            raise changed(self._cls)
        return tree

    def load(self, tree: Any, depth: int, memo: Memo) -> Any:
        values = self._convert(by_name(tree, self.name), True, depth, memo)
        try:
            if self._constructible:
                value = self._cls(**{n: v for n, v in values.items() if n in self._init_names})
            else:
                value = self._cls.__new__(self._cls)
                values = self._defaults(values) | values
            for name, part in values.items():
                if getattr(value, name, dataclasses.MISSING) is not part:
                    object.__setattr__(value, name, part)
        except Exception as error:
            raise rejected(self._cls, error) from None
        return value

    def _defaults(self, given: dict[str, Any]) -> dict[str, Any]:
        defaults = {}
        for field in self._declared:
            if field.default is not dataclasses.MISSING:
                defaults[field.name] = field.default
            elif field.default_factory is not dataclasses.MISSING and field.name not in given:
                defaults[field.name] = field.default_factory()
        return defaults


def _takes(cls: type, names: set[str]) -> bool:
    """Whether the constructor can be called with just these keywords."""
    try:
        signature_of(cls).bind(**dict.fromkeys(names))
    except TypeError:
        return False
    return True
