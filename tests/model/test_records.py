"""Objects come back as they were, and a changed class never gives a guess."""

import collections
import dataclasses
import enum
import functools
import ipaddress
import re
import threading
import uuid
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

import pydantic
import pytest
from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, create_model

from durable_actors import BadValue
from durable_actors.model.values import ANY, Walk, is_outdated, shape_of

T = TypeVar("T")
#: Each run of a class's own code.
RAN = []


class Color(enum.Enum):
    RED = "red"


def state(value):
    """Everything about a value, with its types."""
    if isinstance(value, BaseModel):
        parts = vars(value), value.model_extra, value.__pydantic_private__
        return type(value), sorted(value.model_fields_set), [*vars(value)], state(parts)
    if dataclasses.is_dataclass(value):
        return type(value), state(object.__getstate__(value))
    if type(value) is dict:
        return {key: state(each) for key, each in value.items()}
    return [type(value), *map(state, value)] if type(value) in (list, tuple) else repr(value)


def through(kind, value, reader=None):
    return shape_of(reader or kind).unpack(shape_of(kind).pack(value))


def model(kind, default=..., **config):
    return create_model("Model", __config__=ConfigDict(**config), x=(kind, default))


@dataclass
class Scaled:
    net: int
    rate: InitVar[int]
    steps: list[int] = field(default_factory=list)

    def __post_init__(self, rate):
        RAN.append(self)
        self.steps.append(0)
        self.gross, self._token, self.color = self.net + rate, uuid.uuid4(), Color.RED


@dataclass(slots=True, frozen=True)
class Slotted:
    x: int
    late: int = field(init=False)


class Checked(BaseModel):
    at: pydantic.FutureDatetime
    site: Annotated[pydantic.HttpUrl, pydantic.AfterValidator(lambda url: RAN.append(url) or url)]
    note: str | None = None
    id: uuid.UUID = Field(default_factory=lambda: RAN.append(0) or uuid.uuid4())
    _seen: list[Color] = PrivateAttr(default_factory=list)

    def model_post_init(self, context):
        RAN.append(self)
        self._seen.append(Color.RED)


class Page(BaseModel, Generic[T]):
    rows: list[T]


@pydantic.dataclasses.dataclass
class Aliased:
    user_id: int = Field(alias="userId")
    price: Decimal = 0


class Tagged(pydantic.RootModel[list[int]]):
    _tag: str = "none"


def checked():
    value = Checked(at=datetime.now(UTC) + timedelta(1), site="https://example.com")
    value.at -= timedelta(2)
    return value


def tagged():
    value = Tagged([1])
    value._tag = "some"
    return value


@pytest.mark.parametrize(
    "value",
    [
        Scaled(100, 25),
        Slotted(1),
        make_dataclass("Odd", ["from__"])(1),
        checked(),
        tagged(),
        Aliased(userId=1),
        Page[int](rows=[1]),
        Page[int].model_construct(),
        model(Decimal, 0)(),
        model(str, None)(),
        model(str, Color.RED)(),
        model(Path, "out")(),
        model(Color, use_enum_values=True)(x="red"),
        model(int, extra="allow")(x=1, more=(1,)),
        model(int, 0, extra="allow")(),
        model(list[Page[int]])(x=[]).model_copy(update={"x": [{"rows": []}]}),
        model(int, 0)().model_copy(update={"undeclared": 1}),
        model(pydantic.IPvAnyAddress)(x="10.0.0.1"),
        model(dict[ipaddress.IPv4Address, Color])(x={"10.0.0.1": "red"}),
        model(collections.deque[int])(x=[1]),
        model(re.Pattern)(x="a+"),
        model(BaseModel | None, None)(),
        model(collections.deque[Checked]).model_construct(x=collections.deque([checked()], 3)),
        model(collections.defaultdict[str, list[Checked]])(x={"a": [checked()]}),
    ],
)
def test_an_object_comes_back_as_it_was_without_running_its_code(value):
    RAN.clear()
    kind = type(value)
    assert state(through(kind, value)) == state(value)
    assert state(through(list[kind], [value] * 3)) == state([value] * 3)
    assert not RAN


