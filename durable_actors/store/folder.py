"""A store's folder: recognising one, creating one, and the lock that makes an engine its owner."""

from __future__ import annotations

import contextlib
import fcntl
import os
import socket
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path

from durable_actors.model.errors import Refused, StoreDamaged, StoreLocked
from durable_actors.model.limits import printable

FORMAT = 2

DATA = "data.mdb"
#: LMDB's table of readers.
READERS = "lock.mdb"
KEYRING = "keys.json"
_LOCK = "engine.lock"
_MAX_SIZE = "max-size"
#: Written last, so its presence says that the store was created whole.
MARKER = "format"
_TITLE = "durable-actors store "


def absolute(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path):
        raise Refused("the store's path is empty; give a folder")
    return Path(path).expanduser().absolute()


def is_store(folder: Path) -> bool:
    """Whether `folder` is a whole store. Raises if it is one that we must not touch."""
    return format_of(folder) is not None


def format_of(folder: Path) -> int | None:
    marker = folder / MARKER
    if not marker.is_file():
        return None
    text = marker.read_text(errors="replace").strip()
    version = text.removeprefix(_TITLE)
    if version == text or not version.isdecimal():
        if (folder / _LOCK).exists():
            raise StoreDamaged(f"{marker} does not name a store format; restore it from a backup")
        return None
    if not 1 <= int(version) <= FORMAT:
        raise Refused(
            f"the store at {folder} has format {version}, and this release reads formats "
            f"1 to {FORMAT}; upgrade Durable Actors"
        )
    if not (folder / DATA).is_file() or not (folder / DATA).stat().st_size:
        raise StoreDamaged(f"{folder / DATA} is missing or empty; restore the store from a backup")
    return int(version)


def require_store(folder: Path) -> int:
    """Returns its format."""
    if (version := format_of(folder)) is None:
        why = "is not a store" if folder.exists() else "does not exist"
        raise Refused(f"{folder} {why}; give the folder that an engine was opened on")
    return version


def prepare(folder: Path) -> None:
    """Make sure that `folder` is a store, or an empty place for one."""
    if is_store(folder):
        return
    if folder.exists() and not folder.is_dir():
        raise Refused(f"{folder} is a file, not a store; a store is a folder")
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = set(os.listdir(folder)) - {"lost+found"}
    # The lock file comes first, so it tells an interrupted creation from a stranger's files.
    if names and _LOCK not in names:
        raise Refused(f"{folder} holds other files and is not a store; give a new or empty folder")
    folder.chmod(0o700)
    for path in new:
        sync(path.parent)


def mark_created(folder: Path, version: int = FORMAT) -> None:
    draft = folder / f"{MARKER}.new"
    draft.touch(mode=0o600)
    hand_over(draft, like=folder / DATA)
    draft.write_text(f"{_TITLE}{version}\n")
    for path in (folder / DATA, draft, folder):
        sync(path)
    draft.rename(folder / MARKER)
    sync(folder)


def marked_at(folder: Path) -> float:
    return (folder / MARKER).stat().st_ctime


def mark_migrated(folder: Path) -> None:
    """Only the digit is overwritten, which cannot be torn and needs no room on the disk."""
    with (folder / MARKER).open("r+b", buffering=0) as marker:
        marker.seek(len(marker.read().rstrip()) - 1)
        marker.write(str(FORMAT).encode())
        os.fsync(marker.fileno())


def mark_current(folder: Path) -> None:
    """Make the marker name this release's format, whatever state it is in."""
    try:
        version = format_of(folder)
    except StoreDamaged:
        version = None
    if version is None:
        mark_created(folder)
    elif version < FORMAT:
        mark_migrated(folder)


def max_size_of(folder: Path) -> int | None:
    """The `max_size` of the last engine on this store."""
    try:
        text = (folder / _MAX_SIZE).read_bytes().strip()
    except FileNotFoundError:
        return None
    return int(text) or None if text.isdigit() else None


def note_max_size(folder: Path, max_size: int | None) -> None:
    """Overwriting in place needs no new space, so a change is noted on a full disk too."""
    if max_size != max_size_of(folder):
        descriptor = os.open(folder / _MAX_SIZE, os.O_WRONLY | os.O_CREAT, 0o600)
        with open(descriptor, "wb", buffering=0) as file:
            hand_over(folder / _MAX_SIZE)
            file.write(f"{max_size or 0:<20}\n".encode())
            os.fsync(descriptor)
        sync(folder)


def hand_over(path: Path, like: Path | None = None) -> None:
    """What root makes goes to the owner of its folder, or the engine's user could not read it."""
    if os.geteuid() == 0:
        owner = (like or path.parent).stat()
        with contextlib.suppress(OSError):  # its file system may have no owners
            os.chown(path, owner.st_uid, owner.st_gid)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def pairing(folder: Path, mode: int) -> Iterator[None]:
    """Held to open the data and its table of readers (shared), or to replace them (exclusive).

    A table that was set up for one data file would mislead an engine about the next.
    """
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class Lock:
    """Held while an engine lives. The system frees it when the process dies."""

    def __init__(self, folder: Path) -> None:
        descriptor = os.open(folder / _LOCK, os.O_RDWR | os.O_CREAT, 0o600)
        if not os.fstat(descriptor).st_size:
            hand_over(folder / _LOCK)
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with self._file:
                holder = printable(self._file.read(500).decode(errors="replace").strip())
            raise StoreLocked(
                f"the store at {folder} is open in {holder or 'a process that is just starting'}; "
                "a store has one engine at a time"
            ) from None
        program = os.path.basename(sys.argv[0]) if sys.argv else ""
        holder = f"process {os.getpid()} ({program or 'python'}) on {socket.gethostname()}"
        # Overwriting in place needs no new space, so it works on a full disk.
        with contextlib.suppress(OSError):
            self._file.write(printable(holder).encode().ljust(500))
        _held.add(self)

    def close(self) -> None:
        if not self._file.closed:
            # Closing is not enough while a child that is just starting has a copy.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()

    def disown(self) -> None:
        """Close this process's copy, and leave the lock to the parent."""
        self._file.close()


_held: weakref.WeakSet[Lock] = weakref.WeakSet()


def _disown_in_child() -> None:
    # The lock lasts until every copy of its descriptor is closed.
    for lock in list(_held):
        lock.disown()


os.register_at_fork(after_in_child=_disown_in_child)
