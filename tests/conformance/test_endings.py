import pytest

from durable_actors import (
    Cancelled,
    Retry,
    TimedOut,
    WorkflowCancelled,
    WorkflowFailed,
    WorkflowTerminated,
    activity,
    current_activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE
from tests.waiting import until


class Diary:
    def __init__(self):
        self.lines = []

    @activity
    def write(self, line):
        self.lines.append(line)
        if line == "bad undo":
            raise OSError


@pytest.fixture
def diary():
    return Diary()


@workflow
async def tidy(ctx):
    try:
        await Diary.write("began")
        await ctx.receive("never")
    except Cancelled as error:
        await Diary.write(f"cleaned after {error.cause}")
        raise


def test_an_exception_fails_the_instance(host):
    @workflow
    async def broken(ctx):
        raise FileNotFoundError("gone")

    handle = host.start(broken())
    with pytest.raises(WorkflowFailed) as raised:
        handle.result(PATIENCE)
    assert raised.value.matches(OSError)
    assert handle.info().status == "failed"


def test_a_cancelled_workflow_cleans_up(host, diary):
    handle = host.start(tidy(), diary)
    until(lambda: diary.lines)
    handle.cancel()
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    assert diary.lines == ["began", "cleaned after cancel"]
    assert handle.info().status == "cancelled"


def test_a_cancel_reaches_a_running_activity(host):
    seen = []

    @activity(heartbeat_timeout=2)
    def long():
        this = current_activity()
        seen.append("running")
        until(lambda: this.heartbeat() or this.cancelled)
        seen.append("told")

    @workflow
    async def work(ctx):
        await long()

    handle = host.start(work(), long)
    until(lambda: seen)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    until(lambda: seen == ["running", "told"])


def test_a_cancel_reaches_a_child(host, diary):
    @workflow
    async def parent(ctx):
        await tidy()

    handle = host.start(parent(), tidy, diary)
    until(lambda: diary.lines)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    until(lambda: diary.lines == ["began", "cleaned after cancel"])


def test_a_shield_holds_a_cancel_back(host, diary):
    @workflow
    async def careful(ctx):
        with ctx.shield():
            await Diary.write("began")
            await Diary.write(await ctx.receive("line"))
        await ctx.receive("never")

    handle = host.start(careful(), diary)
    until(lambda: diary.lines)
    handle.cancel()
    handle.send("line", "finished")
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    assert diary.lines == ["began", "finished"]


def test_terminate_runs_no_cleanup(host, diary):
    handle = host.start(tidy(), diary)
    until(lambda: diary.lines)
    handle.terminate("enough")
    with pytest.raises(WorkflowTerminated, match="enough"):
        handle.result(PATIENCE)
    assert (handle.info().status, diary.lines) == ("terminated", ["began"])


@pytest.mark.parametrize("limit", ["timeout", "total_timeout"])
def test_a_workflow_that_times_out_cleans_up_and_fails(host, diary, limit):
    @workflow(**{limit: 0.2})
    async def slow(ctx):
        try:
            await ctx.receive("never")
        except Cancelled as error:
            await Diary.write(error.cause)
            raise

    with pytest.raises(WorkflowFailed) as raised:
        host.run(slow(), diary)
    assert raised.value.matches(TimedOut)
    assert diary.lines == ["timeout"]


def test_cleanup_timeout_ends_a_cleanup_that_hangs(host, diary):
    @workflow(cleanup_timeout=0.1)
    async def stubborn(ctx):
        try:
            await Diary.write("began")
            await ctx.receive("never")
        finally:
            await ctx.receive("never")

    handle = host.start(stubborn(), diary)
    until(lambda: diary.lines)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)


def test_each_attempt_of_a_workflow_is_a_new_run(host, diary):
    @workflow(retry=Retry(attempts=2, first_delay=0.01))
    async def unlucky(ctx):
        await Diary.write(ctx.run_id)
        raise OSError

    with pytest.raises(WorkflowFailed) as raised:
        host.run(unlucky(), diary)
    assert raised.value.attempts == len(set(diary.lines)) == 2


def test_undos_run_in_reverse_and_past_one_that_fails(host, diary):
    @workflow
    async def saga(ctx):
        ctx.undo(Diary.write("first"))
        ctx.undo(Diary.write("discarded")).discard()
        ctx.undo(Diary.write("bad undo"), retry=None)
        ctx.undo(Diary.write("last"))
        raise ValueError

    with pytest.raises(WorkflowFailed) as raised:
        host.run(saga(), diary)
    assert raised.value.matches(ValueError)
    assert diary.lines == ["last", "bad undo", "first"]


@pytest.mark.parametrize("ending, lines", [("cancel", ["done", "undone"]), ("return", ["done"])])
def test_undos_follow_a_cancel_and_not_a_return(host, diary, ending, lines):
    @workflow
    async def saga(ctx):
        ctx.undo(Diary.write("undone"))
        await Diary.write("done")
        await ctx.receive("go")

    handle = host.start(saga(), diary)
    until(lambda: diary.lines)
    if ending == "cancel":
        handle.cancel()
    else:
        handle.send("go")
    until(lambda: not handle.info().status.is_open)
    assert diary.lines == lines


def test_continue_as_new_carries_unread_signals_and_keys(host):
    @workflow
    async def relay(ctx, heard, runs):
        if len(heard) == 3:
            return heard, len(runs)
        if not heard:
            await ctx.receive("go")
        ctx.continue_as_new(relay([*heard, await ctx.receive("word")], runs | {ctx.run_id}))

    handle = host.start(relay([], set()))
    handle.send("word", "a", key="a")
    handle.send("word", "b", key="b")
    handle.send("go")
    until(lambda: handle.info().run == 3)
    handle.send("word", "again", key="a")
    handle.send("word", "c")
    assert handle.result(PATIENCE) == (["a", "b", "c"], 3)
