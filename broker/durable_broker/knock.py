"""Finds out whether anyone is behind an address that hangs up during the handshake.

A broker hangs up on a peer that has another broker's key, and so does a proxy whose broker is
down. ZeroMQ reports both alike. But a broker first sends its greeting, and such a proxy sends
nothing, which a plain connection can see.
"""

from __future__ import annotations

import contextlib

import zmq

from durable_broker.addresses import Context
from durable_broker.waiting import has_input

#: What every ZeroMQ connection begins with.
_SIGNATURE = b"\xff" + bytes(7) + b"\x01\x7f"


class Knock:
    def __init__(self, context: Context, endpoint: str, ipv6: bool) -> None:
        self.socket = context.socket(zmq.STREAM)
        self.socket.linger, self.socket.ipv6 = 0, ipv6
        self.socket.connect(endpoint)
        self._is_connected = False

    def is_answered(self) -> bool | None:
        """Whether the other side spoke before it hung up, or None if that is not known yet."""
        while has_input(self.socket):
            # An empty message marks the start of a connection, and another marks its end.
            connection, data = self.socket.recv_multipart()
            if data or self._is_connected:
                return bool(data)
            self._is_connected = True
            with contextlib.suppress(zmq.ZMQError):  # it has hung up already
                self.socket.send_multipart([connection, _SIGNATURE], zmq.DONTWAIT)
        return None
