"""Which part handles each request, letter, message, deadline and command."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from durable_actors.model import events, requests
from durable_actors.model.errors import DurableError, NotFound
from durable_actors.model.info import Info, Status
from durable_actors.model.ports import Reply, Report
from durable_actors.model.requests import Outcome, Request, rejection
from durable_actors.runtime import (
    activities,
    calls,
    lifecycle,
    mail,
    notices,
    purging,
    questions,
    reads,
    redrive,
    schedules,
    signals,
    starts,
    steering,
    timers,
    views,
)
from durable_actors.runtime.deadlines import Deadline
from durable_actors.runtime.directory import Directory
from durable_actors.runtime.instance import Instance, Rules
from durable_actors.runtime.messages import Ask, Hasten, Prune, Sweep, TaskReport, Unblocked, Wake
from durable_actors.runtime.turn import Turn
from durable_actors.runtime.waits import Later


def route_request(directory: Directory, request: Request[Any], reply: Reply) -> None:
    turn = directory.turn
    try:
        kind = type(request)
        if kind in _SELF_ANSWERING:
            _SELF_ANSWERING[kind](directory, request, reply)
        elif kind in turn.services:
            turn.answers.append((reply, turn.services[kind](request)))
        elif kind in schedules.REQUESTS:
            turn.answers.append((reply, schedules.REQUESTS[kind](directory, request)))
        elif kind in reads.READS:
            answer = reads.answer(turn.catalog, request, turn.now, turn.transport.is_offered)
            _answer(turn, request, reply, _or_later(request, answer))
        else:
            assert isinstance(request, requests.Addressed)
            instance = directory.get(request.number)
            if instance is None or instance.record.created != request.ref.created:
                raise views.purged()
            instance.tell(Ask(request, reply))
    except DurableError as error:
        turn.answers.append((reply, rejection(error)))


def answer_without_commit(
    turn: Turn, request: Request[Any], reply: Reply, error: DurableError
) -> None:
    """After a failed commit: refuse a write, and answer a read from what the store holds."""
    if isinstance(request, requests.READS) and type(request) in turn.services:
        reply(turn.services[type(request)](request))
        return
    if type(request) not in reads.READS | reads.ACTOR_READS:
        reply(questions.stored_verdict(turn, request) or rejection(error))
        return
    try:
        answer = reads.answer(turn.catalog, request, turn.now, turn.transport.is_offered)
    except DurableError as refusal:
        answer = rejection(refusal)
    if isinstance(request, requests.PeekOutcome):
        turn.waits.end(request.number, request.ticket, answer)
    answer = _or_later(request, answer)
    if isinstance(answer, Later) and isinstance(request, requests.Waiting):
        turn.waits.add(request, reply, answer.topic)
    else:
        reply(answer)


def _or_later(request: Request[Any], answer: object) -> object:
    """What the store says now, unless the caller waits for more than that."""
    if isinstance(request, requests.AwaitOutcome) and isinstance(answer, Outcome):
        return Later() if answer.status in (Status.RUNNING, Status.PAUSED) else answer
    if isinstance(request, requests.ReadStream) and answer == requests.StreamPage([], False):
        return Later(("stream", request.name))
    return answer


def _answer(turn: Turn, request: Request[Any], reply: Reply, answer: object) -> None:
    if type(answer) is Later:
        turn.effects.append((turn.waits.add, request, reply, answer.topic))
    else:
        turn.answers.append((reply, answer))


def route_report(directory: Directory, report: Report) -> None:
    kind, task_id, payload = report
    if kind == "memo":
        directory.turn.catalog.put_memo(payload)
        return
    number, run, call, _ = activities.address_of(task_id)
    if (instance := directory.get(number)) is not None:
        instance.tell(TaskReport(kind, task_id, run, call, payload))
    else:
        directory.turn.after_commit(directory.turn.transport.remove, task_id)


def route_letter(directory: Directory, letter: mail.Letter) -> None:
    if isinstance(letter, mail.StartChild | mail.Rejoin):
        return starts.on_start_child(directory, letter)
    if isinstance(letter, mail.ScheduledRunEnded):
        return schedules.on_run_ended(directory, letter)
    if isinstance(letter, mail.Settle | mail.StopScheduled):
        instance = directory.get(letter.number)
    else:
        instance = directory.find(letter.target if isinstance(letter, mail.Deliver) else letter.id)
    if instance is not None:
        instance.tell(letter)
    elif isinstance(letter, mail.Deliver):
        missing = NotFound(f"there is no instance {letter.target!r} to send to")
        signals.refuse(directory.turn, letter.sender, missing)


def wake(directory: Directory, number: int) -> None:
    if (instance := directory.get(number)) is not None:
        instance.tell(Wake())
    else:
        schedules.wake(directory, number)


def _on_ask(instance: Instance, ask: Ask) -> None:
    instance.caller = ask.reply
    try:
        if instance.is_purged:
            raise views.purged()
        answer = _REQUESTS[type(ask.request)](instance, ask.request)
    except DurableError as error:
        answer = rejection(error)
    _answer(instance.turn, ask.request, ask.reply, answer)


def _outcome(instance: Instance, request: requests.AwaitOutcome | requests.PeekOutcome) -> object:
    turn = instance.turn
    outcome = views.stored_outcome(turn.catalog, instance.number, instance.record)
    if isinstance(request, requests.PeekOutcome):
        turn.after_commit(turn.waits.end, instance.number, request.ticket, outcome)
    return _or_later(request, outcome)


def _describe(instance: Instance, request: requests.Describe) -> Info:
    turn, jobs = instance.turn, instance.jobs.values()
    progress, offered = turn.catalog.progress(instance.number), turn.transport.is_offered
    return views.describe(instance.record, instance.ledger, jobs, progress, turn.now, offered)


def _needs_no_code(message: object) -> bool:
    if isinstance(message, Ask):
        return isinstance(message.request, requests.Terminate | requests.Purge | requests.Resume)
    return isinstance(message, mail.StopChild) and message.terminate


#: Requests that are about many instances, and queue their own answers.
_SELF_ANSWERING: dict[type, Callable[[Directory, Any, Reply], None]] = {
    requests.Start: starts.on_start,
    requests.PurgeMatching: purging.on_purge_matching,
    Sweep: purging.on_sweep,
    requests.RetryAll: steering.on_retry_all,
}

_REQUESTS: dict[type, Callable[[Instance, Any], object]] = {
    requests.AwaitOutcome: _outcome,
    requests.PeekOutcome: _outcome,
    requests.Describe: _describe,
    requests.Send: signals.on_send,
    requests.Cancel: lifecycle.on_cancel,
    requests.AskQuery: questions.on_query,
    requests.AskUpdate: questions.on_update,
    requests.AwaitUpdate: questions.on_await_update,
    requests.Pause: steering.on_pause,
    requests.Resume: steering.on_resume,
    requests.RetryNow: steering.on_retry_now,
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
        Hasten: steering.on_retry_now,
        mail.Rejoin: redrive.on_rejoin,
        mail.StopScheduled: lifecycle.on_cancel,
        mail.Deliver: signals.on_deliver,
        mail.Settle: calls.on_settle,
        mail.StopChild: lifecycle.on_stop_child,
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
        events.UpdateCompleted: questions.complete,
        events.ProgressSet: notices.set_progress,
        events.TagsSet: notices.set_tags,
        events.MemoSet: notices.set_memo,
        events.Published: notices.publish,
        events.Noted: notices.on_noted,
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
