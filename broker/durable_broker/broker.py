"""The broker: a dispatcher and a request service behind ZeroMQ sockets.

It has no thread. Its owner calls `wait`, `receive` and `flush` in a loop, and between `receive`
and `flush` makes safe whatever the reports say. Nothing that a peer sends can raise here.
"""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from time import monotonic
from typing import Any

import zmq

from durable_broker import addresses, protocol
from durable_broker.acceptor import NO_ROOM, Acceptor
from durable_broker.addresses import Context, Socket
from durable_broker.complaints import Complaints
from durable_broker.connection import (
    MAX_BACKLOG_ITEMS,
    Account,
    Connection,
    Expelled,
    Service,
    Uploads,
)
from durable_broker.dispatcher import LEASE, Dispatcher, Report
from durable_broker.errors import BrokerError, Malformed
from durable_broker.framing import Framer
from durable_broker.gate import Gate
from durable_broker.greetings import Hello
from durable_broker.keys import Holder, Keyring
from durable_broker.protocol import Item
from durable_broker.waiting import Waiter, has_input

#: The role of keys that may take tasks. They may do nothing else.
WORKER = "worker"
#: For each key, or each connection that has none. A service that keeps requests waiting must keep
#: fewer, or none could get in to end them.
MAX_OPEN_REQUESTS = 150_000
#: It is `max_item` where that is more.
MAX_OPEN_BYTES = 64 * 1024 * 1024
#: What a key's connections may take in all. Only peers that ignore their pacing come near it.
MAX_KEY_BYTES = 512 * 1024 * 1024
#: Frames that ZeroMQ queues for each peer.
_QUEUED_FRAMES = 32
#: One `receive` stops after about this much from each socket. So a flood cannot keep it for ever,
#: and the owner never has much to make safe at once.
_RECEIVE_BYTES = 8 * 1024 * 1024
#: A peer that takes nothing for this many leases is dropped.
_STALL_LEASES = 6
_RETRY_SEND = 0.002


