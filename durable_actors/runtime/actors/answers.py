"""Says how a message has ended: to its client, to its run, under its key, or in the failed ones."""

from __future__ import annotations

import logging

from msgspec.structs import replace

from durable_actors.model.actor_requests import NOBODY, MethodResult
from durable_actors.model.errors import CodecFailed
from durable_actors.model.events import CallCompleted, CallFailed
from durable_actors.model.failures.failure import Failure
from durable_actors.model.logs import loggable
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Ref
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.tables.actors import outcomes
from durable_actors.runtime.tables.actors.inboxes import ActorMessage, FailedMessage
from durable_actors.runtime.tables.messages import Settle
from durable_actors.runtime.turn.effects import WakeRequests


def seed_of(line: ActorLine, message: ActorMessage) -> bytes:
    if not message.seed:
        message.seed = line.services.random.randbytes(16)
    return message.seed


def put_off(
    line: ActorLine, actor: LiveActor | None, message: ActorMessage, reply: Reply | None
) -> None:
    """A message is about to be stored, and will end later. An `atomic` has no one `actor`."""
    seed_of(line, message)
    if reply is not None:
        made_up = None if message.key else line.services.new_id()
        message.key = message.key or made_up
        line.batch.answers.append((reply, MethodResult(wait=wait_for(actor), key=made_up)))
    if message.key is not None:
        token = outcomes.token_of(actor.address if actor else None, message.key, message.is_kept)
        outcomes.expect(line.tables, token)


def wait_for(actor: LiveActor | None) -> Ref:
    return NOBODY if actor is None else Ref(actor.number, 0.0)


def conclude(
    line: ActorLine,
    actor: LiveActor | None,
    message: ActorMessage,
    reply: Reply | None,
    outcome: bytes | Failure,
    attempts: int = 1,
) -> None:
    failure = outcome if isinstance(outcome, Failure) else None
    value = outcome if isinstance(outcome, bytes) else b""
    if reply is not None:
        line.batch.answers.append((reply, MethodResult(value, failure)))
    if message.key is not None:
        token = outcomes.token_of(actor.address if actor else None, message.key, message.is_kept)
        outcomes.write(line.tables, token, message.is_kept, line.batch.now, outcome)
        if reply is None:
            line.batch.add(WakeRequests(wait_for(actor).number, token))
    if message.is_ask and (sender := message.sender) is not None:
        call = sender.call
        event = (
            CallCompleted(call, value) if failure is None else CallFailed(call, failure, attempts)
        )
        line.services.outbox.post(Settle(sender.number, sender.run, event))


def is_heard(line: ActorLine, message: ActorMessage) -> bool:
    """Whether a failure has a caller to raise it in."""
    if not message.is_ask or (sender := message.sender) is None:
        return message.is_ask
    instance = line.cache.get(Instance, sender.number)
    if instance is None:
        return False
    is_owed = instance.record.sends_in_transit.get(sender.call) == sender.run  # as an undo
    return is_owed or (instance.run_state is not None and instance.record.run == sender.run)


def keep(
    line: ActorLine,
    actor: LiveActor,
    message: ActorMessage,
    failure: Failure,
    instance_id: str | None = None,
) -> None:
    seed_of(line, message)
    kept = replace(message, is_ask=False, sender=None, key=message.key if message.is_kept else None)
    actor.messages.add_failed(FailedMessage(kept, failure, line.batch.now.wall, instance_id))
    line.note_moved(kept)
    news = loggable(line.services.settings.codec, failure)
    text = "method %r of %s failed, and its message is kept: %s"
    line.batch.log(logging.WARNING, text, message.method, str(actor), news)


def fail(
    line: ActorLine,
    actor: LiveActor | None,
    message: ActorMessage,
    reply: Reply | None,
    failure: Failure,
) -> None:
    try:
        line.tables.pipeline.screen(failure)
    except CodecFailed as error:
        failure = Failure.of(error)
    conclude(line, actor, message, reply, failure)
    if is_heard(line, message):
        return
    if actor is not None:
        return keep(line, actor, message, failure)
    news = loggable(line.services.settings.codec, failure)
    line.batch.log(logging.WARNING, "an atomic failed after its run had closed: %s", news)
