"""The one LMDB environment that a process may have of a store, shared by its writer and readers.

Changing the map's size ends every transaction in the process, and one can be begun again only on
the newest state. So before its first write after a reader has come, while that reader's state is
still the newest, the writer widens the map by more than it is likely to need. If that is not
enough, the writer goes on and the reader is told to open the store again.

A reader in another process keeps pages from being used again for as long as it is paused. When the
writer needs those pages, it clears that reader's slot in LMDB's table. The reader looks at its slot
before and after each read, so it is never misled by a page that has been overwritten.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from struct import Struct
from typing import Any

import lmdb

from durable_actors.model.errors import Refused, StoreDamaged, StoreFull, StoreLocked
from durable_actors.store import folder, keys
from durable_actors.store.space import allocate, headroom

DAMAGE = (
    lmdb.BadTxnError,
    lmdb.BadValsizeError,
    lmdb.CorruptedError,
    lmdb.CursorFullError,
    lmdb.IncompatibleError,
    lmdb.InvalidError,
    lmdb.NotFoundError,
    lmdb.PageFullError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.VersionMismatchError,
)

#: LMDB has 126 slots for readers. The rest are kept for the engine, which takes one after each
#: commit.
MOST_READERS = 120
#: How long to wait for the slot of a reader that is about to be turned away.
_SLOT_PATIENCE = 2.0

#: A slot of LMDB's table begins with its reader's state and process id. It fills a cache line, and
#: LMDB leaves the second half alone.
_SLOT, _SLOT_BYTES, _SPARE = Struct("@Ni"), 64, 32
#: The table's header, with its mutexes, ends before this.
_HEADER_BYTES = 4 * _SLOT_BYTES
_NO_STATE = b"\xff" * Struct("@N").size


class SameProcessId(StoreLocked):
    """A process in another PID namespace has both our id and the store."""


def open_environment(path: Path, map_size: int, readonly: bool = False) -> lmdb.Environment:
    readers = path / folder.READERS
    if not readers.exists() or not readers.stat().st_size:
        # LMDB would map it without blocks, which on a full disk is a SIGBUS.
        try:
            with open(os.open(readers, os.O_RDWR | os.O_CREAT, 0o600), "r+b") as file:
                allocate(file.fileno(), 8192)
        except OSError as error:
            if not (readonly and error.errno == errno.EROFS):  # there, LMDB does without
                raise
    connect = partial(
        lmdb.open,
        str(path),
        map_size=map_size,
        max_dbs=3,
        mode=0o700,
        readonly=readonly,
        create=False,
        readahead=False,
        lib_version=0,
    )
    try:
        return connect()
    except lmdb.ReadersFullError:
        # LMDB clears the slots of killed readers only once it is open, and to open takes a slot.
        with contextlib.closing(_ReaderTable(path)) as table:
            table.free_a_slot()
        return connect()


@contextlib.contextmanager
def opening(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong in opening a store into one of our errors."""
    try:
        yield
    except DAMAGE as error:
        raise StoreDamaged(f"the data in {path} is damaged, or not a store's: {error}") from None
    except lmdb.MemoryError:
        raise StoreFull(
            f"the store at {path} does not fit in this process's address space; "
            "raise the limit (ulimit -v), or compact the store"
        ) from None
    except lmdb.ReadersFullError:
        raise Refused(f"the store at {path} has too many readers; close some of them") from None
    except lmdb.LockError:
        raise SameProcessId(
            f"the store at {path} is open in another container, by a process whose id is also "
            f"{os.getpid()}, and LMDB tells readers apart by their ids; try again when that has "
            "ended, or let the containers share a PID namespace"
        ) from None
    except (OSError, lmdb.Error) as error:
        is_full = getattr(error, "errno", getattr(error, "code", 0)) in (errno.ENOSPC, errno.EDQUOT)
        kind = StoreFull if is_full else Refused
        raise kind(f"the store at {path} cannot be opened: {error}") from error


