"""Runs one attempt in-line, and works out what its worker would report, and when.

The function runs to its end at once. `takes` moves only the attempt's own time, so its
checkpoints and its ending are dated, and the worker holds each back until the clock gets there.
"""

from __future__ import annotations

import asyncio
from contextvars import Context, ContextVar
from datetime import datetime
from typing import Any, Self

from durable_actors.model import tasks
from durable_actors.model.errors import Refused
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import Duration, seconds
from durable_actors.testing.errors import Stuck
from durable_actors.worker.attempt import Attempt
from durable_actors.workflow.machine import as_running_loop

MAX_TAKES = 100_000


class Called(tuple[Any, ...]):
    """One attempt. It is the tuple of its positional arguments, with the rest as attributes."""

    kwargs: dict[str, Any]
    attempt: int
    key: str
    instance_id: str
    time: datetime

    @classmethod
    def of(cls, attempt: Attempt, time: datetime, max_value_size: int) -> Self:
        task = attempt.task
        args, kwargs = attempt.arguments(max_value_size)
        called = cls(args)
        called.kwargs, called.attempt, called.time = kwargs, task.attempt, time
        called.key = attempt.key()
        called.instance_id = task.instance_id
        return called

    @property
    def args(self) -> tuple[Any, ...]:
        """The positional arguments, as a plain tuple."""
        return tuple(self)


class _Stopped(BaseException):
    """Unwinds an attempt at the `takes` in which it timed out."""


class Performance:
    """What an attempt did. Times count from its start."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.length = 0.0
        self.checkpoints: dict[float, bytes] = {}
        #: None if it is lost.
        self.ending: tasks.AttemptEnding | None = None
        self.error: BaseException | None = None
        self._takes = 0
        self._heard = 0.0

    def run(self, loop: asyncio.Runner, max_value_size: int) -> None:
        attempt, variables = self.attempt, Context()
        variables.run(_PERFORMANCE.set, self)
        try:
            # The test may be a coroutine, and asyncio refuses to run one loop inside another.
            with as_running_loop(None):
                result = variables.run(attempt.run, self._on_checkpoint, max_value_size)
                if not isinstance(result, bytes):
                    result = loop.run(result, context=variables)
            self.ending = self.ending or result
        except Stuck:
            raise
        # Not every BaseException: Ctrl-C and `pytest.fail` are meant for the test.
        except (
            Exception,
            SystemExit,
            asyncio.CancelledError,
            BaseExceptionGroup,
            _Stopped,
        ) as error:
            if self.ending is None:
                self.ending, self.error = Failure.of(error), error

    def take(self, length: float) -> None:
        """`spend`, from inside the function."""
        self._takes += 1
        if self._takes > MAX_TAKES:
            raise Stuck(
                f"{self.attempt.activity} has called takes() {MAX_TAKES:,} times. It runs to its "
                "end before the workflow moves, so it cannot wait for a cancel; call it once"
            )
        self.spend(length)
        if self.attempt.cancelled:
            raise _Stopped

    def spend(self, length: float) -> None:
        """Take this much longer, or time out on the way."""
        attempt = self.attempt
        if attempt.cancelled:
            return
        if attempt.heard != self._heard:  # a heartbeat has set it from the real clock
            attempt.heard = self._heard = self.length
        self.length = min(self.length + length, attempt.deadline())
        if (failure := attempt.overrun(self.length)) is not None:
            self.ending, attempt.cancelled = failure, True

    def _on_checkpoint(self, attempt: Attempt) -> None:
        if self.ending is None and attempt.checkpoint is not None:
            self.checkpoints[self.length] = attempt.checkpoint


_PERFORMANCE: ContextVar[Performance] = ContextVar("performance")


def takes(duration: Duration) -> None:
    """In a mock, `def` or `async def`: let this much virtual time pass for the attempt.

    >>> def slow_flash(device: str) -> None:
    ...     takes(timedelta(minutes=20))
    """
    if (performance := _PERFORMANCE.get(None)) is None:
        raise Refused("takes() works only in a mock or activity that a VirtualEngine runs")
    performance.take(seconds(duration, "the duration"))


def close_event_loop(loop: asyncio.Runner) -> None:
    with as_running_loop(None):
        loop.close()
