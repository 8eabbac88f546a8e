"""Actors in the test kit."""

import itertools
from datetime import timedelta

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    BadValue,
    Blocked,
    NotFound,
    Retry,
    Table,
    TimedOut,
    activity,
    current_activity,
    method,
    testing,
    workflow,
)
from durable_actors.testing import Faults, Nondeterministic, Stuck, explore
from tests.runtime.actors.bank import Account, Bank, ann, bob, state

DAY = timedelta(days=1)
OUTSIDE = itertools.count(1)
SENT = []


@activity(retry=Retry(attempts=3))
def wire(cents: int) -> int:
    raise AssertionError("it is always mocked")


class Cart(Actor, idle_ttl=30 * DAY):
    times: list[float] = []  # noqa: RUF012
    total: int = 0
    rows: Table[str, int]

    @method
    def stamp(self, ctx) -> None:
        self.times.append(ctx.now().timestamp())
        ctx.publish("stamps", len(self.times))

    @method
    def remind(self, ctx, delay: float) -> None:
        ctx.set_alarm("reminder", self.stamp(), delay)

    @method
    def put(self, ctx, value: int) -> None:
        self.rows["row"] = value

    @method
    def spin(self, ctx) -> None:
        ctx.tell(self.spin())

    @method
    def mail(self, ctx) -> None:
        SENT.append(self.id)

    @method
    async def nap(self, ctx, length: float) -> str:
        await ctx.sleep(length)
        return "awake"

    @method(retry=Retry(attempts=2))
    async def double(self, ctx, fails: bool = False) -> int:
        self.rows["row"] += await wire(self.rows["row"])
        await ctx.sleep(1)
        if fails:
            raise ValueError("declined")
        return self.rows["row"]

    @method
    async def vary(self, ctx, what: str) -> int:
        number = next(OUTSIDE)
        if what == "field":
            self.total = number
        elif what == "row":
            self.rows["row"] = number
        elif what == "alarm":
            ctx.set_alarm(str(number), self.stamp(), 1)
        elif what == "call":
            await wire(number)
        return number if what == "result" else 0

    @method
    async def peeked(self, ctx, is_pure: bool) -> None:
        def peek():
            self.total += not is_pure
            return self.rows["row"] + self.total

        ctx.on_query("peek", peek)
        await wire(self.rows["row"])
        await ctx.receive("go")


cart = Cart.at("c")
ECHO = {wire: lambda cents: cents}


@workflow
async def sweep(ctx, source: str, target: str, pause: float = 0, timeout: float | None = None):
    one, other = Account.at(source), Account.at(target)
    try:
        async with ctx.lock(one, other, timeout=timeout):
            cents = await one.total()
            await (ctx.sleep(pause) if pause >= 0 else ctx.receive("never"))
            await ctx.atomic(one.deposit(-cents), other.deposit(cents))
    except TimedOut:
        return "timed out"
    return cents


def test_alarms_and_delayed_messages_come_at_their_own_times(virtual_engine):
    engine = virtual_engine([Cart])
    began = engine.now.timestamp()
    engine.tell(cart.remind(100))
    engine.tell(cart.stamp(), delay=DAY)
    engine.advance(60)
    engine.tell(cart.remind(100))
    engine.restart()
    engine.advance(2 * DAY)
    assert [round(time - began) for time in state(engine, cart)["times"]] == [160, 86_400]
    engine.tell(cart.stamp(), delay=DAY)
    assert next(engine.actor(cart).stream("stamps", 2)) == 3
    assert engine.now.timestamp() == began + 60 + 3 * 86_400


def test_idle_ttl_counts_the_time_before_a_restart_and_no_downtime(virtual_engine):
    engine = virtual_engine([Cart])
    engine.tell(cart.put(1))
    engine.advance(29 * DAY)
    engine.restart(downtime=10 * DAY)
    engine.advance(DAY - timedelta(seconds=1))
    assert [info.id for info in engine.actors(Cart)] == ["c"]
    engine.advance(2)
    with pytest.raises(NotFound):
        engine.actor(cart).info()


