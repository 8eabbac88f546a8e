"""One instance's trouble does not hold up the others. These count commits, not seconds."""

import math
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    Blocked,
    Context,
    NonRetryable,
    NotFound,
    Refused,
    WorkflowFailed,
    activity,
    workflow,
)
from durable_actors.model.events import SignalReceived
from durable_actors.model.requests import Purge, Send
from durable_actors.model.values import ANY
from durable_actors.runtime.background.code_check import CodeCheck
from durable_actors.runtime.instances.redrive import plans as planning
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.turn import loading, outbox, pacing
from durable_actors.runtime.visibility import listing
from durable_actors.workflow.machine.mailbox import Mailbox
from tests.waiting import kinds, until, waiting_on


@activity
def mark() -> None: ...


@workflow
async def quick(ctx: Context) -> str:
    await mark()
    return "fine"


@pytest.fixture
def release():
    release = threading.Event()
    yield release
    release.set()


@pytest.mark.no_audit
def test_each_stuck_step_is_committed_before_the_next_begins(open_engine, release, monkeypatch):
    monkeypatch.setattr(pacing, "SUSPICION", 0.01)
    counts = []

    @workflow
    async def stuck(ctx: Context) -> None:
        counts.append(tables.count("blocked"))  # only a commit changes it
        release.wait()

    engine = open_engine(stuck, step_limit=0.2)
    tables = engine._parts.driver.loop.services.tables
    for handle in engine.start_many([stuck() for _ in range(4)]):
        with pytest.raises(Blocked, match="step_limit"):
            handle.result()
    assert counts == [0, 1, 2, 3]


@pytest.mark.no_audit
def test_other_instances_of_a_stuck_workflow_go_last(open_engine, release, clock, monkeypatch):
    monkeypatch.setattr(pacing, "SUSPICION", 1000)
    entered = []

    @workflow
    async def maybe(ctx: Context, sticks: bool) -> int:
        entered.append(sticks)
        if sticks:
            release.wait()
        return await ctx.receive("n")

    engine = open_engine(maybe, quick, mark, step_limit=0.2)
    _, sound, doomed, other = engine.start_many([maybe(True), maybe(False), maybe(True), quick()])
    assert other.result() == "fine"
    sound.send("n", 7)
    doomed.terminate()
    assert (entered, sound.info().status) == ([True], "running")
    clock.advance(1000)
    assert sound.result() == 7
    assert entered == [True, False]


@pytest.mark.no_audit
def test_an_instance_that_was_postponed_goes_on_after_a_restart(open_engine, release, monkeypatch):
    monkeypatch.setattr(pacing, "SUSPICION", 1000)

    @workflow
    async def maybe(ctx: Context, sticks: bool) -> str:
        if sticks:
            release.wait()
        return "done"

    _, sound = open_engine(maybe, step_limit=0.2).start_many([maybe(True), maybe(False)])
    engine = open_engine(maybe, step_limit=0.2)
    until(lambda: engine.status().instances["completed"] == 1)
    assert engine.get(sound.id).result() == "done"


def adder(seen, is_buggy=False):
    @workflow(name="adder")
    async def add(ctx: Context) -> int:
        total = 0
        ctx.on_query("total", lambda: total)
        while number := await ctx.receive("n"):
            seen(number)
            total += {}[number] if is_buggy and number == 40 else number
        return total

    return add


def fill(open_engine, is_buggy=False):
    add = adder(lambda number: None, is_buggy)
    handle = open_engine(add).start(add(), id="a")
    for number in range(1, 41):
        handle.send("n", number)


