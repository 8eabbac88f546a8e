"""The command line, and a killed engine, on a store that has both codecs."""

import json
import shutil

import pytest

from tests.codecs.sample import BIG, has_marker
from tests.command import Shell
from tests.waiting import until

pytestmark = pytest.mark.slow

APP = """
    from durable_actors import activity, workflow
    from durable_actors.codecs import Combined, Encrypt, Offload

    settings = {"codec": Combined(Encrypt({"k": bytes(32)}, "k"), Offload("blobs", 1000))}

    @activity
    def shout(text: str) -> str:
        return text + "!"

    @workflow
    async def relay(ctx, text: str) -> str:
        first = await shout(text)
        return await shout(first + await ctx.receive("go"))
"""


@pytest.fixture
def cli(tmp_path):
    shell = Shell(tmp_path)
    shell.write("app.py", APP)
    yield shell
    shell.close()


def start_and_kill(cli):
    engine, _ = cli.serve("app.py")
    cli("start", "app.py", "relay", BIG, "--id", "a")
    until(lambda: "signal" in cli("show", "a", "--app", "app.py").stdout)
    engine.kill()
    engine.wait()


def test_a_killed_engine_finishes_with_the_right_result(cli, store, blobs):
    start_and_kill(cli)
    cli.serve("app.py")
    cli("send", "a", "go", json.dumps(BIG), "--app", "app.py")
    assert f"{BIG}!{BIG}!" in cli("result", "a", "--app", "app.py").stdout
    assert not has_marker(store)
    assert not has_marker(blobs)


def test_commands_take_the_codec_from_the_app_with_no_engine(cli, monkeypatch):
    start_and_kill(cli)
    assert "--app APP" in cli("send", "a", "go", '"x"', code=4).stderr
    cli("send", "a", "go", '"x"', "--app", "app.py")
    monkeypatch.setenv("DURABLE_ACTORS_APP", "app.py")
    cli("run", "app.py", "relay", BIG, "--id", "a")
    assert f"{BIG}!x!" in cli("result", "a").stdout
    cli("history", "a")
    cli("purge", "a")


def test_a_backup_without_the_app_restores_a_lost_disk(cli, store, blobs):
    start_and_kill(cli)
    cli("backup", "copy")
    shutil.rmtree(blobs)
    assert "is missing" in cli("verify", code=6).stdout
    shutil.rmtree(store)
    cli("restore", "copy")
    cli.serve("app.py")
    cli("send", "a", "go", '"x"', "--app", "app.py")
    assert f"{BIG}!x!" in cli("result", "a", "--app", "app.py").stdout
    cli("verify", "--app", "app.py")
