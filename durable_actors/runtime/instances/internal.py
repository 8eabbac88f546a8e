"""What is told to instance actors, besides requests, deadlines and other actors' messages."""

from __future__ import annotations

from typing import ClassVar

import msgspec

from durable_actors.model.limits import Urgency
from durable_actors.model.ports import ReportKind
from durable_actors.model.requests import Tally, Traits
from durable_actors.runtime.hosting.protocol import Ask
from durable_actors.runtime.tables.messages import StopChild
from durable_actors.runtime.turn.overflow import TaskQueue

#: The topic of requests that wait for the next run to start, for blobs, for a replay, or for
#: code that is postponed. A failed commit does not take their waking back.
NEXT_RUN = "run"


def needs_code(message: object) -> bool:
    """Whether the workflow must be replayed before this is handled."""
    if isinstance(message, Ask):
        return message.request.traits.needs_code
    return not (
        isinstance(message, Refill) or (isinstance(message, StopChild) and message.terminate)
    )


class TaskReport(msgspec.Struct, gc=False):
    """News from the transport of one attempt of an activity."""

    kind: ReportKind
    task_id: bytes
    run: int
    call: int
    payload: bytes


class Refill(msgspec.Struct):
    """A queue has room for the calls that the instance has parked."""

    queue: TaskQueue


class Quarantined(msgspec.Struct):
    """Any message for an instance that is damaged."""

    message: object


class Replayed(msgspec.Struct):
    """Today's code has replayed a run that has signals which were set aside."""


class Unblocked(msgspec.Struct):
    """The workflow has caught up with all that was held for it."""


class Proceeded(msgspec.Struct):
    """The instance has left a passing state."""


class CaughtUp(msgspec.Struct):
    """An instance that reports its waits has done all that it can for now."""


class Hasten(msgspec.Struct):
    """Part of retrying everything now."""

    tally: Tally


class Prune(msgspec.Struct):
    """Purge the instance if it is still closed, and count that."""

    tally: Tally


class Sweep(msgspec.Struct):
    """The engine's own request to apply its retention. No client can make it."""

    traits: ClassVar[Traits] = Traits(urgency=Urgency.PURGING)
