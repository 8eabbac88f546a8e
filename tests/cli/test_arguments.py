import enum
from dataclasses import InitVar, dataclass, field, make_dataclass
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NewType
from uuid import UUID, uuid4

import pydantic
import pytest

from durable_actors import AlreadyExists, BadValue, Engine, workflow
from durable_actors.cli.parsing.arguments import call_of, json_value
from durable_actors.hosts.reader import Reader


class Colour(enum.Enum):
    DARK_RED = "red"
    BLUE = 2


@dataclass
class Order:
    file: Path
    count: int = 1


@dataclass
class Refund:
    amount: int


class Model(pydantic.BaseModel):
    day: date


@dataclass
class Sample:
    rate: InitVar[int]
    weights: list[float | None]
    blob: bytes = b""

    def __post_init__(self, rate):
        self.weights.append(rate / 2)


@pydantic.dataclasses.dataclass
class Line:
    count: int = pydantic.Field(gt=0)
    tags: list[str] = pydantic.Field(default_factory=list)


def received(definition, *words):
    return definition.parameters.unpack(call_of(definition, words).arguments)


def converted(annotation, text):
    def takes(ctx, value: annotation): ...

    return received(workflow(takes), text)[0][0]


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (str, "007", "007"),
        (str, "", ""),
        (int, "007", 7),
        (float, "-1e3", -1000.0),
        (bool, "FALSE", False),
        (bool, "Yes", True),
        (bytes, "a\udcff", b"a\xff"),
        (Decimal, "1.10", Decimal("1.10")),
        (UUID, "0" * 32, UUID(int=0)),
        (Path, "1", Path("1")),
        (Colour, "RED", Colour.DARK_RED),
        (Colour, "dark_red", Colour.DARK_RED),
        (Colour, "2", Colour.BLUE),
        (Literal["a", 1], "1", 1),
        (int | None, "None", None),
        (str | None, "null", None),
        (str | None, "none", "none"),
        (str | None, "12", "12"),
        (int | str, "007", "007"),
        (str | int, "7", 7),
        (bool | int, "1", 1),
        (Annotated[NewType("Code", str), "note"], "1", "1"),
        (date, "2030-1-2", date(2030, 1, 2)),
        (date, "March 1st, 2030", date(2030, 3, 1)),
        (date, "25/12/2030", date(2030, 12, 25)),
        (date, "12/25/2030", date(2030, 12, 25)),
        (time, "9:30 PM", time(21, 30)),
        (datetime, "2030-01-02", datetime(2030, 1, 2)),
        (datetime, "2030-01-02T03:04:05.5Z", datetime(2030, 1, 2, 3, 4, 5, 500_000, UTC)),
        (datetime, "2 Oct 2030 at 9am utc", datetime(2030, 10, 2, 9, tzinfo=UTC)),
        (
            datetime,
            "2030-01-02 9:30 -05:00",
            datetime(2030, 1, 2, 9, 30, tzinfo=timezone(timedelta(hours=-5))),
        ),
        (timedelta, "90", timedelta(seconds=90)),
        (timedelta, "1h30m", timedelta(minutes=90)),
        (timedelta, "-1.5 days", timedelta(hours=-36)),
        (timedelta, "1:30:00", timedelta(minutes=90)),
        (timedelta, "PT90M", timedelta(minutes=90)),
        (tuple[int, ...], "[1, 2]", (1, 2)),
        (dict[int, date], '{"1": "2030-01-02"}', {1: date(2030, 1, 2)}),
        (list[Order], '[{"file": "a"}]', [Order(Path("a"))]),
        (Order | Refund, '{"amount": 3}', Refund(3)),
        (Model, '{"day": "2030-01-02"}', Model(day=date(2030, 1, 2))),
        (Sample, '{"rate": 1, "weights": [1], "blob": "aGk="}', Sample(1, [1.0], b"hi")),
        (Line, '{"count": 1}', Line(1)),
        (set[str], '["a", "a"]', {"a"}),
        (tuple[int, float], "[1, 2]", (1, 2.0)),
        (pydantic.HttpUrl, "http://a.example", pydantic.HttpUrl("http://a.example")),
        (pydantic.FutureDatetime, "2999-01-02", datetime(2999, 1, 2)),
        (list[Annotated[int, pydantic.AfterValidator(lambda n: n + 1)]], "[1]", [2]),
        (Any, '{"a": [1]}', {"a": [1]}),
        (Any, "007", "007"),
        (Any, "NaN", "NaN"),
    ],
)
def test_a_word_becomes_what_the_annotation_asks_for(annotation, text, expected):
    assert repr(converted(annotation, text)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "text", "reason"),
    [
        (int, "1.5", "not a whole number"),
        (bool, "maybe", "not true or false"),
        (Decimal, "a lot", "not a decimal number"),
        (Path, "", "not a path"),
        (Colour, "green", "not one of red, 2"),
        (int | None, "x", "not a whole number, and is not null"),
        (date, "03/04/2030", "ambiguous; write 2030-04-03 or 2030-03-04"),
        (date, "01/02/03", "not a date"),
        (date, "2030-02-30", "not a date"),
        (datetime, "03/04/2030 10:00", "ambiguous"),
        (datetime, "2030-01-02 10:00 Nowhere", "not a date and time"),
        (timedelta, "1:30", "ambiguous; write 1h30m or 1m30s"),
        (timedelta, "1 month", "not a duration"),
        (timedelta, "9" * 30, "not a duration"),
        (list[str], "a,b", "not JSON"),
        (list[int], '["a"]', "does not fit"),
        (list[Order], '[{"file": "a", "cuont": 2}]', "no field 'cuont'"),
        (Model, "{}", "does not fit"),
        (Line, '{"count": 0}', "greater than 0"),
        (Sample, '{"weights": []}', "'rate' of Sample is missing"),
        (pydantic.PositiveInt, "-1", "greater_than"),
        (pydantic.FilePath, "/no/such/file", "path_not_file"),
    ],
)
def test_a_word_that_does_not_fit_is_refused_with_the_reason(annotation, text, reason):
    with pytest.raises(BadValue, match=f"argument value .*{reason}"):
        converted(annotation, text)


