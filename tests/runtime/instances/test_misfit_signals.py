"""A signal that does not fit blocks only if a deploy may have spoilt it."""

import subprocess
import sys
import threading
from dataclasses import dataclass, make_dataclass
from datetime import datetime
from decimal import Decimal
from functools import cache, partial
from itertools import repeat
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

import pytest
from pydantic import AfterValidator, BaseModel, Field, HttpUrl, PositiveInt, create_model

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


def model(**fields):
    return create_model("Pay", **fields)


Refund = make_dataclass("Refund", [("reason", str)])
positive = make_dataclass("Pay", [("cents", PositiveInt)])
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
        (model(cents=int, tip=(int, 0)), model(cents=int, extra=(int, 0)), {"cents": 5, "tip": 2}),
        (dict[str, int], model(cents=int), {"cents": 5, "tip": 2}),
        (model(account=str), model(account=int), {"account": "007"}),
        (model(account=str), model(account=int), {"account": "A-7"}),
        (model(account=str), model(account=UUID), {"account": "A-7"}),
        (int, PositiveInt, -5),
        (model(cents=(int, Field(le=9))), model(cents=(int, Field(le=4))), {"cents": 5}),
        (model(all=list[int]), model(all=list[PositiveInt]), {"all": [-5]}),
        (make_dataclass("Pay", [("cents", int)]), positive, {"cents": -5}),
        (Refund, Any, Refund("late")),
    ],
)
def test_one_that_a_deploy_has_spoilt_waits_for_a_rollback(tmp_path, style, old, new, value):
    with Engine(tmp_path, [flow := style(old)]) as engine:
        for id in ("it", "control"):
            engine.start(flow(), id).send(
                "pay" if type(value) is dict else Signal("pay", old), value
            )
        engine.get("control").send("go")
        taken = engine.get("control").result(10)
    with Engine(tmp_path, [style(new)]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match=r"to be taken at .* no longer fits"):
            engine.get("it").result(10)
    with Engine(tmp_path, [flow]) as engine:
        until(lambda: engine.get("it").info().status != "blocked", 10)
        assert engine.get("it").result(10) == taken


@STYLES
@pytest.mark.parametrize("make", [model, lambda **keys: make_dataclass("Pay", keys.items())])
def test_one_that_a_new_type_takes_whole_is_taken(tmp_path, style, make):
    keys = {"at": datetime, "sum": Decimal, "tags": set[str], "by": dict[UUID, float]}
    value = {"at": "2030-01-01T10:00:00+00:00", "sum": "1.50", "tags": ["a"], "by": {"1" * 32: 1}}
    with Engine(tmp_path, [flow := style(dict)]) as engine:
        engine.start(flow(), "it").send("pay", value)
    with Engine(tmp_path, [style(make(**keys))]) as engine:
        engine.get("it").send("go")
        assert "sum=Decimal('1.50')" in engine.get("it").result(10)


def test_an_object_that_always_arrived_as_plain_data_still_does(tmp_path):
    @workflow(name="flow")
    async def edited(ctx):
        await ctx.receive("go")
        return await ctx.receive("pay")

    with Engine(tmp_path, [flow := inline(Any)]) as engine:
        engine.start(flow(), "it").send(Signal("pay", Refund), Refund("late"))
    with Engine(tmp_path, [edited]) as engine:
        engine.get("it").send("go")
        assert engine.get("it").result(10) == {"reason": "late"}


def test_an_annotation_that_cannot_be_resolved_blocks_until_it_is_mended(tmp_path):
    with Engine(tmp_path, [flow := handled("Missing")]) as engine:
        handle = engine.start(flow(), "it")
        handle.send(Signal("pay", Refund), Refund("late"))
        handle.send("go")
        with pytest.raises(Blocked, match="'Missing' cannot be resolved"):
            handle.result(10)
    with Engine(tmp_path, [handled(Refund)]) as engine:
        until(lambda: engine.get("it").info().status != "blocked", 10)
        assert engine.get("it").result(10) == "Refund(reason='late')"


@dataclass(slots=True)
class Box:
    pay: object


@pytest.mark.parametrize(
    "hide",
    [
        lambda pay: partial(lambda held: held.pay, SimpleNamespace(pay=pay)),
        lambda pay: partial(lambda held: held.pay, Box(pay)),
        lambda pay: partial(lambda held: held["a"][0][0], MappingProxyType({"a": [(pay,)]})),
        lambda pay: cache(lambda: pay),
        lambda pay: partial(next, repeat(pay)),
    ],
    ids=["namespace", "slots", "nested", "cache", "out of sight"],
)
def test_a_changed_class_blocks_wherever_its_signal_is_held(tmp_path, hide):
    def taking(kind):
        find = hide(Signal("pay", kind))

        @workflow
        async def flow(ctx):
            await ctx.receive("go")
            await ctx.receive(find())

        return flow

    with Engine(tmp_path, [flow := taking(Theirs)]) as engine:
        engine.start(flow(), "it").send(PAY, Theirs(5))
    with Engine(tmp_path, [taking(make_dataclass("Pay", ["cents", "currency"]))]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match="'currency'"):
            engine.get("it").result(10)


