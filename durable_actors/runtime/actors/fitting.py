"""Fits an actor's state to today's class, by a migration if need be, or blocks the actor."""

from __future__ import annotations

import math
from contextvars import Context

from durable_actors.model.errors import CodecFailed, DurableError
from durable_actors.model.payloads import encoding
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.protocol import Wake
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.tables.actors.records import DamagedState
from durable_actors.runtime.turn.services import Services

_BLOCKED = frozenset({State.DRIFT, State.BUG, State.OBSTACLE, State.DAMAGE})


class _Fitting:
    def __init__(self, line: ActorLine, actor: LiveActor) -> None:
        self._line, self._actor = line, actor

    def __str__(self) -> str:
        return f"the migration of {self._actor}"

    def give_up(self, line: str) -> None:
        self._actor.block(f"its migration ran for longer than step_limit at {line}")
        self._line.services.pacing.on_stuck(self._actor.address[0])
        self._line.put_first([self._line.current])


def fits(line: ActorLine, actor: LiveActor, is_read: bool = False) -> bool:
    """Whether it may run a method. If this gets stuck, the line's current item is handled again."""
    if actor.is_blocked and not (is_read and actor.lacks_room):
        return False
    if actor.fitted is not None:
        return True
    services, state, record = line.services, actor.state, actor.record
    if record.is_in_doubt or isinstance(state, DamagedState):
        actor.block(state.reason if isinstance(state, DamagedState) else record.reason)
        return False
    try:
        known = services.registry.actor(actor.address[0])
        if state is None:
            actor.fitted = known.defaults
        else:
            check_plain(services, state)
            arguments = known.fit, state, record.version, record.lengths or {}, record.retired
            actor.fitted = services.watchdog.run(_Fitting(line, actor), Context().run, *arguments)
        if record.lengths:
            known.check_keys(record.lengths, actor.rows)
        if actor.fitted is not state:
            services.tables.pipeline.screen(actor.fitted)
    except DurableError as error:
        actor.block(str(error))
        return False
    if record.reason and not actor.is_blocked:  # whoever has ended that, what waits must go on
        record.reason, actor.retry_at, record.active_at = "", math.inf, line.batch.now.uptime
        line.give_turn(actor)
    return True


def check_plain(services: Services, item: object) -> None:
    """Raise `CodecFailed`, with the cause, if the codec could not decode some of it."""
    if (codec := services.settings.codec) is not None:
        for field in encoding.encoded_fields(item):
            encoding.plain(codec, field)
            raise CodecFailed("the codec could not decode it; resume the actor to try again")


def adopt(actor: LiveActor) -> None:
    """Store the state as today's class has it. A read-only method must not bring this about."""
    if actor.state is not None:
        known, record = actor.services.registry.actors[actor.address[0]], actor.record
        if known.version != record.version:
            record.revision, record.retired = record.revision + 1, known.lacks(record.lengths or ())
        actor.state, record.version = actor.fitted, known.version


def reason_now(line: ActorLine, actor: LiveActor) -> str:
    """Why it is blocked, as far as today's code has been tried."""
    if actor.record.running is not None and not actor.record.is_in_doubt:
        instance = line.cache.get(Instance, actor.record.running)
        if instance is not None and instance.state is State.RETRYING:
            instance.tell(Wake())  # if it is blocked again, those who wait will hear of it
        return instance.record.reason if instance and instance.state in _BLOCKED else ""
    is_paced = line.services.pacing.must_wait(actor.address[0])
    return actor.record.reason if actor.is_blocked or not (is_paced or fits(line, actor)) else ""
