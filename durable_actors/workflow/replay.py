"""Runs a machine over a history and checks that the code still does what it did."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import Any

from durable_actors.model import events
from durable_actors.model.events import Entry, Input, Output
from durable_actors.model.limits import printable
from durable_actors.workflow.machine import Drift, Machine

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
    events.ValueRecorded: "records a value",
    events.CancelCall: "cancels the call",
    events.SignalTaken: "takes signal",
    events.SignalSetAside: "sets aside signal",
}


class _Step:
    """An input and what the history says came of it. It is the machine's `Past` meanwhile."""

    __slots__ = ("commands", "event", "set_aside", "values", "wall")

    def __init__(self, event: Input, wall: float) -> None:
        self.event = event
        self.wall = wall
        self.commands: list[Any] = []
        self.values: dict[int, events.ValueRecorded] = {}
        self.set_aside: dict[int, events.SignalSetAside] = {}

    def add(self, command: Any) -> None:
        self.commands.append(command)
        if type(command) is events.ValueRecorded:
            self.values[command.call] = command
        elif type(command) is events.SignalSetAside:
            self.set_aside[command.signal] = command


def replay(
    machine: Machine,
    history: Iterable[Entry],
    apply: Callable[[Input, float], list[Output]] | None = None,
) -> None:
    """Bring a new machine up to date, or raise `Drift`. Held inputs are left to the host.

    `apply` stands in for `machine.step`, for a host that wants to watch each step.
    """
    apply = apply or machine.step
    for step in _steps(history):
        machine.run.past = step
        outputs = apply(step.event, step.wall)
        if outputs != step.commands:
            issued = (output for output in outputs if type(output) is not events.Listening)
            for ours, recorded in zip_longest(issued, step.commands):
                if difference := _compare(machine, ours, recorded):
                    machine.run.disabled = True
                    raise Drift(printable(f"{difference}. {_ADVICE}"))
    machine.run.past = None


def _steps(history: Iterable[Entry]) -> Iterator[_Step]:
    held: deque[Input] = deque()
    step: _Step | None = None
    event: Any
    for entry in history:
        for event in entry.events:
            kind = type(event)
            if kind in events.INPUTS or kind is events.Released:
                if step is not None:
                    yield step
                step = _Step(held.popleft() if kind is events.Released else event, entry.wall)
            elif step is None or kind is events.Listening:
                continue
            elif kind is events.Held:
                held.append(step.event)
                step = None
            else:
                step.add(event)
    if step is not None:
        yield step


def _compare(machine: Machine, ours: Any, recorded: Any) -> str | None:
    if recorded is None:
        return f"the code now {_describe(machine, ours)}, and the history does not"
    was = _describe(machine, recorded)
    if ours is None:
        return f"the history {was}, and the code, now at {machine.where()}, does not"
    if _identity(ours) != _identity(recorded):
        return f"the code now {_describe(machine, ours)}, where the history {was}"
    if isinstance(ours, events.Opening):
        task = machine.run.pending.get(ours.call)
        if task is not None and not task._agrees(recorded):
            return f"the code now {_describe(machine, ours)} with other arguments than it did"
    return None


def _identity(command: Any) -> tuple[object, ...]:
    fields = ("call", "name", "signal", "ending")
    return type(command), *(getattr(command, field, None) for field in fields)


def _describe(machine: Machine, command: Any) -> str:
    if isinstance(command, events.Closed):
        ending = f"raises {command.failure}" if command.failure else f"ends ({command.ending})"
        return f"{ending} at {machine.where()}"
    name = f" {command.name!r}" if hasattr(command, "name") else ""
    return f"{_VERBS[type(command)]}{name} at {command.line}"
