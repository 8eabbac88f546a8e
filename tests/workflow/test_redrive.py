import pytest

from durable_actors import Refused, WorkflowFailed, activity, current_activity, workflow
from durable_actors.model.requests import Redrive, Resume
from tests.waiting import until, waiting_on
from tests.workflow.scene import LONG, Gates, echo, fail, reaches, recorded


class Service:
    def __init__(self):
        self.is_up, self.keys = False, {}

    @activity
    def use(self, name):
        self.keys.setdefault(name, []).append(current_activity().key)
        if not self.is_up and name != "safe":
            raise OSError(name)
        return name


@pytest.fixture
def service():
    return Service()


@pytest.fixture
def redrive(start, service):
    """Lets a call fail, then mends the service and redrives it, with restarts around that."""

    def redrive(call, *code):
        reaches(start(call, service, *code), "failed")
        service.is_up = True
        start(call, service, *code).redrive()
        return start(call, service, *code)

    return redrive


@workflow
async def single(ctx, name):
    return await Service.use(name)


def test_only_the_failed_calls_of_a_gather_run_again_with_their_keys(redrive, service):
    @workflow
    async def several(ctx):
        return await ctx.gather(*map(Service.use, ["a", "safe", "b"]))

    assert redrive(several()).result() == ["a", "safe", "b"]
    assert len(service.keys["safe"]) == 1
    assert len(service.keys["a"]) > len(set(service.keys["a"])) == 1


def test_a_failed_child_is_redriven_with_its_parent(redrive, service):
    @workflow
    async def parent(ctx):
        return await ctx.gather(single("a"), single("safe"))

    assert redrive(parent(), single).result() == ["a", "safe"]
    assert len(set(service.keys["a"])) == len(service.keys["safe"]) == 1


def test_a_child_that_the_failure_cancelled_carries_on(redrive, start):
    @workflow
    async def child(ctx):
        return await ctx.receive("go")

    @workflow
    async def parent(ctx):
        task = ctx.call(child(), id="child")
        return await Service.use("a"), await task

    handle = redrive(parent(), child)
    start.engine.get("child").send("go", 1)
    assert handle.result() == ("a", 1)


def test_a_child_that_an_operator_cancelled_stays_cancelled(start):
    @workflow
    async def child(ctx):
        await ctx.receive("go")

    @workflow
    async def parent(ctx):
        await ctx.call(child(), id="child")

    handle = start(parent(), child)
    until(lambda: list(start.engine.instances(workflow="child")))
    cancelled = start.engine.get("child")
    waiting_on(cancelled, "signal")
    cancelled.cancel()
    reaches(handle, "failed")
    with pytest.raises(Refused, match=r"'child' .* cancelled from outside"):
        start(parent(), child).redrive()
    assert start.engine.get("child").info().status == "cancelled"


def test_an_activity_that_the_workflow_cancelled_does_not_run_again(start, gates):
    def version(divisor):
        @workflow(name="flow", fail_on=(ZeroDivisionError,))
        async def flow(ctx):
            task = ctx.call(Gates.wait("a"))
            await ctx.receive("go")
            task.cancel()
            await ctx.sleep(0)
            1 / divisor
            await ctx.receive("end")

        return flow()

    handle = start(version(0))
    gates.reach("a")
    handle.send("go")
    reaches(handle, "failed")
    handle = start(version(1))
    handle.redrive()
    assert [wait.kind for wait in handle.info().waiting_on] == ["signal"]


def test_a_failed_send_is_made_again(start):
    sender = workflow(lambda ctx: ctx.send("other", "go", 1), name="sender")
    reaches(start(sender()), "failed")
    handle = start(sender(), receiver)
    other = start.engine.start(receiver(), id="other")
    handle.redrive()
    assert (handle.result(), other.result()) == (None, 1)


@pytest.fixture
def about_to_fail(start, clock):
    """Once it is resumed, it sends to "other" and times out before it hears how that went."""

    @workflow
    async def sender(ctx):
        end = ctx.receive("end", timeout=LONG)
        await ctx.receive("begin")
        sent = ctx.send("other", "go", 1)
        await end
        await sent

    handle = start(sender(), receiver)
    handle.pause()
    handle.send("begin")
    clock.advance(LONG + 1)
    handle.send("end")
    return handle


