"""Queries and updates. A query, and an update that is rejected, write nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from durable_actors.model.errors import BadValue, Blocked, InstanceClosed, NotFound, Refused
from durable_actors.model.events import Entry, UpdateAccepted, UpdateCompleted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size
from durable_actors.model.requests import (
    AskQuery,
    AskUpdate,
    AwaitUpdate,
    HandlerResult,
    Rejection,
)
from durable_actors.runtime.instances.deadlines import MOMENT
from durable_actors.runtime.instances.instance import Instance, NotYet
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.turn.services import Turn
from durable_actors.workflow.machine import Machine, block_reason
from durable_actors.workflow.replay import replay

#: The topic of requests that wait for the next run to start, or for the codec.
NEXT_RUN = "run"


class _Inquiry:
    """Runs workflow code for one caller. If that gets stuck, only the caller is told."""

    def __init__(self, instance: Instance, machine: Machine) -> None:
        self._instance = instance
        self._machine = machine

    def __str__(self) -> str:
        return f"a query or validator of {self._instance}"

    def run(self, step: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._instance.turn.watchdog.run(self, step, *arguments)
        except (NotFound, BadValue):
            raise
        except Exception as error:
            self._instance.drop_machine()
            raise Blocked(f"{self} cannot run: {block_reason(error)}") from None

    def give_up(self, line: str) -> None:
        instance = self._instance
        self._machine.disown_thread()
        instance.drop_machine()
        stuck = Rejection("Refused", f"{self} ran for longer than step_limit at {line}")
        instance.turn.answers.append((instance.caller, stuck))


def on_query(instance: Instance, request: AskQuery) -> HandlerResult | Deferred:
    if instance.run_state is None:
        try:
            machine = _replay_closed(instance)
        except NotYet:
            return Deferred(NEXT_RUN)
    elif _is_between_runs(instance, instance.run_state):
        return Deferred(NEXT_RUN)
    else:
        machine = _live_machine(instance)
    answer = _Inquiry(instance, machine).run(machine.query, request.name, request.arguments)
    if isinstance(answer, Failure):
        return HandlerResult(failure=answer)
    return HandlerResult(check_size(answer, instance.turn.settings.max_value_size, "the answer"))


def _replay_closed(instance: Instance) -> Machine:
    turn, record = instance.turn, instance.record
    created, _ = turn.tables.creation(instance.number, record.run)
    try:
        history: Iterable[Entry] = turn.tables.history(instance.number, record.run)
        if turn.blob_io is not None:
            created, history = instance.opened((created, list(history)))
        machine = Machine(turn.registry, record.id, created, turn.max_plain_size)
        turn.spent.append(machine)
        replay(machine, history, partial(_Inquiry(instance, machine).run, machine.step))
    except (Blocked, NotYet):
        raise
    except Exception as error:
        reason = block_reason(error)
        raise Blocked(f"{instance} cannot be replayed to answer a query: {reason}") from None
    return machine


def _is_between_runs(instance: Instance, run_state: RunState) -> bool:
    if (
        run_state.started_at is None
        and run_state.starts_at > instance.turn.now.elapsed + 2 * MOMENT
    ):
        raise Refused(f"{instance} has not started its run yet")
    return instance.is_waiting or (run_state.started_at is None and not instance.is_held)


def _live_machine(instance: Instance) -> Machine:
    if instance.machine is None:
        raise Blocked(f"{instance} is blocked: {instance.record.reason}")
    return instance.machine


def on_update(instance: Instance, request: AskUpdate) -> HandlerResult | Deferred:
    turn, run_state = instance.turn, instance.run_state
    if (known := _outcome(instance, request.key, request.is_kept)) is not None:
        return known
    if run_state is None:
        raise InstanceClosed(f"{instance} is {instance.record.status}, so it takes no updates")
    if instance.record.is_paused:
        raise Refused(f"{instance} is paused, so it takes no updates; resume it first")
    if run_state.events >= turn.settings.max_events:
        raise Refused(f"the run of {instance} has {run_state.events:,} events (max_events)")
    check_size(request.arguments, turn.settings.max_value_size, f"update {request.name!r}")
    if _is_between_runs(instance, run_state) or (machine := _live_machine(instance)).is_closing:
        return Deferred(NEXT_RUN)
    failure = _Inquiry(instance, machine).run(machine.validate, request.name, request.arguments)
    if failure is not None:
        return HandlerResult(failure=failure, ending="rejected")
    turn.tables.admit(len(request.arguments) + 200)
    instance.offer(
        UpdateAccepted(
            request.key, request.name, request.arguments, request.is_kept, request.headers
        )
    )
    return Deferred(("update", request.key))


def on_await_update(instance: Instance, request: AwaitUpdate) -> HandlerResult | Deferred:
    if (known := _outcome(instance, request.key, is_kept=True)) is None:
        raise NotFound(f"{instance} has accepted no update with the key {request.key!r}")
    return known


def _outcome(instance: Instance, key: str, is_kept: bool) -> HandlerResult | Deferred | None:
    if instance.run_state is not None and key in instance.run_state.updates:
        if not instance.is_waiting:
            _live_machine(instance)
        return Deferred(("update", key))
    return instance.turn.tables.handler_result(instance.number, key, is_kept, instance.turn.now)


def stored_result(turn: Turn, request: object) -> HandlerResult | None:
    """How the update that a request asks about has ended, if the store knows."""
    if not isinstance(request, AskUpdate | AwaitUpdate):
        return None
    record = turn.tables.record(request.number)
    if record is None or record.created != request.ref.created:
        return None
    is_kept = isinstance(request, AwaitUpdate) or request.is_kept
    return turn.tables.handler_result(request.number, request.key, is_kept, turn.now)


def complete(instance: Instance, command: UpdateCompleted) -> None:
    assert instance.run_state is not None
    accepted = instance.run_state.updates[command.key]
    instance.write(command)
    _settle(instance, accepted, HandlerResult(command.value, command.failure))


def cut_off(instance: Instance, run_state: RunState) -> None:
    """Answer the updates that are under way when their run closes."""
    for accepted in run_state.updates.values():
        _settle(instance, accepted, HandlerResult(ending="cut off"))


def _settle(instance: Instance, accepted: UpdateAccepted, handler_result: HandlerResult) -> None:
    turn = instance.turn
    turn.tables.put_handler_result(
        instance.number, accepted.key, accepted.is_kept, turn.now, handler_result
    )
    turn.after_commit(turn.waits.wake, instance.number, ("update", accepted.key))
