import contextlib
import math

import pytest

from durable_actors import (
    BadValue,
    Blocked,
    Context,
    Refused,
    Retry,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.runtime.hosting.deadlines import Deadline, Deadlines
from durable_actors.runtime.turn import alarms
from durable_actors.store import fold
from durable_actors.store import store as store_module
from tests.waiting import kinds, until, waiting_on


@activity(retry=Retry(attempts=None))
def inflate(data: bytes, result: int, checkpoint: int) -> bytes:
    current_activity().heartbeat(bytes(checkpoint))
    return bytes(result)


@workflow
async def sized(ctx: Context, argument=0, result=0, checkpoint=0, own=0) -> bytes:
    await inflate(bytes(argument), result, checkpoint)
    return bytes(own)


@workflow
async def deaf(ctx: Context, data: bytes = b"") -> None:
    await ctx.receive("never")


@workflow
async def endless(ctx: Context) -> None:
    while True:
        await ctx.sleep(0)


CODE = (inflate, sized, deaf, endless)


@pytest.mark.parametrize("where", ["argument", "own"])
def test_a_workflows_value_over_the_limit_blocks_until_the_limit_is_raised(open_engine, where):
    handle = open_engine(*CODE, max_value_size=1000).start(sized(**{where: 2000}))
    with pytest.raises(Blocked, match="max_value_size"):
        handle.result()
    assert len(open_engine(*CODE).get(handle.id).result()) == (2000 if where == "own" else 0)


@pytest.mark.parametrize("where", ["result", "checkpoint"])
def test_a_value_over_the_limit_fails_and_is_not_retried(open_engine, where):
    handle = open_engine(*CODE, max_value_size=1000).start(sized(**{where: 2000}))
    with pytest.raises(WorkflowFailed, match="max_value_size") as caught:
        handle.result()
    assert caught.value.matches(BadValue)


def test_a_start_or_signal_over_the_limit_changes_nothing(open_engine):
    engine = open_engine(*CODE, max_value_size=1000)
    handle, big = engine.start(deaf()), bytes(2000)
    for action in (
        lambda: engine.start_many([deaf(), deaf(big)]),
        lambda: engine.start(deaf(), signal=("s", big)),
        lambda: handle.send("s", big),
    ):
        with pytest.raises(BadValue, match="max_value_size"):
            action()
    assert [info.unread_signals for info in engine.instances()] == [{}]


@pytest.mark.parametrize("limit", ["max_unread_signals", "max_events"])
@pytest.mark.parametrize(("stop", "status"), [("cancel", "cancelled"), ("terminate", "terminated")])
def test_a_limit_refuses_signals_but_no_cancel_terminate_or_purge(open_engine, limit, stop, status):
    engine = open_engine(*CODE, **{limit: 5})
    handle = engine.start(deaf())
    with pytest.raises(Refused, match=limit):
        for _ in range(6):
            handle.send("s")
    getattr(handle, stop)()
    assert handle.info().status == status
    handle.purge()
    assert not list(engine.instances())


@pytest.mark.parametrize("restart", [False, True])
def test_a_run_with_too_many_events_is_blocked_and_can_be_cancelled(open_engine, restart):
    handle = open_engine(*CODE, max_events=20).start(endless())
    with pytest.raises(Blocked, match="max_events"):
        handle.result()
    if restart:
        handle = open_engine(*CODE, max_events=20).get(handle.id)
    handle.cancel()
    until(lambda: handle.info().status == "cancelled")


@pytest.mark.parametrize("how", ["call", "gather", "race", "publish"])
def test_a_step_with_too_many_commands_is_stopped_part_way(open_engine, how):
    @workflow
    async def flood(ctx: Context) -> None:
        if how in ("gather", "race"):
            await getattr(ctx, how)(*(inflate(b"", 0, 0) for _ in range(51)))
        while how == "call":
            ctx.sleep(1)
        while how == "publish":
            ctx.publish("news", 0)

    handle = open_engine(inflate, flood, max_events=100).start(flood())
    with pytest.raises(Blocked, match=r"over 50 commands .*max_events.* test_limits.py:\d+"):
        handle.result()
    assert "activity_scheduled" not in kinds(handle)
    handle.terminate()


def test_a_step_that_was_too_large_runs_once_the_limit_is_raised_and_still_replays(open_engine):
    @workflow
    async def wide(ctx: Context) -> None:
        naps = [ctx.sleep(3600) for _ in range(60)]
        await ctx.race(ctx.receive("go"), *naps)

    assert open_engine(wide, max_events=100).start(wide(), id="a").info().status == "blocked"
    waiting_on(open_engine(wide, max_events=200).get("a"), "timer")
    handle = open_engine(wide, max_events=100).get("a")
    handle.send("go")
    handle.result()


def test_waiting_instances_beyond_the_cache_leave_memory(open_engine):
    engine = open_engine(*CODE, cache_size=3)
    handles = engine.start_many([deaf() for _ in range(50)])
    until(lambda: len(engine._parts.driver.loop.cache.live) == 3)
    for handle in handles:
        handle.send("never")
        handle.result()


def test_callers_that_gave_up_leave_nothing_behind(open_engine):
    engine = open_engine(*CODE)
    handle = engine.start(deaf())
    for _ in range(20):
        with pytest.raises(TimeoutError):
            handle.result(timeout=0)
    until(lambda: not engine._parts.driver.loop.services.pending.by_number)


def test_only_a_few_pages_of_alarms_are_in_memory():
    stored = []
    clock = alarms.Alarms(lambda start: (each for each in stored if each >= start))
    for number in range(30 * alarms.PAGE):
        stored.append((float(number), number))
        clock.add(*stored[-1])
        assert clock.earliest() == 0
        assert len(clock._heap) <= 10 * alarms.PAGE
    assert len(clock.pop_due(math.inf)) == alarms.PAGE


def test_each_page_of_alarms_begins_where_the_last_ended():
    stored, starts = [(5.0, number) for number in range(3 * alarms.PAGE)], []
    clock = alarms.Alarms(lambda start: starts.append(start) or (a for a in stored if a >= start))
    assert [number for _ in range(4) for number in clock.pop_due(5)] == list(range(len(stored)))
    assert starts == [(0, 0), *((5, page * alarms.PAGE) for page in (1, 2, 3))]


def test_an_alarm_that_is_still_stored_rings_again_after_the_clock_was_set_back():
    clock = alarms.Alarms(lambda start: (each for each in [(5.0, 1)] if each >= start))
    assert [clock.pop_due(now) for now in (6, 7, 4, 6)] == [[1], [], [], [1]]


def test_deadlines_that_were_cleared_do_not_pile_up():
    deadlines = Deadlines()
    deadlines.set(Deadline("timeout"), 1)
    for call in range(1000):
        deadlines.set(Deadline("timer", call=call), 2)
        deadlines.clear(Deadline("timer", call=call))
    assert sum(map(len, deadlines._heaps)) < 50


def test_the_journal_stays_bounded_when_commits_are_larger_than_fold_slices(store, monkeypatch):
    monkeypatch.setattr(store_module, "FOLD_LOGS", 100)
    monkeypatch.setattr(fold, "_SLICE_WRITES", 10)
    with contextlib.closing(store_module.Store(store)) as log:
        for commit in range(100):
            for index in range(50):
                log.append(b"%06d" % (commit * 50 + index), 0, b"entry")
            log.commit()
            if log.wants_fold:
                log.fold_slice()
            assert sum(len(layer.logs) for layer in log._layers) <= 600


def test_signals_that_a_failure_returns_count_as_unread(open_engine):
    @workflow
    async def failing(ctx: Context) -> None:
        async def handler() -> None:
            await ctx.sleep(1000)

        failures = []
        ctx.on_signal("slow", handler)
        ctx.on_signal("fail", lambda: failures.append(True))
        ctx.undo(inflate(b"", 0, 0))
        await ctx.wait_until(lambda: bool(failures))
        raise ValueError

    handle = open_engine(failing, threads=0, max_unread_signals=2).start(failing())
    handle.send("slow")
    handle.send("slow")
    handle.send("fail")
    assert handle.info().unread_signals == {"slow": 2}
    with pytest.raises(Refused, match="max_unread_signals"):
        handle.send("slow")


def test_the_result_of_an_update_is_found_with_no_time_to_wait(open_engine):
    @workflow
    async def gate(ctx) -> None:
        async def never():
            await ctx.receive("never")

        ctx.on_update("now", lambda: 1)
        ctx.on_update("never", never)
        await ctx.receive("end")

    handle = open_engine(gate).start(gate())
    handle.update("now", key="ended")
    with pytest.raises(TimeoutError):
        handle.update("never", key="open", timeout=0)
    assert handle.update_result("ended", timeout=0) == 1
    with pytest.raises(TimeoutError, match="has not ended yet"):
        handle.update_result("open", timeout=0)
