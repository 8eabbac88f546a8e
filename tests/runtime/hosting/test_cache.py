"""The cache is bounded in bytes, resists a cycle over too many, and says when it is too small."""

import gc
import os
import sys
import weakref

import pytest
from prometheus_client import CollectorRegistry

from durable_actors import BadValue, Context, activity, workflow
from durable_actors.runtime.hosting import cache, thrashing
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.turn import pacing
from durable_actors.telemetry.prometheus import Metrics
from durable_actors.workflow.machine.operations import Invocation
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.no_audit
MB = 2**20


@workflow
async def sensor(ctx: Context, keeps: bool = False) -> None:
    kept = []
    ctx.on_query("count", lambda: len(kept))
    while True:
        kept.append(await ctx.receive("reading") if keeps else bool(await ctx.receive("reading")))


@pytest.fixture
def replays(monkeypatch):
    """The ids of the instances that were replayed."""
    ids, past = [], Instance._past

    def counted(instance, run_state):
        ids.extend([instance.record.id] * (run_state.events > 1))
        return past(instance, run_state)

    monkeypatch.setattr(Instance, "_past", counted)
    return ids


def sensors(engine, count, readings=10, value=1, keeps=False, name="s"):
    handles = engine.start_many({f"{name}{n}": sensor(keeps) for n in range(count)})
    for _ in range(readings):
        for handle in handles:
            handle.send("reading", value)
    return handles


def test_more_long_lived_instances_than_cheap_ones_are_kept(open_engine, replays, monkeypatch):
    monkeypatch.setattr(cache, "MOST_CHEAP", 5)
    engine = open_engine(sensor)
    handles = sensors(engine, 20)
    engine.start_many([sensor() for _ in range(50)])
    del replays[:]
    for handle in handles:
        handle.send("reading", 1)
    assert (replays, engine.status().cache.count) == ([], 25)


@pytest.mark.parametrize("bound", [{"cache_size": 20}, {"cache_memory": 20 * 110_000}])
def test_a_cycle_over_too_many_still_hits_for_those_that_fit(open_engine, replays, bound):
    engine = open_engine(sensor, **bound)
    handles = sensors(engine, 30, value=os.urandom(10_000), keeps=True)
    del replays[:]
    for _ in range(5):
        for handle in handles:
            handle.send("reading", 1)
    assert 0 < len(replays) <= 5 * 15


@pytest.mark.parametrize(
    "touch", [lambda handle: handle.send("reading", 1), lambda handle: handle.query("count")]
)
def test_an_instance_that_becomes_hot_gets_in(open_engine, replays, touch):
    engine = open_engine(sensor, cache_size=5)
    hot = sensors(engine, 1, name="hot")[0]
    sensors(engine, 20)
    del replays[:]
    for _ in range(20):
        touch(hot)
    assert 1 <= len(replays) <= 2


def test_what_instances_keep_is_bounded(open_engine):
    engine = open_engine(sensor, cache_memory=5 * MB)
    sensors(engine, 20, readings=1, value=bytes(MB), keeps=True)
    info = engine.status().cache
    assert 2 <= info.count <= 4
    assert info.count * MB < info.bytes <= info.max_bytes == 5 * MB


def test_what_instances_do_not_keep_is_not_held_against_them(open_engine, replays):
    engine = open_engine(sensor, cache_memory=2 * MB)
    sensors(engine, 20, value=bytes(100_000))
    assert (replays, engine.status().cache.count) == ([], 20)


def test_one_instance_stays_however_large(open_engine, replays):
    sensors(open_engine(sensor, cache_memory=MB), 1, value=bytes(MB), keeps=True)
    assert replays == []


def test_an_instance_whose_timer_is_nearly_due_counts_as_busy(open_engine, replays):
    @workflow
    async def poll(ctx: Context) -> None:
        for _ in range(100):
            await ctx.sleep(0.001)

    for handle in open_engine(poll, cache_size=2).start_many([poll() for _ in range(10)]):
        handle.result()
    assert len(replays) <= 10 * 12  # only while their histories are short


def test_thrashing_shows_in_the_log_the_status_and_the_metrics(open_engine, caplog, monkeypatch):
    monkeypatch.setattr(thrashing, "LEAST_EVENTS", 1_000)
    metrics = Metrics(CollectorRegistry())
    engine = open_engine(sensor)
    for handle in engine.start_many({f"s{n}": sensor() for n in range(10)}):
        handle.send_many("reading", range(100))
    assert not engine.status().cache.is_thrashing
    engine = open_engine(sensor, cache_size=2, interceptors=[metrics])
    metrics.watch(engine)
    for turn in range(4):
        assert engine.status().cache.is_thrashing == (turn > 1)
        for number in range(10):
            engine.get(f"s{number}").send("reading", 1)
    assert caplog.text.count("the cache is thrashing") == 1
    assert "Raise cache_size (2) or cache_memory" in caplog.text
    assert "durable_actors_cache_thrashing 1.0" in metrics.text()
    assert engine.status().cache.reloaded_events > 24 * 300


def test_one_turn_does_not_keep_all_that_it_starts(open_engine, monkeypatch):
    @activity
    def double(number: int) -> int:
        return 2 * number

    @workflow
    async def job(ctx: Context, number: int) -> int:
        return await double(number)

    monkeypatch.setattr(cache, "_LEAST_TURN", 0)
    sizes, flush = [], cache.Cache.flush
    monkeypatch.setattr(cache.Cache, "flush", lambda it: sizes.append(len(it.live)) or flush(it))
    engine = open_engine(job, double, cache_memory=10 * cache.BASE_BYTES)
    handles = engine.start_many([job(number) for number in range(300)])
    assert next(size for size in sizes if size) == 5
    assert [handle.result() for handle in handles] == list(range(0, 600, 2))
    until(lambda: engine.status().cache.bytes == 0)


