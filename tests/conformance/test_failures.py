"""Undos that fail, errors in groups, secrets in errors, and stops that are no failures."""

import contextlib
import os
import re
import signal
import time

import pytest

from durable_actors import (
    ChildFailed,
    NonRetryable,
    Retry,
    RetryLater,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.model.labels import UNDO_TAG
from tests.command import read_until
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on


@pytest.mark.parametrize("through_child", [False, True])
def test_an_undo_is_retried_by_default(host, through_child):
    attempts = []

    @activity
    def refund():
        attempts.append(current_activity().attempt)
        if len(attempts) == 1:
            raise ConnectionError

    @workflow
    async def refunding(ctx):
        await refund()

    @workflow
    def order(ctx):
        ctx.undo(refunding() if through_child else refund())
        raise ValueError("out of stock")

    handle = host.start(order(), refund, refunding)
    with pytest.raises(WorkflowFailed, match="out of stock"):
        handle.result(PATIENCE)
    assert attempts == [1, 2]
    assert UNDO_TAG not in handle.info().tags


@pytest.mark.parametrize("ending", ["failed", "cancelled"])
def test_an_undo_that_still_fails_is_named_and_tagged_and_stops_a_retry(host, ending):
    @activity
    def refund():
        raise NonRetryable("the bank says no")

    @workflow(retry=Retry(attempts=3, first_delay=0.01))
    async def order(ctx):
        ctx.undo(refund())
        await ctx.receive("go")
        raise ValueError("out of stock")

    handle = host.start(order(), refund)
    waiting_on(handle, "signal")
    handle.cancel() if ending == "cancelled" else handle.send("go")
    with pytest.raises(WorkflowCancelled if ending == "cancelled" else WorkflowFailed):
        handle.result(PATIENCE)
    info = handle.info()
    assert (info.status, info.run, info.tags) == (ending, 1, {UNDO_TAG: "failed"})
    assert "the undo activity 'refund'" in info.reason
    assert "the bank says no" in info.reason
    assert ("out of stock" in info.reason) == (ending == "failed")
    until(lambda: [i.id for i in host.engine.instances(tags={UNDO_TAG: "failed"})] == [handle.id])


@pytest.mark.parametrize("depth", [1, 2])
def test_a_parent_is_not_retried_while_a_child_owes_an_undo(host, depth):
    charges = []

    @activity
    def charge():
        charges.append(1)

    @activity
    def refund():
        raise NonRetryable("the bank says no")

    @workflow
    async def pay(ctx, depth):
        if depth > 1:
            await pay(depth - 1)
        ctx.undo(refund())
        await charge()
        raise ValueError("out of stock")

    @workflow(retry=Retry(attempts=3, first_delay=0.01))
    async def order(ctx):
        with contextlib.suppress(ChildFailed):
            await pay(depth)
        raise ValueError("not paid")

    handle = host.start(order(), pay, charge, refund)
    with pytest.raises(WorkflowFailed, match="not paid"):
        handle.result(PATIENCE)
    assert (charges, handle.info().run) == ([1], 1)
    assert re.search("workflow 'pay' .* ended with undos left", handle.info().reason)


def test_an_undo_that_cleanup_timeout_cuts_short_is_named(host):
    @activity(queue="unserved")
    def refund():
        pass

    @workflow(cleanup_timeout=0.1)
    async def order(ctx):
        ctx.undo(refund())
        await ctx.receive("never")

    handle = host.start(order(), refund)
    waiting_on(handle, "signal")
    handle.cancel()
    with pytest.raises(WorkflowCancelled, match=r"'refund'.* did not finish"):
        handle.result(PATIENCE)
    assert handle.info().tags == {UNDO_TAG: "failed"}


class Declined(Exception):
    pass


@pytest.mark.parametrize(
    "error, attempts",
    [
        (ExceptionGroup("both", [OSError(), Declined()]), 1),
        (ExceptionGroup("deep", [ExceptionGroup("er", [NonRetryable("no")])]), 1),
        (type("Declined", (Exception,), {"__module__": "another_library"})(), 2),
    ],
    ids=["never", "non-retryable", "namesake"],
)
def test_what_is_final_is_seen_through_groups_and_by_its_real_class(host, error, attempts):
    @activity(retry=Retry(attempts=2, first_delay=0.01, never=(Declined,)))
    def charge():
        raise error

    @workflow
    async def order(ctx):
        try:
            await charge()
        except Exception as failed:
            return failed.attempts

    assert host.run(order(), charge) == attempts


def test_retry_later_is_heard_from_inside_a_group(host):
    times = []

    @activity(retry=Retry(first_delay=0.001))
    def poll():
        times.append(time.monotonic())
        if len(times) == 1:
            raise ExceptionGroup("busy", [OSError(), RetryLater("later", 1.5)])

    @workflow
    async def flow(ctx):
        await poll()

    host.run(flow(), poll)
    assert times[1] - times[0] >= 1.4


def test_secrets_on_an_error_are_not_stored(host):
    secret = "-".join(["sk", "live", "51234567"])

    @activity(retry=Retry(attempts=2, first_delay=0.01))
    def call_out():
        error = ConnectionError(f"refused for {secret}")
        error.headers, error.status = {"Authorization": secret}, 401
        raise error

    @workflow
    async def flow(ctx):
        await call_out()

    handle = host.start(flow(), call_out)
    with pytest.raises(WorkflowFailed) as caught:
        handle.result(PATIENCE)
    assert caught.value.failure.cause.data["status"] == 401
    stored = host.stored_bytes(handle.id)
    assert b"refused for" in stored
    assert secret.encode() not in stored


APP = """
    import os, subprocess
    from durable_actors import activity, current_activity, workflow

    @activity
    def flash():
        if not os.path.exists("began"):
            subprocess.run(["sh", "-c", "touch began; exec sleep 600"], check=True)
        return current_activity().attempt

    @workflow
    async def rollout(ctx):
        return await flash()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_stop_that_kills_an_activitys_subprocess_is_not_a_failure(host, shell, number):
    shell.write("app.py", APP)
    command = ["run", "app.py", "rollout", "--id", host.id("one"), *host.options]
    process = shell.start(*command, start_new_session=True)
    until((shell.folder / "began").exists)
    os.killpg(process.pid, number)
    read_until(process.stderr, "Stopped")
    process.wait()
    assert shell.json(*command)["result"] == 1
