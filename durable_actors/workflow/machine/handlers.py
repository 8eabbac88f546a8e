"""Handlers of signals, queries and updates.

Signal and update handlers run as branches. A handler gets a signal only when every other branch
is blocked, so signals that had queued up are seen one by one, just as if each came alone.
Queries and validators run in place, and must leave the run as they found it. Each starts with a
copy of the context variables as they were when it was registered.

A run that fails cuts its signal handlers short. Such a signal is returned to the unread ones, if
the run has had no effect outside itself since it was taken. An effect of any branch counts, since
the handler may have left its work to another, and to handle the signal again would repeat that.
An activity is no effect if the failure withdraws it before its host has even committed the call.
"""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import Context
from functools import partial
from typing import Any, NamedTuple

from durable_actors.model import events, ids
from durable_actors.model.errors import BadValue, NotFound, Refused, TaskCancelled
from durable_actors.model.events import Delivered, Noted, UpdateAccepted, UpdateCompleted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size, printable
from durable_actors.model.values import Parameters, Shape, Walk, result_shape, same
from durable_actors.workflow.bugs import failed_calls
from durable_actors.workflow.machine.branches import Branch, Starter, call_plain
from durable_actors.workflow.machine.combinators import discard
from durable_actors.workflow.machine.delivery import deliver, validated
from durable_actors.workflow.machine.handover import Handover
from durable_actors.workflow.machine.lineage import mark_of
from durable_actors.workflow.names import QueryOrUpdate, Signal

_NOTHING = b"", b""
_EFFECTS = frozenset(
    {
        events.ActivityScheduled,
        events.ChildScheduled,
        events.SignalSent,
        events.ActorsCalled,
        events.WorkflowTold,
        events.ValueRecorded,
        events.Published,
        events.UpdateCompleted,
    }
)


class _SignalHandler(NamedTuple):
    fn: Callable[..., Any]
    line: str
    signal: Signal[Any]
    shape: Shape
    takes_value: bool
    variables: Context | None


class _RequestHandler(NamedTuple):
    fn: Callable[..., Any]
    line: str
    name: QueryOrUpdate[Any]
    parameters: Parameters
    result: Shape
    validate: Callable[..., object] | None
    variables: Context | None


class _HandlerBranch(Branch):
    _reports_failure = False

    def __init__(
        self,
        handlers: Handlers,
        handler: _SignalHandler | _RequestHandler,
        arguments: Sequence[Any],
        mark: int,
        on_end: Callable[[Branch], None],
    ) -> None:
        handlers.run.branch = None  # it inherits no shield from whatever ran last
        body = call_plain(partial(handler.fn, *arguments))
        super().__init__(handlers.starter, handler.line, body, handlers.variables_for(handler))
        self._origin, self._lineage.taken = self, mark
        self._on_end = on_end
        self._running = handlers.running
        self._running.add(self)
        if handlers.handover is not None:  # a `finally` block has put the run's end off
            handlers.handover.watch()

    def _label(self) -> str:
        return "the handler"

    def _end(self, value: Any, error: BaseException | None) -> None:
        self._running.discard(self)
        super()._end(value, error)
        if self._at:
            self._on_end(self)


