"""Says which calls a run awaits, once the search for a deadlock has come upon it.

Only its code can tell a call that it must wait for from one that it has merely made. Hardly any run
is ever asked, and one that has been keeps its record up to date until it closes. While it cannot
tell, that record is empty, and the next engine wakes it.
"""

from __future__ import annotations

from durable_actors.model.events import ActorsCalled, ChildScheduled, is_one_way
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import CaughtUp
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.messages import FindDeadlock, ReportWaits


def on_asked(instance: Instance, message: ReportWaits) -> None:
    if instance.run_state is not None and instance.record.awaited is None:
        instance.amend(awaited={})
    instance.services.outbox.post(message.search)


def on_locked(instance: Instance) -> None:
    """Others now wait for it, so a call that it has made already may close a cycle."""
    assert instance.run_state is not None
    calls = (command for command, _ in instance.run_state.open.values())
    if instance.record.awaited is None and any(map(_may_wait_for_actors, calls)):
        instance.amend(awaited={})


def _may_wait_for_actors(command: object) -> bool:
    return isinstance(command, ActorsCalled | ChildScheduled) and not is_one_way(command)


def on_stepped(instance: Instance, message: CaughtUp) -> None:
    run_state, record, machine = instance.run_state, instance.record, instance.machine
    if run_state is None:
        return instance.amend(awaited=None)
    if run_state.held or instance.state is not State.RUNNING:
        awaited: dict[int, list[int]] = {}  # what it has yet to hear may end any wait
    elif machine is not None:
        awaited = {0: []} | machine.awaited(record.parent is not None or record.method is not None)
    else:
        return
    if awaited != (before := record.awaited or {}):
        instance.amend(awaited=awaited)
        new = {call for goal in awaited for call in set(awaited[goal]) - set(before.get(goal, ()))}
        if new:
            instance.services.outbox.post(FindDeadlock(instance.number, sorted(new)))
