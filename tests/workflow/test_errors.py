"""Errors that a workflow catches: their real classes, groups, and classes that are unusual."""

import asyncio
import sys
from dataclasses import dataclass
from datetime import timedelta
from types import ModuleType

import pytest

from durable_actors import (
    ActivityFailed,
    NonRetryable,
    Retry,
    RetryLater,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.testing import VirtualEngine
from tests.waiting import until, waiting_on
from tests.workflow.scene import echo, reaches


@pytest.fixture
def define(monkeypatch):
    """Makes a class `Error` in a module of the name given, and forgets any others."""

    def define(name, forget=()):
        for old in forget:
            monkeypatch.delitem(sys.modules, old)
        module = ModuleType(name)
        module.Error = type("Error", (Exception,), {"__module__": name})
        monkeypatch.setitem(sys.modules, name, module)
        return module.Error

    return define


def raising(error, **options):
    def work():
        raise error

    return activity(work, name="work", **options)


def sorting(*kinds):
    @workflow(name="flow")
    async def flow(ctx):
        try:
            await activity.named("work")()
        except ActivityFailed as error:
            answers = await echo([error.matches(kind) for kind in kinds])
        await ctx.receive("go")
        return answers

    return flow()


def test_matches_tells_namesakes_apart_and_replays_the_same_once_both_have_moved(start, define):
    ours, theirs = define("shop"), define("driver")
    waiting_on(start(sorting(ours, theirs), raising(theirs())), "signal")
    handle = start(sorting(define("shop2", ["shop"]), define("driver2", ["driver"])))
    handle.send("go")
    assert handle.result() == [False, True]


@pytest.mark.parametrize("is_reexported", [False, True])
def test_a_failure_from_before_a_move_matches_the_moved_class(start, define, is_reexported):
    old = define("shop")
    handle = start(workflow(lambda ctx: activity.named("work")(), name="flow")(), raising(old()))
    with pytest.raises(WorkflowFailed) as raised:
        handle.result()
    new = define("shop.errors")
    assert not raised.value.matches(new)
    del sys.modules["shop"].Error
    if is_reexported:
        sys.modules["shop"].Error = new
    assert raised.value.matches(new)


def attempts_of(error, **retry):
    work = raising(error, retry=Retry(jitter=0, **retry))
    with VirtualEngine([work, flow := workflow(lambda ctx: work(), name="flow")]) as engine:
        began = engine.now
        with pytest.raises(WorkflowFailed) as raised:
            engine.start(flow()).result()
        return raised.value.failure, len(engine.calls(work)), engine.now - began


def test_never_takes_the_real_class_and_no_namesake(define):
    ours, theirs = define("shop"), define("driver")
    assert attempts_of(type("Sub", (ours,), {})(), never=ours)[1] == 1
    assert attempts_of(type("Sub", (theirs,), {})(), never=ours)[1] == 3
    assert attempts_of(type("NonRetryable", (Exception,), {})())[1] == 3


def grouped(*errors):
    return ExceptionGroup("outer", [ExceptionGroup("inner", list(errors))])


def test_what_is_final_is_so_in_a_group_of_any_size():
    noise = [ConnectionError(n) for n in range(1000)]
    assert attempts_of(grouped(*noise, NonRetryable("no")))[1] == 1
    assert attempts_of(grouped(*noise, PermissionError()), never=(PermissionError,))[1] == 1
    failure, attempts, _ = attempts_of(grouped(*noise))
    assert (attempts, failure.matches(OSError), failure.matches(KeyError)) == (3, True, False)


def test_the_longest_retry_later_in_a_group_counts():
    error = grouped(RetryLater("a", 100), RetryLater("b", timedelta(minutes=5)), OSError())
    assert attempts_of(error, attempts=2)[2] == timedelta(minutes=5)


def test_a_group_of_activity_failures_matches_their_causes_and_can_be_redriven(start):
    @activity
    def work(name):
        if current_activity().key not in tried:
            tried.add(current_activity().key)
            raise PermissionError(name)
        return name

    @workflow
    async def flow(ctx):
        results = await ctx.gather(work("a"), work("b"), return_exceptions=True)
        if errors := [each for each in results if isinstance(each, Exception)]:
            raise ExceptionGroup("some failed", errors)
        return results

    tried = set()
    handle = start(flow(), work)
    with pytest.raises(WorkflowFailed) as raised:
        handle.result()
    assert raised.value.matches(PermissionError)
    handle.redrive()
    assert handle.result() == ["a", "b"]


def test_an_activity_that_is_cancelled_inside_a_task_group_is_cancelled(start):
    @activity
    async def work():
        try:
            began.append(True)
            await asyncio.sleep(3600)
        except* asyncio.CancelledError:
            raise

    @workflow
    async def flow(ctx):
        ctx.undo(echo("undone"))
        await work()

    began = []
    handle = start(flow(), work)
    until(lambda: began)
    handle.cancel()
    assert reaches(handle, "cancelled").notes == []


@dataclass(frozen=True)
class Frozen(Exception):
    code: int


class Empty(Exception):
    def __len__(self):
        return 0


@pytest.mark.parametrize("kind", [Frozen, Empty])
@pytest.mark.parametrize("place", ["result", "shield", "predicate", "record", "gather"])
def test_an_unusual_exception_is_still_raised(start, kind, place):
    def throw():
        raise kind(1)

    async def branch():
        throw()

    @workflow
    async def flow(ctx):
        match place:
            case "result":
                (await ctx.race(branch())).result()
            case "shield":
                with ctx.shield():
                    throw()
            case "predicate":
                await ctx.wait_until(throw)
            case "record":
                await ctx.record(throw)
            case "gather":
                await ctx.gather(branch())

    with pytest.raises(WorkflowFailed) as raised:
        start(flow()).result()
    assert raised.value.matches(kind)