@pytest.fixture
def one_step_a_slice(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE", 0)
    monkeypatch.setattr(pacing, "LEAST_SLICE", 0)
    monkeypatch.setattr(CodeCheck, "due", lambda check: math.inf)  # its replays would be seen too


@pytest.mark.no_audit
@pytest.mark.parametrize("cache_size", [0, 10])
def test_a_long_replay_is_spread_over_turns(open_engine, one_step_a_slice, cache_size):
    fill(open_engine)
    turns = []
    engine = open_engine(
        adder(lambda number: turns.append(batch.now.elapsed)), cache_size=cache_size
    )
    batch = engine._parts.driver.loop.services.batch
    assert engine.get("a").query("total") == 820
    assert len(set(turns)) == len(turns) == 40


@pytest.mark.no_audit
def test_loading_a_long_run_is_spread_over_turns_and_keeps_requests_in_order(
    open_engine, one_step_a_slice, monkeypatch
):
    fill(open_engine)
    monkeypatch.setattr(loading, "EVENTS_PER_TURN", 10)
    monkeypatch.setattr(loading, "LEAST_EVENTS", 1)
    seen, entries, history = [], Counter(), Tables.history
    engine = open_engine(adder(seen.append))
    driver, ref = engine._parts.driver, engine.get("a")._ref

    def counted(*arguments):
        for entry in history(*arguments):
            entries[driver.loop.services.batch.now.elapsed] += 1
            yield entry

    monkeypatch.setattr(Tables, "history", counted)
    for number in (41, 42, 43, 0):
        driver.submit(Send(ref, SignalReceived("n", ANY.pack(number))), lambda answer: None)
    assert engine.get("a").result() == 946
    assert seen[-3:] == [41, 42, 43]
    assert max(entries.values()) < 12


def test_signals_that_come_during_a_replay_keep_their_order(open_engine, one_step_a_slice):
    fill(open_engine)
    seen = []
    handle = open_engine(adder(seen.append)).get("a")
    for number in (41, 42, 43, 0):
        handle.send("n", number)
    assert handle.result() == 946
    assert seen[-3:] == [41, 42, 43]


def test_a_result_waits_for_the_replay_of_fixed_code(open_engine, one_step_a_slice):
    fill(open_engine, is_buggy=True)
    handle = open_engine(adder(lambda number: None)).get("a")
    handle.send("n", 0)
    assert handle.result() == 820


@pytest.mark.no_audit
def test_a_wait_that_runs_out_during_that_replay_is_not_told_the_old_bug(
    open_engine, one_step_a_slice, release
):
    fill(open_engine, is_buggy=True)
    handle = open_engine(adder(lambda number: release.wait(0.02))).get("a")
    with pytest.raises(TimeoutError):
        handle.result(timeout=0)


@pytest.mark.no_audit
def test_the_query_of_a_closed_instance_is_spread_over_turns(open_engine, one_step_a_slice):
    fill(open_engine)
    turns = []
    engine = open_engine(adder(lambda number: turns.append(batch.now.elapsed)))
    batch, handle = engine._parts.driver.loop.services.batch, engine.get("a")
    handle.send("n", 0)
    handle.result()
    del turns[:]
    assert handle.query("total") == 820
    assert len(set(turns)) == len(turns) == 40
    until(lambda: engine.status().cache.count == 0)


@pytest.mark.no_audit
def test_held_inputs_are_spread_over_turns(open_engine, monkeypatch):
    monkeypatch.setattr(pacing, "MOST_STEPS", 10)
    turns = []
    add = adder(lambda number: turns.append(batch.now.elapsed))
    engine = open_engine(add)
    batch, handle = engine._parts.driver.loop.services.batch, engine.start(add())
    handle.send_many("n", [*range(1, 31), 0])
    assert handle.result() == 465
    assert max(map(turns.count, turns)) <= 10


@pytest.mark.no_audit
def test_steps_that_are_only_slow_do_not_add_up(open_engine, release):
    ran = []

    @workflow
    def slow(ctx: Context) -> None:
        ran.append(release.wait(0.1))

    engine = open_engine(slow, quick, mark, step_limit=5)
    *_, other = engine.start_many([*(slow() for _ in range(200)), quick()])
    assert other.result() == "fine"
    assert len(ran) < 100
    release.set()


@pytest.mark.no_audit
def test_a_stuck_query_holds_back_only_queries(open_engine, release, clock, monkeypatch):
    monkeypatch.setattr(pacing, "SUSPICION", 1000)

    @workflow
    async def asked(ctx: Context) -> str:
        ctx.on_query("stuck", lambda: release.wait())
        ctx.on_query("sound", lambda: "sound")
        return await quick()

    engine = open_engine(asked, quick, mark, step_limit=0.2)
    closed = engine.start(asked())
    closed.result()
    with pytest.raises(Refused, match="step_limit"):
        closed.query("stuck")
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(closed.query, "sound")
        assert engine.start(asked()).result() == "fine"
        assert not answer.done()
        clock.advance(1000)
        engine.status()
        assert answer.result() == "sound"


@pytest.mark.no_audit
def test_a_replay_in_slices_does_not_renew_the_time_for_cleanup(
    open_engine, one_step_a_slice, clock
):
    @workflow(cleanup_timeout=1000)
    async def lingering(ctx: Context) -> None:
        for _ in range(10):
            await mark()
        try:
            await ctx.receive("never")
        finally:
            await ctx.receive("never")

    engine = open_engine(lingering, mark, cache_size=0)
    handle = engine.start(lingering())
    waiting_on(handle, "signal")
    handle.cancel()
    until(lambda: kinds(handle).count("receive_started") == 2 and not engine.status().cache.count)
    clock.advance(1000)
    until(lambda: engine.status().instances["cancelled"])


def chain(depth, is_broken):
    @activity
    def leaf() -> int:
        if is_broken:
            raise NonRetryable("broken")
        return 0

    @workflow
    async def link(ctx: Context, left: int) -> int:
        if not left:
            return await leaf()
        return 1 + await ctx.call(link(left - 1), id=f"link-{left - 1}")

    return link, leaf, link(depth)


@pytest.mark.no_audit
def test_a_deep_chain_is_redriven_with_two_looks_at_each_link(open_engine, monkeypatch):
    is_broken, plans, plan = [True], [], planning.plan_run
    link, leaf, call = chain(600, is_broken)
    handle = open_engine(link, leaf).start(call)
    with pytest.raises(WorkflowFailed):
        handle.result()
    is_broken.clear()
    monkeypatch.setattr(planning, "plan_run", lambda *given: plans.append(given[1]) or plan(*given))
    handle.redrive()
    assert handle.result() == 600
    assert len(plans) == 2 * 600 + 1


def test_a_redrive_is_refused_for_a_purged_descendant(open_engine):
    link, leaf, call = chain(5, [True])
    engine = open_engine(link, leaf)
    handle = engine.start(call)
    with pytest.raises(WorkflowFailed):
        handle.result()
    engine.get("link-0").purge()
    with pytest.raises(Refused, match="'link-0' has been purged"):
        handle.redrive()
    assert len(handle.runs()) == 1


@pytest.mark.no_audit
def test_stuck_finally_blocks_of_evicted_instances_go_last(open_engine, release, monkeypatch):
    monkeypatch.setattr(pacing, "SUSPICION", 1000)
    entered = []

    @workflow
    async def clinging(ctx: Context) -> None:
        try:
            await ctx.receive("never")
        finally:
            entered.append(True)
            release.wait()

    engine = open_engine(clinging, quick, mark, step_limit=0.2, cache_size=0)
    engine.start_many([clinging() for _ in range(5)])
    until(lambda: entered)
    assert engine.start(quick()).result() == "fine"
    assert len(entered) == 1
    release.set()


@pytest.mark.no_audit
@pytest.mark.parametrize("is_early", [False, True])
def test_waiting_on_many_names_looks_at_each_a_few_times(open_engine, monkeypatch, is_early):
    looks, tick_of = [], Mailbox.tick_of
    monkeypatch.setattr(Mailbox, "tick_of", lambda *given: looks.append(1) or tick_of(*given))

    @workflow
    async def many(ctx: Context) -> list[int]:
        await ctx.receive("go")
        return await ctx.gather(*(ctx.receive(f"s{n}") for n in range(200)))

    handle = open_engine(many).start(many())
    signals = [(f"s{n}", n) for n in reversed(range(200))]
    signals.insert(200 if is_early else 0, ("go", None))
    for name, value in signals:
        handle.send(name, value)
    assert handle.result() == list(range(200))
    assert len(looks) < 5 * 200


def test_a_list_of_long_histories_comes_in_short_pages(open_engine, monkeypatch):
    monkeypatch.setattr(listing, "_PAGE_ENTRIES", 10)
    pages, page = [], listing.page
    monkeypatch.setattr(listing, "page", lambda *given: pages.append(page(*given)) or pages[-1])
    add = adder(lambda number: None)
    engine = open_engine(add)
    handles = engine.start_many([add() for _ in range(6)])
    for handle in handles * 5:
        handle.send("n", 1)
    assert [info.id for info in engine.instances()] == [handle.id for handle in handles[::-1]]
    assert [len(each.infos) for each in pages] == [2, 2, 2]


@pytest.mark.no_audit
def test_a_request_waits_only_for_the_signals_before_it(open_engine, monkeypatch):
    monkeypatch.setattr(pacing, "LEAST_STEPS", 1)
    monkeypatch.setattr(pacing, "MOST_STEPS", 2)

    @workflow
    async def tally(ctx: Context) -> None:
        seen = []
        ctx.on_signal("n", lambda number: seen.append(number))
        ctx.on_query("count", lambda: len(seen))
        ctx.on_update(
            "count", lambda: [checked[-1], len(seen)], validate=lambda: checked.append(len(seen))
        )
        await ctx.receive("end")

    checked, engine = [], open_engine(tally)
    handle, is_over = engine.start(tally()), threading.Event()

    def flood():
        while not is_over.is_set():
            handle.send_many("n", range(10))

    handle.send_many("n", range(100))
    with ThreadPoolExecutor() as pool:
        flooding = pool.submit(flood)
        try:
            assert handle.query("count") >= 100
            validated, handled = handle.update("count", timeout=20)
            assert validated == handled
            assert not flooding.done()
        finally:
            is_over.set()


@pytest.mark.no_audit
def test_an_idle_instance_of_a_suspect_workflow_is_answered(open_engine, monkeypatch):
    add = adder(lambda number: None)
    engine = open_engine(add)
    handle = engine.start(add(), signal=("n", 3))
    assert handle.query("total") == 3
    monkeypatch.setattr(pacing, "SUSPICION", 1000)
    services = engine._parts.driver.loop.services
    services.pacing.on_stuck("adder")
    assert handle.query("total") == 3


@pytest.mark.no_audit
def test_a_query_is_answered_if_its_closed_instance_is_purged_meanwhile(
    open_engine, one_step_a_slice
):
    fill(open_engine)
    purges = []

    def purge_once(number):
        if purges == [None]:
            purges.append(loop.requests.append((Purge(handle._ref), lambda answer: None, None)))

    engine = open_engine(adder(purge_once))
    loop, handle = engine._parts.driver.loop, engine.get("a")
    handle.send("n", 0)
    handle.result()
    purges.append(None)
    with pytest.raises(NotFound):
        handle.query("total")


@pytest.mark.no_audit
@pytest.mark.parametrize("width", [1, 3])
def test_a_terminate_catches_a_tree_that_is_still_growing(open_engine, monkeypatch, width):
    @workflow
    async def crawl(ctx: Context) -> None:
        await ctx.gather(*(crawl() for _ in range(width)))

    def counts():
        return engine.status().instances

    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 20)
    handle = (engine := open_engine(crawl)).start(crawl())
    until(lambda: counts()["running"] > 200)
    handle.terminate()
    then = sum(counts().values())
    until(lambda: not counts()["running"])
    assert counts()["terminated"] == then


@pytest.mark.no_audit
def test_a_waiting_instance_does_not_keep_its_last_input(open_engine):
    @workflow
    async def measure(ctx: Context) -> None:
        await ctx.sleep(len(await ctx.receive("data")))

    engine = open_engine(measure)
    (handle := engine.start(measure())).send("data", bytes(1_000_000))
    waiting_on(handle, "timer")
    [instance] = engine._parts.driver.loop.cache.live.values()
    assert instance.run_state.last_input is None
