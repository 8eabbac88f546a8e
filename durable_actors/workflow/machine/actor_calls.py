"""A run's calls of actors, its tells and its locks."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from durable_actors.model import ids
from durable_actors.model.actors.changes import Address, MethodCall, actor_label
from durable_actors.model.errors import BadValue, NotFound, Refused, TimedOut
from durable_actors.model.events import (
    ActorsCalled,
    CallCompleted,
    CallFailed,
    CancelCall,
    Opening,
    WorkflowTold,
)
from durable_actors.model.failures.failure import ActorFailed
from durable_actors.model.limits import check_size
from durable_actors.workflow import lines
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.calls import Call
from durable_actors.workflow.machine.delivery import deliver
from durable_actors.workflow.machine.operations import Timer, other_arguments, refusal
from durable_actors.workflow.machine.tasks import Operation, Run, SettlingInput, Task
from durable_actors.workflow.registry import Registry

_decode_results = msgspec.msgpack.Decoder(list[bytes]).decode


def method_call(call: Call[Any]) -> MethodCall:
    assert isinstance(call.definition, Method)
    return MethodCall(*call.target, call.definition.attribute, call.arguments)


def registered(registry: Registry, call: Call[Any]) -> Method[..., Any]:
    """The method that would run for a call. Raises `NotFound` or `Refused` if it is not that."""
    known = registry.methods.get(call.definition.name) or registry.method(method_call(call))
    if known is not call.definition and (clash := registry.clash(call.definition, known)):
        raise Refused(clash)
    return known


def check_atomic(method: Method[..., Any]) -> None:
    if method.is_async:
        raise BadValue(f"{method} is async, and atomic takes only def methods; use ctx.lock")


def vet(run: Run, registry: Registry, call: Call[Any]) -> None:
    """Raising here would let a slip in a deployment set off compensation, so it blocks."""
    try:
        if not run.past:
            registered(registry, call)
    except (NotFound, Refused) as error:
        run.halt(f"at {lines.line(call.file, call.line)}, {error}")


class _Counted(Operation):
    """A call whose keys follow from its digest and its occurrence, as an activity's does."""

    __slots__ = ("_command",)
    _command: ActorsCalled | WorkflowTold

    def _count(self, digest: bytes) -> None:
        counts = self._run.occurrences
        counts[digest] = counts.get(digest, 0) + 1
        self._command.digest, self._command.occurrence = digest, counts[digest]

    def _take_over(self, recorded: ActorsCalled | WorkflowTold) -> None:
        self._command, counts = recorded, self._run.occurrences
        counts[recorded.digest] = max(counts.get(recorded.digest, 0), recorded.occurrence)


