"""The heartbeats of one delivery of an activity. Each replaces all that the last one stored.

Temporal Cloud bills each, so there are only two to a lease. That leaves each half of it to arrive.
"""

from __future__ import annotations

import logging
from time import monotonic

from msgspec.structs import replace
from temporalio import activity

from durable_actors.model.settings import Settings
from durable_actors.temporal import payloads
from durable_actors.temporal.headroom import CHECKPOINT_BYTES, Headroom
from durable_actors.temporal.payloads import Pulse
from durable_actors.worker.attempt import Attempt

log = logging.getLogger("durable_actors.worker")


class Heartbeats:
    def __init__(self, attempt: Attempt, pulse: Pulse, headroom: Headroom) -> None:
        self._attempt, self._pulse, self._headroom = attempt, pulse, headroom
        self._info = activity.info()
        # The lease is that of the engine which made the call, and may differ from this worker's.
        lease = self._info.heartbeat_timeout
        self._interval = lease.total_seconds() / 2 if lease else Settings.lease / 2
        self._sent = monotonic()
        self._has_warned = False

    async def send_if_due(self) -> None:
        if monotonic() >= self._sent + self._interval:
            await self.send()

    async def flush(self) -> None:
        """Store what the next delivery should have, if the server lacks any of it."""
        pulse, attempt = self._pulse, self._attempt
        if (pulse.checkpoint, pulse.validated) != (attempt.checkpoint, attempt.task.validated):
            await self.send()

    async def send(self) -> None:
        self._sent = monotonic()
        info, pulse, attempt = self._info, self._pulse, self._attempt
        latest = replace(pulse, checkpoint=attempt.checkpoint, validated=attempt.task.validated)
        detail = payloads.heartbeat(latest)
        names = info.workflow_id or "", info.workflow_run_id or "", info.activity_id
        if await self._headroom.reserve_checkpoint(
            *names, payloads.size(detail), self._interval / 4
        ):
            pulse.checkpoint, pulse.validated = latest.checkpoint, latest.validated
        else:
            detail = payloads.heartbeat(pulse)
            if latest.checkpoint != pulse.checkpoint and not self._has_warned:
                self._has_warned = True
                log.warning(
                    "a checkpoint of %s is not stored while those of instance %r would take over "
                    "%d bytes together; another attempt would get the last one that was",
                    attempt.activity,
                    info.workflow_id,
                    CHECKPOINT_BYTES,
                )
        activity.heartbeat(detail)
