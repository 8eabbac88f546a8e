"""The asking side of request/reply. It has no I/O: a `Link` carries its items.

A request is sent again on each new connection until it is answered, so the service must make
repeats harmless.
"""

from __future__ import annotations

import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from durable_broker import protocol
from durable_broker.errors import BrokerError, NoAnswer, Rejected
from durable_broker.protocol import Item

#: Gets the reply, or the reason why there is none. It runs on the link's thread.
Callback = Callable[[bytes | BrokerError], None]

#: Requests that the broker has put off are sent again in rounds, so that they cannot swamp it.
#: A round has this many and this much, and one more request for each reply since the last.
_AGAIN_AFTER, _AGAIN_COUNT, _AGAIN_BYTES = 0.1, 100, 1024 * 1024


def _now() -> float:
    """Counts a suspend too, or a request could be repeated after the service has forgotten it."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


@dataclass(slots=True)
class _Request:
    payload: bytes
    callback: Callback
    asked: float
    #: How long after it was first sent it may still be sent again.
    repeatable_for: float
    sent: float | None = None


class Requester:
    def __init__(self, wake: Callable[[], None], address: str, timeout: float | None) -> None:
        """A request fails once there has been no connection for `timeout` seconds."""
        self._wake = wake
        self._address = address
        self._timeout = timeout
        self._tickets = itertools.count(1)
        #: None withdraws the request that has the ticket.
        self._inbox: deque[tuple[int, _Request | None]] = deque()
        #: Oldest first.
        self._open: dict[int, _Request] = {}
        self._unsent: list[int] = []
        self._put_off: deque[int] = deque()
        self._replies = 0
        self._again_at = 0.0
        self._down_since: float | None = _now()
        self._max_item = 0

    def ask(self, payload: bytes, callback: Callback, repeatable_for: float = float("inf")) -> int:
        """Returns the request's ticket. Safe from any thread."""
        ticket = next(self._tickets)
        self._inbox.append((ticket, _Request(payload, callback, _now(), repeatable_for)))
        self._wake()
        return ticket

    def withdraw(self, ticket: int) -> None:
        """Stop sending a request, and drop its callback. Safe from any thread."""
        self._inbox.append((ticket, None))
        self._wake()

    def fail_all(self, error: BrokerError) -> None:
        """Answer every open request. For when the link has ended, one thread at a time."""
        self._take_inbox()
        for ticket in list(self._open):
            self._open.pop(ticket).callback(error)
        self._unsent = []

    # The session.

    def hello(self) -> dict[str, Any]:
        return {"id": "", "consumer": False, "epoch": b"", "holding": (), "about": {}}

    def on_welcome(self, welcome: dict[str, Any]) -> None:
        self._down_since, self._max_item = None, welcome.get("max_item", protocol.MAX_ITEM_BYTES)
        self._unsent, self._put_off = list(self._open), deque()

    def on_items(self, items: Sequence[Item]) -> None:
        for item in items:
            if item[0] == protocol.REPLY and (request := self._open.pop(item[1], None)):
                self._replies += 1
                request.callback(item[2])
            elif item[0] == protocol.AGAIN:
                if not self._put_off:
                    self._again_at, self._replies = _now() + _AGAIN_AFTER, 0
                self._put_off.append(item[1])

    def on_break(self) -> None:
        self._down_since = _now()

    def on_idle(self) -> float | None:
        self._take_inbox()
        now = _now()
        if self._down_since is None:
            if self._put_off and self._again_at <= now:
                self._unsent[:0] = self._next_round()
                self._again_at, self._replies = now + _AGAIN_AFTER, 0
            return self._again_at - now if self._put_off else None
        self._unsent = []
        while self._open and self._timeout is not None:
            ticket, request = next(iter(self._open.items()))
            if (left := max(request.asked, self._down_since) + self._timeout - now) > 0:
                return left
            self._fail(ticket, NoAnswer(f"{self._address} gave no answer in {self._timeout:g} s"))
        return None

    def take_outbox(self) -> list[Item]:
        items: list[Item] = []
        now = _now()
        for ticket in self._unsent if self._down_since is None else ():
            if (request := self._open.get(ticket)) is None:
                continue
            if len(request.payload) + 64 > self._max_item:
                size = f"{len(request.payload):,} bytes, over the limit of {self._max_item:,}"
                self._fail(ticket, Rejected(f"the request takes {size}"))
            elif request.sent is not None and now - request.sent > request.repeatable_for:
                self._fail(ticket, NoAnswer(f"{self._address} was away for too long to ask again"))
            else:
                request.sent = request.sent or now
                items.append((protocol.REQUEST, ticket, request.payload))
        self._unsent = []
        return items

    def _take_inbox(self) -> None:
        while self._inbox:
            ticket, request = self._inbox.popleft()
            if request is None:
                self._open.pop(ticket, None)
            else:
                self._open[ticket] = request
                self._unsent.append(ticket)

    def _next_round(self) -> list[int]:
        tickets: list[int] = []
        size = 0
        while self._put_off and (
            len(tickets) < self._replies + _AGAIN_COUNT
            and (len(tickets) < self._replies or size < _AGAIN_BYTES)
        ):
            if (request := self._open.get(ticket := self._put_off.popleft())) is not None:
                tickets.append(ticket)
                size += len(request.payload)
        return tickets

    def _fail(self, ticket: int, error: BrokerError) -> None:
        self._open.pop(ticket).callback(error)
