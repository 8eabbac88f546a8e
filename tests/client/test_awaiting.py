import asyncio
import inspect

import pytest

from durable_actors import (
    AsyncEngine,
    AsyncHandle,
    BadValue,
    Engine,
    Handle,
    NotFound,
    WorkflowCancelled,
    WorkflowTerminated,
    workflow,
)
from tests.client.test_talking import Item, add, basket, contents
from tests.workflow.scene import echo


@workflow
async def relay(ctx):
    return await ctx.receive("go")


@pytest.mark.parametrize(("blocking", "awaiting"), [(Engine, AsyncEngine), (Handle, AsyncHandle)])
def test_both_faces_have_the_same_methods(blocking, awaiting):
    def methods(cls):
        return {
            name: [(p.name, p.kind, p.default) for p in inspect.signature(fn).parameters.values()]
            for name, fn in inspect.getmembers(cls, inspect.isfunction)
            if not name.startswith("_")
        }

    assert methods(blocking) == methods(awaiting)


def test_every_operation_can_be_awaited_across_a_restart(store):
    async def main():
        async with AsyncEngine(store, [relay]) as engine:
            await engine.start_many({name: relay() for name in "ab"})
        async with AsyncEngine(store, [relay]) as engine:
            a, b = await asyncio.gather(engine.get("a"), engine.get("b"))
            c = await engine.start(relay(), id="c", signal=("go", 3))
            await asyncio.gather(a.cancel(), b.resume(), b.terminate("enough"))
            results = await asyncio.gather(*(h.result() for h in (a, b, c)), return_exceptions=True)
            assert list(map(type, results)) == [WorkflowCancelled, WorkflowTerminated, int]
            assert [event.kind async for event in c.history()][-1] == "completed"
            assert [run.ending for run in await c.runs()] == ["completed"]
            await b.purge()
            assert [info.id async for info in engine.instances()] == ["c", "a"]
            with pytest.raises(NotFound):
                await b.info()
            with pytest.raises(BadValue):
                c.history(0)

    asyncio.run(main())


def test_a_wait_that_times_out_or_is_cancelled_leaves_the_instance_alone(store):
    async def main():
        async with AsyncEngine(store, [relay]) as engine:
            handle = await engine.start(relay())
            dropped, kept = (asyncio.create_task(handle.result()) for _ in range(2))
            with pytest.raises(TimeoutError, match="still running"):
                await handle.result(0.01)
            dropped.cancel()
            await handle.send("go", 1)
            assert await kept == 1
            assert dropped.cancelled()

    asyncio.run(main())


def test_an_async_handle_talks_to_an_instance(store):
    async def main():
        async with AsyncEngine(store, [basket, echo]) as engine:
            handle = await engine.start(basket())
            assert await handle.update(add, Item("tea"), key="k") == 1
            assert await handle.update_result("k") == 1
            await handle.pause()
            await handle.send("pay")
            assert await handle.query(contents) == [Item("tea")]
            assert await handle.retry_now() == await engine.retry_now() == 0
            await handle.resume()
            assert [name async for name in handle.stream("added")] == ["tea"]
            assert handle.id.encode() in await handle.export()

    asyncio.run(main())
