"""An object that lacks what its class has gained gets what a hook gives, if that is no guess."""

import cProfile
import logging
import random
import sys
import threading
import time
import uuid
import warnings
from dataclasses import InitVar, dataclass, field, make_dataclass, replace
from datetime import date, datetime
from decimal import localcontext
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Annotated, NamedTuple

import pytest
from pydantic import (
    AfterValidator,
    Base64Str,
    BaseModel,
    Field,
    Json,
    PositiveInt,
    PrivateAttr,
    create_model,
    field_validator,
    model_validator,
    root_validator,
    validator,
)
from pydantic.alias_generators import to_camel

from durable_actors import BadValue
from durable_actors.model.values import Walk, divergence, shape_of
from tests.model.test_records import Color, replayed, state

Old = make_dataclass("Order", [("x", int)])


def with_hook(hook, base):
    """`Old` with a hook, and with a new field that has a constant default."""
    if base == "dataclass":
        fields = [("x", int), ("total", int | None, None)]
        return make_dataclass("Order", fields, namespace={"__post_init__": hook})

    class Order(BaseModel):
        x: int
        total: int | None = None
        fill = model_validator(mode="after")(hook)

    return Order


def fills(self):
    self.total = self.x * 100
    return self


def delegates(self):
    return fills(self)


def converts(self):
    self.x *= 100
    return self


def converts_and_fills(self):
    self.x *= 100
    self.total = self.x + 1
    return self


def lapses(self):
    raise ValueError(self.total)


def lapses_and_fills(self):
    self.total = self.x
    raise ValueError


def makes_up(self):
    self.total = uuid.uuid4().int
    return self


def reads_the_clock(self):
    self.total = date.today().year
    return self