class ActorCall(_Counted):
    """An ask, a tell, an atomic or a lock."""

    __slots__ = ("_is_undo", "_methods", "_timeout", "_timer")
    _command: ActorsCalled

    def __init__(
        self,
        run: Run,
        line: str,
        kind: Any,
        calls: Sequence[Call[Any]] = (),
        locked: Sequence[Address] = (),
        *,
        timeout: float | None = None,
        delay: float = 0.0,
        is_undo: bool = False,
        earlier: Operation | None = None,
    ) -> None:
        for call in calls:
            check_size(call.arguments, run.max_value_size, f"the call of {call.definition}")
            run.bytes_sent += len(call.arguments)
        super().__init__(run, line, 0 if earlier is None else earlier._call)
        self._is_undo, is_undo = is_undo, kind == "ask" and (is_undo or run.is_undo)
        self._methods = [call.definition for call in calls]
        if isinstance(earlier, ActorCall):
            has_run = isinstance(earlier._error, ActorFailed)
            self._command = msgspec.structs.replace(earlier._command, is_again=has_run)
        else:
            parts = [*map(method_call, calls), *(MethodCall(*each) for each in locked)]
            name = calls[0].name if kind in ("ask", "tell") else kind
            self._command = ActorsCalled(
                self._call, line, name, kind, parts, 0, b"", delay, is_undo
            )
            if calls:
                forms = [
                    (
                        call.name,
                        call.target[1],
                        call.definition.parameters.canonical(call.arguments),
                    )
                    for call in calls
                ]
                self._count(ids.call_digest(kind, msgspec.msgpack.encode(forms)))
        run.outputs.append(self._command)
        self._timeout = timeout
        self._timer = None if timeout is None else Timer(run, line, timeout)
        if self._timer is not None:
            self._timer._waiters.append(self)

    @property
    def _is_request(self) -> bool:
        """Whether it has an effect that is still to come once the engine has taken it."""
        return self._command.kind in ("ask", "atomic")

    def _label(self) -> str:
        command = self._command
        actors = ", ".join(dict.fromkeys(actor_label((c.actor, c.id)) for c in command.calls[:5]))
        if command.kind in ("ask", "tell"):
            return f"method {command.calls[0].method!r} of {actors}"
        return f"the {command.kind} of {actors}"

    def _on_input(self, event: SettlingInput) -> None:
        kind, value = self._command.kind, None
        if isinstance(event, CallFailed):
            failed = ActorFailed(self._label(), event.failure, event.attempts)
            self._run.note_homes(event.failure)
            return self._settle(
                error=self._blamed(refusal(event.failure) if event.refused else failed)
            )
        assert isinstance(event, CallCompleted)
        try:
            if kind == "ask" and not self._is_undo:  # whose result a redrive may no longer have
                value = self._result(-self._call, 0, event.value)
            elif kind == "atomic":
                results = enumerate(_decode_results(event.value))
                value = [self._result(f"\n{self._call} {n}", n, data) for n, data in results]
        except BadValue as error:
            self._halt_on(error)
        self._settle(value)

    def _result(self, key: int | str, index: int, data: bytes) -> Any:
        return deliver(self._run, key, self._methods[index].result, data, "the result")

    def _on_settled(self, settled: Task[Any]) -> None:
        if not self._at and settled._error is None:
            assert self._timer is not None
            self._give_up()
            outcome = "" if self._command.kind == "lock" else ", and may still take effect"
            error = TimedOut(f"{self!r} had no answer in {self._timeout:g} s{outcome}")
            self._settle(error=self._timer._blamed(error))

    def _cancel(self) -> None:
        self._give_up()
        Task._cancel(self)

    def _give_up(self) -> None:
        self._run.outputs.append(CancelCall(self._call, self._line))
        if self._command.kind == "lock":  # nothing more is heard of it
            self._run.pending.pop(self._call, None)

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        super()._settle(value, error, at)
        if self._timer is not None and not self._timer._at:
            self._run.pending.pop(self._timer._call, None)
            self._timer._cancel()

    def _difference(self, recorded: Opening) -> str | None:
        assert isinstance(recorded, ActorsCalled)
        ours = self._command
        if recorded.kind != ours.kind:
            return f"a {ours.kind} in place of its {recorded.kind}"
        if [_head(each) for each in recorded.calls] != [_head(each) for each in ours.calls]:
            return "other actors or methods than it did"
        for method, was, now in zip(self._methods, recorded.calls, ours.calls, strict=False):
            if not method.parameters.same(was.arguments, now.arguments):
                return other_arguments(method.parameters, was.arguments, now.arguments)
        self._take_over(recorded)
        return None


def _head(call: MethodCall) -> tuple[str, str, str]:
    return call.actor, call.id, call.method


class LockBlock:
    """`async with ctx.lock(...)`."""

    def __init__(self, run: Run, request: Callable[[], ActorCall]) -> None:
        self._run, self._request = run, request
        self._task: ActorCall | None = None

    async def __aenter__(self) -> None:
        run = self._run
        run.check()
        if self._task is not None:
            raise Refused("this lock is in use; call ctx.lock for each block")
        task = self._task = self._request()
        try:
            await task
        except BaseException:
            if not task._at and not run.disabled:
                task._cancel()
            self._release()
            raise
        assert run.branch is not None
        run.locks[task._call] = run.branch

    async def __aexit__(self, *error: object) -> None:
        self._release()

    def _release(self) -> None:
        task, self._task = self._task, None
        if task is not None and task._error is None and not self._run.disabled:
            self._run.locks.pop(task._call, None)
            task._give_up()


class TellWorkflow(_Counted):
    __slots__ = ("_definition",)
    _command: WorkflowTold

    def __init__(self, run: Run, line: str, call: Call[Any], delay: float, id: str | None) -> None:
        definition = self._definition = call.definition
        check_size(call.arguments, run.max_value_size, f"the call of {definition}")
        run.bytes_sent += len(call.arguments)
        super().__init__(run, line)
        self._command = WorkflowTold(
            self._call, line, call.name, call.arguments, definition.version, delay, id
        )
        form = definition.parameters.canonical(call.arguments)
        self._count(ids.call_digest(repr(("tell", call.name, id)), form))
        run.outputs.append(self._command)
        run.deal_with(sys.exception())

    def _label(self) -> str:
        return f"the start of {self._definition}"

    def _on_input(self, event: SettlingInput) -> None:
        is_refused = isinstance(event, CallFailed)
        self._settle(error=self._blamed(refusal(event.failure)) if is_refused else None)  # type: ignore[union-attr]

    def _difference(self, recorded: Opening) -> str | None:
        assert isinstance(recorded, WorkflowTold)
        parameters, ours = self._definition.parameters, self._command
        if not parameters.same(recorded.arguments, ours.arguments):
            return other_arguments(parameters, recorded.arguments, ours.arguments)
        self._take_over(recorded)
        return None
