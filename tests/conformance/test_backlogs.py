"""What a run inherits may be larger than the 2 MiB that Temporal allows its input."""

import asyncio
import threading

import pytest

from durable_actors import Blocked, Retry, WorkflowCancelled, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

SIZE = 600_000


def item(number):
    return bytes([number]) * SIZE


@workflow
async def drain(ctx, taken: list[int], each_run: int) -> list[int]:
    """Takes a few items in each run, up to an empty one."""
    ctx.on_update("taken", lambda: list(taken))
    if not taken:
        await ctx.receive("go")
    for _ in range(each_run):
        if not (value := await ctx.receive("item")):
            return taken
        taken.append(value[0])
    ctx.continue_as_new(drain(taken, each_run))


def with_backlog(host, count, each_run, **settings):
    handle = host.open(drain, **settings).start(drain([], each_run))
    for number in range(count):
        handle.send("item", item(number), key=f"item {number}")
    return handle


def test_a_backlog_keeps_its_order_and_keys_while_more_arrives(host):
    handle = with_backlog(host, 10, 3)
    assert handle.update("taken", key="first") == []
    handle.send("go")
    for number in range(10, 14):
        handle.send("item", item(0), key="item 0")
        handle.send("item", item(number))
    assert handle.update("taken", key="first") == []
    until(lambda: handle.info().run > 1, PATIENCE)
    handle = host.open(drain).get(handle.id)
    handle.send("item", b"")
    assert handle.result(PATIENCE) == list(range(14))


def test_streams_and_the_memo_outlast_runs_beside_large_arguments(host):
    @workflow
    async def publisher(ctx, number: int, ballast: bytes):
        if number == 0:
            ctx.set_memo(note="m" * 60_000)
            ctx.set_progress("p" * 60_000)
        ctx.publish("out", item(number))
        if number < 2:
            ctx.continue_as_new(publisher(number + 1, ballast))

    handle = host.start(publisher(0, bytes(1_999_000)))
    assert list(handle.stream("out")) == [item(0), item(1), item(2)]
    assert (len(handle.info().memo["note"]), len(handle.info().progress)) == (60_000, 60_000)


def test_a_retry_and_then_a_replacement_get_the_backlog(host):
    is_broken = True

    @workflow(retry=Retry(attempts=2, first_delay=0.01))
    async def reader(ctx, ballast: bytes) -> list[int]:
        await ctx.receive("go")
        if await ctx.record(lambda: is_broken):
            raise OSError("the link is down")
        return [(await ctx.receive("item"))[0] for _ in range(6)]

    engine, name = host.open(reader), host.id("reader")
    handle = engine.start(reader(bytes(1_999_000)), id=name, signal=("item", item(0)))
    for number in range(1, 6):
        handle.send("item", item(number))
    handle.send_many("go", [None, None])
    until(lambda: handle.info().status == "failed", PATIENCE)
    is_broken = False
    successor = engine.start(reader(b""), id=name, if_exists="replace", signal=("go", None))
    assert successor.result(PATIENCE) == list(range(6))


@pytest.fixture
def storing(monkeypatch):
    """Holds up the first parcels that are stored, and lists all of them."""
    from durable_actors.temporal import parcels

    class Storing:
        begun, may_end, stored = threading.Event(), threading.Event(), []

    async def store(*args, real=parcels.store):
        Storing.stored += (bundle := await real(*args))
        Storing.begun.set()
        await asyncio.to_thread(Storing.may_end.wait, PATIENCE)
        return bundle

    monkeypatch.setattr(parcels, "store", store)
    yield Storing
    Storing.may_end.set()


def are_released(host, parcels):
    async def closed(sdk):
        handles = [sdk.get_workflow_handle(each.id, run_id=each.run_id) for each in parcels]
        return [(await each.describe()).close_time for each in handles]

    return parcels and all(host.with_sdk(closed))


@pytest.mark.temporal
def test_a_second_backlog_that_arrives_during_the_handover_follows_the_first(temporal, storing):
    handle = with_backlog(temporal, 9, 5)
    handle.send("go")
    until(storing.begun.is_set, PATIENCE)
    for number in range(9, 13):
        handle.send("item", item(number))
    handle.send("item", b"")
    storing.may_end.set()
    assert handle.result(PATIENCE) == list(range(13))
    assert are_released(temporal, storing.stored)


@pytest.mark.temporal
def test_a_cancel_during_the_handover_wins(temporal, storing):
    handle = with_backlog(temporal, 5, 1)
    handle.send("go")
    until(storing.begun.is_set, PATIENCE)
    handle.cancel()
    storing.may_end.set()
    with pytest.raises(WorkflowCancelled):
        handle.result(PATIENCE)
    assert (handle.info().run, handle.info().unread_signals) == (1, {"item": 4})
    assert are_released(temporal, storing.stored)


@pytest.mark.temporal
def test_a_run_needs_no_parcel_that_it_has_released(temporal, storing, monkeypatch):
    @workflow
    async def reader(ctx, ballast: bytes) -> list[int]:
        await ctx.receive("go")
        return [] if ballast else [(await ctx.receive("item"))[0]]

    storing.may_end.set()
    handle = temporal.open(reader).start(reader(bytes(1_999_000)), signal=("item", item(7)))
    until(lambda: are_released(temporal, storing.stored), PATIENCE)
    # The retention may now delete them.
    monkeypatch.delattr("durable_actors.temporal.parcels.fetch")
    engine = temporal.open(reader)
    engine.get(handle.id).send("go")
    assert engine.get(handle.id).result(PATIENCE) == []
    successor = engine.start(reader(b""), id=handle.id, if_exists="replace", signal=("go", None))
    assert successor.result(PATIENCE) == [7]


@pytest.mark.temporal
def test_a_run_is_blocked_if_the_next_could_not_hold_what_it_leaves(temporal):
    @workflow
    async def publisher(ctx, is_first: bool):
        for number in range(8 * is_first):
            ctx.publish("out", item(number))
        if is_first:
            ctx.continue_as_new(publisher(False))

    handle = temporal.open(publisher, history_bytes=4 * 1024 * 1024).start(publisher(True))
    with pytest.raises(Blocked, match="streams would take its next run to over"):
        handle.result(PATIENCE)
    handle = temporal.open(publisher).get(handle.id)
    until(lambda: handle.info().closed, PATIENCE)
    assert list(handle.stream("out")) == [item(number) for number in range(8)]