class Handlers:
    def __init__(self, starter: Starter) -> None:
        self.starter = starter
        self.run = starter.run
        self.running: set[_HandlerBranch] = set()
        self.handover: Handover | None = None
        #: By number, the names of the signals whose handlers have not come to their own end.
        self._unfinished: dict[int, str] = {}
        #: Those of them that have had no effect, as far as the step's first `_watched` outputs go.
        self._returnable: dict[int, events.SignalReturned] = {}
        self._watched = 0
        #: Those whose only effects are activities, each with the position of the first.
        self._unless_sent: dict[int, tuple[events.SignalReturned, int]] = {}
        #: The plain arguments of the update that is about to be accepted, and their validated form.
        self._validated = _NOTHING
        self._signals: dict[str, _SignalHandler] = {}
        self._requests: dict[str, dict[str, _RequestHandler]] = {"query": {}, "update": {}}

    def on_signal(self, signal: Signal[Any], fn: Callable[..., Any], line: str) -> None:
        parameters = Parameters(_callable(fn, signal), signal.name)
        first = next(iter(parameters.signature.parameters), None)
        shape = signal.shape
        if signal.type is Any and first is not None:
            shape = parameters.shape(first)
        self._signals[signal.name] = _SignalHandler(
            fn, line, signal, shape, first is not None, self.run.copy_variables()
        )
        self.starter.mailbox.handlers = self._signals

    def on_request(
        self,
        name: QueryOrUpdate[Any],
        fn: Callable[..., Any],
        line: str,
        validate: Callable[..., object] | None = None,
    ) -> None:
        in_place = fn if name.kind == "query" else validate
        if in_place is not None and _can_suspend(_callable(in_place, name)):
            raise TypeError(f"queries and validators cannot await, so {name} needs a plain `def`")
        result = result_shape(_callable(fn, name), flow=True) if name.type is Any else name.shape
        parameters = name.parameters or Parameters(fn, name.name)
        variables = self.run.copy_variables()
        handler = _RequestHandler(fn, line, name, parameters, result, validate, variables)
        self._requests[name.kind][name.name] = handler

    def forget(self) -> None:
        self._signals.clear()
        self.running.clear()
        self.handover = None
        self._requests = {kind: {} for kind in self._requests}

    def has_others(self) -> bool:
        """Whether a handler is running, besides the branch that asks."""
        return self.run.step_rules > 1 and any(each is not self.run.branch for each in self.running)

    def hand_over(self, handover: Handover) -> None:
        """A handler's call replaces an earlier one, which lacks what that handler has done."""
        run = self.run
        if run.successor is None or (run.step_rules > 1 and run.branch in self.running):
            self.handover = handover
            if self.has_others():
                handover.watch()

    def takes_signal(self, name: str) -> bool:
        return name in self._signals

    def variables_for(self, handler: _SignalHandler | _RequestHandler) -> Context | None:
        return None if handler.variables is None else handler.variables.run(self.run.copy_variables)

    def is_same_result(self, name: str, one: bytes, other: bytes) -> bool:
        return same(self._requests["update"][name].result, one, other)

    def _watch(self) -> None:
        """Take note of the effects that this step has had so far."""
        outputs = self.run.outputs
        for output in outputs[self._watched :] if self._returnable or self._unless_sent else ():
            if isinstance(output, events.ActivityScheduled) and (
                output.options.on_parent_close != "abandon"
            ):
                for number, mark in self._returnable.items():
                    self._unless_sent[number] = mark, output.call
                self._returnable.clear()
            elif _is_effect(output):
                self.note_effect()
        self._watched = len(outputs)

    def end_step(self) -> None:
        self._watch()
        self._watched = 0

    def note_effect(self) -> None:
        self._returnable.clear()
        self._unless_sent.clear()

    def _unsent(self) -> set[int]:
        """The activities that no worker can have had. If one is among them, so are later ones."""
        if (uncommitted := self.run.uncommitted) is None:
            return set()
        recent = (*uncommitted(), *self.run.outputs)
        return {each.call for each in recent if isinstance(each, events.ActivityScheduled)}

    def return_signals(self) -> list[events.SignalReturned]:
        """Marks for the signals that can be handled again. No handler may run after this."""
        self._watch()
        unsent = self._unsent()
        returned = [mark for mark, call in self._unless_sent.values() if call in unsent]
        returned += self._returnable.values()
        self.note_effect()
        for mark in returned:
            del self._unfinished[mark.signal]
        return returned

    def describe_unfinished(self) -> list[str]:
        """Notes on the signals that stay taken, although their handlers did not finish."""
        return [
            printable(f"the failure cut short the handling of {count:,} of signal {name!r}")
            for name, count in sorted(Counter(self._unfinished.values()).items())
        ]

    def deliver_one(self) -> bool:
        """Start the handler of the oldest signal that has one, if there is such a signal."""
        mailbox = self.starter.mailbox
        name = mailbox.oldest(self._signals)
        if name is None:
            return False
        handler, returned = self._signals[name], mailbox.return_of(name)
        for value, mark in mailbox.take(handler.signal, handler.shape, 0, handler.line):
            arguments = [value] if handler.takes_value else []
            self._watch()
            self._unfinished[returned.signal], self._returnable[returned.signal] = name, returned
            on_end = partial(self._on_signal_handled, name, returned.signal, self.run.calls)
            _HandlerBranch(self, handler, arguments, mark, on_end)
        return True

    def _on_signal_handled(self, name: str, number: int, calls: int, branch: Branch) -> None:
        """A signal's handler has ended. `calls` is how many the run had made before it began."""
        run, error = self.run, branch._error
        is_cancelled = isinstance(error, TaskCancelled)
        if is_cancelled and run.cancelled:
            return
        # The failure of an earlier call, which the handler has only waited for, cuts it short too.
        blamed = () if error is None or run.rules == 1 else failed_calls(error)
        if not blamed or blamed[-1] > calls:
            del self._unfinished[number]
            self._returnable.pop(number, None)
            self._unless_sent.pop(number, None)
        if error is None or (is_cancelled and run.rules == 1):
            return
        if run.rules > 1 and run.handler_error is None and not run.is_failing:
            run.handler_error = error
        else:
            news = f"the handler of signal {name!r} at {branch._line} raised {Failure.of(error)}"
            run.outputs.append(Noted(printable(news), f"the handler of signal {name!r} raised"))

    def start_update(self, event: UpdateAccepted) -> None:
        run = self.run
        try:
            handler = self._find("update", event.name)
            data, (given, packed) = event.arguments, self._validated
            self._validated = _NOTHING
            if run.past is None and given == data:
                run.outputs.append(Delivered(event.key, data := packed))
            arguments, _ = deliver(run, event.key, handler.parameters, data, "an argument")
        except (NotFound, BadValue) as error:
            run.halt(f"an update that was accepted no longer fits the code: {error}")

        def on_end(branch: Branch) -> None:
            value, error = branch._value, branch._error
            if isinstance(error, TaskCancelled) and (run.is_failing or run.cancelled == "timeout"):
                return  # the run is on its way out, and its close answers the caller
            done = UpdateCompleted(event.key, event.name, handler.line)
            try:
                if error is None:
                    done.value = self._pack(handler, value)
            except BadValue as unfit:
                run.check_for_bug(unfit, handler.line)
                error = unfit
            done.failure = None if error is None else Failure.of(error)
            run.outputs.append(done)

        key = ids.of_key(event.key) if event.is_kept else 0
        mark = mark_of(event.name, event.arguments, key, run.occurrences)
        _HandlerBranch(self, handler, arguments, mark, on_end)

    def query(self, name: str, data: bytes) -> bytes | Failure:
        """The packed answer, or how the query failed. Raises if it cannot even be asked."""
        handler = self._find("query", name)
        arguments, _ = handler.parameters.unpack(data, walk=Walk(is_first=True))
        try:
            answer = self._aside("a query", handler, partial(handler.fn, *arguments))
            discard(answer, depth=0)
            return self._pack(handler, answer)
        except BaseException as error:
            return Failure.of(error)

    def validate(self, name: str, data: bytes) -> Failure | None:
        """Why an update is rejected, or None. Raises if it cannot even be asked."""
        handler = self._find("update", name)
        walk = Walk(is_first=True)
        arguments, _ = unpacked = handler.parameters.unpack(data, walk=walk)
        if walk.has_validated and not walk.stripped:
            packed = validated(handler.parameters, data, unpacked, self.run.max_value_size)
            self._validated = (data, packed) if packed else _NOTHING
        if handler.validate is None:
            return None
        try:
            if self._aside("a validator", handler, partial(handler.validate, *arguments)) is False:
                raise Refused("its validator returned False")
        except BaseException as error:
            return Failure.of(error)
        return None

    def _aside(self, guest: str, handler: _RequestHandler, fn: Callable[[], object]) -> object:
        random, variables = self.run.random, self.variables_for(handler)
        state = random.getstate() if random else None  # the code may have kept `ctx.random`
        try:
            return self.run.host(guest, fn if variables is None else partial(variables.run, fn))
        finally:
            if random and state:
                random.setstate(state)

    def _find(self, kind: str, name: str) -> _RequestHandler:
        known = self._requests[kind]
        if name not in known:
            names = ", ".join(map(repr, sorted(known))) or "none so far"
            subject = f"instance {self.run.instance_id!r}"
            raise NotFound(f"{subject} has no {kind} {name!r}; it has {names}")
        return known[name]

    def _pack(self, handler: _RequestHandler, value: object) -> bytes:
        what = f"the result of {handler.name}"
        return check_size(handler.result.pack(value, what), self.run.max_value_size, what)


def _is_effect(output: events.Output) -> bool:
    """A receive that takes a signal counts, since a second handling could not take it again."""
    return type(output) in _EFFECTS or (isinstance(output, events.SignalTaken) and output.call > 0)


def _can_suspend(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.isgeneratorfunction(fn)


def _callable(fn: Any, name: object) -> Any:
    if not callable(fn):
        discard(fn)
        raise TypeError(f"the handler of {name} must be a function, not {type(fn).__name__}")
    return fn
