import asyncio
import subprocess
import sys

import pytest

from durable_actors import AlreadyExists, NotFound, activity, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on


@workflow
def echo(ctx, value):
    return value


@workflow
async def waiter(ctx, value):
    ctx.set_progress({"at": value})
    await ctx.receive("go")
    return value


def test_the_same_start_gives_the_same_instance_and_another_is_refused(host):
    engine, name = host.open(echo), host.id("one")
    first = engine.start(echo(1), id=name)
    first.result(PATIENCE)
    assert engine.start(echo(value=1), id=name).info().run_id == first.info().run_id
    with pytest.raises(AlreadyExists):
        engine.start(echo(2), id=name)


def test_fail_refuses_an_id_that_exists_and_attach_takes_it(host):
    engine, name = host.open(echo), host.id("one")
    engine.start(echo(1), id=name).result(PATIENCE)
    with pytest.raises(AlreadyExists):
        engine.start(echo(1), id=name, if_exists="fail")
    assert engine.start(echo(2), id=name, if_exists="attach").result(PATIENCE) == 1


def test_replace_attaches_to_an_open_instance_and_replaces_a_closed_one(host):
    engine, name = host.open(waiter, echo), host.id("one")
    engine.start(waiter(1), id=name)
    handle = engine.start(waiter(2), id=name, if_exists="replace")
    handle.send("go")
    assert handle.result(PATIENCE) == 1
    assert engine.start(echo(3), id=name, if_exists="replace").result(PATIENCE) == 3


def test_start_many_is_safe_to_repeat(host):
    engine = host.open(echo)
    for _ in range(2):
        handles = engine.start_many({host.id(str(n)): echo(n) for n in range(3)})
        assert [handle.result(PATIENCE) for handle in handles] == [0, 1, 2]


def test_an_unknown_id_is_not_found(host):
    with pytest.raises(NotFound):
        host.open(echo).get(host.id("nobody"))


def test_a_wait_that_runs_out_leaves_the_instance_alone(host):
    handle = host.start(waiter(1))
    with pytest.raises(TimeoutError):
        handle.result(timeout=0.05)
    handle.send("go")
    assert handle.result(PATIENCE) == 1


def test_info_shows_progress_waits_and_unread_signals(host):
    handle = host.open(waiter).start(waiter(1), memo={"owner": "ops"})
    handle.send("other")
    waiting_on(handle, "signal", "go")
    info = handle.info()
    assert (info.workflow, info.status, info.progress) == ("waiter", "running", {"at": 1})
    assert (info.unread_signals, info.memo) == ({"other": 1}, {"owner": "ops"})


def test_instances_are_listed_by_workflow_and_status(host):
    @workflow(name=host.id("listed"))
    async def listed(ctx):
        await ctx.receive("go")

    engine = host.open(listed)
    done, running = engine.start(listed()), engine.start(listed())
    done.send("go")

    def ids(status):
        return [info.id for info in engine.instances(status, listed)]

    until(lambda: (ids("completed"), ids("running")) == ([done.id], [running.id]))


def test_a_schedule_starts_instances_until_it_is_deleted(host):
    ticks = []

    @activity
    def tick(instance_id):
        ticks.append(instance_id)

    @workflow
    async def job(ctx):
        await tick(ctx.instance_id)

    schedules, name = host.open(job, tick).schedules, host.id("often")
    schedules.create(name, job(), every=1)
    until(lambda: len(set(ticks)) >= 2)
    until(lambda: name in [schedule.id for schedule in schedules.list()])
    schedules.delete(name)
    with pytest.raises(NotFound):
        schedules.trigger(name)


def test_the_async_face_runs_activities_on_the_callers_loop(host):
    loops = []

    @activity
    async def note():
        loops.append(asyncio.get_running_loop())

    @workflow
    async def flow(ctx):
        await note()
        return await ctx.receive("word")

    async def main():
        async with host.make_async([flow, note]) as engine:
            handle = await engine.start(flow())
            await handle.send("word", "hello")
            assert await handle.result(PATIENCE) == "hello"
            assert (await (await engine.get(handle.id)).info()).status == "completed"
        assert loops == [asyncio.get_running_loop()]

    asyncio.run(main())


def test_the_core_imports_nothing_from_temporalio():
    program = """if True:
        import importlib, pkgutil, sys, durable_actors
        sys.modules["temporalio"] = None
        for found in pkgutil.iter_modules(durable_actors.__path__, "durable_actors."):
            if not found.name.endswith((".temporal", ".__main__")):
                importlib.import_module(found.name)
        import durable_actors.cli.main
    """
    subprocess.run([sys.executable, "-c", program], check=True)
