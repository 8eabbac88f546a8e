"""Keeps an instance blocked for just as long as a codec stands in its way.

When a worker's codec fails, the call keeps that failure, and so it is stored. An instance is
blocked while one of its calls has such a failure, and carries on when the last has got past it.
When the engine's own transfer meets an outage that lasts, a deadline has the instance try again.
"""

from __future__ import annotations

from durable_actors.model import tasks
from durable_actors.model.info import Status
from durable_actors.model.limits import printable
from durable_actors.model.payloads import outages
from durable_actors.runtime.hosting.deadlines import Deadline
from durable_actors.runtime.hosting.protocol import Wake
from durable_actors.runtime.instances import states
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.rows import PendingActivity

_FINAL = tasks.WorkerCodecFailed.__name__, tasks.WorkerFetchFailed.__name__


def is_blocking(pending: PendingActivity) -> bool:
    if pending.failure is None:
        return False
    is_outage = pending.failure.type == tasks.WorkerOutage.__name__
    return pending.failure.type in _FINAL or (is_outage and pending.refusals >= outages.TRIES)


def block(instance: Instance, pending: PendingActivity) -> None:
    if instance.run_state is not None and pending.run == instance.record.run:
        assert pending.failure is not None
        instance.block(State.OBSTACLE, printable(pending.failure.message))


def restore(instance: Instance) -> None:
    """A replay would succeed, so it must not be what decides whether the block is over."""
    record = instance.record
    if record.status is Status.BLOCKED and instance.state is State.RETRYING and _is_held(instance):
        instance.block(State.OBSTACLE, record.reason, record.slow_code)


def reconsider(instance: Instance) -> None:
    """Something has got past its codec. The status changes once the workflow has caught up."""
    if instance.state is State.OBSTACLE and not _is_held(instance):
        instance.transition(states.Recover())
        instance.tell(Wake())


def on_deadline(instance: Instance, deadline: Deadline) -> None:
    reconsider(instance)


def _is_held(instance: Instance) -> bool:
    run = instance.record.run
    return instance.transfers is not None and any(
        pending.run == run and is_blocking(pending) for pending in instance.activities.values()
    )
