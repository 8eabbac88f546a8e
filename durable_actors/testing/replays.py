"""Replays histories: an exported one against new code, and live ones against their own."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from durable_actors.model.actors.changes import Changes, RowChanges
from durable_actors.model.errors import BadValue, Blocked, CodecFailed
from durable_actors.model.events import Closed, Created, Entry, Input, Output
from durable_actors.model.exports import Export
from durable_actors.model.info import Status
from durable_actors.model.payloads import encoding
from durable_actors.model.requests import AskQuery, AskUpdate
from durable_actors.model.values import same
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.testing import purity
from durable_actors.testing.errors import Nondeterministic
from durable_actors.workflow import replay as replaying
from durable_actors.workflow.actors.classes import ActorType
from durable_actors.workflow.machine import Drift, Machine
from durable_actors.workflow.registry import Registry

#: An instance is replayed after each of this many steps, and then whenever their count doubles.
EVERY_UNTIL = 100
#: The limit that the exporting engine had is not known, and its values have passed it.
_ANY_SIZE = 2**62
_UNTOUCHED = RowChanges(0, {})


def replay(
    exported: bytes | str | os.PathLike[str], code: Iterable[object], compare_result: bool = False
) -> None:
    """Raise `Blocked`, with the reason and line, unless `code` can continue this history.

    `exported` is what `handle.export()` returned, its text, or the path of a file that holds it.
    No activity runs. With `compare_result`, a closed run must also return what it did.
    """
    if isinstance(exported, os.PathLike) or (isinstance(exported, str) and not _is_json(exported)):
        exported = Path(exported).read_bytes()
    if not isinstance(exported, bytes | str):
        kind = type(exported).__name__
        raise BadValue(f"replay takes what handle.export() returns, or a path, not a {kind}")
    export = Export.decode(exported)
    registry = Registry(code)
    build = partial(Machine, registry, export.id, max_value_size=_ANY_SIZE)
    if reason := _drift(build, registry, export.entries, compare_result):
        raise Blocked(f"instance {export.id!r} would be blocked: {reason}")


def _is_json(text: str) -> bool:
    return text.lstrip()[:1] in ("{", "[", "")


def _drift(
    build: Callable[[Created], Machine],
    registry: Registry,
    history: list[Entry],
    compare_result: bool,
) -> str | None:
    created, machine = history[0].events[0], None
    assert isinstance(created, Created)
    changes: list[Changes] = []

    def step(event: Input, wall: float) -> list[Output]:
        assert machine is not None
        outputs = machine.step(event, wall)
        changes.extend(each.changes for each in outputs if type(each) is Closed and each.changes)
        return outputs

    try:
        machine = build(created)
        replaying.replay(machine, history, step, compare_result)
    except Drift as drift:
        return str(drift)
    finally:
        if machine is not None:
            machine.dispose()
    last = history[-1].events[-1]
    if compare_result and created.actor and changes and isinstance(last, Closed) and last.changes:
        known, began = registry.actors[created.actor.actor], created.actor.state
        ours, recorded = changes[-1], last.changes
        is_same = same(machine.definition.result, ours.result, recorded.result)
        if what := next(
            _differences(known, began, ours, recorded), "" if is_same else "its result"
        ):
            return f"the method at {machine.definition.line} now ends with another value of {what}"
    return None


def _differences(
    known: ActorType, began: dict[str, bytes], ours: Changes, recorded: Changes
) -> Iterator[str]:
    """Names what two replays of an async method would have left differently in its actor."""
    for name, declared in known.fields.items():
        before = began.get(name, declared.default)
        if not same(declared.shape, *(each.state.get(name, before) for each in (ours, recorded))):
            yield declared.label
    for name, table in known.tables.items():
        a, b = ((each.tables or {}).get(name, _UNTOUCHED).rows for each in (ours, recorded))
        if a.keys() != b.keys() or not all(same(table.values, a[k] or b"", b[k] or b"") for k in a):
            yield table.label
    alarms = (
        {name: alarm and alarm.call.name for name, alarm in (each.alarms or {}).items()}
        for each in (ours, recorded)
    )
    if next(alarms) != next(alarms):
        yield "its alarms"


@dataclass
class _Progress:
    run: int = 1
    #: How many entries that run has, or None once the instance is closed.
    entries: int | None = 0
    steps: int = 0
    next_check: int = 1
    has_drifted: bool = False
    #: The queries and validators that each run has answered, and whether there is a new one.
    asked: dict[int, list[purity.Asked]] = field(default_factory=dict)
    is_asked: bool = False


class Checker:
    """Replays instances as they go, so that a test finds what otherwise only a restart would."""

    def __init__(self) -> None:
        self._progress: dict[int, _Progress] = {}
        self._found: list[str] = []

    def on_asked(self, request: AskQuery | AskUpdate) -> None:
        """Hear of a request before the engine does."""
        progress = self._progress.get(request.number)
        if progress is not None and progress.entries:
            asked = progress.asked.setdefault(progress.run, [])
            asked.append(purity.Asked(request, progress.entries))
            progress.is_asked = len(asked) <= EVERY_UNTIL or len(asked).bit_count() == 1

    def check(self, instance: Instance) -> bool:
        """Look at an instance after a commit. Returns whether its history grew."""
        record, run_state = instance.record, instance.run_state
        progress = self._progress.setdefault(instance.number, _Progress())
        entries = None if run_state is None else run_state.entries
        is_asked, progress.is_asked = progress.is_asked, False
        if instance.state is State.PURGED:
            return False
        if record.method is not None and run_state is None:
            return False  # its rows may have changed since `check_ended_method` looked at it
        if (progress.run, progress.entries) == (record.run, entries):
            if is_asked and record.status is not Status.BLOCKED:
                self._look_at(instance, [record.run])
            return False
        runs = list(range(max(progress.run, record.oldest_run), record.run))
        progress.run, progress.entries = record.run, entries
        progress.steps += 1
        is_due = progress.steps >= progress.next_check
        if is_due:
            progress.next_check += 1 if progress.steps < EVERY_UNTIL else progress.steps
        if (is_due or run_state is None) and record.status is not Status.BLOCKED:
            runs.append(record.run)
        self._look_at(instance, runs)
        return True

    def check_ended_method(self, cache: Cache, number: int) -> None:
        instance = cache.get(Instance, number)
        assert instance is not None
        record, progress = instance.record, self._progress.setdefault(number, _Progress())
        runs = list(range(max(progress.run, record.oldest_run), record.run + 1))
        progress.run, progress.entries = record.run, None
        self._look_at(instance, runs)

    def _look_at(self, instance: Instance, runs: list[int]) -> None:
        progress = self._progress[instance.number]
        for run in runs:
            progress.has_drifted = progress.has_drifted or self._has_drifted(instance, run)

    def raise_findings(self) -> None:
        if self._found:
            found, self._found = self._found, []
            raise Nondeterministic(found[0])

    def _has_drifted(self, instance: Instance, run: int) -> bool:
        services = instance.services
        history = list(services.tables.history(instance.number, run))
        last = history[-1].events[-1]
        if isinstance(last, Closed) and last.is_imposed:
            return False  # it may have been blocked, by code that was changed on purpose
        if services.settings.codec is not None:
            try:
                history = encoding.fetched(services.settings.codec, history)
            except CodecFailed:
                return False  # what cannot be read says nothing of the code
        build = partial(services.new_machine, instance.record)
        if asked := self._progress[instance.number].asked.get(run):
            created = history[0].events[0]
            assert isinstance(created, Created)
            if (found := purity.culprit(partial(build, created), history, asked)) is not None:
                self._found.append(
                    f"{found} of {instance} changes the workflow's state, which a replay would not "
                    "repeat. Have it only read, and make changes in a signal or update handler"
                )
                return True
        if reason := _drift(build, services.registry, history, compare_result=True):
            # The code cannot have changed, so the machine's advice on that would mislead.
            fact = reason.partition(". Restore ")[0]
            self._found.append(
                f"{instance} is not deterministic: on replay, {fact}. Use ctx.now(), ctx.random, "
                "ctx.uuid() or ctx.record, and keep no state outside the workflow"
            )
        return reason is not None
