"""Requests that cannot be answered yet. They are kept by number, so an instance can be evicted."""

from __future__ import annotations

from collections import deque
from typing import Any, NamedTuple

from durable_actors.model.ports import Reply
from durable_actors.model.requests import AwaitOutcome, Request, Waiting

#: A request, where its answer goes, and its id if it may be a repeat.
Asked = tuple[Request[Any], Reply, bytes | None]


class Deferred(NamedTuple):
    """In place of an answer: ask again when `topic` is woken, or the instance ends or blocks."""

    topic: object = None


class PendingRequests:
    """Every change here is made after a commit, so a failed one leaves nothing to undo."""

    def __init__(self, requests: deque[Asked]) -> None:
        self._requests = requests
        self.by_number: dict[int, dict[bytes, tuple[Waiting[Any], Reply, object]]] = {}
        #: The tickets of those that have a topic.
        self._by_topic: dict[tuple[int, object], dict[bytes, None]] = {}

    def add(self, request: Waiting[Any], reply: Reply, topic: object = None) -> None:
        if request.ticket in self.by_number.get(request.number, ()):
            self._pop(request.number, request.ticket)
        self.by_number.setdefault(request.number, {})[request.ticket] = request, reply, topic
        if topic is not None:
            self._by_topic.setdefault((request.number, topic), {})[request.ticket] = None

    def end(self, number: int, ticket: bytes, outcome: object) -> None:
        """The caller has given up. It still gets an answer, so the broker forgets its request."""
        if ticket in self.by_number.get(number, ()):
            self._pop(number, ticket)[1](outcome)

    def has(self, number: int, topic: object) -> bool:
        return (number, topic) in self._by_topic

    def would_ask_again(self, number: int) -> bool:
        """Whether `notify` would leave any of them unanswered."""
        waits = self.by_number.get(number, {}).values()
        return any(type(request) is not AwaitOutcome for request, _, _ in waits)

    def wake(self, number: int, topic: object) -> None:
        for ticket in list(self._by_topic.get((number, topic), ())):
            self._requests.append((*self._pop(number, ticket), None))

    def notify(self, number: int, outcome: object) -> None:
        for request, reply, topic in self.by_number.pop(number, {}).values():
            if topic is not None:
                self._by_topic.pop((number, topic), None)
            if type(request) is AwaitOutcome:
                reply(outcome)
            else:
                self._requests.append((request, reply, None))

    def take_all(self) -> list[Reply]:
        waits, self.by_number, self._by_topic = self.by_number, {}, {}
        return [reply for some in waits.values() for _, reply, _ in some.values()]

    def _pop(self, number: int, ticket: bytes) -> tuple[Waiting[Any], Reply]:
        request, reply, topic = self.by_number[number].pop(ticket)
        if topic is not None:
            del self._by_topic[number, topic][ticket]
            if not self._by_topic[number, topic]:
                del self._by_topic[number, topic]
        if not self.by_number[number]:
            del self.by_number[number]
        return request, reply
