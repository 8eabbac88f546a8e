"""What clients ask of an engine, and what it answers.

An instance is addressed by its *number*, which a store never gives out twice. That is why
a handle cannot reach a later instance with the same id.
"""

from __future__ import annotations

from typing import Generic, Literal, TypeVar

import msgspec

from durable_actors.model.events import SignalReceived
from durable_actors.model.failure import Failure
from durable_actors.model.info import HistoryEvent, Info, RunInfo, Status

A_co = TypeVar("A_co", covariant=True)

IfExists = Literal["same", "fail", "attach", "replace"]


class _Answer(msgspec.Struct, array_like=True, gc=False):
    pass


class Outcome(_Answer):
    """How an instance ended, or that it is blocked or still running."""

    status: Status
    workflow: str
    value: bytes = b""
    failure: Failure | None = None
    reason: str = ""
    attempts: int = 1


class InfoPage(_Answer):
    infos: list[Info]
    #: Where the next page starts, or None after the last.
    next: int | None


class HistoryPage(_Answer):
    events: list[HistoryEvent]
    run: int
    next: int | None


class Rejected(_Answer):
    """The answer to a request that failed. `error` is a key of `errors.BY_NAME`."""

    error: str
    message: str


class Request(msgspec.Struct, Generic[A_co], array_like=True, tag=True):
    """A request whose answer has the type `A_co`."""


class NewInstance(msgspec.Struct, array_like=True, gc=False):
    id: str
    workflow: str
    arguments: bytes


class Start(Request[list[int]]):
    """Start all of `instances` or none. The answer is their numbers."""

    #: Made by the client, so that a resent request is known as the same one.
    request_id: bytes
    instances: list[NewInstance]
    if_exists: IfExists = "same"
    delay: float = 0.0
    signal: SignalReceived | None = None


class Lookup(Request[int]):
    id: str


class ListInstances(Request[InfoPage]):
    statuses: list[Status] | None = None
    workflow: str | None = None
    since: float | None = None
    until: float | None = None
    #: The highest instance number to look at.
    start: int | None = None


class Addressed(Request[A_co]):
    number: int


class AwaitOutcome(Addressed[Outcome]):
    """Answered once the instance is closed or blocked."""

    ticket: bytes


class PeekOutcome(Addressed[Outcome]):
    """Answered at once. It also ends the wait that has this ticket."""

    ticket: bytes


class Describe(Addressed[Info]):
    pass


class ReadHistory(Addressed[HistoryPage]):
    #: A run's number or id; None is the current run.
    run: int | str | None = None
    start: int = 0


class ListRuns(Addressed[list[RunInfo]]):
    pass


class Send(Addressed[None]):
    signal: SignalReceived
    key: str | None = None


class Cancel(Addressed[None]):
    pass


class Resume(Addressed[None]):
    pass


class Terminate(Addressed[None]):
    reason: str = ""


class Purge(Addressed[None]):
    pass