@workflow
async def receiver(ctx):
    return await ctx.receive("go")


def test_a_send_that_was_refused_after_the_failure_is_made_again(start, about_to_fail):
    about_to_fail.resume()
    reaches(about_to_fail, "failed")
    other = start.engine.start(receiver(), id="other")
    about_to_fail.redrive()
    assert (about_to_fail.result(), other.result(timeout=5)) == (None, 1)


def test_a_send_whose_refusal_is_still_on_its_way_is_not_called_delivered(start, about_to_fail):
    in_one_turn = [
        (kind(about_to_fail._ref), lambda answer: None, None) for kind in (Resume, Redrive)
    ]
    start.engine._parts.driver.loop.requests.extend(in_one_turn)
    with pytest.raises(WorkflowFailed, match="no instance 'other'"):
        about_to_fail.result()


@pytest.mark.parametrize("limit", ["timeout", "total_timeout", "receive"])
def test_a_timeout_starts_again(start, clock, limit):
    @workflow(**({} if limit == "receive" else {limit: LONG}))
    async def brief(ctx):
        return await ctx.receive("go", timeout=LONG if limit == "receive" else None)

    handle = start(brief())
    clock.advance(LONG + 1)
    reaches(handle, "failed")
    handle = start(brief())
    handle.redrive()
    handle.send("go", 1)
    assert handle.result() == 1


def test_mended_code_takes_over_with_the_unread_signals(start):
    def version(divisor):
        @workflow(name="flow", fail_on=(ZeroDivisionError,))
        async def flow(ctx):
            return await ctx.receive("go") / divisor, await ctx.receive("early")

        return flow()

    handle = start(version(0))
    handle.send("early", "kept")
    handle.send("go", 6)
    reaches(handle, "failed")
    handle = start(version(2))
    handle.redrive()
    assert handle.result() == (3, "kept")


async def cleans_up(ctx):
    try:
        await fail("no")
    finally:
        await echo("cleanup")


async def undoes_a_failure(ctx):
    ctx.undo(echo("undo"))
    await fail("no")


async def undoes_a_bug(ctx):
    ctx.undo(echo("undo"))
    raise ValueError


async def abandons(ctx):
    ctx.call(Gates.wait("a"), on_parent_close="abandon")
    await fail("no")


async def has_a_child_that_undid(ctx):
    await workflow.named("undoes_a_bug")()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (cleans_up, "followed the failure"),
        (undoes_a_failure, "undos have run"),
        (undoes_a_bug, "undos have run"),
        (abandons, "abandoned activities"),
        (has_a_child_that_undid, "undos have run"),
    ],
)
def test_a_failure_that_was_acted_on_is_not_redriven(start, body, reason):
    child = [] if body is undoes_a_bug else [workflow(undoes_a_bug)]
    handle = start(workflow(body)(), *child)
    reaches(handle, "failed")
    with pytest.raises(Refused, match=reason):
        handle.redrive()
    assert len(handle.runs()) == 1


def test_an_open_instance_and_a_child_whose_failure_was_taken_are_not_redriven(start, service):
    @workflow
    async def parent(ctx):
        ctx.call(single("a"), id="child")
        await ctx.receive("go")

    handle = start(parent(), single, service)
    recorded(handle, "child_failed")
    with pytest.raises(Refused, match="only a failed one"):
        handle.redrive()
    with pytest.raises(Refused, match="redrive the parent"):
        start.engine.get("child").redrive()


def test_a_parent_whose_unfinished_child_was_purged_is_not_redriven(start):
    @workflow
    async def child(ctx):
        await ctx.receive("never")

    @workflow
    async def parent(ctx):
        ctx.call(child(), id="child", on_parent_close="terminate")
        await ctx.sleep(0)
        raise ValueError

    handle = start(parent(), child)
    with pytest.raises(WorkflowFailed):
        handle.result()
    start.engine.get("child").purge()
    with pytest.raises(Refused, match="'child' has been purged"):
        handle.redrive()
