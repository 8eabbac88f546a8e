"""Reads the values that a run has sent out of Temporal's history, for a replay that needs them."""

from __future__ import annotations

import asyncio
import threading
from concurrent.futures import Future

from temporalio import workflow
from temporalio.api.common.v1 import Payloads
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.common import RawValue

from durable_actors.temporal import payloads
from durable_actors.workflow.machine import Drift

#: The SDK takes a workflow that has not yielded for 2 s to be stuck.
_PATIENCE = 1.5
_MOST_KEPT = 8


class Originals:
    """It must be made on the event loop of the client."""

    def __init__(self, client: Client) -> None:
        self._client, self._loop = client, asyncio.get_running_loop()
        self._lock = threading.Lock()
        #: Reads that outlasted their workflow task, for its next attempt. By run id.
        self._slow: dict[str, Future[dict[bytes, bytes]]] = {}

    def read(self) -> dict[bytes, bytes]:
        """The running workflow's values, by digest. It blocks, as replay may issue no command."""
        info = workflow.info()
        with self._lock:
            reading = self._slow.pop(info.run_id, None)
        reading = reading or asyncio.run_coroutine_threadsafe(
            self._read(info.workflow_id, info.run_id), self._loop
        )
        try:
            return reading.result(_PATIENCE)
        except TimeoutError:
            with self._lock:
                self._slow[info.run_id] = reading
                if len(self._slow) > _MOST_KEPT:
                    self._slow.pop(next(iter(self._slow))).cancel()
            raise Drift(
                "the code now gives other bytes for a large value, and the history is being read "
                "to compare the two. If they are the same value, the instance carries on"
            ) from None

    async def _read(self, instance_id: str, run_id: str) -> dict[bytes, bytes]:
        found = {}
        handle = self._client.get_workflow_handle(instance_id, run_id=run_id)
        async for event in handle.fetch_history_events():
            for carrier in _carriers(event):
                if first := carrier.payloads[:1]:
                    [raw] = await self._client.data_converter.decode(first, [RawValue])
                    value = payloads.unwrap(raw)
                    found[payloads.digest(value)] = value
        return found


def _carriers(event: HistoryEvent) -> tuple[Payloads, ...]:
    """The fields in which a run sends values. Those that this kind of event lacks are empty."""
    return (
        event.activity_task_scheduled_event_attributes.input,
        event.start_child_workflow_execution_initiated_event_attributes.input,
        event.signal_external_workflow_execution_initiated_event_attributes.input,
        event.workflow_execution_update_completed_event_attributes.outcome.success,
    )
