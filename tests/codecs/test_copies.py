"""Every blob belongs to one store, whatever is backed up, copied, moved or restored."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from durable_actors import (
    AsyncClient,
    Blocked,
    Client,
    Codec,
    Engine,
    Refused,
    StoreDamaged,
    StoreFull,
    Unreachable,
    Worker,
    maintenance,
    workflow,
)
from durable_actors.codecs import Offload
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from tests.codecs.sample import BIG, CODE, child, files, go, relay
from tests.waiting import until, waiting_on


class Shelf(Codec):
    """Blobs that only the codec can reach, under references of its own kind."""

    name, threshold = "shelf", 1000

    def __init__(self):
        self.kept = {}

    def put(self, data):
        reference = f"../shelf/{os.urandom(8).hex()}"
        self.kept[reference] = data
        return reference

    def get(self, reference):
        return self.kept[reference]

    def delete(self, reference):
        self.kept.pop(reference, None)


def begin(store, codec, id="a"):
    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id=id), "signal")


def finish(store, codec, then=lambda: True, id="a"):
    """The activities run in another worker, which knows only the blobs' location."""
    with Engine(store, CODE, codec=codec, threads=0) as engine, Worker(store, CODE, codec=codec):
        engine.get(id).send(go, "b")
        assert engine.get(id).result(20) == BIG + "!b"
        engine.purge(status="completed")
        until(then)


def cp(source, target):
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.sock"))


COPIES = {"backup": maintenance.backup, "salvage": maintenance.salvage, "cp": cp}


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_and_a_copy_of_that_delete_only_their_own_blobs(store, blobs, codec, tmp_path, how):
    begin(store, codec)
    originals = set(files(blobs))
    COPIES[how](store, tmp_path / "one")
    Offline(tmp_path / "one", codec=codec).close()
    both = set(files(blobs))
    assert len(both) == 2 * len(originals)
    COPIES[how](tmp_path / "one", tmp_path / "two")
    finish(tmp_path / "two", codec, lambda: set(files(blobs)) == both)
    finish(store, codec, lambda: set(files(blobs)) == both - originals)
    assert maintenance.verify(tmp_path / "one") == []
    finish(tmp_path / "one", codec, lambda: not files(blobs) + files(tmp_path / "one/saved-blobs"))


def test_a_copy_never_deletes_a_blob_that_it_could_not_copy(store, blobs, codec, tmp_path):
    begin(store, codec)
    cp(store, tmp_path / "copy")
    originals = set(files(blobs))
    away = blobs.rename(tmp_path / "away")
    with Engine(tmp_path / "copy", CODE, codec=codec) as engine:
        away.replace(blobs)
        engine.get("a").send(go, "b")
        assert engine.get("a").result(20) == BIG + "!b"
        engine.purge(status="completed")
        until(lambda: set(files(blobs)) <= originals)
    Engine(tmp_path / "copy", CODE, codec=codec).close()
    assert maintenance.verify(store) == []


def test_a_backup_outlives_the_originals_blobs(store, blobs, codec, tmp_path):
    with Engine(store, CODE, codec=codec) as engine:
        engine.start(child(BIG), id="done").result()
    with Engine(store, CODE, codec=codec, threads=0) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "activity")
    maintenance.backup(store, tmp_path / "backup")
    finish(store, codec, lambda: not files(blobs))
    assert maintenance.verify(tmp_path / "backup") == []
    with Reader(tmp_path / "backup", codec=codec) as reader:
        assert reader.get("done").result() == BIG + "!"
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "backup").rglob("*"))
    finish(tmp_path / "backup", codec, lambda: not files(blobs))


PAUSED_BACKUP = """
import sys
from durable_actors import maintenance
from durable_actors.store import blobs

def wait_and_read(path, read=blobs.read):
    print(flush=True)
    sys.stdin.read()
    return read(path)

blobs.read = wait_and_read
maintenance.backup(*sys.argv[1:])
"""


def test_the_engine_deletes_no_blob_under_a_backup(store, blobs, codec, tmp_path):
    begin(store, codec)
    command, pipe = [sys.executable, "-c", PAUSED_BACKUP, store, tmp_path / "b"], subprocess.PIPE
    with Engine(store, CODE, codec=codec) as engine:
        with subprocess.Popen(command, stdin=pipe, stdout=pipe) as backup:
            assert backup.stdout.readline()
            engine.get("a").terminate()
            assert engine.purge(status=["terminated", "completed"]) == 2
            engine.start(child("a later turn")).result()
            backup.communicate()
        assert backup.returncode == 0
        until(lambda: not files(blobs))
    finish(tmp_path / "b", codec)


