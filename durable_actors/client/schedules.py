"""The operations of `engine.schedules`."""

from __future__ import annotations

from datetime import datetime, timezone
from typing import Any
from zoneinfo import ZoneInfo

from durable_actors.client import arguments
from durable_actors.client.channels import BaseChannel
from durable_actors.client.faces import AsyncFace, Exchanges, SyncFace, ask, operation
from durable_actors.model import requests
from durable_actors.model.errors import BadValue
from durable_actors.model.info import CatchUpPolicy, Firing, Overlap, ScheduleInfo
from durable_actors.model.limits import Duration, check_name, optional_seconds
from durable_actors.model.options import choice
from durable_actors.model.timetable import Timetable
from durable_actors.workflow.calls import Call
from durable_actors.workflow.namesakes import home_of


class ScheduleOperations:
    def __init__(self, channel: BaseChannel) -> None:
        self._channel: Any = channel

    @operation
    def create(
        self,
        id: str,
        call: Call[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo | timezone = "UTC",
        overlap: Overlap = "skip",
        catch_up: CatchUpPolicy = "latest",
        replace: bool = False,
    ) -> Exchanges[None]:
        """Start `call` by `cron` in the zone `tz`, or `every` so often from now on.

        Creating the same schedule again changes nothing. A different one with this id raises
        `AlreadyExists`, unless `replace` is true.

        >>> engine.schedules.create("nightly", report(), cron="30 2 * * *", tz="Europe/Oslo")
        """
        arguments.check_registered(arguments.workflow_of(call), self._channel.registry)
        if not isinstance(cron, str | None):
            raise BadValue(f"cron must be a str such as '0 3 * * *', not {type(cron).__name__}")
        if cron is not None:
            cron = check_name(" ".join(cron.split()), "the cron expression")
        zone = check_name(str(tz).strip(), "the time zone")
        timetable = Timetable(cron, optional_seconds(every, "every"), zone)
        catching_up: Any = choice(catch_up, "catch_up", ("latest", "all", "none"))
        request = requests.CreateSchedule(
            _id(id),
            call.name,
            call.arguments,
            timetable,
            _overlap(overlap),
            catching_up,
            bool(replace),
            home_of(call.definition),
        )
        yield from ask(request)

    @operation
    def pause(self, id: str) -> Exchanges[None]:
        yield from ask(requests.PauseSchedule(_id(id), True))

    @operation
    def resume(self, id: str) -> Exchanges[None]:
        """What fell due during the pause is not caught up."""
        yield from ask(requests.PauseSchedule(_id(id), False))

    @operation
    def trigger(self, id: str, overlap: Overlap | None = None) -> Exchanges[Firing]:
        """Fire now, even if the schedule is paused."""
        return (yield from ask(requests.TriggerSchedule(_id(id), _or_own(overlap))))

    @operation
    def backfill(
        self, id: str, start: datetime, end: datetime, overlap: Overlap | None = None
    ) -> Exchanges[int]:
        """Fire the past times from `start` up to `end` that have no instance, and count them."""
        first, last = arguments.wall(start, "start"), arguments.wall(end, "end")
        if not 0 <= first <= last:
            raise BadValue("a backfill must start after 1970, and not after its end")
        request = requests.BackfillSchedule(_id(id), first, last, _or_own(overlap))
        return (yield from ask(request))

    @operation
    def delete(self, id: str) -> Exchanges[None]:
        """Its instances are left as they are."""
        yield from ask(requests.DeleteSchedule(_id(id)))

    @operation
    def list(self) -> Exchanges[list[ScheduleInfo]]:
        return (yield from ask(requests.ListSchedules()))


class Schedules(SyncFace, ScheduleOperations):
    """Workflows that start by the wall clock."""


class AsyncSchedules(AsyncFace, ScheduleOperations):
    """`Schedules` whose methods are awaited."""


def _id(schedule_id: str) -> str:
    return check_name(schedule_id, "the schedule's id")


def _or_own(overlap: Overlap | None) -> Any:
    return None if overlap is None else _overlap(overlap)


def _overlap(overlap: Overlap) -> Any:
    return choice(overlap, "overlap", ("skip", "queue", "allow", "cancel"))
