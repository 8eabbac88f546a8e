"""The line through which all that is addressed to actors goes. There is a new one for each turn.

It is empty before each commit: a message that cannot be handled yet is put in its actor's inbox.
Users' code may get stuck, and another thread then goes on with the line. So whoever runs such code
first puts in the line all that is to happen afterwards.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import msgspec

from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.limits import Urgency
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.protocol import Handlers, Hosted
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.actors.records import ActorRecord, StoredActor
from durable_actors.runtime.turn.services import Services
from durable_actors.store.room.accounts import cost_of

#: However quick they are, so many methods end a turn's slice: its commit has all that they write.
MOST_STEPS = 20_000
#: Beyond this many actors, a turn writes those that it has touched and lets go of them.
_MOST_TOUCHED = 4_000
#: The same two bounds, in bytes.
_MOST_WRITTEN = _MOST_LOADED = 16 * 1024 * 1024
#: In place of a request's answer: whoever it was passed on to gives that.
ANSWERED = object()


class Arrival(msgspec.Struct, gc=False):
    """A message that has been accepted, and is not stored yet."""

    address: Address
    message: ActorMessage
    delay: float = 0.0
    #: The locks on this actor that its run waits for, which must not come before it.
    locks: Sequence[int] = ()


class NextTurn(msgspec.Struct, gc=False):
    """An actor may have a message or a claim whose turn has come."""

    address: Address


class ActorLine(Hosted):
    def __init__(self, services: Services, handlers: Handlers, number: int, cache: Cache) -> None:
        super().__init__(services, handlers, number)
        self.cache, self.claims = cache, Claims(services.tables)
        #: The item that is being handled.
        self.current: Any = None
        self._touched: dict[Address, LiveActor] = {}
        #: Those that it has let go of while they were blocked. One try is enough for a turn.
        self._blocked: set[Address] = set()
        self._steps = self._loaded = 0
        #: About how many bytes its methods have written.
        self.written = 0
        #: The size of the arguments of the alarms and delayed messages that have fired.
        self.fired = 0

    @classmethod
    def of(cls, cache: Cache) -> ActorLine:
        line = cache.get(cls, NOBODY.number)
        assert line is not None
        return line

    @property
    def steps(self) -> int:
        """How many methods have been let run in this turn."""
        return self._steps

    def run(self) -> None:
        inbox, handlers = self.inbox, self._handlers
        while inbox:
            item = self.current = inbox.popleft()
            handlers[type(item)](self, item)
            if len(self._touched) > _MOST_TOUCHED or self._loaded > _MOST_LOADED:
                self._let_go()
        self.current = None

    def _let_go(self) -> None:
        touched, self._touched, self._loaded = self._touched, {}, 0
        for actor in touched.values():
            if not actor.is_ready:
                self.cache.let_go(actor)
                if actor.is_blocked:
                    self._blocked.add(actor.address)

    def flush(self) -> None:
        """It has nothing of its own."""

    def actor(self, address: Address) -> LiveActor:
        """One that does not exist is blank, and is not stored unless something changes that."""
        if (actor := self._touched.get(address)) is None:
            number = self.services.numbers.get(address)
            live = None if number is None else self.cache.live[number]
            if not isinstance(live, LiveActor):
                live = load(self.cache, address)
                self._loaded += live.weigh() if self._touched else 0  # one alone may stay
                if address in self._blocked:
                    self._blocked.remove(address)
                    live.is_blocked = bool(live.record.reason)
            actor = self._touched[address] = live
            self.cache.touch(actor)
        return actor

    def record_of(self, address: Address) -> ActorRecord:
        """Only to look at. To ask this of very many actors does not fill the memory."""
        has_room = len(self._touched) < _MOST_TOUCHED and self._loaded < _MOST_LOADED
        if has_room or address in self.services.numbers:
            if (actor := self.actor(address)).damage is not None:
                raise actor.damage
            return actor.record
        stored = self.services.actors.get(address)
        return ActorRecord(0) if stored is None else stored.record

    def note_moved(self, message: ActorMessage) -> None:
        """A stored message is written again elsewhere, and takes its room twice for a while."""
        self.written += len(message.arguments)
        if self.services.room.is_rationed:
            self.services.room.spend(cost_of(len(message.arguments), 1))

    def put_first(self, items: Iterable[object]) -> None:
        self.inbox.extendleft(reversed(list(items)))

    def give_turn(self, actor: LiveActor, is_first: bool = False) -> None:
        if is_first:
            self.inbox.appendleft(NextTurn(actor.address))
        elif not actor.is_in_line:
            actor.is_in_line = True
            self.inbox.append(NextTurn(actor.address))

    def must_wait(self, *methods: str, is_ask: bool = False) -> bool:
        """Whether a step with these methods must wait for a later turn. If not, it is counted.

        Ask once for a step, since only the first of a lane is sure to be let through. Each class
        has a lane for its asks, and one for all else.
        """
        services = self.services
        pacing, room = services.pacing, services.room
        if services.is_offline:
            return True
        if (pacing.is_strict and self.is_suspect(*methods)) or room.urgency is not _PROGRESS:
            return True
        if room.is_rationed and room.is_spent:
            return True
        if not pacing.has_time() or self._steps >= MOST_STEPS or self.written > _MOST_WRITTEN:
            actor_class = methods[0].rpartition(".")[0] if methods else ""
            if self.written > _MOST_WRITTEN:
                pacing.cut_short()  # to wake as many again would only load their state in vain
            if not pacing.has_overtime((actor_class, is_ask)):
                return True
        self._steps += 1
        return False

    def is_suspect(self, *methods: str) -> bool:
        """Whether they must wait because code has just been stuck."""
        return self.services.pacing.is_strict and self._suspect(methods) is not None

    def postpone(self, actor: Hosted, *methods: str) -> None:
        """Have it woken when a step with these methods need no longer wait."""
        actor_class = actor.address[0] if isinstance(actor, LiveActor) else ""
        self.services.pacing.postpone(actor.number, self._suspect(methods), actor_class)

    def _suspect(self, methods: Iterable[str]) -> str | None:
        """The first that has just been stuck, or its class if the migration of that has."""
        names = (name for method in methods for name in (method, method.rpartition(".")[0]))
        return next(filter(self.services.pacing.must_wait, chain(names, [""])), None)


_PROGRESS = Urgency.PROGRESS


def load(cache: Cache, address: Address) -> LiveActor:
    try:
        return build(cache, address, cache.services.actors.get(address))
    except StoreDamaged as damage:
        actor = build(cache, address, None)
        actor.damage = StoreDamaged(f"the record of {actor} cannot be read: {damage}")
        actor.block(f"its record cannot be read: {damage}")
        return actor


def build(cache: Cache, address: Address, stored: StoredActor | None) -> LiveActor:
    number = cache.new_number() if stored is None else stored.record.number
    return cache.build(LiveActor, number, cache, address, stored)
