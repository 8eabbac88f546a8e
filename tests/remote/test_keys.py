"""What a peer gets over TCP without the right key: nothing."""

import json

import pytest
import zmq

from durable_actors import BadValue, Refused, StoreFull, workflow
from durable_broker import Keyring
from tests.waiting import kinds, until, waiting_on
from tests.workflow.scene import echo


@workflow
async def relay(ctx):
    return await echo(1)


@pytest.fixture
def scheme():
    return "tcp"


@pytest.fixture
def waiting(site):
    """An instance whose task any worker could take. No test here may change it."""
    handle = site.open(relay).start(relay(), id="it")
    waiting_on(handle, "activity")
    before = kinds(handle)
    yield handle
    assert kinds(handle) == before
    assert [info.id for info in site.engine.instances()] == ["it"]


def unknown(site, role):
    path = site.key(role)
    public, secret = (half.decode() for half in zmq.curve_keypair())
    path.write_text(json.dumps(json.loads(path.read_text()) | {"public": public, "secret": secret}))
    return path


def revoked(site, role):
    path = site.key(role)
    site.keyring.revoke(path.name)
    return path


def foreign(site, role):
    path = site.store.parent / f"foreign-{role}"
    Keyring(site.store.parent / "other.json").add(role, role, path)
    return path


def wrong_role(site, role):
    return site.key("operator" if role == "worker" else "worker")


def test_no_key_gets_nothing(site, waiting):
    with pytest.raises(BadValue, match="needs a key file"):
        site.client(key_file=None)
    with pytest.raises(BadValue, match="needs a key file"):
        site.worker(echo, key_file=None)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (unknown, "unknown or revoked"),
        (revoked, "unknown or revoked"),
        (foreign, "for another"),
        (wrong_role, "has the role"),
    ],
)
def test_a_wrong_key_gets_nothing_and_is_told_why(site, waiting, make, cause):
    client = site.client(key_file=make(site, "operator"))
    for act in (lambda: client.get("it"), lambda: client.start(relay())):
        with pytest.raises(Refused, match=cause):
            act()
    worker = site.worker(echo, key_file=make(site, "worker"))
    with pytest.raises(Refused, match=cause):
        worker.run()
    assert not worker.status().alive
    assert cause in worker.status().error
    assert site.engine.workers() == []


def test_a_reader_reads_and_changes_nothing(site, waiting):
    key = site.key("reader")
    client = site.client(key_file=key)
    handle = client.get("it")
    assert [handle.info()] == list(client.instances())
    assert (kinds(handle), handle.runs(), client.workers()) == (kinds(waiting), waiting.runs(), [])
    with pytest.raises(TimeoutError, match="still running"):
        handle.result(0)
    for act in (
        *(handle.cancel, handle.resume, handle.terminate, handle.purge),
        lambda: handle.send("go"),
        lambda: client.start(relay()),
        lambda: client.drain(build="1"),
        site.worker(echo, key_file=key).run,
    ):
        with pytest.raises(Refused, match="role 'reader'"):
            act()


def test_revoking_a_key_cuts_its_live_connection(site):
    engine = site.open(relay, lease=1)
    client = site.client(key_file=site.key("operator", "ann"))
    worker = site.ready_worker(echo, key_file=site.key("worker", "lab"))
    assert client.start(relay()).result(20) == 1
    for name in ("ann", "lab"):
        site.keyring.revoke(name)
    for act in (lambda: client.start(relay()), worker.run):
        with pytest.raises(Refused, match="revoked"):
            act()
    until(lambda: not engine.workers())
    assert len(list(engine.instances())) == 1


@workflow
async def stash(ctx, value: bytes):
    await ctx.receive("never")


def test_a_full_store_tells_a_caller_nothing_of_other_instances(site):
    engine = site.open(stash, max_size=2 * 2**20)
    engine.start(stash(bytes(400_000)), id="secret")
    site.keyring.add("guest", "caller", site.store.parent / "guest", ["stash"])
    told = []
    for client in (site.client(), site.client(key_file=site.store.parent / "guest")):
        with pytest.raises(StoreFull) as caught:
            while True:
                client.start(stash(bytes(100_000)))
        told.append(str(caught.value))
    assert "'secret'" in told[0]
    assert told[1].endswith("free bytes. Its operator must make room.")
