"""Starting, showing and stopping instances, as calls of Temporal's client."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

from temporalio import client as sdk
from temporalio import exceptions
from temporalio.common import RawValue, WorkflowIDReusePolicy
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import errors, requests
from durable_actors.model.errors import Refused
from durable_actors.model.info import Info, RunInfo, Status
from durable_actors.model.labels import tag_text
from durable_actors.model.limits import check_size
from durable_actors.model.requests import Outcome
from durable_actors.model.values import UNTYPED
from durable_actors.temporal import history, payloads
from durable_actors.temporal.chains import CLOSED, Chains, Run, Stage, chain_of, number_of
from durable_actors.temporal.messages import Messages
from durable_actors.temporal.payloads import Carried, View
from durable_actors.workflow.registry import Registry

#: How long `info` waits for a worker before it makes do with the memo.
_VIEW_TIMEOUT = timedelta(seconds=3)


class Instances:
    def __init__(self, client: sdk.Client, task_queue: str, registry: Registry, size: int) -> None:
        self._client, self._task_queue, self._registry = client, task_queue, registry
        self._size, self._chains = size, Chains(client)
        self._messages = Messages(self._chains, size)
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            **self._messages.routes,
            requests.ReadHistory: self._history,
            requests.Start: self._start,
            requests.Lookup: self._lookup,
            requests.ReadResults: self._read_results,
            requests.AwaitOutcome: self._await_outcome,
            requests.PeekOutcome: self._peek,
            requests.Describe: self._describe,
            requests.ListInstances: self._list,
            requests.ListRuns: self._runs,
            requests.Cancel: self._cancel,
            requests.Terminate: self._terminate,
        }

    async def _lookup(self, request: requests.Lookup) -> requests.Ref:
        return _ref(request.id, (await self._chains.run(request.id)).raw_info.first_run_id)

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

    async def _start(self, request: requests.Start) -> list[requests.Ref]:
        if request.paused:
            raise Refused("an instance on Temporal cannot be paused, so it cannot start paused")
        if request.signal is not None:
            what = f"the value of signal {request.signal.name!r}"
            check_size(request.signal.value, self._size, what)
        versions = [self.check(n.workflow, n.version, n.arguments) for n in request.instances]
        pairs = zip(request.instances, versions, strict=True)
        return [await self._start_one(request, new, version) for new, version in pairs]

    async def _start_one(
        self, request: requests.Start, new: requests.NewInstance, version: int
    ) -> requests.Ref:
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
            return _ref(new.id, handle.first_execution_run_id or "")
        except exceptions.WorkflowAlreadyStartedError:
            if request.if_exists == "fail":
                raise errors.AlreadyExists(f"instance {new.id!r} exists already") from None
        ref = await self._lookup(requests.Lookup(new.id))
        if request.if_exists == "same":
            await self._check_same(ref.number, new)
        if request.signal is not None:
            await self._messages.send(requests.Send(ref, request.signal, request.signal_key))
        return ref

    async def _check_same(self, number: int, new: requests.NewInstance) -> None:
        began = (
            await self._chains.first_event(*chain_of(number))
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
        return await self._outcome(await self._chains.current(request.number))

    async def _await_outcome(self, request: requests.AwaitOutcome) -> Outcome:
        while True:
            run = await self._chains.current(request.number)
            if (outcome := await self._outcome(run)).status is not Status.RUNNING:
                return outcome
            closing = self._chains.handle(run).fetch_history_events(
                wait_new_event=True,
                event_filter_type=sdk.WorkflowHistoryEventFilterType.CLOSE_EVENT,
            )
            # No event tells of a failing task, so the wait is cut short to look for one.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(anext(closing, None), 1)

    async def _outcome(self, run: Run) -> Outcome:
        outcome = Outcome(
            CLOSED.get(run.status or Stage.RUNNING, Status.RUNNING), run.workflow_type
        )
        outcome.version = (await _stored(run)).version
        if outcome.status is Status.RUNNING:
            if run.raw_description.pending_workflow_task.attempt > 1:
                outcome.reason = await self._chains.task_failure(run)
                outcome.status = Status.BLOCKED if outcome.reason else Status.RUNNING
            return outcome
        try:
            outcome.value = payloads.unwrap(
                await self._chains.handle(run).result(follow_runs=False)
            )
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

    async def _describe(self, request: requests.Describe) -> Info:
        run = await self._chains.current(request.number)
        outcome, view = await self._outcome(run), await _stored(run)
        if outcome.status is Status.RUNNING:
            try:
                view = payloads.read(
                    await self._chains.ask(run, payloads.VIEW, _VIEW_TIMEOUT), View
                )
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
                run = await self._chains.run(listed.id)
                if run.run_id == listed.run_id:
                    info = _info(run, await self._outcome(run), await _stored(run))
                    if request.statuses is None or info.status in request.statuses:
                        infos.append(info)
        return requests.InfoPage(sorted(infos, key=lambda info: info.created, reverse=True), None)

    async def _runs(self, request: requests.ListRuns) -> list[RunInfo]:
        run = await self._chains.current(request.number)
        runs: list[RunInfo] = []
        with contextlib.suppress(errors.NotFound):  # older ones are past the retention
            while True:
                event = await self._chains.first_event(run.id, run.run_id)
                began = event.workflow_execution_started_event_attributes
                given = await self._client.data_converter.decode(
                    began.input.payloads, [RawValue] * 2
                )
                carried = payloads.read(given[1], Carried)
                status = CLOSED.get(run.status or Stage.RUNNING)
                ending = (
                    "continued" if run.status is Stage.CONTINUED_AS_NEW else status and status.value
                )
                if runs and runs[-1].attempt > 1:
                    ending = "failed"
                names = (carried.view.run, run.run_id.replace("-", ""), run.workflow_type)
                runs.append(
                    RunInfo(*names, carried.attempt, run.start_time, run.close_time, ending)
                )
                if not began.continued_execution_run_id:
                    break
                run = await self._chains.run(run.id, began.continued_execution_run_id)
        return runs[::-1]

    async def _history(self, request: requests.ReadHistory) -> requests.HistoryPage:
        runs = await self._runs(requests.ListRuns(request.ref))
        wanted = [run for run in runs if request.run in (None, run.number, run.run_id)]
        instance_id, _ = chain_of(request.number)
        if not wanted:
            raise errors.NotFound(f"instance {instance_id!r} has no run {request.run!r}")
        run_id = str(uuid.UUID(wanted[-1].run_id))
        kept = await self._client.get_workflow_handle(instance_id, run_id=run_id).fetch_history()
        shown = await history.shown(kept.events, self._client.data_converter)
        return requests.HistoryPage(shown, wanted[-1].number, None)

    # Stopping.

    async def _cancel(self, request: requests.Cancel) -> None:
        if (run := await self._chains.current(request.number)).status not in CLOSED:
            with _unless_closed():
                await self._chain(run).cancel()

    async def _terminate(self, request: requests.Terminate) -> None:
        if (run := await self._chains.current(request.number)).status not in CLOSED:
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


def _quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _ref(instance_id: str, first_run_id: str) -> requests.Ref:
    """The number alone will do, as it spells out the id of a run."""
    return requests.Ref(number_of(instance_id, first_run_id), 0.0)
