import sys
import threading

import pytest

from durable_actors import (
    Blocked,
    InstanceClosed,
    QueryFailed,
    Refused,
    StoreFull,
    TimedOut,
    UpdateFailed,
    UpdateRejected,
    WorkflowFailed,
    workflow,
)
from durable_actors.store.store import Store
from tests.waiting import until, waiting_on
from tests.workflow.scene import LONG, Gates, echo, fail, reaches, recorded


@workflow
async def desk(ctx, laps=0):
    chance = ctx.random
    ctx.on_query("laps", lambda: laps)
    ctx.on_query("roll", lambda: chance.random())
    ctx.on_query("command", lambda: ctx.sleep(1))
    ctx.on_query("random", lambda: ctx.random.random())
    ctx.on_query("exit", lambda: sys.exit(1))
    ctx.on_update("laps", lambda: laps)
    ctx.on_update("never", lambda: None, validate=lambda: chance.random() > 1)
    ctx.on_update("wait", lambda name: Gates.wait(name))
    ctx.on_update("fail", lambda: fail("no"))
    order = await ctx.receive("order")
    if order == "continue":
        ctx.continue_as_new(desk(laps + 1))
    if order == "fail":
        raise ValueError
    return chance.random()


def begin_update(handle, gates):
    with pytest.raises(TimeoutError):
        handle.update("wait", "a", key="k", timeout=0)
    gates.reach("a")


def test_signal_handlers_see_each_signal_once_and_in_order(start):
    @workflow
    async def collect(ctx):
        seen = []
        await ctx.receive("go")
        ctx.on_signal("a", seen.append)
        ctx.on_signal("b", lambda value: seen.append(1 / value))
        await ctx.wait_until(lambda: len(seen) == 3)
        return seen

    handle = start(collect())
    for name, value in [("a", 1), ("b", 2), ("go", None)]:
        handle.send(name, value)
    handle = start(collect())
    assert waiting_on(handle, "condition").line.startswith("test_handlers.py")
    handle.send("a", 3)
    assert handle.result() == [1, 0.5, 3]


def test_a_builtin_method_can_be_a_handler(start):
    @workflow
    async def collect(ctx):
        seen = set()
        ctx.on_signal("a", seen.add)
        ctx.on_query("seen", seen.copy)
        await ctx.receive("go")

    handle = start(collect())
    handle.send("a", 1)
    assert handle.query("seen") == {1}


def test_a_condition_times_out_and_can_be_awaited_after_losing_a_race(start):
    @workflow
    async def patient(ctx):
        with pytest.raises(TimedOut):
            await ctx.wait_until(lambda: False, timeout=0)
        seen = []
        ctx.on_signal("a", seen.append)
        condition = ctx.wait_until(lambda: seen)
        await ctx.race(condition, ctx.sleep(0))
        await ctx.receive("go")
        await condition
        return seen

    recorded(start(patient()), "receive_started")
    handle = start(patient())
    handle.send("go")
    handle.send("a", 1)
    assert handle.result() == [1]


def test_a_predicate_that_exits_fails_only_its_instance(start):
    @workflow
    async def quitter(ctx):
        seen = []
        ctx.on_signal("a", seen.append)
        await ctx.wait_until(lambda: seen and sys.exit(1))

    handle = start(quitter())
    handle.send("a", 1)
    with pytest.raises(WorkflowFailed, match="SystemExit"):
        handle.result()


def test_queries_and_rejected_updates_write_nothing_and_leave_chance_alone(start):
    handle = start(desk())
    lmdb = start.engine._parts.driver.loop._store._env
    before = lmdb.info()["last_txnid"]
    roll = handle.query("roll")
    with pytest.raises(UpdateRejected):
        handle.update("never", key="k")
    for name, error in [("command", Refused), ("random", Refused), ("exit", SystemExit)]:
        with pytest.raises(QueryFailed) as caught:
            handle.query(name)
        assert caught.value.matches(error)
    assert lmdb.info()["last_txnid"] == before
    handle.send("order")
    assert handle.result() == roll


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_stuck_query_is_an_error_for_its_caller_alone(start, is_closed):
    release = threading.Event()

    @workflow
    async def sticky(ctx):
        ctx.on_query("stuck", lambda: release.wait(20))
        ctx.on_query("fine", lambda: 1)
        ctx.spawn(idle(ctx))
        return await ctx.receive("go")

    async def idle(ctx):
        await ctx.receive("never")

    handle = start(sticky(), step_limit=0.3)
    if is_closed:
        handle.send("go", 2, key="k")
    with pytest.raises(Refused, match="step_limit"):
        handle.query("stuck")
    assert handle.query("fine") == 1
    handle.send("go", 2, key="k")
    assert handle.result() == 2
    release.set()


