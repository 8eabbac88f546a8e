"""Unread signals are stored once, and read as they are taken. These count bytes and steps."""

import contextlib
import itertools
import os
import random
from dataclasses import dataclass

import pytest

from durable_actors import (
    BadValue,
    Blocked,
    Context,
    Engine,
    Refused,
    Retention,
    Retry,
    Signal,
    StoreFull,
    TimedOut,
    WorkflowFailed,
    activity,
    maintenance,
    testing,
    workflow,
)
from durable_actors.codecs import Encrypt, Offload
from durable_actors.runtime.instances import signals
from durable_actors.runtime.turn import pacing
from durable_actors.store.store import Store
from durable_actors.workflow.machine import Machine
from tests.waiting import kinds, until, waiting_on

add = Signal("add", int)


@workflow
async def counter(ctx: Context, total: int) -> int:
    step = await ctx.receive(add)
    if step == 0:
        return total
    ctx.continue_as_new(counter(total + step))


@workflow
async def collect(ctx: Context, seen: list, per_run: int) -> list:
    for _ in range(per_run):
        if (item := await ctx.receive("item")) is None:
            return seen
        seen.append(item)
    ctx.continue_as_new(collect(seen, per_run))


@activity
def upload(batch: bytes) -> int:
    return len(batch)


@workflow
async def outbox(ctx: Context, total: int) -> int:
    for _ in range(50):
        if not (batch := await ctx.receive("batch")):
            return total
        total += await upload(batch)
    ctx.continue_as_new(outbox(total))


@pytest.fixture
def steps(monkeypatch):
    taken, step = [], Machine.step

    def counted(machine, event, wall):
        taken.append(type(event).__name__)
        return step(machine, event, wall)

    monkeypatch.setattr(Machine, "step", counted)
    return taken


@pytest.fixture
def commits(monkeypatch):
    """The bytes of history and rows in each commit."""
    sizes, commit = [], Store.commit

    def measured(store, *arguments):
        rows = (value for table in store._pending.rows.values() for value in table.values())
        entries = (entry for log in store._pending.logs.values() for entry in log.entries)
        sizes.append(sum(len(each or b"") for each in (*rows, *entries)))
        commit(store, *arguments)

    monkeypatch.setattr(Store, "commit", measured)
    return sizes


def backed_up(engine, call, signal, values, **options):
    handle = engine.start(call, paused=True, **options)
    handle.send_many(signal, values)
    return handle


@pytest.mark.no_audit
def test_ten_times_the_backlog_takes_ten_times_the_steps_and_bytes(open_engine, steps, commits):
    engine, costs = open_engine(counter), []
    for count in (100, 1_000):
        handle = backed_up(engine, counter(0), add, [1] * count + [0])
        del steps[:], commits[:]
        handle.resume()
        assert handle.result() == count
        costs.append((len(steps), sum(commits)))
    assert [large / small < 11 for small, large in zip(*costs, strict=True)] == [True, True]


@pytest.mark.no_audit
@pytest.mark.parametrize("share", [0.5, 1])
def test_a_backlog_that_fills_a_bounded_store_drains(open_engine, commits, share):
    most, sent = 8 * 2**20, 0
    engine = open_engine(outbox, upload, max_size=most, retention=Retention(count=1))
    handle = engine.start(outbox(0), paused=True)
    try:
        while sent < share * most:
            handle.send_many("batch", [os.urandom(10_000) for _ in range(5)])
            sent += 50_000
    except StoreFull:
        assert share == 1
    del commits[:]
    handle.resume()
    until(lambda: not handle.info().unread_signals, timeout=60)
    handle.send("batch", b"")
    assert handle.result() == sent >= most / 2
    assert sum(commits) < 1.2 * sent


@pytest.mark.no_audit
def test_a_loop_over_a_backlog_is_spread_over_commits(open_engine, commits):
    @workflow
    async def drain(ctx: Context) -> int:
        await ctx.receive("go")
        total = 0
        while batch := await ctx.receive("batch"):
            total += len(batch)
        return total

    handle = open_engine(drain).start(drain())
    handle.send_many("batch", [*(os.urandom(10_000) for _ in range(500)), b""])
    waiting_on(handle, "signal", "go")
    del commits[:]
    handle.send("go")
    assert handle.result() == 5_000_000
    assert max(commits) < 1_200_000


