"""Bounds the memory that a worker's results take until the engine has made them safe.

A result's size is known only once it is made. So a worker that is over its budget *holds back* the
activities whose results have used the budget up, and lets the others run. An attempt that is held
back does not start. Async attempts start by the thousand, before any has shown its size, so those
that are running also pause at their next `await`, but only while the engine is catching up.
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


class Budget:
    """Safe from any thread. Small results are left out, since credits bound their number."""

    def __init__(self, on_room: Callable[[], None]) -> None:
        self.is_spent = False
        #: When it was last spent, or some of it came free.
        self.last_progress = 0.0
        self._on_room = on_room
        self._lock = threading.Lock()
        self._results: dict[Hashable, tuple[str, int]] = {}
        self._by_name = Counter[str]()
        self._bytes = 0
        self._paused: list[asyncio.Future[None]] = []

    def holds_back(self, name: str) -> bool:
        return self.is_spent and (name in self._by_name or self._bytes > _CEILING * BUDGET_BYTES)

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
    budget: Budget,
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
