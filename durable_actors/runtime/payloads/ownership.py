"""Whose a store's blobs are, and where.

Every blob belongs to one store. So when a writer opens a store, it first finds out whether that is
a copy: a backup, a salvage, or the work of `cp`. A copy marks all its blobs as borrowed, and then
makes its own copy of each. From then on neither store can harm the other.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from durable_actors.model.errors import Refused
from durable_actors.model.limits import Urgency, printable
from durable_actors.model.payloads import homes
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.payloads.homes import Home, LocalFolder
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.store import blob_deed, blobs
from durable_actors.store.blob_deed import Deed, Identity
from durable_actors.store.store import Store

_COMMIT_EVERY = 100
#: More than the rows of so many blobs take, with their fold.
_COMMIT_BYTES = 256 * 1024
#: This many of a store's blobs are looked for, to tell which folder is its own.
_SAMPLE = 20

log = logging.getLogger("durable_actors.engine")


def note_original(path: Path) -> None:
    """Give a deed to a store that is known to be no copy."""
    _write(path, replace(blob_deed.new(path), holder=Identity.of(path)))


def take_over(references: BlobReferences[Store], codec: Codec) -> tuple[Codec, Deed]:
    """Returns the codec as it is to be used for this store, and the store's deed."""
    path, local = references.store.path, homes.local_folder(codec)
    space, old = references.store.space, blob_deed.read(path)
    size = space.size
    new = old or blob_deed.new(path)
    place = local and _folder_for(local, path, old, references)
    is_copy = not (old and (old.is_held_by(path) or (place and old.came_along(path, place))))
    if is_copy:
        _borrow_all(references)
        # A restore leaves no holder, but may leave an inheritance.
        new = replace(blob_deed.new(path), inherited=new.inherited if new.holder is None else ())
    if local and place:
        with contextlib.suppress(OSError):  # it fails again, and says why, for whoever needs it
            blobs.make_folder(place, local.mode)
            if old is None or old.folder is None:
                blobs.restrict(place, local.mode)
    new = replace(
        new,
        store=str(path.resolve()),
        holder=Identity.of(path),
        given=local and local.given,
        folder=place and str(place),
        folder_inode=place and blob_deed.inode_of(place),
    )
    if new != old:
        _write(path, new)
    codec = homes.at(codec, lambda: Home(new.owner, new.folder))
    _adopt(references, codec)
    if (most := space.max_size) is not None and space.size > max(most, size):
        news = "the store at %s has grown to %s bytes, past max_size, to note its copies of blobs"
        log.warning(news, path, f"{space.size:,}")
    return codec, new


def _commit(store: Store) -> None:
    """A copy of a full store has no room for the rows of its blobs, and must open to be purged."""
    space, most = store.space, store.space.max_size
    try:
        if most is not None and not store.fits(_COMMIT_BYTES, Urgency.STOPPING):
            space.max_size = max(most, space.size) + 2 * _COMMIT_BYTES
        store.commit(Urgency.STOPPING)
    finally:
        space.max_size = most


def _write(path: Path, new: Deed) -> None:
    try:
        blob_deed.write(path, new)
    except OSError as error:  # a store on a full disk must open, to be purged
        log.warning("%s cannot be written: %s", path / blob_deed.FILE, error.strerror)


def _folder_for(
    local: LocalFolder, path: Path, old: Deed | None, references: BlobReferences[Any]
) -> Path:
    """A relative folder is the one that the store has used, wherever this process was started."""
    if not local.is_relative:
        return local.path
    recorded = old.folders(path) if old else []
    beside = (path.parent / local.given).resolve()
    if (found := _holding([*recorded, local.path, beside], references)) is not None:
        return found
    if old is None or old.given != local.given:
        return local.path
    if not recorded:
        return local.path
    # It may be gone, as after a restore to a new disk. Then it is made again.
    is_in_place = old.is_held_by(path) or old.store == str(path.resolve())
    return next(filter(Path.is_dir, recorded), recorded[-1] if is_in_place else beside)


