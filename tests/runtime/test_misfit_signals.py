"""A signal that does not fit blocks only if a deploy may have spoilt it."""

import subprocess
import sys
from dataclasses import make_dataclass
from typing import Literal, TypedDict

import pytest

from durable_actors import Blocked, Engine, Signal, workflow
from durable_actors.workflow.expectations import expected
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


def inline(kind):
    @workflow
    async def flow(ctx):
        await ctx.receive("go")
        return repr(await ctx.receive(Signal("pay", kind)))

    return flow


def declared(kind):
    signal = Signal("pay", kind)

    async def take(ctx):
        return await ctx.receive(signal)

    @workflow
    async def flow(ctx):
        await ctx.receive("go")
        return repr(await take(ctx))

    return flow


def handled(kind):
    @workflow
    async def flow(ctx):
        def on_pay(pay: kind):
            taken.append(pay)

        taken = []
        await ctx.receive("go")
        ctx.on_signal("pay", on_pay)
        await ctx.wait_until(lambda: taken)
        return repr(taken[0])

    return flow


def typed_dict(**keys):
    return TypedDict("Pay", keys)


Refund = make_dataclass("Refund", [("reason", str)])
STYLES = pytest.mark.parametrize("style", [inline, declared, handled])


@STYLES
@pytest.mark.parametrize(
    ("old", "new", "value"),
    [
        (typed_dict(cents=int), typed_dict(amount=int), {"cents": 5}),
        (list[typed_dict(cents=int)], list[typed_dict(cents=str)], [{"cents": 5}]),
        (Theirs | Refund, Theirs, Refund("late")),
        (Literal["a", "b"], Literal["a"], "b"),
        (int, str, 5),
    ],
)
def test_one_that_a_deploy_has_spoilt_waits_for_a_rollback(tmp_path, style, old, new, value):
    with Engine(tmp_path, [flow := style(old)]) as engine:
        engine.start(flow(), "it").send(Signal("pay", old), value)
    with Engine(tmp_path, [style(new)]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match=r"to be taken at .* no longer fits"):
            engine.get("it").result(10)
    with Engine(tmp_path, [flow]) as engine:
        until(lambda: engine.get("it").info().status != "blocked", 10)
        assert engine.get("it").result(10) == repr(value)


@pytest.mark.parametrize("before", [0, 40])
def test_so_does_an_untyped_one_that_a_run_has_passed_on(tmp_path, before):
    def passing_on(kind):
        @workflow
        async def flow(ctx, is_last=False):
            await ctx.receive("go")
            if not is_last:
                await ctx.continue_as_new(flow(True))
            return await ctx.receive(Signal("pay", kind))

        return flow

    with Engine(tmp_path, [flow := passing_on(typed_dict(cents=int))]) as engine:
        handle = engine.start(flow(), "it")
        for name in ["other"] * before + ["pay", "go"]:
            handle.send(name, {"cents": 5})
        until(lambda: handle.info().run == 2, 10)
    with Engine(tmp_path, [passing_on(typed_dict(amount=int))]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match="'amount'"):
            engine.get("it").result(10)


@STYLES
@pytest.mark.parametrize("count", [1, 40])
def test_a_restart_does_not_make_a_malformed_one_block(tmp_path, style, count):
    def deploy():
        return style(make_dataclass("Pay", [("cents", int)]))

    with Engine(tmp_path, [flow := deploy()]) as engine:
        engine.start(flow(), "it").send_many(PAY, [Theirs("five")] * count)
    with Engine(tmp_path, [deploy()]) as engine:
        engine.get("it").send(PAY, Theirs(5))
        engine.get("it").send("go")
        assert engine.get("it").result(10) == "Pay(cents=5)"


def test_nor_does_a_deploy_that_leaves_its_type_alone(tmp_path):
    kind = make_dataclass("Pay", [("cents", int)])

    @workflow(name="flow")
    async def edited(ctx):
        await ctx.receive("go")
        return (await ctx.receive(Signal("pay", kind))).cents + 1

    with Engine(tmp_path, [flow := inline(kind)]) as engine:
        engine.start(flow(), "it").send(PAY, Theirs("five"))
    with Engine(tmp_path, [edited]) as engine:
        engine.get("it").send(PAY, Theirs(5))
        engine.get("it").send("go")
        assert engine.get("it").result(10) == 6


@pytest.mark.parametrize("count", [1, 40])
def test_one_that_was_set_aside_never_blocks_a_later_run(tmp_path, count):
    def looping(kind):
        @workflow
        async def flow(ctx):
            await ctx.receive("go")
            if (await ctx.receive(Signal("pay", kind)))["cents"]:
                await ctx.continue_as_new(flow())

        return flow

    with Engine(tmp_path, [flow := looping(typed_dict(cents=int))]) as engine:
        handle = engine.start(flow(), "it")
        handle.send_many("pay", [{"cents": "five"}] * count + [{"cents": 5}])
        handle.send("go")
        until(lambda: handle.info().run == 2, 10)
    with Engine(tmp_path, [looping(typed_dict(cents=int, note=str))]) as engine:
        engine.get("it").send("pay", {"cents": 0, "note": ""})
        engine.get("it").send("go")
        assert engine.get("it").result(10) is None


@workflow
async def with_a_set(ctx):
    ctx.on_signal("pay", lambda pay: pay in {"a", "b", "c", Refund})
    ctx.on_signal("other", lambda other: other in {"a", "b", "c", "d"})


def test_the_digest_is_the_same_in_another_process():
    code = f"from {__name__} import *; print(expected(with_a_set, 'pay').hex())"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=60)
    assert printed.strip() == expected(with_a_set, "pay").hex()
