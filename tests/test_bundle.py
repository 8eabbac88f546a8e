"""A bundle on a machine that has nothing else."""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from durable_actors import Client
from durable_actors.cli.processes import bundled
from tests.command import Shell, read_until
from tests.waiting import until, waiting_on

EXAMPLE = Path(__file__).parents[1] / "examples/expenses.py"


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def launch(tmp_path):
    """Starts an executable with nothing in its environment but a place to unpack."""
    (tmp_path / "tmp").mkdir()
    processes = []

    def launch(*command, **variables):
        process = subprocess.Popen(
            command,
            cwd=tmp_path,
            env={"PATH": "", "TMPDIR": str(tmp_path / "tmp"), **variables},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        processes.append(process)
        return process

    yield launch
    for process in processes:
        with process:
            if process.poll() is None:
                os.killpg(process.pid, 9)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_and_see_all_end(process):
    family = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    try:
        until(lambda: all(map(has_ended, family)))
    finally:
        for member in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
    process.wait()


@pytest.mark.bundle
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "form", [[], ["--onedir", "--with", "prometheus", "--with", "ui"]], ids=["file", "dir"]
)
def test_a_bundle_is_killed_resumes_and_serves_a_copy_of_itself(cli, launch, tmp_path, form):
    built = cli.json("bundle", str(EXAMPLE), *form)
    program = built["executable"]
    assert form or built["bytes"] < 30e6
    assert os.listdir(tmp_path / "dist") == ["expenses"]

    first = launch(program, "run", "expense", "ada", "1200", "--id", "e1")
    read_until(first.stderr, "Started")
    kill_and_see_all_end(first)

    server = launch(program, "serve", "--threads", "0")
    read_until(server.stderr, "Ready")
    worker = launch(program, "worker", "--processes", "2", "--http", "0")
    with Client(tmp_path / "state") as client:
        until(lambda: len(client.workers()) == 2, timeout=60)
        waiting_on(client.get("e1"), "signal")
        client.get("e1").send("decision", True)
        assert client.get("e1").result(timeout=30) == "paid"
    read_until(worker.stderr, "paying 1200 cents to ada")
    assert len(os.listdir(tmp_path / "tmp")) == (0 if form else 2)

    kill_and_see_all_end(worker)
    os.killpg(server.pid, signal.SIGINT)  # as a terminal does
    assert server.wait() == 0
    shown, _ = launch(program, "show", "e1", "--json").communicate()
    assert json.loads(shown)["result"] == "paid"
    assert os.listdir(tmp_path / "tmp") == []

    if form:
        address = launch(program, "ui", "--port", "0").stdout.readline().strip()
        with httpx.Client(follow_redirects=True, trust_env=False, timeout=30) as browser:
            assert "e1" in browser.get(address).raise_for_status().text
            browser.get(httpx.URL(address).join("style.css")).raise_for_status()
    else:
        early = launch(program, "serve")
        until(psutil.Process(early.pid).children)
        kill_and_see_all_end(early)


LIBRARIES = """
    import json, multiprocessing, subprocess, sys
    from concurrent.futures import ProcessPoolExecutor
    from durable_actors import activity, workflow

    def look():
        import ssl

        with open("/proc/self/maps") as maps:
            has_ours = any(sys._MEIPASS in line for line in maps if "/libssl." in line)
        return has_ours, subprocess.getoutput("echo ${LD_LIBRARY_PATH-unset}")

    @activity
    def here() -> list:
        return [look()]

    @activity
    def elsewhere() -> list:
        seen = [look()]
        for method in ("fork", "spawn", "forkserver"):
            with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
                seen.append(pool.submit(look).result())
        again = [sys.executable, "run", "once", "--store", "other", "--json"]
        return seen + json.loads(subprocess.check_output(again))["result"]

    @workflow
    async def once(ctx):
        return await here()

    @workflow
    async def everywhere(ctx):
        return await elsewhere()
"""


@pytest.mark.bundle
@pytest.mark.timeout(600)
@pytest.mark.parametrize("form", [[], ["--onedir"]], ids=["file", "dir"])
def test_only_the_bundles_own_processes_get_its_libraries(cli, launch, form):
    cli.write("libs.py", LIBRARIES)
    program = cli.json("bundle", "libs.py", *form)["executable"]

    def result(name, **variables):
        answer, errors = launch(program, "run", name, "--json", **variables).communicate()
        assert "result" in json.loads(answer), errors
        return json.loads(answer)["result"]

    assert result("everywhere") == [[True, "unset"]] * 5
    read_until(launch(program, "serve", "--threads", "0").stderr, "Ready")
    launch(program, "worker", "--processes", "1", LD_LIBRARY_PATH="/opt/a:/opt/b")
    assert result("everywhere") == [[True, "/opt/a:/opt/b"]] * 5


@pytest.mark.bundle
def test_bad_input_builds_nothing(cli, tmp_path):
    assert "no file" in cli("bundle", "missing.py", code=9).stderr
    cli.write("json.py", EXAMPLE.read_text())
    assert "rename" in cli("bundle", "json.py", code=9).stderr
    cli.write("mine/notes", "")
    assert "not a bundle" in cli("bundle", str(EXAMPLE), "--out", "mine", code=4).stderr
    assert not (tmp_path / "dist").exists()


def test_only_the_folders_of_dead_bundles_are_swept(tmp_path):
    folders = {
        "_MEIdead": [bundled.MARK, "claimed"],
        "_MEIhalf": [bundled.MARK],
        "_MEIlive": [bundled.MARK, "claimed"],
        "_MEIother": ["claimed"],
        "_MEIunpacking": [bundled.MARK],
    }
    for name, files in folders.items():
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).touch()
    os.utime(tmp_path / "_MEIhalf", (0, 0))
    held = os.open(tmp_path / "_MEIlive", os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_SH)
    bundled.sweep(tmp_path)
    os.close(held)
    assert sorted(os.listdir(tmp_path)) == ["_MEIlive", "_MEIother", "_MEIunpacking"]
