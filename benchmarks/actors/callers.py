"""The workloads on a counter, for any subject. `await add(id)` adds one, and gives the new count.

Each caller waits for one answer before it asks again.
"""

import asyncio
import time

from benchmarks import measures

#: How many ids `asks` calls at once, and how many callers share the one of `hot_actor`.
IDS, CALLERS = 500, 64


async def _rate(add, ids, calls):
    """There is a caller for each of the `ids`, which need not differ."""
    answers = {id: [] for id in ids}

    async def caller(id):
        for _ in range(calls):
            answers[id].append(await add(id))

    began = time.perf_counter()
    await asyncio.gather(*map(caller, ids))
    took = time.perf_counter() - began
    for id, counts in answers.items():
        measures.check(sorted(counts), list(range(1, calls * ids.count(id) + 1)))
    return {"calls/s": len(ids) * calls / took}


async def warm_up(add):
    await _rate(add, [f"warm-{number}" for number in range(20)], 3)


async def asks(add, calls):
    return await _rate(add, [f"counter-{number}" for number in range(IDS)], calls)


async def hot_actor(add, calls):
    return await _rate(add, ["hot"] * CALLERS, calls)


async def lone_ask(add, calls):
    seconds = []
    for count in range(1, calls + 1):
        began = time.perf_counter()
        answer = await add("lone")
        seconds.append(time.perf_counter() - began)
        measures.check(answer, count)
    return measures.percentiles(seconds)
