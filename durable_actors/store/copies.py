"""Copying a store's file: to back it up, to give space back, or to leave damage behind."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import lmdb

from durable_actors.model.errors import Refused, StoreDamaged, StoreFull
from durable_actors.store import blob_deed, folder, head, inspection, keys, rows
from durable_actors.store.environment import open_environment
from durable_actors.store.fold import Fold
from durable_actors.store.head import Head
from durable_actors.store.layer import Layer
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import create
from durable_actors.store.view import View

#: Whether the row with this key is to be copied.
Wanted = Callable[[bytes], bool]

_SLICE_BYTES = 8 * 1024 * 1024


@contextlib.contextmanager
def new_store(source: Path, destination: Path) -> Iterator[Path]:
    """A folder to fill, which takes the name `destination` only once it is whole."""
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise Refused(f"{destination} exists already; give a new or empty folder")
    if destination.resolve().is_relative_to(source.resolve()):
        raise Refused(f"{destination} is inside the store; give a folder elsewhere")
    # An empty folder may be a mount point, so it is filled in place.
    draft = destination if destination.exists() else Path(f"{destination}.{os.getpid()}.new")
    try:
        with writing(destination):
            draft.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.chmod(0o700)
            if (original := blob_deed.read(source)) is not None:
                blob_deed.write(draft, blob_deed.for_a_copy(original))
            yield draft
            if (source / folder.KEYRING).exists():
                folder.sync(Path(shutil.copy(source / folder.KEYRING, draft)))
            folder.sync(draft)
            if draft != destination:
                draft.rename(destination)
            folder.sync(destination.parent)
    except BaseException:
        for file in draft.iterdir() if draft.is_dir() else ():
            shutil.rmtree(file) if file.is_dir() else file.unlink()
        if draft != destination and draft.is_dir():
            draft.rmdir()
        raise


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Refused(f"{path} cannot be written: {error.strerror}") from error
    except (OSError, lmdb.Error) as error:
        code = getattr(error, "errno", getattr(error, "code", 0))
        is_other = code in (errno.EMFILE, errno.ENFILE, errno.EROFS, errno.ENOENT)
        kind = Refused if is_other else StoreFull
        raise kind(f"{path} cannot be written: {error}") from error


def write(source: View, file: Path, wanted: Wanted, version: int = folder.FORMAT) -> None:
    """Write a new data file with the wanted rows, and an empty journal.

    It is written row by row. A copy of the pages would carry what has been purged along, in the
    journal and in the keys of branch pages.
    """
    file.unlink(missing_ok=True)
    room = 3 * source.file_size() + 2**26
    options = {"subdir": False, "lock": False, "sync": False, "lib_version": 0}
    with lmdb.open(str(file), room, max_dbs=3, mode=0o700, **options) as env:  # type: ignore[arg-type]
        data, _ = env.open_db(b"data"), env.open_db(b"journal")
        key_tree = env.open_db(keys.NAME) if version > 1 else None
        for piece in _slices(row for row in source.contents() if wanted(row[0])):
            with env.begin(write=True) as txn:
                if txn.cursor(data).putmulti(piece, append=True) != (len(piece), len(piece)):
                    raise StoreDamaged(f"the store's rows are out of order; {inspection.ADVICE}")
                if key_tree is not None:
                    keys.note(txn, key_tree, piece, append=True)
        with env.begin(write=True) as txn:
            txn.put(head.KEY, Head().sealed())
        # LMDB does not write a last page that it has freed again.
        size = (env.info()["last_pgno"] + 1) * env.stat()["psize"]
    os.truncate(file, size)
    folder.sync(file)


def _slices(contents: Iterator[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    piece, size = [], 0
    for row in contents:
        piece.append(row)
        size += 200 + len(row[1])
        if size >= _SLICE_BYTES:
            yield piece
            piece, size = [], 0
    yield piece


def replace_data(path: Path, draft: Path) -> None:
    """Put a file from `write` in the place of a store's data. Hold the store's lock."""
    folder.hand_over(draft, like=path / folder.DATA if (path / folder.DATA).exists() else path)
    with folder.pairing(path, fcntl.LOCK_EX):
        # It counts the old file's transactions, for as long as any reader has it open.
        (path / folder.READERS).unlink(missing_ok=True)
        draft.replace(path / folder.DATA)
        folder.sync(path)
        # A kill just here leaves the marker of format 1, and the next opening migrates again.
        folder.mark_current(path)


def compact(path: Path, wanted: Callable[[View], Wanted]) -> None:
    """Hold the store's lock."""
    draft = path / f"{folder.DATA}.new"
    with writing(draft):
        try:
            with contextlib.closing(Snapshot(path, check_pages=True)) as snapshot:
                write(snapshot, draft, wanted(snapshot))
            replace_data(path, draft)
        finally:
            draft.unlink(missing_ok=True)


def copy_sound(source: Path, draft: Path, wanted: Wanted, on_loss: rows.OnLoss) -> None:
    """Make a store of the sound rows whose keys are wanted. Its logs may have gaps."""
    create(draft)
    room = 4 * (source / folder.DATA).stat().st_size + 2**26
    with open_environment(draft, room) as env:
        data, key_tree = env.open_db(b"data"), env.open_db(keys.NAME)
        contents, is_done = rows.sound_contents(source, on_loss), False
        while not is_done:
            with env.begin(write=True) as txn:
                is_done = True
                for count, content in enumerate(contents):
                    if isinstance(content, Layer):
                        content.rows = {
                            name: table for name, table in content.rows.items() if wanted(name)
                        }
                        fold = Fold(content, 0)
                        while not fold.is_written:
                            fold.write_slice(txn, data, key_tree)
                            fold.advance()
                    elif wanted(content[0]):
                        txn.put(*content, db=data)
                        keys.note(txn, key_tree, [content])
                    if count == 2_000:
                        is_done = False
                        break
