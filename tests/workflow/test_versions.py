import pytest

from durable_actors import Blocked, workflow
from durable_actors.model.exports import Export
from tests.workflow.scene import echo, reaches


@workflow(name="flow")
async def original(ctx):
    return await ctx.gather(echo("old"), ctx.receive("go"))


@workflow(name="flow")
async def patched(ctx):
    return await ctx.gather(echo("new" if ctx.patched("p") else "old"), ctx.receive("go"))


@workflow(name="flow")
async def deprecated(ctx):
    ctx.deprecate_patch("p")
    return await ctx.gather(echo("new"), ctx.receive("go"))


@workflow(name="flow")
async def final(ctx):
    return await ctx.gather(echo("new"), ctx.receive("go"))


@workflow(name="flow", version=2)
async def second(ctx):
    return "second"


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        (original, patched, "old"),
        (patched, patched, "new"),
        (patched, deprecated, "new"),
        (deprecated, patched, "new"),
        (deprecated, final, "new"),
        (original, deprecated, Blocked),
        (patched, final, Blocked),
    ],
)
def test_a_patch_takes_runs_from_one_code_to_the_next(start, before, after, outcome):
    start(before())
    handle = start(after())
    handle.send("go")
    if outcome is Blocked:
        reaches(handle, "blocked")
    else:
        assert handle.result() == [outcome, None]


def test_an_instance_stays_on_the_version_it_began_with(start):
    start(original())
    assert "version 1" in reaches(start(second()), "blocked").reason
    handle = start(second(), original)
    handle.send("go")
    assert (handle.result(), handle.info().version) == (["old", None], 1)
    assert start.engine.start(workflow.named("flow")()).result() == "second"


def test_an_export_reads_back_as_it_was_written(start):
    handle = start(patched())
    handle.send("go", b"\xff")
    handle.result()
    document = handle.export()
    assert Export.decode(document).encode() == document == start(patched()).export()
