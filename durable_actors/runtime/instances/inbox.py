"""What is told to instance actors, besides letters and deadlines."""

from __future__ import annotations

from typing import Any, ClassVar

import msgspec

from durable_actors.model.limits import Urgency
from durable_actors.model.ports import Reply, ReportKind
from durable_actors.model.requests import Addressed, Tally, Traits


class Ask(msgspec.Struct):
    """A client's request, and where its answer goes."""

    request: Addressed[Any]
    reply: Reply


class TaskReport(msgspec.Struct, gc=False):
    """News from the transport of one attempt of an activity."""

    kind: ReportKind
    task_id: bytes
    run: int
    call: int
    payload: bytes


class Wake(msgspec.Struct):
    """Asks for nothing. An instance that is told it loads, and does whatever is due."""


class Unblocked(msgspec.Struct):
    """The workflow has caught up with all that was held for it."""


class Hasten(msgspec.Struct):
    """Part of retrying everything now."""

    tally: Tally


class Prune(msgspec.Struct):
    """Purge the instance if it is still closed, and count that."""

    tally: Tally


class Sweep(msgspec.Struct):
    """The engine's own request to apply its retention. No client can make it."""

    traits: ClassVar[Traits] = Traits(urgency=Urgency.PURGING)
