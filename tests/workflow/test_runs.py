"""Continue-as-new, workflow retries and children."""

import pytest

from durable_actors import (
    AlreadyExists,
    Cancelled,
    ChildFailed,
    NonRetryable,
    NotFound,
    Retry,
    WorkflowCancelled,
    WorkflowFailed,
    workflow,
)
from tests.waiting import kinds, until, waiting_on
from tests.workflow.scene import echo, fail, scheduled


@workflow
async def collect(ctx, got: list, count: int):
    if not got:
        await ctx.receive("go")
    if len(got) < count:
        ctx.continue_as_new(collect([*got, await ctx.receive("a")], count))
    return got


def test_unread_signals_and_keys_carry_over_and_only_the_last_runs_are_kept(start):
    handle = start(collect([], 4), keep_runs=2)
    for number in range(3):
        handle.send("a", number, key=str(number))
    handle.send("go")
    until(lambda: handle.info().run == 4)
    handle = start(collect([], 4), keep_runs=2)
    handle.send("a", "repeated", key="0")
    handle.send("a", 3)
    assert handle.result() == [0, 1, 2, 3]
    runs = handle.runs()
    assert [(run.number, run.ending) for run in runs] == [(4, "continued"), (5, "completed")]
    assert kinds(handle, runs[0]) == kinds(handle, runs[0].run_id) == kinds(handle, 4)
    assert kinds(handle) == ["created", "started", "completed"]
    with pytest.raises(NotFound, match="runs 4 to 5"):
        kinds(handle, 1)
    assert start.engine.start(collect([], 4), id="it").result() == [0, 1, 2, 3]


def test_continuing_runs_finally_blocks_and_may_change_the_workflow(start):
    other = workflow(lambda ctx, value: value, name="other")

    @workflow
    async def flow(ctx):
        try:
            ctx.continue_as_new(other(5))
        finally:
            await echo("finally")

    handle = start(flow(), other)
    assert handle.result() == 5
    assert scheduled(handle, 1) == ["finally"]


def test_continuing_from_a_branch_is_no_failure_to_its_waiter(start):
    @workflow
    async def flow(ctx, again):
        async def branch():
            ctx.continue_as_new(flow(False))

        try:
            if again:
                await ctx.spawn(branch())
        except Exception:
            await echo("compensation")

    handle = start(flow(True))
    handle.result()
    assert kinds(handle, 1) == ["created", "started", "continued"]


def test_a_pending_cancel_wins_over_continuing(start):
    @workflow
    async def flow(ctx):
        with ctx.shield():
            await ctx.receive("go")
        ctx.continue_as_new(flow())

    handle = start(flow())
    handle.cancel()
    handle.send("go")
    with pytest.raises(WorkflowCancelled):
        handle.result()
    assert len(handle.runs()) == 1


@pytest.mark.parametrize(("error", "attempts"), [(ValueError, 3), (OSError, 1), (NonRetryable, 1)])
def test_each_attempt_of_a_workflow_is_a_new_run(start, error, attempts):
    @workflow(retry=Retry(attempts=3, first_delay=0, never=(OSError,)))
    async def flow(ctx):
        raise error("no")

    handle = start(flow())
    with pytest.raises(WorkflowFailed) as raised:
        handle.result()
    assert raised.value.matches(error)
    assert raised.value.attempts == len({run.run_id for run in handle.runs()}) == attempts


def test_a_cancelled_workflow_is_not_retried(start):
    @workflow(retry=Retry(first_delay=0))
    async def flow(ctx):
        try:
            await ctx.receive("never")
        except Cancelled:
            raise ValueError("in cleanup") from None

    handle = start(flow())
    handle.cancel()
    with pytest.raises(WorkflowFailed, match="in cleanup"):
        handle.result()
    assert len(handle.runs()) == 1


def test_a_child_starts_once_and_answers_from_its_last_run_across_a_restart(start):
    @workflow
    async def flow(ctx):
        return await collect([], 1)

    waiting_on(start(flow(), collect), "child")
    handle = start(flow(), collect)
    (info,) = start.engine.instances(workflow=collect)
    assert info.parent_id == "it"
    child = start.engine.get(info.id)
    child.send("go")
    child.send("a", 7)
    assert handle.result() == [7]


def test_a_failure_is_matched_through_a_child_and_a_clash_of_ids_is_raised(start):
    child = workflow(lambda ctx: fail("deep"), name="child")

    @workflow
    async def flow(ctx):
        failed, clash = await ctx.gather(
            child(), ctx.call(child(), id="it"), return_exceptions=True
        )
        assert isinstance(failed, ChildFailed) and isinstance(clash, AlreadyExists)
        return failed.matches(ValueError), failed.matches(KeyError)

    assert start(flow(), child).result() == (True, False)


@pytest.mark.parametrize("stop", ["cancel", "terminate"])
def test_a_child_that_is_stopped_from_outside_fails_in_its_parent(start, stop):
    @workflow
    async def flow(ctx):
        try:
            await ctx.call(collect([], 1), id="child")
        except ChildFailed as error:
            return error.failure.type

    handle = start(flow(), collect)
    waiting_on(handle, "child")
    getattr(start.engine.get("child"), stop)()
    assert handle.result().lower().startswith(f"workflow{stop}")
