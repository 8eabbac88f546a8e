"""When a schedule fires, in Temporal's terms. What it would fire at other times is refused."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise, takewhile
from zoneinfo import ZoneInfo

from temporalio import client as sdk

from durable_actors.model.errors import Refused
from durable_actors.model.requests import CreateSchedule
from durable_actors.model.timetable import Timetable
from durable_actors.temporal import limits

_DAY = 86400
_YEAR = 365 * _DAY
#: Temporal's shortest catch-up window, and how late `catch_up="none"` still fires.
_SHORTEST, _ON_TIME = 10, 90
#: After this many years the dates fall on the same weekdays again.
_CYCLE = 28


def spec(timetable: Timetable, anchor: int) -> sdk.ScheduleSpec:
    if (every := timetable.every) is not None:
        if every % 1:
            raise limits.unsupported("a schedule's every= that is not whole seconds")
        offset = timedelta(seconds=anchor % every)
        return sdk.ScheduleSpec(
            intervals=[sdk.ScheduleIntervalSpec(timedelta(seconds=every), offset)]
        )
    cron = timetable.cron or ""
    minute, hour, day, _, weekday = cron.split()
    if not day.startswith("*") and not weekday.startswith("*"):
        # Cron fires on either, and Temporal only on both.
        raise limits.unsupported("a cron expression with both a day of month and a day of week")
    if "l" in day or "l" in weekday or "#" in weekday:
        raise limits.unsupported("a cron expression with L or #")
    if timetable.zone.startswith(("UTC+", "UTC-")):
        raise limits.unsupported("a time zone given as an offset")
    if not minute.startswith("*") and not hour.startswith("*"):
        _check_daylight_saving(timetable, anchor)
    return sdk.ScheduleSpec(cron_expressions=[cron], time_zone_name=timetable.zone)


def _check_daylight_saving(timetable: Timetable, now: int) -> None:
    """Temporal fires never at a local time that is skipped, and twice at one that is repeated."""
    on_the_clock = Timetable(timetable.cron, None, "UTC")
    for first, end in _clock_changes(timetable.zone, now):
        if next(on_the_clock.after(first - 1, 0), end) < end:
            raise _refused(
                f"a cron time that daylight saving skips or repeats in {timetable.zone}",
                "choose another hour, or tz='UTC'",
            )


def _clock_changes(zone: str, now: int) -> Iterator[tuple[int, int]]:
    """Each span of local time that will be skipped or repeated, as if that were UTC."""
    if zone == "UTC":
        return
    tz = ZoneInfo(zone)

    def offset(time: int) -> int:
        return int((datetime.fromtimestamp(time, tz).utcoffset() or timedelta()).total_seconds())

    for start in range(now, now + _CYCLE * _YEAR, _DAY):
        before, after = offset(start), offset(start + _DAY)
        if before != after:
            day = range(start, start + _DAY + 1)
            change = start + bisect_left(day, True, key=lambda time: offset(time) == after)
            yield change + min(before, after), change + max(before, after)


def catch_up_window(request: CreateSchedule, now: int) -> timedelta:
    """Every time that the server missed within the window is due at once, subject to `overlap`."""
    keeps_one = request.overlap in ("skip", "cancel")
    if request.catch_up == "all":
        if keeps_one:
            raise _refused(
                f"catch_up='all' with overlap={request.overlap!r}", "give overlap='queue'"
            )
        return timedelta(seconds=_CYCLE * _YEAR)
    if request.catch_up == "none":
        period = None if keeps_one else _period(request.timetable, now)
        return timedelta(seconds=max(min(period or _ON_TIME, _ON_TIME), _SHORTEST))
    if keeps_one:
        return timedelta(seconds=_CYCLE * _YEAR)
    if (period := _period(request.timetable, now)) is None:
        raise _refused(
            f"catch_up='latest' with overlap={request.overlap!r} and unevenly spaced times",
            "give another catch_up or overlap",
        )
    return timedelta(seconds=max(period, _SHORTEST))


def _period(timetable: Timetable, now: int) -> float | None:
    """The gap between its times, if that is always the same."""
    if timetable.cron is None:
        return timetable.every
    _, _, day, month, _ = timetable.cron.split()
    if (day, month) != ("*", "*"):
        return None
    # It repeats every week, but for changes of the clock.
    change = next(_clock_changes(timetable.zone, now + 8 * _DAY), None)
    start = now if change is None else change[0] - 8 * _DAY
    times = takewhile(lambda time: time < start + 16 * _DAY, timetable.after(start, now))
    gaps = {later - earlier for earlier, later in pairwise(times)}
    return gaps.pop() if len(gaps) == 1 else None


def _refused(what: str, cure: str) -> Refused:
    return Refused(f"{what} is not supported on Temporal; {cure}")
