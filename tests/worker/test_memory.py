"""Results and tasks in flight are bounded in bytes."""

import asyncio
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from durable_actors import Context, Worker, activity, workflow
from durable_actors.model.events import CallCompleted
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.turn.pacing import Pacing
from durable_actors.worker import budget, lanes, runner
from tests.waiting import until, waiting_on

SIZE = 100_000
#: Those of the current test, by name.
ACTIVITIES = {}


@workflow
async def call(ctx: Context, name: str) -> int:
    return len(await ACTIVITIES[name]())


@pytest.fixture
def commits(monkeypatch):
    """While this is cleared, the engine commits no turn that has a large result."""
    allowed, commit = threading.Event(), Loop.commit

    def gated(loop, is_last=False):
        if any(len(report[2]) >= SIZE for report in loop._intake.reports):
            assert allowed.wait(20)
        return commit(loop, is_last)

    monkeypatch.setattr(Loop, "commit", gated)
    monkeypatch.setattr(budget, "BUDGET_BYTES", int(2.5 * SIZE))
    yield allowed
    allowed.set()


@pytest.fixture(params=["embedded", "remote"])
def run(request, open_engine, store, commits):
    """Opens an engine and a worker with one thread. Returns the engine and the worker's runner."""
    workers = []

    def run(*activities):
        ACTIVITIES.update((each.name, each) for each in activities)
        if request.param == "embedded":
            engine = open_engine(call, send, *activities, threads=1)
            return engine, engine._parts._runner
        engine = open_engine(call, send, *activities, threads=0)
        workers.append(Worker(store, activities, threads=1))
        until(engine.workers)
        return engine, workers[0]._parts.runner

    yield run
    commits.set()
    for worker in workers:
        worker.close(0)


def test_a_worker_over_its_budget_starts_only_what_has_no_part_in_that(run, commits, monkeypatch):
    monkeypatch.setattr(lanes, "QUICK", 60)
    is_large, started = [], []

    @activity(name="large")
    def large() -> bytes:
        started.append("large")
        return os.urandom(SIZE if is_large else 1)

    @activity(name="small", priority=-1)
    def small() -> bytes:
        started.append("small")
        return b"."

    engine, worker = run(large, small)
    for name in ["large", "small"] * 2:  # so that both are fetched ahead
        engine.start(call(name)).result()
    is_large.append(True)
    started.clear()
    handles = engine.start_many([*(call("large") for _ in range(20)), call("small")])
    until(lambda: "small" in started and worker._paused and not worker._executor.held)
    assert started == ["large"] * 3 + ["small"]
    commits.set()
    assert [handle.result(20) for handle in handles] == [SIZE] * 20 + [1]
    assert len(started) == 21
    until(lambda: not worker._budget._bytes)


@pytest.mark.parametrize("ending", ["caught up", "out of patience"])
def test_running_async_attempts_pause_while_the_engine_catches_up(
    run, commits, monkeypatch, ending
):
    begun, made, all_begun = [], [], asyncio.Event()
    monkeypatch.setattr(runner, "PARKED_FOR", 60)
    if ending == "out of patience":
        monkeypatch.setattr(budget, "PATIENCE", 0.05)

    @activity(name="large", timeout=60)
    async def large() -> bytes:
        begun.append(True)
        if len(begun) == 20:
            all_begun.set()
            await asyncio.sleep(0)
        await all_begun.wait()
        made.append(True)
        return os.urandom(SIZE)

    engine, worker = run(large)
    handles = engine.start_many([call("large") for _ in range(20)])
    if ending == "caught up":
        until(lambda: len(worker._executor._paused) == 17)
        assert len(made) == 3
        for attempt in worker._executor._paused:  # as if the pause had outlasted the timeout
            worker._executor._check(attempt, attempt.started + 100)
    else:
        until(lambda: len(made) == 20)
    commits.set()
    assert [handle.result(20) for handle in handles] == [SIZE] * 20
    assert len(begun) == 20


@pytest.mark.parametrize("kind", ["ahead", "async"])
def test_a_worker_holds_a_bounded_size_of_arguments(run, monkeypatch, kind):
    monkeypatch.setattr(lanes, "QUICK", 60)
    monkeypatch.setattr(runner, "STALL", 60)
    monkeypatch.setattr(lanes, "PREFETCH_BYTES" if kind == "ahead" else "RUNNING_BYTES", 3 * SIZE)
    gate = threading.Event()

    def measure(data: bytes) -> int:
        assert not data or gate.wait(20)
        return len(data)

    async def measure_later(data: bytes) -> int:
        return await asyncio.to_thread(measure, data)

    @activity(name="other")
    async def other() -> bytes:
        return b"."

    engine, _ = run(activity(name="measure")(measure if kind == "ahead" else measure_later), other)
    for _ in range(2):
        engine.start(send(0)).result()
    handles = engine.start_many([send(SIZE) for _ in range(20)])
    waiting_on(handles[-1], "activity")
    assert engine.start(call("other")).result(20) == 1
    assert [worker.tasks for worker in engine.workers()] == [3]
    gate.set()
    assert [handle.result(20) for handle in handles] == [SIZE] * 20


