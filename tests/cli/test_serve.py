import json
import os
import resource
import signal
import stat

import pytest

from durable_actors.hosts.offline import Offline
from tests.command import read_until
from tests.waiting import until

pytestmark = pytest.mark.slow


def test_sigterm_lets_activities_finish_and_exits_0(cli):
    server, _ = cli.serve("app")
    run = cli.start("run", "app", "held", "a", "--id", "a")
    read_until(run.stderr, "Started")
    until((cli.folder / "holding").exists)
    run.terminate()
    assert "left to the running engine" in cli.finish(run, 143).stderr
    server.terminate()
    read_until(server.stderr, "Stopping")
    (cli.folder / "released").touch()
    cli.finish(server, 0)
    assert cli.json("show", "a")["result"] == "done a"


def test_a_ctrl_c_that_a_launcher_repeats_keeps_the_grace(cli):
    cli.write(
        "launched.py",
        """
        import signal
        from app import held, hold, note
        from durable_actors import Engine
        from durable_actors.cli.processes import interrupts

        interrupts.expect_echo()
        close = Engine.close
        Engine.close = lambda *args: (signal.raise_signal(signal.SIGINT), close(*args))
        """,
    )
    server, _ = cli.serve("launched")
    cli("start", "app", "held", "a", "--id", "a")
    until((cli.folder / "holding").exists)
    server.send_signal(signal.SIGINT)
    read_until(server.stderr, "Stopping")
    (cli.folder / "released").touch()
    cli.finish(server, 0)
    assert cli.json("show", "a")["result"] == "done a"


def test_a_standby_takes_over_and_run_rides_it_out(cli):
    first, _ = cli.serve("app")
    cli("serve", "app", code=5)
    standby = cli.start("serve", "app", "--standby")
    read_until(standby.stderr, "Standing by")
    run = cli.start("run", "app", "held", "a")
    until((cli.folder / "holding").exists)
    first.kill()
    read_until(standby.stderr, "Ready")
    (cli.folder / "released").touch()
    assert cli.finish(run, 0).stdout == "done a\n"


def test_serve_outwaits_a_command_that_has_the_store(cli):
    cli("run", "app", "echo", "a")
    cli.write(
        "watched.py",
        """
        import os, sys
        sys.addaudithook(lambda event, _: event == "fcntl.flock" and os.write(2, b"locking\\n"))
        """,
    )
    with Offline(cli.folder / "state"):
        server = cli.start("serve", "watched")
        for _ in range(3):
            read_until(server.stderr, "locking")
    read_until(server.stderr, "Ready")


def test_with_json_logs_the_last_error_is_json_too(cli):
    cli.write("broken.py", "1 / 0")
    line = json.loads(cli("serve", "broken", "--log-format", "json", code=9).stderr)
    assert line["level"] == "ERROR"
    assert "broken.py" in line["exception"]
    mistake = cli("worker", "app", "--threads", "x", "--log-format", "json", code=2)
    assert "--threads" in json.loads(mistake.stderr)["message"]


def test_run_opens_the_store_when_its_engine_has_gone(cli):
    server, _ = cli.serve("app", "--grace", "0")
    run = cli.start("run", "app", "held", "a")
    until((cli.folder / "holding").exists)
    server.terminate()
    cli.finish(server, 0)
    (cli.folder / "released").touch()
    assert cli.finish(run, 0).stdout == "done a\n"
    assert (cli.folder / "notes").read_text() == "a\n"


def test_an_engine_that_dies_is_an_error(cli):
    cli.write(
        "doomed.py",
        """
        from durable_actors.runtime.loop.loop import Loop
        Loop.act = lambda *args: 1 / 0
        """,
    )
    stderr = cli("serve", "doomed", code=6).stderr
    assert "Error: the engine has stopped: ZeroDivisionError" in stderr


@pytest.mark.slow
def test_reading_does_without_a_frozen_or_killed_engine(cli):
    server, _ = cli.serve("app")
    cli("run", "app", "echo", "a", "--id", "a")
    server.send_signal(signal.SIGSTOP)
    assert cli.json("show", "a")["result"] == "a 0"
    server.kill()
    server.wait()
    assert cli.json("show", "a")["result"] == "a 0"
    assert "no engine answers" in cli("workers", code=6).stderr


@pytest.mark.slow
def test_a_command_outwaits_a_stuck_step(cli):
    (cli.folder / "stuck.py").write_text(
        "import pathlib, time, durable_actors\n"
        "@durable_actors.workflow\n"
        "def nap(ctx): pathlib.Path('napping').touch(); time.sleep(8)\n"
    )
    cli.serve("stuck")
    starting = cli.start("start", "stuck", "nap", "--id", "a")
    until((cli.folder / "napping").exists)
    assert cli.json("status")["is_running"]
    starting.wait()


def test_keys_give_their_roles_over_tcp_until_revoked(cli):
    _, address = cli.serve("app", "--listen", "tcp://127.0.0.1:0", "--threads", "0")

    def key(role):
        cli("key", "add", role, "--role", role.upper(), "--out", role)
        return "--address", address, "--key-file", role

    operator, reader, worker = key("operator"), key("reader"), key("worker")
    assert stat.S_IMODE((cli.folder / "worker").stat().st_mode) == 0o600
    first = cli.start("run", "app", "noisy", *operator)
    read_until(first.stderr, "Started")
    again = cli.start("run", "app", "noisy", *operator)
    read_until(again.stderr, "Resuming")
    supervisor = cli.start("worker", "app", "--processes", "1", *worker)
    assert json.loads(cli.finish(again, 0).stdout) == {"x": 1}
    assert [info["status"] for info in cli.json("list", *reader)] == ["completed"]
    assert "'reader' may not" in cli("run", "app", "echo", "a", *reader, code=4).stderr
    cli("key", "revoke", "worker")
    assert "revoked" in cli.finish(supervisor, 4).stderr.splitlines()[-1]
    assert [key["name"] for key in cli.json("key", "list")] == ["operator", "reader"]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("key add a --role worker --out a.key", 4),
        ("key list", 4),
        ("key revoke a --store .", 4),
        ("serve app --listen nowhere", 2),
        ("serve app --grace soon", 2),
        ("list --address tcp://127.0.0.1:1", 2),
        ("workers --wait", 2),
    ],
)
def test_a_refused_command_creates_nothing(cli, words, code):
    cli(*words.split(), code=code)
    assert set(os.listdir(cli.folder)) <= {"app.py", "__pycache__"}


def test_serve_raises_its_limit_on_descriptors(cli):
    def lower():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 512))

    server = cli.start("serve", "app", preexec_fn=lower)
    read_until(server.stderr, "Ready")
    assert resource.prlimit(server.pid, resource.RLIMIT_NOFILE) == (512, 512)
