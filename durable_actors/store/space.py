"""How much room a store has.

LMDB needs new pages even to delete, so a store that had filled its disk could never be emptied.
Therefore the file is allocated ahead of its use, LMDB's map ends where the allocation does, and
each kind of write must leave a margin for the more urgent kinds. A full disk and `max_size` then
look the same: the file cannot grow. So does the end of the address space.
"""

from __future__ import annotations

import errno
import mmap
import os
import sys
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from durable_actors.model.limits import Urgency

_GRAIN = 64 * 1024
_LEAST_STEP = 1024 * 1024
_LEAST_MARGIN = 128 * 1024
_MOST_MARGIN = 4 * 1024 * 1024
#: The map leaves up to this much address space, or the engine could not even purge.
_WORKING_MEMORY = 64 * 1024 * 1024
_MOST_HEADROOM = 2**34 if sys.maxsize > 2**32 else 2**27
_NO_ADDRESSES = "its process has run out of address space", "raise that limit (ulimit -v)"


class Reserve(NamedTuple):
    """The room that only stopping and purging may use, besides their margins.

    Rows that are written in order fill their pages, so a few more bytes beside each can split
    every page. That is why a part of it is a share of the leaves.
    """

    fixed: int = 0
    share_of_leaves: float = 0.0
    most_of_leaves: int = 0

    def size(self, leaf_bytes: int) -> int:
        return self.fixed + min(int(self.share_of_leaves * leaf_bytes), self.most_of_leaves)


class Space:
    def __init__(self, file: Path, max_size: int | None) -> None:
        #: It stays open, so a process that has run out of descriptors can still write.
        self.file = file.open("r+b", buffering=0)
        self.max_size = max_size
        self.size = file.stat().st_size
        #: Why the file could last not be made larger, and what would let it.
        self.obstacle, self.remedy = "", ""

    @property
    def capacity(self) -> int:
        """A file that is larger than `max_size` does not shrink, but is not filled either."""
        return self.size if self.max_size is None else min(self.size, self.max_size)

    @property
    def limit(self) -> int:
        """How far the file may grow."""
        return (self.max_size or 2**62) // _GRAIN * _GRAIN

    @property
    def unallocated(self) -> int:
        """What `max_size` allows beyond the file's size. Without that setting, nothing is sure."""
        return max((self.max_size or 0) - self.size, 0)

    def margin(self, urgency: Urgency) -> int:
        return _margin(self.capacity, urgency)

    def grow(self, by: int) -> bool:
        """Try to add at least `by` bytes. Returns whether any were added."""
        before = self.size
        for step in (max(by, _LEAST_STEP, self.size // 8), by):
            size = -(-(before + step) // _GRAIN) * _GRAIN
            if self.max_size is not None and size > self.max_size:
                size = self.limit
                self.note_limit()
            if size > before and self._allocate(size):
                self.size = size
                break
        return self.size > before

    def note_limit(self) -> None:
        self.obstacle = f"it has reached max_size ({self.max_size:,} bytes)"
        self.remedy = "raise max_size"

    def give_back(self, size: int) -> None:
        """Return to an earlier size, since what was added could not be mapped."""
        self.size, (self.obstacle, self.remedy) = size, _NO_ADDRESSES
        self.file.truncate(size)

    def cover(self, end: int) -> None:
        """Take in what LMDB has added by itself. It does not write a last page that is free."""
        if end > self.size:
            if end > os.fstat(self.file.fileno()).st_size:
                self.file.truncate(end)
            self.size = end

    def _allocate(self, size: int) -> bool:
        if not can_map(size - self.size + min(4 * size, _WORKING_MEMORY)):
            self.obstacle, self.remedy = _NO_ADDRESSES
            return False
        try:
            allocate(self.file.fileno(), size)
        except OSError as error:
            self.file.truncate(self.size)  # it may have got part of the way
            self.obstacle = f"its disk has no room ({error.strerror})"
            self.remedy = "free some of the disk"
            return False
        return True


@lru_cache(maxsize=64)  # Each request that writes asks for it.
def _margin(capacity: int, urgency: Urgency) -> int:
    return urgency * min(max(capacity // 64, _LEAST_MARGIN), _MOST_MARGIN)


def allocate(descriptor: int, size: int) -> None:
    """Make a file this large, with real blocks, and durably."""
    if not _fallocate(descriptor, size):
        end = os.fstat(descriptor).st_size
        while end < size:
            end += os.pwrite(descriptor, bytes(min(size - end, _LEAST_STEP)), end)
    os.fsync(descriptor)


def _fallocate(descriptor: int, size: int) -> bool:
    """Returns False if the system or the file system has no such call."""
    if not hasattr(os, "posix_fallocate"):
        return False
    try:
        os.posix_fallocate(descriptor, 0, size)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL):
            raise
        return False
    return True


def can_map(size: int) -> bool:
    """Whether this much address space is free. Asking takes no memory."""
    try:
        mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE, prot=0).close()
    except (OSError, OverflowError):
        return False
    return True


def headroom() -> int:
    """How much to map beyond a file's end: plenty, but a small part of what is free."""
    size = _MOST_HEADROOM
    while size > _GRAIN and not can_map(8 * size):
        size //= 2
    return size
