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
