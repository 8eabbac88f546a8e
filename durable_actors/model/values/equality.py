"""Whether two values are the same for the purposes of replay.

This is `==`, except that types must match all the way down (1 is not True), that NaN is the same as
NaN, that a time must have the same zone, and that records are compared by their fields alone. Each
value is reduced to a hashable fingerprint, so that sets and dicts follow those rules too.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Hashable
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.values.plain import ANY, BUILT_IN
from durable_actors.model.values.shape import Shape, Walk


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
    plain = ANY.unpack(recorded, walk=(walk := Walk()))
    return not walk.stripped and equal(plain, ANY.unpack(current))


def _fingerprint(value: Any) -> tuple[type, Hashable]:
    kind = type(value)
    if (kind is float and value != value) or (kind is Decimal and value.is_nan()):
        return kind, "nan"
    if kind is datetime or kind is time:
        zone = value.utcoffset(), getattr(value.tzinfo, "key", None)
        return kind, (value.replace(tzinfo=None), zone)
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
        return kind, _fingerprint([getattr(value, name, None) for name in names])
    if isinstance(value, list | tuple) and not isinstance(value, Enum):
        return kind, tuple(map(_fingerprint, value))
    if isinstance(value, set | frozenset | dict):
        # Counted, because distinct members (two NaNs, say) can share a fingerprint.
        members = value.items() if isinstance(value, dict) else value
        return kind, frozenset(Counter(map(_fingerprint, members)).items())
    if hasattr(kind, "__pydantic_fields_set__"):
        fields = [getattr(value, name, None) for name in kind.model_fields]
        origin = kind.__pydantic_generic_metadata__["origin"] or kind
        return origin, _fingerprint([*fields, value.__pydantic_extra__])
    return kind, value if kind in BUILT_IN else _Opaque(value)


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
