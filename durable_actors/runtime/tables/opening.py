"""The catalog of a store that has a codec: it seals what it writes, and notes who holds a blob."""

from __future__ import annotations

from typing import Any, TypeVar

from durable_actors.model.errors import Refused
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import Codec, mismatch, name_of
from durable_actors.runtime.payloads import ownership
from durable_actors.runtime.payloads.pipeline import Readers
from durable_actors.runtime.payloads.references import BlobReferences, WritableBlobReferences
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.store.deed import Deed
from durable_actors.store.store import Store
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View)


def check(tables: Tables[Any], codec: Codec | None) -> None:
    if (recorded := tables.codec_name()) not in (None, name_of(codec)):
        raise Refused(mismatch(recorded, name_of(codec)))


def readable(store: V, codec: Codec | None) -> Tables[V]:
    tables = Tables(store)
    if codec is not None:
        check(tables, codec)
        tables.read_with(Readers(codec, BlobReferences(store)))
    return tables


def writable(store: Store, codec: Codec | None) -> WritableTables:
    """Refuses another codec than the store's. A store that has none takes this one for good."""
    if store.marked_at is not None:
        ownership.note_original(store.path, store, store.marked_at)
        store.marked_at = None
    check(Tables(store), codec)
    if codec is None:
        return WritableTables(store)
    tables = CodedCatalog(store, codec)
    if tables.codec_name() is None:
        tables.put_codec_name(codec.name)
        store.commit()
    return tables


class CodedCatalog(WritableTables):
    def __init__(self, store: Store, codec: Codec) -> None:
        super().__init__(store)
        self.references = WritableBlobReferences(store)
        self.deed: Deed | None = None
        if codec.threshold is not None or any(self.references.held()):
            codec, self.deed = ownership.take_over(self.references, codec)
        #: The codec as it is to be used for this store.
        self.codec = codec
        self.read_with(Readers(codec, self.references))

    def _stored(self, item: T, number: int, run: int = 0) -> T:
        if self.references.has_aliases:
            item = encoding.renamed(item, self.references.stored)
        for reference in encoding.references(item):
            self.references.take(reference, number, run)
        return encoding.encoded(self.codec, item)

    def _let_go(self, number: int, run: int | None = None) -> None:
        self.references.let_go(number, run)

    def discard(self, item: object) -> None:
        """Put those of its blobs that nothing holds in the trash. Nobody may bring it again."""
        for reference in encoding.references(item):
            self.references.discard(self.references.stored(reference))
