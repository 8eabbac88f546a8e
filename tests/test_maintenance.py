import contextlib
import shutil
import subprocess
import sys
from random import Random

import lmdb
import pytest

from durable_actors import (
    Blocked,
    Context,
    Engine,
    Refused,
    StoreDamaged,
    StoreLocked,
    maintenance,
    workflow,
)
from durable_actors.hosts.reader import Reader
from durable_actors.store.store import Store

pytestmark = pytest.mark.no_audit


@workflow
async def hold(ctx: Context, word: str) -> str:
    return word + await ctx.receive("go")


def populate(store, fold=True):
    with Engine(store, [hold]) as engine:
        for name in "abc":
            engine.start(hold(f"word-of-{name}"), id=name)
    if fold:
        with contextlib.closing(Store(store)) as opened:
            opened.fold()


def spoil(store, word):
    data = store / "data.mdb"
    data.write_bytes(data.read_bytes().replace(word, word.upper()))


def finish(engine, names):
    for name in names:
        engine.get(name).send("go", "!")
        assert engine.get(name).result(20) == f"word-of-{name}!"


def contents(store):
    return {file.name: file.read_bytes() for file in store.iterdir() if file.is_file()}


def foreign_lmdb(data):
    with lmdb.open(str(data.parent.parent / "other"), lib_version=0) as env:
        with env.begin(write=True) as txn:
            txn.put(b"key", b"value")
        shutil.copy(f"{env.path()}/data.mdb", data)


RUINS = {
    "emptied": lambda data: data.write_bytes(b""),
    "missing": lambda data: data.unlink(),
    "cut in a header": lambda data: data.write_bytes(data.read_bytes()[:100]),
    "cut after the headers": lambda data: data.write_bytes(data.read_bytes()[:12_288]),
    "zeroed": lambda data: data.write_bytes(bytes(data.stat().st_size)),
    "noise": lambda data: data.write_bytes(Random(0).randbytes(100_000)),
    "another program's": foreign_lmdb,
}


@pytest.mark.parametrize("ruin", RUINS)
def test_a_ruined_file_is_damage_and_never_an_empty_store(store, tmp_path, ruin):
    populate(store)
    RUINS[ruin](store / "data.mdb")
    before = contents(store).get("data.mdb")
    for action in (Engine, Reader, maintenance.compact):
        with pytest.raises(StoreDamaged):
            action(store)
    for copy in (maintenance.backup, maintenance.salvage):
        with pytest.raises(StoreDamaged):
            copy(store, tmp_path / "copy")
    assert maintenance.verify(store)
    assert contents(store).get("data.mdb") == before
    assert not list(tmp_path.glob("copy*"))


def test_a_newer_format_is_refused_untouched(store, tmp_path):
    populate(store)
    (store / "format").write_text("durable-actors store 3\n")
    before = contents(store)
    for action in (Engine, Reader, maintenance.verify, maintenance.compact):
        with pytest.raises(Refused, match="format 3"):
            action(store)
    for copy in (maintenance.backup, maintenance.salvage):
        with pytest.raises(Refused, match="format 3"):
            copy(store, tmp_path / "copy")
    assert contents(store) == before


@pytest.mark.parametrize("where", [0, 4, 20], ids=["key's checksum", "value's checksum", "value"])
def test_a_bad_history_blocks_only_its_instance_which_can_be_removed(open_engine, store, where):
    populate(store)
    with lmdb.open(str(store), max_dbs=3) as env:
        data = env.open_db(b"data")
        with env.begin(data, write=True) as txn:
            key, value = next(row for row in txn.cursor() if b"word-of-b" in row[1])
            txn.put(key, value[:where] + bytes([value[where] ^ 1]) + value[where + 1 :])
    assert any("instance 'b'" in problem for problem in maintenance.verify(store))
    engine = open_engine(hold)
    assert [info.status for info in engine.instances()] == ["running", "blocked", "running"]
    finish(engine, "ac")
    with pytest.raises(Blocked, match="cannot be read"):
        engine.get("b").result()
    with pytest.raises(StoreDamaged):
        engine.get("b").send("go", "!")
    with pytest.raises(StoreDamaged):  # "choose another id" would have it done twice
        engine.start(hold("word-of-b"), id="b")
    with pytest.raises(StoreDamaged):
        engine.start(hold("word-of-b"), id="b", if_exists="attach", signal=("go", "!"))
    open_engine(hold).get("b").terminate()
    engine = open_engine(hold)
    assert engine.get("b").info().status == "terminated"
    engine.get("b").purge()
    engine.close()
    maintenance.compact(store)
    assert maintenance.verify(store) == []


