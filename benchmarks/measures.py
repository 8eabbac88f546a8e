"""Readings of the current process. Linux only."""

import os
import time
from pathlib import Path


def check(result, expected):
    if result != expected:
        raise SystemExit(f"wrong result: {result!r:.200}, not {expected!r:.200}")


def percentiles(seconds):
    ms = sorted(took * 1000 for took in seconds)
    return {"p50 ms": ms[len(ms) // 2], "p99 ms": ms[(len(ms) * 99 + 99) // 100 - 1]}


def bytes_written():
    return _field("io", "write_bytes")


def resident_megabytes():
    return _field("status", "VmRSS") * 1024 / 1e6


def process_age():
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")


def _field(file, name):
    fields = dict(line.split(":", 1) for line in Path("/proc/self", file).read_text().splitlines())
    return int(fields[name].split()[0])
