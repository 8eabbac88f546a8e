"""What the runtime is handed from outside: a clock and a way to reach workers."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from typing import Any, Literal, Protocol

#: Takes the answer to one request. It must not block or raise.
Reply = Callable[[Any], None]

#: What became of a task: it ended, its worker sent a checkpoint, its worker was lost, it was
#: given back unstarted, it is about to go to a worker (if it is watched), or a worker still has
#: it from an earlier engine. "recovery" is no task's news, but state to store for `restore`.
ReportKind = Literal["done", "note", "lost", "returned", "taken", "claimed", "recovery"]
Report = tuple[ReportKind, bytes, bytes]  # kind, task id, payload


class Clock(Protocol):
    def wall(self) -> float:
        """Seconds since 1970. It may jump either way."""

    def ticks(self) -> float:
        """Seconds from any origin. It never jumps, and it counts a suspend."""

    def is_synchronised(self) -> bool:
        """False if the system says that nothing has set its wall clock right."""


class Transport(Protocol):
    """Task queues. A task stays known from `put` until `remove`, whatever its worker does."""

    def wait(self, timeout: float) -> None:
        """Block until something arrives, `wake` is called or the time is up."""

    def wake(self) -> None:
        """End a `wait`. This alone may be called from any thread."""

    def receive(self) -> list[Report]: ...

    def restore(self, recovery_state: bytes | None, clock: Callable[[], float]) -> None:
        """Take over from the previous engine's transport."""

    def put(
        self,
        task_id: bytes,
        route: Any,
        payload: bytes,
        group: int,
        watched: bool,
        recovered: bool,
        follows: bool,
    ) -> None:
        """Queue a task. Groups take turns, and one that `follows` earlier work mostly goes first.

        A watched one is reported as "taken" one flush before it is sent. A recovered one first
        waits for the workers of the previous engine, which may be running it.
        """

    def cancel(self, task_id: bytes) -> None:
        """Ask the task's worker to stop. Its report still follows."""

    def remove(self, task_id: bytes) -> None:
        """Forget a task, and ask its worker to stop if it still runs."""

    def state(self, task_id: bytes) -> Literal["queued", "out"] | None: ...

    def load(self, route: Any) -> tuple[Collection[Hashable], int, int]:
        """The groups with tasks that wait on a route, their bytes, and the bytes on all routes."""

    def is_offered(self, name: str, queue: str) -> bool: ...

    def flush(self) -> None:
        """Hand queued tasks to workers, and send all that waits to be sent."""
