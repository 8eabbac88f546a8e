"""What was given to a workflow, by plain data or by a default, is kept or blocks."""

import hashlib
import io
import itertools
import queue
from dataclasses import InitVar, dataclass
from decimal import Decimal
from enum import Enum
from typing import Literal
from uuid import UUID, uuid4

import pytest
from pydantic import Field, SecretStr, create_model

from durable_actors import BadValue, Blocked, workflow
from durable_actors.model.values import ANY, shape_of


def waiter(kind, *default, name="value"):
    scope = {"kind": kind, "default": default}
    given = (": kind" if kind else "") + (" = default[0]" if default else "")
    source = f"async def flow(ctx, {name}{given}):\n await ctx.receive('go'); return repr({name})"
    exec(source, scope)
    return workflow(scope["flow"])


def after_deploy(open_engine, old, new, *arguments):
    open_engine(old).start(workflow.named("flow")(*arguments), id="a")
    (handle := open_engine(new).get("a")).send("go")
    return handle.result()


def login(**fields):
    return waiter(create_model("Login", password=(SecretStr, ...), **fields))


@pytest.mark.parametrize(
    ("given", "fields"), [({"tries": 5}, {"attempts": (int, 1)}), ({}, {"tries": (int, 2)})]
)
def test_plain_data_whose_form_cannot_be_stored_blocks_if_it_would_change(
    open_engine, given, fields
):
    with pytest.raises(Blocked, match=r"\.tries: validating the plain data no longer gives"):
        after_deploy(open_engine, login(tries=(int, 1)), login(**fields), {"password": "x"} | given)


def test_it_may_still_gain_a_field(open_engine):
    old, new = login(tries=(int, 1)), login(tries=(int, 1), note=(str, ""))
    assert "tries=5, note=''" in after_deploy(open_engine, old, new, {"password": "x", "tries": 5})


def test_its_refusal_names_what_cannot_be_stored(open_engine):
    flow = login(id=(UUID, Field(default_factory=uuid4)))
    with pytest.raises(BadValue, match=r"\.id: it differs.*cannot be stored.*\.password"):
        open_engine(flow).start(workflow.named("flow")({"password": "x"}))


@pytest.mark.parametrize("count", [1, 5])
def test_a_dataclass_may_hold_a_default_that_does_not_fit_and_nothing_else(count):
    @dataclass
    class Line:
        note: str = None
        discount: Decimal = 0

    shape, lines = shape_of(list[Line]), [Line(), Line("a", Decimal(0))] * count
    assert repr(shape.unpack(data := shape.pack(lines))) == repr(lines)
    assert ANY.unpack(data)[0] == {"note": None, "discount": 0}
    for wrong in (1, False):
        with pytest.raises(BadValue, match="discount"):
            shape.pack([Line(discount=wrong)])


class Coin(Enum):
    BTC = 1
    ETH = 2


@pytest.mark.parametrize(
    ("name", "kind", "old", "new", "is_kept"),
    [
        ("tokenizer", str, "gpt2", "bert", True),
        ("token_symbol", str, "USDC", "ETH", True),
        ("api_key_name", str, "live", "test", True),
        ("secretary", str, "ann", "bob", True),
        ("token", Literal["BTC", "ETH"], "BTC", "ETH", True),
        ("coin", None, Coin.BTC, Coin.ETH, True),
        ("token", str, "old", "new", False),
        ("secretkey", str, "old", "new", False),
        ("apiKeyForBank", str, "old", "new", False),
    ],
)
def test_a_changed_default_is_kept_unless_it_is_named_as_a_secret(
    open_engine, name, kind, old, new, is_kept
):
    releases = (waiter(kind, default, name=name) for default in (old, new))
    assert after_deploy(open_engine, *releases) == repr(old if is_kept else new)


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (itertools.count, next),
        (io.StringIO, lambda text: text.write("a")),
        (queue.Queue, lambda jobs: jobs.put(1)),
        (hashlib.sha256, lambda digest: digest.update(b"a")),
    ],
)
def test_a_library_object_is_made_anew_only_while_that_loses_no_data(make, change):
    @dataclass
    class Holder:
        def __post_init__(self):
            self.held = make()

    shape, holder = shape_of(Holder), Holder()
    assert type(shape.unpack(shape.pack(holder)).held) is type(holder.held)
    change(holder.held)
    with pytest.raises(BadValue, match="held"):
        shape.pack(holder)


def test_a_derived_function_does_not_lose_what_it_has_closed_over():
    @dataclass
    class Price:
        net: int
        vat: InitVar[int] = 0

        def __post_init__(self, vat):
            self.gross = lambda: self.net + vat

    shape = shape_of(Price)
    assert shape.unpack(shape.pack(Price(100))).gross() == 100
    with pytest.raises(BadValue, match="gross"):
        shape.pack(Price(100, vat=25))
