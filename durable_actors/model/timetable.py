"""When a schedule is due: a cron expression or an interval, in a time zone.

`cronsim` follows Debian's cron over daylight saving: a job at a fixed hour fires once on both
days, and one with a wildcard hour fires every real hour.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from itertools import count, takewhile
from zoneinfo import ZoneInfo, available_timezones

import msgspec

from durable_actors.model.errors import BadValue
from durable_actors.model.limits import MAX_SECONDS, check_name

MIN_INTERVAL = 0.01

_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


class Timetable(msgspec.Struct, array_like=True, frozen=True):
    """Times are seconds since 1970. An interval counts from `anchor`."""

    cron: str | None
    every: float | None
    zone: str

    def checked(self, now: float) -> Timetable:
        """The same in its plain spelling. Raises unless it can fire."""
        if (self.cron is None) == (self.every is None):
            raise BadValue("a schedule takes either cron= or every=")
        if self.every is not None and not MIN_INTERVAL <= self.every <= MAX_SECONDS:
            raise BadValue(f"a schedule's every= must be at least {MIN_INTERVAL} s")
        cron = self.cron and " ".join(self.cron.lower().split())
        plain = Timetable(_ALIASES.get(cron or "", cron), self.every, _zone_name(self.zone))
        if next(plain.after(now, now), None) is None:
            raise BadValue(f"the cron expression {self.cron!r} never fires")
        return plain

    def after(self, time: float, anchor: float) -> Iterator[float]:
        """The nominal times later than `time`, in order."""
        if self.every is None:
            times = self._cron(time, reverse=False)
        else:
            first = math.floor((time - anchor) / self.every)
            times = (round(anchor + n * self.every, 6) for n in count(first))
        return (nominal for nominal in times if nominal > time)

    def latest(self, since: float, until: float, anchor: float) -> float | None:
        """The last nominal time that is later than `since` and not later than `until`."""
        # Forwards from a little before it, as only that direction defines the times.
        if self.every is None:
            back = self._cron(until, reverse=True)
            start = [next(back, since) for _ in range(3)][-1]
        else:
            start = until - 2 * self.every
        times = self.after(max(start, since), anchor)
        return max(takewhile(lambda nominal: nominal <= until, times), default=None)

    def _cron(self, time: float, reverse: bool) -> Iterator[float]:
        from cronsim import CronSim, CronSimError

        try:
            moments = CronSim(self.cron or "", datetime.fromtimestamp(time, self._tz()), reverse)
        except CronSimError as error:
            raise BadValue(
                f"{self.cron!r} is not a cron expression ({error}); it has the fields "
                "minute, hour, day of month, month and day of week"
            ) from None
        return (moment.timestamp() for moment in moments)

    def _tz(self) -> tzinfo:
        try:
            return UTC if self.zone == "UTC" else ZoneInfo(self.zone)
        except (LookupError, ValueError, OSError):
            raise BadValue(f"the time zone {self.zone!r} is not installed") from None


def _zone_name(given: str) -> str:
    wanted = "_".join(check_name(given, "the time zone").lower().split())
    if wanted == "utc":
        return "UTC"
    for name in available_timezones():
        if name.lower() == wanted:
            return name
    raise BadValue(f"there is no time zone {given!r}; use a name such as 'Europe/Oslo' or 'UTC'")
