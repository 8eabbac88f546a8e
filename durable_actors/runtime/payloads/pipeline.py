"""Decodes the rows that may hold values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from durable_actors.model.events import Entry
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.requests import HandlerResult
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables.messages import Message
from durable_actors.runtime.tables.rows import Origin, PendingActivity, Record, Schedule

T = TypeVar("T")


class Readers:
    def __init__(self, codec: Codec | None, references: BlobReferences[Any] | None = None) -> None:
        self._codec, self._references = codec, references
        self.record: Callable[[bytes], Record] = self._reader(Record)
        self.origin: Callable[[bytes], Origin] = self._reader(Origin)
        self.entry: Callable[[bytes], Entry] = self._reader(Entry)
        self.pending: Callable[[bytes], PendingActivity] = self._reader(PendingActivity)
        self.message: Callable[[bytes], Message] = self._reader(Message)
        self.schedule: Callable[[bytes], Schedule] = self._reader(Schedule)
        self.handler_result: Callable[[bytes], HandlerResult] = self._reader(HandlerResult)

    def value(self, item: T) -> T:
        if self._references is not None and self._references.has_aliases:
            item = encoding.renamed(item, self._references.current)
        return item if self._codec is None else encoding.decoded(self._codec, item)

    def _reader(self, kind: Any) -> Callable[[bytes], Any]:
        decode = msgspec.msgpack.Decoder(kind).decode
        return decode if self._codec is None else lambda data: self.value(decode(data))


PLAIN = Readers(None)