def _holding(folders: Iterable[Path], references: BlobReferences[Any]) -> Path | None:
    """The first folder that has one of the store's blobs. Their names are never used twice."""
    sample = [references.current(reference) for _, reference in islice(references.held(), _SAMPLE)]
    names = list(filter(blobs.NAME.fullmatch, sample))
    return next(
        (each for each in folders if any(blob_deed.inode_of(each / n) for n in names)), None
    )


def _borrow_all(references: BlobReferences[Store]) -> None:
    held = {reference for _, reference in references.held()}
    for count, reference in enumerate(held, 1):
        references.borrow(reference)
        if count % _COMMIT_EVERY == 0 or count == len(held):
            _commit(references.store)
    blobs.Saved(references.store.path).keep_only(held | set(map(references.current, held)))


def _adopt(references: BlobReferences[Store], codec: Codec) -> None:
    """What cannot be copied stays borrowed, and is tried again at the next opening."""
    if not (borrowed := list(filter(references.is_held, references.borrowed()))):
        return
    path, failures = references.store.path, []
    log.info("the store at %s is a copy, so it copies its %d blobs too", path, len(borrowed))
    source = BlobSource(path, references, codec)
    for count, reference in enumerate(borrowed, 1):
        try:
            own = codec.put(source.get(reference))
        except Exception as error:
            failures.append(error)
        else:
            source.saved.rename(references.current(reference), reference)
            references.adopt(reference, own)
        if references.store.has_changes and (count % _COMMIT_EVERY == 0 or count == len(borrowed)):
            _commit(references.store)
    if failures:
        why = printable(str(failures[0]))
        log.error("%d blobs of the store at %s could not be copied: %s", len(failures), path, why)


def for_reading(path: Path, references: BlobReferences[Any], codec: Codec) -> Codec:
    """The codec as it is to be used for a store that must not be changed."""
    if (local := homes.local_folder(codec)) is None:
        return codec
    place = _folder_for(local, path, blob_deed.read(path), references)
    return homes.at(codec, lambda: Home("", str(place)))


class BlobSource:
    """Reads a store's blobs from those that it has saved, or else from where they are kept."""

    def __init__(self, path: Path, references: BlobReferences[Any], codec: Codec | None) -> None:
        self.saved = blobs.Saved(path)
        self._path, self._references, self._codec = path, references, codec
        self._folder = None if codec else self._find_folder()

    def _find_folder(self) -> Path | None:
        if (known := blob_deed.read(self._path)) is not None and known.folder is not None:
            return _holding(known.folders(self._path), self._references) or Path(known.folder)
        # Format 1 does not record it, so look where it usually is.
        nearby: list[Path] = []
        for parent in (self._path.parent, Path(), self._path):
            with contextlib.suppress(OSError):
                nearby += (each.resolve() for each in parent.iterdir() if each.name != blobs.SAVED)
        return _holding(nearby, self._references)

    def get(self, reference: str) -> bytes:
        is_saved = any(n in self.saved for n in (reference, self._references.current(reference)))
        return (self.get_saved_or_kept if is_saved else self.get_kept)(reference)

    def get_saved_or_kept(self, reference: str) -> bytes:
        """If neither place has it, the error is about the saved one."""
        try:
            return self.get_saved(reference)
        except (LookupError, ValueError, OSError) as damage:
            with contextlib.suppress(Exception):
                return self.get_kept(reference)
            raise damage

    def get_saved(self, reference: str) -> bytes:
        """For a backup, which must not need the blobs of the store that it was made of."""
        for name in (reference, self._references.current(reference)):
            if name in self.saved:
                return self.saved.get(name)
        raise LookupError(f"the blob {reference} is missing from {self.saved.path}")

    def get_kept(self, reference: str) -> bytes:
        """Raises `Refused` if that needs the store's codec, and there is none."""
        current = self._references.current(reference)
        if self._codec is not None:
            return self._codec.get(current)
        if self._folder is None:
            raise Refused(
                f"the blobs of the store at {self._path} can be reached only through its codec; "
                "give codec=, or give the command --app APP with that codec in its settings"
            )
        return blobs.read(self._folder / blobs.check_name(current))
