import asyncio
import subprocess
import sys
import threading
import time

import pytest

from durable_actors import (
    ActivityFailed,
    AlreadyExists,
    AsyncEngine,
    Blocked,
    Client,
    Engine,
    NonRetryable,
    Query,
    Refused,
    Retry,
    Signal,
    StoreFull,
    Update,
    Worker,
    WorkflowFailed,
    activity,
    current_activity,
    maintenance,
    workflow,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.offline import Offline
from durable_actors.reader import Reader
from durable_actors.store.store import Store
from durable_actors.temporal import limits
from durable_actors.testing import VirtualEngine
from tests.waiting import until, waiting_on

MARKER = "xyzzy-plugh"
BIG = MARKER * 500
KEYS = {"old": bytes(32), "new": bytes(range(32))}

go = Signal("go", str)
peek = Query("peek", int)
swap = Update("swap", str)


@activity
def echo(text: str) -> str:
    return text


@activity
async def shout(text: str) -> str:
    return text + "!"


@activity
def zeros(size: int) -> bytes:
    return bytes(size)


@activity(retry=Retry(attempts=2))
def fail(text: str) -> None:
    current_activity().heartbeat(text)
    raise ValueError(text)


@workflow
async def huge(ctx, size: int) -> bytes:
    return await zeros(size)


@workflow
async def child(ctx, text: str) -> str:
    return await shout(text)


@workflow
async def relay(ctx, text: str) -> str:
    ctx.on_query(peek, lambda: len(text))
    first = await child(await echo(text))
    return first + await ctx.receive(go)


@workflow
async def again(ctx, text: str, left: int) -> str:
    if left:
        await ctx.continue_as_new(again(text, left - 1))
    return text


@workflow
async def timed(ctx, text: str) -> str:
    return await echo(text + ctx.now().isoformat()) + await ctx.receive(go)


@workflow
async def gossip(ctx, text: str) -> None:
    ctx.on_update(swap, lambda given: given + text)
    ctx.set_progress(text)
    ctx.publish("news", text)
    heard = await ctx.receive(go)
    try:
        await fail(heard)
    except ActivityFailed as error:
        raise RuntimeError(text) from error


CODE = [echo, shout, zeros, fail, huge, child, relay, again, timed, gossip]


@pytest.fixture
def store(tmp_path):
    return tmp_path / "state"


@pytest.fixture
def blobs(tmp_path):
    return tmp_path / "blobs"


@pytest.fixture
def codec(blobs):
    return Combined(Encrypt(KEYS, "old"), Offload(blobs, threshold=1000))


class Gated(Offload):
    def __init__(self, location):
        super().__init__(location, threshold=1000)
        self.entered, self.gate = threading.Event(), threading.Event()

    def put(self, data):
        if threading.current_thread().name.startswith("durable-actors-codec"):
            self.entered.set()
            assert self.gate.wait(20)
        return super().put(data)


class Slow(Offload):
    """No errand ends within the turn that began it."""

    def get(self, reference):
        if threading.current_thread().name.startswith("durable-actors-codec"):
            time.sleep(0.01)
        return super().get(reference)


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def has_marker(folder):
    return any(MARKER.encode() in path.read_bytes() for path in files(folder))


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
        unused = 2  # of those two starts
        assert handle.query(peek) == len(BIG)
        handle.send(go, BIG)
        assert handle.result() == BIG + "!" + BIG
        assert handle.query(peek) == len(BIG)
        assert not has_marker(blobs)
        handle.purge()
        until(lambda: len(files(blobs)) == unused)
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


def test_remote_workers_and_clients_need_the_codec(store, codec):
    with Engine(store, CODE, codec=codec, threads=0):
        with Client(store) as client, pytest.raises(Refused, match="encrypt\\+offload"):
            client.start(child("x"))
        with Worker(store, CODE) as worker, pytest.raises(Refused, match="codec"):
            worker.run()
        with Worker(store, CODE, codec=codec), Client(store, codec=codec) as client:
            handles = client.start_many([child(BIG), child("x"), child(BIG)])
            assert [handle.result() for handle in handles] == [BIG + "!", "x!", BIG + "!"]


def test_a_store_refuses_writers_without_its_codec(store, codec):
    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
    for opening in (Engine, Offline):
        with pytest.raises(Refused, match="codec"):
            opening(store, CODE)
    command = [sys.executable, "-m", "durable_actors", "cancel", "a", "--store", str(store)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode
    assert "codec" in done.stderr
    with Offline(store, codec=codec) as offline:
        offline.get("a").send(go, BIG)
    with Engine(store, CODE, codec=codec) as engine:
        engine.get("a").result()
    with Reader(store) as reader:
        assert reader.get("a").info().status == "completed"
        with pytest.raises(Refused, match="codec"):
            reader.get("a").result()
    with Reader(store, codec=codec) as reader:
        assert reader.get("a").result() == BIG + "!" + BIG


@pytest.mark.parametrize("is_private", [False, True])
def test_no_private_text_is_in_the_files(store, is_private):
    codec = Encrypt(KEYS, "old") if is_private else None
    with Engine(store, CODE, codec=codec), Client(store, codec=codec) as client:
        handle = client.start(gossip(MARKER), memo={"who": MARKER})
        assert handle.update(swap, MARKER) == handle.update(swap, MARKER, key="k") == MARKER * 2
        handle.send(go, MARKER)
        with pytest.raises(WorkflowFailed, match=MARKER):
            handle.result()
        info = handle.info()
        assert (info.progress, info.memo) == (MARKER, {"who": MARKER})
        assert list(handle.stream("news")) == [MARKER]
        client.start(gossip(MARKER)).terminate(MARKER)
        client.schedules.create("s", gossip(MARKER), every=3600)
    assert has_marker(store) != is_private


def test_a_missing_key_blocks_until_it_is_back(store):
    with Engine(store, CODE, codec=Encrypt(KEYS, "old")) as engine:
        waiting_on(engine.start(relay("a"), id="a", memo={"who": "me"}), "signal")
    keys = {"new": KEYS["new"]}
    with Engine(store, CODE, codec=Encrypt(keys, "new")) as engine:
        handle = engine.get("a")
        handle.send(go, "b")
        with pytest.raises(Blocked, match="key 'old' is missing"):
            handle.result()
        assert engine.start(child("c")).result() == "c!"
        keys.update(KEYS)
        handle.resume()
        assert handle.result() == "a!b"
        assert handle.info().memo == {"who": "me"}


@pytest.mark.parametrize("harm", ["missing", "checksum"])
def test_a_bad_blob_blocks_until_it_is_restored(store, blobs, codec, harm):
    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
    kept = {path: path.read_bytes() for path in files(blobs)}
    for path in kept:
        path.unlink() if harm == "missing" else path.write_bytes(b"other")
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.get("a")
        handle.send(go, "b")
        with pytest.raises(Blocked, match=harm):
            handle.result()
        for path, data in kept.items():
            path.write_bytes(data)
        handle.resume()
        assert handle.result() == BIG + "!b"


def test_a_blob_that_a_worker_misses_blocks_and_spends_no_attempt(store, blobs, codec):
    with Engine(store, CODE, codec=codec, threads=0) as engine:
        handle = engine.start(child(BIG))
        waiting_on(handle, "activity")
        mount = blobs.with_name("mount")
        with Worker(store, CODE, codec=Combined(Encrypt(KEYS, "new"), Offload(mount, 1000))):
            with pytest.raises(Blocked, match="missing"):
                handle.result()
            assert waiting_on(handle, "activity").attempt == 1
            mount.symlink_to(blobs)
            handle.resume()
            assert handle.result(timeout=10) == BIG + "!"


@pytest.mark.parametrize("interruption", ["none", "close", "pause"])
def test_slow_io_stalls_nobody_else_and_the_step_replays(store, blobs, interruption):
    codec = Gated(blobs)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG), id="a")
        assert codec.entered.wait(20)
        assert engine.start(child("x")).result(timeout=10) == "x!"
        assert handle.info().status == "running"
        if interruption == "pause":
            handle.pause()
            handle.resume()
        if interruption != "close":
            codec.gate.set()
            waiting_on(handle, "signal")
    codec.gate.set()
    with Engine(store, CODE, codec=codec) as engine:
        engine.get("a").send(go, "end")
        assert engine.get("a").result().endswith("end")