def test_objects_in_one_list_keep_their_own_set_fields_and_attributes():
    kind, plain = model(int, 0), make_dataclass("Plain", ["x"])
    values = [kind(x=0), kind(), kind(x=0)], [plain(1), plain(2), plain(3)]
    values[1][2].late = True
    back = through(tuple[list[kind], list[plain]], values)
    assert state(back) == state(values)
    back[0][0].model_fields_set.clear()
    assert back[0][2].model_fields_set == {"x"}


@pytest.mark.parametrize("kind", [Page, Page[int], Page[float]])
@pytest.mark.parametrize("value", [Page(rows=[1]), Page[int](rows=[1])])
def test_a_generic_model_keeps_its_own_form(kind, value):
    assert state(through(kind, value)) == state(value)


def test_a_dataclass_that_derives_something_unstorable_runs_its_hook_again():
    @dataclass
    class Rule:
        words: list[str]

        def __post_init__(self):
            self.pattern, self.alias = re.compile(self.words[0]), self.words
            self.id, self._hash, self.connection = uuid.uuid4(), hash(seed), None

        def __hash__(self):
            return self._hash

    seed = 1
    rule = Rule(["a+"])
    rule.connection = threading.Lock()
    data, seed = shape_of(Rule).pack(rule), 2
    back = shape_of(Rule).unpack(data)
    assert (back.pattern, back.id, hash(back), back.connection) == (rule.pattern, rule.id, 2, None)
    assert back.alias is back.words
    rule = Rule(["a+"])
    rule.pattern = re.compile("another")
    with pytest.raises(BadValue, match=r"value\.pattern"):
        shape_of(Rule).pack(rule)


@dataclass
class Node:
    kids: "list[Node]"

    def __post_init__(self):
        for kid in self.kids:
            kid.parent = self


def test_links_to_parents_come_back_however_deep_or_wide():
    tree = Node([Node([]) for _ in range(500)])
    for _ in range(20):
        tree = Node([tree, Node([]), Node([])])
    stack = through(list[Node], [tree] * 3)
    while stack:
        node = stack.pop()
        assert all(kid.parent is node for kid in node.kids)
        stack += node.kids


class Cart(BaseModel):
    lines: list[Page[int]]
    _by_size: dict
    _log: list = PrivateAttr(default_factory=list)
    _parent: Any = None

    def model_post_init(self, context):
        self._by_size = {len(line.rows): line for line in self.lines}

    @functools.cached_property
    def size(self):
        return RAN.append(self)


def test_an_index_still_points_at_the_fields_and_a_cache_is_left_behind():
    cart = Cart(lines=[Page[int](rows=[1])])
    cart._log += [Color.RED, collections.Counter("aa"), Slotted(1), cart.size]
    back = through(Cart, cart)
    assert back._by_size[1] is back.lines[0]
    assert state(back._log) == state(cart._log)
    assert "size" not in vars(back)


@pytest.mark.parametrize("name", ["_log", "_parent"])
def test_a_private_attribute_that_would_be_reset_is_refused(name):
    cart = Cart(lines=[])
    outside = model(list[Cart])(x=[cart])
    setattr(cart, name, outside if name == "_parent" else [pydantic.SecretStr("a")])
    for value in (cart, model(list[Cart])(x=[cart])):
        with pytest.raises(BadValue, match=name):
            shape_of(type(value)).pack(value)


def test_a_default_is_parsed_if_the_model_says_so_and_an_extra_may_become_a_field():
    old = model(int, extra="allow")(x=1, rush=True)
    config = ConfigDict(extra="allow", validate_default=True)
    new = create_model(
        "Model", __config__=config, x=(int, ...), rush=(bool, False), fee=(Decimal, "1.5")
    )
    back = through(type(old), old, new)
    assert (back.rush, back.fee, back.model_extra) == (True, Decimal("1.5"), {})


