from random import Random

import pytest

from durable_actors import Context, NotFound, Refused, Retention, StoreFull, activity, workflow
from durable_actors.client import arguments
from durable_actors.model.info import Status
from durable_actors.model.settings import Settings
from durable_actors.runtime.instances import purging
from durable_actors.runtime.tables import keys
from durable_actors.testing.stage import Stage
from durable_actors.workflow.registry import Registry
from tests.waiting import until, waiting_on

DAY = 86_400
broken = []


@workflow
async def quick(ctx: Context, n: int = 0) -> int:
    return n


@workflow
async def waits(ctx: Context) -> None:
    await ctx.receive("go")


@activity
def fragile() -> None:
    if broken:
        raise OSError("broken")


@workflow
async def parent(ctx: Context, size: int) -> int:
    results = await ctx.gather(*(ctx.call(quick(n), id=f"child{n}") for n in range(size)))
    await ctx.receive("go")
    await fragile()
    return sum(results)


CODE = (quick, waits, fragile, parent)


@pytest.fixture(autouse=True)
def mended():
    broken.clear()


def ids(engine):
    return {info.id for info in engine.instances()}


def swept(engine):
    """The ids that are left once retention has done all that is due."""
    services = engine._parts.driver.loop.services
    until(lambda: ids(engine) is not None and services.sweep.due > services.batch.now.uptime + 1)
    ids(engine)  # a sweep that was queued runs in this turn at the latest
    return ids(engine)


def test_retention_by_count_keeps_the_last_to_close_across_restarts(open_engine):
    engine = open_engine(*CODE)
    late = engine.start(waits(), id="late")
    engine.start(waits(), id="open")
    engine.start_many(quick(n) for n in range(250))
    engine.start(quick(), id="last")
    late.send("go")
    engine = open_engine(*CODE, retention=Retention(count=2))
    until(lambda: ids(engine) == {"open", "last", "late"})
    engine = open_engine(*CODE, retention=Retention(count=2))
    engine.start(quick(), id="new")
    until(lambda: ids(engine) == {"open", "late", "new"})


def test_age_counts_only_the_time_that_an_engine_ran(open_engine, clock):
    engine = open_engine(*CODE, retention=DAY)
    engine.start(quick(), id="old")
    engine.start(waits(), id="open")
    clock.step_wall(400 * DAY)
    clock.advance(0.6 * DAY)
    assert swept(engine) == {"old", "open"}
    engine.close()
    clock.advance(400 * DAY)
    engine = open_engine(*CODE, retention=DAY)
    engine.start(quick(), id="young")
    assert swept(engine) == {"old", "open", "young"}
    clock.advance(0.6 * DAY)
    until(lambda: ids(engine) == {"open", "young"})


def test_children_stay_while_their_parent_is_open_and_go_after_it(open_engine, monkeypatch):
    monkeypatch.setattr(purging, "PAGE", 4)
    engine = open_engine(*CODE)
    waiting_on(engine.start(parent(5), id="parent"), "signal")
    engine.start(quick(), id="behind them")
    engine = open_engine(*CODE, retention=Retention(count=0))
    until(lambda: "behind them" not in ids(engine))
    assert len(ids(engine)) == 6
    engine = open_engine(*CODE, retention=Retention(count=0))
    engine.get("parent").send("go")
    until(lambda: not ids(engine))


@pytest.mark.parametrize("then", ["redrive", "purge"])
def test_children_stay_while_their_parent_can_be_redriven(open_engine, clock, then):
    engine = open_engine(*CODE, retention=DAY)
    handle = engine.start(parent(3), id="parent")
    waiting_on(handle, "signal")
    clock.advance(2 * DAY)
    broken.append(True)
    handle.send("go")
    until(lambda: handle.info().status == "failed")
    assert len(swept(engine)) == 4
    broken.clear()
    getattr(handle, then)()
    until(lambda: ids(engine) == ({"parent"} if then == "redrive" else set()))
    assert then == "purge" or handle.result() == 3


def test_bulk_purge_takes_only_closed_matches_that_no_open_parent_needs(open_engine):
    engine = open_engine(*CODE)
    waiting_on(engine.start(parent(2), id="parent"), "signal")
    engine.start(quick(), id="tagged", tags={"site": "a"})
    engine.start(waits(), id="ended").terminate()
    engine.start_many(quick(n) for n in range(250))
    assert engine.purge(tags={"site": "a"}) == 1
    assert engine.purge(workflow=quick) == 250
    assert engine.purge(status="running") == 0
    assert engine.purge(status="terminated") == 1
    assert ids(open_engine(*CODE)) == {"parent", "child0", "child1"}


def test_a_purge_whose_commit_fails_leaves_the_instance_whole(open_engine, disk):
    engine = open_engine(*CODE)
    handle = engine.start(quick(7), id="a")
    with pytest.raises(Refused):
        engine.start(waits()).purge()
    disk.is_full = lambda: True
    for purge in (handle.purge, lambda: engine.purge(all=True)):
        with pytest.raises(StoreFull):
            purge()
    assert engine.get("a").result() == 7
    disk.is_full = lambda: False
    assert engine.purge(all=True) == 1
    with pytest.raises(NotFound):
        engine.get("a")


def test_a_bulk_purge_leaves_what_closed_after_the_time_given(open_engine):
    @workflow
    async def waits(ctx):
        await ctx.receive("go")

    engine = open_engine(waits)
    older, newer = engine.start_many({"older": waits(), "newer": waits()})
    newer.terminate()
    counted_at = newer.info().closed
    older.terminate()
    assert engine.purge(closed_by=counted_at) == 1
    assert [info.id for info in engine.instances()] == ["older"]


@pytest.mark.parametrize("given", [{}, {"tags": {}}, {"workflow": None, "all": "no"}])
def test_a_purge_with_no_filter_needs_all(open_engine, given):
    engine = open_engine(*CODE)
    engine.start(quick(7)).result()
    with pytest.raises(Refused, match="pass all=True"):
        engine.purge(**given)
    assert engine.purge(all=True) == 1


@workflow
async def spread(ctx: Context, size: int) -> None:
    await ctx.gather(*(quick(n) for n in range(size)))


@pytest.mark.no_audit
@pytest.mark.parametrize("retention", [Retention(count=10), Retention(age=0.001)])
@pytest.mark.parametrize("calls", [[quick()] * 400, [spread(400)], [spread(19)] * 20])
def test_retention_keeps_up_when_every_turn_closes_hundreds(store, clock, retention, calls):
    settings = Settings(retention=retention)
    stage = Stage(store, clock, Registry([quick, spread]), settings, Random(0))
    tables, stored = stage.loop.services.tables, []
    try:
        for _ in range(16):
            request = arguments.Starting([(None, call) for call in calls]).request
            stage.loop.requests.append((request, lambda answer: None, None))
            stage.turn(lambda: True, lambda: None)
            clock.advance(0.01)
            stored.append(sum(map(tables.count, Status)))
        assert max(stored) <= 4 * 401, stored
        assert len(list(tables.store.scan(keys.BLOCKS))) <= 3 < stage.loop.cache.last_number / 1024
    finally:
        stage.crash()
