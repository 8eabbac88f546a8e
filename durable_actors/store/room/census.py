"""Estimates which rows take a store's room, with a bound on the work.

LMDB counts the pages of a tree, but not those of a range of keys. So this reads an even sample of
the tree's leaves. A small store is read whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from durable_actors.store import keys
from durable_actors.store.layer import Layer
from durable_actors.store.pages import Pages
from durable_actors.store.pieces import manifests

#: The most pages that are read at each level of the tree.
MOST_PAGES = 400
#: Of a key that is still in the journal, only this much is looked at besides its table's name.
_KEY_START = 8


class Sample(NamedTuple):
    key: bytes
    size: float
    #: How many rows like it there are thought to be.
    weight: float


def samples(file: BinaryIO, layers: Iterable[Layer]) -> Iterator[Sample]:
    """Rows of the folded data, and those of the layers that are still to be folded."""
    pages = Pages(file)
    meta = pages.metas[0]
    main = dict(pages.rows(meta, meta.root, on_loss=lambda problem: None))
    if (root := Pages.root_of(main.get(b"data", b""))) is not None:
        for key, stored, size, weight in pages.sample(meta, root, MOST_PAGES):
            if not manifests.is_piece(key):  # those count for the row that they belong to
                size += manifests.count_pieces(key, stored) * meta.page_size
                yield Sample(key, size + keys.KEY_BYTES, weight)
    for layer in layers:
        for name, stretch in layer.logs.items():
            yield Sample(name, sum(map(len, stretch.entries)), 1)
        for name, rows in layer.rows.items():
            for key, value in rows.items():
                if value:
                    yield Sample(name + key[:_KEY_START], len(key) + len(value), 1)
