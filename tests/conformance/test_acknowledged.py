"""What an engine has accepted stays, and what it has refused leaves nothing behind."""

import asyncio
import dataclasses
import itertools
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    ActivityFailed,
    AlreadyExists,
    NotFound,
    Retry,
    Signal,
    activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on

item = Signal("item", int)


@workflow
async def batch(ctx, count):
    await ctx.receive("go")
    return [await ctx.receive(item) for _ in range(count)]


@workflow
async def other(ctx):
    return await ctx.receive(item)


@workflow
async def log(ctx):
    added = []
    ctx.on_update("add", added.append)
    ctx.on_query("added", lambda: added)
    await ctx.receive("go")
    return added


def finish(handle):
    handle.send("go")
    return handle.result(PATIENCE)


def test_a_refused_batch_starts_nothing(host):
    engine, ids = host.open(batch), [host.id(str(n)) for n in range(25)]
    engine.start(batch(0), id=ids[-1])
    with pytest.raises(AlreadyExists, match=ids[-1]):
        engine.start_many({name: batch(1) for name in ids})
    for name in ids[:-1]:
        with pytest.raises(NotFound):
            engine.get(name)


@pytest.mark.parametrize("if_exists", ["same", "attach", "replace"])
def test_a_signal_key_makes_a_start_with_a_signal_safe_to_repeat(host, if_exists):
    engine = host.open(batch)

    def start(value):
        given = {"signal": (item, value), "signal_key": f"key-{value}"}
        return engine.start(batch(2), host.id("one"), if_exists, **given)

    handle, *_ = [start(value) for value in (1, 1, 2, 2)]
    assert finish(handle) == [1, 2]
    assert start(1).info().run_id == start(2).info().run_id == handle.info().run_id
    assert handle.info().unread_signals == {}


def test_a_replacement_with_a_signal_inherits_unread_signals_and_keys(host, caplog):
    @workflow
    async def first_only(ctx, count):
        await ctx.receive("go")
        taken = [await ctx.receive(item) for _ in range(count)]
        if count == 1:
            await ctx.send(ctx.instance_id, item, 4)
        return taken

    engine, name = host.open(first_only), host.id("one")
    old = engine.start(first_only(1), name, signal=(item.name, "no number"))
    for value in (1, 2, 2, 3):
        old.send(item, value, key=f"key-{value}")
    assert finish(old) == [1]
    new = engine.start(first_only(5), name, "replace", signal=(item, 5))
    new.send(item, 1, key="key-1")
    new.send(item, 6)
    assert finish(new) == [2, 3, 4, 5, 6]
    assert new.info().set_aside_signals == {"item": 1}
    assert "drops" not in caplog.text


def make_till(seen, **options):
    """Its handlers wait until it is opened, and one of them may fail it."""

    @activity
    def note(what):
        seen.append(what)

    @workflow(**options)
    async def till(ctx, has_undo=False):
        state, due = set(), []

        async def pay(who):
            if who == "fails":
                raise ValueError(who)
            if who == "opens":
                return state.add("open")
            if who == "tells":
                due.append(who)
            await ctx.wait_until(lambda: state)
            await note(who)

        if has_undo:
            ctx.undo(note("undone"))
        ctx.on_signal("pay", pay)
        await ctx.wait_until(lambda: due or state)
        if due:
            await note("told")
        await ctx.wait_until(lambda: state)

    return till, note


@pytest.mark.parametrize("has_undo", [False, True])
def test_a_replacement_gets_the_signal_whose_handler_a_failure_cut_short(host, has_undo):
    till, note = make_till(seen := [])
    engine = host.open(till, note)

    def pay(who):
        given = {"signal": ("pay", who), "signal_key": who}
        return engine.start(till(has_undo), host.id("one"), "replace", **given)

    pay("alice")
    failed = pay("fails")
    until(lambda: failed.info().closed, PATIENCE)
    assert (failed.info().unread_signals, failed.info().notes) == ({"pay": 1}, [])
    for who in ("bob", "alice", "fails"):
        pay(who)
    pay("opens").result(PATIENCE)
    assert sorted(seen) == ["alice", "bob", *["undone"] * has_undo]


def test_the_next_attempt_gets_such_a_signal_unless_it_may_have_had_an_effect(host):
    till, note = make_till(seen := [], retry=Retry(first_delay=0.01))
    handle = host.open(till, note).start(till())
    handle.send("pay", "tells")
    until(lambda: seen, PATIENCE)
    for who in ("alice", "fails"):
        handle.send("pay", who)
    until(lambda: handle.info().run > 1, PATIENCE)
    handle.send("pay", "opens")
    handle.result(PATIENCE)
    assert seen == ["told", "alice"]
    assert "the failure cut short the handling of 1 of signal 'pay'" in handle.info().notes


