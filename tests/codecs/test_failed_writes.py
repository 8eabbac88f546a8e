import errno

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from durable_actors.codecs import Offload


def test_half_a_blob_does_not_stay_on_a_remote_file_system(monkeypatch, tmp_path):
    write = MemoryFileSystem.pipe_file

    def write_half(files, path, data):
        write(files, path, data[: len(data) // 2])
        raise OSError(errno.ENOSPC, "no space")

    codec = Offload(f"memory://{tmp_path.name}")
    kept = codec.put(b"whole")
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", write_half)
    with pytest.raises(OSError, match="no space"):
        codec.put(bytes(1000))
    assert codec.list_blobs() == [kept]
    codec.delete(kept)


def test_half_a_blob_that_cannot_be_removed_goes_with_the_next_write(monkeypatch, tmp_path):
    write = MemoryFileSystem.pipe_file

    def fail(files, path, data=None):
        if data is not None:
            write(files, path, data[:10])
        raise ConnectionError("it is down")

    codec = Offload(f"memory://{tmp_path.name}")
    with monkeypatch.context() as patch:
        patch.setattr(MemoryFileSystem, "pipe_file", fail)
        patch.setattr(MemoryFileSystem, "rm_file", fail)
        with pytest.raises(ConnectionError):
            codec.put(bytes(1000))
    assert len(codec.list_blobs()) == 1
    kept = codec.put(b"whole")
    assert codec.list_blobs() == [kept]
    codec.delete(kept)


@pytest.mark.parametrize("failing", ["os.fsync", "durable_actors.store.folder.sync"])
def test_a_local_blob_that_cannot_be_synced_does_not_stay(monkeypatch, tmp_path, failing):
    def fail(what):
        raise OSError(errno.ENOSPC, "no space")

    monkeypatch.setattr(failing, fail)
    with pytest.raises(OSError, match="no space"):
        Offload(tmp_path).put(bytes(1000))
    assert not list(tmp_path.iterdir())
