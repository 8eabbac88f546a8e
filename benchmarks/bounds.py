"""Whether cost follows the work, memory stays bounded, and a bad neighbour holds nobody up.

`python -m benchmarks.bounds [NAME ...]` takes each measurement in a new process, and judges it.
`python -m benchmarks.one bounds NAME [N]` takes one. Linux only.
"""

import asyncio
import contextlib
import json
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time

from benchmarks import measures
from benchmarks.engine import add, sequence
from benchmarks.scale import cost
from durable_actors import (
    AsyncEngine,
    Codec,
    Context,
    DurableError,
    Engine,
    NonRetryable,
    Retention,
    activity,
    workflow,
)
from durable_actors.codecs import Encrypt, Offload

MB = 10**6
STEP_LIMIT = 1.0
world = {"is_broken": True, "release": threading.Event()}


@activity
def size_of(data: bytes) -> int:
    return len(data)


@activity
def download(size: int) -> bytes:
    return os.urandom(1000) * (size // 1000)


@activity
def fragile() -> int:
    if world["is_broken"]:
        raise NonRetryable("broken")
    return 0


@workflow
async def counter(ctx: Context, total: int) -> int:
    if not (step := await ctx.receive("add")):
        return total
    ctx.continue_as_new(counter(total + step))


@workflow
async def outbox(ctx: Context, total: int) -> int:
    for _ in range(50):
        if not (batch := await ctx.receive("batch")):
            return total
        total += await size_of(batch)
    ctx.continue_as_new(outbox(total))


@workflow
async def link(ctx: Context, left: int) -> int:
    return 1 + await ctx.call(link(left - 1), id=f"link-{left}") if left else await fragile()


@workflow
def leaf(ctx: Context, data: bytes) -> int:
    return len(data)


@workflow
async def spread(ctx: Context, width: int, has_children: bool) -> int:
    call = leaf if has_children else size_of
    return sum(await ctx.gather(*(call(os.urandom(400)) for _ in range(width))))


@workflow
async def listener(ctx: Context, names: int) -> None:
    await ctx.gather(*(ctx.receive(f"name-{n}") for n in range(names)))


@workflow
async def sleeper(ctx: Context, timers: int) -> None:
    await ctx.gather(*(ctx.sleep(0.5) for _ in range(timers)))


@workflow
async def sensor(ctx: Context) -> None:
    while await ctx.receive("reading") is not None:
        pass


@workflow
async def fetch(ctx: Context, size: int) -> int:
    return len(await download(size))


@workflow
def slow(ctx: Context, seconds: float) -> None:
    world["release"].wait(seconds)


@workflow
async def echo(ctx: Context, text: str) -> str:
    return text + "!"


CODE = [add, sequence, sys.modules[__name__]]


@contextlib.contextmanager
def engine_with(has_blobs=False, **settings):
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        if has_blobs:
            settings["codec"] = Offload(f"{folder}/blobs", threshold=200)
        with Engine(f"{folder}/store", CODE, **settings) as engine:
            yield engine


def cpu_of(work):
    began = time.process_time()
    work()
    return {"cpu s": time.process_time() - began}


# Cost at size.


def backlog(n):
    with engine_with() as engine:
        handle = engine.start(counter(0), paused=True)
        handle.send_many("add", [1] * n + [0])
        return cpu_of(lambda: handle.resume() or measures.check(handle.result(), n))


def keys(n):
    with engine_with(retention=Retention(keys=0.1)) as engine:
        handle = engine.start(sensor())
        return cpu_of(lambda: [handle.send("reading", 1, key=str(key)) for key in range(n)])


def redrive(n):
    with engine_with() as engine:
        handle = engine.start(link(n))
        with contextlib.suppress(DurableError):
            handle.result()
        world["is_broken"] = False
        return cpu_of(lambda: handle.redrive() or measures.check(handle.result(), n))


def fanout_blobs(n, has_children=False):
    with engine_with(has_blobs=True) as engine:
        call = spread(n, has_children)
        return cpu_of(lambda: measures.check(engine.start(call).result(), 400 * n))


def children_blobs(n):
    return fanout_blobs(n, has_children=True)


def purge_blobs(n):
    with engine_with(has_blobs=True) as engine:
        for handle in engine.start_many([leaf(os.urandom(400)) for _ in range(n)]):
            handle.result()
        return cpu_of(lambda: measures.check(engine.purge(all=True), n))


def names(n):
    with engine_with() as engine:
        handle = engine.start(listener(n))
        return cpu_of(lambda: [*(handle.send(f"name-{k}") for k in range(n)), handle.result()])


def timers(n):
    with engine_with() as engine:
        return cpu_of(lambda: engine.start(sleeper(n)).result())


def sleepers(n):
    with engine_with() as engine:
        calls = [sleeper(1) for _ in range(n)]
        return cpu_of(lambda: [handle.result() for handle in engine.start_many(calls)])


def round_robin(n):
    """So many readings for each of 3,000 instances, in turn."""

    async def feed(folder):
        async with AsyncEngine(folder, CODE) as engine:
            handles = await engine.start_many([sensor() for _ in range(3_000)])
            for _ in range(n):
                await asyncio.gather(*(handle.send("reading", 1.0) for handle in handles))

    with tempfile.TemporaryDirectory() as folder:
        return cpu_of(lambda: asyncio.run(feed(folder)))


def terminate(n):
    @workflow
    async def fleet(ctx: Context) -> None:
        await ctx.gather(*(sensor() for _ in range(n)))

    def wait_for(status):
        while engine.status().instances[status] <= n:
            time.sleep(0.02)

    with tempfile.TemporaryDirectory() as folder, Engine(folder, [fleet, sensor]) as engine:
        handle = engine.start(fleet())
        wait_for("running")
        return cpu_of(lambda: handle.terminate() or wait_for("terminated"))


# Bytes and memory.


def drain(megabytes=24):
    """A backlog of 10 KB signals that takes half of `max_size`, each passed to an activity."""
    with engine_with(max_size=megabytes * MB) as engine:
        handle, count = engine.start(outbox(0), paused=True), megabytes * 50
        for _ in range(count):
            handle.send("batch", os.urandom(10_000))
        handle.send("batch", b"")
        written = measures._field("io", "wchar")
        handle.resume()
        measures.check(handle.result(), count * 10_000)
        return {"written/backlog": (measures._field("io", "wchar") - written) / (count * 10_000)}


def results(n=200):
    figures = {}
    with engine_with() as engine, cost(figures):
        for handle in engine.start_many([fetch(10 * MB) for _ in range(n)]):
            measures.check(handle.result(), 10 * MB)
    return figures


def unserved(n=200_000, batch=1_000):
    figures = {}
    with engine_with(threads=0) as engine, cost(figures):
        for first in range(0, n, batch):
            engine.start_many(sequence(x, 1) for x in range(first, first + batch))
        while sum(queue.waiting for queue in engine.status().queues) < n:
            time.sleep(0.2)
    return figures


def unserved_at_once(n=200_000):
    return unserved(n, batch=n)


# Neighbours. Each reports the longest that a healthy workflow took beside it.


def beside(engine, misbehave):
    """The healthy workflow runs again and again, for as long as `misbehave` does, or for 3 s."""
    neighbour, longest = threading.Thread(target=misbehave, daemon=True), 0.0
    neighbour.start()
    ends = time.monotonic() + 3
    while neighbour.is_alive() or time.monotonic() < ends:
        began = time.monotonic()
        measures.check(engine.start(sequence(0, 3)).result(), 3)
        longest = max(longest, time.monotonic() - began)
        time.sleep(0.02)
    world["release"].set()
    return {"healthy s": longest}


def outcomes(handles):
    for handle in handles:
        with contextlib.suppress(DurableError):
            handle.result()


def stuck_steps(n=12, seconds=1e6):
    with engine_with(step_limit=STEP_LIMIT) as engine:
        calls = [slow(seconds) for _ in range(n)]
        return beside(engine, lambda: outcomes(engine.start_many(calls)))


def slow_steps(n=12):
    return stuck_steps(n, 0.8 * STEP_LIMIT)


def long_replay(n=300_000, codec=None):
    """So many signals, which are three events each."""
    with tempfile.TemporaryDirectory() as folder:
        with Engine(folder, CODE, codec=codec) as engine:
            handle = engine.start(sensor(), id="long")
            for _ in range(n // 25):
                handle.send_many("reading", range(15))
        with Engine(folder, CODE, codec=codec, step_limit=STEP_LIMIT) as engine:
            handle = engine.get("long")
            return beside(engine, lambda: handle.send("reading", None) or handle.result())


def long_coded_replay(n=100_000):
    return long_replay(n, Encrypt({"key": os.urandom(32)}, "key"))


def big_backlog(n=50_000):
    with engine_with(step_limit=STEP_LIMIT) as engine:
        handle = engine.start(sensor(), paused=True)
        handle.send_many("reading", [*range(n), None])
        return beside(engine, lambda: handle.resume() or handle.result())


class Fussy(Codec):
    name = "fussy"

    def encode(self, data):
        if b"refuse!" in data:
            raise ValueError("not this one")
        return data

    def decode(self, data):
        return data


def codec_error(n=10):
    with engine_with(codec=Fussy(), step_limit=STEP_LIMIT) as engine:
        return beside(engine, lambda: [outcomes([engine.start(echo("refuse"))]) for _ in range(n)])


def deep_redrive(n=2_000):
    with engine_with(step_limit=STEP_LIMIT) as engine:
        outcomes([handle := engine.start(link(n))])
        world["is_broken"] = False
        return beside(engine, lambda: handle.redrive() or handle.result())


def unfit_result(megabytes=10):
    with engine_with(max_size=16 * 2**20, step_limit=STEP_LIMIT) as engine:
        return beside(engine, lambda: outcomes([engine.start(fetch(megabytes * 2**20))]))


def many_waits(n=100_000):
    """A client in another process holds them open."""
    with tempfile.TemporaryDirectory() as folder, Engine(folder, CODE) as engine:
        engine.start(sensor(), id="waited")
        command = [sys.executable, "-c", _WAITER, folder, str(n)]
        return beside(engine, lambda: subprocess.run(command, check=True))


_WAITER = """
import asyncio, sys
from durable_actors import AsyncClient

async def main(folder, count):
    async with AsyncClient(folder) as client:
        handle = await client.get("waited")
        waits = [asyncio.ensure_future(handle.result()) for _ in range(int(count))]
        await asyncio.sleep(0)
        await handle.send("reading", None)
        await asyncio.gather(*waits)

asyncio.run(main(*sys.argv[1:]))
"""

#: Each is taken at this size and at ten times that, and may cost 12 times as much.
GROWTH = {
    backlog: 2_000,
    keys: 2_000,
    redrive: 500,
    fanout_blobs: 500,
    children_blobs: 500,
    purge_blobs: 500,
    names: 2_000,
    timers: 5_000,
    sleepers: 5_000,
    round_robin: 10,
    terminate: 2_000,
}
NEIGHBOURS = [
    *(stuck_steps, slow_steps, long_replay, long_coded_replay, big_backlog),
    *(codec_error, deep_redrive, unfit_result, many_waits),
]
LIMITS = {
    drain: ("written/backlog", 5),
    **dict.fromkeys((results, unserved, unserved_at_once), ("peak MB", 300)),
    **dict.fromkeys(NEIGHBOURS, ("healthy s", 1 + STEP_LIMIT)),
}


def measured(workload, unit, *size):
    command = [sys.executable, "-m", "benchmarks.one", "bounds", workload.__name__, *map(str, size)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)[unit]


def report(workload):
    if size := GROWTH.get(workload):
        small, large = (measured(workload, "cpu s", each) for each in (size, 10 * size))
        figure, limit = large / small, 12
        unit = f"times the CPU ({small:.2f} s at {size:,}; {large:.2f} s at {10 * size:,})"
    else:
        unit, limit = LIMITS[workload]
        figure = measured(workload, unit)
    verdict = "holds" if figure <= limit else "missed"
    print(f"{workload.__name__}: {figure:.3g} {unit}; at most {limit:g}: {verdict}", flush=True)


if __name__ == "__main__":
    known = {workload.__name__: workload for workload in (*GROWTH, *LIMITS)}
    if unknown := set(sys.argv[1:]) - set(known):
        sys.exit(f"there is no workload {unknown.pop()!r}; there are {', '.join(known)}")
    for name in sys.argv[1:] or known:
        report(known[name])