@pytest.mark.parametrize("cache_size", [0, 10])
@pytest.mark.parametrize("per_run", [1, 7, 1_000])
def test_signals_keep_their_order_across_runs_and_restarts(open_engine, per_run, cache_size):
    handle = backed_up(open_engine(collect), collect([], per_run), "item", range(60), id="c")
    handle.resume()
    for first in range(60, 150, 30):
        handle = open_engine(collect, cache_size=cache_size).get("c")
        handle.send_many("item", range(first, first + 29))
        handle.send("item", first + 29)
    handle.send("item", None)
    assert handle.result() == list(range(150))
    assert handle.info().unread_signals == {}


def test_a_step_that_was_cut_for_the_backlog_goes_on_after_a_restart(open_engine, monkeypatch):
    handle = backed_up(open_engine(collect), collect([], 100), "item", [*range(50), None], id="c")
    with monkeypatch.context() as patch:
        patch.setattr(pacing, "PER_TURN", 0)
        patch.setattr(pacing, "LEAST_STEPS", 40)
        patch.setattr(pacing, "MOST_STEPS", 40)
        handle = open_engine(collect).get("c")
        handle.resume()
        assert "signal_taken" in kinds(handle)
        assert handle.info().status == "running"
    engine = open_engine(collect)
    until(lambda: list(engine.instances("completed")))  # nothing has touched it
    assert engine.get("c").result() == list(range(50))


@workflow
async def mixed(ctx: Context, seen: list, plan: list) -> list:
    """Takes signals in every way there is, a few in each run."""
    ways, *plan = plan
    for way in ways:
        if way == "handler":
            ctx.on_signal("c", seen.append)
            await ctx.sleep(0)
        elif way == "race":
            winner = await ctx.race(ctx.receive("a"), ctx.receive("b"), ctx.sleep(1))
            seen.append(winner.result())
        elif way == "both":
            seen += await ctx.gather(or_none(ctx, "b"), or_none(ctx, "a"))
        elif way == "forgotten":
            never = ctx.receive("never", timeout=1)
            await ctx.wait_until(never.done)
        else:
            seen.append(await or_none(ctx, way))
    if plan:
        ctx.continue_as_new(mixed(seen, plan))
    return seen


async def or_none(ctx, name):
    try:
        return await ctx.receive(name, timeout=1)
    except TimedOut:
        return None


