import ctypes
import logging
import struct
import sys
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest

from durable_actors import (
    ActivityFailed,
    Actor,
    ChildFailed,
    Context,
    Retry,
    TimedOut,
    activity,
    current_activity,
    method,
    workflow,
)
from durable_actors.runtime.clock import SystemClock
from durable_actors.runtime.loop import loop
from durable_actors.store.store import Store
from durable_actors.testing import VirtualEngine
from durable_broker import Broker
from tests.waiting import until, waiting_on

HOUR = 3600
YEAR = 365 * 24 * HOUR


@workflow
async def nap(ctx: Context) -> bool:
    before = ctx.now()
    await ctx.sleep(HOUR)
    return ctx.now() >= before


@workflow
async def appointment(ctx: Context) -> None:
    await ctx.sleep_until(ctx.now() + timedelta(hours=1))


@workflow
async def unserved(ctx: Context) -> None:
    await ctx.call(activity.named("absent")(), queue_timeout=HOUR)


@workflow(cleanup_timeout=HOUR)
async def untidy(ctx: Context) -> None:
    try:
        await ctx.receive("never")
    finally:
        await ctx.receive("never")


CODE = (nap, appointment, unserved, untidy)


def ends_after(handle, clock, seconds):
    clock.advance(seconds - 60)
    assert handle.info().status == "running"
    clock.advance(120)
    return handle.info().status != "running"


@pytest.mark.parametrize("step", [YEAR, -YEAR])
@pytest.mark.parametrize("restart", [False, True])
def test_a_wall_clock_step_neither_advances_nor_delays_a_sleep(open_engine, clock, step, restart):
    handle = open_engine(*CODE).start(nap())
    clock.step_wall(step)
    if restart:
        handle = open_engine(*CODE).get(handle.id)
    assert ends_after(handle, clock, HOUR)
    assert handle.result() is True


@pytest.mark.parametrize("step", [HOUR / 2, -HOUR])
def test_sleep_until_follows_the_wall_clock(open_engine, clock, step):
    handle = open_engine(*CODE).start(appointment())
    clock.step_wall(step)
    assert ends_after(handle, clock, HOUR - step)


@pytest.mark.parametrize(("downtime", "left"), [(HOUR / 4, HOUR * 3 / 4), (-YEAR, HOUR)])
def test_downtime_is_the_wall_clock_difference_floored_at_zero(open_engine, clock, downtime, left):
    engine = open_engine(*CODE)
    engine.start(nap(), id="a")
    engine.close()
    clock.step_wall(downtime)
    assert ends_after(open_engine(*CODE).get("a"), clock, left)


@pytest.mark.parametrize("boots", [1, 2])
def test_after_a_boot_in_the_past_the_first_correction_credits_the_downtime(
    open_engine, clock, boots
):
    engine = open_engine(*CODE)
    engine.start(nap(), id="a")
    engine.close()
    clock.step_wall(-YEAR)
    for _ in range(boots):
        handle = open_engine(*CODE).get("a")
    for correction in (YEAR + HOUR / 2, YEAR):
        clock.step_wall(correction)
        handle.info()
    assert ends_after(handle, clock, HOUR / 2)


@pytest.mark.parametrize("flow", [unserved, untidy])
@pytest.mark.parametrize("error_at_boot", [0, -YEAR])
def test_queue_and_cleanup_timeouts_leave_downtime_out(open_engine, clock, flow, error_at_boot):
    engine = open_engine(*CODE)
    handle = engine.start(flow(), id="a")
    if flow is untidy:
        handle.cancel()
    clock.advance(HOUR / 2)
    engine.close()
    clock.step_wall(10 * HOUR + error_at_boot)
    handle = open_engine(*CODE).get("a")
    handle.info()
    clock.step_wall(-error_at_boot)
    assert ends_after(handle, clock, HOUR / 2)


