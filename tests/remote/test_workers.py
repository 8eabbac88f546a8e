"""How tasks are shared out among workers."""

import threading
import time

import pytest

from durable_actors import (
    NotFound,
    Retry,
    WorkflowCancelled,
    activity,
    current_activity,
    workflow,
)
from tests.waiting import until, waiting_on

seen, gate = [], threading.Event()


@pytest.fixture(autouse=True)
def fresh():
    seen.clear()
    gate.clear()
    yield
    gate.set()


@activity
def mark(label):
    seen.append(label)
    return label


@activity
def gated(label):
    seen.append(label)
    until(lambda: gate.is_set() or current_activity().cancelled)
    return label


@activity(concurrency=3)
def scarce(label):
    return gated.fn(label)


@activity(rate=(4, 0.3))
def metered(label):
    seen.append(time.monotonic())


@activity(retry=Retry(attempts=2))
def resumable(label):
    this = current_activity()
    if this.checkpoint is not None:
        return this.checkpoint, this.attempt
    this.heartbeat("half")
    return gated.fn(label)


@activity
def chatty(label):
    seen.append(label)
    until(lambda: current_activity().heartbeat(bytes(200_000)) or gate.is_set())
    return label


@workflow
async def calls(ctx, name, options):
    call = activity.named(name)
    return await ctx.gather(*(ctx.call(call(n), **each) for n, each in enumerate(options)))


@workflow
async def single(ctx, name, label=None):
    return await activity.named(name)(label)


@workflow
def dawdle(ctx):
    time.sleep(2)


def test_a_worker_takes_only_its_queues(site):
    engine = site.open(calls)
    site.ready_worker(mark, queues=["lab"])
    handle = engine.start(calls("mark", [{}, {"queue": "gpu"}, {"queue": "lab"}]))
    until(lambda: handle.info().calls_done)
    assert seen == [2]
    assert "on the queue 'gpu'" in handle.info().waiting_on[1].detail
    site.worker(mark, queues="*")
    assert handle.result(20) == [0, 1, 2]


def test_higher_priority_goes_first(site):
    handle = site.open(calls).start(calls("mark", [{"priority": p} for p in (0, 5, -1, 9)]))
    waiting_on(handle, "activity")
    site.worker(mark, threads=1)
    handle.result(20)
    assert seen == [3, 1, 0, 2]


def test_concurrency_holds_across_workers_and_a_restart(site):
    site.open(calls)
    for _ in range(2):
        site.ready_worker(scarce, mark, threads=2)
    site.engine.start(calls("scarce", [{}] * 8), id="it")
    until(lambda: len(seen) == 3)
    engine = site.open(calls)
    until(lambda: [worker.state for worker in engine.workers()] == ["ready"] * 2)
    engine.start(calls("mark", [{}])).result(20)
    assert (sum(worker.tasks for worker in engine.workers()), len(seen)) == (3, 4)
    gate.set()
    assert engine.get("it").result(20) == list(range(8))


def test_a_rate_holds_across_workers(site):
    engine = site.open(calls)
    for _ in range(2):
        site.ready_worker(metered)
    since = time.monotonic()
    engine.start(calls("metered", [{}] * 12)).result(20)
    assert all(start - since >= n // 4 * 0.3 for n, start in enumerate(sorted(seen)))


@pytest.mark.no_audit
def test_a_huge_fan_out_does_not_starve_another_instance(site):
    engine = site.open(calls, single)
    huge = engine.start(calls("mark", [{}] * 5000))
    small = engine.start(single("mark", "small"))
    waiting_on(small, "activity")
    site.worker(mark, threads=1)
    assert (len(huge.result(30)), small.result(20)) == (5000, "small")
    assert seen.index("small") < 10


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_a_cancel_reaches_a_running_activity(site):
    handle, worker = site.open(single).start(single("gated")), site.worker(gated)
    until(lambda: seen)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(10)
    until(lambda: not worker.status().tasks, 10)


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_a_checkpoint_moves_with_its_task_and_the_loss_spends_no_attempt(site):
    handle, first = site.open(single).start(single("resumable")), site.worker(resumable)
    until(lambda: seen)
    first.close(0)
    site.worker(resumable)
    assert handle.result(20) == ("half", 1)


def test_a_result_that_is_ready_while_the_engine_is_away_is_kept(site):
    site.open(single).start(single("gated", "once"), id="it")
    worker = site.worker(gated)
    until(lambda: seen)
    site.stop()
    gate.set()
    until(lambda: not worker.status().tasks)
    assert [site.open(single, gated, threads=1).get("it").result(20)] == seen


@pytest.mark.no_audit
@pytest.mark.parametrize("busy", [gated, chatty], ids=["quiet", "chatty"])
def test_a_slow_step_lapses_no_lease(site, busy):
    engine = site.open(single, dawdle, lease=1)
    handles = engine.start_many([single(busy.name, n) for n in range(8)])
    site.worker(busy)
    until(lambda: len(seen) == 8)
    engine.start(dawdle()).result(20)
    gate.set()
    assert [handle.result(20) for handle in handles] == sorted(seen)


def test_a_drained_worker_finishes_its_task_takes_no_other_and_leaves(site):
    engine, client = site.open(single), site.client()
    worker = site.ready_worker(gated)
    first = engine.start(single("gated", 1))
    until(lambda: seen)
    assert [each.state for each in client.drain(worker.status().id)] == ["draining"]
    second = engine.start(single("gated", 2))
    until(lambda: worker.status().draining)
    assert not worker.status().ready
    gate.set()
    worker.run()
    assert [first.result(20)] == seen
    assert second.info().status == "running"


def test_a_build_is_drained_as_a_whole(site):
    site.open(single)
    client = site.client()
    *old, new = (site.ready_worker(mark, build=build) for build in "112")
    assert len(client.drain(build="1")) == 2
    for worker in old:
        worker.run()
    until(lambda: [each.id for each in client.workers()] == [new.status().id])
    with pytest.raises(NotFound, match="build '1'"):
        client.drain(build="1")


def test_status_follows_the_connection(site):
    def state():
        status = worker.status()
        return status.alive, status.ready, status.connected, status.error

    worker = site.worker(mark)
    assert state() == (True, False, False, None)
    site.open()
    until(lambda: state() == (True, True, True, None))
    site.stop()
    until(lambda: state() == (True, False, False, None))
    worker.close()
    assert state() == (False, False, False, None)
