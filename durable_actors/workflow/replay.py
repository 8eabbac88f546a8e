"""Runs a machine over a history and checks that the code still does what it did."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any, NoReturn

from durable_actors.model import events
from durable_actors.model.events import Closed, Command, Entry, Input, Output, UpdateCompleted
from durable_actors.model.limits import printable
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.run import Past
from durable_actors.workflow.steps import Step, Steps

_ADVICE = (
    "Restore the code that this instance began with. If the code has not changed, it is not "
    "deterministic: take time and chance from ctx, and loop over sorted(a_set), never a set"
)

_VERBS: dict[type, str] = {
    events.ActivityScheduled: "calls activity",
    events.ChildScheduled: "starts child",
    events.TimerStarted: "sleeps",
    events.ReceiveStarted: "waits for signal",
    events.SignalSent: "sends signal",
    events.ActorsCalled: "calls on actors for",
    events.WorkflowTold: "tells workflow",
    events.ValueRecorded: "records a value",
    events.CancelCall: "cancels the call",
    events.SignalTaken: "takes signal",
    events.SignalSetAside: "sets aside signal",
    events.WaitStarted: "waits for a condition",
    events.WaitEnded: "finds true the condition",
    UpdateCompleted: "completes update",
}


def _learn(past: Past, step: Step) -> None:
    """Add the decisions of the step that is about to be replayed."""
    past.version, past.wanted = step.version, None
    if past.values:
        past.values.clear()
    if past.delivered:
        past.delivered.clear()
    for event in step.events:
        kind = type(event)
        if kind is events.ValueRecorded:
            past.values[event.call] = event
        elif kind is events.SignalSetAside:
            past.set_aside[event.signal] = event
        elif kind is events.Delivered:
            past.delivered[event.key] = event
        elif kind is events.SignalWanted:
            past.wanted = event
        elif kind is events.PatchMarked:
            past.markers[event.name] = event
        elif kind is events.Matched:
            past.matches.setdefault(event.stored, deque()).append(event.is_same)


def replay(
    machine: Machine,
    history: Iterable[Entry],
    apply: Callable[[Input, float], list[Output]] | None = None,
    compare_result: bool = False,
) -> None:
    """Bring a new machine up to date, or raise `Drift`. Held inputs are left to the host.

    `apply` stands in for `machine.step`, for a host that wants to watch each step. With
    `compare_result`, a run that has closed must also end with the same value.
    """
    for _ in replaying(machine, Steps(history), apply, compare_result):
        pass


def replaying(
    machine: Machine,
    steps: Iterable[Step],
    apply: Callable[[Input, float], list[Output]] | None = None,
    compare_result: bool = False,
) -> Iterator[None]:
    """`replay`, with a pause after each step."""
    apply, past = apply or machine.step, Past()
    machine.follow(past)
    for step in steps:
        _learn(past, step)
        outputs = apply(step.event, step.wall)
        if outputs != step.events:
            for ours, recorded in _pairs(outputs, step.events):
                if difference := _compare(machine, ours, recorded, compare_result):
                    _drift(machine, f"{difference}. {_ADVICE}")
        yield
    for name, marker in past.markers.items():
        if not marker.is_deprecated and not machine.has_patch(name):
            _drift(
                machine,
                f"the history has the patch {name!r} from {marker.line}, and the code no longer "
                "names it there. Restore it, or put ctx.deprecate_patch in its place",
            )
    machine.follow(None)


def _drift(machine: Machine, reason: str) -> NoReturn:
    machine.retire()
    raise Drift(printable(reason))


def _pairs(
    issued: list[Any], recorded: list[Any]
) -> Iterator[tuple[Command | None, Command | None]]:
    is_imposed = any(type(each) is Closed and each.is_imposed for each in recorded)
    ignored = Closed if is_imposed else None
    kinds = events.COMMANDS - {ignored}
    return zip_longest(
        *([each for each in side if type(each) in kinds] for side in (issued, recorded))
    )


def _compare(
    machine: Machine, ours: Command | None, recorded: Command | None, compare_result: bool
) -> str | None:
    if recorded is None:
        return f"the code now {_describe(machine, ours)}, and the history does not"
    was = _describe(machine, recorded)
    if ours is None:
        return f"the history {was}, and the code, now at {machine.where()}, does not"
    if _identity(ours) != _identity(recorded):
        return f"the code now {_describe(machine, ours)}, where the history {was}"
    if isinstance(recorded, events.Opening) and (other := machine.difference(recorded)):
        return f"the code now {_describe(machine, ours)} with {other}"
    if isinstance(ours, UpdateCompleted) and isinstance(recorded, UpdateCompleted):
        return _compare_update(machine, ours, recorded) if machine.rules > 1 else None
    if compare_result and isinstance(ours, Closed) and isinstance(recorded, Closed):
        is_same = machine.is_same_value(ours, recorded.value)
        return (
            None
            if is_same
            else f"the code now {_describe(machine, ours)} with another value than it did"
        )
    return None


def _compare_update(
    machine: Machine, ours: UpdateCompleted, recorded: UpdateCompleted
) -> str | None:
    """Its caller has acted on the recorded answer, so the state behind that must not change."""
    update = f"update {ours.name!r} at {ours.line}"
    if ours.failure is not None and recorded.failure is None:
        return f"{update} now raises {ours.failure}, and in the history it succeeded"
    if ours.failure is None and recorded.failure is not None:
        return f"{update} now succeeds, and in the history it failed"
    if ours.failure or machine.is_same_value(ours, recorded.value):
        return None
    return f"{update} now gives another result than it did"


def _identity(command: Command) -> tuple[object, ...]:
    fields = ("call", "name", "signal", "key", "ending")
    return type(command), *(getattr(command, field, None) for field in fields)


def _describe(machine: Machine, command: Command | None) -> str:
    assert command is not None
    if isinstance(command, Closed):
        ending = f"raises {command.failure}" if command.failure else f"ends ({command.ending})"
        return f"{ending} at {machine.where()}"
    name = f" {command.name!r}" if hasattr(command, "name") else ""
    return f"{_VERBS[type(command)]}{name} at {command.line}"
