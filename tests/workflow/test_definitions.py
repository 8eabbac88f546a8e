import abc
import functools
import sys
from types import ModuleType

import pytest

from durable_actors import (
    BadValue,
    Blocked,
    Refused,
    Retry,
    activity,
    current_activity,
    workflow,
)
from tests.workflow.scene import echo


def add(a: int, b: int) -> int:
    return a + b


async def add_later(a: int, b: int) -> int:
    return a + b


def wrapped(fn):
    return functools.wraps(fn)(lambda *args: fn(*args))


class Adder:
    async def __call__(self, a: int, b: int) -> int:
        return a + b

    def plus(self, a: int, b: int) -> int:
        return a + b

    @staticmethod
    @activity
    def outer(a: int, b: int) -> int:
        return a + b

    @activity
    @staticmethod
    def inner(a: int, b: int) -> int:
        return a + b


@pytest.mark.parametrize(
    ("step", "args", "name"),
    [
        (activity(add), (1, 2), "add"),
        (activity(name="sum")(add), (1, 2), "sum"),
        (activity(functools.partial(add_later, 1)), (2,), "add_later"),
        (activity(wrapped(add_later)), (1, 2), "add_later"),
        (activity(Adder()), (1, 2), "Adder"),
        (activity(Adder().plus), (1, 2), "Adder.plus"),
        (Adder.outer, (1, 2), "Adder.outer"),
        (Adder.inner, (1, 2), "Adder.inner"),
    ],
)
def test_any_callable_is_an_activity_with_a_name_free_of_its_module(start, step, args, name):
    @workflow
    async def flow(ctx):
        return await step(*args), await activity.named(name)(*args)

    assert step.name == name
    assert start(flow(), step).result(10) == (3, 3)


async def scale(ctx, value: int, factor: int = 2) -> int:
    return factor * await echo(value)


class Scaler:
    async def __call__(self, ctx, value: int) -> int:
        return await scale(ctx, value)


@pytest.mark.parametrize("fn", [wrapped(scale), functools.partial(scale, factor=2), Scaler()])
def test_any_callable_is_a_workflow(start, fn):
    assert start(workflow(fn)(4)).result() == 8


class Payments(abc.ABC):
    @activity(retry=Retry(attempts=2, first_delay=0))
    @abc.abstractmethod
    def charge(self, cents: int) -> str: ...


class Bank(Payments):
    def __init__(self, currency):
        self.currency = currency

    @activity
    def charge(self, cents: int) -> str:
        assert current_activity().attempt == 2
        return f"{cents} {self.currency}"


@pytest.mark.parametrize("owner", [Payments, Bank, Bank("EUR")])
def test_an_implementation_has_its_interfaces_name_and_options(start, owner):
    assert owner.charge.name == "Payments.charge"
    assert start(workflow(lambda ctx: owner.charge(5))(), Bank("EUR")).result() == "5 EUR"


def test_a_module_registers_what_it_holds(open_engine):
    module = ModuleType("app")
    vars(module).update(echo=echo, scale=workflow(scale), other=activity.named("other"))
    assert open_engine(module, echo).start(workflow.named("scale")(4)).result() == 8


class Forgetful(Payments):
    def charge(self, cents): ...


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ([activity(add), activity(add_later, name="add")], "registered twice"),
        ([add], "cannot be registered"),
        ([Bank], "is a class"),
        ([Bank.charge], "is a method"),
        ([Forgetful()], "needs @activity too"),
        ([activity.named("add")], "made by name"),
    ],
)
def test_bad_code_is_refused_before_a_store_is_made(open_engine, store, code, cause):
    with pytest.raises(BadValue, match=cause):
        open_engine(*code)
    assert not store.exists()


async def mixed(ctx):
    yield


@pytest.mark.parametrize(
    ("act", "error", "cause"),
    [
        (lambda: activity("name"), TypeError, "options go by keyword"),
        (lambda: activity(add, name=""), BadValue, "empty"),
        (lambda: activity(add, retries=3), TypeError, "no option 'retries'"),
        (lambda: activity(add, retry=3), BadValue, "must be a Retry"),
        (lambda: activity(add, timeout=float("nan")), BadValue, "NaN"),
        (lambda: Retry(attempts=0), BadValue, "attempts"),
        (lambda: Retry(first_delay=-1), BadValue, "negative"),
        (lambda: workflow(lambda: None), TypeError, "first parameter"),
        (lambda: workflow(mixed), TypeError, "mixes"),
        (lambda: activity(add)(1), TypeError, "'b'"),
        (lambda: activity(add)(1, "2"), BadValue, "argument b"),
        (lambda: echo(object()), BadValue, "argument value"),
        (lambda: bool(echo(1)), TypeError, "await it"),
        (lambda: next(iter(echo(1))), Refused, "only in a workflow"),
    ],
)
def test_a_mistake_is_named_where_it_is_made(act, error, cause):
    with pytest.raises(error, match=cause):
        act()


def test_a_task_is_neither_true_nor_false(start):
    with pytest.raises(Blocked, match="neither true nor false"):
        start(workflow(lambda ctx: bool(ctx.sleep(1)))()).result()


def test_a_dropped_call_runs_nothing_and_warns_with_its_line():
    calls = []
    step = activity(lambda: calls.append(1))
    with pytest.warns(RuntimeWarning, match="never awaited") as caught:
        step()
        line = sys._getframe().f_lineno - 1
    assert (caught[0].filename, caught[0].lineno, calls) == (__file__, line, [])
    step.fn()
    assert calls == [1]


def test_a_call_snapshots_its_arguments(start):
    @workflow
    async def flow(ctx):
        items = [1]
        call = echo(items)
        items.append(2)
        return await call

    assert start(flow()).result() == [1]
