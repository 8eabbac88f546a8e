"""When a schedule is due: a cron expression or an interval, in a time zone.

`cronsim` follows Debian's cron over daylight saving: a job at a fixed hour and minute fires once
on both days, and one with a wildcard in either follows real time.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from difflib import get_close_matches
from functools import cache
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
_LONG_NAME = re.compile(
    r"\b((mon|tues|wednes|thurs|fri|satur|sun)day|tues|thurs?|january|february|march|april|june|"
    r"july|august|sept|september|october|november|december)\b"
)
_OFFSET = re.compile(r"(?:utc|gmt)?([+-])(0?[0-9]|1[0-4])(?::?([0-5][0-9]))?", re.IGNORECASE)
_FIELDS = "it has five fields: minute, hour, day of month, month and day of week"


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
        cron = None if self.cron is None else _plain_cron(self.cron)
        plain = Timetable(cron, self.every, _zone_name(self.zone))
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
            raise BadValue(f"{self.cron!r} is not a cron expression ({error}); {_FIELDS}") from None
        return (moment.timestamp() for moment in moments)

    def _tz(self) -> tzinfo:
        try:
            return UTC if self.zone == "UTC" else _offset(self.zone) or ZoneInfo(self.zone)
        except (LookupError, ValueError, OSError):
            raise BadValue(f"the time zone {self.zone!r} is not installed") from None


def _plain_cron(given: str) -> str:
    text = check_name(" ".join(given.lower().split()), "the cron expression")
    text = _LONG_NAME.sub(lambda name: name[0][:3], _ALIASES.get(text, text))
    # Dialects disagree on what a sixth field means, and with one `cronsim` ignores daylight saving.
    if len(fields := text.split()) != 5:
        raise BadValue(f"{given!r} is not a cron expression; {_FIELDS}. For seconds, use every=")
    fields[4] = re.sub(r"(?<!sun)-sun", "-7", fields[4])
    return " ".join("*" if field == "?" else field for field in fields)


def _offset(name: str) -> timezone | None:
    if (found := _OFFSET.fullmatch(name)) is None:
        return None
    offset = timedelta(hours=int(found[2]), minutes=int(found[3] or 0))
    return timezone(-offset if found[1] == "-" else offset)


@cache
def _zones() -> dict[str, str]:
    """Listing them opens some 600 files, so it is done once."""
    return {name.lower(): name for name in available_timezones()}


def _zone_name(given: str) -> str:
    wanted = "_".join(check_name(given, "the time zone").lower().split())
    if wanted in ("utc", "z"):
        return "UTC"
    if (offset := _offset(wanted.replace("_", ""))) is not None:
        return str(offset)
    zones = _zones()
    if wanted in zones:
        return zones[wanted]
    close = sorted(name for name in zones if name.endswith(f"/{wanted}"))
    close = close or get_close_matches(wanted, zones, 1, 0.8)
    hint = f"did you mean {zones[close[0]]!r}?" if close else "use a name such as 'Europe/Oslo'"
    raise BadValue(f"there is no time zone {given!r}; {hint}")
