import pytest

from durable_actors import (
    Cancelled,
    Refused,
    Retry,
    TaskCancelled,
    TimedOut,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowTerminated,
    workflow,
)
from tests.waiting import kinds, until, waiting_on
from tests.workflow.scene import LONG, Gates, echo, reaches, recorded, scheduled


async def tidy(ctx, name):
    try:
        await ctx.sleep(LONG)
    except Cancelled as cancelled:
        await echo(f"{name}: {cancelled.cause}")
        raise


@workflow
async def child(ctx):
    await tidy(ctx, "child")


def ends_cancelled(handle):
    with pytest.raises(WorkflowCancelled):
        handle.result(10)


def test_every_branch_activity_and_child_is_told(start, gates):
    @workflow
    async def flow(ctx):
        ctx.spawn(tidy(ctx, "branch"))
        ctx.call(child(), id="child")
        ctx.call(Gates.wait("activity"))
        await tidy(ctx, "root")

    handle = start(flow(), child)
    gates.reach("activity")
    handle.cancel()
    ends_cancelled(handle)
    assert scheduled(handle) == ["activity", "root: cancel", "branch: cancel"]
    ends_cancelled(start.engine.get("child"))
    assert scheduled(start.engine.get("child")) == ["child: cancel"]
    until(lambda: gates.told == ["activity"])
    assert handle.info().notes == []


def test_a_cancel_is_durable_and_raised_once_and_the_workflow_may_still_return(start):
    @workflow
    async def flow(ctx):
        try:
            await ctx.receive("go")
        except Cancelled:
            return await ctx.receive("go")

    start(flow()).cancel()
    handle = start(flow())
    handle.cancel()
    handle.send("go", "tidy")
    assert handle.result() == "tidy"
    handle.cancel()
    assert kinds(handle).count("cancel_requested") == 1


def test_a_shield_holds_a_cancel_back_until_its_block_ends(start, gates):
    @workflow
    async def flow(ctx):
        early = ctx.call(Gates.wait("early"))
        with ctx.shield():
            with ctx.shield():
                await early
            await ctx.gather(echo("a"), echo("b"), limit=1)
        await echo("after")

    start(flow()).cancel()
    handle = start(flow())
    gates.opened.add("early")
    ends_cancelled(handle)
    assert scheduled(handle) == ["early", "a", "b"]


@pytest.mark.parametrize("inside", [True, False], ids=["in the shield", "after it"])
def test_what_starts_while_a_cancel_is_held_back_is_cancelled_too(start, inside):
    @workflow
    async def flow(ctx):
        def begin():
            return ctx.gather(tidy(ctx, "late"), Gates.wait("late"), return_exceptions=True)

        with ctx.shield():
            await ctx.receive("go")
            if inside:
                late = begin()
        if not inside:
            late = begin()
        try:
            await late
        finally:
            await late

    handle = start(flow())
    handle.cancel()
    handle.send("go")
    ends_cancelled(handle)


def test_a_cancel_stops_a_limited_gather_from_starting_more(start, gates):
    @workflow
    async def flow(ctx):
        try:
            await ctx.gather(*map(Gates.wait, "abc"), limit=1, return_exceptions=True)
        finally:
            await ctx.receive("go")

    handle = start(flow())
    gates.reach("a")
    handle.cancel()
    recorded(handle, "activity_cancelled")
    handle.send("go")
    ends_cancelled(handle)
    assert scheduled(handle) == ["a"]


@pytest.mark.parametrize("option", ["timeout", "total_timeout"])
def test_a_workflow_timeout_cleans_up_and_ends_failed(start, option):
    @workflow(**{option: 0.1})
    async def flow(ctx):
        await tidy(ctx, "root")

    handle = start(flow())
    with pytest.raises(WorkflowFailed, match=f"its {option}") as raised:
        handle.result()
    assert raised.value.matches(TimedOut)
    assert scheduled(handle) == ["root: timeout"]


@pytest.mark.parametrize("retrying", [True, False], ids=["retries", "continues"])
def test_total_timeout_spans_all_runs(start, retrying):
    @workflow(total_timeout=0.1, retry=Retry(attempts=None, first_delay=0))
    async def flow(ctx):
        await ctx.sleep(0.01)
        if retrying:
            raise ValueError
        ctx.continue_as_new(flow())

    with pytest.raises(WorkflowFailed):
        start(flow()).result(10)


def test_cleanup_timeout_cuts_cleanup_short(start):
    @workflow(cleanup_timeout=0.01)
    async def flow(ctx):
        with ctx.shield():
            await ctx.sleep(LONG)

    handle = start(flow())
    handle.cancel()
    ends_cancelled(handle)
    assert "cleanup_timeout" in handle.info().notes[0]


def test_terminate_runs_no_code_and_takes_along_what_was_not_abandoned(start):
    @workflow
    async def flow(ctx, depth):
        if depth:
            ctx.call(flow(depth - 1), id=f"level {depth}")
            ctx.call(child(), id=f"free {depth}", on_parent_close="abandon")
        await tidy(ctx, "root")

    start(flow(2), child)
    until(lambda: len(list(start.engine.instances())) == 5)
    start(flow(2), child).terminate("enough")
    with pytest.raises(WorkflowTerminated, match="enough"):
        start.engine.get("it").result()
    for name in ("it", "level 2", "level 1"):
        reaches(start.engine.get(name), "terminated")
        assert scheduled(start.engine.get(name)) == []
    assert {info.id for info in start.engine.instances("running")} == {"free 1", "free 2"}


@pytest.mark.parametrize(
    "begin",
    [
        lambda ctx: ctx.call(Gates.wait("a")),
        lambda ctx: ctx.call(child()),
        lambda ctx: ctx.sleep(LONG),
        lambda ctx: ctx.receive("a"),
        lambda ctx: ctx.spawn(tidy(ctx, "branch")),
        lambda ctx: ctx.gather(Gates.wait("a"), Gates.wait("b"), limit=1),
    ],
    ids=["activity", "child", "timer", "receive", "branch", "gather"],
)
def test_a_cancelled_task_raises_task_cancelled_and_leaves_nothing_waiting(start, begin):
    @workflow
    async def flow(ctx):
        task = begin(ctx)
        await ctx.receive("cancel")
        task.cancel()
        try:
            await task
        except TaskCancelled:
            return await ctx.receive("go")

    start(flow(), child).send("cancel")
    handle = start(flow(), child)
    until(lambda: [wait.name for wait in handle.info().waiting_on] == ["go"])
    handle.send("go", 1)
    assert handle.result() == 1
    assert handle.info().notes == []


@pytest.mark.parametrize(
    ("policy", "status"),
    [("cancel", "cancelled"), ("terminate", "terminated"), ("abandon", "running")],
)
def test_children_follow_on_parent_close(start, policy, status):
    @workflow
    async def flow(ctx):
        ctx.call(child(), id="child", on_parent_close=policy)

    start(flow(), child).result()
    start(flow(), child)
    reaches(start.engine.get("child"), status)


def test_an_abandoned_activity_outlives_a_cancel_and_a_restart(start, gates):
    @workflow
    async def flow(ctx):
        await ctx.call(Gates.wait("a"), on_parent_close="abandon")

    handle = start(flow())
    gates.reach("a")
    handle.cancel()
    ends_cancelled(handle)
    with pytest.raises(Refused, match="abandoned"):
        handle.purge()
    handle = start(flow())
    until(lambda: gates.entered == ["a", "a"])
    waiting_on(handle, "activity")
    gates.opened.add("a")
    until(lambda: not handle.info().waiting_on)
    handle.purge()
