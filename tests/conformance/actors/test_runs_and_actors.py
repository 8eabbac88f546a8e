"""Workflows that call actors, and async methods."""

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    Blocked,
    Context,
    Deadlock,
    Refused,
    TimedOut,
    WorkflowTerminated,
    method,
    workflow,
)
from tests.conformance.actors.ledgers import Ledger, ask, failed, held, info_once, noted, transfer
from tests.conformance.hosts import PATIENCE
from tests.waiting import waiting_on


def test_a_workflows_messages_are_taken_once_and_in_order_across_a_restart(host, ann, bob):
    @workflow
    async def clerk(ctx):
        for text in "abc":
            ctx.tell(ann.note(text))
        sums = await ctx.gather(ann.deposit(5), bob.deposit(7), ann.deposit(1))
        await ctx.receive("go")
        try:
            await ann.deposit(-99)
        except ActorFailed as error:
            sums.append(error.matches(ValueError))
        sums.append(await ann.total())
        ctx.tell(ann.note("e"), delay=0.2)
        ctx.tell(ann.note("d"))
        return sums

    handle = host.start(clerk(), Ledger)
    waiting_on(handle, "signal")
    engine = host.open(clerk, Ledger)
    engine.get(handle.id).send("go")
    assert engine.get(handle.id).result(PATIENCE) == [5, 7, 6, True, 6]
    assert noted(engine, ann, 5) == list("abcde")
    assert engine.actor(ann).info().failed == []


def test_a_workflow_tells_another_to_start(host):
    @workflow
    async def told(ctx, word: str) -> str:
        return word

    @workflow
    async def teller(ctx):
        await ctx.tell(told("one"), id=host.id("told"))
        try:
            await ctx.tell(told("other"), id=host.id("told"))
        except Exception as error:
            return type(error).__name__

    assert host.run(teller(), told) == "AlreadyExists"
    assert host.engine.get(host.id("told")).result(PATIENCE) == "one"


def test_an_async_method_holds_its_actor_across_a_restart(host, ann):
    engine = host.open(Ledger, transfer)
    engine.tell_many([ann.deposit(50), ann.pay_out(1)])
    engine.tell(ann.pay_out(20, waits=True), "k")
    engine.tell(ann.deposit(5))
    assert next(engine.actor(ann).stream("paid")) == ["sent 1"]
    with pytest.raises(TimeoutError):
        engine.ask(ann.pay_out(20), "k", timeout=0.2)

    @workflow
    async def peek(ctx):
        try:
            await ctx.call(ann.note("late"), timeout=0.1)
        except TimedOut:
            return await ann.total()

    engine = host.open(Ledger, transfer, peek)
    assert engine.start(peek()).result(PATIENCE) == ask(engine, ann.total()) == 49
    info = engine.actor(ann).info()
    assert (info.status, info.running, info.inbox) == ("running", "pay_out", 2)
    assert [each.method for each in engine.actor(ann).messages()] == ["deposit", "note"]
    with pytest.raises(Refused, match="is running 'pay_out'"):
        engine.actor(ann).delete()

    held(engine, ann).send("go")
    assert [ask(engine, ann.pay_out(20), "k"), ask(engine, ann.deposit(0))] == [29, 34]
    assert next(engine.actor(ann).stream("paid", 1)) == ["sent 1", "sent 20"]
    assert ask(engine, ann.read()) == ["late"]


def test_a_failed_async_method_drops_its_changes_and_runs_its_undos(host, bob):
    class Wallet(Ledger):
        @method
        async def share(self, ctx: Context, cents: int) -> None:
            self.balance -= cents
            ctx.set_alarm("never", self.note("never"), 0)
            await bob.deposit(cents)
            ctx.undo(bob.deposit(-cents))
            await transfer(cents)

    engine, cy = host.open(Ledger, Wallet, transfer), Wallet.at(host.id("cy"))
    with pytest.raises(ActorFailed) as caught:
        ask(engine, cy.share(2_000))
    assert caught.value.matches(PermissionError)
    engine.tell(cy.share(3_000))
    [kept] = failed(engine, cy)
    assert engine.get(kept.instance_id).info().status == "failed"
    assert [ask(engine, each) for each in (cy.total(), cy.read(), bob.total())] == [0, [], 0]
    assert engine.actor(cy).discard() == 1


