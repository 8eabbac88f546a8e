"""Every storable value, and every record that clients are shown, as JSON."""

from __future__ import annotations

import base64
import json
import math
from datetime import date, time, timedelta
from typing import Any

import msgspec

from durable_actors.model.failures.failure import Failure

#: Just under the 4,300 digits beyond which Python neither writes nor reads a decimal integer.
_MAX_INT_BITS = 14_000


def encode(value: object, *, ascii_only: bool = True) -> str:
    return json.dumps(_plain(value), ensure_ascii=ascii_only, allow_nan=False)


def _plain(value: object) -> Any:
    match value:
        case None | str():
            return value
        case int():
            return value if value.bit_length() <= _MAX_INT_BITS else hex(value)
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case list() | tuple():
            return [_plain(item) for item in value]
        case set() | frozenset():
            return sorted(map(_plain, value), key=_order)
        case dict():
            return _mapping(value)
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
        case msgspec.Struct():
            return {name: _plain(item) for name, item in fields(value).items()}
    return str(value)


def _order(item: object) -> tuple[float, str]:
    if isinstance(item, int | float):
        return item, ""
    return math.inf, item if isinstance(item, str) else json.dumps(item)


def _mapping(value: dict[object, object]) -> object:
    pairs = [(_plain(key), _plain(item)) for key, item in value.items()]
    named = {key if isinstance(key, str) else json.dumps(key): item for key, item in pairs}
    # 1 and "1" have the same name in JSON, and neither may be lost.
    return named if len(named) == len(pairs) else pairs


def fields(record: msgspec.Struct) -> dict[str, object]:
    """What a record shows. A packed field has a property that unpacks it."""
    names = [name.removeprefix("packed_") for name in record.__struct_fields__]
    if isinstance(record, Failure):
        names = ["type", "message", "traceback", "data", "cause"]
    return {name: getattr(record, name) for name in names}
