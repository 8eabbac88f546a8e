"""Workers on another host, behind a link that fails."""

import contextlib
import os
from signal import SIGCONT, SIGSTOP

import pytest

from durable_actors.store.folder import KEYRING
from durable_actors.store.store import Store
from durable_broker import Keyring
from tests.remote.network import ENGINE_IP, Network, Unavailable
from tests.waiting import kinds, until

ADDRESS = f"tcp://{ENGINE_IP}:7233"


@pytest.fixture
def network():
    with contextlib.ExitStack() as cleanup:
        try:
            network = Network(cleanup)
        except Unavailable as error:
            give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
            give_up(f"network namespaces cannot be used here: {error}")
        yield network


@pytest.fixture
def worker_on(network, cluster):
    Store(cluster.store).close()
    key = cluster.folder / "key"
    Keyring(cluster.store / KEYRING).add("lab", "worker", key)
    return lambda host: cluster.worker(host, ADDRESS, key_file=str(key))


def test_work_moves_off_a_host_that_is_cut_off_and_is_recorded_once(network, cluster, worker_on):
    cluster.engine(network.near, listen=ADDRESS, lease=1)
    far, held = worker_on(network.far), cluster.hold()
    near, load = worker_on(network.near), cluster.load()
    cluster.see_work_by(near, far)
    network.lose(100)
    until(lambda: cluster.starts("held") == [far.pid, near.pid])
    cluster.release()
    assert held.result(20) == near.pid
    network.lose(0)
    cluster.see_work_by(near, far)

    network.lose(5)
    far.send_signal(SIGSTOP)
    until(lambda: cluster.state_of(far) is None)
    far.send_signal(SIGCONT)
    cluster.kill(near)
    cluster.see_work_by(far)
    cluster.check(load)
    assert kinds(held).count("activity_completed") == 1


def test_lost_packets_and_a_killed_engine_start_nothing_again(network, cluster, worker_on):
    engine = cluster.engine(network.near, listen=ADDRESS)
    workers = [worker_on(network.far) for _ in range(2)]
    held, load = cluster.hold(), cluster.load()
    cluster.see_work_by(*workers)
    network.lose(5)
    until(lambda: network.dropped() >= 10)
    cluster.kill(engine)
    cluster.engine(network.near, listen=ADDRESS)
    cluster.client.workers()
    cluster.see_work_by(*workers)
    cluster.release()
    assert [held.result(20)] == cluster.starts("held")
    cluster.check(load)
    assert len(cluster.starts("square")) == sum(len(handle.result()) for handle in load)
