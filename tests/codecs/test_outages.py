"""A blob store that fails for a while, or hangs, loses nothing and repeats no activity."""

import asyncio
import os
import threading
from collections import Counter

import pytest

from durable_actors import (
    AsyncClient,
    Blocked,
    Client,
    CodecFailed,
    Context,
    Worker,
    activity,
    workflow,
)
from durable_actors.codecs import Encrypt, Offload
from durable_actors.model.payloads import outages, threads
from durable_actors.runtime.instances import reports
from durable_actors.worker import blobs as worker_blobs
from tests.codecs.sample import BIG, files
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.no_audit  # it would read blobs on the loop's thread

WHO = {"durable-actors-codec": "engine", "durable-actors-blobs": "worker"}
PLACES = [("engine", "put"), ("engine", "get"), ("worker", "get"), ("worker", "put")]
RUNS = Counter()


class Flaky(Offload):
    def __init__(self, location):
        super().__init__(location, threshold=1000)
        #: By who calls and what, how many more calls fail and how many have.
        self.left, self.failed = Counter(), Counter()
        #: Calls for a blob that has this in it wait for the gate.
        self.poison, self.gate, self.hung = b"poison", threading.Event(), []
        self.hangs_at = set()

    def _maybe_fail(self, call, data):
        place = WHO.get(threading.current_thread().name, "client"), call
        if self.left[place] > 0:
            self.left[place] -= 1
            self.failed[place] += 1
            raise ConnectionError("503 SlowDown")
        if place in self.hangs_at and self.poison in data:
            self.hung.append(place)
            assert self.gate.wait(30)

    def put(self, data):
        self._maybe_fail("put", data)
        return super().put(data)

    def get(self, reference):
        self._maybe_fail("get", data := super().get(reference))
        return data


@activity
def stamp(text: str) -> str:
    RUNS[text] += 1
    return text + "!"


@activity
async def stamp_later(text: str) -> str:
    return stamp.fn(text)


@workflow
async def post(ctx: Context, word: str, is_async: bool = False, timeout: float = 60) -> int:
    call = (stamp_later if is_async else stamp)(word + BIG)
    return len(await ctx.call(call, timeout=timeout)) - len(BIG)


@workflow
async def flood(ctx: Context, word: str, count: int) -> int:
    return len(await ctx.gather(*(stamp(f"{word}{n}{BIG}") for n in range(count))))


@workflow
async def keep(ctx: Context, text: str) -> str:
    return text


CODE = stamp, stamp_later, post, flood, keep


