"""What the broker knows of one consumer. It outlives the consumer's connections."""

from __future__ import annotations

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
        return self.offer.credits.get(lane, 0) - self.used.get(lane, 0)
