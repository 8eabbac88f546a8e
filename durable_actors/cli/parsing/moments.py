"""Moments as people type them in an option, where "yesterday" and "2h" are fine."""

from __future__ import annotations

import contextlib
import re
from datetime import date, datetime, time, timedelta

from durable_actors.cli.parsing import times

_DAYS = {"yesterday": -1, "today": 0, "tomorrow": 1}


class Ago(datetime):
    """A moment that was typed as an age, such as "30d"."""


def parse_moment(text: str, now: datetime) -> datetime:
    """A duration counts back from `now`, and a time with no zone is local. Raises `ValueError`."""
    text = text.strip()
    if text.lower() == "now":
        return now
    if re.fullmatch(r"-?[\d.]+", text) and not re.fullmatch(r"\d{8}|\d+\.\d+\.\d+", text):
        raise times.Ambiguous(f"give a unit, as in {text}d, or a whole date")
    today = now.astimezone().date()
    if found := re.fullmatch(rf"({'|'.join(_DAYS)})(?:,?\s+(?:at\s+)?(.+))?", text, re.IGNORECASE):
        day = today + timedelta(days=_DAYS[found[1].lower()])
        return _on(day, times.parse_time(found[2]) if found[2] else time())
    clock = None
    if _is_clock(text):
        with contextlib.suppress(ValueError):
            clock = times.parse_time(text)
    if clock is not None:
        return _on(today, clock)
    if not text.isdigit():
        try:
            moment = now - abs(times.parse_duration(re.sub(r"(?i)\s+ago$", "", text)))
            return Ago.combine(moment.date(), moment.timetz())
        except times.Ambiguous:
            raise
        except ValueError:
            pass
    return _aware(times.parse_datetime(text))


def _is_clock(text: str) -> bool:
    return re.match(r"\d\d?(:|\s*[ap]m\b)", text, re.IGNORECASE) is not None


def _on(day: date, clock: time) -> datetime:
    return _aware(datetime.combine(day, clock))


def _aware(moment: datetime) -> datetime:
    first, second = (moment.replace(fold=fold) for fold in (0, 1))
    if first.timestamp() != second.timestamp():
        raise times.Ambiguous("the clocks change then, so add an offset such as +01:00")
    return moment.astimezone()
