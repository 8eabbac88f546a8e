"""How runs begin and end: start, timeouts, cancel, terminate, retry and continue-as-new."""

from __future__ import annotations

import logging
import os
from contextlib import suppress

from msgspec.structs import replace

from durable_actors.model import events, ids
from durable_actors.model.errors import (
    StoreDamaged,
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
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.logs import is_private, loggable
from durable_actors.model.requests import Cancel, Terminate
from durable_actors.runtime.hosting.deadlines import MOMENT, Deadline
from durable_actors.runtime.instances import (
    activities,
    calls,
    interceptors,
    metadata,
    queries,
    signals,
    states,
)
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import NEXT_RUN, Proceeded, Unblocked
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.messages import (
    ScheduledRunEnded,
    Settle,
    StopChild,
    StopScheduled,
)
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.turn.effects import (
    AnswerRequests,
    WakeRequests,
)
from durable_actors.runtime.turn.room import NO_ROOM, RoomChanged
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.machine import cut_short

_START, _TIMEOUT, _CLEANUP = Deadline("start"), Deadline("timeout"), Deadline("cleanup")
#: Cleanup that is overdue is cut short only once the workflow is in memory.
_LOOK_AGAIN = 1.0
_UNDOS_CUT = "its undos did not finish"


def open_run(instance: Instance, created: Created) -> None:
    """Begin the history of a run. Its workflow starts after `created.delay`."""
    elapsed = instance.batch.now.elapsed
    if created.deadline is None and created.options.total_timeout is not None:
        created.deadline = elapsed + created.delay + created.options.total_timeout
    created.rules = events.VERSION
    if created.salt is None:
        created.salt = os.urandom(16) if is_private(instance.services.settings.codec) else b""
    instance.transition(states.BeginRun(created))
    known = instance.services.registry.workflow(
        created.workflow, created.version, created.actor is not None
    )
    if known is not None and created.attempt == 1:
        created.defaults = known.parameters.defaults or None
        created.expected = created.expected or known.parameters.digest
    if instance.services.settings.interceptors:
        interceptors.run_opening(instance, created)
    instance.run_state = RunState(created, elapsed)
    instance.write(created)
    arm(instance, instance.run_state)


def arm(instance: Instance, run_state: RunState) -> None:
    """Set the deadlines of the run as a whole."""
    deadlines = instance.deadlines
    if run_state.started_at is None:
        deadlines.set(_START, run_state.starts_at)
    if (timeout := run_state.times_out_at()) is not None:
        deadlines.set(_TIMEOUT, timeout)
    if (until := instance.record.cleanup_until) is not None:
        deadlines.set(_CLEANUP, instance.batch.now.elapsed_of_uptime(until))


def on_start_due(instance: Instance, deadline: Deadline) -> None:
    run_state = instance.run_state
    assert run_state is not None
    instance.offer(Started())
    if run_state.created.options.timeout is not None:
        arm(instance, run_state)
    if run_state.created.delay:
        instance.batch.add(WakeRequests(instance.number, NEXT_RUN))


def hasten(instance: Instance) -> int:
    """End the back-off before a run, and count it."""
    if instance.run_state is None or not instance.run_state.waits_to_retry:
        return 0
    instance.write(Hastened())
    arm(instance, instance.run_state)
    return 1


def on_timeout(instance: Instance, deadline: Deadline) -> None:
    _stop(instance, CancelRequested("timeout"))


def on_cancel(instance: Instance, request: Cancel | StopChild | StopScheduled) -> None:
    if instance.run_state is not None and not instance.run_state.cancel_requested:
        is_from_outside = isinstance(request, Cancel) and not request.is_from_caller
        _stop(instance, CancelRequested("cancel", is_from_outside))


def _stop(instance: Instance, event: CancelRequested) -> None:
    run_state = instance.run_state
    assert run_state is not None
    instance.deadlines.clear(_TIMEOUT)
    # A run that continues another has whatever that one would have had to clean up.
    is_continued = (
        event.cause == "cancel" and instance.record.run > 1 and run_state.created.attempt == 1
    )
    if run_state.started_at is None and not is_continued:
        instance.write(event)
        close(instance, Closed("cancelled", is_imposed=True))
        return
    (instance.hold if run_state.started_at is None else instance.offer)(event)
    instance.amend(is_stopping=True)
    if (
        instance.record.status is Status.BLOCKED
        and run_state.events > instance.services.settings.max_events
    ):
        instance.transition(states.TryAgain())  # no limit stands in the way of a cancel
    if instance.number in instance.services.room.claims:
        instance.services.room.doubt(instance.number)
        instance.tell(RoomChanged())
    if instance.record.cleanup_until is None:
        _time_cleanup(instance, run_state)


def on_undoing(instance: Instance, mark: events.Undoing) -> None:
    instance.write(mark)
    instance.services.room.note_undoing(instance.number, True)


def on_unblocked(instance: Instance, message: Unblocked) -> None:
    """Cleanup could not run while the instance was blocked, so its time starts again."""
    if instance.run_state is not None and instance.run_state.stopping:
        _time_cleanup(instance, instance.run_state)
    if instance.number in instance.services.room.claims:
        instance.tell(RoomChanged())  # it may have to be blocked again


def on_room_changed(instance: Instance, message: RoomChanged) -> None:
    """Block an instance whose claim on the store's room has waited too long, or let it go on."""
    is_ours = instance.state is State.OBSTACLE and instance.record.reason.startswith(NO_ROOM)
    if (reason := instance.services.room.reason_of(instance.number)) is None:
        if is_ours:
            instance.transition(states.TryAgain())
    elif is_ours or instance.state in states.WITH_CODE | states.PASSING:
        if instance.backlog is not None and instance.backlog.count():
            drop_surplus_runs(instance, 1)  # the step that would do so may be what does not fit
        instance.block(State.OBSTACLE, reason)


def on_proceeded(instance: Instance, message: Proceeded) -> None:
    if instance.record.cleanup_until is None:
        on_unblocked(instance, Unblocked())
    elif instance.run_state is not None:
        arm(instance, instance.run_state)


def _time_cleanup(instance: Instance, run_state: RunState) -> None:
    if (limit := run_state.created.options.cleanup_timeout) is not None:
        instance.amend(cleanup_until=instance.batch.now.uptime + limit)
        arm(instance, run_state)


def on_cleanup_due(instance: Instance, deadline: Deadline) -> None:
    assert instance.run_state is not None
    room = instance.services.room
    is_told = not any(isinstance(each, CancelRequested) for each in instance.run_state.held)
    if instance.state in states.PASSING and is_told:
        instance.deadlines.set(_CLEANUP, instance.batch.now.elapsed + _LOOK_AGAIN)
    elif instance.state is not State.RUNNING:
        instance.amend(cleanup_until=None)
    elif instance.batch.now.is_before_uptime(instance.record.cleanup_until):
        arm(instance, instance.run_state)
    elif room.is_rationed and not room.take_step(
        instance.number, instance.record, instance.run_state, [cut_short()]
    ):
        instance.deadlines.set(_CLEANUP, instance.batch.now.elapsed + _LOOK_AGAIN)
    else:
        returned, cut = instance.machine.cut_short() if instance.machine else ([], cut_short())
        for mark in returned:
            instance.write(mark)
        close(instance, cut)


def on_terminate(instance: Instance, request: Terminate) -> None:
    if instance.run_state is not None:
        closed = Closed("terminated", reason=request.reason, is_imposed=True)
        if instance.run_state.is_undoing:
            left = instance.machine.undos_left() if instance.machine else ""
            closed.reason = "; ".join(filter(None, (closed.reason, left or _UNDOS_CUT)))
            closed.has_undos_left = True
        had_children = instance.run_state.had_children
        close(instance, closed)
        if had_children:
            instance.flush()  # so that those which close in this turn see that it needs no news


def on_stop_child(instance: Instance, message: StopChild) -> None:
    # The id may belong to a stranger, if starting the child clashed with it.
    if instance.record.parent != message.parent:
        return
    if message.terminate:
        on_terminate(instance, Terminate(instance.ref, "its parent closed"))
    else:
        on_cancel(instance, message)


def close(instance: Instance, closed: Closed) -> None:
    """End the current run, and either begin the next or end the instance."""
    run_state = instance.run_state
    assert run_state is not None
    unheard = run_state.held_cancel() if run_state.cancel_requested else None
    if run_state.stopping:
        closed = _overrule(closed, run_state)
    instance.write(closed)
    instance.flush_history()
    instance.drop_machine()
    if instance.number in instance.services.room.claims:
        instance.services.room.doubt(instance.number)
    if run_state.is_undoing:
        instance.services.room.end_undoing(instance.number, closed.has_undos_left)
    if instance.services.settings.interceptors:
        interceptors.run_closed(instance, run_state, closed)
    if run_state.open:
        calls.release(instance, run_state, terminate=closed.ending == "terminated")
    if run_state.locks:
        commands.release(instance)
    if instance.deadlines.active:
        for deadline in (_START, _TIMEOUT, _CLEANUP):
            instance.deadlines.clear(deadline)
    for note in closed.notes:
        metadata.note(instance, note)
    if run_state.had_children:
        instance.tables.requeue_children(instance.number)
        instance.services.sweep.plan(instance.batch.now.uptime)
    if run_state.updates:
        queries.cut_off(instance, run_state)
    if (successor := _successor(instance, run_state, closed)) is not None:
        _hand_over(instance, run_state, successor)
        if unheard is not None:
            _stop(instance, unheard)
    else:
        _end(instance, run_state, closed)


def _overrule(closed: Closed, run_state: RunState) -> Closed:
    """A timeout always ends in failure, and a cancel that was heard wins over continue-as-new."""
    # If the timeout is still held, the run has ended on an earlier input, and so in time.
    is_late = run_state.stopping == "timeout" and CancelRequested("timeout") not in run_state.held
    if is_late and closed.ending != "terminated":
        created = run_state.created
        by_run = run_state.started_at is not None and created.options.timeout is not None
        if by_run and run_state.deadline is not None:
            ends_at = (run_state.started_at or 0) + (created.options.timeout or 0)
            by_run = ends_at < run_state.deadline
        name = "timeout" if by_run else "total_timeout"
        limit = getattr(created.options, name)
        length = "" if limit is None else f" of {limit:g} s"
        failure = Failure.of(TimedOut(f"the workflow did not end within its {name}{length}"))
        failure = failure.caused_by(closed.failure)
        return _imposed(closed, Closed("failed", failure=failure))
    if closed.ending == "continued" and run_state.has_heard_cancel:
        return _imposed(closed, Closed("cancelled"))
    return closed


def _imposed(own: Closed, closed: Closed) -> Closed:
    closed.notes, closed.is_imposed = own.notes, True
    closed.reason, closed.has_undos_left = own.reason, own.has_undos_left
    closed.has_owing_child = own.has_owing_child
    return closed


def _successor(instance: Instance, run_state: RunState, closed: Closed) -> Created | None:
    services, created = instance.services, run_state.created
    if closed.ending == "continued":
        pinned = created.pinned and closed.name == created.workflow
        definition = services.registry.workflow(closed.name, closed.version)
        assert definition is not None, "the machine has checked"
        options = created.options if pinned else definition.options
        if options.waits_for != created.options.waits_for:
            options = replace(options, waits_for=created.options.waits_for)
        successor = Created(
            closed.name, closed.value, ids.run_after(created.run_id), MOMENT, options, pinned
        )
        successor.deadline, successor.version = run_state.deadline, definition.version
        successor.headers, successor.lineage = created.headers, closed.lineage
        return successor
    retry = created.options.retry
    if (
        closed.failure is None
        or retry is None
        or run_state.has_heard_cancel
        or closed.owes_undos
        or run_state.is_reopened
        or not retry.allows(created.attempt, closed.failure)
    ):
        return None
    delay = max(retry.delay(created.attempt, services.random.random()), MOMENT)
    if run_state.deadline is not None and services.batch.now.elapsed + delay >= run_state.deadline:
        return None
    news = loggable(services.settings.codec, closed.failure)
    services.batch.log(
        logging.WARNING, "%s failed and is run again in %.3g s: %s", str(instance), delay, news
    )
    again = replace(
        created, arguments=run_state.arguments, run_id=ids.run_after(created.run_id), delay=delay
    )
    again.attempt, again.deadline = created.attempt + 1, run_state.deadline
    return again


def _hand_over(instance: Instance, run_state: RunState, successor: Created) -> None:
    tables, record = instance.tables, instance.record
    untaken = run_state.untaken(tables.history(instance.number, record.run))
    successor.last_signal = signals.pass_on(instance, run_state, untaken)
    if record.run == 1:
        tables.put_origin(instance.number, tables.origin(instance.number))
    run, oldest = record.run + 1, record.oldest_run
    # A failed attempt's history is evidence, and is kept unless the retries are endless.
    retry = successor.options.retry
    if successor.attempt == 1 or (retry is not None and retry.attempts is None):
        is_short = tables.store.is_short or (
            successor.last_signal and signals.lacks_room_to_drain(instance)
        )
        while run - oldest >= (1 if is_short else instance.services.settings.keep_runs):
            tables.drop_history(instance.number, oldest)
            oldest += 1
    instance.amend(run=run, oldest_run=oldest, sends_in_transit={})
    successor.salt = run_state.created.salt or b""  # a new one would differ after a restore
    open_run(instance, successor)


def drop_surplus_runs(instance: Instance, keep: int) -> None:
    """A lowered `keep_runs` must make room now, as a full store may let no run come to its end."""
    services, record, oldest = instance.services, instance.record, instance.record.oldest_run
    with suppress(StoreDamaged):  # whoever reads that run will say so
        while record.run - oldest >= keep and not services.is_offline:
            closing = services.tables.closing(instance.number, oldest)
            if closing is None or closing[0].ending != "continued":
                break
            services.tables.drop_history(instance.number, oldest)
            instance.amend(oldest_run=(oldest := oldest + 1))


def _end(instance: Instance, run_state: RunState, closed: Closed) -> None:
    if instance.record.is_paused:
        activities.proceed(instance)  # those that it has abandoned
    if closed.ending in ("failed", "cancelled") or closed.has_undos_left:
        calls.remember_sends(instance, run_state)
    instance.run_state = None
    instance.transition(states.End(closed, run_state, instance.batch.now.wall))
    services, record = instance.services, instance.record
    instance.batch.add(AnswerRequests(instance.number, describe.outcome(record, closed)))
    services.outbox.on_closed(record.id)
    if record.schedule is not None:
        services.outbox.post(ScheduledRunEnded(record.schedule, instance.number))
    if record.method is not None:
        for audit in services.method_auditors:
            audit(instance.number)
        commands.report_end(instance, run_state, closed)
    elif record.parent is not None:
        if not (closed.is_imposed and _is_gone_for_good(instance, record.parent)):
            tell_parent(instance, closed)
    elif closed.failure is not None:
        services.batch.log(
            logging.WARNING,
            "%s failed: %s",
            str(instance),
            loggable(services.settings.codec, closed.failure),
        )


def _is_gone_for_good(instance: Instance, parent: CallRef) -> bool:
    """Then the news of each child in a cascade would only take room on its way to nobody."""
    record = instance.tables.record(parent.number)
    return record is None or record.status in (Status.TERMINATED, Status.COMPLETED)


def tell_parent(instance: Instance, closed: Closed) -> None:
    parent = instance.record.parent
    assert parent is not None
    instance.services.outbox.post(
        Settle(parent.number, parent.run, _news_for_parent(instance, parent, closed))
    )


def _news_for_parent(instance: Instance, parent: CallRef, closed: Closed) -> Settlement:
    if closed.ending == "completed":
        return CallCompleted(parent.call, closed.value)
    if closed.failure is not None:
        failure, attempts = closed.failure, instance.record.attempts
    elif closed.ending == "terminated":
        why = f": {closed.reason}" if closed.reason else ""
        failure, attempts = Failure.of(WorkflowTerminated(f"{instance} was terminated{why}")), 1
    else:
        failure, attempts = Failure.of(WorkflowCancelled(f"{instance} was cancelled")), 1
    return CallFailed(parent.call, replace(failure, owes_undos=closed.owes_undos), attempts)
