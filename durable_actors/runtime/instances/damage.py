"""An open instance whose history cannot be read. It is blocked, and no other is affected.

Nothing can be added to that history, so the instance takes no input but `terminate`.
"""

from __future__ import annotations

from durable_actors.model import requests
from durable_actors.model.errors import Refused, StoreDamaged
from durable_actors.model.events import Created
from durable_actors.runtime.hosting.protocol import Ask
from durable_actors.runtime.instances import lifecycle, signals
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import Quarantined, Refill, TaskReport
from durable_actors.runtime.instances.starts import SignalWithStart
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.messages import Deliver, Rejoin, StopChild
from durable_actors.runtime.visibility import describe


def quarantine(instance: Instance, damage: StoreDamaged) -> None:
    record, now = instance.record, instance.batch.now
    blank = Created(record.workflow, b"\x90", record.run_id, version=record.version)
    instance.run_state = RunState(blank, now.elapsed)
    instance.run_state.started_at = now.elapsed
    instance.services.room.note_undoing(instance.number, False)
    instance.block(State.DAMAGE, describe.unreadable(damage))


def on_quarantined(instance: Instance, quarantined: Quarantined) -> None:
    message = quarantined.message
    damage = StoreDamaged(f"{instance} is blocked: {instance.record.reason}")
    if _terminates(instance, message):
        _begin_anew(instance)
        instance.on_receive(message)
    elif isinstance(message, Ask | SignalWithStart) and not _needs_no_history(message.request):
        instance.batch.answer(message.request, message.reply, requests.rejection(damage))
    elif isinstance(message, Ask | TaskReport | Refill | Rejoin):
        instance.on_receive(message)
    elif isinstance(message, Deliver):
        signals.refuse(instance.services, message.sender, Refused(str(damage)))


def _needs_no_history(request: requests.Request[object]) -> bool:
    traits = request.traits
    return (traits.is_read and traits.is_offline) or isinstance(request, requests.Purge)


def _terminates(instance: Instance, message: object) -> bool:
    if isinstance(message, StopChild):
        return message.terminate and message.parent == instance.record.parent
    return isinstance(message, Ask) and isinstance(message.request, requests.Terminate)


def _begin_anew(instance: Instance) -> None:
    """Give it an empty run, to record its end in."""
    assert instance.run_state is not None
    instance.tables.drop_pending_activities(instance.number)
    commands.release(instance)
    instance.amend(run=instance.record.run + 1)
    lifecycle.open_run(instance, instance.run_state.created)
