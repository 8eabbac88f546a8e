"""What blocks an instance, what does not, and that eviction is neither."""

import asyncio
import contextlib
import dataclasses
import gc
from dataclasses import make_dataclass

import pytest

from durable_actors import Blocked, Signal, UpdateFailed, WorkflowCancelled, activity, workflow
from tests.waiting import kinds, waiting_on
from tests.workflow.scene import LONG, Gates, echo, fail, reaches, recorded, scheduled


def version(*steps):
    """A workflow that awaits each step, then the signal "go", and compensates any error."""

    @workflow
    async def flow(ctx):
        try:
            for step in steps:
                await step(ctx)
            return await ctx.receive("go")
        except BaseException:
            await echo("compensation")
            raise

    return flow()


def one(ctx):
    return echo(1)


def nap(ctx):
    return ctx.sleep(0)


def blocked(handle, reason):
    with pytest.raises(Blocked, match=reason):
        handle.result(10)
    assert "compensation" not in scheduled(handle)
    return handle.info().reason


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ((nap, one), "now sleeps"),
        ((one, one, nap), "now calls activity 'echo'"),
        ((one,), "where the history sleeps"),
        ((lambda ctx: echo(2), nap), "other arguments"),
        ((lambda ctx: echo(True), nap), "other arguments"),
        ((lambda ctx: fail(1), nap), "now calls activity 'fail'"),
        ((lambda ctx: ctx.gather(echo(1), echo(1)), nap), "the history does not"),
        ((one, lambda ctx: ctx.record(int)), "ctx.record"),
        ((one, lambda ctx: 1 / 0), "the history sleeps"),
    ],
)
def test_changed_code_blocks_until_good_code_is_back(start, steps, reason):
    waiting_on(start(version(one, nap)), "signal")
    handle = start(version(*steps))
    before = kinds(handle)
    handle.send("go", "kept")
    text = blocked(handle, reason)
    assert "test_drift.py:" in text
    assert kinds(handle) == [*before, "signal_received"]
    assert start(version(one, nap)).result() == "kept"


def test_an_exception_before_the_history_is_used_up_blocks(start):
    waiting_on(start(version(one)), "signal")
    blocked(start(workflow(lambda ctx: int("x"), name="flow")()), "raises ValueError")


def test_missing_code_blocks(start, open_engine):
    waiting_on(start(version(one)), "signal")
    blocked(open_engine().get("it"), "'flow' is not registered")
    waiting_on(start(version(one)), "signal")


def test_a_child_without_code_blocks_its_parent_until_it_is_registered(start):
    def call(ctx):
        return workflow.named("absent")()

    blocked(start(version(call)), "'absent' is not registered")
    waiting_on(start(version(call), workflow(lambda ctx: 1, name="absent")), "signal")


@pytest.mark.parametrize("what", ["argument", "result", "signal"])
def test_an_accepted_value_that_no_longer_fits_blocks(start, open_engine, what):
    def code(**types):
        @activity
        def step() -> types.get("result", str):
            return "text"

        @workflow
        async def flow(ctx, value: types.get("argument", str)):
            await ctx.receive(Signal("a", types.get("signal", str)))
            await step()
            await ctx.receive("go")

        return flow, step

    handle = open_engine(*code()).start(workflow.named("flow")("text"), signal=("a", "text"))
    waiting_on(handle, "signal", "go")
    with pytest.raises(Blocked, match=r"fit.*test_drift|test_drift.*fit"):
        open_engine(*code(**{what: int})).get(handle.id).result(10)


def run_asyncio(ctx):
    with contextlib.closing(asyncio.sleep(0)) as coroutine:
        asyncio.run(coroutine)


@pytest.mark.parametrize(
    "step",
    [
        lambda ctx: asyncio.sleep(0),
        lambda ctx: asyncio.sleep(1),
        lambda ctx: asyncio.gather(),
        lambda ctx: asyncio.Event().wait(),
        lambda ctx: asyncio.to_thread(int),
        lambda ctx: asyncio.timeout(1),
        lambda ctx: asyncio.TaskGroup().__aenter__(),
        lambda ctx: ctx.spawn(asyncio.sleep(1)),
        run_asyncio,
    ],
)
def test_asyncio_blocks_and_cannot_be_caught(start, step):
    blocked(start(version(one, step)), "asyncio")


def test_results_timers_and_a_cancel_queue_while_blocked(start, gates):
    def work(ctx):
        return ctx.gather(Gates.wait("a"), ctx.sleep(0.1), ctx.sleep(LONG))

    waiting_on(start(version(one, work)), "activity", "Gates.wait")
    handle = start(version(nap))
    blocked(handle, "now sleeps")
    gates.opened.add("a")
    recorded(handle, "activity_completed", 2)
    recorded(handle, "timer_fired")
    handle.cancel()
    assert handle.info().status == "blocked"
    handle = start(version(one, work))
    with pytest.raises(WorkflowCancelled):
        handle.result()
    assert scheduled(handle) == [1, "a", "compensation"]


