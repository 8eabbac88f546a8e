"""What a reader finds of actors in their stored form, for trying it on other code."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

from durable_actors.model.actors.changes import Address, MethodCall
from durable_actors.model.payloads import encoding
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.runtime.tables.actors.records import ActorRecord, ActorRecords, StoredActor
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.tables.opening import require_codec
from durable_actors.runtime.tables.reading import Tables


class StoredActors:
    """Raises `Refused` unless the tables have the store's codec. Everything is read lazily."""

    def __init__(self, tables: Tables[Any]) -> None:
        require_codec(tables.store, tables.pipeline.codec)
        self._tables, self._records = tables, ActorRecords(tables)

    def counts(self) -> dict[str, int]:
        return {name: counts.count for name, counts in self._records.counts().items()}

    def of_class(self, name: str) -> Iterator[tuple[Address, StoredActor]]:
        return self._records.scan(name)

    def rows(self, number: int, max_value_size: int = 0) -> TableRows[Any]:
        return TableRows(self._tables, number, max_value_size)

    def messages(self, address: Address, record: ActorRecord) -> Iterator[tuple[str, MethodCall]]:
        """Those that will run unless somebody steps in, each with where it waits, in words."""
        inbox = Inbox(self._tables, record)
        queued = inbox.waiting() if record.queued else ()
        timed = inbox.timers() if record.delayed or record.alarms else ()
        for where, found in (("in its inbox", queued), ("delayed", timed)):
            for _, message in found:
                alarm = message.alarm
                if alarm is None or inbox.is_set(alarm):
                    call = MethodCall(*message.target or address, message.method, message.arguments)
                    yield where if alarm is None else f"the alarm {alarm[0]!r}", call

    def atomics(self) -> Iterator[MethodCall]:
        """The calls of those that wait for their actors."""
        return chain.from_iterable(claim.calls for claim in Claims(self._tables).all())

    def check_plain(self, item: object) -> None:
        """Raise `CodecFailed`, with the cause, if the codec could not decode some of it."""
        if (codec := self._tables.pipeline.codec) is not None:
            for field in encoding.encoded_fields(item):
                encoding.plain(codec, field)
