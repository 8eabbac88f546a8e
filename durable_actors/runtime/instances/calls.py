"""What all open calls have in common: they are settled, cancelled, restored and released."""

from __future__ import annotations

from durable_actors.model.events import (
    ActivityScheduled,
    CallFailed,
    CancelCall,
    ChildScheduled,
    Timed,
    is_one_way,
)
from durable_actors.runtime.instances import activities, timers
from durable_actors.runtime.instances.actors import commands, waits
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.messages import Rejoin, Settle, StartChild, StopChild
from durable_actors.runtime.tables.rows import CallRef


def start_child(instance: Instance, command: ChildScheduled) -> None:
    assert instance.run_state is not None
    command.headers = instance.run_state.created.headers
    instance.write(command)
    link, name = _link(instance, command), instance.record.id
    if command.is_again:
        instance.services.outbox.post(Rejoin(link, name, command, is_redriven=True))
    else:
        salt = instance.run_state.created.salt or b""
        instance.services.outbox.post(StartChild(link, name, command, command.run_id, salt))


def on_settle(instance: Instance, message: Settle) -> None:
    run_state, record, call = instance.run_state, instance.record, message.event.call
    if record.sends_in_transit.get(call) == message.run:
        others = {each: run for each, run in record.sends_in_transit.items() if each != call}
        instance.amend(sends_in_transit=others)
        if run_state is None and isinstance(message.event, CallFailed):
            instance.amend(sends_refused=[*record.sends_refused, call])
    elif message.run != record.run:
        return
    if run_state and call in run_state.open:
        instance.offer(message.event)
        if run_state.locks and call in run_state.locks:
            waits.on_locked(instance)


def remember_sends(instance: Instance, run_state: RunState) -> None:
    """A redrive will need the outcomes of the open sends, and of open undos of actors."""
    record = instance.record
    in_transit = {
        call: record.sends_in_transit.get(call, record.run)
        for call, (command, _) in run_state.open.items()
        if is_one_way(command) or commands.is_undo(run_state, command)
    }
    instance.amend(sends_in_transit=in_transit)


def cancel(instance: Instance, event: CancelCall) -> None:
    assert instance.run_state is not None
    command, _ = instance.run_state.open.get(event.call, (None, None))
    is_lock = event.call in (instance.run_state.locks or ())
    instance.write(event)
    if is_lock:
        commands.release(instance, event.call)
    elif isinstance(command, Timed):
        timers.disarm(instance, event.call)
    elif isinstance(command, ActivityScheduled | ChildScheduled) and (
        event.explicit or command.options.on_parent_close != "abandon"
    ):
        if isinstance(command, ChildScheduled):
            instance.services.outbox.post(
                StopChild(_link(instance, command), command.id, terminate=False)
            )
        elif (instance.record.run, event.call) in instance.activities:
            activities.cancel(instance, event.call)


def restore(instance: Instance, run_state: RunState) -> None:
    for command, since in run_state.open.values():
        if isinstance(command, Timed):
            timers.arm(instance, command, since)


def release(instance: Instance, run_state: RunState, terminate: bool) -> None:
    """Deal with the calls that are open when their run closes."""
    for call, (command, _) in run_state.open.items():
        if isinstance(command, ActivityScheduled):
            activities.release(instance, call)
        elif not isinstance(command, ChildScheduled):
            timers.disarm(instance, call)
        elif (policy := command.options.on_parent_close) != "abandon":
            outbox, harshly = instance.services.outbox, terminate or policy == "terminate"
            post = outbox.post_terminate if terminate else outbox.post
            post(StopChild(_link(instance, command), command.id, harshly))


def _link(instance: Instance, command: ChildScheduled) -> CallRef:
    return CallRef(instance.number, instance.record.run, command.call)
