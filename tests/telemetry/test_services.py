import json
import os
import socket

import pytest

from durable_actors import Client, workflow
from tests.command import read_until
from tests.telemetry.scraping import get, samples
from tests.waiting import until

pytestmark = pytest.mark.slow

APP = """
    import logging, os, time
    from contextlib import contextmanager
    from durable_actors import Interceptor, activity, workflow

    logging.basicConfig()

    class Hooks(Interceptor):
        @contextmanager
        def activity(self, attempt):
            logging.getLogger("mine").info("two\\nlines", extra={"odd": float("nan")})
            yield

        def committed(self, seconds):
            while os.path.exists("hang"):
                time.sleep(0.005)

    settings = {"interceptors": [Hooks()]}

    @activity
    def step() -> None: ...

    @workflow
    async def job(ctx):
        await step()
"""
job = workflow.named("job")


@pytest.fixture
def systemd(cli, tmp_path_factory):
    cli.write("app.py", APP)
    path = str(tmp_path_factory.mktemp("sd") / "n")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(path)
        listener.settimeout(30)
        yield listener


def start(cli, systemd, *words):
    env = os.environ | {"NOTIFY_SOCKET": systemd.getsockname(), "WATCHDOG_USEC": "400000"}
    process = cli.start(*words, "--http", "0", env=env)
    url = read_until(process.stderr, "Health and metrics")
    return process, (json.loads(url)["message"] if "json" in words else url).split()[-1]


def hear(systemd, text):
    while text not in (message := systemd.recv(4096).decode()):
        pass
    return message


def test_the_watchdog_is_fed_only_while_the_loop_answers(cli, systemd):
    server, url = start(cli, systemd, "serve", "app")
    assert url.startswith("http://127.0.0.1:")
    assert "Serving" in hear(systemd, "READY=1")
    hear(systemd, "WATCHDOG=1")
    assert [get(url, path)[0] for path in ("/live", "/ready", "/other")] == [200, 200, 404]
    with Client(cli.folder / "state") as client:
        client.start(job()).result()
        assert samples(get(url, "/metrics")[1])["instances completed"] == 1
        (cli.folder / "hang").touch()
        cli.start("run", "app", "job")
        assert "WATCHDOG" not in hear(systemd, "does not answer")
        assert get(url, "/live")[0] == 503
        (cli.folder / "hang").unlink()
    hear(systemd, "WATCHDOG=1")
    server.terminate()
    hear(systemd, "STOPPING=1")
    cli.finish(server, 0)


def test_a_standby_says_that_it_waits(cli, systemd, open_engine):
    first = open_engine()
    _, url = start(cli, systemd, "serve", "app", "--standby")
    assert "Standing by" in hear(systemd, "READY=1")
    assert (get(url, "/live")[0], get(url, "/ready")[0]) == (200, 503)
    first.close()
    hear(systemd, "STATUS=Serving")
    assert get(url, "/ready")[0] == 200


@pytest.mark.parametrize("processes", [[], ["--processes", "2"]], ids=["alone", "supervised"])
def test_a_worker_shows_its_health_metrics_and_json_log(cli, systemd, processes):
    worker, url = start(cli, systemd, "worker", "app", "--log-format", "json", *processes)
    hear(systemd, "READY=1")
    assert (get(url, "/live")[0], get(url, "/ready")[0]) == (200, 503)
    cli.serve("app", "--threads", "0")
    hear(systemd, "2 of 2" if processes else "STATUS=Working")
    until(lambda: get(url, "/ready")[0] == 200)
    with Client(cli.folder / "state") as client:
        client.start(job(), id="j").result()
    found = samples(get(url, "/metrics")[1])
    assert sum(n for key, n in found.items() if key.startswith("attempts_total step")) == 1
    worker.terminate()
    hear(systemd, "STOPPING=1")
    lines = [json.loads(line) for line in worker.stderr]
    [line] = [line for line in lines if line["logger"] == "mine"]
    assert (line["instance_id"], line["activity"], line["attempt"]) == ("j", "step", 1)
    assert (line["message"], line["odd"]) == ("two\nlines", "nan")
    assert worker.wait() == 0


def test_a_bad_or_busy_port_is_one_line_and_creates_no_store(cli):
    assert "neither a port" in cli("serve", "app", "--http", "99999", code=2).stderr
    with socket.create_server(("127.0.0.1", 0)) as busy:
        refused = cli("serve", "app", "--http", str(busy.getsockname()[1]), code=4)
    assert refused.stderr.count("\n") == 1
    assert not (cli.folder / "state").exists()
