"""Changes a store while no engine runs. No workflow code runs: what it must hear is held for it."""

from __future__ import annotations

import os
from collections.abc import Iterable
from random import Random
from typing import Any, Self, Unpack

from durable_actors.client.channels import Channel
from durable_actors.client.instances import Instances
from durable_actors.model import requests
from durable_actors.model.errors import Refused
from durable_actors.model.ports import Reply, Report
from durable_actors.model.settings import GivenSettings, Settings
from durable_actors.runtime.clock import SystemClock
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.runtime.visibility import reads
from durable_actors.store import folder
from durable_actors.store.store import Store
from durable_actors.workflow.registry import Registry
from durable_broker.dispatcher import Dispatcher


class _NoWorkers(Dispatcher):
    def wait(self, timeout: float) -> None:
        pass

    def wake(self) -> None:
        pass

    def receive(self) -> list[Report]:
        return []

    def is_offered(self, name: str, queue: str = "default") -> bool:
        return True  # nobody can tell until an engine runs


class Offline(Instances):
    """The client API on a store that has no engine. It holds the store's lock until it is closed.

    A start, signal or cancel is durable on return, and takes effect when an engine next opens.
    Only `start` and `schedules.create` need `code`. Queries, updates, triggers and backfills are
    `Refused`. `max_size` is that of the last engine, unless it is given. It is for one thread.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        code: Iterable[object] = (),
        **settings: Unpack[GivenSettings],
    ) -> None:
        registry, checked = Registry(code), Settings.checked(settings)
        folder.require_store(folder.absolute(path))
        self._store = Store(path, checked.max_size, is_guest=True)
        try:
            watchdog = Watchdog(None, lambda: None)
            self._loop = Loop(
                self._store,
                _NoWorkers(),
                SystemClock(),
                registry,
                checked,
                watchdog,
                Random(),
                is_offline=True,
            )
        except BaseException:
            self._store.close()
            raise
        self._is_closed = False
        codec = self._loop.services.settings.codec
        self._channel = Channel(self, registry, checked.interceptors, codec)

    def submit(self, request: requests.Request[Any], reply: Reply) -> None:
        if self._is_closed:
            raise Refused("the store is closed")
        loop, services = self._loop, self._loop.services
        if request.traits.is_read or not request.traits.is_offline:
            return reply(reads.final_answer(services.tables, request, services.batch.now))
        answers: list[object] = []
        loop.requests.append((request, answers.append, None))
        while not answers:  # a full store gives an urgent request a second turn
            loop.drain()
            loop.step()
            if loop.commit():
                loop.act()
        reply(answers[0])

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
