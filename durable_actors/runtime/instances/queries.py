"""Queries and updates. A query, and an update that is rejected, write nothing."""

from __future__ import annotations

from collections.abc import Callable
from itertools import islice
from typing import Any

from durable_actors.model.errors import BadValue, Blocked, InstanceClosed, NotFound, Refused
from durable_actors.model.events import Started, UpdateAccepted, UpdateCompleted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.limits import check_size
from durable_actors.model.ports import Reply
from durable_actors.model.requests import (
    AskQuery,
    AskUpdate,
    AwaitUpdate,
    HandlerResult,
    Rejection,
)
from durable_actors.runtime.hosting.deadlines import MOMENT
from durable_actors.runtime.hosting.protocol import Wake
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import NEXT_RUN
from durable_actors.runtime.instances.replays import Replay, stored_entries
from durable_actors.runtime.instances.states import PASSING, State
from durable_actors.runtime.instances.transfers import NotYet
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.turn.effects import (
    WakeRequests,
)
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.workflow.machine import Machine, block_reason


class _Inquiry:
    """Runs workflow code for one caller. If that gets stuck, only the caller is told."""

    def __init__(self, instance: Instance, machine: Machine, reply: Reply) -> None:
        self._instance, self._machine, self._reply = instance, machine, reply

    def __str__(self) -> str:
        return f"a query or validator of {self._instance}"

    def run(self, step: Callable[..., Any], *arguments: object) -> Any:
        try:
            return self._instance.services.watchdog.run(self, step, *arguments)
        except (NotFound, BadValue):
            raise
        except Exception as error:
            self._instance.drop_machine()
            raise Blocked(f"{self} cannot run: {block_reason(error)}") from None

    def give_up(self, line: str) -> None:
        instance = self._instance
        self._machine.disown_thread()
        instance.drop_machine()
        instance.services.pacing.on_stuck(_inquiries_of(instance))
        stuck = Rejection("Refused", f"{self} ran for longer than step_limit at {line}")
        instance.batch.answer(None, self._reply, stuck)


def on_query(instance: Instance, request: AskQuery, reply: Reply) -> HandlerResult | Deferred:
    if _must_wait(instance):
        return Deferred(NEXT_RUN)
    if instance.run_state is None:
        if (machine := _replay_closed(instance, reply)) is None:
            return Deferred(NEXT_RUN)
    elif _is_early(instance, instance.run_state, request):
        return Deferred(NEXT_RUN)
    else:
        machine = _live_machine(instance)
    answer = _Inquiry(instance, machine, reply).run(machine.query, request.name, request.arguments)
    if isinstance(answer, Failure):
        return HandlerResult(failure=answer)
    return HandlerResult(
        check_size(answer, instance.services.settings.max_value_size, "the answer")
    )


def _inquiries_of(instance: Instance) -> str:
    """What pacing calls a workflow's queries and validators. No workflow has such a name."""
    return f"\n{instance.record.workflow}"


def _must_wait(instance: Instance) -> bool:
    """After one of them has got stuck, these wait, and the workflow's steps do not."""
    pacing = instance.services.pacing
    if is_suspect := pacing.is_strict and pacing.must_wait(_inquiries_of(instance)):
        pacing.postpone(instance.number, _inquiries_of(instance))
    return is_suspect


def on_wake(instance: Instance, message: Wake) -> None:
    if instance.services.pending.has(instance.number, NEXT_RUN) and instance.state not in PASSING:
        instance.services.wake_requests(instance.number, NEXT_RUN)


def _replay_closed(instance: Instance, reply: Reply) -> Machine | None:
    """None until a later turn, if it needs blobs or more than a slice."""
    services, record, tables = instance.services, instance.record, instance.tables
    replay, instance.unfinished = instance.unfinished, None
    try:
        if replay is None:
            created, _ = tables.creation(instance.number, record.run)
            length = tables.history_length(instance.number, record.run)
            past = stored_entries(services, instance.number, record.run, length)
            replay = Replay(services, record, created, past, instance.transfers)
        services.spent.append(replay.machine)  # which also holds if its code gets stuck
        if replay.take_slice(_Inquiry(instance, replay.machine, reply)):
            return replay.machine
        services.pacing.postpone(instance.number, _inquiries_of(instance))
    except NotYet:
        services.batch.asked_again.add(instance.number)  # however soon the transfer ends
    except Exception as error:
        reason = block_reason(error)
        raise Blocked(f"{instance} cannot be replayed to answer a query: {reason}") from None
    if replay is not None:
        services.spent.pop()
        instance.unfinished = replay
    return None


