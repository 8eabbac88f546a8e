"""Sees to `idle_ttl` where an actor's own alarm cannot: after a deploy, and in a full store."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice, takewhile
from typing import ClassVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.limits import Urgency
from durable_actors.model.requests import Rejection, Traits
from durable_actors.runtime.actors import changes
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.tables.keys import ELAPSED

_CURSOR = "idle"
_PAGE = 100

#: By class: the `idle_ttl` that its actors have, or that they are getting from this id on, and the
#: uptime since which it has had one. Before that, a message that changed nothing left no trace.
_Known = dict[str, tuple[float, str | None, float]]


class IdleCheck:
    """Sets the alarms of a class anew, once it has been given an `idle_ttl` or a shorter one."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._services = cache, cache.services
        self.roll_back()

    def roll_back(self) -> None:
        data = self._services.tables.cursor(_CURSOR)
        self._stored = msgspec.msgpack.decode(data, type=_Known) if data else {}
        self._known: _Known = {}
        for name, known in self._services.registry.actors.items():
            if (ttl := known.idle_ttl) is not None:
                first = self._services.idle_since.get(name, self._services.batch.now.uptime)
                before, start, since = self._stored.get(name, (math.inf, None, first))
                self._known[name] = ttl, "" if ttl < before else start, since
                self._services.idle_since[name] = since

    def due(self) -> float:
        is_done = all(start is None for _, start, _ in self._known.values())
        return math.inf if is_done and self._known == self._stored else 0.0

    def work(self, has_time: Callable[[], bool]) -> None:
        for name, (ttl, start, since) in self._known.items():
            if start is not None:
                try:
                    page = list(islice(self._services.actors.scan(name, start=start), _PAGE + 1))
                except StoreDamaged:  # no scan gets past it, so the next engine tries again
                    del self._known[name]
                    break
                rest = page.pop()[0][1] if len(page) > _PAGE else None
                self._known[name] = ttl, rest, since
                for _, stored in page:
                    self._cache.wake(stored.record.number)
                break
        self._stored = dict(self._known)
        self._services.tables.put_cursor(_CURSOR, msgspec.msgpack.encode(self._known))


class ExpireIdle(msgspec.Struct):
    """The engine's own request. Like a purge, it may use the last room of a full store."""

    traits: ClassVar[Traits] = Traits(urgency=Urgency.PURGING)


class IdleExpiry:
    """No alarm rings while work rests for lack of room, and these are what would make room."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._services = cache, cache.services
        self._is_asked = False
        #: The overdue alarm with which the next look begins, and the same if this one is committed.
        self._start = self._next = 0.0, 0

    def ask(self) -> None:
        if self._services.idle_since and not (self._is_asked or self._services.is_offline):
            self._is_asked = True
            self._services.ask_self(ExpireIdle(), self._on_answer)

    def on_expire(self, request: ExpireIdle) -> None:
        now, deleted = self._services.batch.now, 0
        alarms = self._services.tables.alarms(ELAPSED, self._start)
        page = list(islice(takewhile(lambda alarm: alarm[0] <= now.elapsed, alarms), 10 * _PAGE))
        self._next = page[-1] if len(page) == 10 * _PAGE else (0.0, 0)
        for due, number in page:
            actor = self._cache.get(LiveActor, number)
            if actor is not None and not now.is_before_uptime(actor.expires_at()):
                changes.wipe(actor)
                if (deleted := deleted + 1) == _PAGE:
                    self._next = due, number
                    break

    def _on_answer(self, answer: object) -> None:
        self._is_asked = False
        if not isinstance(answer, Rejection):
            self._start = self._next
