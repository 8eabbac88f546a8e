"""An `async def` method is a run that holds its actor, and whose changes show when it returns."""

import contextlib
import math
import threading

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    Blocked,
    Deadlock,
    Refused,
    Retention,
    Retry,
    Table,
    TimedOut,
    WorkflowFailed,
    WorkflowTerminated,
    method,
    workflow,
)
from tests.runtime.actors.bank import Account, Bank, ann, bob, failed, held, state
from tests.waiting import kinds, until, waiting_on


class Order(Actor):
    paid: int = 0
    steps: Table[int, str]

    @method
    async def pay(self, ctx, has_undo: bool = False) -> int:
        self.paid += 1
        self.steps[1] = await Bank.transfer(self.id, 1)
        ctx.tell(bob.note("told"))
        ctx.set_alarm("remind", self.touch(), 1000)
        if has_undo:
            ctx.undo(bob.note("undone"))
        await Bank.transfer(self.id, 50)
        return self.paid

    @method
    async def owe(self, ctx) -> None:
        ctx.undo(Bank.transfer(self.id, 7), retry=None)
        raise ValueError("sold out")

    @method
    def touch(self, ctx) -> None:
        self.paid += 100

    @method(retry=Retry(attempts=2, first_delay=0.01))
    async def stubborn(self, ctx) -> int:
        self.paid += 1
        if await Bank.transfer(self.id, 1) and len(ATTEMPTS) < 2:
            raise ValueError
        return self.paid

    @method(timeout=0.05)
    async def slow(self, ctx) -> None:
        self.paid += 1
        await ctx.sleep(1000)

    @method
    async def report(self, ctx) -> None:
        ctx.publish("news", "one")
        ctx.call(Bank.transfer(self.id, 1), on_parent_close="abandon")

    @method
    async def end(self, ctx) -> None:
        await ctx.sleep(0)
        ctx.delete_actor()


ATTEMPTS = []
order = Order.at("o1")


@workflow
async def checkout(ctx) -> int:
    return await order.pay()


def test_it_holds_its_actor_and_its_changes_show_when_it_returns(restart, bank):
    engine = restart()
    engine.ask(ann.deposit(500))
    engine.tell_many([ann.pay_out(100, True), ann.deposit(7)])
    held(engine)
    engine = restart()
    info = engine.actor(ann).info()
    assert (info.status, info.running, info.inbox) == ("running", "pay_out", 1)
    assert (info.state["balance"], info.rows) == (500, {})
    assert held(engine).info().tags == {"durable.actor": "Account/ann"}
    held(engine).send("go")
    assert engine.ask(ann.pay_out(1)) == 406
    assert list(engine.actor(ann).rows("payouts")) == [(0, "sent 100"), (1, "sent 1")]
    assert (len(bank.attempts), list(engine.instances())) == (2, [])


def test_it_can_make_its_actor_exist_and_delete_it(restart):
    engine = restart(Order)
    engine.ask(order.pay())
    assert (state(restart(), order), list(restart().actor(order).info().alarms)) == (
        {"paid": 1},
        ["remind"],
    )
    restart().ask(order.end())
    assert not list(restart().actors(Order))


def test_a_failure_drops_its_changes_and_keeps_its_calls_and_tells(restart, bank):
    bank.is_up = False
    with pytest.raises(ActorFailed, match="the bank is down") as caught:
        restart(Order).ask(order.pay(has_undo=True))
    assert caught.value.matches(ConnectionError)
    engine = restart()
    assert (state(engine, bob)["log"], list(engine.actors(Order))) == (["told", "undone"], [])
    [run] = engine.instances("failed")
    assert "activity_failed" in kinds(engine.get(run.id))
    with pytest.raises(Refused, match="redrive that actor"):
        engine.get(run.id).redrive()
    assert engine.purge("failed") == 1


