import pytest

from durable_actors import (
    Blocked,
    Engine,
    Worker,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from tests.codecs.sample import (
    BIG,
    CODE,
    KEYS,
    child,
    files,
    go,
    relay,
)
from tests.waiting import waiting_on


def test_a_missing_key_blocks_until_it_is_back(store):
    with Engine(store, CODE, codec=Encrypt(KEYS, "old")) as engine:
        waiting_on(engine.start(relay("a"), id="a", memo={"who": "me"}), "signal")
    keys = {"new": KEYS["new"]}
    with Engine(store, CODE, codec=Encrypt(keys, "new")) as engine:
        handle = engine.get("a")
        handle.send(go, "b")
        with pytest.raises(Blocked, match="key 'old' is missing"):
            handle.result()
        assert engine.start(child("c")).result() == "c!"
        keys.update(KEYS)
        handle.resume()
        assert handle.result() == "a!b"
        assert handle.info().memo == {"who": "me"}


@pytest.mark.parametrize("harm", ["missing", "checksum"])
def test_a_bad_blob_blocks_until_it_is_restored(store, blobs, codec, harm):
    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
    kept = {path: path.read_bytes() for path in files(blobs)}
    for path in kept:
        path.unlink() if harm == "missing" else path.write_bytes(b"other")
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.get("a")
        handle.send(go, "b")
        with pytest.raises(Blocked, match=harm):
            handle.result()
        for path, data in kept.items():
            path.write_bytes(data)
        handle.resume()
        assert handle.result() == BIG + "!b"


def test_a_blob_that_a_worker_misses_blocks_and_spends_no_attempt(store, blobs, codec):
    with Engine(store, CODE, codec=codec, threads=0) as engine:
        handle = engine.start(child(BIG))
        waiting_on(handle, "activity")
        mount = blobs.with_name("mount")
        with Worker(store, CODE, codec=Combined(Encrypt(KEYS, "new"), Offload(mount, 1000))):
            with pytest.raises(Blocked, match="missing"):
                handle.result()
            assert waiting_on(handle, "activity").attempt == 1
            mount.symlink_to(blobs)
            handle.resume()
            assert handle.result(timeout=10) == BIG + "!"
