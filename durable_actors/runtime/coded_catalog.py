"""The catalog of a store that has a codec: it seals what it writes, and counts who holds a blob.

A blob is *held* by each run whose history points to it, by an instance or schedule as a whole
(run 0), and by a stored letter. When the last lets go it is put in the trash, in the same commit.
Taking hold takes it out again, so the trash is to be read only between commits.
"""

from __future__ import annotations

from collections.abc import Iterator
from hashlib import blake2b
from itertools import islice, takewhile
from typing import Any, TypeVar

from durable_actors.model import coding
from durable_actors.model.codec import Codec, mismatch, name_of
from durable_actors.model.errors import Refused
from durable_actors.runtime.catalog import Catalog, WritableCatalog
from durable_actors.store.store import Store
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View)

_HOLDS, _HOLDERS, _TRASH = b"a", b"v", b"f"


def check(catalog: Catalog[Any], codec: Codec | None) -> None:
    if (recorded := catalog.codec_name()) not in (None, name_of(codec)):
        raise Refused(mismatch(recorded, name_of(codec)))


def readable(store: V, codec: Codec | None) -> Catalog[V]:
    catalog = Catalog(store)
    if codec is not None:
        check(catalog, codec)
        catalog.read_with(codec)
    return catalog


def writable(store: Store, codec: Codec | None) -> WritableCatalog:
    """Refuses another codec than the store's. A store that has none takes this one for good."""
    catalog = WritableCatalog(store) if codec is None else CodedCatalog(store, codec)
    check(catalog, codec)
    if codec is not None and catalog.codec_name() is None:
        catalog.put_codec_name(codec.name)
        store.commit()
    return catalog


def _key(reference: str) -> bytes:
    return blake2b(reference.encode(), digest_size=16).digest()


class CodedCatalog(WritableCatalog):
    def __init__(self, store: Store, codec: Codec) -> None:
        super().__init__(store)
        self.read_with(codec)
        self.codec = codec
        self.may_have_trash = True

    def _stored(self, item: T, number: int, run: int = 0) -> T:
        for reference in coding.references(item):
            key = _key(reference)
            hold = number.to_bytes(8) + run.to_bytes(8) + key
            if self.store.get(_HOLDS, hold) is None:
                self.store.put(_HOLDS, hold, reference.encode())
                self._count(key, reference.encode(), 1)
        return coding.sealed(self.codec, item)

    def _let_go(self, number: int, run: int | None = None) -> None:
        prefix = number.to_bytes(8) + (b"" if run is None else run.to_bytes(8))
        rows = takewhile(lambda row: row[0].startswith(prefix), self.store.scan(_HOLDS, prefix))
        for hold, reference in list(rows):
            self.store.put(_HOLDS, hold, None)
            self._count(hold[16:], reference, -1)

    def _count(self, key: bytes, reference: bytes, change: int) -> None:
        count = max(int.from_bytes(self.store.get(_HOLDERS, key) or b"") + change, 0)
        self.store.put(_HOLDERS, key, count.to_bytes(8) if count else None)
        self.store.put(_TRASH, key, None if count else reference)
        self.may_have_trash |= not count

    def discard(self, item: object) -> None:
        """Put those of its blobs that nothing holds in the trash. Nobody may bring it again."""
        for reference in coding.references(item):
            if self.store.get(_HOLDERS, key := _key(reference)) is None:
                self._count(key, reference.encode(), 0)

    def trash(self, limit: int) -> Iterator[str]:
        return (reference.decode() for _, reference in islice(self.store.scan(_TRASH), limit))

    def forget_trash(self, reference: str) -> None:
        self.store.put(_TRASH, _key(reference), None)
