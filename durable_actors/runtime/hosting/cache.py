"""The actors that are in memory, and the line of those that have something to do."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from durable_actors.model.ports import Reply
from durable_actors.runtime.hosting.protocol import Handlers, Hosted, Wake
from durable_actors.runtime.turn.services import Services

H = TypeVar("H", bound=Hosted)

#: How many times `cache_size` may be kept of the actors that are busy.
BUSY_FACTOR = 100


class Kind(NamedTuple):
    """A kind of actor, as the loop knows it."""

    actor: type[Hosted]
    handlers: Handlers
    #: Calls `Cache.build`, unless the store has no actor of this kind with that number.
    load: Callable[[Cache, int], Hosted | None]
    #: By type, what finds the actor for a request or for another actor's message, and tells it.
    requests: Mapping[type, Callable[[Cache, Any, Reply], None]]
    messages: Mapping[type, Callable[[Cache, Any], None]]


class Cache:
    def __init__(self, services: Services, kinds: Iterable[Kind], last_number: int) -> None:
        self.services = services
        self._kinds = {kind.actor: kind for kind in kinds}
        self.last_number = self._last_noted = last_number
        self.live: dict[int, Hosted] = {}
        #: Actors with something to do, and all that were touched in this turn.
        self.ready: deque[Hosted] = deque()
        self._touched: dict[int, Hosted] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    def get(self, kind: type[H], number: int) -> H | None:
        """The actor, if there is one of this kind. It will be run in this turn."""
        if (actor := self.live.get(number)) is None:
            if (actor := self._kinds[kind].load(self, number)) is None:
                return None
            self.live[number] = actor
        if not isinstance(actor, kind):
            return None
        if not actor.is_ready:
            actor.is_ready = True
            self.ready.append(actor)
            self._touched[number] = actor
        return actor

    def wake(self, number: int) -> None:
        for kind in self._kinds:
            if (actor := self.get(kind, number)) is not None:
                return actor.tell(Wake())

    def build(self, kind: type[H], number: int, *state: Any) -> H:
        return kind(self.services, self._kinds[kind].handlers, number, *state)

    def create(self, kind: type[H], *state: Any) -> H:
        self.last_number += 1
        actor = self.live[self.last_number] = self.build(kind, self.last_number, *state)
        self.get(kind, actor.number)
        return actor

    def touched(self, kind: type[H]) -> Iterator[H]:
        return (actor for actor in list(self._touched.values()) if isinstance(actor, kind))

    def flush(self) -> None:
        """Before a commit: turn all that has happened into writes."""
        for actor in self._touched.values():
            actor.flush()
        if self.last_number > self._last_noted:
            first, self._last_noted = self._last_noted + 1, self.last_number
            self.services.tables.note_created(first, self.last_number, self.services.batch.now.wall)

    def tidy(self) -> None:
        """After a commit: let go of what is done, and of what exceeds the cache."""
        live, idle, size = self.live, self._idle, self.services.settings.cache_size
        for number, actor in self._touched.items():
            if idle:
                idle.pop(number, None)
            residency = actor.residency()
            if residency == "busy":
                # The newest go first: in a cycle over too many, the oldest are needed next.
                if len(live) - len(idle) > size * BUSY_FACTOR:
                    live.pop(number).evict()
            elif residency == "done":
                del live[number]
            elif residency == "idle":
                idle[number] = None
        self._touched = {}
        while len(idle) > size:
            live.pop(idle.popitem(last=False)[0]).evict()

    def roll_back(self) -> None:
        """After a failed commit: forget the actors that are ahead of the store."""
        self.evict(list(self._touched))

    def evict(self, numbers: list[int]) -> None:
        for number in numbers:
            self._idle.pop(number, None)
            self.live.pop(number).evict()
        self._touched = {}
        self.ready.clear()
