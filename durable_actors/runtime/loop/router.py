"""Which part handles each request, letter, message, deadline and command."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from durable_actors.model import events, requests
from durable_actors.model.errors import DurableError, NotFound
from durable_actors.model.info import Info, Status
from durable_actors.model.ports import Reply, Report
from durable_actors.model.requests import Outcome, Request, rejection
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import (
    activities,
    administration,
    calls,
    lifecycle,
    metadata,
    purging,
    queries,
    redrive,
    signals,
    starts,
    timers,
)
from durable_actors.runtime.instances.deadlines import Deadline
from durable_actors.runtime.instances.inbox import (
    Ask,
    Hasten,
    Prune,
    Sweep,
    TaskReport,
    Unblocked,
    Wake,
)
from durable_actors.runtime.instances.instance import Instance, Rules
from durable_actors.runtime.schedules import firing
from durable_actors.runtime.tables import messages
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.turn.services import Turn
from durable_actors.runtime.visibility import describe, reads


def route_request(cache: Cache, request: Request[Any], reply: Reply) -> None:
    turn = cache.turn
    try:
        kind = type(request)
        if kind in _SELF_ANSWERING:
            _SELF_ANSWERING[kind](cache, request, reply)
        elif kind in turn.services:
            turn.answers.append((reply, turn.services[kind](request)))
        elif kind in firing.REQUESTS:
            turn.answers.append((reply, firing.REQUESTS[kind](cache, request)))
        elif kind in reads.READS:
            answer = reads.answer(turn.tables, request, turn.now, turn.transport.is_offered)
            _answer(turn, request, reply, _or_later(request, answer))
        else:
            assert isinstance(request, requests.Addressed)
            instance = cache.get(request.number)
            if instance is None or instance.record.created != request.ref.created:
                raise describe.purged()
            instance.tell(Ask(request, reply))
    except DurableError as error:
        turn.answers.append((reply, rejection(error)))


def answer_without_commit(
    turn: Turn, request: Request[Any], reply: Reply, error: DurableError
) -> None:
    """After a failed commit: refuse a write, and answer a read from what the store holds."""
    if request.traits.is_read and type(request) in turn.services:
        reply(turn.services[type(request)](request))
        return
    if type(request) not in reads.READS | reads.ACTOR_READS:
        reply(queries.stored_result(turn, request) or rejection(error))
        return
    try:
        answer = reads.answer(turn.tables, request, turn.now, turn.transport.is_offered)
    except DurableError as refusal:
        answer = rejection(refusal)
    if isinstance(request, requests.PeekOutcome):
        turn.waits.end(request.number, request.ticket, answer)
    answer = _or_later(request, answer)
    if isinstance(answer, Deferred) and isinstance(request, requests.Waiting):
        turn.waits.add(request, reply, answer.topic)
    else:
        reply(answer)


def _or_later(request: Request[Any], answer: object) -> object:
    """What the store says now, unless the caller waits for more than that."""
    if isinstance(request, requests.AwaitOutcome) and isinstance(answer, Outcome):
        return Deferred() if answer.status in (Status.RUNNING, Status.PAUSED) else answer
    if isinstance(request, requests.ReadStream) and answer == requests.StreamPage([], False):
        return Deferred(("stream", request.name))
    return answer


def _answer(turn: Turn, request: Request[Any], reply: Reply, answer: object) -> None:
    if type(answer) is Deferred:
        turn.effects.append((turn.waits.add, request, reply, answer.topic))
    else:
        turn.answers.append((reply, answer))


def route_report(cache: Cache, report: Report) -> None:
    kind, task_id, payload = report
    if kind == "recovery":
        cache.turn.tables.put_recovery_state(payload)
        return
    number, run, call, _ = activities.address_of(task_id)
    if (instance := cache.get(number)) is not None:
        instance.tell(TaskReport(kind, task_id, run, call, payload))
    else:
        cache.turn.after_commit(cache.turn.transport.remove, task_id)


def route_message(cache: Cache, message: messages.Message) -> None:
    if isinstance(message, messages.StartChild | messages.Rejoin):
        return starts.on_start_child(cache, message)
    if isinstance(message, messages.ScheduledRunEnded):
        return firing.on_run_ended(cache, message)
    if isinstance(message, messages.Settle | messages.StopScheduled):
        instance = cache.get(message.number)
    else:
        instance = cache.find(
            message.target if isinstance(message, messages.Deliver) else message.id
        )
    if instance is not None:
        instance.tell(message)
    elif isinstance(message, messages.Deliver):
        missing = NotFound(f"there is no instance {message.target!r} to send to")
        signals.refuse(cache.turn, message.sender, missing)


def wake(cache: Cache, number: int) -> None:
    if (instance := cache.get(number)) is not None:
        instance.tell(Wake())
    else:
        firing.wake(cache, number)


def _on_ask(instance: Instance, ask: Ask) -> None:
    instance.caller = ask.reply
    try:
        if instance.is_purged:
            raise describe.purged()
        answer = _REQUESTS[type(ask.request)](instance, ask.request)
    except DurableError as error:
        answer = rejection(error)
    _answer(instance.turn, ask.request, ask.reply, answer)


def _outcome(instance: Instance, request: requests.AwaitOutcome | requests.PeekOutcome) -> object:
    turn = instance.turn
    outcome = describe.stored_outcome(turn.tables, instance.number, instance.record)
    if isinstance(request, requests.PeekOutcome):
        turn.after_commit(turn.waits.end, instance.number, request.ticket, outcome)
    return _or_later(request, outcome)


def _describe(instance: Instance, request: requests.Describe) -> Info:
    turn, pending_activities = instance.turn, instance.pending_activities.values()
    progress, offered = turn.tables.progress(instance.number), turn.transport.is_offered
    return describe.describe(
        instance.record, instance.run_state, pending_activities, progress, turn.now, offered
    )


def _needs_no_code(message: object) -> bool:
    if isinstance(message, Ask):
        return isinstance(message.request, requests.Terminate | requests.Purge | requests.Resume)
    return isinstance(message, messages.StopChild) and message.terminate


#: Requests that are about many instances, and queue their own answers.
_SELF_ANSWERING: dict[type, Callable[[Cache, Any, Reply], None]] = {
    requests.Start: starts.on_start,
    requests.PurgeMatching: purging.on_purge_matching,
    Sweep: purging.on_sweep,
    requests.RetryAll: administration.on_retry_all,
}

_REQUESTS: dict[type, Callable[[Instance, Any], object]] = {
    requests.AwaitOutcome: _outcome,
    requests.PeekOutcome: _outcome,
    requests.Describe: _describe,
    requests.Send: signals.on_send,
    requests.Cancel: lifecycle.on_cancel,
    requests.AskQuery: queries.on_query,
    requests.AskUpdate: queries.on_update,
    requests.AwaitUpdate: queries.on_await_update,
    requests.Pause: administration.on_pause,
    requests.Resume: administration.on_resume,
    requests.RetryNow: administration.on_retry_now,
    requests.Redrive: redrive.on_redrive,
    requests.Terminate: lifecycle.on_terminate,
    requests.Purge: purging.on_purge,
}

_DEADLINES: dict[str, Callable[[Instance, Deadline], None]] = {
    "start": lifecycle.on_start_due,
    "timeout": lifecycle.on_timeout,
    "cleanup": lifecycle.on_cleanup_due,
    "timer": timers.on_deadline,
    "retry": activities.on_deadline,
    "queue": activities.on_deadline,
    "total": activities.on_deadline,
}

RULES = Rules(
    messages={
        Ask: _on_ask,
        Deadline: lambda instance, deadline: _DEADLINES[deadline.kind](instance, deadline),
        TaskReport: activities.on_report,
        Unblocked: lifecycle.on_unblocked,
        Wake: lambda instance, message: None,
        Prune: purging.on_prune,
        starts.SignalWithStart: starts.on_signal_with_start,
        Hasten: administration.on_retry_now,
        messages.Rejoin: redrive.on_rejoin,
        messages.StopScheduled: lifecycle.on_cancel,
        messages.Deliver: signals.on_deliver,
        messages.Settle: calls.on_settle,
        messages.StopChild: lifecycle.on_stop_child,
    },
    commands={
        events.ActivityScheduled: activities.schedule,
        events.ChildScheduled: calls.start_child,
        events.TimerStarted: timers.start,
        events.ReceiveStarted: timers.start,
        events.SignalSent: signals.send,
        events.SignalTaken: timers.end,
        events.WaitStarted: timers.start,
        events.WaitEnded: timers.end,
        events.UpdateCompleted: queries.complete,
        events.ProgressSet: metadata.set_progress,
        events.TagsSet: metadata.set_tags,
        events.MemoSet: metadata.set_memo,
        events.Published: metadata.publish,
        events.Noted: metadata.on_noted,
        events.PatchMarked: Instance.write,
        events.Undoing: Instance.write,
        events.Matched: Instance.write,
        events.Delivered: Instance.write,
        events.SignalReturned: Instance.write,
        events.CancelCall: calls.cancel,
        events.Closed: lifecycle.close,
        events.ValueRecorded: Instance.write,
        events.SignalSetAside: Instance.write,
        events.Listening: Instance.write,
    },
    needs_no_code=_needs_no_code,
)
