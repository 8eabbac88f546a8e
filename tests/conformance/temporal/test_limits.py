"""A server with low limits terminates nothing: a run is blocked, or its sender refused, first."""

import contextlib
import itertools
import threading

import pytest

from durable_actors import (
    BadValue,
    Blocked,
    NotFound,
    Refused,
    WorkflowCancelled,
    activity,
    current_activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE, Temporal, dev_server
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.temporal

EVENTS, BYTES, SIGNALS = 300, 8 * 1024 * 1024, 20
LIMITS = {"history_events": EVENTS, "history_bytes": BYTES}


@pytest.fixture(scope="module")
def strict_address(tmp_path_factory):
    with dev_server(
        tmp_path_factory.mktemp("strict"),
        f"limit.historyCount.error={EVENTS}",
        f"limit.historySize.error={BYTES}",
        f"history.maximumSignalsPerExecution={SIGNALS}",
    ) as address:
        yield address


@pytest.fixture
def host(strict_address):
    with contextlib.closing(Temporal(strict_address)) as host:
        yield host


@activity
def make(size: int) -> bytes:
    return bytes(size)


@workflow
def made(ctx, size: int) -> bytes:
    return bytes(size)


@pytest.mark.parametrize("size, unit", [(0, "events"), (300_000, "bytes")])
def test_a_long_run_is_blocked_and_a_cancel_still_runs_its_undos(host, size, unit):
    refunds = []

    @activity
    def refund():
        refunds.append(1)

    @workflow
    async def endless(ctx):
        ctx.undo(refund())
        while True:
            await make(size)

    handle = host.open(endless, make, refund, **LIMITS).start(endless())
    with pytest.raises(Blocked, match=f"{unit} of history.*continue_as_new"):
        handle.result(PATIENCE)
    with pytest.raises(Refused, match=f"history_{unit}"):
        handle.send("more")
    handle.cancel()
    until(lambda: handle.info().closed, PATIENCE)
    with pytest.raises(WorkflowCancelled):
        handle.result()
    assert refunds == [1]


def test_code_that_continues_as_new_frees_a_run_that_is_too_long(host):
    def version(is_fixed):
        @workflow(name="long")
        async def long(ctx, done: int) -> int:
            for count in range(done, 50):
                await make(0)
                if is_fixed and count == blocked_at and not done:
                    ctx.continue_as_new(long(count + 1))
                reached.append(count)
            return 50

        return long

    reached = []
    handle = host.open(old := version(False), make, **LIMITS).start(old(0))
    with pytest.raises(Blocked):
        handle.result(PATIENCE)
    blocked_at = max(reached)
    handle = host.open(version(True), make, **LIMITS).get(handle.id)
    until(lambda: handle.info().closed, PATIENCE)
    assert (handle.result(), handle.info().run) == (50, 2)


@pytest.mark.parametrize("call", [make, made])
def test_results_that_arrive_together_do_not_overflow_the_history(host, call):
    @workflow
    async def greedy(ctx):
        await ctx.gather(*[call(700_000) for _ in range(16)], return_exceptions=True)
        await ctx.receive("go")

    handle = host.open(greedy, make, made, **LIMITS).start(greedy())

    def is_settled():
        found = host.with_sdk(lambda sdk: sdk.get_workflow_handle(handle.id).describe())
        is_held = all(
            each.run_id and "its result would" in host.engine.get(each.workflow_id).info().reason
            for each in found.raw_description.pending_children
        )
        is_full = found.raw_info.history_size_bytes > BYTES // 2
        return is_full and is_held and not found.raw_description.pending_activities

    until(is_settled, PATIENCE)
    assert handle.info().status in ("running", "blocked")
    handle.terminate()


@workflow
async def hoarder(ctx) -> int:
    await ctx.receive("go")
    for count in itertools.count():
        if not await ctx.receive("item"):
            return count


@workflow
async def flooder(ctx, target: str, size: int) -> list:
    try:
        for count in itertools.count():  # noqa: B007
            await ctx.send(target, "item", bytes(size))
    except (Refused, NotFound) as error:
        outcome = [count, type(error).__name__, str(error)]
    await ctx.receive("go")
    return outcome


def flood(host, target, size):
    """What stopped the sends of a workflow, as it remembers that after a replay."""
    sender = host.engine.start(flooder(target, size))
    waiting_on(sender, "signal", "go")
    sender = host.open(hoarder, flooder, **LIMITS).get(sender.id)
    sender.send("go")
    return sender.result(PATIENCE)


def test_the_signal_limit_is_refused(host):
    target = host.open(hoarder, flooder, **LIMITS).start(hoarder())
    target.send("item", b"", key="first")
    count, error, message = flood(host, target.id, 0)
    assert (count, error) == (SIGNALS - 1, "Refused")
    assert "as many signals as Temporal allows" in message
    target = host.engine.get(target.id)
    with pytest.raises(Refused, match="as many signals as Temporal allows"):
        target.send("item", b"")
    target.send("item", b"", key="first")
    assert flood(host, host.id("nobody"), 0)[:2] == [0, "NotFound"]


def test_signals_are_refused_while_the_run_can_still_take_those_it_has(host):
    target = host.open(hoarder, flooder, **LIMITS).start(hoarder())
    for _ in range(4):
        target.send("item", bytes(700_000))
    count, error, message = flood(host, target.id, 700_000)
    assert (error, "bytes of history" in message) == ("Refused", True)
    target = host.engine.get(target.id)
    with pytest.raises(Refused, match="bytes of history"):
        target.send("item", bytes(1_900_000))
    target.send("item", b"")
    target.send("go")
    assert target.result(PATIENCE) == 4 + count > 4


def test_large_checkpoints_of_many_activities_do_not_overflow_the_state(temporal, caplog):
    over = threading.Event()

    @activity
    def copy():
        current_activity().heartbeat(bytes(1_900_000))
        over.wait(PATIENCE)

    @workflow
    async def flow(ctx):
        await ctx.gather(*[copy() for _ in range(6)])

    handle = temporal.open(flow, copy, lease=4).start(flow())
    try:
        until(lambda: caplog.text.count("is not stored while") == 4, PATIENCE)
    finally:
        over.set()
    assert handle.result(PATIENCE) is None


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_that_no_run_could_meet_is_refused(temporal, name):
    with pytest.raises(BadValue, match=name):
        temporal.open(made, **{name: 10})
