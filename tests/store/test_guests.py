"""What uses a store besides its engine: commands, and other containers."""

import contextlib
import os
import subprocess
import sys

import pytest

from durable_actors import Context, StoreFull, workflow
from durable_actors.hosts.offline import Offline
from durable_actors.store.store import Store
from tests.command import COMMAND

CONTAINER = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child"]


@workflow
def keep(ctx: Context, data: bytes) -> int:
    return len(data)


def fill(store, **settings):
    with Offline(store, [keep], **settings) as offline:
        for _ in range(40):
            offline.start(keep(os.urandom(100_000)))


def test_with_no_engine_the_last_engines_max_size_holds(store, open_engine):
    open_engine(keep, max_size=2**21).close()
    with pytest.raises(StoreFull, match="max_size"):
        fill(store)
    assert (store / "data.mdb").stat().st_size <= 2**21
    fill(store, max_size=2**26)
    with pytest.raises(StoreFull, match="max_size"):
        fill(store)
    open_engine(keep).close()
    fill(store)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_container_backs_up_an_engine_that_has_the_same_process_id(store, tmp_path):
    if subprocess.run([*CONTAINER, "true"], check=False).returncode:
        pytest.skip("needs a PID namespace")

    def command(*words):
        line = [*CONTAINER, *COMMAND, *words, "--store", store]
        return subprocess.run(line, capture_output=True, text=True, timeout=60, check=False)

    source = (
        "import sys; from durable_actors.store.store import Store; "
        "held = Store(sys.argv[1]); print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*CONTAINER, sys.executable, "-c", source, store], **pipes) as engine:
        assert engine.stdout.readline()
        assert command("backup", tmp_path / "copy").returncode == 0
        assert (tmp_path / "copy" / "format").exists()
        assert command("backup", tmp_path / "copy").returncode == 4
        assert "is sound" in command("verify").stderr
        assert "another container" in command("list").stderr


HOG = """
import lmdb, os, sys
env, held = lmdb.open(sys.argv[1], readonly=True, max_dbs=3), []
try:
    while True:
        held.append(env.begin())
except lmdb.ReadersFullError:
    print(flush=True)
    sys.stdin.read()
"""


def test_a_reader_gets_in_once_the_program_that_held_every_slot_is_killed(tmp_path):
    verify = [sys.executable, "-m", "durable_actors", "verify", "--store", tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.closing(Store(tmp_path)):  # which writes nothing meanwhile
        with subprocess.Popen([sys.executable, "-c", HOG, tmp_path], **pipes) as hog:
            hog.stdout.readline()
            assert b"too many readers" in subprocess.run(verify, capture_output=True).stderr
            hog.kill()
        subprocess.run(verify, check=True, capture_output=True)
