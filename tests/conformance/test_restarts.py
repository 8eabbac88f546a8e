import uuid

import pytest

from durable_actors import activity, workflow
from tests.conformance.hosts import PATIENCE
from tests.waiting import until, waiting_on

APP = """
    import pathlib, threading
    from durable_actors import Retry, activity, current_activity, workflow

    def note(line):
        with open("notes", "a") as notes:
            print(line, file=notes)

    @activity
    def step(name):
        note(name)
        return name

    # Temporal learns of a lost worker only from a timeout, and spends an attempt on it.
    @activity(heartbeat_timeout=2, retry=Retry(attempts=2, first_delay=0.01))
    def long():
        note(current_activity().key)
        while not pathlib.Path("go").exists():
            current_activity().heartbeat()
            threading.Event().wait(0.02)
        return "long"

    @workflow
    async def between(ctx):
        return [await step("first"), await ctx.receive("word"), await step("last")]

    @workflow
    async def during(ctx):
        return [await step("first"), await long(), await step("last")]
"""


def notes(shell):
    path = shell.folder / "notes"
    return path.read_text().split() if path.exists() else []


@activity
def echo(value):
    return value


@pytest.mark.no_audit
def test_recorded_values_time_and_randomness_survive_a_restart(host):
    recorded, seen = [], []

    def fresh():
        recorded.append(uuid.uuid4())
        return recorded[-1]

    @activity
    def show(values):
        seen.append(values)

    @workflow
    async def draw(ctx):
        values = [await ctx.record(fresh), ctx.now(), ctx.random.random(), ctx.uuid()]
        await show(values)
        await ctx.receive("go")
        return values

    handle = host.start(draw(), show)
    waiting_on(handle, "signal")
    handle = host.open(draw, show).get(handle.id)
    handle.send("go")
    assert [handle.result(PATIENCE)] == seen
    assert recorded == seen[0][:1]


def test_a_timer_survives_a_restart(host):
    @workflow
    async def nap(ctx):
        await echo(None)
        timer = ctx.sleep(0.3)
        await ctx.receive("go")
        await timer
        return "awake"

    handle = host.start(nap(), echo)
    waiting_on(handle, "signal")
    handle = host.open(nap, echo).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == "awake"


def test_a_patch_leaves_old_instances_on_the_old_path(host):
    @workflow(name="order")
    async def before(ctx):
        path = await echo("old")
        await ctx.receive("go")
        return path

    @workflow(name="order")
    async def after(ctx):
        path = await echo("new") if ctx.patched("newer") else await echo("old")
        await ctx.receive("go")
        return path

    old = host.start(before(), echo)
    waiting_on(old, "signal")
    new = host.start(after(), echo)
    waiting_on(new, "signal")
    engine = host.open(after, echo)
    for handle, path in [(engine.get(old.id), "old"), (engine.get(new.id), "new")]:
        handle.send("go")
        assert handle.result(PATIENCE) == path


def test_an_instance_stays_on_its_version(host):
    def version(number):
        @workflow(name="order", version=number)
        async def order(ctx):
            await ctx.receive("go")
            return number

        return order

    first, second = version(1), version(2)
    handle = host.start(first())
    waiting_on(handle, "signal")
    handle = host.open(first, second).get(handle.id)
    handle.send("go")
    assert handle.result(PATIENCE) == 1


def test_a_kill_between_activities_repeats_nothing(host, shell):
    shell.write("app.py", APP)
    process, _ = shell.serve("app.py", *host.options)
    with host.client() as client:
        handle = client.start(workflow.named("between")())
        waiting_on(handle, "signal")
        process.kill()
        process.wait()
        shell.serve("app.py", *host.options)
        handle.send("word", "middle")
        assert handle.result(PATIENCE) == ["first", "middle", "last"]
    assert notes(shell) == ["first", "last"]


def test_a_kill_during_an_activity_repeats_only_that_one_with_its_key(host, shell):
    shell.write("app.py", APP)
    command = ["run", "app.py", "during", "--id", host.id("one"), *host.options]
    process = shell.start(*command)
    until(lambda: len(notes(shell)) == 2)
    process.kill()
    process.wait()
    (shell.folder / "go").touch()
    assert shell.json(*command)["result"] == ["first", "long", "last"]
    key = notes(shell)[1]
    assert notes(shell) == ["first", key, key, "last"]
