"""The replay machine: one input in, commands out.

A step applies one input, which may settle a task, and then runs the branches that can
move, first in, first out, until all are blocked. The machine cannot tell a live step from
a replayed one except through `Run.past`, and it knows nothing of how inputs were batched.

A step either gives all its commands or raises `Drift`. After that the machine is dead:
its host keeps the input, and tries again with a new machine.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import Context as Variables
from typing import Any, NoReturn, TypeVar

from durable_actors.model.errors import BadValue
from durable_actors.model.events import (
    CancelRequested,
    Created,
    Input,
    Output,
    SignalReceived,
    Started,
    UpdateAccepted,
)
from durable_actors.model.failure import Failure
from durable_actors.model.lazy import asyncio
from durable_actors.workflow import conditions, lines
from durable_actors.workflow.branches import Branch, Starter, call_plain
from durable_actors.workflow.closing import Closing
from durable_actors.workflow.context import Context
from durable_actors.workflow.handlers import Handlers
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import ASYNCIO_ADVICE, CURRENT, Halt, Run

T = TypeVar("T")


class Drift(Exception):
    """The code cannot continue this history. The message says where and why."""


class _LoopTrap:
    """Stands in for the event loop during a step, so that asyncio cannot be used unnoticed."""

    def __getattr__(self, name: str) -> NoReturn:
        line = lines.of_stack(sys._getframe())
        CURRENT.get().halt(f"asyncio was used at {line}: {ASYNCIO_ADVICE}")


_TRAP: Any = _LoopTrap()


class Machine:
    __slots__ = ("_arguments", "_closing", "_root", "_starter", "_variables", "definition", "run")

    def __init__(
        self, registry: Registry, instance_id: str, created: Created, max_value_size: int
    ) -> None:
        definition = registry.workflow(created.workflow, created.version)
        if definition is None:
            raise Drift(registry.missing_workflow(created.workflow, created.version))
        self.definition = definition
        self.run = Run(instance_id, created.run_id, max_value_size)
        self._arguments = created.arguments
        self._starter = Starter(self.run, registry)
        self._root: Branch | None = None
        self._closing: Closing | None = None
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

    def query(self, name: str, arguments: bytes) -> bytes | Failure:
        """The packed answer, or how the handler failed. An unknown name raises `NotFound`."""
        return self._aside(lambda handlers: handlers.query(name, arguments))

    def validate(self, name: str, arguments: bytes) -> Failure | None:
        """Why an update is to be rejected, or None. An unknown name raises `NotFound`."""
        return self._aside(lambda handlers: handlers.validate(name, arguments))

    @property
    def is_closing(self) -> bool:
        """The workflow has ended, and the run only waits for handlers, cleanup or undos."""
        return self._closing is not None

    def dispose(self) -> None:
        """Unwind what is suspended. `finally` blocks run, so this is workflow code too."""
        self.run.disabled = True
        for task in list(self.run.live):
            self._confine(type(task)._dispose, task)

    def retire(self) -> bool:
        """Disable the run. Returns whether anything is suspended that `dispose` must unwind."""
        run = self.run
        run.disabled = True
        if not run.live:
            run.branch = None  # the last cycle, so that it is freed without the collector
        return bool(run.live)

    def disown_thread(self) -> None:
        """Disable the run, and let another thread dispose of it while one is stuck inside."""
        self.run.disabled = True
        self._variables = self._variables.copy()  # only one thread at a time can enter them

    def where(self) -> str:
        """The line at which the workflow's main body waits or ended."""
        if (call := self.run.successor) is not None:
            return lines.line(call.file, call.line)
        root = self._root
        if root is not None and root._error is not None:
            return lines.of_error(root._error)
        if root is not None and not root.done():
            return lines.of_suspended(root._body)
        code = getattr(self.definition.fn, "__code__", None)
        return lines.line(code.co_filename, code.co_firstlineno) if code else lines.UNKNOWN

    def _aside(self, action: Callable[[Handlers], T]) -> T:
        answer: T = self._confine(action, Handlers.of(self._starter))
        if self.run.disabled:
            raise Drift(self.run.fault)
        return answer

    def _confine(self, action: Callable[[Any], Any], argument: object) -> Any:
        # Until something has imported asyncio, there is no loop to hide and none to reach for.
        set_loop = getattr(sys.modules.get("asyncio"), "_set_running_loop", None)
        if set_loop is not None:
            outer = asyncio._get_running_loop()
            set_loop(_TRAP)
        try:
            return self._variables.run(action, argument)
        except Halt:
            return None
        finally:
            if set_loop is not None:
                set_loop(outer)

    def _step(self, event: Any) -> None:
        run = self.run
        kind = type(event)
        if kind is SignalReceived:
            self._starter.mailbox.add(event)
        elif kind is Started:
            self._start()
        elif kind is CancelRequested:
            run.cancel(event.cause)
        elif kind is UpdateAccepted:
            Handlers.of(self._starter).start_update(event)
        elif (task := run.pending.pop(event.call, None)) is not None and not task._at:
            task._on_input(event)
        ready, mailbox, root = run.ready, self._starter.mailbox, self._root
        while root is not None:
            if mailbox._verdicts:
                mailbox.flush()
            if ready:
                ready.popleft()._resume()
                if run.latecomers:
                    self._doom_latecomers()
            elif run.conditions and conditions.wake_one(run):
                continue
            elif root._at or run.successor is not None:
                self._closing = self._closing or Closing(self._starter, self.definition, root)
                if not self._closing.advance():
                    break
            elif run.handlers is None or not run.handlers.deliver_one():
                break
        if mailbox._changed and not (self._closing and self._closing.is_over):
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
            body = call_plain(lambda: fn(context, *args, **kwargs))
        self._root = Branch(self._starter, "its start", body)

    def _doom_latecomers(self) -> None:
        tasks, self.run.latecomers = self.run.latecomers, []
        for task in tasks:
            task._doom(self.run.cancelled)
