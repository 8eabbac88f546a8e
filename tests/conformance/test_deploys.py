"""What a bug, a fix and other changes of the code do to an open instance."""

import contextlib
import contextvars
import dataclasses
import decimal
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    ActivityFailed,
    Blocked,
    TimedOut,
    UpdateRejected,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on

#: Large enough for the journal on Temporal to keep only a digest.
LARGE = "x" * 5000


@activity
def echo(value):
    return value


@workflow
def child(ctx, value):
    return value


@workflow
async def sink(ctx):
    await ctx.receive("never")


def redeployed(host, handle, *code):
    """The instance under other code, once it has come as far as the signal "go"."""
    waiting_on(handle, "signal", "go")
    return host.open(*code).get(handle.id)


def block_reason(handle):
    with pytest.raises(Blocked) as caught:
        handle.result(PATIENCE)
    info = handle.info()
    assert info.status == "blocked"
    assert info.reason in str(caught.value)
    return info.reason


def result_once_fixed(handle):
    until(lambda: handle.info().status != "blocked", PATIENCE)
    return handle.result(PATIENCE)


def test_bugs_block_and_run_no_undo_and_fixed_code_carries_on(host):
    refunds = []

    @activity
    def refund():
        refunds.append(1)

    def version(key):
        @workflow(name="order")
        async def order(ctx, place):
            seen = []

            def look(where):
                if place == where:
                    seen.append({"paid": 5}[key])

            async def branch():
                await ctx.receive("go")
                look("branch")

            ctx.undo(refund())
            ctx.on_signal("note", lambda: look("handler"))
            ctx.spawn(branch())
            await ctx.receive("end")
            look("body")
            return seen

        return order

    typo = version("piad")
    engine = host.open(typo, refund)
    handles = [engine.start(typo(place)) for place in ("body", "branch", "handler")]
    for handle in handles:
        for name in ("note", "go", "end"):
            handle.send(name)
        assert "test_deploys.py" in (reason := block_reason(handle))
        assert "KeyError: 'piad'" in reason
    engine = host.open(version("paid"), refund)
    assert [result_once_fixed(engine.get(each.id)) for each in handles] == [[5]] * 3
    assert not refunds


def test_an_update_that_meets_a_bug_is_answered_by_fixed_code(host):
    def version(key):
        @workflow(name="account")
        async def account(ctx):
            ctx.on_update("read", lambda: {"balance": 3}[key])
            await ctx.receive("go")

        return account

    handle = host.start(version("blaance")())
    waiting_on(handle, "signal")
    with pytest.raises(TimeoutError):
        handle.update("read", key="first", timeout=0)
    assert "KeyError" in block_reason(handle)
    with pytest.raises(Blocked, match="KeyError"):
        handle.update("read", timeout=PATIENCE)
    handle = host.open(version("balance")).get(handle.id)
    until(lambda: handle.info().status == "running", PATIENCE)
    assert handle.update_result("first", timeout=PATIENCE) == 3


def test_fail_on_makes_a_bug_a_failure(host):
    @workflow(fail_on=(KeyError,))
    def strict(ctx):
        return {}["absent"]

    with pytest.raises(WorkflowFailed, match="KeyError"):
        host.run(strict())


def test_another_error_of_a_signal_handler_fails_the_run_and_runs_its_undos(host):
    undone = []

    @activity
    def undo():
        undone.append(1)

    def refuse():
        raise ValueError("no such order")

    @workflow
    async def flow(ctx):
        ctx.undo(undo())
        ctx.on_signal("order", refuse)
        await ctx.receive("never")

    handle = host.start(flow(), undo)
    handle.send("order")
    with pytest.raises(WorkflowFailed, match="no such order"):
        handle.result(PATIENCE)
    assert undone == [1]


def test_each_branch_has_its_own_context_variables(host):
    tenant = contextvars.ContextVar("tenant")

    @workflow
    async def flow(ctx):
        async def work(name, digits):
            tenant.set(name)
            decimal.getcontext().prec = digits
            await echo(None)
            return [tenant.get(), str(decimal.Decimal(1) / 3)]

        return await ctx.gather(work("a", 2), work("b", 4))

    assert list(host.run(flow(), echo)) == [["a", "0.33"], ["b", "0.3333"]]


def test_a_negative_sleep_or_timeout_means_now(host):
    @workflow
    async def late(ctx):
        await ctx.sleep(-5)
        try:
            await ctx.receive("never", timeout=-5)
        except TimedOut:
            await ctx.receive("go")
            return "late"

    handle = host.start(late())
    until(lambda: [wait.name for wait in handle.info().waiting_on] == ["go"])
    handle = host.open(late).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == "late"


