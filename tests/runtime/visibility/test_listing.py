from datetime import UTC, datetime

import pytest

from durable_actors import BadValue, Client, workflow
from durable_actors.runtime.tables import keys
from durable_actors.runtime.visibility import listing
from durable_actors.store import store as store_module
from tests.waiting import until

HOUR = 3600


@workflow
def quick(ctx):
    return None


@workflow
async def labelled(ctx):
    while (order := await ctx.receive("order")) != "end":
        if order == "continue":
            ctx.continue_as_new(successor())
        ctx.set_tags(**order)
        ctx.set_memo(last=order)


@workflow
async def successor(ctx):
    await ctx.receive("order")


CODE = (quick, labelled, successor)


def ids(engine, *filters, **named):
    return [info.id for info in engine.instances(*filters, **named)]


@pytest.fixture(params=["journal", "folded"])
def restart(request, open_engine, monkeypatch):
    """Opens the engine again, and has it fold all that it writes or none of it."""
    if request.param == "folded":
        monkeypatch.setattr(store_module, "FOLD_RECORDS", 1)
    return lambda: open_engine(*CODE)


def test_set_tags_moves_an_instance_between_indexes(restart):
    engine = restart()
    handle = engine.start(labelled(), "a", tags={"site": "oslo", "ring": 1}, memo={"by": ("x", 1)})
    engine.start(labelled(), "b", tags={"site": "oslo", "ring": 2})
    assert ids(engine, tags={"site": "oslo"}) == ["b", "a"]
    assert ids(engine, tags={"site": "oslo", "ring": 1}) == ["a"]
    handle.send("order", {"site": "bergen", "ring": None})
    engine = restart()
    assert ids(engine, tags={"site": "oslo"}) == ["b"]
    assert ids(engine, tags={"ring": 1}) == []
    [info] = engine.instances(tags={"site": "bergen"})
    assert info.tags == {"site": "bergen"}
    assert info.memo == {"by": ("x", 1), "last": {"site": "bergen", "ring": None}}


def test_tags_and_memo_carry_over_to_a_new_run_of_another_workflow(restart):
    handle = restart().start(labelled(), "a", tags={"site": "oslo"}, memo={"by": "x"})
    handle.send("order", "continue")
    engine = restart()
    assert ids(engine, workflow=labelled) == []
    [info] = engine.instances("running", successor, {"site": "oslo"})
    assert (info.run, info.memo, ids(engine, workflow=successor)) == (2, {"by": "x"}, ["a"])


def test_the_status_index_follows_an_instance(restart):
    engine = restart()
    engine.start(labelled(), "a").pause()
    engine.start(labelled(), "b").send("order", "end")
    engine.start(labelled(), "c")
    engine = restart()
    assert [ids(engine, s) for s in ("paused", "completed", "running")] == [["a"], ["b"], ["c"]]
    engine.get("a").terminate()
    assert ids(engine, ["paused", "terminated", "running"]) == ["c", "a"]
    assert ids(engine, "completed", labelled) == ["b"]


def test_purged_and_replaced_instances_leave_every_index(restart):
    engine = restart()
    for name in "ab":
        engine.start(quick(), name, tags={"old": True}, memo={"old": 1}).result()
    engine = restart()
    engine.get("a").purge()
    engine.start(labelled(), "b", if_exists="replace", tags={"new": True})
    engine = restart()
    assert ids(engine, tags={"old": True}) == ids(engine, "completed") == []
    assert ids(engine, workflow=quick) == []
    assert [(info.id, info.memo) for info in engine.instances(tags={"new": True})] == [("b", {})]


def test_pages_join_up_even_when_they_come_back_empty(restart, monkeypatch, store):
    monkeypatch.setattr(listing, "_PAGE", 2)
    monkeypatch.setattr(listing, "_PAGE_SCAN", 5)
    engine = restart()
    for n in range(30):
        engine.start(quick(), str(n), tags={"all": 1, "tenth": n % 10 == 0})
    with Client(store) as client:
        assert ids(client) == [str(n) for n in reversed(range(30))]
        assert ids(client, tags={"all": 1, "tenth": True}) == ["20", "10", "0"]


def test_since_and_until_hold_when_the_clock_has_stepped_back(clock, restart, monkeypatch):
    monkeypatch.setattr(keys, "BLOCK", 2)
    engine, zero = restart(), clock.wall()
    for name, step in zip("abcdef", (0, 2, 2, -3, 4, 2), strict=True):
        clock.step_wall(step * HOUR)
        engine.start(quick(), name)
    engine = restart()

    def at(hours):
        return datetime.fromtimestamp(zero + hours * HOUR, UTC)

    assert ids(engine, since=at(0.5), until=at(3)) == ["d", "b"]
    assert ids(engine, workflow=quick, since=at(3)) == ["f", "e", "c"]
    assert ids(engine, until=at(-1)) == []


def test_a_filter_reads_only_the_instances_that_its_index_names(open_engine, monkeypatch):
    engine = open_engine(*CODE)
    engine.start(labelled(), "needle", tags={"rare": True})
    engine.start_many([quick() for _ in range(50)])
    until(lambda: ids(engine, "running") == ["needle"])
    tables = engine._parts.driver.loop.services.tables
    decoded, decode = [], tables._record
    monkeypatch.setattr(tables, "_record", lambda data: decoded.append(1) or decode(data))
    for by in ({"status": "running"}, {"workflow": labelled}, {"tags": {"rare": True}}):
        assert ids(engine, **by) == ["needle"]
    assert len(decoded) == 3


def test_tags_are_compared_as_text(open_engine):
    engine = open_engine(*CODE)
    engine.start(quick(), "a", tags={"ring": 1, "urgent": True})
    for tags in ({"ring": "1"}, {"ring": 1.0}, {"urgent": "true"}):
        assert ids(engine, tags=tags) == ["a"]
    assert ids(engine, tags={"urgent": 1}) == []


@pytest.mark.parametrize(
    "labels",
    [
        {"tags": {"a": [1]}},
        {"tags": {"a": float("nan")}},
        {"tags": {str(n): n for n in range(65)}},
        {"tags": ["a"]},
        {"memo": {"a": "x" * 70_000}},
    ],
)
def test_bad_tags_and_memos_are_refused(open_engine, labels):
    engine = open_engine(*CODE)
    with pytest.raises(BadValue):
        engine.start(quick(), **labels)
    assert ids(engine) == []
