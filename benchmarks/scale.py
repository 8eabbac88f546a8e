"""How time and memory grow with the work, and what it costs to meet a limit. Linux only.

`python -m benchmarks.scale` takes each measurement in a new process, and
`python -m benchmarks.one scale NAME [N]` takes one.
"""

import contextlib
import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from benchmarks import measures
from benchmarks.engine import add
from durable_actors import BadValue, Blocked, Context, Engine, Refused, workflow

BATCH = 1_000
#: Longer than the engine's longest sleep, so that it includes a look at the wall clock.
IDLE_SECONDS = 65
MAX_EVENTS = 1_000_000


@workflow
async def waiter(ctx: Context, value: object) -> object:
    await ctx.receive("go", timeout=365 * 24 * 3600)
    return value


@workflow
async def wide(ctx: Context, width: int) -> int:
    total = sum(await ctx.gather(*(add(i) for i in range(width))))
    ctx.publish("done", None)
    await ctx.receive("go")
    return total


@workflow
async def long(ctx: Context, steps: int) -> int:
    total = 0
    for _ in range(steps):
        total = await add(total)
    ctx.publish("done", None)
    await ctx.receive("go")
    return total


@workflow
async def endless(ctx: Context) -> None:
    while True:
        await ctx.gather(*(ctx.sleep(0) for _ in range(100)))


@workflow
async def runaway(ctx: Context) -> None:
    while True:
        ctx.call(add(1))


CODE = [add, waiter, wide, long, endless, runaway]


@contextlib.contextmanager
def cost(figures, prefix=""):
    """Adds the block's wall time, CPU time and peak anonymous memory, which is sampled."""
    peak, is_over = 0, threading.Event()

    def sample():
        nonlocal peak
        while True:
            peak = max(peak, measures._field("status", "RssAnon"))
            if is_over.wait(0.01):
                return

    sampler = threading.Thread(target=sample)
    sampler.start()
    wall, cpu = time.perf_counter(), time.process_time()
    try:
        yield
    finally:
        figures[f"{prefix}s"] = time.perf_counter() - wall
        figures[f"{prefix}CPU s"] = time.process_time() - cpu
        is_over.set()
        sampler.join()
        figures[f"{prefix}peak MB"] = max(peak, measures._field("status", "RssAnon")) * 1024 / 1e6


def in_new_process(stage, store, n):
    """Runs a stage that prints its figures, and kills it without letting it close its engine."""
    program = f"from benchmarks.scale import {stage.__name__} as f; f({store!r}, {n})"
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as process:
        try:
            return json.loads(process.stdout.readline())
        finally:
            process.kill()


def hand_over(figures):
    print(json.dumps(figures), flush=True)
    signal.pause()


def fill(store, n):
    figures, engine = {}, Engine(store, CODE)
    with cost(figures, "build "):
        for first in range(0, n, BATCH):
            engine.start_many({f"i-{i}": waiter(i) for i in range(first, min(first + BATCH, n))})
    hand_over(figures | {"store MB": Path(store, "data.mdb").stat().st_size / 1e6})


def reopen_and_idle(store, n):
    figures = {}
    with cost(figures, "reopen "):
        engine = Engine(store, CODE)
        measures.check(engine.get("i-0").info().status, "running")
    figures["since exec s"] = measures.process_age()
    time.sleep(5)  # a fold that the kill interrupted is done again first
    cpu, written = time.process_time(), measures.bytes_written()
    time.sleep(IDLE_SECONDS)
    figures["idle CPU %"] = (time.process_time() - cpu) / IDLE_SECONDS * 100
    figures["idle bytes written"] = measures.bytes_written() - written
    figures["idle MB"] = measures.resident_megabytes()
    for index in (0, n - 1):
        measures.check(released(engine.get(f"i-{index}")), index)
    hand_over(figures)


def released(handle):
    handle.send("go")
    return handle.result()


def waiting(n=1_000_000):
    with tempfile.TemporaryDirectory() as store:
        return in_new_process(fill, store, n) | in_new_process(reopen_and_idle, store, n)


def replay(store, expected):
    figures = {}
    with cost(figures, "replay "):
        measures.check(released(Engine(store, CODE).get("it")), expected)
    hand_over(figures)


def run_and_replay(call, expected):
    figures = {}
    with tempfile.TemporaryDirectory() as store:
        with Engine(store, CODE) as engine, cost(figures, "run "):
            next(engine.start(call, id="it").stream("done"))
        return figures | in_new_process(replay, store, expected)


def fanout(n=100_000):
    return run_and_replay(wide(n), n * (n + 1) // 2)


def history(n=100_000):
    return run_and_replay(long(n), n)


@contextlib.contextmanager
def new_engine():
    logging.getLogger("durable_actors").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as store, Engine(store, CODE) as engine:
        yield engine


def refusal(action, kind, word):
    figures, message = {}, "nothing was refused"
    with cost(figures):
        try:
            action()
        except kind as error:
            message = str(error)
    measures.check(word if word in message else message, word)
    return figures


def value_size(n=64 * 2**20):
    with new_engine() as engine:
        return refusal(lambda: engine.start(waiter(os.urandom(n))), BadValue, "max_value_size")


def depth(n=100_000):
    value = []
    for _ in range(n):
        value = [value]
    with new_engine() as engine:
        return refusal(lambda: engine.start(waiter(value)), BadValue, "100")


def name(n=2**20):
    with new_engine() as engine:
        return refusal(lambda: engine.start(waiter(0), id="x" * n), BadValue, "255")


def unread_signals():
    with new_engine() as engine:
        figures, handle = {}, engine.start(waiter(0))
        with cost(figures, "fill "):
            for number in range(100_000):
                handle.send("unread", number)
        return figures | refusal(lambda: handle.send("unread"), Refused, "max_unread_signals")


def events():
    """The time is that of making a million events."""
    with new_engine() as engine:
        return refusal(lambda: engine.start(endless()).result(), Blocked, "max_events")


def events_in_one_step():
    with new_engine() as engine:
        return refusal(lambda: engine.start(runaway()).result(), Blocked, "max_events")


def events_in_one_gather():
    with new_engine() as engine:
        return refusal(lambda: engine.start(wide(MAX_EVENTS + 1)).result(), Blocked, "max_events")


MEASUREMENTS = [
    *("waiting 100000", "waiting 1000000"),
    *("fanout 10000", "fanout 100000", "history 10000", "history 100000"),
    *("value_size", "depth", "name", "unread_signals"),
    *("events", "events_in_one_step", "events_in_one_gather"),
]


def main():
    for measurement in MEASUREMENTS:
        command = [sys.executable, "-m", "benchmarks.one", "scale", *measurement.split()]
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        text = "; ".join(f"{unit} {number:,.3f}" for unit, number in figures.items())
        print(f"{measurement:<22}{text}", flush=True)


if __name__ == "__main__":
    main()