@workflow
async def send(ctx: Context, size: int) -> int:
    return await ACTIVITIES["measure"](bytes(size))


def test_a_turn_takes_a_bounded_size_of_results(run, commits, monkeypatch):
    monkeypatch.setattr("durable_broker.broker._RECEIVE_BYTES", 2 * SIZE)
    monkeypatch.setattr("durable_broker.protocol._LOCAL_FRAME_BYTES", SIZE)
    monkeypatch.setattr(budget, "BUDGET_BYTES", 100 * SIZE)
    started, made, taken, step = [], [], [], Loop.step

    def counting(loop):
        taken.append(len(loop._intake.reports))
        step(loop)

    @activity(name="large")
    async def large() -> bytes:
        # The first result stops the engine, which must have sent every task by then.
        started.append(True)
        while len(started) < 30:
            await asyncio.sleep(0.001)
        made.append(True)
        return os.urandom(SIZE)

    monkeypatch.setattr(Loop, "step", counting)
    engine, _ = run(large)
    handles = engine.start_many([call("large") for _ in range(30)])
    until(lambda: len(made) == 30)
    commits.set()
    assert [handle.result(20) for handle in handles] == [SIZE] * 30
    assert max(taken) <= 4


@pytest.mark.parametrize(("lasts", "at_once"), [(60, 2), (0.01, 6)])
def test_large_results_are_reserved_for_but_not_for_long(open_engine, monkeypatch, lasts, at_once):
    monkeypatch.setattr("durable_actors.model.payloads.allocator.LARGE_BYTES", SIZE)
    monkeypatch.setattr("durable_actors.model.payloads.allocator.expect", lambda size: None)
    monkeypatch.setattr(budget, "RESERVABLE_BYTES", 2 * SIZE)
    monkeypatch.setattr(budget, "RESERVED_FOR", lasts)
    gate, started = threading.Event(), []

    @activity(name="large")
    def large() -> bytes:
        started.append(True)
        assert len(started) == 1 or gate.wait(20)
        return bytes(SIZE)

    ACTIVITIES["large"] = large
    engine = open_engine(call, large)
    engine.start(call("large")).result()
    worker = engine._parts._runner
    handles = engine.start_many([call("large") for _ in range(6)])
    until(lambda: (len(started) - 1, len(worker._executor.parked)) == (at_once, 6 - at_once))
    gate.set()
    assert [handle.result(20) for handle in handles] == [SIZE] * 6


def test_a_step_that_is_slow_to_read_a_large_result_holds_up_no_other(open_engine, monkeypatch):
    monkeypatch.setattr("durable_actors.runtime.instances.instance.LARGE_BYTES", SIZE)
    monkeypatch.setattr(Pacing, "on_slow", lambda pacing, *slow: blamed.append(slow))
    blamed, step = [], Instance._step

    def seen_to_be_slow(instance, *arguments):
        if isinstance(instance._fresh, CallCompleted):
            instance.on_slow(123)
        step(instance, *arguments)

    monkeypatch.setattr(Instance, "_step", seen_to_be_slow)
    ACTIVITIES["sized"] = activity(name="sized")(lambda: bytes(sizes.pop()))
    sizes, engine = [1, SIZE], open_engine(call, ACTIVITIES["sized"])
    for expected in (0, 1):
        engine.start(call("sized")).result(20)
        assert [seconds for _, seconds in blamed].count(123) == expected


def launch(*arguments):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.worker.large_values", *map(str, arguments)],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it measures glibc's allocator")
@pytest.mark.parametrize(("name", "workers"), [("instant", 0), ("awaited", 0), ("slow", 1)])
@pytest.mark.slow
def test_results_of_10_mb_keep_each_process_under_300_mb(store, name, workers):
    processes = [launch("bare-engine" if workers else "engine", store, name, 40)]
    processes += [launch("worker", store) for _ in range(workers)]
    try:
        peaks = [int(process.communicate(timeout=120)[0]) for process in processes]
    finally:
        for process in processes:
            process.kill()
            process.wait()
        (store / "data.mdb").unlink(missing_ok=True)
    assert max(peaks) < 300
