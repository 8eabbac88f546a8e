"""After a deploy that gives a class an `idle_ttl` or shortens it, sets its actors' alarms anew."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.runtime.hosting.cache import Cache

_CURSOR = "idle"
_PAGE = 100

#: By class: the `idle_ttl` that its actors have, or that they are getting from this id on, and the
#: uptime since which it has had one. Before that, a message that changed nothing left no trace.
_Known = dict[str, tuple[float, str | None, float]]


class IdleCheck:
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
