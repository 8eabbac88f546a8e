"""Reads a store without an engine: it takes no lock and runs no workflow code."""

from __future__ import annotations

import os
from typing import Any, Self

from durable_actors.client.blocking import Instances
from durable_actors.client.connection import Asker
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request
from durable_actors.runtime import reads
from durable_actors.runtime.catalog import Catalog
from durable_actors.runtime.clock import EngineClock, SystemClock
from durable_actors.store.store import Snapshot
from durable_actors.workflow.calls import Call
from durable_actors.workflow.registry import Registry


class Reader(Instances):
    """The reading half of an engine's API, on the store as it was when this was opened.

    `result()` does not wait, and whatever would write is `Refused`.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._catalog = Catalog(Snapshot(path))
        meta = self._catalog.meta()
        self._now = EngineClock(SystemClock(), meta.now if meta else None).read()
        self._asker = Asker(self, Registry())

    def submit(self, request: Request[Any], reply: Reply) -> None:
        reply(reads.answer(self._catalog, request, self._now, is_offered=lambda name, queue: True))

    def unfinished(self, call: Call[Any]) -> str | None:
        """The id of the newest open instance that a client started with this same call."""
        for number, record in self._catalog.records():
            if record.status.is_open and record.parent is None:
                origin = self._catalog.origin(number)
                same = call.definition.parameters.same
                if origin.workflow == call.name and same(origin.arguments, call.arguments):
                    return record.id
        return None

    def close(self) -> None:
        self._catalog.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
