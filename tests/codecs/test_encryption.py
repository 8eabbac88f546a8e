import pytest

from durable_actors import (
    Client,
    Engine,
    WorkflowFailed,
)
from durable_actors.codecs import Encrypt
from tests.codecs.sample import (
    CODE,
    KEYS,
    MARKER,
    go,
    gossip,
    has_marker,
    swap,
)


@pytest.mark.parametrize("is_private", [False, True])
def test_no_private_text_is_in_the_files(store, is_private):
    codec = Encrypt(KEYS, "old") if is_private else None
    with Engine(store, CODE, codec=codec), Client(store, codec=codec) as client:
        handle = client.start(gossip(MARKER), memo={"who": MARKER})
        assert handle.update(swap, MARKER) == handle.update(swap, MARKER, key="k") == MARKER * 2
        handle.send(go, MARKER)
        with pytest.raises(WorkflowFailed, match=MARKER):
            handle.result()
        info = handle.info()
        assert (info.progress, info.memo) == (MARKER, {"who": MARKER})
        assert list(handle.stream("news")) == [MARKER]
        client.start(gossip(MARKER)).terminate(MARKER)
        client.schedules.create("s", gossip(MARKER), every=3600)
    assert has_marker(store) != is_private


def test_an_altered_value_is_not_decrypted():
    codec = Encrypt(KEYS, "old")
    data = codec.encode(b"value")
    assert Encrypt(KEYS, "new").decode(data) == b"value"
    with pytest.raises(ValueError, match="altered"):
        codec.decode(data[:-1] + bytes([data[-1] ^ 1]))
