"""The engine's clocks.

*Elapsed* time runs sleeps, timeouts and back-off. While an engine runs, it follows a clock
that never jumps. Across a restart it gains the wall-clock difference, floored at zero.
*Uptime* is the part of it during which an engine ran.

A device without a battery boots with its wall clock in the past, so that difference is
unknown until the clock is corrected. Meanwhile `floor` is the earliest that it can truly be.

One may also boot with its clock far in the future, and a timer that has fired cannot be taken
back. So a long downtime is *doubted* while the kernel says that its clock is unsynchronised.
Meanwhile `floor` stands in for the wall clock, as if there had been no downtime.

Either way the downtime is counted late, and must not shorten the waits that have begun since the
boot. A `Credit` says which elapsed times those began at.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from durable_actors.model.ports import Clock

#: A smaller disagreement between the two clocks is drift, not a step.
_STEP = 2.0
_ROUNDING = 1e-3
#: A longer downtime is doubted, for at most this much uptime.
PLAUSIBLE_DOWNTIME = 7 * 24 * 3600.0
LONGEST_DOUBT = 600.0
#: 2020. An earlier time is that of a clock which was never set, and says nothing of a downtime.
_EARLIEST = 1_577_836_800.0
_MOST_CREDITS = 1_000
#: Parts the times of one boot from those of the last, also on a clock that stands still.
_GAP = 1e-6
#: What `adjtimex` and `ntp_adjtime` return for a clock that is not synchronised.
_TIME_ERROR = 5
_TICKS = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class SystemClock:
    def wall(self) -> float:
        return time.time()

    def ticks(self) -> float:
        return time.clock_gettime(_TICKS)

    def is_synchronised(self) -> bool:
        import ctypes

        libc = ctypes.CDLL(None)
        ask = libc.adjtimex if sys.platform == "linux" else libc.ntp_adjtime
        # A `struct timex` of zeros changes nothing, so this needs no privilege.
        return bool(ask(ctypes.create_string_buffer(512)) != _TIME_ERROR)


class Now(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    """A reading of the clocks. One is stored with each commit."""

    wall: float
    elapsed: float
    uptime: float
    floor: float | None = None
    #: While the downtime is doubted: the uptime at which it is believed after all. It is stored,
    #: so that a device which is never up for long still gets there.
    doubt_until: float | None = None
    #: While there is a `floor`: the elapsed time of the boot whose downtime is yet to be counted.
    booted_at: float | None = None

    def wall_of(self, elapsed: float) -> float:
        return self.wall + elapsed - self.elapsed

    def elapsed_of_uptime(self, uptime: float) -> float:
        return self.elapsed + uptime - self.uptime

    def is_before_uptime(self, uptime: float | None) -> bool:
        """A deadline in uptime fires early if downtime is credited after it was set."""
        return uptime is not None and uptime - self.uptime > _ROUNDING


class Credit(NamedTuple):
    """A downtime that came before the elapsed time `first`, and was added at `last`."""

    first: float
    last: float
    seconds: float


def corrected(elapsed: float, credits: Iterable[Credit]) -> float:
    """What an elapsed time would have been, had each downtime been counted at its boot."""
    late = [each.seconds for each in credits if each.first <= elapsed <= each.last]
    return elapsed + late[-1] if late else elapsed


class EngineClock:
    def __init__(self, clock: Clock, stored: Now | None, credits: Iterable[Credit] = ()) -> None:
        self._clock = clock
        #: A new credit makes a new tuple.
        self.credits = before = tuple(credits)
        wall, ticks = clock.wall(), clock.ticks()
        last = stored or Now(wall, 0.0, 0.0)
        floor = last.wall if last.floor is None else last.floor
        # A clock that is still wrong may yet have run on through the downtime.
        has_run_on = wall < floor and 0 < wall - last.wall <= PLAUSIBLE_DOWNTIME
        gained = wall - last.wall if has_run_on else 0.0
        # Each is kept as its distance from `ticks`.
        self._elapsed = last.elapsed + gained - ticks
        self._uptime = last.uptime - ticks
        self._floor = None if floor - _STEP <= wall < floor else floor + gained - ticks
        self._wall = wall - ticks
        self._doubt_until, self._noted = last.doubt_until, ticks
        self._booted_at = last.booted_at
        self._credit_downtime(ticks)
        if self._floor is not None and self._booted_at is None:
            self._booted_at = last.elapsed + _GAP / 2
            self._elapsed += _GAP
        #: The wall clock has jumped since a reading was last stored.
        self.has_stepped = self._floor is not None or self.credits is not before

    @property
    def is_in_doubt(self) -> bool:
        return self._doubt_until is not None

    def elapsed(self) -> float:
        return self.read().elapsed

    def read(self) -> Now:
        wall, ticks = self._clock.wall(), self._clock.ticks()
        if abs(wall - ticks - self._wall) > _STEP:
            self._wall, self.has_stepped = wall - ticks, True
            self._credit_downtime(ticks)
        elif self._doubt_until is not None:
            self._credit_downtime(ticks)
            # Stored each minute too, or power cuts could prolong the doubt for ever.
            if not self.is_in_doubt or ticks > self._noted + 60:
                self._noted, self.has_stepped = ticks, True
        floor = None if self._floor is None else self._floor + ticks
        if floor is not None and self._doubt_until is not None:
            wall = floor
        elapsed, uptime = self._elapsed + ticks, self._uptime + ticks
        return Now(wall, elapsed, uptime, floor, self._doubt_until, self._booted_at)

    def _credit_downtime(self, ticks: float) -> None:
        """Count the downtime, if it is still to be counted and the wall clock can be believed."""
        downtime = -1.0 if self._floor is None else self._wall - self._floor
        if self._floor is not None and self._floor + ticks < _EARLIEST <= self._wall + ticks:
            downtime = 0.0
        if downtime > PLAUSIBLE_DOWNTIME and not self._clock.is_synchronised():
            uptime = self._uptime + ticks
            if self._doubt_until is None:
                self._doubt_until = uptime + LONGEST_DOUBT
            if uptime < self._doubt_until:
                return
        self._doubt_until = None
        if downtime >= 0:
            if self._booted_at is not None and downtime:
                credit = Credit(self._booted_at, self._elapsed + ticks, downtime)
                self.credits = (*self.credits, credit)[-_MOST_CREDITS:]
            self._elapsed += downtime
            self._floor = self._booted_at = None