def test_salvage_copies_what_is_sound_and_lists_the_rest(store, tmp_path):
    populate(store)
    spoil(store, b"word-of-b")
    before = contents(store)["data.mdb"]
    with pytest.raises(StoreDamaged):
        maintenance.backup(store, tmp_path / "new")
    report = maintenance.salvage(store, tmp_path / "new")
    assert (report.kept, list(report.lost), report.paused) == (2, ["b"], [])
    assert report.damage and contents(store)["data.mdb"] == before
    assert maintenance.verify(tmp_path / "new") == []
    with Engine(tmp_path / "new", [hold]) as engine:
        engine.start(hold("word-of-b"), id="b")
        finish(engine, "abc")
        assert engine.purge(status="completed") == 3


def test_salvage_pauses_what_a_lost_commit_may_have_touched(store, tmp_path):
    populate(store, fold=False)
    spoil(store, b"word-of-b")
    report = maintenance.salvage(store, tmp_path / "new")
    assert (report.kept, sorted(report.paused)) == (2, ["a", "c"])
    with Engine(tmp_path / "new", [hold]) as engine:
        for name in report.paused:
            engine.get(name).resume()
        finish(engine, "ac")


BUSY_ENGINE = """
import itertools, sys
from durable_actors import Engine
from durable_actors.store import fold, store
from tests.test_maintenance import hold

store.FOLD_RECORDS, fold._SLICE_WRITES = 7, 5
with Engine(sys.argv[1], [hold]) as engine:
    for n in itertools.count():
        engine.start_many({name: hold(f"word-of-{name}") for name in (f"{n}a", f"{n}b")})
        if n >= 20:
            for name in (f"{n - 20}a", f"{n - 20}b"):
                engine.get(name).terminate()
            engine.purge(all=True)
        if n == 20:
            print(flush=True)
"""


def test_backups_of_a_busy_engine_are_whole_private_and_run(store, tmp_path, pytestconfig):
    command, copies = [sys.executable, "-c", BUSY_ENGINE, store], range(6)
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=pytestconfig.rootpath) as busy:
        try:
            assert busy.stdout.readline()
            for n in copies:
                maintenance.backup(store, tmp_path / str(n))
                assert maintenance.verify(store) == []
            with pytest.raises(StoreLocked):
                maintenance.compact(store)
            with pytest.raises(StoreLocked):
                maintenance.salvage(store, tmp_path / "new")
            assert busy.poll() is None
        finally:
            busy.kill()
    for copy in (tmp_path / str(n) for n in copies):
        assert not any(path.stat().st_mode & 0o077 for path in (copy, *copy.iterdir()))
        with Engine(copy, [hold]) as engine:
            names = [info.id for info in engine.instances(status="running")]
            assert 40 <= len(names) <= 42
            finish(engine, names)


IDLE_READER = """
import sys
from durable_actors.hosts.reader import Reader

with Reader(sys.argv[1]) as reader:
    print(flush=True)
    sys.stdin.read()
    assert len(list(reader.instances())) == 3
"""


def test_compact_gives_space_back_even_under_a_reader(open_engine, store):
    populate(store)
    engine = open_engine(hold)
    for _ in range(40):
        engine.start(hold("x" * 100_000)).terminate()
    assert engine.purge(all=True) == 40
    engine.close()
    command, pipe = [sys.executable, "-c", IDLE_READER, store], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as reader:
        assert reader.stdout.readline()
        before, after = maintenance.compact(store)
        assert after == (store / "data.mdb").stat().st_size < before / 20
        finish(open_engine(hold), "abc")
    assert reader.returncode == 0


def test_no_flipped_bit_or_cut_gives_a_wrong_result(pytestconfig):
    command = [sys.executable, "-m", "benchmarks.damage", "--cases", "36", "--mode", "checked"]
    subprocess.run(command, check=True, cwd=pytestconfig.rootpath)
