import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import Context, Unreachable, activity, workflow
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.store.store import Store
from durable_broker import Broker
from tests.waiting import until


@workflow
async def waits(ctx: Context) -> None:
    await ctx.receive("go")


@pytest.mark.parametrize(
    ("part", "method"), [(Cache, "create"), (Store, "commit"), (Broker, "flush")]
)
def test_every_waiting_caller_gets_the_error_that_stopped_the_engine(
    open_engine, monkeypatch, part, method
):
    engine, real = open_engine(waits), getattr(part, method)
    loop = engine._parts.driver.loop

    def fail(*arguments):
        if method == "flush" and loop.cache.last_number < 2:
            return real(*arguments)
        raise ZeroDivisionError("planted")

    pool = ThreadPoolExecutor()
    callers = [pool.submit(engine.start(waits()).result), pool.submit(engine.run)]
    until(lambda: loop.services.pending.by_number)
    monkeypatch.setattr(part, method, fail)
    callers.append(pool.submit(engine.start, waits()))
    for caller in callers:
        with pytest.raises(Unreachable, match="planted"):
            caller.result(10)
    pool.shutdown()
    with pytest.raises(Unreachable, match="planted"):
        engine.get("any")


def test_an_engine_that_died_under_its_worker_can_be_closed(open_engine, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    @activity
    def slow() -> None:
        began.set()
        may_end.wait(20)

    @workflow
    async def work(ctx: Context) -> None:
        await slow()

    engine = open_engine(work, slow)
    engine.start(work())
    assert began.wait(20)
    monkeypatch.setattr(Store, "commit", lambda *arguments: 1 / 0)
    with pytest.raises(Unreachable):
        engine.start(work())
    with pytest.raises(Unreachable):
        engine.run()
    may_end.set()
    engine.close()
