"""Branches: the coroutines and generators of a run, and how what they yield is started."""

from __future__ import annotations

import types
from collections.abc import Callable, Coroutine, Generator, Mapping
from contextvars import Context
from datetime import timedelta
from functools import cached_property
from types import CoroutineType, GeneratorType
from typing import Any

from msgspec.structs import replace

from durable_actors.model.errors import Cancelled, TaskCancelled
from durable_actors.model.failures.failure import leaves
from durable_actors.model.limits import is_negative
from durable_actors.model.options import AT_ONCE, NO_OPTIONS, UNDO_RETRY, Options
from durable_actors.model.values.hooks import codes_of
from durable_actors.workflow import lines, namesakes
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine.actor_calls import ActorCall, vet
from durable_actors.workflow.machine.combinators import Gather, discard
from durable_actors.workflow.machine.mailbox import Mailbox
from durable_actors.workflow.machine.operations import Invocation
from durable_actors.workflow.machine.tasks import Cause, Operation, Run, Shield, Task
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import ASYNCIO_ADVICE, Halt

Body = Coroutine[Any, Any, Any] | Generator[Any, Any, Any]
BODIES = (CoroutineType, GeneratorType)

_ZEROS = (0, timedelta(0))


class Continue(BaseException):
    """Unwinds a branch on its way to `continue_as_new`."""

    def __init__(self, call: Call[Any]) -> None:
        self.call = call


class Starter:
    """Turns anything that a workflow can wait for into a task."""

    def __init__(
        self, run: Run, registry: Registry, workflow: Definition, last_signal: int
    ) -> None:
        self.run = run
        self.registry, self._workflow = registry, workflow
        self.mailbox = Mailbox(run, workflow, last_signal)

    def start(self, thing: object) -> Task[Any]:
        if type(thing) is Call:
            return self.call(thing)
        if isinstance(thing, Task) and thing._run is self.run:
            if thing._lost_race:
                thing._rejoin()
            return thing
        if isinstance(thing, BODIES):
            return self.branch(lines.of_suspended(thing), thing)
        if isinstance(thing, list | tuple):
            return Gather(self.run, self._line(), thing, self.start)
        what = "asyncio or a bare yield" if thing is None else f"a {type(thing).__name__}"
        self.run.halt(f"{what} was awaited at {self._line()}: {ASYNCIO_ADVICE}")

    @cached_property
    def _may_undo(self) -> bool:
        """Whether its code names `undo`, which it may come to after it has started a child."""
        code = getattr(self._workflow.source, "__code__", None)
        return code is not None and any("undo" in each.co_names for each in codes_of(code))

    def branch(self, line: str, body: Body) -> Branch:
        branch = Branch(self, line, body, self.run.copy_variables())
        branch._handling = branch._inherit_handling()
        return branch

    def call(
        self,
        call: Call[Any],
        given: Mapping[str, Any] | None = None,
        is_undo: bool = False,
        earlier: Any = None,
    ) -> Operation:
        """Start a call. Given an `earlier` one, it repeats that with its key."""
        call.used = True
        run, definition, pinned = self.run, call.definition, bool(given)
        is_usual = not pinned and self.registry.activities.get(definition.name) is definition
        if not is_usual and definition.kind == "method":
            return self._ask(call, given, is_undo, earlier)
        run.bytes_sent += len(call.arguments)
        options = definition.options if is_usual else self.options_of(call, given)
        if is_undo or run.is_undo:
            # A child is not retried as a whole, which would repeat its steps under new keys.
            if call.definition.kind == "workflow":
                options, pinned = replace(options, is_undo=True), True
            elif options.retry is None and "retry" not in (*(given or ()), *definition._given):
                options = replace(options, retry=UNDO_RETRY)
        if not is_usual and definition.kind == "workflow" and run.rules > 1:
            waits_for = "calls" if run.has_had_undo or self._may_undo else run.waits_for
            if waits_for and options.on_parent_close != "abandon":
                options = replace(options, waits_for=waits_for)
        home = None if is_usual else self._home_of(definition)
        task = Invocation(run, call, options, pinned, earlier, home)
        if call._handling is not None or (
            run.branch is not None and run.branch._handling is not None
        ):
            run.deal_with(call._handling)
        return task

    def _ask(
        self, call: Call[Any], given: Mapping[str, Any] | None, is_undo: bool, earlier: Any
    ) -> ActorCall:
        timeout, line = self.options_of(call, given).timeout, lines.line(call.file, call.line)
        task = ActorCall(
            self.run, line, "ask", [call], timeout=timeout, is_undo=is_undo, earlier=earlier
        )
        self.run.deal_with(call._handling)
        return task

    def _home_of(self, definition: Definition) -> str | None:
        home = "" if definition.is_named else namesakes.home_of(definition)
        return None if home == self.registry.homes.get(definition.name, "") else home

    def options_of(self, call: Call[Any], given: Mapping[str, Any] | None) -> Options:
        definition = call.definition
        if definition.kind == "workflow":
            options = self.workflow_of(call).options
        elif definition.kind == "method":
            vet(self.run, self.registry, call)
            options = NO_OPTIONS  # its own are for its run, and these for the caller's wait
        elif definition._fn is None:
            options = self.registry.activities.get(definition.name, definition).options
        else:
            options = definition.options
            known = self.registry.activities.get(definition.name)
            if known is not definition:
                self._refuse_namesake(call, known)
        if given:
            if self.run.step_rules > 1:
                given = _overdue_as_now(given)
            options = options.overlaid(given, definition.call_options, str(definition))
        return options

    def workflow_of(self, call: Call[Any]) -> Definition:
        """The registered definition for a call that would begin a run."""
        known = self.registry.workflow(call.name, call.definition.version)
        if known is None and not self.run.past:
            # Raising here would let a slip in a deployment set off compensation.
            line = lines.line(call.file, call.line)
            missing = self.registry.missing_workflow(call.name, call.definition.version)
            self.run.halt(f"at {line}, {missing}")
        self._refuse_namesake(call, known)
        return known or call.definition

    def _refuse_namesake(self, call: Call[Any], known: Definition | None) -> None:
        if not self.run.past and (clash := self.registry.clash(call.definition, known)):
            self.run.halt(f"at {lines.line(call.file, call.line)}, {clash}")

    def _line(self) -> str:
        branch = self.run.branch
        assert branch is not None
        return lines.of_suspended(branch._body) if isinstance(branch, Branch) else branch._line


