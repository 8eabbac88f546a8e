"""What clients are shown of an actor."""

from __future__ import annotations

from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec

from durable_actors.model.failures.failure import Failure
from durable_actors.model.payloads.fields import UserText
from durable_actors.model.values import UNTYPED


class ActorStatus(StrEnum):
    """Where an actor stands."""

    IDLE = "idle"
    #: An async method holds it.
    RUNNING = "running"
    LOCKED = "locked"
    BLOCKED = "blocked"


class MessageInfo(msgspec.Struct, frozen=True):
    """A message that waits, or that has failed."""

    method: str
    packed_arguments: bytes
    #: When it is due, or when it failed.
    time: datetime | None = None
    #: The name of the alarm that it is.
    alarm: str | None = None
    #: The instance that waits for its result.
    caller_id: str | None = None
    #: For one that has failed: the number that `redrive` and `discard` take, and why it failed.
    number: int | None = None
    failure: Failure | None = None
    #: The instance that has its history, if its method is async.
    instance_id: str | None = None
    #: The class and id of the actor that an alarm is for, if that is another.
    target: tuple[str, str] | None = None

    @property
    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments as plain data."""
        positional, keywords = UNTYPED.unpack(self.packed_arguments)
        return list(positional), keywords


class ActorInfo(msgspec.Struct, frozen=True):
    """An actor at one moment."""

    #: The name of its class.
    actor: str
    id: str
    status: ActorStatus
    #: Why it is blocked.
    reason: UserText
    #: The `version` of its class under which its state was stored.
    version: int
    packed_state: dict[str, bytes]
    #: How many rows each of its tables has, if it has any.
    rows: dict[str, int]
    #: How many messages wait for their turn, and how many for their `delay`.
    inbox: int
    delayed: int
    #: The oldest failed messages, and how many there are in all.
    failed: list[MessageInfo]
    failed_count: int
    #: When each is due, by name. Of very many, it has the first in the order of their names.
    alarms: dict[str, datetime]
    #: The name of the async method that runs, and the instance that runs it.
    running: str | None
    instance_id: str | None
    #: The instance that holds its lock.
    locked_by: str | None
    #: The first of the instances that wait to lock it, or for an `atomic`.
    wanted_by: list[str]
    #: Its fields. They are plain data, unless the reader has the actor's class and they fit that.
    state: dict[str, Any] = {}


class ActorCounts(msgspec.Struct, frozen=True):
    """The actors of one class."""

    count: int
    #: Those whose state does not fit the code. A blocked async method counts as an instance.
    blocked: int
    failed_messages: int
