"""How runs begin and end: start, timeouts, cancel, terminate, retry and continue-as-new."""

from __future__ import annotations

import logging

from msgspec.structs import replace

from durable_actors.model import events, ids
from durable_actors.model.errors import (
    TimedOut,
    WorkflowCancelled,
    WorkflowTerminated,
)
from durable_actors.model.events import (
    CallCompleted,
    CallFailed,
    CancelRequested,
    Closed,
    Created,
    Hastened,
    Settlement,
    Started,
)
from durable_actors.model.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.logs import loggable
from durable_actors.model.requests import Cancel, Terminate
from durable_actors.runtime import activities, calls, notices, observers, questions, views
from durable_actors.runtime.deadlines import MOMENT, Deadline
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.ledger import Ledger
from durable_actors.runtime.mail import ScheduledRunEnded, Settle, StopChild, StopScheduled
from durable_actors.runtime.messages import Unblocked
from durable_actors.runtime.records import Link
from durable_actors.workflow.closing import cut_short

_START, _TIMEOUT, _CLEANUP = Deadline("start"), Deadline("timeout"), Deadline("cleanup")
_UNDOS_CUT = "its undos did not finish"

log = logging.getLogger("durable_actors.engine")


def open_run(instance: Instance, created: Created) -> None:
    """Begin the history of a run. Its workflow starts after `created.delay`."""
    record, elapsed = instance.record, instance.turn.now.elapsed
    if created.deadline is None and created.options.total_timeout is not None:
        created.deadline = elapsed + created.delay + created.options.total_timeout
    record.workflow, record.run_id, instance.is_dirty = created.workflow, created.run_id, True
    record.version, created.rules = created.version, events.VERSION
    known = instance.turn.registry.workflow(created.workflow, created.version)
    if known is not None and created.attempt == 1:
        created.defaults = known.parameters.defaults or None
    if instance.turn.settings.interceptors:
        observers.run_opening(instance, created)
    instance.ledger = Ledger(created, elapsed)
    instance.write(created)
    arm(instance, instance.ledger)


def arm(instance: Instance, ledger: Ledger) -> None:
    """Set the deadlines of the run as a whole."""
    deadlines = instance.deadlines
    if ledger.started_at is None:
        deadlines.set(_START, ledger.starts_at)
    if (timeout := ledger.times_out_at()) is not None:
        deadlines.set(_TIMEOUT, timeout)
    if (until := instance.record.cleanup_until) is not None:
        deadlines.set(_CLEANUP, instance.turn.now.elapsed_of_uptime(until))


def on_start_due(instance: Instance, deadline: Deadline) -> None:
    ledger = instance.ledger
    assert ledger is not None
    instance.offer(Started())
    if ledger.created.options.timeout is not None:
        arm(instance, ledger)
    if ledger.created.delay:
        instance.turn.after_commit(instance.turn.waits.stir, instance.number, questions.NEXT_RUN)


def hasten(instance: Instance) -> int:
    """End the back-off before a run, and count it."""
    if instance.ledger is None or not instance.ledger.waits_to_retry:
        return 0
    instance.write(Hastened())
    arm(instance, instance.ledger)
    return 1


def on_timeout(instance: Instance, deadline: Deadline) -> None:
    _stop(instance, CancelRequested("timeout"))


def on_cancel(instance: Instance, request: Cancel | StopChild | StopScheduled) -> None:
    if instance.ledger is not None and not instance.ledger.cancel_requested:
        _stop(instance, CancelRequested("cancel"))


def _stop(instance: Instance, event: CancelRequested) -> None:
    ledger = instance.ledger
    assert ledger is not None
    instance.deadlines.clear(_TIMEOUT)
    if ledger.started_at is None:
        instance.write(event)
        close(instance, Closed("cancelled", is_imposed=True))
        return
    instance.offer(event)
    if instance.is_blocked and ledger.events > instance.turn.settings.max_events:
        instance.unblock()  # no limit stands in the way of a cancel
    if instance.record.cleanup_until is None:
        _time_cleanup(instance, ledger)


def on_unblocked(instance: Instance, message: Unblocked) -> None:
    """Cleanup could not run while the instance was blocked, so its time starts again."""
    if instance.ledger is not None and instance.ledger.stopping:
        _time_cleanup(instance, instance.ledger)


