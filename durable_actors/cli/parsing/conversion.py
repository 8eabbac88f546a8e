"""Turns one word of a command line into the value that an annotation asks for."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial, reduce
from pathlib import Path, PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints
from uuid import UUID

import msgspec

from durable_actors.cli.parsing import times
from durable_actors.model.errors import BadValue
from durable_actors.model.values import ANY, Shape, Walk, keys_of, pack_raw, shape_of, stands_for


class Misread(Exception):
    """The message goes on from the text, as in "is not a whole number"."""


class _Number(float):
    """A number with a fraction in JSON. It keeps its digits, in case it is meant as a `Decimal`."""

    def __init__(self, text: str) -> None:
        self.text = text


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
    return NoneType if annotation is None else stands_for(annotation)


def _guess(text: str, number: type[float] = float) -> object:
    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return json.loads(text, parse_float=number, parse_constant=refuse)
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


def packed(text: str, annotation: Any, shape: Shape) -> bytes:
    """Raises `Misread`. An object is sent as the data that was written, for the engine to validate.

    Otherwise an id that its class makes up would make each repeat of a command another call.
    """
    try:
        value = convert(text, annotation)
    except Misread:
        for data in (_guess(text), text) if shape.converts else ():
            with contextlib.suppress(BadValue):
                shape.unpack(raw := pack_raw(data))
                return raw
        raise
    try:
        if shape.unchecked is not shape:
            value = shape.unpack(shape.unchecked.pack(value))
        typed = shape.pack(value)
    except BadValue as error:
        raise Misread(f"does not fit {shape.name}: {_reason(error)}") from None
    ANY.unpack(typed, walk=(walk := Walk()))
    if walk.stripped and type(data := _guess(text, _Number)) in (dict, list):
        with contextlib.suppress(ValueError):  # as where it fits several members of a union
            if type(shape.unpack(raw := _raw(data, annotation))) is type(value):
                return raw
    return typed


def packed_unchecked(text: str, annotation: Any, shape: Shape) -> bytes:
    """What `packed` gave while the checks passed, if they no longer do. Raises `Misread`."""
    with contextlib.suppress(Misread):
        return packed(text, annotation, shape)
    with contextlib.suppress(Misread, BadValue):
        ANY.unpack(typed := shape.pack(convert(text, annotation)), walk=(walk := Walk()))
        if not walk.stripped:
            return typed
    try:
        return _raw(_guess(text, _Number), annotation)
    except (ValueError, RecursionError) as error:
        raise Misread(f"does not fit {shape.name}: {error}") from None


def _structure(text: str, kind: Any) -> object:
    name = kind.__name__ if isinstance(kind, type) else str(kind)
    is_parsed = hasattr(kind, "__get_pydantic_core_schema__") and not hasattr(kind, "model_fields")
    try:
        data = _guess(text, _Number) if is_parsed else json.loads(text, parse_float=_Number)
    except (ValueError, RecursionError) as error:
        raise Misread(f"is not JSON, which {name} needs ({error})") from None
    try:
        return shape_of(kind).unchecked.unpack(_raw(data, kind))
    except (ValueError, RecursionError) as error:
        raise Misread(f"does not fit {name}: {_reason(error)}") from None


def _reason(error: BaseException) -> str:
    """A refusal never quotes the value, but whoever wrote that may hear what its class said."""
    cause = error
    while earlier := cause.__cause__ or cause.__context__:
        cause = earlier
    if errors := getattr(cause, "error_count", None) and cause.errors():  # type: ignore[attr-defined]
        return f"{error} ({errors[0]['msg']})"
    is_ours = type(cause).__module__.startswith("durable_actors.")
    return str(error) if is_ours or cause is error else f"{error} ({cause})"


def _raw(data: object, annotation: Any) -> bytes:
    return pack_raw(_with_floats(_exact(data, annotation)))


def _with_floats(data: object) -> object:
    if type(data) is dict:
        return {key: _with_floats(part) for key, part in data.items()}
    if type(data) is list:
        return [*map(_with_floats, data)]
    return float(data) if type(data) is _Number else data


def _exact(data: object, annotation: Any, in_model: bool = False) -> object:
    """In JSON a `float` may look like an `int`, a `Decimal` like a `float`, and `bytes` are base64.

    Inside a model, all but the `Decimal` is left to pydantic.
    """
    kind, args = _bare(annotation), get_args(_bare(annotation))
    origin = get_origin(kind) or kind
    if origin in (Union, UnionType):
        members = [member for member in map(_bare, args) if member is not NoneType]
        is_exact = len(members) > 1 and (float if type(data) is _Number else type(data)) in members
        return data if is_exact else reduce(partial(_exact, in_model=in_model), members, data)
    if type(data) is _Number and kind is Decimal:
        return Decimal(data.text)
    if (type(data), kind) in ((int, float), (str, bytes)) and not in_model:
        return msgspec.convert(data, kind)
    hints: dict[str, Any] = {}
    if fields := getattr(origin, "__pydantic_fields__", None):
        if getattr(origin, "__pydantic_root_model__", False):
            return _exact(data, fields["root"].annotation, True)
        hints = {key: f.annotation for name, f in fields.items() for key in keys_of(name, f)}
        in_model = True
    elif isinstance(origin, type):
        with contextlib.suppress(NameError, TypeError):
            hints = get_type_hints(origin)
    if type(data) is dict:
        rest = args[1] if len(args) == 2 and not hints else Any
        return {key: _exact(part, hints.get(key, rest), in_model) for key, part in data.items()}
    if type(data) is list:
        kinds = [each for each in hints.values() or args if each is not ...] or [Any]
        last = len(kinds) - 1
        return [_exact(part, kinds[min(n, last)], in_model) for n, part in enumerate(data)]
    return data
