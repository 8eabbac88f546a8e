"""Queries, updates, streams and an operator's levers, as any client sees them."""

import asyncio
import json
from dataclasses import dataclass

import pytest

from durable_actors import (
    AsyncEngine,
    BadValue,
    InstanceClosed,
    NotFound,
    Query,
    Update,
    UpdateRejected,
    WorkflowFailed,
    workflow,
)
from tests.workflow.scene import echo


@dataclass
class Item:
    name: str


contents = Query("contents", list[Item])
add = Update("add", int, args=[Item])


@workflow(fail_on=(ZeroDivisionError,))
async def basket(ctx):
    items = []

    async def put(item):
        items.append(Item(await echo(item.name)))
        ctx.publish("added", item.name)
        ctx.set_progress(len(items))
        return len(items)

    ctx.on_query(contents, lambda: items)
    ctx.on_update(add, put, validate=lambda item: bool(item.name))
    await ctx.receive("pay")
    return 1 / len(items)


@pytest.fixture
def attach(open_engine):
    return lambda: open_engine(basket, echo).start(basket(), id="it")


def test_updates_queries_and_streams_span_a_restart_and_the_close(attach):
    assert attach().update(add, Item("tea"), key="first") == 1
    handle = attach()
    assert handle.update(add, Item("tea"), key="first") == handle.update_result("first") == 1
    added = handle.stream("added")
    assert next(added) == "tea"
    assert handle.update(add, Item("jam")) == handle.info().progress == 2
    handle.send("pay")
    assert list(added) == ["jam"]
    handle = attach()
    assert handle.query(contents) == [Item("tea"), Item("jam")]
    assert list(handle.stream("added", start=1)) == ["jam"]
    assert (handle.update_result("first"), handle.info().progress) == (1, 2)
    assert json.loads(handle.export())["id"] == "it"
    with pytest.raises(InstanceClosed):
        handle.update(add, Item("late"))


def test_a_bad_question_says_what_is_wrong(attach):
    handle = attach()
    with pytest.raises(NotFound, match="no query 'content'; it has 'contents'"):
        handle.query("content")
    with pytest.raises(NotFound, match="no update 'ad'; it has 'add'"):
        handle.update("ad")
    with pytest.raises(BadValue):
        handle.update("add", 5)
    with pytest.raises(BadValue):
        handle.query("contents", 5)
    with pytest.raises(UpdateRejected):
        handle.update(add, Item(""), key="empty")
    with pytest.raises(NotFound, match="empty"):
        handle.update_result("empty")


def test_an_operator_can_pause_and_redrive(attach):
    attach().pause()
    handle = attach()
    handle.send("pay")
    assert (handle.info().status, handle.query(contents), handle.retry_now()) == ("paused", [], 0)
    handle.resume()
    handle.redrive()
    with pytest.raises(WorkflowFailed, match="ZeroDivisionError"):
        handle.result()
    assert len(handle.runs()) == 2


def test_an_update_is_sent_however_short_its_timeout(store):
    @workflow
    async def counter(ctx):
        async def add():
            await ctx.receive("go")
            return "added"

        ctx.on_update("add", add)
        await ctx.receive("never")

    async def main():
        async with AsyncEngine(store, [counter]) as engine:
            handle = await engine.start(counter())
            with pytest.raises(TimeoutError, match="may still take effect"):
                await handle.update("add", key="k", timeout=0)
            await handle.send("go")
            return await handle.update_result("k")

    assert asyncio.run(main()) == "added"
