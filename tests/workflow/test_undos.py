import pytest

from durable_actors import WorkflowFailed, workflow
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


trip = workflow(steps, name="trip")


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
