"""Bounds, and the checks that names, durations and sizes pass where they enter."""

from __future__ import annotations

import math
import re
from datetime import timedelta
from enum import IntEnum

from durable_actors.model.errors import BadValue

Duration = float | timedelta

MAX_NAME_BYTES = 255
MAX_VALUE_BYTES = 16 * 1024 * 1024
#: About 300 years, so that every deadline is a valid `datetime`.
MAX_SECONDS = 1e10

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Urgency(IntEnum):
    """Of a write to a store that is nearly full. The value is how many margins it must leave."""

    #: Starts, signals and updates. They are refused first, so that what runs can still finish.
    NEW_WORK = 5
    PROGRESS = 3
    #: Cancel and terminate.
    STOPPING = 2
    PURGING = 1


def check_name(name: object, what: str) -> str:
    """Return `name` if it can be an id, or the name of a workflow, activity or signal."""
    if not isinstance(name, str):
        raise BadValue(f"{what} must be a str, not {type(name).__name__}")
    if not name:
        raise BadValue(f"{what} is empty; it needs 1 to {MAX_NAME_BYTES} bytes")
    if found := _UNPRINTABLE.search(name):
        raise BadValue(f"{what} holds the control character {found.group()!r}; leave it out")
    encoded = name.encode()
    if len(encoded) > MAX_NAME_BYTES:
        raise BadValue(f"{what} has {len(encoded)} bytes; the limit is {MAX_NAME_BYTES}")
    return encoded.decode()  # a plain str, even from a StrEnum


def seconds(duration: object, what: str) -> float:
    """Return a duration, given as seconds or a `timedelta`, in seconds."""
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    if isinstance(duration, bool) or not isinstance(duration, int | float):
        raise BadValue(f"{what} must be seconds or a timedelta, not {type(duration).__name__}")
    if duration < 0:
        raise BadValue(f"{what} is negative ({duration} s); it must be zero or more")
    if duration > MAX_SECONDS:
        raise BadValue(f"{what} is over the limit of {MAX_SECONDS:.0e} s (about 300 years)")
    if math.isnan(duration):
        raise BadValue(f"{what} is NaN; it must be a number of seconds")
    return float(duration)


def is_negative(duration: object) -> bool:
    if isinstance(duration, timedelta):
        return duration < timedelta(0)
    return isinstance(duration, int | float) and duration < 0


def optional_seconds(duration: object, what: str) -> float | None:
    return None if duration is None else seconds(duration, what)


def check_count(count: object, what: str, least: int) -> int:
    if isinstance(count, bool) or not isinstance(count, int) or not least <= count < 2**62:
        raise BadValue(f"{what} must be a whole number, {least} or more, not {count!r}")
    return count


def check_size(data: bytes, limit: int, what: str) -> bytes:
    if len(data) > limit:
        raise BadValue(
            f"{what} takes {len(data):,} bytes, over the limit of {limit:,} (max_value_size); "
            "keep the data elsewhere and pass a reference to it"
        )
    return data


def printable(text: str) -> str:
    """Escape what could break a log line, steer a terminal or fail to encode."""
    return _UNPRINTABLE.sub(lambda found: repr(found.group())[1:-1], text)


def storable(text: str) -> str:
    """Valid UTF-8 without NUL, which marks a text that a codec has encoded."""
    return str.encode(text, "utf-8", "backslashreplace").decode().replace("\0", "\\x00")