@pytest.mark.parametrize(
    ("how", "unread"),
    [("shared call", 2), ("slow cleanup", 2), ("undo", 0), ("receive", 0), ("own error", 1)],
)
def test_which_signals_a_failure_returns(host, gate, how, unread):
    @activity
    def log_in():
        gate.wait(PATIENCE)
        raise OSError

    @activity
    def refund():
        pass

    limits = {"timeout": 2, "cleanup_timeout": 0.1} if how == "slow cleanup" else {}

    @workflow(**limits)
    async def till(ctx):
        session, taken = ctx.call(log_in()), []

        async def pay(who):
            taken.append(who)
            if how == "undo":
                ctx.undo(refund())
            if how == "receive":
                await ctx.receive("amount")
            try:
                await session
            except ActivityFailed:
                if how == "own error" and who == "alice":
                    raise ValueError(who) from KeyError()
                raise
            finally:
                if limits:
                    await ctx.sleep(60)

        ctx.on_signal("pay", pay)
        ctx.on_query("taken", lambda: len(taken))
        await ctx.sleep(60)

    handle = host.open(till, log_in, refund).start(till(), signal=("pay", "alice"))
    handle.send("pay", "bob")
    for cents in (1, 2):
        handle.send("amount", cents)
    if not limits:
        until(lambda: handle.query("taken") == 2, PATIENCE)
        gate.set()
    until(lambda: handle.info().closed, PATIENCE)
    assert handle.info().unread_signals.get("pay", 0) == unread


@pytest.mark.parametrize("how", ["replace", "retry"])
def test_a_returned_signal_is_not_validated_again(host, how):
    seen = []

    @dataclasses.dataclass
    class Sale:
        cents: int
        id: uuid.UUID = dataclasses.field(default_factory=uuid.uuid4)

    @workflow(retry=Retry(first_delay=0.01) if how == "retry" else None)
    async def till(ctx):
        async def sell(sale: Sale):
            seen.append((ctx.run_id, sale.id))
            await ctx.sleep(60)

        ctx.on_signal("sale", sell)
        ctx.on_signal("fail", lambda: int("no number"))
        await ctx.sleep(60)

    engine, name = host.open(till), host.id("one")
    handle = engine.start(till(), name, signal=("sale", {"cents": 5}))
    handle.send("fail")
    if how == "replace":
        until(lambda: handle.info().closed, PATIENCE)
        engine.start(till(), name, "replace", signal=("other", None))
    until(lambda: len(dict(seen)) == 2, PATIENCE)
    assert len({made_up for _, made_up in seen}) == 1


def test_a_timeout_returns_such_a_signal_too(host):
    till, note = make_till([], timeout=0.5)
    handle = host.open(till, note).start(till(), signal=("pay", "alice"))
    until(lambda: handle.info().closed, PATIENCE)
    assert handle.info().unread_signals == {"pay": 1}


@pytest.mark.parametrize("why", ["cancel", "terminate", "other workflow", "no signal"])
def test_any_other_replacement_logs_what_it_drops(host, caplog, why):
    engine, name = host.open(batch, other), host.id("one")
    old = engine.start(batch(0), name, signal=(item, 1))
    waiting_on(old, "signal")
    getattr(old, why, lambda: finish(old))()
    until(lambda: old.info().closed)
    call = other() if why == "other workflow" else batch(1)
    new = engine.start(call, name, "replace", signal=None if why == "no signal" else (item, 2))
    if why == "no signal":
        new.send(item, 2)
    assert (new.result(PATIENCE) if why == "other workflow" else finish(new)[0]) == 2
    until(lambda: "1 unread of signal 'item'" in caplog.text)


def test_racing_replacements_lose_and_repeat_no_signal(host):
    seen = []

    @activity
    def note(value):
        seen.append(value)

    @workflow
    async def one(ctx):
        await note(await ctx.receive(item))

    engine, fillers = host.open(one, note), itertools.count(-1, -1)

    def send(value):
        engine.start(one(), host.id("one"), "replace", signal=(item, value))

    def has_drained():
        """Each instance takes one signal, so it takes more of them to push the rest through."""
        if engine.get(host.id("one")).info().closed:
            send(next(fillers))
        return any(value < 0 for value in seen)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(send, range(16)))
    until(has_drained, PATIENCE)
    assert sorted(value for value in seen if value >= 0) == list(range(16))


def test_updates_that_nobody_waits_for_are_sent_in_order(host):
    handle = host.start(log())
    waiting_on(handle, "signal")
    for value in range(5):
        try:
            handle.update("add", value, timeout=0)
        except TimeoutError:
            continue
    assert finish(handle) == [0, 1, 2, 3, 4]


def test_an_async_update_with_no_time_to_wait_outlives_its_engine(host):
    async def main():
        async with host.make_async([log]) as engine:
            handle = await engine.start(log())
            await handle.query("added")
            with pytest.raises(TimeoutError):
                await handle.update("add", 4, timeout=0)
            return handle.id

    name = asyncio.run(main())
    assert finish(host.open(log).get(name)) == [4]


@pytest.mark.parametrize("count", [3, 100])
@pytest.mark.parametrize("rolls_over", [False, True])
def test_a_receive_does_not_overtake_older_signals_that_have_a_handler(host, count, rolls_over):
    @workflow
    async def basket(ctx, is_first):
        if is_first:
            await ctx.receive("go")
            if rolls_over:
                ctx.continue_as_new(basket(False))
        items = []
        ctx.on_signal("item", items.append)
        await ctx.receive("checkout")
        return list(items)

    handle = host.start(basket(True))
    handle.send_many("item", range(count))
    handle.send("checkout")
    handle.send("item", "late")
    handle.send("go")
    assert handle.result(PATIENCE) == list(range(count))
