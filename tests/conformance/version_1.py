"""Workflows whose Temporal histories, in `version-1.json.xz`, were made under version 1.

The histories are never recorded again. They hold one run of `everything` and two of `retried`.
"""

import contextvars

from durable_actors import NonRetryable, Retry, Signal, activity, workflow

number = Signal("number", int)
tenant = contextvars.ContextVar("tenant", default="nobody")


@activity
def echo(value):
    return value


@activity
def refund():
    raise NonRetryable("the bank says no")


@workflow
def child(ctx, value):
    return value


@workflow(timeout=600)
async def everything(ctx):
    """Its handler's error does not end it, and its branches share their context variables."""

    def refuse():
        raise ValueError("only noted")

    async def branch():
        tenant.set("the branch")

    async def buggy():
        return {}["absent"]

    ctx.on_signal("raise", refuse)
    ctx.on_update("add", lambda amount: amount + 1)
    ctx.set_tags(stage="early")
    await ctx.spawn(branch())
    try:
        await ctx.spawn(buggy())
    except KeyError:
        await echo("a bug left a branch")
    values = [await ctx.record(lambda: "recorded"), ctx.patched("new"), await child(1)]
    await ctx.sleep(0.01)
    values.append(await ctx.receive(number))
    await ctx.receive("go")
    if tenant.get() == "the branch":
        await echo("shared")
    return [*values, tenant.get()]


@workflow(retry=Retry(attempts=2, first_delay=0.01))
async def retried(ctx):
    """A bug fails it, and it is retried although its undo failed."""
    ctx.undo(refund(), retry=None)
    await ctx.receive("go")
    return {}["absent"]


CODE = (everything, retried, child, echo, refund)
