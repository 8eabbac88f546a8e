import threading

import pytest

from durable_actors import (
    AlreadyExists,
    Client,
    Engine,
    NonRetryable,
    Refused,
    WorkflowFailed,
    activity,
    maintenance,
    workflow,
)
from durable_actors.codecs import Offload
from durable_actors.runtime.visibility import describe
from tests.codecs.sample import (
    BIG,
    CODE,
    again,
    child,
    files,
    go,
    has_marker,
    huge,
    peek,
    relay,
)
from tests.waiting import until, waiting_on


def test_a_200_mb_result_passes_through_and_the_store_stays_small(store, blobs):
    with Engine(store, CODE, codec=Offload(blobs)) as engine:
        handle = engine.start(huge(200_000_000))
        assert len(handle.result()) == 200_000_000
        assert sum(path.stat().st_size for path in files(store)) < 20_000_000
        handle.purge()
        until(lambda: not files(blobs))


@pytest.mark.parametrize("cache_size", [0, 100])
def test_values_survive_a_restart_and_go_with_their_last_holder(store, blobs, codec, cache_size):
    with Engine(store, CODE, codec=codec, cache_size=cache_size) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
        (done,) = engine.instances(workflow="child")
        engine.get(done.id).purge()
    with Engine(store, CODE, codec=codec, cache_size=cache_size) as engine:
        handle = engine.start(relay(BIG), id="a")
        with pytest.raises(AlreadyExists):
            engine.start(relay(BIG + "?"), id="a")
        assert handle.query(peek) == len(BIG)
        handle.send(go, BIG)
        assert handle.result() == BIG + "!" + BIG
        assert handle.query(peek) == len(BIG)
        assert not has_marker(blobs)
        handle.purge()
        until(lambda: not files(blobs))
    assert not has_marker(store)
    assert maintenance.verify(store) == []


def test_a_later_run_keeps_its_value_and_dropped_runs_do_not(store, blobs, codec):
    with Engine(store, CODE, codec=codec, keep_runs=1) as engine:
        handle = engine.start(again(BIG, 5))
        assert handle.result() == BIG
        until(lambda: len(files(blobs)) == 3)  # the first arguments, the last, and the result
        handle.purge()
        until(lambda: not files(blobs))


def test_a_schedule_keeps_its_arguments_until_it_is_deleted(store, blobs, codec):
    with Engine(store, CODE, codec=codec) as engine:
        engine.schedules.create("s", again(BIG, 0), every=3600)
        for _ in range(2):
            handle = engine.get(engine.schedules.trigger("s", overlap="allow").instance_id)
            assert handle.result() == BIG
            handle.purge()
            until(lambda: len(files(blobs)) == 1)
        engine.schedules.delete("s")
        until(lambda: not files(blobs))


def test_a_redrive_reads_values_whose_child_has_been_purged(store, blobs, codec):
    is_mended = threading.Event()

    @activity
    def fragile(text: str) -> str:
        if not is_mended.is_set():
            raise NonRetryable(text)
        return text

    @workflow
    async def parent(ctx) -> str:
        return await fragile(await child(BIG))

    with Engine(store, [*CODE, fragile, parent], codec=codec) as engine:
        handle = engine.start(parent())
        with pytest.raises(WorkflowFailed):
            handle.result()
        (done,) = engine.instances(workflow="child")
        engine.get(done.id).purge()
        is_mended.set()
        handle.redrive()
        assert handle.result() == BIG + "!"
        handle.purge()
        until(lambda: not files(blobs))
    assert not has_marker(store)


@pytest.mark.parametrize("is_remote", [False, True])
def test_repeated_starts_and_signals_leave_no_blob(store, blobs, codec, is_remote):
    for _ in range(3):
        with Engine(store, CODE, codec=codec) as engine, Client(store, codec=codec) as client:
            handle = (client if is_remote else engine).start(relay(BIG), id="a")
            handle.send("other", BIG, key="once")
            waiting_on(handle, "signal")
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.get("a")
        handle.send(go, BIG)
        assert handle.result() == BIG + "!" + BIG
        for instance in list(engine.instances()):
            engine.get(instance.id).purge()
        until(lambda: not files(blobs))


def test_a_refused_request_that_may_be_sent_again_keeps_its_blob(store, blobs, codec):
    with Engine(store, CODE, codec=codec) as engine, Client(store, codec=codec) as client:
        handle = engine.start(again("small", 0), id="a")
        handle.result()
        with pytest.raises(AlreadyExists):
            client.start(again(BIG, 0), id="a")
        kept = files(blobs)
        with pytest.raises(AlreadyExists):
            engine.start(again(BIG, 0), id="a")
        until(lambda: files(blobs) == kept)
        assert len(kept) == 1


def test_reading_ahead_stops_at_the_first_blob(open_engine, tmp_path, monkeypatch):
    @workflow
    def make(ctx, size: int) -> bytes:
        return bytes(size)

    pages, results = [], describe.results
    monkeypatch.setattr(describe, "results", lambda *a: pages.append(results(*a)) or pages[-1])
    engine, sizes = open_engine(make, codec=Offload(tmp_path / "b", threshold=100)), [1, 1, 1, 200]
    handles = engine.start_many([make(size) for size in sizes * 5])
    until(lambda: engine.status().instances["completed"] == 20)
    assert [len(handle.result()) for handle in handles] == sizes * 5
    assert sum(map(len, pages)) == 14


def test_a_client_without_the_codec_is_told_so(open_engine, store, tmp_path):
    @workflow
    def make(ctx) -> bytes:
        ctx.publish("items", bytes(200))
        return bytes(200)

    open_engine(make, codec=Offload(tmp_path / "b", threshold=100)).start(make(), id="m").result()
    with Client(store) as client:
        handle = client.get("m")
        assert handle.info().status == "completed"
        for read in (handle.result, handle.export, lambda: list(handle.stream("items"))):
            with pytest.raises(Refused, match="give it the same codec="):
                read()
