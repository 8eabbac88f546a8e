"""Carries out a plan: writes the new run, and opens its calls again."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.errors import Refused
from durable_actors.model.events import Entry
from durable_actors.model.values import ANY
from durable_actors.runtime.instances import activities, calls, lifecycle, signals, states
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.redrive.plans import RedrivePlan
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.messages import Deliver, FindDeadlock, Rejoin, Settle
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.visibility import describe
from durable_actors.workflow.steps import Steps

E = TypeVar("E")


class _Copy:
    """Writes the steps that a plan keeps into a new run, and reads what it needs of the others."""

    def __init__(self, instance: Instance, plan: RedrivePlan) -> None:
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


def carry_out(instance: Instance, plan: RedrivePlan) -> None:
    services, record, number = instance.services, instance.record, instance.number
    if record.run == 1 and services.tables.stored_origin(number) is None:
        services.tables.put_origin(number, services.tables.origin(number))
    instance.drop_machine()  # a query may be replaying the run that has closed
    refused, copy = record.sends_refused, _Copy(instance, plan)
    run_state = instance.run_state = RunState.of(copy.entries()).correct(services.loading.credits)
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
