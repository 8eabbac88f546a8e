"""Workflows with something of everything that the dashboard shows."""

from durable_actors import Context, Retry, Signal, activity, workflow

approved = Signal("approved", str)

HOSTILE = "../<img src=x onerror=\"document.title='run'\">/./&id=%2F#'{{7*7}} é"


@activity
def reserve(item: str) -> str:
    return item


@activity(retry=Retry(attempts=2, first_delay=3600, max_delay=3600))
def charge() -> None:
    raise ConnectionError("<b>the bank</b> does not answer")


@workflow
async def pack(ctx: Context) -> None:
    await ctx.sleep(0)


@workflow
async def order(ctx: Context) -> str:
    await reserve("pump")
    await pack()
    return await ctx.receive(approved)


@workflow
async def payment(ctx: Context) -> None:
    await charge()


@workflow
async def wide(ctx: Context, count: int) -> None:
    await ctx.gather(*(reserve(f"item-{n}-") for n in range(count)))


CODE = [reserve, charge, pack, order, payment, wide]
