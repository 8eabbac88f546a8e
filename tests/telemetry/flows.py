import asyncio
from contextvars import ContextVar

from durable_actors import Retry, activity, current_activity, workflow

tenant = ContextVar("tenant", default="")


@activity
def plain() -> str:
    return tenant.get()


@activity
async def awaited() -> str:
    await asyncio.sleep(0)
    return tenant.get()


@activity
def wrapped():
    return awaited.fn()


@activity(retry=Retry(attempts=2, first_delay=0.001))
def flaky() -> None:
    if current_activity().attempt == 1:
        raise ValueError("not yet")


@workflow
async def each_kind(ctx):
    return [await plain(), await awaited(), await wrapped()]


@workflow
async def child(ctx):
    return await plain()


@workflow
async def parent(ctx):
    await flaky()
    await ctx.receive("go")
    return await child()


@workflow
async def continues(ctx, again: bool):
    if again:
        ctx.continue_as_new(continues(False))
    return await child()


@workflow(retry=Retry(attempts=2, first_delay=0.001))
async def fails(ctx):
    raise ValueError(await plain())


ACTIVITIES = [plain, awaited, wrapped, flaky]
CODE = [*ACTIVITIES, each_kind, child, parent, continues, fails]
