"""What is to happen outside the store once a commit has succeeded. `Loop.act` carries these out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import msgspec

from durable_actors.model.ports import Reply
from durable_actors.model.requests import Outcome, Rejection, Waiting
from durable_actors.runtime.turn.overflow import TaskQueue
from durable_broker import Route


class _Effect(msgspec.Struct, gc=False):
    pass


class PutTask(_Effect):
    """Its fields are the arguments of `Transport.put`."""

    task_id: bytes
    route: Route
    payload: bytes
    group: int
    watched: bool
    recovered: bool
    follows: bool


class CancelTask(_Effect):
    task_id: bytes


class RemoveTask(_Effect):
    task_id: bytes


class ParkCalls(_Effect):
    """Its fields are the arguments of `Overflow.change`."""

    queue: TaskQueue
    number: int
    calls: int | None


class SetAlarm(_Effect):
    clock: bytes
    due: float
    number: int


class PlanSweep(_Effect):
    uptime: float


class DeferRequest(_Effect):
    request: Waiting[Any]
    reply: Reply
    topic: object


class WakeRequests(_Effect):
    """Those that were deferred on this topic are asked again."""

    number: int
    topic: object


class AnswerRequests(_Effect):
    """The instance has ended or is blocked. With a ticket, only that caller has given up."""

    number: int
    outcome: Outcome | Rejection
    ticket: bytes | None = None


class Observe(_Effect):
    """Tells a logger or an interceptor."""

    tell: Callable[[], object]


Effect = (
    PutTask
    | CancelTask
    | RemoveTask
    | ParkCalls
    | SetAlarm
    | PlanSweep
    | DeferRequest
    | WakeRequests
    | AnswerRequests
    | Observe
)
