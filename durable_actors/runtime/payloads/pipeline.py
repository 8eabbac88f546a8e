"""All that happens to the user's data on its way into the store and out of it.

    write:  give its blobs their stored references, count those, encode its fields
    read:   give its blobs their current references, decode its fields

A codec changes fields, not rows, and an encoded or offloaded field keeps its type. So an instance
whose key or blob is missing still keeps its accounts and takes its inputs. With no codec, the
pipeline does nothing. It never waits for I/O: that is left to `BlobIO`.

A codec may refuse a value, and a write is too late to tell whose fault that is. So a failed write
spoils its whole turn, which the loop takes again with the pipeline *screening*: each request,
result and step is then encoded once more where it enters, and fails alone. What is stored
already, and refused only now, is written again in the form that it was read in.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from hashlib import sha256
from typing import Any, TypeVar

import msgspec

from durable_actors.model.errors import CodecFailed
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.payloads.fields import UserText
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.store.blob_deed import Deed

T = TypeVar("T")

#: For how long values are screened after the codec has refused one.
SCREEN_FOR = 600.0
_MOST_KEPT = 16 * 1024 * 1024


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.msgpack.Decoder(kind).decode


class _Reason(msgspec.Struct):
    text: UserText


class _Grandfathering(Codec):
    """Knows the stored form of the values that its codec once took, and now refuses."""

    def __init__(self, codec: Codec) -> None:
        self.name, self._codec, self._forms = codec.name, codec, dict[bytes, bytes]()

    def decode(self, data: bytes) -> bytes:
        value = self._codec.decode(data)
        try:
            self._codec.encode(value)
        except Exception:
            while sum(map(len, self._forms.values())) > _MOST_KEPT:
                del self._forms[next(iter(self._forms))]
            self._forms[sha256(value).digest()] = data
        return value

    def encode(self, data: bytes) -> bytes:
        try:
            return self._codec.encode(data)
        except Exception:
            if (form := self._forms.get(sha256(data).digest())) is None:
                raise
            return form


class Pipeline:
    def __init__(
        self, references: BlobReferences[Any], codec: Codec | None = None, deed: Deed | None = None
    ) -> None:
        self.references, self.codec, self.deed = references, codec, deed
        self.is_screening = False
        self._screen_until = -math.inf
        self._grandfathering: Codec | None = None
        self._failure: CodecFailed | None = None

    def begin_turn(self, uptime: float) -> None:
        self.is_screening = uptime < self._screen_until

    def screen_from(self, uptime: float) -> None:
        """Have the turns after this one screen, for a while."""
        self._screen_until = uptime + SCREEN_FOR
        if self.codec is not None:
            self._grandfathering = self._grandfathering or _Grandfathering(self.codec)

    def reader(self, kind: Any) -> Callable[[bytes], Any]:
        """Reads the rows of one type."""
        decode = _decoder(kind)
        return decode if self.codec is None else lambda data: self.read(decode(data))

    def read(self, item: T) -> T:
        if self.codec is None:
            return item
        if self.references.has_aliases:
            item = encoding.renamed(item, self.references.current)
        return encoding.decoded((self.is_screening and self._grandfathering) or self.codec, item)

    def write(self, item: T, number: int, run: int = 0) -> T:
        """The form in which a run, or with run 0 an actor as a whole, stores `item`."""
        if self.codec is None:
            return item
        if self.references.has_aliases:
            item = encoding.renamed(item, self.references.stored)
        for reference in encoding.references(item):
            self.references.take(reference, number, run)
        try:
            return encoding.encoded(self._grandfathering or self.codec, item)
        except CodecFailed as failure:
            # Its caller may be halfway through a change, so it hears of this in `end_writes`.
            self._failure = failure
            return item

    def end_writes(self) -> None:
        """Raise `CodecFailed` if the writes since the last call must not be committed."""
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def screen(self, item: object) -> None:
        """While screening, raise `CodecFailed` unless `item` can be written."""
        if self.is_screening and self.codec is not None:
            encoding.encoded(self.codec, item)

    def screened_reason(self, reason: str) -> str:
        """Why something is blocked. If the codec refuses that, it must be blocked all the same."""
        try:
            self.screen(_Reason(reason))
        except CodecFailed as error:
            return f"the reason for this cannot be stored: {error}"
        return reason

    def let_go_of(self, stored: object, number: int) -> None:
        """One item that was written for an actor as a whole has been deleted."""
        if self.codec is not None:
            for reference in encoding.references(stored):
                self.references.release(reference, number, 0)

    def let_go(self, number: int, run: int | None = None) -> None:
        """What was written for a run, or for any, has been deleted."""
        if self.codec is not None:
            self.references.let_go(number, run)
