"""A clock that moves only when it is told to."""

from __future__ import annotations

import math
from datetime import UTC, datetime


class VirtualClock:
    def __init__(self, wall: float) -> None:
        self._origin = wall
        self._ticks = 0.0

    def wall(self) -> float:
        return self._origin + self._ticks

    def ticks(self) -> float:
        return self._ticks

    def is_synchronised(self) -> bool:
        return True

    @property
    def now(self) -> datetime:
        """To the millisecond, which hides the microsecond that the runtime gives a zero delay."""
        return datetime.fromtimestamp(round(self.wall(), 3), UTC)

    def advance(self, seconds: float) -> None:
        if seconds > 0:
            # A remainder that is lost in rounding would leave a timer for ever just not due.
            self._ticks = max(self._ticks + seconds, math.nextafter(self._ticks, math.inf))
