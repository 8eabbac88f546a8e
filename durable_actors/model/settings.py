"""An engine's settings."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any, TypedDict

from durable_actors.model.errors import BadValue
from durable_actors.model.interceptors import Interceptor, check_interceptors
from durable_actors.model.limits import (
    MAX_VALUE_BYTES,
    Duration,
    check_count,
    check_name,
    optional_seconds,
    seconds,
)
from durable_actors.model.payloads.codec import Codec, check_codec
from durable_actors.model.queues import DEFAULT, Served, check_queues

MIN_STORE_BYTES = 2 * 1024 * 1024


@dataclass(frozen=True)
class Retention:
    """When closed instances are purged: at this `age`, and beyond the newest `count`.

    An open instance keeps each signal's or update's key for `keys`, and each item of a stream for
    `streams`. What is not given is kept for ever. Only the time in which an engine ran counts.
    """

    age: Duration | None = None
    count: int | None = None
    keys: Duration | None = None
    streams: Duration | None = None

    def __post_init__(self) -> None:
        lifetimes = self.key_seconds, self.stream_seconds
        if not self.purges and lifetimes == (None, None):
            raise BadValue("a Retention needs at least one of age, count, keys and streams")
        if 0 in lifetimes:
            raise BadValue("the retention's keys and streams must be over zero, or None for ever")
        if self.count is not None:
            check_count(self.count, "the retention's count", 0)

    @property
    def purges(self) -> bool:
        return self.seconds is not None or self.count is not None

    @property
    def seconds(self) -> float | None:
        return optional_seconds(self.age, "the retention's age")

    @property
    def key_seconds(self) -> float | None:
        return optional_seconds(self.keys, "the retention's keys")

    @property
    def stream_seconds(self) -> float | None:
        return optional_seconds(self.streams, "the retention's streams")


class GivenSettings(TypedDict, total=False):
    threads: int
    step_limit: Duration | None
    keep_runs: int
    cache_size: int | None
    cache_memory: int
    max_value_size: int
    max_unread_signals: int
    max_inbox: int
    max_events: int
    listen: str | None
    lease: Duration
    max_size: int | None
    interceptors: Iterable[Interceptor]
    retention: Retention | Duration | None
    codec: Codec | None


class EngineSettings(GivenSettings, total=False):
    queues: Iterable[str] | None


@dataclass(frozen=True)
class Settings:
    #: Threads for `def` activities. With 0, this process runs no activities at all.
    threads: int = 16
    #: The queues that the engine's own worker serves. "*" is given for all, and is None here.
    queues: Served = (DEFAULT,)
    #: How long workflow code may run without awaiting. None turns the watchdog off.
    step_limit: float | None = 10.0
    #: How many runs of an instance keep their history, the current one included.
    keep_runs: int = 3
    #: How many waiting instances may stay in memory. A hundred times as many busy ones may.
    cache_size: int | None = None
    #: Roughly how many bytes the instances in memory may take.
    cache_memory: int = 128 * 1024 * 1024
    max_value_size: int = MAX_VALUE_BYTES
    max_unread_signals: int = 100_000
    #: The most messages that one actor keeps: those that wait, alarms, and those that have failed.
    max_inbox: int = 100_000
    max_events: int = 1_000_000
    #: A TCP address at which to serve workers and clients that have a key.
    listen: str | None = None
    #: The tasks of a worker that dies, freezes or is cut off move within this long.
    lease: float = 10.0
    #: The most bytes that the store's data file may take.
    max_size: int | None = None
    retention: Retention | None = None
    interceptors: tuple[Interceptor, ...] = ()
    codec: Codec | None = None

    @classmethod
    def checked(cls, given: GivenSettings) -> Settings:
        known = [field.name for field in fields(cls)]
        values: dict[str, Any] = {}
        for name, value in given.items():
            if name not in known:
                raise TypeError(f"there is no setting {name!r}; there are {', '.join(known)}")
            if name == "step_limit":
                values[name] = optional_seconds(value, name)
            elif name == "queues":
                values[name] = check_queues(value)
            elif name == "listen":
                values[name] = None if value is None else check_name(value, name)
            elif name == "max_size":
                values[name] = None if value is None else check_count(value, name, MIN_STORE_BYTES)
            elif name == "cache_size" and value is None:
                values[name] = None
            elif name == "retention":
                is_age = not isinstance(value, Retention | None)
                values[name] = Retention(seconds(value, name)) if is_age else value
            elif name == "interceptors":
                values[name] = check_interceptors(value)
            elif name == "codec":
                values[name] = check_codec(value)
            elif name == "lease":
                values[name] = seconds(value, name)
            else:
                values[name] = check_count(value, name, 0 if name in _MAY_BE_ZERO else 1)
        if values.get("step_limit") == 0:
            raise BadValue("step_limit is zero, so no step could meet it; use None for no limit")
        if not 0.1 <= values.get("lease", cls.lease) <= 3600:
            raise BadValue("lease must be from 0.1 s to an hour")
        threshold = getattr(values.get("codec"), "threshold", None) or 0
        if threshold > values.get("max_value_size", cls.max_value_size):
            raise BadValue("the codec's threshold is over max_value_size; lower it")
        return cls(**values)


_MAY_BE_ZERO = ("threads", "cache_size", "cache_memory")
