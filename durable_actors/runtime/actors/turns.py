"""Gives each message its turn: at once if its actor is free, and otherwise by way of the inbox."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.errors import Blocked, DurableError, NotFound
from durable_actors.model.failures.failure import Failure
from durable_actors.model.ports import Reply
from durable_actors.runtime.actors import answers, changes, fitting, interceptors, locks, runs
from durable_actors.runtime.actors.line import ActorLine, Arrival, NextTurn
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.actors.steps import DirectStep
from durable_actors.runtime.clock import corrected
from durable_actors.runtime.hosting.protocol import Wake
from durable_actors.runtime.tables.actors.claims import ActorClaim
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.messages import FindDeadlock

#: How many of one actor's timers one turn fires, and how many bytes of all actors' timers.
_MOST_TIMERS, _MOST_TIMER_BYTES = 1_000, 16 * 1024 * 1024


def on_arrival(line: ActorLine, arrival: Arrival) -> None:
    actor, message = line.actor(arrival.address), arrival.message
    if arrival.delay:
        message.sender = None  # it arrives when it is due, as anyone's
        answers.put_off(line, actor, message, None)
        actor.messages.delay(message, changes.due_after(line, message, arrival.delay))
    elif may_run(line, actor, message):
        run_now(line, actor, message, None)
    else:
        enqueue(line, actor, message, None, arrival.locks)


def may_run(line: ActorLine, actor: LiveActor, message: ActorMessage) -> bool:
    """Whether a message that has just come need not wait for anything."""
    record = actor.record
    if record.holder is None:
        is_free = not (record.running or record.queued or record.parked)
    else:
        is_first = record.held_head == record.held_tail and not record.running
        is_free = is_first and actor.messages.is_from_holder(message.sender)
    name = f"{actor.address[0]}.{message.method}"
    is_due = is_free and not line.must_wait(name, is_ask=message.is_ask)
    return is_due and fitting.fits(line, actor)


def run_now(line: ActorLine, actor: LiveActor, message: ActorMessage, reply: Reply | None) -> None:
    if not _handle(line, actor, message, reply):
        if reply is not None:
            raise Blocked(f"{actor} is blocked: {actor.record.reason}")
        enqueue(line, actor, message, None)
    elif actor.record.running is not None:
        _claim(line, actor, message)


def enqueue(
    line: ActorLine,
    actor: LiveActor,
    message: ActorMessage,
    reply: Reply | None,
    awaited_locks: Sequence[int] = (),
) -> None:
    answers.put_off(line, actor, message, reply)
    actor.messages.append(message)
    line.services.room.largest_inbox.note(actor.number, actor.record.queued, [message.arguments])
    if message.sender is not None:
        for call in awaited_locks:
            locks.let_pass(line, replace(message.sender, call=call), actor)
        if _claim(line, actor, message) and (actor.record.running or actor.record.holder):
            line.tell(FindDeadlock(message.sender.number, [message.sender.call]))
    if actor.record.running is None:
        line.give_turn(actor)


def _claim(line: ActorLine, actor: LiveActor, message: ActorMessage) -> bool:
    if not message.is_ask or message.sender is None:
        return False
    line.claims.put(ActorClaim(message.sender, "ask", line.cache.new_number(), [actor.address]))
    return True


def on_proceed(line: ActorLine, item: NextTurn) -> None:
    """It takes one message, and goes to the back of the line, so that all actors get on."""
    actor = line.actor(item.address)
    record, actor.is_in_line = actor.record, False
    if record.running is not None or line.services.is_offline:
        return
    if record.reason and not (record.queued or actor.is_blocked):
        if line.services.pacing.must_wait(actor.address[0]):
            return line.postpone(actor, actor.address[0])
        fitting.fits(line, actor)
    if record.parked and not actor.is_blocked and locks.try_next(line, actor):
        return
    if actor.is_blocked or (message := actor.messages.first()) is None:
        return
    if line.must_wait(name := f"{actor.address[0]}.{message.method}", is_ask=message.is_ask):
        return line.postpone(actor, name)
    if not fitting.fits(line, actor):
        return
    actor.messages.remove_first()
    line.services.room.largest_inbox.note(actor.number, record.queued, ())
    line.give_turn(actor, is_first=bool(record.parked))
    has_claim = message.is_ask and message.sender is not None
    claim = line.claims.get(message.sender) if message.sender and has_claim else None
    if claim is not None:
        line.claims.delete(claim.owner)
    if not (is_handled := _handle(line, actor, message, None)):
        actor.messages.put_back(message)
    if claim is not None and (record.running is not None or not is_handled):
        line.claims.put(claim)


def _handle(line: ActorLine, actor: LiveActor, message: ActorMessage, reply: Reply | None) -> bool:
    """Returns False if the actor has been blocked instead. It must fit."""
    services = line.services
    if (alarm := message.alarm) is not None and not actor.messages.is_set(alarm):
        return not actor.is_damaged
    try:
        if services.settings.codec is not None:
            fitting.check_plain(services, message)
    except DurableError as error:
        actor.block(f"its next message cannot be read: {error}")
        return False
    if alarm is not None:
        actor.messages.clear_alarm(alarm[0])
    method = services.registry.actors[actor.address[0]].methods.get(message.method)
    if method is None:  # since the message was accepted
        try:
            services.registry.method(MethodCall(*actor.address, message.method))
        except NotFound as error:
            failure, calls = Failure.of(error), [(actor.address, message.method)]
            if services.settings.interceptors:
                interceptors.message_ending(services, calls, message, failure)
            answers.fail(line, actor, message, reply, failure)
    elif method.is_async:
        runs.begin(line, actor, method, message, reply)
    elif DirectStep(line, actor, [(actor, method, message.arguments)], message, reply).take():
        if alarm is not None:
            actor.messages.restore_alarm(alarm, line.batch.now.elapsed)
        return False
    return True


def _is_put_off_again(actor: LiveActor, message: ActorMessage, since: float, delay: float) -> bool:
    """If it is due only by a downtime from before it was sent."""
    due, message.timing = corrected(since, actor.services.loading.credits) + delay, None
    if due <= actor.batch.now.elapsed:
        return False
    if message.alarm is None:
        actor.messages.delay(message, due)
    else:
        actor.messages.set_alarm(message.alarm[0], message, due)
    return True


def on_wake(actor: LiveActor, message: Wake) -> None:
    """What has fallen due goes ahead of all that arrives in this turn."""
    line, now, record = ActorLine.of(actor.cache), actor.batch.now, actor.record
    arrivals = []
    if record.next_timer is not None and record.next_timer <= now.elapsed:
        # Each may have to be written to an inbox, which costs some times its size.
        left = min(_MOST_TIMER_BYTES, line.services.room.allowance // 4) - line.fired
        for due in actor.messages.take_due(now.elapsed, _MOST_TIMERS, left):
            line.fired += len(due.arguments)
            if due.timing is not None and _is_put_off_again(actor, due, *due.timing):
                continue
            address, due.target = due.target or actor.address, None
            if due.alarm is not None and address != actor.address:
                actor.messages.clear_alarm(due.alarm[0])
                due.alarm = None
            arrivals.append(Arrival(address, due))
    if actor.retry_at <= now.elapsed:
        actor.try_again()
    if not arrivals and not now.is_before_uptime(actor.expires_at()):
        changes.wipe(actor)
    line.put_first([*arrivals, NextTurn(actor.address)])