@pytest.fixture
def codec(blobs, monkeypatch):
    RUNS.clear()
    monkeypatch.setattr(outages, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(outages, "LONGEST_DELAY", 0.02)
    yield (codec := Flaky(blobs))
    codec.gate.set()


def is_done(handle):
    return until(lambda: handle.info().status == "completed")


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("place", PLACES)
def test_a_short_outage_goes_unnoticed(open_engine, codec, place, is_async):
    codec.left[place] = outages.TRIES - 1
    assert open_engine(*CODE, codec=codec).start(post("a", is_async)).result(20) == 2
    assert (codec.failed[place], RUNS.total()) == (outages.TRIES - 1, 1)


@pytest.mark.parametrize("cache_size", [0, 10])
@pytest.mark.parametrize("place", PLACES)
def test_a_lasting_outage_blocks_until_it_is_over(open_engine, codec, place, cache_size, caplog):
    codec.left[place] = 10**6
    handle = open_engine(*CODE, codec=codec, cache_size=cache_size).start(post("a"))
    with pytest.raises(Blocked, match="failed to reach its blobs: ConnectionError: 503"):
        handle.result(20)
    while codec.failed[place] < 3 * outages.TRIES:
        assert handle.info().status == "blocked"
    codec.left.clear()
    assert is_done(handle)
    assert (handle.result(), RUNS.total(), caplog.text.count("is blocked")) == (2, 1, 1)


def test_a_result_outlasts_an_outage_its_timeout_and_a_restart(open_engine, codec, store):
    codec.left["worker", "put"] = 10**6
    with Worker(store, CODE, codec=codec) as worker:
        engine = open_engine(*CODE, codec=codec, threads=0)
        with pytest.raises(Blocked, match="503"):
            engine.start(post("a"), id="a").result(20)
        executor = worker._parts.runner._executor
        [attempt] = executor.held.values()
        executor._check(attempt, attempt.started + 100)
        handle = open_engine(*CODE, codec=codec, threads=0).get("a")
        assert handle.info().status == "blocked"
        codec.left.clear()
        assert is_done(handle)
    assert RUNS.total() == 1


def test_an_instance_runs_again_as_soon_as_its_worker_has_fetched(open_engine, codec):
    codec.left["worker", "get"], codec.hangs_at = 10**6, {("worker", "put")}
    handle = open_engine(*CODE, codec=codec).start(post("poison"))
    until(lambda: handle.info().status == "blocked")
    codec.left.clear()
    until(lambda: handle.info().status == "running")
    assert waiting_on(handle, "activity").attempt == 1


def test_a_result_that_nobody_wants_is_no_longer_tried(open_engine, codec):
    codec.left["worker", "put"] = 10**6
    engine = open_engine(*CODE, codec=codec)
    handle = engine.start(post("a"))
    until(lambda: codec.failed)
    handle.terminate()
    runner = engine._parts._runner
    until(lambda: not (runner.status().tasks or runner._slow_transfers or runner._budget._bytes))


def test_a_client_waits_through_a_short_outage_only(open_engine, codec, store, blobs):
    open_engine(*CODE, codec=codec)
    with Client(store, codec=codec) as client:
        codec.left.update({("client", "put"): 3, ("client", "get"): 3})
        assert client.start(keep(BIG)).result(20) == BIG
        assert (codec.failed.total(), len(files(blobs))) == (6, 2)
        codec.left["client", "put"] = 10**6
        with pytest.raises(CodecFailed, match="503"):
            client.start(keep(BIG))
    assert codec.failed.total() == 6 + outages.TRIES


def test_a_missing_blob_is_not_tried_again(open_engine, codec, monkeypatch):
    asked = []

    def missing(codec, reference):
        asked.append(reference)
        raise LookupError("it is missing")

    monkeypatch.setattr(Offload, "get", missing)
    with pytest.raises(Blocked, match="it is missing"):
        open_engine(*CODE, codec=codec).start(post("a")).result(20)
    assert len(asked) == 1


@pytest.mark.parametrize("place", PLACES)
def test_calls_that_hang_leave_threads_for_other_instances(open_engine, codec, monkeypatch, place):
    monkeypatch.setattr(threads, "SLOW", 0.01)
    monkeypatch.setattr(worker_blobs, "LONG_TRANSFER", 0.02)
    monkeypatch.setattr(reports, "CONGESTION_DELAY", 0.1)
    codec.hangs_at = {place}
    engine = open_engine(*CODE, codec=codec, threads=2)
    if place[0] == "engine":
        stuck, expected = engine.start_many([flood(f"poison{n}-", 1) for n in range(12)]), 12
    else:
        stuck, expected = [engine.start(flood("poison", 12))], 2
    until(lambda: len(codec.hung) >= expected)
    assert engine.start(post("a")).result(20) == 2
    assert len(codec.hung) == expected
    codec.gate.set()
    assert sum(handle.result(20) for handle in stuck) == 12
    assert set(RUNS.values()) == {1}


@pytest.mark.parametrize("chain", ["dir::", "simplecache::", "filecache::dir::", "asyncwrapper::"])
def test_a_local_file_behind_a_chained_url_is_synced(tmp_path, monkeypatch, chain):
    synced, fsync = [], os.fsync

    def noting(descriptor):
        synced.append(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", noting)
    codec = Offload(f"{chain}file://{tmp_path}")
    reference = codec.put(b"data")
    [path] = files(tmp_path)
    assert {path.stat().st_ino, path.parent.stat().st_ino} <= set(synced)
    assert (codec.get(reference), codec.list_blobs()) == (b"data", [reference])
    codec.delete(reference)
    assert not files(tmp_path)


def test_replays_whose_blobs_hang_leave_seats_for_other_instances(open_engine, codec):
    @workflow
    async def hold(ctx: Context, text: str) -> int:
        await ctx.receive("go")
        return len(text)

    calls = {str(n): hold(f"poison{n}{BIG}") for n in range(20)} | {"sound": hold(BIG)}
    for handle in open_engine(hold, codec=codec).start_many(calls):
        waiting_on(handle, "signal")
    codec.hangs_at.add(("engine", "get"))
    engine = open_engine(hold, codec=codec)
    for name in calls:
        engine.get(name).send("go")
    assert engine.get("sound").result(20) == len(BIG)
    codec.gate.set()
    assert all(engine.get(name).result(20) for name in calls)


def test_a_reason_whose_key_is_missing_says_so(open_engine):
    @workflow
    async def decline(ctx: Context) -> None:
        raise ValueError("declined")

    handle = open_engine(decline, codec=Encrypt({"a": bytes(32)}, "a")).start(decline(), id="x")
    until(lambda: handle.info().closed)
    engine = open_engine(decline, codec=Encrypt({"b": bytes(32)}, "b"))
    assert "cannot be read without" in engine.get("x").info().reason


def test_hung_transfers_of_an_async_client_hold_up_nothing_and_leave_no_blobs(
    open_engine, codec, store, tmp_path
):
    async def main():
        async with AsyncClient(store, codec=codec) as client:
            starts = [asyncio.ensure_future(client.start(keep("poison" + BIG))) for _ in range(40)]
            async with asyncio.timeout(20):
                while len(codec.hung) < 40:
                    await asyncio.sleep(0.01)
                assert await asyncio.to_thread(int) == 0
                await client.start(keep(BIG))
            for start in starts:
                start.cancel()
            await asyncio.wait(starts)

    deleted, delete = [], codec.delete
    codec.delete = lambda reference: (delete(reference), deleted.append(reference))
    open_engine(keep, codec=codec)
    codec.hangs_at.add(("client", "put"))
    asyncio.run(main())
    codec.gate.set()
    until(lambda: len(deleted) == 40)
