"""Keeps slow workflow code from holding up a turn, by saying who must wait for a later one.

After a step has got stuck, no more workflow code runs in that turn, so the loop commits and answers
first. Other instances of the same workflow may well get stuck too. They wait a little longer, which
gives everyone else some turns of their own.

A long replay is done in slices, with a turn for each.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator

#: The seconds of replay in one turn, and the least that any replay gets, so that short ones finish.
SLICE = 0.1
LEAST_SLICE = 0.005
#: After a stuck step, the seconds for which the other instances of its workflow wait.
SUSPICION = 1.0
#: How many of those that wait are woken in one turn.
PER_TURN = 20


class Pacing:
    def __init__(self, elapsed: Callable[[], float], ticks: Callable[[], float]) -> None:
        """`ticks` measures slices, as it is the quicker to read."""
        self._elapsed, self._ticks = elapsed, ticks
        #: Unless this is true, `must_wait` is false for every workflow.
        self.is_strict = False
        self._has_stuck = False
        #: By workflow, the time until which its instances wait.
        self._suspects: dict[str, float] = {}
        self._replayed_for = 0.0
        #: The numbers of the actors that wait, and the same in order of when they may go on.
        self._waiting: set[int] = set()
        self._line: list[tuple[float, int]] = []

    def begin_turn(self, now: float) -> None:
        self._replayed_for, self._has_stuck = 0.0, False
        if self.is_strict:
            self._suspects = {name: until for name, until in self._suspects.items() if until > now}
            self.is_strict = bool(self._suspects)

    def on_stuck(self, workflow: str) -> None:
        self._suspects[workflow] = self._elapsed() + SUSPICION
        self.is_strict = self._has_stuck = True

    def must_wait(self, workflow: str) -> bool:
        return self._has_stuck or workflow in self._suspects

    def replay_slice(self, steps: Iterator[None]) -> bool:
        """Take steps until they end or the slice does. Returns whether they have ended."""
        began = self._ticks()
        ends = began + max(SLICE - self._replayed_for, LEAST_SLICE)
        has_ended = all(self._ticks() < ends for _ in steps)
        self._replayed_for += self._ticks() - began
        return has_ended

    def postpone(self, number: int, workflow: str) -> None:
        if number not in self._waiting:
            self._waiting.add(number)
            heapq.heappush(self._line, (self._suspects.get(workflow) or self._elapsed(), number))

    def is_waiting(self, number: int) -> bool:
        return number in self._waiting

    def earliest(self) -> float:
        return self._line[0][0] if self._line else math.inf

    def pop_due(self, now: float) -> list[int]:
        numbers: list[int] = []
        while self._line and self._line[0][0] <= now and len(numbers) < PER_TURN:
            numbers.append(heapq.heappop(self._line)[1])
        self._waiting.difference_update(numbers)
        return numbers
