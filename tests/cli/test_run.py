import contextlib
import json
import os
import pty
import signal

import pytest

from tests.command import read_until
from tests.waiting import until


def holding(cli, *words):
    process = cli.start("run", "app", "held", *words)
    until((cli.folder / "holding").exists)
    return process


def release(cli):
    (cli.folder / "released").touch()


def notes(cli):
    return (cli.folder / "notes").read_text().split()


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        (["app.py", "echo", "007", "-5"], "007 -5"),
        (["app", "echo", "number=3", "a=b", "--id", "-x"], "a=b 3"),
        (["app", "echo", "--", "--json"], "--json 0"),
    ],
)
def test_it_prints_only_the_result_on_stdout(cli, words, printed):
    assert cli("run", *words).stdout == f"{printed}\n"


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["app", "ecko"], 3, "did you mean 'echo'?"),
        (["app", "note"], 3, "only an activity"),
        (["app", "echo"], 2, "it takes TEXT [NUMBER]"),
        (["app", "echo", "a", "many"], 2, "'many' is not a whole number"),
        (["app", "echo", "a", "--id", ""], 2, "the id is empty"),
        (["app", "echo", "--stor", "x"], 2, "did you mean '--store'?"),
        (["app", "echo", "a", "--store", "app.py"], 4, "not a store"),
        (["apps", "echo"], 9, "did you mean 'app'?"),
        (["missing.py", "echo"], 9, "no file missing.py"),
    ],
)
def test_bad_input_is_one_line_and_creates_nothing(cli, words, code, message):
    done = cli("run", *words, code=code)
    [line] = done.stderr.splitlines()
    assert message in line
    assert not done.stdout
    assert set(os.listdir(cli.folder)) <= {"app.py", "__pycache__"}


def test_json_is_one_document_whatever_activities_print(cli):
    done = cli("run", "app", "noisy", "--id", "n", "--json")
    expected = {"id": "n", "workflow": "noisy", "status": "completed", "result": {"x": 1}}
    assert json.loads(done.stdout) == expected
    for text in ("from print", "from a child", "INFO [n] a log line"):
        assert done.stderr.count(text) == 1


def test_a_failure_is_a_json_document_too(cli):
    document = cli.json("run", "app", "fails", "boom", code=1)
    assert document["status"] == "failed"
    assert document["error"]["failure"]["message"] == "boom"
    assert cli.json("run", "--nonsense", code=2)["error"]["type"] == "UsageError"


def test_a_failure_has_no_traceback_and_cannot_steer_the_terminal(cli):
    stderr = cli("run", "app", "fails", "[/b]\x1b[2J\nnext", code=1).stderr
    assert stderr.splitlines()[-1].endswith(r"ValueError: [/b]\x1b[2J\nnext")
    assert "\x1b" not in stderr
    assert "Traceback" not in stderr


def test_after_a_kill_the_same_arguments_resume_the_instance(cli):
    process = holding(cli, "a")
    process.kill()
    process.wait()
    release(cli)
    done = cli("run", "app", "held", "name=a", "then_wait=no")
    assert done.stdout == "done a\n"
    assert "Resuming" in done.stderr
    assert notes(cli) == ["a"]
    cli("run", "app", "held", "a")
    assert notes(cli) == ["a", "a"], "a finished instance is not resumed"


def test_an_id_is_run_once_and_only_with_its_own_arguments(cli):
    release(cli)
    for _ in range(2):
        assert cli("run", "app", "held", "a", "--id", "x").stdout == "done a\n"
    cli("run", "app", "held", "b", "--id", "x", code=4)
    assert notes(cli) == ["a"]


def test_a_busy_store_is_read_and_run_through_its_engine(cli):
    process = holding(cli, "a", "--id", "x")
    assert cli.json("show", "x")["waiting_on"][0]["name"] == "hold"
    assert f"process {process.pid}" in cli("serve", "app", code=5).stderr
    assert cli("run", "app", "echo", "a").stdout == "a 0\n"


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_a_signal_lets_running_activities_finish(cli, number, code):
    process = holding(cli, "a", "yes", "--id", "x", "--json")
    read_until(process.stderr, "Started")
    process.send_signal(number)
    read_until(process.stderr, "Stopping")
    release(cli)
    read_until(process.stderr, "Run the same command again to resume 'x'")
    assert json.loads(cli.finish(process, code).stdout)["status"] == "running"
    assert cli.json("show", "x")["calls_done"] == 2


def test_an_instance_that_ends_during_the_grace_is_not_offered_for_resuming(cli):
    process = holding(cli, "a")
    read_until(process.stderr, "Started")
    process.terminate()
    read_until(process.stderr, "Stopping")
    release(cli)
    assert "ended first (completed)" in read_until(process.stderr, "Stopped")


def test_a_second_ctrl_c_stops_at_once(cli):
    process = holding(cli, "a")
    read_until(process.stderr, "Started")
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, "Stopping")
    process.send_signal(signal.SIGINT)
    read_until(process.stderr, "Stopped at once")
    cli.finish(process, 130)


def test_it_says_what_it_waits_for_and_changed_code_blocks(cli):
    process = cli.start("run", "app", "waits")
    assert "signal '[/red]approved' at app.py:" in read_until(process.stderr, "Waiting for")
    process.terminate()
    assert "calls done" not in cli.finish(process, 143).stderr
    cli.write("changed.py", (cli.folder / "app.py").read_text().replace("[/bold]", "other"))
    assert cli.json("run", "changed", "waits", code=7)["status"] == "blocked"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("waits", b"1 calls done, waiting for signal '[/red]approved'"),
        ("staged", b"staged: [/b]3 of 7, waiting for a condition"),
    ],
)
def test_a_terminal_shows_progress(cli, monkeypatch, name, line):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ours, theirs = pty.openpty()
    with open(ours, "rb", buffering=0) as terminal:
        process = cli.start("run", "app", name, stderr=theirs)
        os.close(theirs)
        screen = b""
        while line not in screen:
            screen += terminal.read(4096)
        process.terminate()
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while chunk := terminal.read(4096):
                screen += chunk
    assert cli.finish(process, 143).stdout == ""
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l"), "the cursor is back"


@pytest.mark.parametrize("with_id", [[], ["--id", "it"]])
def test_it_resumes_once_a_check_of_its_arguments_has_lapsed(cli, with_id):
    cli.write(
        "exports.py",
        """
        from pydantic import BaseModel, NewPath
        from durable_actors import workflow

        class Job(BaseModel):
            out: NewPath

        @workflow
        async def export(ctx, job: Job, log: NewPath) -> str:
            return f"{job.out} {log}"
        """,
    )
    words = ["exports", "export", '{"out": "a"}']
    cli("run", "app", "echo", "a")  # which creates the store
    cli("start", *words, "b", "--id", "it")
    for name in "abc":
        (cli.folder / name).touch()
    assert "path_exists" in cli("run", *words, "c", *with_id, code=2).stderr
    assert cli("run", *words, "b", *with_id).stdout == "a b\n"
