"""Which actor to wake next, on one clock.

The store has an alarm for every actor with a deadline. Only the earliest page of them is
in memory, so a waiting instance costs none.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator
from itertools import islice

PAGE = 1_000
_FIRST = 0.0, 0
#: Retention looks no more often than this, unless it is behind.
SWEEP_INTERVAL = 0.2


class Alarms:
    def __init__(self, stored: Callable[[tuple[float, int]], Iterator[tuple[float, int]]]) -> None:
        self._stored = stored
        self._heap: list[tuple[float, int]] = []
        #: Every stored alarm up to this time is in the heap.
        self._horizon = -1.0
        #: Where the next page begins. Those before were deleted, which a scan must step over.
        self._next = _FIRST
        self._last_rung = -math.inf

    def add(self, due: float, number: int) -> None:
        """Learn of an alarm that has been committed."""
        if due <= self._horizon:
            heapq.heappush(self._heap, (due, number))
            if len(self._heap) > 10 * PAGE:
                self.forget()

    def forget(self) -> None:
        """Read the store again when next asked."""
        self._heap, self._horizon, self._next = [], -1.0, _FIRST

    def earliest(self) -> float | None:
        if not self._heap and self._horizon < float("inf"):
            self._heap = list(islice(self._stored(self._next), PAGE))
            self._next = (self._heap[-1][0], self._heap[-1][1] + 1) if self._heap else _FIRST
            self._horizon = self._heap[-1][0] if len(self._heap) == PAGE else float("inf")
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: float, most: int = PAGE) -> list[int]:
        """At most a page, so that a backlog does not make one endless turn."""
        if now < self._last_rung:  # the clock was set back, maybe before that actor had its turn
            self._last_rung = -math.inf
            self.forget()
        self.earliest()  # reads the next page from the store, if the last is used up
        heap, numbers = self._heap, list[int]()
        while heap and heap[0][0] <= now and len(numbers) < min(most, PAGE):
            due, number = heapq.heappop(heap)
            self._last_rung = max(self._last_rung, due)
            numbers.append(number)
        return numbers


class SweepAlarm:
    """When retention next has something to look at, in uptime."""

    def __init__(self, has_retention: bool) -> None:
        self._has_retention = has_retention
        self.due = math.inf

    def plan(self, uptime: float) -> None:
        if self._has_retention:
            self.due = min(self.due, uptime)

    def plan_soon(self, uptime: float) -> None:
        self.plan(uptime + SWEEP_INTERVAL)

    def clear(self) -> None:
        self.due = math.inf
