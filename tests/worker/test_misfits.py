"""A call by name waits if the code does not fit it, and fails if its data is bad."""

from dataclasses import dataclass
from typing import Literal

import pydantic
import pytest

from durable_actors import BadValue, WorkflowFailed, activity, workflow
from tests.waiting import until


@dataclass
class Parcel:
    grams: int

    def __post_init__(self):
        if self.grams < 0:
            raise ValueError


class Order(pydantic.BaseModel):
    cents: int = pydantic.Field(gt=0)
    speed: Literal["slow"] = "slow"


@activity
def ship(count: int, parcels: list[Parcel] | None = None, order: Order | None = None): ...


@pytest.fixture
def undone():
    return []


@pytest.fixture
def start(open_engine, undone):
    refund = activity(lambda: undone.append(True), name="refund")

    @workflow
    async def sell(ctx, given):
        ctx.undo(refund())
        return await activity.named("ship")(**given)

    def start(given):
        return open_engine(sell, refund, ship).start(sell(given), id="it")

    start.code = sell, refund
    return start


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"count": 1, "colour": "red"},
        {"count": "one"},
        {"count": 1, "parcels": [{}]},
        {"count": 1, "parcels": [{"grams": 1, "colour": "red"}]},
        {"count": 1, "order": {}},
        {"count": 1, "order": {"cents": [1]}},
        {"count": 1, "order": {"cents": 1, "speed": "fast"}},
    ],
    ids=str,
)
def test_arguments_of_another_form_wait_for_code_that_takes_them(start, open_engine, undone, given):
    handle = start(given)
    until(lambda: any("does not fit" in wait.detail for wait in handle.info().waiting_on))
    fixed = activity(lambda **given: "shipped", name="ship")
    assert open_engine(*start.code, fixed).get("it").result(20) == "shipped"
    assert not undone


@pytest.mark.parametrize("given", [{"parcels": [{"grams": -1}]}, {"order": {"cents": 0}}], ids=str)
def test_data_that_a_validator_rejects_fails_the_call(start, undone, given):
    with pytest.raises(WorkflowFailed) as caught:
        start({"count": 1, **given}).result(20)
    assert caught.value.matches(BadValue)
    assert undone
