"""The actors that these scenarios share. An async method that holds one waits for "go"."""

from durable_actors import Actor, Context, NotFound, Table, activity, method
from tests.conformance.hosts import PATIENCE
from tests.waiting import until


@activity
def transfer(cents: int) -> str:
    if cents > 1_000:
        raise PermissionError("over the bank's limit")
    return f"sent {cents}"


class Ledger(Actor):
    balance: int = 0
    notes: list[str] = []  # noqa: RUF012
    payouts: Table[int, str]

    @method
    def deposit(self, ctx: Context, cents: int) -> int:
        self.balance += cents
        if self.balance < 0:
            raise ValueError("overdrawn")
        return self.balance

    @method
    def note(self, ctx: Context, text: str) -> None:
        self.notes.append(text)

    @method
    def remind(self, ctx: Context, name: str, text: str | None, delay: float = 0) -> None:
        if text is None:
            ctx.clear_alarm(name)
        else:
            ctx.set_alarm(name, self.note(text), delay)

    @method
    def spread(self, ctx: Context, other: str, texts: list[str], fails: bool = False) -> None:
        self.notes.append("spread")
        self.payouts[len(self.payouts)] = other
        ctx.publish("news", other)
        ctx.set_alarm("again", self.note("again"), 3600)
        for text in texts:
            ctx.tell(Ledger.at(other).note(text))
        if fails:
            raise KeyError("a bug")

    @method
    def close(self, ctx: Context) -> None:
        ctx.delete_actor()

    @method
    async def pay_out(self, ctx: Context, cents: int, waits: bool = False) -> int:
        self.balance -= cents
        self.payouts[len(self.payouts)] = await transfer(cents)
        if waits:
            await ctx.receive("go")
        ctx.publish("paid", list(self.payouts.values()))
        return self.balance

    @method(readonly=True)
    def total(self, ctx: Context) -> int:
        return self.balance

    @method(readonly=True)
    def read(self, ctx: Context) -> list[str]:
        return self.notes


def ask(engine, call, key=None):
    return engine.ask(call, key, PATIENCE)


def info_once(engine, actor, condition):
    def find():
        try:
            info = engine.actor(actor).info()
        except NotFound:
            return None
        return info if condition(info) else None

    return until(find, PATIENCE)


def held(engine, actor):
    """The instance of its running method."""
    instance_id = info_once(engine, actor, lambda info: info.running).instance_id

    def find():
        try:
            return engine.get(instance_id)
        except NotFound:
            return None

    return until(find)


def failed(engine, actor, count=1):
    return info_once(engine, actor, lambda info: info.failed_count == count).failed


def noted(engine, actor, count):
    return until(lambda: len(notes := ask(engine, actor.read())) >= count and notes, PATIENCE)
