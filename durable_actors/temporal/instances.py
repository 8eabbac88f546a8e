"""Requests about instances, as calls of Temporal's client.

An instance is a chain of Temporal's runs. Its *number* spells out the first run's id and the
workflow id, so a handle needs no table and cannot reach a later chain with the same id.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

import msgspec
from temporalio import client as sdk
from temporalio import exceptions
from temporalio.api.history.v1 import HistoryEvent
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import errors, requests
from durable_actors.model.info import Info, RunInfo, Status
from durable_actors.model.labels import tag_text
from durable_actors.model.limits import check_size
from durable_actors.model.requests import Outcome, Verdict
from durable_actors.model.values import UNTYPED
from durable_actors.temporal import payloads
from durable_actors.temporal.payloads import Carried, Declined, Keys, View
from durable_actors.workflow.registry import Registry

T = TypeVar("T")
Run = sdk.WorkflowExecutionDescription

_S = sdk.WorkflowExecutionStatus
_CLOSED = {
    _S.COMPLETED: Status.COMPLETED,
    _S.FAILED: Status.FAILED,
    _S.TIMED_OUT: Status.FAILED,
    _S.CANCELED: Status.CANCELLED,
    _S.TERMINATED: Status.TERMINATED,
}
_POLL = 0.1
#: How long `info` waits for a worker before it makes do with the memo.
_VIEW_TIMEOUT = timedelta(seconds=3)


def number_of(instance_id: str, first_run: str) -> int:
    return int.from_bytes(f"{first_run} {instance_id}".encode())


def _chain_of(number: int) -> tuple[str, str]:
    first, _, instance_id = number.to_bytes((number.bit_length() + 7) // 8).decode().partition(" ")
    return instance_id, first


class Instances:
    def __init__(self, client: sdk.Client, task_queue: str, registry: Registry, size: int) -> None:
        self._client, self._task_queue, self._registry = client, task_queue, registry
        self._size = size
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            requests.Start: self._start,
            requests.Lookup: self._lookup,
            requests.ReadResults: self._read_results,
            requests.AwaitOutcome: self._await_outcome,
            requests.PeekOutcome: self._peek,
            requests.Describe: self._describe,
            requests.ListInstances: self._list,
            requests.ListRuns: self._runs,
            requests.Send: self._send,
            requests.AskQuery: self._query,
            requests.AskUpdate: self._update,
            requests.AwaitUpdate: self._await_update,
            requests.ReadStream: self._stream,
            requests.Cancel: self._cancel,
            requests.Terminate: self._terminate,
        }

    # Finding the run that stands for an instance.

    def _handle(self, run: sdk.WorkflowExecution) -> sdk.WorkflowHandle[Any, Any]:
        return self._client.get_workflow_handle(run.id, run_id=run.run_id, result_type=RawValue)

    async def _run(self, instance_id: str, run_id: str | None = None) -> Run:
        try:
            return await self._client.get_workflow_handle(instance_id, run_id=run_id).describe()
        except RPCError as error:
            if error.status is RPCStatusCode.NOT_FOUND:
                raise errors.NotFound(f"there is no instance {instance_id!r}") from None
            raise

    async def _current(self, number: int) -> Run:
        instance_id, first = _chain_of(number)
        while (run := await self._run(instance_id)).status is _S.CONTINUED_AS_NEW:
            await asyncio.sleep(_POLL)
        if run.raw_info.first_run_id != first:
            raise errors.NotFound(f"instance {instance_id!r} has been replaced by a later one")
        return run

    async def _on_open(self, number: int, action: Callable[[Run], Awaitable[T]]) -> T | None:
        """Act on the open run, or on its successor if that takes over. None if there is none."""
        while (run := await self._current(number)).status not in _CLOSED:
            try:
                return await action(run)
            except RPCError as error:
                is_closing = "workflow is closing" in error.message
                if error.status is not RPCStatusCode.NOT_FOUND and not is_closing:
                    raise
                await asyncio.sleep(_POLL)
        return None

    async def _first_event(self, instance_id: str, run_id: str) -> HistoryEvent:
        handle = self._client.get_workflow_handle(instance_id, run_id=run_id)
        return await anext(handle.fetch_history_events(page_size=1))

    async def _lookup(self, request: requests.Lookup) -> int:
        return number_of(request.id, (await self._run(request.id)).raw_info.first_run_id)

    # Starting.

    def check(self, workflow: str, version: int, arguments: bytes) -> int:
        """Raise if a call cannot be run, as far as this process knows. Returns its version."""
        check_size(arguments, self._size, f"the call of workflow {workflow!r}")
        if (known := self._registry.workflow(workflow, version)) is not None:
            known.parameters.unpack(arguments)
            return known.version
        if self._registry.workflows:
            raise errors.NotFound(self._registry.missing_workflow(workflow, version))
        return version

    async def _start(self, request: requests.Start) -> list[int]:
        versions = [self.check(n.workflow, n.version, n.arguments) for n in request.instances]
        pairs = zip(request.instances, versions, strict=True)
        return [await self._start_one(request, new, version) for new, version in pairs]

    async def _start_one(
        self, request: requests.Start, new: requests.NewInstance, version: int
    ) -> int:
        tags = {name: value for name, value in request.tags.items() if value is not None}
        carried = Carried(View(version=version, tags=tags, memo=request.memo), delay=request.delay)
        carried.signals = [request.signal] if request.signal else []
        reuse = WorkflowIDReusePolicy
        try:
            handle = await self._client.start_workflow(
                new.workflow,
                args=[payloads.wrap(new.arguments), payloads.write(carried)],
                id=new.id,
                task_queue=self._task_queue,
                memo={payloads.MEMO: payloads.write(carried.view)},
                id_reuse_policy=(
                    reuse.ALLOW_DUPLICATE
                    if request.if_exists == "replace"
                    else reuse.REJECT_DUPLICATE
                ),
            )
            return number_of(new.id, handle.first_execution_run_id or "")
        except exceptions.WorkflowAlreadyStartedError:
            if request.if_exists == "fail":
                raise errors.AlreadyExists(f"instance {new.id!r} exists already") from None
        number = await self._lookup(requests.Lookup(new.id))
        if request.if_exists == "same":
            await self._check_same(number, new)
        if request.signal is not None:
            await self._send(requests.Send(number, request.signal))
        return number

    async def _check_same(self, number: int, new: requests.NewInstance) -> None:
        began = (
            await self._first_event(*_chain_of(number))
        ).workflow_execution_started_event_attributes
        known = self._registry.workflow(new.workflow, new.version)
        given = await self._client.data_converter.decode(began.input.payloads[:1], [RawValue])
        parameters = known.parameters if known else UNTYPED
        if began.workflow_type.name != new.workflow:
            difference = f"workflow {began.workflow_type.name!r}"
        elif not (given and parameters.same(payloads.unwrap(given[0]), new.arguments)):
            difference = "other arguments"
        else:
            return
        raise errors.AlreadyExists(
            f"instance {new.id!r} exists already, with {difference}; choose another id"
        )

    # Outcomes and views.

    async def _read_results(self, request: requests.ReadResults) -> list[Outcome]:
        return []  # Temporal has no bulk read, so each handle asks for its own

    async def _peek(self, request: requests.PeekOutcome) -> Outcome:
        return await self._outcome(await self._current(request.number))

    async def _await_outcome(self, request: requests.AwaitOutcome) -> Outcome:
        while True:
            run = await self._current(request.number)
            if (outcome := await self._outcome(run)).status is not Status.RUNNING:
                return outcome
            closing = self._handle(run).fetch_history_events(
                wait_new_event=True,
                event_filter_type=sdk.WorkflowHistoryEventFilterType.CLOSE_EVENT,
            )
            # No event tells of a failing task, so the wait is cut short to look for one.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(closing, None), 1)

    async def _outcome(self, run: Run) -> Outcome:
        outcome = Outcome(_CLOSED.get(run.status or _S.RUNNING, Status.RUNNING), run.workflow_type)
        outcome.version = (await _stored(run)).version
        if outcome.status is Status.RUNNING:
            if run.raw_description.pending_workflow_task.attempt > 1:
                outcome.reason = await self._task_failure(run)
                outcome.status = Status.BLOCKED if outcome.reason else Status.RUNNING
            return outcome
        try:
            outcome.value = payloads.unwrap(await self._handle(run).result(follow_runs=False))
        except sdk.WorkflowFailureError as error:
            if outcome.status is Status.TERMINATED:
                said = str(error.cause)
                outcome.reason = "" if said == "Workflow terminated" else said
            elif outcome.status is Status.FAILED:
                outcome.failure, outcome.attempts = payloads.failure_of(error.cause)
                if (
                    outcome.failure.type == "CancelledError"
                    and outcome.failure.message == "Cancelled"
                ):
                    # Temporal has no cancelled ending for a run that nobody asked to cancel.
                    return Outcome(Status.CANCELLED, run.workflow_type)
                outcome.reason = str(outcome.failure)
        return outcome

    async def _task_failure(self, run: Run) -> str:
        reason = ""
        async for event in self._handle(run).fetch_history_events():
            if event.HasField("workflow_task_failed_event_attributes"):
                reason = event.workflow_task_failed_event_attributes.failure.message
            elif event.HasField("workflow_task_completed_event_attributes"):
                reason = ""
        return reason

    async def _describe(self, request: requests.Describe) -> Info:
        run = await self._current(request.number)
        outcome, view = await self._outcome(run), await _stored(run)
        if outcome.status is Status.RUNNING:
            try:
                view = payloads.read(await self._ask(run, payloads.VIEW, _VIEW_TIMEOUT), View)
            except (RPCError, errors.Blocked):
                view.notes.append("no worker answered, so waits and progress are not shown")
        return _info(run, outcome, view)

    async def _list(self, request: requests.ListInstances) -> requests.InfoPage:
        query = f"TaskQueue = {_quoted(self._task_queue)} AND ExecutionStatus != 'ContinuedAsNew'"
        if request.workflow is not None:
            query += f" AND WorkflowType = {_quoted(request.workflow)}"
        infos = []
        async for listed in self._client.list_workflows(query):
            view = await _stored(listed)
            created = view.created or listed.start_time.timestamp()
            if not (request.since or 0) <= created < (request.until or float("inf")) or any(
                name not in view.tags or tag_text(view.tags[name]) != tag_text(value)
                for name, value in request.tags.items()
            ):
                continue
            with contextlib.suppress(errors.NotFound):
                run = await self._run(listed.id)
                if run.run_id == listed.run_id:
                    info = _info(run, await self._outcome(run), await _stored(run))
                    if request.statuses is None or info.status in request.statuses:
                        infos.append(info)
        return requests.InfoPage(sorted(infos, key=lambda info: info.created, reverse=True), None)

    async def _runs(self, request: requests.ListRuns) -> list[RunInfo]:
        run = await self._current(request.number)
        runs: list[RunInfo] = []
        with contextlib.suppress(errors.NotFound):  # older ones are past the retention
            while True:
                event = await self._first_event(run.id, run.run_id)
                began = event.workflow_execution_started_event_attributes
                given = await self._client.data_converter.decode(
                    began.input.payloads, [RawValue] * 2
                )
                carried = payloads.read(given[1], Carried)
                status = _CLOSED.get(run.status or _S.RUNNING)
                ending = (
                    "continued" if run.status is _S.CONTINUED_AS_NEW else status and status.value
                )
                if runs and runs[-1].attempt > 1:
                    ending = "failed"
                names = (carried.view.run, run.run_id.replace("-", ""), run.workflow_type)
                runs.append(
                    RunInfo(*names, carried.attempt, run.start_time, run.close_time, ending)
                )
                if not began.continued_execution_run_id:
                    break
                run = await self._run(run.id, began.continued_execution_run_id)
        return runs[::-1]

    # Signals, queries, updates and streams.

    async def _ask(self, run: Run, name: str, limit: timedelta | None, *args: RawValue) -> RawValue:
        try:
            answer: RawValue = await self._handle(run).query(
                name, args=args, result_type=RawValue, rpc_timeout=limit
            )
        except sdk.WorkflowQueryFailedError as error:
            raise errors.Blocked(f"instance {run.id!r} is blocked: {error}") from None
        except RPCError as error:
            if "Workflow Task in failed state" not in error.message:
                raise
            reason = await self._task_failure(run)
            raise errors.Blocked(f"instance {run.id!r} is blocked: {reason}") from None
        return answer

    async def _keys(self, run: Run) -> Keys:
        return payloads.read(await self._ask(run, payloads.KEYS, None), Keys)

    async def _send(self, request: requests.Send) -> None:
        signal, key = request.signal, request.key
        check_size(signal.value, self._size, f"the value of signal {signal.name!r}")
        args = [payloads.wrap(signal.value), *([] if key is None else [payloads.write(key)])]

        async def send(run: Run) -> bool:
            await self._handle(run).signal(signal.name, args=args)
            return True

        if not await self._on_open(request.number, send):
            run = await self._current(request.number)
            if key is None or args[1].payload.data.decode() not in (await self._keys(run)).signals:
                raise _closed(run, "signals")

    async def _query(self, request: requests.AskQuery) -> Verdict:
        run = await self._current(request.number)
        answer = await self._ask(run, request.name, None, payloads.wrap(request.arguments))
        with contextlib.suppress(msgspec.MsgspecError, KeyError):
            declined = payloads.read(answer, dict[str, Declined])[payloads.DECLINED]
            if (verdict := _verdict(declined)) is not None:
                return verdict
        return Verdict(payloads.unwrap(answer))

    async def _update(self, request: requests.AskUpdate) -> Verdict:
        check_size(request.arguments, self._size, f"update {request.name!r}")
        args = [payloads.wrap(request.arguments), *[payloads.write(request.key)] * request.is_kept]

        async def update(run: Run) -> Verdict | None:
            return await _ending(
                self._handle(run).execute_update(
                    request.name, args=args, id=request.key, result_type=RawValue
                )
            )

        while (verdict := await self._on_open(request.number, update)) is None:
            if (run := await self._current(request.number)).status in _CLOSED:
                if request.is_kept and (kept := (await self._keys(run)).updates.get(request.key)):
                    return kept
                raise _closed(run, "updates")
            await asyncio.sleep(_POLL)
        return verdict

    async def _await_update(self, request: requests.AwaitUpdate) -> Verdict:
        run = await self._current(request.number)
        try:
            update = self._handle(run).get_update_handle(request.key, result_type=RawValue)
            verdict = await _ending(update.result())
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            verdict = (await self._keys(run)).updates.get(request.key)
        if verdict is None:
            key = request.key
            raise errors.NotFound(
                f"instance {run.id!r} has accepted no update with the key {key!r}"
            )
        return verdict

    async def _stream(self, request: requests.ReadStream) -> requests.StreamPage:
        place = payloads.write((request.name, request.start))
        while True:
            run = await self._current(request.number)
            values = payloads.read(await self._ask(run, payloads.STREAM, None, place), list[bytes])
            if values or run.status in _CLOSED:
                return requests.StreamPage(values, is_last=not values)
            await asyncio.sleep(2 * _POLL)

    async def _cancel(self, request: requests.Cancel) -> None:
        if (run := await self._current(request.number)).status not in _CLOSED:
            with _unless_closed():
                await self._chain(run).cancel()

    async def _terminate(self, request: requests.Terminate) -> None:
        if (run := await self._current(request.number)).status not in _CLOSED:
            with _unless_closed():
                await self._chain(run).terminate(reason=request.reason)

    def _chain(self, run: Run) -> sdk.WorkflowHandle[Any, Any]:
        first = run.raw_info.first_run_id
        return self._client.get_workflow_handle(run.id, first_execution_run_id=first)


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise


async def _stored(run: sdk.WorkflowExecution) -> View:
    raw = await run.memo_value(payloads.MEMO, None, type_hint=RawValue)
    return View() if raw is None else payloads.read(raw, View)


def _info(run: Run, outcome: Outcome, view: View) -> Info:
    return Info(
        id=run.id,
        workflow=run.workflow_type,
        status=outcome.status,
        reason=outcome.reason,
        run=view.run,
        run_id=run.run_id.replace("-", ""),
        created=datetime.fromtimestamp(view.created, UTC) if view.created else run.start_time,
        closed=run.close_time,
        parent_id=run.parent_id,
        waiting_on=view.waits,
        unread_signals=view.unread,
        set_aside_signals=view.set_aside,
        notes=view.notes,
        calls_done=view.calls_done,
        version=view.version,
        is_paused=False,
        tags=view.tags,
        packed_memo=view.memo,
        packed_progress=view.progress,
    )


async def _ending(update: Awaitable[RawValue]) -> Verdict | None:
    try:
        return Verdict(payloads.unwrap(await update))
    except sdk.WorkflowUpdateFailedError as error:
        cause = error.cause
        if isinstance(cause, exceptions.ApplicationError) and cause.type == payloads.DECLINED:
            return _verdict(payloads.detail(cause.details[0], Declined))
        if getattr(cause, "type", None) == "AcceptedUpdateCompletedWorkflow":
            return Verdict(ending="cut off")
        return Verdict(failure=payloads.failure_of(cause)[0])


def _verdict(declined: Declined) -> Verdict | None:
    if (rejected := declined.rejected) is not None:
        raise errors.BY_NAME.get(rejected.error, errors.Refused)(rejected.message)
    return declined.answer


def _closed(run: Run, what: str) -> errors.InstanceClosed:
    status = _CLOSED[run.status or _S.COMPLETED]
    return errors.InstanceClosed(f"instance {run.id!r} is {status}, so it takes no {what}")


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"
