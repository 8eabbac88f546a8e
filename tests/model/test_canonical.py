"""Keys follow from the canonical form: a new default keeps it, and other arguments change it."""

from collections import namedtuple
from dataclasses import InitVar, dataclass, field, make_dataclass
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address
from itertools import product
from typing import NamedTuple

import pydantic
import pytest

from durable_actors.model.values import Parameters, wire
from durable_actors.model.values.canonical import Canonical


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
def test_a_new_order_or_field_with_a_default_changes_nothing(make, annotate, hold, added):
    old = make("Line", sku=(str,), price=(Decimal,))
    new = make("Line", extra=added, price=(Decimal,), sku=(str,))
    given = {"sku": "a", "price": Decimal("1.50")}
    before = form(annotate(old), hold(old(**given)))
    assert form(annotate(new), hold(new(**given))) == before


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
    cls = a_model("Line", price=(Decimal,))
    values = [cls(price=Decimal(n)) for n in range(10)]
    parameters = Parameters.of_types([list[cls]], "fn")
    by_column = parameters.pack((values,), {})
    by_row = wire.encode([wire.rows(wire.decode(by_column)[0])])
    assert by_row != by_column
    assert parameters.canonical(by_row) == parameters.canonical(by_column)


@KINDS
def test_members_of_a_union_differ_though_their_data_is_the_same(make):
    charge = make("Charge", cents=(int,), note=(str, ""))
    refund = make("Refund", cents=(int,), why=(str, ""))
    for annotation, hold in (
        (charge | refund, lambda x: x),
        (list[charge | refund], lambda x: [x]),
    ):
        assert form(annotation, hold(charge(cents=5))) != form(annotation, hold(refund(cents=5)))


def test_an_enum_counts_by_its_class_name_and_value():
    members = [Enum(name, names)(1) for name in ("Kind", "Other") for names in ("A B", "B A")]
    assert len({form(type(each), each) for each in members}) == len(members)


def test_all_that_an_activity_could_notice_counts():
    @dataclass
    class Payout:
        secret: InitVar[str]
        payee: str = field(compare=False)

        def __post_init__(self, secret):
            self.last = secret[-1]

    class Patch(pydantic.BaseModel, extra="allow"):
        coupon: str | None = None
        _payee: str = ""

    payouts = [Payout("1", "alice"), Payout("1", "bob"), Payout("2", "bob")]
    patches = [Patch(), Patch(coupon=None), Patch(a=1), Patch(a=2), Patch()]
    patches[-1]._payee = "bob"
    for values in (payouts, patches):
        assert len({form(type(each), each) for each in values}) == len(values)


def test_a_named_tuple_may_gain_a_default():
    old = namedtuple("Line", ["cents"])

    class Line(NamedTuple):
        cents: int
        note: str = ""

    assert form(old, old(5)) == form(Line, Line(5)) != form(Line, Line(5, "x"))


def test_a_call_that_is_written_as_before_has_the_same_form_under_any_signature():
    def old(payer: str, payee: str, cents: int): ...

    def new(payee: str, payer: str, speed: Speed = Speed.SLOW, *, cents: int = 5): ...

    given = {"payer": "a", "payee": "b", "cents": 5}
    assert of_call(old, **given) == of_call(new, **dict(reversed(given.items())))
    assert of_call(old, **given) != of_call(new, payer="b", payee="a", cents=5)


PAIRS = list(product((False, True), repeat=2))


class Comment(pydantic.BaseModel):
    replies: list["Comment"] = []


def test_each_level_of_a_recursive_class_is_looked_at_once(monkeypatch):
    thread, calls, of = Comment(), [], Canonical.of
    for _ in range(15):
        thread = Comment(replies=[thread]) if thread.replies else Comment(replies=[thread] * 2)
    monkeypatch.setattr(Canonical, "of", lambda *given: calls.append(0) or of(*given))
    form(Comment, thread)
    branch = make_dataclass("Branch", [("parts", list, field(default_factory=list))])
    branch.__annotations__["parts"] = list[branch]
    tree = branch()
    for _ in range(15):
        tree = branch([tree])
    form(branch, tree)
    assert len(calls) < 2_000


@pytest.mark.parametrize("default", [2**256 - 1, "\ud800"])
def test_a_default_need_not_fit_in_msgpack(default):
    old, new = a_dataclass("A", wei=(int,)), a_dataclass("A", wei=(int,), cap=(int | str, default))
    assert form(old, old(wei=1)) == form(new, new(wei=1)) != form(new, new(wei=1, cap=2))


def test_a_set_that_only_pydantic_can_read_has_no_order():
    rule = a_model("Rule", hosts=(set[IPv4Address],), route=(list[IPv4Address], []))
    hosts = [IPv4Address(n) for n in range(200)]
    one, other = rule(hosts=hosts[:9]), rule(hosts=hosts)
    other.hosts -= set(hosts[9:])  # so that its table is larger
    assert list(one.hosts) != list(other.hosts)
    assert form(rule, one) == form(rule, other)
    assert len({form(rule, rule(hosts=[], route=each)) for each in (hosts, hosts[::-1])}) == 2


def test_namesakes_do_not_take_each_others_defaults():
    live, dry = (a_dataclass("Options", is_live=(bool, each)) for each in (True, False))
    both = a_dataclass("Job", charge=(live,), mail=(dry,))
    jobs = [both(charge=live(is_live=a), mail=dry(is_live=b)) for a, b in PAIRS]
    assert len({form(both, each) for each in jobs}) == 4
