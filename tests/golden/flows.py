"""The code of the golden stores. Their histories must replay, so only add to it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal

from durable_actors import Context, Retry, activity, current_activity, workflow

DAY = 24 * 3600
VALUES = (
    [None, True, 2**80, 1.5, "å", b"\0"],
    {(1, 2): frozenset({3})},
    datetime(2020, 1, 2, 3, 4, tzinfo=UTC),
    Decimal("1.10"),
)


@dataclass
class Order:
    item: str
    count: int


class Outside:
    """What activities reach. It is down while the store is written."""

    def __init__(self, is_up):
        self.is_up = is_up
        self.undone = []

    @activity
    def double(self, number: int) -> int:
        return 2 * number

    @activity(retry=Retry(attempts=None, first_delay=DAY, jitter=0))
    def download(self) -> tuple[int, int, bool]:
        attempt = current_activity()
        if not self.is_up:
            attempt.heartbeat((512, attempt.key))
            raise ConnectionError("the link is down")
        offset, key = attempt.checkpoint
        return attempt.attempt, offset, key == attempt.key

    @activity
    def charge(self) -> str:
        if not self.is_up:
            raise ConnectionError("the bank is down")
        return "charged"

    @activity
    def release(self, name: str) -> None:
        self.undone.append(name)


class Remote:
    """No worker offers this while the store is written."""

    @activity
    def fetch(self, order: Order) -> Order:
        return Order(order.item, order.count + 1)


@workflow
async def fetching(ctx: Context, order: Order) -> Order:
    return await Remote.fetch(Order(order.item, await Outside.double(order.count)))


@workflow
async def downloading(ctx: Context) -> tuple[int, int, bool]:
    return await Outside.download()


@workflow
async def sleeping(ctx: Context, by_wall: bool) -> int:
    began = ctx.now()
    await (ctx.sleep_until(began + timedelta(days=2)) if by_wall else ctx.sleep(2 * DAY))
    return round((ctx.now() - began) / timedelta(days=1))


@workflow
async def listening(ctx: Context) -> list[str]:
    ctx.set_progress({"heard": 0})
    ctx.publish("news", "one")
    # Replay compares arguments, so this pins the numbers that a run draws.
    await Outside.double(ctx.random.randrange(10**9) + ctx.uuid().int + await ctx.record(lambda: 7))
    heard = [await ctx.receive("go", timeout=30 * DAY), await ctx.receive("early")]
    ctx.publish("news", "two")
    return heard


@workflow
async def counting(ctx: Context) -> int:
    total, gate = 0, []

    async def add(amount: int, waits: bool) -> int:
        nonlocal total
        if waits:
            await ctx.wait_until(lambda: gate)
        total += amount
        return total

    ctx.on_signal("go", gate.append)
    ctx.on_update("add", add)
    ctx.on_query("total", lambda: total)
    await ctx.wait_until(lambda: total >= 10)
    return total


@workflow
async def waiting(ctx: Context) -> str:
    return await ctx.receive("go")


@workflow
async def parent(ctx: Context) -> str:
    return await ctx.call(waiting(), id="child")


@workflow
async def relaying(ctx: Context) -> None:
    await ctx.send("signal", "early", "relayed")
    await ctx.race(ctx.receive("go"), ctx.sleep(30 * DAY))


@workflow(cleanup_timeout=30 * DAY)
async def tidying(ctx: Context) -> None:
    try:
        await ctx.receive("never")
    finally:
        await ctx.receive("go")
        await Outside.release("tidied")


@workflow
async def booking(ctx: Context) -> None:
    ctx.undo(Outside.release("seat"))
    ctx.undo(Remote.fetch(Order("refund", 1)))
    ctx.undo(Outside.release("before the store was closed"))
    raise ValueError("sold out")


@workflow
async def continuing(ctx: Context, left: int) -> str:
    if left:
        ctx.continue_as_new(continuing(left - 1))
    return await ctx.receive("go")


@workflow
async def billing(ctx: Context) -> str:
    return f"{await Outside.charge()} {await ctx.receive('go')}"


@workflow(retry=Retry(attempts=2, first_delay=DAY))
async def rerunning(ctx: Context) -> str:
    return await Outside.charge()


@workflow
async def patching(ctx: Context) -> bool:
    is_patched = ctx.patched("doubles")
    if is_patched:
        await Outside.double(1)
    await ctx.receive("go")
    return is_patched


@workflow(name="patching")
async def unpatched(ctx: Context) -> bool:
    await ctx.receive("go")
    return False


@workflow
async def drifting(ctx: Context) -> str:
    with suppress(TimeoutError):
        await ctx.receive("never", timeout=0)
    return await ctx.receive("go")


@workflow(name="drifting")
async def drifted(ctx: Context) -> None:
    await ctx.sleep(1)


@workflow(version=2)
def echo(ctx: Context, value: object) -> object:
    return value


#: Those that every engine has. The others come in pairs that share a name.
WORKFLOWS = [
    *(fetching, downloading, sleeping, listening, counting, waiting, parent, relaying),
    *(tidying, booking, continuing, billing, rerunning, echo),
]
