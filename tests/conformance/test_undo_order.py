"""Neither an undo nor a retry overtakes what a child still has under way."""

import contextlib
import time

import pytest

from durable_actors import (
    NonRetryable,
    Retry,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

DONE = []


@pytest.fixture(autouse=True)
def fresh():
    DONE.clear()


@activity
def do(what: str) -> None:
    DONE.append(what)


@activity(heartbeat_timeout=1)
def charge() -> None:
    """It lands a while after it has been told to stop."""
    DONE.append("sent")
    me = current_activity()
    with contextlib.suppress(BaseException):
        until(lambda: me.heartbeat() or me.cancelled, PATIENCE)
    time.sleep(0.1)
    DONE.append("charge")


@activity
def fail(after: str) -> None:
    until(lambda: after in DONE, PATIENCE)
    raise NonRetryable("no")


@activity
def slowly(what: str) -> None:
    time.sleep(0.2)
    DONE.append(what)
    if what == "failed rollback":
        raise NonRetryable("no")


@workflow
async def pay(ctx, depth: int, fails: bool):
    if depth > 1:
        return await pay(depth - 1, fails)
    charging = ctx.call(charge())
    await (fail("sent") if fails else charging)


@workflow
async def order(ctx, depth: int, fails: bool):
    paying = ctx.call(pay(depth, fails))
    ctx.undo(do("refund"))
    await paying


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("fails", [False, True], ids=["cancel", "failure"])
def test_an_undo_waits_for_the_attempt_of_a_child(host, depth, fails):
    handle = host.start(order(depth, fails), pay, charge, fail, do)
    until(lambda: DONE, PATIENCE)
    if not fails:
        handle.cancel()
    with pytest.raises(WorkflowFailed if fails else WorkflowCancelled):
        handle.result(PATIENCE)
    assert DONE == ["sent", "charge", "refund"]


@workflow
async def device(ctx, depth: int, undo: str):
    if depth > 1:
        return await device(depth - 1, undo)
    ctx.undo(slowly(undo))
    await do("flash")
    await ctx.receive("healthy")


@workflow(retry=Retry(attempts=2, first_delay=0.01))
async def rollout(ctx, depth: int, undo: str):
    if await ctx.record(lambda: bool(DONE)):
        return await do("again")
    ctx.call(device(depth, undo))
    with contextlib.suppress(Exception):
        await fail("flash")
    raise ValueError


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("undo", ["rollback", "failed rollback"])
def test_a_retry_waits_for_the_undos_of_a_child_that_was_cancelled(host, depth, undo):
    handle = host.start(rollout(depth, undo), device, do, slowly, fail)
    with contextlib.suppress(WorkflowFailed):
        handle.result(PATIENCE)
    assert DONE == ["flash", undo, *["again"] * (undo == "rollback")]  # noqa: SIM300
