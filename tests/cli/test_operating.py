import io
import json
import os
import shlex
import subprocess
import sys
import time
from datetime import datetime, timedelta

import pytest

from durable_actors import Retry, WorkflowCancelled, activity, workflow
from durable_actors.cli import main
from durable_actors.cli.parsing import moments, times
from durable_actors.cli.rendering.output import Output
from durable_actors.hosts.offline import Offline
from durable_actors.testing import replay
from tests.command import COMMAND, read_until
from tests.waiting import until, waiting_on

HOSTILE = "-[/b] $(x) 'y'"


@activity
def upload():
    if not os.path.exists("mended"):
        raise OSError("no route\x1b[2J")


@workflow(fail_on=(ZeroDivisionError,))
async def approval(ctx, then_again: bool = False):
    ctx.publish("log", "one\x1b[2J")
    ctx.on_query("double", lambda number: number * 2)
    ctx.on_update("invert", lambda number: 1 / number)

    async def never():
        await ctx.wait_until(lambda: False)

    ctx.on_update("never", never)
    value = await ctx.receive("approved", timeout=7200)
    if then_again:
        ctx.continue_as_new(approval())
    return value


@workflow
async def uploads(ctx, attempts: int = 5):
    await ctx.call(upload(), retry=Retry(attempts, first_delay=3600, max_delay=3600))


@workflow
async def family(ctx):
    await ctx.gather(ctx.call(approval(), id=HOSTILE), activity.named("absent")())


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def do(cli, capsys, monkeypatch):
    """Runs a command line in this process. With `--json`, it returns the document."""
    monkeypatch.chdir(cli.folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "stdin", io.StringIO())

    def do(line, code=0):
        words = shlex.split(line.removeprefix("durable-actors "))
        capsys.readouterr()
        exited = main._invoke(words, Output("--json" in words))
        printed = capsys.readouterr()
        assert exited == code, printed.err
        assert "\x1b" not in printed.out
        return json.loads(printed.out) if "--json" in words else printed

    yield do
    sys.modules.pop("app", None)


@pytest.fixture
def engine(open_engine, do):
    engine = open_engine(approval, uploads, upload, family)
    waiting_on(engine.start(approval(), "order"), "signal")
    return engine


def suggested(printed, name):
    lines = map(str.strip, printed.out.splitlines())
    return next(line for line in lines if line.startswith(f"durable-actors {name}"))


def test_show_points_out_a_near_miss_and_its_command_mends_it(do, engine):
    assert "did you mean 'approved'" in do("send order aproved").err
    shown = do("show order --store state")
    assert "looks like a misspelling of 'approved'" in shown.out
    assert "Deadline" in shown.out
    assert suggested(shown, "send") == "durable-actors send order approved --store state"
    do(suggested(shown, "send") + " -5")
    assert do("result order").out == "-5\n"


def test_show_tells_the_last_error_and_retry_skips_the_wait(do, engine, tmp_path):
    handle = engine.start(uploads(), "up")
    until(lambda: waiting_on(handle, "activity").next_attempt)
    shown = do("show up")
    assert r"Last error OSError: no route\x1b[2J" in shown.out
    assert "2 is due at" in shown.out
    (tmp_path / "mended").touch()
    assert do(suggested(shown, "retry") + " --json")["count"] == 1
    assert do("result up --json")["status"] == "completed"
    assert do("retry --all --json")["count"] == 0


def test_a_failed_instance_is_pointed_to_redrive(do, engine, tmp_path):
    engine.start(uploads(1), "up")
    assert do("result up --json", 1)["status"] == "failed"
    assert "redrive up" in do("resume up", 4).err
    (tmp_path / "mended").touch()
    do(suggested(do("show up"), "redrive"))
    do("result up")
    assert [run["ending"] for run in do("runs up --json")] == ["failed", "completed"]


def test_show_leads_to_a_child_whatever_its_id_and_to_a_missing_worker(do, engine):
    waiting_on(engine.start(family(), "family"), "child")
    shown = do("show family")
    assert "no worker offers this activity" in shown.out
    assert suggested(shown, "worker APP")
    do(suggested(do(suggested(shown, "show")), "send"))
    assert engine.get(HOSTILE).result(20) is None
    assert "no worker offers it" in do("status").out


