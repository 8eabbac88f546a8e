"""The engine's clocks.

*Elapsed* time runs sleeps, timeouts and back-off. While an engine runs, it follows a clock
that never jumps. Across a restart it gains the wall-clock difference, floored at zero.
*Uptime* is the part of it during which an engine ran.

A device without a battery boots with its wall clock in the past, so that difference is
unknown until the clock is corrected. Meanwhile `floor` is the earliest that it can truly be.
"""

from __future__ import annotations

import time

import msgspec

from durable_actors.model.ports import Clock

#: A smaller disagreement between the two clocks is drift, not a step.
_STEP = 2.0
_ROUNDING = 1e-3
_TICKS = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    def wall(self) -> float:
        return time.time()

    def ticks(self) -> float:
        return time.clock_gettime(_TICKS)


class Now(msgspec.Struct, array_like=True, gc=False):
    """A reading of the clocks. One is stored with each commit."""

    wall: float
    elapsed: float
    uptime: float
    floor: float | None = None

    def wall_of(self, elapsed: float) -> float:
        return self.wall + elapsed - self.elapsed

    def elapsed_of_uptime(self, uptime: float) -> float:
        return self.elapsed + uptime - self.uptime

    def is_before_uptime(self, uptime: float | None) -> bool:
        """A deadline in uptime fires early if downtime is credited after it was set."""
        return uptime is not None and uptime - self.uptime > _ROUNDING


class EngineClock:
    def __init__(self, clock: Clock, stored: Now | None) -> None:
        self._clock = clock
        wall, ticks = clock.wall(), clock.ticks()
        last = stored or Now(wall, 0.0, 0.0)
        floor = last.wall if last.floor is None else last.floor
        downtime = wall - floor if wall >= floor else max(0.0, wall - last.wall)
        # Each is kept as its distance from `ticks`.
        self._elapsed = last.elapsed + downtime - ticks
        self._uptime = last.uptime - ticks
        self._floor = floor + downtime - ticks if wall < floor - _STEP else None
        self._wall = wall - ticks
        #: The wall clock has jumped since a reading was last stored.
        self.has_stepped = self._floor is not None

    def elapsed(self) -> float:
        return self.read().elapsed

    def read(self) -> Now:
        wall, ticks = self._clock.wall(), self._clock.ticks()
        if abs(wall - ticks - self._wall) > _STEP:
            self._wall, self.has_stepped = wall - ticks, True
            if self._floor is not None and self._wall >= self._floor:
                self._elapsed += self._wall - self._floor
                self._floor = None
        floor = None if self._floor is None else self._floor + ticks
        return Now(wall, self._elapsed + ticks, self._uptime + ticks, floor)