def _overdue_as_now(given: Mapping[str, Any]) -> dict[str, Any]:
    """`deadline - ctx.now()` may be zero or negative after an outage, and that is no mistake."""
    return {
        name: AT_ONCE if name.endswith("timeout") and (is_negative(v) or v in _ZEROS) else v
        for name, v in given.items()
    }


class Branch(Task[Any]):
    __slots__ = (
        "_blocked_on",
        "_body",
        "_depth",
        "_handling",
        "_lineage",
        "_pending",
        "_starter",
        "_variables",
        "_was_cancelled",
        "_woken_by",
    )

    def __init__(self, starter: Starter, line: str, body: Body, variables: Context | None) -> None:
        """With no context `variables` of its own, the branch shares those of the machine."""
        Task.__init__(self, starter.run, line)
        self._lineage = self._run.next_lineage()
        self._variables = variables
        self._handling = None
        self._starter = starter
        self._body = body
        self._blocked_on: Task[Any] | None = None
        self._woken_by: Task[Any] | None = None
        #: How many shields of its own it is inside.
        self._depth = 0
        #: A cancellation to raise at the next await outside those shields.
        self._pending: Cancelled | None = None
        self._was_cancelled = False
        self._run.live[self] = None
        self._run.ready.append(self)

    def _resume(self, has_variables: bool = False) -> None:
        """Run until the branch blocks or ends."""
        if self._variables is not None and not has_variables:
            return self._variables.run(self._resume, True)
        run, body = self._run, self._body
        run.branch = self
        task, self._woken_by = self._woken_by, None
        error: BaseException | None = None
        if task is None and self._pending:
            error = self._take_pending()
        elif task is not None and not task._at:  # the backlog had nothing for it
            return self._block_on(task)
        while True:
            try:
                if task is None:
                    thing = body.send(None) if error is None else body.throw(error)
                elif task._error is None:
                    thing = body.send(task._value)
                else:
                    thing = body.throw(task._see_error())  # type: ignore[arg-type]
            except StopIteration as stop:
                value, error = stop.value, None
                break
            except BaseException as raised:
                value, error = None, raised
                break
            if run.disabled:
                raise Halt
            task = error = None
            if self._pending and not self._depth:
                error = self._take_pending()
                self._forsake(thing)
                continue
            try:
                task = self._starter.start(thing)
            except Exception as refused:
                error = refused
                continue
            if not task._at and task._signals:
                task._watch(+1)
                self._starter.mailbox.flush()
                if self._starter.mailbox.wanted:
                    # It goes on first, so that all is as if the signal had been at hand.
                    self._woken_by = task
                    return run.ready.appendleft(self)
            if not task._at:
                self._blocked_on = task
                task._waiters.append(self)
                return
        # Outside `except`, or what the ending starts would seem to be handling this error.
        self._end(value, error)

    def _begin_cancelled(self, cause: Cause) -> None:
        """Run as far as the first await, and raise `Cancelled` there, so that cleanup can run."""
        self._woken_by = start = Task[None](self._run, self._line)
        start._settle(None)
        self._is_owed_cancel, self._pending = True, Cancelled(cause)

    def _block_on(self, task: Task[Any]) -> None:
        self._blocked_on = task
        task._waiters.append(self)

    def _take_pending(self) -> Cancelled | None:
        error, self._pending, self._is_owed_cancel = self._pending, None, False
        return error

    def _forsake(self, thing: object) -> None:
        """Give up what the branch was waiting for, or was about to, when it was cancelled."""
        if not isinstance(thing, Task):
            discard(thing)
        elif self._was_cancelled and thing._origin is self and not thing._at:
            thing._cancel()

    def _end(self, value: Any, error: BaseException | None) -> None:
        run = self._run
        if run.disabled:
            raise Halt
        if error is not None:
            if isinstance(error, BaseExceptionGroup) and run.step_rules > 1:
                error = _without_unwinding(error)
            run.check_error(error)
            run.check_for_bug(error, self._line)
        del run.live[self]
        if isinstance(error, Continue):
            if run.successor is None:
                run.successor, run.bequest = error.call, run.lineage()
            return  # unsettled, or its waiters would take this for a failure and compensate
        if self._origin is not None and (
            isinstance(error, Cancelled) or (error is None and self._was_cancelled)
        ):
            error = TaskCancelled(f"{self!r} was cancelled")
        self._settle(value, error)

    def _on_settled(self, settled: Task[Any]) -> None:
        if self._blocked_on is settled:
            self._blocked_on, self._woken_by = None, settled
            self._run.ready.append(self)

    def _cancel(self) -> None:
        # The task settles only when the branch has cleaned up.
        if self._was_cancelled:
            return
        self._was_cancelled = True
        awaited = None if self._depth else self._blocked_on
        self._interrupt("cancel")
        self._forsake(awaited)

    def _interrupt(self, cause: Cause) -> None:
        self._pending = Cancelled(cause)
        task = self._blocked_on
        if task is not None and not self._depth:
            self._blocked_on = None
            if self in task._waiters:
                task._waiters.remove(self)
            if task._signals:
                task._watch(-1)
            self._run.ready.append(self)

    def _dispose(self) -> None:
        """Unwind the body of a disabled run. Its `finally` blocks run, to no effect."""
        if self._variables is None:
            self._unwind()
        else:
            self._variables.run(self._unwind)
        # What it waits for names it as its origin, and may hold large arguments.
        self._blocked_on = self._woken_by = None

    def _unwind(self) -> None:
        for frame in lines.frames_of(self._body):
            discard(list(frame.f_locals.values()), depth=2)  # coroutines kept for later
        for _ in range(100):  # code that swallows every exception is left to the collector
            try:
                discard(self._body.throw(Halt()))  # a generator may yield as it unwinds
            except BaseException:
                return