def century():
    return int(time.time() // 3e9) + 1


def asks_a_helper_the_time(self):
    self.total = century()
    return self


def draws(self):
    self.total = int(random.random() < 2)
    return self


def has_no_need_of_the_clock(self):
    self.x = self.x or century() or date.today().year
    self.total = datetime(2020, 1, 1, self.x).time().hour
    logging.getLogger(__name__).warning("A record is stamped with the time.")
    return self


def lapses_before_a_helper(self):
    if self.x:
        raise ValueError
    return fills(self)


@pytest.mark.parametrize("base", ["dataclass", "model"])
class TestANewFieldWithAConstantDefault:
    @pytest.mark.parametrize(
        ("hook", "total"),
        [
            (fills, 300),
            (delegates, 300),
            (converts, None),
            (lapses, None),
            (has_no_need_of_the_clock, 3),
        ],
    )
    def test_is_what_the_hook_makes_of_it(self, base, hook, total):
        for back in replayed(list[Old], [Old(3)] * 3, list[with_hook(hook, base)]):
            assert vars(back) == {"x": 3, "total": total}

    @pytest.mark.parametrize(
        ("hook", "why"),
        [
            (converts_and_fills, "would not keep the stored 'x'"),
            (lapses_and_fills, "cannot run"),
            (makes_up, "another on each replay"),
            (reads_the_clock, "another on each replay"),
            (asks_a_helper_the_time, "another on each replay"),
            (draws, "another on each replay"),
            (lapses_before_a_helper, "cannot run"),
        ],
    )
    def test_blocks_if_that_would_be_a_guess(self, base, hook, why):
        with pytest.raises(BadValue, match=f"the new field 'total' of Order.*{why}"):
            replayed(Old, Old(3), with_hook(hook, base))

    def test_may_be_made_up_where_it_first_arrives_but_not_from_altered_fields(self, base):
        data, walk = shape_of(Old).pack(Old(3)), Walk(is_first=True)
        assert shape_of(with_hook(makes_up, base)).unpack(data, walk=walk).total
        assert walk.has_validated
        with pytest.raises(BadValue, match="'total'"):
            shape_of(with_hook(converts_and_fills, base)).unpack(data, walk=walk)


def test_validators_of_a_default_and_of_the_input_have_their_say():
    class ByField(BaseModel):
        x: int = 3
        total: int = Field(0, validate_default=True)

        @field_validator("total")
        @classmethod
        def fill(cls, total, info):
            return total or info.data["x"] * 2

    class ByInput(BaseModel):
        x: int = 3
        total: int = 0

        @model_validator(mode="before")
        @classmethod
        def fill(cls, data):
            return {"total": data["x"] * 2} | data

    old = create_model("Order", x=(int, 3))
    for new in (ByField, ByInput):
        back = replayed(old, old(), new)
        assert back.total == 6
        assert "x" not in back.model_fields_set


def test_a_new_default_is_an_enums_value_if_the_model_says_so():
    class Order(BaseModel, use_enum_values=True, validate_default=True):
        x: int
        color: Color = Color.RED

    assert replayed(Old, Old(3), Order).color == "red"


def test_a_constructor_of_its_own_is_a_hook():
    @dataclass
    class Order:
        x: int

        def __init__(self, x):
            self.x, self.double, self.lock = x, x * 2, threading.Lock()

    back = replayed(Old, Old(3), Order)
    assert (back.double, back.lock.locked()) == (6, False)


@dataclass
class Tree:
    kids: "list[Tree]"
    size: int = 0

    def __post_init__(self):
        self.size = 1 + sum(kid.size for kid in self.kids)
        self.by_size = {kid.size: kid for kid in self.kids}


@dataclass
class OldTree:
    kids: "list[OldTree]"


def test_objects_inside_one_another_catch_up_from_the_inside(monkeypatch):
    tree = OldTree([])
    for _ in range(24):
        tree = OldTree([tree])
    data = shape_of(OldTree).pack(tree)
    monkeypatch.delitem(globals(), "OldTree")
    back = shape_of(Tree).unpack(data, walk=Walk(is_replay=True, is_typed=True))
    assert back.size == 25
    assert back.by_size[24] is back.kids[0]


def test_an_attribute_that_may_have_been_renamed_blocks():
    class Before(BaseModel):
        _count: int = 0

    class Renamed(BaseModel):
        _calls: int = 0

    value = Before()
    value._count = 5
    for new in (Renamed, create_model("Before", count=(int, 0))):
        with pytest.raises(BadValue, match="not the stored '_count'"):
            replayed(Before, value, new)
    assert replayed(Before, value, create_model("Before")).model_dump() == {}


def test_an_attribute_that_was_put_on_an_object_does_not_stand_in_the_way_of_a_new_field():
    value, new = Old(3), make_dataclass("Order", [("x", int), ("rush", bool, False)])
    value.note = "a"
    assert state(replayed(Old, value, new))[1] == state({"x": 3, "rush": False, "note": "a"})


def test_what_is_made_up_is_found_where_equality_does_not_look():
    class Private(BaseModel):
        _key: uuid.UUID = PrivateAttr(default_factory=uuid.uuid4)

    key = ("key", uuid.UUID, field(default_factory=uuid.uuid4, compare=False))
    assert divergence([Private()], [Private()]) == "._key"
    assert divergence((kind := make_dataclass("Quiet", [key]))(), kind()) == ".key"
    assert divergence(Tree([Tree([])]), Tree([Tree([])])) is None


def test_a_clock_is_seen_under_a_profiler_which_stays_in_place():
    with cProfile.Profile():
        before = sys.getprofile()
        with pytest.raises(BadValue, match="another on each replay"):
            replayed(Old, Old(3), with_hook(asks_a_helper_the_time, "model"))
        assert sys.getprofile() is before


def set_up(factor, order):
    order.double = order.x * factor


class Plain:
    def __init__(self):
        self.double = self.x * 2

    def __post_init__(self):
        self.double = self.x * 2


@dataclass
class ByBaseConstructor(Plain):
    x: int

    def __post_init__(self):
        super().__init__()


@dataclass
class ByBaseHook(Plain):
    x: int

    def __post_init__(self):
        Plain.__post_init__(self)


@dataclass
class ByHelper:
    x: int

    def __post_init__(self):
        set_up(2, self)


@dataclass
class BySetter:
    x: int

    def __post_init__(self):
        self.double = self.x * 2

    @property
    def double(self):
        return self._double

    @double.setter
    def double(self, value):
        self._double = value


@pytest.mark.parametrize("new", [ByBaseConstructor, ByBaseHook, ByHelper, BySetter])
def test_an_attribute_may_be_derived_indirectly(new):
    assert replayed(Old, Old(3), new).double == 6
    changed = new(3)
    changed.double = 7
    assert replayed(new, changed, new).double == 7


def test_the_older_kinds_of_validator_are_hooks():
    class Base(BaseModel):
        x: int
        total: int = 0

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):

        class Always(Base):
            @validator("total", always=True)
            def fill(cls, total, values):
                return total or values["x"] * 2

        class Before(Base):
            @root_validator(pre=True)
            def fill(cls, values):
                return {"total": values["x"] * 2} | values

        class After(Base):
            @root_validator(skip_on_failure=True)
            def fill(cls, values):
                return values | {"total": values["x"] * 2}

    assert [replayed(Old, Old(3), new).total for new in (Always, Before, After)] == [6, 6, 6]