@pytest.fixture
def declined_in(monkeypatch):
    def declined_in(name):
        module = types.ModuleType(name)
        module.Declined = type("Declined", (Exception,), {"__module__": name})
        monkeypatch.setitem(sys.modules, name, module)
        return module.Declined

    return declined_in


@pytest.mark.parametrize("was_same", [True, False])
def test_an_answer_of_matches_outlives_a_move_of_the_class(host, declined_in, was_same):
    raised, other = declined_in("bank_errors"), declined_in("shop_errors")

    @activity(retry=None)
    def charge():
        raise raised

    @workflow
    async def flow(ctx):
        try:
            await charge()
        except ActivityFailed as error:
            answer = error.matches(asked)
        await ctx.receive("go")
        return answer

    asked = raised if was_same else other
    handle = host.start(flow(), charge)
    waiting_on(handle, "signal")
    host.close()
    # Asked afresh, each would now give the opposite answer.
    asked = other
    if not was_same:
        del sys.modules["bank_errors"].Declined
    handle = host.open(flow, charge).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) is was_same


def test_a_call_of_an_unregistered_namesake_blocks(host):
    def elsewhere():
        @activity
        def echo(value):
            return "the other one"

        return echo

    namesake = elsewhere()

    @workflow
    async def flow(ctx):
        return await namesake(1)

    assert "would run in its place" in block_reason(host.start(flow(), echo))