def test_the_timeout_of_an_ask_is_all_in_virtual_time(virtual_engine):
    engine = virtual_engine([Cart])
    began = engine.now
    assert engine.ask(cart.nap(60), timeout=60) == "awake"
    with pytest.raises(TimeoutError):
        engine.ask(cart.nap(60), key="nap", timeout=20)
    assert engine.now == began + timedelta(seconds=80)
    engine.restart()
    assert engine.ask(cart.nap(60), key="nap") == "awake"
    assert engine.now == began + timedelta(seconds=120)


def test_locks_and_atomics_wait_in_virtual_time(virtual_engine):
    engine = virtual_engine([Account, sweep])
    began = engine.now
    engine.tell_many([ann.deposit(70)])
    engine.start(sweep("ann", "bob", 3600))
    assert engine.start(sweep("bob", "ann", timeout=60)).result() == "timed out"
    assert engine.atomic(bob.deposit(-5), ann.deposit(5)) == [65, 5]
    assert engine.now == began + timedelta(hours=1)


def test_a_wait_that_can_never_end_says_who_holds_the_actor_and_why(virtual_engine):
    engine = virtual_engine([Account, sweep])
    with pytest.raises(Stuck, match=r"'ann' runs 'pay_out'.* neither in the code nor mocked"):
        engine.ask(ann.pay_out(1))
    with pytest.raises(Stuck, match=r"'ann' runs 'pay_out', has 1 in its inbox; .*Bank.transfer"):
        engine.ask(ann.deposit(1))
    with pytest.raises(Stuck, match=r"waits for a lock at .*'ann' runs 'pay_out'.*Bank.transfer"):
        engine.start(sweep("ann", "bob")).result()
    engine.start(sweep("x", "y", -1), id="holder")
    with pytest.raises(Stuck, match=r"'x' is locked by instance 'holder'.*signal 'never'"):
        engine.atomic(Account.at("z").deposit(1), Account.at("x").deposit(1))
    engine.tell(bob.deposit(-1))
    with pytest.raises(Stuck, match=r"'bob' is idle, has 1 failed .*overdrawn"):
        next(engine.actor(bob).stream("news"))
    with pytest.raises(Stuck, match="'nobody' does not exist"):
        next(engine.actor(Account.at("nobody")).stream("news"))


def test_an_actor_that_tells_itself_for_ever_is_given_up(virtual_engine):
    with pytest.raises(Stuck, match=r"no time passed.*Cart 'c' is idle, has 1 in its inbox"):
        virtual_engine([Cart], max_turns=100).tell(cart.spin())


def test_new_code_blocks_an_actor_and_old_code_frees_it(virtual_engine):
    class Changed(Actor, name="Account"):
        @method
        def deposit(self, ctx, cents: int) -> None: ...

    engine = virtual_engine([Account])
    engine.tell(ann.deposit(5))
    engine.restart([Changed])
    with pytest.raises(Blocked, match="balance"):
        engine.ask(Changed.at("ann").deposit(1))
    engine.restart([Account])
    assert engine.ask(ann.deposit(1)) == 6


def test_a_method_is_replayed_against_the_rows_that_it_began_with(virtual_engine):
    engine = virtual_engine([Cart], ECHO)
    engine.tell_many([cart.put(1), cart.double(), cart.double(True), cart.put(5), cart.double()])
    assert engine.ask(cart.double()) == 20
    assert engine.calls(wire) == [(1,), (2,), (2,), (5,), (10,)]
    assert engine.actor(cart).info().failed_count == 1


