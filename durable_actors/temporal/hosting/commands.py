"""Carries the machine's calls out as Temporal's activities, children, timers and signals.

Each open call is a task of the SDK, and puts its outcome in the host's inbox.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio import exceptions, workflow
from temporalio.common import Priority, RawValue, RetryPolicy, WorkflowIDReusePolicy

from durable_actors.model import errors, events, tasks
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Wait
from durable_actors.model.options import AT_ONCE
from durable_actors.model.values import ANY
from durable_actors.temporal import limits, payloads
from durable_actors.temporal.payloads import ActivityDetails, Carried, InstanceView, Pulse

#: The shortest timer. One of no length would not let other inputs in.
MOMENT = 0.001

#: Temporal requires a timeout. The worker keeps the real one.
_NO_TIMEOUT = timedelta(days=3650)
#: For deliveries that were lost. After a failure, the worker says whether and when to retry.
_REDELIVERY = RetryPolicy(timedelta(seconds=0.1), 2, timedelta(seconds=10))
#: The type of the SDK's error for a signal to a run that has had too many.
SIGNAL_LIMIT = "SignalCountLimitExceeded"
_ON_PARENT_CLOSE = {
    "cancel": workflow.ParentClosePolicy.REQUEST_CANCEL,
    "abandon": workflow.ParentClosePolicy.ABANDON,
    "terminate": workflow.ParentClosePolicy.TERMINATE,
}


class OpenCalls:
    def __init__(
        self,
        run_id: str,
        lease: float,
        deliver: Callable[[events.Input], None],
        on_queue: Callable[[str], None],
        homes: Mapping[str, str],
        is_under_method: bool,
    ) -> None:
        self._run_id, self._lease, self._deliver = run_id, lease, deliver
        self._on_queue, self._homes, self._is_under_method = on_queue, homes, is_under_method
        self._open: dict[int, tuple[events.Opening, Wait]] = {}
        self._tasks: dict[int, asyncio.Task[Any]] = {}
        self._unheard: set[int] = set()
        #: Sends and starts of children, which Temporal drops if their run closes first.
        self.in_transit: set[int] = set()
        #: Why sends that are about to be carried out are not to be made.
        self.refusals: dict[int, str] = {}
        self.routes: dict[type, Callable[[Any], None]] = {
            events.ActivityScheduled: self._activity,
            events.ChildScheduled: self._child,
            events.SignalSent: self._send,
            events.TimerStarted: self._timer,
            events.ReceiveStarted: self._timer,
            events.WaitStarted: self._timer,
            events.SignalTaken: self._end_wait,
            events.WaitEnded: self._end_wait,
            events.CancelCall: self._cancel,
            events.Listening: self._listening,
        }

    def waits(self) -> list[Wait]:
        return [wait for call, (_, wait) in self._open.items() if call not in self._unheard]

    def count(self) -> int:
        """How many of them Temporal will yet report on."""
        return len(self._tasks)

    def child_id(self, call: int) -> str | None:
        command, _ = self._open.get(call, (None, None))
        return command.id if isinstance(command, events.ChildScheduled) else None

    def settle(self, call: int) -> events.Opening | None:
        """Forget a call, and return its command if it was still open."""
        self._tasks.pop(call, None)
        self._unheard.discard(call)
        return self._open.pop(call, (None, None))[0]

    def begin(
        self, command: events.Opening, wait: Wait, body: Coroutine[Any, Any, events.Input] | None
    ) -> None:
        self._open[command.call] = command, wait
        if body is not None:
            self._tasks[command.call] = task = asyncio.create_task(body)
            task.add_done_callback(lambda _: self._on_done(command.call, task))

    def _on_done(self, call: int, task: asyncio.Task[events.Input]) -> None:
        self.in_transit.discard(call)
        if task.cancelled():
            self._deliver(events.CallCancelled(call))
        elif (error := task.exception()) is not None:
            self._deliver(events.CallFailed(call, Failure.of(error)))
        else:
            self._deliver(task.result())

    def _activity(self, command: events.ActivityScheduled) -> None:
        limits.check_activity(command.name, command.options)
        self._on_queue(command.options.queue)
        wait = Wait("activity", command.name, command.line)
        self.begin(command, wait, self._run_activity(command))

    async def _run_activity(self, command: events.ActivityScheduled) -> events.Input:
        options = command.options
        if AT_ONCE in (options.timeout, options.total_timeout):
            return events.CallFailed(command.call, tasks.overdue(), 0)
        home = self._homes.get(command.name, "") if command.home is None else command.home
        details = ActivityDetails(self._run_id, command.call, options, home, command.is_named)
        details.occurrence, details.digest = command.occurrence, command.digest
        try:
            result = await workflow.execute_activity(
                command.name,
                args=[payloads.wrap(command.arguments), payloads.write(details)],
                result_type=RawValue,
                task_queue=limits.task_queue_of(workflow.info().task_queue, options.queue),
                start_to_close_timeout=_NO_TIMEOUT,
                schedule_to_close_timeout=_span(options.total_timeout),
                schedule_to_start_timeout=_span(options.queue_timeout),
                heartbeat_timeout=_span(self._lease),
                retry_policy=_REDELIVERY,
                cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
                priority=Priority(3 - options.priority),
            )
        except exceptions.ActivityError as error:
            return _activity_failed(command, error)
        return events.CallCompleted(command.call, payloads.unwrap(result))

    def _child(self, command: events.ChildScheduled) -> None:
        self.in_transit.add(command.call)
        wait = Wait("child", command.name, command.line, detail=command.id)
        self.begin(command, wait, self._run_child(command))

    async def _run_child(self, command: events.ChildScheduled) -> events.Input:
        carried = Carried(
            InstanceView(version=command.version), is_under_method=self._is_under_method
        )
        carried.options = command.options if command.pinned or command.options.waits_for else None
        try:
            child = await workflow.start_child_workflow(
                command.name,
                args=[payloads.wrap(command.arguments), payloads.write(carried)],
                id=command.id,
                result_type=RawValue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
                parent_close_policy=_ON_PARENT_CLOSE[command.options.on_parent_close or "cancel"],
            )
            self.in_transit.discard(command.call)
            return events.CallCompleted(command.call, payloads.unwrap(await child))
        except exceptions.WorkflowAlreadyStartedError:
            clash = f"the child's id {command.id!r} belongs to another instance"
            return events.CallFailed(command.call, Failure.of(errors.AlreadyExists(clash)), 1, True)
        except exceptions.ChildWorkflowError as error:
            cause, subject = error.cause or error, f"instance {command.id!r}"
            if isinstance(cause, exceptions.CancelledError):
                cause = errors.WorkflowCancelled(f"{subject} was cancelled")
            elif isinstance(cause, exceptions.TerminatedError):
                cause = errors.WorkflowTerminated(f"{subject} was terminated")
            return events.CallFailed(command.call, *payloads.failure_of(cause))

    def _send(self, command: events.SignalSent) -> None:
        self.in_transit.add(command.call)
        self.begin(command, Wait("send", command.name, command.line), self._run_send(command))

    async def _run_send(self, command: events.SignalSent) -> events.Input:
        if command.target == workflow.info().workflow_id:  # Temporal refuses this
            self._deliver(events.SignalReceived(command.name, command.value))
            return events.CallCompleted(command.call, ANY.pack(None))
        try:
            if excess := self.refusals.pop(command.call, ""):
                raise limits.no_room(command.target, f"signal {command.name!r}", excess)
            await _signal(command)
        except (errors.Refused, errors.NotFound) as error:
            return events.CallFailed(command.call, Failure.of(error), refused=True)
        return events.CallCompleted(command.call, ANY.pack(None))

    def _timer(self, command: events.Timed) -> None:
        now, length = workflow.time(), None
        kind: Any = "timer"
        if isinstance(command, events.TimerStarted):
            length = command.seconds - now if command.wall else command.seconds
        else:
            length = command.timeout
            kind = "signal" if isinstance(command, events.ReceiveStarted) else "condition"
        deadline = None if length is None else datetime.fromtimestamp(now + length, UTC)
        wait = Wait(kind, getattr(command, "name", ""), command.line, deadline)
        self.begin(command, wait, None if length is None else _sleep(command.call, length))

    def _end_wait(self, command: events.SignalTaken | events.WaitEnded | events.CancelCall) -> None:
        self._interrupt(command.call)
        self.settle(command.call)

    def _cancel(self, event: events.CancelCall) -> None:
        command, _ = self._open.get(event.call, (None, None))
        if isinstance(command, events.Timed):
            self._end_wait(event)
        elif isinstance(command, events.ActivityScheduled | events.ChildScheduled) and (
            event.explicit or command.options.on_parent_close != "abandon"
        ):
            self._interrupt(event.call)

    def _interrupt(self, call: int) -> None:
        if (task := self._tasks.pop(call, None)) is not None:
            # Not at once: a task that has not begun would never issue its command.
            asyncio.get_running_loop().call_soon(task.cancel)

    def _listening(self, mark: events.Listening) -> None:
        (self._unheard.discard if mark.active else self._unheard.add)(mark.call)


async def _signal(command: events.SignalSent) -> None:
    try:
        target = workflow.get_external_workflow_handle(command.target)
        await target.signal(command.name, payloads.wrap(command.value))
    except exceptions.FailureError as error:
        # Runs from before the patch took this for a missing instance, and replay as they did.
        is_full = getattr(error, "type", None) == SIGNAL_LIMIT
        if is_full and workflow.patched("durable_actors.signal_limit"):
            raise limits.too_many_signals(command.target) from None
        raise errors.NotFound(f"there is no open instance {command.target!r}") from None


async def _sleep(call: int, length: float) -> events.Input:
    await workflow.sleep(max(length, MOMENT))
    return events.TimerFired(call)


def _span(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=seconds)


def _activity_failed(
    command: events.ActivityScheduled, error: exceptions.ActivityError
) -> events.Input:
    cause, options = error.cause or error, command.options
    if isinstance(cause, exceptions.CancelledError):
        return events.CallCancelled(command.call)
    last: Failure | None
    is_queued = False
    if isinstance(cause, exceptions.TimeoutError):
        beats = cause.last_heartbeat_details
        pulse = payloads.detail(beats[0], Pulse) if beats else Pulse()
        last, attempts = pulse.failure, pulse.attempt
        is_queued = cause.type is exceptions.TimeoutType.SCHEDULE_TO_START
    else:
        last, attempts = payloads.failure_of(cause)
        if error.retry_state is not exceptions.RetryState.TIMEOUT:
            return events.CallFailed(command.call, last, attempts)
    if is_queued and options.queue_timeout is not None:
        failure = tasks.unserved(options.queue_timeout)
    else:
        failure = tasks.unfinished(options.total_timeout)
    return events.CallFailed(command.call, failure.caused_by(last), attempts)
