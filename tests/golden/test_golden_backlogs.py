"""A backlog that format 1 kept in its histories is moved out of them, and then drains."""

import itertools
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from durable_actors import Retention, StreamTrimmed, maintenance
from durable_actors.hosts.reader import Reader
from tests.golden import backlog_flows as flows
from tests.golden.test_migration import is_migrated
from tests.waiting import kinds, until

pytestmark = [pytest.mark.no_audit, pytest.mark.slow]


def unpack(name, store):
    store.mkdir(mode=0o700)
    with tarfile.open(Path(__file__).with_name("format-1-backlogs.tar.xz")) as archive:
        for file in ("format", "data.mdb"):
            (store / file).write_bytes(archive.extractfile(f"{name}/{file}").read())
    return store


def unread_in(store):
    with Reader(store) as reader:
        return next(iter(reader.instances())).unread_signals


@pytest.fixture(autouse=True)
def uplink(monkeypatch):
    monkeypatch.setitem(flows.uplink, "is_up", True)
    monkeypatch.setattr(flows, "uploaded", [])


def drain(open_engine, count):
    engine = open_engine(*flows.CODE, max_size=flows.MAX_SIZE)
    handle = engine.get("outbox")
    handle.retry_now()
    until(lambda: (info := handle.info()).waiting_on and info.waiting_on[0].kind == "signal", 60)
    assert handle.info().unread_signals == {}
    first = int.from_bytes(flows.uploaded[0][:4])
    assert flows.uploaded == [flows.batch(first + step) for step in range(count + 1)]
    engine.close()


@pytest.mark.parametrize("name", ["full", "wedged"])
def test_a_backlog_in_a_full_store_drains(open_engine, store, name):
    count = unread_in(unpack(name, store))["batch"]
    assert count > 100
    drain(open_engine, count)
    assert maintenance.verify(store) == []
    assert (store / "data.mdb").stat().st_size <= flows.MAX_SIZE

    # If there was no room for the second tree of keys, there is now.
    open_engine(*flows.CODE, max_size=flows.MAX_SIZE).close()
    assert is_migrated(store)


KILLED = """
import os, signal, sys
from durable_actors import Engine
from durable_actors.store.store import Store

transact, left = Store._transact, int(sys.argv[2])

def then_maybe_die(*arguments):
    global left
    transact(*arguments)
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)

Store._transact = then_maybe_die
Engine(sys.argv[1], [], max_size=int(sys.argv[3]), threads=0).close()
"""


@pytest.mark.parametrize("name", ["full", "wedged"])
def test_kills_during_the_move_lose_nothing(open_engine, store, name):
    before = unread_in(unpack(name, store))
    for kills in itertools.count():
        command = [sys.executable, "-c", KILLED, store, str(3 + 7 * kills), str(flows.MAX_SIZE)]
        if not (code := subprocess.run(command, stderr=subprocess.DEVNULL).returncode):
            break
        assert code == -signal.SIGKILL
        assert maintenance.verify(store) == []
        assert unread_in(store) == before
    assert kills >= 3
    drain(open_engine, before["batch"])


def test_many_small_signals_are_moved_and_old_keys_expire(open_engine, store):
    unpack("small", store)
    handle = open_engine(*flows.CODE, retention=Retention(keys=3600, streams=3600)).get("meter")
    assert handle.info().unread_signals == {"add": 4_999}
    assert kinds(handle).count("signal_queued") == 4_999
    handle.send("add", 100, key="first")
    assert next(handle.stream("totals")) == 0

    handle = open_engine(*flows.CODE, retention=Retention(keys=0.01, streams=0.01)).get("meter")

    def is_trimmed():
        try:
            return next(handle.stream("totals")) is None
        except StreamTrimmed:
            return True

    until(is_trimmed)
    handle.send("add", 7, key="first")
    handle.send("add", 0)
    handle.resume()
    assert handle.result() == 5_007
