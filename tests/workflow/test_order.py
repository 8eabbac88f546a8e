import time
from datetime import UTC, datetime, timedelta

import pytest

from durable_actors import (
    ActivityFailed,
    BadValue,
    Blocked,
    Flow,
    Refused,
    WorkflowFailed,
    workflow,
)
from tests.waiting import kinds, until, waiting_on
from tests.workflow.scene import LONG, Gates, echo, fail, recorded, scheduled


def test_branches_run_first_in_first_out_until_all_are_blocked(start):
    @workflow
    async def flow(ctx):
        order, go = [], ctx.receive("go")

        async def branch(name):
            order.append(name)
            await go
            order.append(name.upper())

        branches = [ctx.spawn(branch(name)) for name in "abc"]
        order.append("-")
        await ctx.gather(*branches)
        return "".join(order)

    waiting_on(start(flow()), "signal")
    handle = start(flow())
    handle.send("go")
    assert handle.result() == "-abcABC"


def test_a_late_race_goes_to_what_settled_first_in_the_history(start, gates):
    @workflow
    async def flow(ctx):
        tasks = [ctx.call(Gates.wait(name)) for name in "abc"]
        await ctx.receive("go")
        return (await ctx.race(*tasks)).result()

    handle = start(flow())
    for count, name in enumerate("bca", 1):
        gates.opened.add(name)
        recorded(handle, "activity_completed", count)
    handle = start(flow())
    handle.send("go")
    assert handle.result() == "b"


def test_a_race_cancels_nothing(start, gates):
    @workflow
    async def flow(ctx):
        slow = ctx.call(Gates.wait("slow"))
        await ctx.race(slow, ctx.sleep(0))
        return await slow

    handle = start(flow())
    recorded(handle, "timer_fired")
    gates.opened.add("slow")
    assert handle.result() == "slow"


def test_gather_waits_for_all_then_raises_the_first_failure_in_argument_order(start, gates):
    @workflow
    async def flow(ctx):
        await ctx.gather(Gates.wait("first", error=True), fail("second"))

    handle = start(flow())
    recorded(handle, "activity_failed")
    assert handle.info().status == "running"
    gates.opened.add("first")
    with pytest.raises(WorkflowFailed, match="first"):
        handle.result()
    assert handle.info().notes == []


@pytest.mark.parametrize(("tolerant", "started"), [(False, [1, "x"]), (True, [1, "x", 3])])
def test_a_failure_stops_a_limited_gather_unless_it_returns_exceptions(start, tolerant, started):
    @workflow
    async def flow(ctx):
        try:
            got = await ctx.gather(echo(1), fail("x"), echo(3), limit=1, return_exceptions=tolerant)
        except ActivityFailed:
            return None
        return [type(item).__name__ for item in got]

    handle = start(flow())
    assert handle.result() == (["int", "ActivityFailed", "int"] if tolerant else None)
    assert scheduled(handle) == started


def test_a_limit_holds_across_a_restart(start, gates):
    @workflow
    async def flow(ctx):
        return await ctx.gather(*map(Gates.wait, "abcd"), limit=2), await ctx.gather()

    handle = start(flow())
    gates.opened.add("b")
    gates.reach("c")
    handle = start(flow())
    assert scheduled(handle) == list("abc")
    gates.opened.update("acd")
    assert handle.result() == (list("abcd"), [])


def test_loose_ends_are_logged_and_shown_unless_they_were_meant(start, caplog):
    @workflow
    async def flow(ctx):
        ctx.call(fail("unheard"))
        ctx.call(Gates.wait("forgotten"))
        ctx.call(Gates.wait("meant"), on_parent_close="cancel")
        ctx.sleep(LONG)
        await ctx.race(Gates.wait("loser"), ctx.receive("go"))

    handle = start(flow())
    recorded(handle, "activity_failed")
    handle.send("go")
    handle.result()
    unheard, forgotten = handle.info().notes
    assert "unheard" in unheard
    assert "cancelled because the run closed" in forgotten
    assert handle.info().waiting_on == []
    until(lambda: unheard in caplog.text and forgotten in caplog.text)


def test_a_generator_yields_calls_tasks_generators_and_nested_lists(start):
    def twice(value):
        return 2 * (yield from echo(value))

    @workflow
    def flow(ctx) -> Flow[list]:
        yield from ctx.sleep(0)
        try:
            yield fail("x")
        except ActivityFailed:
            return (yield [echo(1), [twice(1), [], [ctx.receive("go")]]])

    handle = start(flow())
    recorded(handle, "activity_completed", 2)
    handle = start(flow())
    handle.send("go", 3)
    assert handle.result(10) == [1, [2, [], [3]]]


