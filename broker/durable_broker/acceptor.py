"""The system's sockets behind the broker's own, which ZeroMQ gives no way to close or measure.

ZeroMQ's monitor names their descriptors. ZeroMQ may close one at any moment, and its number may
then go to anything else, so each use first checks that it is still the same socket.
"""

from __future__ import annotations

import contextlib
import os
import resource
import socket as sockets
import stat
import struct
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from time import monotonic

import zmq

from durable_broker.addresses import Socket
from durable_broker.waiting import has_input

_EVENTS = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED

NO_ROOM = "this process has no descriptor to spare; raise its limit (ulimit -n, LimitNOFILE=)"

#: How far a peer's input may be ahead of what the broker has read. A paced peer stays well below.
MAX_UNREAD_BYTES = 128 * 1024 * 1024
#: What CURVE and ZeroMQ add to a frame, and more than their pings take between two checks.
_FRAME_OVERHEAD, _PING_BYTES = 42, 200
#: While room is short, how long a handshake may take. A link must not take the cut for a wrong
#: key, so this is longer than its `_PROMPTLY`.
_HANDSHAKE_SECONDS = 5.0
#: Where Linux's `struct tcp_info` has `tcpi_bytes_received`.
_BYTES_RECEIVED = slice(128, 136)


@dataclass(eq=False, slots=True)
class SystemSocket:
    descriptor: int
    inode: int
    since: float = field(default_factory=monotonic)
    #: How many bytes the system had received at the last check, and how many of them are unread.
    received: int = 0
    unread: int = 0

    def on_read(self, size: int) -> None:
        self.unread -= size + _FRAME_OVERHEAD

    def is_open(self) -> bool:
        return _inode(self.descriptor) == self.inode


