"""The watchdog for slow steps.

Workflow code runs on the loop's thread, so a step that never ends would stop every instance.
A thread cannot be stopped from outside, so the watchdog gives it up instead: it *claims* the
step, and has a new thread take over the loop. Exactly one of the watchdog and the stepping thread
gets the claim. If the old thread ever comes back, it finds the claim gone, unwinds the
code that it was running, and exits without touching the loop.

For that to be safe, the loop keeps no state in local variables while workflow code runs.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic
from types import CodeType
from typing import Any, Protocol, TypeVar, runtime_checkable

from durable_actors.workflow import lines
from durable_actors.workflow.run import Halt

T = TypeVar("T")

WARN_AFTER = 1.0
#: A step that the watchdog happens to see is slow if it has run for this long.
_SLOW = 0.005

log = logging.getLogger("durable_actors.engine")


class Superseded(BaseException):
    """Ends a thread that was given up."""


class _Nudge(BaseException):
    """What `_raise_in` sends to its own thread."""


class Subject(Protocol):
    """Whom a step is run for."""

    def give_up(self, line: str) -> None:
        """The step is stuck at `line`. Disable its context, and leave the loop fit to go on."""


@runtime_checkable
class Paced(Protocol):
    """A subject that others like it should wait for."""

    def on_slow(self, seconds: float) -> None:
        """Its step has run for so long, and still runs. This is called on another thread."""


class Watchdog:
    def __init__(self, limit: float | None, take_over: Callable[[], None]) -> None:
        """`take_over` starts a new thread on the loop."""
        self._limit = limit
        self._take_over = take_over
        self._tick = min(WARN_AFTER, limit or WARN_AFTER) / 4
        self._count = 0
        #: The running step, by its serial number. Whoever pops it from here has the claim.
        self._steps: dict[int, tuple[Subject, float]] = {}
        self._claiming = threading.Lock()
        #: By thread that was given up, what it is to do if it comes back.
        self._left: dict[int, Callable[[], None]] = {}
        self._is_parked = False
        self._woken = threading.Event()
        self._closed = False
        self._thread = threading.Thread(
            target=self._watch, name="durable-actors-watchdog", daemon=True
        )
        #: The thread that runs the steps.
        self.watched = 0

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join()

    def run(self, subject: Subject, step: Callable[..., T], *arguments: Any) -> T:
        self._count = count = self._count + 1
        self._steps[count] = (subject, monotonic())
        if self._is_parked:
            self._is_parked = False
            self._woken.set()
        try:
            return step(*arguments)
        finally:
            if self._steps.pop(count, None) is None:
                with self._claiming:  # stay until the watchdog is done with this thread's id
                    # A `Halt` still on its way could strike after the thread's last handler.
                    _raise_in(threading.get_ident(), None)
                if (unwind := self._left.pop(threading.get_ident(), None)) is not None:
                    unwind()
                raise Superseded

    def leave(self, unwind: Callable[[], None]) -> None:
        """For `give_up`: have the stuck thread call this if it comes back. No other thread may."""
        self._left[self.watched] = unwind

    def _watch(self) -> None:
        seen, warned, ran_for = 0, 0, 0.0
        while not self._closed:
            self._woken.wait(self._tick)
            self._woken.clear()
            count = self._count
            step = self._steps.get(count)
            # Ticks are counted, not seconds, so that a frozen process is not a slow step.
            ran_for = ran_for + self._tick if count == seen else 0.0
            if step is not None:
                age = monotonic() - step[1]
                if age > _SLOW and isinstance(step[0], Paced):
                    step[0].on_slow(age)
                if warned != count and age > WARN_AFTER:
                    warned = count
                    log.warning(
                        "%s has run for over %g s at %s without awaiting; every instance waits "
                        "for it, so move that work into an activity",
                        *(step[0], WARN_AFTER, self._line()),
                    )
                if self._limit and ran_for + self._tick >= self._limit:
                    self._claim_at(count, step[1] + self._limit)
            elif count == seen:
                self._park(count)
            seen = count

    def _park(self, count: int) -> None:
        """Sleep until the next step, so that an idle engine uses no CPU."""
        self._is_parked = True
        if self._count == count and not self._steps and not self._closed:
            self._woken.wait()

    def _line(self) -> str:
        return lines.of_stack(sys._current_frames().get(self.watched))

    def _claim_at(self, count: int, due: float) -> None:
        self._woken.wait(due - monotonic())
        line = self._line()
        with self._claiming:
            if monotonic() < due or (step := self._steps.pop(count, None)) is None:
                return
            stuck = self.watched
            # First, or the workflow could catch `Halt` and go on with a context that works.
            step[0].give_up(line)
            self._take_over()
            # Ends a busy loop at once, and a blocking call when it returns.
            _raise_in(stuck, Halt)


def too_slow(limit: float, line: str) -> str:
    """The reason of an instance whose step was given up."""
    return (
        f"the workflow ran for {limit:g} s (step_limit) at {line} without awaiting; "
        "move that work into an activity"
    )


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    """With None, withdraw an error that has not yet been raised."""
    import ctypes

    pointer = None if error is None else ctypes.py_object(error)
    send = ctypes.pythonapi.PyThreadState_SetAsyncExc
    send(ctypes.c_ulong(thread), pointer)
    # That sets a flag of the whole interpreter, until some thread takes such an error. Meanwhile
    # Python 3.11 spins in any call that is profiled or traced. So this thread takes one. The other
    # still gets its own, once it runs.
    try:
        is_sent = send(ctypes.c_ulong(threading.get_ident()), ctypes.py_object(_Nudge))
        while is_sent:
            pass
    except _Nudge:
        pass


def fingerprint(fn: Any) -> bytes:
    """Changes when a function or anything else in its file does."""
    digest = hashlib.blake2b(digest_size=16)
    while fn is not None:
        if isinstance(code := getattr(fn, "__code__", None), CodeType):
            digest.update(repr((code.co_code, code.co_names, code.co_firstlineno)).encode())
            with contextlib.suppress(OSError):
                digest.update(Path(code.co_filename).read_bytes())
        fn = getattr(fn, "__wrapped__", None)
    return digest.digest()
