import os
import stat

import pytest

from durable_actors import Context, workflow

MARK = b"a value that is easy to find"


@workflow
async def keep(ctx: Context, data: bytes) -> None:
    await ctx.receive("go")


def test_a_running_engine_allows_verify_and_backup_but_not_compact_or_salvage(cli, open_engine):
    open_engine(keep).start(keep(b""), id="a")
    assert cli.json("verify")["problems"] == []
    assert cli.json("backup", "copy")["destination"] == str(cli.folder / "copy")
    assert stat.S_IMODE((cli.folder / "copy").stat().st_mode) == 0o700
    assert cli.json("show", "a", "--store", "copy")["status"] == "running"
    assert "exists already" in cli("backup", "copy", code=4).stderr
    cli("compact", code=5)
    cli("salvage", "saved", code=5)
    assert not (cli.folder / "saved").exists()


def test_compact_gives_back_the_space_of_purged_instances(cli, open_engine, store):
    with open_engine(keep) as engine:
        engine.start(keep(bytes(2**21))).terminate()
        assert engine.purge(all=True) == 1
    sizes = cli.json("compact")
    assert sizes["after"] == (store / "data.mdb").stat().st_size < sizes["before"] / 4


def test_verify_reports_damage_and_salvage_keeps_the_rest(cli, open_engine, store):
    with open_engine(keep) as engine:
        engine.start_many({"sound": keep(b""), "hit": keep(MARK)})
    cli("compact")
    data = store / "data.mdb"
    data.write_bytes(data.read_bytes().replace(MARK, MARK.upper()))
    assert "'hit'" in cli("verify", code=6).stdout
    document = cli.json("verify", code=6)
    assert document["problems"] and document["error"]["type"] == "StoreDamaged"
    assert "lost: 'hit'" in cli("salvage", "saved").stdout
    report = cli.json("salvage", "again")
    assert (report["kept"], list(report["lost"])) == (1, ["hit"])
    assert [info["id"] for info in cli.json("list", "--store", "saved")] == ["sound"]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["verify"], 4),
        (["compact"], 4),
        (["backup", "copy"], 4),
        (["salvage", "copy"], 4),
        (["restore", "copy"], 4),
        (["backup", ""], 2),
        (["verify", "--store", "tcp://127.0.0.1:1"], 2),
    ],
)
def test_a_refused_command_creates_nothing(cli, words, code):
    cli(*words, code=code)
    assert os.listdir(cli.folder) == ["app.py"]


def test_restore_waits_for_the_engine_to_stop_and_says_what_it_did(cli, open_engine):
    with open_engine(keep) as engine:
        engine.start(keep(b""), id="a")
        cli("key", "add", "old", "--role", "operator", "--out", "old.key")
        cli("backup", "copy")
        cli("key", "revoke", "old")
        engine.start(keep(b""), id="b")
        cli("restore", "copy", code=5)
    report = cli.json("restore", "copy")
    assert (report["keys_left_out"], cli.json("key", "list")) == (["old"], [])
    assert [info["id"] for info in cli.json("list")] == ["a"]
    assert [info["id"] for info in cli.json("list", "--store", report["aside"])] == ["b", "a"]
    assert "before-restore" in cli("restore", "copy", "--with-keys").stderr
    assert [key["name"] for key in cli.json("key", "list")] == ["old"]
