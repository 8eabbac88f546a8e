"""Readings of a process, by default the current one. Linux only."""

import contextlib
import os
import threading
import time
from pathlib import Path


def check(result, expected):
    if result != expected:
        raise SystemExit(f"wrong result: {result!r:.200}, not {expected!r:.200}")


def percentiles(seconds):
    ms = sorted(took * 1000 for took in seconds)
    return {"p50 ms": ms[len(ms) // 2], "p99 ms": ms[(len(ms) * 99 + 99) // 100 - 1]}


def bytes_written(pid="self"):
    return _field("io", "write_bytes", pid)


def bytes_passed_to_write(pid="self"):
    """Unlike `bytes_written`, this does not count a whole large folio for each dirty page."""
    return _field("io", "wchar", pid)


def cpu_seconds(pid="self"):
    return sum(map(int, _stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")


def anonymous_megabytes(pid="self"):
    """Without the pages of mapped files, which the kernel takes back when it needs them."""
    return _field("status", "RssAnon", pid) * 1024 / 1e6


@contextlib.contextmanager
def anonymous_peak():
    """Samples `anonymous_megabytes` during the block. What it gives returns the highest."""
    highest, is_over = anonymous_megabytes(), threading.Event()

    def sample():
        nonlocal highest
        while not is_over.wait(0.02):
            highest = max(highest, anonymous_megabytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield lambda: highest
    finally:
        is_over.set()
        sampler.join()


def peak_megabytes(pid="self"):
    return _field("status", "VmHWM", pid) * 1024 / 1e6


def resident_megabytes(pid="self"):
    return _field("status", "VmRSS", pid) * 1024 / 1e6


def process_age():
    ticks = int(_stat("self")[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def with_descendants(reading):
    """The sum of a reading over this process and every process below it."""
    parents = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            parents[pid] = _stat(pid)[1]
    family = [str(os.getpid())]
    for member in family:
        family += [pid for pid, parent in parents.items() if parent == member]
    return sum(map(reading, family))


def _stat(pid):
    """The fields after the program's name, which may itself hold spaces and brackets."""
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()


def _field(file, name, pid="self"):
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return int(dict(line.split(":", 1) for line in lines)[name].split()[0])