@pytest.mark.parametrize("harm", ["missing", "checksum"])
def test_a_bad_blob_is_noticed(store, blobs, codec, tmp_path, harm):
    begin(store, codec)
    maintenance.backup(store, tmp_path / "backup")
    for path in files(blobs) + files(tmp_path / "backup" / "saved-blobs"):
        path.unlink() if harm == "missing" else path.write_bytes(b"other")
    for place in (store, tmp_path / "backup"):
        assert any("instance 'a'" in line and harm in line for line in maintenance.verify(place))
    with pytest.raises(StoreDamaged, match="no backup was made"):
        maintenance.backup(store, tmp_path / "second")
    assert not list(tmp_path.glob("second*"))
    with pytest.raises(StoreDamaged, match="nothing was restored"):
        maintenance.restore(tmp_path / "backup", store)
    assert any(harm in line for line in maintenance.salvage(store, tmp_path / "saved").damage)


@pytest.mark.parametrize("harm", ["missing", "checksum"])
@pytest.mark.parametrize("has_deed", [True, False])
def test_the_live_blobs_do_not_hide_what_a_backup_has_lost(store, codec, tmp_path, harm, has_deed):
    backup = tmp_path / "backup"
    begin(store, codec)
    if not has_deed:  # as in format 1
        (store / "blobs.json").unlink()
    maintenance.backup(store, backup)
    assert maintenance.verify(backup) == []
    if harm == "missing":
        shutil.rmtree(backup / "saved-blobs")
    else:
        files(backup / "saved-blobs")[0].write_bytes(b"other")
    for given in (None, codec):
        problems = maintenance.verify(backup, codec=given)
        assert any("saved-blobs" in line and harm in line for line in problems)
    maintenance.restore(backup, store)
    assert maintenance.verify(store) == []
    finish(store, codec)


def test_a_restore_says_that_it_is_the_backup_which_lacks_a_blob(store, blobs, codec, tmp_path):
    begin(store, codec)
    maintenance.backup(store, backup := tmp_path / "backup")
    for path in files(blobs) + files(backup / "saved-blobs"):
        path.unlink()
    with pytest.raises(StoreDamaged, match=r"missing from .*saved-blobs"):
        maintenance.restore(backup, store)


def test_any_codecs_blobs_are_backed_up_through_it(store, tmp_path):
    codec = Shelf()
    begin(store, codec)
    with pytest.raises(Refused, match="--app"):
        maintenance.backup(store, tmp_path / "backup")
    with pytest.raises(Refused, match="--app"):
        maintenance.verify(store)
    maintenance.backup(store, tmp_path / "backup", codec=codec)
    codec.kept.clear()
    assert maintenance.verify(store, codec=codec)
    maintenance.restore(tmp_path / "backup", store)
    finish(store, codec, lambda: not codec.kept)


def test_a_restored_store_and_the_one_aside_both_run(store, blobs, codec, tmp_path):
    begin(store, codec)
    maintenance.backup(store, tmp_path / "backup")
    begin(store, codec, id="later")
    aside = maintenance.restore(tmp_path / "backup", store).aside
    shutil.rmtree(blobs)
    finish(store, codec)
    finish(aside, codec, id="later")


def test_a_store_that_is_renamed_or_changes_owner_keeps_its_blobs(store, blobs, codec, tmp_path):
    begin(store, codec)
    before, moved = files(blobs), store.rename(tmp_path / "moved")
    Engine(moved, CODE, codec=codec).close()
    (moved / "format").chmod(0o640)
    Engine(moved, CODE, codec=codec).close()
    assert files(blobs) == before
    finish(moved, codec, lambda: not files(blobs))


def relative_in(directory, monkeypatch):
    directory.mkdir(exist_ok=True)
    monkeypatch.chdir(directory)
    return Offload("blobs", 1000)


