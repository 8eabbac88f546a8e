"""What does not fit in the store waits alone, and a full store can always be stopped and purged."""

import contextlib
import threading
from collections import Counter
from random import Random

import pytest

from durable_actors import (
    Blocked,
    Context,
    Engine,
    Retention,
    Retry,
    StoreFull,
    activity,
    workflow,
)
from durable_actors.runtime.loop import intake
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.turn import outbox, room
from durable_actors.store.store import Store
from tests.runtime.loop.test_full_store import MIB, fill, small_disk  # noqa: F401
from tests.waiting import until

pytestmark = pytest.mark.no_audit

runs = Counter()
gate = threading.Event()


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.02)
    monkeypatch.setattr(room, "PATIENCE", 0.0)
    monkeypatch.setattr(room, "LOOK_EVERY", (0.01, 0.05))
    runs.clear()
    gate.set()
    yield
    gate.set()


@pytest.fixture
def records(monkeypatch):
    """The size of each commit."""
    sizes, append = [], Store._append_record

    def counted(store, key, record):
        append(store, key, record)
        sizes.append(len(record))

    monkeypatch.setattr(Store, "_append_record", counted)
    return sizes


def noise(size):
    return Random(size).randbytes(size)


@activity
def produce(size: int) -> bytes:
    runs[size] += 1
    gate.wait(50)
    return noise(size)


@activity
def measure(value: bytes) -> int:
    return len(value)


@activity(retry=Retry(attempts=None, first_delay=0.001, max_delay=0.001))
def upload(value: bytes) -> int:
    runs["upload"] += 1
    if not gate.is_set():
        raise OSError("offline")
    return len(value)


@activity
def linger(value: bytes) -> None:
    runs["linger"] += 1
    gate.wait(50)


@workflow
async def by_result(ctx: Context, size: int) -> int:
    return len(await produce(size))


@workflow
async def by_command(ctx: Context, size: int) -> int:
    await ctx.sleep(0)
    return await measure(noise(size))


@workflow
async def by_close(ctx: Context, size: int) -> bytes:
    return noise(size)


@workflow
async def count(ctx: Context, value: bytes) -> int:
    return len(value)


@workflow
async def by_child(ctx: Context, size: int) -> int:
    return await count(noise(size))


@workflow
async def listen(ctx: Context) -> list[int]:
    return [len(await ctx.receive("value")) for _ in range(2)]


@workflow
async def by_signal(ctx: Context, size: int) -> None:
    await ctx.gather(*(ctx.send("listener", "value", noise(each)) for each in (size, 1)))


@workflow
async def by_childs_result(ctx: Context, size: int) -> int:
    return len(await by_close(size))


@workflow
async def uploads(ctx: Context, size: int) -> int:
    return await upload(noise(size))


@workflow
async def lingers(ctx: Context, size: int) -> None:
    await linger(noise(size))


@workflow
async def wait(ctx: Context, value: bytes = b"") -> None:
    await ctx.receive("go")


@workflow
async def tree(ctx: Context, width: int, depth: int = 1) -> None:
    child = tree(width, depth - 1) if depth > 1 else wait()
    await ctx.gather(*(ctx.call(child) for _ in range(width)))


CODE = (
    *(produce, measure, upload, linger, count, listen, uploads, lingers, wait, tree),
    *(by_result, by_command, by_close, by_child, by_signal, by_childs_result),
)


def blocked(handle):
    return until(lambda: (info := handle.info()).status == "blocked" and info.reason)


def outcome(handle):
    until(lambda: handle.info().status == "completed")
    return handle.result()


def others_go_on(engine):
    small = [engine.start(call(10)) for call in (by_result, by_child, by_childs_result)]
    assert [handle.result(20) for handle in small] == [10] * 3


