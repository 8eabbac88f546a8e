"""`engine.schedules`, for threads and for event loops."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any, TypedDict, Unpack
from zoneinfo import ZoneInfo

from durable_actors.client import operations
from durable_actors.client.connection import AsyncChannel, Channel
from durable_actors.model import requests
from durable_actors.model.errors import BadValue
from durable_actors.model.info import CatchUp, Firing, Overlap, ScheduleInfo
from durable_actors.model.limits import Duration, check_name, optional_seconds
from durable_actors.model.options import choice
from durable_actors.model.timetable import Timetable
from durable_actors.workflow.calls import Call
from durable_actors.workflow.namesakes import home_of
from durable_actors.workflow.registry import Registry


class Plan(TypedDict, total=False):
    cron: str | None
    every: Duration | None
    tz: str | ZoneInfo | timezone
    overlap: Overlap
    catch_up: CatchUp
    replace: bool


def _create(
    registry: Registry,
    schedule_id: str,
    call: Call[Any],
    /,
    *,
    cron: str | None = None,
    every: Duration | None = None,
    tz: str | ZoneInfo | timezone = "UTC",
    overlap: Overlap = "skip",
    catch_up: CatchUp = "latest",
    replace: bool = False,
) -> requests.CreateSchedule:
    operations.check_registered(operations.workflow_of(call), registry)
    if not isinstance(cron, str | None):
        raise BadValue(f"cron must be a str such as '0 3 * * *', not {type(cron).__name__}")
    if cron is not None:
        cron = check_name(" ".join(cron.split()), "the cron expression")
    zone = check_name(str(tz).strip(), "the time zone")
    timetable = Timetable(cron, optional_seconds(every, "every"), zone)
    catching_up: Any = choice(catch_up, "catch_up", ("latest", "all", "none"))
    return requests.CreateSchedule(
        _id(schedule_id),
        call.name,
        call.arguments,
        timetable,
        _overlap(overlap),
        catching_up,
        replace,
        home_of(call.definition),
    )


def _id(schedule_id: str) -> str:
    return check_name(schedule_id, "the schedule's id")


def _overlap(overlap: Overlap) -> Any:
    return choice(overlap, "overlap", ("skip", "queue", "allow", "cancel"))


def _trigger(schedule_id: str, overlap: Overlap | None) -> requests.TriggerSchedule:
    return requests.TriggerSchedule(_id(schedule_id), overlap and _overlap(overlap))


def _backfill(
    schedule_id: str, start: datetime, end: datetime, overlap: Overlap | None
) -> requests.BackfillSchedule:
    first, last = operations.wall(start, "start"), operations.wall(end, "end")
    if not 0 <= first <= last:
        raise BadValue("a backfill must start after 1970, and not after its end")
    return requests.BackfillSchedule(_id(schedule_id), first, last, overlap and _overlap(overlap))


class Schedules:
    """Workflows that start by the wall clock."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def create(self, id: str, call: Call[Any], **plan: Unpack[Plan]) -> None:
        """Start `call` by `cron` in the zone `tz`, or `every` so often from now on.

        Creating the same schedule again changes nothing. A different one with this id raises
        `AlreadyExists`, unless `replace` is true.

        >>> engine.schedules.create("nightly", report(), cron="30 2 * * *", tz="Europe/Oslo")
        """
        self._channel.ask(_create(self._channel.registry, id, call, **plan))

    def pause(self, id: str) -> None:
        self._channel.ask(requests.PauseSchedule(_id(id), True))

    def resume(self, id: str) -> None:
        """What fell due during the pause is not caught up."""
        self._channel.ask(requests.PauseSchedule(_id(id), False))

    def trigger(self, id: str, overlap: Overlap | None = None) -> Firing:
        """Fire now, even if the schedule is paused."""
        return self._channel.ask(_trigger(id, overlap))

    def backfill(
        self, id: str, start: datetime, end: datetime, overlap: Overlap | None = None
    ) -> int:
        """Fire the past times from `start` up to `end` that have no instance, and count them."""
        return self._channel.ask(_backfill(id, start, end, overlap))

    def delete(self, id: str) -> None:
        """Its instances are left as they are."""
        self._channel.ask(requests.DeleteSchedule(_id(id)))

    def list(self) -> list[ScheduleInfo]:
        return self._channel.ask(requests.ListSchedules())


class AsyncSchedules:
    """`Schedules` whose methods are awaited."""

    def __init__(self, channel: AsyncChannel) -> None:
        self._channel = channel

    async def create(self, id: str, call: Call[Any], **plan: Unpack[Plan]) -> None:
        await self._channel.ask(_create(self._channel.registry, id, call, **plan))

    async def pause(self, id: str) -> None:
        await self._channel.ask(requests.PauseSchedule(_id(id), True))

    async def resume(self, id: str) -> None:
        await self._channel.ask(requests.PauseSchedule(_id(id), False))

    async def trigger(self, id: str, overlap: Overlap | None = None) -> Firing:
        return await self._channel.ask(_trigger(id, overlap))

    async def backfill(
        self, id: str, start: datetime, end: datetime, overlap: Overlap | None = None
    ) -> int:
        return await self._channel.ask(_backfill(id, start, end, overlap))

    async def delete(self, id: str) -> None:
        await self._channel.ask(requests.DeleteSchedule(_id(id)))

    async def list(self) -> list[ScheduleInfo]:
        return await self._channel.ask(requests.ListSchedules())
