import contextlib
import itertools
import subprocess
import sys
import threading
from collections import Counter
from random import Random

import pytest

from durable_actors import (
    Context,
    Engine,
    Retention,
    Retry,
    StoreFull,
    activity,
    current_activity,
    workflow,
)
from durable_actors.codecs import Offload
from durable_actors.runtime.loop import intake
from durable_actors.runtime.turn import pacing
from tests.machine import unavailable
from tests.waiting import until

pytestmark = [pytest.mark.no_audit, pytest.mark.slow]

MIB = 1024 * 1024
runs = Counter()
gate = threading.Event()


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.005)
    runs.clear()
    gate.clear()
    yield
    gate.set()


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    command = ["mount", "-t", "tmpfs", "-o", "size=12m", "small", disk]
    try:
        subprocess.run(command, capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        unavailable(f"a tmpfs cannot be mounted here: {getattr(error, 'stderr', error)}")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill_disk(disk, leave=0):
    with open(disk / "ballast", "ab", buffering=0) as file:
        with contextlib.suppress(OSError):
            while True:
                file.write(bytes(65536))
        file.truncate(file.tell() - leave)


@activity
def produce(n: int, size: int) -> bytes:
    runs[n] += 1
    gate.wait(50)
    return bytes(size)


@workflow
async def keep(ctx: Context, value: bytes) -> int:
    return len(value)


@workflow
async def hold(ctx: Context, value: bytes) -> None:
    await ctx.receive("go")


@workflow
async def fetch(ctx: Context, n: int, size: int) -> int:
    return len(await produce(n, size))


CODE = (produce, keep, hold, fetch)


def fill(engine, call, batch=1):
    handles = []
    with pytest.raises(StoreFull, match="is full"):
        while True:
            handles += engine.start_many(call() for _ in range(batch))
    return handles


@pytest.mark.parametrize(
    ("sizes", "batch", "cycles"), [([10], 50, 5), ([100_000], 1, 30), ([10, 3_000, 100_000], 1, 15)]
)
def test_a_store_that_is_filled_and_purged_again_and_again_holds_as_much_as_ever(
    open_engine, store, sizes, batch, cycles
):
    engine, random, held = open_engine(*CODE, max_size=3 * MIB), Random(0), []
    for _ in range(cycles):
        handles = fill(engine, lambda: keep(bytes(random.choice(sizes))), batch)
        held.append(sum(handle.result() for handle in handles))
        assert (store / "data.mdb").stat().st_size <= 3 * MIB
        assert engine.purge(all=True) == len(handles)
    assert min(held) > 0.6 * held[0], held


@pytest.mark.parametrize("seed", range(2))
def test_scattered_survivors_do_not_wedge_a_store(open_engine, seed):
    engine, random, handles = open_engine(*CODE, max_size=3 * MIB), Random(seed), []
    for _ in range(15):
        handles += fill(engine, lambda: keep(bytes(random.choice([10, 3_000, 3_000, 100_000]))))
        random.shuffle(handles)
        for _ in range(len(handles) // 2):
            handles.pop().purge()
    handles += fill(engine, lambda: keep(bytes(3_000)))
    assert engine.purge(all=True) == len(handles)
    assert engine.start(keep(bytes(100_000))).result() == 100_000


def test_retention_empties_a_full_store(open_engine):
    fill(open_engine(*CODE, max_size=2 * MIB), lambda: keep(b""), 20)
    engine = open_engine(*CODE, max_size=2 * MIB, retention=Retention(count=5))
    until(lambda: len(list(engine.instances())) == 5)
    assert engine.start(keep(bytes(100_000))).result() == 100_000


def test_a_store_that_is_full_of_open_instances_can_stop_and_purge_them_all(open_engine):
    engine = open_engine(*CODE, max_size=2 * MIB)
    handles = fill(engine, lambda: hold(b""), 10)
    with pytest.raises(StoreFull):
        handles[0].send("go", bytes(100_000))
    for n, handle in enumerate(handles):
        handle.cancel() if n % 2 else handle.terminate()
    assert engine.purge(all=True) == len(handles)
    engine.start(hold(b""))


@pytest.mark.parametrize("relief", ["purge", "space returns"])
def test_a_full_disk_loses_nothing_and_work_carries_on_by_itself(small_disk, relief, caplog):
    with Engine(small_disk / "state", CODE) as engine:
        fetches = engine.start_many(fetch(n, 100_000) for n in range(12))
        doomed = engine.start_many([hold(b""), hold(b"")])
        kept = [engine.start(keep(bytes(20_000))) for _ in range(100)]
        fill_disk(small_disk)
        kept += fill(engine, lambda: keep(bytes(20_000)))
        until(lambda: len(runs) == 12)
        gate.set()
        until(lambda: "no room for the result" in caplog.text)
        doomed[0].cancel()
        doomed[1].terminate()
        assert [handle.info().status for handle in doomed] == ["cancelled", "terminated"]
        assert {handle.result() for handle in kept} == {20_000}
        assert list(engine.instances(status="blocked"))
        if relief == "purge":
            assert engine.purge(workflow=keep) == len(kept)
        else:
            (small_disk / "ballast").unlink()
        until(lambda: not list(engine.instances(status=["running", "blocked"])))
        assert set(runs.values()) == {1}
        engine.start(keep(b""))
    with Engine(small_disk / "state", CODE) as engine:
        infos = list(engine.instances(workflow=fetch))
        assert [engine.get(info.id).result() for info in infos] == [100_000] * len(fetches)


OPENER = """
import pathlib, shutil, sys
from durable_actors import Engine, StoreFull
from tests.runtime.loop.test_full_store import CODE, fill_disk, keep

disk = pathlib.Path(sys.argv[1])
with Engine(disk / "old", CODE) as engine:
    engine.start(keep(b"abc"), id="a")
(disk / "old" / "lock.mdb").unlink()
for pages in range(14):
    fill_disk(disk, leave=pages * 4096)
    try:
        with Engine(disk / "new", CODE) as engine:
            engine.start(keep(b""))
    except StoreFull:
        pass
    fill_disk(disk)
    try:
        with Engine(disk / "old", CODE) as engine:
            assert engine.get("a").result() == 3
    except StoreFull:
        assert not pages
    (disk / "ballast").unlink()
    Engine(disk / "old").close()
    with Engine(disk / "new", CODE) as engine:
        assert engine.start(keep(b"ab")).result() == 2
    shutil.rmtree(disk / "new")
"""


def test_creating_or_opening_on_a_full_disk_works_or_says_so(small_disk, pytestconfig):
    subprocess.run(
        [sys.executable, "-c", OPENER, small_disk], check=True, cwd=pytestconfig.rootpath
    )


def test_sagas_that_have_filled_the_store_and_are_all_cancelled_run_their_undos(store):
    @activity(retry=Retry(first_delay=0.001))
    def refund(n: int) -> None:
        if n % 3 == 2 and current_activity().attempt == 1:
            raise ConnectionError("the bank is down")
        runs[n] += 1

    @workflow
    async def saga(ctx: Context, n: int) -> None:
        for step in range(3):
            ctx.undo(refund(3 * n + step))
        await ctx.receive("never")

    with Engine(store, [saga, refund], max_size=3 * MIB, retention=Retention(count=1)) as engine:
        handles = []
        with contextlib.suppress(StoreFull):
            while True:
                handles.append(engine.start(saga(len(handles))))
        for handle in handles:
            handle.cancel()
        until(lambda: not engine.status().instances["running"], 60)
    assert len(runs) == 3 * len(handles) > 3_000


def test_undos_that_fail_in_a_full_store_leave_the_room_to_redrive_them(open_engine):
    @activity
    def refund(n: int) -> None:
        if not gate.is_set():
            raise ConnectionError("the bank is down")
        runs[n] += 1

    @workflow
    async def saga(ctx: Context, n: int) -> None:
        ctx.undo(refund(n), retry=None)
        await ctx.receive("never")

    def is_drained():
        for info in list(engine.instances("cancelled", tags={"durable.undo": "failed"})):
            with contextlib.suppress(StoreFull):
                engine.get(info.id).redrive()
        engine.purge(all=True)
        return not any(engine.status().instances.values())

    engine, numbers = open_engine(saga, refund, max_size=3 * MIB), itertools.count()
    handles = fill(engine, lambda: saga(next(numbers)))
    for handle in handles:
        handle.cancel()
    until(lambda: engine.status().instances["cancelled"] > 10)
    gate.set()
    until(is_drained, 50)
    assert runs == dict.fromkeys(range(len(handles)), 1)


def test_a_run_that_has_drained_a_backlog_does_not_keep_the_store_full(store):
    @workflow
    async def pump(ctx: Context) -> None:
        await ctx.receive("online")
        waiting = []
        ctx.on_signal("reading", waiting.append)
        await ctx.sleep(0.001)
        while waiting:
            await upload([waiting.pop() for _ in range(10)])
        ctx.continue_as_new(pump())

    @activity
    def upload(values: list[bytes]) -> None: ...

    with Engine(store, [pump, upload], max_size=8 * MIB) as engine:
        handle, random = engine.start(pump()), Random(0)
        for _ in range(38):
            handle.send_many("reading", [random.randbytes(10_000) for _ in range(10)])
        handle.send("online")
        until(lambda: handle.info().run == 2, 60)
        assert [run.number for run in handle.runs()] == [2]
        handle.send("reading", random.randbytes(10_000))


@pytest.mark.parametrize("has_blobs", [False, True])
def test_a_query_whose_replay_takes_many_turns_is_answered_while_work_rests(
    open_engine, monkeypatch, tmp_path, has_blobs
):
    @workflow
    async def collect(ctx: Context) -> None:
        got = []
        ctx.on_query("count", lambda: len(got))
        while True:
            got.append(await ctx.receive("value"))

    @workflow
    async def tick(ctx: Context) -> None:
        while True:
            await ctx.sleep(0.001)
            ctx.publish("noise", ctx.random.randbytes(900))

    settings = {"max_size": 2 * MIB, "codec": Offload(tmp_path / "b", 1_000) if has_blobs else None}
    engine = open_engine(collect, tick, **settings)
    handle = engine.start(collect(), id="a")
    for n in range(20):
        handle.send("value", Random(n).randbytes(2_000))
    assert handle.query("count") == 20
    engine.start_many([tick() for _ in range(40)])
    until(lambda: engine.status().is_full)
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.5)
    monkeypatch.setattr(pacing, "SLICE", 0)
    monkeypatch.setattr(pacing, "LEAST_SLICE", 0)
    engine = open_engine(collect, tick, **settings)
    until(lambda: engine.status().is_full)
    assert engine.get("a").query("count") == 20