def counts(engine):
    return Counter({str(status): n for status, n in engine.status().instances.items() if n})


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (by_result, "the result of activity 'produce' (3,145,733 bytes)"),
        (by_command, "its next step, which writes 3,145,7"),
        (by_close, "its next step, which writes 3,145,7"),
        (by_child, "and starts 1 child"),
    ],
)
def test_what_can_never_fit_blocks_its_instance_alone_until_the_store_is_larger(
    open_engine, call, cause
):
    open_engine(*CODE, max_size=4 * MIB).start(call(3 * MIB), id="big")
    for _ in range(2):
        engine = open_engine(*CODE, max_size=4 * MIB)
        until(lambda: cause in engine.get("big").info().reason)  # noqa: B023
        others_go_on(engine)
        with pytest.raises(Blocked, match="the store has no room"):
            engine.get("big").result()
    engine = open_engine(*CODE, max_size=32 * MIB)
    assert outcome(engine.get("big")) in (3 * MIB, noise(3 * MIB))


@pytest.mark.parametrize("call", [by_result, by_command, by_close, by_child])
def test_it_carries_on_by_itself_once_a_purge_has_made_room(open_engine, call):
    engine = open_engine(*CODE, max_size=8 * MIB)
    for _ in range(62):
        engine.start(count(noise(100_000)), tags={"old": "yes"}).result()
    big = engine.start(call(MIB + 200_000))
    blocked(big)
    others_go_on(engine)
    assert big.info().status == "blocked"
    engine.purge(tags={"old": "yes"})
    assert outcome(big) in (MIB + 200_000, noise(MIB + 200_000))
    assert runs[MIB + 200_000] == (call is by_result)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (by_child, "its child"),
        (by_signal, "its signal 'value' to 'listener'"),
        (by_childs_result, "the result of its child"),
    ],
)
@pytest.mark.parametrize("relief", ["room", "terminate"])
def test_a_stored_message_that_does_not_fit_is_passed_over(
    open_engine, store, monkeypatch, call, cause, relief
):
    with monkeypatch.context() as patch:
        # The engine stores the large message, and stops before it has delivered it.
        patch.setattr(outbox.Outbox, "_take_stored", lambda box, most: None)
        patch.setattr(outbox, "MESSAGES_PER_TURN", int(call is by_childs_result))
        engine = open_engine(*CODE, max_size=64 * MIB)
        engine.start(listen(), id="listener")
        engine.start(call(2 * MIB), id="big")
        engine.close()
    engine = open_engine(*CODE, max_size=7 * MIB)
    assert cause in blocked(engine.get("big"))
    others_go_on(engine)
    if relief == "terminate":
        engine.get("big").terminate()
        engine.get("listener").terminate()
        until(lambda: not engine._parts.driver.loop.services.room.claims)
        engine.close()
        with contextlib.closing(Store(store)) as opened:
            assert not list(opened.scan(b"p"))
        return
    engine = open_engine(*CODE, max_size=64 * MIB)
    if call is by_signal:
        assert outcome(engine.get("listener")) == [2 * MIB, 1]
    assert outcome(engine.get("big")) in (2 * MIB, None)


def test_results_that_fit_only_one_at_a_time_all_get_in_and_none_runs_twice(
    open_engine, monkeypatch
):
    monkeypatch.setattr(room, "PATIENCE", 60.0)
    gate.clear()
    engine = open_engine(*CODE, max_size=4 * MIB, retention=Retention(count=0), threads=8)
    sizes = [MIB + n for n in range(8)]
    engine.start_many(by_result(size) for size in sizes)
    until(lambda: len(runs) == 8)
    gate.set()
    until(lambda: "blocked" in (left := counts(engine)) or not left)
    assert (counts(engine), runs) == ({}, dict.fromkeys(sizes, 1))


def test_results_that_wait_for_room_take_bounded_memory(open_engine, monkeypatch):
    monkeypatch.setattr(room, "MOST_WAITING_BYTES", 5 * MIB)
    engine = open_engine(*CODE, max_size=4 * MIB)
    first, second = (engine.start(by_result(3 * MIB + n)) for n in range(2))
    blocked(first), blocked(second)
    late = engine.start(by_result(10))
    assert [queue.waiting for queue in engine.status().queues] == [1]
    first.terminate()
    assert late.result(20) == 10


@pytest.mark.parametrize("how", ["cancel", "terminate"])
def test_an_instance_whose_result_does_not_fit_can_be_stopped(open_engine, how):
    engine = open_engine(*CODE, max_size=4 * MIB)
    big = engine.start(by_result(3 * MIB))
    blocked(big)
    getattr(big, how)()
    until(lambda: big.info().status in ("cancelled", "terminated"))
    big.purge()
    until(lambda: not engine._parts.driver.loop.services.room.claims)


