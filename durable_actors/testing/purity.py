"""Finds a query or validator that changes its workflow, which no replay would repeat.

A run is replayed twice: once alone, and once with the test's queries and validators put in where
they ran. All that the workflow then does or shows must be the same, and so must the last answer.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

from durable_actors.model import events
from durable_actors.model.errors import BadValue, NotFound
from durable_actors.model.failures.failure import Failure
from durable_actors.model.requests import AskQuery, AskUpdate
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.replay import replay


class Asked(NamedTuple):
    request: AskQuery | AskUpdate
    #: How many entries the run's history had then.
    entries: int

    def __str__(self) -> str:
        kind = "query" if isinstance(self.request, AskQuery) else "the validator of update"
        return f"{kind} {self.request.name!r}"


def culprit(
    build: Callable[[], Machine], history: list[events.Entry], asked: Sequence[Asked]
) -> Asked | None:
    """The first of these that changes what the run does afterwards, if any does."""

    def trace(count: int) -> list[object]:
        return _trace(build(), history, asked[:count], asked[-1])

    alone = trace(0)
    # What differs from one replay to the next is no fault of a query.
    if trace(len(asked)) == alone or trace(0) != alone:
        return None
    harmless, harmful = 0, len(asked)
    while harmful - harmless > 1:
        middle = (harmless + harmful) // 2
        harmless, harmful = (middle, harmful) if trace(middle) == alone else (harmless, middle)
    return asked[harmless]


def _trace(
    machine: Machine, history: list[events.Entry], asked: Sequence[Asked], last: Asked
) -> list[object]:
    steps_before = [0, *accumulate(map(_steps_in, history))]
    due = defaultdict(list)
    for each in asked:
        due[steps_before[each.entries]].append(each)
    seen: list[object] = []

    def step(event: events.Input, wall: float) -> list[events.Output]:
        seen.append(outputs := machine.step(event, wall))
        for each in due[len(seen)]:
            _ask(machine, each)
        return outputs

    try:
        replay(machine, history, step)
        seen.append(_ask(machine, last))
    except Drift as drift:
        seen.append(str(drift))
    finally:
        machine.dispose()
    return seen


def _steps_in(entry: events.Entry) -> int:
    kinds = [type(event) for event in entry.events]
    inputs = sum(kind in events.INPUTS for kind in kinds)
    return inputs + kinds.count(events.Released) - kinds.count(events.Held)


def _ask(machine: Machine, asked: Asked) -> object:
    request = asked.request
    ask = machine.query if isinstance(request, AskQuery) else machine.validate
    with contextlib.suppress(NotFound, BadValue):
        answer = ask(request.name, request.arguments)
        return answer.type if isinstance(answer, Failure) else answer
    return None
