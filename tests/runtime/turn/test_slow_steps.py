import gc
import sys
import threading
import time

import pytest

from durable_actors import Blocked, Context, activity, workflow
from durable_actors.runtime.turn import watchdog
from tests.waiting import kinds, until

pytestmark = pytest.mark.no_audit

LIMIT = 0.3


@activity
def mark() -> None: ...


@workflow
async def quick(ctx: Context) -> str:
    await mark()
    return "fine"


class Snag:
    """Holds up the step that passes it, while `is_set`."""

    def __init__(self):
        self.is_set, self.threads, self._freed = True, [], threading.Event()

    def spin(self):
        self.threads.append(threading.current_thread())
        while self.is_set:
            pass

    def block(self):
        self.threads.append(threading.current_thread())
        if self.is_set:
            self._freed.wait()

    def free(self):
        self.is_set = False
        self._freed.set()


@pytest.fixture
def snag():
    snag = Snag()
    yield snag
    snag.free()


@pytest.mark.parametrize("how", ["spin", "block"])
def test_a_stuck_step_is_blocked_until_resumed_and_others_go_on(open_engine, snag, how):
    @workflow
    async def stuck(ctx: Context) -> int:
        try:
            getattr(snag, how)()
        finally:
            await mark()
        return await ctx.receive("n")

    engine = open_engine(stuck, quick, mark, step_limit=LIMIT)
    handle, other = engine.start_many([stuck(), quick()])
    assert other.result() == "fine"
    with pytest.raises(Blocked, match=r"test_slow_steps.py:\d+ .* into an activity"):
        handle.result()
    snag.free()
    until(lambda: not snag.threads[0].is_alive())
    handle.send("n", 7)
    handle = open_engine(stuck, quick, mark, step_limit=LIMIT).get(handle.id)
    assert (handle.info().status, len(snag.threads)) == ("blocked", 1)
    assert "activity_scheduled" not in kinds(handle)
    handle.resume()
    assert handle.result() == 7


@pytest.mark.parametrize("how", ["spin", "block"])
def test_a_thread_that_comes_back_unwinds_the_other_branches(open_engine, snag, how):
    unwound_on = []

    @workflow
    async def stuck(ctx: Context) -> None:
        async def waiting():
            try:
                await ctx.receive("never")
            finally:
                unwound_on.append(threading.current_thread())

        ctx.spawn(waiting())
        await mark()
        getattr(snag, how)()

    gc.disable()
    try:
        with pytest.raises(Blocked, match="step_limit"):
            open_engine(stuck, mark, step_limit=LIMIT).start(stuck()).result()
        snag.free()
        until(lambda: not snag.threads[0].is_alive())
    finally:
        gc.enable()
    assert unwound_on == snag.threads


def test_changed_code_is_tried_without_a_resume(open_engine):
    @workflow(name="flow")
    def slow(ctx: Context) -> str:
        time.sleep(3 * LIMIT)

    @workflow(name="flow")
    def mended(ctx: Context) -> str:
        return "mended"

    assert open_engine(slow, step_limit=LIMIT).start(slow(), id="a").info().status == "blocked"
    assert open_engine(mended).get("a").result() == "mended"


def test_a_step_that_is_stuck_in_replay_loses_no_signal(open_engine, snag):
    @workflow
    async def stuck(ctx: Context) -> int:
        snag.block()
        return await ctx.receive("n")

    snag.is_set = False
    open_engine(stuck).start(stuck(), id="a")
    snag.is_set = True
    handle = open_engine(stuck, step_limit=LIMIT).get("a")
    handle.send("n", 7)
    assert handle.info().status == "blocked"
    snag.free()
    handle.resume()
    assert handle.result() == 7


@pytest.mark.parametrize("cache_size", [0, 10], ids=["eviction", "close"])
def test_a_stuck_finally_block_holds_up_neither_others_nor_the_close(open_engine, snag, cache_size):
    @workflow
    async def clingy(ctx: Context) -> None:
        try:
            await ctx.receive("never")
        finally:
            snag.block()

    engine = open_engine(clingy, quick, mark, step_limit=LIMIT, cache_size=cache_size)
    engine.start(clingy())
    assert engine.start(quick()).result() == "fine"
    engine.close()
    assert len(snag.threads) == 1


def test_a_slow_step_is_logged_with_its_line(open_engine, caplog, monkeypatch):
    monkeypatch.setattr(watchdog, "WARN_AFTER", 0.05)

    @workflow
    def slow(ctx: Context) -> None:
        while "without awaiting" not in caplog.text:
            time.sleep(0.005)

    open_engine(slow).start(slow(), id="a").result()
    assert "instance 'a' has run for over 0.05 s at test_slow_steps.py:" in caplog.text


def test_a_thread_that_was_given_up_while_using_its_context_ends_quietly(open_engine, monkeypatch):
    threads, unhandled = [], []
    monkeypatch.setattr(threading, "excepthook", unhandled.append)

    @workflow
    async def restless(ctx: Context) -> None:
        threads.append(threading.current_thread())
        while True:
            ctx.uuid()

    with pytest.raises(Blocked, match="step_limit"):
        open_engine(restless, step_limit=LIMIT).start(restless()).result()
    threads[0].join()
    assert not unhandled


def test_a_step_that_was_given_up_does_not_make_profiled_code_spin(open_engine, snag):
    """A changed class's hooks run under a profiler."""

    @workflow
    async def blocking(ctx):
        snag.block()

    def profiled():
        sys.setprofile(lambda *_: None)
        returned.append((lambda: True)())

    engine, returned = open_engine(blocking, step_limit=LIMIT), []
    with pytest.raises(Blocked, match="step_limit"):
        engine.start(blocking()).result(10)
    engine.close()  # which waits for the watchdog
    threading.Thread(target=profiled, daemon=True).start()
    until(lambda: returned)
