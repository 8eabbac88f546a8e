"""What clients ask of an engine, and what it answers.

An instance is addressed by a `Ref`, so a handle cannot reach a later one with the same id.
"""

from __future__ import annotations

import re
from datetime import datetime
from typing import Annotated, ClassVar, Generic, Literal, TypeVar

import msgspec

from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.actors.screens import Tie
from durable_actors.model.errors import DurableError
from durable_actors.model.events import Entry, Headers, SignalReceived
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import (
    CatchUpPolicy,
    EngineStatus,
    Firing,
    HistoryEvent,
    Info,
    Overlap,
    RunInfo,
    ScheduleInfo,
    Status,
    WorkerInfo,
)
from durable_actors.model.labels import Tag
from durable_actors.model.limits import MAX_SECONDS, Urgency
from durable_actors.model.payloads.fields import EngineBytes, Payload, UserText
from durable_actors.model.timetable import Timetable

A_co = TypeVar("A_co", covariant=True)

IfExists = Literal["same", "fail", "attach", "replace"]

#: For how many seconds after it was first sent a request that changes something may be resent.
REPEATABLE_FOR = 600.0
MAX_REASON = 2_000

# These bounds are checked when a request from another process is decoded.
Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
Wall = Annotated[float, msgspec.Meta(ge=0, le=2.6e11)]
Ticket = Annotated[EngineBytes, msgspec.Meta(max_length=32)]


