"""What is still owed, such as a refund or a signal's handling, stays in sight."""

import dataclasses

import pytest

from durable_actors import (
    Blocked,
    Engine,
    NonRetryable,
    Refused,
    Retention,
    Retry,
    WorkflowFailed,
    activity,
    current_activity,
    maintenance,
    workflow,
)
from tests.waiting import until, waiting_on

BANK = {"is_up": False}


@activity
def refund() -> None:
    if not BANK["is_up"]:
        raise NonRetryable("the bank is down")


@activity(retry=Retry(first_delay=60))
def release() -> None:
    raise OSError


@workflow
async def refunding(ctx):
    await refund()


@workflow
async def order(ctx):
    ctx.undo(refunding())
    raise ValueError


@workflow
def other(ctx):
    pass


def test_retention_and_purge_keep_what_a_failed_undo_needs(tmp_path, monkeypatch):
    with Engine(tmp_path, [order, refunding, refund, other], retention=Retention(count=1)) as e:
        handle = e.start(order())
        with pytest.raises(WorkflowFailed):
            handle.result(10)
        for _ in range(3):
            e.start(other()).result(10)
        until(lambda: len(list(e.instances(workflow=other))) == 1)
        assert e.purge(workflow=refunding) == 0
        monkeypatch.setitem(BANK, "is_up", True)
        handle.redrive()
        until(lambda: not any(info.has_undos_left for info in e.instances()))
        until(lambda: not list(e.instances("running")))
        e.start(other()).result(10)
        until(lambda: [info.workflow for info in e.instances()] == ["other"])


def test_terminating_during_the_undos_names_those_that_are_left(tmp_path):
    @workflow
    async def saga(ctx):
        ctx.undo(release())
        ctx.undo(refund())
        raise ValueError

    with Engine(tmp_path, [saga, refund, release]) as engine:
        handle = engine.start(saga())
        waiting_on(handle, "activity", "release")
        handle.terminate("stuck")
        info = handle.info()
    assert info.has_undos_left
    assert all(word in info.reason for word in ("stuck", "the bank is down", "'release'"))


def test_a_failure_says_which_handlers_it_cut_short(tmp_path):
    @workflow
    async def till(ctx):
        async def pay(who):
            if who is None:
                raise ValueError
            ctx.publish("paying", who)
            await ctx.sleep(60)

        ctx.on_signal("pay", pay)
        await ctx.sleep(60)

    with Engine(tmp_path, [till]) as engine:
        handle = engine.start(till())
        for who in ("alice", "bob", None):
            handle.send("pay", who)
        assert handle.info().notes == ["the failure cut short the handling of 2 of signal 'pay'"]
        new = engine.start(till(), handle.id, if_exists="replace", signal=("pay", "carol"))
        [note] = new.info().notes
    assert "this one replaced, the failure cut short the handling of 2 of signal 'pay'" in note


def test_a_bug_that_has_waited_in_a_finally_block_is_fixed_as_its_reason_says(tmp_path):
    def deploy(is_fixed):
        @workflow
        async def flow(ctx):
            if is_fixed and not ctx.patched("fix"):
                await ctx.sleep(0.01)
            try:
                return "done" if is_fixed else None.typo
            finally:
                await ctx.sleep(0.01)

        return flow

    with Engine(tmp_path, [buggy := deploy(False)]) as e, pytest.raises(Blocked, match="patched"):
        e.start(buggy(), id="x").result(10)
    with Engine(tmp_path, [deploy(True)]) as engine:
        assert engine.get("x").result(10) == "done"


def test_after_a_restore_only_the_same_call_has_the_same_key(tmp_path):
    bank = {}

    @activity
    def pay(who: str) -> str:
        return bank.setdefault(current_activity().key, f"charged {who}")

    @workflow
    async def till(ctx):
        return await pay(await ctx.receive("who"))

    store, copy = tmp_path / "state", tmp_path / "copy"
    with Engine(store, [till]) as engine:
        engine.start(till(), id="x")
    maintenance.backup(store, copy)
    for who in ("alice", "bob", "alice"):
        with Engine(store, [till, pay]) as engine:
            engine.get("x").send("who", who)
            assert engine.get("x").result(10) == f"charged {who}"
        maintenance.restore(copy, store)
    assert len(bank) == 2


@pytest.mark.parametrize("how", ["child", "continued", "retried"])
def test_a_run_that_begins_again_after_a_restore_has_the_same_keys(tmp_path, how):
    keys, orders = [], [["a", "b"], ["b", "a"]]

    @activity
    def pay(items: dict) -> None:
        keys.append(current_activity().key)

    @workflow(retry=Retry(first_delay=0.001))
    async def till(ctx, items=None):
        if items is None and (items := await ctx.receive("go")) and how == "retried":
            await ctx.send(ctx.instance_id, "go", None)
            raise ValueError
        if how == "retried" or items == "pay":
            return await pay(dict.fromkeys(await ctx.record(lambda: orders[len(keys)])))
        return await till("pay") if how == "child" else ctx.continue_as_new(till("pay"))

    store, copy = tmp_path / "state", tmp_path / "copy"
    with Engine(store, [till]) as engine:
        engine.start(till(), id="x")
    maintenance.backup(store, copy)
    for _ in orders:
        with Engine(store, [till, pay]) as engine:
            engine.get("x").send("go", True)
            engine.get("x").result(10)
        maintenance.restore(copy, store)
    assert len(keys) == 2
    assert keys[0] == keys[1]