def test_a_redrive_keeps_its_keys_and_repeats_nothing_that_was_done(restart, bank):
    bank.is_up = False
    engine = restart(Order, retention=Retention(0))
    engine.tell(order.pay())
    [message] = failed(engine, order)
    assert engine.purge(all=True) == 0
    engine, bank.is_up = restart(), True
    assert engine.get(message.instance_id).info().status == "failed"
    assert engine.actor(order).redrive() == 1
    until(lambda: state(engine, order) == {"paid": 1})
    assert [cents for _, cents, _ in bank.attempts] == [1, 50, 50]
    assert bank.attempts[1] == bank.attempts[2]
    assert (state(engine, bob)["log"], list(engine.instances())) == (["told"], [])


@pytest.mark.parametrize("why", ["its undos have run", "state has changed"])
def test_a_redrive_that_would_be_wrong_is_refused(restart, bank, why):
    bank.is_up = False
    engine = restart(Order)
    engine.tell(order.pay(has_undo="undos" in why))
    failed(engine, order)
    if "changed" in why:
        engine.ask(order.touch())
    engine = restart()
    with pytest.raises(Refused, match=why):
        engine.actor(order).redrive()
    assert engine.actor(order).discard() == 1
    assert not list(engine.instances())


def test_a_change_while_a_redriven_message_waits_fails_it_again(restart, bank):
    class Held(Order):
        hold = Account.hold

    bank.is_up, it = False, Held.at("it")
    engine = restart(Held)
    engine.tell(it.pay())
    failed(engine, it)
    engine.tell_many([it.hold(), it.touch()])
    engine.actor(it).redrive()
    held(engine := restart(), it).send("go")
    message = failed(engine, it)[0].failure.message
    assert "state has changed" in message and "the bank is down" in message
    assert len(bank.attempts) == 2


def test_an_undo_that_is_still_owed_keeps_even_an_ask(restart, bank):
    bank.is_up = False
    with pytest.raises(ActorFailed, match="sold out"):
        restart(Order).ask(order.owe())
    engine = restart()
    with pytest.raises(Refused, match="still owes undos"):
        engine.actor(order).discard()
    bank.is_up = True
    engine.actor(order).redrive()
    until(lambda: list(bank.transfers.values()) == [7])
    failed(engine, order)
    assert engine.actor(order).discard() == 1


def test_the_redrive_of_its_caller_redrives_it(restart, bank):
    bank.is_up = False
    with pytest.raises(WorkflowFailed, match="the bank is down"):
        restart(Order, checkout).start(checkout(), id="c").result()
    engine, bank.is_up = restart(), True
    assert not list(engine.actors(Order))
    engine.get("c").redrive()
    assert engine.get("c").result(10) == 1
    assert [cents for _, cents, _ in bank.attempts] == [1, 50, 50]


def test_a_failure_that_its_caller_can_no_longer_hear_is_kept(restart):
    @workflow
    async def hasty(ctx):
        ctx.call(ann.deposit(-1))
        await ctx.sleep(0)

    engine = restart(hasty)
    engine.tell(ann.hold())
    engine.start(hasty()).result(10)
    held(engine := restart()).send("go")
    assert failed(engine)[0].failure.message == "overdrawn"


def test_terminate_drops_its_changes_and_frees_the_actor(restart, bank):
    engine = restart()
    engine.tell(ann.deposit(9))
    with pytest.raises(TimeoutError):
        engine.ask(ann.pay_out(5, True), key="k", timeout=0)
    held(engine := restart())
    with pytest.raises(Refused, match="running 'pay_out'"):
        engine.actor(ann).delete()
    engine.actor(ann).terminate("by hand")
    with pytest.raises(ActorFailed, match="by hand") as caught:
        engine.ask(ann.pay_out(5, True), key="k")
    assert caught.value.matches(WorkflowTerminated)
    assert (engine.ask(ann.deposit(0)), list(bank.transfers.values())) == (9, [5])


