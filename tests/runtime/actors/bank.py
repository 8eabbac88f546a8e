"""The actors that these tests share. An async method that holds one waits for the signal "go"."""

from durable_actors import Actor, Context, Table, activity, current_activity, method
from tests.waiting import until, waiting_on


class Bank:
    def __init__(self):
        self.is_up = True
        self.transfers = {}
        self.attempts = []

    @activity
    def transfer(self, account: str, cents: int) -> str:
        self.attempts.append((account, cents, current_activity().key))
        if not self.is_up and cents > 1:
            raise ConnectionError("the bank is down")
        self.transfers[current_activity().key] = cents
        return f"sent {cents}"


class Account(Actor):
    balance: int = 0
    log: list[str] = []  # noqa: RUF012
    payouts: Table[int, str]

    @method
    def deposit(self, ctx: Context, cents: int) -> int:
        self.balance += cents
        if self.balance < 0:
            raise ValueError("overdrawn")
        return self.balance

    @method
    def note(self, ctx: Context, text: str) -> None:
        self.log.append(text)

    @method
    async def pay_out(self, ctx: Context, cents: int, waits: bool = False) -> int:
        self.balance -= cents
        self.payouts[len(self.payouts)] = await Bank.transfer(self.id, cents)
        if waits:
            await ctx.receive("go")
        return self.balance

    @method
    async def hold(self, ctx: Context) -> None:
        await ctx.receive("go")

    @method(readonly=True)
    def total(self, ctx: Context) -> int:
        return self.balance

    def helper(self):
        return self.balance


ann, bob, cat = map(Account.at, ("ann", "bob", "cat"))


def state(engine, actor=ann):
    return engine.actor(actor).info().state


def held(engine, actor=ann):
    """The instance of its running method, once that waits for "go"."""
    handle = engine.get(until(lambda: engine.actor(actor).info().instance_id))
    waiting_on(handle, "signal", "go")
    return handle


def failed(engine, actor=ann, count=1):
    until(lambda: engine.actor(actor).info().failed_count == count)
    return engine.actor(actor).info().failed
