"""What would come back changed is refused, and what is stored is not taken for another class."""

import logging
import re
import time
from dataclasses import dataclass, make_dataclass
from datetime import date
from enum import IntEnum
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field, PositiveInt, PrivateAttr, create_model

from durable_actors import BadValue
from durable_actors.model.values import ANY, Parameters, Walk, shape_of
from durable_actors.workflow.actors.tables import exactly
from tests.model.test_records import replayed


class Tally:
    def __init__(self):
        self.count, self.seen, self.since = 0, [], time.perf_counter_ns()


class Cart(BaseModel):
    _tally: Tally = PrivateAttr(default_factory=Tally)


@dataclass
class Basket:
    def __post_init__(self):
        self._tally = Tally()


@pytest.mark.parametrize("kind", [Cart, Basket])
@pytest.mark.parametrize("use", [lambda t: setattr(t, "count", 9), lambda t: t.seen.append(1)])
def test_a_helper_is_made_anew_unless_it_would_lose_data(kind, use):
    value = kind()
    assert replayed(kind, value, kind)._tally.count == 0
    use(value._tally)
    with pytest.raises(BadValue, match=r"value\._tally: found Tally"):
        shape_of(kind).pack(value)


def test_what_a_hook_derives_is_not_left_behind_if_that_cannot_run_twice():
    @dataclass
    class Rule:
        since: date

        def __post_init__(self):
            self.since = date.fromisoformat(self.since)
            self.log = logging.getLogger("rule")

    with pytest.raises(BadValue, match=r"value\.log: found Logger"):
        shape_of(Rule).pack(Rule("2030-01-01"))


Status, Stage = IntEnum("Status", "NEW PAID SENT"), IntEnum("Stage", "OPEN CANCELLED DONE")


class Approve(BaseModel):
    by: str


class Reject(BaseModel):
    by: str


class Defer(BaseModel):
    by: str


@pytest.mark.parametrize(
    ("old", "value", "new"),
    [
        (Status, Status.PAID, Stage),
        (Approve | Reject, Approve(by="a"), Reject | Defer),
        (list[Approve], [Approve(by="a")] * 5, list[Defer]),
    ],
)
def test_a_class_that_is_still_there_was_not_renamed(old, value, new):
    with pytest.raises(BadValue, match="is another class than"):
        replayed(old, value, new)


def test_a_senders_own_class_is_taken_once_and_stored_as_ours():
    walk = Walk(is_first=True)
    assert shape_of(Defer).unpack(shape_of(Approve).pack(Approve(by="a")), walk=walk).by == "a"
    assert walk.has_validated


class Numbers(BaseModel):
    a: list[int]


class Holder(BaseModel):
    one: Numbers | Approve


@pytest.mark.parametrize(
    ("kind", "plain", "path"),
    [(list[PositiveInt], [1, -1], "[1]"), (Holder, {"one": {"a": [1, "x"]}}, ".one.a[1]")],
)
def test_a_refusal_of_pydantics_has_the_whole_path(kind, plain, path):
    with pytest.raises(BadValue) as refused:
        shape_of(kind).unpack(ANY.pack(plain), walk=Walk(is_first=True))
    assert str(refused.value).startswith(f"value{path}: ")


class Job(BaseModel):
    needs: "list[Job]" = []


def pipeline(stages):
    jobs = []
    for _ in range(stages):
        jobs = [Job(needs=jobs) for _ in range(3)]
    return Job(needs=jobs)


def test_shared_parts_that_stand_for_millions_are_refused_at_once():
    assert replayed(Job, pipeline(7), Job) == pipeline(7)
    with pytest.raises(BadValue, match="shared part"):
        shape_of(Job).pack(pipeline(30))
    pair = []
    for _ in range(60):
        pair = [pair, pair]
    with pytest.raises(BadValue, match="shared part"):
        ANY.pack(pair)


RUNS = []


@dataclass
class Node:
    kids: "list[Node]"

    def __post_init__(self):
        RUNS.append(self)
        self.pattern = re.compile("a")


def test_packing_runs_the_hook_of_each_object_once_however_deep_it_lies():
    tree = Node([])
    for _ in range(20):
        tree = Node([tree, Node([])])
    RUNS.clear()
    data = shape_of(Node).pack(tree)
    assert len(RUNS) == 41
    assert shape_of(Node).unpack(data).kids[0].kids[1].pattern.match("a")


def priced(**fields):
    return create_model("Priced", __config__={"extra": "allow"}, **fields)


def test_an_extra_key_is_taken_for_a_field_only_if_that_is_new():
    class Line(BaseModel, extra="allow"):
        unit_price: int = Field(gt=0, alias="unitPrice")
        _seen: bool = False

    back = replayed(Line, Line.model_validate({"unitPrice": 5, "unit_price": -1}), Line)
    assert (vars(back), back.model_extra) == ({"unit_price": 5}, {"unit_price": -1})
    old, new = priced(), priced(user_id=(int, Field(0, alias="userId")))
    back = replayed(old, old(userId=5), new)
    assert (back.user_id, back.model_extra, back.model_fields_set) == (5, {}, {"user_id"})


def test_a_default_that_only_has_a_secrets_name_is_kept():
    def flow(token_limit=1000, use_token=True, api_key="sk-1a2B3c4", password=1234): ...

    assert set(Parameters(flow, "flow").defaults) == {"token_limit", "use_token"}


def test_a_senders_class_with_fewer_fields_is_validated_whatever_their_defaults():
    mine = create_model("Mine", amount=int)
    theirs = create_model("Pay", amount=PositiveInt, note=(str, ""))
    with pytest.raises(BadValue, match="amount: pydantic reports 'greater_than'"):
        shape_of(theirs).unpack(shape_of(mine).pack(mine(amount=-5)), walk=Walk(is_first=True))


def test_a_member_of_a_union_that_is_replaced_is_not_taken_for_renamed():
    cancel, charge = create_model("Cancel"), create_model("Charge", cents=int)
    assert replayed(cancel | charge, cancel(), (stop := create_model("Stop")) | charge) == stop()
    with pytest.raises(BadValue, match="found Cancel"):
        replayed(cancel | charge, cancel(), create_model("Allow", by=(str, "")) | charge)


def test_an_actors_plain_data_gets_no_made_up_id_from_a_class_that_it_is_given():
    new = create_model("Row", a=int, id=(UUID, Field(default_factory=uuid4)))
    with pytest.raises(BadValue, match=r"row\.id: it differs each time"):
        exactly(shape_of(new), ANY.pack({"a": 1}), "row")


def test_a_new_field_of_a_dataclass_takes_the_default_inside_pydantics_field():
    old, new = make_dataclass("Part", []), make_dataclass("Part", [("b", int, Field(3, gt=0))])
    assert replayed(old, old(), new).b == 3
