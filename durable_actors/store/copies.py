"""Copying a store's file: to back it up, to give space back, or to leave damage behind."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import lmdb

from durable_actors.model.errors import Refused, StoreDamaged, StoreFull
from durable_actors.store import folder, head, inspection
from durable_actors.store.checksums import has_sound_key, unseal
from durable_actors.store.fold import Fold
from durable_actors.store.head import Head
from durable_actors.store.layer import Layer, decode_layer
from durable_actors.store.pages import Pages
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store, create
from durable_actors.store.view import open_environment

#: Hears of each loss, with the key of the lost row if that much is known.
OnLoss = Callable[[str, bytes | None], None]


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
        with _writing(destination):
            draft.mkdir(mode=0o700, parents=True, exist_ok=True)
            draft.chmod(0o700)
            yield draft
            if (source / folder.KEYRING).exists():
                folder.sync(Path(shutil.copy(source / folder.KEYRING, draft)))
            folder.sync(draft)
            if draft != destination:
                draft.rename(destination)
            folder.sync(destination.parent)
    except BaseException:
        for file in draft.iterdir() if draft.is_dir() else ():
            file.unlink()
        if draft != destination and draft.is_dir():
            draft.rmdir()
        raise


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise Refused(f"{path} cannot be written: {error.strerror}") from error
    except (OSError, lmdb.Error) as error:
        raise StoreFull(f"{path} cannot be written: {error}") from error


def backup(source: Path, destination: Path) -> None:
    with (
        contextlib.closing(Snapshot(source, check_pages=True)) as snapshot,
        new_store(source, destination) as draft,
    ):
        snapshot.copy_to(draft / folder.DATA)
        folder.mark_created(draft)
        if problems := damaged_rows(draft):
            raise StoreDamaged(f"no backup was made, as {problems[0][0]}; {inspection.ADVICE}")


def compact(path: Path) -> None:
    folder.require_store(path)
    data, draft = path / folder.DATA, path / f"{folder.DATA}.new"
    old = data.stat()
    # The engine's `max_size` is not known here, so the file may not grow at all.
    with contextlib.closing(Store(path, old.st_size)) as store, _writing(draft):
        inspection.check_structure(path, 0)
        with contextlib.suppress(StoreFull):  # then the journal is copied as it is
            store.fold()
        try:
            store.copy_to(draft)
            os.chown(draft, old.st_uid, old.st_gid)
            with folder.pairing(path, fcntl.LOCK_EX):
                # It counts the old file's transactions, for as long as any reader has it open.
                (path / folder.READERS).unlink()
                draft.replace(data)
        finally:
            draft.unlink(missing_ok=True)
        folder.sync(path)


def damaged_rows(path: Path) -> list[tuple[str, bytes | None]]:
    """Every row and journal record that cannot be read. If an engine may run, hold a snapshot."""
    losses: list[tuple[str, bytes | None]] = []
    for _ in _sound_contents(path, lambda problem, key: losses.append((problem, key))):
        pass
    return losses


def copy_sound(source: Path, draft: Path, wanted: Callable[[bytes], bool], on_loss: OnLoss) -> None:
    """Make a store of the sound rows whose keys are wanted. Its logs may have gaps."""
    create(draft)
    room = 4 * (source / folder.DATA).stat().st_size + 2**26
    with open_environment(draft, room) as env:
        data, contents, is_done = env.open_db(b"data"), _sound_contents(source, on_loss), False
        while not is_done:
            with env.begin(write=True) as txn:
                is_done = True
                for count, content in enumerate(contents):
                    if isinstance(content, Layer):
                        content.rows = {
                            name: rows for name, rows in content.rows.items() if wanted(name)
                        }
                        fold = Fold(content, 0)
                        while not fold.is_written:
                            fold.write_slice(txn, data)
                            fold.advance()
                    elif wanted(content[0]):
                        txn.put(*content, db=data)
                    if count == 2_000:
                        is_done = False
                        break


def _sound_contents(path: Path, on_loss: OnLoss) -> Iterator[tuple[bytes, bytes] | Layer]:
    """The folded rows, still sealed, and then the journal's records in order."""

    def lose(problem: str) -> None:
        on_loss(problem, None)

    with (path / folder.DATA).open("rb") as file:
        pages = Pages(file)
        serials = {meta: inspection.serial_of(pages, meta) for meta in pages.metas}
        meta = max(pages.metas, key=serials.__getitem__)
        if len(pages.metas) < 2 or serials[pages.metas[0]] < 0:
            lose("the last commit may be lost, as a header is damaged")
        main = dict(pages.rows(meta, meta.root, lose))
        data, journal = (Pages.root_of(main.get(name, b"")) for name in (b"data", b"journal"))
        if data is None or journal is None:
            raise StoreDamaged(f"nothing in {file.name} can be reached; restore a backup")
        for key, sealed in pages.rows(meta, data, lose):
            try:
                unseal(key, sealed)
            except StoreDamaged:
                known = key if has_sound_key(key, sealed) else None
                on_loss(f"the record {key[:40].hex()} is damaged", known)
            else:
                yield key, sealed
        records = dict(pages.rows(meta, journal, lose))
        try:
            _, folded, last = Head.read(main.get(head.KEY))
            numbers = [number.to_bytes(8) for number in range(folded + 1, last + 1)]
        except StoreDamaged:
            numbers = sorted(records)
        for key in numbers:
            try:
                yield decode_layer(unseal(key, records.pop(key, b"")))
            except StoreDamaged:
                lose(f"commit {int.from_bytes(key)} of the journal is damaged")
