"""Finds the run that stands for an instance.

An instance is a chain of Temporal's runs. Its *number* spells out the first run's id and the
workflow id, so a handle needs no table and cannot reach a later chain with the same id.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta
from typing import Any, TypeVar

from temporalio import client as sdk
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import HistoryEvent
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import errors
from durable_actors.model.info import Status
from durable_actors.model.requests import Ref
from durable_actors.temporal import payloads
from durable_actors.temporal.payloads import InstanceView

T = TypeVar("T")
Run = sdk.WorkflowExecutionDescription

Stage = sdk.WorkflowExecutionStatus
CLOSED = {
    Stage.COMPLETED: Status.COMPLETED,
    Stage.FAILED: Status.FAILED,
    Stage.TIMED_OUT: Status.FAILED,
    Stage.CANCELED: Status.CANCELLED,
    Stage.TERMINATED: Status.TERMINATED,
}
POLL = 0.1
#: Such a task met a new input as it closed its run, or was cut off, and is simply run again.
_NO_FAULT = (
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND,
    WorkflowTaskFailedCause.WORKFLOW_TASK_FAILED_CAUSE_FORCE_CLOSE_COMMAND,
)


def ref_of(instance_id: str, first_run: str) -> Ref:
    """It needs no time of creation, since a number that holds a run's id is never reused."""
    return Ref(int.from_bytes(f"{first_run} {instance_id}".encode()), 0.0)


def chain_of(number: int) -> tuple[str, str]:
    first, _, instance_id = number.to_bytes((number.bit_length() + 7) // 8).decode().partition(" ")
    return instance_id, first


@contextlib.contextmanager
def if_not_found(message: str | None) -> Iterator[None]:
    """Turn Temporal's "not found" into ours, or with no message ignore it."""
    try:
        yield
    except RPCError as error:
        if error.status is not RPCStatusCode.NOT_FOUND:
            raise
        if message is not None:
            raise errors.NotFound(message) from None


def is_task_failing(error: RPCError) -> bool:
    return "Workflow Task in failed state" in error.message


async def stored_view(run: sdk.WorkflowExecution) -> InstanceView:
    raw = await run.memo_value(payloads.MEMO, None, type_hint=RawValue)
    return InstanceView() if raw is None else payloads.read(raw, InstanceView)


class Chains:
    def __init__(self, client: sdk.Client) -> None:
        self._client = client

    def handle(self, run: sdk.WorkflowExecution) -> sdk.WorkflowHandle[Any, Any]:
        return self._client.get_workflow_handle(run.id, run_id=run.run_id, result_type=RawValue)

    async def run(self, instance_id: str, run_id: str | None = None) -> Run:
        with if_not_found(f"there is no instance {instance_id!r}"):
            return await self._client.get_workflow_handle(instance_id, run_id=run_id).describe()

    async def current(self, number: int) -> Run:
        instance_id, first = chain_of(number)
        while (run := await self.run(instance_id)).status is Stage.CONTINUED_AS_NEW:
            await asyncio.sleep(POLL)
        if run.raw_info.first_run_id != first:
            raise errors.NotFound(f"instance {instance_id!r} has been replaced by a later one")
        return run

    async def on_open(self, number: int, action: Callable[[Run], Awaitable[T]]) -> T | None:
        """Act on the open run, or on its successor if that takes over. None if there is none."""
        while (run := await self.current(number)).status not in CLOSED:
            try:
                return await action(run)
            except RPCError as error:
                is_closing = "workflow is closing" in error.message
                if error.status is not RPCStatusCode.NOT_FOUND and not is_closing:
                    raise
                await asyncio.sleep(POLL)
        return None

    async def first_event(self, instance_id: str, run_id: str) -> HistoryEvent:
        handle = self._client.get_workflow_handle(instance_id, run_id=run_id)
        return await anext(handle.fetch_history_events(page_size=1))

    async def block_reason(self, run: Run) -> str:
        """Why its workflow task keeps failing, or nothing."""
        is_failing = run.raw_description.pending_workflow_task.attempt > 1
        return await self._task_failure(run) if is_failing else ""

    async def _task_failure(self, run: Run) -> str:
        reason = ""
        async for event in self.handle(run).fetch_history_events():
            if event.HasField("workflow_task_failed_event_attributes"):
                failed = event.workflow_task_failed_event_attributes
                reason = "" if failed.cause in _NO_FAULT else failed.failure.message
            elif event.HasField("workflow_task_completed_event_attributes"):
                reason = ""
        return reason

    async def ask(
        self, run: Run, name: str, argument: RawValue, limit: timedelta | None = None
    ) -> RawValue:
        answer = await self._ask(run, name, limit, argument)
        while (declined := payloads.declined(answer)) and declined.ticket:
            answer = await self._ask(run, name, limit, argument, payloads.write(declined.ticket))
        return answer

    async def _ask(self, run: Run, name: str, limit: timedelta | None, *args: RawValue) -> RawValue:
        try:
            answer: RawValue = await self.handle(run).query(
                name, args=args, result_type=RawValue, rpc_timeout=limit
            )
        except sdk.WorkflowQueryFailedError as error:
            raise errors.Blocked(f"instance {run.id!r} is blocked: {error}") from None
        except RPCError as error:
            if not is_task_failing(error):
                raise
            reason = await self._task_failure(run)
            raise errors.Blocked(f"instance {run.id!r} is blocked: {reason}") from None
        return answer
