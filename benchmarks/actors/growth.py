"""What a call costs once there are very many messages, rows or actors behind it. Linux only.

Each measurement has a small store and a large one, which take turns, so that a drift in the
machine's speed falls on both alike. A cost is the CPU time of the whole process, folds included.
"""

import asyncio
import contextlib
import random
import tempfile
import time
from collections import Counter as Tally

from benchmarks import measures
from benchmarks.actors.callers import CALLERS, IDS
from benchmarks.actors.counter import Counter
from durable_actors import Actor, AsyncEngine, Context, Table, method

BATCH = 1_000
TURNS = 10


class Ledger(Actor):
    rows: Table[int, int]

    @method
    def extend(self, ctx: Context, count: int) -> int:
        self.rows.update(dict.fromkeys(range(len(self.rows), len(self.rows) + count), 0))
        return len(self.rows)

    @method
    def add(self, ctx: Context, key: int) -> int:
        self.rows[key] += 1
        return self.rows[key]


@contextlib.asynccontextmanager
async def new_engine():
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncEngine(folder, [Counter, Ledger]) as engine:
            yield engine


def batches(count):
    return (range(first, min(first + BATCH, count)) for first in range(0, count, BATCH))


class Load:
    """Calls that each add one to something, which is one of `span` and is picked at random."""

    def __init__(self, engine, call, span, start=0):
        self._engine, self._call, self._span, self._start = engine, call, span, start
        self._chance = random.Random(0)
        #: By key. This has a fixed size, so as not to count as the engine's growth.
        self._added = bytearray(span) if span > 10 * IDS else Tally()
        self.calls = self.seconds = self.cpu = 0

    async def run(self, width, calls):
        async def caller():
            for _ in range(calls):
                self._added[key := self._chance.randrange(self._span)] += 1
                expected = self._start + self._added[key]
                measures.check(await self._engine.ask(self._call(key)), expected)

        began, cpu = time.perf_counter(), time.process_time()
        await asyncio.gather(*(caller() for _ in range(width)))
        self.seconds += time.perf_counter() - began
        self.cpu += time.process_time() - cpu
        self.calls += width * calls

    @property
    def cost(self):
        return self.cpu / self.calls * 1e6


async def in_turns(small, large, width, size):
    """Each gets a call for every five of the size, which at a million takes in several folds."""
    for _ in range(TURNS):
        for load in (small, large):
            await load.run(width, max(size // (5 * TURNS * width), 1))
    return {"small CPU µs/call": small.cost, "large CPU µs/call": large.cost}


async def _old_actor(messages):
    def add(key=0):
        return Counter.at("it").add(1)

    async with new_engine() as young, new_engine() as old:
        for batch in batches(messages):
            await old.tell_many([add() for _ in batch])
        return await in_turns(Load(young, add, 1), Load(old, add, 1, messages), CALLERS, messages)


async def _large_table(rows):
    ledger = Ledger.at("it")
    async with new_engine() as small, new_engine() as large:
        await small.ask(ledger.extend(10))
        for batch in batches(rows):
            measures.check(await large.ask(ledger.extend(len(batch))), batch.stop)
        loads = Load(small, ledger.add, 10), Load(large, ledger.add, rows)
        return await in_turns(*loads, CALLERS, rows)


async def _many_actors(actors):
    def add(key, amount=1):
        return Counter.at(f"counter-{key}").add(amount)

    async with new_engine() as few, new_engine() as many:
        with measures.anonymous_peak() as peak:
            for batch in batches(actors):
                await many.tell_many(map(add, batch))
                # This waits until the last has been handled, so no backlog is left to be timed.
                measures.check(await many.ask(add(batch[-1], 0)), 1)
            cached, scattered = Load(few, add, IDS), Load(many, add, actors, 1)
            costs = await in_turns(cached, scattered, IDS, actors)
        measures.check((await many.status()).actors["Counter"].count, actors)
    return costs | {
        "cached calls/s": cached.calls / cached.seconds,
        "random calls/s": scattered.calls / scattered.seconds,
        "peak anonymous MB": peak(),
        "peak MB": measures.peak_megabytes(),
    }


def old_actor(messages=1_000_000):
    return asyncio.run(_old_actor(messages))


def large_table(rows=1_000_000):
    return asyncio.run(_large_table(rows))


def many_actors(actors=1_000_000):
    return asyncio.run(_many_actors(actors))