@pytest.mark.parametrize("kind", [enum.Enum, enum.Flag])
def test_a_member_may_be_renamed_but_not_renumbered(kind):
    old = kind("Status", "NEW PAID")
    assert through(old, old.PAID, kind("State", "NEW SETTLED")).name == "SETTLED"
    with pytest.raises(BadValue, match="has another value now"):
        through(old, old.PAID, kind("Status", "NEW CANCELLED PAID"))
    assert through(old, old.NEW, kind("Status", "FRESH PAID")).name == "FRESH"
    for members in ("PAID", "PAID SHIPPED"):
        with pytest.raises(BadValue, match="is gone"):
            through(old, old.NEW, kind("Status", members))


@pytest.mark.parametrize("kind", [enum.Enum, enum.Flag])
def test_all_members_may_be_renamed_at_once(kind):
    old, new = kind("Level", "low mid high top"), kind("Level", "A B C D")
    assert [through(old, each, new).name for each in old] == [*"ABCD"]
    for members in ("high top", "high top x y", "HIGH TOP", "A B C D E"):
        with pytest.raises(BadValue, match="is gone"):
            through(old, old.low, kind("Level", members))


@pytest.mark.parametrize("kind", [enum.Enum, enum.Flag])
@pytest.mark.parametrize(
    ("stored", "members"),
    [
        ("paid", "NEW HELD PAID SENT"),
        ("paid", "new held settled sent"),
        ("sent", "new paid held shipped"),
    ],
)
def test_a_number_that_may_have_shifted_never_picks_the_member(kind, stored, members):
    old = kind("Status", "new paid sent")
    with pytest.raises(BadValue, match="is gone"):
        through(old, old[stored], kind("Status", members))


@pytest.mark.parametrize(
    "members", [{"TRIVIAL": 5, "LOW": 10, "MID": 20, "high": 30}, {"MINOR": 10, "MAJOR": 20}]
)
def test_a_member_with_a_number_of_its_own_may_be_renamed_while_others_come_and_go(members):
    old = enum.IntEnum("Level", {"low": 10, "mid": 20, "high": 30})
    assert through(old, old.low, enum.IntEnum("Level", members)).value == 10


def test_a_flag_in_a_combination_may_be_renamed_but_not_renumbered():
    old = enum.Flag("Right", "R W X")
    for members in ("R WRITE X", "READ WRITE RUN"):
        assert through(old, old.R | old.W, enum.Flag("Right", members)).value == 3
    for members in ("R X", "R X Y", "W X Y"):
        with pytest.raises(BadValue, match="is gone"):
            through(old, old.R | old.W, enum.Flag("Right", members))


def test_a_name_for_several_flags_may_come_to_stand_for_more():
    old = enum.Flag("Right", {"READ": 1, "WRITE": 2, "ALL": 3})
    new = enum.Flag("Right", {"READ": 1, "WRITE": 2, "ADMIN": 4, "ALL": 7})
    assert through(old, old.ALL, new) == new.READ | new.WRITE


@pytest.mark.parametrize("count", [0, 1, 4])
@pytest.mark.parametrize("kind", ["enum", "dataclass"])
def test_a_unions_member_is_not_taken_for_its_rival_at_any_depth(kind, count):
    def define(name):
        return enum.Enum(name, {"A": 1}) if kind == "enum" else make_dataclass(name, ["x"])

    charge, refund, renamed = map(define, ["Charge", "Refund", "Debit"])
    value = [charge(1)] * count or charge(1)
    wrap = (lambda each: list[each]) if count else (lambda each: each)
    written = wrap(charge) | wrap(refund)
    back = through(written, value, wrap(renamed) | wrap(refund))
    assert back == ([renamed(1)] * count or renamed(1))
    with pytest.raises(BadValue, match="found Charge"):
        through(written, value, wrap(refund))


