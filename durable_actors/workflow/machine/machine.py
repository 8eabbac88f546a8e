"""The replay machine: one input in, commands out.

A step applies one input, which may settle a task, and then runs the branches that can
move, first in, first out, until all are blocked. The machine cannot tell a live step from
a replayed one except through `Run.past`, and it knows nothing of how inputs were batched.

A step either gives all its commands or raises `Drift`. After that the machine is dead:
its host keeps the input, and tries again with a new machine.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from contextvars import Context as Variables
from functools import partial
from typing import Any, TypeVar, cast

from durable_actors.model import events
from durable_actors.model.errors import BadValue
from durable_actors.model.events import Closed, Created, Input, Output, SignalReturned
from durable_actors.model.failures.failure import JUDGE, Failure
from durable_actors.model.limits import printable
from durable_actors.model.options import Options
from durable_actors.model.values import Parameters, Shape, same
from durable_actors.workflow import lines
from durable_actors.workflow.actors.classes import ActorType
from durable_actors.workflow.actors.drafts import Draft
from durable_actors.workflow.actors.tables import NoRows, Rows
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine import asyncio_trap, conditions
from durable_actors.workflow.machine.branches import Branch, Starter, call_plain
from durable_actors.workflow.machine.closing import Closing, cut_short
from durable_actors.workflow.machine.context import Context
from durable_actors.workflow.machine.delivery import deliver
from durable_actors.workflow.machine.handlers import Handlers
from durable_actors.workflow.machine.registrations import Registrations
from durable_actors.workflow.machine.tasks import Run, Task
from durable_actors.workflow.machine.undos import describe_left
from durable_actors.workflow.machine.waits import awaited_by, is_raced
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import CURRENT, Halt, Past

A = TypeVar("A")
T = TypeVar("T")

_ANSWERS = events.CallCompleted, events.TimerFired, events.CallFailed, events.CallCancelled

#: What a step counts for besides its values.
_STEP_BYTES = 32
#: What a machine refers to and shares with others.
SHARED = (Registry, ActorType, Definition, Shape, Parameters)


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
        "_expected",
        "_registered",
        "_root",
        "_run",
        "_starter",
        "_variables",
        "bytes_seen",
        "bytes_sent",
        "defaults",
        "definition",
    )

    def __init__(
        self,
        registry: Registry,
        instance_id: str,
        created: Created,
        max_value_size: int,
        rows: Rows | None = None,
    ) -> None:
        """An async method reads its actor's tables from `rows`."""
        actor = created.actor
        definition = registry.workflow(created.workflow, created.version, actor is not None)
        if definition is None and actor is not None:
            raise Drift(f"method {created.workflow!r} is not registered; put it back until it ends")
        if definition is None:
            raise Drift(registry.missing_workflow(created.workflow, created.version))
        self.definition = definition
        self._run = Run(
            instance_id,
            created.run_id,
            created.rules,
            created.options.is_undo,
            definition.fail_on,
            max_value_size,
            created.salt,
        )
        self._run.heritage = created.lineage or b""
        if created.options.waits_for or created.options.retry:
            self.heed(created.options)
        #: The packed size of all that its code has been given or has sent, and so may have kept.
        self.bytes_seen = len(created.arguments)
        #: The size of the arguments of the last step's calls.
        self.bytes_sent = 0
        self._registered = Registrations()
        if actor is not None:
            known, rows = registry.actors[actor.actor], rows or NoRows(max_value_size)
            self._registered.draft, self._run.dropped = Draft(known, actor, rows, self._run), []
        self._arguments, self.defaults = created.arguments, created.defaults
        self._expected = created.expected
        self._starter = Starter(self._run, registry, definition, created.last_signal)
        self._root: Branch | None = None
        self._closing: Closing | None = None
        # Each run has its own context variables, so none leak between instances.
        self._variables = _BLANK.copy()
        self._variables.run(CURRENT.set, self._run)

    def heed(self, options: Options) -> None:
        """For a host that learns the run's options only after it has made the machine."""
        if self._run.rules > 1:
            self._run.waits_for = options.waits_for or ("children" if options.retry else None)

    def step(self, event: Input, wall: float) -> list[Output]:
        run = self._run
        if wall > run.now:
            run.now = wall
        self._confine(self._step, event)
        if run.disabled:
            raise (Bug if run.has_bug else Drift)(run.fault)
        outputs, run.outputs = run.outputs, []
        self.bytes_seen += len(getattr(event, "value", b"")) + run.bytes_sent + _STEP_BYTES
        self.bytes_sent, run.bytes_sent = run.bytes_sent, 0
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
        self._run.outputs.clear()
        if self._run.disabled:
            raise Drift(self._run.fault)

    def awaited(self, has_waiter: bool) -> dict[int, list[int]]:
        """The calls that each goal waits for; see `waits.py`. The run's end counts if asked for."""
        run = self._run
        locks = run.locks.items()
        found = {call: awaited_by([branch]) for call, branch in locks if not is_raced(branch)}
        if has_waiter:
            found[0] = awaited_by(self._closing.awaited() if self._closing else [self._root])
        return {goal: calls for goal, calls in found.items() if calls}

    @property
    def has_undos(self) -> bool:
        """Whether it has any, and has yet to be told to stop."""
        return bool(self._registered.undos) and not self._run.cancelled

    def undos_left(self) -> str:
        """Names the undos that would be lost if the run were cut short now, if there are any."""
        return describe_left(self._registered.undos)

    def cut_short(self) -> tuple[list[SignalReturned], Closed]:
        """How the run ends if its host stops its cleanup now: the marks, and the close."""
        handlers, returned = self._registered.handlers, list[SignalReturned]()
        closed = cut_short(self.undos_left())
        if handlers is not None and self._run.cancelled == "timeout":
            # While undos are left, a redrive would let the handlers go on.
            returned = [] if self._registered.undos else handlers.return_signals()
            closed.notes += tuple(handlers.describe_unfinished())
        return returned, closed

    @property
    def wanted(self) -> events.SignalWanted | None:
        """What the host must read from the backlog before it gives any other input."""
        return self._starter.mailbox.wanted or self._starter.mailbox.put_off

    @property
    def is_closing(self) -> bool:
        """The workflow has ended, and the run only waits for handlers, cleanup or undos."""
        return self._closing is not None

    def dispose(self) -> None:
        """Unwind what is suspended. `finally` blocks run, so this is workflow code too."""
        self._run.disabled = True
        for task in list(self._run.live):
            self._confine(type(task)._dispose, task)
        self._let_go()

    def _let_go(self) -> None:
        """The run's parts refer to each other, so its values would wait for a full collection."""
        run, registered = self._run, self._registered
        for task in (*run.live, *run.pending.values()):
            task._waiters.clear()
        for held in (run.live, run.pending, run.ready, run.unseen, registered.undos):
            held.clear()
        run.branch = run.successor = None
        self._starter.mailbox.forget()
        if registered.handlers is not None:
            registered.handlers.forget()

    def retire(self) -> bool:
        """Disable the run. Returns whether anything is suspended that `dispose` must unwind."""
        run = self._run
        run.disabled, run.uncommitted = True, None
        if not run.live:
            run.branch = None  # the last cycle, so that it is freed without the collector
        return bool(run.live)

    def limit_outputs(self, most: int) -> None:
        """Stop any later step that gives more, before it fills the memory."""
        self._run.max_outputs = most

    def share_commit(self, uncommitted: Callable[[], Sequence[events.Event]]) -> None:
        """Promise that each later step is committed with the events that `uncommitted` gives."""
        self._run.uncommitted = uncommitted

    def disown_thread(self) -> None:
        """Disable the run, and let another thread dispose of it while one is stuck inside."""
        self._run.disabled = True
        self._variables = self._variables.copy()  # only one thread at a time can enter them

    def where(self) -> str:
        """The line at which the workflow's main body waits or ended."""
        if (call := self._run.successor) is not None:
            return lines.line(call.file, call.line)
        root = self._root
        if self._run.handler_error is not None:
            return lines.of_error(self._run.handler_error)
        if root is not None and root._error is not None:
            return lines.of_error(root._error)
        if root is not None and not root.done():
            return lines.of_suspended(root._body)
        return self.definition.line

    # For whoever replays a history.

    @property
    def rules(self) -> int:
        """The version under which the run began."""
        return self._run.rules

    @property
    def is_replaying(self) -> bool:
        return self._run.past is not None

    @property
    def misses_decision(self) -> bool:
        """The step has drifted only because it needs a decision that the past does not hold."""
        return self._run.misses_decision

    def follow(self, past: Past | None) -> None:
        """Have later steps take their decisions from `past`, or with None make their own."""
        self._run.past = past

    def recall(self, forms: Iterable[events.Recalled]) -> None:
        self._run.recalled = {each.key: each.value for each in forms}

    def undone(self) -> list[events.Recalled]:
        """What the step that has met a bug had validated, unless that was a replay."""
        return [] if self.is_replaying else events.recalled(self._run.outputs)

    def begin_rehearsal(self) -> None:
        """Have later steps run nothing that could have an effect."""
        self._run.is_rehearsal = True

    def waits_for(self, call: int) -> bool:
        """Whether anything in the run is waiting for a call now."""
        operation = self._run.pending.get(call)
        return operation is not None and bool(operation._waiters)

    def has_signal_handler(self, name: str) -> bool:
        handlers = self._registered.handlers
        return handlers is not None and handlers.takes_signal(name)

    def has_patch(self, name: str) -> bool:
        return self._run.patches.get(name, False)

    def difference(self, recorded: events.Opening) -> str | None:
        """How the call just made differs from the recorded one, whose options it takes over."""
        task = self._run.pending.get(recorded.call)
        return None if task is None else task._difference(recorded)

    def is_same_value(self, ours: events.UpdateCompleted | Closed, recorded: bytes) -> bool:
        """Whether an update or the run has ended with the recorded value."""
        if isinstance(ours, events.UpdateCompleted):
            return self._handlers().is_same_result(ours.name, ours.value, recorded)
        if ours.ending == "continued" and (call := self._run.successor) is not None:
            return call.definition.parameters.same(ours.value, recorded)
        return same(self.definition.result, ours.value, recorded)

    def _handlers(self) -> Handlers:
        return self._registered.need_handlers(self._starter)

    def _aside(self, action: Callable[[Handlers], T]) -> T:
        answer = self._confine(action, self._handlers())
        if self._run.disabled:
            raise Drift(self._run.fault)
        return cast(T, answer)

    def _confine(self, action: Callable[[A], T], argument: A) -> T | None:
        """Run workflow code with its own context variables and no event loop. None if it halts."""
        hooks = asyncio_trap.HOOKS
        hidden = None if hooks.is_waiting and "asyncio" not in sys.modules else hooks.arm()
        try:
            return self._variables.run(action, argument)
        except Halt:
            return None
        finally:
            if hooks.is_attached:
                hooks.set_loop(hidden)

    def _step(self, event: Input) -> None:
        run, registered = self._run, self._registered
        if isinstance(event, _ANSWERS):
            if (task := run.pending.pop(event.call, None)) is not None and not task._at:
                task._on_input(event)
        elif isinstance(event, events.Started):
            self._start()
        elif isinstance(event, events.SignalReceived):
            self._starter.mailbox.add(event.name, event.value, event.expected, event.key)
        elif isinstance(event, events.SignalQueued):
            self._starter.mailbox.add(event.name, None)
        elif isinstance(event, events.SignalRead):
            self._starter.mailbox.load(event)
        elif isinstance(event, events.CancelRequested):
            run.cancel(event.cause)
        elif isinstance(event, events.UpdateAccepted):
            self._handlers().start_update(event)
            self.bytes_seen += len(event.arguments)
        elif self._closing is not None:  # what is left is a redrive of the undos
            self._closing.reopen()
        ready, mailbox, root = run.ready, self._starter.mailbox, self._root
        while root is not None:
            is_ending = root._at or run.successor is not None or run.handler_error is not None
            if is_ending and self._closing is None:
                mailbox.is_sealed = run.step_rules > 1
            if is_ending and mailbox.handlers:
                mailbox.handlers = {}
            if mailbox._deferred or mailbox.gives_way:
                mailbox.flush()
            if mailbox.wanted:
                break
            if ready:
                ready.popleft()._resume()
                if run.latecomers:
                    self._doom_latecomers()
            elif registered.conditions and conditions.wake_one(run, registered.conditions):
                continue
            elif is_ending:
                if self._closing is None:
                    self._closing = Closing(self._starter, registered, self.definition, root)
                has_more = self._closing.advance()
                if mailbox.is_sealed and not self._closing.is_over:  # cleanup may need a signal
                    mailbox.is_sealed, mailbox.only_for = False, self._closing.awaited_handlers()
                    mailbox.flush()
                elif not has_more:
                    break
            elif registered.handlers is None or not registered.handlers.deliver_one():
                break
        if run.failed_records:
            self._check_records(run.failed_records)
        if run.dropped:
            self._check_dropped()
        if registered.handlers is not None:
            registered.handlers.end_step()
        if mailbox._changed and not (self._closing and self._closing.is_over):
            mailbox.report()

    def _check_records(self, failed: dict[Task[Any], bool]) -> None:
        """Once this step is stored, no fix could have a function of `ctx.record` run again."""
        run = self._run
        run.failed_records = None
        for task, is_gathered in failed.items():
            if is_gathered and task in run.unseen and task._error is not None:
                run.check_for_bug(task._error, task._line)

    def _check_dropped(self) -> None:
        """A method that is failing anyway may well leave calls behind."""
        error, closing = self._run.dropped_call(), self._closing
        is_failing = self._run.cancelled or (closing and closing.closed.ending != "completed")
        if error is not None and not is_failing:
            self._run.has_bug = True
            self._run.halt(f"the method has a bug: {error}. Fix the code and the actor carries on")

    def _unpack_arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        parameters = self.definition.parameters
        try:
            is_own = self._expected not in (b"", parameters.digest)
            was_expected = (lambda _: True) if is_own else None
            args, kwargs = deliver(
                self._run, 0, parameters, self._arguments, "an argument", is_own, was_expected
            )
            if self.defaults and self.defaults != parameters.defaults:
                return parameters.with_defaults(args, kwargs, self.defaults)
            return args, kwargs
        except BadValue as error:
            self._run.halt(f"the stored arguments no longer fit {self.where()}: {error}")

    def _start(self) -> None:
        args, kwargs = self._unpack_arguments()
        fn, context = self.definition.fn, Context(self._starter, self._registered)
        if (draft := self._registered.draft) is not None:
            fn = partial(fn, draft.actor)
        if self.definition.is_suspendable:
            body = fn(context, *args, **kwargs)
        else:
            body = call_plain(lambda: fn(context, *args, **kwargs))
        self._root = Branch(self._starter, "its start", body, None)
        if self._run.cancelled:
            self._root._begin_cancelled(self._run.cancelled)

    def _doom_latecomers(self) -> None:
        tasks, self._run.latecomers = self._run.latecomers, []
        assert self._run.cancelled is not None
        for task in tasks:
            task._doom(self._run.cancelled)
