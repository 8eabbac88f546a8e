"""Waiting for sockets in a way that other threads can interrupt."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable
from typing import Any

import zmq

from durable_broker.addresses import Socket

# Plain ints: pyzmq's enums are slow on a hot path.
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)


def has_input(socket: Socket) -> bool:
    return bool(socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]


class Waiter:
    def __init__(self) -> None:
        self._read, self._write = os.pipe()
        self._watched: list[Any] = [(self._read, _POLLIN)]
        self._lock = threading.RLock()
        #: A wake is on its way, so another would be a wasted system call.
        self._woken = False
        self._closed = False

    def watch(self, sockets: Iterable[Socket]) -> None:
        self._watched[1:] = [(socket, _POLLIN) for socket in sockets]

    def wake(self) -> None:
        """End the current or next `wait`. Queue the work first, then call this."""
        if not self._woken:
            with self._lock:
                if not (self._woken or self._closed):
                    self._woken = True
                    os.write(self._write, b"!")

    def wait(self, timeout: float | None) -> list[Socket]:
        """Returns the sockets that have input."""
        milliseconds = -1 if timeout is None else math.ceil(min(max(timeout, 0), 3600) * 1000)
        ready: list[Any] = []
        for source, _ in zmq.zmq_poll(self._watched, milliseconds):
            if isinstance(source, int):
                os.read(self._read, 64)
                self._woken = False
            else:
                ready.append(source)
        return ready

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                os.close(self._read)
                os.close(self._write)
