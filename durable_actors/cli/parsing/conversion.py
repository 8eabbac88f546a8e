"""Turns one word of a command line into the value that an annotation asks for."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin
from uuid import UUID

import msgspec

from durable_actors.cli.parsing import times
from durable_actors.model.values import ANY, shape_of


class Misread(Exception):
    """The message goes on from the text, as in "is not a whole number"."""


def _boolean(text: str) -> bool:
    if text.lower() in ("true", "t", "yes", "y", "on", "1"):
        return True
    if text.lower() in ("false", "f", "no", "n", "off", "0"):
        return False
    raise ValueError(text)


def _none(text: str) -> None:
    if text.lower() not in ("null", "none"):
        raise ValueError(text)


def _path(text: str) -> Path:
    if not text:  # an unset shell variable must not mean the current folder
        raise ValueError(text)
    return Path(os.path.expanduser(text))


_SIMPLE: dict[object, tuple[Callable[[str], object], str]] = {
    str: (str, "text"),
    bytes: (os.fsencode, "bytes"),
    int: (int, "a whole number"),
    float: (float, "a number"),
    Decimal: (Decimal, "a decimal number"),
    bool: (_boolean, "true or false"),
    NoneType: (_none, "null"),
    UUID: (UUID, "a UUID"),
    Path: (_path, "a path"),
    date: (times.parse_date, "a date such as 2030-01-31"),
    time: (times.parse_time, "a time such as 14:30"),
    datetime: (times.parse_datetime, "a date and time such as 2030-01-31T14:30Z"),
    timedelta: (times.parse_duration, "a duration such as 90s or 1h30m"),
}


def convert(text: str, annotation: Any) -> object:
    """Raises `Misread`."""
    kind = _bare(annotation)
    origin = get_origin(kind)
    if kind is Any or kind is object or isinstance(kind, TypeVar):
        return _guess(text)
    if origin in (Union, UnionType):
        return _union(text, [_bare(member) for member in get_args(kind)])
    if origin is Literal:
        return _choice(text, get_args(kind))
    if isinstance(kind, type) and issubclass(kind, Enum):
        return _choice(text, tuple(kind.__members__.values()))
    if isinstance(kind, type) and issubclass(kind, PurePath) and text:
        return kind(_path(text))
    if isinstance(kind, type) and kind in _SIMPLE:
        parse, expected = _SIMPLE[kind]
        try:
            return parse(text)
        except times.Ambiguous as error:
            raise Misread(f"is ambiguous; {error}") from None
        except (ValueError, ArithmeticError):
            raise Misread(f"is not {expected}") from None
    return _structure(text, kind)


def _bare(annotation: Any) -> Any:
    """The type behind `Annotated`, a `NewType` or a `type` statement."""
    if get_origin(annotation) is Annotated:
        return _bare(get_args(annotation)[0])
    for attribute in ("__supertype__", "__value__"):
        if get_origin(annotation) is None and hasattr(annotation, attribute):
            return _bare(getattr(annotation, attribute))
    return NoneType if annotation is None else annotation


def _guess(text: str) -> object:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return text


def _union(text: str, members: list[Any]) -> object:
    takes_anything = [member for member in members if member in (str, Path, bytes)]
    others = [member for member in members if member not in takes_anything]
    if takes_anything and isinstance(_guess(text), str):
        # "007", "no" and "none" are better left as text than read generously.
        others = [member for member in others if member not in (int, float, bool, NoneType)]
    # So that "1" is an int for `bool | int` and for `float | int`.
    others.sort(key=lambda member: member is not int)
    reasons = []
    for member in others + takes_anything:
        try:
            return convert(text, member)
        except Misread as error:
            reasons.append(str(error))
    raise Misread(", and ".join(reasons))


def _choice(text: str, choices: tuple[object, ...]) -> object:
    values = [(str(c.value if isinstance(c, Enum) else c), c) for c in choices]
    spellings = values + [(c.name, c) for c in choices if isinstance(c, Enum)]
    if None in choices:
        spellings.append(("null", None))
    for spelling, choice in spellings:
        if spelling == text:
            return choice
    loose = {choice for spelling, choice in spellings if spelling.casefold() == text.casefold()}
    if len(loose) == 1:
        return loose.pop()
    raise Misread(f"is not one of {', '.join(spelling for spelling, _ in values)}")


def _structure(text: str, kind: Any) -> object:
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Misread(f"is not JSON, which {name} needs ({error})") from None
    try:
        # msgspec has no reading of some annotations, such as a union of dataclasses.
        with contextlib.suppress(TypeError, NameError):
            value = msgspec.convert(data, kind, str_keys=True, dec_hook=_foreign)
            _refuse_unknown_fields(data, value)
            return value
        return shape_of(kind).unpack(ANY.pack(data))
    except (ValueError, RecursionError) as error:
        raise Misread(f"does not fit {name}: {error}") from None


def _foreign(kind: Any, data: object) -> object:
    if hasattr(kind, "model_validate"):
        return kind.model_validate(data)
    if isinstance(kind, type) and issubclass(kind, PurePath) and isinstance(data, str):
        return kind(data)
    return data  # msgspec refuses it, unless it is of that class


def _refuse_unknown_fields(data: object, value: object) -> None:
    """msgspec drops them, which would turn a mistyped field into its default."""
    if isinstance(data, dict) and dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
        for name, part in data.items():
            if name not in fields:
                raise ValueError(f"there is no field {name!r}; there are {', '.join(fields)}")
            _refuse_unknown_fields(part, getattr(value, name))
    elif isinstance(data, dict) and isinstance(value, dict) and len(data) == len(value):
        _refuse_unknown_fields(list(data.values()), list(value.values()))
    elif isinstance(data, list) and isinstance(value, list | tuple):
        for part, item in zip(data, value, strict=False):
            _refuse_unknown_fields(part, item)
