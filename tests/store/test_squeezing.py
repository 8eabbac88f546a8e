"""A full store wins room back from its logs, and they keep every entry."""

from contextlib import closing, suppress
from random import Random

from durable_actors import StoreFull
from durable_actors.store import store as store_module
from durable_actors.store.store import Store


def fill(path):
    """Returns the bytes that it holds, once it has checked that a new opening reads them."""
    random, logs = Random(0), {b"a": [], b"b": []}
    with closing(Store(path, 2 * 2**20)) as store, suppress(StoreFull):
        while True:
            name = random.choice(list(logs))
            entry = (
                random.randbytes(70_000) if random.random() < 0.01 else random.randbytes(3_000) * 2
            )
            store.append(name, len(logs[name]), entry)
            store.commit()
            logs[name].append(entry)
    with closing(Store(path)) as store:
        for name, entries in logs.items():
            assert store.length(name) == len(entries)
            for start in range(0, len(entries), 37):
                assert list(store.entries(name, start)) == entries[start:]
    return sum(len(entry) for entries in logs.values() for entry in entries)


def test_a_store_holds_more_of_entries_that_repeat_themselves(tmp_path, monkeypatch):
    squeezed = fill(tmp_path / "squeezed")
    monkeypatch.setattr(store_module, "_MOST_SQUEEZES", 0)
    assert squeezed > 1.4 * fill(tmp_path / "loose")


def test_making_room_does_not_move_the_chunks_that_a_commit_replaces(tmp_path, monkeypatch):
    with closing(Store(tmp_path)) as store:
        for index in range(4):
            store.append(b"a", index, b"old")
            store.commit()
            store.fold()
        monkeypatch.setattr(store, "_make_room", lambda *_: store._squeeze())
        store.put(b"a", (2).to_bytes(8), None)
        store.append(b"a", 2, b"new")
        store.commit_in_place(freed=0)
        assert list(store.entries(b"a")) == [b"old", b"old", b"new", b"old"]
