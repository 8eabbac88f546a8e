"""Workloads that only this engine runs: the same work in worse conditions, and at other sizes."""

import asyncio
import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import measures
from benchmarks.engine import CODE, add, run_chains, sequence, timed, warm_engine
from durable_actors import Client, Context, Engine, activity, current_activity, workflow
from durable_actors.store.store import Store


@activity
async def add_async(x: int) -> int:
    return x + 1


@activity
async def nap(x: int) -> int:
    await asyncio.sleep(1)
    return x + 1


@activity
def spin() -> None:
    me = current_activity()
    while not me.cancelled:
        sum(n * n for n in range(10_000))


@workflow
async def sequence_async(ctx: Context, x: int, steps: int) -> int:
    for _ in range(steps):
        x = await add_async(x)
    return x


@workflow
async def naps(ctx: Context, width: int) -> int:
    return sum(await ctx.gather(*(nap(i) for i in range(width))))


@workflow
async def hog(ctx: Context) -> None:
    await spin()


@workflow
async def count_signals(ctx: Context, count: int) -> int:
    return sum([await ctx.receive("tick") for _ in range(count)])


@workflow
async def steps_then_wait(ctx: Context, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await add(x)
    await ctx.receive("go")
    return x


@workflow
def nothing(ctx: Context) -> None:
    pass


#: This module is also the APP of `serve`.
code = [
    *CODE,
    *(add_async, nap, spin),
    *(sequence_async, naps, hog, count_signals, steps_then_wait, nothing),
]


def chain_async(n=1000):
    with warm_engine(*code) as engine:
        timed(engine, sequence_async(0, 3), 3)
        return {"activities/s": n * 10 / run_chains(engine, sequence_async, n)}


def sleepers(n=5000):
    with warm_engine(*code) as engine:
        return {"s": timed(engine, naps(n), n * (n + 1) // 2)}


def slow_disk(n=1000):
    """20 ms is added to each transaction, as on an SD card."""
    transact = Store._transact

    def slowly(*arguments):
        transact(*arguments)
        time.sleep(0.02)

    Store._transact = slowly
    with warm_engine() as engine:
        return {"activities/s": n * 10 / run_chains(engine, sequence, n)}


@contextlib.contextmanager
def served():
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "durable_actors", "serve", __name__, "--store", folder]
        with (
            subprocess.Popen(command, stderr=subprocess.DEVNULL) as server,
            Client(folder) as client,
        ):
            try:
                run_chains(client, sequence, 20)
                yield client
            finally:
                server.kill()


def beside_cpu(n=1000):
    with served() as client:
        client.start(hog())
        time.sleep(0.2)
        return {"activities/s": n * 10 / run_chains(client, sequence, n)}


def loaded_latency(seconds=10):
    """Beside chains that start 20 at a time, at half the rate that the engine can just reach."""
    with warm_engine() as engine:
        period, stop = 2 * run_chains(engine, sequence, 1000) / 50, threading.Event()

        def load():
            due = time.perf_counter()
            while not stop.wait((due := due + period) - time.perf_counter()):
                engine.start_many([sequence(i, 10) for i in range(20)])

        with ThreadPoolExecutor() as pool:
            loading, took, end = pool.submit(load), [], time.perf_counter() + seconds
            while time.perf_counter() < end:
                took.append(timed(engine, sequence(0, 3), 3))
                time.sleep(0.005)
            stop.set()
            loading.result()
    return measures.percentiles(took)


def cold_replay(n=100_000):
    with tempfile.TemporaryDirectory() as folder:
        with Engine(folder, code) as engine:
            handle = engine.start(steps_then_wait(n), id="long")
            while handle.info().calls_done < n:
                time.sleep(0.2)
        began = time.perf_counter()
        with Engine(folder, code) as engine:
            handle = engine.get("long")
            handle.send("go")
            measures.check(handle.result(), n)
            return {"activities/s": n / (time.perf_counter() - began)}


def signals(callers=1):
    each = 8000 // callers
    with warm_engine(*code) as engine, ThreadPoolExecutor(callers) as pool:
        handle = engine.start(count_signals(each * callers))
        written, began = measures.bytes_written(), time.perf_counter()
        list(pool.map(lambda _: [handle.send("tick", 1) for _ in range(each)], range(callers)))
        took, written = time.perf_counter() - began, measures.bytes_written() - written
        measures.check(handle.result(), each * callers)
    return {"signals/s": each * callers / took, "bytes/signal": written / (each * callers)}


def listing(n=1_000_000):
    with warm_engine(*code) as engine:
        engine.start(steps_then_wait(0), tags={"needle": 1})
        for _ in range(n // 5000):
            engine.start_many([nothing()] * 5000)
        began = time.perf_counter()
        measures.check(sum(1 for _ in engine.instances(workflow=nothing)), n)
        listed = time.perf_counter()
        found = [*engine.instances(tags={"needle": 1}), *engine.instances("running")]
        measures.check(len(found), 2)
        return {
            "rows/s": n / (listed - began),
            "ms to find one": (time.perf_counter() - listed) * 500,
        }
