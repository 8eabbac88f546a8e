import asyncio
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    BadValue,
    Blocked,
    Context,
    NotFound,
    Table,
    method,
    workflow,
)
from tests.conformance.actors.ledgers import Ledger, ask, failed, info_once, noted
from tests.conformance.hosts import PATIENCE
from tests.waiting import until


def test_state_and_keys_outlast_a_restart_and_a_deletion(host, ann):
    engine = host.open(Ledger)
    assert ask(engine, ann.total()) == 0
    with pytest.raises(NotFound, match="there is no actor Ledger"):
        engine.actor(ann).info()
    assert ask(engine, ann.deposit(5), "a") == 5
    with pytest.raises(ActorFailed, match="overdrawn"):
        ask(engine, ann.deposit(-9), "b")
    engine.tell(ann.deposit(10), "c")

    engine = host.open(Ledger)
    engine.tell(ann.deposit(10), "c")
    assert ask(engine, ann.deposit(1), "a") == 5
    with pytest.raises(ActorFailed) as caught:
        ask(engine, ann.deposit(-9), "b")
    assert caught.value.matches(ValueError)
    assert [ask(engine, ann.deposit(0)), ask(engine, ann.total())] == [15, 15]
    assert engine.actor(ann).info().failed == []

    ask(engine, ann.close())
    assert [ask(engine, ann.deposit(1), "c"), ask(engine, ann.total())] == [15, 0]


def test_a_methods_effects_commit_together_or_not_at_all(host, ann, bob):
    engine = host.open(Ledger)
    with pytest.raises(ActorFailed, match="a bug"):
        ask(engine, ann.spread("nobody", ["lost"], fails=True))
    with pytest.raises(ActorFailed, match="a bug"):
        ask(engine, ann.spread(bob.id, ["lost"], fails=True))
    with pytest.raises(NotFound):
        engine.actor(ann).info()

    ask(engine, ann.spread(bob.id, ["a", "b"]))
    ask(engine, ann.spread(bob.id, ["c"]))
    assert noted(engine, bob, 3) == ["a", "b", "c"]
    handle = engine.actor(ann)
    info = handle.info()
    assert (info.state["notes"], info.rows) == (["spread"] * 2, {"payouts": 2})
    assert [*info.alarms] == [each.alarm for each in handle.messages("delayed")] == ["again"]
    assert list(handle.rows("payouts", 1)) == [(1, bob.id)]
    assert next(handle.stream("news")) == bob.id

    handle.delete()
    with pytest.raises(NotFound):
        handle.info()


def test_messages_are_taken_one_at_a_time_and_a_senders_in_order(host, ann, bob):
    engine = host.open(Ledger)
    with ThreadPoolExecutor(12) as pool:
        assert sorted(pool.map(lambda _: ask(engine, ann.deposit(1)), range(12))) == [*range(1, 13)]
    for text in "abc":
        with contextlib.suppress(TimeoutError):
            engine.ask(ann.note(text), timeout=0)
    engine.tell_many([ann.note("d"), bob.note("x"), ann.note("e")])
    assert [noted(engine, ann, 5), noted(engine, bob, 1)] == [list("abcde"), ["x"]]


def test_alarms_and_delays_fire_once_across_a_restart(host, ann):
    engine = host.open(Ledger)
    ask(engine, ann.remind("one", "replaced", 3600))
    ask(engine, ann.remind("two", "cleared", 3600))
    engine.tell(ann.note("much later"), delay=3600)
    engine.tell(ann.note("delayed"), "k", delay=0.1)
    engine.tell(ann.note("delayed"), "k", delay=0.1)
    engine.tell_many([ann.remind("two", None), ann.remind("one", "rang", 0.5)])

    engine = host.open(Ledger)
    assert sorted(noted(engine, ann, 2)) == ["delayed", "rang"]
    info = engine.actor(ann).info()
    assert (info.alarms, info.delayed, info.inbox, len(info.state["notes"])) == ({}, 1, 0, 2)


def test_a_failed_tell_is_kept_until_it_is_redriven_or_discarded(host, ann):
    engine = host.open(Ledger)
    engine.tell_many([ann.deposit(-5), ann.deposit(-50), ann.deposit(9)])
    failed(engine, ann, 2)

    handle = host.open(Ledger).actor(ann)
    first, second = handle.info().failed
    assert (first.failure.message, second.arguments) == ("overdrawn", ([-50], {}))
    assert handle.redrive(first.number) == 1
    assert ask(host.engine, ann.deposit(0)) == 4
    with pytest.raises(NotFound, match="no failed message"):
        handle.discard(first.number)
    assert [handle.discard(), handle.discard(), list(handle.messages("failed"))] == [1, 0, []]


