"""What a running handler changes after `continue_as_new` is never lost."""

from dataclasses import dataclass, field
from functools import partial

import pytest

from durable_actors import Blocked, WorkflowFailed, workflow
from tests.waiting import until, waiting_on
from tests.workflow.scene import echo


@dataclass
class Books:
    total: int = 0
    ids: object = field(default_factory=lambda: (n for n in range(9)))
    entries: list[int] = field(default_factory=list)
    is_busy: bool = False

    def sum(self):
        return self.total


def wallet_with(way):
    @workflow(name="wallet")
    async def wallet(ctx, balance: int, is_last: bool = False):
        books, entries, busy = Books(balance), [balance], 0

        async def deposit(cents):
            nonlocal balance, busy
            books.is_busy, busy = True, busy + 1
            await ctx.receive("captured")
            books.is_busy, busy = False, busy - 1
            if cents:
                balance += cents
                books.total += cents
                entries.append(cents)

        def current():
            return balance

        def roll(carry):
            ctx.continue_as_new(wallet(carry, True))

        ctx.on_signal("deposit", deposit)
        if is_last:
            return balance
        await ctx.receive("roll")
        if way == "late":
            ctx.continue_as_new(lambda: wallet(balance, True))
        elif way == "variable" and busy < 9:
            ctx.continue_as_new(wallet(balance + 0, True))
        elif way == "attribute":
            ctx.log.info("%d deposits are under way", busy)
            ctx.continue_as_new(
                wallet(books.total, True),
            )
        elif way == "earlier":
            carry = books.total
            if carry > 1_000:
                await ctx.sleep(1)
            ctx.log.info("carrying %d with %d under way", carry, busy)
            ctx.continue_as_new(wallet(carry, True))
        elif way == "copy in a function":
            recent = entries[-9:]
            ctx.continue_as_new(lambda: wallet(sum(recent), True))
        elif way == "copy beside its object":
            carry = books.total
            ctx.continue_as_new(lambda: wallet(carry, bool(books)))
        elif way == "default":
            ctx.continue_as_new(lambda carry=books.total: wallet(carry, True))
        elif way == "partial":
            ctx.continue_as_new(partial(wallet, books.total, True))
        elif way == "helper":
            roll(books.total)
        elif way == "list":
            ctx.continue_as_new(wallet(sum(each for each in entries), True))
        elif way == "closure":
            ctx.continue_as_new(wallet(current(), True))
        elif way == "temporary":
            copied = []
            for each in entries:
                copied.append(each)
            successor = wallet(sum(copied), True)
            ctx.continue_as_new(successor)
        ctx.continue_as_new(wallet(books.sum(), True))

    return wallet


WAYS = {
    "variable": "balance",
    "attribute": "books.total",
    "list": "entries",
    "closure": "current",
    "temporary": "entries",
    "earlier": "books.total",
    "copy in a function": "entries",
    "copy beside its object": "books.total",
    "default": "books.total",
    "partial": "books.total",
    "helper": "books.total",
    "method": "books.sum",
}


def roll_over_during(handle, cents):
    handle.send("deposit", cents)
    handle.send("roll")
    handle.send("deposit", 0)  # which is left to the next run
    handle.send("captured")


def test_a_function_gives_the_arguments_as_the_handlers_have_left_them(start):
    handle = start(wallet_with("late")(1))
    roll_over_during(handle, 50)
    assert handle.result() == 51


@pytest.mark.parametrize(("way", "name"), WAYS.items())
def test_a_change_that_would_be_lost_blocks_until_the_code_gives_a_function(open_engine, way, name):
    handle = open_engine(buggy := wallet_with(way)).start(buggy(1), id="a")
    roll_over_during(handle, 50)
    with pytest.raises(Blocked, match=f"a handler changed `{name}`.*lambda: wallet"):
        handle.result()
    handle = open_engine(wallet_with("late")).get("a")
    until(lambda: handle.info().status == "completed")
    assert handle.result() == 51


@pytest.mark.parametrize("way", [way for way in WAYS if way != "method"])
def test_a_handler_that_changes_only_other_things_blocks_nothing(start, way):
    handle = start(wallet_with(way)(1))
    roll_over_during(handle, 0)
    assert handle.result() == 1


@pytest.mark.parametrize("is_late", [False, True])
def test_a_handler_that_starts_during_the_cleanup_counts_too(start, is_late):
    @workflow
    async def tally(ctx, seen: list[int]):
        if seen:
            return seen[1:]
        seen.append(0)
        ctx.on_signal("add", seen.append)
        try:
            ctx.continue_as_new((lambda: tally(seen)) if is_late else tally(seen))
        finally:
            await ctx.receive("cleaned")

    handle = start(tally([]))
    handle.send("add", 5)
    handle.send("cleaned")
    if is_late:
        assert handle.result() == [5]
    else:
        with pytest.raises(Blocked, match="a handler changed `seen`"):
            handle.result()