@pytest.mark.parametrize("padding", ["", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("kind", ["activity", "child", "send"])
def test_changed_arguments_block(host, kind, padding):
    def version(item):
        @workflow(name="order")
        async def order(ctx, target):
            if kind == "send":
                await ctx.send(target, "item", item + padding)
            else:
                await (echo if kind == "activity" else child)(item + padding)
            await ctx.receive("go")

        return order

    before = version("tea")
    engine = host.open(before, echo, child, sink)
    handle = engine.start(before(engine.start(sink()).id))
    handle = redeployed(host, handle, version("car"), echo, child, sink)
    handle.send("go")
    assert "with other arguments" in block_reason(handle)


@pytest.mark.parametrize("padding", ["", LARGE], ids=["small", "large"])
def test_a_changed_update_result_blocks(host, padding):
    def version(fee):
        @workflow(name="account")
        async def account(ctx):
            ctx.on_update("deposit", lambda amount: [amount - fee, padding])
            await ctx.receive("go")

        return account

    handle = host.start(version(0)())
    assert handle.update("deposit", 100, timeout=PATIENCE)[0] == 100
    handle = redeployed(host, handle, version(1))
    handle.send("go")
    assert "now gives another result" in block_reason(handle)


@pytest.mark.parametrize("padding", ["", LARGE], ids=["small", "large"])
def test_harmless_changes_of_values_replay(host, padding):
    def version(is_new):
        fields = [("note", str), *[("gift", bool, False)] * is_new]
        line = dataclasses.make_dataclass("Line", fields)
        prices = dict(sorted({"a": 1, "b": padding}.items(), reverse=is_new))

        def old_pack(item, prices): ...
        def new_pack(item, prices, wrapped=False): ...

        fn = new_pack if is_new else old_pack
        fn.__annotations__ = {"item": line}
        pack = activity(name="pack")(fn)

        @workflow(name="order")
        async def order(ctx, target):
            ctx.on_update("prices", lambda: prices)
            await (pack(line(padding), prices=prices) if is_new else pack(line(padding), prices))
            await child(prices)
            await ctx.send(target, "prices", prices)
            await ctx.receive("go")
            return is_new

        return order, pack, child, sink

    engine = host.open(*(code := version(False)))
    handle = engine.start(code[0](engine.start(sink()).id))
    handle.update("prices", timeout=PATIENCE)
    handle = redeployed(host, handle, *version(True))
    handle.send("go")
    assert handle.result(PATIENCE) is True


def test_changed_options_labels_streams_and_validators_replay(host):
    @workflow(name="order")
    async def before(ctx):
        added = []
        ctx.on_update("add", added.append, validate=lambda n: n > 0)
        ctx.set_memo(old=True)
        ctx.publish("log", "first")
        await echo(1)
        await ctx.receive("go")
        ctx.publish("log", "last")
        return added

    @workflow(name="order", timeout=600)
    async def after(ctx):
        added = []
        ctx.on_update("add", added.append, validate=lambda n: n < 0)
        ctx.set_tags(new=True)
        ctx.publish("log", "other")
        ctx.publish("log", "more")
        await ctx.call(echo(1), total_timeout=60)
        await ctx.receive("go", timeout=600)
        ctx.publish("log", "last")
        return added

    def add(amount):
        try:
            handle.update("add", amount, timeout=PATIENCE)
        except UpdateRejected:
            return False
        return True

    handle = host.start(before(), echo)
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(add, [1, -1, 1, -1])) == [True, False, True, False]
    handle = redeployed(host, handle, after, echo)
    handle.send("go")
    assert handle.result(PATIENCE) == [1, 1]
    assert list(handle.stream("log")) == ["first", "last"]
    assert (handle.info().memo, handle.info().tags) == ({"old": True}, {})


@pytest.mark.parametrize("option", ["timeout", "total_timeout"])
def test_an_activity_whose_time_has_run_out_is_not_started(host, option):
    ran = []

    @activity
    def charge():
        ran.append(True)

    @workflow
    async def late(ctx):
        try:
            await ctx.call(charge(), **{option: -1})
        except ActivityFailed as error:
            return [error.matches((KeyError, (TimedOut,))), await echo("after")]

    assert host.run(late(), charge, echo) == [True, "after"]
    assert not ran


@pytest.mark.parametrize("is_named", [False, True])
def test_a_call_waits_for_a_worker_that_can_take_its_arguments(host, caplog, is_named):
    @activity(name="ship")
    def declared(order: str) -> str: ...

    @activity(name="ship")
    def newer(order: str, carrier: str) -> str:
        return "newer"

    @activity(name="ship")
    def older(order: str) -> str:
        return f"attempt {current_activity().attempt}"

    @workflow
    async def order(ctx):
        return await (activity.named("ship") if is_named else declared)("a")

    handle = host.open(order, newer).start(order())
    until(lambda: "do not fit the worker's code" in caplog.text)
    assert host.open(order, older).get(handle.id).result(PATIENCE) == "attempt 1"


def test_queue_timeout_ends_the_wait_for_a_worker_with_the_right_code(host):
    @activity(name="ship", queue_timeout=1)
    def declared(order: str) -> str: ...

    @activity(name="ship")
    def newer(order: str, carrier: str) -> str:
        return "newer"

    @workflow
    async def order(ctx):
        return await declared("a")

    with pytest.raises(WorkflowFailed, match="within its queue_timeout"):
        host.start(order(), newer).result(PATIENCE)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda ctx: ctx.sleep(60).result(),
        lambda ctx: current_activity(),
        lambda ctx: ctx.record(lambda: {}["missing"]).result(),
    ],
)
def test_a_misuse_of_the_library_or_a_bug_in_a_recorded_function_blocks(host, mistake):
    @workflow
    async def flow(ctx):
        ctx.undo(echo("refund"))
        mistake(ctx)

    assert "has a bug" in block_reason(host.start(flow(), echo))


def test_a_bug_in_a_recorded_function_blocks_even_if_it_is_met_in_a_later_step(host):
    @workflow(name="flow")
    async def buggy(ctx):
        ctx.undo(echo("refund"))
        found = ctx.record(lambda: {}["missing"])
        return await echo("step"), await found

    @workflow(name="flow")
    async def fixed(ctx):
        ctx.undo(echo("refund"))
        with contextlib.suppress(ActivityFailed):
            found = ctx.record(lambda: "found")
            return await echo("step"), await found
        return await ctx.record(lambda: "found later")

    handle = host.start(buggy(), echo)
    assert "KeyError: 'missing'. That failure is in its history" in block_reason(handle)
    handle = host.open(fixed, echo).get(handle.id)
    until(lambda: handle.info().closed, PATIENCE)
    assert handle.result() == "found later"


def test_a_failure_matches_its_class_after_the_module_was_renamed(host, declined_in, monkeypatch):
    @activity(retry=None)
    def charge():
        raise declined

    @workflow
    async def flow(ctx):
        try:
            await charge()
        except ActivityFailed as error:
            await ctx.receive("go")
            return error.matches(declined)

    declined = declined_in("old_errors")
    handle = host.start(flow(), charge)
    waiting_on(handle, "signal")
    host.close()
    declined = declined_in("new_errors")
    monkeypatch.delitem(sys.modules, "old_errors")
    handle = host.open(flow, charge).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) is True
