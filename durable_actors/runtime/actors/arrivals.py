"""Checks what clients and runs send to actors. What is refused here has changed nothing."""

from __future__ import annotations

from collections import Counter
from typing import Any

from durable_actors.model import actor_requests as asked
from durable_actors.model.actor_requests import NOBODY, MethodResult
from durable_actors.model.actors.changes import Address, MethodCall
from durable_actors.model.errors import BadValue, Blocked, DurableError, Refused
from durable_actors.model.events import CallCompleted
from durable_actors.model.limits import check_size
from durable_actors.model.payloads import encoding
from durable_actors.model.ports import Reply
from durable_actors.model.values import ANY, Walk
from durable_actors.runtime.actors import answers, changes, fitting, locks, turns
from durable_actors.runtime.actors.line import ANSWERED, ActorLine, Arrival
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.actors.steps import DirectStep
from durable_actors.runtime.hosting.protocol import Wake
from durable_actors.runtime.instances import signals
from durable_actors.runtime.instances.internal import NEXT_RUN
from durable_actors.runtime.tables.actors import outcomes
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.messages import CallActors, Settle
from durable_actors.runtime.turn.effects import WakeRequests
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import actors, reads
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.machine import check_atomic, validated

#: About what a stored message takes besides its arguments.
_MESSAGE_BYTES = 100
_NONE = ANY.pack(None)


def checked(services: Services, call: MethodCall) -> tuple[Method[..., Any], bytes]:
    """Raise unless the engine can run this call. Returns its arguments in their validated form."""
    method, size = services.registry.method(call), services.settings.max_value_size
    if len(call.arguments) > size:
        check_size(call.arguments, size, f"the call of {method}")
    walk = Walk(is_first=True)
    arguments = method.parameters.unpack(call.arguments, walk=walk)
    packed = walk.has_validated and validated(method.parameters, call.arguments, arguments, size)
    return method, packed or call.arguments


def _check_homes(services: Services, homes: dict[str, str] | None) -> None:
    for name, home in homes.items() if homes else ():
        known = services.registry.methods.get(name)
        if known is not None and (clash := services.registry.clash_with_home(known, home)):
            raise Refused(clash)


def _check_not_blocked(line: ActorLine, actor: LiveActor) -> None:
    if reason := fitting.reason_now(line, actor):
        raise Blocked(f"{actor} is blocked: {reason}")


def _first_outcome(line: ActorLine, address: Address | None, key: str) -> MethodResult | None:
    if (known := outcomes.read(line.tables, outcomes.token_of(address, key, True))) is None:
        return None
    if known.ending == "running":
        return MethodResult(wait=answers.wait_for(address and line.actor(address)))
    return MethodResult(known.value, known.failure)


def on_ask(line: ActorLine, request: asked.AskActor, reply: Reply) -> object:
    services, call, key = line.services, request.calls[0], request.key
    address = None if request.is_atomic else (call.actor, call.id)
    if key is not None and (first := _first_outcome(line, address, key)) is not None:
        return first
    _check_homes(services, request.homes)
    if address is None:
        return _on_atomic(line, request, reply)
    method, arguments = checked(services, call)
    message = ActorMessage(call.method, arguments, b"", True, None, key, key is not None)
    message.headers, actor = request.headers, line.actor(address)
    if method.is_readonly and not line.is_suspect(method.name):
        return _read(line, actor, method, message, reply)
    if turns.may_run(line, actor, message):
        if method.is_async:
            line.tables.admit(len(arguments) + actor.weigh())
        turns.run_now(line, actor, message, reply)
        return ANSWERED
    _check_not_blocked(line, actor)
    changes.check_inbox(actor, 1)
    size = len(arguments) + _MESSAGE_BYTES
    line.tables.admit(size, changes.room_to_drain(line, size * actor.record.queued))
    turns.enqueue(line, actor, message, reply)
    return ANSWERED


def _on_atomic(line: ActorLine, request: asked.AskActor, reply: Reply) -> object:
    calls = []
    for call in request.calls:
        method, arguments = checked(line.services, call)
        check_atomic(method)
        calls.append(MethodCall(call.actor, call.id, call.method, arguments))
    for actor in map(line.actor, locks.addresses_of(calls)):
        _check_not_blocked(line, actor)
        _check_parked(actor)
        if actor.record.running or actor.record.holder or actor.record.queued:
            line.tables.admit(_MESSAGE_BYTES + sum(len(call.arguments) for call in calls))
    key = request.key
    message = ActorMessage("", b"", b"", True, None, key, key is not None, request.headers)
    locks.request(line, None, calls, message, reply)
    return ANSWERED


def _check_parked(actor: LiveActor) -> None:
    if actor.record.parked >= (most := actor.services.settings.max_inbox):
        raise Refused(f"{most:,} locks and atomics wait for {actor} already (max_inbox)")


