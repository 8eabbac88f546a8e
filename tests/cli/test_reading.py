import os
import re
from datetime import date, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from durable_actors import WorkflowFailed, activity, workflow
from tests.waiting import until, waiting_on

#: Each awkward value, and its JSON.
AWKWARD = [
    (b"\xff", "/w=="),
    ({10, 9, "a"}, [9, 10, "a"]),
    ([float("nan"), float("-inf")], ["NaN", "-Infinity"]),
    ({1: 2, (3, None): 4}, {"1": 2, "[3, null]": 4}),
    ({1: "a", "1": "b"}, [[1, "a"], ["1", "b"]]),
    ("\udcff\x9b\x1b[2J", "\udcff\x9b\x1b[2J"),
    (2**70, 2**70),
    (2**20_000, hex(2**20_000)),
    ((date(2030, 1, 2), timedelta(minutes=1)), ["2030-01-02", 60]),
    ((Decimal("1.10"), Path("a/b")), ["1.10", "a/b"]),
]


@activity
def check(fine: bool):
    if not fine:
        raise ValueError("[/b]\x1b[2J")


@workflow
async def job(ctx, fine: bool, value=None):
    await check(fine)
    return value


@workflow
async def approval(ctx):
    await ctx.receive("approved")


@pytest.fixture
def engine(open_engine):
    """It stays open, and the commands have none of its code."""
    engine = open_engine(job, check, approval)
    engine.start(job(True, value=[value for value, _ in AWKWARD]), id="awkward").result()
    with pytest.raises(WorkflowFailed):
        engine.start(job(False), id="[/red]").result()
    handle = engine.start(approval(), id="waiting")
    handle.send("aproved")
    waiting_on(handle, "signal")
    return engine


def test_list_is_newest_first_and_filters_in_any_case(cli, engine):
    def ids(*options):
        return [info["id"] for info in cli.json("list", *options)]

    assert ids() == ["waiting", "[/red]", "awkward"]
    assert ids("--status", "RUNNING", "--status", "Completed") == ["waiting", "awkward"]
    assert ids("--workflow", "job", "--limit", "1") == ["[/red]"]
    assert ids("--status", "blocked") == []


def test_show_tells_the_wait_and_the_unread_signals(cli, engine):
    shown = cli("show", "waiting").stdout
    assert "signal 'approved' at test_reading.py:" in shown
    assert "1 of signal 'aproved'" in shown


def test_progress_tags_memo_version_and_pause_are_shown(cli, open_engine):
    @workflow(version=2)
    async def staged(ctx):
        ctx.set_progress({"done": 3})
        await ctx.wait_until(lambda: False)

    engine = open_engine(staged)
    engine.start(staged(), "other", tags={"ring": 1})
    tags = {"ring": 1, "urgent": True, "query": "a=b"}
    engine.start(staged(), "wanted", tags=tags, memo={"key": b"\xff"}).pause()
    [listed] = cli.json("list", "--tag", "ring=1", "--tag", "urgent=true", "--tag", "query=a=b")
    engine.close()
    assert cli.json("show", "wanted") == listed | {"result": None, "failure": None}
    assert not [name for name in listed if name.startswith("packed_")]
    facts = [listed[name] for name in ("progress", "tags", "memo", "version", "is_paused")]
    assert facts == [{"done": 3}, tags, {"key": "/w=="}, 2, True]
    shown = " ".join(cli("show", "wanted").stdout.split())
    for fact in (
        "Version 2",
        "Status paused",
        'Progress {"done": 3}',
        "Tag urgent=true",
        "Memo key=",
    ):
        assert fact in shown
    assert '{"done": 3}; a condition' in cli("list").stdout
    assert "is not NAME=VALUE" in cli("list", "--tag", "ring", code=2).stderr


def test_every_storable_value_is_printable(cli, engine):
    expected = [printed for _, printed in AWKWARD]
    assert cli.json("show", "awkward")["result"] == expected
    events = cli.json("history", "awkward")
    assert events[0]["arguments"] == [[True], {"value": expected}]
    assert events[-1]["value"] == expected
    assert r"\udcff\x9b\u001b[2J" in cli("show", "awkward").stdout


@pytest.mark.parametrize("words", [["list"], ["show", "[/red]"], ["history", "[/red]"]])
def test_markup_and_escapes_stay_text(cli, engine, words):
    stdout = cli(*words).stdout
    assert r"[/b]\x1b[2J" in stdout
    assert "\x1b" not in stdout


def test_a_mistyped_id_gets_a_suggestion(cli, engine):
    stderr = cli("history", "wating", code=3).stderr
    assert stderr == "Error: there is no instance 'wating'; did you mean 'waiting'?\n"


@pytest.mark.parametrize("words", [["list"], ["show", "x"], ["history", "x"]])
def test_reading_creates_no_store(cli, store, words):
    assert "does not exist" in cli.json(*words, code=4)["error"]["message"]
    assert not store.exists()


def test_a_closed_pipe_is_silent(cli, engine):
    reading, writing = os.pipe()
    os.close(reading)
    process = cli.start("list", stdout=writing)
    os.close(writing)
    assert cli.finish(process, 141).stderr == ""


def test_show_says_when_the_workflow_itself_times_out(cli):
    cli.write(
        "limited.py",
        """
        from durable_actors import workflow

        @workflow(timeout=1800, total_timeout=7 * 86400 + 1800)
        async def limited(ctx):
            await ctx.receive("go")
        """,
    )
    server, _ = cli.serve("limited")
    cli("start", "limited", "limited", "--id", "a")
    until(lambda: cli.json("show", "a")["waiting_on"][0]["kind"] == "signal")
    assert re.search(r"Times out .*\(in (29|30)m", cli("show", "a").stdout)
    server.terminate()
    cli.finish(server, 0)
    assert re.search(r"Times out .*\(in (29|30)m", cli("show", "a").stdout)
    cli("terminate", "a")
    assert cli.json("show", "a")["deadline"] is None
