"""Grants locks and runs atomics, each once all its actors are free at the same moment.

Meanwhile it holds none of them, so no two of these can wait for each other. It does wait for the
messages that were in their inboxes when it came.
"""

from __future__ import annotations

from msgspec.structs import replace

from durable_actors.model.actors.changes import Address, MethodCall
from durable_actors.model.errors import DurableError, StoreDamaged
from durable_actors.model.events import ActorsCalled, CallCompleted
from durable_actors.model.failures.failure import Failure
from durable_actors.model.ports import Reply
from durable_actors.model.values import ANY
from durable_actors.runtime.actors import answers, fitting, interceptors
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.actors.steps import DirectStep
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.actors.claims import ActorClaim, has_passed
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.messages import FindDeadlock, ReleaseLocks, Settle
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.workflow.machine import check_atomic

_NONE = ANY.pack(None)


def request(
    line: ActorLine,
    owner: CallRef | None,
    calls: list[MethodCall],
    message: ActorMessage | None = None,
    reply: Reply | None = None,
) -> None:
    """An atomic has a `message`, and a client's has no `owner`."""
    order, addresses = line.cache.new_number(), addresses_of(calls)
    after = [line.actor(address).record.tail for address in addresses]
    claim = ActorClaim(owner or CallRef(0, 0, order), "lock", order, addresses, after)
    if message is not None:
        claim.kind, claim.calls, claim.message = "atomic", calls, message
    _try(line, claim, reply, is_new=True)
    if claim.parked is not None and owner is not None:
        line.tell(FindDeadlock(owner.number, [owner.call]))


def addresses_of(calls: list[MethodCall]) -> list[Address]:
    return list(dict.fromkeys((call.actor, call.id) for call in calls))


def try_next(line: ActorLine, actor: LiveActor) -> bool:
    """Try the first claim that has waited for this actor. Returns whether there was one."""
    try:
        if (found := line.claims.next_at(actor.record, actor.first_parked)) is None:
            return False
        if (claim := line.claims.get(found[1])) is None:
            raise StoreDamaged("a lock or an atomic that waits is missing from the store")
    except StoreDamaged as damage:
        actor.on_damage(damage)
        return False
    actor.first_parked = found[0]
    _try(line, claim, None, is_new=False)
    return True


def _try(line: ActorLine, claim: ActorClaim, reply: Reply | None, is_new: bool) -> None:
    actors = [line.actor(address) for address in claim.actors]
    methods = [*{call.name: None for call in claim.calls}]
    # Thousands may be parked, so even a try that comes to nothing counts as a step.
    if claim.parked is not None and line.must_wait(*methods, is_ask=True):
        return line.postpone(line.actor(claim.parked[0]), *methods)
    pairs = zip(actors, claim.after, strict=True)
    obstacle = next((actor for actor, after in pairs if not _is_free(actor, claim, after)), None)
    is_late = False
    if obstacle is None and claim.kind == "atomic":
        is_late = is_new and line.must_wait(*methods, is_ask=True)
        unfit = (actor for actor in actors if not fitting.fits(line, actor))
        obstacle = actors[0] if is_late else next(unfit, None)
    if claim.parked is not None:
        at = line.actor(claim.parked[0])
        line.claims.unpark(claim, at.record)
        line.give_turn(at, is_first=True)
    if obstacle is None and claim.message is not None:
        if not is_new:
            line.claims.delete(claim.owner)
        if (obstacle := _run(line, claim, claim.message, reply)) is None:
            return
    elif obstacle is None:
        return _grant(line, claim, actors)
    if is_new and claim.message is not None:
        answers.put_off(line, None, claim.message, reply)
    _park(line, claim, obstacle)
    if is_late:
        line.postpone(obstacle, *methods)
    elif obstacle.is_blocked and not claim.owner.number:
        obstacle.block(obstacle.record.reason)  # so that its client hears of it


def _park(line: ActorLine, claim: ActorClaim, actor: LiveActor) -> None:
    is_held = claim.kind == "atomic" and actor.messages.is_from_holder(claim.owner)
    place = line.claims.park(claim, actor.address, actor.record, is_held)
    actor.first_parked = actor.first_parked and min(actor.first_parked, place)


def _is_free(actor: LiveActor, claim: ActorClaim, after: int) -> bool:
    record = actor.record
    if record.holder is None:
        return record.running is None and has_passed(record, after)
    is_own = claim.kind == "atomic" and actor.messages.is_from_holder(claim.owner)
    return is_own and record.running is None and record.held_head == record.held_tail


def _run(
    line: ActorLine, claim: ActorClaim, message: ActorMessage, reply: Reply | None
) -> LiveActor | None:
    registry = line.services.registry
    try:
        fitting.check_plain(line.services, claim.calls)
    except DurableError as error:
        (actor := line.actor(claim.actors[0])).block(f"an atomic cannot be read: {error}")
        return actor
    try:
        parts = [
            (line.actor((c.actor, c.id)), registry.method(c), c.arguments) for c in claim.calls
        ]
        for _, method, _ in parts:
            check_atomic(method)
    except DurableError as error:
        failure, calls = Failure.of(error), [((c.actor, c.id), c.method) for c in claim.calls]
        if line.services.settings.interceptors:
            interceptors.message_ending(line.services, calls, message, failure)
        answers.fail(line, None, message, reply, failure)
        return None
    return DirectStep(line, None, parts, message, reply).take()


def _grant(line: ActorLine, claim: ActorClaim, actors: list[LiveActor]) -> None:
    owner, claim.is_granted = claim.owner, True
    line.claims.put(claim)
    for actor in actors:
        actor.record.holder = owner
    line.services.outbox.post(Settle(owner.number, owner.run, CallCompleted(owner.call, _NONE)))
    if any(actor.record.parked for actor in actors):
        _let_in_atomics(line, claim)


def _let_in_atomics(line: ActorLine, lock: ActorClaim) -> None:
    """Those that the new holder has made already must not wait for its own lock."""
    instance = line.cache.get(Instance, lock.owner.number)
    calls = instance.run_state.open if instance and instance.run_state else {}
    for call, (command, _) in calls.items():
        if isinstance(command, ActorsCalled) and command.kind == "atomic":
            claim = line.claims.get(replace(lock.owner, call=call))
            if claim is not None and claim.parked is not None and claim.parked[0] in lock.actors:
                actor = line.actor(claim.parked[0])
                line.claims.unpark(claim, actor.record)
                _park(line, claim, actor)
                line.give_turn(actor)


def let_pass(line: ActorLine, lock: CallRef, actor: LiveActor) -> None:
    """A run's message has joined an inbox, and must come before a lock that the run waits for."""
    if (claim := line.claims.get(lock)) is not None and not claim.is_granted:
        claim.after[claim.actors.index(actor.address)] = actor.record.tail
        line.claims.put(claim)


def on_release(line: ActorLine, message: ReleaseLocks) -> None:
    holder = message.holder
    claims = (
        [line.claims.get(holder)] if holder.call else line.claims.of_run(holder.number, holder.run)
    )
    for claim in claims:
        if claim is None or claim.kind != "lock":
            continue
        line.claims.delete(claim.owner)
        if claim.parked is not None:
            line.claims.unpark(claim, line.actor(claim.parked[0]).record)
        for actor in map(line.actor, claim.actors) if claim.is_granted else ():
            actor.messages.unlock()
            actor.record.active_at = line.batch.now.uptime
            line.give_turn(actor, is_first=True)
