"""When each running attempt next needs looking at."""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable

#: Task ids, not attempts: a finished attempt's values must not live on in here.
_Entry = tuple[float, int, bytes]


class Timeouts:
    def __init__(self, is_held: Callable[[bytes], bool]) -> None:
        self._is_held = is_held
        self._heap: list[_Entry] = []
        self._order = itertools.count()
        self._lock = threading.Lock()
        self._tidy_at = 1_000

    def add(self, due: float, task_id: bytes) -> bool:
        """Safe from any thread. Returns whether this is now the earliest."""
        entry = (due, next(self._order), task_id)
        with self._lock:
            if len(self._heap) >= self._tidy_at:
                self._heap = sorted(kept for kept in self._heap if self._is_held(kept[2]))
                self._tidy_at = 1_000 + 2 * len(self._heap)
            heapq.heappush(self._heap, entry)
            return self._heap[0] is entry

    def pop_due(self, now: float) -> list[bytes]:
        due = []
        with self._lock:
            while self._heap and self._heap[0][0] <= now:
                due.append(heapq.heappop(self._heap)[2])
        return due

    def earliest(self) -> float | None:
        with self._lock:
            return self._heap[0][0] if self._heap else None
