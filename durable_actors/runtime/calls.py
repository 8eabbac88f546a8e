"""What all open calls have in common: they are settled, cancelled, restored and released."""

from __future__ import annotations

from durable_actors.model.events import (
    ActivityScheduled,
    CancelCall,
    ChildScheduled,
    Timed,
)
from durable_actors.runtime import activities, timers
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.ledger import Ledger
from durable_actors.runtime.mail import Settle, StartChild, StopChild
from durable_actors.runtime.records import Link


def start_child(instance: Instance, command: ChildScheduled) -> None:
    instance.write(command)
    instance.turn.post(StartChild(_link(instance, command), instance.record.id, command))


def on_settle(instance: Instance, letter: Settle) -> None:
    ledger = instance.ledger
    if ledger and letter.run == instance.record.run and letter.event.call in ledger.open:
        instance.offer(letter.event)


def cancel(instance: Instance, event: CancelCall) -> None:
    assert instance.ledger is not None
    command, _ = instance.ledger.open.get(event.call, (None, None))
    instance.write(event)
    if isinstance(command, Timed):
        timers.disarm(instance, event.call)
    elif isinstance(command, ActivityScheduled | ChildScheduled) and (
        event.explicit or command.options.on_parent_close != "abandon"
    ):
        if isinstance(command, ChildScheduled):
            instance.turn.post(StopChild(_link(instance, command), command.id, terminate=False))
        elif (instance.record.run, event.call) in instance.jobs:
            activities.cancel(instance, event.call)


def restore(instance: Instance, ledger: Ledger) -> None:
    for command, since in ledger.open.values():
        if isinstance(command, Timed):
            timers.arm(instance, command, since)


def release(instance: Instance, ledger: Ledger, terminate: bool) -> None:
    """Deal with the calls that are open when their run closes."""
    for call, (command, _) in ledger.open.items():
        if isinstance(command, ActivityScheduled):
            activities.release(instance, call)
        elif not isinstance(command, ChildScheduled):
            timers.disarm(instance, call)
        elif (policy := command.options.on_parent_close) != "abandon":
            harshly = terminate or policy == "terminate"
            instance.turn.post(StopChild(_link(instance, command), command.id, harshly))


def _link(instance: Instance, command: ChildScheduled) -> Link:
    return Link(instance.number, instance.record.run, command.call)
