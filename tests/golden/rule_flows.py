"""Workflows whose histories would replay otherwise under today's rules.

`format-1-rules.tar.xz` holds the store that this file wrote, as a program, under release 37a31e6.
"""

import asyncio
import contextlib
import sys
import time
from contextvars import ContextVar

from durable_actors import ActivityFailed, BadValue, Cancelled, Engine, activity, workflow

TENANT = ContextVar("tenant", default="nobody")
#: What a later deploy changes.
world = {"fee": 0, "is_up": False}


@activity
def echo(value):
    return value


@activity
def query():
    raise type("Error", (Exception,), {"__module__": "driver"})


@activity
def refund():
    if not world["is_up"]:
        raise ConnectionError


@workflow
async def handling(ctx):
    seen = []

    async def buy(order):
        seen.append(await echo(int(order["count"])))

    ctx.on_signal("buy", buy)
    await ctx.receive("go")
    return seen


@workflow
async def catching(ctx):
    async def lookup():
        return {}["sku"]

    try:
        await ctx.spawn(lookup())
    except KeyError:
        await echo("caught outside its branch")
    with contextlib.suppress(BadValue):
        await ctx.sleep(-1)
    with contextlib.suppress(RuntimeError), contextlib.closing(asyncio.sleep(0)) as nothing:
        asyncio.run(nothing)
    try:
        await query()
    except ActivityFailed as error:
        await echo(error.matches(type("Error", (Exception,), {"__module__": "shop"})))
    return await ctx.receive("go")


@workflow
async def sharing(ctx):
    async def enter():
        TENANT.set("branch")

    await ctx.spawn(enter())
    await echo(TENANT.get())
    await ctx.receive("go")
    return TENANT.get()


@workflow
async def grouping(ctx):
    async def wait():
        try:
            await ctx.receive("never")
        except* Cancelled:
            raise

    task = ctx.spawn(wait())
    await echo("started")
    task.cancel()
    try:
        await task
    except BaseException as error:
        await echo(type(error).__name__)
    return await ctx.receive("go")


@workflow
async def account(ctx):
    cents = []
    ctx.on_update("add", lambda amount: cents.append(amount - world["fee"]) or sum(cents))
    await ctx.receive("go")
    return sum(cents)


@workflow
async def undoing(ctx):
    ctx.undo(refund())
    raise KeyError("sold out")


OPEN = [handling, catching, sharing, grouping, account]
CODE = [echo, query, refund, undoing, *OPEN]

if __name__ == "__main__":
    with Engine(sys.argv[1], CODE) as engine:
        engine.start_many({flow.name: flow() for flow in (*OPEN, undoing)})
        for order in ({}, {"count": "many"}, {"count": 2}):
            engine.get("handling").send("buy", order)
        engine.get("account").update("add", 100)
        time.sleep(1)