class Acceptor:
    def __init__(self, complain: Callable[[str], None]) -> None:
        self._complain = complain
        self.monitors: list[Socket] = []
        #: Each monitor's listening socket, and the port or path of that.
        self._listeners: dict[Socket, tuple[SystemSocket, object]] = {}
        self._accepted: dict[int, SystemSocket] = {}
        #: Those that have yet to send a frame, oldest first.
        self._strangers: dict[int, SystemSocket] = {}
        self._null = os.open(os.devnull, os.O_RDWR)
        #: Sockets are borrowed under this number, which works when no descriptor is free.
        self._spare = os.dup(self._null)
        _acceptors.add(self)

    @property
    def has_connections(self) -> bool:
        return bool(self._accepted)

    @property
    def has_too_many_peers(self) -> bool:
        return len(self._accepted) - len(self._strangers) > _room()

    def watch(self, router: Socket) -> None:
        """Call it before the bind."""
        address = f"inproc://acceptor-{os.urandom(8).hex()}"
        router.monitor(address, _EVENTS)
        monitor = router.context.socket(zmq.PAIR)
        monitor.linger = monitor.rcvhwm = 0  # a full queue would stop ZeroMQ's own thread
        monitor.connect(address)
        self.monitors.append(monitor)

    def read_events(self) -> None:
        for monitor in self.monitors:
            while has_input(monitor):
                event, descriptor = struct.unpack("=hi", monitor.recv_multipart()[0])
                self._forget(descriptor)
                if event != zmq.EVENT_DISCONNECTED:
                    self._note(monitor, descriptor)

    def admit(self, frame: zmq.Frame) -> SystemSocket | None:
        """The socket that a peer's first frame came on, unless that has closed."""
        self.read_events()
        try:
            descriptor = int(frame.get(zmq.SRCFD))
        except zmq.ZMQError:
            return None
        self._strangers.pop(descriptor, None)
        return self._accepted.get(descriptor)

    def make_room(self) -> None:
        """If connections take too many descriptors, cut those that are not getting anywhere."""
        room = _room()
        if len(self._accepted) <= room:
            return
        overdue = monotonic() - _HANDSHAKE_SECONDS
        for source in list(self._strangers.values()):
            if source.since < overdue or self._received(source) == 0:
                self._complain(f"cut an idle connection: {NO_ROOM}")
                self.cut(source)
                if len(self._accepted) <= room:
                    return

    def cut_floods(self) -> set[SystemSocket]:
        """Cut and return the connections whose input piles up inside ZeroMQ.

        ZeroMQ's own bound cannot be used, and would not cover a message that never ends.
        """
        floods = set()
        for source in list(self._accepted.values()):
            if (received := self._received(source)) is not None:
                source.unread = max(0, source.unread + received - source.received - _PING_BYTES)
                source.received = received
                if source.unread > MAX_UNREAD_BYTES:
                    floods.add(source)
                    self.cut(source)
        return floods

    def cut(self, source: SystemSocket) -> None:
        if self._accepted.get(source.descriptor) is source:
            self._forget(source.descriptor)
        with contextlib.suppress(OSError), self._borrow(source) as copy:
            copy.shutdown(sockets.SHUT_RDWR)

    def close(self) -> None:
        _acceptors.discard(self)
        while self.monitors:
            self.monitors.pop().close()
        if self._null >= 0:
            os.close(self._null)
            os.close(self._spare)
            self._null = self._spare = -1

    def disown(self) -> None:
        """In a forked child, let go of the sockets, which would otherwise outlive the broker."""
        for each in [*(each for each, _ in self._listeners.values()), *self._accepted.values()]:
            if each.is_open():
                os.dup2(self._null, each.descriptor, inheritable=False)
        os.dup2(self._null, self._spare, inheritable=False)

    def _note(self, monitor: Socket, descriptor: int) -> None:
        if (inode := _inode(descriptor)) is None:
            return
        found = SystemSocket(descriptor, inode)
        with contextlib.suppress(OSError), self._borrow(found) as copy:
            name = copy.getsockname()
            place = name[1] if type(name) is tuple else name
            # The first event is the listener's. A connection to it has the same port or path.
            listener, expected = self._listeners.setdefault(monitor, (found, place))
            if listener is not found and place == expected:
                self._accepted[descriptor] = self._strangers[descriptor] = found

    def _forget(self, descriptor: int) -> None:
        self._accepted.pop(descriptor, None)
        self._strangers.pop(descriptor, None)

    def _received(self, source: SystemSocket) -> int | None:
        """How many bytes have come on a connection. Only Linux tells, and only of TCP."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError), self._borrow(source) as copy:
                facts = copy.getsockopt(sockets.IPPROTO_TCP, sockets.TCP_INFO, _BYTES_RECEIVED.stop)
                if count := facts[_BYTES_RECEIVED]:
                    return int.from_bytes(count, sys.byteorder)
        return None

    @contextlib.contextmanager
    def _borrow(self, source: SystemSocket) -> Iterator[sockets.socket]:
        # This is checked first too, because closing a copy of a file drops the locks on it.
        if not source.is_open():
            raise OSError("the socket has closed")
        os.dup2(source.descriptor, self._spare, inheritable=False)
        try:
            if _inode(self._spare) != source.inode:
                raise OSError("the socket has closed")
            copy = sockets.socket(fileno=self._spare)
            try:
                yield copy
            finally:
                copy.detach()
        finally:
            os.dup2(self._null, self._spare, inheritable=False)


def _room() -> int:
    """How many descriptors connections may take. The rest are for the broker's owner."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if limit == resource.RLIM_INFINITY:
        return sys.maxsize
    return max(limit - max(limit // 8, 64), 4)


def _inode(descriptor: int) -> int | None:
    """None for anything but an open socket."""
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_ino if stat.S_ISSOCK(status.st_mode) else None


def _disown_in_child() -> None:
    for acceptor in list(_acceptors):
        acceptor.disown()
    _acceptors.clear()


_acceptors: weakref.WeakSet[Acceptor] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_in_child)