def test_it_takes_a_workflows_options(restart, bank):
    bank.attempts = ATTEMPTS
    ATTEMPTS.clear()
    engine = restart(Order)
    assert engine.ask(order.stubborn()) == 1
    with pytest.raises(ActorFailed) as caught:
        engine.ask(order.slow())
    assert caught.value.matches(TimedOut)
    assert state(engine, order) == {"paid": 1}


def test_its_streams_are_its_actors_and_what_it_abandons_goes_on(restart, bank):
    engine = restart(Order)
    engine.ask(order.report())
    until(lambda: bank.transfers and not list(engine.instances()))
    assert next(restart().actor(order).stream("news")) == "one"


def deploy(fault):
    class Cart(Actor):
        items: int = 0

        @method
        async def check_out(self, ctx) -> int:
            await Bank.transfer(self.id, 2 if fault == "drift" else 1)
            await ctx.receive("go")
            if fault == "bug":
                self.itmes = 1
            if fault == "dropped":
                self.add()
            self.items = "many" if fault == "unstorable" else self.items + 10
            return 0

        @method
        def add(self, ctx) -> int:
            self.items += 1
            return self.items

    return Cart


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("drift", "other arguments"),
        ("bug", "no field 'itmes'"),
        ("dropped", "was dropped"),
        ("unstorable", "Cart.items: found str"),
    ],
)
def test_drift_or_a_bug_blocks_the_actor_until_it_is_fixed(restart, fault, reason):
    cart = Actor.named("Cart").at("c")
    engine = restart(deploy(None))
    engine.tell(cart.check_out(), key="k")
    held(engine, cart)
    engine = restart(deploy(fault))
    sending = threading.Timer(0.05, engine.get(engine.actor(cart).info().instance_id).send, ["go"])
    sending.start()
    with pytest.raises(Blocked, match=reason):
        engine.ask(cart.check_out(), key="k")
    sending.join()
    with pytest.raises(Blocked, match=reason):
        engine.ask(cart.add())
    engine.tell(cart.add())
    assert (engine.actor(cart).info().status, engine.ask(ann.deposit(1))) == ("blocked", 1)
    assert restart(deploy(None)).ask(cart.add()) == 12


@workflow
async def teller(ctx, how: str):
    ctx.tell(ann.note("first"))
    waited = ctx.call(ann.note("second"))
    ctx.tell(ann.note("later"), delay=1000)
    await ctx.tell(idle(), id="told")
    await waited
    await ctx.receive("go")
    return await ctx.gather(ann.total(), ann.deposit(1), bob.pay_out(1))


@workflow
async def idle(ctx):
    await ctx.receive("never")


def test_a_workflows_calls_and_tells_are_made_once_and_in_order(restart):
    engine = restart(teller, idle)
    engine.tell(ann.hold())
    assert waiting_on(engine.start(teller("x"), id="t"), "actor").detail == "actor Account 'ann'"
    held(engine := restart()).send("go")
    waiting_on(engine.get("t"), "signal")
    engine = restart()
    engine.get("t").send("go")
    assert engine.get("t").result(10) == [0, 1, -1]
    info = engine.actor(ann).info()
    assert (info.state["log"], info.delayed) == (["first", "second"], 1)
    assert (engine.get("told").info().status, engine.get("told").info().parent_id) == (
        "running",
        None,
    )
    assert {"tell_scheduled", "ask_scheduled", "ask_completed"} <= set(kinds(engine.get("t")))


def test_a_wait_for_an_actor_may_have_a_timeout(restart):
    @workflow
    async def impatient(ctx):
        try:
            return await ctx.call(ann.deposit(1), timeout=0.05)
        except TimedOut as error:
            return str(error)

    engine = restart(impatient)
    assert engine.start(impatient()).result(10) == 1
    engine.tell(ann.hold())
    assert "may still take effect" in engine.start(impatient()).result(10)
    held(engine).send("go")
    assert engine.ask(ann.deposit(0)) == 2


