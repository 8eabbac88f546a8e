"""Passes a run's calls of actors on, and tells an actor that its async method has ended."""

from __future__ import annotations

from durable_actors.model import ids
from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.errors import WorkflowCancelled, WorkflowTerminated
from durable_actors.model.events import ActorsCalled, Closed, WorkflowTold
from durable_actors.model.failures.failure import Failure
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.messages import CallActors, MethodEnded, ReleaseLocks, StartTold
from durable_actors.runtime.tables.rows import CallRef


def send(instance: Instance, command: ActorsCalled | WorkflowTold) -> None:
    instance.write(command)
    post(instance, command)


def post(instance: Instance, command: ActorsCalled | WorkflowTold) -> None:
    run_state = instance.run_state
    assert run_state is not None
    created, sender = run_state.created, CallRef(instance.number, instance.record.run, command.call)
    salted = (created.salt or b"") + command.digest
    seed = ids.derive(created.run_id, "message", command.occurrence, salted)
    outbox = instance.services.outbox
    if isinstance(command, WorkflowTold):
        outbox.post(StartTold(sender, command, seed, created.headers))
    else:
        locks = _locks_in_the_way(run_state, command) if run_state.locks else []
        machine = instance.machine
        is_unheeded = command.kind == "tell" and not (machine and machine.waits_for(command.call))
        outbox.post(CallActors(sender, command, seed, created.headers, locks, is_unheeded))


def _locks_in_the_way(run_state: RunState, command: ActorsCalled) -> list[int]:
    """Were one of these granted before a message's turn, those sent within it would overtake."""
    if command.kind not in ("ask", "tell"):
        return []
    target = MethodCall(command.calls[0].actor, command.calls[0].id)
    awaited = (call for call in run_state.locks or () if call in run_state.open)
    return sorted(call for call in awaited if target in run_state.open[call][0].calls)


def is_undo(run_state: RunState, command: object) -> bool:
    """Such a call goes on though its run is cut short, so a redrive must not just repeat it."""
    is_ask = isinstance(command, ActorsCalled) and command.kind == "ask" and command.is_undo
    return is_ask and run_state.is_undoing


def release(instance: Instance, call: int = 0) -> None:
    """Give up one lock, or all those of the current run."""
    instance.services.outbox.post(ReleaseLocks(CallRef(instance.number, instance.record.run, call)))


def terminated(reason: str) -> Failure:
    return Failure.of(WorkflowTerminated(f"the method was terminated{reason and ': '}{reason}"))


def report_end(instance: Instance, run_state: RunState, closed: Closed) -> None:
    record, began = instance.record, run_state.created.actor
    assert record.method is not None
    changes, failure = closed.changes, closed.failure
    if closed.ending == "terminated":
        failure = terminated(closed.reason)
    elif closed.ending == "cancelled":
        failure = Failure.of(WorkflowCancelled("the method was cancelled"))
    defaults = began.state if began is not None and not record.method.revision else None
    ended = MethodEnded(record.method, instance.number, defaults, changes, failure, record.attempts)
    ended.id, ended.seconds = record.id, instance.batch.now.elapsed - run_state.created_at
    instance.services.outbox.post(ended)
