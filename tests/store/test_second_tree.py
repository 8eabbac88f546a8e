"""A row that damage hides, or that it swaps for an older one, is an error and not an answer."""

import contextlib
import re
import struct

import lmdb
import pytest

from durable_actors import Engine, StoreDamaged, activity, maintenance, workflow
from durable_actors.store import inspection, rows
from durable_actors.store.store import Store

pytestmark = pytest.mark.no_audit

charges = []


@activity
def charge(what: str) -> None:
    charges.append(what)


@workflow
async def pay(ctx, what: str) -> None:
    await charge(what)


@workflow
async def till(ctx) -> None:
    ctx.on_signal("pay", lambda what: None)
    ctx.on_update("pay", lambda what: what)
    await ctx.receive("close")


@pytest.fixture(autouse=True)
def every_store_is_large(monkeypatch):
    monkeypatch.setattr(inspection, "CHECKED_WHOLE", 0)
    charges.clear()


def hide(store, pattern):
    """Flip the bit in a leaf's header that drops its last row. Returns what matched its key."""
    maintenance.compact(store)
    data = bytearray((store / "data.mdb").read_bytes())
    (size,) = struct.unpack_from("=I", data, 40)
    for at in range(2 * size, len(data), size):
        number, _, flags, lower = struct.unpack_from("=QHHH", data, at)
        if (number, flags) == (at // size, 2) and lower > 20:
            node = at + struct.unpack_from("=H", data, at + lower - 2)[0]
            length, _, key_size = struct.unpack_from("=IHH", data, node)
            found = re.fullmatch(pattern, data[node + 8 : node + 8 + key_size], re.DOTALL)
            if found and length >= 8:  # the second tree's values are shorter
                struct.pack_into("=H", data, at + 12, lower - 2)
                (store / "data.mdb").write_bytes(data)
                return bytes(found[1])
    raise AssertionError("no leaf ends with such a row")


def names(count=60):
    return [f"{n:03}".ljust(200, "-") for n in range(count)]


def test_a_hidden_id_is_not_started_again(store):
    with Engine(store, [pay, charge]) as engine:
        for handle in engine.start_many({name: pay(name) for name in names()}):
            handle.result()
    hidden = hide(store, rb"i(\d+-+)").decode()
    with Engine(store, [pay, charge]) as engine:
        with pytest.raises(StoreDamaged):
            engine.start(pay(hidden), id=hidden)
        with pytest.raises(StoreDamaged):
            engine.get(hidden)
        engine.start(pay("new"), id="new").result()
    assert sorted(charges) == [*names(), "new"]
    assert any("missing" in problem for problem in maintenance.verify(store))


def test_an_id_whose_record_is_hidden_is_not_started_again(store):
    with Engine(store, [pay, charge]) as engine:
        for handle in engine.start_many({name: pay(name) for name in names()}):
            handle.result()
    hidden = names()[int.from_bytes(hide(store, rb"r(.{8})")) - 1]
    with Engine(store, [pay, charge]) as engine:
        with pytest.raises(StoreDamaged):
            engine.start(pay(hidden), id=hidden)
        with pytest.raises(StoreDamaged):
            list(engine.instances())
    assert sorted(charges) == names()


@pytest.mark.parametrize(("table", "verb"), [(b"k", "send"), (b"u", "update")])
def test_a_hidden_key_does_not_let_a_repeat_in(store, table, verb):
    with Engine(store, [till]) as engine:
        handle = engine.start(till(), id="till")
        for name in names():
            getattr(handle, verb)("pay", name, key=name)
        length = len(list(handle.history()))
    hidden = hide(store, table + rb".{8}(\d+-+)").decode()
    with Engine(store, [till]) as engine:
        with pytest.raises(StoreDamaged):
            getattr(engine.get("till"), verb)("pay", hidden, key=hidden)
        assert len(list(engine.get("till").history())) == length


def test_a_hidden_schedule_is_not_created_twice(store):
    with Engine(store, [pay, charge]) as engine:
        for name in names():
            engine.schedules.create(name, pay(name), every=3600)
    hidden = hide(store, rb"d(\d+-+)").decode()
    with Engine(store, [pay, charge]) as engine:
        with pytest.raises(StoreDamaged):
            engine.schedules.create(hidden, pay(hidden), every=3600)
        assert len(engine.schedules.list()) == len(names())


def fill(store):
    with contextlib.closing(Store(store)) as opened:
        for n in range(600):
            opened.put(b"t", n.to_bytes(2), b"new" * 20)
        opened.commit()
        opened.fold()


@pytest.mark.parametrize("reverse", [False, True])
def test_no_scan_passes_over_a_hidden_row(store, reverse):
    fill(store)
    hidden = hide(store, rb"t(..)")
    with contextlib.closing(Store(store)) as opened:
        for start in (None, hidden):
            with pytest.raises(StoreDamaged):
                list(opened.scan(b"t", start, reverse))
        beyond = (int.from_bytes(hidden) + (-1 if reverse else 1)).to_bytes(2)
        assert next(opened.scan(b"t", beyond, reverse))[0] == beyond


def test_an_older_value_of_a_row_is_noticed(store):
    fill(store)
    key = b"t" + (7).to_bytes(2)
    with lmdb.open(str(store), max_dbs=3) as env, env.begin(env.open_db(b"data")) as txn:
        older = txn.get(key)
    with contextlib.closing(Store(store)) as opened:
        opened.put(b"t", key[1:], b"newer")
        opened.commit()
        opened.fold()
    with (
        lmdb.open(str(store), max_dbs=3) as env,
        env.begin(env.open_db(b"data"), write=True) as txn,
    ):
        txn.put(key, older)
    with contextlib.closing(Store(store)) as opened, pytest.raises(StoreDamaged):
        opened.get(b"t", key[1:])
    assert rows.problems(store)
