"""A counter on Durable Actors: default settings, full sync, typed arguments, public API."""

import asyncio
import tempfile
import time

from benchmarks import measures
from benchmarks.actors import callers
from durable_actors import Actor, AsyncEngine, Context, Engine, method


class Counter(Actor):
    count: int = 0

    @method
    def add(self, ctx: Context, amount: int) -> int:
        self.count += amount
        return self.count


async def _measure(workload, calls):
    with tempfile.TemporaryDirectory() as folder:
        async with AsyncEngine(folder, [Counter]) as engine:

            def add(id):
                return engine.ask(Counter.at(id).add(1))

            await callers.warm_up(add)
            began = time.process_time()
            return await workload(add, calls), time.process_time() - began


def _asking(workload, calls, width):
    figures, cpu = asyncio.run(_measure(workload, calls))
    return figures | {"CPU µs/call": cpu / (calls * width) * 1e6}


def asks(calls=100):
    return _asking(callers.asks, calls, callers.IDS)


def hot_actor(calls=500):
    return _asking(callers.hot_actor, calls, callers.CALLERS)


def lone_ask(calls=1000):
    return _asking(callers.lone_ask, calls, 1)


def tell_many(rounds=10):
    """Each round is as large as `chain`: ten messages for each of 1,000 actors."""
    ids = [f"counter-{number}" for number in range(1000)]
    with tempfile.TemporaryDirectory() as folder, Engine(folder, [Counter]) as engine:
        engine.ask(Counter.at("warm").add(1))
        began, cpu = time.perf_counter(), time.process_time()
        for _ in range(rounds):
            engine.tell_many([Counter.at(id).add(1) for _ in range(10) for id in ids])
        # A tell returns once it is stored. This returns once they have all been handled.
        counts = engine.atomic(*(Counter.at(id).add(0) for id in ids))
        took, cpu = time.perf_counter() - began, time.process_time() - cpu
    measures.check(counts, [10 * rounds] * len(ids))
    return {"messages/s": sum(counts) / took, "CPU µs/message": cpu / sum(counts) * 1e6}