def _without_unwinding(group: BaseExceptionGroup[BaseException]) -> BaseException:
    """`except*` wraps what it raises again, also a cancellation or a `continue_as_new`."""
    _, errors = group.split((Cancelled, TaskCancelled, Continue))
    if errors is not None:
        return errors
    members = list(leaves(group))
    return next((each for each in members if not isinstance(each, Exception)), members[0])


class Shielding:
    """`with ctx.shield()`. One made by `contextlib` would fail on an error that is frozen."""

    def __init__(self, branch: Task[Any] | None) -> None:
        assert isinstance(branch, Branch)
        self._branch = branch

    def __enter__(self) -> None:
        branch = self._branch
        self._shield = branch._shield = Shield(branch._shield)
        branch._depth += 1

    def __exit__(self, *error: object) -> None:
        branch, shield = self._branch, self._shield
        branch._depth -= 1
        branch._shield, shield.is_open = shield.outer, False
        for task, cause in shield.held:
            task._doom(cause)


@types.coroutine
def call_plain(fn: Callable[[], Any]) -> Generator[Any, Any, Any]:
    """The body of any function. A plain one may be a wrapper that returns the real body."""
    result = fn()
    if isinstance(result, BODIES):
        return (yield from result)  # type: ignore[misc]
    return (yield result) if isinstance(result, Call | Task) else result
