"""Adds and removes the pieces of values, within one transaction.

Freeing takes consecutive pages too, since LMDB lists all the pages that a transaction frees in one
value. So where room is short, no transaction has to free more than one page can list.
"""

from __future__ import annotations

import sys
from enum import IntEnum
from typing import Any

import lmdb

from durable_actors.store import keys
from durable_actors.store.checksums import seal
from durable_actors.store.pieces import manifests

#: A page lists about 500, and some of those are for the pages of the trees.
FREED_PAGES = 400

#: It stands for a value whose pieces are partly erased. As a chunk, it has no entries.
_EMPTY_ARRAY = b"\x90"


class Room(IntEnum):
    """What a write can count on. The value is the size of the largest value that stays whole."""

    AMPLE = sys.maxsize
    #: The store has a `max_size`. A value is cut if it would be too large to free in one step.
    BOUNDED = FREED_PAGES * manifests.PAGE
    #: The write has found no room, and the file cannot grow. Whatever exceeds a page is cut.
    CRAMPED = manifests.ONE_PAGE


class Pieces:
    def __init__(self, txn: lmdb.Transaction[bytes], data: Any, key_tree: Any, room: Room) -> None:
        self._txn, self._data, self._key_tree = txn, data, key_tree
        self.is_cramped = room is Room.CRAMPED
        cursor = txn.cursor(data)
        #: Whether the store had any at first. If it had none, there is nothing to erase.
        self.exist = cursor.first() and manifests.is_piece(cursor.key())

    def add(self, key: bytes, sealed: bytes) -> bytes:
        """Write the pieces of a value that has none yet. Returns its manifest."""
        manifest, pieces = manifests.cut(key, sealed)
        self._put(pieces)
        return manifest

    def erase(self, key: bytes, most: int) -> int:
        """Delete the pieces of a value, if it has any. Returns how many were deleted."""
        prefix, cursor, count = manifests.prefix_of(key), self._txn.cursor(self._data), 0
        cursor.set_range(prefix)
        while count < most and cursor.key().startswith(prefix):
            self._txn.delete(cursor.key(), db=self._key_tree)
            cursor.delete()
            count += 1
        return count

    def release(self, key: bytes) -> bool:
        """Erase the pieces of a row that a fold is replacing. Returns False if some may be left.

        The journal hides that row, but scans and checks still read it, so it has to stay sound.
        """
        most = FREED_PAGES if self.is_cramped else sys.maxsize
        if self.erase(key, most) < most:
            return True
        self._put([(key, seal(key, _EMPTY_ARRAY))])
        return False

    def has(self, key: bytes, sealed: bytes) -> bool:
        """Whether the data has just this row already, whole or in pieces."""
        found = self._txn.get(key, db=self._data)
        if found is None or found == sealed:
            return found is not None
        manifest, pieces = manifests.cut(key, sealed)
        return found == manifest and all(
            self._txn.get(place, db=self._data) == piece for place, piece in pieces
        )

    def _put(self, rows: list[tuple[bytes, bytes]]) -> None:
        self._txn.cursor(self._data).putmulti(rows)
        keys.note(self._txn, self._key_tree, rows)
