"""Running a failed instance again from its failed call.

A redrive is a new run with the old run's id, so keys and child ids stay the same. Its history is
a copy of the old one up to the failure. The inputs that came from there on, less the failures, are
held in it, so today's code answers them afresh. The calls that failed are then simply open again.
So are those that the failure cancelled: such a child is redriven from its cancel. A cancel from
outside is somebody's decision, and is never taken back.

An instance whose undos did not all succeed is redriven for those alone. Its whole history is
copied, the close too, and `UndosRedriven` has the workflow make them again under the same keys.

The relay of a remote call has only passed on a failure or a cancel. It is told to redrive the
remote instance, whose engine decides whether that can be done.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import chain, takewhile
from typing import Any, NamedTuple, TypeGuard, TypeVar, cast

from msgspec.structs import replace

from durable_actors.model import events, labels
from durable_actors.model.actors.changes import actor_label
from durable_actors.model.errors import Refused, StoreDamaged, WorkflowCancelled
from durable_actors.model.events import Closed, Entry
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.model.requests import Redrive
from durable_actors.model.values import ANY
from durable_actors.runtime.instances import activities, calls, lifecycle, signals, starts, states
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import repeats
from durable_actors.runtime.tables.messages import Deliver, FindDeadlock, Rejoin, Settle
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef, Record
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.steps import Step, Steps

E = TypeVar("E")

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
_REDRIVEN_WITH_PARENT = (Status.FAILED, Status.CANCELLED)


class _Plan(NamedTuple):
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


def on_redrive(instance: Instance, request: Redrive) -> None:
    tables, record = instance.tables, instance.record
    if (method := record.method) is not None:
        actor = actor_label((method.actor, method.id))
        raise Refused(f"{instance} has run a method of {actor}; redrive that actor, or its caller")
    may_owe = record.status in _REDRIVEN_WITH_PARENT or (
        not record.status.is_open and UNDO_TAG in record.tags
    )
    if may_owe and (plan := _plan_undos(tables, instance)):
        return _carry_out(instance, plan)
    if record.status not in (_REDRIVEN_WITH_PARENT if request.is_with_caller else [Status.FAILED]):
        raise Refused(f"{instance} is {record.status}; only a failed one can be redriven")
    if record.parent is not None and _has_taken(tables, record.parent):
        raise Refused(f"the parent of {instance} has taken its failure; redrive the parent")
    plan = _plan(tables, instance.number, record)
    _check_descendants(tables, instance.number, plan)
    _carry_out(instance, plan)


def plan_method(instance: Instance, has_changed: bool) -> Callable[[], None] | None:
    """What redrives a failed method, or else `Refused`. `has_changed` is of its actor's state.

    None says that it is to begin anew on that state, since nothing of it stands.
    """
    tables, record = instance.tables, instance.record
    if record.status not in _REDRIVEN_WITH_PARENT:
        raise Refused(f"{instance} is {record.status}, so it cannot be redriven")
    if (plan := _plan_undos(tables, instance)) is None:
        plan = _plan(tables, instance.number, record)
        _check_descendants(tables, instance.number, plan)
        if has_changed and _has_done_nothing(tables, instance.number, record):
            return None
        if has_changed:
            why = f"its actor's version or state has changed since it failed with {record.reason}"
            raise Refused(f"{instance} cannot be redriven: {why}")
    return partial(_carry_out, instance, plan)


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


def _has_done_nothing(tables: Tables[Any], number: int, record: Record) -> bool:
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


def _has_taken(tables: Tables[Any], parent: CallRef) -> bool:
    return any(
        isinstance(event, events.CallFailed) and event.call == parent.call
        for entry in tables.history(parent.number, parent.run)
        for event in entry.events
    )


def _plan_undos(tables: Tables[Any], instance: Instance) -> _Plan | None:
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
    return _Plan(steps, len(steps), held, frozenset(), _stopped(steps, opened) | abandoned)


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
            if _is_child(record, instance.number) and _has_gone_wrong(record):
                _plan_undo_child(tables, number, record)
            return
        except Refused as refusal:
            refusals.append(f"{undo.name!r} at {undo.line}, as {refusal}")
    raise Refused(
        f"no undo of {instance} can be made again: not {refusals[0]}. "
        "Finish what is owed in another way, and then purge the instance"
    )


def _has_gone_wrong(record: Record) -> bool:
    return not record.status.is_open and record.status is not Status.COMPLETED


def _plan_undo_child(tables: Tables[Any], number: int, record: Record) -> _Plan:
    """An undo is redriven only for its effect, so it is `Refused` if it would have none."""
    if record.status not in _REDRIVEN_WITH_PARENT:
        raise Refused(f"instance {record.id!r} is {record.status}")
    plan = _plan(tables, number, record)
    _check_descendants(tables, number, plan)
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


def _plan(tables: Tables[Any], number: int, record: Record) -> _Plan:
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
    return _Plan(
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


def _plan_relay(whole: list[Step]) -> _Plan | None:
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
    return _Plan(
        whole, len(list(takewhile(is_before_answer, steps))), held, frozenset(), frozenset()
    )


def _check_descendants(tables: Tables[Any], root: int, plan: _Plan) -> None:
    """Raises `Refused` unless each child that failed its parent can be redriven, at any depth."""
    unchecked = [(root, child_id) for child_id in plan.failed_children]
    cancelled = [(root, child_id) for child_id in plan.cancelled_children]
    while unchecked:
        parent, child_id = unchecked.pop()
        number = describe.lookup(tables, child_id)
        record = describe.record_of(tables, number)
        if record.status in _REDRIVEN_WITH_PARENT and _is_child(record, parent):
            plan = _plan(tables, number, record)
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


class _Copy:
    """Writes the steps that a plan keeps into a new run, and reads what it needs of the others."""

    def __init__(self, instance: Instance, plan: _Plan) -> None:
        self._instance, self._plan, self._run = instance, plan, instance.record.run
        self.validated: dict[int, events.Validated] = {}
        self.recalled: list[events.Recalled] = []
        self._whole: dict[int, Any] = {}

    def entries(self) -> Iterator[Entry]:
        tables, number = self._instance.tables, self._instance.number
        for index, entry in enumerate(self._kept()):
            tables.append(number, self._run + 1, index, entry)
            yield entry

    def whole(self, event: E) -> E:
        """One of the plan's inputs with its value, once the entries are written."""
        return cast(E, self._whole.get(id(event), event))

    def _kept(self) -> Iterator[Entry]:
        plan, history = self._plan, self._history()
        opening = next(history)
        yield replace(opening, events=[replace(opening.events[0], deadline=None)])
        needed = {id(each) for each in (*plan.held, *plan.put_back)}
        steps = zip(plan.steps, Steps(chain([opening], history)), strict=True)
        for index, (outlined, step) in enumerate(steps):
            if id(outlined.event) in needed:
                self._whole[id(outlined.event)] = step.event
            if index < plan.kept:
                yield Entry(step.version, step.wall, step.elapsed, [step.event, *step.events])
            else:
                self.recalled += events.recalled(step.events)

    def _history(self) -> Iterator[Entry]:
        for entry in self._instance.tables.history(self._instance.number, self._run):
            for event in entry.events:
                if isinstance(event, events.Validated):
                    self.validated[event.call] = event
            yield entry


