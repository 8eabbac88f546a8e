"""Connections that were refused, from the refusal until they are cut.

ZeroMQ sends from a thread of its own, so a cut made at once would overtake the reason for it.
"""

from __future__ import annotations

from collections import Counter

from durable_broker.addresses import Socket
from durable_broker.connection import Connection

#: A peer that sends this many more frames is not waiting to hear why.
_LAST_WORDS = 16


class Expelled:
    def __init__(self) -> None:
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
                connection.cut()
                self.add(connection)  # more of its frames may be queued
        return connection is not None

    def sweep(self) -> None:
        """Cut those that have had from one sweep to the next to hear why."""
        for sender, connection in self._old.items():
            connection.cut()
            if sender not in self._new:
                del self._frames[connection]
        self._old, self._new = self._new, {}
