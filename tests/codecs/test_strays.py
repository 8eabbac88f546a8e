"""A blob that no commit took up is deleted in time, and only by the store that it was made for."""

import pytest

from durable_actors import Engine, maintenance
from durable_actors.runtime.background import chores, strays
from durable_actors.store import blobs as blob_files
from tests.codecs.sample import CODE, files
from tests.codecs.test_copies import begin, finish
from tests.runtime.conftest import clock  # noqa: F401
from tests.waiting import until


@pytest.fixture
def a_day_passes(clock, monkeypatch):  # noqa: F811
    looks, work = [], strays.Strays.work

    def noted(self, has_time):
        due = self._cursor.due
        work(self, has_time)
        if self._cursor.due > due:
            looks.append(due)

    def a_day_passes(engine):
        count = len(looks)
        clock.advance(strays.INTERVAL + 100)
        engine.status()
        until(lambda: len(looks) > count)

    monkeypatch.setattr(strays.Strays, "work", noted)
    monkeypatch.setattr(chores, "SHARE", 0.9)
    return a_day_passes


def leave_a_stray(engine, codec):
    """As a worker does that dies before it can report."""
    home = engine._parts.driver.loop.services.blob_io.home
    codec.at_home(lambda: home).put(b"a result")


def test_a_stray_goes_at_the_second_look_even_across_a_restart(
    store, blobs, codec, tmp_path, a_day_passes
):
    begin(store, codec)
    with Engine(tmp_path / "other", CODE, codec=codec) as other:
        leave_a_stray(other, codec)
    kept = set(files(blobs))
    with Engine(store, CODE, codec=codec) as engine:
        leave_a_stray(engine, codec)
        a_day_passes(engine)
    assert len(set(files(blobs)) - kept) == 1
    with Engine(store, CODE, codec=codec) as engine:
        a_day_passes(engine)
        until(lambda: set(files(blobs)) == kept)
    finish(store, codec)


def test_what_an_engine_left_goes_once_blobs_can_be_listed(store, blobs, codec, monkeypatch):
    with Engine(store, CODE, codec=codec) as engine:
        engine._parts.driver.loop.services.blob_io.codec.put(b"of a step that was not recorded")
    list_blobs, outages = type(codec).list_blobs, [ConnectionError("down")] * 2

    def flaky(codec):
        if outages:
            raise outages.pop()
        return list_blobs(codec)

    monkeypatch.setattr(type(codec), "list_blobs", flaky)
    monkeypatch.setattr(strays, "FIRST_RETRY", 0.01)
    monkeypatch.setattr(blob_files, "new_maker", lambda owner: owner + blob_files.ENGINE_MARK + "x")
    assert files(blobs)
    with Engine(store, CODE, codec=codec):
        until(lambda: not files(blobs))


def test_a_restored_store_clears_up_after_the_one_that_it_replaced(
    store, blobs, codec, tmp_path, a_day_passes
):
    begin(store, codec)
    maintenance.backup(store, tmp_path / "backup")
    begin(store, codec, id="later")
    old = set(files(blobs))
    aside = maintenance.restore(tmp_path / "backup", store).aside
    with Engine(store, CODE, codec=codec) as engine:
        own = set(files(blobs)) - old
        a_day_passes(engine)
        a_day_passes(engine)
        until(lambda: set(files(blobs)) == own)
    finish(store, codec, lambda: not files(blobs))
    finish(aside, codec, id="later")


def test_a_drill_sweeps_nothing_of_the_original(store, blobs, codec, tmp_path, a_day_passes):
    begin(store, codec)
    maintenance.backup(store, tmp_path / "backup")
    begin(store, codec, id="later")
    maintenance.restore(tmp_path / "backup", tmp_path / "drill")
    with Engine(tmp_path / "drill", CODE, codec=codec) as engine:
        for _ in range(3):
            a_day_passes(engine)
    assert maintenance.verify(store) == []
