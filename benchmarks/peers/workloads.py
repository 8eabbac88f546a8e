"""The workloads of `benchmarks.engine`, for any peer.

A peer is an async context manager that takes an empty folder and gives `run`. Each activity adds
one. `await run("sequence", x, n)` is a workflow of n activities in a row, starting from x, and
`await run("fan", x, n)` is one that sums n parallel activities on x, x + 1 and so on.
With `has_orders`, `await run("orders", order, n)` is a sequence on pydantic models. Only then is
pydantic imported, which would otherwise count in `footprint`.
"""

import asyncio
import tempfile
import time

from benchmarks import measures


async def timed(run, workflow, x, n):
    began = time.perf_counter()
    result = await run(workflow, x, n)
    took = time.perf_counter() - began
    measures.check(result, x + n if workflow == "sequence" else n * x + n * (n + 1) // 2)
    return took


async def chain(run, n=1000):
    written, began = measures.with_descendants(measures.bytes_written), time.perf_counter()
    await asyncio.gather(*(timed(run, "sequence", i, 10) for i in range(n)))
    took = time.perf_counter() - began
    await asyncio.sleep(1)  # A server goes on writing after it has answered.
    written = measures.with_descendants(measures.bytes_written) - written
    return {"activities/s": n * 10 / took, "bytes/activity": written / (n * 10)}


async def chain_model(run, n=1000):
    from benchmarks.orders import order

    await asyncio.gather(*(run("orders", order(i), 3) for i in range(20)))
    given, began = [order(i) for i in range(n)], time.perf_counter()
    results = await asyncio.gather(*(run("orders", each, 10) for each in given))
    took = time.perf_counter() - began
    measures.check(results, [order(i + 10) for i in range(n)])
    return {"activities/s": n * 10 / took}


async def latency(run, n=200):
    return measures.percentiles([await timed(run, "sequence", i, 3) for i in range(n)])


async def fanout(run, n=1000):
    return {"s": await timed(run, "fan", 0, n)}


async def long(run, n=2000):
    return {"s": await timed(run, "sequence", 0, n)}


async def footprint(run):
    await timed(run, "sequence", 0, 3)
    age = measures.process_age()
    await asyncio.sleep(1)
    return {"start s": age, "idle MB": measures.with_descendants(measures.resident_megabytes)}


def on(peer, run_loop=asyncio.run):
    """The workloads, as `benchmarks.one` calls them."""

    async def measure(workload, size):
        with tempfile.TemporaryDirectory() as folder:
            async with peer(folder, has_orders=workload is chain_model) as run:
                if workload is not footprint:
                    await asyncio.gather(*(timed(run, "sequence", i, 3) for i in range(20)))
                return await workload(run, *size)

    def bind(workload):
        return lambda *size: run_loop(measure(workload, size))

    return map(bind, (chain, chain_model, latency, fanout, long, footprint))
