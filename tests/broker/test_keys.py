import socket as sockets

import pytest
import zmq

from durable_broker import BrokerError, Key, KeyProblem, Keyring, Link, Rejected, protocol
from tests.broker.network import ask, hello
from tests.waiting import until


def refusal(net, peer):
    net.put(b"t")
    net.until(peer.ended.done)
    assert (net.broker.state(b"t"), net.requests) == ("queued", [])
    assert isinstance(peer.ended.exception(), Rejected)
    return str(peer.ended.exception())


def test_tcp_cannot_be_used_without_keys(net):
    with pytest.raises(BrokerError, match="needs a keyring"):
        net.broker.bind("tcp://127.0.0.1:0")
    with pytest.raises(BrokerError, match="needs a key file"):
        Link(net.context, net.addresses["tcp"])


def test_a_peer_without_encryption_gets_nothing(net):
    socket, ended = net.raw("tcp")
    socket.send(protocol.frame([hello(True)]))
    net.until(lambda: ended.poll(0))
    assert not (socket.poll(0) or net.broker.peers)


def test_an_unknown_key_is_refused(net):
    public, secret = (half.decode() for half in zmq.curve_keypair())
    key = net.key("worker")._replace(public=public, secret=secret)
    assert "unknown or revoked" in refusal(net, net.worker("tcp", key))


def test_a_key_for_another_broker_is_refused(net):
    key = Keyring(net.folder / "other").add("w", "worker", net.folder / "other.key")
    assert "for another broker" in refusal(net, net.worker("tcp", key))


@pytest.mark.parametrize("role", ["reader", "operator"])
def test_only_a_worker_key_takes_tasks(net, role):
    assert f"{role!r}, which may not take tasks" in refusal(net, net.worker("tcp", net.key(role)))


def test_a_worker_key_makes_no_requests(net):
    client = net.client("tcp", net.key("worker"))
    ask(client, b"")
    assert "'worker', which may not make requests" in refusal(net, client)


def test_a_revoked_worker_loses_its_task_and_is_told_why(net):
    worker = net.worker("tcp", net.key("worker"))
    net.put(b"held")
    net.until(lambda: worker.running)
    net.keyring.revoke("worker")
    assert "unknown or revoked" in refusal(net, worker)
    assert net.reports == [("lost", b"held", b"")]


def test_revoking_cuts_the_connection_of_a_peer_that_would_stay(net):
    socket, ended = net.raw("tcp", net.key("reader"))
    socket.send(protocol.frame([hello(False)]))
    net.until(lambda: socket.poll(0))
    net.keyring.revoke("reader")
    socket.send(protocol.frame([(protocol.REQUEST, 1, b"")]))
    net.until(lambda: ended.poll(0))
    assert net.requests == []


def test_a_proven_key_outlasts_a_proxy_that_hangs_up_while_the_broker_is_down(net):
    worker = net.worker("tcp", net.key("worker"))
    net.until(lambda: worker.welcomes)
    net.stop()
    with sockets.create_server(("127.0.0.1", int(net.addresses["tcp"].split(":")[2]))) as proxy:
        proxy.settimeout(20)
        for _ in range(4):
            proxy.accept()[0].close()
    net.start()
    net.until(lambda: len(worker.welcomes) == 2)


def test_a_new_peer_waits_at_a_proxy_whose_broker_is_down(net):
    key, proxy = net.key("worker"), net.relay()
    net.stop()
    worker = net.worker(proxy.address, key)
    until(lambda: proxy.connections > 10 or worker.ended.done())
    assert not worker.ended.done()
    net.start()
    net.until(lambda: worker.welcomes)


def test_a_key_for_another_broker_is_refused_through_a_proxy_in_three_tries(net):
    key, proxy = Keyring(net.folder / "other").add("w", "worker", net.folder / "w"), net.relay()
    assert "for another broker" in refusal(net, net.worker(proxy.address, key))
    assert proxy.connections == 6


def test_key_files_are_private_and_never_overwritten(net):
    key, path = net.key("worker"), net.folder / "worker.key"
    assert {file.stat().st_mode & 0o777 for file in (path, net.keyring.path)} == {0o600}
    assert key.secret not in repr(key) + net.keyring.path.read_text()
    with pytest.raises(KeyProblem, match="cannot be written"):
        net.keyring.add("second", "worker", path)
    assert Key.load(path) == key
    assert list(net.keyring.holders()) == [key.public]


@pytest.mark.parametrize("content", ["", "[]", "{}", '{"name": 1}'])
def test_a_damaged_key_file_is_named(tmp_path, content):
    (tmp_path / "key").write_text(content)
    with pytest.raises(KeyProblem, match="is not a key file"):
        Key.load(tmp_path / "key")


def test_a_damaged_keyring_lets_nobody_in(net, caplog):
    key = net.key("worker")
    net.keyring.path.write_text("{")
    refusal(net, net.worker("tcp", key))
    assert "is damaged" in caplog.text
