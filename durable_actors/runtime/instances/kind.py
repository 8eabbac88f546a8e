"""Instances as a kind of actor: how one is found, loaded and kept, and which part handles what."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from durable_actors.model import events, requests
from durable_actors.model.errors import DurableError, NotFound, StoreDamaged
from durable_actors.model.info import Info, Status
from durable_actors.model.ports import Reply, Report
from durable_actors.runtime.hosting.cache import Cache, Kind
from durable_actors.runtime.hosting.deadlines import Deadline
from durable_actors.runtime.hosting.protocol import Ask, Handlers, Residency, Wake
from durable_actors.runtime.instances import (
    activities,
    administration,
    calls,
    damage,
    internal,
    lifecycle,
    metadata,
    purging,
    queries,
    reports,
    signals,
    starts,
    timers,
)
from durable_actors.runtime.instances.actors import commands, waits
from durable_actors.runtime.instances.codecs import blocks
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.redrive import redriving
from durable_actors.runtime.instances.states import PASSING, State
from durable_actors.runtime.tables import messages
from durable_actors.runtime.turn.effects import AnswerRequests, ParkCalls, RemoveTask
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.turn.room import STEP, RoomChanged
from durable_actors.runtime.visibility import describe, reads

#: A parent with this many open children counts as busy.
MANY_CHILDREN = 16
#: So does one whose timer is due in this many seconds, unless it has fewer events than this.
SOON, SHORT_HISTORY = 1.0, 24
# Looking a member up on its enum is slow, and this is needed for each instance in each turn.
_POSTPONED = State.POSTPONED


def _load(cache: Cache, number: int) -> Instance | None:
    tables = cache.services.tables
    if (record := tables.record(number)) is None:
        return None
    instance, run_state = cache.build(Instance, number, record, False), None
    if record.status.is_open:
        try:
            run_state = instance.run_state = cache.services.loading.run_state(number, record.run)
        except StoreDamaged as error:
            damage.quarantine(instance, error)
            return instance
        instance.last_active = run_state.written_at
        if run_state.is_undoing:
            cache.services.room.note_undoing(number, True)
        lifecycle.arm(instance, run_state)
        calls.restore(instance, run_state)
        lifecycle.drop_surplus_runs(instance, cache.services.settings.keep_runs)
    if record.busy:
        activities.restore(instance, describe.activities_of(tables, number, record, run_state))
        blocks.restore(instance)
        # A replay would succeed, so it must not be what ends a block for lack of room.
        if instance.state is State.RETRYING and (reason := cache.services.room.reason_of(number)):
            instance.block(State.OBSTACLE, reason)
        reports.retry_after_restart(instance)
    return instance


def _residency(instance: Instance) -> Residency:
    services, number, state = instance.services, instance.number, instance.state
    if instance.transfers is not None and instance.transfers.is_awaited(state):
        return "pinned"
    if state is _POSTPONED:
        has_work_done = instance.machine is not None or instance.unfinished is not None
        # Loaded anew, one that waits for room would run its step again, only to be refused.
        has_work_done |= services.room.has_claim(number, STEP)
        is_awaited = services.pending.has(number, internal.NEXT_RUN)
        return "pinned" if has_work_done or is_awaited else "busy"
    # Those who ask again of a method that has ended ask its actor, so nobody would unpin it.
    has_gone = state is State.PURGED or (state is State.CLOSED and instance.record.method)
    if number in services.batch.asked_again and not has_gone:
        return "pinned"
    if instance.unfinished is not None and services.pacing.is_waiting(number):
        return "pinned"
    run_state = instance.run_state
    if instance.activities and not (instance.parked and _waits_for_a_worker(instance)):
        return "busy"
    if run_state is None:
        return "cheap" if instance.activities else "done"
    if run_state.children >= MANY_CHILDREN:
        return "busy"
    if run_state.events < SHORT_HISTORY:
        return "cheap"
    due = instance.record.due
    return "busy" if due is not None and due < services.batch.now.elapsed + SOON else "idle"


def _waits_for_a_worker(instance: Instance) -> bool:
    is_offered = instance.services.transport.is_offered
    return not any(is_offered(*queue.route[:2]) for queue in instance.parked or ())


def route_report(cache: Cache, report: Report) -> None:
    kind, task_id, payload = report
    number, run, call, _ = activities.address_of(task_id)
    if (instance := cache.get(Instance, number)) is not None:
        instance.tell(internal.TaskReport(kind, task_id, run, call, payload))
    else:
        cache.services.batch.add(RemoveTask(task_id))


def route_refills(cache: Cache) -> None:
    for queue in cache.services.overflow.crowded:
        for number in queue.next_in_line():
            if (instance := cache.get(Instance, number)) is not None:
                instance.tell(internal.Refill(queue))
            else:
                cache.services.batch.add(ParkCalls(queue, number, None))


def _route_request(cache: Cache, request: requests.Addressed[Any], reply: Reply) -> None:
    instance = cache.get(Instance, request.number)
    if instance is None and isinstance(request, requests.PeekOutcome):  # a wait for an actor
        given_up = requests.rejection(describe.purged())
        cache.services.batch.add(AnswerRequests(request.number, given_up, request.ticket))
    if instance is None or instance.record.created != request.ref.created:
        raise describe.purged()
    instance.tell(Ask(request, reply))


def _route_by_number(cache: Cache, message: messages.Settle | messages.StopScheduled) -> None:
    if (instance := cache.get(Instance, message.number)) is not None:
        instance.tell(message)


def _route_question(cache: Cache, message: messages.ReportWaits) -> None:
    if (instance := cache.get(Instance, message.number)) is None:
        return cache.services.outbox.post(message.search)
    instance.tell(message)


def _route_stop(cache: Cache, message: messages.StopChild) -> None:
    if (instance := starts.find(cache, message.id)) is not None:
        instance.tell(message)


def _route_signal(cache: Cache, message: messages.Deliver) -> None:
    if (instance := starts.find(cache, message.target)) is not None:
        return instance.tell(message)
    missing = NotFound(f"there is no instance {message.target!r} to send to")
    signals.refuse(cache.services, message.sender, missing)


def _on_ask(instance: Instance, ask: Ask) -> None:
    kind = type(ask.request)
    try:
        if instance.state is State.PURGED:
            raise describe.purged()
        if kind in _RUNNING_CODE:
            answer = _RUNNING_CODE[kind](instance, ask.request, ask.reply)
        else:
            answer = _REQUESTS[kind](instance, ask.request)
    except DurableError as error:
        answer = requests.rejection(error)
    instance.batch.answer(ask.request, ask.reply, answer)


def _outcome(instance: Instance, request: requests.AwaitOutcome | requests.PeekOutcome) -> object:
    outcome = describe.stored_outcome(instance.tables, instance.number, instance.record)
    if outcome.status is Status.BLOCKED and instance.state in PASSING:  # today's code may yet fit
        if isinstance(request, requests.AwaitOutcome):
            return Deferred(internal.NEXT_RUN)
        outcome = requests.Outcome(Status.RUNNING, outcome.workflow)
    if isinstance(request, requests.PeekOutcome):
        instance.batch.add(AnswerRequests(instance.number, outcome, request.ticket))
    return reads.or_deferred(request, outcome)


def _describe(instance: Instance, request: requests.Describe) -> Info:
    tables, pending = instance.tables, instance.activities.values()
    now, is_offered = instance.batch.now, instance.services.transport.is_offered
    return describe.describe(
        tables, instance.number, instance.record, instance.run_state, pending, now, is_offered
    )


#: Each returns its answer. The store could answer the reads, but not as today's code would.
_REQUESTS: Handlers = {
    requests.AwaitOutcome: _outcome,
    requests.PeekOutcome: _outcome,
    requests.Describe: _describe,
    requests.Send: signals.on_send,
    requests.SendMany: signals.on_send_many,
    requests.Cancel: lifecycle.on_cancel,
    requests.Terminate: lifecycle.on_terminate,
    requests.AwaitUpdate: queries.on_await_update,
    requests.Pause: administration.on_pause,
    requests.Resume: administration.on_resume,
    requests.RetryNow: administration.on_retry_now,
    requests.Redrive: redriving.on_redrive,
    requests.Purge: purging.on_purge,
}
#: These get the reply too, since the watchdog answers in their place if the code gets stuck.
_RUNNING_CODE: dict[type, Callable[[Instance, Any, Reply], object]] = {
    requests.AskQuery: queries.on_query,
    requests.AskUpdate: queries.on_update,
}

_DEADLINES: dict[str, Callable[[Instance, Deadline], None]] = {
    "start": lifecycle.on_start_due,
    "timeout": lifecycle.on_timeout,
    "cleanup": lifecycle.on_cleanup_due,
    "timer": timers.on_deadline,
    "retry": activities.on_deadline,
    "queue": activities.on_deadline,
    "total": activities.on_deadline,
    "outage": blocks.on_deadline,
}

_MESSAGES: Handlers = {
    Ask: _on_ask,
    Wake: queries.on_wake,
    Deadline: lambda instance, deadline: _DEADLINES[deadline.kind](instance, deadline),
    internal.TaskReport: reports.on_report,
    internal.Refill: activities.on_refill,
    RoomChanged: lifecycle.on_room_changed,
    internal.Replayed: signals.offer_again,
    internal.Unblocked: lifecycle.on_unblocked,
    internal.Proceeded: lifecycle.on_proceeded,
    internal.CaughtUp: waits.on_stepped,
    messages.ReportWaits: waits.on_asked,
    internal.Prune: purging.on_prune,
    internal.Hasten: administration.on_retry_now,
    internal.Quarantined: damage.on_quarantined,
    starts.SignalWithStart: starts.on_signal_with_start,
    messages.Deliver: signals.on_deliver,
    messages.Settle: calls.on_settle,
    messages.Rejoin: redriving.on_rejoin,
    messages.StopChild: lifecycle.on_stop_child,
    messages.StopScheduled: lifecycle.on_cancel,
}

#: What comes out of a step.
_COMMANDS: Handlers = {
    events.ActivityScheduled: activities.schedule,
    events.ChildScheduled: calls.start_child,
    events.CancelCall: calls.cancel,
    events.SignalSent: signals.send,
    events.ActorsCalled: commands.send,
    events.WorkflowTold: commands.send,
    events.TimerStarted: timers.start,
    events.ReceiveStarted: timers.start,
    events.WaitStarted: timers.start,
    events.SignalTaken: signals.on_taken,
    events.WaitEnded: timers.end,
    events.UpdateCompleted: queries.complete,
    events.Closed: lifecycle.close,
    events.ProgressSet: metadata.set_progress,
    events.TagsSet: metadata.set_tags,
    events.MemoSet: metadata.set_memo,
    events.Published: metadata.publish,
    events.Noted: metadata.on_noted,
    events.ValueRecorded: Instance.write,
    events.SignalSetAside: signals.on_set_aside,
    **dict.fromkeys(events.Mark.__args__, Instance.write),
    events.SignalWanted: signals.on_wanted,
    events.Undoing: lifecycle.on_undoing,
}

INSTANCES = Kind(
    Instance,
    handlers={**_MESSAGES, **_COMMANDS},
    load=_load,
    requests={
        **dict.fromkeys([*_REQUESTS, *_RUNNING_CODE], _route_request),
        requests.Start: starts.on_start,
        requests.RetryAll: administration.on_retry_all,
        requests.PurgeMatching: purging.on_purge_matching,
        internal.Sweep: purging.on_sweep,
    },
    messages={
        messages.StartChild: starts.on_start_child,
        messages.Rejoin: starts.on_start_child,
        messages.StartTold: starts.on_start_told,
        messages.ReportWaits: _route_question,
        messages.Deliver: _route_signal,
        messages.Settle: _route_by_number,
        messages.StopChild: _route_stop,
        messages.StopScheduled: _route_by_number,
    },
    residency=_residency,
)
