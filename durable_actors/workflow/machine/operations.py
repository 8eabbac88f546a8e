"""Tasks that issue a command and are settled by an input: one small class for each kind."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable
from typing import Any

from durable_actors.model import ids
from durable_actors.model.errors import BY_NAME, BadValue, Refused, WorkflowCancelled
from durable_actors.model.events import (
    ActivityScheduled,
    CallCompleted,
    CallFailed,
    CancelCall,
    ChildScheduled,
    Opening,
    SignalSent,
    TimerStarted,
    ValueRecorded,
)
from durable_actors.model.failures.failure import ActivityFailed, ChildFailed, Failure
from durable_actors.model.limits import check_size
from durable_actors.model.options import Options
from durable_actors.model.values import ANY, Shape, difference, result_shape, same
from durable_actors.workflow import lines
from durable_actors.workflow.bugs import note_recorded
from durable_actors.workflow.calls import Call
from durable_actors.workflow.machine.delivery import Unpacker, deliver
from durable_actors.workflow.machine.tasks import Cause, Operation, Run, SettlingInput, Task
from durable_actors.workflow.names import Signal
from durable_actors.workflow.namesakes import has_body

_RESULT = "the result"


class Invocation(Operation):
    """An activity or a child workflow."""

    __slots__ = (
        "_arguments",
        "_definition",
        "_digest",
        "_is_stopping",
        "_occurrence",
        "_options",
    )

    def __init__(
        self,
        run: Run,
        call: Call[Any],
        options: Options,
        pinned: bool,
        earlier: Invocation | None,
        home: str | None,
    ) -> None:
        definition, arguments = call.definition, call.arguments
        self._definition, self._options = definition, options
        is_activity, digest, count = definition.kind == "activity", b"", 0
        if earlier is not None:  # as recorded, so that the key is the same
            arguments, digest, count = earlier._arguments, earlier._digest, earlier._occurrence
        else:
            if len(arguments) > run.max_value_size:
                check_size(arguments, run.max_value_size, f"the call of {definition}")
            if not is_activity:
                # The id that the parent gave a child tells it from others, as its arguments do.
                name = repr((definition.name, options.id))
                digest = ids.call_digest(name, definition.parameters.canonical(arguments))
            elif run.salt is not None:
                canonical = definition.parameters.canonical(arguments)
                digest = ids.call_digest(definition.name, canonical)
            if run.salt is not None:
                count = run.occurrences[digest] = run.occurrences.get(digest, 0) + 1
                if is_activity and canonical == arguments:
                    digest = b""
        self._arguments: bytes = arguments
        self._digest: bytes = digest
        self._occurrence: int = count
        line = lines.line(call.file, call.line)
        Operation.__init__(self, run, line, 0 if earlier is None else earlier._call)
        #: It has been asked to stop, because the whole run is cancelled.
        self._is_stopping = False
        if is_activity:
            name, is_named = definition.name, definition._fn is None
            scheduled = ActivityScheduled(
                self._call, line, name, arguments, options, None, is_named, home, count, digest
            )
            if digest and not has_body(definition):  # with no digest, it has no objects
                scheduled.is_declared = True
            run.outputs.append(scheduled)
        else:
            command = ChildScheduled(self._call, line, call.name, arguments, "", options, pinned)
            command.version, command.is_again = definition.version, earlier is not None
            self._identify(command)
            run.outputs.append(command)

    def _identify(self, child: ChildScheduled) -> None:
        run, given, count = self._run, self._options.id, self._occurrence
        child.digest = self._digest
        if run.salt is None:
            child.id = given or ids.child_id(run.run_id, self._call)
            child.run_id = ids.run_after(run.run_id, self._call, self._digest)
        else:
            salted = run.salt + self._digest
            child.id = given or ids.child_id(run.run_id, count, salted)
            child.occurrence, child.run_id = count, ids.run_after(run.run_id, count, salted)

    def _label(self) -> str:
        return str(self._definition)

    def _on_input(self, event: SettlingInput) -> None:
        if type(event) is CallCompleted:
            try:
                shape = self._definition.result
                is_own = shape.has_classes and has_body(self._definition)
                value = deliver(self._run, -self._call, shape, event.value, _RESULT, is_own)
            except BadValue as error:
                self._halt_on(error)
            return self._settle(value)
        if isinstance(event, CallFailed) and event.failure.owes_undos:
            self._run.owing_child = self._run.owing_child or repr(self)
        if not isinstance(event, CallFailed) or (
            self._is_stopping and event.failure.type == WorkflowCancelled.__name__
        ):
            Task._cancel(self)
        elif event.refused:
            self._settle(error=self._blamed(refusal(event.failure)))
        else:
            if has_body(self._definition):
                self._run.note_homes(event.failure)
            kind = ActivityFailed if self._definition.kind == "activity" else ChildFailed
            self._settle(error=self._blamed(kind(self._label(), event.failure, event.attempts)))

    def _difference(self, recorded: Opening) -> str | None:
        assert isinstance(recorded, ActivityScheduled | ChildScheduled)
        ours = self._arguments, self._digest, self._occurrence
        parameters = self._definition.parameters
        if not parameters.same(recorded.arguments, self._arguments):
            return other_arguments(parameters, recorded.arguments, self._arguments)
        # The engine goes by these, whatever the code now says.
        self._arguments, self._options = recorded.arguments, recorded.options
        self._digest, self._occurrence = digest, count = recorded.digest, recorded.occurrence
        if count and ours != (recorded.arguments, digest, count):
            # Or a later call with the digest of the recorded one would get the same key.
            counts = self._run.occurrences
            digest = digest or ids.call_digest(recorded.name, recorded.arguments)
            counts[digest] = max(counts.get(digest, 0), count)
        return None

    def _interrupt(self, cause: Cause) -> None:
        # The task stays open: cleanup may await it to learn how the call really ended.
        self._is_stopping = True
        self._run.outputs.append(CancelCall(self._call, self._line, explicit=False))


class Timer(Operation):
    __slots__ = ()

    def __init__(self, run: Run, line: str, seconds: float, wall: bool = False) -> None:
        super().__init__(run, line)
        run.outputs.append(TimerStarted(self._call, line, seconds, wall))


class SendSignal(Operation):
    __slots__ = ("_command", "_signal")

    def __init__(self, run: Run, line: str, target: str, signal: Signal[Any], value: Any) -> None:
        what = f"the value of {signal}"
        data = check_size(signal.shape.pack(value, what), run.max_value_size, what)
        super().__init__(run, line)
        self._signal = signal
        self._command = SignalSent(self._call, line, signal.name, target, data)
        run.outputs.append(self._command)
        run.deal_with(sys.exception())

    def _label(self) -> str:
        return f"the send of {self._signal} to {self._command.target!r}"

    def _on_input(self, event: SettlingInput) -> None:
        error = self._blamed(refusal(event.failure)) if isinstance(event, CallFailed) else None
        self._settle(error=error)

    def _difference(self, recorded: Opening) -> str | None:
        assert isinstance(recorded, SignalSent)
        ours, shape = self._command, self._signal.shape
        is_same = recorded.target == ours.target and same(shape, recorded.value, ours.value)
        return None if is_same else other_arguments(shape, recorded.value, ours.value)


class RecordValue(Operation):
    """The result of a function that runs in place, and never on replay."""

    __slots__ = ()

    def __init__(self, run: Run, line: str, fn: Callable[[], Any]) -> None:
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError("ctx.record takes a plain function, such as time.time, uncalled")
        shape = result_shape(fn)
        super().__init__(run, line)
        del run.pending[self._call]
        if run.past is None and not run.is_rehearsal:
            event = self._evaluate(fn, shape)
        elif run.past is not None and (known := run.past.values.get(self._call)) is not None:
            event = known
        else:
            run.misses_decision = True
            run.halt(f"the code now calls ctx.record at {line}, and the history does not")
        run.outputs.append(event)
        if event.failure:
            error = ActivityFailed(repr(self), event.failure)
            run.note_homes(event.failure)
            note_recorded(error, run.fail_on, run.outputs if run.past is None else None)
            self._settle(error=error)
            if run.past is None:
                run.failed_records = run.failed_records or {}
                run.failed_records[self] = False
        else:
            try:
                self._settle(deliver(run, -self._call, shape, event.value, _RESULT))
            except BadValue as unfit:
                self._halt_on(unfit)

    def _evaluate(self, fn: Callable[[], Any], shape: Shape) -> ValueRecorded:
        run, what = self._run, f"the result of {self!r}"
        try:
            packed = run.host("a function given to ctx.record", lambda: shape.pack(fn(), what))
            value = check_size(packed, run.max_value_size, what)
        except Exception as error:
            return ValueRecorded(self._call, self._line, ANY.pack(None), Failure.of(error))
        return ValueRecorded(self._call, self._line, value)

    def _label(self) -> str:
        return "ctx.record"


def other_arguments(unpacker: Unpacker, recorded: bytes, ours: bytes) -> str:
    try:
        path = difference(unpacker.unpack(recorded), unpacker.unpack(ours))
    except BadValue as error:
        return f"other arguments than it did ({error})"
    return "other arguments than it did" + (f" (the field {path[1:]!r} differs)" if path else "")


def refusal(failure: Failure) -> Exception:
    return BY_NAME.get(failure.type, Refused)(failure.message)
