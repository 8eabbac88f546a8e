import os
import signal

import psutil
import pytest

from durable_actors import Client, workflow
from durable_actors.cli.processes.supervisor import next_delay
from tests.command import read_until
from tests.waiting import until


@pytest.fixture
def client(cli):
    cli.serve("app", "--threads", "0")
    with Client(cli.folder / "state") as client:
        yield client


def children_of(supervisor, client, count):
    until(lambda: len(client.workers()) == count)
    return psutil.Process(supervisor.pid).children()


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_worker_waits_for_its_engine_and_creates_no_store(cli):
    worker = cli.start("worker", "app", "--queue", "default", "--build", "v1")
    assert str(cli.folder / "state") in read_until(worker.stderr, "waiting")
    assert not (cli.folder / "state").exists()
    cli.serve("app", "--threads", "0")
    cli("run", "app", "noisy")
    [listed] = cli.json("workers")
    assert (listed["build"], listed["queues"]) == ("v1", ["default"])
    assert f"-{worker.pid}-" in listed["id"]
    assert listed["id"] in cli("workers", "--drain", listed["id"]).stdout
    cli.finish(worker, 0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_group_is_one_clean_drain(cli, client, number):
    supervisor = cli.start("worker", "app", "--processes", "2", process_group=0)
    children = children_of(supervisor, client, 2)
    handle = client.start(workflow.named("held")("a"))
    until((cli.folder / "holding").exists)
    os.killpg(supervisor.pid, number)
    read_until(supervisor.stderr, "Stopping")
    (cli.folder / "released").touch()
    assert "Traceback" not in cli.finish(supervisor, 0).stderr
    assert handle.result(20) == "done a"
    assert all(map(has_ended, children))


def test_the_dead_are_replaced_and_the_drained_are_not(cli, client):
    supervisor = cli.start("worker", "app", "--processes", "2", "--build", "v1")
    victim, _ = children_of(supervisor, client, 2)
    before = {worker.id for worker in client.workers()}
    victim.kill()
    read_until(supervisor.stderr, f"{victim.pid} was killed")
    until(lambda: {worker.id for worker in client.workers()} - before)
    cli("workers", "--drain-build", "v1", "--wait")
    assert client.workers() == []
    cli.finish(supervisor, 0)


def test_an_exit_that_nobody_asked_for_is_a_death_whatever_its_code(cli):
    cli.write("quits.py", "import os; os._exit(0)")
    supervisor = cli.start("worker", "quits", "--processes", "1")
    read_until(supervisor.stderr, "another starts in 0.2 s")
    supervisor.terminate()
    cli.finish(supervisor, 0)


def test_the_back_off_is_bounded_and_resets_after_a_healthy_spell():
    assert next_delay(20, lived=1) == 30
    assert next_delay(30, lived=60) == next_delay(0, lived=1) == 0.1


def test_a_killed_supervisor_takes_even_a_stopped_child_with_it(cli, client):
    supervisor = cli.start("worker", "app", "--processes", "2")
    children = children_of(supervisor, client, 2)
    children[0].suspend()
    supervisor.kill()
    until(lambda: all(map(has_ended, children)))


def test_a_broken_app_ends_the_whole_with_one_message(cli):
    cli.write("broken.py", "1 / 0")
    done = cli("worker", "broken", "--processes", "2", code=9)
    assert done.stderr.count("could not be imported") == 1
    assert "broken.py" in done.stderr
