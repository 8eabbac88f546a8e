"""Running a failed instance again from its failed call.

A redrive is a new run with the old run's id, so keys and child ids stay the same. Its history is
a copy of the old one up to the failure. The inputs that came from there on, less the failures, are
held in it, so today's code answers them afresh. The calls that failed are then simply open again.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.errors import Refused
from durable_actors.model.events import Closed, Entry
from durable_actors.model.info import Status
from durable_actors.model.requests import Redrive
from durable_actors.model.values import ANY
from durable_actors.runtime import activities, calls, lifecycle, signals, views
from durable_actors.runtime.catalog import Catalog
from durable_actors.runtime.instance import Instance
from durable_actors.runtime.ledger import Ledger
from durable_actors.runtime.mail import Deliver, Rejoin, Settle
from durable_actors.runtime.records import Link, Record
from durable_actors.workflow.steps import Step, Steps

_OUTWARD = (events.ActivityScheduled, events.ChildScheduled, events.SignalSent)


class _Plan(NamedTuple):
    opening: Entry
    kept: list[Step]
    held: list[events.Input]
    failed: frozenset[int]


def on_redrive(instance: Instance, request: Redrive) -> None:
    catalog, record = instance.turn.catalog, instance.record
    if record.status is not Status.FAILED:
        raise Refused(f"{instance} is {record.status}; only a failed one can be redriven")
    if record.parent is not None and _has_taken(catalog, record.parent):
        raise Refused(f"the parent of {instance} has taken its failure; redrive the parent")
    _carry_out(instance, _plan(catalog, instance.number, record))


def _has_taken(catalog: Catalog[Any], parent: Link) -> bool:
    return any(
        isinstance(event, events.CallFailed) and event.call == parent.call
        for entry in catalog.history(parent.number, parent.run)
        for event in entry.events
    )


def _plan(catalog: Catalog[Any], number: int, record: Record) -> _Plan:
    """Raises `Refused` unless the instance, and each child that failed it, can be redriven."""
    subject = f"instance {record.id!r} cannot be redriven"
    if record.busy:
        raise Refused(f"{subject} while its abandoned activities run")
    history = list(catalog.history(number, record.run))
    reading = Steps(history)
    steps, closed = list(reading), history[-1].events[-1]
    assert isinstance(closed, Closed)
    failed = frozenset(closed.failed_calls)
    blamed = (index for index, step in enumerate(steps) if _is_failure(step.event, failed))
    cut = next(blamed, max(len(steps) - 1, 0))
    for step in steps[cut:]:
        for command in step.events:
            if isinstance(command, _OUTWARD):
                raise Refused(f"{subject}: {command.name!r} at {command.line} followed the failure")
    for command in _commands(steps[:cut]):
        if isinstance(command, events.ChildScheduled) and command.call in failed:
            child = catalog.number_of(command.id)
            known = None if child is None else catalog.record(child)
            if child and known and known.status is Status.FAILED and _is_child(known, number):
                _plan(catalog, child, known)
    opened = {
        command.call for command in _commands(steps[:cut]) if isinstance(command, events.Opening)
    }
    held: list[events.Input] = [
        event
        for event in [*(step.event for step in steps[cut:]), *reading.held]
        if not _is_failure(event, failed)
        and not isinstance(event, events.CallCancelled)
        and (not hasattr(event, "call") or event.call in opened)
    ]
    return _Plan(history[0], steps[:cut], held, failed)


def _commands(steps: list[Step]) -> Iterator[Any]:
    return (event for step in steps for event in step.events)


def _is_failure(event: events.Input, failed: frozenset[int]) -> bool:
    if isinstance(event, events.CancelRequested):
        return event.cause == "timeout"
    return isinstance(event, events.CallFailed | events.TimerFired) and event.call in failed


def _is_child(record: Record, parent: int) -> bool:
    return record.parent is not None and record.parent.number == parent


def _carry_out(instance: Instance, plan: _Plan) -> None:
    turn, record, number = instance.turn, instance.record, instance.number
    created = plan.opening.events[0]
    assert isinstance(created, events.Created)
    if record.run == 1:
        turn.catalog.put_origin(number, turn.catalog.origin(number))
    record.run += 1
    entries = [replace(plan.opening, events=[replace(created, deadline=None)])]
    entries += (
        Entry(events.VERSION, step.wall, step.elapsed, [step.event, *step.events])
        for step in plan.kept
    )
    for index, entry in enumerate(entries):
        turn.catalog.append(number, record.run, index, entry)
    ledger = instance.ledger = Ledger.of(entries)
    record.status, record.closed, record.reason = Status.RUNNING, None, ""
    record.unread, record.set_aside, instance.is_dirty = {}, {}, True
    instance.write(events.Redriven(tuple(sorted(plan.failed))))
    for event in plan.held:
        instance.write(event)
        instance.write(events.Held())
    lifecycle.arm(instance, ledger)
    calls.restore(instance, ledger)
    activities.restore(instance, views.jobs_of(turn.catalog, number, record, ledger))
    for call, (command, _) in ledger.open.items():
        link = Link(number, record.run, call)
        if isinstance(command, events.ChildScheduled):
            turn.post(Rejoin(link, record.id, command, is_redriven=call in plan.failed))
        elif isinstance(command, events.SignalSent) and call in plan.failed:
            turn.post(Deliver(link, command.target, signals.signal_of(command)))
        elif isinstance(command, events.SignalSent):  # it went out when the run closed
            turn.post(Settle(number, record.run, events.CallCompleted(call, ANY.pack(None))))


def on_rejoin(instance: Instance, letter: Rejoin) -> None:
    """Become the child of the parent's new run."""
    turn, record = instance.turn, instance.record
    record.parent, instance.is_dirty = letter.parent, True
    if instance.ledger is not None:
        return
    if letter.is_redriven and record.status is Status.FAILED:
        try:
            return _carry_out(instance, _plan(turn.catalog, instance.number, record))
        except Refused as refusal:
            return signals.refuse(turn, letter.parent, refusal)
    closing = turn.catalog.closing(instance.number, record.run)
    assert closing is not None
    lifecycle.tell_parent(instance, closing[0])
