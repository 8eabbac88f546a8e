"""One peer's connection, as the broker sees it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

import zmq

from durable_broker import protocol
from durable_broker.acceptor import Acceptor, SystemSocket
from durable_broker.addresses import Socket
from durable_broker.framing import Framer
from durable_broker.keys import Holder
from durable_broker.peers import Peer
from durable_broker.protocol import Item

#: With this much waiting to be read by a peer, it is asked to repeat its requests later.
MAX_BACKLOG_BYTES = 64 * 1024 * 1024
MAX_BACKLOG_ITEMS = 400_000
#: A refused peer that sends this many more frames is not waiting to hear why.
_LAST_WORDS = 16

_FIRST_PART, _LAST_PART = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)


class Service(Protocol):
    """Answers requests. It is called on the broker's thread."""

    def on_request(self, caller: Connection, ticket: int, payload: bytes) -> None:
        """Call `caller.reply` or `caller.put_off` with this ticket, now or later."""

    def on_gone(self, caller: Connection) -> None: ...


class Connection:
    def __init__(
        self,
        socket: Socket,
        address: bytes,
        framer: Framer | None,
        holder: Holder | None,
        unsent: dict[Connection, None],
    ) -> None:
        self.socket = socket
        self.address = address
        self._reply_to = address if framer else address + protocol.INBOX
        #: A peer in this process has no framer, as its frames need neither checks nor pacing.
        self.is_remote = framer is not None
        self._framer = framer
        #: Whose key it came with. A peer on a local socket has none, and may do anything.
        self.holder = holder
        self.is_greeted = False
        self.is_closed = False
        self.peer: Peer | None = None
        #: The size of each request that the service has yet to answer, by ticket.
        self.open_requests: dict[int, int] = {}
        self.open_bytes = 0
        #: How long the peer has taken none of what waits for it.
        self.stalled_for = 0.0
        self._unsent = unsent
        self._items: list[Item] = []
        self._next_frame: bytes | None = None
        self._new_bytes = 0
        self.source: SystemSocket | None = None

    def __str__(self) -> str:
        return f"the peer with key {self.holder.name!r}" if self.holder else "a local peer"

    @property
    def role(self) -> str | None:
        return self.holder.role if self.holder else None

    @property
    def is_congested(self) -> bool:
        waiting = self._framer.backlog_bytes if self._framer else 0
        return waiting + self._new_bytes > MAX_BACKLOG_BYTES

    @property
    def backlog_items(self) -> int:
        return self._framer.backlog_items if self._framer else 0

    def open_request(self, ticket: int, size: int) -> None:
        self.open_requests[ticket] = size
        self.open_bytes += size

    def reply(self, ticket: int, payload: bytes) -> None:
        self.open_bytes -= self.open_requests.pop(ticket, 0)
        if self.is_congested:
            self.post([(protocol.AGAIN, ticket)])
        else:
            self._new_bytes += len(payload)
            self.post([(protocol.REPLY, ticket, payload)])

    def put_off(self, ticket: int) -> None:
        """In place of a reply: have the peer send this request again later."""
        self.open_bytes -= self.open_requests.pop(ticket, 0)
        self.post([(protocol.AGAIN, ticket)])

    def read(self, frame: bytes) -> Sequence[Item]:
        if self._framer is None:
            return protocol.read_trusted(frame)
        if self.source is not None:
            self.source.on_read(len(frame))
        items = self._framer.read(frame)
        if self._framer.has_work:  # it may owe a receipt, or have been given room
            self._unsent[self] = None
        return items

    def start_pacing(self) -> None:
        if self._framer is not None:
            self._framer.start_pacing()

    def probe(self) -> None:
        if self._framer is not None:
            self._framer.probe()
            self._unsent[self] = None

    def post(self, items: list[Item]) -> None:
        if not self.is_closed:
            self._items += items
            self._unsent[self] = None

    def send(self, is_closing: bool = False) -> bool:
        """Send what the peer has room for. Returns False if it is gone."""
        framer = self._framer
        if framer is not None:
            framer.post(self._items)
            self._items, self._new_bytes = [], 0
        while True:
            if self._next_frame is None and framer is not None:
                self._next_frame = framer.next_frame(is_closing)
            elif self._next_frame is None and self._items:
                self._next_frame, self._items, self._new_bytes = protocol.frame(self._items), [], 0
            if self._next_frame is None:
                self._unsent.pop(self, None)
                return True
            try:
                self.socket.send(self._reply_to, _FIRST_PART)
                self.socket.send(self._next_frame, _LAST_PART)
            except zmq.ZMQError as error:
                return error.errno == zmq.EAGAIN
            self._next_frame, self.stalled_for = None, 0.0

    def refuse(self, reason: str) -> None:
        """Tell the peer why it is dropped, if it has room to hear."""
        with contextlib.suppress(zmq.ZMQError):
            self.socket.send(self._reply_to, _FIRST_PART)
            self.socket.send(protocol.frame([(protocol.REFUSED, reason)]), _LAST_PART)

    def close(self) -> None:
        self.is_closed = True
        self._unsent.pop(self, None)
        self._items, self._framer, self._next_frame = [], None, None


class Expelled:
    """Connections that were refused, from the refusal until they are cut.

    ZeroMQ sends from a thread of its own, so a cut made at once would overtake the reason for it.
    """

    def __init__(self, acceptor: Acceptor) -> None:
        self._acceptor = acceptor
        self._new: dict[tuple[Socket, bytes], Connection] = {}
        self._old: dict[tuple[Socket, bytes], Connection] = {}
        self._frames: Counter[Connection] = Counter()

    def __bool__(self) -> bool:
        return bool(self._new or self._old)

    def add(self, connection: Connection) -> None:
        self._new[connection.socket, connection.address] = connection

    def swallows(self, socket: Socket, address: bytes) -> bool:
        """Whether a frame from this sender is to be ignored."""
        connection = self._new.get((socket, address)) or self._old.get((socket, address))
        if connection is not None:
            self._frames[connection] += 1
            if self._frames[connection] >= _LAST_WORDS:
                self._cut(connection)
                self.add(connection)  # more of its frames may be queued
        return connection is not None

    def sweep(self) -> None:
        """Cut those that have had from one sweep to the next to hear why."""
        for sender, connection in self._old.items():
            self._cut(connection)
            if sender not in self._new:
                del self._frames[connection]
        self._old, self._new = self._new, {}

    def _cut(self, connection: Connection) -> None:
        if connection.source is not None:
            self._acceptor.cut(connection.source)
