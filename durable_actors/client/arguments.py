"""Checks the arguments of operations and builds their requests, also for the dashboard."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, NamedTuple, cast

from durable_actors.model import ids, labels, requests
from durable_actors.model.errors import (
    BY_NAME,
    BadValue,
    Blocked,
    Refused,
    WorkflowCancelled,
    WorkflowTerminated,
)
from durable_actors.model.events import SignalReceived
from durable_actors.model.failures.failure import WorkflowFailed
from durable_actors.model.info import Status
from durable_actors.model.limits import check_name, optional_seconds, storable
from durable_actors.model.options import choice
from durable_actors.model.requests import NewInstance, Outcome, Rejection
from durable_actors.model.values import ANY
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.machine import discard
from durable_actors.workflow.names import Signal
from durable_actors.workflow.namesakes import home_of
from durable_actors.workflow.registry import Registry

Calls = Iterable[Call[Any]] | Mapping[str, Call[Any]]
Statuses = Status | str | Iterable[Status | str] | None
Tags = Mapping[str, labels.Tag | None]
SignalAndValue = tuple[Signal[Any] | str, Any]


class Target(NamedTuple):
    """The instance that a handle stands for."""

    id: str
    ref: requests.Ref
    #: What it was started with, if this client started it.
    definition: Definition | None = None


def accepted(answer: Any) -> Any:
    """The answer itself, unless it is a rejection, whose error is raised."""
    if type(answer) is Rejection:
        raise BY_NAME.get(answer.error, Refused)(answer.message)
    return answer


def ticket() -> bytes:
    """An id for a request that waits, by which the client can withdraw it."""
    return os.urandom(12)


class Starting:
    """A request to start instances, and the targets that its answer makes."""

    def __init__(
        self,
        calls: list[tuple[str | None, Call[Any]]],
        if_exists: str = "same",
        delay: object = None,
        signal: SignalAndValue | None = None,
        tags: Tags | None = None,
        memo: Mapping[str, object] | None = None,
        paused: bool = False,
        signal_key: str | None = None,
    ) -> None:
        # If a check below fails, the calls must not also warn that they were never awaited.
        discard([call for _, call in calls])
        self._definitions = [workflow_of(call) for _, call in calls]
        self.request = requests.Start(
            [
                NewInstance(_id(given), call.name, call.arguments, call.definition.version)
                for given, call in calls
            ],
            cast(Any, choice(if_exists, "if_exists", ("same", "fail", "attach", "replace"))),
            optional_seconds(delay, "the delay") or 0.0,
            paused=bool(paused),
        )
        if tags or memo:
            self.request.tags = labels.check_tags(tags or {})
            self.request.memo = labels.pack_memo(memo or {})
        if signal is not None:
            if not isinstance(signal, tuple) or len(signal) != 2:
                raise BadValue("signal= takes a pair: the signal and its value")
            self.request.signal = pack_signal(*signal)
        if signal_key is not None:
            if signal is None:
                raise BadValue("signal_key= is the key of the signal in signal=, and there is none")
            self.request.signal_key = check_name(signal_key, "the signal's key")

    def checked(self, registry: Registry) -> requests.Start:
        # Each workflow is checked once, and only its last call says where it is defined.
        for definition, new in dict(
            zip(self._definitions, self.request.instances, strict=True)
        ).items():
            check_registered(definition, registry)
            new.home = home_of(definition)
        return self.request

    @classmethod
    def many(cls, calls: Calls) -> Starting:
        if isinstance(calls, Call):
            calls.used = True
            raise TypeError("start_many takes a list of calls, or {id: call}; use start for one")
        if isinstance(calls, Mapping):
            discard(list(calls.values()))
            return cls([(check_name(key, "the id"), call) for key, call in calls.items()])
        return cls([(None, call) for call in calls])

    def targets(self, refs: list[requests.Ref]) -> Iterator[Target]:
        names = (new.id for new in self.request.instances)
        return map(Target, names, refs, self._definitions)


def workflow_of(call: object) -> Definition:
    if isinstance(call, Definition):
        raise TypeError(f"{call} must be called with its arguments, as in start({call.name}(...))")
    if not isinstance(call, Call):
        raise TypeError(f"only a call of a @workflow can be started, not a {type(call).__name__}")
    call.used = True
    if call.definition.kind == "method":
        raise TypeError(f"{call.definition} cannot be started; pass its call to ask or tell")
    if call.definition.kind != "workflow":
        raise TypeError(f"{call.definition} cannot be started; await it in a workflow")
    return call.definition


def check_registered(called: Definition, registry: Registry) -> None:
    """Refuse a call for which another function of the same name would run."""
    if clash := registry.clash(called, registry.workflow(called.name, called.version)):
        raise Refused(clash)


def _id(given: str | None) -> str:
    if given is None:
        return ids.new_id(time.time(), int.from_bytes(os.urandom(10)))
    return check_name(given, "the id")


def lookup(instance_id: str) -> requests.Lookup:
    return requests.Lookup(check_name(instance_id, "the id"))


def pack_signal(signal: Signal[Any] | str, value: object) -> SignalReceived:
    signal = Signal.of(signal)
    return SignalReceived(signal.name, signal.shape.pack(value, f"the value of {signal}"))


def send(
    target: Target, signal: Signal[Any] | str, value: object, key: str | None
) -> requests.Send:
    checked = None if key is None else check_name(key, "the signal's key")
    return requests.Send(target.ref, pack_signal(signal, value), checked)


def send_many(
    target: Target, signal: Signal[Any] | str, values: Iterable[object], key: str | None
) -> requests.SendMany:
    signal = Signal.of(signal)
    if isinstance(values, str | bytes | bytearray | Mapping) or not isinstance(values, Iterable):
        given = type(values).__name__
        raise BadValue(f"send_many takes a list of values, and got {given}; to send one, use send")
    checked = None if key is None else check_name(key, "the signals' key")
    packed = [signal.shape.pack(each, f"value {n} of {signal}") for n, each in enumerate(values)]
    return requests.SendMany(target.ref, signal.name, packed, checked)


def terminate(target: Target, reason: str) -> requests.Terminate:
    text = storable(str(reason))
    return requests.Terminate(target.ref, text[: requests.MAX_REASON])


def drain_workers(worker_id: str | None, build: str | None) -> requests.DrainWorkers:
    if (worker_id is None) == (build is None):
        raise BadValue("give either a worker's id or a build label to drain")
    name = check_name(build if worker_id is None else worker_id, "the worker or build to drain")
    return requests.DrainWorkers(*((None, name) if worker_id is None else (name, None)))


def list_instances(
    status: Statuses,
    workflow: Definition | str | None,
    tags: Tags | None,
    since: datetime | None,
    until: datetime | None,
) -> requests.ListInstances:
    request = requests.ListInstances(tags=labels.check_tags(tags or {}))
    if None in request.tags.values():
        raise BadValue("instances cannot be found by a tag that they lack")
    request.since = None if since is None else wall(since, "since")
    request.until = None if until is None else wall(until, "until")
    if status is not None:
        words = [status] if isinstance(status, str) else status
        choices = tuple(known.value for known in Status)
        request.statuses = [Status(choice(word, "the status", choices)) for word in words]
    if workflow is not None:
        name = workflow.name if isinstance(workflow, Definition) else workflow
        request.workflow = check_name(name, "the workflow's name")
    return request


def purge_matching(
    matching: requests.ListInstances,
    closed_by: datetime | None,
    closed_since: datetime | None,
    is_all: bool,
) -> requests.PurgeMatching:
    for moment, what in ((closed_by, "closed_by"), (closed_since, "closed_since")):
        if moment is not None:
            wall(moment, what)
    request = requests.PurgeMatching(matching, closed_by, closed_since)
    if request == requests.PurgeMatching(requests.ListInstances()) and is_all is not True:
        raise Refused("with no filter, purge would delete every closed instance; pass all=True")
    return request


def wall(moment: datetime, what: str) -> float:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        raise BadValue(f"{what} must be a datetime with a time zone")
    return moment.timestamp()


def result_of(
    target: Target, outcome: Outcome | None, registry: Registry, waited: float | None
) -> Any:
    if outcome is None:
        raise TimeoutError(f"the engine told nothing of instance {target.id!r} in {waited:g} s")
    if outcome.status is Status.COMPLETED:
        definition = target.definition
        ran = (outcome.workflow, outcome.version)
        if definition is None or (definition.name, definition.version) != ran:
            known = registry.workflow(*ran)
            definition = known or (definition if definition and definition.name == ran[0] else None)
        return (ANY if definition is None else definition.result).unpack(
            outcome.value, "the result"
        )
    subject = f"instance {target.id!r}"
    if outcome.failure is not None:
        error = WorkflowFailed(subject, outcome.failure, outcome.attempts)
        if undos := outcome.reason.removeprefix(str(outcome.failure)).removeprefix("; "):
            error.add_note(undos)
        raise error
    why = f": {outcome.reason}" if outcome.reason else ""
    if outcome.status is Status.BLOCKED:
        raise Blocked(f"{subject} is blocked: {outcome.reason}")
    if outcome.status is Status.CANCELLED:
        raise WorkflowCancelled(f"{subject} was cancelled{why}")
    if outcome.status is Status.TERMINATED:
        raise WorkflowTerminated(f"{subject} was terminated{why}")
    raise TimeoutError(f"{subject} is still {outcome.status} after {waited or 0:g} s")
