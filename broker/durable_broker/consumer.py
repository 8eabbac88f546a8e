"""A consumer's connection to a broker."""

from __future__ import annotations

from collections import deque
from typing import Protocol

import zmq

from durable_broker import protocol
from durable_broker.protocol import Item
from durable_broker.waiting import Waiter


class Handler(Protocol):
    """What a consumer calls, on the thread that runs it. No call may block."""

    def on_task(self, task_id: bytes, name: str, payload: bytes) -> None: ...

    def on_cancel(self, task_id: bytes) -> None: ...

    def on_idle(self) -> float | None:
        """Called after each batch. Returns how soon to be called again at the latest."""


class Consumer:
    """One thread calls `run`. Any thread may call the rest, and what they send is batched."""

    def __init__(self, context: zmq.Context[zmq.Socket[bytes]], address: str) -> None:
        self._socket = context.socket(zmq.DEALER)
        self._socket.hwm = 0  # credits are the bound
        self._socket.linger = 0
        self._socket.connect(address)
        self._waiter = Waiter(self._socket)
        self.wake = self._waiter.wake
        self._outbox: deque[Item] = deque()
        self._stopping = False

    def offer(self, lanes: dict[str, str], credits: dict[str, int]) -> None:
        self._post((protocol.OFFER, dict(lanes), credits))

    def finish(self, task_id: bytes, payload: bytes | None) -> None:
        """Queue a task's result, or with None give it up as lost. Call `wake` afterwards."""
        self._outbox.append((protocol.DONE, task_id, payload))

    def note(self, task_id: bytes, payload: bytes) -> None:
        self._post((protocol.NOTE, task_id, payload))

    def give_back(self, task_id: bytes) -> None:
        """Return a task that was not started."""
        self._post((protocol.RETURN, task_id))

    def stop(self) -> None:
        """Make `run` return. The broker counts every task that is still held as lost."""
        self._stopping = True
        self.wake()

    def run(self, handler: Handler) -> None:
        timeout: float | None = 0
        try:
            while not self._stopping:
                self._waiter.wait(timeout)
                while self._waiter.has_input():
                    for item in protocol.decode(self._socket.recv()):
                        if item[0] == protocol.TASK:
                            handler.on_task(item[1], item[2], item[3])
                        else:
                            handler.on_cancel(item[1])
                timeout = handler.on_idle()
                self.flush()
        finally:
            self._outbox.append((protocol.BYE,))
            self.flush()
            self._waiter.close()
            self._socket.close()

    def flush(self) -> None:
        """Send now. Only for the thread that runs the consumer, or before one does."""
        outbox = self._outbox
        if outbox:
            self._socket.send(protocol.encode([outbox.popleft() for _ in range(len(outbox))]))

    def _post(self, item: Item) -> None:
        self._outbox.append(item)
        self.wake()
