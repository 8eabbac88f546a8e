"""Begins LMDB's write transactions, on a file that it keeps large enough and sound."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import lmdb

from durable_actors.model.errors import Refused
from durable_actors.store.environment import Environment
from durable_actors.store.pages import Pages
from durable_actors.store.space import Space


class Writer:
    def __init__(
        self, path: Path, space: Space, shared: Environment, end_reading: Callable[[], None]
    ) -> None:
        """`end_reading` ends the store's own read, which a change of the map would spoil."""
        self._path, self._space, self._shared = path, space, shared
        self._end_reading = end_reading
        #: The last good transaction, while the header after it is still to be erased.
        self._mend_after: int | None = None

    def grow(self, by: int) -> bool:
        """Returns whether the file has grown at all."""
        space = self._space
        before = space.size
        if space.grow(by):
            self._end_reading()
            try:
                self._shared.fit(space.size, space.limit)
            except lmdb.Error:
                space.give_back(before)
        return space.size > before

    @contextlib.contextmanager
    def transaction(self, ahead: Callable[[int], int] | None) -> Iterator[lmdb.Transaction[bytes]]:
        """Given the bytes in use, `ahead` says how many more a large write may take."""
        space, shared = self._space, self._shared
        if space.file.closed:  # a reader may have kept the environment open
            raise Refused(f"the store at {self._path} is closed")
        self.mend()
        shared.fit(space.size, space.limit)
        if shared.is_wide and ahead is not None:
            # A wide map does not stop LMDB at the end of the file, so the file keeps ahead of it.
            end = self._end_of_pages()
            if (short := end + ahead(end) - space.size) > 0:
                self.grow(short)
        env = shared.handle()
        last_good = env.info()["last_txnid"]
        try:
            with env.begin(write=True) as txn:
                yield txn
        except lmdb.Error:
            if shared.has_panicked():
                self._mend_after = last_good
                with contextlib.suppress(OSError):  # the next write tries again
                    self.mend()
            raise

    def cover(self) -> None:
        """After a transaction, which under a wide map may have gone beyond the allocated file."""
        if self._shared.is_wide:
            self._space.cover(self._end_of_pages())

    def mend(self) -> None:
        """Undo a failed write of a header. Nothing more is written until that is on disk."""
        if self._mend_after is not None:
            try:
                Pages(self._space.file).disown_after(self._mend_after)
            finally:
                self._shared.reopen()
            self._mend_after = None

    def _end_of_pages(self) -> int:
        env = self._shared.handle()
        return (env.info()["last_pgno"] + 1) * env.stat()["psize"]
