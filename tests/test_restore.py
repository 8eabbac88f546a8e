import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from durable_actors import (
    Client,
    Engine,
    Refused,
    StoreDamaged,
    StoreLocked,
    maintenance,
    workflow,
)
from durable_actors.hosts.reader import Reader
from durable_actors.store.store import Store
from durable_broker import Keyring
from tests.test_maintenance import RUINS, contents, finish, hold, populate, spoil


@pytest.fixture
def backup(store, tmp_path):
    """It has a, b and c, and the store has gone on to start d."""
    populate(store)
    for name in ("kept", "revoked"):
        Keyring(store / "keys.json").add(name, "operator", tmp_path / f"{name}.key")
    maintenance.backup(store, tmp_path / "backup")
    Keyring(store / "keys.json").revoke("revoked")
    Keyring(store / "keys.json").add("added", "operator", tmp_path / "added.key")
    with Engine(store, [hold]) as engine:
        engine.start(hold("word-of-d"), id="d")
    return tmp_path / "backup"


def ids(store):
    with Reader(store) as reader:
        return "".join(sorted(info.id for info in reader.instances()))


def let_in(store):
    names = []
    with Engine(store, [hold], listen="tcp://127.0.0.1:0") as engine:
        for key in sorted(store.parent.glob("*.key")):
            with Client(engine.address, key) as client, contextlib.suppress(Refused):
                client.get("a")
                names.append(key.stem)
    return names


def test_the_backup_takes_the_stores_place_and_both_stay_usable(store, backup):
    before = contents(backup)["data.mdb"]
    report = maintenance.restore(backup, store)
    assert (ids(store), ids(report.aside), report.keys_left_out) == ("abc", "abcd", ["revoked"])
    assert let_in(store) == ["added", "kept"]
    for place, names in ((store, "abc"), (report.aside, "abcd")):
        with Engine(place, [hold]) as engine:
            finish(engine, names)
    assert contents(backup)["data.mdb"] == before
    assert maintenance.restore(report.aside, store).aside != report.aside
    assert ids(store) == "abcd"


@pytest.mark.parametrize(
    "lose", [shutil.rmtree, lambda store: (store / "keys.json").write_text("{")]
)
def test_with_no_record_of_revocations_nobody_is_let_in_unless_asked(store, backup, lose):
    lose(store)
    assert maintenance.restore(backup, store).keys_left_out == ["kept", "revoked"]
    assert let_in(store) == []
    assert maintenance.restore(backup, store, with_keys=True).keys_left_out == []
    assert let_in(store) == ["kept", "revoked"]


@pytest.mark.parametrize("ruin", [*RUINS, "marker"])
def test_a_ruined_store_is_replaced(store, backup, ruin):
    (store / "format").write_text("?") if ruin == "marker" else RUINS[ruin](store / "data.mdb")
    before = contents(store).get("data.mdb")
    aside = maintenance.restore(backup, store).aside
    assert (aside and contents(Path(aside))["data.mdb"]) == before
    assert ids(store) == "abc"
    assert maintenance.verify(store) == []


def test_a_refused_restore_changes_nothing(store, backup, tmp_path):
    before, names = contents(store)["data.mdb"], set(os.listdir(tmp_path))
    with contextlib.closing(Store(store)), pytest.raises(StoreLocked):
        maintenance.restore(backup, store)
    for source, target in ((backup, backup), (tmp_path / "none", store), (backup, tmp_path)):
        with pytest.raises(Refused):
            maintenance.restore(source, target)
    spoil(backup, b"word-of-b")
    with pytest.raises(StoreDamaged, match="nothing was restored"):
        maintenance.restore(backup, store)
    assert (contents(store)["data.mdb"], set(os.listdir(tmp_path))) == (before, names)


KILLED = """
import os, signal, sys
from durable_actors import maintenance

left, fsync = int(sys.argv[3]), os.fsync

def maybe_die(descriptor):
    global left
    if not (left := left - 1):
        os.kill(os.getpid(), signal.SIGKILL)
    fsync(descriptor)

os.fsync = maybe_die
maintenance.restore(sys.argv[1], sys.argv[2])
"""


def test_a_kill_at_any_point_leaves_the_old_store_or_the_new(store, backup, tmp_path):
    seen = []
    for syncs in itertools.count(1):
        target = tmp_path / str(syncs) / "state"
        shutil.copytree(store, target, ignore=shutil.ignore_patterns("*.sock"))
        code = subprocess.run([sys.executable, "-c", KILLED, backup, target, str(syncs)]).returncode
        if not code:
            break
        assert code == -signal.SIGKILL
        seen.append(ids(target))
        maintenance.restore(backup, target)
        assert ids(target) == "abc"
        assert "abcd" in [ids(aside) for aside in target.parent.glob("state.before-restore-*")]
    assert list(dict.fromkeys(seen)) == ["abcd", "abc"]


@workflow
async def secretive(ctx, secret: str) -> None:
    ctx.on_update("ask", lambda: secret)
    await ctx.receive("go")


@pytest.mark.parametrize("is_folded", [False, True])
def test_what_is_purged_is_in_no_backup_and_no_compacted_file(store, tmp_path, is_folded):
    populate(store)
    with Engine(store, [secretive]) as engine:
        names = [f"ERASE-{n}".ljust(200, "-") for n in range(50)]
        for handle in engine.start_many({name: secretive("ERASE-ME") for name in names}):
            assert handle.update("ask") == "ERASE-ME"
            handle.terminate()
    if is_folded:
        with contextlib.closing(Store(store)) as opened:
            opened.fold()
    with Engine(store, [hold, secretive]) as engine:
        assert engine.purge(status="terminated") == len(names)
    maintenance.backup(store, tmp_path / "backup")
    assert b"ERASE-" in contents(store)["data.mdb"]
    maintenance.compact(store)
    for place in (store, tmp_path / "backup"):
        assert not any(b"ERASE-" in data for data in contents(place).values())
        assert ids(place) == "abc"
