"""What follows from a worker's report on an activity: its result, a retry or a wait.

A result is fenced three times. The broker takes it only from the task's holder, its task id must
be that of the current attempt, and recording it ends the call.
"""

from __future__ import annotations

from durable_actors.model import tasks
from durable_actors.model.errors import CodecFailed
from durable_actors.model.events import (
    CallCancelled,
    CallCompleted,
    CallFailed,
    Validated,
)
from durable_actors.model.failures.failure import Failure
from durable_actors.model.payloads import outages
from durable_actors.runtime.hosting.deadlines import MOMENT
from durable_actors.runtime.instances import activities
from durable_actors.runtime.instances.codecs import blocks
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import TaskReport
from durable_actors.runtime.tables.rows import PendingActivity
from durable_actors.runtime.turn.effects import (
    CancelTask,
    RemoveTask,
)
from durable_actors.store.room.accounts import cost_of

#: How long a call waits when its worker's codec has failed, unless its instance is resumed.
CODEC_DELAY = 60.0
#: And how long when its worker is waiting for too many blobs of its instance.
CONGESTION_DELAY = 5.0
#: The shortest and longest wait of a call whose arguments a worker could not take.
UNFIT_DELAYS = 0.1, 10.0
#: The reports that do not wait for room. A crash could lose them too, and the attempt goes on.
_PASSING_NEWS = ("note", "taken")

_FETCH_FAILURES = tasks.WorkerFetchFailed.__name__, tasks.WorkerOutage.__name__
_CODEC_FAILURES = (
    *_FETCH_FAILURES,
    tasks.WorkerCodecFailed.__name__,
    tasks.WorkerCongested.__name__,
)


def on_report(instance: Instance, report: TaskReport) -> None:
    pending, room = instance.activities.get((report.run, report.call)), instance.services.room
    if room.claims and report.kind not in _PASSING_NEWS:
        room.withdraw(instance.number, report.task_id)
    if (
        pending is None
        or (pending.task or activities.task_id(instance.number, pending)) != report.task_id
    ):
        return instance.batch.add(RemoveTask(report.task_id))
    ending = None
    if report.kind == "done":
        ending = tasks.decode_ending(report.payload, instance.services.settings.max_value_size)
    is_weighed = room.is_rationed and report.kind != "taken"
    if is_weighed and not _takes_room(instance, pending, report, ending):
        return
    if ending is not None and report.payload[:1] == tasks.CANCELLED and not pending.is_cancelling:
        # A restore has taken the cancel back, so this call still wants all its work done.
        activities.withdraw(instance, pending)
        activities.lose(instance, pending)
    elif ending is not None:
        if instance.transfers is not None:
            ending = _refusal(instance, ending) or ending
        if isinstance(ending, bytes):
            activities.end(instance, pending, CallCompleted(report.call, ending))
        elif tasks.is_unfit(ending) and not pending.is_cancelling:
            _await_other_code(instance, pending, ending)
        elif (failure := tasks.counted_failure(ending, pending.command.options.retry)) is not None:
            _fail(instance, pending, failure)
        else:
            activities.withdraw(instance, pending)
            activities.lose(instance, pending)
    elif report.kind == "note" and report.payload.startswith((tasks.FETCHED, tasks.NOT_STORED)):
        _on_transfer(instance, pending, report.payload)
    elif report.kind == "note":
        fits = len(report.payload) <= instance.services.settings.max_value_size
        if fits and not _refusal(instance, report.payload):
            if report.payload.startswith(tasks.VALIDATED):
                pending.validated = report.payload.removeprefix(tasks.VALIDATED)
                if instance.run_state is not None and pending.run == instance.record.run:
                    instance.write(Validated(report.call, pending.validated))
            else:
                pending.checkpoint = report.payload
            activities.save(instance, pending)
    elif report.kind == "claimed":
        _reclaim(instance, pending)
    elif report.kind == "taken":
        size = 0 if pending.is_stored else len(pending.command.arguments)
        if room.take_optional(cost_of(size, 1)):
            pending.is_out = True
            activities.save(instance, pending)
    else:
        activities.withdraw(instance, pending)
        if report.kind == "lost" or pending.is_cancelling:
            activities.lose(instance, pending)
        else:
            if pending.is_out:
                pending.is_out = False
                activities.save(instance, pending)
            activities.enqueue(instance, pending)


def _takes_room(
    instance: Instance, pending: PendingActivity, report: TaskReport, ending: bytes | Failure | None
) -> bool:
    """Count a report towards the turn. One that does not fit is dealt with here."""
    services, name = instance.services, pending.command.name
    if isinstance(ending, bytes):
        size, what = len(ending), f"the result of activity {name!r}"
    else:  # the call may now be stored, with its arguments
        size = len(tasks.encode(ending or report.payload))
        size += 0 if pending.is_stored or pending.is_cancelling else len(pending.command.arguments)
        what = f"the next attempt of activity {name!r}"
    if services.room.take(cost := cost_of(size, 1)):
        return True
    if report.kind == "note":
        activities.log_news(instance, pending, "sent a checkpoint that the store has no room for")
    elif report.kind == "done" and pending.is_cancelling:
        activities.end(instance, pending, CallCancelled(report.call))
    else:
        waiting = report.kind, report.task_id, report.payload
        what += f" ({size:,} bytes)"
        services.room.claim(instance.number, report.task_id, cost, what, waiting)
    return False