def test_only_a_parameters_name_makes_a_keyword():
    @workflow
    def job(ctx, *texts: str, dry_run: bool = False): ...

    assert received(job, "a=1", "dry-run=on", "2") == (["a=1", "2"], {"dry_run": True})
    with pytest.raises(BadValue, match="given twice"):
        received(job, "dry_run=on", "dry_run=off")


def test_any_name_is_a_keyword_for_a_workflow_that_takes_any():
    @workflow
    def job(ctx, first, **counts: int): ...

    assert received(job, "[1]", "a=01") == ([[1]], {"a": 1})


@pytest.mark.parametrize("base", ["model", "dataclass"])
def test_the_same_words_are_the_same_call_whatever_the_class_makes_up(base, tmp_path):
    if base == "model":
        made_up = pydantic.Field(default_factory=uuid4)
        kind = pydantic.create_model("Ticket", due=(date, ...), id=(UUID, made_up))
    else:
        kind = make_dataclass("Ticket", [("due", date), ("id", UUID, field(default_factory=uuid4))])

    @workflow
    async def triage(ctx, ticket: kind | None):
        await ctx.receive("done")

    def call(day="2030-01-02"):
        return call_of(triage, [f'{{"due": "{day}"}}'])

    with Engine(tmp_path, [triage]) as engine:
        engine.start(call(), "it")
        engine.start(call(), "it")
        with pytest.raises(AlreadyExists):
            engine.start(call("2030-01-03"), "it")
    with Reader(tmp_path) as reader:
        assert reader.unfinished(call()) == "it"


@pytest.mark.parametrize("digits", ["12345678901234567.89", "10.50"])
def test_a_number_keeps_its_digits_for_a_decimal_and_is_a_float_elsewhere(digits):
    pay = make_dataclass("Pay", [("net", Decimal | None), ("rate", Any)])
    bill = pydantic.create_model(
        "Bill", net=(Decimal, pydantic.Field(alias="Net")), rate=(Any, ...)
    )
    for kind, key in ((pay, "net"), (bill, "Net")):
        [back] = converted(list[kind], f'[{{"{key}": {digits}, "rate": {digits}}}]')
        assert (str(back.net), repr(back.rate)) == (digits, repr(float(digits)))
    rough = make_dataclass("Rough", [("net", float)])
    assert converted(pay | rough, f'{{"net": {digits}}}') == rough(float(digits))


def test_a_message_never_rounds_a_number():
    assert json_value("[19.99, 0.10000000000000001, 1e3]") == [19.99, 0.1, 1000.0]
    with pytest.raises(BadValue, match=r'^12345678901234567\.89 would be rounded; write "123'):
        json_value('{"net": 12345678901234567.89}')


def test_a_validator_may_take_a_word_of_another_form():
    words = Annotated[list[str], pydantic.BeforeValidator(lambda text: text.split(","))]
    assert converted(words, "a,b") == ["a", "b"]
    assert converted(words, "5") == ["5"]