def test_plain_data_is_tidied_by_a_hook_but_never_converted_twice():
    @dataclass
    class User:
        email: str
        id: uuid.UUID = field(default_factory=uuid.uuid4)
        token: uuid.UUID = field(init=False)

        def __post_init__(self):
            self.email, self.token = self.email.strip(), uuid.uuid4()

    @dataclass
    class Price:
        amount: int

        def __post_init__(self):
            self.amount *= 100

    def first(kind, plain):
        return shape_of(kind).unpack(ANY.pack(plain), walk=Walk(is_first=True))

    assert first(User, {"email": " a@b "}).email == "a@b"
    assert first(Price, {"amount": 500}).amount == 500
    assert first(collections.deque[int], [1, 2]) == collections.deque([1, 2])


def test_an_added_attribute_that_a_hook_derives_does_not_take_its_placeholder():
    @dataclass
    class Sum:
        x: int
        total: int = field(init=False, default=0)

        def __post_init__(self):
            self.add_up()

        def add_up(self):
            self.total = self.x

    class Checked(BaseModel):
        x: int
        _total: int = 0

        @pydantic.model_validator(mode="after")
        def add_up(self):
            self._total = self.x
            return self

    old = model(int)
    for new in (Sum, Checked):
        assert state(replayed(old, old(x=1), new)) == state(new(x=1))


def test_a_model_that_derives_something_unstorable_runs_only_that_hook():
    class Guarded(Checked):
        _lock: Any = PrivateAttr(default_factory=threading.Lock)

    value = Guarded(at=datetime.now(UTC) + timedelta(1), site="https://example.com")
    value.at -= timedelta(2)
    back = through(Guarded, value)
    assert (back.at, back.id, back._seen) == (value.at, value.id, [Color.RED])
    assert (back.model_fields_set, back._lock.locked()) == ({"at", "site"}, False)


def test_a_model_that_only_its_validators_can_rebuild_is_validated_again():
    class Money:
        def __init__(self, cents):
            self.cents = cents

        def __eq__(self, other):
            return self.cents == other.cents

    class Bill(BaseModel, arbitrary_types_allowed=True):
        total: Money
        note: str = ""
        _pattern: Any = None

        @pydantic.field_validator("total", mode="before")
        @classmethod
        def read(cls, given):
            return Money(given)

        @pydantic.field_serializer("total")
        def write(self, total):
            return total.cents

        @pydantic.model_validator(mode="after")
        def derive(self):
            self._pattern = re.compile("a")
            return self

    back = through(Bill, bill := Bill(total=5))
    assert (back, back.model_fields_set) == (bill, {"total"})
    assert through(Bill, bill, Any) == {"total": 5, "note": ""}


def test_extra_fields_that_have_a_type_come_back():
    class Catalog(BaseModel, extra="allow"):
        __pydantic_extra__: dict[str, Page[int]]

    assert through(Catalog, value := Catalog(tea={"rows": [1]})) == value

    class Menu(BaseModel, extra="allow"):
        __pydantic_extra__: dict[str, Checked]

    value = Menu(tea=checked())
    assert state(through(Menu, value)) == state(value)
    value.tea = "sold out"
    assert state(through(Menu, value)) == state(value)


@pytest.mark.parametrize("count", [1, 3])
def test_a_dataclass_that_is_an_exception_keeps_its_args(count):
    @dataclass
    class Declined(Exception):
        code: Any

    assert through(list[Declined], [Declined(3)] * count)[-1].args == (3,)
    odd = Declined(3)
    odd.args = (threading.Lock(),)
    assert through(Declined, odd).code == 3


def dataclass_of(name, **fields):
    def default(given):
        return field(default_factory=given) if callable(given) else field(default=given)

    return make_dataclass(
        name, [(n, type(d() if callable(d) else d), default(d)) for n, d in fields.items()]
    )


