"""The two kinds that the loop hosts for actors: each live actor, and the line that they share."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Any

from durable_actors.model import actor_requests as asked
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.actors.changes import actor_label
from durable_actors.model.errors import DurableError, StoreDamaged
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request, rejection
from durable_actors.runtime.actors import administration, arrivals, deadlocks, locks, runs, turns
from durable_actors.runtime.actors.line import ANSWERED, ActorLine, Arrival, NextTurn, build
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.cache import Cache, Kind
from durable_actors.runtime.hosting.protocol import Ask, Handlers, Residency, Wake
from durable_actors.runtime.tables import messages


def _load_actor(cache: Cache, number: int) -> LiveActor | None:
    records = cache.services.actors
    if (address := records.address_of(number)) is None:
        return None
    try:
        return build(cache, address, records.get(address))
    except StoreDamaged as damage:
        text = "%s is blocked: its record cannot be read: %s"
        cache.services.batch.log(logging.ERROR, text, actor_label(address), str(damage))
        return None


def _residency(actor: LiveActor) -> Residency:
    if actor.number in actor.batch.asked_again:
        return "pinned"
    return "cheap" if actor.is_stored else "done"


def _load_line(cache: Cache, number: int) -> ActorLine | None:
    return cache.build(ActorLine, number, cache) if number == NOBODY.number else None


def _route_request(cache: Cache, request: Request[Any], reply: Reply) -> None:
    ActorLine.of(cache).tell(Ask(request, reply))


def _route_message(cache: Cache, message: object) -> None:
    ActorLine.of(cache).tell(message)


def _on_ask(line: ActorLine, ask: Ask) -> None:
    try:
        answer = _REQUESTS[type(ask.request)](line, ask.request, ask.reply)
    except DurableError as error:
        answer = rejection(error)
    if answer is not ANSWERED:
        line.batch.answer(ask.request, ask.reply, answer)


_REQUESTS: dict[type, Callable[[ActorLine, Any, Reply], object]] = {
    asked.AskActor: arrivals.on_ask,
    asked.TellActors: arrivals.on_tell,
    asked.ReadActor: arrivals.on_read,
    asked.AwaitAnswer: arrivals.on_await,
    asked.RedriveMessages: administration.on_redrive,
    asked.DiscardMessages: administration.on_discard,
    asked.TerminateMethod: administration.on_terminate,
    asked.ResumeActor: administration.on_resume,
    asked.DeleteActor: administration.on_delete,
}
_MESSAGES: Handlers = {
    messages.CallActors: arrivals.on_call,
    messages.ReleaseLocks: locks.on_release,
    messages.MethodEnded: runs.on_ended,
    messages.FindDeadlock: deadlocks.on_search,
}

ACTORS = Kind(
    LiveActor, {Wake: turns.on_wake}, _load_actor, requests={}, messages={}, residency=_residency
)
LINE = Kind(
    ActorLine,
    handlers={
        Ask: _on_ask,
        Wake: arrivals.on_wake,
        Arrival: turns.on_arrival,
        NextTurn: turns.on_proceed,
        **_MESSAGES,
    },
    load=_load_line,
    requests=dict.fromkeys(_REQUESTS, _route_request),
    messages=dict.fromkeys(_MESSAGES, _route_message),
)
