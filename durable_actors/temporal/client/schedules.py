"""Our schedules as Temporal's. The plan as it was given is kept in the action's memo."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from itertools import takewhile
from typing import Any

import msgspec
from temporalio import client as sdk
from temporalio.common import RawValue

from durable_actors.model import requests
from durable_actors.model.errors import AlreadyExists, NotFound, Unreachable
from durable_actors.model.info import Firing, ScheduleInfo
from durable_actors.temporal import payloads
from durable_actors.temporal.client import timetables
from durable_actors.temporal.client.chains import if_not_found
from durable_actors.temporal.payloads import Carried

_PLAN = "durable_actors.plan"
#: The plan has only the digest of larger arguments, since they count towards one limit with it.
_PLANNED_BYTES = 1024
_OVERLAP: dict[str | None, sdk.ScheduleOverlapPolicy] = {
    "skip": sdk.ScheduleOverlapPolicy.SKIP,
    "queue": sdk.ScheduleOverlapPolicy.BUFFER_ALL,
    "allow": sdk.ScheduleOverlapPolicy.ALLOW_ALL,
    "cancel": sdk.ScheduleOverlapPolicy.CANCEL_OTHER,
}


class _SchedulePlan(msgspec.Struct):
    request: requests.CreateSchedule
    anchor: int


class TemporalSchedules:
    def __init__(
        self, client: sdk.Client, task_queue: str, check: Callable[[str, int, bytes], int]
    ) -> None:
        self._client, self._task_queue, self._check = client, task_queue, check
        self.routes: dict[type, Callable[[Any], Awaitable[object]]] = {
            requests.CreateSchedule: self._create,
            requests.ListSchedules: self._list,
            requests.PauseSchedule: self._pause,
            requests.TriggerSchedule: self._trigger,
            requests.BackfillSchedule: self._backfill,
            requests.DeleteSchedule: self._delete,
        }

    async def _find(
        self, name: str
    ) -> tuple[sdk.ScheduleHandle, sdk.ScheduleDescription, _SchedulePlan]:
        handle = self._client.get_schedule_handle(name)
        with if_not_found(f"there is no schedule {name!r}"):
            found = await handle.describe()
        action = found.raw_description.schedule.action.start_workflow
        if _PLAN not in action.memo.fields or action.task_queue.name != self._task_queue:
            raise NotFound(f"schedule {name!r} does not belong to this task queue")
        [raw] = await self._client.data_converter.decode([action.memo.fields[_PLAN]], [RawValue])
        return handle, found, payloads.read(raw, _SchedulePlan)

    async def _create(self, request: requests.CreateSchedule) -> None:
        self._check(request.workflow, 0, request.arguments)
        now, replace = int(time.time()), request.replace
        request.timetable, request.replace = request.timetable.checked(now), False
        request.home = ""  # the schedule stays the same if its workflow changes
        planned = msgspec.structs.replace(request)
        if len(request.arguments) > _PLANNED_BYTES:
            planned.arguments = payloads.digest(request.arguments)
        action = sdk.ScheduleActionStartWorkflow(
            request.workflow,
            args=[payloads.wrap(request.arguments), payloads.write(Carried())],
            id=request.id,
            task_queue=self._task_queue,
            memo={_PLAN: payloads.write(_SchedulePlan(planned, now))},
        )
        # Checking a cron expression against the calendar takes a while.
        spec = await asyncio.to_thread(timetables.spec, request.timetable, now)
        window = await asyncio.to_thread(timetables.catch_up_window, request, now)
        policy = sdk.SchedulePolicy(_OVERLAP[request.overlap], window)
        schedule = sdk.Schedule(action, spec, policy)
        try:
            await self._client.create_schedule(request.id, schedule)
        except sdk.ScheduleAlreadyRunningError:
            handle, found, plan = await self._find(request.id)
            if plan.request in (request, planned):
                if found.schedule.policy.catchup_window != window:
                    found.schedule.policy = policy
                    await handle.update(lambda _: sdk.ScheduleUpdate(found.schedule))
                return
            if not replace:
                raise AlreadyExists(
                    f"schedule {request.id!r} exists already, with another plan; use replace=True"
                ) from None
            schedule.state = found.schedule.state
            await handle.update(lambda _: sdk.ScheduleUpdate(schedule))

    async def _list(self, request: requests.ListSchedules) -> list[ScheduleInfo]:
        infos = []
        async for listed in await self._client.list_schedules():
            try:
                _, found, plan = await self._find(listed.id)
            except NotFound:
                continue
            given, paused = plan.request, found.schedule.state.paused
            infos.append(
                ScheduleInfo(
                    id=given.id,
                    workflow=given.workflow,
                    cron=given.timetable.cron,
                    every=given.timetable.every,
                    tz=given.timetable.zone,
                    overlap=given.overlap,
                    catch_up=given.catch_up,
                    paused=paused,
                    next=None if paused else next(iter(found.info.next_action_times), None),
                    running=len(found.info.running_actions),
                    queued=found.raw_description.info.buffer_size,
                    recent=[_firing(action) for action in found.info.recent_actions],
                )
            )
        return sorted(infos, key=lambda info: info.id)

    async def _pause(self, request: requests.PauseSchedule) -> None:
        handle, _, _ = await self._find(request.id)
        await (handle.pause() if request.is_paused else handle.unpause())

    async def _delete(self, request: requests.DeleteSchedule) -> None:
        await (await self._find(request.id))[0].delete()

    async def _trigger(self, request: requests.TriggerSchedule) -> Firing:
        handle, found, _ = await self._find(request.id)
        before = found.raw_description.info
        await handle.trigger(overlap=_OVERLAP.get(request.overlap))
        # Temporal answers before it acts, so the outcome is read from its counters.
        for _ in range(100):
            found, now = await handle.describe(), datetime.now(UTC)
            after = found.raw_description.info
            if after.action_count > before.action_count and found.info.recent_actions:
                return _firing(found.info.recent_actions[-1])
            if after.overlap_skipped > before.overlap_skipped:
                return Firing(now, now, "skipped", None)
            if after.buffer_size > before.buffer_size and found.info.running_actions:
                return Firing(now, now, "queued", None)
            await asyncio.sleep(0.1)
        raise Unreachable(f"schedule {request.id!r} was triggered, and has not said what it did")

    async def _backfill(self, request: requests.BackfillSchedule) -> int:
        handle, _, plan = await self._find(request.id)
        end = min(request.end, time.time())
        due = plan.request.timetable.after(request.start - 0.001, plan.anchor)
        if times := list(takewhile(lambda nominal: nominal < end, due)):
            first, last = (datetime.fromtimestamp(t, UTC) for t in (times[0] - 0.5, times[-1]))
            await handle.backfill(sdk.ScheduleBackfill(first, last, _OVERLAP.get(request.overlap)))
        return len(times)


def _firing(result: sdk.ScheduleActionResult) -> Firing:
    started = getattr(result.action, "workflow_id", None)
    return Firing(result.scheduled_at, result.started_at, "started", started)