def test_terminate_acts_on_a_blocked_instance(start):
    handle = start(version(lambda ctx: asyncio.sleep(0)))
    reaches(handle, "blocked")
    handle.terminate()
    assert handle.info().status == "terminated"


def test_resume_tries_again(start):
    steps = [lambda ctx: asyncio.sleep(0)]
    handle = start(version(one, lambda ctx: steps[0](ctx)))
    handle.send("go", "kept")
    blocked(handle, "asyncio")
    handle.resume()
    blocked(handle, "asyncio")
    steps[0] = nap
    handle.resume()
    assert handle.result() == "kept"


def test_drift_from_looping_over_a_set_suggests_sorted(start):
    waiting_on(start(version(lambda ctx: ctx.gather(*map(echo, set([0, 8]))))), "signal")
    blocked(start(version(lambda ctx: ctx.gather(*map(echo, set([8, 0]))))), "sorted")


Old = make_dataclass("Order", [("item", str)])
New = make_dataclass("Order", [("item", str), ("count", int, 1)])


@activity(name="ship")
def old_ship(order: Old, tags: set[int]): ...


@activity(name="ship", timeout=60)
def new_ship(order: New, tags: set[int], fast: bool = False): ...


@pytest.mark.parametrize(
    "step",
    [
        lambda ctx: new_ship(New("a"), set([0, 8])),
        lambda ctx: new_ship(New("a"), set([8, 0])),
        lambda ctx: new_ship(tags={0, 8}, order=New("a")),
        lambda ctx: new_ship(New("a", 1), {0, 8}, False),
        lambda ctx: ctx.call(new_ship(New("a"), {0, 8}), total_timeout=5),
    ],
    ids=["defaults", "set order", "keywords", "spelled out", "options"],
)
def test_harmless_changes_are_not_drift(start, step):
    waiting_on(start(version(lambda ctx: old_ship(Old("a"), set([0, 8])), nap), old_ship), "signal")
    handle = start(version(step, lambda ctx: ctx.sleep(LONG)), new_ship)
    handle.send("go", 1)
    assert handle.result() == 1


@pytest.mark.parametrize("style", ["async", "generator"])
def test_eviction_schedules_logs_and_warns_of_nothing(start, caplog, style):
    async def later(value):
        return await echo(value)

    async def coroutine(ctx):
        kept = [later("coroutine"), echo("call")]
        limited = ctx.gather(Gates.wait("a"), later("limited"), limit=1)
        try:
            with ctx.shield():
                await ctx.receive("go")
                await ctx.receive("go")
        finally:
            ctx.log.warning("leaving")
            limited.cancel()
            await ctx.gather(*kept)

    def generator(ctx):
        try:
            yield [ctx.receive("go"), ctx.receive("go")]
        finally:
            ctx.log.warning("leaving")
            yield [later("coroutine"), echo("call")]

    flow = workflow(coroutine if style == "async" else generator)
    handle = start(flow(), cache_size=0)
    handle.send("go")
    handle = start(flow(), cache_size=0)
    gc.collect()
    assert {*scheduled(handle)} <= {"a"}
    assert caplog.messages == []
    handle.send("go")
    handle.result()
    assert sorted({*scheduled(handle)} - {"a"}) == ["call", "coroutine"]
    assert caplog.messages == ["[it] leaving"]


@dataclasses.dataclass
class Receipt:
    cents: int
    notes: frozenset[str] = frozenset()


def account(fee=0, limit=250, error=ValueError, receipt=Receipt):
    @workflow(name="account")
    async def account(ctx):
        cents = 0

        def add(amount) -> receipt:
            nonlocal cents
            if cents + amount > limit:
                raise error(f"over {limit}")
            cents += amount - fee
            return receipt(cents)

        ctx.on_update("add", add)
        await ctx.receive("go")

    return account()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"fee": 1}, "now gives another result than it did"),
        ({"limit": 150}, "now raises ValueError: over 150, and in the history it succeeded"),
        ({"limit": 300}, "now succeeds, and in the history it failed"),
        ({"limit": 299, "error": OSError}, None),
        ({"receipt": dataclasses.make_dataclass("New", [("vat", int, 0)], bases=(Receipt,))}, None),
    ],
)
def test_replay_compares_the_results_of_updates(start, change, reason):
    handle = start(account())
    handle.update("add", 100), handle.update("add", 100)
    with pytest.raises(UpdateFailed):
        handle.update("add", 100)
    handle = start(account(**change))
    if reason is not None:
        blocked(handle, rf"update 'add' at test_drift.py:\d+ {reason}")
        handle = start(account())
    assert handle.update("add", 1)["cents"] == 201
