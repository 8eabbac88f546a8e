"""The client API for event loops. `blocking` documents each method."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterable, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar, overload

from durable_actors.client import operations, pages
from durable_actors.client.asking import Asking
from durable_actors.client.connection import AsyncChannel
from durable_actors.client.operations import SignalAndValue, Starting, Statuses, Tags, Target
from durable_actors.client.schedules import AsyncSchedules
from durable_actors.model import requests
from durable_actors.model.info import EngineStatus, HistoryEvent, Info, RunInfo, WorkerInfo
from durable_actors.model.limits import Duration, optional_seconds
from durable_actors.model.requests import IfExists
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.names import Query, Signal, Update

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class AsyncHandle(Generic[T_co]):
    """A `Handle` whose methods are awaited."""

    def __init__(self, channel: AsyncChannel, target: Target) -> None:
        self._channel = channel.about(target.id)
        self._target = target
        self._ref = target.ref

    @property
    def id(self) -> str:
        return self._target.id

    def __repr__(self) -> str:
        return f"<AsyncHandle {self.id!r}>"

    async def result(self, timeout: Duration | None = None) -> T_co:
        limit = optional_seconds(timeout, "the timeout")
        outcome = await self._outcome(limit)
        result: T_co = operations.result_of(self._target, outcome, self._channel.registry, limit)
        return result

    async def _packed_result(self) -> bytes:
        outcome = await self._outcome(None)
        operations.result_of(self._target, outcome, self._channel.registry, None)  # may raise
        assert outcome is not None
        return outcome.value

    async def _outcome(self, limit: float | None) -> requests.Outcome | None:
        ticket = operations.ticket()
        wait = requests.AwaitOutcome(self._ref, ticket)
        peek = requests.PeekOutcome(self._ref, ticket)
        outcome = await self._channel.wait(wait, limit)
        return outcome or await self._channel.ask_within(peek, operations.LAST_LOOK)

    async def info(self) -> Info:
        return await self._channel.ask(requests.Describe(self._ref))

    @overload
    async def send(self, signal: Signal[T], value: T, key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: Signal[None], *, key: str | None = None) -> None: ...
    @overload
    async def send(self, signal: str, value: object = None, key: str | None = None) -> None: ...
    async def send(
        self, signal: Signal[Any] | str, value: Any = None, key: str | None = None
    ) -> None:
        await self._channel.ask(operations.send(self._target, signal, value, key))

    def history(self, run: RunInfo | int | str | None = None) -> AsyncIterator[HistoryEvent]:
        return self._events(pages.HistoryReading(self._target, run))

    async def _events(self, reading: pages.HistoryReading) -> AsyncIterator[HistoryEvent]:
        while reading.request is not None:
            for event in reading.take(await self._channel.ask(reading.request)):
                yield event

    async def export(self, run: RunInfo | int | str | None = None) -> bytes:
        exporting = pages.Exporting(self._target, run)
        while exporting.request is not None:
            exporting.take(await self._channel.ask(exporting.request))
        return exporting.export.encode()

    def stream(self, name: str, start: int = 0) -> AsyncIterator[Any]:
        return self._values(pages.Following(self._target, name, start))

    async def _values(self, following: pages.Following) -> AsyncIterator[Any]:
        while following.request is not None:
            for value in following.take(await self._channel.wait(following.request, None)):
                yield value

    @overload
    async def query(self, name: Query[T], *args: object) -> T: ...
    @overload
    async def query(self, name: str, *args: object) -> Any: ...
    async def query(self, name: Query[Any] | str, *args: object) -> Any:
        return await self._ask(Asking.query(self._target, name, args), None)

    @overload
    async def update(
        self,
        name: Update[T],
        *args: object,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    async def update(
        self, name: str, *args: object, key: str | None = None, timeout: Duration | None = None
    ) -> Any: ...
    async def update(
        self,
        name: Update[Any] | str,
        *args: object,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        return await self._ask(Asking.update(self._target, name, args, key), timeout)

    @overload
    async def update_result(
        self, key: str, name: Update[T], timeout: Duration | None = None
    ) -> T: ...
    @overload
    async def update_result(
        self, key: str, name: None = None, timeout: Duration | None = None
    ) -> Any: ...
    async def update_result(
        self, key: str, name: Update[Any] | None = None, timeout: Duration | None = None
    ) -> Any:
        return await self._ask(Asking.update_result(self._target, key, name), timeout)

    async def _ask(self, asking: Asking, timeout: Duration | None) -> Any:
        limit = optional_seconds(timeout, "the timeout")
        return asking.result(await self._channel.wait(asking.request, limit))

    async def pause(self) -> None:
        await self._channel.ask(requests.Pause(self._ref))

    async def redrive(self) -> None:
        await self._channel.ask(requests.Redrive(self._ref))

    async def retry_now(self) -> int:
        return await self._channel.ask(requests.RetryNow(self._ref))

    async def runs(self) -> list[RunInfo]:
        return await self._channel.ask(requests.ListRuns(self._ref))

    async def cancel(self) -> None:
        await self._channel.ask(requests.Cancel(self._ref))

    async def resume(self) -> None:
        await self._channel.ask(requests.Resume(self._ref))

    async def terminate(self, reason: str = "") -> None:
        await self._channel.ask(operations.terminate(self._target, reason))

    async def purge(self) -> None:
        await self._channel.ask(requests.Purge(self._ref))


class AsyncInstances:
    """`Instances` whose methods are awaited."""

    _channel: AsyncChannel

    async def start(
        self,
        call: Call[T],
        id: str | None = None,
        if_exists: IfExists = "same",
        delay: Duration | None = None,
        tags: Tags | None = None,
        memo: Mapping[str, object] | None = None,
        signal: SignalAndValue | None = None,
        paused: bool = False,
        signal_key: str | None = None,
    ) -> AsyncHandle[T]:
        starting = Starting([(id, call)], if_exists, delay, signal, tags, memo, paused, signal_key)
        return (await self._start(starting))[0]

    async def start_many(
        self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]
    ) -> list[AsyncHandle[T]]:
        return await self._start(Starting.many(calls))

    async def get(self, id: str) -> AsyncHandle[Any]:
        return AsyncHandle(
            self._channel, Target(id, await self._channel.ask(operations.lookup(id)))
        )

    def instances(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        tags: Tags | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> AsyncIterator[Info]:
        return self._pages(operations.list_instances(status, workflow, tags, since, until))

    @property
    def schedules(self) -> AsyncSchedules:
        return AsyncSchedules(self._channel)

    async def retry_now(self) -> int:
        tally, count = requests.Tally(0, 0), 0
        while tally.next is not None:
            tally = await self._channel.ask(requests.RetryAll(tally.next))
            count += tally.count
        return count

    async def purge(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        tags: Tags | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        closed_by: datetime | None = None,
        *,
        closed_since: datetime | None = None,
        all: bool = False,
    ) -> int:
        matching, count = operations.list_instances(status, workflow, tags, since, until), 0
        request = operations.purge_matching(matching, closed_by, closed_since, all)
        while True:
            tally = await self._channel.ask(request)
            count, matching.start = count + tally.count, tally.next
            if tally.next is None:
                return count

    async def status(self) -> EngineStatus:
        return await self._channel.ask(requests.GetStatus())

    async def workers(self) -> list[WorkerInfo]:
        return await self._channel.ask(requests.ListWorkers())

    async def drain(self, id: str | None = None, *, build: str | None = None) -> list[WorkerInfo]:
        return await self._channel.ask(operations.drain_workers(id, build))

    async def _pages(self, request: requests.ListInstances) -> AsyncIterator[Info]:
        while True:
            page = await self._channel.ask(request)
            for info in page.infos:
                yield info
            if page.next is None:
                return
            request.start = page.next

    async def _start(self, starting: Starting) -> list[AsyncHandle[Any]]:
        refs = await self._channel.ask(starting.checked(self._channel.registry))
        return [AsyncHandle(self._channel, target) for target in starting.targets(refs)]
