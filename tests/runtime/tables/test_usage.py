"""`StoreFull` names what takes the room, and its advice frees that room."""

import re
from contextlib import suppress
from itertools import count
from random import Random

import pytest

from durable_actors import Actor, Context, Engine, Retention, StoreFull, Table, method, workflow
from durable_actors.hosts.reader import Reader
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


class PhotoAlbum(Actor):
    cover: bytes = b""
    photos: Table[int, bytes]

    @method
    def wrap(self, ctx: Context, cover: bytes) -> None:
        self.cover = cover

    @method
    def add(self, ctx: Context, key: int, photo: bytes) -> None:
        self.photos[key] = photo

    @method
    def empty(self, ctx: Context) -> None:
        self.photos.clear()

    @method
    def look(self, ctx: Context, photo: bytes, is_bad: bool = False) -> bytes:
        if is_bad:
            raise ValueError
        return photo

    @method
    async def hold(self, ctx: Context) -> None:
        await ctx.receive("go")


album = PhotoAlbum.at("holiday")
CODE = (keep, hold, camera, dispatcher, echo, PhotoAlbum)


def refusal(act):
    with pytest.raises(StoreFull) as caught:
        for n in count():
            act(n)
    return str(caught.value)


def first_cause(text):
    return re.search(r"What takes the room: about [\d.]+ MB in ([^,.]+)", text)[1]


def has_room(engine, size=200_000):
    with suppress(StoreFull):
        return engine.start(keep(noise(size)))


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


@pytest.mark.parametrize("size", [900, 20_000])
def test_the_state_of_actors(open_engine, size):
    engine = open_engine(*CODE, max_size=2 * MIB)
    batch = range(20_000 // size)
    text = refusal(
        lambda n: engine.tell_many(PhotoAlbum.at(f"{n}-{m}").wrap(noise(size)) for m in batch)
    )
    assert first_cause(text) == "the state of actors of 'PhotoAlbum'"
    assert "Delete actors" in text
    for info in list(engine.actors(PhotoAlbum))[: 100_000 // size]:
        engine.actor(PhotoAlbum.at(info.id)).delete()
    until(lambda: has_room(engine, 20_000))


def test_the_rows_of_an_actor(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    text = refusal(lambda n: engine.ask(album.add(n, noise(10_000))))
    assert first_cause(text) == "the rows of actors of 'PhotoAlbum'"
    assert "The largest actors: 'PhotoAlbum/holiday'" in text and "deletes rows" in text
    engine.ask(album.empty())
    until(lambda: has_room(engine))


def test_the_inbox_of_an_actor(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    engine.tell(album.hold())
    text = refusal(lambda n: engine.tell(album.look(noise(10_000))))
    assert first_cause(text) == "the inboxes of actors of 'PhotoAlbum'"
    assert "terminate a method" in text
    engine.actor(album).terminate()
    until(lambda: has_room(engine))


def test_delayed_messages(open_engine, clock):
    engine = open_engine(*CODE, max_size=2 * MIB)
    text = refusal(lambda n: engine.tell(album.look(noise(10_000)), delay=3600))
    assert first_cause(text) == "the alarms and delayed messages of actors of 'PhotoAlbum'"
    clock.advance(3601)
    until(lambda: has_room(engine))


def test_failed_messages(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    text = refusal(lambda n: engine.tell(album.look(noise(10_000), is_bad=True)))
    assert first_cause(text) == "the failed messages of actors of 'PhotoAlbum'"
    assert "Discard the failed messages" in text
    engine.actor(album).discard()
    until(lambda: has_room(engine))


def test_the_keys_of_messages(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    text = refusal(lambda n: engine.tell(album.look(noise(10_000)), key=str(n)))
    assert first_cause(text) == "the keys of messages to actors"
    assert "Retention(keys=...)" in text
    engine = open_engine(*CODE, max_size=2 * MIB, retention=Retention(keys=0.001))
    until(lambda: has_room(engine))


def test_children_that_a_purge_would_leave(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handle = engine.start(dispatcher(), id="boss")
    text = refusal(lambda n: handle.send("job", n))
    assert "MB in closed children of open instances of 'dispatcher'" in text
    assert "terminate the parent and purge it and them" in text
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


def test_the_bound_is_shown_while_no_engine_runs(store):
    Engine(store, [], max_size=8_000_000).close()
    with Reader(store) as reader:
        assert reader.status().max_size == 8_000_000
