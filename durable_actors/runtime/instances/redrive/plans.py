"""Decides from a closed run's history what a redrive keeps and repeats, or why it is refused."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import takewhile
from typing import Any, NamedTuple, TypeGuard

from durable_actors.model import events, labels
from durable_actors.model.errors import Refused, StoreDamaged, WorkflowCancelled
from durable_actors.model.events import Closed
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.values import ANY
from durable_actors.runtime.instances import starts
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables import repeats
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef, Record
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.steps import Step, Steps

_OUTWARD = (
    events.ActivityScheduled,
    events.ChildScheduled,
    events.SignalSent,
    events.ActorsCalled,
    events.WorkflowTold,
)
_NOT_REPEATABLE = (
    events.Published,
    events.SignalReceived,
    events.SignalQueued,
    events.UpdateAccepted,
)
REDRIVEN_WITH_PARENT = (Status.FAILED, Status.CANCELLED)


class RedrivePlan(NamedTuple):
    #: All steps of the run, as `_outline` gives them. The first `kept` are copied.
    steps: list[Step]
    kept: int
    held: list[events.Input]
    failed: frozenset[int]
    #: Calls that the workflow had cancelled before the failure.
    stopped: frozenset[int]
    #: The ids of the children that failed it.
    failed_children: tuple[str, ...] = ()
    #: And of those that the failure cancelled.
    cancelled_children: tuple[str, ...] = ()
    #: Signals that the steps from the failure on have taken out of the backlog.
    put_back: tuple[events.SignalRead, ...] = ()
    #: The failed calls that the engine had refused, so that nothing of them has run.
    refused: frozenset[int] = frozenset()


def _outline(
    tables: Tables[Any], number: int, run: int
) -> tuple[list[Step], list[events.Input], Closed]:
    """A closed run's steps without their large values, the inputs that it still held, and its end.

    Values that are stored as their differences may take far more memory than the store has room.
    """
    steps, reading = [], Steps(tables.history(number, run))
    for step in reading:
        step.event, *step.events = map(repeats.without_value, (step.event, *step.events))
        steps.append(step)
    if (closing := tables.closing(number, run)) is None:
        raise StoreDamaged("the end of a history is missing from the store")
    return steps, list(reading.held), closing[0]


def has_done_nothing(tables: Tables[Any], number: int, record: Record) -> bool:
    """Whether no attempt had a signal or update, and its only calls were activities that failed."""
    if record.oldest_run > 1:
        return False
    for run in range(1, record.run + 1):
        steps, waiting, closed = _outline(tables, number, run)
        for event in (*(step.event for step in steps), *waiting, *_commands(steps)):
            if isinstance(event, events.ActivityScheduled) and event.call in closed.failed_calls:
                continue
            if isinstance(event, _OUTWARD + _NOT_REPEATABLE):
                return False
    return True


def has_taken(tables: Tables[Any], parent: CallRef) -> bool:
    return any(
        isinstance(event, events.CallFailed) and event.call == parent.call
        for entry in tables.history(parent.number, parent.run)
        for event in entry.events
    )


def plan_undos(tables: Tables[Any], instance: Instance) -> RedrivePlan | None:
    """None unless the instance has closed with undos that failed or were cut short."""
    steps, waiting, closed = _outline(tables, instance.number, instance.record.run)
    undos: dict[int, bool] = {}  # by call: whether it has failed
    owed: dict[int, object] = {}  # by call: the commands of those that have not succeeded
    is_undoing = False
    for event in (each for step in steps for each in (step.event, *step.events)):
        is_undoing |= isinstance(event, events.Undoing)
        if is_undoing and isinstance(event, _OUTWARD):
            undos[event.call], owed[event.call] = False, event
        elif isinstance(event, events.CallCompleted):
            owed.pop(event.call, None)
        elif isinstance(event, events.CallFailed) and event.call in undos:
            undos[event.call] = True
    # A close of format 1 does not say so itself.
    if not (closed.has_undos_left or any(undos.values())):
        return None
    _check_idle(instance.record)
    # With an undo that was cut short, there may be more that never began.
    if owed and all(undos[call] for call in owed):
        _check_any_can_run(tables, instance, list(owed.values()))
    opened = {each.call: each for each in _commands(steps) if isinstance(each, events.Opening)}
    abandoned = {
        call
        for call, command in opened.items()
        if call not in undos
        and isinstance(command, events.ActivityScheduled | events.ChildScheduled)
        and command.options.on_parent_close == "abandon"
    }
    held = [*waiting, events.UndosRedriven()]
    return RedrivePlan(steps, len(steps), held, frozenset(), _stopped(steps, opened) | abandoned)


def _check_any_can_run(tables: Tables[Any], instance: Instance, undos: list[object]) -> None:
    """Raises `Refused` if all of these undos are children that would only fail as they did."""
    refusals = []
    for undo in undos:
        if not isinstance(undo, events.ChildScheduled):
            return
        try:
            if (number := tables.number_of(undo.id)) is None:
                raise starts.purged_child(undo)
            record = describe.record_of(tables, number)
            if _is_child(record, instance.number) and has_gone_wrong(record):
                plan_undo_child(tables, number, record)
            return
        except Refused as refusal:
            refusals.append(f"{undo.name!r} at {undo.line}, as {refusal}")
    raise Refused(
        f"no undo of {instance} can be made again: not {refusals[0]}. "
        "Finish what is owed in another way, and then purge the instance"
    )


def has_gone_wrong(record: Record) -> bool:
    return not record.status.is_open and record.status is not Status.COMPLETED


def plan_undo_child(tables: Tables[Any], number: int, record: Record) -> RedrivePlan:
    """An undo is redriven only for its effect, so it is `Refused` if it would have none."""
    if record.status not in REDRIVEN_WITH_PARENT:
        raise Refused(f"instance {record.id!r} is {record.status}")
    plan = plan_run(tables, number, record)
    check_descendants(tables, number, plan)
    return plan


def _check_idle(record: Record) -> None:
    if record.busy:
        subject = f"instance {record.id!r} cannot be redriven"
        raise Refused(f"{subject} while its abandoned activities run")


def _stopped(steps: list[Step], opened: Mapping[int, object]) -> frozenset[int]:
    return frozenset(
        each.call
        for each in _commands(steps)
        if isinstance(each, events.CancelCall) and _stops(each, opened.get(each.call))
    )


def plan_run(tables: Tables[Any], number: int, record: Record) -> RedrivePlan:
    """Raises `Refused` unless the instance itself can be redriven."""
    subject = f"instance {record.id!r} cannot be redriven"
    _check_idle(record)
    steps, waiting, closed = _outline(tables, number, record.run)
    failed = frozenset(closed.failed_calls)
    if any(map(_is_from_outside, [*(step.event for step in steps), *waiting])) and (
        closed.ending == "cancelled" or record.workflow == labels.RELAY
    ):
        raise Refused(f"{subject}: it was cancelled from outside; start a new instance")

    def is_failure(event: events.Input) -> bool:
        if isinstance(event, events.CancelRequested):
            return event.cause == "timeout" or closed.ending == "cancelled"
        return isinstance(event, events.CallFailed | events.TimerFired) and event.call in failed

    blamed = (index for index, step in enumerate(steps) if is_failure(step.event))
    cut = next(blamed, max(len(steps) - 1, 0))
    kept, dropped = steps[:cut], steps[cut:]
    if any(isinstance(event, events.Undoing) for event in _commands(steps)):
        raise Refused(f"{subject}: its undos have run; start a new instance")
    if record.workflow == labels.RELAY and (plan := _plan_relay(steps)):
        return plan
    for command in _commands(dropped):
        if isinstance(command, _OUTWARD):
            raise Refused(f"{subject}: {command.name!r} at {command.line} followed the failure")
    opened = {each.call: each for each in _commands(kept) if isinstance(each, events.Opening)}
    stopped = _stopped(kept, opened)
    held: list[events.Input] = [
        event
        for event in [*(step.event for step in dropped), *waiting]
        if not (is_failure(event) or isinstance(event, events.SignalRead))
        and (not hasattr(event, "call") or event.call in opened)
        and not (_is_cancellation(event) and event.call not in stopped)
    ]
    inputs = [*(step.event for step in kept), *held]
    settled = {event.call for event in inputs if isinstance(event, events.Settlement)}
    _check_actor_calls(subject, opened, kept, inputs, failed)
    failures = (step.event for step in dropped if isinstance(step.event, events.CallFailed))
    refused = frozenset(each.call for each in failures if each.refused)
    children, cancelled, ran = [], [], failed - refused
    for call, command in opened.items():
        if isinstance(command, events.ChildScheduled) and call not in settled:
            if (child := tables.number_of(command.id)) is None:
                raise Refused(f"{subject}: {starts.purged_child(command)}")
            if call in ran and not _is_child(describe.record_of(tables, child), number):
                raise Refused(f"{subject}: the child {command.id!r} has been replaced")
            if call in failed:
                children.append(command.id)
            elif call not in stopped:
                cancelled.append(command.id)
    taken = {each.signal for each in _commands(dropped) if isinstance(each, events.SignalTaken)}
    reads = (step.event for step in steps if isinstance(step.event, events.SignalRead))
    put_back = tuple(read for read in reads if read.signal in taken)
    return RedrivePlan(
        steps, cut, held, failed, stopped, tuple(children), tuple(cancelled), put_back, refused
    )


def _check_actor_calls(
    subject: str,
    opened: Mapping[int, object],
    kept: list[Step],
    inputs: list[events.Input],
    failed: frozenset[int],
) -> None:
    """Other messages have had their turn since, and an answer that came too late is gone."""
    given_up = {each.call for each in _commands(kept) if isinstance(each, events.CancelCall)}
    settled = {each.call: each for each in inputs if isinstance(each, events.Settlement)}
    for call, command in opened.items():
        if not isinstance(command, events.ActorsCalled) or call in given_up or call in failed:
            continue
        if command.kind == "lock" and isinstance(settled.get(call), events.CallCompleted):
            raise Refused(f"{subject}: it failed within the lock at {command.line}")
        if command.kind in ("ask", "atomic") and call not in settled:
            raise Refused(f"{subject}: {command.name!r} at {command.line} was still under way")


def _plan_relay(whole: list[Step]) -> RedrivePlan | None:
    """All that a relay does after a failure or a cancel is to tell its watch and the other engine.

    So it is put back into its last call before that, and goes round again when that call fails.
    """
    steps = list(takewhile(lambda step: not isinstance(step.event, events.CancelRequested), whole))
    made = [each.call for each in _commands(steps) if isinstance(each, events.ActivityScheduled)]
    if not made:
        return None

    def is_before_answer(step: Step) -> bool:
        return not (isinstance(step.event, events.Settlement) and step.event.call == made[-1])

    stop = Failure.of(Refused("the call is redriven"))
    news = events.SignalReceived(labels.RELAY_REDRIVEN, ANY.pack(None))
    held: list[events.Input] = [news, events.CallFailed(made[-1], stop)]
    return RedrivePlan(
        whole, len(list(takewhile(is_before_answer, steps))), held, frozenset(), frozenset()
    )


def check_descendants(tables: Tables[Any], root: int, plan: RedrivePlan) -> None:
    """Raises `Refused` unless each child that failed its parent can be redriven, at any depth."""
    unchecked = [(root, child_id) for child_id in plan.failed_children]
    cancelled = [(root, child_id) for child_id in plan.cancelled_children]
    while unchecked:
        parent, child_id = unchecked.pop()
        number = describe.lookup(tables, child_id)
        record = describe.record_of(tables, number)
        if record.status in REDRIVEN_WITH_PARENT and _is_child(record, parent):
            plan = plan_run(tables, number, record)
            unchecked += ((number, each) for each in plan.failed_children)
            cancelled += ((number, each) for each in plan.cancelled_children)
    _check_none_is_undone(tables, cancelled)


def _check_none_is_undone(tables: Tables[Any], cancelled: list[tuple[int, str]]) -> None:
    """Or the parent would go on as if what such a child has taken back still stood."""
    while cancelled:
        parent, child_id = cancelled.pop()
        number = tables.number_of(child_id)
        record = None if number is None else tables.record(number)
        if number is None or record is None or not _is_child(record, parent):
            continue
        if record.is_stopping:  # its cancel could not be taken back, and would fail the new run
            raise Refused(
                f"instance {child_id!r} is {record.status}, and has yet to end after its cancel; "
                "redrive its parent once it has"
            )
        if record.status is not Status.CANCELLED:
            continue
        with suppress(StoreDamaged):  # its parent hears of that when it rejoins
            for entry in tables.history(number, record.run):
                for event in entry.events:
                    if isinstance(event, events.ChildScheduled):
                        cancelled.append((number, event.id))
                    elif isinstance(event, events.Undoing):
                        raise Refused(
                            f"instance {child_id!r} was cancelled and has run its undos, so its "
                            "parent cannot be redriven; start a new instance"
                        )


def _commands(steps: list[Step]) -> Iterator[Any]:
    return (event for step in steps for event in step.events)


def _stops(cancel: events.CancelCall, command: object) -> bool:
    return isinstance(command, events.ActivityScheduled | events.ChildScheduled) and (
        cancel.explicit or command.options.on_parent_close != "abandon"
    )


def _is_cancellation(event: events.Input) -> TypeGuard[events.CallCancelled | events.CallFailed]:
    return isinstance(event, events.CallCancelled) or (
        isinstance(event, events.CallFailed) and event.failure.type == WorkflowCancelled.__name__
    )


def _is_from_outside(event: events.Input) -> bool:
    return isinstance(event, events.CancelRequested) and event.is_from_outside


def _is_child(record: Record, parent: int) -> bool:
    return record.parent is not None and record.parent.number == parent
