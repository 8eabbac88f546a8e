"""Decodes the rows that may hold values."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from durable_actors.model import coding
from durable_actors.model.codec import Codec
from durable_actors.model.events import Entry
from durable_actors.model.requests import Verdict
from durable_actors.runtime.holds import Holds
from durable_actors.runtime.mail import Letter
from durable_actors.runtime.records import Job, Origin, Record, Schedule

T = TypeVar("T")


class Readers:
    def __init__(self, codec: Codec | None, holds: Holds[Any] | None = None) -> None:
        self._codec, self._holds = codec, holds
        self.record: Callable[[bytes], Record] = self._reader(Record)
        self.origin: Callable[[bytes], Origin] = self._reader(Origin)
        self.entry: Callable[[bytes], Entry] = self._reader(Entry)
        self.job: Callable[[bytes], Job] = self._reader(Job)
        self.letter: Callable[[bytes], Letter] = self._reader(Letter)
        self.schedule: Callable[[bytes], Schedule] = self._reader(Schedule)
        self.verdict: Callable[[bytes], Verdict] = self._reader(Verdict)

    def value(self, item: T) -> T:
        if self._holds is not None and self._holds.has_aliases:
            item = coding.renamed(item, self._holds.current)
        return item if self._codec is None else coding.unsealed(self._codec, item)

    def _reader(self, kind: Any) -> Callable[[bytes], Any]:
        decode = msgspec.msgpack.Decoder(kind).decode
        return decode if self._codec is None else lambda data: self.value(decode(data))


PLAIN = Readers(None)