def _refusal(instance: Instance, reported: object) -> Failure | None:
    """If the codec refuses what a worker has sent, it is as if the worker's own codec had."""
    try:
        instance.tables.pipeline.screen(reported)
    except CodecFailed as error:
        return Failure.of(tasks.WorkerCodecFailed(str(error)))
    return None


def is_codec_failure(failure: Failure | None) -> bool:
    return failure is not None and failure.type in _CODEC_FAILURES


def _on_transfer(instance: Instance, pending: PendingActivity, note: bytes) -> None:
    if note != tasks.FETCHED:
        reason = note.removeprefix(tasks.NOT_STORED).decode(errors="replace")
        _set_failure(instance, pending, Failure.of(tasks.WorkerCodecFailed(reason)))
        activities.save(instance, pending)
    elif pending.failure is not None and pending.failure.type in _FETCH_FAILURES:
        _set_failure(instance, pending, None)
        pending.refusals = 0
        activities.save(instance, pending)


def _await_codec(instance: Instance, pending: PendingActivity, failure: Failure) -> None:
    """It is no fault of the activity, so no attempt is spent."""
    chance, delay = instance.services.random.random(), CODEC_DELAY
    activities.withdraw(instance, pending)
    if failure.type == tasks.WorkerCongested.__name__:
        return activities.wait(instance, pending, CONGESTION_DELAY * (1 - chance / 2))
    if failure.type == tasks.WorkerOutage.__name__:
        is_first = pending.failure is None or pending.failure.type != failure.type
        pending.refusals = 1 if is_first else pending.refusals + 1
        delay = outages.delay(pending.refusals, chance)
    _set_failure(instance, pending, failure)
    activities.wait(instance, pending, delay)


def retry_after_restart(instance: Instance) -> None:
    """A restart is how a missing key is put back, so calls that lacked one wait no longer."""
    services = instance.services
    if instance.transfers is not None and not services.is_offline:
        before = services.opened_at + CODEC_DELAY
        activities.hasten(
            instance, lambda each: blocks.is_blocking(each) and (each.not_before or 0) < before
        )


def _set_failure(instance: Instance, pending: PendingActivity, failure: Failure | None) -> None:
    was_blocking, pending.failure = blocks.is_blocking(pending), failure
    if instance.transfers is not None and blocks.is_blocking(pending):
        blocks.block(instance, pending)
    elif was_blocking:
        blocks.reconsider(instance)


def _fail(instance: Instance, pending: PendingActivity, failure: Failure) -> None:
    services, command, retry = instance.services, pending.command, pending.command.options.retry
    if pending.is_cancelling:
        activities.end(instance, pending, CallCancelled(command.call))
    elif services.blob_io is not None and is_codec_failure(failure):
        _await_codec(instance, pending, failure)
    elif retry is None or not retry.allows(pending.attempt, failure):
        activities.end(instance, pending, CallFailed(command.call, failure, pending.attempt))
    else:
        delay = max(retry.delay(pending.attempt, services.random.random()), failure.retry_after)
        activities.log_news(
            instance, pending, f"failed and is tried again in {delay:.3g} s", failure
        )
        activities.withdraw(instance, pending)
        pending.attempt += 1
        pending.task, pending.losses = b"", 0
        _set_failure(instance, pending, failure)
        activities.wait(instance, pending, delay)


def _await_other_code(instance: Instance, pending: PendingActivity, failure: Failure) -> None:
    """During a deploy, the next worker may have the right code already."""
    if not tasks.is_unfit(pending.failure):
        activities.log_news(
            instance, pending, "waits for a worker with the code that its caller had", failure
        )
    services = instance.services
    activities.withdraw(instance, pending)
    _set_failure(instance, pending, failure)
    pending.refusals += 1
    (shortest, longest), queue_until = UNFIT_DELAYS, pending.queue_until
    activities.wait(
        instance, pending, min(shortest + (services.batch.now.elapsed - pending.since) / 4, longest)
    )
    if queue_until is not None:  # it has yet to find its worker
        pending.queue_until = queue_until
        activities.save(instance, pending)
        activities.arm_queue(instance, pending, earliest=services.batch.now.elapsed + MOMENT)


def _reclaim(instance: Instance, pending: PendingActivity) -> None:
    """A worker has run the task all through the restart, so it was not lost after all."""
    activities.unpark(instance, pending)
    pending.is_out, pending.not_before, pending.losses = True, None, max(pending.losses - 1, 0)
    instance.deadlines.clear(activities.deadline_of("retry", pending))
    activities.save(instance, pending)
    if pending.is_cancelling:
        instance.batch.add(CancelTask(activities.task_id(instance.number, pending)))
