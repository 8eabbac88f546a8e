"""Restate on one node. Activities are `ctx.run` steps, its cheapest durable call."""

import asyncio
import contextlib
import itertools
import logging
import signal
import tempfile
from pathlib import Path

import aiohttp
import restate
import uvloop

from benchmarks.actors import callers
from benchmarks.peers import servers, workloads

CONFIG = """
disable-telemetry = true
listen-mode = "tcp"
bind-ip = "127.0.0.1"
advertised-host = "127.0.0.1"
bind-port = {node}
[admin]
bind-address = "127.0.0.1:{admin}"
[ingress]
bind-address = "127.0.0.1:{ingress}"
"""

sequence, fan = restate.Workflow("sequence"), restate.Workflow("fan")
counter = restate.VirtualObject("counter")


async def add(x: int) -> int:
    return x + 1


@sequence.main(name="run")
async def run_sequence(ctx: restate.WorkflowContext, arguments: list) -> int:
    x, steps = arguments
    for _ in range(steps):
        x = await ctx.run_typed("add", add, x=x)
    return x


@fan.main(name="run")
async def run_fan(ctx: restate.WorkflowContext, arguments: list) -> int:
    x, width = arguments
    done = await restate.gather(*(ctx.run_typed("add", add, x=x + i) for i in range(width)))
    return sum([await future for future in done])


@counter.handler(name="add")
async def add_to_counter(ctx: restate.ObjectContext, amount: int) -> int:
    count = (await ctx.get("count") or 0) + amount
    ctx.set("count", count)
    return count


def orders_workflow():
    """The SDK reads and writes pydantic models by their annotations."""
    from benchmarks.orders import Order, advanced

    async def step(order: Order) -> Order:
        return advanced(order)

    orders = restate.Workflow("orders")

    @orders.main(name="run")
    async def run_orders(ctx: restate.WorkflowContext, order: Order) -> Order:
        for _ in range(int(ctx.key().partition("-")[2])):
            order = await ctx.run_typed("step", step, order=order)
        return order

    return orders


@contextlib.asynccontextmanager
async def service(port, has_orders):
    logging.disable(logging.INFO)  # An access log would slow it down.
    app = restate.app([sequence, fan, counter, *([orders_workflow()] if has_orders else [])])
    serving = asyncio.create_task(restate.serve(app, host="127.0.0.1", port=port))
    yield
    signal.raise_signal(signal.SIGTERM)  # This is how `restate.serve` is told to return.
    await asyncio.wait([serving], timeout=3)


@contextlib.asynccontextmanager
async def peer(folder, has_orders):
    node, admin, ingress, port = servers.free_ports(4)
    Path(folder, "restate.toml").write_text(CONFIG.format(node=node, admin=admin, ingress=ingress))
    command, ids = ["restate-server", "-c", "restate.toml"], itertools.count()
    connector = aiohttp.TCPConnector(limit=0)
    async with (
        service(port, has_orders),
        aiohttp.ClientSession(connector=connector, raise_for_status=True) as http,
    ):

        async def post(port, path, body):
            async with http.post(f"http://127.0.0.1:{port}/{path}", json=body) as reply:
                return await reply.json()

        async def run_orders(order, n):
            url = f"http://127.0.0.1:{ingress}/orders/w{next(ids)}-{n}/run"
            headers = {"content-type": "application/json"}
            async with http.post(url, data=order.model_dump_json(), headers=headers) as reply:
                return order.model_validate_json(await reply.read())

        def run(workflow, x, n):
            if workflow == "orders":
                return run_orders(x, n)
            if workflow == "counter":
                return post(ingress, f"counter/{x}/add", n)
            return post(ingress, f"{workflow}/w{next(ids)}/run", [x, n])

        with servers.server(command, folder, AWS_EC2_METADATA_DISABLED="true"):
            deployment = {"uri": f"http://127.0.0.1:{port}"}
            await servers.until_ready(lambda: post(admin, "deployments", deployment))
            await servers.until_ready(lambda: run("sequence", 0, 0))
            yield run


chain, chain_model, latency, fanout, long, footprint = workloads.on(peer, uvloop.run)


async def _on_counter(workload, calls):
    with tempfile.TemporaryDirectory() as folder:
        async with peer(folder, has_orders=False) as run:

            def add(id):
                return run("counter", id, 1)

            await callers.warm_up(add)
            return await workload(add, calls)


def asks(calls=20):
    return uvloop.run(_on_counter(callers.asks, calls))


def hot_actor(calls=30):
    return uvloop.run(_on_counter(callers.hot_actor, calls))


def lone_ask(calls=1000):
    return uvloop.run(_on_counter(callers.lone_ask, calls))
