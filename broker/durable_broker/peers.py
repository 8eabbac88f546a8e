"""What the broker knows of one consumer. It outlives the consumer's connections."""

from __future__ import annotations

from collections import Counter

from durable_broker import protocol
from durable_broker.greetings import Offer
from durable_broker.protocol import Item
from durable_broker.queues import QueuedTask, Route

#: The lane of a claimed task until its holder's offer arrives.
UNKNOWN_LANE = ""


class Peer:
    def __init__(self, key: str, id: str, is_local: bool = False) -> None:
        #: The name of its key. It is empty for a peer that needs none.
        self.key = key
        self.id = id
        #: It is in the broker's process, so it neither outlives the broker nor reconnects.
        self.is_local = is_local
        self.about: dict[str, str] = {}
        self.offer = Offer({}, {})
        self.used: dict[str, int] = {}
        self.held: dict[bytes, QueuedTask] = {}
        #: The lane, name and size of each held task that is not small, and their sums.
        self.large: dict[bytes, tuple[str, str, int]] = {}
        self._lane_bytes, self._name_bytes = Counter[str](), Counter[str]()
        self.outbox: list[Item] = []
        self.is_draining = False
        #: While it is not connected: how much longer its tasks are kept for it.
        self.patience: float | None = None
        #: It was connected to the previous broker, and we cannot know what it holds.
        self.is_expected = False

    def take_offer(self, offer: Offer) -> None:
        self.offer = offer
        if self.used.pop(UNKNOWN_LANE, 0):
            for task in self.held.values():
                if task.lane == UNKNOWN_LANE:
                    task.lane = offer.lanes.get(task.name, UNKNOWN_LANE)
                    self.used[task.lane] = self.used.get(task.lane, 0) + 1
        self.used = {lane: count for lane, count in self.used.items() if count}

    def serves(self, name: str, queue: str) -> bool:
        offer = self.offer
        return name in offer.lanes and (offer.queues is None or queue in offer.queues)

    def lane(self, name: str, has_rate: bool) -> str:
        lane = self.offer.lanes[name]
        return protocol.PROMPT_LANE if has_rate and lane == protocol.AHEAD_LANE else lane

    def room(self, route: Route, has_rate: bool) -> int:
        if self.patience is not None or self.is_draining or not self.serves(*route[:2]):
            return 0
        lane = self.lane(route.name, has_rate)
        if route.name in self.offer.paused or (self.large and self._is_full(lane, route.name)):
            return 0
        return self.offer.credits.get(lane, 0) - self.used.get(lane, 0)

    def charge(self, task: QueuedTask, has_rate: bool) -> bool:
        """Count a large task that it is being given. Returns whether it has room for another."""
        lane, size = self.lane(task.name, has_rate), len(task.payload)
        self.large[task.id] = lane, task.name, size
        self._lane_bytes[lane] += size
        self._name_bytes[task.name] += size
        return not self._is_full(lane, task.name)

    def discharge(self, task_id: bytes) -> None:
        lane, name, size = self.large.pop(task_id)
        self._lane_bytes -= Counter({lane: size})
        self._name_bytes -= Counter({name: size})

    def _is_full(self, lane: str, name: str) -> bool:
        """A lane that is full still takes the names that have no part in that."""
        most = self.offer.sizes.get(lane)
        return most is not None and self._lane_bytes[lane] >= most and name in self._name_bytes
