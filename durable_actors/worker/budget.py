"""Bounds the memory that a worker's results take until the engine has made them safe.

A result's size is known only once it is made. So a worker that is over its budget *holds back* the
activities whose results have used the budget up, and lets the others run. An attempt that is held
back does not start. Async attempts start by the thousand, before any has shown its size, so those
that are running also pause at their next `await`, but only while the engine is catching up.

Every thread could pass that test at the same moment. So an attempt of an activity whose last result
was very large *reserves* as much before it starts. A reservation soon lapses, or long activities
could not use all threads.
"""

from __future__ import annotations

import contextlib
import threading
import types
from collections import Counter
from collections.abc import Callable, Coroutine, Generator, Hashable
from time import monotonic
from typing import Any

from durable_actors.model.lazy import asyncio

#: A little more than the largest value, so that one alone on a slow link holds nothing back.
BUDGET_BYTES = 18 * 1024 * 1024
#: With this many budgets used, every activity is held back.
_CEILING = 8
#: An engine that has taken no result for this long is not catching up.
PATIENCE = 10.0
#: The most that results and reservations take together, and how long a reservation lasts.
RESERVABLE_BYTES = 48 * 1024 * 1024
RESERVED_FOR = 0.5


class ResultBudget:
    """Safe from any thread. Small results are left out, since credits bound their number."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.is_spent = False
        #: When it was last spent, or some of it came free.
        self.last_progress = 0.0
        #: The size of the last result of each activity for which that was very large.
        self.expected: dict[str, int] = {}
        #: When each lapses and its size, oldest first.
        self._reservations: dict[Hashable, tuple[float, int]] = {}
        self._on_room = on_room
        self._lock = threading.Lock()
        self._results: dict[Hashable, tuple[str, int]] = {}
        self._by_name = Counter[str]()
        self._bytes = 0
        self._paused: list[asyncio.Future[None]] = []

    def holds_back(self, name: str) -> bool:
        return self.is_spent and (name in self._by_name or self._bytes > _CEILING * BUDGET_BYTES)

    def can_reserve(self, name: str) -> bool:
        with self._lock:
            return name not in self.expected or self._has_room_to_reserve()

    def reserve(self, key: Hashable, name: str) -> bool:
        """Returns whether the attempt may start."""
        if (size := self.expected.get(name)) is None:
            return True
        with self._lock:
            if has_room := self._has_room_to_reserve():
                self._reservations[key] = monotonic() + RESERVED_FOR, size
            return has_room

    def end_reservation(self, key: Hashable) -> None:
        with self._lock:
            self._reservations.pop(key, None)

    def _has_room_to_reserve(self) -> bool:
        now = monotonic()
        self._reservations = {key: its for key, its in self._reservations.items() if its[0] > now}
        reserved = sum(size for _, size in self._reservations.values())
        # With nothing reserved, it is the budget alone that decides.
        return not reserved or self._bytes + reserved < RESERVABLE_BYTES

    def take(self, key: Hashable, name: str, size: int) -> None:
        self.release(key)
        with self._lock:
            self._results[key] = name, size
            self._by_name[name] += size
            self._bytes += size
            if not self.is_spent and self._bytes > BUDGET_BYTES:
                self.last_progress, self.is_spent = monotonic(), True

    def release(self, key: Hashable) -> None:
        if key not in self._results:
            return
        with self._lock:
            name, size = self._results.pop(key, ("", 0))
            self._by_name -= Counter({name: size})
            self._bytes -= size
            was_spent, self.is_spent = self.is_spent, self._bytes > BUDGET_BYTES
            self.last_progress = monotonic()
            paused, self._paused = self._paused, []
        if paused:
            with contextlib.suppress(RuntimeError):  # the application has closed its loop
                paused[0].get_loop().call_soon_threadsafe(_resume, paused)
        if was_spent:
            self._on_room()

    async def pause(self, name: str) -> None:
        """Wait while the activity is held back, unless the engine has stopped taking results."""
        while True:
            with self._lock:
                left = self.last_progress + PATIENCE - monotonic()
                if left <= 0 or not self.holds_back(name):
                    return
                self._paused.append(progress := asyncio.get_running_loop().create_future())
            await asyncio.wait([progress], timeout=left)


def _resume(paused: list[asyncio.Future[None]]) -> None:
    for future in paused:
        future.set_result(None)


@types.coroutine
def paced(
    coroutine: Coroutine[Any, Any, Any],
    budget: ResultBudget,
    pause: Callable[[], Coroutine[Any, Any, None]],
) -> Generator[Any, Any, Any]:
    """Await `coroutine`. Whenever it could go on while the budget is spent, await `pause` first."""
    error: BaseException | None = None
    while True:
        try:
            awaited = coroutine.send(None) if error is None else coroutine.throw(error)
        except StopIteration as stop:
            return stop.value
        finally:
            error = None
        try:
            yield awaited
            if budget.is_spent:
                yield from pause().__await__()
        except GeneratorExit:
            coroutine.close()
            raise
        except BaseException as thrown:
            error = thrown
