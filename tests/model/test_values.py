import collections
import contextlib
import enum
import functools
import os
import random
import sys
import time as clock
import tracemalloc
import uuid
from collections.abc import Awaitable, Coroutine, Generator, Iterable, Mapping, Sequence, Set
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    Protocol,
    Self,
    TypedDict,
    TypeVar,
)
from zoneinfo import ZoneInfo

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from durable_actors.model.errors import BadValue
from durable_actors.model.values import (
    ANY,
    UNTYPED,
    Parameters,
    result_shape,
    same,
    shape_of,
)

T = TypeVar("T")
UserId = NewType("UserId", int)
Json = int | str | list["Json"] | dict[str, "Json"] | None
SECRET = "hunter2"
SECOND_0230 = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin"))


class Color(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Level(enum.IntEnum):
    LOW = 1


class Mode(enum.Flag):
    READ = 1
    WRITE = 2


@dataclass(frozen=True, slots=True)
class Point:
    x: int
    y: int = 0


@dataclass(frozen=True)
class Point3(Point):
    z: int = 0


@dataclass(kw_only=True)
class Order:
    color: Color
    points: list[Point] = field(default_factory=list)
    total: int = field(init=False, default=0)


@dataclass
class Box(Generic[T]):
    item: T
    more: "list[Box[T]]" = field(default_factory=list)


@dataclass
class PointBox(Box[Point]):
    other: Self | None = None


@dataclass
class Add:
    left: "Add | Mul | int"
    kind: Literal["add"] = "add"


@dataclass
class Mul:
    left: "Add | Mul | int"
    kind: Literal["mul"] = "mul"


class Span(NamedTuple):
    start: Point
    length: int = 1


class Movie(TypedDict):
    at: Point
    year: "NotRequired[int]"


class Named(Protocol):
    name: str


class Part(pydantic.BaseModel, frozen=True):
    color: Color


class Account(pydantic.BaseModel, strict=True, extra="allow"):
    user_name: str = pydantic.Field(alias="userName")
    parts: frozenset[Part] = frozenset()
    blob: bytes = b"\xff"
    seen: datetime = SECOND_0230
    site: pydantic.HttpUrl | None = None


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def round_trip(annotation, value):
    shape = shape_of(annotation)
    return shape.unpack(shape.pack(value))


def refusal(annotation, value):
    with pytest.raises(BadValue) as caught:
        shape_of(annotation).pack(value, "it")
    assert SECRET not in str(caught.value)
    return str(caught.value)


def nest(levels, wrap=lambda inner: [inner], value=1):
    for _ in range(levels):
        value = wrap(value)
    return value


def spelled(value):
    """Shows every type and detail, whatever the order in a set."""
    if isinstance(value, dict):
        return [(spelled(k), spelled(v)) for k, v in value.items()], "dict"
    if isinstance(value, set | frozenset):
        return sorted(repr(spelled(item)) for item in value), type(value)
    if isinstance(value, list | tuple):
        return [spelled(item) for item in value], type(value)
    return repr(value)


zones = st.none() | st.sampled_from(
    [UTC, timezone(timedelta(hours=-3, microseconds=1), "a b"), SECOND_0230.tzinfo]
)
texts = st.text(st.characters(exclude_categories=()), max_size=5)
keys = st.recursive(
    st.one_of(
        st.none(),
        st.booleans(),
        st.integers(-(2**70), 2**70),
        st.floats(),
        texts,
        st.binary(max_size=5),
        st.datetimes(timezones=zones),
        st.times(timezones=zones),
        st.dates(),
        st.timedeltas(),
        st.decimals(allow_nan=False),
        st.uuids(),
        texts.map(Path),
    ),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=3),
    max_leaves=4,
)
values = st.recursive(
    keys | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.dictionaries(keys | texts, inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(values)
def test_built_in_values_come_back_exactly_without_an_annotation(value):
    for whole in (value, [{"a": value, "b": 1}] * 3, [value] * 3):
        assert spelled(ANY.unpack(ANY.pack(whole))) == spelled(whole)


EXAMPLES = [
    (int, -(2**63) - 1),
    (int, 2**64),
    (int, True),
    (float, 1),
    (str, "\udcff"),
    (None, None),
    (object, {"\udcff": [2**99], "b": ()}),
    (date, SECOND_0230),
    (Decimal, Decimal("sNaN")),
    (PurePath, PureWindowsPath("C:/a")),
    (os.PathLike[str], PurePosixPath("/a")),
    (tuple[()], ()),
    (tuple[Point, str], (Point(1), "a")),
    (tuple[Point, ...], (Point(1), Point(2))),
    (Sequence[Point], (Point(1),)),
    (Sequence[str], "abc"),
    (Iterable[Point], {Point(1): 2}),
    (Set[Point], frozenset({Point(1)})),
    (Mapping[Color, Span], {Color.RED: Span(Point(1)), Color.PAIR: Span(Point(2))}),
    (Mode, Mode.READ | Mode.WRITE),
    (Mode, Mode(0)),
    (Order, Order(color=Color.RED, points=[Point(1, 2)])),
    (Box[Color], Box(Color.RED, [Box(Color.PAIR)])),
    (PointBox, PointBox(Point(1), other=PointBox(Point(2)))),
    (Movie, {"at": Point(1), "undeclared": (1,)}),
    (Point | None, None),
    (Point | Point3, Point3(1)),
    (list[int] | list[Point], []),
    (list[int] | tuple[int, ...], (1,)),
    (bool | Level, True),
    (Add | Mul, Mul(Add(1))),
    (Literal[1, Color.RED], Color.RED),
    (Annotated[UserId, []], 1),
    (TypeVar("P", bound=Point), Point(1)),
    (TypeVar("C", Point, str), Point(1)),
    (Named, 1),
    (Account, Account(userName="a", parts=frozenset({Part(color=Color.PAIR)}), more=(1,))),
    (Account, Account(userName="a", site=pydantic.HttpUrl("https://example.com/a"))),
    (pydantic.RootModel[list[Point]], pydantic.RootModel[list[Point]]([Point(1)])),
]
#: Format 1 refused these.
NEWER = [
    (Point | Point3, Point(1)),
    (Point | dict[str, int], Point(1)),
    (Point | dict[str, int], {"x": 1, "y": 0}),
    (Point | Any, Point(1)),
    (str | Color, Color.RED),
    (str | Color, "red"),
    (Literal["red", Color.RED], Color.RED),
    (list[Point] | list[Point3], [Point3(1)] * 3),
    (pydantic.HttpUrl | str, pydantic.HttpUrl("https://example.com/a")),
    (pydantic.HttpUrl | str, "https://example.com/a"),
]


@pytest.mark.parametrize(("annotation", "value"), EXAMPLES + NEWER)
def test_annotated_values_come_back_exactly(annotation, value):
    assert repr(round_trip(annotation, value)) == repr(value)
    assert repr(round_trip(list[annotation], [value] * 3)) == repr([value] * 3)


def test_what_format_1_stored_reads_as_it_did_and_is_the_same_as_today():
    """The release of format 1 packed `EXAMPLES` into the file, one to a line."""
    stored = Path(__file__).with_name("format-1-values.txt").read_text().split()
    for (annotation, value), text in zip(EXAMPLES, stored, strict=True):
        shape, data = shape_of(annotation), bytes.fromhex(text)
        assert repr(shape.unpack(data)) == repr(value)
        assert same(shape, data, shape.pack(value))


def test_what_format_2_stored_reads_as_it_did():
    stored = Path(__file__).with_name("format-2-values.txt").read_text().split()
    for (annotation, value), text in zip(EXAMPLES + NEWER, stored, strict=True):
        shape = shape_of(tuple[annotation, list[annotation]])
        assert repr(shape.unpack(bytes.fromhex(text))) == repr((value, [value] * 3))


def test_stored_bytes_never_change():
    leaves = [SECOND_0230, date(2024, 1, 2), time(1, tzinfo=UTC), timedelta(-1), Decimal("1.0")]
    value = [(1,), {2}, frozenset(), {3: "\udcff"}, {"a": 2**64}, uuid.UUID(int=1), Path("a")]
    assert ANY.pack(value + leaves).hex() == (
        "9c92c700010192c700020291c7000393c7000403c70309edb3bf81a161c70908010000000000000000d81500"
        "000000000000000000000000000001d41661c72410323032342d31302d32375430323a33303a303020312040"
        "4575726f70652f4265726c696ec70a11323032342d30312d3032c70c1230313a30303a303020302030c70c13"
        "ffffffff0000000000000000c70314312e30"
    )


class Text(str):
    pass


class Seasonal(tzinfo):
    def utcoffset(self, when):
        return when and timedelta(hours=when.month)

    def tzname(self, when):
        return None


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (int, SECRET, "it: found str, expected int"),
        (int | None, SECRET, "found str, expected int | None"),
        (list[Point | None], [None, Point(SECRET)], "it[1].x: found str, expected int"),
        (dict[str, int], {SECRET: SECRET}, "it[<key>]: found str"),
        (dict[int, int], {SECRET: 1}, "it[<a key itself>]: found str"),
        (set[int], {SECRET}, "it[<member>]: found str"),
        (list[int], (1,), "found tuple, expected list[int]"),
        (tuple[int, int], (1,), "length 1"),
        (Literal["a"], SECRET, "not one of Literal['a']"),
        (Literal[1], True, "found bool"),
        (Movie, {SECRET: 1}, "'at' of Movie is missing"),
        (Point, {"x": 1}, "found dict, expected Point"),
        (Point, Point3(1), "subclass"),
        (str, Text(SECRET), "subclass"),
        (int, Level.LOW, "subclass"),
        (dict[str, int], collections.Counter(), "subclass"),
        (Any, collections.OrderedDict(), "subclass"),
        (Any, [Point(1)], "it[0]: found Point, with no annotation"),
        (Any, Span(Point(1)), "no annotation"),
        (Any, Color.RED, "no annotation"),
        (Box, Box(Point(1)), "it.item: found Point, with no annotation"),
        (Any, object(), "cannot be stored"),
        (Iterable[int], iter([1]), "found list_iterator"),
        (Any, datetime(2024, 1, 1, tzinfo=Seasonal()), "time zone"),
        (Point | make_dataclass("Point", ["x", "y"]), Point(1), "ambiguous"),
        (
            dataclass(type("Point", (), {"__module__": "shop"})),
            Point(1),
            "test_values.Point, expected Point",
        ),
        (list[Point], [Point(1), Point(2), Point(SECRET)], "it[2].x: found str"),
        (list[dict[str, int]], [{"a": 1}, {"a": 1}, {"a": SECRET}], "it[2][<key>]: found str"),
        (Login, Login(password=SECRET), "it.password: SecretStr would not come back equal"),
    ],
)
def test_what_would_not_come_back_is_refused_by_path(annotation, value, expected):
    assert expected in refusal(annotation, value)


