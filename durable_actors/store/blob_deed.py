"""The file that says where a store's blobs are, and which copy of the store may delete them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import NamedTuple

import msgspec

from durable_actors.store import blobs, folder

FILE = "blobs.json"


class Identity(NamedTuple):
    """What `cp`, `rsync` and `tar` cannot carry over to a copy."""

    path: str
    #: Of the store's marker.
    inode: int
    changed: int

    @classmethod
    def of(cls, store: Path) -> Identity:
        status = (store / folder.MARKER).stat()
        return cls(os.path.realpath(store), status.st_ino, status.st_ctime_ns)

    def matches(self, other: Identity) -> bool:
        # `mv` changes the path, `chown` the time, and mounting a FAT volume the inode.
        return sum(ours == theirs for ours, theirs in zip(self, other, strict=True)) >= 2


class Deed(msgspec.Struct, frozen=True):
    #: Where the store was when this was written.
    store: str
    #: The names of the blobs that are made for this store begin with it.
    owner: str
    #: The one copy that owns the blobs. A backup has None.
    holder: Identity | None = None
    #: The owners of the stores that this one has replaced. Their blobs are its to delete.
    inherited: tuple[str, ...] = ()
    #: If the blobs are local files: the location as it was given, and where that was found to be.
    given: str | None = None
    folder: str | None = None
    folder_inode: int | None = None
    #: It is a backup that no engine has opened, so it must have saved all its blobs.
    carries_blobs: bool = False

    def is_held_by(self, store: Path) -> bool:
        return self.holder is not None and self.holder.matches(Identity.of(store))

    def folders(self, store: Path) -> list[Path]:
        """Where the blobs may be: moved along with the store, or where they were."""
        if self.folder is None:
            return []
        way = os.path.relpath(self.folder, self.store)
        return [Path(os.path.normpath(store.resolve() / way)), Path(self.folder)]

    def came_along(self, store: Path, blob_folder: Path) -> bool:
        """Whether the folder was copied with the store, which then owns the copies in it."""
        if self.holder is None or self.folder is None or self.folder_inode is None:
            return False
        way = os.path.relpath(store.resolve(), blob_folder)
        is_in_place = way == os.path.relpath(self.store, self.folder) or (
            blob_folder.is_relative_to(store.resolve())
        )
        if not is_in_place or inode_of(blob_folder) in (None, self.folder_inode):
            return False
        # A shared folder may show each host another inode, but is never on the store's own disk.
        return blob_folder.stat().st_dev == store.stat().st_dev


def new(store: Path) -> Deed:
    return Deed(os.path.realpath(store), os.urandom(blobs.OWNER_LENGTH // 2).hex())


def inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except OSError:
        return None


def read(store: Path) -> Deed | None:
    """None if it is missing or damaged. The store then counts as a copy, which is the safe side."""
    try:
        return msgspec.json.decode((store / FILE).read_bytes(), type=Deed)
    except (FileNotFoundError, msgspec.MsgspecError):
        return None


def write(store: Path, deed: Deed) -> None:
    draft = store / f"{FILE}.new"
    draft.unlink(missing_ok=True)
    blobs.write(draft, msgspec.json.format(msgspec.json.encode(deed)) + b"\n")
    draft.replace(store / FILE)
    folder.sync(store)


def for_a_copy(deed: Deed) -> Deed:
    return msgspec.structs.replace(deed, holder=None, inherited=())
