"""Keeps the task queues short. Calls that do not fit in theirs are *parked*, and stay on disk.

A history is the durable form of a call, so parking writes nothing. All that is kept of a parked
call is a bit for its instance's number. When the queue has room, that instance is told to fill it.

A queue takes or refuses all the calls of an instance, which keeps their order. One that is under
way may go past the parked ones, up to twice the bounds, as it goes ahead in the queue itself.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterator
from itertools import chain, islice

from durable_actors.model.ports import Transport
from durable_broker import Route

#: A queue is full with the calls of this many instances, or with this many bytes. Then it still
#: takes a few instances, so that one with many calls cannot shut the others out.
MOST_INSTANCES, MOST_BYTES, LEAST_INSTANCES = 4_000, 16 * 1024 * 1024, 4
#: All queues together are full at this many times `MOST_BYTES`.
_QUEUES = 4
PER_TURN = 1_000
_BLOCK = 1_024


class _Numbers:
    """A set of instance numbers, at about a bit each. It is iterated by block, oldest first."""

    def __init__(self) -> None:
        self.blocks: dict[int, int] = {}

    def __contains__(self, number: int) -> bool:
        return bool(self.blocks.get(number // _BLOCK, 0) >> number % _BLOCK & 1)

    def __iter__(self) -> Iterator[int]:
        for block, bits in self.blocks.items():
            while bits:
                yield block * _BLOCK + (bits & -bits).bit_length() - 1
                bits &= bits - 1

    def toggle(self, number: int) -> None:
        if bits := self.blocks.get(number // _BLOCK, 0) ^ 1 << number % _BLOCK:
            self.blocks[number // _BLOCK] = bits
        else:
            del self.blocks[number // _BLOCK]


class TaskQueue:
    """The engine's accounts of one route. Only `admits` may be called before a turn's commit."""

    def __init__(self, route: Route, transport: Transport) -> None:
        self.route, self._transport = route, transport
        #: The first set is emptied before any of the second is served, so nobody waits for ever.
        self._sets = _Numbers(), _Numbers()
        #: How many calls are parked, and how many more than one each instance has.
        self.parked = 0
        self._more: dict[int, int] = {}
        self._usual_size = 1
        # The load, with what this turn has added.
        self._turn: object = None
        self._groups: Collection[Hashable] = ()
        self._count = self._size = self._others_size = self._latest = 0

    def __contains__(self, number: int) -> bool:
        return number in self._sets[0] or number in self._sets[1]

    def admits(self, turn: object, number: int, size: int, follows: bool, is_next: bool) -> bool:
        """Count a task in, unless it must be parked. `is_next` says that its wait is over."""
        if turn is not self._turn:
            self._read_load(turn)
        if number != self._latest:
            if number not in self._groups:
                is_behind = self.parked and not (follows or is_next)
                if is_behind or (self._count >= LEAST_INSTANCES and self._is_full(1 + follows)):
                    self._usual_size = size or self._usual_size  # a refill asks with none
                    return False
                self._count += 1
            self._latest = number
        self._size += size
        return True

    def _read_load(self, turn: object) -> None:
        self._groups, self._size, total = self._transport.load(self.route)
        self._turn, self._count, self._latest = turn, len(self._groups), 0
        self._others_size = max(total - self._size, 0)

    def _is_full(self, share: float) -> bool:
        return (
            self._count >= share * MOST_INSTANCES
            or self._size >= share * MOST_BYTES
            or self._size + self._others_size >= share * MOST_BYTES * _QUEUES
        )

    def room(self) -> int:
        """For about how many parked instances. It waits until that is worth a turn."""
        self._read_load(None)
        least = LEAST_INSTANCES - self._count
        if self._is_full(0.75):
            return max(least, 0)
        by_size = (MOST_BYTES - self._size) // self._usual_size
        return min(max(min(MOST_INSTANCES - self._count, by_size), least, 1), PER_TURN)

    def next_in_line(self) -> list[int]:
        if not self._sets[0].blocks:
            self._sets = self._sets[::-1]
        return list(islice(chain(*self._sets), self.room()))

    def change(self, number: int, calls: int | None) -> None:
        """So many more of an instance's calls are parked. With None, it has none left."""
        holder = next((numbers for numbers in self._sets if number in numbers), None)
        old = 0 if holder is None else 1 + self._more.pop(number, 0)
        new = 0 if calls is None else max(old + calls, 0)
        self.parked += new - old
        if new > 1:
            self._more[number] = new - 1
        if bool(new) != bool(old):
            (holder or self._sets[1]).toggle(number)


class Overflow:
    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        #: By activity name and options. A queue that is new is checked for a worker.
        self.queues: dict[object, TaskQueue] = {}
        self._by_route: dict[Route, TaskQueue] = {}
        #: Those with parked calls.
        self.crowded: dict[TaskQueue, None] = {}

    def add_queue(self, key: object, route: Route) -> TaskQueue:
        if route not in self._by_route:
            self._by_route[route] = TaskQueue(route, self._transport)
        self.queues[key] = self._by_route[route]
        return self.queues[key]

    def change(self, queue: TaskQueue, number: int, calls: int | None) -> None:
        queue.change(number, calls)
        if queue.parked:
            self.crowded[queue] = None
        else:
            self.crowded.pop(queue, None)

    def tidy(self) -> None:
        """Between turns, forget the routes that a program has made up as it went."""
        if len(self.queues) > 10_000 + len(self.crowded):
            self._by_route = {queue.route: queue for queue in self.crowded}
            self.queues.clear()

    def has_room(self) -> bool:
        return any(queue.room() for queue in self.crowded)

    def depths(self) -> Counter[tuple[str, str]]:
        """How many calls are parked, by name and queue."""
        depths = Counter[tuple[str, str]]()
        for queue in self.crowded:
            depths[queue.route.name, queue.route.queue] += queue.parked
        return depths
