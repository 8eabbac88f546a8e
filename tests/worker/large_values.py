"""A program that moves many values of 10 MB, and prints the most anonymous memory that it took.

python -m tests.worker.large_values engine|bare-engine|worker STORE [ACTIVITY COUNT]
"""

import asyncio
import functools
import os
import sys
import threading
import time
from pathlib import Path

from durable_actors import Context, Engine, Worker, activity, workflow

SIZE = 10**7


def fresh() -> bytes:
    """Each has other bytes all over, so that none is stored as a delta."""
    return os.urandom(10_000) * (SIZE // 10_000)


same = functools.cache(fresh)


@activity
def quick() -> bytes:
    return fresh()


@activity
def instant() -> bytes:
    return same()


@activity
def slow() -> bytes:
    data = fresh()
    time.sleep(0.2)  # so that every thread has one at once
    return data


@activity
async def awaited() -> bytes:
    await asyncio.sleep(0.2)  # so that all have started before any has a result
    return fresh()


@activity
def measure(data: bytes) -> int:
    time.sleep(0.5)
    return len(data)


@workflow
async def size(ctx: Context, name: str) -> int:
    if name == "measure":
        return await measure(fresh())
    return len(await {"instant": instant, "quick": quick, "slow": slow, "awaited": awaited}[name]())


CODE = [size, instant, quick, slow, awaited, measure]


def main(role: str, store: str, name: str = "", count: str = "0") -> None:
    peak = 0

    def watch() -> None:
        nonlocal peak
        while True:
            status = Path("/proc/self/status").read_text()
            peak = max(peak, int(status.partition("RssAnon:")[2].split()[0]) * 1024)
            time.sleep(0.002)

    threading.Thread(target=watch, daemon=True).start()
    if role == "worker":
        with Worker(store, CODE):
            sys.stdin.read()
    else:
        with Engine(store, CODE, **({"threads": 0} if role == "bare-engine" else {})) as engine:
            for handle in engine.start_many([size(name) for _ in range(int(count))]):
                assert handle.result(120) == SIZE
    print(peak // 10**6)


if __name__ == "__main__":
    main(*sys.argv[1:])
