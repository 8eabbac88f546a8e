"""The code of the golden stores with actors. Their histories must replay, so only add to it."""

from random import Random

from durable_actors import Actor, Context, Table, method, workflow
from tests.golden.flows import DAY, Order, Outside

MAX_SIZE = 32 * 1024 * 1024
#: It is stored in pieces, and compresses well enough for the archive.
LARGE = Random(0).randbytes(500) * 4_000


class Account(Actor, version=2, idle_ttl=365 * DAY):
    balance: int = 0
    last: Order | None = None
    orders: Table[tuple[str, int], Order]

    @method
    def deposit(self, ctx: Context, cents: int) -> int:
        self.balance += cents
        if self.balance < 0:
            raise ValueError("overdrawn")
        ctx.publish("balances", self.balance)
        return self.balance

    @method
    def order(self, ctx: Context, order: Order) -> None:
        self.last = self.orders[order.item, order.count] = order
        ctx.set_alarm("interest", self.deposit(1), DAY)

    @method
    async def pay(self, ctx: Context, cents: int) -> str:
        self.balance -= cents
        # Replay compares arguments, so this pins what the run reads and draws.
        await Outside.double(len(self.orders) + self.balance + ctx.uuid().int)
        await ctx.receive("go")
        return await Outside.charge()

    @method
    async def bill(self, ctx: Context) -> None:
        await Outside.charge()
        self.balance -= 1


@workflow
async def sweep(ctx: Context, source: str, target: str) -> int:
    one, other = Account.at(source), Account.at(target)
    async with ctx.lock(one, other):
        cents = await one.deposit(0)
        await ctx.receive("go")
        await ctx.atomic(one.deposit(-cents), other.deposit(cents))
    return cents


@workflow
async def tally(ctx: Context, total: int) -> int:
    await ctx.receive("go")
    while part := await ctx.receive("part"):
        await Outside.double(ctx.uuid().int)
        total += len(part)
        if total == 3:
            ctx.continue_as_new(tally(total))
    return total


CODE = [Account, sweep, tally]
