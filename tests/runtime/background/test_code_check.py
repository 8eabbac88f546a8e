"""After a deploy, the engine finds out by itself which waiting instances the new code blocks."""

import importlib
import os
import sys
from random import Random

import pytest

from durable_actors import Blocked, Engine, Signal, StoreFull, activity, workflow
from durable_actors.codecs import Offload
from durable_actors.hosts.reader import Reader
from durable_actors.model.settings import Settings
from durable_actors.runtime.background import chores, sources
from durable_actors.store.store import Store
from durable_actors.testing.clock import VirtualClock
from durable_actors.testing.stage import Stage
from durable_actors.workflow.registry import Registry
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.no_audit

replayed = []
#: The clock of an engine that is turned by hand. Each replay takes a millisecond of it.
clocks = [VirtualClock(1.8e9)]


@activity
def echo(value):
    return value


def version(price, name="order"):
    @workflow(name=name)
    async def order(ctx, data=b""):
        replayed.append(ctx.instance_id)
        clocks[0].advance(0.001)
        await echo(price)
        await ctx.receive("go")
        return price

    return order


def fill(store, count, *flows, **settings):
    with Engine(store, [echo, *flows], **settings) as engine:
        calls = {f"{flow.name}-{n}": flow() for flow in flows for n in range(count)}
        for handle in engine.start_many(calls):
            waiting_on(handle, "signal")
    replayed.clear()


def statuses(store):
    with Reader(store) as reader:
        return {info.id: info.status for info in reader.instances()}


def work(store, *flows, until=lambda: False, **settings):
    """Open an engine that nobody talks to, and crash it once it rests. Returns how long it ran."""
    clock = clocks[0] = VirtualClock(1.8e9)
    stage = Stage(store, clock, Registry(flows), Settings.checked(settings), Random(0))
    while (wait := stage.time_to_wait()) < 3600 and not until():
        clock.advance(wait)
        stage.turn(lambda: True, lambda: None)
        assert not stage.loop.cache.live
    stage.crash()
    return clock.ticks()


def test_a_deploy_shows_what_it_blocks_and_a_rollback_unblocks(store, open_engine):
    other = version(1, "other")
    fill(store, 3, version(1), other)
    engine = open_engine(version(2), other)
    until(lambda: engine.status().instances["blocked"] == 3)
    assert all("with other arguments" in info.reason for info in engine.instances("blocked"))
    assert sorted(replayed) == ["order-0", "order-1", "order-2"]
    with pytest.raises(Blocked):
        engine.get("order-0").result()
    engine = open_engine(version(1), other)
    until(lambda: engine.status().instances["running"] == 6)
    engine.get("order-1").send("go")
    assert engine.get("order-1").result() == 1


def test_code_that_ran_while_the_check_rested_counts_as_a_deploy(store, monkeypatch):
    fill(store, 0, version(1))
    commit, refusals = Store.commit, [StoreFull("the disk is full.")]

    def failing_once(store, *arguments):
        if refusals:
            store.rollback()
            raise refusals.pop()
        commit(store, *arguments)

    monkeypatch.setattr(Store, "commit", failing_once)
    with Engine(store, [echo, other := version(2)]) as engine:
        until(lambda: not refusals and not engine.status().is_full)
        waiting_on(engine.start(other(), id="a"), "signal")
    work(store, version(1))
    assert statuses(store) == {"a": "blocked"}


def test_unchanged_code_writes_nothing_and_replays_only_what_it_has_blocked(store):
    fill(store, 3, version(1), other := version(1, "other"))
    work(store, version(2), other)
    replayed.clear()
    before = (store / "data.mdb").read_bytes()
    work(store, version(2), other)
    blocked = sorted(id for id, status in statuses(store).items() if status == "blocked")
    assert sorted(replayed) == blocked == ["order-0", "order-1", "order-2"]
    assert (store / "data.mdb").read_bytes() == before


def test_missing_code_shows_and_a_pause_outlasts_the_block(store, open_engine):
    fill(store, 1, version(1))
    engine = open_engine(version(1))
    engine.get("order-0").pause()
    engine.close()
    work(store)
    assert statuses(store) == {"order-0": "blocked"}
    work(store, version(1))
    assert statuses(store) == {"order-0": "paused"}


def test_it_takes_a_small_share_of_the_time_and_resumes_where_it_was(store):
    fill(store, 1500, version(1))
    took = work(store, version(2), until=lambda: len(replayed) > 1300)
    assert len(replayed) * 0.001 / took < 0.05
    replayed.clear()
    work(store, version(2))
    assert 0 < len(replayed) < 700
    assert set(statuses(store).values()) == {"blocked"}


def test_a_long_history_is_replayed_in_slices(store, monkeypatch):
    def counting(step):
        @workflow(name="count")
        async def count(ctx):
            for n in range(300):
                clocks[0].advance(0.001)
                await echo(n if n < 299 else step)
            await ctx.receive("go")

        return count

    fill(store, 1, counting(1))
    lengths, slice_ = [], chores.Background._slice

    def timed(*arguments):
        began = clocks[0].ticks()
        slice_(*arguments)
        lengths.append(clocks[0].ticks() - began)

    monkeypatch.setattr(chores.Background, "_slice", timed)
    work(store, counting(2))
    assert statuses(store) == {"count-0": "blocked"}
    assert max(lengths) < 2 * chores.SLICE