def on_tell(line: ActorLine, request: asked.TellActors, reply: Reply) -> None:
    services, key, headers = line.services, request.key, request.headers
    first = request.calls[0]
    if key is not None and _first_outcome(line, (first.actor, first.id), key) is not None:
        return
    _check_homes(services, request.homes)
    arrivals, size = [], 0
    for call in request.calls:
        arguments = checked(services, call)[1]
        message = ActorMessage(call.method, arguments, b"", False, None, key, bool(key), headers)
        arrivals.append(Arrival((call.actor, call.id), message, request.delay))
        size += len(arguments) + _MESSAGE_BYTES
    longest = 0
    for address, count in Counter(each.address for each in arrivals).items():
        record = line.record_of(address)
        if count > services.settings.max_inbox - record.messages:
            changes.check_inbox(line.actor(address), count)
        longest = max(longest, record.queued + record.delayed)
    line.tables.admit(size, changes.room_to_drain(line, size // len(arrivals) * longest))
    line.put_first(arrivals)


def on_read(line: ActorLine, request: asked.ReadActor, reply: Reply) -> object:
    services, call = line.services, request.call
    _check_homes(services, request.homes)
    method, arguments = checked(services, call)
    if not method.is_readonly:
        raise BadValue(f"{method} is not read-only in the engine's code")
    if line.is_suspect(method.name):
        line.postpone(line, method.name)
        return Deferred(NEXT_RUN)
    message = ActorMessage(call.method, arguments, b"", True, headers=request.headers)
    return _read(line, line.actor((call.actor, call.id)), method, message, reply)


def on_wake(line: ActorLine, message: Wake) -> None:
    line.batch.add(WakeRequests(NOBODY.number, NEXT_RUN))


def _read(
    line: ActorLine, actor: LiveActor, method: Method[..., Any], message: ActorMessage, reply: Reply
) -> object:
    message.key = None
    step = DirectStep(line, actor, [(actor, method, message.arguments)], message, reply)
    if not fitting.fits(line, actor, is_read=True) or step.take():
        raise Blocked(f"{actor} is blocked: {actor.record.reason}")
    return ANSWERED


def on_await(line: ActorLine, request: asked.AwaitAnswer, reply: Reply) -> object:
    """Unlike the store alone, this goes by today's code."""
    if (result := actors.outcome(line.tables, request, line.batch.now)) is not None:
        return result
    for address in request.actors:
        record = line.actor(address).record
        was_blocked = bool(record.reason)
        if reason := fitting.reason_now(line, line.actor(address)):
            raise actors.still_blocked(address, reason)
        if was_blocked and not record.reason:  # its next message may block it again
            line.tell(line.current)
            return ANSWERED
    actor = None if request.is_atomic else line.actor(request.actors[0])
    return reads.or_deferred(request, MethodResult(wait=answers.wait_for(actor)))


def on_call(line: ActorLine, item: CallActors) -> None:
    """From a run."""
    services, sender, command = line.services, item.sender, item.command
    try:
        if command.kind in ("lock", "atomic"):
            return _on_claim(line, item)
        call = command.calls[0]
        actor, is_ask = line.actor((call.actor, call.id)), command.kind == "ask"
        method, arguments = _checked_if_known(services, call)
        message = ActorMessage(call.method, arguments, item.seed, is_ask, sender)
        message.headers, message.is_again = item.headers, command.is_again
        message.is_undo = command.is_undo
        if is_ask and method is not None and method.is_readonly:
            if services.pacing.must_wait(""):  # no more code runs in this turn
                return services.outbox.put_off(item)
            step = DirectStep(line, actor, [(actor, method, arguments)], message, None)
            if fitting.fits(line, actor, is_read=True) and not step.take():
                return
        if not (is_ask and turns.may_run(line, actor, message)):
            changes.check_inbox(actor, 0 if item.is_unheeded else 1)
    except DurableError as error:
        if command.kind == "tell":
            return signals.refuse_told(services, sender, f"method {command.name!r}", error)
        return signals.refuse(services, sender, error)
    if not is_ask:
        services.outbox.post(Settle(sender.number, sender.run, CallCompleted(sender.call, _NONE)))
    line.put_first([Arrival(actor.address, message, command.delay, item.locks)])


def _checked_if_known(
    services: Services, call: MethodCall
) -> tuple[Method[..., Any] | None, bytes]:
    """A deploy has come between the run's step and this, so a class may be missing for a while."""
    is_encoded = services.settings.codec is not None and encoding.is_encoded(call.arguments)
    if call.actor not in services.registry.actors or is_encoded:
        return None, call.arguments
    return checked(services, call)


def _on_claim(line: ActorLine, item: CallActors) -> None:
    command = item.command
    for address in locks.addresses_of(command.calls):
        _check_parked(line.actor(address))
    if command.kind == "lock":
        return locks.request(line, item.sender, command.calls)
    calls = [
        MethodCall(call.actor, call.id, call.method, _checked_if_known(line.services, call)[1])
        for call in command.calls
    ]
    message = ActorMessage("", b"", item.seed, True, item.sender, headers=item.headers)
    locks.request(line, item.sender, calls, message)
