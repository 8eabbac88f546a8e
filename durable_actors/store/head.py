"""The head: one row, rewritten by every transaction, that says how far the store has come.

Without it, a store that has lost its last commit, or either end of its journal, would look whole.
"""

from __future__ import annotations

from struct import Struct
from typing import NamedTuple

from durable_actors.store.checksums import Bytes, damaged, seal, unseal

KEY = b"head"

_FIELDS = Struct(">QQQ")


class Head(NamedTuple):
    #: Counts transactions.
    serial: int = 0
    #: The journal has the records after `folded`, up to `last`.
    folded: int = 0
    last: int = 0

    def sealed(self) -> bytes:
        return seal(KEY, _FIELDS.pack(*self))

    @classmethod
    def read(cls, sealed: Bytes | None) -> Head:
        if sealed is None:
            raise damaged(KEY)
        return cls(*_FIELDS.unpack(unseal(KEY, sealed)))
