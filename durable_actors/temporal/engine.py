"""Engines whose instances live on a Temporal server."""

from __future__ import annotations

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Self, Unpack

from temporalio.client import Client, TLSConfig

from durable_actors.client.channels import AsyncChannel, Channel
from durable_actors.client.instances import AsyncInstances, Instances
from durable_actors.model.limits import Duration, check_count
from durable_actors.model.settings import GivenSettings
from durable_actors.temporal.connection import Server, TemporalConnection
from durable_actors.temporal.limits import HistoryLimit


class _OnTemporal(ABC):
    """What the sync and the async engine share."""

    def __init__(
        self,
        target: str | Client,
        code: Iterable[object] = (),
        *,
        namespace: str = "default",
        task_queue: str = "durable-actors",
        tls: bool | TLSConfig | None = None,
        api_key: str | None = None,
        run_workflows: bool = True,
        queues: Iterable[str] | None = None,
        history_events: int = HistoryLimit.events,
        history_bytes: int = HistoryLimit.size,
        **settings: Unpack[GivenSettings],
    ) -> None:
        limit = HistoryLimit(
            check_count(history_events, "history_events", 100),
            check_count(history_bytes, "history_bytes", 4 * 1024 * 1024),
        )
        place = Server(target, namespace, task_queue, tls, api_key, run_workflows, queues, limit)
        self._connection = TemporalConnection(place, code, settings)
        self._begin()

    @abstractmethod
    def _begin(self) -> None:
        """Make the channel, and connect if that can be done now."""

    @property
    def address(self) -> str:
        """The address of the Temporal server."""
        return self._connection.address


class TemporalEngine(_OnTemporal, Instances):
    """An `Engine` on the Temporal server at `target`: "HOST:PORT", or a client of your own.

    Engines on one task queue share its work. `threads=0` runs no activities here,
    `run_workflows=False` runs only activities, and with no code it is only a client. It serves
    only the queue "default", unless `queues` names others or is "*". `history_events` and
    `history_bytes` are the server's limits on a history, if it does not have the default ones.

    >>> with TemporalEngine("localhost:7233", [rollout, flash]) as engine:
    ...     engine.start(rollout("pump-7")).result()
    """

    def _begin(self) -> None:
        self._channel = Channel(self._connection, self._connection.registry)
        self._connection.open(None)
        self._connection.ready.result()

    def run(self) -> None:
        """Block until the engine is closed. Raises if an error has stopped it."""
        self._connection.ended.result()

    def close(self, grace: Duration = 10) -> None:
        """Give running activities `grace` to finish, then stop. The rest run again later."""
        self._connection.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncTemporalEngine(_OnTemporal, AsyncInstances):
    """A `TemporalEngine` whose methods are awaited. Async activities run on the caller's loop."""

    def _begin(self) -> None:
        self._asking = AsyncChannel(self._connection, self._connection.registry)
        # One that is made outside a loop, as a module's global is, opens at its first use.
        if asyncio._get_running_loop() is not None:
            self._open()

    def _open(self) -> TemporalConnection:
        self._connection.open(asyncio.get_running_loop())
        return self._connection

    @property
    def _channel(self) -> AsyncChannel:  # type: ignore[override]
        self._open()
        return self._asking

    async def run(self) -> None:
        await asyncio.shield(asyncio.wrap_future(self._open().ended))

    async def close(self, grace: Duration = 10) -> None:
        await asyncio.to_thread(self._connection.close, grace)

    async def __aenter__(self) -> Self:
        await asyncio.shield(asyncio.wrap_future(self._open().ready))
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