class Broker(Dispatcher):
    def __init__(
        self,
        context: Context,
        lease: float = LEASE,
        max_item: int = protocol.MAX_ITEM_BYTES,
        about: dict[str, Any] | None = None,
    ) -> None:
        """`about` is passed on to each peer that connects."""
        super().__init__(lease)
        self.service: Service | None = None
        self.complain = Complaints()
        self._context = context
        self._max_item = max_item
        self._about = about or {}
        self._waiter = Waiter()
        self.wake = self._waiter.wake
        #: Each socket's scheme, and its connections by routing id.
        self._sockets: dict[Socket, tuple[str, dict[bytes, Connection]]] = {}
        self._ready: list[Socket] = []
        self._gate: Gate | None = None
        self._holders: dict[str, Holder] = {}
        self._accounts = defaultdict[Holder, Account](Account)
        #: Peers with no key share one too, since a machine may run many workers.
        self._uploads = defaultdict[Holder | None, Uploads](Uploads)
        self._consumers: dict[Any, Connection] = {}
        self._unsent: dict[Connection, None] = {}
        self._acceptor = Acceptor(self.complain)
        self._expelled = Expelled(self._acceptor)
        self._remote = 0
        self._last_probe = monotonic()
        self._cleanup = contextlib.ExitStack()

    def bind(self, address: str, keyring: Keyring | None = None) -> str:
        """Listen on an inproc, ipc or tcp address, and return it with its real port.

        TCP needs a keyring. A second bind of an ipc path steals it, so hold a lock first.
        """
        scheme = address.partition("://")[0]
        if scheme not in ("inproc", "ipc"):
            scheme, address = "tcp", addresses.tcp(address).replace("//localhost:", "//127.0.0.1:")
            if keyring is None:
                raise BrokerError("TCP is always encrypted, so it needs a keyring")
            self._gate = self._gate or Gate(self._context, keyring, self.complain)
            self._secret = self._gate.secret
        socket = self._context.socket(zmq.ROUTER)
        socket.linger, socket.router_mandatory = 0, True
        socket.sndhwm = 0 if scheme == "inproc" else _QUEUED_FRAMES
        # libzmq 4.3 aborts the process if it pings a peer that hung up while its queue was full.
        socket.rcvhwm = 0
        socket.maxmsgsize, socket.ipv6 = protocol.MAX_FRAME_BYTES, addresses.is_ipv6_only(address)
        addresses.keep_alive(socket, self.lease)
        if self._gate is not None and scheme == "tcp":
            self._gate.protect(socket)
        try:
            if scheme != "inproc":
                self._acceptor.watch(socket)
            socket.bind(self._cleanup.enter_context(addresses.endpoint(address)))
            if scheme == "ipc":
                os.chmod(address.removeprefix("ipc://"), 0o600)
                self._cleanup.callback(_unlink, address.removeprefix("ipc://"))
        except (zmq.ZMQError, OSError) as error:
            socket.monitor(None, 0)
            socket.close()
            raise BrokerError(
                f"cannot listen on {address}: {os.strerror(error.errno or 0)}"
            ) from None
        self._sockets[socket] = scheme, {}
        self._acceptor.read_events()
        gates = [self._gate.socket] if self._gate else []
        self._waiter.watch([*self._acceptor.monitors, *self._sockets, *gates])
        return socket.get_string(zmq.LAST_ENDPOINT) if scheme == "tcp" else address

    def wait(self, timeout: float) -> None:
        """Send replies, then block until something arrives, `wake` is called or time is up."""
        connections = self._remote
        if self._unsent:
            self._send()
        # Finding a peer gone reads its socket, which may have given the owner requests.
        if self.reports or self._remote != connections:
            timeout = 0
        elif self._unsent:
            stalled_for = min(connection.stalled_for for connection in self._unsent)
            timeout = min(timeout, _RETRY_SEND if stalled_for <= self.lease / 10 else 0.1)
        has_connections = self._remote or self._acceptor.has_connections
        if has_connections or self._expelled or len(self.peers) > len(self._consumers):
            timeout = min(timeout, self._last_probe + self.lease / 20 - monotonic())
        if (opens_in := self.time_to_wait()) is not None:
            timeout = min(timeout, max(opens_in, 0.001))
        self._ready = self._waiter.wait(timeout)

    def receive(self) -> list[Report]:
        """Take in what `wait` found, and return what has become of tasks since the last call."""
        if self._gate is not None:
            if self._gate.pending:
                self._gate.answer()
            self._check_keys(self._gate)
        for socket in self._ready:
            if socket in self._sockets:
                self._read(socket)
            elif socket in self._acceptor.monitors:
                self._acceptor.read_events()
                self._acceptor.make_room()
            elif self._gate is not None:
                self._gate.answer()
                self._check_keys(self._gate)  # it may have let in a key that is new to us
        self._ready = []
        if (passed := monotonic() - self._last_probe) >= self.lease / 20:
            # Time in which we did not listen is not held against a peer.
            self._probe(min(passed, self.lease / 10))
        return super().receive()

    def flush(self) -> None:
        super().flush()
        if self._unsent:
            self._send()

    def close(self) -> None:
        for connection in self._connections():
            connection.send(is_closing=True)
        self._waiter.close()
        for socket, (scheme, connections) in self._sockets.items():
            # ZeroMQ's thread would block on an event for a monitor that has closed.
            socket.monitor(None, 0)
            socket.close(linger=200 if connections and scheme != "inproc" else 0)
        if self._gate is not None:
            self._gate.socket.close()
        self._acceptor.close()
        self._cleanup.close()

    def _post_outboxes(self) -> None:
        for peer, connection in self._consumers.items():
            if peer.outbox:
                connection.post(peer.outbox)
                peer.outbox = []

    def _send(self) -> None:
        for connection in list(self._unsent):
            if not connection.send():
                if self._read(connection.socket):  # it has gone, but may have sent results first
                    self._drop(connection)
            elif connection.backlog_items > MAX_BACKLOG_ITEMS:
                self._expel(connection, "it does not read what it is sent")

    def _probe(self, passed: float) -> None:
        """ZeroMQ tells that a peer is gone only when something is sent to it."""
        self._last_probe = monotonic()
        self._acceptor.make_room()
        floods = self._acceptor.cut_floods()
        for connection in self._connections():
            if connection.source in floods:
                self._expel(connection, "its input is too many bytes ahead of the broker")
            elif connection in self._unsent:
                connection.stalled_for += passed
                if connection.stalled_for > self.lease * _STALL_LEASES:
                    self._expel(connection, "it does not read what it is sent")
            else:
                connection.probe()
        for account in self._accounts.values():
            self._keep_within_bounds(account)
        self._expelled.sweep()
        self.pass_time(passed)

    def _keep_within_bounds(self, account: Account) -> None:
        sizes = {connection: connection.memory for connection in account.connections}
        excess = sum(sizes.values()) - max(MAX_KEY_BYTES, 8 * self._max_item)
        for connection in sorted(sizes, key=sizes.__getitem__, reverse=True) if excess > 0 else ():
            self._expel(connection, "the connections of its key take too much memory")
            if (excess := excess - sizes[connection]) <= 0:
                return

    def _connections(self) -> list[Connection]:
        return [each for _, known in self._sockets.values() for each in known.values()]

    def _check_keys(self, gate: Gate) -> None:
        holders = gate.holders()
        if holders is not self._holders:
            self._holders = holders
            for connection in self._connections():
                if connection.holder and holders.get(connection.holder.public) != connection.holder:
                    self._expel(connection, "its key was revoked")

    def _read(self, socket: Socket) -> bool:
        """Returns whether all that had arrived was read."""
        scheme, connections = self._sockets[socket]
        budget = _RECEIVE_BYTES
        while budget > 0 and has_input(socket):
            address, frame = socket.recv(), socket.recv(copy=False)
            budget -= len(frame) + 1024
            is_multipart = frame.more
            while is_multipart and socket.recv(copy=False).more:
                pass
            connection = connections.get(address)
            if connection is None and self._expelled.swallows(socket, address):
                continue
            holder = self._holders.get(str(frame.get("User-Id"))) if scheme == "tcp" else None
            if connection is not None and connection.holder != holder:
                # A peer picks its own routing id, and this one was another's.
                self._drop(connection)
                connection = None
            if connection is None:
                framer = None if scheme == "inproc" else Framer(self._max_item, scheme == "tcp")
                account = self._accounts[holder] if holder else Account()
                connection = Connection(
                    socket, address, framer, holder, account, self._uploads[holder], self._unsent
                )
                connections[address] = connection
                self._remote += connection.is_remote
                if connection.is_remote:
                    connection.source = self._acceptor.admit(frame)
                if scheme == "tcp" and self._acceptor.has_too_many_peers:
                    self._turn_away(connection)
                    continue
            try:
                if is_multipart:
                    raise Malformed("a message has more than one frame")
                if scheme == "tcp" and holder is None:
                    raise Malformed("its key was revoked")
                begun = connection.partial_bytes
                self._handle(connection, connection.read(frame))
                # An item counts in full when its last part comes, however many calls that took.
                budget -= max(begun - connection.partial_bytes, 0)
            except Malformed as error:
                self._expel(connection, str(error))
        return budget > 0

    def _handle(self, connection: Connection, items: Sequence[Item]) -> None:
        if items and not connection.is_greeted:
            if items[0][0] != protocol.HELLO:
                raise Malformed("it did not begin with a hello")
            self._greet(connection, Hello.read(items[0][1]))
            if items[0][1].get("paced") is True:
                connection.start_pacing()
            items = items[1:]
        if (peer := connection.peer) is not None:
            self.handle(peer, items)
            if self.peers.get((peer.key, peer.id)) is not peer:
                self._drop(connection)
            return
        for item in items:
            if item[0] == protocol.BYE:
                connection.on_bye()
                return self._drop(connection)
            if item[0] != protocol.REQUEST or self.service is None:
                raise Malformed(f"it may not send an item of kind {item[0]}")
            if item[1] in connection.open_requests:
                raise Malformed("it has sent a request again that is still open")
            if (
                connection.is_congested
                or connection.account.open_requests >= MAX_OPEN_REQUESTS
                or connection.account.open_bytes >= max(MAX_OPEN_BYTES, self._max_item)
            ):
                connection.post([(protocol.AGAIN, item[1])])
            else:
                connection.open_request(item[1], len(item[2]))
                self.service.on_request(connection, item[1], item[2])

    def _greet(self, connection: Connection, hello: Hello) -> None:
        role, revoked = connection.role, list[bytes]()
        if role is not None and hello.consumer != (role == WORKER):
            wish = "take tasks" if hello.consumer else "make requests"
            raise Malformed(f"its key has the role {role!r}, which may not {wish}")
        if hello.consumer:
            key = connection.holder.name if connection.holder else ""
            if (earlier := self._consumers.get(self.peers.get((key, hello.id)))) is not None:
                self._drop(earlier)
                self._expelled.add(earlier)  # some of its frames may be yet to come
            connection.peer, revoked = self.join(hello, key, is_local=not connection.is_remote)
            self._consumers[connection.peer] = connection
        connection.is_greeted = True
        welcome = {"epoch": self.epoch, "revoked": revoked, "max_item": self._max_item}
        connection.post(
            [(protocol.WELCOME, {**welcome, "lease": self.lease, "about": self._about})]
        )

    def _expel(self, connection: Connection, reason: str) -> None:
        self.complain(f"refused {connection}: {reason}")
        self._drop(connection)
        if connection.peer is not None:
            self.lose(connection.peer)
        connection.refuse(reason)
        self._expelled.add(connection)

    def _turn_away(self, connection: Connection) -> None:
        """Hang up with no refusal, so that the peer tries again."""
        self.complain(f"turned away {connection}: {NO_ROOM}")
        self._drop(connection)
        self._expelled.add(connection)
        if connection.source is not None:
            self._acceptor.cut(connection.source)

    def _drop(self, connection: Connection) -> None:
        if connection.is_closed:
            return
        connection.close()
        del self._sockets[connection.socket][1][connection.address]
        self._remote -= connection.is_remote
        if connection.peer is not None:
            del self._consumers[connection.peer]
            self.disconnect(connection.peer)
        elif connection.is_greeted and self.service is not None:
            self.service.on_gone(connection)


def _unlink(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
