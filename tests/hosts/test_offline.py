import time

import pytest

from durable_actors import (
    Engine,
    Refused,
    Retry,
    StoreLocked,
    TimedOut,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowTerminated,
    activity,
    workflow,
)
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from tests.waiting import kinds, until, waiting_on


@workflow
async def waits(ctx, timeout: float | None = None):
    ctx.publish("log", "waiting")
    try:
        return await ctx.receive("go", timeout=timeout)
    except TimedOut:
        return "too late"


@workflow
async def parent(ctx):
    await ctx.call(waits(), id="child")


@workflow(timeout=3600)
def limited(ctx):
    return "done"


@pytest.fixture
def stopped(open_engine):
    """Leaves an instance "a" waiting in a store that has no engine."""

    def stopped(call, kind="signal"):
        with open_engine(waits, parent) as engine:
            return waiting_on(engine.start(call, "a"), kind)

    return stopped


def test_a_start_and_its_signals_take_effect_in_order_at_the_next_open(store, open_engine):
    open_engine().close()
    with Offline(store, [waits]) as offline:
        offline.start(waits(), "a").send("go", 1, key="k")
    with Offline(store) as offline:
        offline.get("a").send("go", 2, key="k")
        offline.get("a").send("go", 3)
    handle = open_engine(waits).get("a")
    assert handle.result(20) == 1
    assert kinds(handle).count("signal_received") == 2


def test_a_runs_timeout_does_not_count_until_an_engine_starts_it(store, open_engine):
    open_engine().close()
    with Offline(store, [limited]) as offline:
        assert kinds(offline.start(limited(), "a")) == ["created"]
    assert open_engine(limited).get("a").result(20) == "done"


def test_a_timer_that_was_due_comes_before_a_stored_signal(store, stopped, open_engine):
    deadline = stopped(waits(1)).deadline.timestamp()
    until(lambda: time.time() > deadline + 0.01)
    with Offline(store) as offline:
        offline.get("a").send("go", "in time")
    assert open_engine(waits).get("a").result(20) == "too late"


def test_a_stored_signal_comes_before_a_timer_that_is_due_later(store, stopped, open_engine):
    deadline = stopped(waits(2)).deadline.timestamp()
    with Offline(store) as offline:
        offline.get("a").send("go", "in time")
    until(lambda: time.time() > deadline)
    assert open_engine(waits).get("a").result(20) == "in time"


@pytest.mark.parametrize(
    ("action", "error"), [("terminate", WorkflowTerminated), ("cancel", WorkflowCancelled)]
)
def test_stopping_a_parent_reaches_its_child(store, stopped, open_engine, action, error):
    stopped(parent(), "child")
    with Offline(store) as offline:
        getattr(offline.get("a"), action)()
    engine = open_engine(waits, parent)
    for instance_id in ("a", "child"):
        with pytest.raises(error):
            engine.get(instance_id).result(20)


def test_a_parent_hears_that_its_child_was_terminated(store, stopped, open_engine):
    stopped(parent(), "child")
    with Offline(store) as offline:
        offline.get("child").terminate("enough")
    with pytest.raises(WorkflowFailed, match="enough"):
        open_engine(waits, parent).get("a").result(20)


def test_a_retry_and_a_redrive_are_carried_out_at_the_next_open(store, open_engine):
    broken = [True]

    @activity
    def call():
        assert not broken

    @workflow
    async def job(ctx, attempts: int):
        await ctx.call(call(), retry=Retry(attempts, first_delay=3600, max_delay=3600))

    with open_engine(job, call) as engine:
        retrying, failed = engine.start(job(2), "retrying"), engine.start(job(1), "failed")
        until(lambda: waiting_on(retrying, "activity").next_attempt)
        until(lambda: failed.info().status == "failed")
    with Offline(store) as offline:
        assert offline.retry_now() == 1
        offline.get("failed").redrive()
    broken.clear()
    engine = open_engine(job, call)
    assert [engine.get(each).result(20) for each in ("retrying", "failed")] == [None, None]


def test_a_pause_holds_over_the_next_open_and_a_resume_ends_it(store, stopped, open_engine):
    stopped(waits())
    with Offline(store) as offline:
        offline.get("a").pause()
        offline.get("a").send("go", 1)
    with open_engine(waits) as engine:
        assert engine.get("a").info().status == "paused"
    with Offline(store) as offline:
        offline.get("a").resume()
    assert open_engine(waits).get("a").result(20) == 1


def test_a_stored_schedule_fires_once_an_engine_opens(store, open_engine):
    open_engine().close()
    with Offline(store, [limited]) as offline:
        offline.schedules.create("often", limited(), every=1)
    with Offline(store) as offline:
        offline.schedules.pause("often")
        offline.schedules.resume("often")
        due = offline.schedules.list()[0].next.timestamp()
        until(lambda: time.time() > due + 0.01)
        offline.schedules.resume("often")
        assert not list(offline.instances())
    engine = open_engine(limited)
    until(lambda: list(engine.instances("completed")))


@pytest.mark.parametrize("kind", [Offline, Reader])
def test_a_stream_ends_with_what_is_stored(store, stopped, kind):
    stopped(waits())
    with kind(store) as source:
        assert list(source.get("a").stream("log")) == ["waiting"]
        assert not source.status().is_running
        assert source.status().instances["running"] == 1


def test_it_never_shares_a_store_with_an_engine(store, open_engine):
    with open_engine(), pytest.raises(StoreLocked):
        Offline(store)
    with Offline(store), pytest.raises(StoreLocked):
        Engine(store)


def test_it_creates_no_store_and_runs_no_code(store, stopped):
    with pytest.raises(Refused, match="does not exist"):
        Offline(store)
    assert not store.exists()
    stopped(waits())
    with Offline(store) as offline, pytest.raises(Refused, match="needs a running engine"):
        offline.get("a").query("anything")
    with pytest.raises(Refused, match="closed"):
        offline.get("a")


def test_retry_now_of_a_run_that_backs_off_lasts_until_an_engine_opens(open_engine, store):
    is_up = []

    @workflow(retry=Retry(first_delay=3600))
    def job(ctx):
        return int(*is_up or ["down"])

    engine = open_engine(job)
    waiting_on(engine.start(job(), "it"), "start")
    engine.close()
    is_up.append("1")
    with Offline(store) as offline:
        assert offline.get("it").retry_now() == 1
    assert open_engine(job).get("it").result(20) == 1
