"""The system's sockets behind the broker's own, which ZeroMQ gives no way to close or measure.

ZeroMQ's monitor names their descriptors. ZeroMQ may close one at any moment, and its number may
then go to anything else, so each use first checks that it is still the same socket.
"""

from __future__ import annotations

import contextlib
import os
import socket as sockets
import stat
import struct
import weakref
from collections.abc import Iterator
from dataclasses import dataclass

import zmq

from durable_broker.addresses import Socket
from durable_broker.waiting import has_input

_EVENTS = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED


@dataclass(eq=False, slots=True)
class SystemSocket:
    descriptor: int
    inode: int

    def is_open(self) -> bool:
        return _inode(self.descriptor) == self.inode


class Acceptor:
    def __init__(self) -> None:
        self.monitors: list[Socket] = []
        #: Each monitor's listening socket, and the port or path of that.
        self._listeners: dict[Socket, tuple[SystemSocket, object]] = {}
        self._accepted: dict[int, SystemSocket] = {}
        self._null = os.open(os.devnull, os.O_RDWR)
        #: Sockets are borrowed under this number, which works when no descriptor is free.
        self._spare = os.dup(self._null)
        _acceptors.add(self)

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
            return self._accepted.get(int(frame.get(zmq.SRCFD)))
        except zmq.ZMQError:
            return None

    def cut(self, source: SystemSocket) -> None:
        with contextlib.suppress(OSError), self._borrow(source) as copy:
            self._forget(source.descriptor)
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
                self._accepted[descriptor] = found

    def _forget(self, descriptor: int) -> None:
        self._accepted.pop(descriptor, None)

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
