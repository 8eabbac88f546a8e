"""Asks a question of something that may hang."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from durable_actors.model.lazy import asyncio

T = TypeVar("T")

PATIENCE = 3.0


class Probe(Generic[T]):
    """Callers share one open question, so a hung engine costs one thread however often we ask."""

    def __init__(self, ask: Callable[[], Awaitable[T] | T]) -> None:
        self._ask = ask
        self._lock = threading.Lock()
        self._latest: Future[T | None] | None = None

    def ask(self) -> Future[T | None]:
        with self._lock:
            if self._latest is None or self._latest.done():
                self._latest = Future()
                threading.Thread(
                    target=self._put, args=[self._latest], name="durable-actors-probe", daemon=True
                ).start()
            return self._latest

    def answer(self) -> T | None:
        """The answer, or None if there is an error or none comes in time."""
        try:
            return self.ask().result(PATIENCE)
        except TimeoutError:
            return None

    def _put(self, future: Future[T | None]) -> None:
        try:
            answer = self._ask()
            if inspect.isawaitable(answer):
                future.set_result(asyncio.run(_awaited(answer)))
            else:
                future.set_result(answer)
        except Exception:
            future.set_result(None)


async def _awaited(answer: Awaitable[T]) -> T:
    return await answer
