"""How much of a store's room is used or promised, and what to tell a writer for whom there is none.

The figure for what is used is an upper bound. It is measured only when it says that a write would
not fit. To make room, by growing, folding or squeezing, is the store's own job.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import lmdb

from durable_actors.model.errors import StoreDamaged, StoreFull
from durable_actors.model.limits import Urgency
from durable_actors.store.environment import DAMAGE, Environment
from durable_actors.store.fold import ROW_BYTES, waste
from durable_actors.store.inspection import ADVICE
from durable_actors.store.layer import Layer
from durable_actors.store.pages import Pages
from durable_actors.store.room import census
from durable_actors.store.space import Reserve, Space

#: What a commit may rewrite besides its record. A reader keeps the old pages from being reused.
_COMMIT_BYTES = 64 * 1024

_MAKE_ROOM = "Purge instances or make room."
#: What takes the room is worked out again after so many transactions, or this change of its size.
_EXPLAINED_FOR, _EXPLAINED_WITHIN = 1_000, 0.1


class _Held(NamedTuple):
    """What the oldest reader holds: the pages that were freed after the state that it reads."""

    state: int = 0
    process: int = 0
    #: The last transaction whose pages are in `size`.
    counted: int = 0
    size: int = 0


class Accounts:
    def __init__(self, path: Path, space: Space, shared: Environment) -> None:
        self._path, self._space, self._shared = path, space, shared
        #: At most this much of the file is in use.
        self._used = space.size
        self._leaf_bytes = 0
        self.held = _Held()
        #: The room that folding the tail may take, and the same for the fold under way.
        self.tail_need = self.fold_need = 0
        #: What the next commit is known to take.
        self.admitted = 0
        self.reserve = Reserve()
        #: Says what takes the room, from some rows and the bytes in use. The store cannot know.
        self.explain: Callable[[Iterator[census.Sample], int], str | None] = lambda *_: None
        #: Its last answer, and the bytes and transactions at that time.
        self._explained: tuple[str | None, int, int] | None = None

    def note_commit(self, layer: Layer, size: int, need: int) -> None:
        self._used += 2 * size + _COMMIT_BYTES
        self.tail_need += need
        if layer.dropped:  # a purge, after which other rows may take the same room
            self._explained = None

    def note_rewrite(self) -> None:
        """The sorted data has changed, so nothing is known until it is measured again."""
        self._used = self._space.size

    def shortfall(self, size: int, urgency: Urgency) -> int:
        # A store that is over a lowered `max_size` must still be able to stop its instances.
        room = self._space.size
        if urgency > Urgency.STOPPING:
            room = self._space.capacity - self.reserve.size(self._leaf_bytes)
        wanted = self._used + self.tail_need + self.fold_need + size
        return wanted + self._space.margin(urgency) - room

    def measure(self, txn: lmdb.Transaction[Any], trees: Iterable[Any]) -> None:
        """The first of the trees is that of the data."""
        try:
            stats = [txn.stat(tree) for tree in trees]
        except DAMAGE as error:
            raise StoreDamaged(f"the store at {self._path} cannot be read: {error}") from error
        kinds = ("branch_pages", "leaf_pages", "overflow_pages")
        self._used = sum(stat[kind] * stat["psize"] for stat in stats for kind in kinds)  # type: ignore[literal-required]
        self._leaf_bytes = stats[0]["leaf_pages"] * stats[0]["psize"]
        if self._used > self._space.size:  # or the file would be grown to fit a flipped bit
            raise StoreDamaged(f"the store at {self._path} miscounts its pages; {ADVICE}")
        self._measure_held(txn.id())
        self._used = min(self._used + self.held.size, self._space.size)

    def _measure_held(self, newest: int) -> None:
        """Count the free pages that cannot be used again until the oldest reader has gone."""
        state, process = min(self._shared.readers(), default=(newest, 0))
        if state < newest and self._shared.handle().reader_check():
            state, process = min(self._shared.readers(), default=(newest, 0))
        if state != self.held.state or state == newest:
            self.held = _Held(state, process, counted=state)
        if self.held.counted < newest:
            pages = Pages(self._space.file)
            size = self.held.size + pages.freed_since(pages.metas[0], self.held.counted + 1)
            self.held = _Held(state, process, newest, size)

    def refusal(self, wanted: int, unfolded: list[Layer], size: int, serial: int) -> StoreFull:
        """Measure first. The `unfolded` layers have `size` bytes, after transaction `serial`."""
        space, held = self._space, self.held
        why, used = space.obstacle, self._used - held.size + size
        if wanted >= space.margin(Urgency.STOPPING):
            why += f", and this write needs {wanted:,} free bytes"
        if held.size >= space.margin(Urgency.STOPPING):
            return self.full(
                why,
                f"A reader in process {held.process} keeps {held.size:,} free bytes "
                "from being used again. Let it finish, or end it.",
            )
        if wanted > min(4 * used, max(used, space.limit)):  # to empty the store would hardly help
            return self.full(why, f"Write less at once, or {space.remedy}.")
        contents = self._contents(unfolded, used, serial)
        return self.full(why, f"{contents} Or {space.remedy}." if contents else _MAKE_ROOM)

    def _contents(self, unfolded: list[Layer], used: int, serial: int) -> str | None:
        text, used_then, serial_then = self._explained or (None, 0, 0)
        is_old = serial > serial_then + _EXPLAINED_FOR
        if is_old or abs(used - used_then) > _EXPLAINED_WITHIN * used:
            text = self.explain(census.samples(self._space.file, unfolded), used)
            self._explained = text, used, serial
        return text

    def full(self, why: str, advice: str = _MAKE_ROOM) -> StoreFull:
        return StoreFull(f"the store at {self._path} is full: {why}. {advice}")


def need_of(layer: Layer, size: int) -> int:
    """The most that folding a layer of `size` bytes adds to the sorted data."""
    return cost_of(size, sum(map(len, layer.rows.values())) + len(layer.logs)) - size


def cost_of(size: int, rows: int) -> int:
    """The room that it takes to write so many bytes and rows: in the journal, and then folded."""
    return 2 * size + waste(size, rows) + ROW_BYTES * rows
