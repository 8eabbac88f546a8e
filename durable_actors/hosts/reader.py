"""Reads a store without an engine: it takes no lock and runs no workflow code."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

from durable_actors.client import payloads
from durable_actors.client.channels import Channel
from durable_actors.client.instances import Instances
from durable_actors.hosts.stored_actors import StoredActors
from durable_actors.model.events import Entry
from durable_actors.model.info import Status
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec, check_codec
from durable_actors.model.ports import Reply
from durable_actors.model.requests import ListInstances, Request
from durable_actors.runtime.clock import EngineClock, SystemClock
from durable_actors.runtime.payloads import ownership
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import opening
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import listing, reads
from durable_actors.store.snapshot import Snapshot
from durable_actors.workflow.calls import Call
from durable_actors.workflow.registry import Registry


class _Reading(Codec):
    """A codec that finds the store's blobs, also those that only a backup still has."""

    def __init__(self, snapshot: Snapshot, codec: Codec) -> None:
        self.name, self._references = codec.name, BlobReferences(snapshot)
        self._codec = ownership.for_reading(snapshot.path, self._references, codec)
        self._source = ownership.BlobSource(snapshot.path, self._references, self._codec)

    def decode(self, data: bytes) -> bytes:
        return self._codec.decode(data)

    def get(self, reference: str) -> bytes:
        return self._source.get(self._references.stored(reference))


class Reader(Instances):
    """The reading half of an engine's API, on the store as it was when this was opened.

    `result()` and `stream()` do not wait, and whatever would write is `Refused`.
    """

    def __init__(self, path: str | os.PathLike[str], *, codec: Codec | None = None) -> None:
        self._codec, snapshot = check_codec(codec), Snapshot(path)
        try:
            self._tables = opening.readable(snapshot, codec)
            if codec is not None:
                codec = self._codec = _Reading(snapshot, codec)
        except BaseException:
            snapshot.close()
            raise
        meta = self._tables.meta()
        self._now = EngineClock(SystemClock(), meta.now if meta else None).read()
        self._channel = Channel(self, Registry(), codec=codec)

    def submit(self, request: Request[Any], reply: Reply) -> None:
        answer = reads.final_answer(self._tables, request, self._now)
        if self._codec is None and (name := self._tables.codec_name()) is not None:
            answer = payloads.masked(request, answer, name)
        reply(answer)

    def unfinished(self, call: Call[Any]) -> str | None:
        """The id of the newest open instance that a client started with this same call."""
        for number, record in self._open():
            if record.parent is None:
                origin = self._tables.origin(number)
                same = call.definition.parameters.same
                if origin.workflow == call.name and encoding.same(
                    self._codec, same, origin.arguments, call.arguments
                ):
                    return record.id
        return None

    def open_runs(self) -> Iterator[tuple[Record, Iterator[Entry]]]:
        """Each open instance, newest first, with its current history, which is read as it goes."""
        for number, record in self._open():
            history = self._tables.history(number, record.run)
            codec = self._codec
            yield record, map(partial(encoding.fetched, codec), history) if codec else history

    def scheduled_calls(self) -> Iterator[tuple[str, str, bytes]]:
        """The id of each schedule, with the workflow and the arguments that it starts."""
        for schedule in self._tables.schedules():
            fetched = encoding.fetched(self._codec, schedule) if self._codec else schedule
            yield fetched.id, fetched.workflow, fetched.arguments

    def stored_actors(self) -> StoredActors:
        """The state, rows and messages of actors as they are stored, which `check` tries."""
        return StoredActors(self._tables)

    def _open(self) -> Iterator[tuple[int, Record]]:
        return listing.candidates(self._tables, ListInstances([s for s in Status if s.is_open]))

    def close(self) -> None:
        self._tables.store.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
