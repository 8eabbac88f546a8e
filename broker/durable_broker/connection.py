"""One peer's connection as the broker sees it, and the account that its key's connections share."""

from __future__ import annotations

import contextlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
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
#: A key may have this many times as much, so that one stalled connection holds up no other.
_BACKLOGS_PER_KEY = 2
#: With this much of a key's items on their way in, its connections send large ones in turn.
MAX_PARTIAL_BYTES = 32 * 1024 * 1024
#: About what an item or a name takes in memory, besides any payload.
_ENTRY_BYTES = 300
#: A refused peer that sends this many more frames is not waiting to hear why.
_LAST_WORDS = 16
_MAX_CALLBACKS = 1_000

_FIRST_PART, _LAST_PART = int(zmq.SNDMORE | zmq.DONTWAIT), int(zmq.DONTWAIT)


class Service(Protocol):
    """Answers requests. It is called on the broker's thread."""

    def on_request(self, caller: Connection, ticket: int, payload: bytes) -> None:
        """Call `caller.reply` or `caller.put_off` with this ticket, now or later."""

    def on_gone(self, caller: Connection) -> None: ...


class Account:
    """The memory that the connections of one key take together."""

    def __init__(self) -> None:
        self.connections: set[Connection] = set()
        self.open_requests = self.open_bytes = 0
        self.unread_bytes = 0


class Uploads:
    """The large items that are coming in on some connections. It keeps their sum in bounds.

    Beyond the limit, only the one that has come furthest goes on. Each of the others stops within
    a window, since its connection is sent no receipts.
    """

    def __init__(self) -> None:
        self._sizes: dict[Connection, int] = {}
        self._bytes = 0
        self._held: set[Connection] = set()

    def note(self, connection: Connection) -> None:
        """Call it when the connection has read a part, or has closed."""
        size, before = connection.partial_bytes, self._sizes.pop(connection, 0)
        self._bytes += size - before
        if size:
            self._sizes[connection] = size
        if size <= before:
            self._release(connection)
        if self._bytes <= MAX_PARTIAL_BYTES:
            for each in list(self._held):
                self._release(each)
            return
        self._release(first := max(self._sizes, key=self._sizes.__getitem__))
        if size > protocol.FRAME_BYTES and connection is not first:
            self._held.add(connection)
            connection.hold(True)

    def _release(self, connection: Connection) -> None:
        if connection in self._held:
            self._held.remove(connection)
            connection.hold(False)


