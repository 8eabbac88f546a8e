"""A format 1 store with a relative folder of blobs, which nothing in that format records."""

import shutil
import tarfile
from pathlib import Path

import pytest

from durable_actors import maintenance
from durable_actors.store import folder
from tests.golden.blob_flows import TEXT, open_engine
from tests.waiting import until


@pytest.fixture(autouse=True)
def blobs(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format-1-blobs.tar.xz")) as archive:
        for member in archive:
            (tmp_path / member.name).parent.mkdir(exist_ok=True)
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    monkeypatch.chdir(tmp_path)
    return tmp_path / "blobs"


@pytest.fixture
def as_if_written_here(monkeypatch):
    """Unpacking made a copy. The original's marker is older than its commits."""
    monkeypatch.setattr(folder, "marked_at", lambda store: 0.0)


def finish_and_purge(engine):
    engine.get("open").send("go", "!")
    assert engine.get("open").result(20) == TEXT.upper() + "!"
    assert engine.get("done").result() == 2 * TEXT.upper()
    assert engine.purge(status="completed") == 2


@pytest.mark.usefixtures("as_if_written_here")
@pytest.mark.parametrize("is_compacted", [False, True])
def test_its_blobs_are_found_from_anywhere_made_private_and_deleted(
    store, blobs, monkeypatch, is_compacted
):
    before = set(blobs.iterdir())
    monkeypatch.chdir(store)
    if is_compacted:
        maintenance.compact(store)
    with open_engine(store) as engine:
        assert set(blobs.iterdir()) == before
        assert not any(path.stat().st_mode & 0o077 for path in (blobs, *before))
        finish_and_purge(engine)
        until(lambda: not list(blobs.iterdir()))


def test_a_copy_that_was_made_before_the_upgrade_leaves_them_alone(blobs):
    before = set(blobs.iterdir())
    with open_engine() as engine:
        assert set(blobs.iterdir()) > before
        finish_and_purge(engine)
        until(lambda: set(blobs.iterdir()) == before)


def test_its_backup_holds_them(store, blobs):
    maintenance.backup(store, "backup")
    shutil.rmtree(blobs)
    blobs.mkdir()
    assert maintenance.verify("backup") == []
    maintenance.restore("backup", store)
    with open_engine() as engine:
        finish_and_purge(engine)
