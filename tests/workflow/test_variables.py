"""Each branch and handler has its own copy of the context variables."""

import decimal
from contextvars import ContextVar

import pytest

from durable_actors import workflow
from tests.waiting import waiting_on
from tests.workflow.scene import echo

TENANT = ContextVar("tenant", default="nobody")


async def serve(ctx, name):
    inherited, token = TENANT.get(), TENANT.set(name)
    try:
        await ctx.sleep(0)
        return inherited, await echo(TENANT.get())
    finally:
        TENANT.reset(token)


@pytest.mark.parametrize("limit", [None, 1, 2])
def test_a_branch_starts_with_what_its_maker_had_and_keeps_its_changes(start, limit):
    @workflow
    async def flow(ctx):
        TENANT.set("root")
        all_three = ctx.gather(*(serve(ctx, name) for name in "abc"), limit=limit)
        TENANT.set("later")
        return await all_three, TENANT.get()

    assert start(flow()).result() == ([("root", name) for name in "abc"], "later")


def test_a_decimal_context_that_is_changed_in_place_stays_in_its_branch(start):
    async def third(ctx, digits):
        if digits:
            decimal.getcontext().prec = digits
        await ctx.sleep(0)
        return str(decimal.Decimal(1) / 3)

    @workflow
    async def flow(ctx):
        decimal.getcontext().prec = 4
        return [*await ctx.gather(*(third(ctx, n) for n in (2, 0, 3))), await third(ctx, 0)]

    assert start(flow()).result() == ["0.33", "0.3333", "0.333", "0.3333"]


def test_handlers_see_the_variables_of_their_registration_and_change_nobodys(start):
    def swap():
        seen = TENANT.get()
        TENANT.set("handler")
        return seen

    @workflow
    async def flow(ctx):
        seen = []
        TENANT.set("registered")
        ctx.on_signal("swap", lambda: seen.append(swap()))
        ctx.on_query("swap", swap)
        ctx.on_update("swap", swap, validate=swap)
        TENANT.set("waiting")
        await ctx.wait_until(lambda: len(seen) == 2 and TENANT.get() == "waiting")
        return seen, TENANT.get()

    handle = start(flow())
    for _ in range(2):
        assert handle.query("swap") == handle.update("swap") == "registered"
        handle.send("swap")
    assert handle.result() == (["registered"] * 2, "waiting")


def test_a_branch_that_leaves_memory_unwinds_in_its_own_variables(start):
    left = []

    async def wait(ctx):
        token = TENANT.set("a")
        try:
            await ctx.receive("never")
        finally:
            TENANT.reset(token)
            left.append(TENANT.get())

    waiting_on(start(workflow(lambda ctx: ctx.spawn(wait(ctx)), name="flow")()), "signal")
    start.engine.close()
    assert set(left) == {"nobody"}
