"""The replay machine: one input in, commands out.

A step applies one input, which may settle a task, and then runs the branches that can
move, first in, first out, until all are blocked. The machine cannot tell a live step from
a replayed one except through `Run.past`, and it knows nothing of how inputs were batched.

A step either gives all its commands or raises `Drift`. After that the machine is dead:
its host keeps the input, and tries again with a new machine.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextvars import Context as Variables
from typing import Any, TypeVar

from durable_actors.model.errors import BadValue
from durable_actors.model.events import (
    CancelRequested,
    Closed,
    Created,
    Input,
    Output,
    SignalReceived,
    SignalReturned,
    Started,
    UndosRedriven,
    UpdateAccepted,
)
from durable_actors.model.failures.failure import JUDGE, Failure
from durable_actors.model.limits import printable
from durable_actors.workflow import lines
from durable_actors.workflow.machine import conditions, trap
from durable_actors.workflow.machine.branches import Branch, Starter, call_plain
from durable_actors.workflow.machine.closing import Closing, cut_short
from durable_actors.workflow.machine.context import Context
from durable_actors.workflow.machine.delivery import deliver
from durable_actors.workflow.machine.handlers import Handlers
from durable_actors.workflow.machine.undos import describe_left
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import CURRENT, Halt, Run

T = TypeVar("T")


class Drift(Exception):
    """The code cannot continue this history. The message says where and why."""


class Bug(Drift):
    """An error that only a mistake in the code raises has left the workflow."""


def block_reason(error: Exception) -> str:
    """Why an instance is blocked. No error of one workflow may stop the others."""
    if isinstance(error, Drift):
        return str(error)
    return printable(f"its workflow could not be run: {Failure.of(error)}")


def _judge(name: str, stored_home: str, home: str) -> bool:
    return CURRENT.get().judge(name, stored_home, home)


#: The context variables that every run starts with.
_BLANK = Variables()
_BLANK.run(JUDGE.set, _judge)


class Machine:
    __slots__ = (
        "_arguments",
        "_closing",
        "_root",
        "_starter",
        "_variables",
        "defaults",
        "definition",
        "run",
    )

    def __init__(
        self, registry: Registry, instance_id: str, created: Created, max_value_size: int
    ) -> None:
        definition = registry.workflow(created.workflow, created.version)
        if definition is None:
            raise Drift(registry.missing_workflow(created.workflow, created.version))
        self.definition = definition
        self.run = Run(instance_id, created, definition.fail_on, max_value_size)
        self._arguments, self.defaults = created.arguments, created.defaults
        self._starter = Starter(self.run, registry)
        self._root: Branch | None = None
        self._closing: Closing | None = None
        # Each run has its own context variables, so none leak between instances.
        self._variables = _BLANK.copy()
        self._variables.run(CURRENT.set, self.run)

    def step(self, event: Input, wall: float) -> list[Output]:
        run = self.run
        if wall > run.now:
            run.now = wall
        self._confine(self._step, event)
        if run.disabled:
            raise (Bug if run.has_bug else Drift)(run.fault)
        outputs, run.outputs = run.outputs, []
        return outputs

    def query(self, name: str, arguments: bytes) -> bytes | Failure:
        """The packed answer, or how the handler failed. An unknown name raises `NotFound`."""
        return self._aside(lambda handlers: handlers.query(name, arguments))

    def validate(self, name: str, arguments: bytes) -> Failure | None:
        """Why an update is to be rejected, or None. An unknown name raises `NotFound`."""
        return self._aside(lambda handlers: handlers.validate(name, arguments))

    def check_arguments(self) -> None:
        """Raise `Drift` if the run has not started, and could not take its arguments."""
        if self._root is not None:
            return
        self._confine(Machine._unpack_arguments, self)
        self.run.outputs.clear()
        if self.run.disabled:
            raise Drift(self.run.fault)

    def undos_left(self) -> str:
        """Names the undos that would be lost if the run were cut short now, if there are any."""
        return describe_left(self.run.undos)

    def cut_short(self) -> tuple[list[SignalReturned], Closed]:
        """How the run ends if its host stops its cleanup now: the marks, and the close."""
        run, returned = self.run, list[SignalReturned]()
        closed = cut_short(self.undos_left())
        if run.handlers is not None and run.cancelled == "timeout":
            # While undos are left, a redrive would let the handlers go on.
            returned = [] if run.undos else run.handlers.return_signals()
            closed.notes += tuple(run.handlers.describe_unfinished())
        return returned, closed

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

    def limit_outputs(self, most: int) -> None:
        """Stop any later step that gives more, before it fills the memory."""
        self.run.max_outputs = most

    def disown_thread(self) -> None:
        """Disable the run, and let another thread dispose of it while one is stuck inside."""
        self.run.disabled = True
        self._variables = self._variables.copy()  # only one thread at a time can enter them

    def where(self) -> str:
        """The line at which the workflow's main body waits or ended."""
        if (call := self.run.successor) is not None:
            return lines.line(call.file, call.line)
        root = self.run.failed_handler if self.run.failed_handler is not None else self._root
        if root is not None and root._error is not None:
            return lines.of_error(root._error)
        if root is not None and not root.done():
            return lines.of_suspended(root._body)
        return self.definition.line

    def _aside(self, action: Callable[[Handlers], T]) -> T:
        answer: T = self._confine(action, Handlers.of(self._starter))
        if self.run.disabled:
            raise Drift(self.run.fault)
        return answer

    def _confine(self, action: Callable[[Any], Any], argument: object) -> Any:
        hooks = trap.HOOKS
        hidden = None if hooks.is_waiting and "asyncio" not in sys.modules else hooks.arm()
        try:
            return self._variables.run(action, argument)
        except Halt:
            return None
        finally:
            if hooks.is_attached:
                hooks.set_loop(hidden)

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
        elif kind is UndosRedriven:
            if self._closing is not None:
                self._closing.reopen()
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
            elif root._at or run.successor is not None or run.failed_handler is not None:
                if self._closing is None:
                    self._closing = Closing(self._starter, self.definition, root)
                if not self._closing.advance():
                    break
            elif run.handlers is None or not run.handlers.deliver_one():
                break
        if run.handlers is not None:
            run.handlers.end_step()
        if mailbox._changed and not (self._closing and self._closing.is_over):
            mailbox.report()

    def _unpack_arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        parameters = self.definition.parameters
        try:
            args, kwargs = deliver(self.run, 0, parameters, self._arguments, "an argument")
            if self.defaults and self.defaults != parameters.defaults:
                return parameters.with_defaults(args, kwargs, self.defaults)
            return args, kwargs
        except BadValue as error:
            self.run.halt(f"the stored arguments no longer fit {self.where()}: {error}")

    def _start(self) -> None:
        args, kwargs = self._unpack_arguments()
        fn, context = self.definition.fn, Context(self._starter)
        if self.definition.is_suspendable:
            body = fn(context, *args, **kwargs)
        else:
            body = call_plain(lambda: fn(context, *args, **kwargs))
        self._root = Branch(self._starter, "its start", body, None)

    def _doom_latecomers(self) -> None:
        tasks, self.run.latecomers = self.run.latecomers, []
        for task in tasks:
            task._doom(self.run.cancelled)
