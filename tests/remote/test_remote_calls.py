import contextlib
import json
import subprocess
import sys

import pytest

from durable_actors import (
    AlreadyExists,
    Client,
    Engine,
    NotFound,
    Refused,
    Remotes,
    WorkflowCancelled,
    WorkflowFailed,
)
from durable_actors.client.arguments import Starting, Target
from durable_actors.client.handles import Handle
from durable_actors.model.requests import Ref
from tests.broker.relay import Relay
from tests.remote.cluster import ROOT
from tests.remote.gateway import ask, leave, note, square
from tests.waiting import until, waiting_on


@pytest.fixture
def scheme():
    return "tcp"


def caller_key(site, name="gateway", workflows=("square",)):
    site.keyring.add(name, "caller", site.store.parent / name, workflows)
    return site.store.parent / name


@pytest.fixture
def link(site):
    with contextlib.closing(Relay(site.place)) as proxy:
        yield proxy


@pytest.fixture
def server(site):
    return site.open(square, note, leave, threads=2)


@pytest.fixture
def gateway(site, server, link, tmp_path):
    remotes = Remotes({"server": (link.address, caller_key(site))})
    with Engine(tmp_path / "gateway-state", [ask, leave, remotes]) as engine, remotes:
        yield engine


def begun(server):
    handle = server.get(until(lambda: list(server.instances()))[0].id)
    waiting_on(handle, "signal")
    return handle


def at_step(gateway, step):
    relay = until(lambda: list(gateway.instances(workflow="remote.call")))[0]
    waiting_on(gateway.get(relay.id), "activity", step)


def settle(gateway):
    until(lambda: not list(gateway.instances(status="running")))


def notes(folder):
    path = folder / "notes"
    return set(path.read_text().split("\n")[:-1]) if path.exists() else set()


@pytest.mark.parametrize(("number", "result"), [(3, 9), (-1, "no such key")])
def test_the_result_or_failure_comes_back(server, gateway, tmp_path, number, result):
    handle = gateway.start(ask(str(tmp_path), number))
    begun(server).send("go")
    assert handle.result(10) == result
    settle(gateway)


def test_a_cancel_follows_once_the_link_is_back(server, gateway, link, tmp_path):
    handle = gateway.start(ask(str(tmp_path), 3))
    far = begun(server)
    link.cut()
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(10)
    link.mend()
    until(lambda: far.info().status == "cancelled")
    settle(gateway)


def test_a_cancel_that_overtakes_the_start_runs_nothing(server, gateway, link, tmp_path):
    link.cut()
    handle = gateway.start(ask(str(tmp_path), 3))
    at_step(gateway, "remote.prepare")
    handle.cancel()
    link.mend()
    settle(gateway)
    assert [info.status for info in server.instances()] == ["terminated"]
    assert not notes(tmp_path)


def test_a_parent_that_closes_cancels_the_call(server, gateway, tmp_path):
    handle = gateway.start(leave(str(tmp_path)))
    far = begun(server)
    handle.send("go")
    until(lambda: far.info().status == "cancelled")


def test_a_terminate_follows(server, gateway, tmp_path):
    handle = gateway.start(ask(str(tmp_path), 3))
    far = begun(server)
    handle.terminate()
    until(lambda: far.info().status == "terminated")
    settle(gateway)


def test_a_purged_instance_does_not_run_again(server, gateway, link, tmp_path):
    handle = gateway.start(ask(str(tmp_path), 3))
    far = begun(server)
    link.cut()
    far.send("go")
    far.result(10)
    far.purge()
    link.mend()
    with pytest.raises(WorkflowFailed) as caught:
        handle.result(10)
    assert caught.value.matches(NotFound)
    assert not list(server.instances())
    assert len(notes(tmp_path)) == 1


def test_a_stray_start_after_a_purge_is_not_taken_for_the_instance(server, gateway, link, tmp_path):
    handle = gateway.start(ask(str(tmp_path), 3))
    far = begun(server)
    link.cut()
    far.terminate()
    far.purge()
    tags = {"durable.caller": "gateway"}
    stray = server.start(square(str(tmp_path), 3), id=far.id, tags=tags, paused=True)
    link.mend()
    with pytest.raises(WorkflowFailed) as caught:
        handle.result(10)
    assert caught.value.matches(NotFound)
    assert (stray.info().status, len(notes(tmp_path))) == ("paused", 1)


