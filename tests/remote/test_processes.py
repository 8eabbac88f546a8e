"""Workers and engines that are killed, frozen or busy."""

import time
from signal import SIGCONT, SIGSTOP

import pytest

from tests.remote.program import spin
from tests.waiting import kinds, until

pytestmark = pytest.mark.slow


def test_each_result_is_recorded_once_while_workers_are_killed_and_frozen(cluster):
    cluster.engine(lease=1)
    killed, frozen, load = cluster.worker(), cluster.worker(), cluster.load()
    for _ in range(2):
        cluster.see_work_by(killed, frozen)
        cluster.kill(killed)
        frozen.send_signal(SIGSTOP)
        killed = cluster.worker()
        until(lambda: cluster.state_of(frozen) is None)
        cluster.see_work_by(killed)
        frozen.send_signal(SIGCONT)
    cluster.see_work_by(killed, frozen)
    cluster.check(load)


def test_a_killed_engine_starts_nothing_again_that_a_healthy_worker_has(cluster):
    engine, workers = cluster.engine(), [cluster.worker(), cluster.worker()]
    held, load = cluster.hold(), cluster.load()
    for _ in range(3):
        cluster.see_work_by(*workers)
        cluster.kill(engine)
        engine = cluster.engine()
        cluster.client.workers()
    cluster.release()
    assert [held.result(20)] == cluster.starts("held")
    cluster.check(load)
    assert len(cluster.starts("square")) == sum(len(handle.result()) for handle in load)


def test_the_task_of_a_worker_that_died_with_the_engine_moves(cluster):
    engine, worker = cluster.engine(lease=1), cluster.worker()
    held = cluster.hold()
    cluster.kill(engine)
    cluster.kill(worker)
    cluster.release()
    cluster.engine(lease=1)
    assert cluster.worker().pid == held.result(20)


def test_a_frozen_workers_task_moves_with_the_default_lease(cluster, record_property):
    cluster.engine()
    frozen, held = cluster.worker(), cluster.hold()
    other = cluster.worker()
    until(lambda: cluster.state_of(other))
    frozen.send_signal(SIGSTOP)
    since = time.monotonic()
    until(lambda: cluster.starts("held") == [frozen.pid, other.pid])
    record_property("seconds to move", time.monotonic() - since)
    cluster.release()
    frozen.send_signal(SIGCONT)
    until(lambda: cluster.state_of(frozen) == "ready")
    assert held.result(20) == other.pid
    assert kinds(held).count("activity_completed") == 1


@pytest.mark.parametrize("how", ["python", "gil"])
def test_a_busy_worker_keeps_its_lease(cluster, how):
    cluster.engine(lease=1)
    worker = cluster.worker()
    cluster.client.start(spin(str(cluster.folder), how, 2)).result(20)
    assert cluster.starts("busy") == [worker.pid]
