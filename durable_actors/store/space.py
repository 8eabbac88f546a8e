"""How much room a store has.

LMDB needs new pages even to delete, so a store that had filled its disk could never be emptied.
Therefore the file is allocated ahead of its use, LMDB's map ends where the allocation does, and
each kind of write must leave a margin for the more urgent kinds. A full disk and `max_size` then
look the same: the file cannot grow.
"""

from __future__ import annotations

import os
from pathlib import Path

from durable_actors.model.limits import Urgency

_GRAIN = 64 * 1024
_LEAST_STEP = 1024 * 1024
_LEAST_MARGIN = 128 * 1024
_MOST_MARGIN = 4 * 1024 * 1024


class Space:
    def __init__(self, file: Path, max_size: int | None) -> None:
        self._file = file
        self.max_size = max_size
        self.size = file.stat().st_size
        #: Why the file could last not be made larger.
        self.obstacle = ""

    @property
    def capacity(self) -> int:
        """A file that is larger than `max_size` does not shrink, but is not filled either."""
        return min(self.size, self.max_size or self.size)

    def margin(self, urgency: Urgency) -> int:
        return urgency * min(max(self.capacity // 64, _LEAST_MARGIN), _MOST_MARGIN)

    def grow(self, by: int) -> bool:
        """Try to add at least `by` bytes. Returns whether any were added."""
        before = self.size
        for step in (max(by, _LEAST_STEP, self.size // 8), by):
            size = -(-(before + step) // _GRAIN) * _GRAIN
            if self.max_size is not None and size > self.max_size:
                size = self.max_size // _GRAIN * _GRAIN
                self.obstacle = f"it has reached max_size ({self.max_size:,} bytes)"
            if size > before and self._allocate(size):
                self.size = size
                break
        return self.size > before

    def _allocate(self, size: int) -> bool:
        try:
            allocate(self._file, size)
        except OSError as error:
            os.truncate(self._file, self.size)  # it may have got part of the way
            self.obstacle = f"its disk has no room ({error.strerror})"
            return False
        return True


def allocate(path: Path, size: int) -> None:
    """Make a file this large, with real blocks, and durably."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(descriptor, 0, size)
        else:
            os.ftruncate(descriptor, size)
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