class _ReaderTable:
    """LMDB's file of readers. To close it while LMDB has it open would end the process's locks."""

    def __init__(self, store: Path) -> None:
        self._descriptor = os.open(store / folder.READERS, os.O_RDWR)

    def close(self) -> None:
        os.close(self._descriptor)

    def _slots(self) -> Iterator[tuple[int, bytes]]:
        table = os.pread(self._descriptor, os.fstat(self._descriptor).st_size, 0)
        for at in range(_SLOT_BYTES, len(table) - _SLOT_BYTES + 1, _SLOT_BYTES):
            yield at, table[at : at + _SLOT_BYTES]

    def find(self, state: int) -> list[int]:
        """The slots in which this process holds a state."""
        ours = _SLOT.pack(state, os.getpid())
        return [at for at, slot in self._slots() if slot.startswith(ours)]

    def volunteer(self, at: int, state: int) -> None:
        """Say that this slot's reader would notice if it were cleared. Other programs would not."""
        os.pwrite(self._descriptor, _SLOT.pack(state, os.getpid()), at + _SPARE)

    def holds(self, at: int, state: int) -> bool:
        return os.pread(self._descriptor, _SLOT.size, at) == _SLOT.pack(state, os.getpid())

    def free_a_slot(self) -> None:
        """Clear the last slot whose process has gone. LMDB must not be open in this process.

        Others that do this wait for each other. One that has LMDB clear them all meanwhile gives
        out the first slots again, and not this one.
        """
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        for at, slot in reversed(list(self._slots())):
            if at >= _HEADER_BYTES and (process := _SLOT.unpack_from(slot)[1]) > 0:
                # A live reader locks the byte at its process id, in whatever namespace it is.
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, process)
                    os.pwrite(self._descriptor, _SLOT.pack(0, 0), at)
                    return

    def clear_volunteers(self, before: int) -> bool:
        """Clear those that hold an earlier state. Returns whether there were any."""
        has_cleared = False
        for at, slot in self._slots():
            state, process = _SLOT.unpack_from(slot)
            if process and state < before and _SLOT.unpack_from(slot, _SPARE) == (state, process):
                os.pwrite(self._descriptor, _NO_STATE, at)
                has_cleared = True
        return has_cleared


class Pin:
    """A reader's transaction. Hold the environment's lock to use it, as it may be replaced."""

    def __init__(self, txn: lmdb.Transaction[bytes]) -> None:
        self.state = txn.id()
        #: None once it is closed, or its state is lost.
        self.txn: lmdb.Transaction[bytes] | None = txn
        #: Its place in the table of readers, if an engine in another process may clear that.
        self.slot: int | None = None

    def end(self) -> None:
        if self.txn is not None:
            self.txn.abort()
            self.txn = None


