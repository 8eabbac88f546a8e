"""Peers cannot use up the descriptors or the memory of the broker's process."""

import contextlib
import errno
import os
import socket as sockets
from pathlib import Path

import pytest

from durable_broker import protocol
from durable_broker.protocol import AGAIN, PART, REQUEST, frame
from tests.broker.network import ask, hello
from tests.broker.test_bad_input import assert_serves


@pytest.fixture
def room_for(monkeypatch):
    return lambda count: monkeypatch.setattr("durable_broker.acceptor._room", lambda: count)


def has_ended(connection):
    with contextlib.suppress(BlockingIOError):
        return connection.recv(100, sockets.MSG_DONTWAIT) == b""


def test_silent_connections_make_room_for_a_peer(net, room_for, caplog):
    room_for(4)
    place = "127.0.0.1", int(net.addresses["tcp"].rpartition(":")[2])
    with contextlib.ExitStack() as cleanup:
        silent = [cleanup.enter_context(sockets.create_connection(place)) for _ in range(20)]
        net.until(lambda: sum(map(bool, map(has_ended, silent))) == 16)
        assert_serves(net, net.client("tcp", net.key("operator")))
    assert "ulimit -n" in caplog.text


def test_a_peer_beyond_the_room_waits_until_another_leaves(net, room_for, caplog):
    room_for(1)
    first = net.worker("tcp", key := net.key("worker"))
    net.until(lambda: first.welcomes)
    second = net.worker("tcp", key)
    net.until(lambda: caplog.text.count("no descriptor to spare") > 4)
    assert not (second.welcomes or second.ended.done())
    assert len(first.welcomes) == 1
    first.link.stop()
    net.until(lambda: second.welcomes)


def test_a_keyring_that_cannot_be_opened_for_now_revokes_nobody(net, monkeypatch, caplog):
    def fail(path):
        raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    client = net.client("tcp", net.key("operator"))
    assert_serves(net, client)
    key = net.key("worker")
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", fail)
        worker = net.worker("tcp", key)
        net.until(lambda: net.broker._gate.pending)
        assert_serves(net, client)
        assert not (worker.welcomes or worker.ended.done())
    net.until(lambda: worker.welcomes)
    assert "Too many open files" in caplog.text
    assert "damaged" not in caplog.text


def test_open_requests_are_bounded_in_bytes(net, monkeypatch):
    monkeypatch.setattr("durable_broker.broker.MAX_OPEN_BYTES", 250_000)
    net.start(max_item=200_000)
    net.answers, (socket, _) = False, net.raw()
    socket.send(frame([hello(False)]))
    for ticket in range(10):
        socket.send(frame([(REQUEST, ticket, bytes(100_000))]))
    put_off = []

    def have_all_come():
        while socket.poll(0):
            put_off.extend(i[1] for i in protocol.read_trusted(socket.recv()) if i[0] == AGAIN)
        return len(put_off) + len(net.requests) == 10

    net.until(have_all_come)
    assert put_off == list(range(3, 10))


def test_a_peer_whose_input_piles_up_unread_is_cut(net, monkeypatch, caplog):
    monkeypatch.setattr("durable_broker.acceptor.MAX_UNREAD_BYTES", 1_000_000)
    good, (socket, ended) = net.client(), net.raw("tcp", net.key("operator"))
    socket.send(frame([hello(False)]))
    net.until(lambda: socket.poll(0))
    with monkeypatch.context() as patch:
        patch.setattr(net.broker, "_read", lambda socket: False)  # it has fallen behind
        for ticket in range(20):
            socket.send(frame([(REQUEST, ticket, bytes(100_000))]))
        net.until(lambda: ended.poll(0))
    assert "bytes ahead" in caplog.text
    assert_serves(net, good)
    assert net.requests == [b"hi"]


def test_input_that_was_read_does_not_count_against_a_peer(net, monkeypatch):
    monkeypatch.setattr("durable_broker.acceptor.MAX_UNREAD_BYTES", 200_000)
    link = net.relay()
    client = net.client(link.address, net.key("operator"))
    for _ in range(10):
        net.until(ask(client, bytes(100_000)).done)
        net.broker._probe(0)
    assert link.connections == 1


def connections(net):
    return net.broker._connections()


def test_the_connections_of_a_key_share_its_open_requests(net, monkeypatch):
    monkeypatch.setattr("durable_broker.broker.MAX_OPEN_REQUESTS", 5)
    net.answers, key, refusals = False, net.key("operator"), []
    sockets = [net.raw("tcp", key)[0] for _ in range(4)]
    for socket in sockets:
        socket.send(frame([hello(False), *((REQUEST, ticket, b"") for ticket in range(3))]))

    def have_all_come():
        for socket in sockets:
            while socket.poll(0):
                refusals.extend(i for i in protocol.read_trusted(socket.recv()) if i[0] == AGAIN)
        return len(refusals) + len(net.requests) == 12

    net.until(have_all_come)
    assert len(net.requests) == 5
    net.answers = True
    assert_serves(net, net.client("tcp", net.key("operator", "other")))
    for socket in sockets:
        socket.send(frame([(protocol.BYE,)]))
    assert_serves(net, net.client("tcp", key))


def test_the_connections_of_a_key_share_its_unread_replies(net, monkeypatch):
    monkeypatch.setattr("durable_broker.connection.MAX_BACKLOG_BYTES", 1_000_000)
    key, (kind, fields) = net.key("operator"), hello(False)
    for _ in range(10):  # none of them sends a receipt
        asked = [(REQUEST, ticket, b"400000") for ticket in range(2)]
        net.raw("tcp", key)[0].send(frame([(kind, {**fields, "paced": True}), *asked]))
    net.until(lambda: len(net.requests) == 20)
    assert_serves(net, net.client("tcp", key))
    waiting = sum(each._framer.backlog_bytes for each in connections(net))
    assert 2_000_000 <= waiting <= 2_400_000


def test_a_key_whose_items_never_end_loses_its_largest_connections(net, monkeypatch, caplog):
    monkeypatch.setattr("durable_broker.broker.MAX_KEY_BYTES", 0)
    net.start(max_item=200_000)
    key = net.key("operator")
    good, peers = net.client("tcp", key), [net.raw("tcp", key) for _ in range(15)]
    for socket, _ in peers:
        socket.send(frame([hello(False), (PART, bytes(150_000), False)]))
    net.until(lambda: sum(bool(ended.poll(0)) for _, ended in peers) >= 5)
    assert "too much memory" in caplog.text
    assert sum(each.partial_bytes for each in connections(net)) <= 8 * 200_000
    assert_serves(net, good)


def test_large_items_of_many_peers_come_in_one_after_another(net, monkeypatch):
    monkeypatch.setattr("durable_broker.connection.MAX_PARTIAL_BYTES", 1_000_000)
    monkeypatch.setattr("durable_broker.framing.LOCAL_WINDOW", 100_000)
    monkeypatch.setattr("durable_broker.broker._RECEIVE_BYTES", 500_000)
    net.answers, clients, sizes = False, [net.client() for _ in range(6)], []
    for client in clients:
        ask(client, bytes(3_000_000))

    def have_all_come():
        sizes.append(sum(each.partial_bytes for each in connections(net)))
        return len(net.requests) == 6

    net.until(have_all_come)
    assert 1_000_000 < max(sizes) < 3_000_000 + 1_000_000 + 5 * 400_000