def test_a_folder_that_is_copied_with_its_store_is_the_copys_own(tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    begin(one / "state", relative_in(one, monkeypatch))
    cp(one, two)
    finish(two / "state", relative_in(one, monkeypatch), lambda: not files(two / "blobs"))
    finish(one / "state", relative_in(two, monkeypatch), lambda: not files(one / "blobs"))


def test_a_relative_folder_does_not_follow_the_current_directory(store, tmp_path, monkeypatch):
    Engine(store, CODE, codec=relative_in(tmp_path, monkeypatch)).close()
    codec = relative_in(tmp_path / "elsewhere", monkeypatch)
    with Offline(store, CODE, codec=codec) as offline:
        offline.start(child(BIG), id="offline")
    with (
        Client(store, codec=codec) as client,
        Engine(store, CODE, codec=codec, threads=0) as engine,
        Worker(store, CODE, codec=codec),
    ):
        handles = [client.start(child(BIG)), engine.start(child(BIG)), client.get("offline")]
        assert [handle.result(20) for handle in handles] == [BIG + "!"] * 3
    with Reader(store, codec=codec) as reader:
        assert reader.get("offline").result() == BIG + "!"
    assert not os.listdir()
    assert maintenance.verify(store) == []


@pytest.mark.parametrize("name", ["state", "restored"])
def test_nor_does_it_after_a_restore_to_a_new_disk(tmp_path, monkeypatch, name):
    disk = tmp_path / "disk"
    begin(disk / "state", relative_in(disk, monkeypatch))
    maintenance.backup(disk / "state", tmp_path / "backup")
    codec = relative_in(tmp_path / "elsewhere", monkeypatch)
    shutil.rmtree(disk)
    disk.mkdir()
    maintenance.restore(tmp_path / "backup", disk / name)
    Engine(disk / name, CODE, codec=codec).close()
    assert files(disk / "blobs")
    assert not os.listdir()


def test_a_client_without_an_engine_leaves_no_blob(store, blobs, codec):
    with Client(store, timeout=0.05, codec=codec) as client, pytest.raises(Unreachable):
        client.start(child(BIG))
    assert not files(blobs)


def test_a_folder_that_is_gone_is_not_made_anew_elsewhere(store, tmp_path, monkeypatch):
    begin(store, relative_in(tmp_path, monkeypatch))
    (tmp_path / "blobs").rename(tmp_path / "unmounted")
    with Engine(store, CODE, codec=relative_in(tmp_path / "elsewhere", monkeypatch)) as engine:
        engine.get("a").send(go, "b")
        with pytest.raises(Blocked, match="missing"):
            engine.get("a").result(20)
    assert not os.listdir()


@pytest.mark.parametrize(("options", "modes"), [({}, 0o600), ({"mode": 0o660}, 0o660)])
def test_blobs_are_private_whatever_the_umask(store, blobs, options, modes):
    umask = os.umask(0)
    try:
        begin(store, Offload(blobs, 1000, **options))
    finally:
        os.umask(umask)
    assert {path.stat().st_mode & 0o777 for path in files(blobs)} == {modes}
    assert Path(blobs).stat().st_mode & 0o666 == modes


def test_a_client_that_waits_for_ever_offloads_before_its_engine_is_there(store, blobs, codec):
    with Client(store, timeout=None, codec=codec) as client, ThreadPoolExecutor(1) as pool:
        starting = pool.submit(client.start, child(BIG))
        until(lambda: files(blobs))
        with Engine(store, CODE, codec=codec):
            assert starting.result(20).result(20) == BIG + "!"


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("how", ["restored", "wiped"])
def test_a_request_that_outlives_its_store_offloads_again(
    store, blobs, codec, tmp_path, how, is_async
):
    def start_while_down(client):
        if not is_async:
            client.start(child(BIG), id="late")
        else:
            asyncio.run(client.start(child(BIG), id="late"))

    client = (AsyncClient if is_async else Client)(store, codec=codec)
    with contextlib.closing(client._remote), ThreadPoolExecutor(1) as pool:
        with Engine(store, CODE, codec=codec):
            until(lambda: client._remote._requester.home)
            maintenance.backup(store, tmp_path / "copy")
        starting = pool.submit(start_while_down, client)
        until(lambda: client._remote._requester._open)
        for path in files(blobs):  # as the old store does once it is through with the request
            path.unlink()
        if how == "restored":
            maintenance.restore(tmp_path / "copy", store)
        else:
            shutil.rmtree(store)
        with Engine(store, CODE, codec=codec) as engine:
            starting.result(20)
            assert engine.get("late").result(20) == BIG + "!"


@pytest.mark.slow
@pytest.mark.timeout(240)  # it syncs 1,700 blobs four times
@pytest.mark.no_audit
def test_a_copy_of_a_full_store_opens_and_can_be_purged(store, blobs, tmp_path, caplog):
    @workflow
    async def hold(ctx):
        await ctx.receive("never")

    settings = {"codec": Offload(blobs, threshold=1000), "max_size": 2**21}
    with Engine(store, [hold], **settings) as engine, pytest.raises(StoreFull):
        while True:
            handle = engine.start(hold())
            handle.send_many("unread", [os.urandom(1100) for _ in range(50)])
            handle.terminate()
    maintenance.backup(store, tmp_path / "backup")
    maintenance.restore(tmp_path / "backup", store)
    with Engine(store, [hold], **settings) as engine:
        assert "past max_size" in caplog.text
        assert engine.purge(all=True) > 20
        until(lambda: len(files(store / "saved-blobs")) <= 50, 60)
        engine.start(hold())
    assert (store / "data.mdb").stat().st_size < 1.5 * 2**21
