"""Tells an attempt that failed from one that its process's stop has cut short.

Ctrl-C kills an activity's subprocess too, the interpreter's exit shuts its executors, and the end
of a loop cancels its tasks. What the activity then raises says nothing about the call.

Nothing tells us whether a program that caught a signal will end or carry on. So a stop has a
length. It covers each attempt that began before its end, however late that raises. A program that
is still there after it has carried on, and the failures of later attempts count again.
"""

from __future__ import annotations

import contextlib
import math
import os
import resource
import signal
import threading
from collections.abc import Callable
from time import monotonic

from durable_actors.model import tasks
from durable_actors.model.failures.failure import Failure
from durable_actors.model.lazy import asyncio
from durable_actors.worker.signals import listener

#: How long a stop lasts, in seconds. Programs often carry on after Ctrl-C, and hardly ever after
#: SIGTERM, for which systemd allows this long by default.
LENGTH, SIGTERM_LENGTH = 5.0, 90.0
#: A signal for many processes reaches them one by one. So when a child has just died, a failure
#: waits this long for the same signal to reach us.
DOUBT = 0.25
#: While attempts run, how often to see whether the program has changed its signal handling.
LOOK = 0.25


class Stop:
    """What one worker knows of the stopping of its process."""

    def __init__(self) -> None:
        self.ends = -math.inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._is_busy = self._has_seen_exit = self._has_seen_loop_end = False
        #: What the task that watches the caller's loop waits for, and that task.
        self._watch: tuple[asyncio.Future[None], asyncio.Task[None]] | None = None
        self._children, self._child_died = _ended_children(), -math.inf

    def open(self, loop: asyncio.AbstractEventLoop | None) -> None:
        """Begin to listen. Call it on the user's thread, as only the main one can hook signals."""
        self._loop, self._has_seen_exit = loop, _is_exiting()
        listener.subscribe(self._on_signal)

    def close(self) -> None:
        """Stop listening. Only a call on the main thread can undo all the hooks. It may repeat."""
        self.look(is_busy=False)
        listener.unsubscribe(self._on_signal)
        self._on_loop(listener.adjust)

    def look(self, is_busy: bool) -> None:
        """Renew the hooks: before an attempt starts, then every `LOOK`, and once none is left."""
        if is_busy and listener.ensure_hearing():
            self._on_loop(listener.adjust)
        if is_busy != self._is_busy:
            self._is_busy = is_busy
            self._on_loop(self._watch_loop)

    def doubt(self) -> float:
        """How long to wait before asking `judge` about a failure that was just raised."""
        now, children = monotonic(), _ended_children()
        if children != self._children or _has_dead_child():
            self._children, self._child_died = children, now
        return max(self._child_died + DOUBT - now, 0)

    def judge(self, started: float, failure: Failure) -> Failure:
        """The failure of an attempt that began at `started`, marked if a stop covers it."""
        listener.catch_up()
        if self._loop is not None and not self._has_seen_loop_end and _has_ended(self._loop):
            self._has_seen_loop_end = True
            self._begin(LENGTH)
        # Other threads may go on for ever after the main one, but never with an executor.
        if _is_exiting() and (not self._has_seen_exit or _is_alone() or _is_refusal(failure)):
            self._has_seen_exit = True
            self._begin(LENGTH)
        return tasks.interrupted(failure) if started < self.ends else failure

    def _on_signal(self, number: int) -> None:
        self._begin(SIGTERM_LENGTH if number == signal.SIGTERM else LENGTH)

    def _begin(self, length: float) -> None:
        self.ends = max(self.ends, monotonic() + length)

    def _on_loop(self, callback: Callable[[], None]) -> None:
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # it has closed
                self._loop.call_soon_threadsafe(callback)

    def _watch_loop(self) -> None:
        """A loop's end shows in a task that nobody else has a reason to cancel."""
        if self._watch is not None and not self._is_busy:
            if not self._watch[0].done():
                self._watch[0].set_result(None)
            self._watch = None
        elif self._watch is None and self._is_busy:
            self._watch = _watch_for_cancel(lambda: self._begin(LENGTH))


def _watch_for_cancel(
    on_cancel: Callable[[], None],
) -> tuple[asyncio.Future[None], asyncio.Task[None]]:
    class Told(asyncio.Future[None]):
        # A done callback would come too late: other cancelled tasks may run before it.
        def cancel(self, msg: object = None) -> bool:
            on_cancel()
            return super().cancel(msg)

    async def wait() -> None:
        await over

    over = Told()
    task = asyncio.create_task(wait(), name="durable-actors-stop")
    task._log_destroy_pending = False  # type: ignore[attr-defined]
    return over, task


def _has_ended(loop: asyncio.AbstractEventLoop) -> bool:
    return loop.is_closed() or getattr(loop, "_executor_shutdown_called", False)


def _is_exiting() -> bool:
    # From Python 3.12, executors are shut while the main thread still counts as alive.
    return getattr(threading, "_SHUTTING_DOWN", False) or not threading.main_thread().is_alive()


def _is_alone() -> bool:
    """Whether no thread is left that the interpreter would wait for."""
    return all(each.daemon or each is threading.main_thread() for each in threading.enumerate())


def _is_refusal(failure: Failure | None) -> bool:
    """Whether Python has refused work, as its executors, threads and forks do at its exit."""
    while failure is not None and "interpreter shutdown" not in failure.traceback:
        failure = failure.cause
    return failure is not None


def _ended_children() -> int:
    """A number that rises whenever this process has waited for a child."""
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt


def _has_dead_child() -> bool:
    """Whether a child has ended that nobody has waited for yet. It is left so."""
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    except (ChildProcessError, AttributeError):  # macOS has no `waitid` before Python 3.13
        return False