def fills_lines(self):
    for line in self.lines:
        fills(line)
    return self


def replaces_lines(self):
    self.lines = [replace(line, total=line.x * 100) for line in self.lines]
    return self


def drops_a_line(self):
    self.lines = self.lines[1:]
    return fills_lines(self)


def stamps_lines(self):
    for line in self.lines:
        asks_a_helper_the_time(line)
    return self


def refuses_lines(self):
    if self.lines:
        raise ValueError
    return fills_lines(self)


@pytest.mark.parametrize("base", ["dataclass", "model"])
class TestANewFieldOfAnObjectInside:
    def read(self, base, hook, count=1):
        line = make_dataclass("Order", [("x", int), ("total", int | None, None)])
        old = make_dataclass("Cart", [("lines", list[Old])])
        if base == "dataclass":
            new = make_dataclass("Cart", [("lines", list[line])], namespace={"__post_init__": hook})
        else:
            hooks = {"fill": model_validator(mode="after")(hook)}
            new = create_model("Cart", lines=list[line], __validators__=hooks)
        return replayed(list[old], [old([Old(3), Old(4)]) for _ in range(count)], list[new])

    @pytest.mark.parametrize("count", [1, 20])
    @pytest.mark.parametrize("hook", [fills_lines, replaces_lines])
    def test_is_what_the_outer_hook_makes_of_it(self, base, hook, count):
        totals = [[line.total for line in cart.lines] for cart in self.read(base, hook, count)]
        assert totals == [[300, 400]] * count

    @pytest.mark.parametrize(
        ("hook", "why"),
        [
            (drops_a_line, "would not keep the stored 'lines'"),
            (stamps_lines, "another on each replay"),
            (refuses_lines, "cannot run"),
        ],
    )
    def test_blocks_if_that_would_be_a_guess(self, base, hook, why):
        with pytest.raises(BadValue, match=f"'total' within Cart.*{why}"):
            self.read(base, hook)


def test_an_outer_hook_runs_for_a_layout_that_is_compiled_and_never_for_unchanged_classes():
    line, runs = make_dataclass("Order", [("x", int), ("total", int, 0)]), []

    def hook(self):
        runs.append(fills_lines(self))

    old = make_dataclass("Cart", [("lines", list[Old])])
    new = make_dataclass("Cart", [("lines", list[line])], namespace={"__post_init__": hook})
    shape, data = shape_of(new), shape_of(old).pack(old([Old(3)]))
    assert [shape.unpack(data).lines[0].total for _ in range(5)] == [300] * 5
    data = shape.pack(new([line(3)]))
    runs.clear()
    assert shape.unpack(data).lines == [line(3, 300)]
    assert not runs


def counts(self):
    self.total = len(self.x)
    return self


@pytest.mark.parametrize(("kind", "text"), [(Json[list[int]], "[1, 2]"), (Base64Str, "aGk=")])
def test_a_field_that_is_parsed_from_text_does_not_stand_in_the_way(kind, text):
    old = create_model("Order", x=kind)
    after = model_validator(mode="after")(lambda self: counts(self))
    before = model_validator(mode="before")(lambda data: dict(data, total=2))
    for hook in (after, before):
        new = create_model("Order", x=kind, total=(int, 0), __validators__={"fill": hook})
        back = replayed(old, old(x=text), new)
        assert (back.x, back.total) == (old(x=text).x, 2)


def test_a_fields_lapsed_check_blocks_only_the_hooks_that_come_before_it():
    def order(mode, hook):
        hooks = {"fill": model_validator(mode=mode)(hook)}
        return create_model("Order", x=PositiveInt, total=(int, 0), __validators__=hooks)

    assert replayed(Old, Old(-3), order("after", delegates)).total == -300
    with pytest.raises(BadValue, match=r"'total'.*cannot run"):
        replayed(Old, Old(-3), order("before", lambda data: dict(data, total=2)))


def test_a_new_private_attribute_with_no_default_is_missing_as_in_a_new_object():
    class Order(BaseModel):
        x: int
        _session: int

    assert replayed(Old, Old(3), Order) == Order(x=3)


SUFFIXES = ("_twice",)


def through_dict(self):
    self.__dict__["x_twice"] = self.x * 2


def through_vars(self):
    vars(self).update(x_twice=self.x * 2)


def under_a_computed_name(self):
    for name in ["x"]:
        object.__setattr__(self, f"{name}_twice", self.x * 2)


