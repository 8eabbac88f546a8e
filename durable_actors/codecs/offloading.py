"""Large values as files. A file's name is a random part and the SHA-256 of its content."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from pathlib import Path
from typing import Any

from durable_actors.model.codec import Codec
from durable_actors.model.errors import Refused

_REFERENCE = re.compile(r"[0-9a-f]{32}-[0-9a-f]{64}")


class Offload(Codec):
    """Keeps values of over `threshold` bytes at an `fsspec` location. `options` go to `fsspec`."""

    name = "offload"

    def __init__(
        self, location: str | os.PathLike[str], threshold: int = 256 * 1024, **options: Any
    ) -> None:
        try:
            from fsspec.core import url_to_fs
        except ImportError:
            raise Refused("Offload needs: pip install '.[offload]' in a clone") from None
        self.threshold = threshold
        self._files, self._root = url_to_fs(os.fspath(location), **options)

    def put(self, data: bytes) -> str:
        reference = f"{os.urandom(16).hex()}-{hashlib.sha256(data).hexdigest()}"
        path = self._path(reference)
        self._files.makedirs(self._root, exist_ok=True)
        self._files.pipe_file(path, data)
        if getattr(self._files, "local_file", False):
            # The file, its name, and the names of any folders that were just made.
            for each in (Path(path), *Path(path).parents):
                if os.access(each, os.W_OK):
                    _sync(each)
        return reference

    def get(self, reference: str) -> bytes:
        try:
            data: bytes = self._files.cat_file(self._path(reference))
        except FileNotFoundError:
            raise LookupError(f"the blob {self._path(reference)} is missing; restore it") from None
        if not reference.endswith(hashlib.sha256(data).hexdigest()):
            raise ValueError(f"the blob {self._path(reference)} fails its checksum; restore it")
        return data

    def delete(self, reference: str) -> None:
        if _REFERENCE.fullmatch(reference):
            with contextlib.suppress(FileNotFoundError):
                self._files.rm_file(self._path(reference))

    def _path(self, reference: str) -> str:
        if not _REFERENCE.fullmatch(reference):
            raise ValueError("the reference to a blob is malformed")
        return f"{self._root.rstrip('/')}/{reference}"


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
