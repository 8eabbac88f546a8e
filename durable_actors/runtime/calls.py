"""What all open calls have in common: they are settled, cancelled, restored and released."""

from __future__ import annotations

from durable_actors.model import ids
from durable_actors.model.events import (
    ActivityScheduled,
    CallFailed,
    CancelCall,
    ChildScheduled,
    SignalSent,
    Timed,
)
from durable_actors.runtime import activities, timers
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.ledger import Ledger
from durable_actors.runtime.mail import Rejoin, Settle, StartChild, StopChild
from durable_actors.runtime.records import Link


def start_child(instance: Instance, command: ChildScheduled) -> None:
    assert instance.ledger is not None
    command.headers = instance.ledger.created.headers
    instance.write(command)
    link, name = _link(instance, command), instance.record.id
    if command.is_again:
        instance.turn.post(Rejoin(link, name, command, is_redriven=True))
    else:
        run_id = ids.run_after(instance.record.run_id, command.call)
        instance.turn.post(StartChild(link, name, command, run_id))


def on_settle(instance: Instance, letter: Settle) -> None:
    ledger, record, call = instance.ledger, instance.record, letter.event.call
    if record.sends_in_mail.get(call) == letter.run:
        del record.sends_in_mail[call]
        instance.is_dirty = True
        if ledger is None and isinstance(letter.event, CallFailed):
            record.sends_refused.append(call)
    elif letter.run != record.run:
        return
    if ledger and call in ledger.open:
        instance.offer(letter.event)


def remember_sends(instance: Instance, ledger: Ledger) -> None:
    """A redrive will need the outcomes of the sends that are open now, at the close."""
    record = instance.record
    record.sends_in_mail = {
        call: record.sends_in_mail.get(call, record.run)
        for call, (command, _) in ledger.open.items()
        if isinstance(command, SignalSent)
    }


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
