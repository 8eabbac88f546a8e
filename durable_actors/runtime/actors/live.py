"""One actor in memory. It has only packed state, so there is nothing to roll back or to share."""

from __future__ import annotations

import copy
import logging
import math

from durable_actors.model.actor_requests import NOBODY
from durable_actors.model.actors.changes import ActorSnapshot, Address, actor_label
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.info import Status
from durable_actors.model.limits import printable
from durable_actors.model.logs import loggable
from durable_actors.model.requests import Outcome
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.protocol import Handlers, Hosted
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.runtime.tables.actors.records import ActorRecord, PackedState, StoredActor
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.tables.keys import ELAPSED
from durable_actors.runtime.turn.effects import AnswerRequests, SetAlarm
from durable_actors.runtime.turn.room import NO_ROOM
from durable_actors.runtime.turn.services import Services

#: About what it takes in memory, besides its state.
_BASE_BYTES = 2_500


class LiveActor(Hosted):
    def __init__(
        self,
        services: Services,
        handlers: Handlers,
        number: int,
        cache: Cache,
        address: Address,
        stored: StoredActor | None,
    ) -> None:
        super().__init__(services, handlers, number)
        self.cache, self.address, self._stored = cache, address, stored
        self.record = ActorRecord(number) if stored is None else copy.copy(stored.record)
        #: A change makes a new dict.
        self.state = None if stored is None else stored.state
        #: The state as today's class has it, once that has been worked out.
        self.fitted: PackedState | None = None
        #: Today's code has failed it. A stored block is tried again whenever the actor is loaded.
        self.is_blocked = False
        #: It is blocked by damage to its messages. Its timers rest, or they would meet that again.
        self.is_damaged = False
        #: Its record cannot be read. It stands in for that actor, blocked, and is never stored.
        self.damage: StoreDamaged | None = None
        #: When a block for lack of room is tried again.
        self.retry_at = math.inf
        if self.lacks_room and self.record.due is not None:
            self.retry_at = self.record.due
        #: The line has an item that will give it its next turn.
        self.is_in_line = False
        #: No claim is parked before this place.
        self.first_parked: bytes | None = None
        self.messages = Inbox(services.tables, self.record, self.on_damage)
        self.rows = TableRows(services.tables, number, services.settings.max_value_size)
        services.numbers[address] = number

    def __str__(self) -> str:
        return actor_label(self.address)

    @property
    def exists(self) -> bool:
        return self.state is not None or self.record.is_in_use

    @property
    def is_stored(self) -> bool:
        return self._stored is not None

    @property
    def lacks_room(self) -> bool:
        """Whether its stored block is only for want of room in the store."""
        return self.record.reason.startswith(NO_ROOM)

    def snapshot(self) -> ActorSnapshot:
        assert self.fitted is not None
        known, lengths = self.services.registry.actors[self.address[0]], self.record.lengths or {}
        if lengths and not lengths.keys() <= known.tables.keys():  # a migration has retired some
            lengths = {name: length for name, length in lengths.items() if name in known.tables}
        return ActorSnapshot(*self.address, self.fitted, lengths, known.version)

    def block(self, reason: str) -> None:
        reason = self.tables.pipeline.screened_reason(printable(reason))
        self.is_blocked, self.fitted, self.record.reason = True, None, printable(reason)
        if self._stored is None or self._stored.record.reason != self.record.reason:
            news = loggable(self.services.settings.codec, self.record.reason)
            self.batch.log(logging.ERROR, "%s is blocked: %s", str(self), news)
        for number in (self.number, NOBODY.number) if self.record.parked else (self.number,):
            self.batch.add(AnswerRequests(number, Outcome(Status.BLOCKED, "")))  # they ask again

    def on_damage(self, damage: StoreDamaged) -> None:
        """A method's changes may be half stored, so it keeps its fitted state."""
        fitted = self.fitted
        if not self.record.is_in_doubt:
            self.block(f"its messages cannot be read: {damage}")
        self.is_blocked, self.is_damaged, self.fitted = True, True, fitted

    def try_again(self) -> None:
        self.is_blocked, self.fitted, self.retry_at = self.damage is not None, None, math.inf
        self.is_damaged = False

    def expires_at(self) -> float:
        """The uptime at which `idle_ttl` deletes it, as things stand."""
        known = self.services.registry.actors.get(self.address[0])
        if known is None or known.idle_ttl is None or self.state is None or self.record.is_in_use:
            return math.inf
        if self.record.reason:  # it is refusing the messages that would keep it
            return math.inf
        return max(self.record.active_at, self.services.idle_since[known.name]) + known.idle_ttl

    def flush(self) -> None:
        record, stored = self.record, self._stored
        if not self.exists or self.damage is not None:
            record.reason, record.busy, record.due, self._stored = "", False, None, None
            if stored is not None:
                self.services.actors.put(self.address, stored, None)
            return
        waits = record.held_tail > record.held_head if record.holder else record.queued
        record.busy = bool(record.reason or ((waits or record.parked) and not record.running))
        self._set_due()
        if stored is None or record != stored.record or self.state is not stored.state:
            self._stored = StoredActor(copy.copy(record), self.state)
            self.services.actors.put(self.address, stored, self._stored)

    def _set_due(self) -> None:
        record, now = self.record, self.batch.now
        timer = math.inf if record.next_timer is None or self.is_damaged else record.next_timer
        due = min(timer, self.retry_at, max(now.elapsed_of_uptime(self.expires_at()), 0.0))
        # An alarm that is too early costs one needless wake. Moving it would cost every message.
        old = record.due
        if old is None or due < old or (old <= now.elapsed and not self.services.is_offline):
            record.due = None if due == math.inf else due
            if record.due is not None:
                self.batch.add(SetAlarm(ELAPSED, due, self.number))

    def weigh(self) -> int:
        return _BASE_BYTES + (sum(map(len, self.state.values())) if self.state else 0)

    def load_cost(self) -> int:
        return 0

    def evict(self) -> None:
        del self.services.numbers[self.address]
        self.state = self.fitted = self._stored = None  # it is in a cycle, and may not go for long
