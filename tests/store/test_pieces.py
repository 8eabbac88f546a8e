"""A store that cannot grow uses its free pages, however they are scattered."""

import contextlib
import copy
from random import Random

import lmdb
import pytest

from durable_actors import StoreDamaged, StoreFull
from durable_actors.model.limits import Urgency
from durable_actors.store import copies, inspection, rows
from durable_actors.store.pieces import manifests
from durable_actors.store.pieces.writing import Room
from durable_actors.store.snapshot import Snapshot
from durable_actors.store.store import Store
from durable_actors.store.writer import Writer

MB = 2**20
TABLES, LOGS = [b"a", b"b", b"c"], [b"l1", b"l2", b"l3"]


def contents(view):
    tables = {name: dict(view.scan(name)) for name in TABLES}
    return tables | {name: list(view.entries(name)) for name in LOGS}


def stored(store, tree):
    return {bytes(key): bytes(value) for key, value in store._reader().cursor(store._tree(tree))}


def owners(store):
    """The keys of the values that are in pieces. No piece may be without one."""
    data = stored(store, b"data")
    prefixes = {key[:-4] for key in data if manifests.is_piece(key)}
    keys = [*data, *stored(store, b"journal")]
    found = [key for key in keys if manifests.prefix_of(key) in prefixes]
    assert len(found) == len(prefixes)
    assert stored(store, b"keys").keys() == data.keys()
    return found


@pytest.mark.parametrize("seed", range(6))
def test_whatever_the_accounts_admit_is_committed_and_folded(tmp_path, seed):
    random, max_size = Random(seed), (2 + seed % 3) * MB
    store = Store(tmp_path, max_size)
    model, were_cut = contents(store), set()
    for _ in range(400):
        changed = copy.deepcopy(model)
        is_purge = random.random() < 0.25
        for _ in range(random.choice([1, 1, 3, 20])):
            (delete if is_purge else add)(store, changed, random)
        with admissions(store) as admitted:
            try:
                store.commit(Urgency.PURGING if is_purge else Urgency.STOPPING)
                model = changed
            except StoreFull:
                assert not admitted
                assert not is_purge
        if (luck := random.random()) < 0.1:
            store.fold()
        elif luck < 0.3:
            store.fold_slice()
        elif luck < 0.33:
            store.close()
            store = Store(tmp_path, max_size)
            assert contents(store) == model
        if random.random() < 0.1:
            were_cut.update(key[:1] for key in owners(store))
    with contextlib.closing(Snapshot(tmp_path)) as snapshot:
        assert contents(snapshot) == model
    assert rows.problems(tmp_path) == inspection.structural_problems(tmp_path) == []
    assert were_cut
    assert store.file_size() == max_size
    for name in model:
        store.drop(name)
    store.commit(Urgency.PURGING)
    store.fold()
    assert stored(store, b"data") == stored(store, b"keys") == stored(store, b"journal") == {}
    store.close()


