"""A format 1 store becomes format 2 when it is opened to write, and at no other time."""

import contextlib
import itertools
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import lmdb
import pytest

from durable_actors import maintenance
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from durable_actors.store import keys
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store


def unpack(store):
    store.mkdir(mode=0o700)
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        for member in archive:
            (store / member.name).write_bytes(archive.extractfile(member).read())
    return store


def format_of(store):
    return int((store / "format").read_text().split()[-1])


def rows_of(store):
    with contextlib.closing(Snapshot(store)) as snapshot:
        return list(snapshot.contents())


def is_migrated(store):
    with lmdb.open(str(store), max_dbs=3, readonly=True) as env:
        trees = [env.open_db(name, create=False) for name in (b"data", b"keys")]
        with env.begin() as txn:
            data, noted = (list(txn.cursor(tree).iternext(values=False)) for tree in trees)
    return format_of(store) == 2 and data == noted


@pytest.mark.parametrize("write", [lambda store: Offline(store).close(), maintenance.compact])
def test_a_writer_migrates(store, write):
    before = rows_of(unpack(store))
    write(store)
    assert is_migrated(store)
    assert rows_of(store) == before
    assert maintenance.verify(store) == []


def test_reading_and_copying_leave_it_as_it_is(store, tmp_path):
    before = (unpack(store) / "data.mdb").read_bytes()
    with Reader(store) as reader:
        count = len(list(reader.instances()))
    assert maintenance.verify(store) == []
    maintenance.backup(store, tmp_path / "backup")
    assert maintenance.salvage(store, tmp_path / "saved").kept == count
    assert (format_of(store), (store / "data.mdb").read_bytes()) == (1, before)
    # So that a backup from before an upgrade is a way back.
    assert format_of(tmp_path / "backup") == 1
    assert rows_of(tmp_path / "backup") == rows_of(store)
    assert is_migrated(tmp_path / "saved")


KILLED = """
import os, signal, sys
from durable_actors.store import folder, keys, store

keys._SLICE_ROWS, left = 50, int(sys.argv[2])

def then_maybe_die(step):
    def run(*arguments):
        global left
        step(*arguments)
        if not (left := left - 1):
            os.kill(os.getpid(), signal.SIGKILL)
    return run

store.Store._transact = then_maybe_die(store.Store._transact)
folder.mark_migrated = then_maybe_die(folder.mark_migrated)
store.Store(sys.argv[1])
"""


def test_a_kill_after_any_step_loses_nothing(tmp_path):
    before, formats = rows_of(unpack(tmp_path / "0")), []
    for steps in itertools.count(1):
        store = unpack(tmp_path / str(steps))
        code = subprocess.run([sys.executable, "-c", KILLED, store, str(steps)]).returncode
        if not code:
            break
        assert code == -signal.SIGKILL
        formats.append(format_of(store))
        assert maintenance.verify(store) == []
        Store(store).close()
        assert is_migrated(store)
        assert rows_of(store) == before
    assert formats[:4] == [1, 2, 2, 2]


def test_a_store_with_no_room_for_its_keys_opens_and_finishes_later(store, monkeypatch, caplog):
    before = rows_of(unpack(store))
    with monkeypatch.context() as patch:
        patch.setattr(keys, "KEY_BYTES", 2**20)
        with Offline(store, max_size=4 * 2**20) as offline:
            assert offline.get("completed").info().status == "completed"
    assert "no room to finish its migration" in caplog.text
    assert not is_migrated(store)
    Store(store).close()
    assert is_migrated(store)
    assert rows_of(store) == before