def test_overdue_timers_apply_in_due_order_before_a_later_signal(open_engine, clock):
    @workflow
    async def watch(ctx: Context) -> list[str]:
        seen = []

        async def note(name, task):
            try:
                await task
            except TimedOut:
                name += " timed out"
            seen.append(name)

        await ctx.gather(
            note("third", ctx.receive("late", timeout=300)),
            note("first", ctx.sleep(100)),
            note("second", ctx.sleep_until(ctx.now() + timedelta(seconds=200))),
            note("signal", ctx.receive("late")),
        )
        return seen

    engine = open_engine(watch)
    waiting_on(engine.start(watch(), id="a"), "timer")
    engine.close()
    clock.step_wall(HOUR)
    handle = open_engine(watch).start(watch(), id="a", signal=("late", None))
    assert handle.result() == ["first", "second", "third timed out", "signal"]


def test_an_idle_engine_writes_only_after_a_wall_clock_step(open_engine, clock, monkeypatch):
    handle, commits, commit = open_engine(*CODE).start(nap()), [], Store.commit
    monkeypatch.setattr(Store, "commit", lambda *given: commits.append(commit(*given)))
    for move, expected in [(clock.advance, 0), (clock.step_wall, 1), (clock.advance, 1)]:
        move(100)
        handle.info()
        assert len(commits) == expected


def test_an_idle_engine_looks_at_the_wall_clock_once_a_minute(open_engine, clock, monkeypatch):
    sleeps, wait = [], Broker.wait

    def noted_wait(broker, timeout):
        sleeps.append(timeout)
        wait(broker, timeout)

    monkeypatch.setattr(Broker, "wait", noted_wait)
    open_engine(*CODE, threads=0).start(appointment())
    until(lambda: sleeps[-1:] == [60])
    assert max(sleeps) == 60


def test_a_wall_clock_step_is_noticed_without_a_request(open_engine, clock, monkeypatch):
    monkeypatch.setattr(loop, "LONGEST_WAIT", 0.01)
    ended = threading.Event()

    @workflow
    async def alarm(ctx: Context) -> None:
        await ctx.sleep_until(ctx.now() + timedelta(hours=1))
        ended.set()

    open_engine(alarm).start(alarm())
    clock.step_wall(2 * HOUR)
    assert ended.wait(20)


@pytest.mark.parametrize("restart", [False, True])
def test_now_never_goes_back_in_a_run(open_engine, clock, restart):
    @workflow
    async def diary(ctx: Context) -> list[datetime]:
        times = [ctx.now()]
        for _ in range(3):
            await ctx.receive("tick")
            times.append(ctx.now())
        return times

    handle = open_engine(diary).start(diary())
    for step in (YEAR, -2 * YEAR, 3 * YEAR):
        clock.step_wall(step)
        if restart:
            handle = open_engine(diary).get(handle.id)
        handle.send("tick")
    first, *later = handle.result()
    assert first.tzinfo == UTC
    assert [round((time - first).total_seconds() / YEAR) for time in later] == [1, 1, 2]
    assert later[0] == later[1]


FOR_EVER = Retry(attempts=None, backoff=10, max_delay=2 * HOUR, jitter=0)


@activity(retry=FOR_EVER)
def upload() -> None:
    current_activity().heartbeat("half")
    raise ConnectionError


@workflow
async def retries_its_activity(ctx: Context) -> None:
    await upload()


@workflow(retry=FOR_EVER)
async def retries_itself(ctx: Context) -> None:
    raise ConnectionError


def stored_rows_and_bytes(engine):
    store = engine._director._stage.store
    store.fold()
    sizes = [len(key) + len(value) for key, value in store._reader().cursor()]
    return len(sizes), sum(sizes)


