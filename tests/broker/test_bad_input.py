import tracemalloc

import msgpack
import pytest

from durable_broker import protocol
from durable_broker.complaints import LINES_PER_MINUTE
from durable_broker.protocol import DONE, HELLO, OFFER, PART, REFUSED, REQUEST, TASK, frame
from tests.broker.network import ask, hello

BAD = {
    "not valid msgpack": [b"\xc1"],
    "does not begin with a protocol version": [msgpack.packb("hi")],
    "protocol version 1, and this side speaks 2": [msgpack.packb((1, []))],
    "no known kind": [frame([(99,)])],
    "wrong fields": [frame([hello(True), (DONE, 1, 2)])],
    "did not begin with a hello": [frame([(REQUEST, 1, b"")])],
    "its hello is not": [frame([(HELLO, {})])],
    "its offer is not": [frame([hello(True), (OFFER, {})])],
    "kind 6": [frame([hello(True), (REQUEST, 1, b"")])],
    "kind 22": [frame([hello(True), (TASK, b"", "", b"", b"")])],
    "a task id is over": [frame([hello(True), (DONE, bytes(256), b"")])],
    "over the limit of 1,000 bytes": [frame([(PART, bytes(1001), False)])],
    "more than one frame": [frame([hello(True)]), b"", b""],
}


def assert_serves(net, client):
    answer = ask(client, b"hi")
    net.until(answer.done)
    assert answer.result() == b"hi"


@pytest.mark.parametrize("scheme", ["ipc", "tcp"])
def test_each_bad_frame_is_refused_by_name_while_a_good_peer_carries_on(net, scheme, caplog):
    net.start(max_item=1000)
    good, key = net.client(), net.key("worker") if scheme == "tcp" else None
    assert_serves(net, good)
    peers = {reason: net.raw(scheme, key) for reason in BAD}
    for reason, (socket, _) in peers.items():
        socket.send_multipart(BAD[reason])
        net.until(lambda socket=socket: socket.poll(0))
        [(kind, said)] = protocol.read_trusted(socket.recv())
        assert kind == REFUSED
        assert reason in said
    net.until(lambda: all(ended.poll(0) for _, ended in peers.values()))
    assert_serves(net, good)
    assert (net.broker.peers, net.requests) == ({}, [b"hi", b"hi"])
    assert len(caplog.records) == LINES_PER_MINUTE < len(BAD)


def test_an_oversized_frame_ends_the_connection(net):
    socket, ended = net.raw()
    socket.send(bytes(protocol.MAX_FRAME_BYTES + 1))
    net.until(lambda: ended.poll(0))
    assert_serves(net, net.client())


def test_a_flood_of_rubbish_is_cut_off_with_one_complaint(net, caplog):
    socket, ended = net.raw()
    for _ in range(5000):
        socket.send(b"rubbish")
    net.until(lambda: ended.poll(0))
    assert_serves(net, net.client())
    assert len(caplog.records) == 1


def test_a_peer_that_never_reads_costs_bounded_memory_and_is_dropped(net, monkeypatch, caplog):
    monkeypatch.setattr("durable_broker.connection.MAX_BACKLOG_BYTES", 2_000_000)
    monkeypatch.setattr("durable_broker.broker._STALL_LEASES", 0.1)
    good, (socket, _) = net.client(), net.raw(rcvhwm=1)
    socket.send(frame([hello(False), *((REQUEST, n, b"1000000") for n in range(500))]))
    socket.send(frame([(REQUEST, n, b"1000000") for n in range(500, 1000)]))
    tickets = iter(range(1000, 10**9))

    def is_dropped():
        socket.send(frame([(REQUEST, next(tickets), b"1000000")]))
        return "does not read" in caplog.text

    tracemalloc.start()
    try:
        net.until(is_dropped)
        assert tracemalloc.get_traced_memory()[1] < 20_000_000
    finally:
        tracemalloc.stop()
    assert_serves(net, good)
