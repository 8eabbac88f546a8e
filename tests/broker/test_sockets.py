import os
import signal
import subprocess
import sys

import pytest
import zmq

from durable_broker import BrokerError, NoAnswer, Rejected, protocol
from tests.broker.network import LEASE, ask, finish, hello

remote = pytest.mark.parametrize("scheme", ["ipc", "tcp"])

WORKER = """
import ctypes, sys, zmq
from durable_broker import Consumer, Link, Offer

class Handler:
    on_welcome = on_idle = lambda *_: None

    def on_task(self, task_id, name, payload):
        print(flush=True)
        ctypes.PyDLL(None).usleep(int(payload))  # holds the GIL
        consumer.finish(task_id, b"result")

link = Link(zmq.Context(), sys.argv[1])
consumer = Consumer(Handler(), link.wake, "process")
consumer.offer(Offer({"a": "long"}, {"long": 1}))
link.run(consumer)
"""


@pytest.fixture
def process(net):
    command = [sys.executable, "-c", WORKER, net.addresses["ipc"]]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        os.set_blocking(process.stdout.fileno(), False)
        yield process
        process.kill()


@pytest.mark.parametrize("scheme", ["inproc", "ipc", "tcp"])
@pytest.mark.parametrize("size", [0, 20_000_000])
def test_a_task_and_its_result_arrive_whole(net, scheme, size):
    worker, payload = net.worker(scheme, net.key("worker")), os.urandom(size)
    net.put(b"t", payload)
    assert net.until(lambda: worker.running) == {b"t": ("a", payload)}
    finish(worker, b"t", payload)
    assert net.until(lambda: net.reports) == [("done", b"t", payload)]
    net.broker.remove(b"t")
    net.until(lambda: not worker.consumer.has_unsafe_results)


def test_a_watched_task_is_reported_one_flush_before_it_is_sent(net):
    worker = net.worker()
    net.until(lambda: net.broker.is_offered("a"))
    net.put(b"t", watched=True)
    net.broker.flush()
    [peer] = net.broker.peers.values()
    assert [item[0] for item in peer.outbox] == [protocol.TASK]
    assert net.broker.receive() == [("taken", b"t", b"")]
    net.until(lambda: worker.running)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_or_frozen_consumer_loses_its_task(net, process, blow):
    net.put(b"t", b"60000000")
    net.until(process.stdout.read)
    process.send_signal(blow)
    assert net.until(lambda: net.reports) == [("lost", b"t", b"")]


def test_a_consumer_that_holds_the_gil_for_longer_than_a_lease_keeps_its_task(net, process):
    net.put(b"t", b"%d" % (1.3e6 * LEASE))
    assert net.until(lambda: net.reports) == [("done", b"t", b"result")]


def test_a_drained_consumer_is_told_and_is_forgotten_when_it_leaves(net):
    worker = net.worker()
    net.broker.drain(*net.until(lambda: net.broker.peers).values())
    net.until(lambda: worker.is_draining)
    worker.link.stop()
    net.until(lambda: not net.broker.peers)


@remote
def test_a_result_from_while_the_broker_was_down_reaches_its_successor(net, scheme):
    worker = net.worker(scheme, net.key("worker"))
    net.put(b"t")
    net.until(lambda: worker.running)
    net.stop()
    finish(worker, b"t")
    net.start()
    net.put(b"t", recovered=True)
    net.until(lambda: len(net.reports) == 2)
    assert net.reports == [("claimed", b"t", b""), ("done", b"t", b"result")]
    assert worker.started == [b"t"]


@remote
def test_an_open_request_is_put_to_the_next_broker_unless_it_is_too_old(net, scheme):
    client, net.answers = net.client(scheme, net.key("operator")), False
    patient, hasty = ask(client, b"patient"), ask(client, b"hasty", repeatable_for=0)
    net.until(lambda: len(net.requests) == 2)
    net.start()
    net.answers = True
    net.until(lambda: patient.done() and hasty.done())
    assert patient.result() == b"patient"
    assert isinstance(hasty.result(), NoAnswer)


def test_a_request_fails_when_no_broker_comes_in_time(net):
    answer = ask(net.client(f"ipc://{net.folder}/nobody", timeout=0.05), b"")
    assert "gave no answer in 0.05 s" in str(answer.result(20))


def test_a_request_over_the_limit_is_refused_before_it_is_sent(net):
    net.start(max_item=1000)
    answer = ask(net.client(), bytes(1000))
    net.until(answer.done)
    assert isinstance(answer.result(), Rejected)
    assert "over the limit of 1,000" in str(answer.result())


def test_replies_beyond_the_backlog_are_asked_for_again(net, monkeypatch):
    monkeypatch.setattr("durable_broker.connection.MAX_BACKLOG_BYTES", 1_500_000)
    client = net.client()
    answers = [ask(client, b"1000000") for _ in range(6)]
    net.until(lambda: all(answer.done() for answer in answers))
    assert {len(answer.result()) for answer in answers} == {1_000_000}


def test_a_socket_in_a_deep_folder_is_private_and_reachable(net):
    path = net.folder / ("d" * 150) / "socket"
    path.parent.mkdir()
    answer = ask(net.client(net.broker.bind(f"ipc://{path}")), b"hi")
    net.until(answer.done)
    assert (answer.result(), path.stat().st_mode & 0o777) == (b"hi", 0o600)
    net.stop()
    assert not path.exists()


def test_a_port_in_use_is_named(net):
    with pytest.raises(BrokerError, match=r"cannot listen on tcp://127.0.0.1:\d+: Address"):
        net.broker.bind(net.addresses["tcp"], net.keyring)


def test_a_peer_is_told_that_its_broker_has_another_version(net):
    other = net.socket(zmq.ROUTER)
    other.bind(address := f"ipc://{net.folder}/other")
    client = net.client(address)
    other.send_multipart([other.recv_multipart()[0], b"\x92\x01\x90"])
    assert "speaks protocol version 1, and this peer speaks 2" in str(client.ended.exception(20))


def test_a_peer_that_hangs_up_on_a_busy_broker_does_not_abort_its_process(net):
    watcher, unanswered = net.raw(heartbeat_ivl=0)
    watcher.send(protocol.frame([hello(False)]))
    net.until(lambda: watcher.poll(0))
    context = zmq.Context()
    with context, context.socket(zmq.DEALER) as socket:
        socket.connect(net.addresses["ipc"])
        socket.send(protocol.frame([hello(False)]))
        for ticket in range(200):
            socket.send(protocol.frame([(protocol.REQUEST, ticket, b"")]))
    # The broker is not turned while several of its pings fall due.
    assert not unanswered.poll(300 * LEASE)
    net.until(lambda: len(net.requests) == 200)
