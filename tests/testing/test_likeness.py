"""The test kit does as a real engine does."""

import asyncio

from durable_actors import ActivityFailed, activity, workflow
from durable_actors.testing import VirtualEngine


def test_a_group_with_a_cancellation_fails_its_activity():
    @activity
    async def flash() -> None:
        raise BaseExceptionGroup("both", [asyncio.CancelledError(), OSError()])

    @workflow
    async def flow(ctx):
        try:
            await flash()
        except ActivityFailed as error:
            return error.matches(OSError)

    with VirtualEngine([flow, flash]) as engine:
        assert engine.start(flow()).result() is True


def test_a_restart_checks_a_workflow_whose_closed_over_settings_have_changed():
    def release(fees):
        @workflow(name="account")
        async def account(ctx):
            ctx.on_update("deposit", lambda cents: cents - fees["deposit"])
            await ctx.receive("never")

        return account

    with VirtualEngine([old := release({"deposit": 0})]) as engine:
        engine.start(old()).update("deposit", 300)
        engine.restart([release({"deposit": 3})])
        engine.advance(3600)
        assert len(list(engine.instances("blocked"))) == 1