@pytest.mark.parametrize("change", ["id", "argument", "kind", "class"])
def test_a_workflow_whose_call_has_changed_is_blocked(open_engine, change):
    def flow(change):
        @workflow(name="flow")
        async def flow(ctx):
            call = (bob if change == "id" else ann).deposit(2 if change == "argument" else 1)
            await (ctx.tell(call) if change == "kind" else call)
            await ctx.receive("go")
            return await ann.total()

        return flow

    waiting_on(open_engine(Account, old := flow(None)).start(old(), id="f"), "signal")
    handle = open_engine(flow(change), *([] if change == "class" else [Account])).get("f")
    handle.send("go")
    with pytest.raises(Blocked):
        handle.result(10)
    assert open_engine(Account, flow(None)).get("f").result(10) == 1


def test_a_failed_call_of_a_def_method_is_made_again_by_a_redrive(restart):
    @workflow
    async def spend(ctx):
        ctx.tell(bob.deposit(1))
        return await ctx.gather(ann.deposit(-5), bob.deposit(1))

    with pytest.raises(WorkflowFailed, match="overdrawn"):
        restart(spend).start(spend(), id="s").result(10)
    engine = restart()
    engine.ask(ann.deposit(6))
    engine.get("s").redrive()
    assert engine.get("s").result(10) == [1, 2]
    assert state(engine, bob)["balance"] == 2


def test_all_methods_that_an_outage_has_failed_can_be_redriven(restart, bank):
    bank.is_up = False
    (engine := restart()).tell_many([ann.pay_out(cents) for cents in (10, 20, 30)])
    failed(engine, count=3)
    bank.is_up = True
    engine = restart()
    assert engine.actor(ann).redrive() == 3
    assert engine.ask(ann.deposit(100)) == 40
    assert len({key for *_, key in bank.attempts}) == len(bank.transfers) == 3
    assert engine.actor(ann).info().failed == list(engine.instances()) == []


def test_retention_takes_a_failed_method_once_its_caller_has_continued(restart, bank, clock):
    @workflow
    async def endless(ctx, is_first: bool):
        with contextlib.suppress(ActorFailed):
            await (ann.pay_out(50) if is_first else ctx.receive("never"))
        await ctx.receive("go")
        ctx.continue_as_new(endless(False))

    bank.is_up = False
    engine = restart(endless, retention=Retention(0))
    waiting_on(handle := engine.start(endless(True)), "signal", "go")
    sweep = engine._parts.driver.loop.services.sweep
    until(lambda: clock.advance(5) or (engine.status() and sweep.due == math.inf))
    assert engine.status().instances["failed"] == 1
    handle.send("go")
    until(lambda: clock.advance(5) or not engine.status().instances["failed"])


def test_a_full_inbox_refuses_only_a_tell_that_is_awaited(restart):
    @workflow
    async def flood(ctx):
        for _ in range(5):
            ctx.tell(ann.deposit(1))
        with pytest.raises(Refused, match="max_inbox"):
            await ctx.tell(ann.deposit(100))

    (engine := restart(flood, max_inbox=2)).tell(ann.hold())
    engine.start(flood()).result(10)
    held(engine := restart()).send("go")
    until(lambda: not engine.actor(ann).info().inbox)
    assert engine.ask(ann.deposit(0)) == 5


def test_an_undo_is_not_the_one_to_give_way_in_a_deadlock(restart):
    class Wallet(Account):
        @method
        async def share(self, ctx, other: str) -> None:
            await Wallet.at(other).deposit(10)
            ctx.undo(Wallet.at(other).deposit(-10))
            await ctx.receive("go")
            raise ValueError

    one, two = Wallet.at("one"), Wallet.at("two")
    (engine := restart(Wallet)).tell(one.share("two"))
    first = held(engine, one)
    engine.tell(two.share("one"))
    until(lambda: engine.actor(one).info().inbox)
    first.send("go")
    assert failed(engine, two)[0].failure.matches(Deadlock)
    failed(engine, one)
    assert [engine.ask(each.deposit(0)) for each in (one, two)] == [0, 0]
