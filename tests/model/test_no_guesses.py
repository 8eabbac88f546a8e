"""What would come back changed is refused, and what is stored is not taken for another class."""

import logging
import re
import time
from dataclasses import dataclass
from datetime import date
from enum import IntEnum

import pytest
from pydantic import BaseModel, PositiveInt, PrivateAttr

from durable_actors import BadValue
from durable_actors.model.values import ANY, Walk, shape_of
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