def test_a_value_may_be_100_levels_deep_and_no_more():
    def fn() -> Json: ...

    for shape in (ANY, result_shape(fn)):
        assert shape.unpack(shape.pack(nest(100))) == nest(100)
        with pytest.raises(BadValue, match="100 levels"):
            shape.pack(nest(101))
        with pytest.raises(BadValue, match="100 levels"):
            shape.unpack(b"\x91" * 101 + b"\x01")


def test_a_cycle_is_refused():
    cycle = []
    cycle += [cycle, cycle]
    assert "contains itself" in refusal(Any, cycle)


def test_a_deep_recursive_union_does_not_take_exponential_time():
    assert round_trip(Add | Mul, nest(100, Mul)) == nest(100, Mul)
    assert ".left.left" in refusal(Add | Mul, nest(60, Mul, SECRET))


@pytest.mark.parametrize(
    ("annotation", "value", "plain"),
    [
        (Order, Order(color=Color.RED), {"color": "red", "points": [], "total": 0}),
        (Span, Span(Point(1)), {"start": {"x": 1, "y": 0}, "length": 1}),
        (Part, Part(color=Color.RED), {"color": "red"}),
    ],
)
def test_annotated_values_and_plain_data_are_interchangeable(annotation, value, plain):
    assert ANY.unpack(shape_of(annotation).pack(value)) == plain
    assert shape_of(annotation).unpack(ANY.pack(plain)) == value