class Connection:
    def __init__(
        self,
        socket: Socket,
        address: bytes,
        framer: Framer | None,
        holder: Holder | None,
        account: Account,
        uploads: Uploads,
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
        self.account, self._uploads = account, uploads
        account.connections.add(self)
        self.is_greeted = False
        self.is_closed = False
        self.peer: Peer | None = None
        #: The size of each request that the service has yet to answer, by ticket.
        self.open_requests: dict[int, int] = {}
        #: How long the peer has taken none of what waits for it.
        self.stalled_for = 0.0
        self._unsent = unsent
        self._items: list[Item] = []
        self._next_frame: bytes | memoryview | None = None
        #: The replies that the peer has yet to read, as its account has them.
        self._unread_bytes = 0
        #: What is to be called once the peer has read a reply. It waits in the first until the
        #: reply has left, and in the second with the number of bytes that had been sent by then.
        self._when_sent: deque[Callable[[], None]] = deque(maxlen=_MAX_CALLBACKS)
        self._when_read: deque[tuple[int, Callable[[], None]]] = deque(maxlen=_MAX_CALLBACKS)
        self.source: SystemSocket | None = None

    def __str__(self) -> str:
        return f"the peer with key {self.holder.name!r}" if self.holder else "a local peer"

    @property
    def role(self) -> str | None:
        return self.holder.role if self.holder else None

    @property
    def is_congested(self) -> bool:
        return self._unread_bytes > MAX_BACKLOG_BYTES

    @property
    def memory(self) -> int:
        """About how many bytes it takes, apart from the tasks that would be there anyway."""
        size, entries = self.partial_bytes, self.backlog_items
        if self.source is not None:
            size += max(self.source.unread, 0)
        if self.peer is None:
            return size + self._unread_bytes + entries * _ENTRY_BYTES
        offer = self.peer.offer
        entries += len(offer.lanes) + len(offer.limits) + len(offer.queues or ())
        return size + entries * _ENTRY_BYTES

    @property
    def backlog_items(self) -> int:
        return self._framer.backlog_items if self._framer else 0

    @property
    def partial_bytes(self) -> int:
        return self._framer.partial_bytes if self._framer else 0

    def open_request(self, ticket: int, size: int) -> None:
        self.open_requests[ticket] = size
        self.account.open_requests += 1
        self.account.open_bytes += size

    def reply(self, ticket: int, payload: bytes) -> None:
        # However much its key has unread, a connection that reads still gets small replies.
        if self.is_congested or (
            self.account.unread_bytes > _BACKLOGS_PER_KEY * MAX_BACKLOG_BYTES
            and self._unread_bytes + len(payload) > 2 * protocol.SMALL_BYTES
        ):
            return self.put_off(ticket)
        self._end_request(ticket)
        if not self.is_closed:
            self._count_unread(self._unread_bytes + len(payload))
            self.post([(protocol.REPLY, ticket, payload)])

    def after_reply(self, ticket: int, on_read: Callable[[], None]) -> None:
        """If the request has just got a reply, call `on_read` once it cannot be sent again."""
        if self._items and self._items[-1][:2] == (protocol.REPLY, ticket):
            self._when_sent.append(on_read)

    def on_bye(self) -> None:
        for on_read in (*self._when_sent, *(each for _, each in self._when_read)):
            on_read()

    def put_off(self, ticket: int) -> None:
        """In place of a reply: have the peer send this request again later."""
        self._end_request(ticket)
        self.post([(protocol.AGAIN, ticket)])

    def _end_request(self, ticket: int) -> None:
        if (size := self.open_requests.pop(ticket, None)) is not None:
            self.account.open_requests -= 1
            self.account.open_bytes -= size

    def _count_unread(self, size: int) -> None:
        self.account.unread_bytes += size - self._unread_bytes
        self._unread_bytes = size

    def read(self, frame: zmq.Frame) -> Sequence[Item]:
        if self._framer is None:
            return protocol.read_trusted(frame.buffer)
        if self.source is not None:
            self.source.on_read(len(frame))
        begun = self._framer.partial_bytes
        items = self._framer.read(frame.bytes)
        if self._framer.partial_bytes != begun:
            self._uploads.note(self)
        while self._when_read and self._when_read[0][0] <= self._framer.progress[1]:
            self._when_read.popleft()[1]()
        # It may owe a receipt, or have been given one.
        if self._framer.has_work or self._unread_bytes:
            self._unsent[self] = None
        return items

    def start_pacing(self) -> None:
        if self._framer is not None:
            self._framer.start_pacing()

    def hold(self, is_holding: bool) -> None:
        if self._framer is not None:
            self._framer.hold(is_holding)
            self._unsent[self] = None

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
        is_there = self._send(is_closing)
        if self._unread_bytes:
            self._count_unread(self._framer.unread_bytes if self._framer else 0)
        while self._when_sent and self._framer and not self._framer.backlog_items:
            self._when_read.append((self._framer.progress[0], self._when_sent.popleft()))
        return is_there

    def _send(self, is_closing: bool) -> bool:
        framer = self._framer
        if framer is not None:
            framer.post(self._items)
            self._items = []
        while True:
            if self._next_frame is None and framer is not None:
                self._next_frame = framer.next_frame(is_closing)
            elif self._next_frame is None and self._items:
                self._next_frame = protocol.take_frame(self._items)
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
        self.account.connections.discard(self)
        self._uploads.note(self)
        self._count_unread(0)
        for ticket in list(self.open_requests):
            self._end_request(ticket)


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
