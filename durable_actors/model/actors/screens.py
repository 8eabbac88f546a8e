"""What the dashboard is shown of actors, and of what instances have to do with them."""

from __future__ import annotations

from typing import Literal

import msgspec

from durable_actors.model.actors.info import ActorInfo, ActorStatus
from durable_actors.model.payloads.fields import UserText


class _Screen(msgspec.Struct, array_like=True):
    pass


class ActorGlance(_Screen):
    """An actor in a list. It has only what the actor's record says."""

    id: str
    status: ActorStatus
    reason: UserText
    inbox: int
    #: Its alarms and delayed messages.
    timers: int
    failed: int
    rows: int
    #: The instance that runs its method, or else the one that holds its lock.
    held_by: str | None


class GlanceScreen(_Screen):
    glances: list[ActorGlance]
    #: The id at which the next screen starts, or None after the last.
    next: str | None


class Tie(_Screen):
    """An instance runs a method of an actor, holds its lock, or waits for it."""

    kind: Literal["method", "holds", "ask", "atomic", "lock"]
    actor: str
    id: str
    #: None for a client's `atomic`.
    instance_id: str | None


class ActorScreen(_Screen):
    #: Without its failed messages and alarms, which come a page at a time.
    info: ActorInfo
    #: An actor that is deleted and then made anew has another number.
    number: int
    #: No failed message has a higher number yet.
    serial: int
    alarms: int
    #: The `Ref` of its running method's instance.
    running: tuple[int, float] | None
    #: How many locks and atomics wait for it, and the first of them.
    parked: int
    waiters: list[Tie]
    #: The first of the other actors that its method or its lock's holder holds or waits for.
    onward: list[Tie]