def test_a_blocked_instance_says_what_to_do(do, engine, open_engine):
    handle = open_engine().get("order")
    handle.send("approved")
    until(lambda: handle.info().status == "blocked")
    shown = do("show order")
    assert suggested(shown, "check")
    assert "still blocked" in do(suggested(shown, "resume"), 7).err
    assert "order" in do(suggested(do("status"), "list")).out
    do(suggested(shown, "terminate") + " --reason 'no code'")
    assert "no code" in do("result order", 8).err


def test_queries_and_updates_take_json(do, engine):
    assert do("query order double [1]").out == "[1, 1]\n"
    assert do("update order invert -2 --key k --json")["result"] == -0.5
    assert do("update order invert 4 --key k").out == "-0.5\n"
    assert "ZeroDivisionError" in do("update order invert 0", 1).err
    assert "--key" in do("update order never --timeout 10ms", 10).err
    do("pause order")
    do(suggested(do("show order"), "resume"))
    assert do("result order --timeout 0 --json", 10)["status"] == "running"


def test_changes_without_an_engine_take_effect_at_the_next_open(do, engine, open_engine):
    engine.start(approval(), "other")
    engine.close()
    assert "next open" in do("""send order approved '{"by": "ops"}'""").err
    assert do("cancel other --json") == {"id": "other", "count": 1, "deferred": True}
    assert suggested(do("show order"), "serve")
    assert do("status --json")["is_running"] is False
    assert do("stream order log").out == "one\\x1b[2J\n"
    do("result order", 10)
    do("query order double 1", 6)
    engine = open_engine(approval)
    assert engine.get("order").result(20) == {"by": "ops"}
    with pytest.raises(WorkflowCancelled):
        engine.get("other").result(20)


def test_a_change_waits_for_an_engine_that_has_the_lock_and_no_socket_yet(
    do, engine, open_engine, store, monkeypatch
):
    engine.close()
    holder = Offline(store)
    engines = []

    def hand_over(seconds):
        monkeypatch.setattr("time.sleep", sleep)
        holder.close()
        engines.append(open_engine(approval))

    sleep = time.sleep
    monkeypatch.setattr("time.sleep", hand_over)
    assert do("send order approved 1 --json")["deferred"] is False
    assert engines[0].get("order").result(20) == 1


def test_start_takes_labels_and_is_safe_to_repeat(do, engine):
    engine.close()
    line = "start app.py echo hi --id a --delay '2 hours' --tag ring=1 --memo n=3"
    assert do(line).out == "a\n"
    assert "exists already" in do(line).err
    do(line + " --if-exists fail", 4)
    [info] = do("list --tag ring=1 --since 5min --json")
    assert (info["memo"], info["waiting_on"][0]["kind"]) == ({"n": 3}, "start")


@pytest.mark.parametrize("verb", ["cancel", "terminate"])
def test_stopping_many_counts_and_asks_first(do, engine, monkeypatch, verb):
    engine.start_many({name: approval() for name in "ab"})
    engine.start(family(), "family").terminate()
    assert f"would {verb} 3 instances" in do(f"{verb} --workflow approval", 4).err
    monkeypatch.setattr(sys, "stdin", Terminal("\ny\n"))
    do(f"{verb} --all", 4)
    assert len(list(engine.instances("running"))) == 3
    assert do(f"{verb} --workflow approval --json")["count"] == 3
    until(lambda: not list(engine.instances("running")))


def test_purging_many_takes_only_closed_matches_and_shows_a_bar(do, engine, monkeypatch):
    for name in "abcde":
        engine.start(approval(), name).terminate()
    monkeypatch.setattr("durable_actors.cli.commands.stopping._PURGE_STEP", 2)
    do("purge order", 4)
    do("purge a")
    assert do("purge --all --json", 4)["matched"] == 4
    assert do("purge --until yesterday --json")["count"] == 0
    monkeypatch.setenv("TERM", "xterm")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen := Terminal())
        assert do("purge --all --yes --json") == {"matched": 4, "count": 4}
    assert "4/4" in screen.getvalue()
    assert [info.id for info in engine.instances()] == ["order"]