@pytest.mark.no_audit
@pytest.mark.parametrize(
    ("what", "blamed"),
    [
        ("field", "Cart.total"),
        ("row", "Cart.rows"),
        ("alarm", "its alarms"),
        ("result", "its result"),
        ("call", "calls activity 'wire'"),
    ],
)
def test_an_async_method_that_is_not_deterministic_is_found(virtual_engine, what, blamed):
    engine = virtual_engine([Cart], ECHO)
    assert engine.ask(cart.vary("nothing")) == 0
    with pytest.raises(Nondeterministic, match=blamed):
        engine.ask(cart.vary(what))


def test_a_query_that_changes_a_running_method_is_found(virtual_engine):
    engine = virtual_engine([Cart], ECHO)
    engine.tell_many([cart.put(7), cart.peeked(True), cart.peeked(False)])
    pure = engine.get(engine.actor(cart).info().instance_id)
    assert [pure.query("peek"), pure.query("peek")] == [7, 7]
    with pytest.raises(Blocked, match="with check"):
        testing.replay(pure.export(), [Cart])
    pure.send("go")
    with pytest.raises(Nondeterministic, match="query 'peek'"):
        engine.get(engine.actor(cart).info().instance_id).query("peek")


@pytest.mark.parametrize("target", [Account.deposit, "Account.deposit"])
def test_a_mock_of_a_method_is_refused_rather_than_ignored(virtual_engine, target):
    with pytest.raises(BadValue, match="cannot be mocked"):
        virtual_engine([Account], {target: lambda cents: 0})


def test_the_default_faults_do_not_fail_correct_actors():
    faults = []

    def scenario(engine, bank):
        began = engine.now
        assert engine.ask(ann.deposit(100)) == 100
        with pytest.raises(ActorFailed):
            engine.atomic(bob.deposit(500), ann.deposit(-500))
        engine.tell_many([ann.pay_out(10), ann.note("a"), ann.note("b"), cart.put(1)])
        engine.tell(ann.deposit(1), delay=60)
        assert engine.start(sweep("ann", "bob", 100)).result() == 90
        assert engine.ask(cart.double()) == 2
        assert engine.now == began + timedelta(seconds=101)
        assert state(engine) == {"balance": 1, "log": ["a", "b"]}
        assert (engine.ask(bob.total()), list(bank.transfers.values())) == (90, [10])
        engine.advance(29 * DAY)
        engine.tell(ann.deposit(1))
        engine.advance(2 * DAY)
        assert list(engine.actors(Cart)) == []
        faults.extend(engine._director.injector.log)

    explore(scenario, lambda bank: [Account, Cart, sweep, bank], ECHO, fresh=Bank, seeds=12)
    assert any("a commit was lost" in line for line in faults)
    assert any("its result was lost" in line for line in faults)


def test_explore_restarts_after_messages():
    def scenario(engine):
        assert [engine.ask(ann.deposit(1)) for _ in range(3)] == [1, 2, 3]
        assert engine._director.injector.restarts == 3

    explore(scenario, Account, faults=Faults(restarts=1), seeds=2)


def test_explore_finds_a_def_method_that_does_io_and_shows_the_actors(capsys):
    def scenario(engine):
        SENT.clear()
        engine.tell_many([cart.put(3), cart.mail()])
        assert SENT == ["c"]

    explore(scenario, [Cart], faults=Faults(lost_commits=0), seeds=3)
    with pytest.raises(AssertionError):
        explore(scenario, [Cart])
    printed = capsys.readouterr().out
    assert "actor Cart 'c': a commit was lost" in printed
    assert "The actor Cart 'c' is idle:\n  times = []\n  total = 0\n  rows has 1 rows" in printed


def test_explore_finds_an_activity_of_a_method_that_is_not_idempotent():
    def scenario(engine, keys):
        engine.tell(cart.put(1))
        engine.ask(cart.double())
        assert len(keys) == 1

    def mocks(keys):
        return {wire: lambda cents: keys.append(current_activity().key) or cents}

    with pytest.raises(AssertionError):
        explore(scenario, [Cart], mocks, fresh=list)
