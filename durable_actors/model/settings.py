"""An engine's settings."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, TypedDict

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import MAX_VALUE_BYTES, Duration, check_count, optional_seconds


class GivenSettings(TypedDict, total=False):
    threads: int
    step_limit: Duration | None
    keep_runs: int
    cache_size: int
    max_value_size: int
    max_unread_signals: int
    max_events: int


@dataclass(frozen=True)
class Settings:
    #: Threads for `def` activities. With 0, this process runs no activities at all.
    threads: int = 16
    #: How long workflow code may run without awaiting. None turns the guard off.
    step_limit: float | None = 10.0
    #: How many runs of an instance keep their history, the current one included.
    keep_runs: int = 3
    #: How many waiting instances stay in memory. A hundred times as many busy ones do.
    cache_size: int = 2_000
    max_value_size: int = MAX_VALUE_BYTES
    max_unread_signals: int = 100_000
    max_events: int = 1_000_000

    @classmethod
    def checked(cls, given: GivenSettings) -> Settings:
        known = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"there is no setting {name!r}; there are {', '.join(known)}")
            if name == "step_limit":
                values[name] = optional_seconds(value, name)
            else:
                values[name] = check_count(value, name, 0 if name in _MAY_BE_ZERO else 1)
        if values.get("step_limit") == 0:
            raise BadValue("step_limit is zero, so no step could meet it; use None for no limit")
        return cls(**values)


_MAY_BE_ZERO = ("threads", "cache_size")
