from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime, timedelta

import pytest

from durable_actors import (
    AlreadyExists,
    BadValue,
    InstanceClosed,
    NotFound,
    Refused,
    Signal,
    WorkflowCancelled,
    workflow,
)
from tests.waiting import kinds, waiting_on
from tests.workflow.scene import echo

go = Signal("go", int)


@dataclass
class Total:
    value: int


@workflow
async def adder(ctx, base: int, extra: int = 0) -> Total:
    return Total(await echo(base) + extra + await ctx.receive(go))


@workflow
def quick(ctx, value=None):
    return value


@pytest.fixture
def reopen(open_engine):
    return lambda: open_engine(adder, quick, echo, max_value_size=1000)


@pytest.fixture
def engine(reopen):
    return reopen()


@pytest.mark.parametrize(
    ("mode", "call", "closed", "outcome"),
    [
        ("same", lambda: adder(1), False, "old"),
        ("same", lambda: adder(extra=0, base=1), True, "old"),
        ("same", lambda: adder(2), False, "other arguments"),
        ("same", lambda: quick(1), True, "workflow 'adder'"),
        ("fail", lambda: adder(1), True, "exists"),
        ("attach", lambda: quick(2), True, "old"),
        ("replace", lambda: adder(2), False, "old"),
        ("replace", lambda: adder(2), True, "new"),
    ],
)
def test_start_modes(engine, reopen, mode, call, closed, outcome):
    first = engine.start(adder(1), id="it")
    if closed:
        first.send(go, 1)
        first.result()
    run_id, engine = first.info().run_id, reopen()
    if outcome in ("old", "new"):
        assert (engine.start(call(), "it", mode).info().run_id == run_id) == (outcome == "old")
    else:
        with pytest.raises(AlreadyExists, match=outcome):
            engine.start(call(), "it", mode)


def test_a_start_can_bring_a_signal_to_a_new_or_open_instance(engine):
    engine.start(adder(1), id="open")
    for name in ("new", "open"):
        assert engine.start(adder(1), id=name, signal=(go, 2)).result() == Total(3)
        with pytest.raises(InstanceClosed):
            engine.start(adder(1), id=name, signal=(go, 2))


def test_a_delayed_start_waits_and_can_be_cancelled(engine, reopen):
    engine.start(quick(), id="it", delay=timedelta(hours=1))
    engine = reopen()
    handle = engine.get("it")
    assert waiting_on(handle, "start").deadline > handle.info().created + timedelta(minutes=59)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result()
    assert "started" not in kinds(handle)
    assert engine.start(quick(1), delay=0.01).result() == 1


def test_start_many_is_all_or_nothing_and_safe_to_repeat(engine):
    for _ in range(2):
        handles = engine.start_many({name: quick(name) for name in "ab"})
        assert [(handle.id, handle.result()) for handle in handles] == [("a", "a"), ("b", "b")]
    with pytest.raises(AlreadyExists):
        engine.start_many({"c": quick(), "a": quick("other")})
    assert engine.start_many([]) == []
    assert [info.id for info in engine.instances()] == ["b", "a"]


def test_threads_that_start_one_id_get_one_instance(engine):
    with ThreadPoolExecutor(8) as pool:
        runs = set(pool.map(lambda _: engine.start(adder(1), "it").info().run_id, range(32)))
    assert len(runs) == 1


@pytest.mark.no_audit
def test_instances_are_filtered_and_paged_newest_first(engine):
    handles = engine.start_many([quick(number) for number in range(250)])
    assert [handle.result() for handle in handles] == list(range(250))
    last = engine.start(adder(1)).info()
    older = [handle.id for handle in reversed(handles)]
    between = last.created - timedelta(microseconds=1)

    def found(**filters):
        return [info.id for info in engine.instances(**filters)]

    assert found() == found(status=["running", "completed"]) == [last.id, *older]
    assert found(status="running") == found(workflow=adder) == found(since=between) == [last.id]
    assert found(workflow="quick") == found(until=between) == older


def test_history_names_each_outcome_after_its_call(engine, reopen):
    handle = engine.start(adder(1), id="it")
    assert waiting_on(handle, "signal").line.startswith("test_blocking.py:")
    handle.send(go, 2)
    handle = reopen().get("it")
    assert handle.result() == Total(3)
    assert [(event.kind, event.name, event.value) for event in handle.history()][2:6] == [
        ("activity_scheduled", "echo", None),
        ("activity_completed", "echo", 1),
        ("receive_started", "go", None),
        ("signal_received", "go", 2),
    ]


