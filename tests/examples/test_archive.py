import gzip
import hashlib
import json
import os

import pytest

from durable_actors import NonRetryable, WorkflowFailed, activity
from examples import archive as example


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(open_engine):
    def run(source, destination, code=(example,)):
        return open_engine(*code).start(example.archive(source, destination)).result()

    return run


def skipped(summary):
    return {entry.name: entry.reason for entry in summary.skipped}


def test_every_file_comes_back_and_the_manifest_has_its_checksum(run, source, out):
    contents = {"empty": b"", "a/b/large": b"xy" * example.CHUNK, "caf\udce9\n": b"not UTF-8"}
    for name, content in contents.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(content)
    (source / "hollow").mkdir()
    summary = run(source, out)
    files = json.loads(summary.manifest.read_bytes())["files"]
    assert summary.files == 3
    assert {file["name"]: file["sha256"] for file in files} == {
        name: hashlib.sha256(content).hexdigest() for name, content in contents.items()
    }
    for name, content in contents.items():
        assert gzip.decompress((out / "files" / f"{name}.gz").read_bytes()) == content
    assert (out / "files/hollow").is_dir()
    assert sorted(os.listdir(out)) == ["files", "manifest.json"]


def test_an_empty_folder_gives_an_empty_manifest(run, source, out):
    assert json.loads(run(source, out).manifest.read_bytes()) == {"files": [], "skipped": []}


def test_what_cannot_be_archived_is_skipped_with_a_reason(run, source, out):
    os.mkfifo(source / "fifo")
    (source / "loop").symlink_to(source)
    (source / "clash.gz").mkdir()
    for name in ("clash", "n" * 254, "fine"):
        (source / name).touch()
    summary = run(source, out)
    assert summary.files == 1
    assert skipped(summary).keys() == {"fifo", "loop", "clash", "n" * 254}


def test_a_file_that_cannot_be_read_is_skipped(run, source, out):
    # Permissions do not stop root, so these become unreadable in other ways.
    @activity(name="scan")
    def scan_then_spoil(*arguments: object) -> example.Plan:
        plan = example.scan.fn(*arguments)
        (source / "gone").unlink()
        (source / "fifo").unlink()
        os.mkfifo(source / "fifo")
        return plan

    for name in ("gone", "fifo", "fine"):
        (source / name).touch()
    rest = (example.archive, example.compress, example.write_manifest, example.verify)
    summary = run(source, out, (scan_then_spoil, *rest))
    assert skipped(summary) == {"gone": "No such file or directory", "fifo": "not a regular file"}
    assert os.listdir(out / "files") == ["fine.gz"]


def test_a_destination_and_a_store_inside_the_source_are_left_out(run, tmp_path, out):
    (tmp_path / "file").touch()
    for _ in range(2):
        summary = run(tmp_path, out)
        assert (summary.files, skipped(summary).keys()) == (1, {"out", "state"})


def test_a_missing_source_or_one_in_the_destination_writes_nothing(run, source, out):
    with pytest.raises(WorkflowFailed, match="not a folder"):
        run(source / "missing", out)
    with pytest.raises(WorkflowFailed, match="holds the source"):
        run(source, source)
    assert not out.exists()
    assert not os.listdir(source)


def test_a_repeat_writes_the_same_bytes_and_damage_is_noticed(run, source, out):
    (source / "file").write_text("content")
    run(source, out)
    output = out / "files/file.gz"
    first = output.read_bytes()
    example.compress.fn(source, out, "file")
    assert output.read_bytes() == first
    output.write_bytes(gzip.compress(b"something else"))
    with pytest.raises(NonRetryable, match="does not match"):
        example.verify.fn(out)
