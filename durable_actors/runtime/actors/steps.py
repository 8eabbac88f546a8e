"""Runs a `def` method, or those of an `atomic`, and stores all that they have done or nothing."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import msgspec

from durable_actors.model import ids
from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.errors import AlreadyExists, Blocked, DurableError, StoreFull, TimedOut
from durable_actors.model.events import Created, WorkflowTold
from durable_actors.model.failures.failure import Failure
from durable_actors.model.limits import check_size
from durable_actors.model.ports import Reply
from durable_actors.runtime.actors import answers, changes, fitting, interceptors
from durable_actors.runtime.actors.line import ActorLine, Arrival
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.instances import metadata, starts
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.streams import Stream
from durable_actors.runtime.turn.effects import WakeRequests
from durable_actors.runtime.turn.room import NO_ROOM, PATIENCE
from durable_actors.store.room.accounts import cost_of
from durable_actors.workflow.actors.methods import Method
from durable_actors.workflow.machine import MethodTold, Transaction, Unfit

#: About what a row takes besides its key and value.
_ROW_BYTES = 60
#: A method, with its actor and its packed arguments.
Part = tuple[LiveActor, Method[..., Any], bytes]
#: What a method's tell sets off.
_Effect = Arrival | tuple[WorkflowTold, Created]


class DirectStep:
    """One message. For an `atomic`, it only says who waits, and there is no one `actor`."""

    __slots__ = ("_actor", "_began", "_line", "_message", "_parts", "_reply", "_transaction")

    def __init__(
        self,
        line: ActorLine,
        actor: LiveActor | None,
        parts: Sequence[Part],
        message: ActorMessage,
        reply: Reply | None,
    ) -> None:
        self._line, self._actor, self._parts = line, actor, parts
        self._message, self._reply = message, reply

    def __str__(self) -> str:
        actor, method, _ = self._parts[0]
        return f"method {method.attribute!r} of {actor}" if self._actor else "an atomic"

    def take(self) -> LiveActor | None:
        """Returns the actor that this has blocked, if any. The message then has not been handled.

        All its actors must fit. Raises `StoreFull` if a client waits, and there is no room.
        """
        line, services = self._line, self._line.services
        size, wall = services.settings.max_value_size, line.batch.now.wall
        self._transaction = done = Transaction(services.registry, wall, size, self._seed)
        self._began = time.perf_counter() if services.settings.interceptors else None
        calls = [(method, data, each.snapshot(), each.rows) for each, method, data in self._parts]
        problem = services.watchdog.run(self, done.carry_out, calls)
        if isinstance(problem, Unfit):
            blocked = line.actor(problem.address)
            if self._reply is not None and all(each.is_readonly for _, each, _ in self._parts):
                raise Blocked(f"{self} cannot run: {problem.reason}")  # and changes nothing
            blocked.block(problem.reason)
            return blocked
        if problem is not None:
            self._fail(problem)
            return None
        try:
            result = done.results[0] if self._actor else msgspec.msgpack.encode(done.results)
            check_size(result, size, "the results")
            effects = self._effects(done) if done.told else []
            self._screen(done, result)
        except DurableError as error:
            self._fail(Failure.of(error))
            return None
        if done.changes and (blocked_for_room := self._find_room(done)) is not None:
            return blocked_for_room
        if self._began is not None:
            self._report(self._began, None)
            for arrival in (each for each in effects if isinstance(each, Arrival)):
                arrival.message.headers = self._message.headers
        self._store(done, effects)
        answers.conclude(line, self._actor, self._message, self._reply, result)
        return None

    def give_up(self, line: str) -> None:
        self._transaction.run.disabled = True
        services = self._line.services
        for _, method, _ in self._parts:
            services.pacing.on_stuck(method.name)
        limit = services.settings.step_limit or 0
        problem = f"ran for {limit:g} s (step_limit) at {line}; move that work into an activity"
        self._fail(Failure.of(TimedOut(f"the method {problem}")))

    @property
    def _seed(self) -> partial[bytes]:
        """A bound method would make a cycle with the transaction, and work for the collector."""
        return partial(answers.seed_of, self._line, self._message)

    def _report(self, began: float, failure: Failure | None) -> None:
        calls = [(actor.address, method.attribute) for actor, method, _ in self._parts]
        seconds = time.perf_counter() - began
        interceptors.message_ending(self._line.services, calls, self._message, failure, seconds)

    def _fail(self, failure: Failure) -> None:
        if self._began is not None:
            self._report(self._began, failure)
        for actor, method, _ in self._parts:
            if not method.is_readonly:
                self._note_message(actor)
        answers.fail(self._line, self._actor, self._message, self._reply, failure)

    def _note_message(self, actor: LiveActor) -> None:
        known = actor.services.registry.actors[actor.address[0]]
        if actor.state is not None and actor.state is not actor.fitted:
            fitting.adopt(actor)
        if (
            known.idle_ttl is not None
        ):  # any other is not written for a message that changes nothing
            actor.record.active_at = actor.batch.now.uptime

    def _effects(self, done: Transaction) -> list[_Effect]:
        """Raises unless all its tells can be taken."""
        line, seed, headers = self._line, self._seed(), self._message.headers
        effects, counts, started = list[_Effect](), Counter[object](), dict[str, WorkflowTold]()
        for told in done.told:
            # As in a run, a tell is known by what it says and by its count among equal ones.
            what = (
                told.call if isinstance(told, MethodTold) else (told.name, told.id, told.arguments)
            )
            counts[digest := msgspec.msgpack.encode(what)] += 1
            own = ids.derive(seed.hex(), "message", counts[digest], digest)
            if isinstance(told, MethodTold):
                call = told.call
                message = ActorMessage(call.method, call.arguments, own, headers=headers)
                effects.append(Arrival((call.actor, call.id), message, told.delay))
            elif told.id is not None and (first := started.setdefault(told.id, told)) is not told:
                if (first.name, first.arguments) != (told.name, told.arguments):
                    raise AlreadyExists(f"the id {told.id!r} was told with two different calls")
            elif (created := starts.check_told(line.cache, told, own)) is not None:
                effects.append((told, created))
        targets = Counter(each.address for each in effects if isinstance(each, Arrival))
        for address, count in targets.items():
            changes.check_inbox(line.actor(address), count)
        return effects

    def _screen(self, done: Transaction, result: bytes) -> None:
        for address, each in done.changes.items():
            if each.alarms:
                actor = self._line.actor(address)
                if actor.record.messages + len(each.alarms) > actor.services.settings.max_inbox:
                    names = each.alarms.keys() - dict(actor.messages.alarms()).keys()
                    changes.check_inbox(actor, sum(each.alarms[n] is not None for n in names))
        for address, name in {(address, notice.stream) for address, notice in done.published}:
            # These raise for damage while nothing has been stored.
            number = self._line.actor(address).number
            Stream(self._line.tables, number, name)
            self._line.tables.store.get(keys.STREAMS + number.to_bytes(8), b"")
        if (pipeline := self._line.tables.pipeline).is_screening:
            pipeline.screen([done.changes, done.told, done.published, result])

    def _find_room(self, done: Transaction) -> LiveActor | None:
        """A client's message is new work, unless it makes room. Any other waits for room."""
        line, room = self._line, self._line.services.room
        # Rows that grow by little and little must not take the room that the others go on in.
        has_rows = any(each.tables for each in done.changes.values())
        if self._reply is None and not (room.is_rationed or has_rows):
            return None
        size = sum(len(notice.value) for _, notice in done.published)
        size += sum(len((t.call if isinstance(t, MethodTold) else t).arguments) for t in done.told)
        rows, makes_room = len(done.published) + len(done.told), False
        for address, each in done.changes.items():
            more = changes.size_of(each)
            size, rows = size + more[0], rows + more[1]
            makes_room = makes_room or changes.make_room(line.actor(address), each)
        if self._reply is not None and size and not makes_room:
            line.tables.admit(size + _ROW_BYTES * rows, changes.room_to_drain(line))
        elif (room.is_rationed or has_rows) and not room.take(
            cost_of(size, rows), makes_room or has_rows, makes_room
        ):
            problem = f"{NO_ROOM}{self}, which writes {size:,} bytes"
            if self._reply is not None:
                raise StoreFull(f"{problem}; purge instances, raise max_size or free the disk")
            actor = self._parts[0][0]
            actor.block(f"{problem}. It carries on by itself once there is room")
            actor.retry_at = line.batch.now.elapsed + PATIENCE
            return actor
        return None

    def _store(self, done: Transaction, effects: list[_Effect]) -> None:
        line, services = self._line, self._line.services
        for address, each in done.changes.items():
            actor, known = line.actor(address), services.registry.actors[address[0]]
            self._note_message(actor)
            base = known.defaults if each.is_deleted or actor.fitted is None else actor.fitted
            changes.apply(line, actor, each, base, self._message)
            line.written += actor.weigh() if each.state else 0
            line.written += changes.size_of(each)[0] if each.tables else 0
            if actor.state is not None:
                actor.fitted, actor.record.version = actor.state, known.version
        for address, notice in done.published:
            actor, known = line.actor(address), services.registry.actors[address[0]]
            if actor.state is not None or not done.changes[address].is_deleted:
                changes.bring_about(actor, known.defaults)
                actor.record.has_streams, actor.record.version = True, known.version
                metadata.add_to_stream(services, actor.number, notice)
                line.batch.add(WakeRequests(NOBODY.number, ("streams", *address)))
        if effects:
            line.inbox += (each for each in effects if isinstance(each, Arrival))
            for told, created in (each for each in effects if isinstance(each, tuple)):
                starts.start_told(line.cache, told, created, self._message.headers)
