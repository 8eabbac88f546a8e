"""Calls that do not fit in their queue wait on disk, and then run once each, in their order."""

import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from durable_actors import ActivityFailed, Context, activity, workflow
from durable_actors.runtime.hosting import cache
from durable_actors.runtime.turn import overflow
from tests.waiting import until


@pytest.fixture(autouse=True)
def small_queues(monkeypatch):
    monkeypatch.setattr(overflow, "MOST_INSTANCES", 8)
    monkeypatch.setattr(overflow, "MOST_BYTES", 100_000)
    monkeypatch.setattr(cache, "MOST_CHEAP", 3)


class Line:
    """An activity that runs one call at a time, once it is open."""

    def __init__(self):
        self.ran, self.is_open = [], threading.Event()

        @activity(concurrency=1)
        def work(item: object) -> None:
            self.is_open.wait(20)
            self.ran.append(item)

        @workflow
        async def job(ctx: Context, items: list, queue_timeout: float | None = None) -> None:
            await ctx.gather(*(ctx.call(work(item), queue_timeout=queue_timeout) for item in items))

        self.job, self.code = job, [work, job]


@pytest.fixture
def line():
    line = Line()
    yield line
    line.is_open.set()


def in_broker(engine):
    return len(engine._parts.driver.loop.services.transport._tasks)


def waiting(engine):
    return sum(queue.waiting for queue in engine.status().queues)


@pytest.mark.parametrize(("size", "most"), [(1, 8), (30_000, 4)])
def test_starts_with_no_worker_stay_on_disk(open_engine, line, size, most):
    engine = open_engine(*line.code, threads=0)
    for batch in range(10):
        engine.start_many({f"{batch}-{n}": line.job([[batch, n, bytes(size)]]) for n in range(10)})
    for _ in range(2):
        until(lambda: waiting(engine) == 100)  # noqa: B023
        assert in_broker(engine) == most
        assert engine.status().cache.count <= most + 3
        for info in engine.instances():
            assert "no worker" in engine.get(info.id).info().waiting_on[0].detail
        assert waiting(engine) == 100
        engine = open_engine(*line.code, threads=0)
    line.is_open.set()
    engine = open_engine(*line.code)
    until(lambda: engine.status().instances["completed"] == 100)
    assert [item[:2] for item in line.ran] == [[b, n] for b in range(10) for n in range(10)]


@pytest.mark.parametrize("cache_size", [0, None])
def test_parked_calls_keep_their_order_and_are_not_taken_for_lost(open_engine, line, cache_size):
    engine = open_engine(*line.code, cache_size=cache_size)
    handles = [engine.start(line.job([(n, k) for k in range(3)])) for n in range(40)]
    until(lambda: waiting(engine) == 119)
    line.is_open.set()
    for handle in handles:
        handle.result()
    assert Counter(line.ran) == Counter((n, k) for n in range(40) for k in range(3))
    assert [n for n, k in line.ran if k == 0] == list(range(40))
    assert all([k for n, k in line.ran if n == each] == [0, 1, 2] for each in range(40))
    assert waiting(engine) == 0


def test_an_instance_with_many_calls_does_not_shut_others_out(open_engine, line):
    engine = open_engine(*line.code)
    wide = engine.start(line.job([bytes(10_000)] * 50))
    small = [engine.start(line.job([number])) for number in range(10)]
    line.is_open.set()
    for handle in (wide, *small):
        handle.result()
    assert line.ran.index(9) < 30


@pytest.mark.parametrize("cache_size", [0, None])
def test_a_parked_call_is_cancelled_paused_and_timed_out(open_engine, line, cache_size):
    engine = open_engine(*line.code, cache_size=cache_size)
    first = [engine.start(line.job([number])) for number in range(20)]
    cancelled, terminated, paused = (engine.start(line.job([name, name])) for name in "ctp")
    late = engine.start(line.job(["late"], 0.05))
    cancelled.cancel()
    terminated.terminate()
    paused.pause()
    with pytest.raises(Exception, match="queue_timeout") as caught:
        late.result()
    assert ActivityFailed.__name__ in str(caught.value)
    until(lambda: waiting(engine) == 19)
    line.is_open.set()
    for handle in first:
        handle.result()
    assert line.ran == list(range(20))
    paused.resume()
    paused.result()
    assert line.ran[20:] == ["p", "p"]


def test_a_failed_commit_loses_no_parked_call(open_engine, line, disk):
    engine = open_engine(*line.code)
    handles = engine.start_many([line.job([number]) for number in range(60)])
    writes = iter(range(10**9))
    disk.is_full = lambda: next(writes) % 3 == 0
    line.is_open.set()
    until(lambda: len(line.ran) >= 60)
    disk.is_full = lambda: False
    for handle in handles:
        handle.result()
    assert disk.failures
    assert sorted(line.ran) == list(range(60))


def test_an_instance_under_way_goes_past_the_parked_ones(open_engine, line):
    @activity
    def first() -> None: ...

    @workflow
    async def under_way(ctx: Context) -> None:
        await first()
        await line.code[0]("under way")

    engine = open_engine(*line.code, first, under_way)
    handles = engine.start_many([line.job([number]) for number in range(50)])
    until(lambda: waiting(engine) == 49)
    handles.append(engine.start(under_way()))
    until(lambda: handles[-1].info().calls_done)
    line.is_open.set()
    for handle in handles:
        handle.result()
    assert line.ran.index("under way") == 1


def test_a_queue_has_room_again_after_it_has_turned_a_refill_away():
    queued = set(range(1, 9))
    queue = overflow.TaskQueue(None, SimpleNamespace(load=lambda route: (queued, 0, 0)))
    queue.change(9, 1)
    assert not queue.admits(object(), 9, 0, follows=False, is_next=True)
    queued.clear()
    assert queue.next_in_line() == [9]
