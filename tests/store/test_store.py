import contextlib
import copy
import subprocess
import sys
from random import Random

import lmdb
import pytest

from durable_actors import Context, StoreDamaged, StoreFull, activity, workflow
from durable_actors.store import fold
from durable_actors.store import store as store_module
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store

TABLES = [b"a", b"c", b"z"]
LOGS = [b"b1", b"b2", b"y1", b"\xff1"]


def check(view, model, random):
    for name in TABLES:
        rows, key = sorted(model[name].items()), bytes([random.randrange(12)])
        assert list(view.scan(name)) == rows
        assert list(view.scan(name, reverse=True)) == rows[::-1]
        assert list(view.scan(name, key)) == [row for row in rows if row[0] >= key]
        assert list(view.scan(name, key, True)) == [row for row in rows[::-1] if row[0] <= key]
        assert view.get(name, key) == model[name].get(key)
    for name in LOGS:
        entries = model[name]
        start = random.randint(0, len(entries))
        assert list(view.entries(name)) == entries
        assert list(view.entries(name, start)) == entries[start:]
        assert view.last_entry(name) == (entries[-1] if entries else None)


def change(store, model, random):
    name, value = random.choice(TABLES + LOGS), random.randbytes(random.randrange(30))
    key = bytes([random.randrange(12)])
    if random.random() < 0.05:
        store.drop(name)
        model[name].clear()
    elif name in LOGS:
        store.append(name, len(model[name]), value)
        model[name].append(value)
    elif random.random() < 0.3:
        store.put(name, key, None)
        model[name].pop(key, None)
    else:
        store.put(name, key, value)
        model[name][key] = value


def fail_before_the_commit(store, monkeypatch):
    write = store._write

    def failing(change, **progress):
        def change_and_fail(txn):
            change(txn)
            raise lmdb.Error("no space")

        return write(change_and_fail, **progress)

    monkeypatch.setattr(store, "_write", failing)


@pytest.mark.parametrize("seed", range(12))
def test_a_store_agrees_with_a_model_through_folds_failures_and_reopening(store, seed, monkeypatch):
    monkeypatch.setattr(fold, "_CHUNK_BYTES", 40)
    monkeypatch.setattr(fold, "_SLICE_WRITES", 1 + seed)
    random, opened = Random(seed), Store(store)
    committed = {name: {} for name in TABLES} | {name: [] for name in LOGS}
    try:
        for _ in range(250):
            model, chance = copy.deepcopy(committed), random.random()
            if chance < 0.45:
                for _ in range(random.randint(1, 8)):
                    change(opened, model, random)
                check(opened, model, random)
            action = opened.commit if chance < 0.45 else opened.fold_slice
            if chance > 0.95:
                opened.close()  # closing writes nothing, so this is a crash between slices
                snapshot = Snapshot(store)
                check(snapshot, committed, random)
                snapshot.close()
                opened = Store(store)
            elif random.random() < 0.1:
                with monkeypatch.context() as patch, pytest.raises(StoreFull):
                    fail_before_the_commit(opened, patch)
                    for _ in range(10):  # a fold tries smaller slices before it gives up
                        action()
            else:
                action()
                committed = model
            check(opened, committed, random)
    finally:
        opened.close()


def test_a_flipped_bit_is_noticed(store):
    opened = Store(store)
    opened.put(b"t", b"key", b"precious")
    opened.commit()
    opened.close()
    data = store / "data.mdb"
    data.write_bytes(data.read_bytes().replace(b"precious", b"precioUs"))
    with pytest.raises(StoreDamaged, match="damaged"):
        Store(store)


READER = """
import sys
from durable_actors.hosts.reader import Reader

seen = 0
for _ in range(25):
    with Reader(sys.argv[1]) as reader:
        infos = list(reader.instances())
        assert len(infos) >= seen and len(infos) % 2 == 0
        seen = len(infos)
        for info in infos[:10]:
            kinds = [event.kind for event in reader.get(info.id).history()]
            assert kinds.count("activity_completed") == info.calls_done
            assert (kinds[-1] == "completed") == (info.status == "completed")
"""


@activity
def echo(n: int) -> int:
    return n


@workflow
async def count(ctx: Context) -> None:
    for n in range(20):
        await echo(n)


def test_a_reader_in_another_process_sees_whole_commits_during_folds(
    open_engine, store, monkeypatch
):
    monkeypatch.setattr(store_module, "FOLD_RECORDS", 7)
    monkeypatch.setattr(fold, "_SLICE_WRITES", 2)
    engine = open_engine(count, echo)
    with subprocess.Popen([sys.executable, "-c", READER, store]) as reader:
        while reader.poll() is None:
            engine.start_many([count(), count()])[0].result()
    assert reader.returncode == 0


def test_the_rows_in_memory_are_bounded_however_small_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "FOLD_ROWS", 100)

    def write(store, keys):
        for key in keys:
            store.put(b"a", bytes([key]), None if key % 2 else b"")
        store.commit()

    with contextlib.closing(Store(tmp_path / "state")) as store:
        for _ in range(5):
            write(store, range(90))  # a row that is written again takes no more
        assert not store.wants_fold
        write(store, range(90, 100))
        assert store.wants_fold
    with contextlib.closing(Store(tmp_path / "state")) as store:
        assert store.wants_fold
        store.fold()
        write(store, range(90))
        assert not store.wants_fold


def test_a_fold_keeps_pace_with_large_commits_and_is_never_done_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(store_module, "FOLD_ROWS", 12_000)
    held, transactions = [], []
    with contextlib.closing(Store(tmp_path / "state")) as store:
        for first in range(0, 40_000, 1_000):
            for number in range(first, first + 1_000):
                store.put(b"a", number.to_bytes(4), b"")
            store.commit()
            held.append(sum(layer.count_rows() for layer in store._layers))
            before = store._head.serial
            if store.wants_fold:
                store.fold_slice()
            transactions.append(store._head.serial - before)
    assert max(held) < 17_000
    assert 1 < max(transactions) <= 5