def test_a_repeated_key_is_ignored_even_after_the_close(engine, reopen):
    handle = engine.start(adder(1), id="it")
    handle.send(go, 1, key="k")
    handle.result()
    handle = reopen().get("it")
    handle.send(go, 2, key="k")
    with pytest.raises(InstanceClosed):
        handle.send(go, 2, key="new")


@pytest.mark.parametrize("timeout", [0, 0.01])
def test_a_result_timeout_ends_only_the_wait(engine, timeout):
    handle = engine.start(adder(1))
    with pytest.raises(TimeoutError, match="still running"):
        handle.result(timeout)
    handle.send(go, 1)
    assert handle.result() == handle.result(0) == Total(2)


@pytest.mark.parametrize("purge", [True, False], ids=["purged", "replaced"])
def test_a_handle_never_reaches_a_later_instance_with_its_id(engine, purge):
    old = engine.start(adder(1), id="it")
    with pytest.raises(Refused, match="terminate it first"):
        old.purge()
    old.terminate()
    if purge:
        old.purge()
        with pytest.raises(NotFound):
            engine.get("it")
    new = engine.start(adder(2), id="it", if_exists="replace")
    for act in (old.result, old.info, old.runs, old.cancel, old.resume, old.terminate, old.purge):
        with pytest.raises(NotFound):
            act()
    for act in (lambda: old.send(go, 5), lambda: kinds(old)):
        with pytest.raises(NotFound):
            act()
    new.send(go, 1)
    assert new.result() == Total(3)


@pytest.mark.parametrize(
    ("act", "error", "cause"),
    [
        (lambda e, h: e.start(workflow.named("addr")(1)), NotFound, "did you mean 'adder'"),
        (lambda e, h: e.start(workflow.named("adder")()), BadValue, "do not match"),
        (lambda e, h: e.start(workflow.named("adder")("1")), BadValue, "argument base"),
        (lambda e, h: e.start(quick), TypeError, "must be called"),
        (lambda e, h: e.start(echo(1)), TypeError, "await it in a workflow"),
        (lambda e, h: e.start(quick(), id=""), BadValue, "id is empty"),
        (lambda e, h: e.start(quick(), id="a\nb"), BadValue, "control character"),
        (lambda e, h: e.start(quick(), id="é" * 128), BadValue, "256 bytes"),
        (lambda e, h: e.start(quick(), if_exists="skip"), BadValue, "if_exists"),
        (lambda e, h: e.start(quick(), delay=-1), BadValue, "negative"),
        (lambda e, h: e.start(quick(), signal="go"), BadValue, "pair"),
        (lambda e, h: e.start(quick(), signal=("a", "x" * 2000)), BadValue, "max_value_size"),
        (lambda e, h: e.start(quick("x" * 2000)), BadValue, "max_value_size"),
        (lambda e, h: e.start_many({"a": quick(), "": quick()}), BadValue, "id is empty"),
        (lambda e, h: e.start_many(quick()), TypeError, "list of calls"),
        (lambda e, h: e.get("absent"), NotFound, "'absent'"),
        (lambda e, h: e.instances(status="done"), BadValue, "status"),
        (lambda e, h: e.instances(since=datetime(2030, 1, 1)), BadValue, "time zone"),
        (lambda e, h: h.result(float("nan")), BadValue, "NaN"),
        (lambda e, h: h.history(0), BadValue, "run's number"),
        (lambda e, h: h.send(go, "1"), BadValue, "signal 'go'"),
        (lambda e, h: h.send("go", "x" * 2000), BadValue, "max_value_size"),
        (lambda e, h: h.send(go, 1, key=""), BadValue, "key is empty"),
    ],
)
def test_bad_input_is_raised_at_its_call_and_changes_nothing(engine, act, error, cause):
    handle = engine.start(adder(1), id="it")
    waiting_on(handle, "signal")
    before = kinds(handle)
    with pytest.raises(error, match=cause):
        act(engine, handle)
    assert [info.id for info in engine.instances()] == ["it"]
    assert kinds(handle) == before
