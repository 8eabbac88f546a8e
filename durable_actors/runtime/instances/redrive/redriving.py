"""Who may ask for a redrive: a client, an actor for its method, and a parent for its child."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from durable_actors.model.actors.changes import actor_label
from durable_actors.model.errors import Refused, StoreDamaged
from durable_actors.model.events import Closed
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.requests import Redrive
from durable_actors.runtime.instances import lifecycle, signals, starts
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.redrive import plans
from durable_actors.runtime.instances.redrive.reopening import carry_out
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.messages import FindDeadlock, Rejoin
from durable_actors.runtime.visibility import describe


def on_redrive(instance: Instance, request: Redrive) -> None:
    tables, record = instance.tables, instance.record
    if (method := record.method) is not None:
        actor = actor_label((method.actor, method.id))
        raise Refused(f"{instance} has run a method of {actor}; redrive that actor, or its caller")
    may_owe = record.status in plans.REDRIVEN_WITH_PARENT or (
        not record.status.is_open and UNDO_TAG in record.tags
    )
    if may_owe and (plan := plans.plan_undos(tables, instance)):
        instance.services.room.admit_redrive(instance.number)
        return carry_out(instance, plan)
    if record.status not in (
        plans.REDRIVEN_WITH_PARENT if request.is_with_caller else [Status.FAILED]
    ):
        raise Refused(f"{instance} is {record.status}; only a failed one can be redriven")
    if record.parent is not None and plans.has_taken(tables, record.parent):
        raise Refused(f"the parent of {instance} has taken its failure; redrive the parent")
    plan = plans.plan_run(tables, instance.number, record)
    plans.check_descendants(tables, instance.number, plan)
    carry_out(instance, plan)


def plan_method(instance: Instance, has_changed: bool) -> Callable[[], None] | None:
    """What redrives a failed method, or else `Refused`. `has_changed` is of its actor's state.

    None says that it is to begin anew on that state, since nothing of it stands.
    """
    tables, record = instance.tables, instance.record
    if record.status not in plans.REDRIVEN_WITH_PARENT:
        raise Refused(f"{instance} is {record.status}, so it cannot be redriven")
    if (plan := plans.plan_undos(tables, instance)) is None:
        plan = plans.plan_run(tables, instance.number, record)
        plans.check_descendants(tables, instance.number, plan)
        if has_changed and plans.has_done_nothing(tables, instance.number, record):
            return None
        if has_changed:
            why = f"its actor's version or state has changed since it failed with {record.reason}"
            raise Refused(f"{instance} cannot be redriven: {why}")
    return partial(carry_out, instance, plan)


def on_rejoin(instance: Instance, message: Rejoin) -> None:
    """Become the child of the parent's new run."""
    services = instance.services
    if instance.state is State.PURGED:
        return signals.refuse(services, message.parent, starts.purged_child(message.command))
    instance.amend(parent=message.parent)
    if instance.run_state is not None:
        if services.registry.actors:  # it may be waiting for one that its parent now holds
            services.outbox.post(FindDeadlock(message.parent.number, [message.parent.call]))
        return
    try:
        answer = _plan_or_ending(instance, message)
    except Refused as refusal:
        return signals.refuse(services, message.parent, refusal)
    except StoreDamaged as damage:
        lost = Refused(f"{instance} cannot be taken up again: {describe.unreadable(damage)}")
        return signals.refuse(services, message.parent, lost)
    if isinstance(answer, Closed):
        return lifecycle.tell_parent(instance, answer)
    carry_out(instance, answer)


def _plan_or_ending(child: Instance, message: Rejoin) -> plans.RedrivePlan | Closed:
    tables, record = child.tables, child.record
    if message.is_redriven and message.command.is_again and plans.has_gone_wrong(record):
        return plans.plan_undo_child(tables, child.number, record)
    if message.is_redriven and record.status in plans.REDRIVEN_WITH_PARENT:
        with suppress(Refused):  # then its ending stands
            return plans.plan_run(tables, child.number, record)
    closing = tables.closing(child.number, record.run)
    assert closing is not None
    return closing[0]