def model_of(name, **fields):
    def declared(given):
        return (
            (type(given()), Field(default_factory=given))
            if callable(given)
            else (type(given), given)
        )

    return create_model(name, **{n: declared(d) for n, d in fields.items()})


@pytest.mark.parametrize("make", [dataclass_of, model_of])
@pytest.mark.parametrize("count", [1, 3])
class TestAChangedClass:
    def read(self, make, count, **fields):
        old, new = make("Order", cents=1, note="old"), make("Renamed", **fields)
        return through(list[old | None], [old(cents=500)] * count, list[new | None])[-1]

    def test_keeps_its_values_and_takes_constant_defaults(self, make, count):
        back = self.read(make, count, tags=list[str], note="new", cents=2, rush=False)
        assert [*vars(back).items()] == [
            ("tags", []),
            ("note", "old"),
            ("cents", 500),
            ("rush", False),
        ]
        assert getattr(back, "model_fields_set", {"cents"}) == {"cents"}

    @pytest.mark.parametrize(
        ("fields", "named"),
        [
            ({"amount": 1, "note": ""}, "'cents'"),
            ({"note": ""}, "'cents'"),
            ({"cents": "", "note": ""}, "[0].cents: found int"),
            ({"cents": 1, "note": "", "id": uuid.uuid4}, "'id'"),
        ],
    )
    def test_is_otherwise_refused_by_the_name_of_the_field(self, make, count, fields, named):
        with pytest.raises(BadValue, match=re.escape(named)):
            self.read(make, count, **fields)


def test_no_other_member_of_a_union_stands_in_for_one_that_has_changed():
    cat, dog, changed = dataclass_of("Cat", x=1), dataclass_of("Dog", x=1), dataclass_of("Cat", y=1)
    assert type(through(cat | dog, cat())) is cat
    with pytest.raises(BadValue, match="'x' is not one of Cat"):
        through(cat | dog, cat(), changed | dog)
    for without in (dog, dog | None, dog | dataclass_of("Fish", y=1)):
        with pytest.raises(BadValue, match=r"found Cat|'x' is not one of Fish"):
            through(cat | dog, cat(), without)
    renamed = dataclass_of("Kitten", x=1)
    assert type(through(cat | dog | dict, cat(), renamed | dog | dict)) is renamed


def test_plain_data_goes_to_the_model_that_drops_least_of_it():
    found, missing = model_of("Found", path=""), model_of("Missing", reason="")
    assert through(Any, {"path": "a"}, missing | found) == found(path="a")


def test_a_model_with_crossed_aliases_reads_its_own_plain_data():
    class Crossed(BaseModel):
        id: str = Field(alias="uuid")
        external_id: str = Field(alias="id")

    value = Crossed(uuid="ours", id="theirs")
    assert through(Any, through(Crossed, value, Any), Crossed) == value
    assert through(Any, {"uuid": "ours", "id": "theirs"}, Crossed) == value


def test_plain_data_that_fails_validation_is_refused_by_its_whole_path():
    kind = model(dict[str, list[Page[int] | None]])
    with pytest.raises(BadValue, match=re.escape("it.x[<key>][1].rows[0]: pydantic")) as caught:
        shape_of(kind).unpack(ANY.pack({"x": {"hunter2": [None, {"rows": ["hunter2"]}]}}), "it")
    assert "hunter2" not in str(caught.value)


def test_an_object_from_before_a_reload_says_so():
    with pytest.raises(BadValue, match=r"another definition of Order.*reloaded"):
        shape_of(dataclass_of("Order")).pack(dataclass_of("Order")())


@pytest.mark.parametrize("holder", ["alone", "parent", "child"])
def test_unstorable_data_that_was_put_on_a_dataclass_is_refused(holder):
    tree = Node([] if holder == "alone" else [Node([])])
    (tree.kids[0] if holder == "child" else tree).token = pydantic.SecretStr("a")
    with pytest.raises(BadValue, match=r"\.token"):
        shape_of(Node).pack(tree)


