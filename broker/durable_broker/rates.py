"""Keeps the starts of a task name within `count` in any `period`."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

#: Starts that are this close, as a share of the period, are remembered together and as if all
#: were the latest. That bounds the memory, and can only make the limit stricter.
_GRAIN = 1 / 32


class Window:
    def __init__(self, batches: Iterable[Iterable[float]] = ()) -> None:
        #: For each batch of starts: when it was opened, when it stops counting, and its size.
        self.batches = deque(list(batch) for batch in batches)

    def room(self, count: int, now: float) -> int:
        while self.batches and self.batches[0][1] <= now:
            self.batches.popleft()
        return count - int(sum(batch[2] for batch in self.batches))

    def add(self, started: int, period: float, now: float) -> None:
        if self.batches and now - self.batches[-1][0] < period * _GRAIN:
            self.batches[-1][1:] = now + period, self.batches[-1][2] + started
        else:
            self.batches.append([now, now + period, started])

    @property
    def opens_at(self) -> float:
        return self.batches[0][1]
