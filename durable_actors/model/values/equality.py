"""Whether two values are the same for the purposes of replay.

This is `==`, except that types must match all the way down (1 is not True), that NaN is the same as
NaN, that a time must have the same zone, and that records are compared by their fields alone. Each
value is reduced to a hashable fingerprint, so that sets and dicts follow those rules too.
"""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import sys
from collections import Counter, deque
from collections.abc import Container, Hashable, Iterable, Iterator
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from functools import cached_property
from hashlib import blake2b
from operator import attrgetter
from queue import Queue
from types import CellType, FunctionType
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.values.plain import ANY, BUILT_IN
from durable_actors.model.values.shape import Shape, Walk
from durable_actors.model.values.wire import ATOMS, encode

CONTAINERS = (list, tuple, set, frozenset, dict, deque)
_SCALARS = BUILT_IN.difference(CONTAINERS)
_MOST_HELD = 10_000


def equal(a: object, b: object) -> bool:
    return a is b or _fingerprint(a) == _fingerprint(b)


def same(shape: Shape, a: bytes, b: bytes) -> bool:
    """Whether both give the same value under this annotation."""
    try:
        return a == b or same_data(a, b) or equal(shape.unpack(a), shape.unpack(b))
    except (BadValue, RecursionError):
        return False


def same_data(recorded: bytes, current: bytes) -> bool:
    """Whether the first is the plain data of the second, as in format 1. It validates nothing."""
    try:
        plain, other = ANY.unpack(recorded, walk=Walk(may_strip=False)), ANY.unpack(current)
        return ANY.pack(plain) == ANY.pack(other) or equal(plain, other)
    except BadValue:
        return False


def alike(a: object, b: object) -> bool:
    """`equal` with private attributes, but what cannot be compared need only have its type."""
    return _fingerprint(a, _Lenient) == _fingerprint(b, _Lenient)


def difference(a: Any, b: Any) -> str | None:
    """The fields that lead to where the two are not `alike`, or None if they are."""
    with contextlib.suppress(RecursionError):  # private attributes may form a cycle
        if alike(a, b):
            return None
    if equal(a, b):
        return None
    ours, theirs = dict(parts_of(a)), dict(parts_of(b))
    for key, part in ours.items():
        if key in theirs and (path := difference(part, theirs[key])) is not None:
            return path if isinstance(a, CONTAINERS) else f".{key}{path}"
    return ""


#: Objects whose classes have gained attributes, with the names of those, by the objects' ids.
Grown = dict[int, tuple[Any, list[str]]]


def divergence(a: Any, b: Any) -> str | None:
    """The attributes that lead to something that `a` holds and `b` does not, or None.

    Unlike `difference`, it also looks at what `==` passes over, such as a private attribute.
    """
    return next((path for path, _ in divergences(a, b, {})), None)


def divergences(
    a: Any, b: Any, grown: Grown, old: Container[str] | None = None
) -> Iterator[tuple[str, str]]:
    """Each `divergence`, with the name of the new attribute that it lies in, if it does.

    With `old`, any attribute that only `b` has is new too, unless it is one of those.
    """
    pending, seen = [(a, b, "", "")], set()
    while pending:
        a, b, path, new = pending.pop()
        if a is b or (id(a), id(b)) in seen:
            continue
        if type(a) is not type(b):
            yield path, new
        elif is_record(a):
            seen.add((id(a), id(b)))  # links may form a cycle
            ours, theirs = attributes_of(a), attributes_of(b)
            gained = grown[id(a)][1] if id(a) in grown else []
            if old is not None:
                gained = gained + [n for n in theirs if n not in ours and n not in old]
            for name in (*ours, *(n for n in gained if n in theirs and n not in ours)):
                within = f"{path}.{name}", new or (name if name in gained else "")
                if name in ours and name in theirs:
                    pending.append((ours[name], theirs[name], *within))
                elif not isinstance(getattr(type(a), name, None), cached_property):
                    yield within
        elif isinstance(a, list | tuple | deque | dict):
            if len(a) != len(b):
                yield path, new
                continue
            seen.add((id(a), id(b)))
            parts = ([*x, *x.values()] if isinstance(x, dict) else x for x in (a, b))
            pending += ((one, other, path, new) for one, other in zip(*parts, strict=True))
        elif difference(a, b) is not None:
            yield path, new


def sketch(value: Any) -> dict[bytes, str]:
    """A digest for each built-in value in `value` and its place, with the fields on the way."""
    found, seen = {}, set[int]()
    pending: list[tuple[Any, tuple[object, ...], str]] = [(value, (), "")]
    while pending:
        part, place, path = pending.pop()
        part = part.value if isinstance(part, Enum) else part
        if type(part) in _SCALARS:
            atoms = [each if type(each) in ATOMS else str(each) for each in (*place, part)]
            found[blake2b(encode(atoms), digest_size=8).digest()] = path
        elif id(part) not in seen or not is_record(part):  # links may form a cycle
            seen.add(id(part))
            is_named, is_set = is_record(part), isinstance(part, set | frozenset)
            for key, each in parts_of(part):
                step = key if type(key) in _SCALARS and not is_set else None
                if not (key == "model_extra" and is_named and each is None):
                    pending.append((each, (*place, step), f"{path}.{key}" if is_named else path))
    return found


def parts_of(value: Any) -> Iterable[tuple[Any, Any]]:
    """The items of a container or the fields of a record, each with a key."""
    kind = type(value)
    if isinstance(value, CONTAINERS) and not dataclasses.is_dataclass(kind):
        return value.items() if isinstance(value, dict) else enumerate(value)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
    else:
        names = [*kind.model_fields, "model_extra"] if _is_model(kind) else []
    return [(name, getattr(value, name, None)) for name in names]


