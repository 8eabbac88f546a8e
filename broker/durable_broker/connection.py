"""One peer's connection, as the broker sees it."""

from __future__ import annotations

import contextlib
import os
import socket as sockets
from collections import deque
from collections.abc import Iterator
from typing import Protocol

import zmq

from durable_broker import protocol
from durable_broker.addresses import Socket
from durable_broker.keys import Holder
from durable_broker.peers import Peer
from durable_broker.protocol import Decoder, Item

#: With this much waiting to be read by a peer, it is asked to repeat its requests later.
MAX_BACKLOG_BYTES = 64 * 1024 * 1024
MAX_BACKLOG_ITEMS = 400_000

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
        decoder: Decoder | None,
        holder: Holder | None,
        unsent: dict[Connection, None],
    ) -> None:
        self.socket = socket
        self.address = address
        self._reply_to = address if decoder else address + protocol.INBOX
        #: None for a peer in this process, whose frames need no check.
        self.decoder = decoder
        #: Whose key it came with. A peer on a local socket has none, and may do anything.
        self.holder = holder
        self.is_greeted = False
        self.is_closed = False
        self.peer: Peer | None = None
        self.open_requests = 0
        #: How long the peer has taken none of what waits for it.
        self.stalled_for = 0.0
        self._unsent = unsent
        self._items: list[Item] = []
        #: Batches that are being sent: their frames, and their size in bytes and in items.
        self._batches: deque[tuple[Iterator[bytes], int, int]] = deque()
        self._next_frame: bytes | None = None
        self._new_bytes = 0
        self._backlog_bytes = 0
        self.backlog_items = 0
        self._system_socket: tuple[int, int] | None = None

    def __str__(self) -> str:
        return f"the peer with key {self.holder.name!r}" if self.holder else "a local peer"

    @property
    def role(self) -> str | None:
        return self.holder.role if self.holder else None

    @property
    def is_congested(self) -> bool:
        return self._backlog_bytes + self._new_bytes > MAX_BACKLOG_BYTES

    def reply(self, ticket: int, payload: bytes) -> None:
        self.open_requests -= 1
        if self.is_congested:
            self.post([(protocol.AGAIN, ticket)])
        else:
            self._new_bytes += len(payload)
            self.post([(protocol.REPLY, ticket, payload)])

    def put_off(self, ticket: int) -> None:
        """In place of a reply: have the peer send this request again later."""
        self.open_requests -= 1
        self.post([(protocol.AGAIN, ticket)])

    def post(self, items: list[Item]) -> None:
        if not self.is_closed:
            self._items += items
            self.backlog_items += len(items)
            self._unsent[self] = None

    def send(self) -> bool:
        """Send what the peer has room for. Returns False if it is gone."""
        if self._items:
            items, self._items = self._items, []
            frames = protocol.frames(items) if self.decoder else iter([protocol.frame(items)])
            self._batches.append((frames, self._new_bytes, len(items)))
            self._backlog_bytes, self._new_bytes = self._backlog_bytes + self._new_bytes, 0
        while self._batches:
            self._next_frame = self._next_frame or next(self._batches[0][0], None)
            if self._next_frame is None:
                _, size, count = self._batches.popleft()
                self._backlog_bytes -= size
                self.backlog_items -= count
                continue
            try:
                self.socket.send(self._reply_to, _FIRST_PART)
                self.socket.send(self._next_frame, _LAST_PART)
            except zmq.ZMQError as error:
                return error.errno == zmq.EAGAIN
            self._next_frame, self.stalled_for = None, 0.0
        self._unsent.pop(self, None)
        return True

    def refuse(self, reason: str) -> None:
        """Tell the peer why it is dropped, if it has room to hear."""
        with contextlib.suppress(zmq.ZMQError):
            self.socket.send(self._reply_to, _FIRST_PART)
            self.socket.send(protocol.frame([(protocol.REFUSED, reason)]), _LAST_PART)

    def remember_source(self, frame: zmq.Frame) -> None:
        """Note the system's socket behind the connection, which ZeroMQ has no way to close."""
        endpoint = self.socket.get_string(zmq.LAST_ENDPOINT)
        with contextlib.suppress(OSError, zmq.ZMQError):
            descriptor = int(frame.get(zmq.SRCFD))
            with _borrow(descriptor) as copy:
                name = copy.getsockname()
                if endpoint.endswith(f":{name[1]}" if type(name) is tuple else f"://{name}"):
                    self._system_socket = descriptor, os.fstat(copy.fileno()).st_ino

    def cut(self) -> None:
        if self._system_socket is not None:
            (descriptor, inode), self._system_socket = self._system_socket, None
            with contextlib.suppress(OSError), _borrow(descriptor) as copy:
                # The number may belong to another socket by now.
                if os.fstat(copy.fileno()).st_ino == inode:
                    copy.shutdown(sockets.SHUT_RDWR)

    def close(self) -> None:
        self.is_closed = True
        self._unsent.pop(self, None)
        self._items, self._batches, self._next_frame = [], deque(), None
        self.backlog_items = 0
        if self.decoder is not None:
            self.decoder.discard()


def _borrow(descriptor: int) -> sockets.socket:
    copy = os.dup(descriptor)
    try:
        return sockets.socket(fileno=copy)
    except OSError:
        os.close(copy)
        raise
