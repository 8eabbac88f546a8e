"""Messages from an instance to another, or to actors."""

from __future__ import annotations

import zlib
from typing import NamedTuple

import msgspec

from durable_actors.model.actors.changes import Changes
from durable_actors.model.events import (
    ActorsCalled,
    ChildScheduled,
    Headers,
    Settlement,
    SignalReceived,
    WorkflowTold,
)
from durable_actors.model.failures.failure import Failure
from durable_actors.model.payloads.fields import EngineBytes
from durable_actors.runtime.tables.rows import CallRef, MethodRef


class _Message(msgspec.Struct, array_like=True):
    pass


class StartChild(_Message, tag=0):
    parent: CallRef
    parent_id: str
    command: ChildScheduled
    #: For the child. Format 1 has none.
    run_id: str = ""
    salt: bytes = b""


class StopChild(_Message, tag=1):
    parent: CallRef
    id: str
    terminate: bool


class Deliver(_Message, tag=2):
    sender: CallRef
    target: str
    signal: SignalReceived


class Settle(_Message, tag=3):
    """How a call ended. A run that is over, or no longer waits for it, ignores it."""

    number: int
    run: int
    event: Settlement


class Rejoin(_Message, tag=4):
    """From a parent that was redriven, to a child that its new run waits for."""

    parent: CallRef
    parent_id: str
    command: ChildScheduled
    is_redriven: bool


class StopScheduled(_Message, tag=5):
    number: int


class ScheduledRunEnded(_Message, tag=6):
    schedule: int
    number: int


class CallActors(_Message, tag=8):
    sender: CallRef
    command: ActorsCalled
    #: The ids and keys of all that its methods set off follow from this.
    seed: bytes
    headers: Headers
    #: The calls of the locks on its actor that its run waits for.
    locks: list[int]
    #: Its run would not hear of a refusal, so a full inbox must take it all the same.
    is_unheeded: bool = False


class StartTold(_Message, tag=9):
    sender: CallRef
    command: WorkflowTold
    seed: bytes
    headers: Headers


class ReleaseLocks(_Message, tag=10):
    """With a call of 0, all those of the run."""

    holder: CallRef


class MethodEnded(_Message, tag=11):
    method: MethodRef
    number: int
    #: The state that it began with, if the actor had none.
    defaults: dict[str, bytes] | None
    changes: Changes | None
    failure: Failure | None
    attempts: int
    #: For interceptors: the instance's id, and for how long its last run was open.
    id: str = ""
    seconds: float = 0.0


class FindDeadlock(_Message, tag=12):
    """An instance has come to wait for these calls."""

    number: int
    calls: list[int]


class ReportWaits(_Message, tag=13):
    """An instance is to say from now on which calls it awaits, and then to pass `search` on."""

    number: int
    search: FindDeadlock


class PackedStop(NamedTuple):
    """A `StopChild` as it is packed. The child is its number, or its id if it has none yet."""

    parent: CallRef
    child: int | str
    terminate: bool


class StopChildren(_Message, tag=7):
    """Many stops in one stored row. The outbox unpacks it, so no actor is told it.

    Each number is stored as its distance from the one before. In a fan-out those are all alike,
    and compress to almost nothing.
    """

    packed: EngineBytes

    @classmethod
    def of(cls, stops: list[PackedStop]) -> StopChildren:
        rows, number, call, last = [], 0, 0, 0
        for parent, child, terminate in stops:
            if isinstance(child, int):
                child, last = child - last, child
            rows.append((parent.number - number, parent.run, parent.call - call, child, terminate))
            number, call = parent.number, parent.call
        return cls(zlib.compress(msgspec.msgpack.encode(rows)))

    def stops(self) -> list[PackedStop]:
        stops, number, call, last = [], 0, 0, 0
        for numbers, run, calls, child, terminate in _decode_stops(zlib.decompress(self.packed)):
            number, call = number + numbers, call + calls
            if isinstance(child, int):
                child = last = last + child
            stops.append(PackedStop(CallRef(number, run, call), child, terminate))
        return stops


_decode_stops = msgspec.msgpack.Decoder(list[tuple[int, int, int, int | str, bool]]).decode

ActorsMessage = CallActors | ReleaseLocks | MethodEnded | FindDeadlock
Message = (
    StartChild
    | StopChild
    | Deliver
    | Settle
    | Rejoin
    | StopScheduled
    | ScheduledRunEnded
    | ActorsMessage
    | StartTold
    | ReportWaits
)
