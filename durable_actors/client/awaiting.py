"""The client API for event loops. `blocking` documents each method."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar, overload

from durable_actors.client import operations
from durable_actors.client.connection import AsyncAsker
from durable_actors.client.operations import SignalAndValue, Starting, Statuses, Target
from durable_actors.model import requests
from durable_actors.model.info import HistoryEvent, Info, RunInfo, WorkerInfo
from durable_actors.model.limits import Duration, optional_seconds
from durable_actors.model.requests import IfExists
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition, Signal

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class AsyncHandle(Generic[T_co]):
    """A `Handle` whose methods are awaited."""

    def __init__(self, asker: AsyncAsker, target: Target) -> None:
        self._asker = asker
        self._target = target
        self._number = target.number

    @property
    def id(self) -> str:
        return self._target.id

    def __repr__(self) -> str:
        return f"<AsyncHandle {self.id!r}>"

    async def result(self, timeout: Duration | None = None) -> T_co:
        limit, ticket = optional_seconds(timeout, "the timeout"), operations.ticket()
        wait = requests.AwaitOutcome(self._number, ticket)
        peek = requests.PeekOutcome(self._number, ticket)
        try:
            outcome = await self._asker.ask_within(wait, limit)
        except asyncio.CancelledError:
            # Or the engine would keep this wait for as long as the instance lives.
            self._asker.connection.submit(peek, lambda answer: None)
            raise
        outcome = outcome or await self._asker.ask_within(peek, operations.LAST_LOOK)
        result: T_co = operations.result_of(self._target, outcome, self._asker.registry, limit)
        return result

    async def info(self) -> Info:
        return await self._asker.ask(requests.Describe(self._number))

    @overload
    async def send(self, signal: Signal[T], value: T, key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: Signal[None], *, key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: str, value: object = None, key: str | None = None) -> None: ...
    async def send(
        self, signal: Signal[Any] | str, value: Any = None, key: str | None = None
    ) -> None:
        await self._asker.ask(operations.send(self._target, signal, value, key))

    def history(self, run: RunInfo | int | str | None = None) -> AsyncIterator[HistoryEvent]:
        return self._events(operations.HistoryReading(self._target, run))

    async def _events(self, reading: operations.HistoryReading) -> AsyncIterator[HistoryEvent]:
        while reading.request is not None:
            for event in reading.take(await self._asker.ask(reading.request)):
                yield event

    async def runs(self) -> list[RunInfo]:
        return await self._asker.ask(requests.ListRuns(self._number))

    async def cancel(self) -> None:
        await self._asker.ask(requests.Cancel(self._number))

    async def resume(self) -> None:
        await self._asker.ask(requests.Resume(self._number))

    async def terminate(self, reason: str = "") -> None:
        await self._asker.ask(operations.terminate(self._target, reason))

    async def purge(self) -> None:
        await self._asker.ask(requests.Purge(self._number))


class AsyncInstances:
    """`Instances` whose methods are awaited."""

    _asker: AsyncAsker

    async def start(
        self,
        call: Call[T],
        id: str | None = None,
        if_exists: IfExists = "same",
        delay: Duration | None = None,
        *,
        signal: SignalAndValue | None = None,
    ) -> AsyncHandle[T]:
        return (await self._start(Starting([(id, call)], if_exists, delay, signal)))[0]

    async def start_many(
        self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]
    ) -> list[AsyncHandle[T]]:
        return await self._start(Starting.many(calls))

    async def get(self, id: str) -> AsyncHandle[Any]:
        return AsyncHandle(self._asker, Target(id, await self._asker.ask(operations.lookup(id))))

    def instances(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[Info]:
        return self._pages(operations.list_instances(status, workflow, since, until))

    async def workers(self) -> list[WorkerInfo]:
        return await self._asker.ask(requests.ListWorkers())

    async def drain(self, id: str | None = None, *, build: str | None = None) -> list[WorkerInfo]:
        return await self._asker.ask(operations.drain_workers(id, build))

    async def _pages(self, request: requests.ListInstances) -> AsyncIterator[Info]:
        while True:
            page = await self._asker.ask(request)
            for info in page.infos:
                yield info
            if page.next is None:
                return
            request.start = page.next

    async def _start(self, starting: Starting) -> list[AsyncHandle[Any]]:
        numbers = await self._asker.ask(starting.request)
        return [AsyncHandle(self._asker, target) for target in starting.targets(numbers)]
