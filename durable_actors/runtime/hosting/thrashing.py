"""Notices when loading actors again takes much of an engine's time, and says so."""

from __future__ import annotations

import logging
import math

from durable_actors.model.settings import Settings

#: In this many seconds, it has read at least so many events again, and so many for each step.
WINDOW, LEAST_EVENTS, EVENTS_PER_STEP = 10.0, 50_000, 20
#: Fewer events will do if they have taken this many seconds, in this many turns.
LEAST_SECONDS, LEAST_TURNS = 1.0, 10
#: Short histories count too if they have taken this many, as those with large values do.
MANY_SECONDS = 3.0
_LOG_EVERY = 600.0

log = logging.getLogger("durable_actors.engine")


class Thrashing:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.reloaded_events = 0
        self._began = self._until = self._logged_at = -math.inf
        self._events = self._steps = self._turns = 0
        self._seconds = 0.0

    def is_on(self, now: float) -> bool:
        return now < self._until

    def note(self, now: float, events: int, steps: int, seconds: float) -> None:
        """A turn has touched `steps` actors, and has replayed so many `events` in `seconds`."""
        if now > self._began + WINDOW:
            self._began, self._seconds = now, 0.0
            self._events = self._steps = self._turns = 0
        self.reloaded_events += events
        self._events += events
        self._steps += steps
        self._seconds += seconds
        if not events:
            return
        self._turns += 1
        is_slow = self._seconds >= LEAST_SECONDS and self._turns >= LEAST_TURNS
        is_much = is_slow or self._events >= LEAST_EVENTS
        is_long = self._events >= EVENTS_PER_STEP * self._steps
        if (is_much and is_long) or (is_slow and self._seconds >= MANY_SECONDS):
            self._until = now + 2 * WINDOW
            if now > self._logged_at + _LOG_EVERY:
                self._logged_at = now
                self._warn()

    def _warn(self) -> None:
        size, memory = self._settings.cache_size, self._settings.cache_memory
        log.warning(
            "the cache is thrashing: each step replays about %d events, because the active "
            "instances do not fit in memory. Raise %scache_memory (%s bytes), or use "
            "ctx.continue_as_new to keep histories short",
            self._events // self._steps,
            "" if size is None else f"cache_size ({size:,}) or ",
            f"{memory:,}",
        )