def test_with_no_memory_nothing_is_kept(open_engine):
    engine = open_engine(sensor, cache_memory=0)
    waiting_on(sensors(engine, 1)[0], "signal")
    assert engine.status().cache.count == 0
    with pytest.raises(BadValue, match="cache_memory"):
        open_engine(sensor, cache_memory="1 GB")


def test_one_turn_neither_sends_nor_loads_all_the_large_arguments(open_engine, monkeypatch):
    @workflow
    async def sender(ctx: Context) -> None:
        await activity.named("absent")(bytes(MB))

    monkeypatch.setattr(pacing, "_MOST_SENT", 3 * MB)
    monkeypatch.setattr(pacing, "_LEAST_LOADED", 0)
    held, flush = [], cache.Cache.flush

    def counted(it):
        held.append(sum(bool(each.activities) for each in it.touched(Instance)))
        flush(it)

    monkeypatch.setattr(cache.Cache, "flush", counted)
    engine = open_engine(sender, cache_memory=3 * MB)
    engine.start_many([sender() for _ in range(20)])
    for _ in range(2):
        until(lambda: sum(queue.waiting for queue in engine.status().queues) == 20)  # noqa: B023
        engine = open_engine(sender, cache_memory=3 * MB)
    assert 0 < max(held) <= 6


def test_values_that_are_much_larger_in_memory_than_packed_are_weighed_so(open_engine):
    engine = open_engine(sensor, cache_memory=8 * MB)
    readings = [{"t": 1_000 + n, "v": n / 7} for n in range(2_000)]
    sensors(engine, 60, readings=1, value=readings, keeps=True)
    really = sum(sys.getsizeof(each) + sum(map(sys.getsizeof, each.values())) for each in readings)
    assert 5 * MB < engine.status().cache.count * really < 12 * MB


def test_one_measurement_corrects_the_guesses_of_its_whole_turn(open_engine):
    @workflow
    async def keeper(ctx: Context, readings: list[dict[str, float]]) -> None:
        await ctx.receive("never")

    engine = open_engine(keeper, cache_memory=8 * MB)
    readings = [{"t": 1_000 + n, "v": n / 7} for n in range(2_000)]
    engine.start_many([keeper(readings) for _ in range(40)])
    really = sum(sys.getsizeof(each) + sum(map(sys.getsizeof, each.values())) for each in readings)
    assert engine.status().cache.count * really < 12 * MB


def test_a_few_slow_replays_count_as_thrashing(open_engine, monkeypatch):
    monkeypatch.setattr(thrashing, "LEAST_SECONDS", 0)
    engine = open_engine(sensor, cache_size=0)
    handle = sensors(engine, 1, readings=0)[0]
    handle.send_many("reading", range(30))
    for _ in range(12):
        handle.send("reading", 1)
    info = engine.status().cache
    assert info.is_thrashing
    assert info.reloaded_events < thrashing.LEAST_EVENTS


@pytest.mark.no_audit
def test_so_do_slow_replays_of_short_histories(open_engine, monkeypatch):
    @workflow
    async def waiter(ctx: Context) -> None:
        await ctx.receive("go")

    monkeypatch.setattr(thrashing, "LEAST_SECONDS", 0)
    engine = open_engine(waiter, cache_size=0)
    for most, is_thrashing in ((thrashing.MANY_SECONDS, False), (0, True)):
        monkeypatch.setattr(thrashing, "MANY_SECONDS", most)
        for n in range(12):
            engine.start(waiter(), id=f"{most}-{n}").send("go")
        assert engine.status().cache.is_thrashing == is_thrashing


def test_what_an_evicted_workflow_held_is_freed_without_the_collector(open_engine):
    class Readings(list):
        pass

    alive = []

    @workflow
    async def device(ctx):
        alive.append(weakref.ref(kept := Readings()))
        ctx.on_query("count", lambda: len(kept))
        ctx.on_signal("note", lambda text: kept.append(text))
        while True:
            kept.append(await ctx.receive("reading"))

    handle = open_engine(device, cache_size=0).start(device())
    gc.disable()
    try:
        for number in range(5):
            handle.send("reading", number)
        until(lambda: len(alive) > 5 and not any(each() is not None for each in alive[1:]))
    finally:
        gc.enable()


def test_the_calls_of_an_evicted_workflow_are_freed_without_the_collector(open_engine):
    @activity(queue="unserved")
    def upload(data: bytes) -> None: ...

    @workflow
    async def send(ctx):
        ctx.on_query("ready", lambda: True)
        await upload(b"large")

    handle = open_engine(send, cache_size=0, cache_memory=0).start(send())
    gc.collect()
    gc.disable()
    try:
        before = sum(type(each) is Invocation for each in gc.get_objects())
        for _ in range(20):
            assert handle.query("ready")
        assert sum(type(each) is Invocation for each in gc.get_objects()) <= before + 2
    finally:
        gc.enable()


def test_workflows_leave_memory_also_in_turns_that_make_very_large_calls(open_engine, monkeypatch):
    monkeypatch.setattr(pacing, "_MOST_SENT", 1)
    backlogs, tidy = [], cache.Cache.tidy

    def watched(self):
        backlogs.append(len(self.services.spent))
        tidy(self)

    monkeypatch.setattr(cache.Cache, "tidy", watched)

    @activity(queue="unserved")
    def upload(data: bytes) -> None: ...

    @workflow
    async def send(ctx):
        await upload(bytes(10_000))

    engine = open_engine(send, cache_size=0, cache_memory=0)
    for handle in engine.start_many({str(n): send() for n in range(30)}):
        waiting_on(handle, "activity")
    assert max(backlogs) <= 2
