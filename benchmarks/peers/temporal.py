"""Temporal's dev server, which runs on SQLite and is not how Temporal is deployed.

Tuned in its favour: local activities, no sandbox, eager starts, SQLite in WAL mode, and no cap of
20 polls a second on the server's transfer queue.
"""

import asyncio
import contextlib
import itertools
from datetime import timedelta

import uvloop
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.peers import servers, workloads

SETTINGS = [
    *("--headless", "--ip", "127.0.0.1", "--db-filename", "temporal.db"),
    *("--sqlite-pragma", "journal_mode=WAL", "--sqlite-pragma", "synchronous=FULL"),
    *("--dynamic-config-value", "frontend.enableServerVersionCheck=false"),
    *("--dynamic-config-value", "history.transferProcessorMaxPollRPS=10000"),
]
TIMEOUT = timedelta(seconds=60)


@activity.defn
async def add(x: int) -> int:
    return x + 1


def call_add(x):
    return workflow.execute_local_activity(add, x, start_to_close_timeout=TIMEOUT)


@workflow.defn(name="sequence")
class Sequence:
    @workflow.run
    async def run(self, x: int, steps: int) -> int:
        for _ in range(steps):
            x = await call_add(x)
        return x


@workflow.defn(name="fan")
class Fan:
    @workflow.run
    async def run(self, x: int, width: int) -> int:
        return sum(await asyncio.gather(*(call_add(x + i) for i in range(width))))


@contextlib.asynccontextmanager
async def peer(folder, has_orders):
    flows, activities, options = [Sequence, Fan], [add], {}
    if has_orders:
        from benchmarks.peers.temporal_orders import CLIENT, Orders, step

        flows, activities, options = [*flows, Orders], [add, step], CLIENT
    (port,) = servers.free_ports(1)
    command = ["temporal", "server", "start-dev", "--port", str(port), *SETTINGS]
    with servers.server(command, folder, TEMPORAL_VERSION_CHECK_DISABLED="1"):
        client = await servers.until_ready(lambda: Client.connect(f"127.0.0.1:{port}", **options))
        ids = itertools.count()

        def run(name, x, n):
            return client.execute_workflow(
                name,
                args=[x, n],
                id=f"w{next(ids)}",
                task_queue="bench",
                request_eager_start=True,
                result_type=type(x),
            )

        async with Worker(
            client,
            task_queue="bench",
            workflows=flows,
            activities=activities,
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            yield run


chain, chain_model, latency, fanout, long, footprint = workloads.on(peer, uvloop.run)