def test_an_instance_that_owes_undos_is_not_replaced(tmp_path):
    with Engine(tmp_path, [order, refunding, refund]) as engine:
        handle = engine.start(order(), id="x")
        until(lambda: handle.info().closed)
        with pytest.raises(Refused, match="still owes undos"):
            engine.start(order(), id="x", if_exists="replace", signal=("more", 1))
        assert handle.info().has_undos_left


def test_undos_that_a_terminate_has_cut_short_can_be_redriven(tmp_path):
    done = []

    @activity(retry=Retry(first_delay=60))
    def slow() -> None:
        done.append(None)
        if len(done) == 1:
            raise OSError

    @workflow
    async def saga(ctx):
        ctx.undo(slow())
        raise ValueError

    with Engine(tmp_path, [saga, slow]) as engine:
        handle = engine.start(saga())
        until(lambda: done)
        handle.terminate()
        handle.redrive()
        with pytest.raises(WorkflowFailed):
            handle.result(10)
        assert (len(done), handle.info().has_undos_left) == (2, False)


def test_a_call_that_a_worker_cannot_take_says_which_field_is_why(tmp_path):
    newer = dataclasses.make_dataclass("Order", ["cents", "coupon"])
    older = dataclasses.make_dataclass("Order", ["cents"])

    @activity(name="save")
    def declared(order: newer) -> None: ...

    @activity
    def save(order: older) -> None:
        raise AssertionError

    flow = workflow(lambda ctx: declared(newer(5, "x")), name="flow")
    with Engine(tmp_path, [flow, save]) as engine:
        handle = engine.start(flow())
        until(lambda: any(wait.last_failure for wait in handle.info().waiting_on))
        [wait] = handle.info().waiting_on
    assert (wait.attempt, "'coupon'" in wait.last_failure.message) == (1, True)
    assert "start a worker with the caller's" in wait.detail


@pytest.mark.parametrize("depth", [1, 2])
def test_a_redrive_is_refused_if_a_child_that_the_failure_cancelled_has_undone_its_work(
    tmp_path, monkeypatch, depth
):
    @workflow
    async def hold(ctx, depth):
        if depth > 1:
            await hold(depth - 1)
        ctx.undo(refund())
        await ctx.receive("never")

    @workflow
    async def shop(ctx):
        paying = ctx.call(hold(depth))
        if await ctx.receive("shipped"):
            await paying
        raise ValueError

    monkeypatch.setitem(BANK, "is_up", True)
    with Engine(tmp_path, [shop, hold, refund]) as engine:
        handle = engine.start(shop())
        until(lambda: len(list(engine.instances())) == depth + 1)
        handle.send("shipped", False)
        until(lambda: not list(engine.instances("running")))
        with pytest.raises(Refused, match="has run its undos"):
            handle.redrive()


def test_a_child_that_is_an_owed_undo_is_not_replaced(tmp_path):
    @workflow
    async def saga(ctx):
        ctx.undo(refunding(), id="kid")
        raise ValueError

    with Engine(tmp_path, [saga, refunding, refund, other]) as engine:
        with pytest.raises(WorkflowFailed):
            engine.start(saga()).result(10)
        with pytest.raises(Refused, match="which still owes undos"):
            engine.start(other(), "kid", if_exists="replace")


def test_a_parent_whose_failed_child_has_been_replaced_is_not_redriven(tmp_path):
    @workflow
    async def parent(ctx):
        await ctx.call(refunding(), id="kid")

    with Engine(tmp_path, [parent, refunding, refund, other]) as engine:
        with pytest.raises(WorkflowFailed):
            (handle := engine.start(parent())).result(10)
        engine.start(other(), "kid", if_exists="replace")
        with pytest.raises(Refused, match="'kid' has been replaced"):
            handle.redrive()


def test_a_redrive_waits_for_a_child_that_still_holds_its_cancel(tmp_path, monkeypatch):
    @workflow
    async def kid(ctx):
        return await ctx.receive("go")

    @workflow
    async def parent(ctx):
        child = ctx.call(kid(), id="kid")
        await ctx.receive("fail")
        await refund()
        return await child

    with Engine(tmp_path, [parent, kid, refund]) as engine:
        handle = engine.start(parent())
        engine.get("kid").pause()
        handle.send("fail")
        with pytest.raises(WorkflowFailed):
            handle.result(10)
        with pytest.raises(Refused, match="'kid' is paused, and has yet to end"):
            handle.redrive()
        engine.get("kid").resume()
        monkeypatch.setitem(BANK, "is_up", True)
        handle.redrive()
        engine.get("kid").send("go", "shipped")
        assert handle.result(10) == "shipped"