class Ref(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """One instance of one store."""

    #: A store never gives a number out twice, but one that is restored or made anew does.
    number: Count
    #: So it is confirmed by the moment of the instance's creation, on the wall clock.
    created: float


class _Answer(msgspec.Struct, array_like=True, gc=False):
    pass


class Outcome(_Answer):
    """How an instance ended, or that it is blocked or still running."""

    status: Status
    workflow: str
    value: Payload = b""
    failure: Failure | None = None
    reason: UserText = ""
    attempts: int = 1
    version: int = 1


class HandlerResult(_Answer):
    """How a query or update ended."""

    value: Payload = b""
    failure: Failure | None = None
    ending: Literal["handled", "rejected", "cut off", "running"] = "handled"


class StreamPage(_Answer):
    values: list[bytes]
    is_last: bool
    #: The uptime at which the last of the values was published.
    published: float | None = None
    #: If the start has been trimmed away: the first offset that is left.
    first: int | None = None


class EntryPage(_Answer):
    entries: list[Entry]
    run: int
    next: int | None


class Tally(_Answer):
    """How many things one page of a bulk request dealt with, and where the next page starts."""

    count: int
    next: int | None


class InfoPage(_Answer):
    infos: list[Info]
    #: Where the next page starts, or None after the last.
    next: int | None


class HistoryPage(_Answer):
    events: list[HistoryEvent]
    run: int
    next: int | None


#: A place in a history: the index of an entry, and of an event in it.
Position = tuple[Count, Count]


class Screen(_Answer):
    #: One whose history is long comes without its waits and unread signals.
    infos: list[Info]
    #: The number, or with a prefix the id, at which the next screen starts.
    next: int | str | None


class HistoryScreen(_Answer):
    events: list[HistoryEvent]
    #: Earlier commands that these events settle, as far as they are near, without their values.
    commands: list[HistoryEvent]
    run: int
    #: The `before` of the screen before this one.
    earlier: Position | None
    #: By its position, the first few actors of each call of actors. An `atomic` has its arguments.
    actors: dict[int, list[MethodCall]] = {}
    #: What the instance has to do with actors now.
    ties: list[Tie] = []


class Rejection(_Answer):
    """The answer to a request that failed. `error` is a key of `errors.BY_NAME`."""

    error: str
    message: UserText


#: Its client offloads the values again, and repeats the request.
FOREIGN_BLOB = Rejection("Refused", "the request's blobs were made for another store; repeat it")


def rejection(error: DurableError) -> Rejection:
    return Rejection(type(error).__name__, str(error))


class Traits(msgspec.Struct, frozen=True):
    """All that the engine, its hosts and clients need to know of a kind of request."""

    #: The roles that may make it, besides "operator". A role has only what it is granted.
    roles: tuple[Literal["reader", "caller"], ...] = ()
    #: It changes nothing.
    is_read: bool = False
    #: It is possible on a store that has no engine.
    is_offline: bool = False
    #: One that is more urgent than progress gets a second try, with the room that a store keeps.
    urgency: Urgency = Urgency.PROGRESS
    #: It writes, and yet a repeat is harmless, so it needs no deduplication.
    is_idempotent: bool = False
    #: The instance's workflow is replayed first, so that the answer reflects today's code.
    needs_code: bool = True
    #: The client offloads its large values. Others stay, since the engine reads them at once.
    offloads: bool = False
    #: The client fetches the blobs of its answer. One that shows why an instance is blocked must
    #: work without the blob that is missing.
    fetches: bool = True


def read_traits(*roles: Literal["caller"], is_offline: bool = True, fetches: bool = True) -> Traits:
    return Traits(("reader", *roles), is_read=True, is_offline=is_offline, fetches=fetches)


class Request(msgspec.Struct, Generic[A_co], array_like=True, tag=True):
    """A request whose answer has the type `A_co`. By default, only an operator may make it."""

    traits: ClassVar[Traits] = Traits()
    #: That of the method which makes it, unless that is the class's own name in snake case.
    public_name: ClassVar[str] = ""

    @classmethod
    def operation(cls) -> str:
        """What interceptors and messages call it."""
        return vars(cls).get("public_name") or re.sub("(?<=.)(?=[A-Z])", "_", cls.__name__).lower()


class NewInstance(msgspec.Struct, array_like=True, gc=False):
    id: str
    workflow: str
    arguments: Payload
    #: 0 is the latest.
    version: Count = 0
    #: The module and digest of the workflow that the client called, if that is known.
    home: str = ""
    #: The engine reads no blob, so a client that has the code validates plain arguments which it
    #: offloads. These are their validated form, or why they are invalid.
    validated: Payload = b""
    refusal: UserText = ""


class Start(Request[list[Ref]]):
    """Start all of `instances` or none."""

    traits = Traits(("caller",), is_offline=True, offloads=True)
    instances: list[NewInstance]
    if_exists: IfExists = "same"
    delay: Annotated[float, msgspec.Meta(ge=0, le=MAX_SECONDS)] = 0.0
    signal: SignalReceived | None = None
    tags: dict[str, Tag | None] = {}
    memo: dict[str, bytes] = {}
    headers: Headers = None
    #: New instances run nothing until they are resumed.
    paused: bool = False
    signal_key: str | None = None
    #: They are undos of a workflow on another engine, so their activities are retried as such.
    is_undo: bool = False
    #: Given for a remote call, in hex. The run's id then follows from the instance's, and this is
    #: its salt, so that it has the same keys if it is ever started again.
    seed: Annotated[str, msgspec.Meta(pattern=r"\A([0-9a-f]{32})?\Z")] = ""


class Lookup(Request[Ref]):
    public_name = "get"
    traits = read_traits("caller")
    id: str


class ReadResults(Request[list[Outcome]]):
    """The outcomes of these instances, as far as they have completed without a gap."""

    public_name = "result"
    traits = read_traits("caller", fetches=False)
    refs: Annotated[list[Ref], msgspec.Meta(max_length=1_000)]


class ListInstances(Request[InfoPage]):
    public_name = "instances"
    traits = read_traits("caller", fetches=False)
    statuses: list[Status] | None = None
    workflow: str | None = None
    since: float | None = None
    until: float | None = None
    #: The highest instance number to look at.
    start: Count | None = None
    tags: dict[str, Tag | None] = {}


class Browse(Request[Screen]):
    """A screenful of instances: newest first, or with a `prefix` by id, from `id` on."""

    traits = read_traits(fetches=False)
    filter: ListInstances
    prefix: Annotated[str, msgspec.Meta(max_length=255)] = ""
    id: str | None = None


class PurgeMatching(Request[Tally]):
    public_name = "purge"
    traits = Traits(is_offline=True, urgency=Urgency.PURGING)
    filter: ListInstances
    closed_by: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    closed_since: Annotated[datetime, msgspec.Meta(tz=True)] | None = None


class RetryAll(Request[Tally]):
    public_name = "retry_now"
    traits = Traits(is_offline=True)
    start: Count = 0


class CreateSchedule(Request[None]):
    traits = Traits(is_offline=True, offloads=True)
    id: str
    workflow: str
    arguments: Payload
    timetable: Timetable
    overlap: Overlap
    catch_up: CatchUpPolicy
    replace: bool
    home: str = ""


class ListSchedules(Request[list[ScheduleInfo]]):
    traits = read_traits()


class PauseSchedule(Request[None]):
    traits = Traits(is_offline=True)
    id: str
    is_paused: bool


class TriggerSchedule(Request[Firing]):
    id: str
    overlap: Overlap | None


class BackfillSchedule(Request[int]):
    id: str
    start: Wall
    end: Wall
    overlap: Overlap | None


class DeleteSchedule(Request[None]):
    traits = Traits(is_offline=True, urgency=Urgency.PURGING)
    id: str


class GetStatus(Request[EngineStatus]):
    public_name = "status"
    traits = read_traits()


class ListWorkers(Request[list[WorkerInfo]]):
    public_name = "workers"
    traits = read_traits(is_offline=False)


class DrainWorkers(Request[list[WorkerInfo]]):
    public_name = "drain"
    id: str | None = None
    build: str | None = None


class Addressed(Request[A_co]):
    ref: Ref

    @property
    def number(self) -> int:
        return self.ref.number


class Waiting(Addressed[A_co]):
    """A request whose answer may be long in coming."""

    ticket: Ticket


class AwaitOutcome(Waiting[Outcome]):
    """Answered once the instance is closed or blocked."""

    public_name = "result"
    traits = read_traits("caller")


class AskQuery(Waiting[HandlerResult]):
    public_name = "query"
    traits = read_traits("caller", is_offline=False)
    name: str
    arguments: Payload


class AskUpdate(Waiting[HandlerResult]):
    """Its key makes it safe to repeat."""

    public_name = "update"
    traits = Traits(("caller",), is_idempotent=True)
    name: str
    arguments: Payload
    key: str
    #: The key is the user's, not one that the client made up.
    is_kept: bool
    headers: Headers = None


class AwaitUpdate(Waiting[HandlerResult]):
    public_name = "update_result"
    traits = read_traits("caller", is_offline=False)
    key: str
    #: Without this, one that has not ended is answered at once, as "running".
    waits: bool = True


class ReadStream(Waiting[StreamPage]):
    """Answered once there is a value at `start`, or there never will be."""

    public_name = "stream"
    traits = read_traits("caller")
    name: str
    start: Count
    #: From the page before. It tells the value before `start` from one of a restored store.
    published: float | None = None


class PeekOutcome(Addressed[Outcome]):
    """Answered at once. The wait that has this ticket gets the same answer."""

    public_name = "result"
    traits = read_traits("caller")
    ticket: Ticket


class Describe(Addressed[Info]):
    public_name = "info"
    traits = read_traits("caller", fetches=False)


class ReadHistory(Addressed[HistoryPage]):
    public_name = "history"
    traits = read_traits("caller")
    #: A run's number or id; None is the current run.
    run: int | str | None = None
    start: Count = 0


class BrowseHistory(Addressed[HistoryScreen]):
    """The last screenful of events, or the one that ends just `before` a position."""

    traits = read_traits("caller")
    run: Count | None = None
    before: Position | None = None


class ReadEntries(Addressed[EntryPage]):
    public_name = "export"
    traits = read_traits("caller")
    run: int | str | None = None
    start: Count = 0


class ListRuns(Addressed[list[RunInfo]]):
    public_name = "runs"
    traits = read_traits("caller")


class Send(Addressed[None]):
    traits = Traits(("caller",), is_offline=True, offloads=True)
    signal: SignalReceived
    key: str | None = None


class SendMany(Addressed[None]):
    """Signals of one name: all of them, in order, or none."""

    traits = Send.traits
    name: str
    values: list[Payload]
    key: str | None = None
    headers: Headers = None


class Cancel(Addressed[None]):
    traits = Traits(("caller",), is_offline=True, urgency=Urgency.STOPPING)
    #: Its remote caller passes a cancel on, as a parent does to a child.
    is_from_caller: bool = False


class Pause(Addressed[None]):
    traits = Traits(("caller",), is_offline=True)


class Redrive(Addressed[None]):
    traits = Traits(("caller",), is_offline=True)
    #: Its remote caller is redriven, so it is taken up from a cancel too, as a child is.
    is_with_caller: bool = False


class RetryNow(Addressed[int]):
    traits = Traits(("caller",), is_offline=True)


class Resume(Addressed[None]):
    traits = Traits(("caller",), is_offline=True, needs_code=False)
    #: End only the pause that it was started with, and not one that somebody has asked for.
    is_release: bool = False


class Terminate(Addressed[None]):
    traits = Traits(("caller",), is_offline=True, urgency=Urgency.STOPPING, needs_code=False)
    reason: Annotated[UserText, msgspec.Meta(max_length=MAX_REASON)] = ""


class Purge(Addressed[None]):
    traits = Traits(("caller",), is_offline=True, urgency=Urgency.PURGING, needs_code=False)
