"""Waiting for a socket in a way that other threads can interrupt."""

from __future__ import annotations

import math
import os
import threading
from typing import Any

import zmq

# Plain ints: pyzmq's enums are slow on a hot path.
_POLLIN, _EVENTS = int(zmq.POLLIN), int(zmq.EVENTS)


class Waiter:
    def __init__(self, socket: zmq.Socket[bytes]) -> None:
        self._socket = socket
        self._read, self._write = os.pipe()
        self._watched: list[Any] = [(socket, _POLLIN), (self._read, _POLLIN)]
        self._lock = threading.RLock()
        #: A wake is on its way, so another would be a wasted system call.
        self._woken = False
        self._closed = False

    def wake(self) -> None:
        """End the current or next `wait`. Queue the work first, then call this."""
        if not self._woken:
            with self._lock:
                if not (self._woken or self._closed):
                    self._woken = True
                    os.write(self._write, b"!")

    def wait(self, timeout: float | None) -> None:
        milliseconds = -1 if timeout is None else math.ceil(min(max(timeout, 0), 3600) * 1000)
        for source, _ in zmq.zmq_poll(self._watched, milliseconds):
            if source is not self._socket:
                os.read(self._read, 64)
                self._woken = False

    def has_input(self) -> bool:
        return bool(self._socket.get(_EVENTS) & _POLLIN)  # type: ignore[operator]

    def close(self) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                os.close(self._read)
                os.close(self._write)