def test_it_fetches_no_blob(store, tmp_path, monkeypatch):
    codec, flow = Offload(tmp_path / "blobs", threshold=100), version(1)
    with Engine(store, [echo, flow], codec=codec) as engine:
        for name, data in {"small": b"", "large": bytes(1000)}.items():
            waiting_on(engine.start(flow(data), name), "signal")
    monkeypatch.setattr(Offload, "get", lambda *arguments: pytest.fail("a blob was fetched"))
    work(store, version(2), codec=codec)
    assert statuses(store) == {"small": "blocked", "large": "running"}


def test_code_that_hangs_is_given_up_and_the_check_goes_on(store, open_engine):
    @workflow(name="order")
    async def spinning(ctx, data=b""):
        while True:
            pass

    fill(store, 1, version(1))
    engine = open_engine(spinning, step_limit=0.1)
    [info] = until(lambda: list(engine.instances("blocked")))
    assert "step_limit" in info.reason
    engine = open_engine(version(1))
    until(lambda: engine.status().instances["running"])


FILES = {
    "shop": "from durable_actors import workflow\nfrom rules import total\n"
    "@workflow\ndef order(ctx): return total()\n",
    "rules": "from fees import FEE as F\ndef total():\n from taxes import TAX\n return F + TAX\n",
    "taxes": "TAX = 1\ndef later():\n from \\\n zölle import (  # (a)\n z)\n"
    " importlib.import_module('levies')\n",
    "zölle": "z = 1\n",
    "levies": "LEVY = 1\n",
    "fees": "FEE = 1.5\n",
    "unrelated": "def other(): ...\n",
}


@pytest.mark.parametrize("changed", FILES)
def test_a_workflows_source_is_all_of_the_application_that_it_imports(
    tmp_path, monkeypatch, changed
):
    monkeypatch.syspath_prepend(tmp_path)
    for name, text in FILES.items():
        (tmp_path / f"{name}.py").write_text(text)
        monkeypatch.delitem(sys.modules, name, raising=False)
    try:
        registry = Registry(map(importlib.import_module, FILES))
        before = sources.digests(registry)
        os.utime(tmp_path / "fees.py", (0, 0))
        assert sources.digests(registry) == before
        (tmp_path / f"{changed}.py").write_text(FILES[changed] + "# changed")
        assert (sources.digests(registry) == before) == (changed == "unrelated")
    finally:
        for name in FILES:
            del sys.modules[name]


def test_the_time_for_cleanup_starts_again_after_a_rollback(open_engine, clock):
    @workflow(cleanup_timeout=100)
    async def tidy(ctx):
        try:
            await ctx.receive("go")
        finally:
            await ctx.receive("never")

    handle = open_engine(tidy).start(tidy(), id="a")
    waiting_on(handle, "signal", "go")
    handle.cancel()
    waiting_on(handle, "signal", "never")
    engine = open_engine()
    until(lambda: engine.status().instances["blocked"])
    clock.advance(200)
    assert [engine.status().instances["blocked"] for _ in range(2)] == [1, 1]
    engine = open_engine(tidy)
    until(lambda: engine.status().instances["running"])
    clock.advance(200)
    until(lambda: engine.status().instances["cancelled"])


@pytest.mark.slow
def test_in_a_full_store_the_check_leaves_room_for_work_and_a_rollback_clears_it(store, caplog):
    flow = version(1)
    with Engine(store, [echo, flow], max_size=2**21) as engine, pytest.raises(StoreFull):
        while True:
            waiting_on(last := engine.start(flow()), "signal")
    with Engine(store, [version(2)], max_size=2**21) as engine:
        until(lambda: "waits for room" in caplog.text, 60)
        assert engine.status().instances["blocked"] > 10
        engine.get(last.id).pause()
    with Engine(store, [flow], max_size=2**21) as engine:
        until(lambda: not engine.status().instances["blocked"], 50)


def test_a_block_whose_cause_lay_outside_the_source_is_cleared_by_the_next_engine(
    store, monkeypatch
):
    @workflow(name="order")
    async def order(ctx):
        await echo(int(os.environ["PRICE"]))
        await ctx.receive("go")

    fill(store, 2, version(1))
    for price, status in (("2", "blocked"), ("1", "running")):
        monkeypatch.setenv("PRICE", price)
        work(store, order)
        assert set(statuses(store).values()) == {status}


def test_it_wakes_an_instance_whose_new_code_may_take_a_signal_that_was_set_aside(open_engine):
    def typed(name):
        kind = {"int": int, "str": str}[name]

        @workflow
        async def flow(ctx):
            return name, await ctx.receive(Signal("shipped", kind))

        return flow

    open_engine(flow := typed("int")).start(flow(), "it").send("shipped", "TRK1")
    engine = open_engine(typed("str"))
    until(lambda: engine.status().instances["completed"])
    assert engine.get("it").result() == ("str", "TRK1")
