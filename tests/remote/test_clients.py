"""Clients of an engine that comes and goes."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    AsyncClient,
    AsyncWorker,
    NotFound,
    Refused,
    Unreachable,
    WorkflowCancelled,
    WorkflowTerminated,
    activity,
    workflow,
)
from durable_actors.runtime.loop.loop import Loop
from durable_broker import Connection
from tests.waiting import kinds, until
from tests.workflow.scene import echo

both = pytest.mark.parametrize("scheme", ["ipc", "tcp"])


@activity
async def loop_id() -> int:
    return id(asyncio.get_running_loop())


@workflow
async def relay(ctx):
    return await echo(await ctx.receive("go"))


@workflow
async def which_loop(ctx):
    return await loop_id()


@pytest.fixture
def background():
    pool = ThreadPoolExecutor()
    yield pool.submit
    pool.shutdown(wait=False)


def waiters(engine):
    return engine._parts.driver.loop.services.pending.by_number


@both
def test_every_operation_can_be_awaited(site):
    async def main():
        async with (
            AsyncClient(site.place, site.key("operator")) as client,
            AsyncWorker(site.place, [echo, loop_id], key_file=site.key("worker")) as worker,
        ):
            a, b = await client.start_many({name: relay() for name in "ab"})
            c = await client.start(relay(), id="c")
            with pytest.raises(TimeoutError, match="still running"):
                await c.result(0.01)
            await (await client.get("c")).send("go", 3)
            await asyncio.gather(a.cancel(), b.resume(), b.terminate("enough"))
            results = await asyncio.gather(*(h.result() for h in (a, b, c)), return_exceptions=True)
            assert list(map(type, results)) == [WorkflowCancelled, WorkflowTerminated, int]
            assert [event.kind async for event in c.history()][-1] == "completed"
            assert [run.ending for run in await c.runs()] == ["completed"]
            await b.purge()
            assert [info.id async for info in client.instances()] == ["c", "a"]
            with pytest.raises(NotFound):
                await b.info()
            assert await (await client.start(which_loop())).result() == await loop_id.fn()
            (listed,) = await client.workers()
            await client.drain(listed.id)
            await worker.run()

    site.open(relay, which_loop)
    asyncio.run(main())


@both
def test_peers_may_start_before_the_engine_and_ride_out_its_restart(site, background):
    client, _ = site.client(), site.worker(echo)
    starting = background(client.start, relay())
    engine = site.open(relay)
    handle = starting.result(20)
    result = background(handle.result)
    until(lambda: waiters(engine))
    site.stop()
    sending = background(handle.send, "go", 7)
    site.open(relay)
    assert (sending.result(20), result.result(20)) == (None, 7)


@both
def test_unreachable_comes_only_after_the_timeout_and_is_not_for_good(site):
    client, since = site.client(timeout=1), time.monotonic()
    with pytest.raises(Unreachable, match="1 s"):
        client.get("it")
    assert time.monotonic() - since >= 1
    site.open(relay)
    assert client.workers() == []


def test_a_wait_on_a_live_engine_may_outlast_the_clients_timeout(site):
    site.open(relay)
    with pytest.raises(TimeoutError, match="still running"):
        site.client(timeout=0.5).start(relay()).result(0.7)


@both
def test_a_request_whose_answer_was_lost_is_applied_once(site, background, monkeypatch):
    def without_its_answer(act):
        lost = []
        with monkeypatch.context() as patch:
            patch.setattr(Connection, "reply", lambda *answer: lost.append(answer))
            future = background(act)
            until(lambda: lost)
        site.open(relay)
        return future.result(20)

    site.open(relay)
    client = site.client()
    handle = without_its_answer(lambda: client.start(relay(), if_exists="fail"))
    without_its_answer(lambda: handle.send("other"))
    assert kinds(handle).count("signal_received") == 1
    handle.terminate()
    without_its_answer(handle.purge)
    assert list(client.instances()) == []


def test_waits_that_time_out_or_lose_their_client_are_forgotten(site, background):
    engine, client = site.open(relay), site.client()
    handle = client.start(relay())
    with pytest.raises(TimeoutError):
        handle.result(0.01)
    assert not waiters(engine)
    result = background(handle.result)
    until(lambda: waiters(engine))
    client.close()
    assert isinstance(result.exception(20), Unreachable)
    until(lambda: not waiters(engine))
    with pytest.raises(Refused, match="closed"):
        handle.info()


def test_an_engine_that_an_error_has_stopped_keeps_no_client_waiting(site, monkeypatch):
    site.open(relay, echo, threads=1)
    handle = site.client(timeout=0.5).start(relay())
    monkeypatch.setattr(Loop, "drain", lambda loop: 1 / 0)
    with pytest.raises(Unreachable):
        handle.result(10)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_use_after_fork_is_refused_and_leaves_the_parent_working(site):
    engine, client, worker = site.open(relay), site.client(), site.worker(echo)
    handle = client.start(relay())
    acts = handle.info, client.close, worker.status, worker.run, worker.close, engine.run
    if (child := os.fork()) == 0:
        try:
            for act in acts:
                with pytest.raises(Refused, match="after fork"):
                    act()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    handle.send("go", 1)
    assert handle.result(20) == 1
