"""`StoreFull` names what takes the room, and its advice frees that room."""

import re
from contextlib import suppress
from itertools import count
from random import Random

import pytest

from durable_actors import Context, Retention, StoreFull, workflow
from durable_actors.runtime.tables import usage
from durable_actors.runtime.tables.reading import Tables
from durable_actors.store.pages import Pages
from durable_actors.store.room import census
from tests.waiting import until

pytestmark = pytest.mark.no_audit

MIB = 1024 * 1024
noise = Random(0).randbytes


@workflow
async def keep(ctx: Context, value: bytes) -> None: ...


@workflow
async def hold(ctx: Context, value: bytes = b"") -> None:
    await ctx.receive("go")


@workflow
async def camera(ctx: Context) -> None:
    while True:
        ctx.publish("frames", Random(await ctx.receive("shoot")).randbytes(20_000))


@workflow
async def dispatcher(ctx: Context) -> None:
    while True:
        await keep(Random(await ctx.receive("job")).randbytes(20_000))


@workflow
async def echo(ctx: Context) -> None:
    await ctx.receive("ping")
    ctx.continue_as_new(echo())


CODE = (keep, hold, camera, dispatcher, echo)


def refusal(act):
    with pytest.raises(StoreFull) as caught:
        for n in count():
            act(n)
    return str(caught.value)


def first_cause(text):
    return re.search(r"What takes the room: about [\d.]+ MB in ([^,.]+)", text)[1]


def has_room(engine):
    with suppress(StoreFull):
        return engine.start(keep(noise(200_000)))


def test_closed_instances(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    text = refusal(lambda n: engine.start(keep(noise(20_000))))
    assert first_cause(text) == "closed instances"
    assert text.endswith("Purge closed instances, or set a shorter retention. Or raise max_size.")
    engine.purge(all=True)
    text = refusal(lambda n: engine.start(hold(noise(20_000))))
    assert first_cause(text) == "open instances of 'hold'"
    assert "largest" not in text


def test_one_large_instance_among_many_small_ones(open_engine):
    engine = open_engine(*CODE, max_size=4 * MIB)
    engine.start(hold(noise(800_000)), id="hog")
    text = refusal(lambda n: engine.start_many(keep(noise(2_500)) for _ in range(10)))
    assert first_cause(text) == "closed instances"
    assert "MB in open instances of 'hold'. The largest instances: 'hog' (0.8 MB)." in text


def test_a_value_that_is_stored_in_pieces(open_engine):
    engine = open_engine(*CODE, max_size=8 * MIB)
    engine.start(hold(noise(2_000_000)), id="hog")
    text = refusal(lambda n: engine.start(keep(noise(100_000))))
    assert "The largest instances: 'hog' (2.0 MB)" in text


def test_unread_signals(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handle = engine.start(echo(), id="deaf", paused=True)
    text = refusal(lambda n: handle.send("ping", noise(10_000)))
    assert first_cause(text) == "unread signals"
    assert "'deaf'" in text and "resume any that are paused" in text
    handle.resume()
    until(lambda: has_room(engine))


def test_streams(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handle = engine.start(camera(), id="camera")
    text = refusal(lambda n: handle.send("shoot", n))
    assert first_cause(text) == "streams"
    assert "'camera'" in text and "Retention(streams=...)" in text
    engine = open_engine(*CODE, max_size=2 * MIB, retention=Retention(streams=0.001))
    until(lambda: has_room(engine))


def test_keys(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handle = engine.start(echo())
    engine.start(hold(noise(400_000)))
    text = refusal(lambda n: handle.send("ping", key=noise(120).hex()))
    assert first_cause(text) == "the keys of signals and updates"
    assert "Retention(keys=...)" in text


def test_children_that_a_purge_would_leave(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handle = engine.start(dispatcher(), id="boss")
    text = refusal(lambda n: handle.send("job", n))
    assert "MB in closed children of open instances of 'dispatcher'" in text
    assert "terminate and purge the parent" in text
    assert engine.purge(all=True) == 0
    handle.terminate()
    engine.purge(all=True)
    assert has_room(engine)


def test_a_write_that_is_too_large_is_not_blamed_on_what_is_stored(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    engine.start(keep(noise(20_000)))
    text = refusal(lambda n: engine.start(keep(noise(MIB))))
    assert re.search(r"needs [\d,]+ free bytes\. Write less at once, or raise max_size\.$", text)


def test_the_work_is_bounded_and_is_not_repeated_for_each_refusal(open_engine, monkeypatch):
    monkeypatch.setattr(census, "MOST_PAGES", 40)
    monkeypatch.setattr(usage, "MOST_RECORDS", 20)
    engine = open_engine(*CODE, max_size=6 * MIB)
    refusal(lambda n: engine.start_many((hold if n % 4 else keep)(noise(900)) for _ in range(30)))
    engine, reads = open_engine(*CODE, max_size=6 * MIB), {"_read": 0, "record": 0}
    explain = usage.explain

    def count_calls(patch, kind, name):
        def counted(*arguments, method=getattr(kind, name)):  # noqa: B008
            reads[name] += 1
            return method(*arguments)

        patch.setattr(kind, name, counted)

    def counted_explain(*arguments):
        with monkeypatch.context() as patch:
            count_calls(patch, Pages, "_read")
            count_calls(patch, Tables, "record")
            return explain(engine._parts.driver.loop.services.tables, *arguments)

    engine._parts.driver.loop.services.tables.store.accounts.explain = counted_explain
    texts = {refusal(lambda n: engine.start(keep(noise(50_000)))) for _ in range(10)}
    sizes = re.findall(r"([\d.]+) MB in (open|closed)", texts.pop())
    assert [cause for _, cause in sizes] == ["open", "closed"]
    assert 1.5 < float(sizes[0][0]) / float(sizes[1][0]) < 6
    assert 0 < reads["_read"] < 100 and 0 < reads["record"] <= 40
