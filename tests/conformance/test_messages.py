from datetime import timedelta

import pytest

from durable_actors import (
    InstanceClosed,
    NotFound,
    Query,
    QueryFailed,
    Signal,
    TimedOut,
    Update,
    UpdateFailed,
    UpdateRejected,
    activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

number = Signal("number", int)
total = Query("total", int)
add = Update("add", int, args=[int])


@activity
def double(value: int) -> int:
    return 2 * value


@workflow
async def collect(ctx, count):
    return [await ctx.receive(number) for _ in range(count)]


@workflow
async def counter(ctx):
    added = []

    async def add_twice(amount: int) -> int:
        if amount == 13:
            raise ValueError("unlucky")
        added.append(await double(amount))
        return sum(added)

    def is_positive(amount: int):
        if amount <= 0:
            raise ValueError("not positive")

    ctx.on_query(total, lambda: sum(added))
    ctx.on_query("share", lambda parts: sum(added) / parts)
    ctx.on_update(add, add_twice, validate=is_positive)
    await ctx.receive("stop")
    return added


def stopped(handle):
    handle.send("stop")
    return handle.result(PATIENCE)


def test_timers_take_at_least_their_time(host):
    @workflow
    async def nap(ctx):
        began = ctx.now()
        await ctx.sleep(0.1)
        between = ctx.now()
        await ctx.sleep_until(began + timedelta(seconds=0.2))
        await ctx.sleep_until(began)
        await ctx.sleep(0)
        return between - began, ctx.now() - began

    first, both = host.run(nap())
    assert first >= timedelta(seconds=0.1)
    assert both >= timedelta(seconds=0.2)


def test_signals_arrive_in_order(host):
    handle = host.start(collect(5))
    for value in range(5):
        handle.send(number, value)
    assert handle.result(PATIENCE) == [0, 1, 2, 3, 4]


def test_a_receive_that_timed_out_takes_nothing_more(host):
    @workflow
    async def impatient(ctx):
        try:
            await ctx.receive(number, timeout=0.1)
        except TimedOut:
            ctx.set_progress("timed out")
        return await ctx.receive(number)

    handle = host.start(impatient())
    until(lambda: handle.info().progress == "timed out")
    handle.send(number, 1)
    assert handle.result(PATIENCE) == 1


def test_a_receive_that_lost_a_race_takes_nothing(host):
    @workflow
    async def choose(ctx):
        winner = await ctx.race(ctx.receive(number), ctx.receive("word"), ctx.sleep(3600))
        return winner.result(), await ctx.receive(number)

    handle = host.start(choose())
    handle.send("word", "first")
    handle.send(number, 2)
    assert handle.result(PATIENCE) == ("first", 2)


def test_a_repeated_signal_key_is_ignored_even_after_the_close(host):
    handle = host.start(collect(2))
    for value, key in [(1, "a"), (2, "a"), (3, "b")]:
        handle.send(number, value, key=key)
    assert handle.result(PATIENCE) == [1, 3]
    handle.send(number, 3, key="b")


def test_a_closed_instance_takes_no_signal(host):
    handle = host.start(collect(0))
    handle.result(PATIENCE)
    with pytest.raises(InstanceClosed):
        handle.send(number, 1)


def test_a_signal_of_the_wrong_type_is_set_aside(host):
    handle = host.start(collect(1))
    handle.send("number", "one")
    handle.send(number, 1)
    assert handle.result(PATIENCE) == [1]
    assert handle.info().set_aside_signals == {"number": 1}


def test_a_signal_comes_with_the_start_or_to_the_open_instance(host):
    engine = host.open(collect)
    for value in (1, 2):
        handle = engine.start(collect(2), id=host.id("one"), signal=(number, value))
    assert handle.result(PATIENCE) == [1, 2]


def test_signal_handlers_may_await_and_wake_wait_until(host):
    @workflow
    async def listen(ctx):
        heard = []

        async def hear(value):
            heard.append(await double(value))

        ctx.on_signal(number, hear)
        await ctx.wait_until(lambda: len(heard) == 2)
        return sorted(heard)

    handle = host.start(listen(), double)
    handle.send(number, 1)
    handle.send(number, 2)
    assert handle.result(PATIENCE) == [2, 4]


def test_wait_until_times_out(host):
    @workflow
    async def hope(ctx):
        try:
            await ctx.wait_until(lambda: False, timeout=0.1)
        except TimedOut:
            return "timed out"

    assert host.run(hope()) == "timed out"


def test_one_instance_signals_another(host):
    @workflow
    async def tell(ctx, other):
        await ctx.send(other, number, 1)
        await ctx.send(other, number, 2)

    listener = host.start(collect(2), tell)
    host.engine.start(tell(listener.id)).result(PATIENCE)
    assert listener.result(PATIENCE) == [1, 2]


def test_a_send_to_nobody_fails(host):
    @workflow
    async def tell(ctx, other):
        try:
            await ctx.send(other, number, 1)
        except NotFound:
            return "not found"

    assert host.run(tell(host.id("nobody"))) == "not found"


def test_queries_are_answered_while_open_and_once_closed(host):
    handle = host.start(counter(), double)
    assert handle.query(total) == 0
    handle.update(add, 3)
    assert handle.query("share", 2) == 3
    stopped(handle)
    assert host.open(counter, double).get(handle.id).query(total) == 6


def test_a_query_that_raises_harms_nothing(host):
    handle = host.start(counter(), double)
    with pytest.raises(QueryFailed) as raised:
        handle.query("share", 0)
    assert raised.value.matches(ZeroDivisionError)
    assert stopped(handle) == []


def test_an_update_is_applied_once_for_each_key(host):
    handle = host.start(counter(), double)
    assert [handle.update(add, 1, key=key) for key in "aab"] == [2, 2, 4]
    assert handle.update_result("a", add) == 2
    assert stopped(handle) == [2, 2]


def test_a_validator_rejects_an_update(host):
    handle = host.start(counter(), double)
    with pytest.raises(UpdateRejected, match="not positive"):
        handle.update(add, -1)
    assert stopped(handle) == []


def test_an_update_that_raises_fails_alone(host):
    handle = host.start(counter(), double)
    with pytest.raises(UpdateFailed) as raised:
        handle.update(add, 13)
    assert raised.value.matches(ValueError)
    assert stopped(handle) == []


def test_a_closed_instance_takes_no_update(host):
    handle = host.start(counter(), double)
    stopped(handle)
    with pytest.raises(InstanceClosed):
        handle.update(add, 1)