def add(store, model, random):
    name = random.choice(TABLES + LOGS)
    size = random.choice([30, 1_400, 2_100, 4_100, 4_100, 9_000, 33_000, 33_000, 250_000])
    value = random.randbytes(size + random.randrange(size // 8))
    if name in LOGS:
        store.append(name, len(model[name]), value)
        model[name].append(value)
    else:
        store.put(name, key := bytes([random.randrange(100)]), value)
        model[name][key] = value


def delete(store, model, random):
    if random.random() < 0.04:
        store.drop(name := random.choice(TABLES + LOGS))
        model[name].clear()
    else:
        name = random.choice(TABLES)
        store.put(name, key := random.choice([*model[name], b"none"]), None)
        model[name].pop(key, None)


@contextlib.contextmanager
def admissions(store):
    admitted, make_room = [], store._make_room
    store._make_room = lambda *arguments: admitted.append(make_room(*arguments))
    yield admitted
    del store._make_room


def scatter(path, max_size):
    """Fill a store to its last pages with rows of a page each, and free every other one."""
    with contextlib.closing(Store(path, max_size)) as store:
        count = 0
        with contextlib.suppress(StoreFull):
            while True:
                for number in range(count, count + 20):
                    store.put(b"z", number.to_bytes(4), bytes(3_000))
                store.commit_in_place(freed=MB)
                count += 20
        for start in range(0, count, 20):
            for number in range(start, start + 20, 2):
                store.put(b"z", number.to_bytes(4), None)
            store.commit_in_place(freed=MB)
    return Store(path, max_size)


@pytest.fixture
def cut(tmp_path):
    """A store with a row, a chunk and a journal record in pieces, and what it holds."""
    random = Random(0)
    with contextlib.closing(scatter(tmp_path / "cut", 4 * MB)) as store:
        store.put(b"a", b"row", b"a row in pieces" + random.randbytes(200_000))
        store.put(b"a", b"small", b"value")
        store.append(b"l1", 0, b"a chunk in pieces" + random.randbytes(200_000))
        store.commit(Urgency.STOPPING)
        store.fold()
        store.put(b"b", b"row", b"a record in pieces" + random.randbytes(200_000))
        store.commit(Urgency.STOPPING)
        assert owners(store) == [b"arow", b"l1" + bytes(8), (2).to_bytes(8)]
        return store.path, contents(store)


def read(path):
    with contextlib.closing(Snapshot(path, check_pages=True)) as snapshot:
        return contents(snapshot)


def scrubbed(path):
    found, start = [], b""
    while start is not None:
        problems, start = rows.check_slice(path, start)
        found += problems
    return found


def test_readers_and_copies_join_the_pieces(cut, tmp_path):
    path, model = cut
    assert read(path) == model
    with contextlib.closing(Snapshot(path)) as snapshot:
        assert snapshot.get(b"a", b"row") == model[b"a"][b"row"]
        assert snapshot.last_entry(b"l1") == model[b"l1"][-1]
    assert rows.problems(path) == scrubbed(path) == []

    with copies.new_store(path, tmp_path / "saved") as draft:
        copies.copy_sound(path, draft, lambda key: True, lambda problem, key: pytest.fail(problem))
    copies.compact(path, lambda view: lambda key: True)
    for copied in (tmp_path / "saved", path):
        with contextlib.closing(Store(copied)) as store:
            assert (contents(store), owners(store)) == (model, [])


def flip(path, text, offset=0):
    data = (path / "data.mdb").read_bytes()
    assert text in data
    changed = bytearray(text)
    changed[offset] ^= 1
    (path / "data.mdb").write_bytes(data.replace(text, changed))


@pytest.mark.parametrize("part", ["piece", "key of a piece", "manifest"])
def test_damage_to_a_value_in_pieces_loses_only_that_value(cut, part):
    path, _ = cut
    with contextlib.closing(Store(path, 4 * MB)) as store:
        manifest = stored(store, b"data")[b"arow"]
    texts = {"piece": b"a row in pieces", "manifest": manifest}
    flip(path, texts.get(part, manifests.prefix_of(b"arow") + bytes(4)), offset=-1)

    lost = []
    sound = list(rows.sound_contents(path, lambda problem, key: lost.append(key)))
    assert {key for key in lost if key} == {b"arow"}
    assert [row[0] for row in sound[:2]] == [b"asmall", b"l1" + bytes(8)]
    assert scrubbed(path)
    with pytest.raises(StoreDamaged):
        read(path)
    with pytest.raises(StoreDamaged):
        copies.compact(path, lambda view: lambda key: True)


def test_a_damaged_piece_of_the_journal_is_noticed(cut):
    path, _ = cut
    flip(path, b"a record in pieces")
    assert "commit 2 of the journal is damaged" in rows.problems(path)
    with pytest.raises(StoreDamaged):
        Store(path)


def test_a_value_cannot_pass_for_a_manifest(cut):
    with contextlib.closing(Store(cut[0], 4 * MB)) as store:
        manifest = stored(store, b"data")[b"arow"]
        for value in (manifest[8:], manifest):
            store.put(b"a", b"row", value)
            store.commit()
            store.fold()
            assert store.get(b"a", b"row") == value
        assert b"arow" not in owners(store)


def test_a_store_with_room_cuts_nothing(tmp_path):
    with contextlib.closing(Store(tmp_path)) as store:
        store.put(b"a", b"row", bytes(3 * MB))
        store.commit()
        assert owners(store) == []
        store.fold()
        assert owners(store) == []


class Killed(Exception):
    pass


@pytest.mark.parametrize("end", ["deleted", "dropped", "replaced"])
def test_more_pages_than_one_can_list_are_freed_in_steps(tmp_path, monkeypatch, end):
    """Each fold is given up after each of its transactions, and the store is opened again."""
    transact, steps = Store._transact, []

    def without_runs(store, change, progress):
        if store._room is not Room.CRAMPED:
            raise lmdb.MapFullError
        before = store._reader().stat(store._data)["overflow_pages"]
        transact(store, change, progress)
        steps.append(before - store._reader().stat(store._data)["overflow_pages"])
        if steps[-1] > 0:
            raise Killed

    def fold(model):
        while True:
            with contextlib.suppress(Killed), contextlib.closing(Store(tmp_path, size)) as store:
                store.fold()
                return owners(store)
            assert read(tmp_path) == model
            assert rows.problems(tmp_path) == []

    size = 3_000 * manifests.PAGE
    with contextlib.closing(Store(tmp_path, size)) as store:
        store.put(b"a", b"row", Random(0).randbytes(900 * manifests.PAGE))
        store.commit()
        store.fold()
        if end == "dropped":
            store.drop(b"a")
        else:
            store.put(b"a", b"row", b"new" if end == "replaced" else None)
        store.append(b"l1", 0, bytes(600 * manifests.PAGE))
        store.commit()
        model = contents(store)
    monkeypatch.setattr(Store, "_transact", without_runs)
    monkeypatch.setattr(Writer, "grow", lambda writer, by: False)
    assert fold(model) == [b"l1" + bytes(8)]
    assert max(steps) <= 500
    assert sum(step > 0 for step in steps) >= 4
    assert read(tmp_path) == model
