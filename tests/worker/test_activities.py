import asyncio
import functools
import logging
import threading
import time

import pytest

from durable_actors import (
    ActivityFailed,
    Context,
    NonRetryable,
    Refused,
    Retry,
    TimedOut,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.worker.runner import Runner
from tests.waiting import kinds, until, waiting_on

AT_ONCE = Retry(attempts=3, first_delay=0.001)


@workflow
async def run(ctx: Context, name: str, times: int = 1):
    return await ctx.gather(*(activity.named(name)() for _ in range(times)))


@pytest.fixture
def start(open_engine):
    """Runs `fn` as an activity with these options, on a new engine."""

    def start(fn, times=1, threads=4, **options):
        engine = open_engine(run, activity(name="it", **options)(fn), threads=threads)
        return engine.start(run("it", times), id="a")

    return start


@pytest.fixture
def gate():
    gate = threading.Event()
    yield gate
    gate.set()


def failure_of(handle):
    with pytest.raises(WorkflowFailed) as caught:
        handle.result(20)
    assert caught.value.matches(ActivityFailed)
    return caught.value


def where():
    return threading.current_thread().name == "durable-actors-async", current_activity().attempt


async def where_async():
    await asyncio.sleep(0)
    return where()


@functools.wraps(where_async)
def wrapped():
    return where_async()


class Callable:
    async def __call__(self):
        return where()


@pytest.mark.parametrize(
    "fn", [where, where_async, wrapped, functools.partial(where_async), Callable()]
)
def test_def_runs_on_a_thread_and_whatever_is_awaitable_on_the_loop(start, fn):
    assert start(fn, times=30).result() == [(fn is not where, 1)] * 30


def test_async_activities_take_no_thread(start):
    barrier = asyncio.Barrier(200)

    async def meet():
        return await barrier.wait()

    assert sorted(start(meet, times=200, threads=1).result(20)) == list(range(200))


def test_retries_share_a_key_back_off_and_add_no_events(start):
    seen = []

    def flaky():
        me = current_activity()
        seen.append((me.attempt, me.last_attempt, me.key, time.monotonic()))
        if not me.last_attempt:
            raise OSError("again")

    handle = start(flaky, retry=Retry(attempts=3, first_delay=0.02, backoff=3, jitter=0))
    handle.result()
    attempts, lasts, keys, times = zip(*seen, strict=True)
    assert (attempts, lasts, len(set(keys))) == ((1, 2, 3), (False, False, True), 1)
    assert times[1] - times[0] >= 0.02 and times[2] - times[1] >= 0.06
    assert [kind for kind in kinds(handle) if "activity" in kind] == [
        "activity_scheduled",
        "activity_completed",
    ]


def test_a_wait_between_attempts_is_shown_and_survives_a_restart(start):
    def broken():
        raise OSError("down")

    handle = start(broken, retry=Retry(first_delay=600))
    until(lambda: waiting_on(handle, "activity").attempt == 2)
    wait = waiting_on(start(broken), "activity")
    assert (wait.attempt, wait.last_failure.message) == (2, "down")
    assert wait.next_attempt.timestamp() > time.time() + 400


def test_keys_differ_between_calls_and_between_instances_of_one_id(start):
    keys = set()
    for _ in range(2):
        handle = start(lambda: current_activity().key, times=3)
        keys.update(handle.result())
        handle.purge()
    assert len(keys) == 6


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("kind", "attempts"),
    [
        (OSError, 3),
        (KeyError, 1),
        (NonRetryable, 1),
        (SystemExit, 3),
        (KeyboardInterrupt, 3),
        (asyncio.CancelledError, 3),
    ],
)
def test_any_error_is_a_failure_with_its_cause(start, kind, attempts, is_async):
    seen = []

    def fail():
        seen.append(current_activity().attempt)
        raise kind("outer") from ValueError("root")

    async def fail_async():
        fail()

    retry = Retry(attempts=3, first_delay=0.001, never=(LookupError,))
    error = failure_of(start(fail_async if is_async else fail, retry=retry))
    assert error.matches(kind) and len(seen) == attempts
    assert error.failure.cause.cause.message == "root"
    assert "in fail" in error.failure.cause.traceback


def test_a_failed_task_group_is_a_failure_and_not_a_loss(start):
    async def fail():
        raise OSError("child")

    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())

    assert failure_of(start(group)).matches(ExceptionGroup)


@pytest.mark.parametrize("option", ["timeout", "heartbeat_timeout", "total_timeout"])
def test_a_timed_out_async_activity_is_cancelled(start, gate, option):
    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            gate.set()

    error = failure_of(start(hang, **{option: 0.2}))
    assert error.matches(TimedOut) and f"its {option}" in str(error)
    assert gate.wait(20)


