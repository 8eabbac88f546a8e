"""A peer's connection to a broker, made anew whenever it breaks.

Each connection has a new socket, so nothing that was queued for the old one can turn up on it.
What must survive a break is the business of the `Session`, which has no I/O of its own.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import struct
import threading
from collections import deque
from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

import zmq

from durable_broker import addresses, protocol
from durable_broker.addresses import Context, Socket
from durable_broker.dispatcher import LEASE
from durable_broker.errors import BrokerError, Malformed, Rejected
from durable_broker.framing import Framer
from durable_broker.keys import Key
from durable_broker.knock import Knock
from durable_broker.protocol import Item, OtherVersion
from durable_broker.waiting import Waiter, has_input

_FIRST_RETRY, _LAST_RETRY = 0.02, 0.5
#: A handshake can also be cut short by a broker that dies, so once is no proof of a wrong key.
_BAD_HANDSHAKES = 3
#: A broker hangs up on a wrong key at once. A later end of the handshake is someone's timeout.
_PROMPTLY = 4.0
#: What a slow link may need to carry one claim of a hello, and the welcome's answer to it.
_SECONDS_PER_CLAIM = 0.1
_FAILED_HANDSHAKE = zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
_ENDED = zmq.EVENT_DISCONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_CONNECT_RETRIED

log = logging.getLogger("durable_broker")


class Session(Protocol):
    def hello(self) -> dict[str, Any]: ...

    def on_welcome(self, welcome: dict[str, Any]) -> None: ...

    def on_items(self, items: Sequence[Item]) -> None: ...

    def on_break(self) -> None: ...

    def on_idle(self) -> float | None:
        """Called after each batch. Returns how soon to be called again at the latest."""

    def take_outbox(self) -> list[Item]:
        """What to send now. It is called while there is no connection too."""


class Link:
    """One thread calls `run`. Any may call `wake`, `flush` and `stop`."""

    def __init__(self, context: Context, address: str, key: Key | None = None) -> None:
        self.is_local = address.startswith("inproc://")
        if not address.startswith(("inproc://", "ipc://")):
            address = addresses.tcp(address)
            if key is None:
                raise BrokerError(f"{address} is encrypted, so it needs a key file")
        self.address = address
        self.is_connected = False
        self._context = context
        self._key = key if address.startswith("tcp://") else None
        #: The first is in use. It goes last when it leads to nobody.
        self._ipv6 = deque(addresses.ipv6_choices(address))
        self._lease = LEASE
        self._waiter = Waiter()
        self.wake = self._waiter.wake
        self._stopping = False
        self._socket: Socket | None = None
        #: In one process we send on a socket of its own, which is not being polled, so that any
        #: thread can send without first waking the link's.
        self._sender: Socket | None = None
        self._sending = threading.Lock()
        self._session: Session | None = None
        self._monitor: Socket | None = None
        self._framer = Framer(None, may_be_slow=self._key is not None)
        self._cleanup = contextlib.ExitStack()
        #: When to begin the next attempt to connect, or to give up the current one.
        self._due = 0.0
        self._retry = _FIRST_RETRY
        self._bad_handshakes = 0
        self._is_key_proven = False
        #: When the handshake began, for as long as it is under way.
        self._shaking_since: float | None = None
        self._knock: Knock | None = None

    def stop(self) -> None:
        self._stopping = True
        self.wake()

    def flush(self) -> None:
        """Like `wake`, but in one process the outbox is sent by the calling thread."""
        if self._sender is None or self._session is None:
            return self.wake()
        self._flush(self._session)

    def open(self, session: Session) -> None:
        """Begin to connect now. In one process, the broker knows the session on return."""
        self._due = math.inf if self.is_local else monotonic() + 1.5 * self._lease
        self._shaking_since = None
        try:
            endpoint = self._cleanup.enter_context(addresses.endpoint(self.address))
            socket = self._socket = self._new_socket()
            if self.is_local:
                name, self._sender = os.urandom(8).hex().encode(), self._new_socket()
                socket.routing_id, self._sender.routing_id = name + protocol.INBOX, name
            socket.connect(endpoint)
            if self._sender is not None:
                self._sender.connect(endpoint)
        except (OSError, zmq.ZMQError):
            return self._break(session)
        self._waiter.watch([socket, *([self._monitor] if self._monitor else [])])
        if self.is_local:
            self._send([(protocol.HELLO, session.hello())])
            self._session = session
            self._flush(session)

    def run(self, session: Session) -> None:
        """Serve `session` until `stop`. Raises `Rejected` if the broker will not have it."""
        timeout: float | None = 0
        try:
            while not self._stopping:
                if not self.is_connected:
                    left = self._due - monotonic()
                    timeout = left if timeout is None else min(timeout, left)
                ready = self._waiter.wait(timeout)
                if ready:
                    self._read(session)
                if self._monitor in ready:
                    self._read_events(session)
                if self._knock and (is_answered := self._knock.is_answered()) is not None:
                    self._judge_handshake(is_answered)
                    self._break(session, try_elsewhere=not is_answered)
                if not self.is_connected and monotonic() >= self._due:
                    if self._socket or self._knock:
                        self._break(session, try_elsewhere=True)
                    else:
                        self.open(session)
                timeout = session.on_idle()
                self._flush(session)
        finally:
            with self._sending:
                if self.is_connected or self.is_local:
                    self._send([*session.take_outbox(), (protocol.BYE,)], is_closing=True)
                self._close_socket(linger=500 if self.is_connected else 0)
            self._waiter.close()

    def _new_socket(self) -> Socket:
        socket = self._context.socket(zmq.DEALER)
        socket.hwm, socket.linger = 0, 0  # credits, or the callers, are the bound
        if not self.is_local:
            socket.ipv6, socket.maxmsgsize = self._ipv6[0], protocol.MAX_FRAME_BYTES
            socket.connect_timeout = int(self._lease * 300)
            addresses.keep_alive(socket, self._lease)
            self._monitor = socket.get_monitor_socket(
                addr=f"inproc://monitor-{id(self)}-{monotonic()}"
            )
        if self._key is not None:
            socket.curve_serverkey = self._key.server.encode()
            socket.curve_publickey = self._key.public.encode()
            socket.curve_secretkey = self._key.secret.encode()
        return socket

    def _flush(self, session: Session) -> None:
        with self._sending:
            if (items := session.take_outbox()) or self._framer.has_work:
                self._send(items)

    def _send(self, items: list[Item], is_closing: bool = False) -> None:
        if self._sender is not None:
            try:
                while items:
                    self._sender.send(protocol.take_frame(items), _DONTWAIT)
            except zmq.Again:
                pass  # the broker has closed
        elif self._socket is not None and not self.is_local:
            self._framer.post(items)
            with contextlib.suppress(zmq.Again):  # it has just broken, as the monitor will tell
                while (frame := self._framer.next_frame(is_closing)) is not None:
                    self._socket.send(frame, _DONTWAIT)

    def _read(self, session: Session) -> None:
        read = protocol.read_trusted if self.is_local else self._framer.read
        while self._socket is not None and has_input(self._socket):
            try:
                items = read(self._socket.recv())
            except OtherVersion as error:
                raise Rejected(
                    f"the broker at {self.address} speaks protocol version {error.version}, and "
                    f"this peer speaks {protocol.VERSION}; run the same release on both"
                ) from None
            except Malformed as error:
                raise Rejected(
                    f"the broker at {self.address} is not one of ours: {error}"
                ) from None
            if not self.is_connected:  # a probe may come while a long hello is on its way
                items = [item for item in items if item[0] != protocol.PROBE]
            if items and items[0][0] == protocol.REFUSED:
                if not self.is_connected:
                    raise Rejected(f"{self.address} refused this peer: {items[0][1]}")
                log.warning("%s dropped this peer: %r", self.address, items[0][1])
                self._retry = _LAST_RETRY  # it may well be dropped again
                return self._break(session)
            if items and items[0][0] == protocol.WELCOME:
                self._welcome(session, items[0][1])
                items = items[1:]
            session.on_items(items)

    def _welcome(self, session: Session, welcome: dict[str, Any]) -> None:
        self.is_connected, self._retry = True, _FIRST_RETRY
        self._lease = welcome.get("lease", LEASE)
        session.on_welcome(welcome)

    def _read_events(self, session: Session) -> None:
        while self._monitor is not None and has_input(self._monitor):
            (event,) = struct.unpack_from("=h", self._monitor.recv_multipart()[0])
            if event == zmq.EVENT_CONNECTED:
                self._shaking_since = monotonic()
            elif event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self._bad_handshakes, self._shaking_since, self._is_key_proven = 0, None, True
                hello = {**session.hello(), "paced": True}
                self._due += len(hello["holding"]) * _SECONDS_PER_CLAIM
                self._send([(protocol.HELLO, hello)])
            elif event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                raise Rejected(f"{self.address} refused {self._key}: it is unknown or revoked")
            elif event & (_FAILED_HANDSHAKE | _ENDED):
                since = self._shaking_since
                is_suspect = self._key and since is not None and monotonic() - since < _PROMPTLY
                self._read(session)
                if self._socket is not None:
                    self._break(session, try_elsewhere=not (self.is_connected or is_suspect))
                if is_suspect:
                    self._start_knock()

    def _start_knock(self) -> None:
        with contextlib.suppress(zmq.ZMQError):  # the next bad handshake brings another chance
            self._knock = Knock(self._context, self.address, self._ipv6[0])
            self._waiter.watch([self._knock.socket])
            self._due = monotonic() + _PROMPTLY

    def _judge_handshake(self, is_anyone_there: bool) -> None:
        self._bad_handshakes = self._bad_handshakes + 1 if is_anyone_there else 0
        if self._bad_handshakes == _BAD_HANDSHAKES:
            problem = (
                f"{self.address} does not answer to {self._key}: the key file is for "
                "another broker, or something else listens there"
            )
            if not self._is_key_proven:
                raise Rejected(problem)
            # The address may lead to the right broker again, as after a mistaken deploy.
            log.warning("%s; still trying, as the key has worked before", problem)

    def _break(self, session: Session, try_elsewhere: bool = False) -> None:
        if try_elsewhere:
            self._ipv6.rotate()
        was_connected = self.is_connected
        self._close_socket(linger=0)
        self._due, self._retry = monotonic() + self._retry, min(2 * self._retry, _LAST_RETRY)
        if was_connected:
            session.on_break()

    def _close_socket(self, linger: int) -> None:
        self._waiter.watch([])
        if self._socket is not None:
            if self._monitor is not None:
                self._socket.monitor(None, 0)
                self._monitor.close(0)
            self._socket.close(linger)
        if self._sender is not None:
            self._sender.close(linger)
        if self._knock is not None:
            self._knock.socket.close()
        self._socket = self._sender = self._monitor = self._knock = None
        self.is_connected, self._framer = False, Framer(None, may_be_slow=self._key is not None)
        self._cleanup.close()


_DONTWAIT = int(zmq.DONTWAIT)
