"""An object that lacks what its class has gained gets what a hook gives, if that is no guess."""

import threading
import uuid
from dataclasses import dataclass, field, make_dataclass
from datetime import date

import pytest
from pydantic import BaseModel, Field, PrivateAttr, create_model, field_validator, model_validator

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


@pytest.mark.parametrize("base", ["dataclass", "model"])
class TestANewFieldWithAConstantDefault:
    @pytest.mark.parametrize(
        ("hook", "total"), [(fills, 300), (delegates, 300), (converts, None), (lapses, None)]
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
        ],
    )
    def test_blocks_if_that_would_be_a_guess(self, base, hook, why):
        with pytest.raises(BadValue, match=f"'total'.*{why}"):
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


def test_objects_inside_one_another_catch_up_from_the_inside():
    tree = OldTree([])
    for _ in range(24):
        tree = OldTree([tree])
    back = replayed(OldTree, tree, Tree)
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