def _carry_out(instance: Instance, plan: _Plan) -> None:
    services, record, number = instance.services, instance.record, instance.number
    if record.run == 1 and services.tables.stored_origin(number) is None:
        services.tables.put_origin(number, services.tables.origin(number))
    instance.drop_machine()  # a query may be replaying the run that has closed
    refused, copy = record.sends_refused, _Copy(instance, plan)
    run_state = instance.run_state = RunState.of(copy.entries())
    instance.amend(run=record.run + 1, sends_refused=[])
    record = instance.record
    instance.transition(states.Reopen(is_for_undos=events.UndosRedriven() in plan.held))
    services.tables.requeue_expiring(number)
    instance.write(events.Redriven(tuple(sorted(plan.failed))))
    for mark in copy.recalled:
        instance.write(mark)
    for read in map(copy.whole, plan.put_back):
        instance.need_backlog().add([(read.signal, read.as_received())])
    for event in map(copy.whole, plan.held):
        instance.hold(event)
    for call in sorted(plan.stopped & run_state.open.keys()):
        if isinstance(run_state.open[call][0], events.ActivityScheduled):
            instance.hold(events.CallCancelled(call))
    lifecycle.arm(instance, run_state)
    calls.restore(instance, run_state)
    reopened = describe.activities_of(services.tables, number, record, run_state)
    for pending in reopened:
        if form := copy.validated.get(
            pending.command.call
        ):  # under the same key, the same arguments
            instance.write(form)
            pending.validated = form.arguments
            activities.save(instance, pending)
    activities.restore(instance, reopened)
    undelivered = plan.failed.union(refused)
    for call, (command, _) in run_state.open.items():
        link = CallRef(number, record.run, call)
        if isinstance(command, events.ChildScheduled):
            services.outbox.post(
                Rejoin(link, record.id, command, is_redriven=call not in plan.stopped)
            )
        elif isinstance(command, events.SignalSent) and call in undelivered:
            services.outbox.post(Deliver(link, command.target, signals.signal_of(command)))
        elif isinstance(command, events.WorkflowTold) and call in undelivered:
            commands.post(instance, command)
        elif isinstance(command, events.ActorsCalled) and (
            call in undelivered or command.kind == "lock"
        ):
            has_run = command.kind == "ask" and call not in plan.refused
            commands.post(instance, replace(command, is_again=has_run))
        elif call in record.sends_in_transit:
            if commands.is_undo(run_state, command):
                services.outbox.post(FindDeadlock(number, [call]))
        elif events.is_one_way(command) or commands.is_undo(run_state, command):
            services.outbox.post(
                Settle(number, record.run, events.CallCompleted(call, ANY.pack(None)))
            )
        elif isinstance(command, events.ActorsCalled) and command.kind != "tell":
            lost = Refused("its run closed before the answer came, so its outcome is not known")
            signals.refuse(services, link, lost)


