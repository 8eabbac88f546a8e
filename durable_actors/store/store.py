"""A store: tables and logs whose changes become durable together.

Sorted writes scatter over many pages, and each touched page is rewritten. So a commit is
one checksummed record at the end of a *journal*, and stays in memory as the *tail*. When
the tail has grown, it is *folded* into the sorted data in short slices, and the journal is
trimmed. Opening a store reads only the journal.

Reads see the writes that are not yet committed. One thread uses a store at a time.
"""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import lmdb
import msgspec

from durable_actors.model.errors import StoreDamaged, StoreFull
from durable_actors.model.limits import Urgency
from durable_actors.store import folder, head, inspection, keys
from durable_actors.store.checksums import SEAL_BYTES, seal_in_place
from durable_actors.store.environment import DAMAGE, Environment, open_environment, opening
from durable_actors.store.fold import Fold, sealed_rows, trim
from durable_actors.store.head import Head
from durable_actors.store.layer import Layer, Stretch
from durable_actors.store.pieces.writing import Pieces, Room
from durable_actors.store.room.accounts import Accounts, need_of
from durable_actors.store.room.squeezing import LooseLogs
from durable_actors.store.space import Space
from durable_actors.store.view import View
from durable_actors.store.writer import Writer

FOLD_BYTES = 16 * 1024 * 1024
FOLD_LOGS = 10_000
FOLD_RECORDS = 20_000
#: A small row takes several times its bytes in memory, about 200 in all.
FOLD_ROWS = 70_000
#: A fold does a slice for so many new rows, and so ends before the next tail has grown large.
_ROWS_PER_SLICE = 250
#: How many transactions may squeeze logs for one write.
_MOST_SQUEEZES = 16

_encode_into = msgspec.msgpack.Encoder().encode_into

log = logging.getLogger("durable_actors.engine")

Change = Callable[["lmdb.Transaction[bytes]"], object]


