"""Has pydantic validate plain data, and says what it found without quoting any value."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import cached_property
from typing import Any

from durable_actors.model.values import wire
from durable_actors.model.values.containers import wrong_type
from durable_actors.model.values.derived import Deriving
from durable_actors.model.values.equality import alike, attributes_of, equal, is_record
from durable_actors.model.values.plain import ANY
from durable_actors.model.values.shape import Invalid, Misfit, Shape, Walk, misfit_for, refusal

#: In the text of a model's schema, which has those of all that it holds.
_FIELD_NAME = r"'(\w+)': {'type': '(?:model|typed-dict)-field'|(?:name|alias)': '([^']+)'"
_JSON_SCALARS = (str, int, float, bool, type(None))


def is_model(cls: type) -> bool:
    main = sys.modules.get("pydantic.main")
    return main is not None and main.BaseModel in cls.__mro__[1:] and hasattr(cls, "model_validate")


def keys_of(name: str, info: Any) -> list[Any]:
    """Those under which plain data may have a field."""
    alias = getattr(info, "validation_alias", None)
    choices = getattr(alias, "choices", [alias] if alias else [])
    return [name, *(getattr(each, "path", [each])[0] for each in choices)]


class Parsed(Shape):
    """A type such as a URL. With a class, only objects of that are looked at."""

    is_marked = True

    def __init__(self, name: str, annotation: Any, cls: type = object) -> None:
        self.name, self._annotation, self._cls = name, annotation, cls

    @cached_property
    def _adapter(self) -> Any:
        return sys.modules["pydantic"].TypeAdapter(self._annotation)

    def dump(self, value: Any, depth: int, walk: Walk) -> Any:
        if not isinstance(value, self._cls) or isinstance(value, Iterator):
            raise wrong_type(value, [], self.name)
        with contextlib.suppress(Exception):
            plain = self._adapter.dump_python(value, mode="json", round_trip=True, warnings="error")
            tree = wire.named(self.name, ANY.dump(plain, depth, walk))
            if equal(back := self.load(tree, depth, Walk()), value) and alike(back, value):
                return tree
        raise Misfit(f"{type(value).__name__} would not come back equal", "Use a plain type")

    def load(self, tree: Any, depth: int, walk: Walk) -> Any:
        if walk.is_exact and wire.class_name(tree) != self.name:
            raise self.wrong_tree(tree)
        value = self.parse(plain := ANY.load(tree, depth, Walk()))
        if wire.code_of(tree) != wire.NAMED:
            walk.has_validated = True
            if walk.is_typed:
                _check_kept(plain, value)
        return value

    def parse(self, plain: Any) -> Any:
        try:
            return self._adapter.validate_python(plain, strict=False)
        except Exception:
            raise Invalid(f"found {type(plain).__name__} that does not parse as its type") from None


def validated(shape: Deriving, validate: Any, tree: Any, depth: int, walk: Walk) -> Any:
    """What pydantic makes of plain data."""
    plain, fields = ANY.load(tree, depth, Walk()), shape._cls.__pydantic_fields__
    # A model's own data goes by name, also where one field's alias is another's name.
    is_crossed = any(f.validation_alias in [*fields.keys() - {n}] for n, f in fields.items())
    is_own = not walk.is_raw and type(plain) is dict and plain.keys() == fields.keys()
    try:  # lax even for a strict model, which would refuse an enum's value for the enum
        value = validate(plain, strict=False, by_name=True, by_alias=not (is_crossed and is_own))
    except sys.modules["pydantic_core"].ValidationError as error:
        raise reported(error, shape.name, shape._cls.__pydantic_core_schema__, plain) from None
    except Exception as error:
        raise shape._rejected(error) from None
    if walk.is_typed and wire.kind_of(tree) is not wire.Marked:
        _check_kept(plain, value)
    return value


def check_whole(plain: Any, value: Any, what: str) -> None:
    """Raise `BadValue` if `value` has lost any of the plain data that it was made from."""
    try:
        _check_kept(plain, value, parses=True)
    except Misfit as misfit:
        raise refusal(misfit, what) from None


def _check_kept(plain: Any, value: Any, parses: bool = False) -> None:
    """Raise unless validation has neither dropped nor altered any of `plain`.

    With `parses`, what has been made into a date, a set or the like counts as kept.
    """
    if getattr(value, "__pydantic_root_model__", False):
        return _check_kept(plain, value.root, parses)
    value = value.value if isinstance(value, Enum) else value
    if type(plain) is dict and (is_record(value) or isinstance(value, dict)):
        infos, parts = getattr(type(value), "__pydantic_fields__", {}), {}
        for name, part in (attributes_of(value) if is_record(value) else value).items():
            label = f".{name}" if name in infos else "[<key>]"
            for key in keys_of(name.value if isinstance(name, Enum) else name, infos.get(name)):
                parts[key] = label, part
        if parses and isinstance(value, dict) and len(value) == len(plain):
            parts = dict(zip(plain, parts.values(), strict=True)) | parts  # its keys were parsed
        if not plain.keys() <= parts.keys():
            problem = f"the stored data has a key that {type(value).__name__} would drop"
            raise Misfit(problem, "Put its type back")
        pairs = [(each, *parts[key]) for key, each in plain.items()]
    elif type(plain) in (list, tuple) and isinstance(value, Sequence) and len(plain) == len(value):
        pairs = [(each, f"[{n}]", value[n]) for n, each in enumerate(plain)]
    elif parses and type(value) not in _JSON_SCALARS:
        return None
    else:
        is_spelled = (
            type(plain) is str
            and type(value) not in wire.ATOMS
            and (
                plain
                in (
                    str(value),
                    sys.modules["pydantic_core"].to_jsonable_python(value, fallback=str),
                )
            )
        )
        is_widened = (type(plain), type(value)) == (int, float) and plain == value
        if is_spelled or is_widened or equal(plain, value):
            return None
        problem = f"the stored {type(plain).__name__} would be altered by its new type"
        raise Misfit(problem, "Put its type back")
    for each, label, part in pairs:
        try:
            _check_kept(each, part, parses)
        except Misfit as misfit:
            raise misfit.within(label) from None
    return None


def reported(error: Any, name: str, schema: object, plain: Any) -> Misfit:
    """An error's location also has the keys of dicts, which are values, and members of unions."""
    first = error.errors()[0]
    misfit = misfit_for(error)(f"pydantic reports {first['type']!r} for {name}")
    declared = {name or alias for name, alias in re.findall(_FIELD_NAME, repr(schema))}
    for index, step in enumerate(steps := first["loc"], 1):
        if isinstance(plain, list) and type(step) is int:
            misfit.path += (f"[{step}]",)
            plain = plain[step] if step < len(plain) else None
        elif isinstance(plain, dict) and (
            step in plain or (step in declared and index == len(steps))
        ):
            misfit.path += (f".{step}" if step in declared else "[<key>]",)
            plain = plain.get(step)
    return misfit
