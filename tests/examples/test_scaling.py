import contextlib
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.command import Shell
from tests.waiting import until

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        yield shell


@pytest.fixture
def web(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "web:app"]
        command += ["--workers", "2", "--fd", str(listener.fileno()), "--log-level", "warning"]
        with (
            subprocess.Popen(command, cwd=tmp_path, pass_fds=[listener.fileno()]) as server,
            contextlib.ExitStack() as stack,
        ):
            stack.callback(server.terminate)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            # A new connection for each request, so that any process may take it.
            headers = {"Connection": "close"}
            yield stack.enter_context(
                httpx.Client(base_url=url, headers=headers, timeout=30, trust_env=False)
            )


def test_worker_processes_count_the_primes(cli):
    cli.start("worker", EXAMPLES / "primes.py", "--processes", "2", "--threads", "1")
    assert cli("run", EXAMPLES / "primes.py", "count_primes", "100000", "7000").stdout == "9592\n"


def test_web_processes_share_one_engine_across_its_restart(cli, web):
    engine, _ = cli.serve(EXAMPLES / "expenses.py")
    taxi = {"person": "Ada", "cents": 1800}
    processes = set()

    def both_have_answered():
        processes.add(web.put("/expenses/taxi", json=taxi).json()["process"])
        return len(processes) == 2

    until(both_have_answered)
    assert web.put("/expenses/taxi", json=taxi | {"cents": 1}).status_code == 409
    assert web.get("/expenses/train").status_code == 404
    assert web.get("/expenses/taxi").json() == {"status": "running", "outcome": None}
    engine.kill()
    engine.wait()
    cli.serve(EXAMPLES / "expenses.py")
    assert web.put("/expenses/taxi/decision", json={"approved": True}).status_code == 204
    assert web.get("/expenses/taxi?wait=20").json() == {"status": "completed", "outcome": "paid"}
