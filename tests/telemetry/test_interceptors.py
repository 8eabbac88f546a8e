import asyncio
from contextlib import contextmanager, suppress
from functools import partial

import pytest

from durable_actors import (
    AsyncClient,
    AsyncEngine,
    BadValue,
    Client,
    Engine,
    Interceptor,
    StoreFull,
    Worker,
    WorkflowFailed,
)
from durable_actors.testing import VirtualEngine
from tests.telemetry.flows import (
    ACTIVITIES,
    CODE,
    child,
    continues,
    each_kind,
    fails,
    parent,
    tenant,
)
from tests.waiting import until, waiting_on


class Tenant(Interceptor):
    @contextmanager
    def client_call(self, call):
        call.headers["tenant"] = "acme"
        yield

    @contextmanager
    def activity(self, attempt):
        token = tenant.set(attempt.headers["tenant"])
        try:
            yield
        finally:
            tenant.reset(token)


class Notes(Interceptor):
    def __init__(self, label="", seen=None):
        self.label, self.seen = label, [] if seen is None else seen

    def note(self, text):
        self.seen.append(self.label + text)

    @contextmanager
    def around(self, name):
        self.note(f"in {name}")
        try:
            yield
        except Exception:
            self.note(f"error {name}")
            raise
        self.note(f"out {name}")

    def client_call(self, call):
        return self.around(f"{call.operation} {call.instance_id}")

    def activity(self, attempt):
        return self.around(attempt.activity)

    def run_opening(self, run):
        return partial(self.note, f"opened {run.workflow}")

    def run_closed(self, run):
        self.note(f"{run.ending} {run.workflow}")


@pytest.fixture(params=["engine", "virtual", "remote"])
def starter(request, store, open_engine):
    hooks = {"interceptors": [Tenant()]}
    if request.param == "engine":
        yield open_engine(*CODE, **hooks)
    elif request.param == "virtual":
        with VirtualEngine(CODE, **hooks) as engine:
            yield engine
    else:
        open_engine(*CODE, threads=0)
        with Worker(store, ACTIVITIES, **hooks), Client(store, **hooks) as client:
            yield client


def test_headers_reach_every_kind_of_activity_children_and_later_runs(starter):
    assert starter.start(each_kind()).result() == ["acme"] * 3
    assert starter.start(continues(True)).result() == "acme"
    with pytest.raises(WorkflowFailed, match="acme") as failed:
        starter.start(fails()).result()
    assert failed.value.attempts == 2


def test_async_engines_and_clients_are_intercepted(store):
    async def main():
        hooks = {"interceptors": [Tenant()]}
        async with (
            AsyncEngine(store, CODE, **hooks) as engine,
            AsyncClient(store, **hooks) as client,
        ):
            for each in (engine, client):
                assert await (await each.start(each_kind())).result() == ["acme"] * 3

    asyncio.run(main())


def test_the_first_is_outermost():
    seen = []
    with VirtualEngine(CODE, interceptors=[Notes("a ", seen), Notes("b ", seen)]) as engine:
        engine.start(child(), id="c").result()
    for name in ("start c", "plain"):
        expected = [f"a in {name}", f"b in {name}", f"b out {name}", f"a out {name}"]
        assert [line for line in seen if line.endswith(name)] == expected
    runs = ["a opened child", "b opened child", "b completed child", "a completed child"]
    assert [line for line in seen if line.endswith("child")] == runs


def test_replay_repeats_nothing(open_engine):
    notes = Notes()
    waiting_on(open_engine(*CODE, interceptors=[notes]).start(parent(), id="p"), "signal")
    handle = open_engine(*CODE, interceptors=[notes]).get("p")
    handle.send("go")
    handle.result()
    for line in ("opened parent", "completed parent", "out flaky", "error flaky", "out send p"):
        assert notes.seen.count(line) == 1


def test_a_failed_commit_tells_of_no_run(open_engine, disk):
    notes = Notes()
    engine = open_engine(*CODE, interceptors=[notes])
    handle = engine.start(parent())
    waiting_on(handle, "signal")
    disk.is_full = lambda: True
    for refused in (handle.terminate, lambda: engine.start(child())):
        with pytest.raises(StoreFull):
            refused()
    disk.is_full = lambda: False
    until(lambda: not engine.status().is_full)
    assert not {"terminated parent", "opened child"} & set(notes.seen)
    handle.terminate()
    assert notes.seen.count("terminated parent") == 1


class Swallows(Interceptor):
    def activity(self, attempt):
        return suppress(Exception)


class Refuses(Interceptor):
    def activity(self, attempt):
        raise PermissionError("no entry")


def test_no_interceptor_can_hide_an_error():
    notes = Notes()
    with VirtualEngine(CODE, interceptors=[notes, Swallows(), Refuses()]) as engine:
        handle = engine.start(child())
        with pytest.raises(WorkflowFailed, match="no entry"):
            handle.result()
    assert "error plain" in notes.seen


def test_one_that_fails_on_the_loop_is_logged_and_harms_nothing(open_engine, caplog):
    class Broken(Interceptor):
        def run_opening(self, run):
            run.headers["number"] = 1
            raise OSError

        def run_closed(self, anything):
            raise OSError

        committed = run_closed

    engine = open_engine(*CODE, interceptors=[Broken(), Tenant()])
    assert engine.start(child()).result() == "acme"
    assert "an interceptor has failed" in caplog.text


@pytest.mark.parametrize("headers", [{"a": 1}, {"a": "\n"}, {"a": "x" * 9000}, ["a"]])
def test_bad_headers_refuse_the_call(headers):
    class Sets(Interceptor):
        @contextmanager
        def client_call(self, call):
            call.headers = headers
            yield

    with VirtualEngine(CODE, interceptors=[Sets()]) as engine:
        with pytest.raises(BadValue, match="headers"):
            engine.start(child())
        assert not list(engine.instances())


def test_a_class_is_not_an_interceptor(store):
    with pytest.raises(BadValue, match="interceptors"):
        Engine(store, interceptors=[Tenant])