def replayed(kind, value, reader):
    walk = Walk(is_replay=True, is_typed=True, may_strip=False)
    return shape_of(reader).unpack(shape_of(kind).pack(value), walk=walk)


@dataclass
class Totalled:
    x: int

    def __post_init__(self):
        if self.x:
            self.total = self.x * 2


@dataclass(frozen=True)
class FrozenTotal:
    x: int

    def __post_init__(self):
        object.__setattr__(self, "total", self.x * 2)


@dataclass
class InheritedTotal(Totalled):
    def __post_init__(self):
        super().__post_init__()


@pytest.mark.parametrize("new", [Totalled, FrozenTotal, InheritedTotal])
@pytest.mark.parametrize("count", [1, 3])
def test_no_object_lacks_an_attribute_that_its_class_has_come_to_derive(new, count):
    old = make_dataclass(new.__name__, [("x", int)])
    assert state(replayed(list[old], [old(1)] * count, list[new])) == state([new(1)] * count)
    data, walk = shape_of(list[old]).pack([old(1)] * count), Walk(is_first=True)
    assert shape_of(list[new]).unpack(data, walk=walk)[-1].total == 2
    assert walk.has_validated
    assert state(replayed(new, new(0), new)) == state(new(0))


def test_a_new_attribute_is_not_derived_from_an_init_var_that_was_not_stored():
    @dataclass
    class Taxed:
        x: int
        rate: InitVar[int] = 0

        def __post_init__(self, rate):
            self.gross = self.x + rate

    old = make_dataclass("Taxed", [("x", int)])
    with pytest.raises(BadValue, match="'gross'"):
        through(old, old(1), Taxed)


