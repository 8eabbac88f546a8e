"""Dates, times and durations as people type them. Each parser raises `ValueError`.

Words such as "tomorrow" are left out: `run` finds the instance to resume by its arguments, so
the same text must mean the same value on another day.
"""

from __future__ import annotations

import contextlib
import re
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import msgspec


class Ambiguous(ValueError):
    """The text has two readings. The message says how to write either."""


_DATE_FORMATS = ("%Y %m %d", "%d %B %Y", "%d %b %Y", "%B %d %Y", "%b %d %Y")
_CLOCK = r"\d{1,2}(?::\d\d(?::\d\d(?:\.\d+)?)?)?\s*[ap]m|\d{1,2}:\d\d(?::\d\d(?:\.\d+)?)?"
_CLOCK_FORMATS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I%p", "%I:%M%p", "%I:%M:%S%p")
_UNITS = {
    name: unit
    for unit, names in {
        "weeks": "w wk week weeks",
        "days": "d day days",
        "hours": "h hr hrs hour hours",
        "minutes": "m min mins minute minutes",
        "seconds": "s sec secs second seconds",
        "milliseconds": "ms millisecond milliseconds",
    }.items()
    for name in names.split()
}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_AMOUNT = re.compile(rf"({_NUMBER})\s*([a-z]+)[\s,]*(?:and\s+)?")


def parse_date(text: str) -> date:
    with contextlib.suppress(ValueError):
        return date.fromisoformat(text)
    words = " ".join(re.split(r"[\s,./-]+", re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", text.strip())))
    if found := re.fullmatch(r"(\d\d?) (\d\d?) (\d{4})", words):
        first, second, year = map(int, found.groups())
        if first != second and max(first, second) <= 12:
            raise Ambiguous(
                f"write {date(year, second, first)} or {date(year, first, second)}",
            )
        return date(year, min(first, second), max(first, second))
    return _first_fit(words, _DATE_FORMATS).date()


def parse_time(text: str) -> time:
    if found := re.fullmatch(rf"({_CLOCK})\s*(\S*)", text.strip(), re.IGNORECASE):
        clock = _first_fit(found[1].replace(" ", ""), _CLOCK_FORMATS).time()
        return clock.replace(tzinfo=_zone(found[2]))
    return time.fromisoformat(text)


def parse_datetime(text: str) -> datetime:
    pattern = rf"(.+?)(?:,?\s+(?:at\s+)?|T)((?:{_CLOCK}).*)"
    if found := re.fullmatch(pattern, text.strip(), re.IGNORECASE):
        return datetime.combine(parse_date(found[1]), parse_time(found[2]))
    with contextlib.suppress(ValueError):
        return datetime.fromisoformat(text)
    return datetime.combine(parse_date(text), time())


def parse_duration(text: str) -> timedelta:
    if found := re.fullmatch(rf"-?({_NUMBER})\s*M", text.strip()):
        raise Ambiguous(f"write {found[1]}min for minutes, and months in days")
    words = text.strip().lower()
    length = _length(words.removeprefix("-"))
    return -length if words.startswith("-") else length


def _length(words: str) -> timedelta:
    if re.fullmatch(_NUMBER, words):
        return timedelta(seconds=float(words))
    if words.startswith("p"):
        return msgspec.convert(words.upper(), timedelta)
    if found := re.fullmatch(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?", words):
        if found[3] is None:
            raise Ambiguous(f"write {found[1]}h{found[2]}m or {found[1]}m{found[2]}s")
        return timedelta(hours=int(found[1]), minutes=int(found[2]), seconds=float(found[3]))
    amounts = _AMOUNT.findall(words)
    if not amounts or _AMOUNT.sub("", words) or any(unit not in _UNITS for _, unit in amounts):
        raise ValueError(words)
    return sum((timedelta(**{_UNITS[unit]: float(n)}) for n, unit in amounts), timedelta())


def _zone(text: str) -> tzinfo | None:
    if not text:
        return None
    if text.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if text[0] in "+-":
        return time.fromisoformat(f"00:00{text}").tzinfo
    try:
        return ZoneInfo(text)
    except (ZoneInfoNotFoundError, OSError):
        raise ValueError(text) from None


def _first_fit(text: str, formats: tuple[str, ...]) -> datetime:
    for layout in formats:
        with contextlib.suppress(ValueError):
            return datetime.strptime(text, layout)
    raise ValueError(text)
