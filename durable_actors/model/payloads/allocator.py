"""Has the C library give the memory of large values back to the system.

glibc maps a large block on its own, and unmaps it when it is freed. But each such block raises the
size that it takes for large, up to 32 MiB. From then on every thread's arena keeps what its last
few values took, so 16 threads that have each handled 10 MB keep 300 MB for good.

The setting is the whole process's. So it is made only once a value is large enough to need it, and
never in a process whose environment tunes the allocator.
"""

from __future__ import annotations

import contextlib
import os
from functools import cache

#: Blocks of this size and more are mapped on their own.
LARGE_BYTES = 2 * 1024 * 1024

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TUNINGS = ("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_MAX_")


def expect(size: int) -> None:
    """A value of this size is passing through the process."""
    if size >= LARGE_BYTES:
        _pin_thresholds()


@cache
def _pin_thresholds() -> None:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if "glibc.malloc" in tunables or any(name in os.environ for name in _TUNINGS):
        return
    with contextlib.suppress(ImportError, OSError, ValueError, AttributeError):  # it is not glibc
        if os.confstr("CS_GNU_LIBC_VERSION"):
            import ctypes

            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, LARGE_BYTES)
            # This is the proportion that glibc keeps by itself.
            mallopt(_M_TRIM_THRESHOLD, 2 * LARGE_BYTES)