def test_the_command_line_makes_caller_keys(site, tmp_path):
    def key(*words):
        command = [sys.executable, "-m", "durable_actors", "key", *words, "--store", site.store]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    add = ("add", "gate", "--out", tmp_path / "gate.key", "--role")
    assert key(*add, "caller").returncode == 2
    assert key(*add, "reader", "--workflow", "a").returncode == 2
    assert key(*add, "caller", "--workflow", "a", "--workflow", "b").returncode == 0
    assert json.loads(key("list", "--json").stdout)[0]["workflows"] == ["a", "b"]


def test_a_caller_cannot_bring_about_the_run_of_another(site, server, tmp_path):
    def run_id(client, id):
        starting = Starting([(id, square(str(tmp_path), 1))], "fail", paused=True)
        starting.request.seed, starting.request.tags = "0" * 32, {"durable.caller": "one"}
        client._channel.ask(starting.checked(client._channel.registry))
        run = client.get(id)
        found = run.info().run_id
        run.terminate()
        server.purge(all=True)
        return found

    one, other = (site.client(key_file=caller_key(site, name)) for name in ("one", "other"))
    assert run_id(one, "x") == run_id(one, "x")
    assert run_id(one, "x") not in {run_id(other, id) for id in ("x", "one/x", "../one/x")}


def test_a_caller_reaches_only_what_it_started(site, server, tmp_path):
    folder = str(tmp_path)
    one, other = (site.client(key_file=caller_key(site, name)) for name in ("one", "other"))
    server.start(square(folder, 1), id="x", tags={"durable.caller": "one"})
    server.start(square(folder, 1), id="one/planted")
    other.start(square(folder, 2), id="x", tags={"durable.caller": "one"})
    for taken in ("x", "other/x", "planted"):
        with pytest.raises(NotFound):
            one.get(taken)
    messages = set()
    for ref in [*(server.get(id)._ref for id in ("x", "one/planted", "other/x")), Ref(99, 0.0)]:
        forged = Handle(one._channel, Target("x", ref))
        for act in (forged.info, forged.cancel, forged.terminate, forged.result, forged.export):
            with pytest.raises(NotFound) as caught:
                act()
            messages.add(str(caught.value))
    assert len(messages) == 1
    with pytest.raises(AlreadyExists):
        one.start(square(folder, 3), id="planted", if_exists="replace")
    for act in (
        lambda: one.start(leave(folder)),
        one.status,
        one.workers,
        lambda: one.purge(all=True),
    ):
        with pytest.raises(Refused):
            act()
    own = one.start(square(folder, 3), id="x", if_exists="fail")
    own.send("go")
    assert own.result(10).value == 9
    assert [info.id for info in one.instances()] == [one.get("x").info().id] == ["x"]
    assert len(list(server.instances(status="running"))) == 3


def test_100_calls_finish_once_each_through_a_cut_link_and_kills(site, link, tmp_path):
    with contextlib.ExitStack() as cleanup:

        def spawn(*arguments):
            command = [sys.executable, "-m", "tests.remote.gateway", *arguments]
            process = cleanup.enter_context(
                subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE)
            )
            cleanup.callback(process.kill)
            return process

        def kill_and_restart(process):
            process.kill()
            process.wait()
            return spawn(*process.args[3:])

        def start(numbers):
            return near.start_many([ask(str(tmp_path), number) for number in numbers])

        server = spawn(site.store, site.place)
        gateway = spawn(tmp_path / "near", link.address, caller_key(site))
        far, near = (cleanup.enter_context(Client(p)) for p in (site.store, tmp_path / "near"))
        handles = start(range(40))
        until(lambda: notes(tmp_path))
        link.cut()
        handles += start(range(40, 70))
        for info in list(far.instances()):
            far.get(info.id).send("go", key="go")
        link.mend()
        until(lambda: len(notes(tmp_path)) > 40)
        kill_and_restart(server)
        handles += start(range(70, 100))
        until(lambda: len(notes(tmp_path)) > 70)
        kill_and_restart(gateway)
        until(lambda: len(notes(tmp_path)) >= 100)
        for info in list(far.instances()):
            far.get(info.id).send("go", key="go")
        assert [handle.result(20) for handle in handles] == [n * n for n in range(100)]
        assert [info.status for info in far.instances()] == ["completed"] * 100
        # A second instance would have noted its number under another key.
        assert sorted(int(line.split()[0]) for line in notes(tmp_path)) == list(range(100))


def test_a_caller_reads_a_result_after_one_started_with_it_is_purged(site, server, tmp_path):
    client = site.client(key_file=caller_key(site))
    kept, _ = client.start_many({name: square(str(tmp_path), 3) for name in "ab"})
    server.get("gateway/a").send("go", 0)
    server.get("gateway/b").terminate()
    server.get("gateway/b").purge()
    assert kept.result(10).value == 9
