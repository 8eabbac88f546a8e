"""Sleeps, and the deadlines of receives and conditions."""

from __future__ import annotations

from durable_actors.model.events import (
    SignalTaken,
    Timed,
    TimerFired,
    TimerStarted,
    WaitEnded,
)
from durable_actors.runtime.hosting.deadlines import MOMENT, Deadline
from durable_actors.runtime.instances.instance import Instance


def start(instance: Instance, command: Timed) -> None:
    instance.write(command)
    now = instance.batch.now
    if isinstance(command, TimerStarted) and command.wall and command.seconds <= now.wall:
        instance.deadlines.set(_deadline(command.call), now.elapsed + MOMENT)
    else:
        arm(instance, command, now.elapsed)


def arm(instance: Instance, command: Timed, since: float) -> None:
    if isinstance(command, TimerStarted) and command.wall:
        instance.deadlines.set(_deadline(command.call), command.seconds, wall=True)
    elif (length := length_of(command)) is not None:
        instance.deadlines.set(_deadline(command.call), since + max(length, MOMENT))


def length_of(command: Timed) -> float | None:
    return command.seconds if isinstance(command, TimerStarted) else command.timeout


def end(instance: Instance, command: SignalTaken | WaitEnded) -> None:
    instance.write(command)
    disarm(instance, command.call)


def disarm(instance: Instance, call: int) -> None:
    instance.deadlines.clear(_deadline(call))


def on_deadline(instance: Instance, deadline: Deadline) -> None:
    instance.offer(TimerFired(deadline.call))


def _deadline(call: int) -> Deadline:
    return Deadline("timer", call=call)