@pytest.mark.parametrize("flow", [retries_its_activity, retries_itself])
def test_months_of_retries_neither_overflow_nor_grow_the_store(flow, caplog):
    caplog.set_level(logging.ERROR, "durable_actors")
    with VirtualEngine([upload, flow]) as engine:
        handle = engine.start(flow())
        engine.advance(timedelta(days=30))
        rows, size = stored_rows_and_bytes(engine)
        engine.restart()
        engine.advance(timedelta(days=60))
        [wait] = handle.info().waiting_on
        assert (
            timedelta(0) <= (wait.next_attempt or wait.deadline) - engine.now <= timedelta(hours=2)
        )
        attempts = handle.runs()[-1].number if flow is retries_itself else len(engine.calls(upload))
        assert attempts >= 90 * 12
        assert stored_rows_and_bytes(engine) == (rows, pytest.approx(size, abs=16))


@pytest.fixture
def boot_ahead(open_engine, clock, monkeypatch):
    """Opens the engine again after what seems a long downtime, with no time server."""
    clock.is_synchronised = lambda: False
    engine = open_engine(*CODE)
    engine.start_many({"nap": nap(), "appointment": appointment()})

    def boot_ahead(seconds):
        engine.close()
        clock.step_wall(seconds)
        return open_engine(*CODE)

    return boot_ahead


def running(engine):
    return sum(engine.get(id).info().status == "running" for id in ("nap", "appointment"))


def test_a_boot_a_year_ahead_ends_no_wait_if_the_clock_is_then_corrected(boot_ahead, clock):
    engine = boot_ahead(YEAR)
    clock.advance(500)
    assert running(engine) == 2
    assert engine.start(nap()).info().created < datetime.now(UTC) + timedelta(hours=1)
    clock.step_wall(-YEAR + 1000)
    assert running(engine) == 2
    assert ends_after(engine.get("nap"), clock, HOUR - 1500)


def test_a_long_downtime_counts_once_the_clock_is_synchronised(boot_ahead, clock):
    engine = boot_ahead(YEAR)
    assert running(engine) == 2
    clock.is_synchronised = lambda: True
    assert running(engine) == 0


def test_or_after_ten_minutes_in_all_however_often_it_boots(boot_ahead, clock, open_engine):
    engine = boot_ahead(YEAR)
    for left in (2, 2, 0):
        clock.advance(250)
        assert running(engine) == left
        engine = open_engine(*CODE)


def test_a_plausible_downtime_is_believed_at_once(boot_ahead):
    assert running(boot_ahead(6 * 24 * HOUR)) == 0


def test_the_kernel_is_asked_as_adjtimex_describes(monkeypatch):
    monkeypatch.undo()
    timex = ctypes.create_string_buffer(512)
    libc = ctypes.CDLL(None)
    (libc.adjtimex if sys.platform == "linux" else libc.ntp_adjtime)(timex)
    status = struct.unpack_from("@Illlli", timex)[5]
    assert SystemClock().is_synchronised() == (not status & 0x40)  # STA_UNSYNC


@pytest.mark.parametrize("wait", ["sleep", "receive", "wait_until", "activity", "child"])
def test_a_deadline_that_passed_during_an_outage_means_now(wait):
    @workflow
    async def late(ctx):
        deadline = ctx.now() + timedelta(hours=1)
        await ctx.sleep(60)
        left = deadline - ctx.now()
        try:
            await {
                "sleep": lambda: ctx.sleep(left),
                "receive": lambda: ctx.receive("reply", timeout=left),
                "wait_until": lambda: ctx.wait_until(lambda: False, timeout=left.total_seconds()),
                "activity": lambda: ctx.call(activity.named("absent")(), total_timeout=left),
                "child": lambda: ctx.call(nap(), timeout=left),
            }[wait]()
        except (TimedOut, ActivityFailed, ChildFailed) as error:
            assert isinstance(error, TimedOut) or error.matches(TimedOut)
            return "timed out"

    with VirtualEngine([late, nap]) as engine:
        handle = engine.start(late())
        engine.restart(downtime=2 * HOUR)
        assert handle.result(0.01) == (None if wait == "sleep" else "timed out")