def test_resuming_does_not_hide_that_there_is_still_no_room(open_engine):
    engine = open_engine(*CODE, max_size=4 * MIB)
    for call in (by_result, by_command):
        big = engine.start(call(3 * MIB))
        reason = blocked(big)
        big.resume()
        assert blocked(big) == reason


def test_large_arguments_are_not_written_again_for_each_attempt(open_engine, records):
    gate.clear()
    engine = open_engine(*CODE)
    engine.start(uploads(100_000), id="a")
    until(lambda: runs["upload"] > 20)
    engine = open_engine(*CODE)
    gate.set()
    assert engine.get("a").result() == 100_000
    assert sum(size >= 100_000 for size in records) == 2  # the call, and its first failure


def test_a_cancel_needs_no_room_for_the_arguments_of_the_running_activity(open_engine):
    gate.clear()
    engine = open_engine(*CODE, max_size=4 * MIB)
    handle = engine.start(lingers(MIB))
    until(lambda: runs["linger"])
    fill(engine, lambda: count(noise(20_000)))
    handle.cancel()
    gate.set()
    until(lambda: handle.info().status in ("cancelled", "completed"))


def test_a_fan_out_that_cannot_fit_starts_no_child_and_leaves_the_store_to_the_others(open_engine):
    engine = open_engine(*CODE, max_size=4 * MIB)
    assert "starts 5,000 children" in blocked(engine.start(tree(5_000)))
    assert counts(engine) == {"blocked": 1}
    others_go_on(engine)


@pytest.mark.parametrize("how", ["cancel", "terminate"])
@pytest.mark.parametrize(("width", "depth", "size"), [(500, 1, 3), (1, 200, 2), (4, 4, 2)])
def test_a_full_store_stops_and_purges_a_wide_or_deep_tree(open_engine, how, width, depth, size):
    engine = open_engine(*CODE, max_size=size * MIB)
    root, total = engine.start(tree(width, depth)), sum(width**n for n in range(depth + 1))
    until(lambda: counts(engine) == {"running": total})
    others = len(fill(engine, lambda: wait(noise(5_000)), 2))
    engine = open_engine(*CODE, max_size=size * MIB)
    getattr(engine.get(root.id), how)()
    until(lambda: counts(engine)["running"] == others and len(counts(engine)) == 2)
    assert engine.purge(all=True) == total


@pytest.mark.parametrize("how", ["cancel", "terminate"])
def test_a_cascade_goes_on_while_all_other_work_rests(open_engine, monkeypatch, how, caplog):
    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 50)
    engine = open_engine(*CODE, max_size=8 * MIB)
    root = engine.start(tree(400))
    until(lambda: counts(engine) == {"running": 401})
    gate.clear()
    engine.start(uploads(10))
    until(lambda: runs["upload"])
    for _ in range(20):
        engine.start(wait(noise(100_000)))
    engine = open_engine(*CODE, max_size=2 * MIB)  # which it is over already
    until(lambda: "Work rests" in caplog.text)
    getattr(engine.get(root.id), how)()
    until(lambda: counts(engine)["running"] == 21)


def test_stops_are_reached_behind_any_number_of_children_that_have_no_room(
    open_engine, monkeypatch
):
    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 1)
    with monkeypatch.context() as patch:
        patch.setattr(outbox.Outbox, "_take_stored", lambda box, most: None)
        engine = open_engine(*CODE, max_size=8 * MIB)
        parents = [engine.start(tree(20)).id for _ in range(10)]
        for _ in range(20):
            engine.start(count(noise(100_000)))
        engine.close()
    engine = open_engine(*CODE, max_size=2 * MIB)
    for parent in parents:
        engine.get(parent).terminate()
    until(lambda: counts(engine) == {"completed": 20, "terminated": 11})
    engine.purge(all=True)
    others_go_on(engine)
    assert set(counts(engine)) == {"completed"}