class Store(View):
    """A store that is open for writing. It is created if the folder is new or empty, and migrated
    if it has an older format."""

    def __init__(
        self, path: str | os.PathLike[str], max_size: int | None = None, is_guest: bool = False
    ) -> None:
        """The store remembers `max_size`. A guest gets that by default, and does not change it."""
        self.path = folder.absolute(path)
        with opening(self.path), contextlib.ExitStack() as undo:
            folder.prepare(self.path)
            self._lock = folder.Lock(self.path)
            undo.callback(self._lock.close)
            if not folder.is_store(self.path):
                create(self.path)
            inspection.check_file(self.path)
            inspection.mend_header(self.path)
            inspection.check_structure(self.path, inspection.check_file(self.path))
            inspection.check_newest(self.path)
            if is_guest:
                max_size = max_size or folder.max_size_of(self.path)
            else:
                with contextlib.suppress(OSError):  # an engine must open on a full disk
                    folder.note_max_size(self.path, max_size)
            self.space = Space(self.path / folder.DATA, max_size)
            undo.callback(self.space.file.close)
            shared = Environment.acquire(self.path, self.space.size, writable=True)
            undo.callback(shared.release)
            self._writer = Writer(self.path, self.space, shared, self._end_reading)
            version = folder.require_store(self.path)
            shared.open_trees(version)
            super().__init__(shared, version)
            undo.callback(self._end_reading)
            self._begin_writing()
            self._finish_trim()
            self._migrate()
            self._holdings = undo.pop_all()

    @property
    def _env(self) -> lmdb.Environment:
        return self._shared.handle()

    def _begin_writing(self) -> None:
        self._tail, self._tail_bytes = self._read_journal()
        self._tail_rows = self._tail.count_rows()
        self._env.reader_check()
        self._pending = Layer()
        self._fold: Fold | None = None
        self._layers = [self._pending, self._tail]
        self._tail_start = self._head.folded
        self.accounts = Accounts(self.path, self.space, self._shared)
        self.accounts.tail_need = need_of(self._tail, self._tail_bytes)
        #: The room that the latest new work needed, if it was refused.
        self._last_refused: tuple[int, Callable[[], int]] | None = None
        self._loose = LooseLogs(self)
        #: What the write under way can count on.
        self._room = Room.AMPLE
        #: What the last commit would have taken, if it failed for lack of room and no other cause.
        self.refused_cost = 0
        self._lacks_room = False

    def _migrate(self) -> None:
        """Bring a format 1 store to format 2. After a kill, the next opening carries on.

        Until the marker changes, the only addition is an empty tree, which the format 1 release
        ignores. After that, the store is fit for use however few of its keys have been copied.
        """
        #: If this opening found format 1, when the marker had last been changed.
        self.marked_at = folder.marked_at(self.path) if self.format == 1 else None
        if self.format == 1:
            self._write(lambda txn: keys.begin_copying(self._env, txn))
            folder.mark_migrated(self.path)
            self.format = 2
            self._shared.open_trees(2)
        if not self._has_uncopied_keys():
            return
        try:
            if self.marked_at is None:
                self.fold()  # one that was interrupted may have left rows without their keys
            size = self._count_uncopied_keys() * keys.KEY_BYTES
            # The keys must not take the room that a bounded store keeps for stopping its instances.
            unallocated = (self.space.max_size or 2**62) - self.space.capacity
            self._make_room(size + max(2 * size - unallocated, 0), Urgency.NEW_WORK)
            while self._has_uncopied_keys():
                self._write(self._copy_keys)
        except StoreFull:
            log.warning(
                "the store at %s has no room to finish its migration. It works meanwhile, but may "
                "miss damage to its older rows. The next opening tries again.",
                self.path,
            )
        self.accounts.note_rewrite()

    def _has_uncopied_keys(self) -> bool:
        return self._reader().get(keys.UNCOPIED, db=self._main) is not None

    def _count_uncopied_keys(self, txn: lmdb.Transaction[Any] | None = None) -> int:
        txn = txn or self._reader()
        return txn.stat(self._data)["entries"] - txn.stat(self._keys)["entries"]

    def _copy_keys(self, txn: lmdb.Transaction[bytes]) -> None:
        keys.copy_slice(txn, self._data, self._keys)
        if txn.get(keys.UNCOPIED) is None and self._count_uncopied_keys(txn):
            raise StoreDamaged(f"the store at {self.path} has hidden rows; {inspection.ADVICE}")

    def close(self) -> None:
        with self._holdings, contextlib.suppress(OSError, lmdb.Error):
            self._end_reading()
            self._writer.mend()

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

    def admit(self, size: int, spare: Callable[[], int] = int) -> None:
        """Raise `StoreFull` unless new work of about this size fits in the next commit.

        It must also leave as many bytes as `spare` gives, which other work is free to take.
        """
        self._last_refused = 3 * size, spare
        self._make_room(self.accounts.admitted + 3 * size + spare(), Urgency.NEW_WORK)
        self._last_refused = None
        self.accounts.admitted += 3 * size

    @property
    def has_refused(self) -> bool:
        """Whether the latest new work was refused."""
        return self._last_refused is not None

    def refuses_work(self) -> bool:
        """Whether the latest new work was refused, and would be again."""
        if self._last_refused is None:
            return False
        size = self._last_refused[0] + self._last_refused[1]()
        if size > self.space.limit or self.fits(size, Urgency.NEW_WORK):
            self._last_refused = None  # what could never fit says nothing about the store
        return self._last_refused is not None

    @property
    def is_short(self) -> bool:
        """Whether the file has been refused more room, and has none left for new work."""
        may_be = bool(self.space.obstacle) or self.space.size >= self.space.limit
        return may_be and self.accounts.shortfall(0, Urgency.NEW_WORK) > 0 > self.free(
            Urgency.NEW_WORK
        )

    def fits(self, cost: int, urgency: Urgency) -> bool:
        """Whether the next commit has room for this, besides all that it is known to have."""
        return self._find_room(self.accounts.admitted + cost, urgency)

    def expect(self, cost: int) -> None:
        """Note that the next commit will take this much more."""
        self.accounts.admitted += cost

    def free(self, urgency: Urgency) -> int:
        """The room that there is without growing or folding."""
        self._measure()
        return -self.accounts.shortfall(self.accounts.admitted, urgency)

    def commit(self, urgency: Urgency = Urgency.PROGRESS) -> None:
        """Sync the writes since the last commit. If that fails, they are forgotten."""
        pending = self._pending
        self.rollback()
        key = (self._head.last + 1).to_bytes(8)
        record = bytearray(SEAL_BYTES)
        _encode_into(pending, record, SEAL_BYTES)
        seal_in_place(key, record)
        need = need_of(pending, len(record))
        self.refused_cost, self._lacks_room = 0, False
        try:
            self._make_room(len(record) + need, urgency)
            self._append_record(key, record)
        except StoreFull:
            self.refused_cost = len(record) + need if self._lacks_room else 0
            raise
        self._tail_bytes += len(record)
        self.accounts.note_commit(pending, len(record), need)
        self._order.note(self._tail, pending)
        self._tail_rows += self._tail.absorb(pending)

    def _append_record(self, key: bytes, record: bytearray) -> None:
        def append(txn: lmdb.Transaction[bytes]) -> None:
            stored = (
                record if len(record) <= self._room else self._pieces(txn).add(key, bytes(record))
            )
            if not txn.put(key, stored, append=True, db=self._journal):
                raise StoreDamaged(f"the journal in {self.path} has records that we did not write")

        try:
            self._write(append, last=self._head.last + 1)
        except StoreFull:
            # A purge is let in whatever the accounts say, and a fold may make the room for it.
            if not self._fold_all():
                raise
            self._write(append, last=self._head.last + 1)

    def commit_in_place(self, freed: int) -> None:
        """Commit straight into the sorted data, which can replace the chunks of a log.

        The journal must be folded. What is replaced had about `freed` bytes. The new chunks are
        compressed, since this is for a store that may have no room to spare.
        """
        pending = self._pending
        self.rollback()
        assert self._head.folded == self._head.last
        self._loose.forget(pending.logs)  # to make room must not move the chunks that it replaces
        growth = sum(len(sealed) for _, sealed in sealed_rows(pending, compresses=True)) - freed
        if growth > 0:
            self._make_room(growth, Urgency.STOPPING)
        self._write_in_place(pending)

    def _write_in_place(self, change: Layer) -> None:
        def write(txn: lmdb.Transaction[bytes]) -> None:
            fold = Fold(change, self._head.last, compresses=True)
            while not fold.is_written:
                fold.write_slice(txn, self._data, self._keys, self._room)
                fold.advance()

        self._write(write)
        self.accounts.note_rewrite()

    def rollback(self) -> None:
        self._order.forget(self._pending)
        self._pending = self._layers[0] = Layer()
        self.accounts.admitted = 0

    @property
    def wants_fold(self) -> bool:
        return self._fold is not None or self._is_tail_full

    @property
    def _is_tail_full(self) -> bool:
        return (
            self._tail_bytes >= FOLD_BYTES
            or self._tail_rows >= FOLD_ROWS
            or len(self._tail.logs) >= FOLD_LOGS
            or self._head.last - self._tail_start >= FOLD_RECORDS
            or self.accounts.tail_need * 4 >= (self.space.max_size or 2**62)
        )

    def fold_slice(self) -> None:
        """Do a short piece of folding. Commits may come between two slices."""
        self._fold_one_slice()
        # Commits that bring more than a slice takes away would let the tail grow without bound.
        while self._fold is not None and (
            self._is_tail_full or self._fold.slices < self._tail_rows // _ROWS_PER_SLICE
        ):
            self._fold_one_slice()

    def _fold_one_slice(self) -> None:
        if self._fold is None:
            self._env.reader_check()  # a reader that was killed would pin every freed page
            self._fold = Fold(self._tail, self._head.last)
            self._tail, self._tail_bytes, self._tail_rows = Layer(), 0, 0
            self.accounts.fold_need, self.accounts.tail_need = self.accounts.tail_need, 0
            self._tail_start = self._head.last
            self._layers.insert(1, self._tail)
        fold = self._fold
        self.accounts.note_rewrite()
        if fold.is_written:
            self._trim(fold.last_record)
            self._fold, self.accounts.fold_need = None, 0
            self._loose.note(fold.layer)
            self._layers.pop()
            self._order.forget()
            self._finish_trim()
            return
        try:
            self._write(lambda txn: fold.write_slice(txn, self._data, self._keys, self._room))
        except StoreFull:
            if not fold.shrink():
                self._abandon(fold)
                raise
        else:
            fold.advance()

    def _trim(self, last: int) -> None:
        self._write(
            lambda txn: trim(txn.cursor(self._journal), self._pieces(txn), last),
            folded=last,
        )

    def _finish_trim(self) -> None:
        """Delete the folded records that a cramped trim has left. Failing that, the next will."""
        with contextlib.suppress(StoreFull):
            while (cursor := self._reader().cursor(self._journal)).first():
                if bytes(cursor.key()) > self._head.folded.to_bytes(8):
                    break
                self._trim(self._head.folded)

    def _pieces(self, txn: lmdb.Transaction[bytes]) -> Pieces:
        return Pieces(txn, self._data, self._keys, self._room)

    def fold(self) -> None:
        """Fold the whole journal now."""
        while self._head.folded < self._head.last:
            self.fold_slice()

    def _abandon(self, fold: Fold) -> None:
        """Begin again next time, when the deletions that have come since will go first."""
        self._order.forget()
        fold.layer.absorb(self._tail)
        self._tail, self._tail_start = fold.layer, self._head.folded
        self.accounts.tail_need += self.accounts.fold_need
        self._fold, self.accounts.fold_need = None, 0
        self._layers[1:] = [self._tail]

    def _fold_all(self) -> bool:
        """Returns whether there was something to fold, and room to do it."""
        if self._head.folded < self._head.last:
            with contextlib.suppress(StoreFull):
                self.fold()
                return True
        return False

    def _squeeze(self) -> bool:
        """Returns whether some room was won."""
        if self._head.folded == self._head.last:
            # Whoever reads a damaged log will say so.
            with contextlib.suppress(StoreFull, StoreDamaged):
                if (change := self._loose.next_change()) is not None:
                    self._write_in_place(change)
                    return True
        return False

    def _make_room(self, size: int, urgency: Urgency) -> None:
        if not self._find_room(size, urgency):
            raise self._out_of_room(size)

    def _find_room(self, size: int, urgency: Urgency) -> bool:
        if self.accounts.shortfall(size, urgency) <= 0:
            return True
        if size > max(self.space.limit, self.space.size):  # no fold could help
            self.space.note_limit()
            return False
        self._measure()
        squeezes = _MOST_SQUEEZES if urgency in (Urgency.PROGRESS, Urgency.STOPPING) else 0
        while (short := self.accounts.shortfall(size, urgency)) > 0:
            if not self._writer.grow(short):
                if self.accounts.held.size >= short:
                    # A fold would only leave more pages to the reader.
                    if not self._shared.evict_oldest():
                        break
                elif not self._fold_all():
                    if not (squeezes and self._squeeze()):
                        break
                    squeezes -= 1
                self._measure()
        # A purge is let in whenever it physically fits, since nothing else can make room.
        return short <= 0 or urgency is Urgency.PURGING

    def _measure(self) -> None:
        self.accounts.measure(self._reader(), (self._data, self._keys, self._journal))

    def _write(self, change: Change, **progress: int) -> None:
        nudges, self._room = 0, Room.BOUNDED if self.space.max_size else Room.AMPLE
        while True:
            try:
                return self._transact(change, progress)
            except lmdb.MapFullError:
                self._env.reader_check()
                if self._writer.grow(1) or self._shared.evict_oldest():
                    continue
                if nudges == 2 and self._room is not Room.CRAMPED:
                    self._room = Room.CRAMPED
                    continue
                if nudges == 2:
                    raise self._out_of_room() from None
                # Freed pages can be used again only two transactions later.
                nudges += 1
                with contextlib.suppress(lmdb.MapFullError):
                    self._transact(lambda txn: None, {})

    def _transact(self, change: Change, progress: dict[str, int]) -> None:
        self._end_reading()
        serial, folded, last = self._head
        new = Head(serial + 1, progress.get("folded", folded), progress.get("last", last))
        ahead = None if self._fold is None else self._fold_reach
        try:
            with self._shared.lock, self._writer.transaction(ahead) as txn:
                change(txn)
                txn.put(head.KEY, new.sealed())
        except lmdb.MapFullError:
            raise
        except DAMAGE as error:
            raise StoreDamaged(f"the store at {self.path} cannot be written: {error}") from error
        except (lmdb.Error, OSError) as error:
            raise self.accounts.full(f"its disk refused a write ({error})") from error
        self._head = new
        self._writer.cover()

    def _fold_reach(self, used: int) -> int:
        return min(used + self.accounts.fold_need, FOLD_BYTES)

    def _out_of_room(self, wanted: int = 0) -> StoreFull:
        self._lacks_room = True
        self._measure()
        return self.accounts.refusal(wanted, self._layers[1:], self._tail_bytes, self._head.serial)


def create(path: os.PathLike[str]) -> None:
    """Make an empty store in a prepared folder, or finish one that a crash interrupted."""
    path = folder.absolute(path)
    data = path / folder.DATA
    if data.exists() and data.stat().st_size <= 2 * os.sysconf("SC_PAGE_SIZE"):
        data.unlink()  # it has no more than its headers, which may be torn
    with open_environment(path, 1024 * 1024) as env, env.begin(write=True) as txn:
        for name in (b"data", keys.NAME, b"journal"):
            env.open_db(name, txn)
        txn.put(head.KEY, Head().sealed(), overwrite=False)
    folder.mark_created(path)
