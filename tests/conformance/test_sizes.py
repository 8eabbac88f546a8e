"""A value of the largest size that Temporal takes works on every path, and a larger is refused."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import BadValue, Retry, WorkflowFailed, activity, current_activity, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on

LIMIT = 2_000_000
#: Packing a value, or the call that holds it, adds a few bytes.
LARGE = LIMIT - 32


@activity
def echo(value: bytes) -> bytes:
    return value


@workflow
def child(ctx, value: bytes) -> bytes:
    return value


def opened(host, *code):
    return host.open(*code, echo, child, max_value_size=LIMIT)


def test_arguments_and_results(host):
    @workflow
    async def flow(ctx, value: bytes) -> bytes:
        return await child(await echo(value))

    assert opened(host, flow).start(flow(bytes(LARGE))).result(PATIENCE) == bytes(LARGE)


def test_a_checkpoint_reaches_the_next_attempt_beside_a_large_failure(host):
    attempts = []

    @activity(retry=Retry(attempts=2, first_delay=0.01))
    def resumed() -> int:
        this = current_activity()
        attempts.append(this.attempt)
        if this.checkpoint is not None:
            return len(this.checkpoint)
        this.heartbeat(bytes(LARGE))
        error = None
        for _ in range(9):
            error, cause = OSError("the link broke"), error
            error.sent, error.__cause__ = list(range(5_000)), cause
        raise error

    @workflow
    async def flow(ctx) -> int:
        return await resumed()

    assert opened(host, flow, resumed).start(flow()).result(PATIENCE) == LARGE
    assert attempts == [1, 2]


def test_a_checkpoint_over_the_limit_fails_its_call_once(host):
    attempts = []

    @activity(retry=Retry(attempts=3, first_delay=0.01))
    def greedy():
        attempts.append(1)
        current_activity().heartbeat(bytes(LIMIT + 1))

    @workflow
    async def flow(ctx):
        await greedy()

    with pytest.raises(WorkflowFailed, match=r"the checkpoint takes .* over the limit"):
        opened(host, flow, greedy).start(flow()).result(PATIENCE)
    assert attempts == [1]


@workflow
async def desk(ctx) -> int:
    ctx.on_query("echo", lambda value: value)
    ctx.on_update("echo", lambda value: value)
    ctx.publish("out", await ctx.receive("in"))
    return len(await ctx.record(lambda: bytes(LARGE)))


def test_signals_queries_updates_streams_and_records(host):
    handle, value = opened(host, desk).start(desk()), bytes(LARGE)
    assert handle.query("echo", value) == value
    for key in "ab":
        assert handle.update("echo", value, key=key) == value
    handle.send("in", value)
    assert handle.result(PATIENCE) == LARGE
    assert list(handle.stream("out")) == [value]
    assert handle.update("echo", b"", key="a") == value


@pytest.mark.parametrize("method", ["send", "update"])
def test_a_message_over_the_limit_is_refused(host, method):
    handle = opened(host, desk).start(desk())
    with pytest.raises(BadValue, match="over the limit of 2,000,000"):
        getattr(handle, method)("echo", bytes(LIMIT + 1))
    assert handle.info().status == "running"


def test_the_arguments_of_a_schedule(host):
    engine, name = opened(host), host.id("large")
    for _ in range(2):
        engine.schedules.create(name, child(bytes(LARGE)), every=3600)
    started = engine.schedules.trigger(name).instance_id
    assert engine.get(started).result(PATIENCE) == bytes(LARGE)


# Temporal terminates a run whose workflow task issues more than 4 MiB.


@activity
def length(value: bytes) -> int:
    return len(value)


@workflow
async def wide(ctx) -> list[int]:
    ctx.set_tags(stage="wide")
    recorded = [await ctx.record(lambda n=n: bytes([n]) * LARGE) for n in range(3)]
    lengths = await ctx.gather(*[length(each) for each in recorded])
    await ctx.receive("go")
    return lengths + [each[-1] for each in recorded]


def test_one_step_may_issue_many_large_values_and_replays(host):
    handle = opened(host, wide, length).start(wide())
    waiting_on(handle, "signal", "go")
    handle = opened(host, wide, length).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == [LARGE] * 3 + [0, 1, 2]


@pytest.mark.temporal
@pytest.mark.parametrize("pause", [2, 6], ids=["in its marker", "among its commands"])
def test_a_step_that_is_cut_off_between_its_tasks_is_finished_or_taken_again(
    temporal, monkeypatch, pause
):
    from durable_actors.temporal.hosting.budget import Budget

    pauses, next_task = [], Budget.next_task
    monkeypatch.setattr(Budget, "next_task", lambda self: pauses.append(1) or next_task(self))
    handle = opened(temporal, wide, length).start(wide(), signal=("go", None))
    until(lambda: len(pauses) >= pause, PATIENCE)
    handle = opened(temporal, wide, length).get(handle.id)
    assert handle.result(PATIENCE) == [LARGE] * 3 + [0, 1, 2]


def test_large_updates_and_queries_may_come_at_once(host):
    value = bytes(LARGE)
    handle = opened(host, desk).start(desk())
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(8) as pool:
        # One client would send its updates one after another.
        handles = [stack.enter_context(host.client()).get(handle.id) for _ in range(4)]
        calls = [method for each in handles for method in (each.update, each.query)]
        answers = [pool.submit(call, "echo", value) for call in calls]
        assert all(answer.result() == value for answer in answers)
    assert handle.info().status == "running"
