"""Work that nobody waits for, done in short slices with long rests between.

A *chore* keeps its own place, and stores it now and then with `tables.put_cursor`. The loop gives
it a slice at the end of a turn's steps, so what it writes goes into that turn's commit. After a
slice all chores rest for so long that together they take a small share of one core.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Protocol

#: The share of the time that slices may take. Waking the loop and committing take a little more.
SHARE = 0.03
#: How long a slice should last, in seconds.
SLICE = 0.005
#: A rest is cut at this, or one stuck slice would put the chores off for many minutes.
_LONGEST_REST = 60.0
_MOST_SETBACKS = 10


class Chore(Protocol):
    def due(self) -> float:
        """The uptime at which it next has something to do, or infinity."""

    def work(self, has_time: Callable[[], bool]) -> None:
        """Do a little, and go on for as long as `has_time()`."""

    def roll_back(self) -> None:
        """Forget all that is not committed, because a commit has failed or the engine stops."""


class Background:
    def __init__(self, chores: Sequence[Chore], uptime: Callable[[], float]) -> None:
        self._chores = list(chores)
        self._uptime = uptime
        self._rests_until = 0.0
        #: Failed commits make slices shorter and rests longer, and each slice undoes some of that.
        self._setbacks = 0

    def due(self) -> float:
        """The uptime of the next slice, or infinity."""
        earliest = min((chore.due() for chore in self._chores), default=math.inf)
        return max(earliest, self._rests_until)

    def work(self, now: float, finish: Callable[[], None]) -> None:
        """Give a slice to the chore whose turn it is, if any is due at the uptime `now`.

        `finish` does what the slice has left for the loop, and that counts as part of it.
        """
        if now < self._rests_until:
            return
        for chore in self._chores:
            if chore.due() <= now:
                self._chores.remove(chore)
                self._chores.append(chore)
                return self._slice(chore, finish)

    def roll_back(self) -> None:
        """Chores then rest, so that they take no room from work that somebody waits for."""
        self._setbacks = min(self._setbacks + 2, _MOST_SETBACKS)
        self._rests_until = self._uptime() + _LONGEST_REST / 2 ** (_MOST_SETBACKS - self._setbacks)
        for chore in self._chores:
            chore.roll_back()

    def _slice(self, chore: Chore, finish: Callable[[], None]) -> None:
        began = self._uptime()
        # Set first, because a slice that is stuck in workflow code never returns.
        self._rests_until = began + _LONGEST_REST
        ends, self._setbacks = began + SLICE / 2**self._setbacks, max(self._setbacks - 1, 0)
        chore.work(lambda: self._uptime() < ends)
        finish()
        self._rests_until = began + min((self._uptime() - began) / SHARE, _LONGEST_REST)
