"""Putting another data file in a store's place, and keeping the old store aside.

The store's folder stays where it is, so there is no moment at which a restarted engine would find
none and make an empty one. One rename of the data file decides. The old file is linked or copied to
the folder aside beforehand, but that gets its marker only afterwards: until then it may share its
file with the live store, and must not be opened.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import shutil
import time
from pathlib import Path

from durable_actors.store import blob_deed, blobs, folder

_INFIX = "before-restore-"
_UNMARKED = f"{folder.MARKER}.pending"


def begin_aside(store: Path) -> Path | None:
    """Returns where the old store will be, or None if there is none. Hold the store's lock."""
    tidy(store)
    if not (store / folder.DATA).is_file():
        return None
    aside = _new_folder(store)
    marker = store / folder.MARKER
    blobs.write(aside / _UNMARKED, marker.read_bytes() if marker.is_file() else b"")
    if (store / folder.KEYRING).is_file():
        blobs.write(aside / folder.KEYRING, (store / folder.KEYRING).read_bytes())
    if (old := blob_deed.read(store)) is not None:
        blob_deed.write(aside, blob_deed.for_a_copy(old))
    for file in _blob_files(store, old):
        blobs.make_folder(aside / blobs.SAVED)
        _link_or_copy(file, aside / blobs.SAVED / file.name)
    if (aside / blobs.SAVED).exists():
        folder.sync(aside / blobs.SAVED)
    _link_or_copy(store / folder.DATA, aside / folder.DATA)
    folder.sync(aside)
    return aside


def finish_aside(aside: Path) -> None:
    (aside / _UNMARKED).rename(aside / folder.MARKER)
    folder.sync(aside)


def tidy(store: Path) -> None:
    """Deal with what a kill or an error has left. Hold the store's lock."""
    for parent, prefix in _places(store):
        for aside in list(parent.glob(f"{glob.escape(prefix)}*/")):
            with contextlib.suppress(OSError):
                aside.rmdir()  # which works only if it is empty
            if os.path.exists(aside / _UNMARKED):
                _finish_or_remove(aside, store)


def inheritance(store: Path) -> tuple[str, ...]:
    """The owners whose blobs `begin_aside` saves, and which the next store may therefore delete."""
    old = blob_deed.read(store)
    if old is None or not (store / folder.DATA).is_file():
        return ()
    if not any(place.is_dir() for place in old.folders(store)):
        return ()
    if old.holder is None:  # it was restored too, and has not been opened since
        return old.inherited
    is_owner = (store / folder.MARKER).is_file() and old.is_held_by(store)
    return (old.owner, *old.inherited) if is_owner else ()


def _blob_files(store: Path, old: blob_deed.Deed | None) -> list[Path]:
    """They are found by their names, since the data may be too damaged to tell."""
    files = {file.name: file for file in (store / blobs.SAVED).glob("*")}
    for place, owner in itertools.product(old.folders(store) if old else (), inheritance(store)):
        files |= {file.name: file for file in place.glob(f"{glob.escape(owner)}*")}
    return list(files.values())


def _places(store: Path) -> list[tuple[Path, str]]:
    """Beside the store, or if that cannot be, inside it."""
    store = store.resolve()
    return [(store.parent, f"{store.name}.{_INFIX}"), (store, _INFIX)]


def _new_folder(store: Path) -> Path:
    beside, inside = _places(store)
    fits_beside = os.access(beside[0], os.W_OK) and not os.path.ismount(inside[0])
    parent, prefix = beside if fits_beside else inside
    name = prefix + time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    names = itertools.chain([name], (f"{name}-{count}" for count in itertools.count(2)))
    aside = next(parent / name for name in names if not (parent / name).exists())
    blobs.make_folder(aside)
    folder.hand_over(aside, like=store)
    return aside


def _finish_or_remove(aside: Path, store: Path) -> None:
    """What is not the store's present file is never deleted."""
    old, present = aside / folder.DATA, store / folder.DATA
    if old.exists() and not (present.exists() and old.samefile(present)):
        finish_aside(aside)
    else:
        shutil.rmtree(aside)


def _link_or_copy(source: Path, target: Path) -> None:
    with contextlib.suppress(OSError):
        return os.link(source, target)
    draft = target.with_name(f"{target.name}.new")
    draft.touch(mode=0o600)
    shutil.copyfile(source, draft)
    folder.hand_over(draft)
    folder.sync(draft)
    draft.rename(target)
