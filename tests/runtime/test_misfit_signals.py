"""A signal that does not fit blocks only if a deploy may have spoilt it."""

from dataclasses import make_dataclass

import pytest

from durable_actors import Blocked, Engine, Signal, workflow
from tests.waiting import until

Theirs = make_dataclass("Pay", [("cents", int | str)])
PAY = Signal("pay", Theirs)


def version(cents):
    kind = make_dataclass("Pay", [("cents", cents)])

    @workflow
    async def flow(ctx):
        await ctx.receive("go")
        while type((pay := await ctx.receive(Signal("pay", kind))).cents) is not int:
            pass
        return pay.cents

    return flow


@pytest.mark.parametrize("way", ["send", "send_many", "start"])
def test_one_that_never_fitted_is_set_aside_although_its_class_has_the_name(tmp_path, way):
    flow, bad = version(int), Theirs("five")
    with Engine(tmp_path, [flow]) as engine:
        handle = engine.start(flow(), "it", signal=(PAY, bad) if way == "start" else None)
        if way == "send":
            handle.send(PAY, bad)
        elif way == "send_many":
            handle.send_many(PAY, [bad] * 40)
        handle.send(PAY, Theirs(5))
        handle.send("go")
        assert handle.result(10) == 5


def test_one_from_before_the_engine_opened_blocks_until_a_class_takes_it(tmp_path):
    with Engine(tmp_path, [flow := version(int)]) as engine:
        engine.start(flow(), "it").send(PAY, Theirs("five"))
    with Engine(tmp_path, [flow]) as engine:
        engine.get("it").send(PAY, Theirs(5))
        engine.get("it").send("go")
        with pytest.raises(Blocked, match="cents"):
            engine.get("it").result(10)
    with Engine(tmp_path, [version(int | str)]) as engine:
        until(lambda: engine.get("it").info().status != "blocked", 10)
        assert engine.get("it").result(10) == 5
