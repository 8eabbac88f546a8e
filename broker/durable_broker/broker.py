"""The broker: a dispatcher behind a ZeroMQ socket, driven by its owner's thread."""

from __future__ import annotations

import zmq

from durable_broker import protocol
from durable_broker.dispatcher import Dispatcher, Report
from durable_broker.waiting import Waiter

_SNDMORE = int(zmq.SNDMORE)


class Broker(Dispatcher):
    """Call `wait`, `receive` and `flush` in a loop, from one thread at a time."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str) -> None:
        super().__init__()
        self._socket = context.socket(zmq.ROUTER)
        self._socket.linger = 0
        self._socket.router_mandatory = True
        self._socket.hwm = 0  # credits are the bound
        self._socket.bind(address)
        self._waiter = Waiter(self._socket)
        self.wake = self._waiter.wake

    def wait(self, timeout: float) -> None:
        self._waiter.wait(0 if self.reports else timeout)

    def receive(self) -> list[Report]:
        """What has become of tasks since the last call."""
        while self._waiter.has_input():
            address, frame = self._socket.recv(), self._socket.recv()
            self.handle(address, protocol.decode(frame))
        reports, self.reports = self.reports, []
        return reports

    def flush(self) -> None:
        """Hand out queued tasks. Watched ones leave with the flush after their report."""
        self._send()
        self.assign()
        if not any(kind == "taken" for kind, _, _ in self.reports):
            self._send()

    def close(self) -> None:
        self._waiter.close()
        self._socket.close()

    def _send(self) -> None:
        for address, peer in list(self.peers.items()):
            if peer.outbox:
                items, peer.outbox = peer.outbox, []
                try:
                    self._socket.send(address, _SNDMORE)
                    self._socket.send(protocol.encode(items))
                except zmq.ZMQError:
                    self.reports = self.receive()  # it has gone, but may have sent results first
                    self.lose(address)
