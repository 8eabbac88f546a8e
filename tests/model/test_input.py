"""Plain data that arrives under an annotation is validated as that asks, and only once."""

from dataclasses import InitVar, dataclass, field
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, NamedTuple, NotRequired, TypedDict

import pydantic
import pytest
from pydantic import AwareDatetime, Field, FilePath, FutureDatetime, PositiveInt

from durable_actors import BadValue
from durable_actors.model.values import ANY, Parameters, Walk, pack_raw, result_shape, shape_of

NOON = datetime(2020, 1, 2, 12, tzinfo=UTC)


def first(kind, plain, **walk):
    return shape_of(kind).unpack(ANY.pack(plain), "it", Walk(is_first=True, **walk))


class Span(NamedTuple):
    start: datetime
    length: timedelta = timedelta(0)


class Stock(TypedDict):
    count: PositiveInt
    parts: NotRequired[list["Stock"]]


Words = Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]


@dataclass
class Booking:
    at: AwareDatetime
    seats: PositiveInt = 1
    price: Decimal = Decimal(0)


@pydantic.dataclasses.dataclass
class Line:
    count: int = Field(gt=0)
    user_id: int = Field(0, alias="userId")
    tags: list[str] = Field(default_factory=list)


@dataclass
class Scaled:
    net: int
    rate: InitVar[int]

    def __post_init__(self, rate):
        self.gross = self.net + rate


@pytest.mark.parametrize(
    ("kind", "plain", "expected"),
    [
        (
            Booking,
            {"at": "2020-01-02T12:00:00Z", "price": "1.50"},
            Booking(NOON, 1, Decimal("1.50")),
        ),
        (Span, ["2020-01-02T12:00:00Z", "PT1H"], Span(NOON, timedelta(hours=1))),
        (dict[int, set[Path]], {"1": ["a"]}, {1: {Path("a")}}),
        (tuple[int, Decimal | None], [1, 2.5], (1, Decimal("2.5"))),
        (list[int] | set[int], [1], [1]),
        (Line, {"count": 1}, Line(1)),
        (Stock, {"count": 1, "more": 2}, {"count": 1, "more": 2}),
        (Words, "a,b", ["a", "b"]),
        (Line, {"count": "1", "userId": 3}, Line(1, userId=3)),
        (Line, {"count": 1, "user_id": 3, "tags": []}, Line(1, userId=3)),
        (Annotated[str, pydantic.StringConstraints(to_lower=True)], "A", "a"),
    ],
)
def test_it_becomes_what_the_annotation_asks_for(kind, plain, expected):
    assert repr(first(kind, plain)) == repr(expected)


@pytest.mark.parametrize(
    ("kind", "plain", "problem"),
    [
        (Line, {"count": -1}, r"it\.count: pydantic reports 'greater_than'"),
        (Line, {"count": -1, "user_id": 3, "tags": []}, r"it\.count: pydantic"),
        (Line, {"count": 1, "hunter2": 1}, "a field that Line does not have"),
        (Scaled, {"net": 1}, "InitVar 'rate' of Scaled is missing"),
        (Scaled, {"net": 1, "rate": "hunter2"}, r"it\.rate: found str"),
        (Booking, {"at": NOON, "seats": 0}, r"it\.seats: pydantic"),
        (Booking, {"at": "2020-01-02T12:00:00"}, r"it\.at: pydantic reports 'timezone_aware'"),
        (Booking, {"at": "hunter2"}, r"it\.at: found str, expected datetime"),
        (list[PositiveInt], [1, -1], "greater_than"),
        (Stock, {"count": 1, "parts": [{"count": -1}]}, r"it\.parts\[0\]\.count: pydantic"),
        (PositiveInt, "1", "found str"),
        (FilePath, "/hunter2", "path_not_file"),
        (FutureDatetime, NOON, "datetime_future"),
        (set[int], [1, 1], "repeats"),
        (dict[int, int], {"01": 1}, "found str"),
        (bytes, "abcd", "found str"),
    ],
)
def test_what_is_not_valid_is_refused_by_its_path(kind, plain, problem):
    with pytest.raises(BadValue, match=problem) as caught:
        first(kind, plain)
    assert "hunter2" not in str(caught.value)


def test_an_init_var_is_passed_to_the_hook():
    assert vars(first(Scaled, {"net": 1, "rate": 2})) == {"net": 1, "gross": 3}


@pytest.mark.parametrize("how", ["may_be_old", "is_replay"])
def test_what_format_1_may_have_stored_is_not_refused(how):
    def old(kind, plain):
        walk = Walk(is_first=how == "may_be_old", **{how: True})
        return shape_of(kind).unpack(ANY.pack(plain), walk=walk)

    assert old(Scaled, {"net": 1}).net == 1
    assert old(PositiveInt, -1) == -1
    assert old(Line, {"count": -1, "user_id": 3, "tags": []}).count == -1
    assert old(Line, {"count": 1}) == Line(1)


@pytest.mark.parametrize("how", ["is_typed", "is_replay"])
def test_only_input_is_read_as_json(how):
    with pytest.raises(BadValue, match="found list"):
        first(tuple[int, ...], [1], **{how: True})


def test_a_value_that_was_sent_under_its_checks_is_not_checked_again():
    def checked(at: FutureDatetime, booking: Booking): ...

    def unchecked(at: datetime, booking: Booking): ...

    arguments = [NOON, Booking(NOON, 0)]
    data = Parameters(checked, "fn").pack(tuple(arguments), {})
    for fn in (checked, unchecked):
        walk = Walk(is_first=True, may_strip=False)
        assert Parameters(fn, "fn").unpack(data, walk=walk) == (arguments, {})
        assert not walk.has_validated
        assert Parameters(fn, "fn").same(data, Parameters(fn, "fn").pack(tuple(arguments), {}))


def test_a_typed_dict_is_not_checked_if_it_was_sent_or_returned_under_its_annotation():
    def restock(stock: Stock) -> Stock: ...

    stock, parameters, result = {"count": 0}, Parameters(restock, "fn"), result_shape(restock)
    assert parameters.unpack(parameters.pack((stock,), {})) == ([stock], {})
    assert result.unpack(result.pack(stock)) == stock


def test_a_hook_converts_what_a_person_wrote():
    @dataclass
    class Price:
        amount: int
        note: str = field(init=False, default="")

        def __post_init__(self):
            self.amount *= 100

    back = shape_of(Price).unpack(pack_raw({"amount": 5, "note": "a"}))
    assert vars(back) == {"amount": 500, "note": "a"}
