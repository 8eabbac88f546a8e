"""A value of the largest size that Temporal takes works on every path, and a larger is refused."""

import pytest

from durable_actors import BadValue, Retry, WorkflowFailed, activity, current_activity, workflow
from tests.conformance.hosts import PATIENCE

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
