"""The replay machine: one input in, commands out.

A step applies one input, which may settle a task, and then runs the branches that can
move, first in, first out, until all are blocked. The machine cannot tell a live step from
a replayed one except through `Run.past`, and it knows nothing of how inputs were batched.

A step either gives all its commands or raises `Drift`. After that the machine is dead:
its host keeps the input, and tries again with a new machine.
"""

from __future__ import annotations

import sys
import types
from asyncio import events as asyncio_events
from collections.abc import Callable, Iterator
from contextvars import Context as Variables
from typing import Any, NoReturn

from durable_actors.model.errors import BadValue, Cancelled, TaskCancelled
from durable_actors.model.events import (
    CancelRequested,
    Closed,
    Created,
    Input,
    Output,
    SignalReceived,
    Started,
)
from durable_actors.model.failure import Failure
from durable_actors.model.limits import check_size, printable
from durable_actors.workflow import lines
from durable_actors.workflow.branches import BODIES, Branch, Starter
from durable_actors.workflow.calls import Call
from durable_actors.workflow.context import Context
from durable_actors.workflow.definitions import Flow
from durable_actors.workflow.operations import Invocation
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import ASYNCIO_ADVICE, CURRENT, Halt, Run
from durable_actors.workflow.tasks import Cause, Task

MAX_NOTES = 20


class Drift(Exception):
    """The code cannot continue this history. The message says where and why."""


class _LoopTrap:
    """Stands in for the event loop during a step, so that asyncio cannot be used unnoticed."""

    def __getattr__(self, name: str) -> NoReturn:
        line = lines.of_stack(sys._getframe())
        CURRENT.get().halt(f"asyncio was used at {line}: {ASYNCIO_ADVICE}")


_TRAP: Any = _LoopTrap()


class Machine:
    def __init__(
        self, registry: Registry, instance_id: str, created: Created, max_value_size: int
    ) -> None:
        definition = registry.workflows.get(created.workflow)
        if definition is None:
            raise Drift(registry.missing_workflow(created.workflow))
        self.definition = definition
        self.run = Run(instance_id, created.run_id, max_value_size)
        self._arguments = created.arguments
        self._starter = Starter(self.run, registry)
        self._root: Branch | None = None
        self._cancelled: Cause | None = None
        # Each run has its own context variables, so none leak between instances.
        self._variables = Variables()
        self._variables.run(CURRENT.set, self.run)

    def step(self, event: Input, wall: float) -> list[Output]:
        run = self.run
        if wall > run.now:
            run.now = wall
        self._confine(self._step, event)
        if run.disabled:
            raise Drift(run.fault)
        outputs, run.outputs = run.outputs, []
        return outputs

    def dispose(self) -> None:
        """Unwind what is suspended. `finally` blocks run, so this is workflow code too."""
        self.run.disabled = True
        for task in list(self.run.live):
            self._confine(type(task)._dispose, task)

    def where(self) -> str:
        """The line at which the workflow's main body waits or ended."""
        root = self._root
        if root is not None and root._error is not None:
            return lines.of_error(root._error)
        if root is not None and not root.done():
            return lines.of_suspended(root._body)
        code = getattr(self.definition.fn, "__code__", None)
        return lines.line(code.co_filename, code.co_firstlineno) if code else lines.UNKNOWN

    def _confine(self, action: Callable[[Any], None], argument: object) -> None:
        outer = asyncio_events._get_running_loop()
        asyncio_events._set_running_loop(_TRAP)
        try:
            self._variables.run(action, argument)
        except Halt:
            pass
        finally:
            asyncio_events._set_running_loop(outer)

    def _step(self, event: Any) -> None:
        run = self.run
        kind = type(event)
        if kind is SignalReceived:
            self._starter.mailbox.add(event)
        elif kind is Started:
            self._start()
        elif kind is CancelRequested:
            self._cancel(event)
        elif (task := run.pending.pop(event.call, None)) is not None and not task._at:
            task._on_input(event)
        ready, mailbox = run.ready, self._starter.mailbox
        while True:
            if mailbox._verdicts:
                mailbox.flush()
            if not ready:
                break
            ready.popleft()._resume()
            if run.latecomers:
                self._doom_latecomers()
        if run.successor is not None or (self._root is not None and self._root._at):
            self._close()
        elif mailbox._changed:
            mailbox.report()

    def _start(self) -> None:
        try:
            args, kwargs = self.definition.parameters.unpack(self._arguments)
        except BadValue as error:
            self.run.halt(f"the stored arguments no longer fit {self.where()}: {error}")
        fn, context = self.definition.fn, Context(self._starter)
        if self.definition.is_suspendable:
            body = fn(context, *args, **kwargs)
        else:
            body = _call_plain(lambda: fn(context, *args, **kwargs))
        self._root = Branch(self._starter, "its start", body)

    def _cancel(self, event: CancelRequested) -> None:
        if not self._cancelled:
            self._cancelled = event.cause
            for task in [*self.run.pending.values(), *self.run.live]:
                task._is_owed_cancel = True
                task._doom(event.cause)

    def _doom_latecomers(self) -> None:
        tasks, self.run.latecomers = self.run.latecomers, []
        for task in tasks:
            task._doom(self._cancelled)

    def _close(self) -> None:
        run, root = self.run, self._root
        assert root is not None
        error = root._see_error()
        if run.successor is not None:
            closed = Closed("continued", run.successor.arguments, name=run.successor.name)
        elif isinstance(error, Cancelled) or (self._cancelled and isinstance(error, TaskCancelled)):
            if self._cancelled and any(isinstance(task, Branch) for task in run.live):
                self._starter.mailbox.report()
                return  # other branches are still cleaning up
            closed = Closed("cancelled")
        elif error is not None:
            closed = Closed("failed", failure=Failure.of(error))
        else:
            closed = self._completion(root._value)
        if run.unseen or run.pending:
            notes = list(self._loose_ends())
            if len(notes) > MAX_NOTES:
                notes[MAX_NOTES:] = [f"and {len(notes) - MAX_NOTES} more like these"]
            closed.notes = tuple(notes)
        run.outputs.append(closed)

    def _completion(self, value: object) -> Closed:
        what = self.definition.result_label
        try:
            data = self.definition.result.pack(value, what)
            return Closed("completed", check_size(data, self.run.max_value_size, what))
        except BadValue as error:
            return Closed("failed", failure=Failure.of(error))

    def _loose_ends(self) -> Iterator[str]:
        for task in self.run.unseen:
            failure = Failure.of(task._error)
            yield printable(f"nobody awaited {task!r}, which raised {failure}")
        for task in self.run.pending.values():
            if (
                isinstance(task, Invocation)
                and not (task.done() or task._told or task._options.on_parent_close)
                and not any(waiter._lost_race for waiter in task._and_waiters())
            ):
                yield (
                    f"{task!r} was cancelled because the run closed first; "
                    "await it, or give it on_parent_close="
                )


@types.coroutine
def _call_plain(fn: Callable[[], Any]) -> Flow[Any]:
    """The body of a plain function, which may be a wrapper that returns the real one."""
    result = fn()
    if isinstance(result, BODIES):
        return (yield from result)  # type: ignore[misc]
    return (yield result) if isinstance(result, Call | Task) else result
