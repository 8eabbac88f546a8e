"""The catalog of a store that has a codec: it seals what it writes, and notes who holds a blob."""

from __future__ import annotations

from typing import Any, TypeVar

from durable_actors.model import coding
from durable_actors.model.codec import Codec, mismatch, name_of
from durable_actors.model.errors import Refused
from durable_actors.runtime import custody
from durable_actors.runtime.catalog import Catalog, WritableCatalog
from durable_actors.runtime.holds import Holds, WritableHolds
from durable_actors.runtime.rows import Readers
from durable_actors.store.deed import Deed
from durable_actors.store.store import Store
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View)


def check(catalog: Catalog[Any], codec: Codec | None) -> None:
    if (recorded := catalog.codec_name()) not in (None, name_of(codec)):
        raise Refused(mismatch(recorded, name_of(codec)))


def readable(store: V, codec: Codec | None) -> Catalog[V]:
    catalog = Catalog(store)
    if codec is not None:
        check(catalog, codec)
        catalog.read_with(Readers(codec, Holds(store)))
    return catalog


def writable(store: Store, codec: Codec | None) -> WritableCatalog:
    """Refuses another codec than the store's. A store that has none takes this one for good."""
    if store.marked_at is not None:
        custody.note_original(store.path, store, store.marked_at)
        store.marked_at = None
    check(Catalog(store), codec)
    if codec is None:
        return WritableCatalog(store)
    catalog = CodedCatalog(store, codec)
    if catalog.codec_name() is None:
        catalog.put_codec_name(codec.name)
        store.commit()
    return catalog


class CodedCatalog(WritableCatalog):
    def __init__(self, store: Store, codec: Codec) -> None:
        super().__init__(store)
        self.holds = WritableHolds(store)
        self.deed: Deed | None = None
        if codec.threshold is not None or any(self.holds.held()):
            codec, self.deed = custody.take_over(self.holds, codec)
        #: The codec as it is to be used for this store.
        self.codec = codec
        self.read_with(Readers(codec, self.holds))

    def _stored(self, item: T, number: int, run: int = 0) -> T:
        if self.holds.has_aliases:
            item = coding.renamed(item, self.holds.stored)
        for reference in coding.references(item):
            self.holds.take(reference, number, run)
        return coding.sealed(self.codec, item)

    def _let_go(self, number: int, run: int | None = None) -> None:
        self.holds.let_go(number, run)

    def discard(self, item: object) -> None:
        """Put those of its blobs that nothing holds in the trash. Nobody may bring it again."""
        for reference in coding.references(item):
            self.holds.discard(self.holds.stored(reference))
