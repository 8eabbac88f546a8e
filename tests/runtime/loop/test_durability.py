import contextlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pytest

from durable_actors import (
    Context,
    NotFound,
    Retry,
    StoreFull,
    activity,
    current_activity,
    workflow,
)
from durable_actors.runtime.turn import outbox
from durable_actors.store import store as store_module
from tests.waiting import kinds, until, waiting_on

runs = Counter()


@pytest.fixture(autouse=True)
def no_runs_yet():
    runs.clear()


@activity(retry=Retry(first_delay=0.001))
def double(n: int) -> int:
    me = current_activity()
    runs[me.key, me.attempt] += 1
    if n % 3 == 2 and me.attempt == 1:
        raise OSError("once")
    return 2 * n


@workflow
async def child(ctx: Context, n: int) -> int:
    await ctx.sleep(0.001)
    return await double(n)


@workflow
async def on_signal(ctx: Context) -> int:
    return await double(await ctx.receive("go"))


@workflow
async def family(ctx: Context, size: int) -> int:
    results = await ctx.gather(*(child(n) for n in range(size)))
    return sum(results) + await double(await ctx.receive("go"))


CODE = (double, child, on_signal, family)


def test_nothing_is_acknowledged_dispatched_or_shown_before_its_commit(open_engine, disk):
    engine = open_engine(*CODE)
    handle = engine.start(on_signal())
    with ThreadPoolExecutor() as pool:
        disk.flowing.clear()
        sent = pool.submit(handle.send, "go", 1)
        until(lambda: disk.is_holding)
        shown = pool.submit(kinds, handle)
        until(lambda: engine._parts.driver.loop.requests)
        assert not (sent.done() or shown.done() or runs)
        disk.is_full = lambda: True
        disk.flowing.set()
        with pytest.raises(StoreFull):
            sent.result()
        assert "signal_received" not in shown.result()
    disk.is_full = lambda: False
    handle.send("go", 3)
    assert (handle.result(), runs.total()) == (6, 1)


def test_a_start_whose_commit_fails_leaves_nothing(open_engine, disk):
    engine = open_engine(*CODE)
    disk.is_full = lambda: True
    with pytest.raises(StoreFull):
        engine.start(child(1), id="a")
    with pytest.raises(NotFound):
        engine.get("a")
    disk.is_full = lambda: False
    assert engine.start(child(3), id="a").result() == 6


def test_a_full_store_can_be_read_and_carries_on_when_there_is_room(open_engine, disk, clock):
    @workflow
    async def nap(ctx: Context) -> str:
        await ctx.sleep(100)
        return "rested"

    handle = open_engine(nap).start(nap())
    disk.is_full = lambda: True
    clock.advance(101)
    assert handle.info().waiting_on[0].kind == "timer"
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.02)
    with ThreadPoolExecutor() as pool:
        result, before = pool.submit(handle.result), disk.failures
        until(lambda: disk.failures > before + 3)
        disk.is_full = lambda: False
        assert result.result() == "rested"


def persist(action, *arguments, **keywords):
    while True:
        with contextlib.suppress(StoreFull):
            return action(*arguments, **keywords)


@pytest.mark.parametrize(("seed", "cache_size"), list(enumerate([0, 1, 2000] * 2)))
def test_work_is_done_exactly_once_through_random_failed_commits(
    open_engine, disk, monkeypatch, seed, cache_size
):
    monkeypatch.setattr(store_module, "FOLD_RECORDS", 5)
    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 3)
    engine, random = open_engine(*CODE, cache_size=cache_size), Random(seed)
    disk.is_full = lambda: random.random() < 0.3
    handles = [persist(engine.start, family(n)) for n in range(6)]
    for handle in handles:
        persist(handle.send, "go", 5)
    assert [handle.result(20) for handle in handles] == [n * (n - 1) + 10 for n in range(6)]
    assert disk.failures
    assert set(runs.values()) == {1}
    assert not any(handle.info().unread_signals for handle in handles)


def test_letters_beyond_a_turns_budget_arrive_once_and_in_order(open_engine, disk, monkeypatch):
    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 2)

    @workflow
    async def collect(ctx: Context) -> list[int]:
        return [await ctx.receive("n") for _ in range(30)]

    @workflow
    async def scatter(ctx: Context) -> None:
        for n in range(30):
            ctx.send("collector", "n", n)

    engine = open_engine(collect, scatter)
    waiting_on(engine.start(collect(), id="collector"), "signal")
    commits = iter(range(3))
    disk.is_full = lambda: next(commits, None) is None
    engine.start(scatter())
    until(lambda: disk.failures)
    engine.close()
    disk.is_full = lambda: False
    collector = open_engine(collect, scatter).get("collector")
    assert collector.result(20) == list(range(30))
    assert not collector.info().unread_signals