def test_an_export_is_private_and_replays(do, engine, tmp_path):
    do("export order --out order.json")
    file = tmp_path / "order.json"
    assert file.stat().st_mode & 0o777 == 0o600
    replay(file.read_bytes(), [approval])
    assert do("export order --json") == json.loads(file.read_bytes())
    do("export order --out order.json", 4)


def test_schedules_are_managed(do, open_engine):
    @workflow(name="echo")
    def echo(ctx, text: str, number: int = 0):
        return text

    open_engine().close()
    assert "next open" in do("schedule create nightly app.py echo hi --cron '0 3 * * *'").err
    engine = open_engine(echo)
    do("schedule create often app.py echo hi --every hour")
    do("schedule pause often")
    assert "every 1h" in do("schedule list").out
    assert [each["paused"] for each in do("schedule list --json")] == [False, True]
    do("schedule resume often")
    assert engine.get(do("schedule trigger often --json")["instance_id"]).result(20) == "hi"
    span = "--since 2020-01-01T00:00Z --until '3 Jan 2020 00:00 UTC'"
    assert do(f"schedule backfill nightly {span} --json")["count"] == 2
    assert "did you mean 'nightly'?" in do("schedule delete nighty", 3).err
    do("schedule delete nightly")
    assert len(engine.schedules.list()) == 1


def test_history_is_followed_across_an_open_and_across_runs(cli, engine, open_engine):
    waiting_on(engine.start(approval(True), "twice"), "signal")
    engine.close()
    process = cli.start("history", "twice", "--follow")
    read_until(process.stdout, "receive_started")
    handle = open_engine(approval).get("twice")
    handle.send("approved", 1)
    read_until(process.stdout, "continued")
    handle.send("approved", 2)
    read_until(process.stdout, "completed")
    cli.finish(process, 0)


def test_what_comes_bit_by_bit_is_still_one_document(do, engine):
    engine.get("order").send("approved")
    assert do("history order -f --json") == do("history order --json")
    assert do("stream order log --json") == ["one\x1b[2J"]
    assert do("stream order log --start 1 --json") == []


def test_options_win_over_the_environment(do, engine, monkeypatch):
    monkeypatch.setenv("DURABLE_ACTORS_STORE", "elsewhere")
    monkeypatch.setenv("DURABLE_ACTORS_KEY_FILE", "a.key")
    assert "elsewhere does not exist" in do("status", 4).err
    monkeypatch.setenv("DURABLE_ACTORS_ADDRESS", "nonsense")
    assert "both set" in do("status", 2).err
    assert do("status --store state --json")["instances"]["running"] == 1


def test_the_environment_can_name_an_address_and_a_key(do, open_engine, monkeypatch):
    engine = open_engine(listen="tcp://127.0.0.1:0")
    do("key add ops --role operator --out ops.key")
    monkeypatch.setenv("DURABLE_ACTORS_ADDRESS", engine.address)
    monkeypatch.setenv("DURABLE_ACTORS_KEY_FILE", "ops.key")
    assert do("status --json")["place"] == engine.address


def test_each_mistake_gets_one_line(do, engine, tmp_path):
    for line, code, hint in [
        ("sned", 2, "did you mean 'send'?"),
        ("signal", 2, "did you mean 'send'?"),
        ("schedule lst", 2, "did you mean 'list'?"),
        ("--store state list", 2, "options follow the command"),
        ("list --sinse 1h", 2, "--since"),
        ("list --since 03/04/2030", 2, "ambiguous"),
        ("list --since 1h --until 2h", 2, "later than"),
        ("list --workflow aproval", 0, "did you mean 'approval'?"),
        ("cancel ordr", 3, "did you mean 'order'?"),
        ("cancel", 2, "give one of"),
        ("cancel order --all", 2, "give one of"),
        ("purge --status running", 2, "not running"),
        ("send order approved ops", 2, """'"ops"'"""),
        ("send order approved {a:1}", 2, "is not JSON"),
        ("send order approved --store stat", 4, "did you mean 'state'?"),
        ("start app.py echo hi --store stat", 4, "does not exist"),
        ("start app.py ecko", 3, "did you mean 'echo'?"),
        ("start app.py echo hi --delay 1:30", 2, "ambiguous"),
        ("start app.py echo hi --delay -5s", 2, "--delay"),
        ("history order -f --run 9", 3, "run"),
        ("completion", 2, "bash, zsh"),
    ]:
        [message] = do(line, code).err.splitlines()
        assert hint in message
    assert not (tmp_path / "stat").exists()


