import re

import pytest

from durable_actors import (
    BadValue,
    Context,
    Retry,
    TimedOut,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.testing import Faults, InjectedFault, explore, takes


class Bank:
    def __init__(self):
        self.charges = {}

    def charge(self, amount, key=None):
        self.charges.setdefault(key or len(self.charges), amount)


class Payments:
    def __init__(self, bank):
        self.bank = bank

    @activity(retry=Retry(attempts=3))
    def charge(self, amount: int) -> None:
        self.bank.charge(amount)


class KeyedPayments(Payments):
    @activity
    def charge(self, amount: int) -> None:
        self.bank.charge(amount, key=current_activity().key)


@workflow
async def checkout(ctx: Context, amount: int) -> None:
    await Payments.charge(amount)


def pays_once(engine, bank):
    engine.start(checkout(30)).result()
    assert list(bank.charges.values()) == [30]


@activity(retry=Retry(attempts=3, jitter=0))
def echo(value: float) -> float:
    return value


@workflow
async def fan(ctx: Context, width: int) -> list[float]:
    return await ctx.gather(*(echo(n) for n in range(width)))


def test_a_payment_that_charges_twice_is_caught_with_its_seed_and_history(capsys):
    with pytest.raises(AssertionError, match=r"\[30, 30") as raised:
        explore(pays_once, lambda bank: [checkout, Payments(bank)], fresh=Bank)
    printed = capsys.readouterr().out
    assert re.search(r"attempt 1 of Payments.charge .*its effect", printed)
    assert "activity_scheduled Payments.charge(30) test_explore.py:" in printed
    seed = int(re.search(r"seed=(\d+)", raised.value.__notes__[0])[1])
    with pytest.raises(AssertionError):
        explore(pays_once, lambda bank: [checkout, Payments(bank)], fresh=Bank, seed=seed)
    assert capsys.readouterr().out == printed


def test_the_payment_passes_once_it_uses_its_key(caplog):
    explore(pays_once, lambda bank: [checkout, KeyedPayments(bank)], fresh=Bank)
    assert not caplog.records


def test_a_seed_gives_the_same_run_to_the_byte():
    @workflow
    async def lottery(ctx: Context) -> None:
        ctx.on_update("draw", lambda: echo(ctx.random.random()))
        await ctx.gather(fan(3), echo(1), ctx.receive("end"))

    def scenario(engine):
        handle = engine.start(lottery())
        drawn = handle.update("draw")
        handle.send("end")
        runs.append((drawn, handle.export(), *(call.key for call in engine.calls(echo))))

    runs = []
    explore(scenario, [lottery, fan, echo], seeds=6)
    for seed in range(6):
        explore(scenario, [lottery, fan, echo], seed=seed)
    assert runs[:6] == runs[6:]
    assert len(set(runs)) == 6


def test_reliance_on_the_order_of_finishing_is_caught():
    @workflow
    async def first(ctx: Context) -> float:
        return (await ctx.race(ctx.call(echo(1)), ctx.call(echo(2)))).result()

    def scenario(engine):
        assert engine.start(first()).result() == 1

    explore(scenario, [first, echo], faults=Faults(0, 0, 0, reorder=False), seeds=5)
    with pytest.raises(AssertionError):
        explore(scenario, [first, echo], faults=Faults(0, 0, 0, reorder=True))


def test_every_step_can_be_followed_by_a_restart(capsys):
    @workflow
    async def steps(ctx: Context) -> None:
        for _ in range(4):
            await ctx.sleep(1)

    def scenario(engine):
        engine.start(steps()).result()
        pytest.fail("show the faults")

    with pytest.raises(pytest.fail.Exception):
        explore(scenario, [steps], seed=0)
    assert "Faults: 5 restarts" in capsys.readouterr().out


def test_faults_take_no_time_however_many_there_are():
    def scenario(engine):
        start = engine.now
        assert engine.start(fan(12)).result() == list(range(12))
        assert engine.now == start

    explore(scenario, [fan, echo], seeds=3, faults=Faults(1, 0.9, 0.9))


def test_faults_leave_a_flaky_activity_the_attempts_that_it_needs():
    def third_time_lucky(failures):
        def mock(value):
            if failures:
                raise failures.pop()
            return value

        return {echo: mock}

    def scenario(engine, failures):
        assert engine.start(fan(1)).result() == [0]

    explore(scenario, [fan], third_time_lucky, fresh=lambda: [OSError(), OSError()])


def test_restarts_do_not_starve_a_slow_activity():
    @workflow(timeout=101)
    async def watched(ctx: Context) -> None:
        task = ctx.call(echo(1))
        while not task.done():
            await ctx.race(task, ctx.sleep(30))

    mocks = {echo: lambda value: takes(100) or value}
    explore(lambda engine: engine.start(watched()).result(), [watched], mocks, seeds=9)


@pytest.mark.parametrize(
    ("faults", "error"), [(Faults(final_failures=1), InjectedFault), (Faults(delay=60), TimedOut)]
)
def test_faults_that_a_workflow_sees_come_only_by_option(faults, error):
    @workflow
    async def once(ctx: Context) -> None:
        await ctx.call(echo(1), retry=None, timeout=30)

    def scenario(engine):
        engine.start(once()).result()

    explore(scenario, [once, echo])
    with pytest.raises(WorkflowFailed) as raised:
        explore(scenario, [once, echo], faults=faults)
    assert raised.value.matches(error)


def test_what_would_test_nothing_is_refused():
    async def never_awaited(engine): ...

    with pytest.raises(TypeError, match="plain function"):
        explore(never_awaited, [])
    with pytest.raises(TypeError, match="fresh="):
        explore(print, lambda bank: [])
    with pytest.raises(BadValue):
        explore(print, [], seeds=0)
    with pytest.raises(BadValue, match="chance"):
        Faults(duplicates=2)
