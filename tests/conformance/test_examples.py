import gzip
import threading

import pytest

from durable_actors import WorkflowCancelled, workflow
from examples import archive
from examples.rollout import Fleet, approved, install, rollout
from examples.telemetry import Reading, Uplink, reading, telemetry
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

DEVICES = ["a", "b", "c"]

SHARED = """
    import os, pathlib, time
    from durable_actors import activity, workflow

    @activity
    def meet():
        # Neither call can end until a second process has taken the other.
        pathlib.Path(f"{os.getpid()}.here").touch()
        while len(list(pathlib.Path().glob("*.here"))) < 2:
            time.sleep(0.01)
        return os.getpid()

    @workflow
    async def both(ctx):
        return await ctx.gather(meet(), meet())
"""


def test_the_archive_example_runs_from_the_command_line(host, shell):
    (shell.folder / "source/deep").mkdir(parents=True)
    names = ["a", "b", "deep/c"]
    for name in names:
        (shell.folder / "source" / name).write_text(name)
    answer = shell.json("run", archive.__file__, "archive", "source", "out", *host.options)
    assert (answer["status"], answer["result"]["files"]) == ("completed", 3)
    for name in names:
        packed = (shell.folder / f"out/files/{name}.gz").read_bytes()
        assert gzip.decompress(packed).decode() == name


def test_the_rollout_example_upgrades_the_rest_once_approved(host):
    fleet = Fleet(DEVICES, "1.0")
    handle = host.start(rollout(DEVICES, "2.0"), install, fleet)
    until(lambda: handle.info().progress == "1 of 3 devices")
    assert list(fleet.running.values()) == ["2.0", "1.0", "1.0"]
    handle.send(approved, "ops")
    assert handle.result(PATIENCE) == "ops"
    assert set(fleet.running.values()) == {"2.0"}
    assert (handle.info().progress, handle.info().tags) == ("3 of 3 devices", {"firmware": "2.0"})


def test_the_rollout_example_rolls_back_when_cancelled(host):
    fleet = Fleet(DEVICES, "1.0")
    handle = host.start(rollout(DEVICES, "2.0"), install, fleet)
    until(lambda: handle.info().progress == "1 of 3 devices")
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    assert set(fleet.running.values()) == {"1.0"}
    assert fleet.boots == {"a": 2, "b": 0, "c": 0}


def test_the_telemetry_example_uploads_every_reading_across_runs(host):
    uploaded = []
    handle = host.start(telemetry(readings_per_run=20), Uplink(uploaded.extend))
    readings = [Reading("boiler", float(time), 60.0) for time in range(60)]
    for run, start in enumerate(range(0, 60, 20), 1):
        for each in readings[start : start + 20]:
            handle.send(reading, each)
        until(lambda run=run: handle.info().run > run)
    until(lambda: len(uploaded) >= 60)
    assert uploaded == readings


def test_the_telemetry_example_makes_an_upload_that_outlasts_its_run_once(host):
    uploaded, released = [], threading.Event()

    def send(batch):
        uploaded.extend(batch)
        released.wait(PATIENCE)

    handle = host.start(telemetry(readings_per_run=20), Uplink(send))
    readings = [Reading("boiler", float(time), 60.0) for time in range(40)]
    for each in readings[:20]:
        handle.send(reading, each)
    until(lambda: uploaded)
    for each in readings[20:]:
        handle.send(reading, each)
    until(lambda: handle.info().run > 2)
    released.set()
    until(lambda: len(uploaded) >= 40)
    assert uploaded == readings


def test_two_worker_processes_share_the_work(host, shell):
    shell.write("app.py", SHARED)
    shell.serve("app.py", "--threads", "0", *host.options)
    workers = [shell.start("worker", "app.py", "--threads", "1", *host.options) for _ in range(2)]
    with host.client() as client:
        pids = client.start(workflow.named("both")()).result(PATIENCE)
    assert sorted(pids) == sorted(worker.pid for worker in workers)
