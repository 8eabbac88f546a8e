"""Keeps the starts of a task name within `count` in any `period`."""

from __future__ import annotations

from collections.abc import Iterable

#: Starts that are this close, as a share of the period, are remembered together and as if all
#: were the latest. That bounds the memory, and can only make the limit stricter.
_GRAIN = 1 / 32


class Window:
    def __init__(self, batches: Iterable[Iterable[float]] = ()) -> None:
        #: For each batch of starts: when it was opened, when it stops counting, and its size.
        self.batches = [list(batch) for batch in batches]

    def room(self, count: int, period: float, now: float) -> int:
        self.batches = [batch for batch in self.batches if batch[1] > now]
        return count - int(sum(batch[2] for batch in self.batches if _end(batch, period) > now))

    def add(self, started: int, period: float, now: float) -> None:
        if self.batches and now - self.batches[-1][0] < period * _GRAIN:
            self.batches[-1][1:] = now + period, self.batches[-1][2] + started
        else:
            self.batches.append([now, now + period, started])

    def opens_at(self, period: float, now: float) -> float:
        return min(end for batch in self.batches if (end := _end(batch, period)) > now)


def _end(batch: list[float], period: float) -> float:
    """When a batch stops counting. A period that was since shortened applies to it too."""
    return min(batch[1], batch[0] + period * (1 + _GRAIN))
