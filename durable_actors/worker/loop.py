"""Runs attempts on an event loop: the caller's, or one of our own that starts when needed."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Coroutine
from contextvars import Context
from typing import Any

from durable_actors.model.lazy import asyncio

RunAttempt = Callable[[], Coroutine[Any, Any, None]]


class LoopRunner:
    def __init__(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = loop
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._unstarted: deque[tuple[RunAttempt, Context]] = deque()
        self._is_scheduled = self._is_closed = False
        self._tasks: set[asyncio.Task[None]] = set()  # a loop holds its tasks only weakly

    def submit(self, run: RunAttempt, variables: Context) -> None:
        """Safe from any thread. Attempts that come close together wake the loop once."""
        self._unstarted.append((run, variables))
        if not self._is_scheduled:
            self._is_scheduled = True
            self.call_soon(self._start_all)

    def call_soon(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._loop is None:
                if self._is_closed:
                    return
                self._loop = asyncio.new_event_loop()
                self._thread = threading.Thread(
                    target=_serve, args=[self._loop], name="durable-actors-async", daemon=True
                )
                self._thread.start()
        # If the application has closed its loop, the attempt stays held and counts as lost.
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        if self._thread is not None and self._loop is not None:
            self.call_soon(self._loop.stop)
            self._thread.join(1)

    def _start_all(self) -> None:
        self._is_scheduled = False
        loop = asyncio.get_running_loop()
        while self._unstarted:
            run, variables = self._unstarted.popleft()
            task = loop.create_task(run(), context=variables)
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # The runner's exit cancels what is left, lets it clean up, and closes the loop.
    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.get_loop().run_forever()