class Environment:
    def __init__(self, path: Path, identity: tuple[int, ...]) -> None:
        self.path, self._identity = path, identity
        #: Held for each write, each change of the map, and each use of a pin.
        self.lock = threading.RLock()
        self._lmdb: lmdb.Environment | None = None
        self._table: _ReaderTable | None = None
        self._trees: dict[bytes | None, Any] = {}
        #: The trees that are in use. A transaction sees only those that were opened before it.
        self._names: set[bytes | None] = set()
        self._pins: set[Pin] = set()
        self._users = self._map_size = 0
        self._is_writable = False
        #: Whether the writer has made the map larger than the file, for the sake of readers.
        self.is_wide = False

    @classmethod
    def acquire(cls, path: Path, size: int, writable: bool = False) -> Environment:
        """Only the holder of the store's lock may write. Call `release` afterwards."""
        files = (path.stat(), (path / folder.DATA).stat())
        identity = tuple(number for file in files for number in (file.st_dev, file.st_ino))
        with _registry.lock:
            shared = _registry.open.setdefault(identity, cls(path, identity))
            shared._users += 1
        try:
            with shared.lock:
                if writable and not shared._is_writable:
                    shared._is_writable, shared._map_size = True, size
                    shared.reopen()
                elif not shared._map_size:
                    # Another process may add to the file before this one's next reader comes.
                    shared._map_size = size + headroom()
                shared.handle()
        except BaseException:
            shared.release()
            raise
        return shared

    def release(self) -> None:
        with _registry.lock:
            self._users -= 1
            if not self._users:
                _registry.open.pop(self._identity, None)
                self._close()

    def handle(self) -> lmdb.Environment:
        if self._lmdb is None:
            with self.lock:
                if not self._users:
                    raise Refused(f"the store at {self.path} is closed")
                if self._lmdb is None:
                    self._lmdb = open_environment(self.path, self._map_size, not self._is_writable)
                    self._lmdb.reader_check()
                    with contextlib.suppress(OSError):  # as on a read-only mount
                        self._table = _ReaderTable(self.path)
                    for name in list(self._names):
                        self.tree(name)
        return self._lmdb

    def tree(self, name: bytes | None) -> Any:
        """A named database, or with None the main one."""
        if (tree := self._trees.get(name)) is None:
            with self.lock:
                tree = self._trees[name] = self.handle().open_db(name, create=False)
                self._names.add(name)
        return tree

    def open_trees(self, version: int) -> None:
        for name in (None, b"data", b"journal", *[keys.NAME] * (version > 1)):
            self.tree(name)

    def begin(self, buffers: bool) -> lmdb.Transaction[Any]:
        """A transaction for reading, whatever killed readers have left in the table."""
        deadline = None
        while True:
            try:
                env, data = self.handle(), self._trees.get(b"data")
                return env.begin(data, buffers=True) if buffers else env.begin(data)
            except lmdb.ReadersFullError:
                deadline = deadline or time.monotonic() + _SLOT_PATIENCE
                if not self.handle().reader_check():
                    if time.monotonic() >= deadline:
                        raise
                    time.sleep(0.001)
            except lmdb.MapResizedError:  # an engine in another process has outgrown our map
                self._remap((self.path / folder.DATA).stat().st_size + headroom())

    def pin(self) -> Pin:
        """Keep the newest state from being overwritten, until `unpin`."""
        with self.lock:
            self.handle().reader_check()
            pin = Pin(self.begin(buffers=False))
            if len(self.readers()) > MOST_READERS:
                pin.end()
                raise lmdb.ReadersFullError("pin")
            self._keep(pin)
            return pin

    def _keep(self, pin: Pin) -> None:
        pin.slot = None
        if self._table is not None and not self._is_writable:
            # Pins of one state cannot be told apart, and are cleared together.
            with contextlib.suppress(OSError):  # then the engine waits for this reader
                for slot in self._table.find(pin.state):
                    pin.slot = slot
                    self._table.volunteer(slot, pin.state)
        self._pins.add(pin)

    def confirm(self, pin: Pin) -> None:
        """End a pin whose slot an engine in another process has cleared."""
        table = self._table
        if table is not None and pin.slot is not None and not table.holds(pin.slot, pin.state):
            pin.slot = next(iter(table.find(pin.state)), None)
            if pin.slot is None:
                self.unpin(pin)

    def unpin(self, pin: Pin) -> None:
        with self.lock:
            pin.end()
            self._pins.discard(pin)

    def evict_readers(self) -> bool:
        """End the pins of this process. Returns whether there were any."""
        with self.lock:
            pins = list(self._pins)
            for pin in pins:
                self.unpin(pin)
        return bool(pins)

    def evict_oldest(self) -> bool:
        """End the pins of this process, or else the oldest of another. Returns whether it did."""
        with self.lock:
            if self.evict_readers():
                return True
            # A reader of the last two states holds nothing that could be used yet.
            recent = self.handle().info()["last_txnid"] - 1
            oldest, _ = min(self.readers(), default=(recent, 0))
            before = min(oldest + 1, recent)
            with contextlib.suppress(OSError):
                return self._table is not None and self._table.clear_volunteers(before)
            return False

    def readers(self) -> list[tuple[int, int]]:
        """The state and the process id of each read transaction, in any process."""
        rows = (line.split() for line in self.handle().readers().splitlines())
        return [(int(row[2]), int(row[0])) for row in rows if len(row) == 3 and row[2].isdecimal()]

    def fit(self, size: int, limit: int) -> None:
        """Make the map end where the file does, or if there are readers, at `limit` at most."""
        with self.lock:
            is_wide, limit = bool(self._pins), max(size, limit)
            if is_wide and self.is_wide and size <= self._map_size <= limit:
                return
            wanted = min(size + headroom(), limit) if is_wide else size
            if wanted != self._map_size:
                self._remap(wanted)
            self.is_wide = is_wide

    def has_panicked(self) -> bool:
        """After a failed write of a header, LMDB refuses everything until it is reopened."""
        try:
            self.begin(buffers=False).abort()
        except lmdb.Error as error:
            return isinstance(error, lmdb.PanicError)
        return False

    def reopen(self) -> None:
        with self._renewing_pins():
            self._close()
            self.handle()

    def _remap(self, size: int) -> None:
        with self._renewing_pins():
            try:
                self.handle().set_mapsize(size)
            except lmdb.Error:
                self._close()  # the old map is gone too, and the next use makes it again
                raise
            self._map_size = size

    @contextlib.contextmanager
    def _renewing_pins(self) -> Iterator[None]:
        with self.lock:
            pins = list(self._pins)
            self.evict_readers()
            yield
            for pin in pins:
                pin.txn = self.begin(buffers=False)
                if pin.txn.id() == pin.state:
                    self._keep(pin)
                else:
                    pin.end()

    def _close(self) -> None:
        if self._lmdb is not None:
            self._lmdb.close()
        if self._table is not None:
            self._table.close()
        self._lmdb, self._table, self._trees = None, None, {}


class _Registry:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.RLock()
        self.open: dict[tuple[int, ...], Environment] = {}


_registry = _Registry()
# An environment must not be used across a fork.
os.register_at_fork(after_in_child=_registry.forget)
