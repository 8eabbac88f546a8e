"""The second tree, which repeats the key and the checksum of each folded row.

A checksum cannot speak for a row that is not found, and one flipped bit in a page's header hides
rows, or leads to an older copy of them. A hidden id would be started again. So every read of the
folded data is compared with this tree, which shares no page with it. It may lack a key, as it does
while a format 1 store is migrated. But a key that it has must be in the data, with that checksum.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

import lmdb

from durable_actors.store.checksums import Bytes, checksum_of, damaged

NAME = b"keys"
#: A row of the main database. While it is there, the keys after its value are still to be copied.
UNCOPIED = b"uncopied"
#: About what a key takes in this tree.
KEY_BYTES = 48

_SLICE_ROWS = 20_000


def note(
    txn: lmdb.Transaction[bytes],
    tree: Any,
    rows: Iterable[tuple[bytes, bytes]],
    append: bool = False,
) -> None:
    txn.cursor(tree).putmulti([(key, checksum_of(sealed)) for key, sealed in rows], append=append)


def confirm(key: bytes, sealed: Bytes | None, noted: Bytes | None) -> None:
    """Raise if what the data has under a key is not what this tree has noted for it."""
    if noted is not None and (sealed is None or checksum_of(sealed) != noted):
        raise damaged(key)


class Escort:
    """Walks this tree beside a scan of the data, and raises if the scan passes over a row."""

    def __init__(
        self, cursor: lmdb.Cursor[memoryview], name: bytes, bound: bytes, reverse: bool
    ) -> None:
        self._cursor, self._name, self._reverse = cursor, name, reverse
        is_there = cursor.set_range(bound)
        if reverse and cursor.key() != bound:
            cursor.prev() if is_there else cursor.last()
        self._next = bytes(cursor.key())

    def passes(self, key: bytes, sealed: Bytes) -> None:
        if key == self._next:
            confirm(key, sealed, self._cursor.value())
            is_there = self._cursor.prev() if self._reverse else self._cursor.next()
            self._next = bytes(self._cursor.key()) if is_there else b""
        elif self._next > key if self._reverse else self._next < key:
            self.ends()

    def ends(self) -> None:
        if self._next.startswith(self._name):
            raise damaged(self._next)


def begin_copying(env: lmdb.Environment, txn: lmdb.Transaction[bytes]) -> None:
    """Start from an empty tree, as a format 1 release may have written since an earlier try."""
    txn.drop(env.open_db(NAME, txn), delete=False)
    txn.put(UNCOPIED, b"")


def copy_slice(txn: lmdb.Transaction[bytes], data: Any, tree: Any) -> None:
    cursor = txn.cursor(data)
    start = txn.get(UNCOPIED)
    is_there = cursor.set_range(start) if start else cursor.first()
    rows = [(key, sealed[:8]) for key, sealed in islice(cursor if is_there else (), _SLICE_ROWS)]
    note(txn, tree, rows)
    if len(rows) == _SLICE_ROWS:
        txn.put(UNCOPIED, rows[-1][0])
    else:
        txn.delete(UNCOPIED)