def _is_early(instance: Instance, run_state: RunState, request: AskQuery | AskUpdate) -> bool:
    """Whether the workflow has yet to start, or to take the inputs that came before a request."""
    if (
        run_state.started_at is None
        and run_state.starts_at > instance.batch.now.elapsed + 2 * MOMENT
    ):
        raise Refused(f"{instance} has not started its run yet")
    if instance.state in PASSING:
        return not _has_turn(instance, run_state, request)
    instance.places = None
    is_unstarted = run_state.started_at is None or Started() in islice(run_state.held, 1)
    if instance.state is State.PAUSED and is_unstarted:
        raise Refused(f"{instance} is paused, and has not started its run yet")
    return run_state.started_at is None and instance.state is State.RUNNING


def _has_turn(instance: Instance, run_state: RunState, request: AskQuery | AskUpdate) -> bool:
    """An instance may stay behind for ever, so a request does not wait for later inputs."""
    is_fit = instance.machine is not None and instance.record.status is not Status.BLOCKED
    if not is_fit or run_state.started_at is None:
        return False
    places = instance.places = instance.places or {}
    place = places.setdefault(request.ticket, instance.released + len(run_state.held))
    is_in_a_step = instance.wanted or (instance.transfers and instance.transfers.is_under_way)
    is_at_rest = instance.state is State.POSTPONED and not is_in_a_step
    if has_turn := instance.released >= place and is_at_rest:
        del places[request.ticket]
    return has_turn


def _live_machine(instance: Instance) -> Machine:
    if instance.machine is None:
        raise Blocked(f"{instance} is blocked: {instance.record.reason}")
    return instance.machine


def on_update(instance: Instance, request: AskUpdate, reply: Reply) -> HandlerResult | Deferred:
    services, run_state = instance.services, instance.run_state
    if (known := _outcome(instance, request.key, request.is_kept)) is not None:
        return known
    if run_state is None:
        raise InstanceClosed(f"{instance} is {instance.record.status}, so it takes no updates")
    if instance.record.is_paused:
        raise Refused(f"{instance} is paused, so it takes no updates; resume it first")
    if run_state.events >= services.settings.max_events:
        raise Refused(f"the run of {instance} has {run_state.events:,} events (max_events)")
    check_size(request.arguments, services.settings.max_value_size, f"update {request.name!r}")
    if _must_wait(instance) or _is_early(instance, run_state, request):
        return Deferred(NEXT_RUN)
    if (machine := _live_machine(instance)).is_closing:
        return Deferred(NEXT_RUN)
    failure = _Inquiry(instance, machine, reply).run(
        machine.validate, request.name, request.arguments
    )
    if failure is not None:
        return HandlerResult(failure=failure, ending="rejected")
    services.tables.admit(len(request.arguments) + 200)
    if instance.state is State.POSTPONED:
        instance.go_on()  # its handler must meet the state that its validator has seen
    instance.offer(
        UpdateAccepted(
            request.key, request.name, request.arguments, request.is_kept, request.headers
        )
    )
    return Deferred(("update", request.key))


def on_await_update(instance: Instance, request: AwaitUpdate) -> HandlerResult | Deferred:
    if (known := _outcome(instance, request.key, is_kept=True)) is None:
        raise NotFound(f"{instance} has accepted no update with the key {request.key!r}")
    is_running = isinstance(known, Deferred) and not request.waits
    return HandlerResult(ending="running") if is_running else known


def _outcome(instance: Instance, key: str, is_kept: bool) -> HandlerResult | Deferred | None:
    if instance.run_state is not None and key in instance.run_state.updates:
        if instance.state not in PASSING:
            _live_machine(instance)
        return Deferred(("update", key))
    return instance.tables.handler_result(instance.number, key, is_kept, instance.batch.now)


def complete(instance: Instance, command: UpdateCompleted) -> None:
    assert instance.run_state is not None
    accepted = instance.run_state.updates[command.key]
    instance.write(command)
    _settle(instance, accepted, HandlerResult(command.value, command.failure))


def cut_off(instance: Instance, run_state: RunState) -> None:
    """Answer the updates that are under way when their run closes."""
    for accepted in run_state.updates.values():
        _settle(instance, accepted, HandlerResult(ending="cut off"))


def _settle(instance: Instance, accepted: UpdateAccepted, result: HandlerResult) -> None:
    services = instance.services
    services.tables.put_handler_result(
        instance.number, accepted.key, accepted.is_kept, services.batch.now, result
    )
    services.batch.add(WakeRequests(instance.number, ("update", accepted.key)))