def test_a_set_of_records_can_be_read_and_sent_on_without_the_class():
    shape = shape_of(set[Point])
    plain = ANY.unpack(shape.pack({Point(1)}))
    assert list(plain) == [{"x": 1, "y": 0}]
    assert shape.unpack(ANY.pack(plain)) == {Point(1)}


def test_a_new_field_with_a_default_reads_old_bytes():
    assert shape_of(Point3).unpack(shape_of(Point).pack(Point(1))) == Point3(1)
    assert shape_of(Span).unpack(ANY.pack({"start": {"x": 1}})) == Span(Point(1))


@pytest.mark.parametrize(
    ("annotation", "plain"),
    [(Point, {}), (Point, {"x": 1, SECRET: 1}), (Color, SECRET), (Part, {"color": SECRET})],
)
def test_stored_data_that_no_longer_fits_is_refused_without_quoting_it(annotation, plain):
    with pytest.raises(BadValue) as caught:
        shape_of(annotation).unpack(ANY.pack(plain))
    assert SECRET not in str(caught.value)


def test_what_post_init_did_is_kept():
    @dataclass
    class Price:
        cents: int

        def __post_init__(self):
            self.cents *= 100
            self.derived = True

    back = round_trip(Price, Price(2))
    assert (back.cents, back.derived) == (200, True)


def test_a_dataclass_whose_constructor_needs_more_than_its_fields_comes_back():
    @dataclass
    class Login:
        password: InitVar[str]
        length: int = field(init=False)

        def __post_init__(self, password):
            self.length = len(password)

    assert round_trip(Login, Login(SECRET)) == Login(SECRET)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
def test_type_statements_may_be_generic_and_recursive():
    names = {}
    exec("type Tree[T] = T | list[Tree[T]]", names)
    assert round_trip(names["Tree"][Point], [Point(1), [Point(2)]]) == [Point(1), [Point(2)]]


