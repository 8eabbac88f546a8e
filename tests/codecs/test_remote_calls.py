import pytest

from durable_actors import Engine, Remotes, WorkflowFailed, remote, workflow
from durable_actors.codecs import Offload
from tests.codecs.sample import BIG, CODE, child


@workflow
async def ask(ctx, text: str) -> str:
    return await remote("server", child(text))


def call(tmp_path, server_codec, known):
    remotes = Remotes({"server": (tmp_path / "server", None)}, codecs=known)
    own = Offload(tmp_path / "own", 1000)
    with (
        Engine(tmp_path / "server", CODE, codec=server_codec),
        Engine(tmp_path / "gateway", [ask, remotes], codec=own) as gateway,
        remotes,
    ):
        return gateway.start(ask(BIG)).result(20)


def test_each_side_of_a_remote_call_has_its_own_codec(tmp_path, codec):
    assert call(tmp_path, codec, {"server": codec}) == BIG + "!"


def test_a_remote_call_without_the_servers_codec_is_refused(tmp_path, codec):
    with pytest.raises(WorkflowFailed, match="written with the codec"):
        call(tmp_path, codec, None)
