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
    reads,
    signals,
    starts,
    timers,
    views,
)
from durable_actors.runtime.deadlines import Deadline
from durable_actors.runtime.directory import Directory
from durable_actors.runtime.instance import Instance, Rules
from durable_actors.runtime.messages import Ask, TaskReport, Unblocked, Wake
from durable_actors.runtime.turn import Turn


def route_request(directory: Directory, request: Request[Any], reply: Reply) -> None:
    turn = directory.turn
    try:
        if isinstance(request, requests.Start):
            starts.on_start(directory, request, reply)
        elif type(request) in turn.services:
            turn.answers.append((reply, turn.services[type(request)](request)))
        elif type(request) in reads.READS:
            answer = reads.answer(turn.catalog, request, turn.now, turn.transport.is_offered)
            turn.answers.append((reply, answer))
        else:
            assert isinstance(request, requests.Addressed)
            if (instance := directory.get(request.number)) is None:
                raise views.purged()
            instance.tell(Ask(request, reply))
    except DurableError as error:
        turn.answers.append((reply, rejection(error)))


def answer_without_commit(
    turn: Turn, request: Request[Any], reply: Reply, error: DurableError
) -> None:
    """After a failed commit: refuse a write, and answer a read from what the store holds."""
    if type(request) not in reads.READS | reads.ACTOR_READS:
        reply(rejection(error))
        return
    try:
        answer = reads.answer(turn.catalog, request, turn.now, turn.transport.is_offered)
    except DurableError as refusal:
        answer = rejection(refusal)
    if isinstance(request, requests.PeekOutcome):
        turn.remove_waiter(request.number, request.ticket, answer)
    is_running = isinstance(answer, Outcome) and answer.status is Status.RUNNING
    if is_running and isinstance(request, requests.AwaitOutcome):
        turn.add_waiter(request.number, request.ticket, reply)
    else:
        reply(answer)


def route_report(directory: Directory, report: Report) -> None:
    kind, task_id, payload = report
    if kind == "memo":
        directory.turn.catalog.put_memo(payload)
        return
    # A worker that claims a task can send any id. No instance has the number 0.
    fits = len(task_id) == activities.TASK_ID.size
    number, run, call, attempt = activities.TASK_ID.unpack(task_id) if fits else (0, 0, 0, 0)
    if (instance := directory.get(number)) is not None:
        instance.tell(TaskReport(kind, task_id, run, call, attempt, payload))
    else:
        directory.turn.after_commit(directory.turn.transport.remove, task_id)


def route_letter(directory: Directory, letter: mail.Letter) -> None:
    if isinstance(letter, mail.StartChild):
        starts.on_start_child(directory, letter)
        return
    if isinstance(letter, mail.Settle):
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


def _on_ask(instance: Instance, ask: Ask) -> None:
    turn, request = instance.turn, ask.request
    try:
        if instance.is_purged:
            raise views.purged()
        if isinstance(request, requests.AwaitOutcome) and (
            instance.ledger is not None and instance.record.status is not Status.BLOCKED
        ):
            turn.effects.append((turn.add_waiter, instance.number, request.ticket, ask.reply))
            return
        answer = _REQUESTS[type(request)](instance, request)
    except DurableError as error:
        answer = rejection(error)
    turn.answers.append((ask.reply, ask.success if answer is None else answer))


def _outcome(instance: Instance, request: requests.AwaitOutcome | requests.PeekOutcome) -> Outcome:
    turn = instance.turn
    outcome = views.stored_outcome(turn.catalog, instance.number, instance.record)
    if isinstance(request, requests.PeekOutcome):
        turn.after_commit(turn.remove_waiter, instance.number, request.ticket, outcome)
    return outcome


def _describe(instance: Instance, request: requests.Describe) -> Info:
    turn, jobs = instance.turn, instance.jobs.values()
    offered = turn.transport.is_offered
    return views.describe(instance.record, instance.ledger, jobs, turn.now, offered)


def _needs_no_code(message: object) -> bool:
    if isinstance(message, Ask):
        return isinstance(message.request, requests.Terminate | requests.Purge | requests.Resume)
    return isinstance(message, mail.StopChild) and message.terminate


_REQUESTS: dict[type, Callable[[Instance, Any], object]] = {
    requests.AwaitOutcome: _outcome,
    requests.PeekOutcome: _outcome,
    requests.Describe: _describe,
    requests.Send: signals.on_send,
    requests.Cancel: lifecycle.on_cancel,
    requests.Resume: lifecycle.on_resume,
    requests.Terminate: lifecycle.on_terminate,
    requests.Purge: lifecycle.on_purge,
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
        events.SignalTaken: signals.take,
        events.CancelCall: calls.cancel,
        events.Closed: lifecycle.close,
        events.ValueRecorded: Instance.write,
        events.SignalSetAside: Instance.write,
        events.Listening: Instance.write,
    },
    needs_no_code=_needs_no_code,
)