@pytest.mark.parametrize("option", ["timeout", "heartbeat_timeout", "total_timeout"])
def test_a_timed_out_def_activity_is_told_and_its_thread_replaced(open_engine, gate, option):
    seen = []

    @activity(**{option: 0.2})
    def hang():
        seen.append(current_activity())
        gate.wait()

    engine = open_engine(run, hang, activity(where), threads=1)
    assert f"its {option}" in str(failure_of(engine.start(run("hang"))))
    until(lambda: seen[0].cancelled)
    assert engine.start(run("where")).result(20)


def test_the_result_of_a_timed_out_attempt_loses_to_its_retry(start, gate):
    def overlap():
        if (attempt := current_activity().attempt) == 1:
            gate.wait()
        gate.set()
        return attempt

    assert start(overlap, timeout=0.2, retry=AT_ONCE).result() == [2]


def test_timeout_runs_from_the_real_start(start):
    start(lambda: time.sleep(0.05), times=12, threads=1, timeout=0.5).result()


def test_heartbeats_keep_an_activity_alive(start):
    def beat():
        for _ in range(60):
            time.sleep(0.01)
            current_activity().heartbeat()

    start(beat, heartbeat_timeout=0.4).result()


def test_queue_timeout_ends_the_wait_for_a_busy_worker(open_engine, gate):
    hog = activity(name="hog")(lambda: gate.wait())
    engine = open_engine(run, hog, activity(queue_timeout=0.05)(where), threads=1)
    engine.start(run("hog"))
    assert "queue_timeout" in str(failure_of(engine.start(run("where"))))


def test_a_retry_sees_the_last_checkpoint(start):
    def resume():
        me = current_activity()
        for _ in range(5):
            me.heartbeat((me.checkpoint or 0) + 1)
        if not me.last_attempt:
            raise OSError("again")
        return me.checkpoint

    assert start(resume, retry=AT_ONCE).result() == [15]


def test_a_shutdown_keeps_the_checkpoint_and_spends_no_attempt(start, gate):
    def resume():
        me = current_activity()
        if me.checkpoint is None:
            me.heartbeat("early")
            me.heartbeat("half")
            gate.set()
            until(lambda: me.cancelled)
            raise OSError("too late to count")
        return me.attempt, me.checkpoint

    start(resume)
    assert gate.wait(20)
    assert start(resume).result() == [(1, "half")]


def test_logs_name_the_instance_activity_and_attempt(start, caplog):
    def chatty():
        current_activity().log.warning("%d%% done", 5)
        raise OSError("no")

    failure_of(start(chatty, retry=Retry(attempts=2, first_delay=0)))
    records = [record for record in caplog.records if hasattr(record, "activity")]
    assert [(r.instance_id, r.activity, r.attempt) for r in records] == [
        ("a", "it", attempt) for attempt in (1, 1, 2)
    ]
    assert records[0].getMessage() == "[a it attempt 1] 5% done"


@pytest.mark.parametrize("threads", [0, 1])
def test_an_unoffered_activity_waits_and_says_so_once(open_engine, caplog, threads):
    code = [] if threads else [activity(where)]
    engine = open_engine(run, *code, threads=threads)
    handles = engine.start_many([run("where", 2), run("where")])
    assert "no worker offers" in waiting_on(handles[0], "activity").detail
    assert [r.levelno for r in caplog.records if "'where'" in r.message] == [logging.WARNING]
    assert open_engine(run, activity(where)).get(handles[0].id).result()


def test_current_activity_is_refused_outside_one():
    with pytest.raises(Refused):
        current_activity()


def held(engine):
    return len(engine._parts._runner._executor.held)


def test_long_tasks_are_not_prefetched(open_engine, gate):
    engine = open_engine(run, activity(name="long")(lambda: gate.wait()), threads=2)
    handle = engine.start(run("long", 50))
    until(lambda: held(engine))
    handle.info()
    assert held(engine) == 2
    gate.set()
    assert handle.result() == [True] * 50


@pytest.mark.parametrize("fn", [where, wrapped])
def test_a_stalled_worker_gives_unstarted_tasks_back_and_takes_no_more(
    open_engine, gate, monkeypatch, fn
):
    hog = activity(name="hog")(lambda: gate.wait())
    engine = open_engine(run, hog, activity(name="quick")(fn), threads=1)
    runner = engine._parts._runner
    until(lambda: engine.start(run("quick")).result() and runner._lanes.by_name["quick"] != "long")
    engine.start(run("hog"))
    until(lambda: runner._pool.is_full)
    handle = engine.start(run("quick", 20))
    until(lambda: not runner._credits["long"] and held(engine) == 1)
    taken, on_task = [], Runner.on_task
    monkeypatch.setattr(Runner, "on_task", lambda *task: taken.append(on_task(*task)))
    for _ in range(20):
        handle.info()
    assert not taken
    gate.set()
    assert len(handle.result(20)) == 20