def returns_point() -> "Point": ...


def returns_awaitable() -> "Awaitable[Point]": ...


def returns_coroutine() -> Coroutine[Any, Any, "Point"]: ...


class Maker:
    def __call__(self) -> "Point": ...


@pytest.mark.parametrize(
    "fn",
    [
        returns_point,
        returns_awaitable,
        returns_coroutine,
        Point,
        Maker(),
        Maker().__call__,
        functools.partial(Point, 1),
        functools.cache(returns_point),
        functools.wraps(returns_point)(lambda: None),
    ],
)
def test_the_result_annotation_is_found_through_any_callable(fn):
    assert result_shape(fn).unpack(ANY.pack({"x": 1})) == Point(1)


def test_a_callable_without_a_result_annotation_returns_plain_data():
    assert result_shape(lambda: 1) is result_shape(clock.time) is ANY


def test_the_result_of_a_generator_workflow_is_what_it_returns():
    def flow() -> Generator[Any, Any, Point]: ...

    assert result_shape(flow, flow=True).unpack(ANY.pack({"x": 1})) == Point(1)
    with pytest.raises(BadValue):
        result_shape(flow).pack(Point(1))


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(data))
        data[at : at + rng.choice([0, 1, 1, 1, 4])] = rng.choice(
            [b"", rng.randbytes(1), rng.randbytes(1), b"\x91", b"\x81", b"\xc7\x00\x02"]
        )
    return bytes(data)


def test_any_bytes_decode_to_a_value_or_bad_value():
    def fn(a: Order, *rest: Json, **more: Point): ...

    rng = random.Random(1)
    arguments = UNTYPED.pack(({"color": "red"}, [1]), {"k": {"x": 1}})
    leaves = [SECOND_0230, time(1, tzinfo=UTC), date.min, timedelta.max, uuid.UUID(int=1)]
    cases = [(shape_of(a), shape_of(a).pack(v)) for a, v in EXAMPLES + NEWER]
    cases += [(shape_of(list[a]), shape_of(list[a]).pack([v] * 3)) for a, v in EXAMPLES]
    cases += [(Parameters(fn, "fn"), arguments), (ANY, ANY.pack(leaves))] * 5
    for _ in range(20_000):
        decoder, data = rng.choice(cases)
        data = mutate(rng, data) if rng.random() < 0.9 else rng.randbytes(rng.randint(0, 12))
        for reader in (decoder, ANY, rng.choice(cases)[0]):
            with contextlib.suppress(BadValue):
                reader.unpack(data)


@pytest.mark.parametrize(
    "data",
    [
        b"\xdd\xff\xff\xff\xff",
        b"\xdf\xff\xff\xff\xff",
        b"\xc6\xff\xff\xff\xff",
        b"\xdc\xff\xff" * 500 + b"\x00" * 70_000,
        b"\x91" * 1_000_000,
    ],
    ids=["array", "map", "bytes", "nested-claims", "deep"],
)
def test_lengths_that_bytes_only_claim_cost_no_memory_or_time(data):
    started = clock.process_time()
    tracemalloc.start()
    try:
        for decoder in (ANY, UNTYPED):
            with pytest.raises(BadValue):
                decoder.unpack(data)
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()
    assert clock.process_time() - started < 1


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ({"a": 1, "b": {2: 3, 4: 5}}, {"b": {4: 5, 2: 3}, "a": 1}, True),
        ({0, 8}, {8, 0}, True),
        (
            [{"a": Decimal(1), "b": {"x": 1, "y": 2}}] * 300,
            [{"b": {"y": 2, "x": 1}, "a": Decimal(1)}, {"a": Decimal(1), "b": {"x": 1, "y": 2}}]
            * 150,
            True,
        ),
        ([{"a": {"x": 1, "y": 2}}], [{"a": {"y": 2, "x": 1}}], True),
        ([{"a": {0, 8}}] * 3, [{"a": {8, 0}}] * 3, True),
        ({frozenset([0, 8]): 2**70, 1: "\ud800"}, {1: "\ud800", frozenset([8, 0]): 2**70}, True),
        ([{"a": 1, "b": 2}] * 3, [{"a": 1, "b": 2}, *[{"b": 2, "a": 1}] * 2], True),
        ({"a": 1, "b": 2}, {"a": 2, "b": 1}, False),
        ([1, 2], [2, 1], False),
        ([1, 2], (1, 2), False),
    ],
)
@pytest.mark.parametrize("padding", [0, 5000])
def test_the_canonical_form_ignores_only_the_order_of_sets_and_dicts(one, other, is_same, padding):
    one, other = (UNTYPED.pack((each, "x" * padding), {}) for each in (one, other))
    assert one != other
    assert (UNTYPED.canonical(one) == UNTYPED.canonical(other)) is is_same
