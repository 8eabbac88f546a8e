"""The actors that are in memory, and the line of those that have something to do.

When it is over a bound, the actor that was touched longest ago goes, as in any LRU cache. But for
one that has only just been loaded, what counts is the touch *before* this one. In a cycle over more
actors than fit, the newcomer then goes again and the others stay, where plain LRU would always
evict the one that is needed next. One that is touched twice in a short time does get in.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from math import inf
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from durable_actors.model.info import CacheInfo
from durable_actors.model.ports import Reply
from durable_actors.runtime.hosting.protocol import BASE_BYTES, Handlers, Hosted, Residency, Wake
from durable_actors.runtime.hosting.thrashing import Thrashing
from durable_actors.runtime.turn.services import Services

H = TypeVar("H", bound=Hosted)

#: How many times `cache_size` may be kept of the actors that are busy.
BUSY_FACTOR = 100
#: With no `cache_size`, how many are kept of those that wait and are cheap to load.
MOST_CHEAP = 2_000
#: Of this many evicted actors it remembers the last touch, since a query leaves none in the store.
_MOST_GHOSTS = 2_000
#: The seconds for which one turn measures actors, unless the cache is far over its bound.
_MEASURING = 0.1
#: While it fills, one actor is measured this often.
_SAMPLES = 32
#: However small the cache, a turn may make this many bytes of new actors.
_LEAST_TURN = 16 * 1024 * 1024


class Kind(NamedTuple):
    """A kind of actor, as the loop knows it."""

    actor: type[Hosted]
    handlers: Handlers
    #: Calls `Cache.build`, unless the store has no actor of this kind with that number.
    load: Callable[[Cache, int], Hosted | None]
    #: By type, what finds the actor for a request or for another actor's message, and tells it.
    requests: Mapping[type, Callable[[Cache, Any, Reply], None]]
    messages: Mapping[type, Callable[[Cache, Any], None]]
    #: How much reason there is to keep one in memory after a turn.
    residency: Callable[[Any], Residency] = lambda actor: "done"


class Cache:
    def __init__(self, services: Services, kinds: Iterable[Kind], last_number: int) -> None:
        self.services = services
        self._kinds = {kind.actor: kind for kind in kinds}
        self.last_number = last_number
        #: The first and last number that `create` has given out in this turn.
        self._created: tuple[int, int] | None = None
        self.live: dict[int, Hosted] = {}
        #: Actors with something to do, and all that were touched in this turn.
        self.ready: deque[Hosted] = deque()
        self._touched: dict[int, Hosted] = {}
        #: Those that may be evicted, and those of them that count towards `cache_size`.
        self._kept: OrderedDict[int, Hosted] = OrderedDict()
        self._idle: OrderedDict[int, Hosted] = OrderedDict()
        self._ghosts: OrderedDict[int, float] = OrderedDict()
        #: The bytes of all that are live. Those in `_heavier` are due to be measured.
        self.used = 0
        self._heavier: dict[int, Hosted] = {}
        self._grown = 0
        self._thrashing = Thrashing(services.settings)

    def get(self, kind: type[H], number: int) -> H | None:
        """The actor, if there is one of this kind. It will be run in this turn."""
        if (actor := self.live.get(number)) is None:
            if (actor := self._kinds[kind].load(self, number)) is None:
                return None
            self.live[number] = actor
            self.services.pacing.note_loaded(actor.weigh())
        if not isinstance(actor, kind):
            return None
        if not actor.is_ready:
            actor.is_ready = True
            self.ready.append(actor)
            self._touched[number] = actor
        return actor

    def is_loading(self, kind: type[H], number: int) -> bool:
        """Load an actor, or a slice of it. If this is true, call it again in the next turn."""
        if number in self.live:
            return False
        return self.services.loading.is_unfinished(lambda: self.get(kind, number))

    def wake(self, number: int) -> bool:
        """Returns whether there is such an actor."""
        for kind in self._kinds:
            if (actor := self.get(kind, number)) is not None:
                actor.tell(Wake())
                return True
        return False

    def build(self, kind: type[H], number: int, *state: Any) -> H:
        return kind(self.services, self._kinds[kind].handlers, number, *state)

    def create(self, kind: type[H], *state: Any) -> H:
        number = self.new_number()
        self._created = self._created[0] if self._created else number, number
        actor = self.live[number] = self.build(kind, number, *state)
        self.get(kind, number)
        return actor

    def new_number(self) -> int:
        """One that is never stored costs no write."""
        self.last_number += 1
        return self.last_number

    def touch(self, actor: Hosted) -> None:
        """Have an actor that another works on flushed, and kept if it has only just been built."""
        self.live[actor.number] = self._touched[actor.number] = actor

    def let_go(self, actor: Hosted) -> None:
        """Write one that was touched and has nothing to run, in a turn that touches too many."""
        actor.flush()
        del self._touched[actor.number]
        self._evict(actor.number)

    def touched(self, kind: type[H]) -> Iterator[H]:
        return (actor for actor in list(self._touched.values()) if isinstance(actor, kind))

    def flush(self) -> None:
        """Before a commit: turn all that has happened into writes."""
        for actor in self._touched.values():
            actor.flush()
        if self._created is not None:
            self.services.tables.note_created(*self._created, self.services.batch.now.wall)
            self._created = None

    def spill(self, actor: Hosted) -> None:
        """Write the newest actor and let go of it, in a turn that makes too many to keep."""
        if len(self._touched) * BASE_BYTES > max(
            self.services.settings.cache_memory // 2, _LEAST_TURN
        ):
            assert self.ready[-1] is actor
            actor.flush()
            del self._touched[self.ready.pop().number]
            self._evict(actor.number)

    def info(self) -> CacheInfo:
        memory, now = self.services.settings.cache_memory, self.services.batch.now.elapsed
        reloaded, is_thrashing = self._thrashing.reloaded_events, self._thrashing.is_on(now)
        return CacheInfo(len(self.live), self.used, memory, reloaded, is_thrashing)

    def tidy(self) -> None:
        """After a commit: let go of what is done, and of what exceeds the cache."""
        kept, idle, settings = self._kept, self._idle, self.services.settings
        now, size = self.services.batch.now.elapsed, settings.cache_size
        counted = ("cheap",) if size is None else ("cheap", "idle")
        # Each that was loaded in this turn, by its touch before. Of equals, the newest goes first.
        newcomers: list[tuple[float, int]] = []
        reloaded = 0
        for number, actor in self._touched.items():
            residency = self._kinds[type(actor)].residency(actor)
            if not actor.weight and actor.last_active > self.services.opened_at:
                reloaded += actor.load_cost()
            if residency == "done":
                self._evict(number)
                continue
            if kept.pop(number, None) is None and residency != "pinned":
                newcomers.append((max(actor.last_active, self._ghosts.pop(number, -inf)), -number))
            if residency != "pinned":
                kept[number] = actor
            if idle:
                idle.pop(number, None)
            if residency in counted:
                idle[number] = actor
            actor.last_active = now
            if (weight := actor.weigh()) != actor.weight:
                self._reweigh(actor, weight)
        self._thrashing.note(now, reloaded, len(self._touched), self.services.pacing.replayed_for)
        self._touched = {}
        most = MOST_CHEAP if size is None else size
        if len(idle) > most:
            self._shrink(idle, newcomers, lambda: len(idle) > most)
        if size is not None and len(kept) - len(idle) > size * BUSY_FACTOR:
            self._shrink(kept, newcomers, lambda: len(kept) - len(idle) > size * BUSY_FACTOR)
        if self._grown > settings.cache_memory // _SAMPLES and self._heavier:
            self._grown = 0
            self._measure_one()  # or guesses that are too low would never be put right
        if self.used > settings.cache_memory:
            self._fit_memory(newcomers, settings.cache_memory)

    def _reweigh(self, actor: Hosted, weight: int) -> None:
        self.used += weight - actor.weight
        self._grown += max(weight - max(actor.weight, BASE_BYTES), 0)
        actor.weight = weight
        if weight > 2 * max(actor.measured, BASE_BYTES):
            self._heavier[actor.number] = actor

    def _fit_memory(self, newcomers: list[tuple[float, int]], most: int) -> None:
        # A guess counts all that an actor was ever given, and it may have kept little of that.
        ends = monotonic() + _MEASURING
        while self.used > most and self._heavier:
            if monotonic() > ends and self.used < 2 * most:
                return
            self._measure_one()
        # The last one stays, however large: to load it for each step would take no less memory.
        self._shrink(
            self._kept, newcomers, lambda: self.used > most and len(self._kept) > bool(most)
        )

    def _measure_one(self) -> None:
        actor = self._heavier.popitem()[1]
        actor.measure()
        actor.measured = actor.weigh()
        was_far_too_low = actor.measured > 1.25 * actor.weight
        self.used += actor.measured - actor.weight
        actor.weight = actor.measured
        for other in list(self._heavier.values()) if was_far_too_low else ():
            self._reweigh(other, other.weigh())  # by the ratio that this has taught

    def _shrink(
        self,
        order: OrderedDict[int, Hosted],
        newcomers: list[tuple[float, int]],
        is_over: Callable[[], bool],
    ) -> None:
        candidates = sorted((each for each in newcomers if -each[1] in order), reverse=True)
        while order and is_over():
            victim = next(iter(order.values()))
            last_active, number = victim.last_active, victim.number
            if candidates and candidates[-1][0] <= last_active:
                number, last_active = -candidates.pop()[1], self.services.batch.now.elapsed
            self._evict(number)
            self._ghosts[number] = last_active
            if len(self._ghosts) > _MOST_GHOSTS:
                self._ghosts.popitem(last=False)

    def _evict(self, number: int) -> None:
        actor = self.live.pop(number)
        if actor.weight:
            self.used -= actor.weight
            self._kept.pop(number, None)
            self._idle.pop(number, None)
            self._heavier.pop(number, None)
        actor.evict()

    def roll_back(self) -> None:
        """After a failed commit: forget the actors that are ahead of the store."""
        self._created = None
        self.evict(list(self._touched))

    def evict(self, numbers: list[int]) -> None:
        for number in numbers:
            self._evict(number)
        self._touched = {}
        self.ready.clear()
