"""Which queued task goes next, and to whom.

Higher priorities go first. Lines of equal priority take turns, as groups do within a line. A
task goes to the consumer with most credit left, if its name's limits allow.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

from durable_broker.greetings import Limits
from durable_broker.peers import Peer
from durable_broker.protocol import SMALL_BYTES
from durable_broker.queues import Line, QueuedTask, Route

#: Starts that are this close, as a share of the period, are remembered together and as if all
#: were the latest. That bounds the memory, and can only make the limit stricter.
_GRAIN = 1 / 32


class Window:
    """Keeps the starts of a task name within `count` in any `period`."""

    def __init__(self, batches: Iterable[Iterable[float]] = ()) -> None:
        #: For each batch of starts: when it was opened, when it stops counting, and its size.
        self.batches = [list(batch) for batch in batches]

    def room(self, count: int, period: float, now: float) -> int:
        self.batches = [batch for batch in self.batches if batch[1] > now]
        return count - int(sum(batch[2] for batch in self.batches if _end(batch, period) > now))

    def add(self, started: int, period: float, now: float) -> None:
        if self.batches and now - self.batches[-1][0] < period * _GRAIN:
            self.batches[-1][1:] = now + period, self.batches[-1][2] + started
        else:
            self.batches.append([now, now + period, started])

    def opens_at(self, period: float, now: float) -> float:
        return min(end for batch in self.batches if (end := _end(batch, period)) > now)


def _end(batch: list[float], period: float) -> float:
    """When a batch stops counting. A period that was since shortened applies to it too."""
    return min(batch[1], batch[0] + period * (1 + _GRAIN))


class Assigner:
    def __init__(self, peers: Mapping[Any, Peer]) -> None:
        self._peers = peers
        self.lines: dict[Route, Line] = {}
        #: How many tasks of each name consumers hold.
        self.running: Counter[str] = Counter()
        self.windows: dict[str, Window] = {}
        self.windows_changed = False
        #: When a rate next lets a queued task go.
        self.opens_at: float | None = None

    def push(self, task: QueuedTask, route: Route, group: Hashable) -> None:
        line = self.lines.get(route)
        if line is None:
            line = self.lines[route] = Line()
        line.push(task, group)

    def is_expected(self, name: str) -> bool:
        """Whether a consumer of the previous broker may be running tasks of this name."""
        return any(peer.is_expected and name in peer.offer.lanes for peer in self._peers.values())

    def assign(self, clock: Callable[[], float]) -> Iterator[tuple[Peer, list[QueuedTask]]]:
        self.opens_at = None
        levels: dict[int, list[Route]] = {}
        for route in self.lines:
            levels.setdefault(route.priority, []).append(route)
        for _, routes in sorted(levels.items(), reverse=True):
            is_shared = len(routes) > 1 or len(self._peers) > 1
            while routes:
                served = []
                for route in routes:
                    if given := self._serve(route, is_shared, clock):
                        yield given
                        if route in self.lines:
                            served.append(route)
                routes = served

    def hand(self, peer: Peer, tasks: list[QueuedTask], lane: str) -> None:
        """Make `peer` the holder of tasks of one name."""
        held = peer.held
        for task in tasks:
            task.is_queued, task.holder, task.lane = False, peer, lane
            held[task.id] = task
        peer.used[lane] = peer.used.get(lane, 0) + len(tasks)
        self.running[tasks[0].name] += len(tasks)

    def _serve(
        self, route: Route, is_shared: bool, clock: Callable[[], float]
    ) -> tuple[Peer, list[QueuedTask]] | None:
        at_once, rate = self._limits(route)
        peer, room = None, 0
        for candidate in self._candidates(route, rate is not None):
            if (free := candidate.room(route, rate is not None)) > room:
                peer, room = candidate, free
        if peer is None:
            return None
        if is_shared:
            room = 1 + min(room, self.lines[route].size) // 16
        if at_once is not None:
            room = (
                0 if self.is_expected(route.name) else min(room, at_once - self.running[route.name])
            )
        if rate is not None and room > 0:
            window, now = self.windows.setdefault(route.name, Window()), clock()
            if (room := min(room, window.room(*rate, now))) <= 0:
                opens_at = window.opens_at(rate[1], now)
                self.opens_at = min(opens_at, self.opens_at or opens_at)
        if room <= 0:
            return None
        line = self.lines.pop(route)
        tasks: list[QueuedTask] = []
        while len(tasks) < room and (task := line.pop()) is not None:
            tasks.append(task)
            if len(task.payload) > SMALL_BYTES and not peer.charge(task, rate is not None):
                break
        if line.size:
            self.lines[route] = line  # now the last in turn
        if not tasks:
            return None
        self.hand(peer, tasks, peer.lane(route.name, rate is not None))
        if rate is not None:
            self.windows[route.name].add(len(tasks), rate[1], clock())
            self.windows_changed = True
        return peer, tasks

    def _candidates(self, route: Route, has_rate: bool) -> Iterable[Peer]:
        if route.turn is None:
            return self._peers.values()
        able = [peer for peer in self._peers.values() if peer.room(route, has_rate) > 0]
        return able and [able[route.turn % len(able)]]

    def _limits(self, route: Route) -> Limits:
        """The strictest of the limits that the task and the consumers give for its name."""
        at_once, rate = route.concurrency, route.rate
        for peer in self._peers.values():
            if (theirs := peer.offer.limits.get(route.name)) is not None:
                if theirs[0] is not None:
                    at_once = min(theirs[0], at_once or theirs[0])
                if theirs[1] is not None:
                    rate = min(theirs[1], rate or theirs[1], key=lambda rate: rate[0] / rate[1])
        return at_once, rate
