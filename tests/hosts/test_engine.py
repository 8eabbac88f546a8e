import asyncio
import gc
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    AsyncEngine,
    Context,
    Engine,
    Refused,
    StoreLocked,
    Unreachable,
    activity,
    current_activity,
    workflow,
)
from tests.waiting import until


@activity
def double(n: int) -> int:
    return 2 * n


@activity
async def loop_id() -> int:
    return id(asyncio.get_running_loop())


@workflow
async def run(ctx: Context, *names: str):
    return [await activity.named(name)() for name in names]


@workflow
async def total(ctx: Context, count: int) -> int:
    return sum([await double(await ctx.receive("n")) for _ in range(count)])


CODE = [double, loop_id, run, total]


def python(program, *arguments):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0, done.stderr
    return done


def test_many_threads_share_one_engine(open_engine):
    engine = open_engine(*CODE)

    def use(n):
        engine.start(total(80), id="shared").send("n", n)
        return engine.start(total(1), signal=("n", n)).result()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(use, range(80))) == [2 * n for n in range(80)]
    assert engine.get("shared").result() == 80 * 79


def test_an_async_engine_runs_async_activities_on_the_callers_loop(store):
    async def main():
        async with AsyncEngine(store, CODE) as engine:
            handles = await asyncio.gather(*(engine.start(run("loop_id")) for _ in range(20)))
            results = await asyncio.gather(*(handle.result() for handle in handles))
        assert results == [[id(asyncio.get_running_loop())]] * 20

    asyncio.run(main())


@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_an_activity_whose_loop_is_taken_down_is_lost_and_not_failed(
    open_engine, store, caplog, is_ctrl_c
):
    started = asyncio.Event()

    @activity(name="loop_id")
    async def interrupted() -> int:
        if is_ctrl_c and not started.is_set():
            started.set()
            raise KeyboardInterrupt
        started.set()
        await asyncio.Event().wait()

    engine = AsyncEngine(store, [run, interrupted])

    async def main():
        await engine.start(run("loop_id"), id="a")
        await started.wait()

    try:
        asyncio.run(main())
        assert not is_ctrl_c
    except KeyboardInterrupt:
        assert is_ctrl_c
    finally:
        engine._opened[0].close(0)
    assert open_engine(*CODE).get("a").result()
    engine = None
    gc.collect()  # asyncio complains of a task when it is collected
    assert "never retrieved" not in caplog.text


def test_close_lets_running_activities_finish_and_starts_no_more(open_engine, caplog):
    runs = []

    @activity
    def first():
        runs.append("first")
        until(lambda: engine._parts._runner._closing_at)
        return current_activity().cancelled

    second = activity(name="second")(lambda: runs.append("second"))
    engine = open_engine(run, first, second)
    engine.start(run("first", "second"), id="a")
    until(lambda: runs)
    engine.close()
    assert (runs, caplog.text) == (["first"], "")
    assert open_engine(run, first, second).get("a").result() == [False, None]
    assert runs == ["first", "second"]


def test_close_answers_those_who_wait_and_refuses_those_who_come_later(open_engine):
    engine = open_engine(*CODE)
    handle = engine.start(total(1))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(handle.result)
        until(lambda: engine._parts.driver.loop.services.pending.by_number)
        engine.close()
        assert isinstance(waiting.exception(), Unreachable)
    with pytest.raises(Refused, match="closed"):
        handle.info()


def test_close_leaves_no_thread_or_descriptor(store):
    threads, descriptors = set(threading.enumerate()), set(os.listdir("/dev/fd"))
    with Engine(store, CODE) as engine:
        engine.start(run("loop_id")).result()
        engine.start(total(1), signal=("n", 1)).result()
    until(lambda: set(threading.enumerate()) <= threads)
    assert len(os.listdir("/dev/fd")) <= len(descriptors)


PRELUDE = """
import asyncio, os, sys, threading
from durable_actors import *

running = threading.Semaphore(0)

@activity
def hang():
    running.release()
    threading.Event().wait()

@activity
async def hang_async():
    running.release()
    await asyncio.Event().wait()

@workflow
async def flow(ctx):
    await ctx.gather(hang(), hang_async())

engine = Engine(sys.argv[1], [flow, hang, hang_async])
handle = engine.start(flow())
running.acquire(), running.acquire()
"""


def test_a_program_that_never_closes_its_engine_ends_quietly(store):
    assert python(PRELUDE, store).stderr == ""


FORK = """
told, tell = os.pipe()
if not (child := os.fork()):
    try:
        handle.info()
    except Refused as error:
        print(error, flush=True)
    os.read(told, 1)
    sys.exit()
try:
    Engine(sys.argv[1])
except StoreLocked:
    print("still locked", flush=True)
engine.close(0)
with Engine(sys.argv[1]) as engine:
    os.write(tell, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert engine.get(handle.id).info()
"""


def test_a_forked_child_can_neither_use_the_engine_nor_keep_its_lock(store):
    output = python(PRELUDE + FORK, store).stdout
    assert "after fork" in output and "still locked" in output


def test_a_copy_of_the_locks_descriptor_does_not_outlast_the_close(open_engine):
    lock = open_engine()._parts.driver.loop._store._lock
    with open(os.dup(lock._file.fileno())):
        open_engine()


def test_a_second_engine_is_told_who_holds_the_store(open_engine, store):
    engine = open_engine(*CODE)
    with pytest.raises(StoreLocked, match=f"process {os.getpid()} "):
        Engine(store)
    assert engine.start(total(0)).result() == 0


@pytest.mark.parametrize("exists", [False, True])
def test_only_its_owner_can_read_a_store(open_engine, store, exists):
    if exists:
        store.mkdir(mode=0o755)
    open_engine()
    assert store.stat().st_mode & 0o777 == 0o700
    assert not any(path.stat().st_mode & 0o077 for path in store.iterdir())


@pytest.mark.parametrize("path", [".", "notes", "notes/below"])
def test_a_path_that_is_not_a_store_is_refused_and_left_alone(tmp_path, path):
    (tmp_path / "notes").write_text("mine")
    tmp_path.chmod(0o755)
    with pytest.raises(Refused, match="store"):
        Engine(tmp_path / path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("notes", "mine")]
    assert tmp_path.stat().st_mode & 0o777 == 0o755