def under_a_listed_name(self):
    for suffix in SUFFIXES:
        setattr(self, "x" + suffix, self.x * 2)


def hooked(hook, name="Order", fields=(("x", int),)):
    return make_dataclass(name, fields, namespace={"__post_init__": hook})


@pytest.mark.parametrize(
    "hook", [through_dict, through_vars, under_a_computed_name, under_a_listed_name]
)
def test_an_attribute_need_not_be_set_by_its_name(hook):
    new = hooked(hook)
    assert [each.x_twice for each in replayed(list[Old], [Old(3)] * 5, list[new])] == [6] * 5
    changed = new(3)
    del changed.x_twice
    assert vars(replayed(new, changed, hooked(hook))) == {"x": 3}


def test_a_name_that_is_added_to_a_list_is_noticed(monkeypatch):
    data = shape_of(old := hooked(under_a_listed_name)).pack(old(3))
    assert b"_twice" not in data.replace(b"x_twice", b"")  # a constant may be a secret
    monkeypatch.setitem(globals(), "SUFFIXES", ("_twice", "_again"))
    assert shape_of(hooked(under_a_listed_name)).unpack(data).x_again == 6


@dataclass
class Part:
    x: int

    def prepare(self):
        self.double = self.x * 2


def sets_parts(self):
    for part in self.parts:
        part.double = part.x * 2


def has_a_helper_set_parts(self):
    for part in self.parts:
        set_up(2, part)


def has_parts_set_themselves(self):
    for part in self.parts:
        part.prepare()


def lapses_before_the_parts(self):
    if self.parts:
        raise ValueError
    sets_parts(self)


def cart(hook):
    return hooked(hook, "Cart", [("parts", list[Part])])


@pytest.mark.parametrize("hook", [sets_parts, has_a_helper_set_parts, has_parts_set_themselves])
def test_an_attribute_may_be_set_on_an_object_further_in(hook):
    old, new = cart(lambda self: None), cart(hook)
    assert [part.double for part in replayed(old, old([Part(1), Part(2)]), new).parts] == [2, 4]
    value = new([Part(1)])
    value.parts.append(Part(2))
    assert [*map(vars, replayed(new, value, new).parts)] == [{"x": 1, "double": 2}, {"x": 2}]


def test_such_a_hook_blocks_if_it_cannot_run():
    old = cart(lambda self: None)
    with pytest.raises(BadValue, match=r"'double'.*cannot run"):
        replayed(old, old([Part(1)]), cart(lapses_before_the_parts))


RUNS = []


def test_such_a_hook_does_not_run_for_an_unchanged_class():
    def hook(self):
        RUNS.append(f"run{len(RUNS)}")
        vars(self)["x_twice"] = self.x * 2

    data, runs = shape_of(old := hooked(hook)).pack(old(3)), len(RUNS)
    assert shape_of(hooked(hook)).unpack(data).x_twice == 6
    assert len(RUNS) == runs


class Doubler:
    def apply(self, order):
        order.double = order.x * 2

    __call__ = apply


DOUBLER, STEPS, BY_KIND = Doubler(), [partial(set_up, 2)], {"order": Doubler().apply}
FACTORS, SEEN = {}, {}


def asks_an_object(self):
    DOUBLER.apply(self)


def calls_an_object(self):
    DOUBLER(self)


def runs_a_list(self):
    for step in STEPS:
        step(self)


def looks_up_a_function(self):
    BY_KIND["order"](self)


@pytest.mark.parametrize(
    "hook", [asks_an_object, calls_an_object, runs_a_list, looks_up_a_function]
)
def test_an_attribute_may_be_set_by_a_function_that_a_variable_holds(hook):
    assert replayed(Old, Old(3), hooked(hook)).double == 6


def test_an_attribute_may_be_set_by_a_function_that_the_class_lists():
    new = hooked(lambda self: [step(self) for step in self.ALL])
    new.ALL = [Doubler()]
    assert replayed(Old, Old(3), new).double == 6


def sets_each_factor(self):
    for name, factor in FACTORS.items():
        setattr(self, name, self.x * factor)


def takes_all_factors(self):
    vars(self).update(FACTORS)


@pytest.mark.parametrize(("hook", "triple"), [(sets_each_factor, 9), (takes_all_factors, 3)])
def test_an_attribute_may_get_its_name_from_data(hook, triple, monkeypatch):
    monkeypatch.setitem(FACTORS, "double", 2)
    old = hooked(hook)
    data = shape_of(old).pack(old(3))
    monkeypatch.setitem(FACTORS, "triple", 3)
    assert shape_of(hooked(hook)).unpack(data, walk=Walk(is_replay=True)).triple == triple


