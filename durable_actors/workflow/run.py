"""The state that all tasks of one run share."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from random import Random
from typing import Any, Literal, NoReturn, Protocol

from durable_actors.model.errors import Refused
from durable_actors.model.events import Output, PatchMarked, SignalSetAside, ValueRecorded
from durable_actors.workflow import lines

ASYNCIO_ADVICE = (
    "a workflow may await only calls, tasks and its own coroutines; "
    "use ctx.sleep, ctx.gather or ctx.spawn, or move this into an activity"
)


class Halt(BaseException):
    """Unwinds workflow code whose run is disabled. Catching it changes nothing."""


class Past(Protocol):
    """Decisions that a history holds and that replay must not make again."""

    #: By call.
    values: dict[int, ValueRecorded]
    #: By signal number.
    set_aside: dict[int, SignalSetAside]
    #: Those so far, by name.
    markers: dict[str, PatchMarked]


class Runnable(Protocol):
    def _resume(self) -> None: ...


class Run:
    def __init__(self, instance_id: str, run_id: str, max_value_size: int) -> None:
        self.instance_id = instance_id
        self.run_id = run_id
        self.max_value_size = max_value_size
        self.now = 0.0
        #: Set while the machine replays.
        self.past: Past | None = None
        #: A disabled run issues, logs and warns of nothing, for good.
        self.disabled = False
        self.fault: str | None = None
        #: The fault is only that `past` lacks a decision, which a host may yet be able to fetch.
        self.misses_decision = False
        #: What is running in place of workflow code and so may not use the context.
        self.guest: str | None = None
        self.outputs: list[Output] = []
        #: How many one step may give. A host lowers it once the history has been replayed.
        self.max_outputs = sys.maxsize
        self.calls = 0
        #: Orders everything that settles, so that a race can tell what came first.
        self.tick = 0
        self.ready: deque[Runnable] = deque()
        #: The branch that is running.
        self.branch: Any = None
        #: Unsettled branches and throttled gathers, oldest first.
        self.live: dict[Any, None] = {}
        #: Tasks that an input may still come for, by call.
        self.pending: dict[int, Any] = {}
        #: Failed tasks whose error nobody has looked at.
        self.unseen: dict[Any, None] = {}
        #: Tasks that were started after a cancel, by a branch that had not yet heard of it.
        self.latecomers: list[Any] = []
        #: The call that a branch continued with, as a new run.
        self.successor: Any = None
        #: Why its tasks were told to stop, and whether that was only to run its undos.
        self.cancelled: Literal["cancel", "timeout"] | None = None
        self.is_failing = False
        self.conditions: dict[Any, None] = {}
        self.undos: dict[Any, None] = {}
        self.patches: dict[str, bool] = {}
        #: These two are made when the workflow first needs them.
        self.handlers: Any = None
        self.random: Random | None = None

    def cancel(self, cause: Literal["cancel", "timeout"]) -> None:
        if not self.cancelled:
            self.cancelled = cause
            for task in [*self.pending.values(), *self.live]:
                task._is_owed_cancel = True
                task._doom(cause)

    @contextmanager
    def hosting(self, guest: str) -> Iterator[None]:
        """Run a function of the user's that may look at the run and not move it."""
        self.guest = guest
        try:
            yield
        finally:
            self.guest = None

    def check(self) -> None:
        """Raise unless workflow code may use its context now."""
        if self.disabled:
            raise Halt
        if self.guest:
            raise Refused(f"{self.guest} cannot use the workflow's context")
        if CURRENT.get(None) is not self:
            raise Refused("a context can be used only by its own workflow, on its own thread")
        if len(self.outputs) >= self.max_outputs:
            self.overflow()
        self.check_error(sys.exception())

    def overflow(self) -> NoReturn:
        """Stop a step before it fills the memory: its host counts events only after it."""
        self.halt(
            f"the workflow issued over {self.max_outputs:,} commands (half of max_events) at "
            f"{lines.of_stack(sys._getframe())} without awaiting; split the work among children"
        )

    def check_error(self, error: BaseException | None) -> None:
        """Block the instance if `error` is asyncio refusing to work here.

        Some of asyncio, such as `asyncio.run`, raises without touching the loop. So whatever
        could begin a compensation first looks at the exception that is being handled.
        """
        if isinstance(error, RuntimeError) and lines.package_that_raised(error) == "asyncio":
            self.halt(f"asyncio was used at {lines.of_error(error)}: {ASYNCIO_ADVICE}")

    def next_tick(self) -> int:
        self.tick += 1
        return self.tick

    def halt(self, fault: str) -> NoReturn:
        """Block the instance. The step's commands are void whatever the code does next."""
        if not self.disabled:
            self.disabled, self.fault = True, fault
        raise Halt


#: The run whose code is executing.
CURRENT: ContextVar[Run] = ContextVar("run")


def refuse_in_workflow() -> None:
    if CURRENT.get(None) is not None:
        raise Refused("a workflow cannot call the engine; use its context, or an activity")
