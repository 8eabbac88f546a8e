"""Keys follow from the canonical form: harmless changes keep it, and other arguments change it."""

from dataclasses import dataclass, field, make_dataclass
from decimal import Decimal
from enum import Enum
from typing import NamedTuple

import pydantic
import pytest

from durable_actors.model.values import Parameters


def form(annotation, value):
    def fn(argument): ...

    fn.__annotations__ = {"argument": annotation}
    return of_call(fn, value)


def of_call(fn, *args, **kwargs):
    parameters = Parameters(fn, "fn")
    first, *later = (parameters.canonical(parameters.pack(args, kwargs)) for _ in range(5))
    assert later == [first] * 4  # a layout is compiled once it has come three times
    return first


def a_dataclass(name, **fields):
    specs = [(key, kind, *map(as_field, rest)) for key, (kind, *rest) in fields.items()]
    return make_dataclass(name, specs, kw_only=True)


def as_field(default):
    return field(default_factory=list) if default == [] else field(default=default)


def a_model(name, **fields):
    specs = {key: (*spec, ...)[:2] for key, spec in fields.items()}
    return pydantic.create_model(name, **specs)


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


@dataclass(frozen=True)
class Money:
    amount: Decimal
    currency: str = "EUR"


KINDS = pytest.mark.parametrize("make", [a_dataclass, a_model])
HOLDERS = pytest.mark.parametrize(
    ("annotate", "hold"),
    [
        (lambda cls: cls, lambda value: value),
        (lambda cls: cls | None, lambda value: value),
        (lambda cls: list[cls], lambda value: [value]),
        (lambda cls: list[cls], lambda value: [value] * 10),
        (lambda cls: dict[int, tuple[cls, ...]], lambda value: {1: (value, value)}),
        (lambda cls: list[dict[str, cls]], lambda value: [{"line": value}] * 10),
    ],
)
ADDED = [
    (str | None, None),
    (str, "EUR"),
    (list[int], []),
    (Decimal, Decimal("0.5")),
    (Speed, Speed.SLOW),
    (Money, Money(Decimal(1))),
]


@KINDS
@HOLDERS
@pytest.mark.parametrize("added", ADDED)
def test_a_new_name_order_or_field_with_a_default_changes_nothing(make, annotate, hold, added):
    old = make("Line", sku=(str,), price=(Decimal,))
    new = make("Item", extra=added, price=(Decimal,), sku=(str,))
    given = {"sku": "a", "price": Decimal("1.50")}
    before = form(annotate(old), hold(old(**given)))
    assert form(annotate(new), hold(new(**given))) == before
    assert form(annotate(new), hold(new(**given, extra=added[1]))) == before


@KINDS
@HOLDERS
def test_each_other_value_has_another_form(make, annotate, hold):
    cls = make("Line", sku=(str,), count=(int | None, 1), tags=(list[int], []))
    changed = cls(sku="a")
    changed.tags.append(2)
    values = [cls(sku="a"), cls(sku="b"), cls(sku="a", count=2), cls(sku="a", count=None), changed]
    assert len({form(annotate(cls), hold(each)) for each in values}) == len(values)


@KINDS
def test_lists_differ_by_their_length_and_by_any_one_item(make):
    cls = make("Line", count=(int, 1))
    lists = [[cls()] * length for length in (0, 1, 2, 10, 11)]
    lists += [[cls(count=2 if n == odd else 1) for n in range(10)] for odd in (0, 9)]
    assert len({form(list[cls], each) for each in lists}) == len(lists)


def test_a_list_has_one_form_however_it_is_stored():
    cls = a_model("Line", price=(Decimal,), count=(int, 1))
    alike = [cls(price=Decimal(n)) for n in range(10)]
    assert form(list[cls], alike) == form(list[cls], [*alike[:9], cls(price=9, count=1)])


@KINDS
def test_members_of_a_union_differ_though_their_data_is_the_same(make):
    charge = make("Charge", cents=(int,), note=(str, ""))
    refund = make("Refund", cents=(int,), why=(str, ""))
    for annotation, hold in (
        (charge | refund, lambda x: x),
        (list[charge | refund], lambda x: [x]),
    ):
        assert form(annotation, hold(charge(cents=5))) != form(annotation, hold(refund(cents=5)))


def test_enums_count_by_value_unless_a_union_has_several():
    pace = Enum("Pace", {"CALM": "slow", "QUICK": "fast"})
    assert form(pace, pace.CALM) == form(Speed, Speed.SLOW) != form(Speed, Speed.FAST)
    assert form(pace | Speed, pace.CALM) != form(pace | Speed, Speed.SLOW)


def test_what_replay_does_not_compare_does_not_count():
    @dataclass
    class Order:
        cents: int
        trace: str = field(compare=False)

        def __post_init__(self):
            self.euros = self.cents / 100

    class Short(NamedTuple):
        cents: int
        note: str = ""

    assert form(Order, Order(5, "a")) == form(Order, Order(5, "b")) == form(Short, Short(5))


def test_a_models_extra_fields_count():
    class Open(pydantic.BaseModel, extra="allow"):
        pass

    assert form(Open, Open(a=1)) != form(Open, Open(a=2))


def test_parameters_count_however_they_are_given_and_not_at_their_defaults():
    def old(who: str, cents: int, note: str = ""): ...

    def new(payer: str, cents: int, speed: Speed = Speed.SLOW, note: str = "", *, tip=0): ...

    plain = of_call(old, "a", 5)
    assert of_call(old, cents=5, who="a") == of_call(old, "a", 5, "") == plain
    assert of_call(new, "a", 5) == of_call(new, "a", 5, Speed.SLOW, tip=0) == plain
    assert of_call(new, "a", 5, note="x") == of_call(old, "a", 5, "x") != plain
    assert len({plain, of_call(new, "a", 5, Speed.FAST), of_call(new, "a", 5, tip=1)}) == 3


def test_any_number_of_arguments_and_keywords_count():
    def fn(first, second=0, *rest, **more): ...

    forms = [of_call(fn, 1), of_call(fn, 1, 2), of_call(fn, 1, 0, 2), of_call(fn, 1, other=2)]
    assert len(set(forms)) == len(forms)