def test_the_commit_that_terminates_a_parent_does_not_grow_with_its_width(
    open_engine, monkeypatch, records
):
    engine, sizes = open_engine(*CODE), []
    for width in (300, 1_000):
        parent = engine.start(tree(width))
        until(lambda: counts(engine) == {"running": width + 1})  # noqa: B023
        until(lambda: all(each.waiting_on for each in engine.instances()))  # or they write later
        monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 1)
        records.clear()
        parent.terminate()
        monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 300)
        until(lambda: counts(engine) == {"terminated": width + 1})  # noqa: B023
        sizes.append(records[0])
        engine.purge(all=True)
    assert sizes[1] < 1.1 * sizes[0]
    assert max(sizes) < 2_000


@pytest.mark.parametrize("size", [0, 300, 1_850])
@pytest.mark.parametrize("is_slow", [False, True])
def test_every_instance_on_a_full_disk_can_be_stopped(small_disk, size, is_slow):  # noqa: F811
    """After a slow step, as when the collector ran in it, a cancel is stored and taken later."""
    (small_disk / "ballast").write_bytes(bytes(8 * MIB))
    with Engine(small_disk / "state", CODE) as engine:
        handles = fill(engine, lambda: wait(bytes(size)), 20)
        if is_slow:
            engine._parts.driver.loop.services.pacing.on_slow("wait", 4.0)
        for n, handle in enumerate(handles):
            handle.cancel() if n % 2 else handle.terminate()
        until(lambda: "running" not in counts(engine))
        assert engine.purge(all=True) == len(handles) > 200
        engine.start(wait())


def test_purging_a_parent_does_not_rewrite_a_row_for_each_child(open_engine, records):
    @workflow
    async def batch(ctx: Context) -> None:
        await ctx.gather(*(count(b"") for _ in range(1_000)))
        await ctx.receive("go")

    engine = open_engine(*CODE, batch, retention=Retention(count=0))
    parent = engine.start(batch())
    until(lambda: counts(engine)["completed"] == 1_000)
    engine = open_engine(*CODE, batch, retention=Retention(count=0))
    until(lambda: engine._parts.driver.loop.services.sweep.due == float("inf"))
    engine = open_engine(*CODE, batch)
    records.clear()
    engine.get(parent.id).terminate()
    engine.get(parent.id).purge()
    assert max(records) < 4_000
    engine = open_engine(*CODE, retention=Retention(count=0))
    until(lambda: not counts(engine))


def test_an_instance_whose_start_was_refused_keeps_no_claim(open_engine, monkeypatch):
    engine = open_engine(*CODE, max_size=4 * MIB)
    claims, commit = engine._parts.driver.loop.services.room.claims, Store.commit
    blocked(first := engine.start(by_close(3 * MIB)))

    def failing(store, *arguments):
        if len(claims) > 1:
            monkeypatch.setattr(Store, "commit", commit)
            store.rollback()
            store.refused_cost = 0
            raise StoreFull("the disk has refused a write.")
        commit(store, *arguments)

    monkeypatch.setattr(Store, "commit", failing)
    with pytest.raises(StoreFull):
        engine.start(by_close(3 * MIB))
    first.terminate()
    until(lambda: not claims)


def test_a_step_that_waits_for_room_is_not_tried_again_by_a_small_cache(open_engine):
    @workflow
    async def counted(ctx: Context) -> bytes:
        runs["step"] += 1
        return noise(3 * MIB)

    engine = open_engine(counted, max_size=4 * MIB, cache_memory=0)
    handle = engine.start(counted())
    for _ in range(30):  # each takes a turn
        engine.status()
    assert runs["step"] < 10
    blocked(handle)


def test_an_instance_that_is_loaded_anew_still_shows_its_lack_of_room(open_engine):
    engine = open_engine(*CODE, max_size=4 * MIB, cache_memory=0)
    blocked(handle := engine.start(by_result(3 * MIB)))
    handle.send("other")
    handle.send("other")
    assert "the result of activity 'produce'" in blocked(handle)


def nearly_fill(engine):
    """What is left is enough for small work, and not for a value of half a megabyte."""
    for handle in fill(engine, lambda: count(noise(20_000)))[:3]:
        handle.purge()


