"""A call runs only where its queue is served, and a call that waits for that reason says so."""

import contextlib

import pytest

from durable_actors import BadValue, Engine, Worker, activity, workflow
from durable_actors.testing import VirtualEngine
from tests.command import Shell
from tests.waiting import until, waiting_on

CURE = "queues=['default', 'lab'] or --queue default --queue lab"

APP = """
    from durable_actors import activity, workflow

    @activity(queue="Ann's lab")
    def flash() -> str:
        return "flashed"

    @workflow
    async def rollout(ctx) -> str:
        return await flash()
"""


class Host:
    def __init__(self, name):
        self.name = name

    @activity(queue="lab")
    def flash(self) -> str:
        return self.name

    @activity
    def plan(self) -> str:
        return self.name


@workflow
async def calls(ctx, name, times=1, options=None):
    call = getattr(Host, name)
    return set(await ctx.gather(*(ctx.call(call(), **options or {}) for _ in range(times))))


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Shell(tmp_path)) as shell:
        shell.write("app.py", APP)
        yield shell


def test_a_queue_is_left_to_the_workers_that_were_given_it(open_engine, store):
    engine = open_engine(calls, Host("engine"))
    with Worker(store, [Host("plain")]), Worker(store, [Host("lab")], queues="lab"):
        until(lambda: sum(bool(each.activities) for each in engine.workers()) == 3)
        assert engine.start(calls("flash", 60)).result(20) == {"lab"}
        assert engine.start(calls("plan", 60)).result(20) <= {"engine", "plain"}


@pytest.mark.parametrize("queues", ["*", ["*"], ("gpu", "*"), "lab", iter(["default", "lab"])])
def test_a_waiting_call_says_what_to_pass_and_then_runs(open_engine, caplog, queues):
    handle = open_engine(calls, Host("engine")).start(calls("flash", 3), id="it")
    assert CURE in waiting_on(handle, "activity").detail
    opening, waiting = caplog.messages
    assert "leaves the queue 'lab'" in opening and CURE in opening
    assert "activity 'Host.flash'" in waiting and CURE in waiting
    engine = open_engine(calls, Host("engine"), queues=queues)
    assert engine.get("it").result(20) == {"engine"}
    assert not any("queue 'lab'" in message for message in caplog.messages[2:])


def test_the_default_queue_can_be_the_one_that_is_missing(open_engine, caplog):
    handle = open_engine(calls, Host("engine"), queues=["lab"]).start(calls("plan"))
    assert "--queue default" in waiting_on(handle, "activity").detail
    opening, waiting = caplog.messages
    assert "queues=['lab', 'default']" in opening and "--queue default" in waiting


def test_a_queue_that_only_a_call_names_is_not_served_either(open_engine):
    handle = open_engine(calls, Host("engine")).start(calls("plan", 1, {"queue": "lab"}))
    assert CURE in waiting_on(handle, "activity").detail


def test_an_engine_without_a_worker_logs_no_queue(open_engine, caplog):
    open_engine(calls, Host("engine"), threads=0)
    assert caplog.messages == []


@pytest.mark.parametrize("queues", [[], "", 5, b"lab", [None], ["a\n"]])
@pytest.mark.parametrize("make", [Engine, Worker])
def test_bad_queues_are_refused(store, make, queues):
    with pytest.raises(BadValue, match="queue"):
        make(store, [Host("any")], queues=queues)
    assert not store.exists()


@pytest.mark.parametrize("settings", [{}, {"queues": "gpu"}])
def test_a_virtual_engine_serves_every_queue(caplog, settings):
    with VirtualEngine([calls, Host("test")], **settings) as engine:
        assert engine.start(calls("flash")).result() == {"test"}
    assert caplog.messages == []


def test_run_serves_every_queue(cli):
    assert "flashed" in cli("run", "app", "rollout").stdout


def test_serve_and_worker_serve_only_what_they_are_given(cli):
    engine, _ = cli.serve("app")
    cli.start("worker", "app")
    cli("start", "app", "rollout", "--id", "it")
    until(lambda: [each["queues"] for each in cli.json("workers")] == [["default"]] * 2)
    assert """worker APP --queue 'Ann'"'"'s lab'""" in cli("show", "it").stdout
    engine.terminate()
    cli.finish(engine, 0)
    cli.serve("app", "--queue", "*")
    assert "flashed" in cli("result", "it").stdout
