"""Real sockets behind a slow relay. Slower links are simulated in `test_framing.py`."""

import os

import pytest

from tests.broker.network import ask, finish

RATE = 80_000
LARGE = os.urandom(200_000)


@pytest.fixture(autouse=True)
def lease(net, monkeypatch):
    """In one frame, `LARGE` would take more than half of it."""
    monkeypatch.setattr("tests.broker.network.LEASE", 4.0)
    net.start()


def test_a_small_request_passes_a_large_one_and_then_its_reply(net):
    link = net.relay(RATE)
    client = net.client(link.address, net.key("operator"))
    large = ask(client, LARGE)
    for is_under_way in (lambda: link.carried > 10_000, lambda: LARGE in net.requests):
        net.until(is_under_way)
        small = ask(client, b"small")
        net.until(small.done)
        assert not large.done()
    net.until(large.done)
    assert net.requests == [b"small", LARGE, b"small"]
    assert (large.result(), link.connections) == (LARGE, 1)


def test_a_large_task_and_its_result_cross_on_one_connection(net):
    link = net.relay(RATE)
    worker = net.worker(link.address, net.key("worker"))
    net.put(b"t", LARGE)
    net.until(lambda: worker.running)
    finish(worker, b"t", worker.running[b"t"][1])
    assert net.until(lambda: net.reports) == [("done", b"t", LARGE)]
    assert link.connections == 1
