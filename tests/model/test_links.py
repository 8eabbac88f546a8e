"""Attributes that point at other parts of a value still do so when it has come back."""

import collections
import itertools
import random
import re
import uuid
import weakref
from dataclasses import InitVar, dataclass, field
from typing import Any

import pytest
from pydantic import BaseModel, model_validator

from durable_actors import BadValue
from durable_actors.model.values import ANY, shape_of
from tests.model.test_records import through

#: Each run of a hook.
RAN = []


@dataclass
class Line:
    sku: str
    id: uuid.UUID = field(default_factory=uuid.uuid4, compare=False)


@dataclass
class Order:
    lines: list[Line]
    by_sku: dict[str, Line] = field(init=False)

    def __post_init__(self):
        RAN.append(self)
        self.lines.sort(key=lambda line: line.sku)
        self.by_sku = {line.sku: line for line in self.lines}
        self.groups = collections.defaultdict(list, all=list(self.lines))
        for line in self.lines:
            line.order = self
        for one, other in itertools.pairwise(self.lines):
            one.next, other.previous = other, one


def order(count):
    return Order([Line(f"{n:04}") for n in range(count)])


def check(back):
    assert all(back.by_sku[line.sku] is line and line.order is back for line in back.lines)
    assert list(map(id, back.groups["all"])) == list(map(id, back.lines))
    assert all(a.next is b and b.previous is a for a, b in itertools.pairwise(back.lines))


@pytest.mark.parametrize("count", [0, 1, 2, 300])
def test_indexes_parents_and_siblings_come_back_and_no_hook_runs(count):
    orders = [order(count) for _ in range(4)]
    RAN.clear()
    for back in through(list[Order], [*orders, orders[0]]):
        check(back)
    assert RAN == []


def test_links_are_kept_as_they_were_and_not_as_the_hook_would_make_them():
    sent = order(3)
    sent.lines[0].sku, sent.lines[2].next = "last", sent.lines[0]
    back = through(Order, sent)
    assert back.by_sku["0000"] is back.lines[0] is back.lines[2].next


def test_an_object_that_is_held_twice_still_finds_its_parent():
    @dataclass
    class Basket:
        lines: list[Line]
        best: Line

    sent = Basket([line := Line("a")], line)
    line.basket = sent
    (back,) = through(list[Basket], [sent])
    assert back.lines[0].basket is back.best.basket is back


def test_a_reader_with_no_annotation_gets_the_fields():
    plain = ANY.unpack(shape_of(Order).pack(order(1)))
    assert plain["by_sku"] == {"0000": plain["lines"][0]}


def test_an_item_that_is_passed_alone_leaves_its_surroundings_behind():
    back = through(Line, line := order(300).lines[5])
    assert vars(back) == {"sku": line.sku, "id": line.id}


def test_a_link_needs_no_constructor():
    @dataclass
    class Pick:
        lines: list[Line]
        index: InitVar[int]

        def __post_init__(self, index):
            self.chosen = self.lines[index]

    back = through(Pick, Pick([Line("a"), Line("a")], 1))
    assert back.chosen is back.lines[1]


class Row(BaseModel):
    text: str = ""
    _table: Any = None


class Table(BaseModel):
    rows: list[Row]

    def model_post_init(self, context):
        for row in self.rows:
            row._table = self


def test_models_have_links_too():
    back = through(Table, Table(rows=[Row() for _ in range(5)]))
    assert all(row._table is back for row in back.rows)


@dataclass
class Rules:
    lines: list[Line]

    def __post_init__(self):
        for position, line in enumerate(self.lines):
            line.pattern, line.owner = re.compile(line.sku), weakref.ref(self)
            line.position = position


def test_an_owners_hook_gives_its_items_what_cannot_be_stored():
    sent = [Rules([Line(sku) for sku in "abc"]) for _ in range(4)]
    for each in sent:
        each.lines.reverse()
        each.__post_init__()
    for rules, back in zip(sent, through(list[Rules], sent), strict=True):
        assert [line.id for line in back.lines] == [line.id for line in rules.lines]
        assert [line.pattern.pattern for line in back.lines] == ["c", "b", "a"]
        assert all(line.owner() is back for line in back.lines)


def test_it_is_refused_if_that_hook_would_give_something_else():
    sent = Rules([Line("a"), Line("b")])
    sent.lines[1].pattern = re.compile("another")
    with pytest.raises(BadValue, match=r"value\[0\]\.lines\[1\]\.pattern"):
        shape_of(list[Rules]).pack([sent])


def test_a_hook_that_runs_again_changes_nothing_that_was_stored_further_in():
    class Search(BaseModel):
        row: Row
        _pattern: Any = None

        @model_validator(mode="after")
        def compile(self):
            self._pattern = re.compile("a")
            return self

    sent = Search(row=Row())
    sent.row._table = "kept"
    back = through(Search, sent)
    assert (back.row._table, back.row.model_fields_set) == ("kept", set())
    assert back._pattern == sent._pattern


@dataclass(eq=False)
class Part:
    listed: "list[Part]"
    keyed: "dict[int, Part | None]"
    paired: "tuple[Part, ...]"
    late: "list[Part]" = field(init=False, default_factory=list)

    def walk(self):
        yield self
        for each in (*self.listed, *self.keyed.values(), *self.paired):
            yield from each.walk()


@pytest.mark.parametrize("seed", range(40))
def test_any_links_between_the_parts_of_a_tree_come_back(seed):
    rng = random.Random(seed)

    def grow(depth):
        a, b, c = ([grow(depth - 1) for _ in range(rng.randrange(2 * depth + 1))] for _ in "abc")
        return Part(a, dict(enumerate(b)), tuple(c))

    def links(root):
        parts = list(root.walk())
        number = {id(each): n for n, part in enumerate(parts) for each in (part, part.listed)}.get
        return [
            [number(id(each)) for each in (*part.late, *getattr(part, "seen", {}).values())]
            for part in parts
        ]

    parts = list((sent := grow(2)).walk())
    for part in rng.sample(parts, len(parts) // 2):
        near = list(part.walk())
        part.late = rng.choices(rng.choice([parts, near]), k=rng.randrange(4))
        part.seen = {"part": rng.choice(parts), "list": rng.choice(near).listed}
    assert links(through(Part, sent)) == links(sent)
