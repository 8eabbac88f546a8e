"""What clients are shown of an instance."""

from __future__ import annotations

from datetime import datetime
from enum import StrEnum
from typing import Any, Literal

import msgspec

from durable_actors.model.actors.info import ActorCounts
from durable_actors.model.failures.failure import Failure
from durable_actors.model.labels import UNDO_TAG, Tag
from durable_actors.model.payloads.fields import UserText
from durable_actors.model.values import ANY, UNTYPED


class Status(StrEnum):
    """Where an instance stands."""

    RUNNING = "running"
    PAUSED = "paused"
    BLOCKED = "blocked"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    TERMINATED = "terminated"

    @property
    def is_open(self) -> bool:
        """Whether it is running, paused or blocked."""
        return self in _OPEN


_OPEN = frozenset({Status.RUNNING, Status.PAUSED, Status.BLOCKED})


class Wait(msgspec.Struct, frozen=True):
    """One thing that an instance waits for."""

    kind: Literal[
        "start", "activity", "child", "timer", "signal", "send", "condition", "actor", "lock"
    ]
    name: str
    #: The source line that began the wait, as "file.py:12".
    line: str
    deadline: datetime | None = None
    #: Anything unusual, such as that no worker offers the activity.
    detail: UserText = ""
    attempt: int | None = None
    next_attempt: datetime | None = None
    last_failure: Failure | None = None


class Info(msgspec.Struct, frozen=True):
    """An instance at one moment."""

    id: str
    workflow: str
    status: Status
    #: Why it is blocked, failed or was terminated.
    reason: UserText
    #: The number of the current run, from 1.
    run: int
    run_id: str
    created: datetime
    closed: datetime | None
    parent_id: str | None
    waiting_on: list[Wait]
    unread_signals: dict[str, int]
    #: Signals that did not fit their type, by name. `notes` says why.
    set_aside_signals: dict[str, int]
    #: What would otherwise pass unseen, such as a failure that nobody awaited.
    notes: list[UserText]
    #: How many activities and children of the current run have ended.
    calls_done: int
    version: int
    #: Also true while it is blocked as well.
    is_paused: bool
    tags: dict[str, Tag]
    packed_memo: dict[str, bytes]
    packed_progress: bytes | None
    #: When the workflow's own `timeout` or `total_timeout` runs out, whichever is first.
    deadline: datetime | None = None

    @property
    def has_undos_left(self) -> bool:
        """Whether it closed with undos that did not succeed. `reason` names them."""
        return UNDO_TAG in self.tags

    @property
    def memo(self) -> dict[str, Any]:
        """What `start` and `ctx.set_memo` have noted, as plain data."""
        return {name: ANY.unpack(value) for name, value in self.packed_memo.items()}

    @property
    def progress(self) -> Any:
        """What the workflow last gave to `ctx.set_progress`, or None."""
        return None if self.packed_progress is None else ANY.unpack(self.packed_progress)


Overlap = Literal["skip", "queue", "allow", "cancel"]
CatchUpPolicy = Literal["latest", "all", "none"]


class Firing(msgspec.Struct, frozen=True):
    """What a schedule did about one of its times."""

    nominal: datetime
    time: datetime
    outcome: Literal["started", "queued", "skipped"]
    instance_id: str | None


class ScheduleInfo(msgspec.Struct, frozen=True):
    """A schedule at one moment."""

    id: str
    workflow: str
    cron: str | None
    every: float | None
    tz: str
    overlap: Overlap
    catch_up: CatchUpPolicy
    paused: bool
    next: datetime | None
    running: int
    queued: int
    #: Oldest first.
    recent: list[Firing]


class RunInfo(msgspec.Struct, frozen=True):
    """One run whose history is still kept."""

    number: int
    run_id: str
    workflow: str
    attempt: int
    created: datetime
    closed: datetime | None
    #: "completed", "failed", "cancelled", "terminated", "continued", or None while open.
    ending: str | None


class WorkerInfo(msgspec.Struct, frozen=True):
    """A worker that an engine knows."""

    id: str
    build: str
    #: The name of its key, if it came over TCP.
    key: str | None
    #: One that is "away" has lost its connection, and its tasks are kept for it for now.
    state: Literal["ready", "draining", "away"]
    #: It is the engine's own.
    embedded: bool
    activities: list[str]
    #: None is every queue.
    queues: list[str] | None
    #: How many it holds.
    tasks: int


class QueueInfo(msgspec.Struct, frozen=True):
    """The tasks of one activity that wait in one queue."""

    queue: str
    activity: str
    waiting: int
    #: Whether any worker would take them.
    is_offered: bool


class CacheInfo(msgspec.Struct, frozen=True):
    """The instances that an engine has in memory."""

    count: int
    #: Roughly, and the `cache_memory` setting.
    bytes: int
    max_bytes: int
    #: How many events it has read again since it opened, for instances that it had let go.
    reloaded_events: int
    #: That takes much of its time, so the cache is too small.
    is_thrashing: bool


class EngineStatus(msgspec.Struct, frozen=True):
    """A store as a whole. With no engine running, it has no queues or workers."""

    is_running: bool
    #: How many there are of each status.
    instances: dict[Status, int]
    store_bytes: int
    max_size: int | None = None
    #: The last commit failed for want of room, so work is held back.
    is_full: bool = False
    queues: list[QueueInfo] = []
    workers: list[WorkerInfo] = []
    #: What the engine's background check has found wrong with the store.
    damage: list[str] = []
    cache: CacheInfo | None = None
    #: The latest start, signal or update got `StoreFull`, and there is still no room for it.
    refuses_work: bool = False
    #: By the name of their class.
    actors: dict[str, ActorCounts] = {}


class HistoryEvent(msgspec.Struct, frozen=True):
    """One event of a history. `call` ties an outcome to the command that caused it."""

    kind: str
    time: datetime
    name: str = ""
    call: int | None = None
    line: str = ""
    detail: UserText = ""
    failure: Failure | None = None
    packed_value: bytes | None = None
    packed_arguments: bytes | None = None

    @property
    def value(self) -> Any:
        """The result or signal value as plain data, or None. An atomic has a list of results."""
        if self.kind == "atomic_completed" and self.packed_value is not None:
            return list(map(ANY.unpack, msgspec.msgpack.decode(self.packed_value)))
        return None if self.packed_value is None else ANY.unpack(self.packed_value)

    @property
    def arguments(self) -> tuple[list[Any], dict[str, Any]] | None:
        """The positional and keyword arguments as plain data, or None."""
        if self.packed_arguments is None:
            return None
        positional, keywords = UNTYPED.unpack(self.packed_arguments)
        return list(positional), keywords
