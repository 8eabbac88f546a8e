"""The workloads on Durable Actors: default settings, full sync, typed arguments, public API."""

import contextlib
import tempfile
import time

from benchmarks import measures
from durable_actors import Context, Engine, activity, workflow

#: When each run of `stamp` began.
stamps: list[float] = []


@activity
def add(x: int) -> int:
    return x + 1


@activity
def stamp(x: int) -> int:
    stamps.append(time.perf_counter())
    return x + 1


@workflow
async def sequence(ctx: Context, x: int, steps: int) -> int:
    for _ in range(steps):
        x = await add(x)
    return x


@workflow
async def stamped(ctx: Context, steps: int) -> int:
    x = 0
    for _ in range(steps):
        x = await stamp(x)
    return x


@workflow
async def fan(ctx: Context, width: int) -> int:
    return sum(await ctx.gather(*(add(i) for i in range(width))))


CODE = [add, stamp, sequence, stamped, fan]


@contextlib.contextmanager
def warm_engine(*more):
    with tempfile.TemporaryDirectory() as folder, Engine(folder, [*CODE, *more]) as engine:
        for handle in engine.start_many([sequence(i, 3) for i in range(20)]):
            handle.result()
        yield engine


def timed(engine, call, expected):
    began = time.perf_counter()
    result = engine.start(call).result()
    took = time.perf_counter() - began
    measures.check(result, expected)
    return took


def run_chains(engine, flow, n):
    began = time.perf_counter()
    handles = engine.start_many([flow(i, 10) for i in range(n)])
    results = [handle.result() for handle in handles]
    took = time.perf_counter() - began
    measures.check(results, [i + 10 for i in range(n)])
    return took


def chain(n=1000):
    with warm_engine() as engine:
        written = measures.bytes_written()
        took = run_chains(engine, sequence, n)
        written = measures.bytes_written() - written
    return {"activities/s": n * 10 / took, "bytes/activity": written / (n * 10)}


def latency(n=200):
    with warm_engine() as engine:
        return measures.percentiles([timed(engine, sequence(i, 3), i + 3) for i in range(n)])


def fanout(n=1000):
    with warm_engine() as engine:
        return {"s": timed(engine, fan(n), n * (n + 1) // 2)}


def long(n=2000):
    with warm_engine() as engine:
        took = timed(engine, stamped(n), n)
    return {
        "s": took,
        "last 200/first 200": (stamps[-1] - stamps[-200]) / (stamps[199] - stamps[0]),
    }


def footprint():
    with tempfile.TemporaryDirectory() as folder, Engine(folder, CODE) as engine:
        timed(engine, sequence(0, 3), 3)
        age = measures.process_age()
        time.sleep(1)
        return {"start s": age, "idle MB": measures.resident_megabytes()}
