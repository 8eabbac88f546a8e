from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

from durable_actors.model.errors import BadValue
from durable_actors.model.values import UNTYPED, Parameters

if TYPE_CHECKING:
    from fractions import Fraction


@dataclass(eq=False)
class Order:
    sku: str
    count: int = 1


def everything(a: int, /, b: str = "b", *rest: Order, c: float = 0.0, **more: bytes): ...


def ship(order: Order, tags: Any = None, express: bool = False): ...


EVERYTHING = Parameters(everything, "everything")
SHIP = Parameters(ship, "ship")


def call(*args, **kwargs):
    return UNTYPED.pack(args, kwargs)


def test_every_kind_of_parameter_comes_back_as_it_was_given():
    args, kwargs = EVERYTHING.unpack(EVERYTHING.pack((1, "x", Order("s")), {"c": 2, "a": b""}))
    assert (repr(list(args)), kwargs) == (repr([1, "x", Order("s")]), {"c": 2, "a": b""})


def test_defaults_are_not_stored():
    assert EVERYTHING.pack((1,), {}) == call(1)


def test_remembered_argument_types_still_carry_and_check_every_value():
    parameters = Parameters(everything, "everything")
    for args in [(1, "a"), (1, "a"), (2**99, "\udcff"), (True, "")]:
        assert repr(tuple(parameters.unpack(parameters.pack(args, {}))[0])) == repr(args)
    with pytest.raises(BadValue):
        parameters.pack((1, 1), {})
    with pytest.raises(BadValue):
        parameters.unpack(call(1, 1))


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3, 4), {}), ((1,), {"order": 1}), ((1,), {"x": 1})]
)
def test_a_wrong_list_is_a_type_error_when_sent_and_a_bad_value_when_stored(args, kwargs):
    with pytest.raises(TypeError, match="ship"):
        SHIP.pack(args, kwargs)
    with pytest.raises(BadValue, match="ship"):
        SHIP.unpack(call(*args, **kwargs))


@pytest.mark.parametrize(
    ("args", "kwargs", "path"),
    [
        (("secret",), {}, "a"),
        ((1, "", Order("s", "secret")), {}, "rest[0].count"),
        ((1,), {"secret": "secret"}, "more[<key>]"),
    ],
)
def test_a_refusal_names_the_function_and_parameter_but_no_value(args, kwargs, path):
    with pytest.raises(BadValue) as caught:
        EVERYTHING.pack(args, kwargs)
    assert str(caught.value).startswith(f"everything() argument {path}: found str")
    assert "secret" not in str(caught.value)


def test_a_call_by_name_unpacks_under_the_real_parameters():
    _, kwargs = SHIP.unpack(call(order={"sku": "s"}))
    assert repr(kwargs["order"]) == repr(Order("s"))
    assert UNTYPED.unpack(SHIP.pack((Order("s"),), {})) == ([{"sku": "s", "count": 1}], {})


def test_skipped_parameters_are_neither_bound_nor_shown():
    parameters = Parameters(ship, "ship", skip=1)
    assert list(parameters.signature.parameters) == ["tags", "express"]
    assert parameters.unpack(parameters.pack((1,), {})) == ([1], {})
    assert Parameters(lambda *args: None, "f", skip=1).pack((1,), {}) == call(1)


class Shipper:
    def __call__(self, order: Order): ...


@dataclass
class Parcel:
    order: Order


@pytest.mark.parametrize(
    "fn",
    [Shipper(), Parcel, functools.partial(ship, express=True), functools.cache(ship)],
)
def test_annotations_are_found_through_any_callable(fn):
    parameters = Parameters(fn, "fn")
    assert type(parameters.unpack(call({"sku": "s"}))[0][0]) is Order
    assert parameters.annotation("order") is Order


def test_a_built_in_without_a_signature_takes_anything():
    assert Parameters(max, "max").pack((1, 2), {}) == call(1, 2)


def test_annotations_resolve_on_first_use_and_see_closure_variables():
    def fn(value: Later):
        return Later

    parameters = Parameters(fn, "fn")

    @dataclass
    class Later:
        x: int

    assert parameters.unpack(parameters.pack((Later(1),), {}))[0] == [Later(1)]


def test_an_unresolved_annotation_acts_as_none_and_spoils_no_other():
    def fn(a: Fraction, b: Order): ...

    parameters = Parameters(fn, "fn")
    assert parameters.annotation("a") is Any
    assert type(parameters.unpack(parameters.pack((1, Order("s")), {}))[0][1]) is Order
    with pytest.raises(BadValue, match="'Fraction' cannot be resolved"):
        parameters.pack(([Order("s")], Order("s")), {})


ORDER = {"sku": "s"}
NAN = float("nan")


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (call(ORDER), call(order=ORDER)),
        (call(ORDER), call(ORDER, express=False)),
        (call(ORDER), call({"count": 1, "sku": "s"})),
        (call(ORDER, {0, 8}), call(ORDER, {8, 0})),
        (call(ORDER, {"a": 1, 2: 2}), call(ORDER, {2: 2, "a": 1})),
        (call(ORDER, [NAN, {NAN}]), call(ORDER, tags=[NAN, {NAN}])),
    ],
)
def test_harmless_differences_are_the_same_arguments(a, b):
    assert a != b
    assert SHIP.same(a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [(1, True), (1, "1"), (1, 1.0), ({1}, {True}), ({1: 0}, {True: 0}), ([1], (1,)), (1, None)],
)
def test_another_value_or_type_is_not_the_same(a, b):
    assert not SHIP.same(call(ORDER, a), call(ORDER, b))


def test_arguments_that_do_not_decode_are_not_the_same():
    assert not SHIP.same(call(ORDER), b"\xc1")
    assert not SHIP.same(call(1), call(order=1))


def test_a_default_that_cannot_be_stored_does_not_upset_the_comparison():
    missing = object()
    parameters = Parameters(lambda a, b=missing: None, "fn")
    assert parameters.same(call(1), call(a=1))
    assert not parameters.same(call(1), call(1, 2))