def test_bad_calls_are_refused_by_name_and_change_nothing(host, ann):
    engine = host.open(Ledger)
    named = Actor.named("Ledger").at(ann.id)
    with host.client() as client:
        for caller in (engine, client):
            with pytest.raises(NotFound, match=r"'Leger' is not registered \(there are Ledger"):
                ask(caller, Actor.named("Leger").at(ann.id).deposit(1))
            with pytest.raises(NotFound, match=r"no method 'depost' \(it has deposit"):
                ask(caller, named.depost(1), "k")
            with pytest.raises(BadValue, match="cents"):
                ask(caller, named.deposit("five"), "k")
        assert [ask(client, named.deposit(5), "k"), ask(client, named.total())] == [5, 5]
    assert engine.actor(ann).info().failed == []


def test_changed_code_changes_no_past_and_unfit_state_blocks_until_it_migrates(host, ann):
    class Doubling(Actor, name="Ledger"):
        balance: int = 0
        notes: list[str] = []  # noqa: RUF012
        payouts: Table[int, str]

        @method
        def deposit(self, ctx: Context, cents: int) -> int:
            self.balance += 2 * cents
            self.payouts[0] = "doubled"
            return self.balance

    class Renamed(Actor, name="Ledger"):
        cents: int = 0

        @method
        def deposit(self, ctx: Context, cents: int) -> int:
            self.cents += cents
            return self.cents

    class Migrated(Renamed, name="Ledger", version=2):
        @classmethod
        def migrate(cls, state, version):
            return {"cents": 100 * state["balance"]}

    named = Actor.named("Ledger").at(ann.id)
    assert ask(host.open(Ledger), named.deposit(5)) == 5
    assert ask(host.open(Doubling), named.deposit(5)) == 15

    engine = host.open(Renamed)
    engine.tell(named.deposit(1))
    with pytest.raises(Blocked, match="stored field 'balance'"):
        ask(engine, named.deposit(0))
    assert engine.actor(named).info().status == "blocked"

    assert ask(host.open(Migrated), named.deposit(1)) == 1502
    assert ask(host.open(Migrated), named.deposit(1)) == 1503


def test_a_method_starts_a_workflow_once(host):
    @workflow
    async def ship(ctx, parcel: str) -> str:
        return f"shipped {parcel}"

    class Desk(Actor):
        count: int = 0

        @method
        def place(self, ctx: Context, parcel: str) -> int:
            self.count += 1
            ctx.tell(ship(parcel), id=self.id)
            return self.count

    engine, desk = host.open(Desk, ship), Desk.at(host.id("order"))
    assert ask(engine, desk.place("a")) == 1
    until(lambda: [each.id for each in engine.instances()] == [desk.id])
    assert engine.get(desk.id).result(PATIENCE) == "shipped a"
    assert engine.get(desk.id).info().parent_id is None
    with pytest.raises(ActorFailed, match="exists already, with other arguments"):
        ask(engine, desk.place("b"))
    assert ask(engine, desk.place("a")) == 2


def test_actors_are_listed_in_order_and_idle_ones_expire(host):
    class Cart(Actor, idle_ttl=0.5):
        items: int = 0

        @method
        def add(self, ctx: Context) -> int:
            self.items += 1
            return self.items

    engine, cart = host.open(Ledger, Cart), Cart.at(host.id("cart"))
    assert ask(engine, cart.add()) == 1
    ids = [f"{host.name}/{name}" for name in ("a'", "a/b", "b")]
    engine.tell_many([Ledger.at(id).deposit(1) for id in reversed(ids)])
    info_once(engine, Ledger.at(ids[0]), lambda info: info.state["balance"])
    until(lambda: [each.id for each in engine.actors(Ledger)] == ids)
    assert [each.id for each in engine.actors(Ledger, f"{host.name}/a")] == ids[:2]
    until(lambda: not list(engine.actors(Cart)))
    assert ask(engine, cart.add()) == 1


def test_an_async_engine_asks(host, ann):
    async def main():
        async with host.make_async([Ledger]) as engine:
            await engine.tell(ann.deposit(1))
            return await engine.ask(ann.deposit(2), timeout=PATIENCE)

    assert asyncio.run(main()) == 3