def is_record(value: object) -> bool:
    return dataclasses.is_dataclass(type(value)) or _is_model(type(value))


def attributes_of(record: Any) -> dict[str, Any]:
    """All that a dataclass or a model holds, in fields or not."""
    if _is_model(type(record)):
        return {**vars(record), **(record.__pydantic_private__ or {}), **(record.model_extra or {})}
    held: Any = object.__getstate__(record)  # a dict, or with slots a pair of them
    parts = held if type(held) is tuple else [held]
    return {name: each for part in parts for name, each in (part or {}).items()}


def helpers_data(attribute: object) -> dict[tuple[object, ...], object]:
    """By path, the built-in values inside objects of the application's own classes with no `==`."""
    found: dict[tuple[object, ...], object] = {}
    pending: list[tuple[tuple[object, ...], Any, bool]] = [((), attribute, False)]
    seen = set[int]()
    while pending and len(seen) < _MOST_HELD:
        path, part, is_held = pending.pop()
        if type(part) in _SCALARS or isinstance(part, Enum):
            found |= {path: part} if is_held else {}
        elif id(part) not in seen:
            seen.add(id(part))
            if isinstance(part, CONTAINERS) or is_record(part):
                found |= {path: len(part)} if is_held and isinstance(part, CONTAINERS) else {}
                parts = () if isinstance(part, set | frozenset) else parts_of(part)
                pending += (((*path, key), each, is_held) for key, each in parts)
            elif (contents := _contents(part)) is not None:
                pending.append(((*path, None), contents, True))
            elif is_helper(type(part)):
                pending += (((*path, n), each, True) for n, each in attributes_of(part).items())
    return found


def _contents(value: Any) -> object:
    """The data in a closure, or in one of the few library objects that are there to hold some."""
    if type(value) is FunctionType:
        cells = (cell for cell in value.__closure__ or () if cell != CellType())
        return [cell.cell_contents for cell in cells if type(cell.cell_contents) in _SCALARS]
    if isinstance(value, io.StringIO | io.BytesIO):
        return None if value.closed else value.getvalue()
    if isinstance(value, Queue):
        return list(value.queue)
    if type(value).__module__ == "_hashlib" and hasattr(value, "digest_size") and value.digest_size:
        return value.digest()
    return repr(value) if type(value) is itertools.count else None


def is_helper(kind: type) -> bool:
    """A library's object is taken for a handle, whose counts and caches nobody wants back."""
    package = kind.__module__.partition(".")[0]
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = package in sys.stdlib_module_names or "-packages" in file
    return kind.__eq__ is object.__eq__ and not is_library  # type: ignore[comparison-overlap]


def covers(actual: Any, stored: Any) -> bool:
    """Whether `actual` has all that `stored` has, down to attributes that are never compared."""
    if actual is stored:
        return True
    if type(actual) is type(stored) and is_record(stored):
        has, given = attributes_of(actual), attrgetter("__pydantic_fields_set__")
        return (not _is_model(type(stored)) or given(actual) == given(stored)) and all(
            name in has and covers(has[name], part) for name, part in attributes_of(stored).items()
        )
    if type(actual) is type(stored) and isinstance(stored, list | tuple | deque | dict):
        ours, theirs = (x.items() if isinstance(x, dict) else x for x in (actual, stored))
        return len(ours) == len(theirs) and all(map(covers, ours, theirs))
    return equal(actual, stored)


def _is_model(kind: type) -> bool:
    return hasattr(kind, "__pydantic_fields_set__")


class _Opaque:
    """Something only its own `==` understands, such as a parameter's default."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: Any) -> bool:
        with contextlib.suppress(Exception):
            return self.value is other.value or bool(self.value == other.value)
        return False


class _Lenient(_Opaque):
    __hash__ = _Opaque.__hash__

    def __eq__(self, other: Any) -> bool:
        with contextlib.suppress(Exception):
            is_by_identity = type(self.value).__eq__ is object.__eq__ or callable(self.value)
            return is_by_identity or (self.value == other.value) is not False
        return True


def _fingerprint(value: Any, opaque: type[_Opaque] = _Opaque) -> tuple[type, Hashable]:
    kind = type(value)
    if (kind is float and value != value) or (kind is Decimal and value.is_nan()):
        return kind, "nan"
    if kind is datetime or kind is time:
        zone = value.utcoffset(), getattr(value.tzinfo, "key", None)
        return kind, (value.replace(tzinfo=None), zone)
    if kind in _SCALARS or isinstance(value, Enum):
        return kind, value if kind in _SCALARS else _Opaque(value)
    if isinstance(value, set | frozenset | dict):
        # Counted, because distinct members (two NaNs, say) can share a fingerprint.
        members = value.items() if isinstance(value, dict) else value
        counts = frozenset(Counter(_fingerprint(each, opaque) for each in members).items())
        factory = getattr(value, "default_factory", None) if opaque is _Lenient else None
        return kind, (counts, factory and _fingerprint(factory(), opaque))
    if isinstance(value, CONTAINERS) or dataclasses.is_dataclass(kind) or _is_model(kind):
        origin = getattr(kind, "__pydantic_generic_metadata__", {}).get("origin") or kind
        parts = [each for _, each in parts_of(value)]
        if opaque is _Lenient and _is_model(kind):
            parts.append(value.__pydantic_private__)
        return origin, tuple([_fingerprint(each, opaque) for each in parts])
    return kind, opaque(value)
