"""Finds out whether a run has room for what others add to it: signals, results and checkpoints.

The server takes these from anyone, and terminates the run once it is too large. A run cannot refuse
them, so each sender asks first. Much may be on its way at once, so a process also counts what it
has let through, and it asks the server only when that has added up.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

from temporalio.client import Client, WorkflowExecutionDescription, WorkflowExecutionStatus
from temporalio.service import RPCError

from durable_actors.temporal import limits

#: A process adds this much to a history before it asks the server again.
_UNASKED_EVENTS, _UNASKED_BYTES = 100, 128 * 1024
#: A signal or a result comes with the events of the task that takes it.
_EVENTS_EACH = 5
#: After this many seconds, what was let through has either arrived or been lost.
_IN_TRANSIT = 10.0
#: A workflow's thread may wait for the answer, and the SDK allows it 2 s in all.
_BRIEF_PATIENCE, _PATIENCE = 0.5, 5.0
#: The server has heard of the end of an attempt within this many seconds.
_SETTLING = 0.5
_MOST_KEPT = 10_000
#: The server keeps checkpoints in a run's state, and terminates a run whose state passes 8 MiB.
CHECKPOINT_BYTES = 4 * 1024 * 1024
#: As many of these as there can be open activities fit beside the larger ones.
_SMALL_CHECKPOINT_BYTES = 512
#: A result this small needs no asking, since a failure in its place would take no less room.
SMALL_RESULT_BYTES = 1024


class Addition(NamedTuple):
    instance_id: str
    size: int
    #: How much of the history's limit it may fill.
    share: float
    #: The run that it is for. By default, that is the latest.
    run_id: str | None = None


@dataclass
class _Estimate:
    run_id: str = ""
    events: int = 0
    size: int = 0
    #: What has been added since the server was last asked, and when it was last believed.
    unasked_events: int = 0
    unasked_bytes: int = 0
    since: float = 0.0

    def correct(self, run: WorkflowExecutionDescription) -> None:
        if run.run_id != self.run_id or monotonic() > self.since + _IN_TRANSIT:
            self.run_id, self.since = run.run_id, monotonic()
            self.events, self.size = 0, 0
        # The count of events stays the server's, since many inputs can share one task.
        self.events = run.history_length
        self.size = max(self.size, run.raw_info.history_size_bytes)
        if run.status is not WorkflowExecutionStatus.RUNNING:  # nothing more can harm it
            self.events = self.size = 0
        self.unasked_events = self.unasked_bytes = 0


class Headroom:
    """It must be made on the event loop of the client."""

    def __init__(self, client: Client, limit: limits.HistoryLimit) -> None:
        self._client, self.limit, self._loop = client, limit, asyncio.get_running_loop()
        self._estimates: dict[str, _Estimate] = {}
        #: The sizes of the checkpoints that this process has sent, by run and activity.
        self._checkpoints: dict[str, dict[str, int]] = {}

    async def reserve(
        self, addition: Addition, run: WorkflowExecutionDescription | None = None
    ) -> str:
        """Count an addition, or say what it would exceed. `run` saves asking the server."""
        estimate = self._estimate(addition.instance_id, addition.run_id)
        if run is None and self._is_in_doubt(estimate, addition):
            run = await self._describe(addition.instance_id, addition.run_id, _PATIENCE)
        if run is not None:
            estimate.correct(run)
        return self._count(estimate, addition)

    def reserve_all(self, additions: Sequence[Addition]) -> list[str]:
        """`reserve`, in order, for a workflow's thread."""

        async def reserve() -> list[str]:
            sums: dict[str, Addition] = {}
            for each in additions:
                earlier = sums[each.instance_id].size if each.instance_id in sums else 0
                sums[each.instance_id] = each._replace(size=earlier + each.size)
            asked = [
                self._describe(name, each.run_id, _BRIEF_PATIENCE)
                for name, each in sums.items()
                if self._is_in_doubt(self._estimate(name, each.run_id), each)
            ]
            for run in await asyncio.gather(*asked):
                if run is not None:
                    self._estimate(run.id).correct(run)
            return [self._count(self._estimate(each.instance_id), each) for each in additions]

        return asyncio.run_coroutine_threadsafe(reserve(), self._loop).result()

    async def reserve_checkpoint(
        self, instance_id: str, run_id: str, activity_id: str, size: int, patience: float
    ) -> bool:
        """Whether an activity may store this much, until `release_checkpoint`."""
        granted = self._checkpoints.get(run_id, {}).get(activity_id, 0)
        if size <= max(granted, _SMALL_CHECKPOINT_BYTES):
            return True
        run = await self._describe(instance_id, run_id, patience)
        pending = run.raw_description.pending_activities if run else ()
        sizes = {each.activity_id: each.heartbeat_details.ByteSize() for each in pending}
        ours = self._checkpoints.setdefault(run_id, {})
        if sum((sizes | ours | {activity_id: size}).values()) > CHECKPOINT_BYTES:
            return False
        ours[activity_id] = size
        return True

    def release_checkpoint(self, run_id: str, activity_id: str) -> None:
        """The attempt has ended. The server will soon know what it has left behind."""

        def forget() -> None:
            if (ours := self._checkpoints.get(run_id)) is not None:
                ours.pop(activity_id, None)
                if not ours:
                    del self._checkpoints[run_id]

        if run_id in self._checkpoints:
            self._loop.call_later(_SETTLING, forget)

    def _estimate(self, instance_id: str, run_id: str | None = None) -> _Estimate:
        found = self._estimates.pop(instance_id, _Estimate())
        if run_id is not None and run_id != found.run_id:
            found = _Estimate(run_id, since=monotonic())
        self._estimates[instance_id] = found
        if len(self._estimates) > _MOST_KEPT:
            del self._estimates[next(iter(self._estimates))]
        return found

    def _is_in_doubt(self, estimate: _Estimate, addition: Addition) -> bool:
        return (
            estimate.unasked_events >= min(_UNASKED_EVENTS, self.limit.events // 100)
            or estimate.unasked_bytes + addition.size >= _UNASKED_BYTES
            or bool(self._excess(estimate, addition))
        )

    def _excess(self, estimate: _Estimate, addition: Addition) -> str:
        return self.limit.excess(addition.share, estimate.events, estimate.size + addition.size)

    def _count(self, estimate: _Estimate, addition: Addition) -> str:
        if not (excess := self._excess(estimate, addition)):
            estimate.size += addition.size
            estimate.unasked_bytes += addition.size
            estimate.unasked_events += _EVENTS_EACH
        return excess

    async def _describe(
        self, instance_id: str, run_id: str | None, patience: float
    ) -> WorkflowExecutionDescription | None:
        """None if there is no answer. What is then sent meets the same trouble, and reports it."""
        with contextlib.suppress(RPCError, TimeoutError):
            async with asyncio.timeout(patience):
                return await self._client.get_workflow_handle(instance_id, run_id=run_id).describe()
        return None
