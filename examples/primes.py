"""A CPU-bound job that gets faster with every worker process.

    durable-actors worker examples/primes.py --processes 4 --threads 1 &
    durable-actors run examples/primes.py count_primes 5000000

The engine runs no activities here, so the job waits until there is a worker. Kill a worker
process part-way: its range goes to another, and the count is still right.
"""

from math import isqrt

from durable_actors import Context, activity, workflow

# Threads share one interpreter lock, so this work would only slow the engine down.
settings = {"threads": 0}


@activity
def count_between(low: int, high: int) -> int:
    return sum(all(n % d for d in range(2, isqrt(n) + 1)) for n in range(max(low, 2), high))


@workflow
async def count_primes(ctx: Context, below: int, step: int = 50_000) -> int:
    ranges = (count_between(low, min(low + step, below)) for low in range(0, below, step))
    return sum(await ctx.gather(*ranges))
