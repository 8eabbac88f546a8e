import asyncio
import threading
from datetime import UTC, datetime, timedelta

import pytest

from durable_actors import BadValue, Context, Refused, Retry, Signal, StoreFull, activity, workflow
from durable_actors.testing import Stuck, VirtualEngine

go = Signal("go", str)


@activity
def note(text: str) -> None: ...


@workflow
async def nap(ctx: Context, seconds: float, times: int = 1) -> None:
    for _ in range(times):
        await ctx.sleep(seconds)
        await note(f"{seconds:g}")


@workflow
async def gate(ctx: Context) -> str:
    return await ctx.receive(go)


@workflow
async def daily(ctx: Context) -> None:
    await ctx.sleep(86400)
    await note("day")
    ctx.continue_as_new(daily())


def since(engine):
    return (engine.now - datetime(2030, 1, 1, tzinfo=UTC)).total_seconds()


def test_a_result_jumps_over_a_year_of_sleeps_without_a_thread(virtual_engine):
    threads = set(threading.enumerate())
    start = datetime(2027, 3, 1, tzinfo=UTC)
    engine = virtual_engine([nap, note], start=start)
    engine.start(nap(86400, 365)).result()
    assert engine.now == start + timedelta(days=365)
    assert len(engine.calls(note)) == 365
    assert set(threading.enumerate()) <= threads


def test_advance_fires_all_that_is_due_in_order_each_at_its_time(virtual_engine):
    engine = virtual_engine([nap, note])
    start = engine.now
    engine.start_many([nap(25, 3), nap(20, 3)])
    engine.advance(60)
    times = [(call[0], (call.time - start).seconds) for call in engine.calls(note)]
    assert times == [("20", 20), ("25", 25), ("20", 40), ("25", 50), ("20", 60)]


def test_advance_reaches_a_timer_at_its_very_end_after_runs_and_restarts(virtual_engine):
    engine = virtual_engine([daily, note])
    engine.start(daily())
    for day in range(1, 6):
        engine.advance(timedelta(days=1))
        assert len(engine.calls(note)) == day
        engine.restart()
    assert since(engine) == 5 * 86400


def test_the_timeout_of_a_result_is_virtual(virtual_engine):
    engine = virtual_engine([gate])
    handle = engine.start(gate())
    with pytest.raises(TimeoutError, match="still running"):
        handle.result(timeout=3600)
    assert since(engine) == 3600
    handle.send(go, "now")
    assert handle.result() == "now"


def test_a_wait_that_cannot_end_says_what_the_instance_and_its_child_wait_for(virtual_engine):
    @workflow
    async def parent(ctx: Context) -> str:
        return await ctx.call(gate(), id="kid")

    engine = virtual_engine([parent, gate])
    handle = engine.start(parent())
    with pytest.raises(Stuck, match=r"'kid' of gate waits for signal 'go' at test_virtual_time.py"):
        handle.result()
    assert since(engine) == 0
    engine.get("kid").send(go, "late")
    assert handle.result() == "late"


def test_a_forgotten_activity_is_named(virtual_engine):
    with pytest.raises(Stuck, match=r"activity 'note' .* neither in the code nor mocked"):
        virtual_engine([nap]).start(nap(1)).result()


def test_a_wait_is_given_up_while_retries_go_on_for_ever(virtual_engine):
    @workflow
    async def stubborn(ctx: Context) -> None:
        await ctx.call(note("x"), retry=Retry(attempts=None))

    engine = virtual_engine([stubborn], mocks={note: lambda text: 1 / 0}, max_turns=50)
    with pytest.raises(Stuck, match=r"after 50 turns \(max_turns\).*raised ZeroDivisionError"):
        engine.start(stubborn()).result()
    engine.advance(6000)  # this has an end, however many turns it takes


def test_a_loop_that_takes_no_time_is_given_up(virtual_engine):
    @workflow
    async def spin(ctx: Context) -> None:
        while True:
            await note("x")

    with pytest.raises(Stuck, match="no time passed"):
        virtual_engine([spin, note], max_turns=50).start(spin())


def test_updates_and_streams_jump_too(virtual_engine):
    @workflow
    async def ticker(ctx: Context) -> None:
        async def slowly(number: int) -> int:
            await ctx.sleep(30)
            return 2 * number

        ctx.on_update("double", slowly)
        for number in range(3):
            await ctx.sleep(100)
            ctx.publish("ticks", number)

    engine = virtual_engine([ticker])
    handle = engine.start(ticker())
    assert (handle.update("double", 4), since(engine)) == (8, 30)
    assert [(n, since(engine)) for n in handle.stream("ticks")] == [(0, 100), (1, 200), (2, 300)]


def test_schedules_fire(virtual_engine):
    engine = virtual_engine([nap, note])
    engine.schedules.create("nightly", nap(0), cron="0 3 * * *")
    engine.advance(timedelta(days=3))
    assert [(call.time.day, call.time.hour) for call in engine.calls(note)] == [
        (day, 3) for day in (1, 2, 3)
    ]


def test_downtime_counts_for_timers_and_runs_nothing(virtual_engine):
    engine = virtual_engine([nap, note])
    handle = engine.start(nap(60))
    engine.restart(downtime=600)
    assert handle.info().closed == engine.now
    assert since(engine) == 600


def test_a_seed_decides_ids_and_chance(virtual_engine):
    @workflow
    async def dice(ctx: Context) -> tuple[str, float]:
        return ctx.instance_id, ctx.random.random()

    def throw(seed):
        engine = virtual_engine([dice], seed=seed)
        return [handle.result() for handle in [engine.start(dice()), *engine.start_many([dice()])]]

    assert throw(1) == throw(1) != throw(2)


def test_it_works_inside_a_coroutine():
    async def mock(text):
        await asyncio.sleep(0)

    async def main():
        with VirtualEngine([nap], mocks={note: mock}) as engine:
            engine.start(nap(1)).result()
        await asyncio.sleep(0)

    asyncio.run(main())


def test_closing_deletes_the_store_and_refuses_further_use():
    with VirtualEngine([gate]) as engine:
        handle = engine.start(gate())
        assert [worker.embedded for worker in engine.workers()] == [True]
    assert not engine._director._path.exists()
    with pytest.raises(Refused, match="closed"):
        handle.info()


@pytest.mark.parametrize(
    "options",
    [
        {"start": datetime(2030, 1, 1)},
        {"listen": "tcp://127.0.0.1:0"},
        {"seed": "1"},
        {"mocks": {note: "done"}},
        {"mocks": {print: print}},
    ],
)
def test_bad_options_are_refused(options):
    with pytest.raises(BadValue):
        VirtualEngine([], **options)


def test_max_size_bounds_the_store():
    @workflow
    def keep(ctx: Context, data: bytes) -> None: ...

    with VirtualEngine([keep], max_size=2 * 2**20) as engine, pytest.raises(StoreFull):
        engine.start(keep(bytes(2**20)))
