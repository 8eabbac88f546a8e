"""The state that all tasks of one run share."""

from __future__ import annotations

import decimal
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from random import Random
from typing import Any, Literal, NoReturn, Protocol, TypeVar

from durable_actors.model.errors import Refused
from durable_actors.model.events import (
    VERSION,
    Created,
    Delivered,
    Matched,
    Output,
    PatchMarked,
    SignalSetAside,
    ValueRecorded,
)
from durable_actors.model.failures import classes
from durable_actors.model.failures.failure import Failure
from durable_actors.workflow import bugs, lines

T = TypeVar("T")

ASYNCIO_ADVICE = (
    "a workflow may await only calls, tasks and its own coroutines; "
    "use ctx.sleep, ctx.gather or ctx.spawn, or move this into an activity"
)


#: The one guest that runs again on replay.
PREDICATE = "a predicate"


class Halt(BaseException):
    """Unwinds workflow code whose run is disabled. Catching it changes nothing."""


class Past(Protocol):
    """Decisions that a history holds and that replay must not make again."""

    #: By call.
    values: dict[int, ValueRecorded]
    #: By signal number.
    set_aside: dict[int, SignalSetAside]
    delivered: dict[int | str, Delivered]
    #: Those so far, by name.
    markers: dict[str, PatchMarked]
    #: The version that recorded the step which is being replayed.
    version: int

    def matched(self, stored: str) -> bool | None:
        """The next answer that `matches` gave about this stored class, if there is one."""


class Runnable(Protocol):
    def _resume(self) -> None: ...


class Run:
    __slots__ = (
        "_matches",
        "_own_homes",
        "branch",
        "calls",
        "cancelled",
        "conditions",
        "disabled",
        "fail_on",
        "failed_handler",
        "fault",
        "guest",
        "handlers",
        "has_bug",
        "instance_id",
        "is_failing",
        "is_rehearsal",
        "is_undo",
        "latecomers",
        "live",
        "max_outputs",
        "max_value_size",
        "misses_decision",
        "now",
        "outputs",
        "past",
        "patches",
        "pending",
        "random",
        "ready",
        "rules",
        "run_id",
        "successor",
        "tick",
        "undos",
        "unseen",
    )

    def __init__(
        self,
        instance_id: str,
        created: Created,
        fail_on: tuple[type[BaseException], ...],
        max_value_size: int,
    ) -> None:
        self.instance_id = instance_id
        self.run_id = created.run_id
        self.rules = created.rules
        #: The whole run is an undo, or a part of one.
        self.is_undo = created.options.is_undo
        self.fail_on = fail_on
        self.max_value_size = max_value_size
        self.now = 0.0
        #: Set while the machine replays.
        self.past: Past | None = None
        #: The step is only tried out, so it must run nothing that could have an effect.
        self.is_rehearsal = False
        #: A disabled run issues, logs and warns of nothing, for good.
        self.disabled = False
        self.fault: str | None = None
        self.has_bug = False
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
        #: A signal handler whose error ends the run as if it had left the workflow.
        self.failed_handler: Any = None
        #: These are made when the workflow first needs them.
        self._matches: dict[tuple[str, str], bool] | None = None
        self._own_homes: frozenset[str] = frozenset()
        self.handlers: Any = None
        self.random: Random | None = None

    @property
    def step_rules(self) -> int:
        """The rules that new steps follow even in an old run, and replayed ones as they did."""
        return VERSION if self.past is None else self.past.version

    def copy_variables(self) -> Context | None:
        """Context variables for a new branch, or None in a run whose branches share them."""
        if self.rules == 1:
            return None
        variables = copy_context()
        # Python's copy would share the decimal context, which is changed in place.
        variables.run(decimal.setcontext, decimal.getcontext().copy())
        return variables

    def judge(self, name: str, stored_home: str, home: str) -> bool:
        """`classes.is_same`, whose answer is recorded, so that a class can move later."""
        if classes.OURS in (stored_home, home):
            return stored_home == home
        stored, known = f"{stored_home} {name}", self._matches or {}
        if (answer := known.get((stored, home))) is not None:
            return answer
        if self.guest not in (None, PREDICATE):
            return self._is_same(name, stored_home, home)
        answer = None if self.past is None else self.past.matched(stored)
        if answer is None:
            answer = self._is_same(name, stored_home, home)
        self.outputs.append(Matched(stored, answer))
        known[stored, home], self._matches = answer, known
        return answer

    def note_homes(self, failure: Failure) -> None:
        """`failure` came from code that this process has too, and so did its classes."""
        self._own_homes |= failure.all_homes()

    def _is_same(self, name: str, stored_home: str, home: str) -> bool:
        return classes.is_same(name, stored_home, home) or (
            stored_home in self._own_homes and classes.is_gone(stored_home)
        )

    def cancel(self, cause: Literal["cancel", "timeout"]) -> None:
        if not self.cancelled:
            self.cancelled = cause
            for task in [*self.pending.values(), *self.live]:
                task._is_owed_cancel = True
                task._doom(cause)

    def host(self, guest: str, fn: Callable[[], T]) -> T:
        """Run a function of the user's that may look at the run and not move it."""
        self.guest = guest
        try:
            return fn()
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

    def check_for_bug(self, error: BaseException, line: str) -> None:
        """Block the instance if `error`, which has left a branch, is a bug."""
        if self.step_rules > 1 and bugs.is_bug(error, self.run_id, self.fail_on):
            self.has_bug = not self.disabled
            self.halt(bugs.describe(error, line, self.outputs))

    def deal_with(self, handled: BaseException | None) -> None:
        """An activity, a child or a send has been started, maybe while handling an error."""
        if handled is not None:
            bugs.deal_with(handled, self.run_id)
        if self.branch is not None and self.branch._handling is not None:
            bugs.deal_with(self.branch._handling, self.run_id)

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
