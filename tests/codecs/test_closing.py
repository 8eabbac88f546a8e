"""An engine that has closed deletes nothing, and no blob store keeps it from closing."""

import os
import threading

from durable_actors import Engine, maintenance, workflow
from durable_actors.codecs import Offload
from durable_actors.runtime.payloads import blob_io
from tests.codecs.sample import files
from tests.waiting import until


class Gated(Offload):
    def __init__(self, folder):
        super().__init__(folder, 100)
        self.gate, self.threads, self.begun = threading.Event(), set(), []

    def delete(self, reference):
        self.threads.add(threading.current_thread())
        self.begun.append(reference)
        assert self.gate.wait(60)
        super().delete(reference)


@workflow
async def keep(ctx, data: bytes) -> None:
    pass


def fill(store, codec):
    with Engine(store, [keep], codec=codec) as engine:
        for handle in engine.start_many([keep(os.urandom(500)) for _ in range(10)]):
            handle.result(10)


def test_a_deletion_that_outlasts_the_close_spares_the_next_store(
    store, blobs, tmp_path, monkeypatch
):
    monkeypatch.setattr(blob_io, "CLOSING_WAIT", 0.01)
    codec, backup = Gated(blobs), tmp_path / "backup"
    fill(store, codec)
    maintenance.backup(store, backup)
    maintenance.restore(backup, store)
    try:
        with Engine(store, [keep], codec=codec) as engine:
            engine.purge(all=True)
            until(lambda: codec.begun)
        maintenance.restore(backup, store)
    finally:
        codec.gate.set()
    for thread in codec.threads:
        thread.join()
    assert len(codec.begun) == 1
    assert len(files(store / "saved-blobs")) == 10
    with Engine(store, [keep], codec=codec):
        assert maintenance.verify(store) == []


def test_the_close_waits_for_deletions_and_the_next_opening_does_the_rest(
    store, blobs, monkeypatch
):
    codec = Gated(blobs)
    fill(store, codec)
    monkeypatch.setattr(blob_io, "CLOSING_WAIT", 0.01)
    with Engine(store, [keep], codec=codec) as engine:
        engine.purge(all=True)
        until(lambda: codec.begun)
    codec.gate.set()
    until(lambda: len(files(blobs)) == 9)
    monkeypatch.setattr(blob_io, "CLOSING_WAIT", 60)
    with Engine(store, [keep], codec=codec):
        until(lambda: len(codec.begun) > 1)
    assert not files(blobs)