def test_moments_are_read_as_people_type_them():
    now = datetime(2030, 6, 15, 12).astimezone()
    for text, ago in {
        "now": 0,
        "2h": 2,
        "2 days ago": 48,
        "-90m": 1.5,
        "Yesterday": 36,
        "yesterday at 3pm": 21,
        "09:30": 2.5,
        "14 June 2030": 36,
        "20300615": 12,
        "2030-06-15 11:00": 1,
    }.items():
        assert moments.parse_moment(text, now) == now - timedelta(hours=ago), text
    for text in ("2030", "3M", "1:30 ago", "2030-10-27 02:30 Europe/Paris"):
        with pytest.raises(times.Ambiguous):
            moments.parse_moment(text, now)


def test_help_lists_every_command_under_a_heading(do):
    text = do("--help").out
    assert "Step in:" in text
    assert all(f"\n  {name} " in text for name in main.commands.commands)


def test_bash_completes_commands_options_and_safe_ids(do, engine, tmp_path):
    engine.start(approval(), "or $(else)")
    program = tmp_path / "durable-actors"
    program.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    program.chmod(0o700)
    script = do("completion bash").out
    for line in ("term", "send --ke", "show or"):
        script += f"""
            COMP_WORDS=(durable-actors {line}) COMP_CWORD={len(line.split())} COMPREPLY=()
            _durable_actors_completion ./durable-actors; echo "${{COMPREPLY[*]}}"
        """
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines() == ["terminate", "--key --key-file", "order"]


@pytest.mark.parametrize(
    ("words", "purged"),
    [("--until 30d", "old"), ("--since 1d", "long"), ("--until yesterday", "long old")],
)
def test_an_age_given_to_purge_counts_from_the_close(cli, open_engine, clock, words, purged):
    clock.step_wall(-40 * 24 * 3600)
    engine = open_engine(approval)
    old, long = engine.start_many({"old": approval(), "long": approval()})
    old.terminate()
    clock.step_wall(40 * 24 * 3600)
    long.terminate()
    cli.json("purge", *words.split(), "--yes")
    assert {info.id for info in engine.instances()} == {"old", "long"} - set(purged.split())


@activity
def refund():
    raise OSError("the bank is down")


@workflow
async def sale(ctx, owes: bool):
    if owes:
        ctx.undo(refund(), retry=None)
    raise ValueError


@pytest.fixture
def sales(open_engine, do):
    engine = open_engine(sale, refund)
    for name in ("owes", "owes too", "settled"):
        engine.start(sale(name != "settled"), name)
    until(lambda: len(list(engine.instances("failed"))) == 3)
    return engine


@pytest.mark.parametrize("is_offline", [False, True])
def test_purging_many_leaves_what_owes_undos_unless_it_is_asked_for(do, sales, is_offline):
    if is_offline:
        sales.close()
    printed = do("purge --all --yes")
    assert "Purged 1 instance." in printed.out + printed.err
    assert "Leaving 2 instances with undos still owed" in printed.err
    advised = printed.err.partition("by this tag: durable-actors ")[2].splitlines()[0]
    assert "owes too" in do(advised).out
    assert "Leaving 2 instances" in do("purge --status failed --yes").err
    do("purge owes")
    assert do("purge --tag durable.undo=failed --yes --json") == {"matched": 1, "count": 1}


def test_so_does_the_engine(sales, caplog):
    assert (sales.purge("failed"), sales.purge(all=True)) == (1, 0)
    until(lambda: "still owes undos: 'owes too', 'owes'" in caplog.text)
    assert sales.purge(tags={"durable.undo": "failed"}) == 2


def test_show_stops_advising_a_redrive_that_has_been_made(do, sales):
    sales.close()
    do(suggested(do("show owes"), "redrive"))
    printed = do("show owes")
    assert "durable-actors redrive" not in printed.out
    assert suggested(printed, "serve")