class Bell(Actor):
    rings: int = 0

    @method
    def ring(self, ctx) -> None:
        self.rings += 1

    @method
    def set(self, ctx) -> None:
        ctx.set_alarm("ring", self.ring(), HOUR)


@workflow
async def waits(ctx: Context, how: str) -> None:
    with suppress(TimedOut, ActivityFailed, ChildFailed):
        if how == "sleep":
            await ctx.sleep(HOUR)
        elif how == "receive":
            await ctx.receive("never", timeout=HOUR)
        elif how == "activity":
            await ctx.call(activity.named("absent")(), total_timeout=HOUR)
        elif how.endswith("timeout"):
            await ctx.call(untimed(), **{how: HOUR})


@workflow
async def untimed(ctx: Context) -> None:
    await ctx.receive("never")


@pytest.mark.parametrize("restarts", ["never", "before", "after"])
@pytest.mark.parametrize("error", [0, -YEAR], ids=["doubted", "in the past"])
def test_a_downtime_that_is_counted_late_ends_only_the_waits_from_before_it(
    open_engine, clock, error, restarts
):
    def begin(name):
        engine.start(waits("delay"), delay=HOUR, id=f"{name} delay")
        for how in ("sleep", "receive", "activity", "timeout", "total_timeout"):
            engine.start(waits(how), id=f"{name} {how}")
        engine.tell(Bell.at(name).ring(), delay=HOUR)
        engine.ask(Bell.at(name).set())

    def ended(name):
        engine.status()
        closed = [each for each in engine.instances("completed") if each.id.startswith(name)]
        return len(closed) + engine.actor(Bell.at(name)).info().state["rings"]

    code, clock.is_synchronised = (waits, untimed, Bell), lambda: False
    engine = open_engine(*code)
    begin("old")
    engine.close()
    clock.step_wall(10 * 24 * HOUR + error)
    engine = open_engine(*code)
    begin("new")
    if restarts == "before":
        engine = open_engine(*code)
    clock.is_synchronised = lambda: True
    clock.step_wall(-error)
    until(lambda: ended("old") == 8)
    if restarts == "after":
        engine = open_engine(*code)
    (wait,) = engine.get("new sleep").info().waiting_on
    assert wait.deadline.timestamp() == pytest.approx(clock.wall() + HOUR, abs=60)
    clock.advance(HOUR - 60)
    assert ended("new") == 0
    clock.advance(120)
    until(lambda: ended("new") == 8)


def test_no_downtime_counts_from_a_clock_that_was_never_set(open_engine, clock):
    clock.step_wall(-(to_1970 := clock.wall() - 1_000))
    open_engine(*CODE).start(nap(), id="a")
    clock.step_wall(-900)
    handle = open_engine(*CODE).get("a")
    clock.step_wall(to_1970)
    assert ends_after(handle, clock, HOUR)


def test_a_clock_that_goes_back_and_returns_fires_nothing_from_before_a_schedule(
    open_engine, clock
):
    engine = open_engine(*CODE)
    hour = (datetime.now(UTC).hour + 12) % 24
    engine.schedules.create("daily", nap(), cron=f"0 {hour} * * *")
    for step in (-30 * 24 * HOUR, 30 * 24 * HOUR):
        clock.step_wall(step)
        engine.status()
    assert list(engine.instances()) == []


@pytest.mark.parametrize("behind", [1_800, 27 * YEAR, YEAR])
@pytest.mark.parametrize("first", [1_000, 1_600_000_000])
def test_a_wrong_clock_that_becomes_less_wrong_is_no_downtime(open_engine, clock, first, behind):
    open_engine(*CODE).start(nap(), id="a")
    true_time = clock.wall()
    for wall in (first, true_time - behind):
        open_engine(*CODE).close()
        clock.step_wall(wall - clock.wall())
        handle = open_engine(*CODE).get("a")
        handle.info()
    assert ends_after(handle, clock, HOUR)