def test_a_schedule_whose_instance_does_not_fit_waits_alone(open_engine, clock, caplog):
    engine = open_engine(*CODE, max_size=4 * MIB)
    engine.schedules.create("big", count(noise(MIB // 2)), every=3600)
    nearly_fill(engine)
    clock.advance(3601)
    for _ in range(2):
        until(lambda: engine.status() and "schedule 'big' waits until" in caplog.text)  # noqa: B023
        others_go_on(engine)
        with pytest.raises(StoreFull):
            engine.schedules.trigger("big")
        assert "Work rests" not in caplog.text
        caplog.clear()
        engine = open_engine(*CODE, max_size=4 * MIB)
    until(lambda: "schedule 'big' waits until" in caplog.text)
    engine.purge(all=True)
    (fired,) = until(lambda: list(engine.instances(tags={"schedule": "big"})))
    assert engine.get(fired.id).result() == MIB // 2


def test_a_schedule_writes_its_large_arguments_only_when_they_change(open_engine, records):
    engine = open_engine(*CODE)
    for size in (100_000, 10, 200_000):
        engine.schedules.create("big", count(noise(size)), every=3600, replace=True)
        records.clear()
        engine = open_engine(*CODE)
        engine.schedules.pause("big")
        assert engine.get(engine.schedules.trigger("big", "allow").instance_id).result() == size
        assert sum(each >= 100_000 for each in records) == (size > 10)


@pytest.mark.parametrize("is_deaf", [False, True])
def test_a_retry_after_a_timeout_that_does_not_fit_waits_alone(open_engine, clock, caplog, is_deaf):
    @workflow(timeout=3600, cleanup_timeout=0.01 if is_deaf else 60, retry=Retry(first_delay=0))
    async def late(ctx: Context, value: bytes) -> int:
        with ctx.shield() if is_deaf else contextlib.nullcontext():
            await ctx.receive("go")
        return len(value)

    engine = open_engine(*CODE, late, max_size=4 * MIB)
    handle = engine.start(late(noise(MIB // 2)))
    nearly_fill(engine)
    clock.advance(3601)
    assert room.NO_ROOM in blocked(handle)
    others_go_on(engine)
    assert "Work rests" not in caplog.text
    engine.purge(all=True)
    until(lambda: handle.info().run == 2)
    handle.send("go")
    assert outcome(handle) == MIB // 2


@pytest.mark.parametrize("how", ["return", "cancel", "terminate"])
def test_abandoning_a_large_call_needs_no_room(open_engine, caplog, how):
    @workflow
    async def leaves(ctx: Context) -> None:
        ctx.call(linger(noise(MIB // 2)), on_parent_close="abandon")
        await ctx.receive("go")

    gate.clear()
    engine = open_engine(*CODE, leaves, max_size=4 * MIB)
    handle = engine.start(leaves())
    until(lambda: runs["linger"])
    nearly_fill(engine)
    handle.send("go") if how == "return" else getattr(handle, how)()
    until(lambda: not handle.info().status.is_open)
    assert engine.start(by_child(10)).result(20) == 10
    assert "Work rests" not in caplog.text
    gate.set()


@pytest.fixture
def waiting_redrive(open_engine):
    """An engine, and a parent that has been redriven while there is no room for its child."""

    @activity(retry=None)
    def check() -> None:
        if not gate.is_set():
            raise OSError("offline")

    @workflow
    async def child(ctx: Context) -> int:
        value = await ctx.receive("value")
        await check()
        return len(value)

    @workflow
    async def parent(ctx: Context) -> int:
        return await ctx.call(child(), id="child")

    gate.clear()
    engine = open_engine(*CODE, check, child, parent, max_size=4 * MIB)
    handle = engine.start(parent())
    engine.get("child").send("value", noise(MIB // 2))
    until(lambda: handle.info().status == "failed")
    gate.set()
    nearly_fill(engine)
    handle.redrive()
    assert "the redrive of its child 'child'" in blocked(handle)
    return engine, handle


def test_a_child_whose_redrive_does_not_fit_waits_alone(waiting_redrive, caplog):
    engine, handle = waiting_redrive
    others_go_on(engine)
    assert not any("Work rests" in each.message for each in caplog.get_records("setup"))
    assert "Work rests" not in caplog.text
    engine.purge(all=True)  # which must leave the child
    assert outcome(handle) == MIB // 2


@pytest.mark.parametrize("how", ["cancel", "terminate"])
def test_it_does_not_run_once_its_parent_has_been_stopped(waiting_redrive, how):
    engine, handle = waiting_redrive
    getattr(handle, how)()
    until(lambda: not handle.info().status.is_open)
    engine.purge(status="completed")
    assert engine.start(by_child(MIB // 2)).result(20) == MIB // 2  # behind it in the outbox
    info = engine.get("child").info()
    assert (info.status, info.run) == ("failed", 1)


def test_earlier_runs_give_way_to_the_step_that_would_take_a_backlog(open_engine):
    @workflow
    async def carrier(ctx: Context, load: bytes, turns: int) -> int:
        if not turns:
            return len(load)
        if turns == 1:
            await ctx.receive("go")
        ctx.continue_as_new(carrier(noise(MIB // 2 + turns)[turns:], turns - 1))

    engine = open_engine(*CODE, carrier, max_size=6 * MIB, keep_runs=5)
    handle = engine.start(carrier(b"", 5))
    until(lambda: handle.info().run == 5)
    handle.send_many("later", range(100))
    nearly_fill(engine)
    handle.send("go")
    until(lambda: handle.info().status == "completed")


def test_a_refusal_names_the_backlog_and_ends_with_it(open_engine):
    @workflow
    async def sink(ctx: Context) -> None:
        while await ctx.receive("value"):
            ctx.continue_as_new(sink())

    engine = open_engine(sink, max_size=4 * MIB)
    handle = engine.start(sink(), paused=True)
    with pytest.raises(StoreFull, match="unread signals"):
        while True:
            handle.send("value", noise(300_000))
    assert engine.status().refuses_work
    handle.resume()
    until(lambda: not engine.status().refuses_work)


def test_status_says_that_the_store_is_full_also_in_a_turn_that_tries_again(
    open_engine, disk, monkeypatch
):
    monkeypatch.setattr(intake, "RETRY_COMMIT", 1e-6)  # so that every turn does
    gate.clear()
    engine = open_engine(*CODE)
    handle = engine.start(by_result(10))
    until(lambda: runs[10])
    disk.is_full = lambda: True
    gate.set()
    until(lambda: disk.failures > 3)
    assert all(engine.status().is_full for _ in range(20))
    disk.is_full = lambda: False
    assert handle.result(20) == 10


def test_opening_does_not_read_every_stored_message(open_engine, monkeypatch):
    monkeypatch.setattr(outbox.Outbox, "_take_stored", lambda box, most: None)
    monkeypatch.setattr(outbox, "MESSAGES_PER_TURN", 0)
    engine = open_engine(*CODE)
    for call in (tree(30), by_signal(10), tree(30)):
        engine.start(call)
    engine.close()
    monkeypatch.setattr(Tables, "messages", lambda *_: pytest.fail("they were read"))
    assert open_engine(*CODE)._parts.driver.loop.services.tables.last_signal() == 32


def test_a_cancel_that_a_pause_has_held_still_drops_a_result_that_cannot_fit(open_engine):
    @activity
    def large() -> bytes:
        return noise(3 * MIB)

    @activity
    def clean_up() -> None: ...

    @workflow
    async def flow(ctx):
        try:
            await large()
        finally:
            await clean_up()

    handle = open_engine(flow, large, clean_up, max_size=4 * MIB).start(flow())
    until(lambda: handle.info().status == "blocked")
    handle.pause()
    handle.cancel()
    until(lambda: handle.info().is_paused)
    handle.resume()
    until(lambda: handle.info().status == "cancelled")


def test_small_jobs_that_have_filled_the_store_offline_all_finish_after_a_restart(open_engine):
    settings = {"max_size": 8 * MIB, "retention": Retention(count=5)}
    engine = open_engine(*CODE, threads=0, **settings)
    started = len(fill(engine, lambda: uploads(500), 10))
    engine = open_engine(*CODE, **settings)
    until(lambda: "running" not in counts(engine))
    assert runs["upload"] == started > 1_500


def test_a_schedule_can_be_deleted_while_work_rests(open_engine, caplog):
    engine = open_engine(*CODE, max_size=8 * MIB)
    engine.schedules.create("often", count(b""), every=0.01)
    for _ in range(20):
        engine.start(wait(noise(100_000)))
    engine = open_engine(*CODE, max_size=2 * MIB)  # which it is over already
    engine.schedules.delete("often")
    assert not list(engine.schedules.list())
