import pytest

from durable_actors import (
    ActivityFailed,
    AlreadyExists,
    ChildFailed,
    NotFound,
    TaskCancelled,
    WorkflowFailed,
    activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until


@activity
def invert(value):
    return 1 / value


@workflow
async def inverse(ctx, value):
    return await invert(value)


@workflow
async def waiter(ctx):
    return await ctx.receive("go")


def found(engine, instance_id):
    def find():
        try:
            return engine.get(instance_id)
        except NotFound:
            return None

    return until(find)


def test_gather_keeps_the_order_of_its_arguments(host):
    @workflow
    async def fan(ctx):
        return await ctx.gather(ctx.sleep(0.1), inverse(2), invert(4)), await ctx.gather()

    assert host.run(fan(), invert, inverse) == ([None, 0.5, 0.25], [])


def test_gather_with_a_limit_starts_nothing_after_a_failure(host):
    seen = []

    @activity
    def step(value):
        seen.append(value)
        return 1 / value

    @workflow
    async def fan(ctx):
        await ctx.gather(*(step(value) for value in (2, 1, 0, -1)), limit=1)

    with pytest.raises(WorkflowFailed) as raised:
        host.run(fan(), step)
    assert raised.value.matches(ZeroDivisionError)
    assert seen == [2, 1, 0]


def test_gather_can_return_failures(host):
    @workflow
    async def fan(ctx):
        bad, good = await ctx.gather(invert(0), invert(1), return_exceptions=True)
        return isinstance(bad, ActivityFailed), good

    assert host.run(fan(), invert) == (True, 1)


def test_a_race_cancels_nothing_but_the_loser_can_be_cancelled(host):
    @workflow
    async def hurry(ctx):
        slow = ctx.sleep(3600)
        winner = await ctx.race(slow, ctx.call(invert(2)))
        was_done = slow.done()
        slow.cancel()
        try:
            await slow
        except TaskCancelled:
            return winner.result(), was_done

    assert host.run(hurry(), invert) == (0.5, False)


def test_branches_run_side_by_side(host):
    @workflow
    async def fork(ctx):
        order = []

        async def late():
            await ctx.wait_until(lambda: order)
            order.append(await invert(2))

        async def early():
            order.append(await invert(4))

        await ctx.gather(ctx.spawn(late()), ctx.spawn(early()))
        return order

    assert host.run(fork(), invert) == [0.25, 0.5]


def test_a_child_is_an_instance_with_a_parent(host):
    @workflow
    async def parent(ctx, child):
        return await ctx.call(inverse(2), id=child)

    handle = host.start(parent(host.id("child")), inverse, invert)
    assert handle.result(PATIENCE) == 0.5
    info = host.engine.get(host.id("child")).info()
    assert (info.workflow, info.status, info.parent_id) == ("inverse", "completed", handle.id)


def test_a_childs_failure_matches_its_first_cause(host):
    @workflow
    async def parent(ctx):
        try:
            await inverse(0)
        except ChildFailed as error:
            return error.matches(ArithmeticError), error.matches(OSError)

    assert host.run(parent(), inverse, invert) == (True, False)


@pytest.mark.parametrize("state", ["open", "closed"])
def test_a_childs_id_that_is_taken_is_an_error_in_the_parent(host, state):
    @workflow
    async def parent(ctx, child):
        try:
            await ctx.call(waiter(), id=child)
        except AlreadyExists:
            return "taken"

    other = host.start(waiter(), parent)
    if state == "closed":
        other.send("go")
        other.result(PATIENCE)
    assert host.engine.start(parent(other.id)).result(PATIENCE) == "taken"


def test_a_child_terminated_from_outside_fails_the_call(host):
    @workflow
    async def parent(ctx, child):
        try:
            await ctx.call(waiter(), id=child)
        except ChildFailed:
            return "failed"

    handle = host.start(parent(host.id("child")), waiter)
    found(host.engine, host.id("child")).terminate()
    assert handle.result(PATIENCE) == "failed"


@pytest.mark.parametrize(
    "policy, status",
    [("cancel", "cancelled"), ("terminate", "terminated"), ("abandon", "completed")],
)
def test_a_child_follows_on_parent_close(host, policy, status):
    @workflow
    async def parent(ctx, child):
        ctx.call(waiter(), id=child, on_parent_close=policy)
        await ctx.receive("go")

    handle = host.start(parent(host.id("child")), waiter)
    child = found(host.engine, host.id("child"))
    handle.send("go")
    handle.result(PATIENCE)
    if policy == "abandon":
        child.send("go")
    until(lambda: not child.info().status.is_open)
    assert child.info().status == status