@pytest.mark.parametrize(
    ("error", "outcome"), [(KeyError, Blocked), (ValueError, WorkflowFailed), (None, Blocked)]
)
def test_the_function_is_workflow_code_that_may_only_look(start, error, outcome):
    @workflow
    async def flow(ctx):
        handled = []

        async def handle():
            handled.append(await ctx.receive("go"))

        def successor():
            if handled and error:
                raise error
            if handled:
                ctx.call(echo(1))
            return flow()

        ctx.on_signal("work", handle)
        await ctx.receive("roll")
        ctx.continue_as_new(successor)

    handle = start(flow())
    for name in ("work", "roll", "go"):
        handle.send(name)
    with pytest.raises(outcome, match=error.__name__ if error else "cannot use"):
        handle.result()


@pytest.mark.parametrize("how", ["return", "continue"])
def test_no_other_branch_takes_a_signal_while_the_run_waits_for_a_handler(start, how):
    @workflow
    async def rollout(ctx, is_last: bool):
        async def install():
            await ctx.receive("device")
            await ctx.receive("never")

        async def audit():
            await ctx.spawn(wait_for_auditor())

        async def wait_for_auditor():
            await ctx.race(ctx.receive("audited"), ctx.sleep(3600))

        if is_last:
            return await ctx.receive("device")
        ctx.spawn(install())
        ctx.on_signal("audit", audit)
        await ctx.receive("roll")
        return None if how == "return" else ctx.continue_as_new(rollout(True))

    handle = start(rollout(False))
    for name in ("audit", "roll", "device", "audited"):
        handle.send(name, name)
    outcome = handle.result(), handle.info().unread_signals
    assert outcome == ((None, {"device": 1}) if how == "return" else ("device", {}))


@pytest.mark.parametrize("discards", [True, False])
@pytest.mark.parametrize("is_early", [True, False])
def test_the_undos_of_handlers_count_as_they_stand_at_the_end(start, discards, is_early):
    @workflow
    async def till(ctx, is_last: bool):
        async def sell():
            undo = ctx.undo(echo(1)) if is_early else None
            await ctx.receive("paid")
            undo = undo or ctx.undo(echo(1))
            if discards:
                undo.discard()

        if not is_last:
            ctx.on_signal("sell", sell)
            await ctx.receive("roll")
            ctx.continue_as_new(till(True))

    handle = start(till(False))
    for name in ("sell", "roll", "paid"):
        handle.send(name)
    if discards:
        assert handle.result() is None
    else:
        with pytest.raises(Blocked, match="undos cannot carry over"):
            handle.result()


def test_a_handler_that_continues_too_has_the_last_word(start):
    @workflow
    async def shop(ctx, price: int):
        async def reprice(new):
            await ctx.receive("approved")
            ctx.continue_as_new(shop(new))

        if price:
            return price
        ctx.on_signal("reprice", reprice)
        await ctx.receive("roll")
        ctx.continue_as_new(shop(1))

    handle = start(shop(0))
    for name in ("reprice", "roll", "approved"):
        handle.send(name, 9)
    assert handle.result() == 9


@pytest.mark.parametrize("is_own", [False, True])
def test_other_uses_of_an_object_do_not_make_all_of_it_a_source(start, is_own):
    class Shop:
        def __init__(self, day):
            self.day, self.log = day, []

        def note(self, text):
            self.log.append(text)

        async def sell(self):
            self.note(await self.ctx.receive("paid"))

        async def run(self, ctx):
            self.ctx = ctx
            ctx.on_signal("sell", self.sell)
            await ctx.receive("roll")
            self.note("rolling")
            self.roll(self.day + 1)

        def roll(self, day):
            self.ctx.continue_as_new(flow(day))

    @workflow
    async def flow(ctx, day: int):
        shop = Shop(day)
        if day or not is_own:
            return day or await shop.run(ctx)
        shop.ctx = ctx
        ctx.on_signal("sell", shop.sell)
        await ctx.receive("roll")
        shop.note("rolling")
        ctx.continue_as_new(flow(shop.day + 1))

    handle = start(flow(0))
    for name in ("sell", "roll", "paid"):
        handle.send(name)
    assert handle.result() == 1


@pytest.mark.parametrize("how", ["call", "lambda", "method"])
def test_what_was_awaited_is_no_copy_of_the_object_that_gave_it(start, how):
    class Rollout:
        def __init__(self, ctx):
            self.ctx, self.flashing = ctx, set()

        async def flash(self, device):
            self.flashing.add(device)
            await self.ctx.receive("flashed")
            self.flashing.clear()

        async def follow(self):
            return await self.ctx.receive("cursor")

        def next_run(self):
            return flow(7)

    @workflow
    async def flow(ctx, cursor: int):
        if cursor:
            return cursor
        ctx.on_signal("flash", (rollout := Rollout(ctx)).flash)
        await ctx.sleep(0)
        cursor = await rollout.follow()
        if how == "method":
            ctx.continue_as_new(rollout.next_run)
        ctx.continue_as_new(flow(cursor) if how == "call" else lambda: flow(cursor))

    handle = start(flow(0))
    waiting_on(handle, "signal")
    for name in ("flash", "cursor", "flashed"):
        handle.send(name, 7)
    assert handle.result() == 7
