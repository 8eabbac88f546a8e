"""`Retention(keys=, streams=)` keeps a long-lived instance bounded."""

import os
import pickle

import pytest

from durable_actors import (
    BadValue,
    Client,
    Context,
    NotFound,
    Retention,
    StoreFull,
    StreamTrimmed,
    maintenance,
    testing,
    workflow,
)
from durable_actors.codecs import Offload
from durable_actors.runtime.loop import expiry
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.store import Store
from tests.waiting import until

HOUR = 3600


@workflow
async def account(ctx: Context, total: int = 0) -> int:
    ctx.on_query("total", lambda: total)
    ctx.on_update("echo", lambda value: value)
    for _ in range(200):
        if (item := await ctx.receive("add")) is None:
            return total
        total += 1
        if item:
            ctx.publish(*item)
    ctx.continue_as_new(account(total))


@pytest.fixture
def later(clock):
    def later(engine, seconds):
        """Move the clock on, and wait for all that then expires to be deleted."""
        clock.advance(seconds)
        loop = engine._parts.driver.loop

        def is_done():
            engine.status()
            uptime, state = loop.services.batch.now.uptime, loop._expiry
            return not state._is_asked and state._due is not None and state._due > uptime

        until(is_done)

    return later


def test_a_key_lasts_for_its_time_and_then_goes(open_engine, later):
    engine = open_engine(account, retention=Retention(keys=HOUR))
    handle = engine.start(account())
    handle.send("add", (), key="old")
    assert handle.update("echo", 1, key="old") == 1
    later(engine, 0.9 * HOUR)
    handle.send("add", (), key="old")
    handle.send("add", (), key="new")
    assert (handle.query("total"), handle.update("echo", 2, key="old")) == (2, 1)
    later(engine, 0.4 * HOUR)
    handle.send("add", (), key="new")
    assert handle.query("total") == 2
    with pytest.raises(NotFound):
        handle.update_result("old")
    handle.send("add", (), key="old")
    assert handle.query("total") == 3
    later(engine, 2 * HOUR)
    handle.send("add", (), key="new")
    assert handle.query("total") == 4


def test_downtime_and_a_wrong_clock_expire_nothing(open_engine, clock, later):
    open_engine(account).start(account(), id="a").send("add", (), key="k")
    open_engine().close()
    clock.advance(100 * HOUR)
    engine = open_engine(account, retention=Retention(keys=HOUR))
    clock.step_wall(100 * HOUR)
    later(engine, 1)
    engine.get("a").send("add", (), key="k")
    assert engine.get("a").query("total") == 1


def test_a_reader_behind_the_trimmed_part_is_told(open_engine, later):
    engine = open_engine(account, retention=Retention(streams=HOUR))
    handle = engine.start(account())
    handle.send_many("add", [(name, number) for number in range(600) for name in "ab"])
    until(lambda: handle.query("total") == 1_200)
    later(engine, 0.8 * HOUR)
    handle.send("add", ("a", "new"))
    later(engine, 0.5 * HOUR)
    for name in "ab":
        with pytest.raises(StreamTrimmed, match="items 5 to 599") as caught:
            next(handle.stream(name, 5))
        assert pickle.loads(pickle.dumps(caught.value)).first == 600
    handle.send("add", ("b", "newer"))
    handle.send("add", None)
    assert [list(handle.stream(name, 600)) for name in "ab"] == [["new"], ["newer"]]


def test_a_closed_instance_keeps_all_until_it_is_purged(open_engine, later):
    engine = open_engine(account, retention=Retention(keys=HOUR, streams=HOUR))
    handle = engine.start(account())
    handle.send("add", ("a", 1))
    handle.update("echo", 1, key="k")
    handle.send("add", None)
    later(engine, 100 * HOUR)
    assert (list(handle.stream("a")), handle.update_result("k")) == ([1], 1)


def test_the_keys_of_a_line_of_replacements_expire(open_engine, later):
    engine = open_engine(account, retention=Retention(keys=HOUR))

    def replace(key):
        signal = {"signal": ("add", None), "signal_key": key}
        handle = engine.start(account(), id="a", if_exists="replace", **signal)
        handle.result()
        return handle.info().run_id

    for key in "abc":
        last = replace(key)
    assert replace("a") == last
    later(engine, 2 * HOUR)
    assert replace("a") != last


@pytest.mark.no_audit
def test_a_store_that_keys_have_filled_recovers(open_engine, later):
    settings = {"max_size": 2 * 2**20, "keep_runs": 1}
    handle = open_engine(account, **settings).start(account(), id="a")
    with pytest.raises(StoreFull):
        while True:
            handle.send("add", ("a", os.urandom(100)), key=os.urandom(100).hex())
    engine = open_engine(account, retention=Retention(keys=HOUR, streams=HOUR), **settings)
    handle = engine.get("a")
    for _ in range(4):
        later(engine, 2 * HOUR)
        for _ in range(500):
            handle.send("add", ("a", os.urandom(100)), key=os.urandom(100).hex())