@pytest.mark.parametrize("body", [lambda ctx: 7, lambda ctx: echo(7)], ids=["value", "call"])
def test_a_plain_function_is_a_workflow(start, body):
    assert start(workflow(body)()).result() == 7


def test_time_chance_and_recorded_values_are_the_same_after_a_restart(start):
    runs = []

    def once() -> int:
        runs.append(None)
        return time.time_ns()

    @workflow
    async def flow(ctx):
        before = ctx.now()
        drawn = (before, ctx.random.random(), ctx.uuid(), ctx.uuid(), await ctx.record(once))
        await echo(drawn)
        await ctx.receive("go")
        assert before <= ctx.now() and before.tzinfo is UTC
        return drawn

    waiting_on(start(flow()), "signal")
    handle = start(flow())
    handle.send("go")
    drawn = handle.result()
    assert scheduled(handle) == [drawn]
    assert drawn[2] != drawn[3]
    assert len(runs) == 1


def test_a_recorded_function_may_fail_but_may_not_use_the_context(start):
    @workflow
    async def flow(ctx):
        tasks = ctx.record(lambda: 1 / 0), ctx.record(lambda: ctx.sleep(1))
        await ctx.sleep(0)
        first, second = await ctx.gather(*tasks, return_exceptions=True)
        return first.matches(ZeroDivisionError), second.matches(Refused)

    assert start(flow()).result() == (True, True)


def test_the_log_names_the_instance_and_is_silent_on_replay(start, caplog):
    @workflow
    async def flow(ctx):
        ctx.log.warning("%d%% done", 0)
        await ctx.receive("go")
        ctx.log.warning("all done")

    waiting_on(start(flow()), "signal")
    handle = start(flow())
    handle.send("go")
    handle.result()
    assert caplog.messages == ["[it] 0% done", "[it] all done"]
    assert {(r.instance_id, r.filename) for r in caplog.records} == {("it", "test_order.py")}


def test_sleeps_end_in_due_order(start):
    @workflow
    async def flow(ctx):
        later = ctx.sleep(timedelta(milliseconds=20))
        past = ctx.sleep_until(ctx.now() - timedelta(days=1))
        winner = await ctx.race(later, past)
        await later
        return winner is past

    assert start(flow()).result()


@pytest.mark.parametrize(
    ("act", "error", "cause"),
    [
        (lambda ctx: ctx.sleep(float("nan")), BadValue, "NaN"),
        (lambda ctx: ctx.sleep("1"), BadValue, "seconds or a timedelta"),
        (lambda ctx: ctx.sleep_until(datetime(2030, 1, 1)), BadValue, "naive"),
        (lambda ctx: ctx.receive(""), BadValue, "empty"),
        (lambda ctx: ctx.send("", "go"), BadValue, "empty"),
        (lambda ctx: ctx.send("other", "go", object()), BadValue, "value of signal 'go'"),
        (lambda ctx: ctx.race(), BadValue, "nothing to race"),
        (lambda ctx: ctx.gather([echo(1)]), TypeError, "unpack it"),
        (lambda ctx: ctx.gather(echo(1), limit=0), BadValue, "limit"),
        (lambda ctx: ctx.call(echo), TypeError, "takes a call"),
        (lambda ctx: ctx.call(echo(1), timeout="1"), BadValue, "seconds or a timedelta"),
        (lambda ctx: ctx.call(echo(1), id="x"), TypeError, "no option 'id'"),
        (lambda ctx: ctx.call(echo(1), on_parent_close="terminate"), BadValue, "terminated"),
        (lambda ctx: ctx.call(echo("x" * 2000)), BadValue, "max_value_size"),
        (lambda ctx: ctx.spawn(echo(1)), TypeError, "coroutine or generator"),
        (lambda ctx: ctx.record(1), TypeError, "plain function"),
        (lambda ctx: ctx.continue_as_new(echo(1)), TypeError, "call of a workflow"),
    ],
)
def test_bad_input_is_raised_at_its_call_and_changes_nothing(start, act, error, cause):
    @workflow
    async def flow(ctx):
        try:
            act(ctx)
        except error as raised:
            return str(raised)

    handle = start(flow(), max_value_size=1000)
    assert cause in handle.result()
    assert kinds(handle) == ["created", "started", "completed"]


@pytest.mark.parametrize("value", [object(), "x" * 2000], ids=["unstorable", "too big"])
def test_a_result_that_cannot_be_stored_blocks_the_instance(start, value):
    with pytest.raises(Blocked, match=r"test_order.py:\d+: BadValue: the result of"):
        start(workflow(lambda ctx: value)(), max_value_size=1000).result()
