"""Changes that are held in memory, over what lies beneath them."""

from __future__ import annotations

import msgspec


class Stretch(msgspec.Struct, array_like=True, gc=False):
    """Consecutive entries of one log."""

    first: int
    entries: list[bytes]


class Layer(msgspec.Struct, array_like=True):
    """The writes of one commit, or of many merged. Encoded, it is a journal record."""

    #: By table, then by key. None is a deletion.
    rows: dict[bytes, dict[bytes, bytes | None]] = {}
    logs: dict[bytes, Stretch] = {}
    #: Tables and logs whose older contents are gone. This layer's own came afterwards.
    dropped: set[bytes] = set()

    def __bool__(self) -> bool:
        return bool(self.rows or self.logs or self.dropped)

    def drop(self, name: bytes) -> None:
        self.rows.pop(name, None)
        self.logs.pop(name, None)
        self.dropped.add(name)

    def count_rows(self) -> int:
        """Deletions are rows too, and a table counts as one."""
        return sum(map(len, self.rows.values())) + len(self.rows)

    def absorb(self, newer: Layer) -> int:
        """Returns the most that this has added to `count_rows`."""
        added = 0
        for name in newer.dropped:
            self.drop(name)
        for name, rows in newer.rows.items():
            ours = self.rows.setdefault(name, rows)
            if ours is rows:
                added += len(rows) + 1
            else:
                before = len(ours)
                ours.update(rows)
                added += len(ours) - before
        logs = self.logs
        for name, stretch in newer.logs.items():
            known = logs.setdefault(name, stretch)
            if known is not stretch:
                known.entries += stretch.entries
        return added


decode_layer = msgspec.msgpack.Decoder(Layer).decode