def test_a_cache_that_has_filled_is_no_change_of_a_hook(monkeypatch):
    runs = []

    def hook(self):
        runs.append(SEEN.get(f"order{self.x}"))
        for name in ("double",):
            setattr(self, name, self.x * 2)

    old = hooked(hook)
    data = shape_of(old).pack(old(3))
    monkeypatch.setitem(SEEN, "order3", True)
    assert shape_of(hooked(hook)).unpack(data, walk=Walk(is_replay=True)).double == 6
    assert runs == [None]


def taxed(lines):
    for line in lines:
        line.total = 19
    return lines


@pytest.mark.parametrize("style", ["decorated", "annotated", "on each", "private"])
def test_a_holders_field_validator_fills_what_an_object_inside_has_gained(style):
    class Item(BaseModel):
        x: int
        total: int = 0

    class Noted(BaseModel):
        x: int
        _note: str

    def note(line):
        line._note = "seen"
        return line

    kind, more = list[Item], {}
    if style == "decorated":
        more = {"__validators__": {"tax": field_validator("lines")(taxed)}}
    elif style == "annotated":
        kind = Annotated[kind, AfterValidator(taxed)]
    elif style == "on each":
        kind = list[Annotated[Item, AfterValidator(lambda line: taxed([line])[0])]]
    else:
        kind = list[Annotated[Noted, AfterValidator(note)]]
    old = create_model("Cart", lines=list[create_model("Item", x=int)])
    [line] = replayed(old, old(lines=[{"x": 1}]), create_model("Cart", lines=kind, **more)).lines
    assert line._note == "seen" if style == "private" else line.total == 19


@pytest.mark.parametrize("stamp", [0, Field(default_factory=uuid.uuid4)])
def test_a_hook_sees_which_fields_were_set(stamp):
    old = create_model("Patch", name=str, email=(str | None, None), stamp=(object, stamp))

    class Patch(old):
        _changes: dict

        def model_post_init(self, context):
            self._changes = self.model_dump(exclude_unset=True)

    assert replayed(old, old(name="Ada"), Patch)._changes == {"name": "Ada"}


@pytest.mark.parametrize("keys", [("unitPrice", "priceCents"), ("unit_price", "price_cents")])
def test_a_hook_on_the_input_finds_aliases_or_names(keys):
    class Pay(BaseModel, alias_generator=to_camel, populate_by_name=True):
        unit_price: int

    class New(Pay):
        price_cents: int = 0

        @model_validator(mode="before")
        def fill(cls, data):
            return {keys[1]: 100 * data.get(keys[0], 0)} | data

    assert replayed(Pay, Pay(unit_price=5), New).price_cents == 500


class Rate(NamedTuple):
    name: str
    factor: int


@pytest.mark.parametrize(
    ("table", "name_of"),
    [
        (lambda names: [Rate(name, 1) for name in names], lambda row: row.name),
        (lambda names: [{"name": name} for name in names], lambda row: row["name"]),
        (lambda names: [SimpleNamespace(name=name) for name in names], lambda row: row.name),
        (lambda names: Enum("Rates", names), lambda row: row.name),
        (lambda names: [int(name[1:]) for name in names], lambda row: f"p{row}"),
    ],
)
def test_an_attribute_may_be_named_in_a_row_of_a_table(table, name_of):
    def version(*names):
        rows = table(list(names))

        def hook(self):
            for row in rows:
                setattr(self, name_of(row), self.x)

        return hooked(hook)

    old = version("p50")
    assert replayed(old, old(3), version("p50", "p95")).p95 == 3


STATS = SimpleNamespace(calls=0)


def rounds_in_a_context(number):
    with localcontext() as context:
        context.prec = 50


def counts_its_calls(number):
    STATS.calls += number


@pytest.mark.parametrize("helper", [rounds_in_a_context, counts_its_calls])
def test_a_helper_that_sets_something_elsewhere_blocks_nothing(helper):
    def version(help):
        def hook(self, seed):
            help(self.x)

        fields = [("x", int), ("seed", InitVar[int])]
        return hooked(hook, fields=fields)

    old = version(abs)
    assert replayed(old, old(3, 1), version(helper)).x == 3


def test_a_list_that_a_hook_only_checks_against_may_change():
    def version(allowed):
        def hook(self):
            if None in vars(self).values() or self.x not in allowed:
                raise ValueError

        return hooked(hook)

    old = version(("eur", 3))
    assert replayed(old, old(3), version(("eur", "nok"))).x == 3
