"""Reads the rows of a layer in the order of their keys.

A layer keeps rows in the order of their writing. To sort a large table for each scan would make
many short scans quadratic, so its order is kept, and only the keys that have changed are sorted in.

A queue deletes as many rows as it writes, and a scan of its head must not pass over them all. So
the order of committed rows leaves the deletions out, and the view looks those up by key.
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
        #: For committed rows, the keys that have been written or deleted since then.
        self._changed: dict[int, set[bytes]] = {}

    def forget(self, layer: Layer | None = None) -> None:
        """Let go of the rows of one layer, or of all."""
        if layer is None:
            self._known.clear()
            self._changed.clear()
        elif self._known:
            for rows in layer.rows.values():
                self._known.pop(id(rows), None)

    def note(self, layer: Layer, newer: Layer) -> None:
        """A layer of committed rows is about to absorb a newer one."""
        if self._changed:
            for name, rows in newer.rows.items():
                if (changed := self._changed.get(id(layer.rows.get(name)))) is not None:
                    changed.update(rows)

    def scan(
        self, rows: Rows, start: bytes | None, reverse: bool, is_committed: bool = False
    ) -> Iterator[tuple[bytes, bytes | None]]:
        if len(rows) < _MANY:
            keys = sorted(rows)
        else:
            keys = self._live(rows) if is_committed else self._all(rows)
        if reverse:
            at = (len(keys) if start is None else bisect_right(keys, start)) - 1
        else:
            at = 0 if start is None else bisect_left(keys, start)
        while 0 <= at < len(keys):
            key = keys[at]
            yield key, rows[key]
            if at >= len(keys) or keys[at] is not key:  # another scan has changed the order
                at = bisect_left(keys, key) if reverse else bisect_right(keys, key) - 1
            at += -1 if reverse else 1

    def _all(self, rows: Rows) -> list[bytes]:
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

    def _live(self, rows: Rows) -> list[bytes]:
        if (changed := self._changed.get(id(rows))) is None:
            self._known[id(rows)] = rows, []
            changed = self._changed[id(rows)] = set(rows)
        _, keys = self._known[id(rows)]
        if len(changed) * _MANY > len(keys):
            keys[:] = [key for key in keys if key not in changed]
            keys += [key for key in changed if rows[key] is not None]
            keys.sort()
        else:
            for key in changed:
                at = bisect_left(keys, key)
                keys[at : at + (keys[at : at + 1] == [key])] = [] if rows[key] is None else [key]
        changed.clear()
        return keys