def on_rejoin(instance: Instance, message: Rejoin) -> None:
    """Become the child of the parent's new run."""
    services = instance.services
    if instance.state is State.PURGED:
        return signals.refuse(services, message.parent, starts.purged_child(message.command))
    instance.amend(parent=message.parent)
    if instance.run_state is not None:
        if services.registry.actors:  # it may be waiting for one that its parent now holds
            services.outbox.post(FindDeadlock(message.parent.number, [message.parent.call]))
        return
    try:
        answer = _plan_or_ending(instance, message)
    except Refused as refusal:
        return signals.refuse(services, message.parent, refusal)
    except StoreDamaged as damage:
        lost = Refused(f"{instance} cannot be taken up again: {describe.unreadable(damage)}")
        return signals.refuse(services, message.parent, lost)
    if isinstance(answer, Closed):
        return lifecycle.tell_parent(instance, answer)
    _carry_out(instance, answer)


def _plan_or_ending(child: Instance, message: Rejoin) -> _Plan | Closed:
    tables, record = child.tables, child.record
    if message.is_redriven and message.command.is_again and _has_gone_wrong(record):
        return _plan_undo_child(tables, child.number, record)
    if message.is_redriven and record.status in _REDRIVEN_WITH_PARENT:
        with suppress(Refused):  # then its ending stands
            return _plan(tables, child.number, record)
    closing = tables.closing(child.number, record.run)
    assert closing is not None
    return closing[0]
