"""The sync and the async methods are made of the same operations, so they must act alike."""

import asyncio
import inspect
import pydoc
import typing
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager

import pytest

from durable_actors import (
    AsyncEngine,
    AsyncHandle,
    Engine,
    Handle,
    HistoryEvent,
    Interceptor,
    NotFound,
    workflow,
)
from durable_actors.client.schedules import AsyncSchedules, Schedules


@workflow
def double(ctx, number):
    return 2 * number


@workflow
async def chatter(ctx, count):
    for number in range(count):
        ctx.publish("numbers", number)
        await ctx.sleep(0)


class Recorder(Interceptor):
    """Notes the operation of each request, and refuses the next one on demand."""

    def __init__(self):
        self.seen, self.refusal = [], None

    @contextmanager
    def client_call(self, call):
        refusal, self.refusal = self.refusal, None
        if refusal:
            raise refusal
        self.seen.append(call.operation)
        yield

    def take(self):
        seen, self.seen = self.seen, []
        return seen


async def done(value):
    return await value if inspect.isawaitable(value) else value


async def listed(items):
    return [item async for item in items] if isinstance(items, AsyncIterator) else list(items)


def run(face, store, scenario):
    async def main():
        recorder = Recorder()
        engine = face(store, [double, chatter], interceptors=[recorder])
        try:
            await scenario(engine, recorder)
        finally:
            await done(engine.close())

    asyncio.run(main())


async def completed(engine, recorder, count):
    handles = await done(engine.start_many([double(number) for number in range(count)]))
    while await listed(engine.instances(status="running")):
        await asyncio.sleep(0.01)
    recorder.take()
    return handles


both_faces = pytest.mark.parametrize("face", [Engine, AsyncEngine])


@both_faces
@pytest.mark.no_audit
def test_results_are_read_ahead_and_instances_are_paged(face, store):
    async def scenario(engine, recorder):
        handles = await completed(engine, recorder, 501)
        assert [await done(handle.result()) for handle in handles] == list(range(0, 1002, 2))
        assert recorder.take() == ["result"] * 2
        infos = engine.instances()
        assert recorder.take() == []
        assert [info.id for info in await listed(infos)] == [each.id for each in handles[::-1]]
        assert recorder.take() == ["instances"] * 3

    run(face, store, scenario)


@both_faces
@pytest.mark.no_audit
def test_histories_and_streams_are_paged(face, store):
    async def scenario(engine, recorder):
        handle = await done(engine.start(chatter(1001)))
        await done(handle.result())
        recorder.take()
        assert await listed(handle.stream("numbers")) == list(range(1001))
        assert recorder.take() == ["stream"] * 2
        kinds = [event.kind for event in await listed(handle.history())]
        assert kinds.count("timer_started") == 1001 and kinds[-1] == "completed"
        assert recorder.take() == ["history"] * 2

    run(face, store, scenario)


@both_faces
def test_a_purged_handle_forgets_what_was_read_ahead(face, store):
    async def scenario(engine, recorder):
        *others, last = await completed(engine, recorder, 3)
        assert [await done(each.result()) for each in others] == [0, 2]
        await done(last.purge())
        with pytest.raises(NotFound):
            await done(last.result())

    run(face, store, scenario)


@both_faces
def test_reading_ahead_goes_on_after_a_failed_fetch(face, store):
    async def scenario(engine, recorder):
        first, *rest = await completed(engine, recorder, 4)
        recorder.refusal = PermissionError("not now")
        with pytest.raises(PermissionError) as caught:  # its traceback keeps the operation alive
            await done(first.result())
        assert [await done(handle.result()) for handle in rest] == [2, 4, 6]
        assert recorder.take() == ["result"]
        assert str(caught.value) == "not now"

    run(face, store, scenario)


@pytest.mark.parametrize("order", ["gathered", "reversed"])
def test_results_that_are_not_read_in_turn_fetch_no_page(store, monkeypatch, order):
    async def scenario(engine, recorder):
        handles, sent = await completed(engine, recorder, 20), []
        submit = engine._channel.connection.submit

        def noting(request, reply):
            sent.append(type(request).__name__)
            submit(request, reply)

        monkeypatch.setattr(engine._channel.connection, "submit", noting)
        if order == "gathered":
            results = await asyncio.gather(*(each.result() for each in handles))
        else:
            results = [await each.result() for each in reversed(handles)][::-1]
        assert results == list(range(0, 40, 2))
        assert sent == ["AwaitOutcome"] * 20

    run(AsyncEngine, store, scenario)


def test_operations_look_like_ordinary_methods():
    for method in (AsyncHandle.result, AsyncHandle.send, AsyncEngine.start, AsyncSchedules.list):
        assert inspect.iscoroutinefunction(method)
    assert not inspect.iscoroutinefunction(AsyncHandle.history)
    assert not inspect.isgeneratorfunction(Handle.result)
    assert typing.get_type_hints(Handle.history)["return"] == Iterator[HistoryEvent]
    assert typing.get_type_hints(AsyncHandle.history)["return"] == AsyncIterator[HistoryEvent]
    assert typing.get_type_hints(AsyncEngine.get)["return"] == AsyncHandle[typing.Any]
    assert "cron" in inspect.signature(Schedules.create).parameters
    text = pydoc.render_doc(AsyncHandle, renderer=pydoc.plaintext)
    assert "async info(self) -> 'Info'" in text and "Its status, and what it waits for." in text
    with pytest.raises(TypeError, match=r"^Handle\.info\(\) takes 1 positional"):
        Handle.info(None, 1)


def test_a_list_has_the_schedule_that_was_made_again_just_before(store):
    async def scenario(engine, recorder):
        schedules = engine.schedules
        await schedules.create("s", chatter(1), cron="@yearly")
        for _ in range(20):
            again = schedules.create("s", chatter(1), cron="@yearly")
            *_, found = await asyncio.gather(schedules.delete("s"), again, schedules.list())
            assert [each.id for each in found] == ["s"]

    run(AsyncEngine, store, scenario)