def test_one_that_a_new_validator_rejects_is_set_aside(tmp_path):
    def positive(cents):
        assert cents > 0
        return cents

    with Engine(tmp_path, [flow := inline(model(cents=int))]) as engine:
        engine.start(flow(), "it").send_many("pay", [{"cents": -5}, {"cents": 5}])
    checked = model(cents=Annotated[int, AfterValidator(positive)], tip=(int, 0))
    with Engine(tmp_path, [inline(checked)]) as engine:
        engine.get("it").send("go")
        assert engine.get("it").result(10) == "Pay(cents=5, tip=0)"


def test_passing_one_on_to_another_workflow_is_no_deploy(tmp_path):
    second = inline(int)

    @workflow
    async def first(ctx):
        await ctx.receive("on")
        await ctx.continue_as_new(second())

    with Engine(tmp_path, [first, second]) as engine:
        handle = engine.start(first(), "it")
        for name, value in [("pay", "five"), ("pay", 5), ("go", None), ("on", None)]:
            handle.send(name, value)
        assert handle.result(10) == "5"


def test_a_schedule_does_not_lose_a_key_of_its_arguments(tmp_path):
    def taking(kind):
        @workflow
        async def flow(ctx, pay: kind):
            return repr(pay)

        return flow

    with Engine(tmp_path, [taking(model(cents=int, tip=(int, 0)))]) as engine:
        call = workflow.named("flow")({"cents": 5, "tip": 2})
        engine.schedules.create("yearly", call, cron="0 0 1 1 *")
    with Engine(tmp_path, [taking(model(cents=int, extra=(int, 0)))]) as engine:
        fired = engine.get(engine.schedules.trigger("yearly").instance_id)
        with pytest.raises(Blocked, match="has a key that Pay would drop"):
            fired.result(10)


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
        return {"pay": (await ctx.receive(Signal("pay", kind))).cents + 1}["pay"]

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


def with_private(name, kind, value):
    return type(BaseModel)("Pay", (BaseModel,), {"__annotations__": {name: kind}, name: value})


def deriving(name):
    exec(f"def hook(self): self.{name} = 7", hooks := {})
    return make_dataclass("Pay", [], namespace={"__post_init__": hooks["hook"]})


Before, After = (create_model("Part", **{name: (int, 1)}) for name in "ab")


@pytest.mark.parametrize(
    ("old", "new", "given"),
    [
        (with_private("_a", int, 1), with_private("_b", int, 1), {}),
        (with_private("_a", Before, Before()), with_private("_a", After, After()), {}),
        (deriving("a"), deriving("b"), {}),
        (model(url=(HttpUrl, ...)), model(url=(str, ...)), {"url": "http://a.example"}),
    ],
    ids=["private", "private class", "derived", "url"],
)
def test_a_change_to_more_than_the_fields_blocks_too(tmp_path, old, new, given):
    with Engine(tmp_path, [flow := declared(old)]) as engine:
        engine.start(flow(), "it").send(Signal("pay", old), value := old(**given))
    with Engine(tmp_path, [declared(new)]) as engine:
        engine.get("it").send("go")
        with pytest.raises(Blocked, match="no longer fits"):
            engine.get("it").result(10)
    with Engine(tmp_path, [flow]) as engine:
        assert engine.get("it").result(10) == repr(value)


def test_one_whose_hook_must_run_and_has_a_lapsed_check_blocks_and_names_the_attribute(tmp_path):
    @dataclass
    class Upload:
        path: Path

        def __post_init__(self):
            if not self.path.exists():
                raise ValueError
            self.lock = threading.Lock()

    (path := tmp_path / "file").touch()
    with Engine(tmp_path / "state", [flow := declared(Upload)]) as engine:
        handle = engine.start(flow())
        handle.send(Signal("pay", Upload), Upload(path))
        path.unlink()
        handle.send("go")
        with pytest.raises(Blocked, match="since 'lock' cannot be stored"):
            handle.result(10)


@STYLES
def test_one_that_a_wrong_type_has_set_aside_is_taken_after_the_rollback(tmp_path, style):
    with Engine(tmp_path, [flow := style(int)]) as engine:
        (handle := engine.start(flow(), "it")).send("go")
        handle.send("pay", "five")
        assert handle.info().set_aside_signals == {"pay": 1}
    with Engine(tmp_path, [style(float)]) as engine:
        assert engine.get("it").info().set_aside_signals == {"pay": 1}
    with Engine(tmp_path, [style(str)]) as engine:
        assert not engine.get("it").info().set_aside_signals
        assert engine.get("it").result(10) == "'five'"