def _time_cleanup(instance: Instance, ledger: Ledger) -> None:
    if (limit := ledger.created.options.cleanup_timeout) is not None:
        instance.record.cleanup_until = instance.turn.now.uptime + limit
        instance.is_dirty = True
        arm(instance, ledger)


def on_cleanup_due(instance: Instance, deadline: Deadline) -> None:
    assert instance.ledger is not None
    if instance.is_held:
        instance.record.cleanup_until, instance.is_dirty = None, True
    elif instance.turn.now.is_before_uptime(instance.record.cleanup_until):
        arm(instance, instance.ledger)
    else:
        returned, cut = instance.machine.cut_short() if instance.machine else ([], cut_short())
        for mark in returned:
            instance.write(mark)
        close(instance, cut)


def on_terminate(instance: Instance, request: Terminate) -> None:
    if instance.ledger is not None:
        closed = Closed("terminated", reason=request.reason, is_imposed=True)
        if instance.ledger.is_undoing:
            left = instance.machine.undos_left() if instance.machine else ""
            closed.reason = "; ".join(filter(None, (closed.reason, left or _UNDOS_CUT)))
            closed.has_undos_left = True
        close(instance, closed)


def on_stop_child(instance: Instance, letter: StopChild) -> None:
    # The id may belong to a stranger, if starting the child clashed with it.
    if instance.record.parent != letter.parent:
        return
    if letter.terminate:
        on_terminate(instance, Terminate(instance.ref, "its parent closed"))
    else:
        on_cancel(instance, letter)


def close(instance: Instance, closed: Closed) -> None:
    """End the current run, and either begin the next or end the instance."""
    record, ledger = instance.record, instance.ledger
    assert ledger is not None
    if ledger.stopping:
        closed = _overrule(closed, ledger)
    instance.write(closed)
    instance.flush_history()
    instance.drop_machine()
    if instance.turn.settings.interceptors:
        observers.run_closed(instance, ledger, closed)
    if ledger.open:
        calls.release(instance, ledger, terminate=closed.ending == "terminated")
    if instance.deadlines.active:
        for deadline in (_START, _TIMEOUT, _CLEANUP):
            instance.deadlines.clear(deadline)
    for note in closed.notes:
        notices.note(instance, note)
    if ledger.had_children:
        instance.turn.catalog.requeue_children(instance.number)
        instance.turn.plan_sweep(instance.turn.now.uptime)
    if ledger.updates:
        questions.cut_off(instance, ledger)
    record.status = Status.PAUSED if record.is_paused else Status.RUNNING
    record.reason, record.slow_code, record.is_blocked_by_check = "", None, False
    record.cleanup_until = None
    instance.is_blocked, instance.is_dirty = instance.turn.is_dormant, True
    if (successor := _successor(instance, ledger, closed)) is not None:
        _hand_over(instance, ledger, successor)
    else:
        _end(instance, ledger, closed)


def _overrule(closed: Closed, ledger: Ledger) -> Closed:
    """A timeout always ends in failure, and a cancel wins over continue-as-new."""
    # A run that ends on an input from before a timeout that is still held has ended in time.
    is_late = ledger.stopping == "timeout" and CancelRequested("timeout") not in ledger.held
    if is_late and closed.ending != "terminated":
        created = ledger.created
        by_run = ledger.started_at is not None and created.options.timeout is not None
        if by_run and ledger.deadline is not None:
            by_run = (ledger.started_at or 0) + (created.options.timeout or 0) < ledger.deadline
        name = "timeout" if by_run else "total_timeout"
        limit = getattr(created.options, name)
        length = "" if limit is None else f" of {limit:g} s"
        failure = Failure.of(TimedOut(f"the workflow did not end within its {name}{length}"))
        failure = failure.caused_by(closed.failure)
        return _imposed(closed, Closed("failed", failure=failure))
    if closed.ending == "continued" and ledger.cancel_requested:
        return _imposed(closed, Closed("cancelled"))
    return closed


def _imposed(own: Closed, closed: Closed) -> Closed:
    closed.notes, closed.is_imposed = own.notes, True
    closed.reason, closed.has_undos_left = own.reason, own.has_undos_left
    return closed


