"""`Task`, something that a workflow has started and may await, and `Run`, which holds the tasks.

Tasks form a graph. Each knows its waiters (branches, gathers and races) and tells them
when it settles. Underscored names are shared within this package, and hidden from users.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NoReturn, Protocol, TypeVar

from durable_actors.model.errors import BadValue, Refused, TaskCancelled
from durable_actors.model.events import CancelCall, Event, Opening, Settlement, TimerFired
from durable_actors.workflow import bugs
from durable_actors.workflow.calls import Call
from durable_actors.workflow.machine.lineage import Lineage
from durable_actors.workflow.run import BaseRun, Halt

T_co = TypeVar("T_co", covariant=True)

Cause = Literal["cancel", "timeout"]
#: An input that settles one operation.
SettlingInput = Settlement | TimerFired


class Runnable(Protocol):
    def _resume(self) -> None: ...


@dataclass(slots=True, eq=False, repr=False)
class Run(BaseRun):
    """The state that all tasks of one run share. Dicts with no values serve as ordered sets."""

    #: How many positions in the history it has given to operations.
    calls: int = 0
    #: How many UUIDs it has made, by the lineage of the branch.
    uuids: dict[bytes, int] | None = None
    #: How many calls it has made, and how many requests it has taken, with each digest.
    occurrences: dict[bytes, int] = field(init=False, default_factory=dict)
    #: Orders everything that settles, so that a race can tell what came first.
    tick: int = 0
    ready: deque[Runnable] = field(init=False, default_factory=deque)
    #: The branch that is running, or the gather that is starting one of its parts.
    branch: Task[Any] | None = None
    #: Unsettled branches and throttled gathers, oldest first.
    live: dict[Task[Any], None] = field(init=False, default_factory=dict)
    #: Operations that an input may still come for, by position.
    pending: dict[int, Operation] = field(init=False, default_factory=dict)
    #: Failed tasks whose error nobody has looked at.
    unseen: dict[Task[Any], None] = field(init=False, default_factory=dict)
    #: This step's calls of `ctx.record` that have failed, and whether a gather is to raise that.
    failed_records: dict[Task[Any], bool] | None = None
    #: Tasks that were started after a cancel, by a branch that had not yet heard of it.
    latecomers: list[Task[Any]] = field(init=False, default_factory=list)
    #: The branch that holds each lock, by the lock's position.
    locks: dict[int, Task[Any]] = field(init=False, default_factory=dict)
    #: The call that a branch gave to `continue_as_new`.
    successor: Call[Any] | None = None
    #: The lineage of that branch, and the one that this run's main body begins with.
    bequest: bytes = b""
    heritage: bytes = b""
    #: Why its tasks were told to stop, and whether that was only to run its undos.
    cancelled: Cause | None = None
    is_failing: bool = False
    #: A signal handler's error, which ends the run as if it had left the workflow.
    handler_error: BaseException | None = None
    #: What it is to wait for if it goes wrong, and has its children wait for; see `Options`.
    waits_for: Literal["calls", "children"] | None = None
    has_had_undo: bool = False
    #: The first child that has ended with undos left, its own or those of a child.
    owing_child: str = ""
    #: Gives the earlier events that will be committed together with this step, if the host knows.
    uncommitted: Callable[[], Sequence[Event]] | None = None

    def cancel(self, cause: Cause) -> None:
        if not self.cancelled:
            self.cancelled = cause
            for task in [*self.pending.values(), *self.live]:
                task._is_owed_cancel = True
                task._doom(cause)

    def deal_with(self, handled: BaseException | None) -> None:
        """An activity, a child or a send has been started, maybe while handling an error."""
        if handled is not None:
            bugs.deal_with(handled, self.run_id)
        if self.branch is not None and self.branch._handling is not None:
            bugs.deal_with(self.branch._handling, self.run_id)

    def lineage(self) -> bytes:
        """That of the branch that is running. Under the rules of format 1, there is none."""
        return b"" if self.rules == 1 or self.branch is None else self.branch._lineage.current()

    def next_lineage(self) -> Lineage:
        """For a new branch or gather."""
        return Lineage(self.heritage) if self.branch is None else self.branch._lineage.fork()

    def next_tick(self) -> int:
        self.tick += 1
        return self.tick


class Shield:
    """One `with ctx.shield()` block, and the cancellations that it holds back."""

    __slots__ = ("held", "is_open", "outer")

    def __init__(self, outer: Shield | None) -> None:
        self.outer = outer
        self.is_open = True
        self.held: list[tuple[Task[Any], Cause]] = []


class Task(Generic[T_co]):
    """An activity, child, timer, receive, branch or combination that is under way."""

    __slots__ = (
        "_at",
        "_error",
        "_is_owed_cancel",
        "_line",
        "_lost_race",
        "_origin",
        "_run",
        "_shield",
        "_value",
        "_waiters",
    )

    #: The signals that blocking on this task would take.
    _signals: frozenset[str] = frozenset()
    #: Whether a failure that nobody awaited deserves a note.
    _reports_failure: ClassVar[bool] = True
    #: For a branch or gather, the error that was being handled when it was started.
    _handling: BaseException | None = None
    #: Only a branch or gather has one.
    _lineage: Lineage

    def __init__(self, run: Run, line: str) -> None:
        self._run = run
        self._line = line
        #: The tick at which it settled; 0 until then.
        self._at = 0
        self._value: Any = None
        self._error: BaseException | None = None
        self._waiters: list[Task[Any]] = []
        self._lost_race = False
        #: The branch or gather that started it.
        self._origin = origin = run.branch
        self._shield: Shield | None = None if origin is None else origin._shield
        #: The run is cancelled, and this task, or the branch that made it, has yet to hear.
        self._is_owed_cancel: bool = origin is not None and origin._is_owed_cancel
        if self._is_owed_cancel:
            run.latecomers.append(self)

    def _inherit_handling(self) -> BaseException | None:
        handled, origin = sys.exception(), self._origin
        return handled if handled is not None or origin is None else origin._handling

    def done(self) -> bool:
        """Whether it has a result or an error."""
        return self._at > 0

    def result(self) -> T_co:
        """The result of a task that is done. Raises its error if it failed."""
        if not self._at:
            raise Refused(f"{self!r} is not done; await it first")
        if (error := self._see_error()) is not None:
            raise error
        result: T_co = self._value
        return result

    def cancel(self) -> None:
        """Stop the task, unless it is done. Awaiting it then raises `TaskCancelled`."""
        self._run.check()
        if not self._at:
            self._cancel()

    def __await__(self) -> Generator[Any, Any, T_co]:
        if self._run.disabled:
            raise Halt
        if not self._at and (handled := sys.exception()) is not None:
            bugs.note_wait(handled, repr(self))
        result: T_co = yield self
        return result

    __iter__ = __await__

    def __bool__(self) -> NoReturn:
        raise TypeError(f"{self!r} is neither true nor false; await it, or ask .done()")

    def __repr__(self) -> str:
        return f"{self._label()} at {self._line}"

    def _label(self) -> str:
        return type(self).__name__.lower()

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        run = self._run
        run.tick += 1
        self._at, self._value, self._error = at or run.tick, value, error
        if error is not None and self._reports_failure and not isinstance(error, TaskCancelled):
            run.unseen[self] = None
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            waiter._on_settled(self)

    def _see_error(self) -> BaseException | None:
        if self._error is not None:
            self._run.unseen.pop(self, None)
        return self._error

    def _cancel(self) -> None:
        self._settle(error=TaskCancelled(f"{self!r} was cancelled"))

    def _on_settled(self, settled: Task[Any]) -> None:
        """Hear that a task which this one waits for has settled."""

    def _watch(self, change: int) -> None:
        """Count the branches that are blocked on this task. Only called if it has `_signals`."""

    def _rejoin(self) -> None:
        """Hear that this task, which has lost a race, is waited for again."""

    def _interrupt(self, cause: Cause) -> None:
        """Take part in the cancellation of the whole run."""

    def _dispose(self) -> None:
        """Let go of what is suspended or has not started. Only tasks in `Run.live` have any."""

    def _doom(self, cause: Cause) -> None:
        """Interrupt this task now, or once no shield protects it.

        A shield protects what was started inside it, and what its branch is blocked on.
        """
        if self._at:
            return
        for task in self._and_waiters():
            shield = task._shield
            while shield is not None and not shield.is_open:
                shield = shield.outer
            if shield is not None:
                shield.held.append((self, cause))
                return
        self._interrupt(cause)

    def _and_waiters(self) -> Iterator[Task[Any]]:
        """This task and all that wait for it, however indirectly."""
        found: list[Task[Any]] = [self]
        seen = set(found)
        for task in found:
            yield task
            new = [waiter for waiter in task._waiters if waiter not in seen]
            seen.update(new)
            found += new


class Operation(Task[Any]):
    """A task that issues a command, and so has a position in the history."""

    __slots__ = ("_call",)

    def __init__(self, run: Run, line: str, position: int = 0) -> None:
        if len(run.outputs) >= run.max_outputs:
            run.overflow()
        Task.__init__(self, run, line)
        if not position:
            run.calls = position = run.calls + 1
        self._call = position
        run.pending[position] = self

    def _on_input(self, event: SettlingInput) -> None:
        """Take the input that the engine answered the command with."""
        self._settle()

    def _difference(self, recorded: Opening) -> str | None:
        """How it differs from the history's command, which has the same kind and name."""
        return None

    def _cancel(self) -> None:
        self._run.outputs.append(CancelCall(self._call, self._line))
        super()._cancel()

    def _blamed(self, error: Exception) -> Exception:
        bugs.blame(error, [self._call])
        return error

    def _halt_on(self, error: BadValue) -> NoReturn:
        self._run.halt(f"the stored result of {self!r} does not fit its annotation: {error}")
