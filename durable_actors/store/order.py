"""Reads the rows of a layer in the order of their keys.

A layer keeps rows in the order of their writing. To sort a large table for each scan would make
many short scans quadratic, so its order is kept, and only the keys that are new are sorted in.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterator
from itertools import islice

from durable_actors.store.layer import Layer

#: A table with fewer rows is simply sorted.
_MANY = 64

Rows = dict[bytes, bytes | None]


class KeyOrder:
    def __init__(self) -> None:
        #: By the identity of some rows: those rows, and their keys as last sorted.
        self._known: dict[int, tuple[Rows, list[bytes]]] = {}

    def forget(self, layer: Layer | None = None) -> None:
        """Let go of the rows of one layer, or of all."""
        if layer is None:
            self._known.clear()
        elif self._known:
            for rows in layer.rows.values():
                self._known.pop(id(rows), None)

    def scan(
        self, rows: Rows, start: bytes | None, reverse: bool
    ) -> Iterator[tuple[bytes, bytes | None]]:
        keys = self._sorted(rows)
        if reverse:
            at = (len(keys) if start is None else bisect_right(keys, start)) - 1
        else:
            at = 0 if start is None else bisect_left(keys, start)
        while 0 <= at < len(keys):
            key = keys[at]
            yield key, rows[key]
            if keys[at] is not key:  # another scan has sorted keys in before it
                at = bisect_left(keys, key)
            at += -1 if reverse else 1

    def _sorted(self, rows: Rows) -> list[bytes]:
        if len(rows) < _MANY:
            return sorted(rows)
        _, keys = self._known.setdefault(id(rows), (rows, []))
        # A deletion is a row too, so a key never leaves, and the new ones are the last.
        new = list(islice(reversed(rows), len(rows) - len(keys)))
        if len(new) < _MANY:
            for key in new:
                insort(keys, key)
        else:
            keys += new
            keys.sort()
        return keys
