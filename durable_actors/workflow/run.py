"""The part of a run that a `Call` can see: its rules, its outputs, and whether it may go on.

`machine/tasks.py` extends it with the run's tasks, which are made from calls.
"""

from __future__ import annotations

import decimal
import sys
from collections import deque
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from random import Random
from typing import NoReturn, TypeVar

from durable_actors.model.errors import Refused
from durable_actors.model.events import (
    VERSION,
    Delivered,
    Matched,
    Output,
    PatchMarked,
    SignalSetAside,
    SignalWanted,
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


#: The guest of `ctx.wait_until`. Unlike the other guests, it runs again on replay.
PREDICATE = "a predicate"


class Halt(BaseException):
    """Unwinds workflow code whose run is disabled. Catching it changes nothing."""


@dataclass(slots=True)
class Past:
    """Decisions that a history holds and that replay must not make again."""

    #: The version that recorded the step which is being replayed.
    version: int = VERSION
    #: What `ctx.record` gave in that step, by call.
    values: dict[int, ValueRecorded] = field(default_factory=dict)
    #: The validated form of the values that the step handed to the code.
    delivered: dict[int | str, Delivered] = field(default_factory=dict)
    #: The signals that did not fit their type, by number.
    set_aside: dict[int, SignalSetAside] = field(default_factory=dict)
    #: What the step has ended by asking for.
    wanted: SignalWanted | None = None
    #: The patches that the run has taken so far, by name.
    markers: dict[str, PatchMarked] = field(default_factory=dict)
    #: The answers that `judge` gave and has yet to give again, by stored class.
    matches: dict[str, deque[bool]] = field(default_factory=dict)


@dataclass(slots=True, eq=False, repr=False)
class BaseRun:
    instance_id: str
    run_id: str
    #: The version under which the run began.
    rules: int
    #: The whole run is an undo, or a part of one.
    is_undo: bool
    fail_on: tuple[type[BaseException], ...]
    max_value_size: int
    #: That of its `Created`.
    salt: bytes | None = None
    now: float = 0.0
    #: Set while the machine replays.
    past: Past | None = None
    #: By key, what undone steps have validated; see `events.Recalled`.
    recalled: dict[int | str, bytes] | None = None
    #: The step is only tried out, so it must run nothing that could have an effect.
    is_rehearsal: bool = False
    #: A disabled run issues, logs and warns of nothing, for good.
    disabled: bool = False
    fault: str | None = None
    has_bug: bool = False
    #: The fault is only that `past` lacks a decision, which a host may yet be able to fetch.
    misses_decision: bool = False
    #: Names the user's function, such as a query handler, that is running and may only look.
    guest: str | None = None
    #: In a method: the calls that it has made and never used, each with its file and line.
    dropped: list[tuple[str, str, int]] | None = None
    outputs: list[Output] = field(init=False, default_factory=list)
    #: The size of the arguments of this step's calls.
    bytes_sent: int = 0
    #: How many outputs one step may give. A host lowers it once the history has been replayed.
    max_outputs: int = sys.maxsize
    patches: dict[str, bool] = field(init=False, default_factory=dict)
    #: These are made when the workflow first needs them.
    random: Random | None = None
    _matches: dict[tuple[str, str], bool] | None = None
    _own_homes: frozenset[str] = frozenset()

    @property
    def step_rules(self) -> int:
        """The version whose rules this step follows: today's, or the one that recorded it."""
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
        """Whether a stored error's class is today's. This is recorded, as the class may move."""
        if classes.OURS in (stored_home, home):
            return stored_home == home
        stored, known = f"{stored_home} {name}", self._matches or {}
        if (answer := known.get((stored, home))) is not None:
            return answer
        if self.guest not in (None, PREDICATE):
            return self._is_same(name, stored_home, home)
        recorded = None if self.past is None else self.past.matches.get(stored)
        answer = recorded.popleft() if recorded else self._is_same(name, stored_home, home)
        self.outputs.append(Matched(stored, answer))
        known[stored, home], self._matches = answer, known
        return answer

    def note_homes(self, failure: Failure) -> None:
        """Trust the modules of a failure's classes, since it came from this process's own code."""
        self._own_homes |= failure.all_homes()

    def _is_same(self, name: str, stored_home: str, home: str) -> bool:
        return classes.is_same(name, stored_home, home) or (
            stored_home in self._own_homes and classes.is_gone(stored_home)
        )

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

    def dropped_call(self) -> TypeError | None:
        """The error of a method that has dropped a call since this was last asked."""
        if not self.dropped:
            return None
        what, *place = self.dropped[0]
        self.dropped.clear()
        return TypeError(
            f"the call of {what} at {lines.line(*place)} was dropped, so it would never run; "
            "pass it to ctx.tell, or await it in an async method"
        )

    def halt(self, fault: str) -> NoReturn:
        """Block the instance. The step's commands are void whatever the code does next."""
        if not self.disabled:
            self.disabled, self.fault = True, fault
        raise Halt


#: The run whose code is executing.
CURRENT: ContextVar[BaseRun] = ContextVar("run")


def refuse_in_workflow() -> None:
    if CURRENT.get(None) is not None:
        raise Refused(
            "a workflow or method cannot call the engine; use its context, or an activity"
        )