@pytest.mark.parametrize(
    ("plain", "new", "problem"),
    [
        ({"x": 1, "hunter2": 2}, model(int), "a key that Model would drop"),
        ({"x": "007"}, model(int), r"\.x: the stored str would be altered"),
        ({"x": [{"rows": [1.0]}]}, model(list[Page[int]]), r"\.x\[0\]\.rows\[0\]: the stored"),
        ({"x": [1, 1]}, model(set[int]), "would be altered"),
        ("http://A.example", pydantic.HttpUrl, "would be altered"),
        ("RED", enum.Enum("Lax", {"A": "red", "_missing_": classmethod(lambda c, _: c.A)}), "Lax"),
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_a_new_type_never_alters_plain_data_that_was_accepted(plain, new, problem, count):
    old = make_dataclass("Holder", [("held", Any)])
    changed = make_dataclass("Holder", [("held", new)])
    with pytest.raises(BadValue, match=problem) as caught:
        through(list[old], [old(plain)] * count, list[changed])
    assert "hunter2" not in str(caught.value)
    with pytest.raises(BadValue, match=problem):
        replayed(Any, plain, new)
    through(Any, plain, new)  # as input, it is welcome


@pytest.mark.parametrize(
    ("plain", "new"),
    [
        ({"x": 1}, model(float)),
        ({"x": ["red"]}, model(tuple[Color, ...])),
        ({"x": {"red": "1.50"}}, model(dict[Color, Decimal])),
        ({"x": {"userId": 1}}, model(Aliased)),
        ({"x": "2030-01-02T03:04:05Z", "more": 1}, model(datetime, extra="allow")),
        ([1], Tagged),
        ("http://a.example/", pydantic.HttpUrl),
    ],
)
def test_plain_data_may_get_a_type_that_keeps_all_of_it(plain, new):
    assert replayed(Any, plain, new) == pydantic.TypeAdapter(new).validate_python(plain)


def test_an_object_where_a_list_is_now_expected_is_called_that():
    with pytest.raises(BadValue, match=r"found Slotted, expected list\[Slotted\]"):
        replayed(Slotted, Slotted(1), list[Slotted])


def test_a_value_is_excused_only_from_the_annotation_that_it_was_stored_under():
    old = model(Decimal, 0)
    for new in (model(Decimal, Decimal(1)), model(Decimal | None), model(int)):
        assert repr(replayed(old, old(), new).x) == "0"
    with pytest.raises(BadValue, match=r"\.x: found int, expected datetime"):
        replayed(old, old(), model(datetime))
    old, renamed = model(Color, use_enum_values=True), enum.Enum("Colour", {"RED": "red"})
    assert replayed(old, old(x="red"), model(renamed, use_enum_values=True)).x == "red"
    assert replayed(old, old(x="red"), model(Color)).x is Color.RED


@dataclass
class Labelled:
    x: str


def test_a_refusal_tells_a_changed_class_from_another_type():
    def is_of_changed_class(kind, value, reader):
        with pytest.raises(BadValue) as caught:
            through(kind, value, reader)
        return is_outdated(caught.value)

    old, new = dataclass_of("Pay", cents=1), dataclass_of("Pay", amount=1)
    assert is_of_changed_class(old, old(), new | None)
    assert is_of_changed_class(list[old], [old()] * 3, list[dataclass_of("Pay", cents="")])
    assert is_of_changed_class(Color, Color.RED, enum.Enum("Color", {"BLUE": "blue"}))
    assert is_of_changed_class(old, old(), dataclass_of("Payment", cents="") | Slotted)
    wide = dataclass_of("Pay", cents=1, note="")
    assert is_of_changed_class(wide, wide(), dataclass_of("Payment", cents=1))
    size = enum.Enum("Size", "S M L")
    assert is_of_changed_class(size, size.S, enum.Enum("Fit", "M L"))
    assert is_of_changed_class(size, size.S, Literal[size.M, size.L])
    assert not is_of_changed_class(Totalled, Totalled(1), Node)
    assert not is_of_changed_class(Slotted, Slotted(1), Labelled)
    assert not is_of_changed_class(old, old(), dataclass_of("Refund", amount=1))
    assert not is_of_changed_class(list[old], [old()], new)
    assert not is_of_changed_class(Any, {"cents": 1}, new)


def test_a_digest_that_a_hash_is_made_of_is_stored():
    @dataclass
    class Document:
        body: InitVar[str]

        def __post_init__(self, body):
            self.content_hash = f"digest of {body}"

        def __hash__(self):
            return hash(self.content_hash)

    assert through(Document, Document("a")).content_hash == "digest of a"


@pytest.mark.parametrize("base", ["dataclass", "model"])
def test_compiled_code_gives_what_the_general_way_does(base):
    fields = {"price": Decimal, "tip": Decimal | None, "at": datetime, "clock": time, "any": Any}
    kind = (
        make_dataclass("Row", fields.items())
        if base == "dataclass"
        else create_model("Row", **fields)
    )
    moment = datetime(1, 1, 1, fold=1, tzinfo=timezone(timedelta(seconds=1)))
    rows = [
        kind(
            price=Decimal("1.50"),
            tip=tip,
            at=moment.replace(microsecond=n),
            clock=moment.timetz(),
            any=tip,
        )
        for n, tip in enumerate([Decimal("-0E+3"), Decimal(2), Decimal(3), None])
    ]
    for annotation, value in ((kind, rows[0]), (list[kind], rows[:3]), (list[kind], rows)):
        shape = shape_of(annotation)
        for _ in range(5):
            data = shape.pack(value)
            backs = [shape.unpack(data, walk=Walk(is_quick=each)) for each in (True, False)]
            assert [*map(repr, backs)] == [repr(value)] * 2
    rows[1].price = moment if base == "dataclass" else range(3)
    with pytest.raises(BadValue, match=r"\[1\]\.price"):
        shape.pack(rows)


def test_a_dataclass_with_items_of_its_own_is_refused():
    kind = make_dataclass("Bag", [("name", str)], bases=(dict,))
    (bag := kind("mine"))["key"] = 1
    with pytest.raises(BadValue, match="Bag has items besides its fields"):
        shape_of(kind).pack(bag)