def test_a_query_of_a_closed_instance_whose_code_has_changed_is_blocked(start):
    start(workflow(lambda ctx: echo(1), name="flow")()).result()
    handle = start(workflow(lambda ctx: echo(2), name="flow")())
    with pytest.raises(Blocked, match="other arguments"):
        handle.query("any")
    assert handle.result() == 1


def test_an_update_that_raises_fails_only_its_caller(start):
    handle = start(desk())
    with pytest.raises(UpdateFailed, match="ValueError"):
        handle.update("fail")
    assert handle.update("laps") == 0


@pytest.mark.parametrize("ending", ["fail", "terminate"])
def test_an_update_is_cut_off_by_the_end_of_its_run(start, gates, ending):
    begin_update(start(desk()), gates)
    handle = start(desk())
    handle.terminate() if ending == "terminate" else handle.send("order", ending)
    with pytest.raises(InstanceClosed, match="cut off"):
        handle.update_result("k")


def test_an_update_is_cut_off_by_a_timeout(start, clock, gates):
    @workflow(timeout=LONG)
    async def brief(ctx):
        ctx.on_update("wait", lambda name: Gates.wait(name))
        await ctx.receive("never")

    handle = start(brief())
    begin_update(handle, gates)
    clock.advance(LONG)
    with pytest.raises(InstanceClosed):
        handle.update_result("k")


def test_continuing_waits_for_an_update_and_hands_later_ones_on(start, gates):
    handle = start(desk())
    begin_update(handle, gates)
    handle.send("order", "continue")
    handle = start(desk())
    answers = []
    caller = threading.Thread(target=lambda: answers.append(handle.update("laps")))
    caller.start()
    until(lambda: start.engine._parts.driver.loop.services.pending.by_number)
    gates.opened.add("a")
    caller.join()
    assert (answers, handle.update_result("k"), handle.query("laps")) == ([1], "a", 1)


def test_a_successor_that_went_missing_while_a_handler_ran_blocks(start, gates):
    @workflow
    async def first(ctx):
        ctx.on_update("wait", lambda name: Gates.wait(name))
        await ctx.receive("go")
        ctx.continue_as_new(desk())

    handle = start(first(), desk)
    begin_update(handle, gates)
    handle.send("go")
    handle = start(first())
    gates.opened.add("a")
    assert "'desk' is not registered" in reaches(handle, "blocked").reason
    assert start(first(), desk).update_result("k") == "a"


def test_a_full_store_still_tells_how_an_update_ended(start, monkeypatch):
    handle = start(desk())
    handle.update("laps", key="k")

    def full(*arguments, **progress):
        raise StoreFull("the disk is full.")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "has_changes", True)
        patch.setattr(Store, "_write", full)
        assert handle.update("laps", key="k") == handle.update_result("k") == 0
        with pytest.raises(StoreFull):
            handle.update("laps", key="other")
    assert handle.update("laps", key="other") == 0


def test_a_stream_carries_over_to_the_next_run(start):
    @workflow
    async def ticker(ctx, count):
        ctx.publish("ticks", count)
        if await ctx.receive("more"):
            ctx.continue_as_new(ticker(count + 1))

    start(ticker(0)).send("more", True)
    handle = start(ticker(0))
    handle.send("more", False)
    assert list(handle.stream("ticks")) == [0, 1]


@pytest.mark.parametrize("waits", [True, False])
def test_a_result_that_a_running_handler_may_outdate_is_noted(start, waits):
    @workflow
    async def wallet(ctx):
        balance = 0

        async def deposit(cents):
            nonlocal balance
            await ctx.receive("captured")
            balance += cents

        ctx.on_signal("deposit", deposit)
        await ctx.receive("close")
        if waits:
            await ctx.wait_until(lambda: not ctx.is_handling)
        return balance

    handle = start(wallet())
    handle.send("deposit", 50)
    handle.send("close")
    handle.send("captured")
    assert handle.result() == (50 if waits else 0)
    assert ["ctx.is_handling" in note for note in handle.info().notes] == ([] if waits else [True])
