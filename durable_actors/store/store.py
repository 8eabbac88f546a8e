"""A store: tables and logs whose changes become durable together.

Sorted writes scatter over many pages, and each touched page is rewritten. So a commit is
one checksummed record at the end of a *journal*, and stays in memory as the *tail*. When
the tail has grown, it is *folded* into the sorted data in short slices, and the journal is
trimmed. Opening a store reads only the journal.

Reads see the writes that are not yet committed. One thread uses a store at a time.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import lmdb
import msgspec

from durable_actors.model.errors import Refused, StoreDamaged, StoreFull
from durable_actors.store import folder
from durable_actors.store.checksums import seal
from durable_actors.store.fold import Fold
from durable_actors.store.layer import Layer, Stretch
from durable_actors.store.view import View, open_environment

T = TypeVar("T")

FOLD_BYTES = 16 * 1024 * 1024
FOLD_LOGS = 10_000
FOLD_RECORDS = 20_000

_encode = msgspec.msgpack.Encoder().encode


class Store(View):
    """A store that is open for writing. It is created if the folder is new or empty."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _absolute(path)
        with contextlib.ExitStack() as undo:
            try:
                folder.prepare(self.path)
                self._lock = folder.Lock(self.path)
                undo.callback(self._lock.release)
                env = undo.enter_context(open_environment(self.path, readonly=False))
                is_new = not folder.is_store(self.path)
                super().__init__(env, env.open_db(b"data", create=is_new))
                self._journal = env.open_db(b"journal", create=is_new)
                if is_new:
                    folder.mark_created(self.path)
            except lmdb.NotFoundError:
                raise StoreDamaged(f"the data in {self.path} is not a store's") from None
            except (OSError, lmdb.Error) as error:
                raise Refused(f"a store cannot be opened at {self.path}: {error}") from error
            self._tail, self._last_record, self._tail_bytes = self._read_journal(self._journal)
            undo.pop_all()
        self._tail_start = self._last_record
        self._pending = Layer()
        self._fold: Fold | None = None
        self._layers = [self._pending, self._tail]
        env.reader_check()

    def close(self) -> None:
        self._env.close()
        self._lock.release()

    def put(self, table: bytes, key: bytes, value: bytes | None) -> None:
        """Write a row, or with None delete it."""
        rows = self._pending.rows.get(table)
        if rows is None:
            self._pending.rows[table] = {key: value}
        else:
            rows[key] = value

    def append(self, log: bytes, index: int, entry: bytes) -> None:
        """Add an entry to a log that has `index` entries so far."""
        stretch = self._pending.logs.get(log)
        if stretch is None:
            self._pending.logs[log] = Stretch(index, [entry])
        else:
            stretch.entries.append(entry)

    def drop(self, name: bytes) -> None:
        """Delete a whole table or log."""
        self._pending.drop(name)

    @property
    def has_changes(self) -> bool:
        return bool(self._pending)

    def commit(self) -> None:
        """Sync the writes since the last commit. If that fails, they are forgotten."""
        pending = self._pending
        self.rollback()
        key = (self._last_record + 1).to_bytes(8)
        record = seal(key, _encode(pending))
        if not self._write(lambda txn: txn.put(key, record, append=True, db=self._journal)):
            raise StoreDamaged(f"the journal in {self.path} has records that we did not write")
        self._last_record += 1
        self._tail_bytes += len(record)
        self._tail.absorb(pending)

    def rollback(self) -> None:
        self._pending = self._layers[0] = Layer()

    @property
    def wants_fold(self) -> bool:
        return (
            self._fold is not None
            or self._tail_bytes >= FOLD_BYTES
            or len(self._tail.logs) >= FOLD_LOGS
            or self._last_record - self._tail_start >= FOLD_RECORDS
        )

    def fold_slice(self) -> None:
        """Do a short piece of folding. Commits may come between two slices."""
        if self._fold is None:
            self._env.reader_check()  # a reader that was killed would pin every freed page
            self._fold = Fold(self._tail, self._last_record)
            self._tail, self._tail_bytes, self._tail_start = Layer(), 0, self._last_record
            self._layers.insert(1, self._tail)
        fold = self._fold
        if self._write(lambda txn: fold.write_slice(txn, self._data, self._journal)):
            self._fold = None
            self._layers.pop()
        fold.advance()

    def _write(self, change: Callable[[lmdb.Transaction[bytes]], T]) -> T:
        if self._txn is not None:
            self._txn.abort()
            self._txn = None
        try:
            try:
                with self._env.begin(write=True) as txn:
                    return change(txn)
            except lmdb.MapFullError:
                self._env.set_mapsize(2 * self._env.info()["map_size"])
                return self._write(change)
        except (lmdb.PanicError, lmdb.CorruptedError, lmdb.PageNotFoundError) as error:
            raise StoreDamaged(f"the store at {self.path} cannot be written: {error}") from error
        except lmdb.Error as error:
            raise StoreFull(
                f"the store at {self.path} cannot be written ({error}); is its disk full?"
            ) from error


class Snapshot(View):
    """A store as of one moment. It takes no lock, so an engine in another process may run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _absolute(path)
        with contextlib.ExitStack() as undo:
            try:
                folder.require_store(self.path)
                env = undo.enter_context(open_environment(self.path, readonly=True))
                super().__init__(env, env.open_db(b"data", create=False))
                journal = env.open_db(b"journal", create=False)
            except (OSError, lmdb.Error) as error:
                raise Refused(f"the store at {self.path} cannot be read: {error}") from error
            self._layers = [self._read_journal(journal)[0]]
            undo.pop_all()

    def close(self) -> None:
        self._env.close()


def _absolute(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise Refused("the store's path is empty; give a folder")
    return Path(path).expanduser().absolute()
