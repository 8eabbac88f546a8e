from datetime import UTC, datetime

import pytest

from durable_actors import InstanceClosed, NotFound, Signal, TimedOut, workflow
from tests.waiting import until, waiting_on
from tests.workflow.scene import LONG, Gates, recorded


def send(handle, *signals):
    for name, value in signals:
        handle.send(name, value)


def test_signals_queue_per_name_and_those_unread_at_the_close_are_shown(start):
    @workflow
    async def flow(ctx):
        await ctx.receive("go")
        return [await ctx.receive(name) for name in "baa"]

    send(start(flow()), ("a", 1), ("b", 2), ("a", 3), ("a", 4), ("c", 5))
    handle = start(flow())
    handle.send("go")
    assert handle.result() == [2, 1, 3]
    assert start(flow()).info().unread_signals == {"a": 1, "c": 1}


@pytest.mark.parametrize("how", ["forgotten", "lost", "timed out", "cancelled", "lost in a gather"])
def test_a_wait_that_no_branch_is_blocked_on_takes_nothing(start, how):
    @workflow
    async def flow(ctx):
        wait = ctx.receive("a", timeout=0 if how == "timed out" else None)
        if how == "cancelled":
            wait.cancel()
        elif how == "timed out":
            await ctx.gather(wait, return_exceptions=True)
        elif how != "forgotten":
            await ctx.race(wait if how == "lost" else ctx.gather(wait), ctx.sleep(0))
        await ctx.receive("go")
        return await ctx.receive("a")

    handle = start(flow())
    waiting_on(handle, "signal", "go")
    assert [wait.name for wait in handle.info().waiting_on] == ["go"]
    send(handle, ("a", 1), ("go", None))
    assert handle.result(10) == 1


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_race_of_receives_takes_only_the_oldest_signal(start, order):
    @workflow
    async def flow(ctx):
        await ctx.receive("go")
        return (await ctx.race(ctx.receive("a"), ctx.receive("b"))).result()

    handle = start(flow())
    send(handle, *((name, name) for name in order), ("go", None))
    assert handle.result() == order[0]
    assert handle.info().unread_signals == {order[1]: 1}


@pytest.mark.parametrize("signal_first", [True, False])
def test_a_late_race_between_a_signal_and_an_activity_follows_the_history(
    start, gates, signal_first
):
    @workflow
    async def flow(ctx):
        race = ctx.race(Gates.wait("activity"), ctx.receive("a"))
        await ctx.receive("go")
        return (await race).result()

    handle = start(flow())
    if signal_first:
        handle.send("a", "signal")
    gates.opened.add("activity")
    recorded(handle, "activity_completed")
    handle = start(flow())
    send(handle, ("a", "later"), ("go", None))
    assert handle.result() == ("signal" if signal_first else "activity")


def test_a_losing_gather_keeps_its_signal_and_a_spare_one_does_not_stall_the_race(start, gates):
    @workflow
    async def flow(ctx):
        taken = ctx.receive("a")
        winner = await ctx.race(ctx.gather(taken, ctx.receive("b")), Gates.wait("activity"))
        return winner.result(), taken.result()

    handle = start(flow())
    send(handle, ("a", 1), ("a", 2))
    gates.opened.add("activity")
    assert handle.result(10) == ("activity", 1)
    assert handle.info().unread_signals == {"a": 1}


@pytest.mark.parametrize("in_time", [True, False])
def test_a_late_await_takes_only_a_signal_recorded_before_its_deadline(start, in_time):
    @workflow
    async def flow(ctx):
        await ctx.receive("begin")
        wait = ctx.receive("a", timeout=0.001)
        await ctx.receive("go")
        try:
            return await wait
        except TimedOut:
            return "timed out"

    handle = start(flow())
    send(handle, *[("a", "early")] * in_time, ("begin", None))
    recorded(handle, "timer_fired")
    handle = start(flow())
    send(handle, ("a", "late"), ("go", None))
    assert handle.result() == ("early" if in_time else "timed out")
    assert handle.info().unread_signals == {"a": 1}


def test_a_deadline_that_passed_during_downtime_comes_before_a_later_signal(start):
    @workflow
    async def flow(ctx):
        try:
            return await ctx.receive("a", timeout=0.2)
        except TimedOut:
            return "timed out", await ctx.receive("a")

    handle = start(flow())
    recorded(handle, "receive_started")
    since = next(e.time for e in handle.history() if e.kind == "receive_started")
    start.engine.close(grace=0)
    until(lambda: (datetime.now(UTC) - since).total_seconds() > 0.3)
    handle = start(flow())
    handle.send("a", "late")
    assert handle.result() == ("timed out", "late")


def test_a_signal_that_was_sent_again_corrected_stays_aside_if_later_code_would_take_it(start):
    def version(kind):
        @workflow
        async def flow(ctx):
            return [await ctx.receive(Signal("a", kind), timeout=LONG) for _ in range(2)]

        return flow()

    start(version(int)).send_many("a", ["one", 1])
    handle = start(version(int | str))
    handle.send("a", 2)
    assert handle.result() == [1, 2]
    assert handle.info().set_aside_signals == {"a": 1}
    assert "signal 'a'" in handle.info().notes[0]


@workflow
async def listener(ctx):
    return [await ctx.receive("a"), await ctx.receive("a")]


def test_a_send_arrives_once_across_a_restart_and_even_if_the_run_returns_at_once(start):
    @workflow
    async def flow(ctx):
        await ctx.receive("begin")
        await ctx.send("other", "a", 1)
        await ctx.receive("go")
        ctx.send("other", "a", 2)

    handle = start(flow(), listener)
    start.engine.start(listener(), id="other")
    handle.send("begin")
    waiting_on(handle, "signal", "go")
    start(flow(), listener).send("go")
    assert start.engine.get("other").result() == [1, 2]


def test_a_send_to_a_missing_or_closed_instance_fails(start):
    done = workflow(lambda ctx: None, name="done")

    @workflow
    async def flow(ctx):
        await ctx.call(done(), id="closed")
        sends = ctx.send("missing", "a"), ctx.send("closed", "a")
        return [type(e).__name__ for e in await ctx.gather(*sends, return_exceptions=True)]

    assert start(flow(), done).result() == [NotFound.__name__, InstanceClosed.__name__]
