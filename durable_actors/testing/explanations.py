"""What the test kit tells of instances when something has gone wrong."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Iterator
from itertools import islice

from durable_actors.client.instances import Instances
from durable_actors.model.events import ChildScheduled
from durable_actors.model.info import HistoryEvent, Wait
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe

MAX_WAITS = 10
MAX_INSTANCES = 20
MAX_EVENTS = 200

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def waits(services: Services, number: int) -> str:
    """What an instance waits for, and what its children do."""
    return "; ".join(islice(_waits(services, number), MAX_WAITS))


def _waits(services: Services, number: int) -> Iterator[str]:
    tables = services.tables
    record = describe.record_of(tables, number)
    info = describe.describe_stored(
        tables, number, record, services.batch.now, services.transport.is_offered
    )
    subject = f"instance {info.id!r} of {info.workflow}"
    if info.status != "running" or not info.waiting_on:
        yield f"{subject} is {info.status}" + (f": {info.reason}" if info.reason else "")
        return
    for wait in info.waiting_on:
        yield f"{subject} waits for {_wait(services, wait)}"
    run_state = RunState.of(tables.history(number, record.run))
    for command, _ in run_state.open.values():
        if isinstance(command, ChildScheduled) and (child := tables.number_of(command.id)):
            yield from _waits(services, child)


def _wait(services: Services, wait: Wait) -> str:
    text = f"{wait.kind} {wait.name!r}" + (f" at {wait.line}" if wait.line else "")
    if wait.kind == "activity" and wait.name not in services.registry.activities:
        return f"{text}, which is neither in the code nor mocked"
    if wait.last_failure is not None:
        return f"{text}, whose last attempt raised {wait.last_failure}"
    return f"{text} ({wait.detail})" if wait.detail else text


def histories(engine: Instances) -> Iterator[str]:
    """The lines that show the current run of each instance, oldest first."""
    infos = list(engine.instances())[::-1]
    for info in infos[:MAX_INSTANCES]:
        yield f"History of instance {info.id!r} ({info.status}, run {info.run}):"
        events = deque(enumerate(engine.get(info.id).history()), MAX_EVENTS)
        if skipped := events[0][0]:
            yield f"  ({skipped:,} earlier events)"
        yield from (f"  {_event(event)}" for _, event in events)
    if len(infos) > MAX_INSTANCES:
        yield f"({len(infos) - MAX_INSTANCES:,} more instances)"


def _event(event: HistoryEvent) -> str:
    words = [f"{event.time:%Y-%m-%d %H:%M:%S}", f"{event.call or '':>3}", event.kind, event.name]
    if (arguments := event.arguments) is not None:
        keywords = (f"{name}={_brief.repr(value)}" for name, value in arguments[1].items())
        words[-1] += f"({', '.join([*map(_brief.repr, arguments[0]), *keywords])})"
    if event.failure is not None:
        words.append(str(event.failure))
    elif event.packed_value is not None:
        words.append(f"-> {_brief.repr(event.value)}")
    return " ".join(filter(None, [*words, event.detail, event.line]))