@pytest.mark.no_audit
def test_a_pass_is_sliced_and_looks_at_a_key_five_times_at_most(open_engine, later, monkeypatch):
    engine = open_engine(account, retention=Retention(keys=HOUR))
    handle, looks, slices = engine.start(account()), [], []
    rows, on_expire = expiry.Expiry._rows, engine._parts.driver.loop._router._others[expiry.Expire]
    monkeypatch.setattr(expiry.Expiry, "_rows", lambda *a: (looks.append(r) or r for r in rows(*a)))
    monkeypatch.setattr(expiry, "SLICE", 5)
    monkeypatch.setattr(expiry, "_PER_NEW_ROW", 0)
    engine._parts.driver.loop._router._others[expiry.Expire] = lambda r: slices.append(on_expire(r))
    for number in range(200):
        handle.send("add", (), key=str(number))
        later(engine, HOUR / 40)
    assert 200 < len(looks) <= 5 * 200
    assert len(slices) >= len(looks) / 5


def test_blobs_of_expired_items_go(open_engine, later, tmp_path):
    @workflow
    async def camera(ctx: Context) -> None:
        ctx.on_update("frame", lambda: bytes(2_000))
        ctx.publish("frames", bytes(2_000))
        await ctx.receive("next")
        ctx.continue_as_new(camera())

    blobs, retention = tmp_path / "blobs", Retention(keys=HOUR, streams=HOUR)
    codec = Offload(blobs, threshold=1_000)
    engine = open_engine(camera, codec=codec, retention=retention, keep_runs=1)
    handle = engine.start(camera())
    handle.update("frame", key="k")
    handle.send("next")
    assert next(handle.stream("frames", 1))
    assert len(list(blobs.iterdir())) == 3
    later(engine, 2 * HOUR)
    until(lambda: not list(blobs.iterdir()))


def test_a_purge_leaves_nothing_in_the_queue(open_engine, store):
    engine = open_engine(account)
    handle = engine.start(account())
    handle.send("add", ("a", 1), key="k")
    handle.terminate()
    handle.purge()
    engine.close()
    opened = Store(store)
    left = [list(Tables(opened).expiring(kind)) for kind in (b"k", b"s")]
    opened.close()
    assert left == [[], []]


def test_a_reader_that_outlives_a_restore_is_told(open_engine, store, tmp_path):
    engine = open_engine(account)
    engine.start(account(), id="a").send("add", ("a", "kept"))
    maintenance.backup(store, tmp_path / "backup")
    engine.get("a").send("add", ("a", "lost"))
    with Client(store) as client:
        reader = client.get("a").stream("a")
        assert [next(reader), next(reader)] == ["kept", "lost"]
        engine.close()
        maintenance.restore(tmp_path / "backup", store)
        open_engine(account).get("a").send_many("add", [("a", "other"), ("a", "more")])
        with pytest.raises(NotFound, match="restored"):
            next(reader)


@pytest.mark.parametrize("given", [{}, {"keys": 0}, {"streams": -1}, {"keys": "1d"}])
def test_a_bad_retention_is_refused(given):
    with pytest.raises(BadValue, match=r"[Rr]etention"):
        Retention(**given)


@workflow
async def fails_once(ctx: Context) -> None:
    ctx.publish("a", 1)
    await ctx.receive("never", timeout=HOUR / 2)


def test_a_redriven_instance_loses_what_has_grown_old(open_engine, later):
    engine = open_engine(fails_once, retention=Retention(keys=HOUR, streams=HOUR))
    handle = engine.start(fails_once())
    handle.send("other", 1, key="k")
    later(engine, 0.6 * HOUR)
    until(lambda: handle.info().status == "failed")
    later(engine, 2 * HOUR)
    handle.redrive()
    later(engine, 1)
    with pytest.raises(StreamTrimmed):
        next(handle.stream("a"))
    handle.send("other", 1, key="k")
    assert handle.info().unread_signals == {"other": 2}


def test_a_key_is_no_younger_for_being_inherited(open_engine, later):
    engine = open_engine(account, retention=Retention(keys=HOUR))
    handle = engine.start(account(), id="a")
    handle.send("add", None, key="k")
    handle.result()
    later(engine, 2 * HOUR)
    heir = engine.start(account(), id="a", if_exists="replace", signal=("add", ()))
    later(engine, 1)
    heir.send("add", (), key="k")
    assert heir.query("total") == 2


def test_virtual_time_expires_keys():
    with testing.VirtualEngine([account], retention=Retention(keys=HOUR)) as engine:
        handle = engine.start(account())
        for seconds in (0, 0.5 * HOUR, HOUR):
            engine.advance(seconds)
            handle.send("add", (), key="k")
        assert handle.query("total") == 2
