import re
from datetime import timedelta

import pytest

from durable_actors import (
    Refused,
    Retry,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.testing import VirtualEngine
from tests.waiting import kinds
from tests.workflow.scene import LONG, Gates, echo, fail, reaches, recorded, scheduled


async def steps(ctx):
    ctx.undo(echo("first"))
    ctx.undo(fail("second"), retry=None)
    ctx.undo(echo("discarded")).discard()
    ctx.undo(Gates.wait("third"))
    order = await ctx.receive("order")
    if order == "continue":
        ctx.continue_as_new(trip())
    if order == "fail":
        raise ValueError


trip = workflow(steps, name="trip", fail_on=(Refused,))


@pytest.mark.parametrize("ending", ["fail", "cancel", "timeout", "continue"])
def test_undos_run_last_first_through_a_restart_a_cancel_and_a_failure(start, gates, ending):
    flow = workflow(steps, name="trip", timeout=0.01) if ending == "timeout" else trip
    handle = start(flow())
    if ending != "timeout":
        handle.cancel() if ending == "cancel" else handle.send("order", ending)
    gates.reach("third")
    handle = start(flow())
    handle.cancel()
    gates.opened.add("third")
    info = reaches(handle, "cancelled" if ending == "cancel" else "failed")
    assert scheduled(handle) == ["third", "second", "first"]
    assert "the undo activity 'fail'" in info.notes[0]


@pytest.mark.parametrize("ending", ["completed", "terminated", "blocked"])
def test_no_undo_runs_unless_the_run_goes_wrong(start, ending):
    start(trip())
    handle = start(workflow(lambda ctx: 1 / 0, name="trip")() if ending == "blocked" else trip())
    handle.terminate() if ending == "terminated" else handle.send("order")
    reaches(handle, ending)
    assert scheduled(handle) == []


def test_undos_wait_for_running_attempts_to_stop(start, gates):
    @workflow
    async def hasty(ctx):
        ctx.undo(echo("undo"))
        ctx.call(Gates.wait("step"))
        await ctx.receive("go")
        raise ValueError

    handle = start(hasty())
    gates.reach("step")
    handle.send("go")
    with pytest.raises(WorkflowFailed):
        handle.result()
    events = kinds(handle)
    assert events.index("activity_cancelled") < events.index("undoing")


def test_a_run_that_ended_before_its_timeout_while_paused_completes(start, clock):
    flow = workflow(steps, name="trip", timeout=LONG)
    handle = start(flow())
    handle.pause()
    handle.send("order")
    clock.advance(LONG)
    handle.info()  # makes the engine look at the clock
    recorded(handle, "cancel_requested")
    handle.resume()
    assert handle.result() is None


class Bank:
    """Refunds fail for as long as their name is in `down`."""

    def __init__(self, *down):
        self.down, self.keys, self.done = set(down), {}, []

    @activity
    def refund(self, name):
        self.keys.setdefault(name, set()).add(current_activity().key)
        if name in self.down:
            raise ConnectionError(name)
        self.done.append(name)


@workflow
async def give_back(ctx):
    await Bank.refund("child 1")
    await Bank.refund("child 2")


def saga(**options):
    @workflow(name="saga", **options)
    async def saga(ctx, with_child=False):
        for name in "abc":
            ctx.undo(Bank.refund(name))
        if with_child:
            ctx.undo(give_back())
        await ctx.receive("go")
        raise ValueError("no such address")

    return saga


def ended(handle):
    with pytest.raises((WorkflowFailed, WorkflowCancelled)):
        handle.result()
    return handle.info()


@pytest.mark.parametrize("name", ["b", "child 2"])
def test_an_undo_outlasts_a_blip_and_repeats_nothing(name):
    bank, flow = Bank(name), saga()
    with VirtualEngine([flow, give_back, bank]) as engine:
        handle = engine.start(flow(True), signal=("go", None))
        engine.advance(120)
        bank.down.clear()
        info = ended(handle)
    assert bank.done == ["child 1", "child 2", "c", "b", "a"]
    assert (info.reason, info.has_undos_left) == ("ValueError: no such address", False)


@pytest.mark.parametrize("ending", ["failed", "cancelled", "timeout"])
def test_undos_that_still_fail_are_named_found_and_redriven_with_their_keys(ending):
    bank, flow = Bank("a", "c", "child 2"), saga(timeout=60, retry=Retry())
    with VirtualEngine([flow, give_back, bank]) as engine:
        handle, began = engine.start(flow(True)), engine.now
        if ending != "timeout":
            handle.cancel() if ending == "cancelled" else handle.send("go")
        info = ended(handle)
        assert engine.now - began > 3 * timedelta(minutes=3)
        assert (
            len(re.findall(r"the undo \w+ '[\w.]+' at test_undos.py:\d+ failed", info.reason)) == 3
        )
        assert [each.id for each in engine.instances(tags={"durable.undo": "failed"})] == [info.id]
        for mended, done in [("c", ["c"]), ("a", ["a"]), ("child 2", ["child 2"])]:
            bank.down.remove(mended)
            bank.done.clear()
            engine.restart()
            handle.redrive()
            assert ended(handle).status == info.status
            assert bank.done == done
        assert all(len(keys) == 1 for keys in bank.keys.values())
        assert "undo" not in handle.info().reason
        assert not list(engine.instances(tags={"durable.undo": "failed"}))
        with pytest.raises(Refused):
            handle.redrive()


def test_undos_that_cleanup_timeout_cuts_short_can_be_redriven():
    bank, flow = Bank("b"), saga(cleanup_timeout=30)
    with VirtualEngine([flow, bank]) as engine:
        handle = engine.start(flow())
        handle.cancel()
        assert ended(handle).reason.count("did not finish") == 2
        bank.down.clear()
        handle.redrive()
        assert not ended(handle).has_undos_left
    assert (bank.done, len(bank.keys["b"])) == (["c", "b", "a"], 1)


def test_a_child_that_is_redriven_with_its_parent_is_no_longer_tagged_for_its_undos():
    @workflow(cleanup_timeout=1)
    async def child(ctx):
        ctx.undo(echo("undo"))
        with ctx.shield():
            await ctx.receive("go")

    @workflow
    async def parent(ctx):
        await ctx.call(child(), id="child", timeout=5)

    with VirtualEngine([parent, child, echo]) as engine:
        handle = engine.start(parent())
        assert ended(handle).status == "failed"
        assert engine.get("child").info().has_undos_left
        handle.redrive()
        engine.get("child").send("go", None)
        handle.result()
        assert not list(engine.instances(tags={"durable.undo": "failed"}))


def test_a_redrive_of_undos_does_not_repeat_an_abandoned_activity():
    @workflow
    async def flow(ctx):
        ctx.call(Bank.refund("abandoned"), on_parent_close="abandon", retry=Retry(first_delay=60))
        ctx.undo(Bank.refund("a"), retry=None)
        raise ValueError

    bank = Bank("a", "abandoned")
    with VirtualEngine([flow, bank]) as engine:
        handle = engine.start(flow())
        bank.down.clear()
        with pytest.raises(Refused, match="abandoned activities"):
            handle.redrive()
        engine.advance(100)
        handle.redrive()
        assert not ended(handle).has_undos_left
    assert bank.done == ["abandoned", "a"]


@workflow
async def give_back_audited(ctx):
    try:
        await Bank.refund("child")
    finally:
        await Bank.refund("audit")


@workflow
async def give_back_through(ctx):
    await give_back_audited()


@pytest.mark.parametrize("child", [give_back_audited, give_back_through])
def test_an_undo_that_cannot_be_redriven_says_why(child):
    @workflow
    async def flow(ctx):
        ctx.undo(Bank.refund("a"))
        ctx.undo(child())
        raise ValueError

    bank = Bank("a", "child")
    with VirtualEngine([flow, give_back_audited, give_back_through, bank]) as engine:
        handle = engine.start(flow())
        ended(handle)
        bank.down.clear()
        handle.redrive()
        assert "followed the failure" in ended(handle).reason
        with pytest.raises(Refused, match=r"no undo of .* followed the failure"):
            handle.redrive()
        assert handle.info().has_undos_left
    assert bank.done == ["audit", "a"]


def test_an_activity_that_declines_retries_is_tried_once_as_an_undo_too():
    @activity(retry=None)
    def refund() -> None:
        raise ConnectionError

    @workflow
    async def flow(ctx):
        ctx.undo(refund())
        raise ValueError

    with VirtualEngine([flow, refund]) as engine:
        assert ended(engine.start(flow())).has_undos_left
        assert len(engine.calls(refund)) == 1
