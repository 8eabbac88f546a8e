import random
import time
import uuid

import pytest

from durable_actors import BadValue, Blocked, Context, activity, workflow
from durable_actors.testing import Nondeterministic, replay


@activity
def note(value: object) -> None: ...


@workflow
async def order(ctx: Context) -> str:
    await note("reserve")
    await ctx.sleep(60)
    return "done"


@workflow(name="order")
async def reordered(ctx: Context) -> str:
    await ctx.sleep(60)
    await note("reserve")
    return "done"


def line(definition, offset):
    return f"test_replays.py:{definition.fn.__code__.co_firstlineno + offset}"


@pytest.mark.no_audit
@pytest.mark.parametrize("source", [time.time, random.random, uuid.uuid4])
def test_time_or_chance_in_a_call_fails_at_once_with_its_line(virtual_engine, source):
    @workflow
    async def careless(ctx: Context) -> None:
        await note(source())

    with pytest.raises(Nondeterministic, match=f"'note' at {line(careless, 2)} with other arg"):
        virtual_engine([careless, note]).start(careless())


@pytest.mark.no_audit
@pytest.mark.parametrize("continues", [False, True])
def test_chance_in_the_ending_of_a_long_run_is_found_at_its_close(virtual_engine, continues):
    @workflow
    async def careless(ctx: Context, steps: int, salt: float = 0) -> float:
        for _ in range(steps):
            await ctx.sleep(1)
        if continues and steps:
            ctx.continue_as_new(careless(0, random.random()))
        return salt or random.random()

    with pytest.raises(Nondeterministic, match=r"test_replays.py:\d+ with another value"):
        virtual_engine([careless]).start(careless(110)).result()


@pytest.mark.no_audit
def test_replays_thin_out_after_a_hundred_steps(virtual_engine):
    starts = []

    @workflow
    async def long(ctx: Context) -> None:
        starts.append(ctx.replaying)
        for _ in range(450):
            await ctx.sleep(1)

    virtual_engine([long]).start(long()).result()
    assert starts.count(True) == 100 + len([200, 400, "the close"])


def test_the_contexts_time_and_chance_pass(virtual_engine):
    @workflow
    async def careful(ctx: Context) -> float:
        await note((ctx.now(), ctx.uuid(), await ctx.record(time.time)))
        return ctx.random.random()

    virtual_engine([careful, note]).start(careful()).result()


def test_a_restart_with_changed_code_blocks_until_the_code_is_restored(virtual_engine):
    engine = virtual_engine([order], mocks={note: lambda value: None})
    handle, doomed = engine.start_many([order(), order()])
    engine.restart([reordered])
    with pytest.raises(Blocked, match="is blocked"):
        handle.result()
    doomed.terminate()
    engine.restart([order])
    assert handle.result() == "done"


def test_an_export_is_replayed_from_bytes_text_or_a_file(virtual_engine, tmp_path):
    exported = virtual_engine([order, note]).start(order()).export()
    path = tmp_path / "order.json"
    path.write_bytes(exported)
    for form in (exported, exported.decode(), path, str(path)):
        replay(form, [order])
        with pytest.raises(Blocked, match=f"now sleeps at {line(reordered, 2)}"):
            replay(form, [reordered])


def test_replay_refuses_missing_code_and_what_is_no_export(virtual_engine):
    handle = virtual_engine([order, note]).start(order())
    with pytest.raises(Blocked, match="not registered"):
        replay(handle.export(), [])
    for junk in (b"", "{}", handle):
        with pytest.raises(BadValue):
            replay(junk, [order])
