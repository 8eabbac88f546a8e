"""Channels send a request through interceptors and the codec, and wait for its answer."""

from __future__ import annotations

import contextlib
import copy
import threading
import time
from collections import deque
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, Self, TypeVar

from durable_actors.client import intercepting, payloads
from durable_actors.client.arguments import accepted
from durable_actors.model.interceptors import Interceptor
from durable_actors.model.lazy import asyncio
from durable_actors.model.logs import is_private
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.ports import Reply
from durable_actors.model.requests import FOREIGN_BLOB, PeekOutcome, Rejection, Request, Waiting
from durable_actors.workflow.registry import Registry

A = TypeVar("A")


class EngineConnection(Protocol):
    def submit(self, request: Request[Any], reply: Reply) -> None:
        """Send a request. `reply` is called with the answer, on any thread."""


@dataclass(slots=True)
class Exchange:
    """A request that an operation wants sent, and how many seconds it waits for the answer."""

    request: Request[Any]
    timeout: float | None


class BaseChannel:
    def __init__(
        self,
        connection: EngineConnection,
        registry: Registry,
        interceptors: tuple[Interceptor, ...] = (),
        codec: Codec | None = None,
    ) -> None:
        self._codec = codec
        self.connection = connection
        self.registry = registry
        self._interceptors = interceptors
        self._instance_id: str | None = None

    def ticks(self) -> float:
        """The clock by which a timeout that spans several requests runs."""
        return time.monotonic()

    def about(self, instance_id: str) -> Self:
        """A channel that tells its interceptors which instance its requests are for."""
        if not self._interceptors:
            return self
        channel = copy.copy(self)
        channel._instance_id = instance_id
        return channel

    def _outgoing(self, request: Request[A]) -> Request[A]:
        if self._codec is None or not payloads.needs_offloading(self._codec, request):
            return request
        request = payloads.with_checked_starts(self._codec, request, self.registry)
        return encoding.offloaded(self._codec, request)

    def _incoming(self, request: Request[Any], answer: Any) -> Any:
        if self._codec is None:
            return answer
        if payloads.needs_fetching(request, answer):
            return encoding.fetched(self._codec, answer)
        return encoding.decoded(self._codec, answer)

    def _around(self, request: Request[Any]) -> AbstractContextManager[None]:
        if not self._interceptors:
            return _NOTHING
        return intercepting.around(
            self._interceptors, request, self._instance_id, is_private(self._codec)
        )

    def _abandon(self, request: Request[Any]) -> None:
        """Have the engine forget a wait, which it would keep for as long as the instance lives."""
        if isinstance(request, Waiting):
            self.connection.submit(PeekOutcome(request.ref, request.ticket), lambda answer: None)


_NOTHING = contextlib.nullcontext()


def _is_for_another_store(answer: object) -> bool:
    """A request was on its way during a restore, so its blobs have to be made again."""
    return type(answer) is Rejection and answer == FOREIGN_BLOB


class Channel(BaseChannel):
    def ask(self, request: Request[A]) -> A:
        answer: Any = self.ask_within(request, None)
        return answer  # type: ignore[no-any-return]

    def ask_within(self, request: Request[A], timeout: float | None) -> A | None:
        with self._around(request):
            answers = self._exchange(request, timeout)
            if answers and _is_for_another_store(answers[0]):
                answers = self._exchange(request, timeout)
            result: A | None = self._incoming(request, accepted(answers[0])) if answers else None
        return result

    def _exchange(self, request: Request[Any], timeout: float | None) -> list[Any]:
        """The answer, if it has come in time."""
        answers: list[Any] = []
        answered = threading.Lock()
        answered.acquire()

        def reply(answer: object) -> None:
            answers.append(answer)
            if len(answers) == 1:
                answered.release()

        self.connection.submit(self._outgoing(request), reply)
        answered.acquire(timeout=-1 if timeout is None else min(timeout, 1e9))
        return answers

    def perform(self, exchange: Exchange) -> Any:
        try:
            answer = self.ask_within(exchange.request, exchange.timeout)
        except KeyboardInterrupt:
            self._abandon(exchange.request)
            raise
        if answer is None:
            self._abandon(exchange.request)
        return answer


class AsyncChannel(BaseChannel):
    #: It belongs to the event loop that made the latest request.
    _answers: _AnswerQueue | None = None

    async def ask(self, request: Request[A]) -> A:
        answer: Any = await self.ask_within(request, None)
        return answer  # type: ignore[no-any-return]

    async def perform(self, exchange: Exchange) -> Any:
        try:
            answer = await self.ask_within(exchange.request, exchange.timeout)
        except asyncio.CancelledError:
            self._abandon(exchange.request)
            raise
        if answer is None:
            self._abandon(exchange.request)
        return answer

    async def ask_within(self, request: Request[A], timeout: float | None) -> A | None:
        """The request is sent however short the `timeout`, which bounds only the wait."""
        loop = asyncio.get_running_loop()
        answers = self._answers
        if answers is None or answers._loop is not loop:
            answers = self._answers = _AnswerQueue(loop)
        with self._around(request):
            for _ in range(2):
                future: asyncio.Future[Any] = loop.create_future()
                sent = request
                if self._codec is not None and payloads.needs_offloading(self._codec, request):
                    outgoing = partial(self._outgoing, request)
                    sent = await answers.transfers.offload(self._codec, request, outgoing)
                self.connection.submit(sent, partial(answers.put, future))
                if timeout is not None and not (await asyncio.wait([future], timeout=timeout))[0]:
                    return None
                if not _is_for_another_store(answer := await future):
                    break
            result: A = accepted(answer)
            if self._codec is not None:
                incoming = partial(self._incoming, request, result)
                is_slow = payloads.needs_fetching(request, result)
                result = await answers.transfers.run(incoming) if is_slow else incoming()
        return result


class _AnswerQueue:
    """Carries answers to an event loop, and wakes it once for a whole batch."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._answers: deque[tuple[asyncio.Future[Any], object]] = deque()
        self._is_scheduled = False
        self.transfers = payloads.TransferPool()

    def put(self, future: asyncio.Future[Any], answer: object) -> None:
        self._answers.append((future, answer))
        if not self._is_scheduled:
            self._is_scheduled = True
            with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody waits
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._is_scheduled = False
        while self._answers:
            future, answer = self._answers.popleft()
            if not future.done():
                future.set_result(answer)
