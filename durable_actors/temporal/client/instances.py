"""Showing and stopping instances, as calls of Temporal's client."""

from __future__ import annotations

import asyncio
import contextlib
import uuid
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace
from temporalio import client as sdk
from temporalio.api.enums.v1 import PendingActivityState, TaskQueueType
from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest
from temporalio.common import RawValue
from temporalio.service import RPCError

from durable_actors.model import errors, queues, requests
from durable_actors.model.info import Info, RunInfo, Status, Wait
from durable_actors.model.requests import Outcome
from durable_actors.temporal import limits, payloads
from durable_actors.temporal.client import history
from durable_actors.temporal.client.chains import (
    CLOSED,
    POLL,
    Chains,
    Run,
    Stage,
    chain_of,
    if_not_found,
    ref_of,
    stored_view,
)
from durable_actors.temporal.client.listing import Cursor, Listing
from durable_actors.temporal.client.messages import Messages
from durable_actors.temporal.client.starts import Starts
from durable_actors.temporal.headroom import Headroom
from durable_actors.temporal.payloads import Carried, InstanceView
from durable_actors.workflow.registry import Registry

#: How long `info` waits for a worker before it makes do with the memo.
_VIEW_TIMEOUT = timedelta(seconds=3)


class TemporalInstances:
    def __init__(
        self, client: sdk.Client, task_queue: str, registry: Registry, size: int, headroom: Headroom
    ) -> None:
        self._client, self._task_queue, self._chains = client, task_queue, Chains(client)
        self.messages = Messages(self._client, size, headroom)
        self.starts = Starts(client, task_queue, registry, size, self.messages, self._outcome)
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            **self.messages.routes,
            requests.ReadHistory: self._history,
            requests.Start: self.starts.start,
            requests.Lookup: self._lookup,
            requests.ReadResults: self._read_results,
            requests.AwaitOutcome: self._await_outcome,
            requests.PeekOutcome: self._peek,
            requests.Describe: self._describe,
            requests.ListInstances: self._list,
            requests.ListRuns: self._runs,
            requests.Cancel: self._stop,
            requests.Terminate: self._stop,
        }

    async def _lookup(self, request: requests.Lookup) -> requests.Ref:
        return ref_of(request.id, (await self._chains.run(request.id)).raw_info.first_run_id)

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
        view = await stored_view(run)
        outcome.version, outcome.reason = view.version, view.reason
        if outcome.status is Status.RUNNING:
            outcome.reason = await self._chains.block_reason(run)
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
                    return Outcome(Status.CANCELLED, run.workflow_type, reason=view.reason)
                outcome.reason = "; ".join(filter(None, (str(outcome.failure), view.reason)))
        return outcome

    async def _describe(self, request: requests.Describe) -> Info:
        run = await self._chains.current(request.number)
        outcome, view = await self._outcome(run), await stored_view(run)
        if outcome.status is Status.RUNNING:
            try:
                view = await self._live_view(run)
            except (RPCError, errors.Blocked, TimeoutError):
                view.notes.append("no worker answered, so waits and progress are not shown")
            else:
                view.waits = await self._with_advice(run, view.waits)
        return _info(run, outcome, view)

    async def _live_view(self, run: Run) -> InstanceView:
        async with asyncio.timeout(_VIEW_TIMEOUT.total_seconds()):
            while True:
                answer = await self._chains.ask(
                    run, payloads.VIEW, payloads.write(None), _VIEW_TIMEOUT
                )
                if payloads.declined(answer) is None:
                    return payloads.read(answer, InstanceView)
                await asyncio.sleep(POLL / 10)

    async def _with_advice(self, run: Run, waits: list[Wait]) -> list[Wait]:
        """Say of each activity that waits on a queue with no worker what would serve it."""
        queued = {
            each.activity_type.name: each.activity_options.task_queue.name
            for each in run.raw_description.pending_activities
            if each.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
        }
        advice = {}
        for task_queue in set(queued.values()) - {""}:
            asked = DescribeTaskQueueRequest(
                namespace=self._client.namespace,
                task_queue=TaskQueue(name=task_queue),
                task_queue_type=TaskQueueType.TASK_QUEUE_TYPE_ACTIVITY,
            )
            if not (await self._client.workflow_service.describe_task_queue(asked)).pollers:
                queue = limits.queue_of(run.task_queue, task_queue)
                advice[task_queue] = (
                    f"no worker offers it on the queue {queue!r}; "
                    f"give a worker that has it {queues.how_to_serve(queue)}"
                )
        return [
            replace(wait, detail=advice[queued[wait.name]])
            if wait.kind == "activity" and queued.get(wait.name) in advice
            else wait
            for wait in waits
        ]

    async def _list(self, request: requests.ListInstances) -> requests.InfoPage:
        if isinstance(request.start, Cursor):
            return await request.start.listing.page()
        return await Listing(self._client, self._task_queue, request, self._stored_info).page()

    async def _stored_info(self, run: Run) -> Info:
        if run.status is Stage.COMPLETED:  # its result is not shown, so it is not fetched
            view = await stored_view(run)
            return _info(run, Outcome(Status.COMPLETED, "", reason=view.reason), view)
        return _info(run, await self._outcome(run), await stored_view(run))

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

    async def _stop(self, request: requests.Cancel | requests.Terminate) -> None:
        if (run := await self._chains.current(request.number)).status in CLOSED:
            return
        first = run.raw_info.first_run_id
        chain = self._client.get_workflow_handle(run.id, first_execution_run_id=first)
        with if_not_found(None):  # it has closed since
            if isinstance(request, requests.Terminate):
                await chain.terminate(reason=request.reason)
            else:
                await chain.cancel()


def _info(run: Run, outcome: Outcome, view: InstanceView) -> Info:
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
