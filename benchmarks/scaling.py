"""The workloads whose activities run in worker processes. This module is also the workers' APP."""

import contextlib
import subprocess
import sys
import tempfile
import time

from benchmarks import measures
from benchmarks.engine import add, run_chains, sequence, timed
from durable_actors import Context, Engine, activity, workflow


@activity
def burn(x: int) -> int:
    return x + 1 + 0 * sum(n * n for n in range(400_000))


@activity
def doze(x: int) -> int:
    time.sleep(0.05)
    return x + 1


@workflow
async def spread(ctx: Context, name: str, width: int) -> int:
    return sum(await ctx.gather(*(activity.named(name)(i) for i in range(width))))


code = [add, burn, doze, sequence, spread]


@contextlib.contextmanager
def engine_with_workers(count, threads):
    with tempfile.TemporaryDirectory() as folder, Engine(folder, code, threads=0) as engine:
        command = [sys.executable, "-m", "durable_actors", "worker", __name__, "--store", folder]
        command += ["--processes", str(count), "--threads", str(threads)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as supervisor:
            try:
                while sum(bool(worker.activities) for worker in engine.workers()) < count:
                    measures.check(supervisor.poll(), None)
                    time.sleep(0.05)
                yield engine
            finally:
                supervisor.terminate()


def rate(name, workers, threads, width):
    with engine_with_workers(workers, threads) as engine:
        return width / timed(engine, spread(name, width), width * (width + 1) // 2)


def cpu(n=100):
    return {"2 workers/1": rate("burn", 2, 16, n) / rate("burn", 1, 16, n)}


def waiting(n=160):
    return {"16 workers/1": rate("doze", 16, 4, 16 * n) / rate("doze", 1, 4, n)}


def chain(n=1000):
    with engine_with_workers(1, 16) as engine:
        for handle in engine.start_many([sequence(i, 3) for i in range(20)]):
            handle.result()
        return {"activities/s": n * 10 / run_chains(engine, sequence, n)}
