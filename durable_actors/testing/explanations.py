"""What the test kit tells of instances and actors when something has gone wrong."""

from __future__ import annotations

import reprlib
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice

from durable_actors.client.instances import Instances
from durable_actors.model.actor_requests import DescribeActor
from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.actors.info import ActorInfo
from durable_actors.model.events import ActorsCalled, ChildScheduled
from durable_actors.model.info import HistoryEvent, Wait
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe
from durable_actors.runtime.visibility.actors import describe as describe_actor

MAX_WAITS = 10
MAX_INSTANCES = 20
MAX_EVENTS = 200

_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80


def waits(services: Services, subjects: Iterable[int | Address]) -> str:
    """What these instances and actors wait for, and what those do that they wait for."""
    return "; ".join(islice(_waits(services, subjects, set()), MAX_WAITS))


def _waits(
    services: Services, subjects: Iterable[int | Address], seen: set[int | Address]
) -> Iterator[str]:
    for subject in subjects:
        if subject not in seen:
            seen.add(subject)
            further: list[int | Address] = []
            if isinstance(subject, int):
                yield from _of_instance(services, subject, further)
            else:
                yield _of_actor(services, subject, further)
            yield from _waits(services, further, seen)


def _of_instance(services: Services, number: int, further: list[int | Address]) -> Iterator[str]:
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
            further.append(child)
        elif isinstance(command, ActorsCalled):
            further += ((call.actor, call.id) for call in command.calls)


def _of_actor(services: Services, address: Address, further: list[int | Address]) -> str:
    if (stored := services.actors.get(address)) is None:
        return f"{actor_label(address)} does not exist"
    record = stored.record
    further += filter(None, (record.running, record.holder.number if record.holder else None))
    return _summary(describe_actor(services.tables, DescribeActor(*address), services.batch.now))


def _summary(info: ActorInfo) -> str:
    facts = [f"is blocked: {info.reason}"] if info.reason else []
    if info.running:
        facts.append(f"runs {info.running!r}")
    if info.locked_by:
        facts.append(f"is locked by instance {info.locked_by!r}")
    facts = facts or ["is idle"]
    if info.inbox:
        facts.append(f"has {info.inbox:,} in its inbox")
    if info.delayed:
        facts.append(f"has {info.delayed:,} delayed")
    if info.alarms:
        facts.append(f"has the alarms {_brief.repr(list(info.alarms))}")
    if info.failed:
        first = info.failed[0]
        facts.append(f"has {info.failed_count:,} failed ({first.method!r} raised {first.failure})")
    return f"{actor_label((info.actor, info.id))} {', '.join(facts)}"


def _wait(services: Services, wait: Wait) -> str:
    what = f"{wait.kind} {wait.name!r}"
    if wait.kind in ("actor", "lock"):
        what = {"lock": "a lock", "atomic": "an atomic"}.get(wait.name, f"method {wait.name!r}")
    text = what + (f" at {wait.line}" if wait.line else "")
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


def actors(engine: Instances) -> Iterator[str]:
    """The lines that show the first actors of each class."""
    for name, counts in engine.status().actors.items():
        for info in islice(engine.actors(name), MAX_INSTANCES):
            yield f"The {_summary(info)}:"
            yield from (f"  {field} = {_brief.repr(value)}" for field, value in info.state.items())
            yield from (f"  {table} has {count:,} rows" for table, count in info.rows.items())
        if counts.count > MAX_INSTANCES:
            yield f"({counts.count - MAX_INSTANCES:,} more actors of {name})"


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
