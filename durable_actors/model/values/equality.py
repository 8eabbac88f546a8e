"""Whether two values are the same for the purposes of replay.

This is `==`, except that types must match all the way down (1 is not True), that NaN is
the same as NaN, that a time must have the same zone, and that records are compared by
field whether or not they define `__eq__`. Each value is reduced to a hashable
fingerprint, which lets sets and dicts be compared under those rules too.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Hashable, Iterable
from datetime import datetime, time
from decimal import Decimal
from enum import Enum
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.values.leaves import LEAF_TYPES
from durable_actors.model.values.shape import Shape
from durable_actors.model.values.wire import ATOMS


def equal(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and _fingerprint(a) == _fingerprint(b))


def same(shape: Shape, a: bytes, b: bytes) -> bool:
    """Whether both give the same value under this annotation."""
    try:
        return a == b or equal(shape.unpack(a), shape.unpack(b))
    except (BadValue, RecursionError):
        return False


def _fingerprint(value: Any) -> tuple[type, Hashable]:
    return type(value), _content(value)


def _content(value: Any) -> Hashable:
    kind = type(value)
    if (kind is float and value != value) or (kind is Decimal and value.is_nan()):
        return "nan"
    if kind is datetime or kind is time:
        return value.replace(tzinfo=None), value.utcoffset(), getattr(value.tzinfo, "key", None)
    if kind in ATOMS or kind in LEAF_TYPES or isinstance(value, Enum):
        return value  # type: ignore[no-any-return]
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.compare]
        return tuple([_fingerprint(getattr(value, name, None)) for name in names])
    if isinstance(value, list | tuple):
        return tuple(map(_fingerprint, value))
    if isinstance(value, set | frozenset):
        return _unordered(map(_fingerprint, value))
    if isinstance(value, dict):
        keys, values = map(_fingerprint, value), map(_fingerprint, value.values())
        return _unordered(zip(keys, values, strict=True))
    if hasattr(kind, "__pydantic_fields_set__"):
        fields = [getattr(value, name, None) for name in kind.model_fields]
        return _content([*fields, value.__pydantic_extra__, value.__pydantic_private__])
    return _Opaque(value)


def _unordered(fingerprints: Iterable[Hashable]) -> Hashable:
    # Counted, because distinct members (two NaNs, say) can share a fingerprint.
    return frozenset(Counter(fingerprints).items())


class _Opaque:
    """Something only its own `==` understands, such as a parameter's default."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Opaque):
            return False
        try:
            return self.value is other.value or bool(self.value == other.value)
        except Exception:
            return False