@pytest.mark.parametrize("by", ["actor", "instance"])
def test_terminating_a_method_frees_its_actor(host, ann, by):
    engine = host.open(Ledger, transfer)
    engine.tell(ann.pay_out(20, waits=True), "k")
    instance = held(engine, ann)
    (instance if by == "instance" else engine.actor(ann)).terminate("enough")
    with pytest.raises(ActorFailed, match="terminated: enough") as caught:
        ask(engine, ann.pay_out(20), "k")
    assert caught.value.matches(WorkflowTerminated)
    assert ask(engine, ann.deposit(1)) == 1


def test_an_ask_that_fails_after_its_workflow_has_closed_is_kept(host, ann):
    @workflow
    async def hasty(ctx):
        ctx.call(ann.deposit(-5))

    engine = host.open(Ledger, transfer, hasty)
    engine.start(hasty()).result(PATIENCE)
    failed(engine, ann)
    engine.tell(ann.pay_out(1, waits=True))
    engine.start(hasty()).result(PATIENCE)
    held(engine, ann).send("go")
    assert [each.failure.message for each in failed(engine, ann, 2)] == ["overdrawn"] * 2


def test_a_bug_in_an_async_method_blocks_its_actor_until_it_is_fixed(host):
    def version(divisor):
        class Meter(Actor, name="Meter"):
            reading: int = 0

            @method
            async def measure(self, ctx: Context) -> int:
                await transfer(1)
                self.reading += 6 // divisor
                return self.reading

        return Meter

    meter = Actor.named("Meter").at(host.id("meter"))
    engine = host.open(version(0), transfer)
    with pytest.raises(Blocked, match="ZeroDivisionError"):
        ask(engine, meter.measure(), "k")
    assert engine.actor(meter).info().status == "blocked"
    engine = host.open(version(2), transfer)
    info_once(engine, meter, lambda info: info.status == "idle")
    assert ask(engine, meter.measure(), "k") == 3


@workflow
async def relay(ctx, id: str) -> str:
    return await Peer.at(id).chase([])


class Peer(Actor):
    calls: int = 0

    @method
    async def chase(self, ctx: Context, ids: list[str], how: str = "") -> str:
        self.calls += 1
        if not ids:
            return "reached"
        if how == "child":
            return await relay(ids[0])
        if how == "meet":
            await ctx.receive("go")
        task = ctx.call(Peer.at(ids[0]).chase(ids[1:]))
        if how == "later":
            await ctx.sleep(0.01)
        if how == "never":
            return "left"
        return await task


@pytest.mark.parametrize(
    "path, how", [("a", ""), ("a", "later"), ("bca", ""), ("a", "child")], ids=str
)
def test_a_cycle_of_waits_is_an_error(host, path, how):
    engine, first = host.open(Peer, relay), Peer.at(host.id("a"))
    with pytest.raises(ActorFailed, match=f"deadlock: .*Peer.chase of '{first.id}'") as caught:
        ask(engine, first.chase([host.id(name) for name in path], how))
    assert caught.value.matches(Deadlock)
    assert ask(engine, first.chase([first.id], "never")) == "left"
    assert ask(engine, first.chase([])) == "reached"
    assert engine.actor(first).info().state == {"calls": 3}


def test_of_two_methods_that_call_each_other_one_fails(host):
    engine = host.open(Peer, relay)
    peers = [Peer.at(host.id(name)) for name in "ab"]
    for one, other in (peers, peers[::-1]):
        engine.tell(one.chase([other.id], "meet"), "k")
    for instance in [held(engine, peer) for peer in peers]:
        instance.send("go")
    endings = []
    for peer in peers:
        try:
            endings.append(ask(engine, peer.chase([]), "k"))
        except ActorFailed as error:
            endings.append(error.failure.type)
    assert sorted(endings) == ["Deadlock", "reached"]
