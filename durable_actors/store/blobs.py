"""Blobs as local files: in the folder of an `Offload`, and saved inside a copy of a store."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from durable_actors.store import folder

#: The store that it was made for, a random part, and the SHA-256 of its content.
NAME = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}")
OWNER_LENGTH = 12
#: It follows the owner in the names of the blobs that the engine's own process makes.
ENGINE_MARK = "00000"
#: Stands for the owner in the name of a blob that a client made before it had met its engine.
NO_OWNER = "0" * OWNER_LENGTH
SAVED = "saved-blobs"


def new_name(data: bytes, owner: str) -> str:
    while (unique := os.urandom(16).hex()).startswith(ENGINE_MARK):
        pass
    return f"{((owner or NO_OWNER) + unique)[:32]}-{hashlib.sha256(data).hexdigest()}"


def new_maker(owner: str) -> str:
    """What one opening of a store gives to `new_name` in place of the bare owner."""
    return owner + ENGINE_MARK + os.urandom(2).hex()[:3]


def fits(name: str, data: bytes) -> bool:
    return bool(NAME.fullmatch(name)) and name.endswith(hashlib.sha256(data).hexdigest())


def check_name(name: str) -> str:
    if not NAME.fullmatch(name):
        raise ValueError("the reference to a blob is malformed")
    return name


def read(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise LookupError(f"the blob {path} is missing; restore it") from None
    if not fits(path.name, data):
        raise ValueError(f"the blob {path} fails its checksum; restore it")
    return data


def write(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a new file durably, whatever the umask."""
    make_folder(path.parent, mode)
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            _set_mode(path, mode)
            folder.hand_over(path)
            file.write(data)
            file.flush()
            os.fsync(descriptor)
        folder.sync(path.parent)
    except BaseException:
        path.unlink(missing_ok=True)
        raise


def make_folder(path: Path, mode: int = 0o600) -> None:
    if not path.is_dir():
        new = [each for each in (path, *path.parents) if not each.exists()]
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        _set_mode(path, mode)
        for each in reversed(new):
            folder.hand_over(each)
            folder.sync(each.parent)


def restrict(path: Path, mode: int) -> None:
    """Give the blobs in a folder this mode, and the folder too if it holds nothing else."""
    names = os.listdir(path)
    ours = list(filter(NAME.fullmatch, names))
    for name in ours:
        _set_mode(path / name, mode)
    if ours and len(ours) == len(names):
        _set_mode(path, mode)


def _set_mode(path: Path, mode: int) -> None:
    with contextlib.suppress(OSError):  # it is another user's, or its file system has no modes
        path.chmod(mode | (mode & 0o444) >> 2 if path.is_dir() else mode)


class Saved:
    """The blobs that a backup carries. Those of any codec are named so as to have a checksum."""

    def __init__(self, store: Path) -> None:
        self.path = store / SAVED

    @cached_property
    def _names(self) -> dict[str, str]:
        """The files, by the first part of their names."""
        names = os.listdir(self.path) if self.path.is_dir() else []
        return {name[:32]: name for name in names if NAME.fullmatch(name)}

    def _find(self, reference: str) -> str | None:
        if self._names.get(reference[:32]) == reference:
            return reference
        return self._names.get(_digest(reference))

    def __contains__(self, reference: str) -> bool:
        return self._find(reference) is not None

    def get(self, reference: str) -> bytes:
        return read(self.path / (self._find(reference) or _digest(reference)))

    def put(self, reference: str, data: bytes) -> None:
        with contextlib.suppress(LookupError, ValueError):
            if reference in self and self.get(reference) == data:
                return
        self.delete(reference)  # a kill may have left half of it
        name = reference if fits(reference, data) else new_name(data, _digest(reference))
        write(self.path / name, data)
        self._names[name[:32]] = name

    def delete(self, reference: str) -> None:
        if (name := self._find(reference)) is not None:
            (self.path / name).unlink(missing_ok=True)
            self._names.pop(name[:32], None)

    def rename(self, old: str, new: str) -> None:
        """Have it under another reference, if it is here."""
        if old != new and (name := self._find(old)) is not None:
            renamed = new if new[32:] == name[32:] else _digest(new) + name[32:]
            (self.path / name).replace(self.path / renamed)
            del self._names[name[:32]]
            self._names[renamed[:32]] = renamed

    def keep_only(self, references: set[str]) -> None:
        for name in set(self._names.values()) - set(map(self._find, references)):
            self.delete(name)


def _digest(reference: str) -> str:
    return hashlib.blake2b(reference.encode(), digest_size=16).hexdigest()


@contextlib.contextmanager
def pinned(store: Path) -> Iterator[None]:
    """While this is held, the store's engine deletes no blob that a later snapshot holds."""
    with (store / folder.MARKER).open("rb") as marker:
        fcntl.flock(marker, fcntl.LOCK_SH)
        try:
            yield
        finally:
            fcntl.flock(marker, fcntl.LOCK_UN)


def is_pinned(store: Path) -> bool:
    """If not, whoever pins from now on sees all that has been committed so far."""
    try:
        with (store / folder.MARKER).open("r+b") as marker:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(marker, fcntl.LOCK_UN)
    except OSError:
        return True
    return False
