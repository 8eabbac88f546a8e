"""A query or validator that changes its workflow fails the test."""

import time

import pytest

from durable_actors import UpdateRejected, workflow
from durable_actors.testing import Nondeterministic, VirtualEngine


@workflow
async def basket(ctx, shows):
    items = ["tea", "jam"]
    ctx.on_query("peek", lambda: len(items))
    ctx.on_query("clock", time.monotonic)
    ctx.on_query("pop", items.pop)
    ctx.on_update("refuse", print, validate=lambda: bool(items.clear()))
    ctx.on_update("accept", lambda: None, validate=lambda: items.append("x"))
    await ctx.receive("go")
    if shows == "stream":
        ctx.publish("count", len(items))
    elif shows == "timer":
        await ctx.sleep(len(items))
    elif shows == "failure":
        raise ValueError(len(items))
    return len(items) if shows == "result" else None


@pytest.mark.parametrize("shows", ["result", "stream", "timer", "failure", "query"])
@pytest.mark.parametrize("name", ["pop", "refuse", "accept"])
def test_the_one_that_changed_the_outcome_is_named(shows, name):
    with VirtualEngine([basket]) as engine, pytest.raises(Nondeterministic, match=f"'{name}' of"):
        handle = engine.start(basket(shows))
        handle.query("peek")
        try:
            handle.query(name) if name == "pop" else handle.update(name)
        except UpdateRejected:
            assert name == "refuse"
        handle.query("peek") if shows == "query" else handle.send("go")


def test_queries_that_only_read_are_no_finding_even_if_their_answers_vary():
    with VirtualEngine([basket]) as engine:
        handle = engine.start(basket("result"))
        for name in ("peek", "clock", "peek", "clock"):
            handle.query(name)
        handle.send("go")
        assert handle.result() == 2
