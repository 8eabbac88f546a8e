"""Moves money between accounts with `atomic`, so that none is ever made, lost or under way.

`python examples/bank.py` makes a few transfers, of which one is repeated and one is refused.
"""

import tempfile

from durable_actors import Actor, ActorFailed, Context, Engine, Table, method, workflow

MONTH = 30 * 24 * 3600


class Declined(Exception):
    pass


class Account(Actor):
    cents: int = 0
    is_frozen: bool = False
    #: Each entry is a row of its own, so the millionth costs what the first did.
    statement: Table[int, tuple[int, str]]

    @method
    def deposit(self, ctx: Context, cents: int, note: str) -> int:
        self.check(cents)
        return self.book(cents, note)

    @method
    def withdraw(self, ctx: Context, cents: int, note: str) -> int:
        self.check(cents)
        if cents > self.cents:
            raise Declined(f"{self.id} has only {self.cents} cents")
        return self.book(-cents, note)

    @method
    def freeze(self, ctx: Context) -> None:
        self.is_frozen = True

    @method(readonly=True)
    def balance(self, ctx: Context) -> int:
        return self.cents

    def check(self, cents: int) -> None:
        if cents <= 0:
            raise Declined(f"an amount must be positive, not {cents}")
        if self.is_frozen:
            raise Declined(f"the account of {self.id} is frozen")

    def book(self, cents: int, note: str) -> int:
        self.cents += cents
        self.statement[len(self.statement)] = cents, note
        return self.cents


def transfer(payer: str, payee: str, cents: int):
    """The two halves of a transfer. These calls do nothing until they are given to `atomic`."""
    return (
        Account.at(payer).withdraw(cents, f"to {payee}"),
        Account.at(payee).deposit(cents, f"from {payer}"),
    )


@workflow
async def standing_order(ctx: Context, payer: str, payee: str, cents: int, months: int) -> int:
    """Returns how many payments were made. A workflow's `atomic` happens once without a key."""
    paid = 0
    for month in range(months):
        if month:
            await ctx.sleep(MONTH)
        try:
            await ctx.atomic(*transfer(payer, payee, cents))
            paid += 1
        except ActorFailed as error:
            if not error.matches(Declined):
                raise
    return paid


def main() -> None:
    with tempfile.TemporaryDirectory() as store, Engine(store, [Account, standing_order]) as engine:
        engine.ask(Account.at("ann").deposit(10_000, "cash"))

        # A client that has heard no answer sends the same key again, and the money moves once.
        for _ in range(2):
            ann, bob = engine.atomic(*transfer("ann", "bob", 2_500), key="invoice-17")
            print(f"Invoice 17 is paid: ann has {ann}, and bob has {bob}.")

        # The withdrawal succeeds and the deposit raises, so the withdrawal does not remain.
        engine.ask(Account.at("cy").freeze())
        try:
            engine.atomic(*transfer("ann", "cy", 1_000))
        except ActorFailed as error:
            print(f"Declined: {error.failure.message}.")

        engine.start(standing_order("ann", "bob", 500, months=1)).result()
        for _, (cents, note) in engine.actor(Account.at("ann")).rows("statement"):
            print(f"{cents:>+8} {note}")
        print(f"{engine.ask(Account.at('ann').balance()):>8} left")


if __name__ == "__main__":
    main()
