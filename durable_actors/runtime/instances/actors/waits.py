"""Says which calls a run awaits, once the search for a deadlock has come upon it.

Only its code can tell a call that it must wait for from one that it has merely made. Hardly any run
is ever asked, and one that has been keeps its record up to date until it closes.
"""

from __future__ import annotations

from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import CaughtUp
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.messages import FindDeadlock, ReportWaits


def on_asked(instance: Instance, message: ReportWaits) -> None:
    if instance.run_state is not None and instance.record.awaited is None:
        instance.amend(awaited={})
    instance.services.outbox.post(message.search)


def on_stepped(instance: Instance, message: CaughtUp) -> None:
    run_state, record, machine = instance.run_state, instance.record, instance.machine
    if run_state is None or run_state.held or instance.state is not State.RUNNING:
        awaited = {}  # what it has yet to hear may end any wait
    elif machine is not None:
        awaited = machine.awaited(record.parent is not None or record.method is not None)
    else:
        return
    if awaited != (before := record.awaited or {}):
        instance.amend(awaited=awaited)
        new = {call for goal in awaited for call in set(awaited[goal]) - set(before.get(goal, ()))}
        if new:
            instance.services.outbox.post(FindDeadlock(instance.number, sorted(new)))
