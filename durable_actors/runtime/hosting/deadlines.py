"""The deadlines of one live actor. They are rebuilt when it is loaded, never stored."""

from __future__ import annotations

import heapq
from typing import Literal, NamedTuple

from durable_actors.runtime.clock import Now

#: Added to a zero delay, so that a loop of them yields to a commit and to other instances.
MOMENT = 1e-6


class Deadline(NamedTuple):
    """Told to an instance when it falls due."""

    kind: Literal["start", "timer", "timeout", "cleanup", "retry", "queue", "total", "outage"]
    run: int = 0
    call: int = 0


class Deadlines:
    __slots__ = ("_count", "_heaps", "active")

    def __init__(self) -> None:
        #: The heap entry of each deadline. Any other entry is dead.
        self.active: dict[Deadline, tuple[float, int, Deadline]] = {}
        #: On the engine clock, and on the wall clock.
        self._heaps: tuple[list[tuple[float, int, Deadline]], ...] = ([], [])
        self._count = 0

    def set(self, deadline: Deadline, due: float, wall: bool = False) -> None:
        self._count += 1
        entry = self.active[deadline] = (max(due, 0.0), self._count, deadline)
        heap = self._heaps[wall]
        if len(heap) > 2 * len(self.active) + 16:
            heap[:] = sorted(kept for kept in heap if self.active.get(kept[2]) is kept)
        heapq.heappush(heap, entry)

    def clear(self, deadline: Deadline) -> None:
        self.active.pop(deadline, None)

    def earliest(self, wall: bool) -> float | None:
        heap = self._heaps[wall]
        while heap and self.active.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0][0] if heap else None

    def overdue(self, now: Now) -> Deadline | None:
        """The deadline that fell due first, if any has. It stays until it is cleared."""
        found, most = None, 0.0
        for wall, time in enumerate((now.elapsed, now.wall)):
            due = self.earliest(bool(wall))
            if due is not None and due <= time and (found is None or time - due > most):
                found, most = self._heaps[wall][0][2], time - due
        return found