@pytest.mark.parametrize("seed", range(25))
def test_a_backlog_is_taken_as_a_model_of_plain_queues_says(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(signals, "_MOST_IN_HISTORY", chance.choice([1, 3, 32]))
    ways = ["a", "b", "c", "race", "both", "forgotten"]
    plan = [chance.choices(ways, k=chance.randint(0, 4)) for _ in range(8)]
    plan[chance.randrange(3, 8)].append("handler")
    sent = [(chance.choice("abc"), number) for number in range(chance.randint(5, 40))]

    left, expected = list(sent), []

    def take(names):
        found = next((each for each in left if each[0] in names), None)
        return found and left.pop(left.index(found))[1]

    for way in (way for run in plan for way in run):
        if way == "handler":
            expected += iter(lambda: take("c"), None)
        elif way != "forgotten":
            expected += map(take, {"race": ["ab"], "both": "ba"}.get(way, way))

    with testing.VirtualEngine([mixed]) as engine:
        handle = engine.start(mixed([], plan), delay=1)
        for name, number in sent:
            handle.send(name, number)
        assert handle.result() == expected
        assert sum(handle.info().unread_signals.values()) == len(left)
        for run in handle.runs():
            testing.replay(handle.export(run), [mixed])


def test_info_and_the_limit_count_the_backlog(open_engine):
    engine = open_engine(counter, max_unread_signals=100)
    handle = engine.start(counter(0))
    handle.send_many("other", range(90))
    handle.send(add, 1)
    until(lambda: handle.info().run == 2)
    with pytest.raises(Refused, match=r"has 90 unread signals, and may have 100"):
        handle.send_many("more", range(11))
    handle.send_many("more", range(9))
    handle.send(add, 0)
    assert handle.result() == 1
    assert handle.info().unread_signals == {"other": 90, "more": 9}


def test_history_shows_each_value_in_the_run_that_took_it(open_engine):
    engine = open_engine(collect, keep_runs=10)
    handle = backed_up(engine, collect([], 40), "item", [*range(70), None])
    handle.resume()
    handle.result()
    received = [e.value for e in handle.history(2) if e.kind == "signal_received"]
    assert received == [*range(40, 70), None]
    assert kinds(handle, 1).count("signal_queued") == 39


def test_misfits_are_read_again_by_changed_code(open_engine):
    engine = open_engine(counter)
    handle = backed_up(engine, counter(0), "add", ["2"] * 50 + [1] * 50, id="c")
    handle.resume()
    until(lambda: handle.info().run == 51)
    info = handle.info()
    assert (info.unread_signals, info.set_aside_signals) == ({}, {"add": 50})
    assert "expected int" in info.notes[0]

    @workflow(name="counter")
    async def lenient(ctx: Context, total: int) -> int:
        step = int(await ctx.receive("add"))
        if step == 0:
            return total
        ctx.continue_as_new(lenient(total + step))

    handle = open_engine(lenient).get("c")
    handle.send("add", 1)
    until(lambda: not handle.info().set_aside_signals and not handle.info().unread_signals)
    handle.send("add", 0)
    assert handle.result() == 151


@pytest.mark.no_audit
def test_misfits_cost_a_run_nothing(open_engine, steps):
    handle = backed_up(open_engine(counter), counter(0), "add", ["x"] * 200 + [1] * 200 + [0])
    handle.resume()
    assert handle.result() == 200
    assert steps.count("SignalRead") < 700


def test_a_bug_keeps_the_signal_for_the_fixed_code(open_engine):
    def version(divisor):
        @workflow(name="sum")
        async def summing(ctx: Context, total: int) -> int:
            while (item := await ctx.receive("item")) is not None:
                total += item // divisor(item)
                if item == 10:
                    ctx.continue_as_new(summing(total))
            return total

        return summing

    buggy = version(lambda item: item != 45)
    handle = backed_up(open_engine(buggy), buggy(0), "item", range(50), id="s")
    handle.resume()
    with pytest.raises(Blocked, match="ZeroDivisionError"):
        handle.result()
    assert handle.info().unread_signals == {"item": 5}
    handle.send("item", None)
    assert open_engine(version(lambda item: 1)).get("s").result() == sum(range(50))


def test_a_new_handler_gets_the_backlog_and_is_no_drift(open_engine):
    def version(has_handler):
        @workflow(name="flow")
        async def flow(ctx: Context, is_first: bool) -> list:
            seen = []
            if has_handler and not is_first:
                ctx.on_signal("note", lambda value: seen.append(value))
            await ctx.receive("next")
            if is_first:
                ctx.continue_as_new(flow(False))
            return seen

        return flow

    old = version(False)
    handle = backed_up(open_engine(old), old(True), "note", range(3), id="f")
    handle.send("next")
    handle.resume()
    until(lambda: handle.info().run == 2 and waiting_on(handle, "signal"))
    handle = open_engine(version(True)).get("f")
    until(lambda: not handle.info().unread_signals)
    handle.send("next")
    assert handle.result() == [0, 1, 2]


def test_code_that_now_takes_a_queued_signal_has_drifted(open_engine):
    def version(is_changed):
        @workflow(name="flow")
        async def flow(ctx: Context) -> None:
            if is_changed:
                ctx.on_signal("late", lambda: None)
            await ctx.receive("never")

        return flow

    old = version(False)
    handle = open_engine(old).start(old(), id="f")
    handle.send_many("junk", range(40))
    handle.send("late")
    with pytest.raises(Blocked, match="now takes signal 'late'"):
        open_engine(version(True)).get("f").result()


@pytest.mark.parametrize("per_run", [20, 100])
def test_a_redrive_takes_the_signal_again_that_failed_the_run(open_engine, per_run):
    refused = {45}

    @workflow
    async def picky(ctx: Context, seen: list) -> list:
        for _ in range(per_run):
            winner = await ctx.race(ctx.receive("item"), ctx.receive("end"))
            if (item := winner.result()) is None:
                return seen
            if item in refused:
                raise ValueError(item)
            seen.append(item)
        ctx.continue_as_new(picky(seen))

    handle = backed_up(open_engine(picky), picky([]), "item", range(50))
    handle.send("end")
    handle.resume()
    with pytest.raises(WorkflowFailed):
        handle.result()
    assert handle.info().unread_signals == {"item": 4, "end": 1}
    refused.clear()
    handle.redrive()
    assert handle.result() == list(range(50))
    assert handle.info().unread_signals == {}


def test_a_signal_whose_handler_was_cut_short_goes_back_into_the_backlog(open_engine):
    run_ids = []

    @workflow(retry=Retry(attempts=3, first_delay=0.001))
    async def flaky(ctx: Context) -> list:
        run_ids.extend({ctx.run_id} - set(run_ids))
        seen, is_last = [], run_ids.index(ctx.run_id) == 2

        async def handle(value):
            await ctx.sleep(0 if is_last else 100)
            seen.append(value)

        ctx.on_signal("item", handle)
        await ctx.wait_until(lambda: len(seen) == 40, timeout=None if is_last else 0.05)
        return seen

    handle = backed_up(open_engine(flaky), flaky(), "item", range(40))
    handle.resume()
    assert handle.result() == list(range(40))


@workflow
async def one(ctx: Context) -> object:
    return await ctx.receive("item")


def replace(engine, value):
    return engine.start(one(), id="one", if_exists="replace", signal=("item", value))


@pytest.mark.no_audit
def test_a_replacement_inherits_the_backlog_without_a_copy(open_engine, commits):
    engine = open_engine(one)
    values = [os.urandom(10_000) for _ in range(100)]
    handle = backed_up(engine, one(), "item", values, id="one")
    handle.resume()
    assert handle.result() == values[0]
    assert replace(engine, b"").result() == values[1]
    del commits[:]
    assert [replace(engine, b"").result() for _ in range(10)] == values[2:12]
    assert sum(commits) < 10 * 25_000
    assert engine.get("one").info().unread_signals == {"item": 99}


def test_replacements_cannot_pile_signals_up_without_limit(open_engine):
    @workflow(name="one")
    def broken(ctx: Context) -> None:
        raise ValueError

    engine = open_engine(broken, max_unread_signals=3)
    with pytest.raises(Refused, match="has left 4 signals unread"):
        for number in range(5):
            handle = engine.start(broken(), id="one", if_exists="replace", signal=("item", number))
            until(lambda: handle.info().status == "failed")  # noqa: B023
    assert engine.get("one").info().unread_signals == {"item": 4}


def rows_of_backlogs(store):
    opened = Store(store)
    try:
        opened.fold()
        return sum(1 for _ in opened.scan(b"I"))
    finally:
        opened.close()


@pytest.mark.parametrize("way", ["purge", "replace"])
def test_the_backlog_goes_with_its_instance(open_engine, store, caplog, way):
    engine = open_engine(one)
    handle = backed_up(engine, one(), "item", range(100), id="one")
    handle.terminate()
    if way == "purge":
        handle.purge()
    else:
        assert replace(engine, "new").result() == "new"
        assert "100 unread of signal 'item'" in caplog.text
    engine.close()
    assert rows_of_backlogs(store) == 0


def test_queued_blobs_are_fetched_as_they_are_taken_and_then_deleted(open_engine, tmp_path):
    blobs = tmp_path / "blobs"
    engine = open_engine(outbox, upload, codec=Offload(blobs, threshold=1_000), keep_runs=1)
    handle = backed_up(engine, outbox(0), "batch", [os.urandom(2_000) for _ in range(110)])
    handle.resume()
    handle.send("batch", b"")
    assert handle.result() == 220_000
    until(lambda: len(list(blobs.iterdir())) == 20)  # the last run's signals and arguments
    handle.purge()
    until(lambda: not list(blobs.iterdir()))


def test_a_backlog_is_encrypted(open_engine, store):
    engine = open_engine(counter, codec=Encrypt({"k": os.urandom(32)}, "k"))
    handle = backed_up(engine, counter(0), "add", [*["sesame"] * 50, 1])
    handle.resume()
    until(lambda: handle.info().run == 2 and handle.info().set_aside_signals == {"add": 50})
    engine.close()
    assert b"sesame" not in (store / "data.mdb").read_bytes()


@pytest.mark.parametrize("tool", [maintenance.backup, maintenance.salvage])
def test_copies_keep_an_inherited_backlog_and_its_blobs(open_engine, store, tmp_path, tool):
    codec, values = Offload(tmp_path / "blobs", threshold=10), [bytes([n]) * 99 for n in range(40)]
    engine = open_engine(one, codec=codec)
    handle = backed_up(engine, one(), "item", values, id="one")
    handle.resume()
    handle.result()
    replace(engine, b"").result()
    engine.close()
    tool(store, tmp_path / "copy", codec=codec)
    maintenance.verify(tmp_path / "copy", codec=codec)
    with Engine(tmp_path / "copy", [one], codec=codec) as copy:
        assert [replace(copy, b"").result() for _ in range(38)] == values[2:]


def test_send_many_is_all_or_none(open_engine):
    handle = open_engine(collect, max_value_size=1_000).start(collect([], 100))
    with pytest.raises(BadValue, match="max_value_size"):
        handle.send_many("item", [1, bytes(2_000)])
    with pytest.raises(BadValue, match="value 1 of"):
        handle.send_many(Signal("item", int), [1, "two"])
    with pytest.raises(BadValue, match="and got str"):
        handle.send_many("item", "abc")
    handle.send_many("item", [])
    for _ in range(2):
        handle.send_many("item", (number for number in (1, 2)), key="once")
    handle.send("item", None)
    assert handle.result() == [1, 2]


@pytest.mark.parametrize("fail_on", [(), (AttributeError,)])
def test_a_typo_in_the_validation_of_a_signal_blocks(open_engine, fail_on):
    def version(method):
        @dataclass
        class Payment:
            reference: str

            def __post_init__(self):
                if not self.reference:
                    raise TypeError("it is empty")
                self.reference = getattr(self.reference, method)()

        @workflow(name="order", fail_on=fail_on)
        async def order(ctx: Context) -> str:
            return (await ctx.receive(Signal("paid", Payment))).reference

        return order

    buggy = version("stirp")
    handle = open_engine(buggy).start(buggy(), id="o")
    handle.send("paid", {"reference": ""})
    handle.send("paid", {"reference": " r1"})
    if fail_on:
        assert handle.info().set_aside_signals == {"paid": 2}
    else:
        assert "stirp" in handle.info().reason
        assert open_engine(version("strip")).get("o").result() == "r1"


@pytest.mark.no_audit
def test_a_full_backlog_leaves_room_for_the_histories_that_drain_it(open_engine):
    @workflow
    async def reverser(ctx: Context) -> None:
        for _ in range(30):
            await upload((await ctx.receive("batch"))[::-1])
        ctx.continue_as_new(reverser())

    handle = open_engine(reverser, upload, max_size=8 * 2**20).start(reverser(), paused=True)
    with pytest.raises(StoreFull):
        while True:
            handle.send("batch", os.urandom(10_000))
    assert handle.info().unread_signals["batch"] > 400
    handle.resume()
    until(lambda: not handle.info().unread_signals, timeout=50)


@pytest.mark.no_audit
def test_a_queued_signal_that_cannot_be_taken_blocks_only_its_instance(open_engine):
    engine = open_engine(outbox, upload, counter, max_size=32 * 2**20)
    handle = engine.start(outbox(0), paused=True, id="big")
    for size in (100_000, 3 * 2**20, 0):
        handle.send("batch", os.urandom(size))
    engine = open_engine(outbox, upload, counter, max_size=6 * 2**20)
    engine.get("big").resume()
    with pytest.raises(Blocked, match="no room for its next step"):
        engine.get("big").result()
    assert engine.start(counter(7), signal=(add, 0)).result() == 7
    handle = open_engine(outbox, upload, counter, max_size=32 * 2**20).get("big")
    assert handle.result() == 100_000 + 3 * 2**20


@workflow
async def batcher(ctx: Context, seen: list, ending: str, runs: int) -> list:
    got = []

    async def collector():
        while True:
            got.append(await ctx.receive("item"))

    task = ctx.spawn(collector())
    await ctx.receive("flush")
    if ending == "cancel":
        task.cancel()
    if runs > 1:
        ctx.continue_as_new(batcher(seen + got, ending, runs - 1))
    if ending == "raise" and not FIXED:
        raise ValueError
    return seen + got


FIXED = []


@pytest.mark.parametrize("count", [5, 100])
@pytest.mark.parametrize("ending", ["cancel", "drop"])
def test_a_branch_takes_no_signal_once_the_ending_is_fixed(ending, count):
    with testing.VirtualEngine([batcher]) as engine:
        handle = engine.start(batcher([], ending, 3), delay=1)
        handle.send_many("item", range(count))
        handle.send_many("flush", [None] * 3)
        assert (handle.result(), handle.info().unread_signals) == ([], {"item": count})


def test_a_failure_beside_a_branch_that_reads_the_backlog_is_redriven(open_engine, monkeypatch):
    handle = backed_up(open_engine(batcher), batcher([], "raise", 2), "flush", [None] * 2)
    handle.send_many("item", range(100))
    handle.resume()
    with pytest.raises(WorkflowFailed):
        handle.result()
    monkeypatch.setitem(globals(), "FIXED", [True])
    handle.redrive()
    assert (handle.result(), handle.info().unread_signals) == ([], {"item": 100})


@workflow
async def branching(ctx: Context, plans: list) -> list:
    trace = []

    async def branch(name, plan):
        for signals_ in plan:
            waits = [ctx.receive(each, timeout=1) for each in signals_]
            winner = await ctx.race(*waits) if len(waits) > 1 else waits[0]
            with contextlib.suppress(TimedOut):
                trace.append([name, await winner])

    ctx.on_signal("h", lambda value: trace.append(["handler", value]))
    tasks = [ctx.spawn(branch(*each)) for each in enumerate(plans[1:])]
    await branch("main", plans[0])
    await ctx.gather(*tasks)
    return trace


@pytest.mark.parametrize("seed", range(20))
def test_branches_run_in_the_same_order_wherever_the_signals_are(seed, monkeypatch):
    chance, traces = random.Random(seed), []
    plans = [[chance.choice(["a", "b", "c", "ab", "bc"]) for _ in range(5)] for _ in range(3)]
    sent = chance.choices("abch", k=16)
    for most in (1, 1_000):
        monkeypatch.setattr(signals, "_MOST_IN_HISTORY", most)
        with testing.VirtualEngine([branching]) as engine:
            handle = engine.start(branching(plans), delay=1)
            for number, name in enumerate(sent):
                handle.send(name, number)
            traces.append(handle.result())
    assert traces[0] == traces[1] != []


def test_a_batch_that_its_run_could_not_take_is_refused(open_engine):
    handle = open_engine(counter, max_events=1_000).start(counter(0))
    with pytest.raises(Refused, match="send fewer"):
        handle.send_many(add, [1] * 600)
    handle.send_many(add, [1] * 100 + [0])
    assert handle.result() == 100


@pytest.mark.no_audit
def test_the_backlogs_of_many_instances_drain_from_a_full_store(open_engine):
    engine = open_engine(outbox, upload, max_size=4 * 2**20)
    handles = [engine.start(outbox(0), paused=True) for _ in range(8)]
    with pytest.raises(StoreFull):
        for handle in itertools.cycle(handles):
            handle.send_many("batch", [os.urandom(1_000) for _ in range(5)])
    assert handles[0].info().unread_signals["batch"] > 150
    for handle in handles:
        handle.resume()
    until(lambda: not any(handle.info().unread_signals for handle in handles), timeout=50)


@pytest.mark.no_audit
def test_a_workflow_that_fills_the_backlog_of_another_is_refused_in_time(open_engine):
    @workflow
    async def producer(ctx: Context, sent: int) -> int:
        for count in range(10):
            try:
                await ctx.send("consumer", "batch", ctx.random.randbytes(10_000))
            except Refused:
                return sent + count
        ctx.continue_as_new(producer(sent + 10))

    engine = open_engine(outbox, upload, producer, max_size=4 * 2**20)
    consumer = engine.start(outbox(0), id="consumer", paused=True)
    sent = engine.start(producer(0)).result()
    consumer.resume()
    until(lambda: not consumer.info().unread_signals, timeout=50)
    consumer.send("batch", b"")
    assert consumer.result() == 10_000 * sent > 10**6


@pytest.mark.no_audit
def test_a_lowered_keep_runs_makes_room_at_once(open_engine):
    engine = open_engine(outbox, upload, max_size=4 * 2**20, keep_runs=100)
    handle = engine.start(outbox(0), id="o")
    assert not engine.status().refuses_work
    with pytest.raises(StoreFull, match="Lower keep_runs"):
        while True:
            handle.send("batch", os.urandom(10_000))
            waiting_on(handle, "signal")
    assert engine.status().refuses_work
    engine = open_engine(outbox, upload, max_size=4 * 2**20, keep_runs=1)
    assert engine.get("o").info().run > len(engine.get("o").runs()) == 1
    engine.get("o").send("batch", os.urandom(10_000))
    assert not engine.status().refuses_work


@pytest.mark.parametrize("size", [1_000, 10_000])
def test_one_long_run_drains_a_backlog_that_has_filled_the_store(open_engine, size):
    @workflow
    async def forward(ctx: Context) -> int:
        total = 0
        for _ in range(await ctx.receive("count")):
            total += await upload(await ctx.receive("batch"))
        return total

    engine = open_engine(forward, upload, max_size=3 * 2**20)
    handle, count = engine.start(forward()), 0
    with contextlib.suppress(StoreFull):
        while True:
            handle.send_many("batch", [os.urandom(size) for _ in range(30_000 // size)])
            count += 30_000 // size
    handle.send("count", count)
    assert handle.result(50) == count * size > 2**20


@workflow
async def forward(ctx: Context, has_handler: bool) -> None:
    news = []
    if has_handler:
        ctx.on_signal("online", news.append)
    await (ctx.wait_until(lambda: news) if has_handler else ctx.receive("online"))
    await ctx.receive("item")


def fill_up(handle):
    for count in (500, 20, 1):
        with pytest.raises((StoreFull, Refused)):
            while True:
                handle.send_many("item", [os.urandom(100) for _ in range(count)])


@pytest.mark.no_audit
@pytest.mark.parametrize("has_handler", [False, True])
@pytest.mark.parametrize("bound", [{"max_size": 3 * 2**20}, {"max_unread_signals": 600}])
def test_a_backlog_does_not_shut_out_the_signal_that_is_awaited(open_engine, bound, has_handler):
    handle = open_engine(forward, **bound).start(forward(has_handler))
    fill_up(handle)
    with pytest.raises((StoreFull, Refused)):
        handle.send("other", os.urandom(100))
    handle.send("online", os.urandom(100))
    handle.result(20)


@pytest.mark.no_audit
def test_a_full_backlog_fails_no_workflow_that_sends_to_another(open_engine):
    @workflow
    async def produce(ctx: Context) -> None:
        for number in range(50):
            await ctx.send("slow", "item", number)

    engine = open_engine(forward, produce, max_size=3 * 2**20)
    fill_up(engine.start(forward(False)))
    engine.start(forward(False), id="slow").send_many("item", [1, 2])
    engine.start(produce()).result(20)
    assert engine.get("slow").info().unread_signals == {"item": 52}


@pytest.mark.no_audit
def test_a_lowered_keep_runs_makes_room_although_the_instances_sleep(open_engine):
    @workflow
    async def poll(ctx: Context, data: bytes, left: int) -> None:
        if left:
            ctx.continue_as_new(poll(os.urandom(len(data)) if left > 1 else b"", left - 1))
        await ctx.sleep(86_400)

    def start():
        with contextlib.suppress(StoreFull):
            info = engine.start(poll(os.urandom(100_000), 3)).info
            until(lambda: info().status == "blocked" or info().run == 4)
            return info().run == 4

    engine = open_engine(poll, max_size=6 * 2**20, keep_runs=9)
    while start():
        pass
    engine = open_engine(poll, max_size=6 * 2**20, keep_runs=1)
    for _ in range(3):
        until(start)
