"""Reading a store that an engine may have open, in this process or another."""

from __future__ import annotations

import contextlib
import fcntl
import os
import weakref
from collections.abc import Iterator
from typing import Any

import lmdb

from durable_actors.model.errors import DurableError, Refused, StoreDamaged
from durable_actors.store import folder, inspection
from durable_actors.store.environment import Environment, Pin, SameProcessId, opening
from durable_actors.store.view import View


class Snapshot(View):
    """A store as of one moment. It takes no lock. While it is open, the file may have to grow."""

    def __init__(self, path: str | os.PathLike[str], check_pages: bool = False) -> None:
        """With `check_pages`, all pages are checked first, however large the store is."""
        self.path = folder.absolute(path)
        with opening(self.path), contextlib.ExitStack() as undo:
            folder.require_store(self.path)
            with folder.pairing(self.path, fcntl.LOCK_SH):
                version = folder.require_store(self.path)
                size = inspection.check_file(self.path)
                shared = Environment.acquire(self.path, size)
            undo.callback(shared.release)
            first = shared.pin()  # reads no page, and keeps an engine from reusing any
            try:
                with shared.lock:
                    inspection.check_newest(self.path)
                inspection.check_structure(self.path, 0 if check_pages else size)
            except StoreDamaged:
                _Transaction(shared, first).current()  # or the engine was overwriting what we read
                raise
            else:
                shared.open_trees(version)
                pin = shared.pin()
            finally:
                shared.unpin(first)
            undo.callback(shared.unpin, pin)
            self._pinned = _Transaction(shared, pin)
            super().__init__(shared, version)
            self._layers = [self._read_journal()[0]]
            self._close = weakref.finalize(self, _release, undo.pop_all(), os.getpid())
            self._close.atexit = False

    def _tree(self, name: bytes | None) -> bytes | None:
        return name  # a handle would not outlive a reopening

    def _reader(self) -> Any:
        return self._pinned

    def confirm(self) -> None:
        """Raise unless the pages have been kept all along, for code that read the file itself."""
        self._pinned.current()

    def close(self) -> None:
        self._close()


def is_process_id_taken(path: str | os.PathLike[str]) -> bool:
    """Whether a process of another container keeps this one from reading the store."""
    store = folder.absolute(path)
    try:
        with opening(store):
            folder.require_store(store)
            with folder.pairing(store, fcntl.LOCK_SH):
                shared = Environment.acquire(store, inspection.check_file(store))
            try:
                shared.unpin(shared.pin())
            finally:
                shared.release()
    except DurableError as error:  # any other will come again when the store is opened
        return isinstance(error, SameProcessId)
    return False


def _release(holdings: contextlib.ExitStack, owner: int) -> None:
    if os.getpid() == owner:
        holdings.close()


class _Transaction:
    """As much of LMDB's transaction as a view uses. It copies, since the map may move."""

    def __init__(self, shared: Environment, pin: Pin) -> None:
        self.shared, self._pin = shared, pin

    def current(self) -> lmdb.Transaction[bytes]:
        with self.shared.lock:
            self.shared.confirm(self._pin)
            if self._pin.txn is None:
                raise Refused(
                    f"this reader of the store at {self.shared.path} is closed, or the engine has "
                    "needed the room that it held; open the store again"
                )
            return self._pin.txn

    def get(self, key: bytes, db: bytes | None = b"data") -> bytes | None:
        with self.shared.lock:
            txn = self.current()
            try:
                return txn.get(key, db=self.shared.tree(db))
            finally:
                self.current()  # the process may have been paused in between

    def cursor(self, db: bytes = b"data") -> _Cursor:
        return _Cursor(self, db)


class _Cursor:
    """A cursor that finds its place again when its transaction has been replaced."""

    _cursor: lmdb.Cursor[bytes]

    def __init__(self, source: _Transaction, tree: bytes) -> None:
        self._source, self._tree = source, tree
        self._txn: lmdb.Transaction[bytes] | None = None
        self._item = b"", b""

    def _move(self, how: str, *key: bytes) -> bool:
        shared = self._source.shared
        with shared.lock:
            txn = self._source.current()
            try:
                if txn is not self._txn:
                    self._txn, self._cursor = txn, txn.cursor(shared.tree(self._tree))
                    if self.key():
                        self._cursor.set_key(self.key())
                is_there: bool = getattr(self._cursor, how)(*key)
                self._item = self._cursor.item()
            finally:
                self._source.current()  # the process may have been paused in between
            return is_there

    def set_range(self, key: bytes) -> bool:
        return self._move("set_range", key)

    def first(self) -> bool:
        return self._move("first")

    def last(self) -> bool:
        return self._move("last")

    def next(self) -> bool:
        return self._move("next")

    def prev(self) -> bool:
        return self._move("prev")

    def item(self) -> tuple[bytes, bytes]:
        return self._item

    def key(self) -> bytes:
        return self._item[0]

    def value(self) -> bytes:
        return self._item[1]

    def __iter__(self) -> Iterator[tuple[bytes, bytes]]:
        is_there = self.first()
        while is_there:
            yield self._item
            is_there = self.next()
