"""The tables that say who holds each blob, and under which reference it is kept now.

A blob is *held* by each run whose history points to it, by an instance or schedule as a whole
(run 0), by a stored call and by a stored message. When the last lets go it is put in the trash, in
the same commit. Taking hold takes it out again, so the trash is to be read only between commits.

A copy of a store has only *borrowed* its blobs, and never deletes those. It makes its own copy of
each. Histories are not rewritten for that: rows keep the *stored* reference, and an alias leads
from it to the *current* one, which is all that the codec, workers and clients see.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from hashlib import blake2b
from itertools import islice
from typing import Generic, TypeVar

from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

_HOLDS, _HOLDERS, _TRASH = b"a", b"v", b"f"
_BORROWED, _CURRENT, _STORED = b"B", b"C", b"S"


def _key(reference: str) -> bytes:
    return blake2b(reference.encode(), digest_size=16).digest()


class BlobReferences(Generic[V]):
    """References are stored ones, unless a parameter says otherwise."""

    def __init__(self, store: V) -> None:
        self.store = store
        self.may_have_trash = True

    @cached_property
    def has_aliases(self) -> bool:
        return any(self.store.scan(_CURRENT))

    def held(self) -> Iterator[tuple[int, str]]:
        """Each blob once, with the number of one of its holders."""
        seen = set()
        for hold, reference in self.store.scan(_HOLDS):
            if hold[16:] not in seen:
                seen.add(hold[16:])
                yield int.from_bytes(hold[:8]), reference.decode()

    def is_held(self, reference: str) -> bool:
        return self.store.get(_HOLDERS, _key(reference)) is not None

    def is_unknown(self, current: str) -> bool:
        """Whether no table speaks of it, so that neither this store nor a backup of it needs it."""
        tables = _HOLDERS, _TRASH, _BORROWED, _STORED
        return all(self.store.get(table, _key(current)) is None for table in tables)

    def is_in_use(self, current: str) -> bool:
        reference = self.stored(current)
        return self.is_held(reference) and self.current(reference) == current

    def current(self, reference: str) -> str:
        alias = self.store.get(_CURRENT, _key(reference)) if self.has_aliases else None
        return reference if alias is None else alias.decode()

    def stored(self, current: str) -> str:
        reference = self.store.get(_STORED, _key(current)) if self.has_aliases else None
        return current if reference is None else reference.decode()

    def borrowed(self) -> list[str]:
        return [reference.decode() for _, reference in self.store.scan(_BORROWED)]

    def is_borrowed(self, reference: str) -> bool:
        return self.store.get(_BORROWED, _key(reference)) is not None

    def trash(self, limit: int) -> list[str]:
        return [reference.decode() for _, reference in islice(self.store.scan(_TRASH), limit)]

    # The rest needs a store that can be written.

    def take(self: BlobReferences[Store], reference: str, number: int, run: int) -> None:
        hold = number.to_bytes(8) + run.to_bytes(8) + _key(reference)
        if self.store.get(_HOLDS, hold) is None:
            self.store.put(_HOLDS, hold, reference.encode())
            self._count(reference, 1)

    def release(self: BlobReferences[Store], reference: str, number: int, run: int) -> None:
        hold = number.to_bytes(8) + run.to_bytes(8) + _key(reference)
        if self.store.get(_HOLDS, hold) is not None:
            self.store.put(_HOLDS, hold, None)
            self._count(reference, -1)

    def let_go(self: BlobReferences[Store], number: int, run: int | None = None) -> None:
        prefix = number.to_bytes(8) + (b"" if run is None else run.to_bytes(8))
        for hold, reference in list(self.store.scan(_HOLDS, prefix, within=prefix)):
            self.store.put(_HOLDS, hold, None)
            self._count(reference.decode(), -1)

    def discard(self: BlobReferences[Store], reference: str) -> None:
        """Put it in the trash, unless it is held."""
        self._count(reference, 0)

    def _count(self: BlobReferences[Store], reference: str, change: int) -> None:
        key = _key(reference)
        count = max(int.from_bytes(self.store.get(_HOLDERS, key) or b"") + change, 0)
        if change or not count:
            self.store.put(_HOLDERS, key, count.to_bytes(8) if count else None)
            self.store.put(_TRASH, key, None if count else reference.encode())
            self.may_have_trash |= not count

    def recount(self: BlobReferences[Store], numbers: set[int]) -> None:
        """After a salvage, count anew, and let go of what is held by other numbers than these."""
        references = list(self.store.scan(_HOLDS))
        self.store.drop(_HOLDERS)
        for _, reference in references:
            self._count(reference.decode(), 1)
        for number in {int.from_bytes(hold[:8]) for hold, _ in references} - numbers:
            self.let_go(number)
        # With a hold lost, what is in the trash may be needed, or be the original's.
        self.store.drop(_TRASH)

    def borrow(self: BlobReferences[Store], reference: str) -> None:
        self.store.put(_BORROWED, _key(reference), reference.encode())

    def adopt(self: BlobReferences[Store], reference: str, current: str) -> None:
        """The store has its own copy of a borrowed blob from now on."""
        self._forget_alias(reference)
        self.store.put(_CURRENT, _key(reference), current.encode())
        self.store.put(_STORED, _key(current), reference.encode())
        self.has_aliases = True

    def forget(self: BlobReferences[Store], reference: str) -> None:
        """It was in the trash, and is gone."""
        self._forget_alias(reference)
        self.store.put(_TRASH, _key(reference), None)

    def _forget_alias(self: BlobReferences[Store], reference: str) -> None:
        if self.is_borrowed(reference):
            self.store.put(_BORROWED, _key(reference), None)
        if (current := self.current(reference)) != reference:
            self.store.put(_CURRENT, _key(reference), None)
            self.store.put(_STORED, _key(current), None)
