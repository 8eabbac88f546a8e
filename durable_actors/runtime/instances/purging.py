"""Deleting closed instances: one by request, many by a filter, and old ones by retention.

An instance that is closed and has nothing left running joins a queue, in order of *uptime*, so
that no wall clock, however wrong, can make it old. A child whose parent's run is still open, or
could be redriven, steps out of the queue when its turn comes. It is put back when that run is gone.
One whose undos have failed steps out too, until it is redriven, and a filter takes it only by its
tag.
"""

from __future__ import annotations

import logging
import math

from durable_actors.model.errors import CodecFailed, Refused, StoreDamaged
from durable_actors.model.events import Created
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Purge, PurgeMatching, Tally
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import Prune, Sweep
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.rows import CallRef, Record
from durable_actors.runtime.turn.effects import (
    PlanSweep,
)
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe, listing

#: Instances deleted in one commit. It must fit in the room that a full store keeps for purges.
PAGE = 100
#: A sweep takes this many for each that has joined the queue since the last, so as to keep up.
_PER_ARRIVAL = 2
#: About the room that deleting an instance takes, until that is folded.
_PURGE_BYTES = 2_000

_OPEN = frozenset(status for status in Status if status.is_open)
_REVIVABLE = _OPEN | {Status.FAILED}


def on_purge(instance: Instance, request: Purge | None = None) -> None:
    check_purgeable(instance)
    instance.tables.requeue_children(instance.number)
    instance.delete()
    instance.services.room.on_purged(UNDO_TAG in instance.record.tags)
    instance.services.sweep.plan_soon(instance.batch.now.uptime)


def check_purgeable(instance: Instance) -> None:
    if instance.run_state is not None:
        cure = "terminate" if instance.state is State.DAMAGE else "cancel or terminate"
        raise Refused(f"{instance} is {instance.record.status}; {cure} it first")
    if instance.activities:
        raise Refused(f"{instance} has abandoned activities that still run; wait for them")


def on_prune(instance: Instance, message: Prune) -> None:
    # Another message in this turn may have purged or redriven it.
    if instance.state is State.CLOSED and not instance.activities:
        on_purge(instance)
        message.tally.count += 1


def on_purge_matching(cache: Cache, request: PurgeMatching, reply: Reply) -> None:
    services = cache.services
    found, start = listing.matching(services.tables, request.filter, PAGE)
    tally = Tally(0, start)  # the actors add to it before it is sent
    owing = []
    for number, record in found:
        closed = describe.moment(record.closed or 0)
        is_in_span = (request.closed_since or closed) <= closed <= (request.closed_by or closed)
        if record.done_at is None or not is_in_span or _is_needed(services, record, _OPEN):
            continue
        if _is_kept_by_actor(record):
            continue
        if _owes_undos(record) and UNDO_TAG not in request.filter.tags:
            owing.append(repr(record.id))
        else:
            _prune(cache, number, tally)
    if owing:
        news = "purge leaves what still owes undos: %s. Redrive it, or purge by id or the tag %s"
        services.batch.log(logging.WARNING, news, ", ".join(owing), f"{UNDO_TAG}=failed")
    services.batch.answer(request, reply, tally)


def is_sweep_due(services: Services) -> bool:
    """Under load it does not wait for its alarm, since a small store could fill meanwhile."""
    retention = services.settings.retention
    is_busy = services.tables.newly_done >= PAGE and retention is not None and retention.purges
    return is_busy or services.sweep.due <= services.batch.now.uptime


def request_sweep(services: Services) -> None:
    """It goes the way of a client's purge, so that it too works in a full store."""
    services.sweep.clear()
    services.ask_self(Sweep())


def on_sweep(cache: Cache, request: Sweep, reply: Reply) -> None:
    services = cache.services
    tables, retention = services.tables, services.settings.retention
    assert retention is not None
    most = _PER_ARRIVAL * tables.take_newly_done()
    if services.room.is_rationed:
        most = min(most, tables.store.free(services.room.urgency) // _PURGE_BYTES)
    most = max(most, PAGE)
    if tables.requeue_more(most):
        services.batch.add(PlanSweep(0.0))
    excess = -math.inf if retention.count is None else tables.done_count() - retention.count
    age = math.inf if retention.seconds is None else retention.seconds
    page = tables.oldest_done(most)
    for index, (done_at, number) in enumerate(page):
        if index >= excess and done_at + age > services.batch.now.uptime:
            services.batch.add(PlanSweep(done_at + age))
            return
        record = tables.record(number)
        if record is not None and (_owes_undos(record) or _is_kept_by_actor(record)):
            tables.set_aside(number, number, done_at)
        elif (
            record is not None
            and record.parent is not None
            and _is_needed(services, record, _REVIVABLE)
        ):
            tables.set_aside(record.parent.number, number, done_at)
        else:
            _prune(cache, number, Tally(0, None))
    services.batch.add(PlanSweep(0.0 if len(page) == most else math.inf))


def check_replaceable(instance: Instance) -> None:
    check_purgeable(instance)
    if UNDO_TAG in instance.record.tags:
        raise Refused(f"{instance} still owes undos; redrive or purge it before you replace it")
    if _is_needed(instance.services, instance.record, frozenset()):
        parent = f"instance {instance.record.parent_id!r}"
        raise Refused(
            f"{instance} is a child of {parent}, which still owes undos; redrive that first"
        )


def _is_needed(services: Services, record: Record, statuses: frozenset[Status]) -> bool:
    """Whether the run that started it is its parent's current one, and may yet need it."""
    if record.parent is None or (parent := services.tables.record(record.parent.number)) is None:
        return False
    if parent.status not in statuses and not _owes_undos(parent):
        return False
    return parent.run == record.parent.run or _is_redriven(services, record.parent, parent)


def _is_redriven(services: Services, link: CallRef, parent: Record) -> bool:
    """Whether the parent's run is a redrive of the link's. The child may have yet to hear of it."""
    try:
        opening = next(services.tables.history(link.number, link.run), None)
    except (StoreDamaged, CodecFailed):
        return True
    created = opening and opening.events[0]
    return isinstance(created, Created) and created.run_id == parent.run_id


def _owes_undos(record: Record) -> bool:
    return UNDO_TAG in record.tags and record.status is not Status.TERMINATED


def _is_kept_by_actor(record: Record) -> bool:
    return record.method is not None and record.method.is_kept


def _prune(cache: Cache, number: int, tally: Tally) -> None:
    if (instance := cache.get(Instance, number)) is not None:
        instance.tell(Prune(tally))
