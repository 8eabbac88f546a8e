"""Generated classes and objects go through a store, and come back the same."""

import dataclasses
import enum
import functools
import itertools
import operator
import random
import typing
import uuid
from datetime import UTC, datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pydantic
import pytest

from durable_actors import Engine, activity, workflow
from tests.model.test_records import Page, state
from tests.waiting import waiting_on

T = typing.TypeVar("T")
Size = enum.Enum("Size", {"SMALL": "a", "LARGE": 2})


@dataclasses.dataclass
class Box(typing.Generic[T]):
    content: T


class Generator:
    """Each method gives an annotation, and a function that makes a value of it."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), itertools.count()
        self.validations = 0

    def any(self, depth):
        kinds = [self.items, self.pairs, self.union, self.generic, self.record, self.record]
        return (
            self.random.choice(kinds)(depth - 1)
            if depth and self.random.random() < 0.7
            else self.leaf()
        )

    def leaf(self):
        choice = self.random.choice
        zones = [None, UTC, ZoneInfo("Asia/Kolkata")]
        kind, values = choice(
            [
                (int, [0, -1, 2**70]),
                (float, [0.5, float("inf")]),
                (str, ["", "a", "é"]),
                (bytes, [b"", b"\xff"]),
                (Decimal, [Decimal("1.50"), Decimal("-0")]),
                (datetime, [datetime(2030, 1, 2, tzinfo=zone) for zone in zones]),
                (uuid.UUID, [uuid.UUID(int=7)]),
                (Size, list(Size)),
                (typing.Literal["a", "b"], ["a", "b"]),
            ]
        )
        return kind, lambda: choice(values)

    def items(self, depth):
        kind, make = self.any(depth)
        outer, whole = self.random.choice([(list, list[kind]), (tuple, tuple[kind, ...])])
        return whole, lambda: outer(make() for _ in range(self.random.choice([0, 1, 4])))

    def pairs(self, depth):
        kind, make = self.any(depth)
        return dict[str, kind], lambda: {key: make() for key in "ab"}

    def union(self, depth):
        members = [self.any(depth), self.any(depth), (type(None), lambda: None)]
        kind = functools.reduce(operator.or_, (kind for kind, _ in members))
        return kind, lambda: self.random.choice(members)[1]()

    def generic(self, depth):
        kind, make = self.any(depth)
        if self.random.random() < 0.5:
            return Box[kind], lambda: Box(make())
        return Page[kind], lambda: Page[kind].model_construct(rows=[make()])

    def record(self, depth):
        name = f"Class{next(self.names)}"
        fields = {n: self.any(depth) for n in "xyz"[: self.random.randint(1, 3)]}
        make = self.random.choice([self.dataclass, self.model])(name, fields)
        return type(make()), make

    def dataclass(self, name, fields):
        def derive(value):
            self.validations += 1
            value.serial = self.validations

        declared = [(n, kind) for n, (kind, _) in fields.items()]
        hooks = self.random.choice([{}, {"__post_init__": derive}])
        slots = not hooks and self.random.random() < 0.3
        cls = dataclasses.make_dataclass(name, declared, namespace=hooks, slots=slots)
        return lambda: cls(*(make() for _, make in fields.values()))

    def model(self, name, fields):
        def count(value):
            self.validations += 1
            return value

        # Each alias is the name of another field.
        aliases = dict(zip(fields, self.random.choice(["xyz", "yzx", "XYZ"]), strict=False))
        declared = {
            n: (
                typing.Annotated[kind, pydantic.AfterValidator(count)],
                pydantic.Field(None, alias=aliases[n]),
            )
            for n, (kind, _) in fields.items()
        }
        cls = pydantic.create_model(name, **declared)

        def make():
            value = cls()
            for n in fields:
                if self.random.random() < 0.8:
                    setattr(value, n, fields[n][1]())
            return value

        return make


@pytest.mark.parametrize("seed", range(20))
def test_objects_come_back_equal_in_value_type_and_set_fields(tmp_path, seed):
    generator = Generator(seed)
    kinds, makers = zip(*(generator.record(3) for _ in range(5)), strict=True)
    kind = list[tuple[kinds]]
    value = [tuple(make() for make in makers) for _ in range(4)]
    validations = generator.validations

    @activity
    def echo(value: kind) -> kind:
        return value

    @workflow
    async def relay(ctx, value: kind) -> kind:
        value = await echo(value)
        await ctx.receive("go")
        return value

    with Engine(tmp_path, [relay, echo]) as engine:
        waiting_on(engine.start(relay(value), id="it"), "signal")
    with Engine(tmp_path, [relay, echo]) as engine:
        engine.get("it").send("go")
        assert state(engine.get("it").result(10)) == state(value)
    assert generator.validations == validations