def test_queries_and_signals_wait_their_turn_with_no_cache(store, blobs):
    with Engine(store, CODE, codec=Slow(blobs, 1000), cache_size=0) as engine:
        handles = engine.start_many([relay(BIG + str(n)) for n in range(5)])
        for n, handle in enumerate(handles):
            assert handle.query(peek) == len(BIG) + 1
            handle.send(go, BIG)
            assert handle.query(peek) == len(BIG) + 1
            assert handle.result() == f"{BIG}{n}!{BIG}"
            assert handle.query(peek) == len(BIG) + 1


def test_a_step_that_is_terminated_while_it_offloads_leaves_no_command(store, blobs):
    codec = Gated(blobs)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG))
        assert codec.entered.wait(20)
        handle.terminate()
        codec.gate.set()
        assert handle.info().status == "terminated"
        assert not [event for event in handle.history() if event.name == "echo"]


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


def test_a_failed_commit_does_not_lose_an_offloaded_step(store, blobs, monkeypatch):
    codec, commit, failures = Gated(blobs), Store.commit, [StoreFull("no room")]

    def fail_once(self, *arguments):
        if failures and codec.gate.is_set():
            self.rollback()
            raise failures.pop()
        return commit(self, *arguments)

    monkeypatch.setattr(Store, "commit", fail_once)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG))
        assert codec.entered.wait(20)
        handle.send(go, "end")
        codec.gate.set()
        assert handle.result(timeout=10).endswith("end")
        assert not failures


def test_an_altered_value_is_not_decrypted():
    codec = Encrypt(KEYS, "old")
    data = codec.encode(b"value")
    assert Encrypt(KEYS, "new").decode(data) == b"value"
    with pytest.raises(ValueError, match="altered"):
        codec.decode(data[:-1] + bytes([data[-1] ^ 1]))


def test_temporal_refuses_a_codec_by_name(codec):
    with pytest.raises(Refused, match="the setting codec"):
        limits.check_settings({"codec": codec})


def test_an_async_engine_takes_a_codec(store):
    async def main():
        async with AsyncEngine(store, CODE, codec=Offload("memory://async", 1000)) as engine:
            return await (await engine.start(child(BIG))).result()

    assert asyncio.run(main()) == BIG + "!"


def test_a_virtual_engine_takes_a_codec(blobs, codec):
    with VirtualEngine(CODE, codec=codec) as engine:
        handle = engine.start(relay(BIG))
        engine.restart()
        handle.send(go, BIG)
        assert handle.result() == BIG + "!" + BIG
        assert engine.calls(echo) == [(BIG,)]
        assert files(blobs)