def _successor(instance: Instance, ledger: Ledger, closed: Closed) -> Created | None:
    turn, created = instance.turn, ledger.created
    if closed.ending == "continued":
        pinned = created.pinned and closed.name == created.workflow
        definition = turn.registry.workflow(closed.name, closed.version)
        assert definition is not None, "the machine has checked"
        options = created.options if pinned else definition.options
        successor = Created(
            closed.name, closed.value, ids.run_after(created.run_id), MOMENT, options, pinned
        )
        successor.deadline, successor.version = ledger.deadline, definition.version
        successor.headers = created.headers
        return successor
    retry = created.options.retry
    if (
        closed.failure is None
        or retry is None
        or ledger.cancel_requested
        # Another attempt would build on what the last has left half undone.
        or closed.has_undos_left
        or ledger.is_reopened
        or not retry.allows(created.attempt, closed.failure)
    ):
        return None
    delay = max(retry.delay(created.attempt, turn.random.random()), MOMENT)
    if ledger.deadline is not None and turn.now.elapsed + delay >= ledger.deadline:
        return None
    news = loggable(turn.settings.codec, closed.failure)
    turn.after_commit(
        log.warning, "%s failed and is run again in %.3g s: %s", str(instance), delay, news
    )
    again = replace(
        created, arguments=ledger.arguments, run_id=ids.run_after(created.run_id), delay=delay
    )
    again.attempt, again.deadline = created.attempt + 1, ledger.deadline
    return again


def _hand_over(instance: Instance, ledger: Ledger, successor: Created) -> None:
    catalog, record = instance.turn.catalog, instance.record
    untaken = ledger.untaken(catalog.history(instance.number, record.run))
    if record.run == 1:
        catalog.put_origin(instance.number, catalog.origin(instance.number))
    record.run, record.sends_in_mail = record.run + 1, {}
    # A failed attempt's history is evidence, and is kept unless there can be no end to them.
    retry = successor.options.retry
    if successor.attempt == 1 or (retry is not None and retry.attempts is None):
        while record.run - record.oldest_run >= instance.turn.settings.keep_runs:
            catalog.drop_history(instance.number, record.oldest_run)
            record.oldest_run += 1
    open_run(instance, successor)
    for signal in untaken:
        instance.write(signal)


def _end(instance: Instance, ledger: Ledger, closed: Closed) -> None:
    turn, record = instance.turn, instance.record
    instance.ledger = None
    if record.is_paused:
        record.is_paused = False
        activities.proceed(instance)
    record.status, record.closed = Status(closed.ending), turn.now.wall
    record.reason = "; ".join(str(part) for part in (closed.failure, closed.reason) if part)
    if closed.has_undos_left:
        record.tags = {**record.tags, UNDO_TAG: "failed"}
    elif ledger.is_reopened:
        record.tags = {name: value for name, value in record.tags.items() if name != UNDO_TAG}
    record.calls_done, record.attempts = ledger.calls_done, ledger.created.attempt
    if closed.ending in ("failed", "cancelled"):
        calls.remember_sends(instance, ledger)
    if ledger.unread or ledger.set_aside or ledger.returned:
        record.unread, record.set_aside = ledger.unread_counts(), ledger.set_aside_counts()
        record.notes = [*record.notes, *ledger.set_aside_notes()]
    turn.effects.append((turn.waits.notify, instance.number, views.outcome(record, closed)))
    if record.schedule is not None:
        turn.post(ScheduledRunEnded(record.schedule, instance.number))
    if record.parent is not None:
        tell_parent(instance, closed)
    elif closed.failure is not None:
        turn.after_commit(
            log.warning,
            "%s failed: %s",
            str(instance),
            loggable(turn.settings.codec, closed.failure),
        )


def tell_parent(instance: Instance, closed: Closed) -> None:
    parent = instance.record.parent
    assert parent is not None
    instance.turn.post(
        Settle(parent.number, parent.run, _news_for_parent(instance, parent, closed))
    )


def _news_for_parent(instance: Instance, parent: Link, closed: Closed) -> Settlement:
    if closed.ending == "completed":
        return CallCompleted(parent.call, closed.value)
    if closed.failure is not None:
        return CallFailed(parent.call, closed.failure, instance.record.attempts)
    if closed.ending == "terminated":
        why = f": {closed.reason}" if closed.reason else ""
        return CallFailed(
            parent.call, Failure.of(WorkflowTerminated(f"{instance} was terminated{why}"))
        )
    return CallFailed(parent.call, Failure.of(WorkflowCancelled(f"{instance} was cancelled")))
