"""Tries a history on today's code, to see whether it would block, with no effect on anything."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from durable_actors.model.events import Closed, Entry
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.replay import replaying
from durable_actors.workflow.steps import Steps


def rehearse(
    machine: Machine, history: Iterable[Entry], watched: Callable[..., Any], now: float | None
) -> Iterator[None]:
    """Pauses after each step, and raises `Drift` if the instance would block.

    `watched(fn, *arguments)` runs each piece of workflow code. Given `now`, the workflow also
    answers the inputs that are held, until it needs a `ctx.record` function or the backlog.
    """
    machine.begin_rehearsal()
    steps, step = Steps(history), partial(watched, machine.step)
    yield from replaying(machine, steps, step)
    watched(machine.check_arguments)
    for event in steps.held if now is not None else ():
        try:
            if machine.wanted or any(isinstance(output, Closed) for output in step(event, now)):
                return
        except Drift:
            if machine.misses_decision:
                return
            raise
        yield
