"""Large values as files. A file's name ends with the SHA-256 of its content."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.payloads.codec import Codec
from durable_actors.model.payloads.homes import Home, LocalFolder
from durable_actors.store import blobs

_LOCAL_SCHEME = re.compile(r"^(file|local):(//)?")
#: Older ones are left to the search for stray blobs.
_MAX_HALF_WRITTEN = 10_000


class Offload(Codec):
    """Keeps values of over `threshold` bytes at an `fsspec` location. `options` go to `fsspec`.

    A relative folder is resolved once, by the first engine on a store, which remembers it. Local
    files get `mode`, so by default only their owner can read them.
    """

    name = "offload"

    def __init__(
        self,
        location: str | os.PathLike[str],
        threshold: int = 256 * 1024,
        *,
        mode: int = 0o600,
        **options: Any,
    ) -> None:
        try:
            from fsspec.core import url_to_fs
            from fsspec.implementations.local import LocalFileSystem
        except ImportError:
            raise Refused("Offload needs: pip install '.[offload]' in a clone") from None
        if not isinstance(mode, int) or mode & ~0o066 != 0o600:
            raise BadValue(f"mode must be a file mode such as 0o600 or 0o660, not {mode!r}")
        self.threshold = threshold
        self._files, self._root = url_to_fs(os.fspath(location), **options)
        self._home: Callable[[], Home] = Home
        self.local_folder: LocalFolder | None = None
        self._mode = mode
        #: The paths of failed writes that could not be removed either. Copies share it.
        self._half_written: deque[str] = deque(maxlen=_MAX_HALF_WRITTEN)
        if isinstance(self._files, LocalFileSystem):
            given = os.path.expanduser(_LOCAL_SCHEME.sub("", os.fspath(location)))
            is_relative = not os.path.isabs(given)
            self.local_folder = LocalFolder(given, is_relative, Path(self._root).resolve(), mode)

    def at_home(self, home: Callable[[], Home]) -> Self:
        placed = copy.copy(self)
        placed._home = home
        return placed

    def put(self, data: bytes) -> str:
        reference = blobs.new_name(data, self._home().owner)
        if (local := self.local_folder) is not None:
            blobs.write(self._folder(local) / blobs.check_name(reference), data, local.mode)
        elif (path := _local_path(self._files, self._path(reference))) is not None:
            blobs.write(path, data, self._mode)  # fsspec would not sync it
        else:
            self._files.makedirs(self._root, exist_ok=True)
            try:
                self._files.pipe_file(self._path(reference), data)
            except BaseException:
                self._half_written.append(self._path(reference))
                raise
            finally:
                self._remove_half_written()
        return reference

    def _remove_half_written(self) -> None:
        """What failed the write may fail the removal too, and the next write then tries again."""
        with contextlib.suppress(IndexError):  # none is left
            while True:
                path = self._half_written.pop()
                try:
                    self._files.rm_file(path)
                except FileNotFoundError:
                    pass
                except Exception:
                    return self._half_written.append(path)

    def get(self, reference: str) -> bytes:
        try:
            data: bytes = self._files.cat_file(self._path(reference))
        except FileNotFoundError:
            raise LookupError(f"the blob {self._path(reference)} is missing; restore it") from None
        if not blobs.fits(reference, data):
            raise ValueError(f"the blob {self._path(reference)} fails its checksum; restore it")
        return data

    def delete(self, reference: str) -> None:
        if blobs.NAME.fullmatch(reference):
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._path(reference))

    def list_blobs(self) -> list[str]:
        self._files.invalidate_cache()
        try:
            paths = self._files.ls(self._location(), detail=False)
        except FileNotFoundError:
            return []
        return list(filter(blobs.NAME.fullmatch, map(os.path.basename, paths)))

    def _path(self, reference: str) -> str:
        return f"{self._location().rstrip('/')}/{blobs.check_name(reference)}"

    def _location(self) -> str:
        return str(self._root if self.local_folder is None else self._folder(self.local_folder))

    def _folder(self, local: LocalFolder) -> Path:
        if not local.is_relative or (engines := self._home().folder) is None:
            return local.path
        # On another host, a shared folder may be mounted elsewhere.
        for folder in (Path(engines), local.path):
            if folder.is_dir():
                return folder
        raise LookupError(
            f"the blobs' folder {engines} is missing here; restore it, or give Offload the "
            "absolute path at which this host has it"
        )


def _local_path(files: Any, path: str) -> Path | None:
    """Where a file really is, if a chain of file systems only passes it on to the local one."""
    from fsspec.implementations.cached import CachingFileSystem
    from fsspec.implementations.dirfs import DirFileSystem
    from fsspec.implementations.local import LocalFileSystem

    if isinstance(files, LocalFileSystem):
        return Path(files._strip_protocol(path))
    if isinstance(files, DirFileSystem):
        return _local_path(files.fs, files._join(path))
    if isinstance(files, CachingFileSystem):
        return _local_path(files.fs, path)
    # The wrapper that makes a file system async is not in every release of fsspec.
    wrapped = vars(files).get("sync_fs")
    return None if wrapped is None else _local_path(wrapped, path)
