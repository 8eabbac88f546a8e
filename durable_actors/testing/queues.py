"""The task queues of an engine that is turned by hand."""

from __future__ import annotations

from durable_broker import Peer
from durable_broker.dispatcher import Dispatcher
from durable_broker.protocol import Item


class Queues(Dispatcher):
    """The broker without its sockets. What it would send waits in `sent`."""

    def __init__(self, lease: float) -> None:
        super().__init__(lease)
        self.sent: dict[Peer, list[Item]] = {}

    def wait(self, timeout: float) -> None:
        """Whoever turns the loop moves the clock instead."""

    def wake(self) -> None:
        """Nothing ever sleeps."""

    def _post_outboxes(self) -> None:
        for peer in self.peers.values():
            if peer.outbox:
                self.sent.setdefault(peer, []).extend(peer.outbox)
                peer.outbox = []
