"""The engine finds damage in a large store by itself."""

import pytest

from durable_actors import Engine, maintenance
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.background import chores, scrub
from durable_actors.store import inspection, rows
from tests.runtime.conftest import clock  # noqa: F401
from tests.store.test_second_tree import charge, hide, names, pay
from tests.test_maintenance import spoil
from tests.waiting import until

pytestmark = pytest.mark.no_audit


@pytest.fixture(autouse=True)
def filled(store, monkeypatch):
    with Engine(store, [pay, charge]) as engine:
        for handle in engine.start_many({name: pay(f"word-{name}") for name in names()}):
            handle.result()
    maintenance.compact(store)
    monkeypatch.setattr(chores, "SHARE", 0.9)


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(inspection, "CHECKED_WHOLE", 0)


@pytest.fixture
def slices(monkeypatch):
    """Where each slice began and ended."""
    seen, check = [], rows.check_slice

    def noted(path, start):
        problems, end = check(path, start)
        seen.append((start, end))
        return problems, end

    monkeypatch.setattr(rows, "check_slice", noted)
    monkeypatch.setattr(rows, "_SLICE_ROWS", 20)
    return seen


def passes(slices):
    return sum(end is None for _, end in slices)


def findings(store):
    with Reader(store) as reader:
        return reader.status().damage


def wreck_a_page(store):
    """LMDB would follow these offsets out of its map."""
    data = bytearray((store / "data.mdb").read_bytes())
    size = int.from_bytes(data[40:44], "little")
    page = data.index(b"word-030") // size * size
    data[page + 16 : page + size] = b"\xfe" * (size - 16)
    (store / "data.mdb").write_bytes(data)


HARMS = {
    "is damaged": lambda store: spoil(store, b"word-030"),
    "is missing": lambda store: hide(store, rb"i(\d+-+)"),
    "page": wreck_a_page,
}


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("harm", HARMS)
def test_damage_that_nobody_reads_is_reported_until_it_is_mended(store, slices, caplog, harm):
    HARMS[harm](store)
    with Engine(store, [pay, charge]) as engine:
        until(lambda: passes(slices))
        engine.start(pay("it carries on")).result()
    assert any(harm in problem for problem in findings(store))
    assert "salvage" in caplog.text
    caplog.clear()
    Engine(store, [pay, charge]).close()
    assert "salvage" in caplog.text
    maintenance.salvage(store, store.with_name("saved"))
    maintenance.restore(store.with_name("saved"), store)
    assert findings(store) == []


@pytest.mark.usefixtures("large")
def test_it_looks_once_a_week_of_uptime(store, slices, clock):  # noqa: F811
    with Engine(store, [pay, charge]):
        until(lambda: passes(slices))
    clock.advance(2 * scrub.INTERVAL)
    with Engine(store, [pay, charge]) as engine:
        clock.advance(0.9 * scrub.INTERVAL)
        engine.start(pay("a turn")).result()
        assert slices[-1][1] is None and passes(slices) == 1
        clock.advance(0.2 * scrub.INTERVAL)
        engine.status()
        until(lambda: passes(slices) == 2)
    assert findings(store) == []


@pytest.mark.usefixtures("large")
def test_it_goes_on_where_the_last_engine_stopped(store, slices, monkeypatch):
    monkeypatch.setattr(scrub, "_STORE_EVERY", 0)
    monkeypatch.setattr(chores, "SLICE", 0)
    check = rows.check_slice

    def twice(path, start):
        if len(slices) == 2:
            raise OSError("too many open files")
        return check(path, start)

    with monkeypatch.context() as patch:
        patch.setattr(rows, "check_slice", twice)
        with Engine(store, [pay, charge]):
            until(lambda: len(slices) == 2)
    with Engine(store, [pay, charge]):
        until(lambda: passes(slices))
    assert [start for start, _ in slices] == [b"", *(end for _, end in slices[:-1])]


def test_a_small_store_is_left_alone(store, slices):
    with Engine(store, [pay, charge]) as engine:
        engine.start(pay("a turn")).result()
    assert not slices
