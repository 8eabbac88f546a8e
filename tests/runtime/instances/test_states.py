"""An instance's table of states, and that nothing else changes what a state is made from."""

import itertools
import typing

import pytest

from durable_actors import (
    Cancelled,
    Engine,
    Refused,
    Retry,
    Status,
    WorkflowCancelled,
    activity,
    maintenance,
    workflow,
)
from durable_actors.hosts.reader import Reader
from durable_actors.model.events import Closed, Created
from durable_actors.runtime.instances import states
from durable_actors.runtime.instances.states import TRANSITIONS, State
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.rows import Record

NEW = Record("it", "flow", "run", 0.0)
CREATED = Created("flow", b"", "run")
BLOCKS = State.DRIFT, State.BUG, State.OBSTACLE, State.DAMAGE
EXAMPLES = [
    states.BeginRun(CREATED),
    states.SetPause(True),
    states.SetPause(False),
    *(states.Block(state, "why") for state in BLOCKS),
    states.TryAgain(),
    states.Recover(),
    states.CatchUp(),
    states.AwaitPayloads(),
    states.EndPayloadIO(),
    states.Postpone(),
    states.Proceed(),
    states.End(Closed("failed"), RunState(CREATED, 0.0), 1.0),
    states.Reopen(is_for_undos=False),
    states.Delete(),
]


def reachable(is_offline):
    """Every state that the table leads to, with each record that it can have there."""
    found = [(states.state_of(NEW, is_offline), NEW)]
    for state, record in found:
        for each in EXAMPLES:
            # Only an instance that is stored as blocked is told to try again.
            is_sensible = type(each) is not states.TryAgain or record.status is Status.BLOCKED
            if is_sensible and type(each) in TRANSITIONS[state]:
                following = states.after(state, record, each, is_offline)
                found += [following] * (following not in found)
    return found


def test_every_state_is_reached_and_every_transition_is_in_the_table():
    assert {state for state, _ in reachable(False) + reachable(True)} == set(State)
    listed = set(itertools.chain(*TRANSITIONS.values()))
    assert listed == set(states.Transition.__subclasses__()) == set(map(type, EXAMPLES))


@pytest.mark.parametrize("is_offline", [False, True])
def test_the_stored_status_always_agrees_with_the_state(is_offline):
    expected = {
        State.RUNNING: Status.RUNNING,
        State.PAUSED: Status.PAUSED,
        **dict.fromkeys([*BLOCKS, State.RETRYING, State.RESUMING], Status.BLOCKED),
        **dict.fromkeys([State.CLOSED, State.PURGED], Status.FAILED),
    }
    for state, record in reachable(is_offline):
        assert record.status is expected.get(state, record.status), state
        if record.status is not Status.BLOCKED:
            assert record.is_paused is (record.status is Status.PAUSED), state
        assert bool(record.reason) is (record.status is Status.BLOCKED), state


def test_a_transition_that_the_table_lacks_is_an_error():
    with pytest.raises(AssertionError, match="Delete cannot happen in the state running"):
        states.after(State.RUNNING, NEW, states.Delete(), False)


def test_a_state_is_made_from_nothing_that_can_be_amended():
    amendable = typing.get_type_hints(states.Bookkeeping).keys()
    assert amendable < set(Record.__struct_fields__)
    assert amendable.isdisjoint({"status", "reason", "is_paused", "slow_code", "closed"})
    with pytest.raises(AttributeError):
        NEW.status = Status.PAUSED


def test_the_pause_of_a_salvage_ends_no_block(tmp_path):
    @workflow
    async def buggy(ctx, word):
        return {}[word]

    with Engine(tmp_path / "old", [buggy]) as engine:
        engine.start(buggy("sound"), "blocked")
        engine.start(buggy("word-of-b"), "damaged")
        engine.start(buggy("sound"), "last")
    data = tmp_path / "old" / "data.mdb"
    data.write_bytes(data.read_bytes().replace(b"word-of-b", b"WORD-OF-B"))
    assert "blocked" in maintenance.salvage(tmp_path / "old", tmp_path / "new").paused
    with Reader(tmp_path / "new") as reader:
        assert reader.get("blocked").info().status == "blocked"


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_cancel_reaches_the_cleanup_of_a_workflow_that_keeps_continuing(open_engine, is_paused):
    released = []

    @activity
    def release(total: int) -> None:
        released.append(total)

    @workflow
    async def counter(ctx, total: int):
        try:
            total += await ctx.receive("add")
        except Cancelled:
            await release(total)
            raise
        ctx.continue_as_new(counter(total))

    handle = open_engine(counter, release).start(counter(0))
    if is_paused:
        handle.pause()
    handle.send_many("add", [1] * 200)
    handle.cancel()
    if is_paused:
        handle = open_engine(counter, release).get(handle.id)
        handle.resume()
    with pytest.raises(WorkflowCancelled):
        handle.result(10)
    assert released == [200 - handle.info().unread_signals.get("add", 0)]


def test_a_cancel_that_is_held_behind_a_failure_ends_the_retry(open_engine):
    @workflow(retry=Retry(attempts=3))
    async def flow(ctx):
        raise ValueError(await ctx.receive("fail"))

    handle = open_engine(flow).start(flow())
    handle.pause()
    handle.send("fail")
    handle.cancel()
    handle.resume()
    assert handle.info().status == "cancelled"


def test_a_query_of_one_that_was_started_paused_is_refused(open_engine):
    @workflow
    async def flow(ctx):
        ctx.on_query("q", lambda: 1)
        await ctx.receive("never")

    handle = open_engine(flow).start(flow(), paused=True)
    with pytest.raises(Refused, match="is paused, and has not started"):
        handle.query("q")
    handle.resume()
    assert handle.query("q") == 1
