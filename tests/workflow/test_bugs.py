"""A bug blocks; a failure fails."""

import json
import re
import struct
from datetime import datetime
from decimal import Decimal

import pydantic
import pytest

from durable_actors import (
    ActivityFailed,
    BadValue,
    Blocked,
    Cancelled,
    UpdateFailed,
    WorkflowCancelled,
    WorkflowFailed,
    activity,
    workflow,
)
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.workflow.bugs import BUGS
from tests.waiting import kinds, waiting_on
from tests.workflow.scene import Gates, echo, fail, reaches, scheduled

PLACES = [
    "body",
    "branch",
    "forgotten",
    "gather",
    "race",
    "generator",
    "signal",
    "update",
    "predicate",
]


def shop(place, error, **options):
    """An order that is charged, and then raises `error` in one place, unless that is None."""

    def step():
        if error is not None:
            raise error

    async def branch():
        step()

    def generator():
        step()
        yield echo("generator")

    @workflow(name="order", **options)
    async def order(ctx):
        ctx.undo(echo("refund"))
        await echo("charge")
        done = []
        ctx.on_signal("signal", lambda: done.append(step()))
        ctx.on_update("update", lambda: done.append(step()))
        is_handled = place in ("signal", "update")
        await (ctx.wait_until(lambda: done) if is_handled else ctx.receive(place))
        match place:
            case "body":
                step()
            case "branch":
                await ctx.spawn(branch())
            case "forgotten":
                ctx.spawn(branch())
                await ctx.sleep(0)
            case "gather":
                await ctx.gather(branch(), return_exceptions=True)
            case "race":
                await ctx.race(branch())
            case "generator":
                await ctx.spawn(generator())
            case "predicate":
                await ctx.wait_until(lambda: step() is None)
        return "shipped"

    return order()


def poke(handle, place):
    waiting_on(handle, "condition" if place in ("signal", "update") else "signal")
    handle.update("update", key="k") if place == "update" else handle.send(place)


@pytest.mark.parametrize("place", PLACES)
def test_a_bug_blocks_with_its_input_kept_and_fixed_code_carries_on(start, place):
    handle = start(shop(place, NameError("reciept")))
    with pytest.raises(Blocked, match=r"bug at test_bugs.py:\d+: NameError: reciept"):
        poke(handle, place)
        handle.result()
    assert scheduled(handle) == ["charge"]
    assert kinds(handle)[-1] in ("signal_received", "update_accepted")
    handle = start(shop(place, None))
    assert handle.result() == "shipped"
    assert "refund" not in scheduled(handle)
    assert place != "update" or handle.update_result("k") is None


def ending_of(start, error, **options):
    handle = start(shop("body", error, **options))
    poke(handle, "body")
    with pytest.raises((Blocked, WorkflowFailed)):
        handle.result()
    status = handle.info().status
    assert ("refund" in scheduled(handle)) == (status == "failed")
    return status


@pytest.mark.parametrize("kind", sorted(BUGS, key=str))
def test_each_class_of_bug_blocks(start, kind):
    assert ending_of(start, kind("slip")) == "blocked"


class NoSuchSku(KeyError):
    pass


@pytest.mark.parametrize(
    ("error", "fail_on", "status"),
    [
        (NoSuchSku(), (), "failed"),
        (ValueError(), (), "failed"),
        (BadValue("my own"), (), "failed"),
        (KeyError(), (KeyError,), "failed"),
        (KeyError(), LookupError, "failed"),
        (TypeError(), [KeyError], "blocked"),
        (ExceptionGroup("", [KeyError(), ExceptionGroup("", [TypeError()])]), (), "blocked"),
        (ExceptionGroup("", [KeyError(), ValueError()]), (), "failed"),
        (ExceptionGroup("", [KeyError(), TypeError()]), (KeyError,), "failed"),
    ],
    ids=repr,
)
def test_what_counts_as_a_bug(start, error, fail_on, status):
    assert ending_of(start, error, fail_on=fail_on) == status


def test_fail_on_takes_only_exception_classes():
    with pytest.raises(BadValue, match="fail_on of workflow 'order' must list exception classes"):
        shop("body", None, fail_on=["KeyError"])


def test_adding_the_error_to_fail_on_ends_a_blocked_instance(start):
    assert ending_of(start, KeyError()) == "blocked"
    reaches(start(shop("body", KeyError(), fail_on=KeyError)), "failed")


def test_a_call_that_cannot_be_made_blocks(start):
    @activity
    def typed(count: int): ...

    with pytest.raises(Blocked, match=r"BadValue: typed.. argument count"):
        start(workflow(lambda ctx: typed("one"), name="flow")()).result()


def test_an_update_result_that_cannot_be_stored_blocks(start):
    @workflow
    async def flow(ctx):
        ctx.on_update("get", object)
        await ctx.receive("never")

    with pytest.raises(Blocked, match="BadValue: the result of update 'get'"):
        start(flow()).update("get")


def test_a_bug_in_an_activity_is_an_ordinary_failure(start):
    typo = activity(lambda: {}["sku"], name="typo")
    with pytest.raises(WorkflowFailed, match="KeyError"):
        start(workflow(lambda ctx: typo(), name="flow")(), typo).result()


def test_a_bug_that_is_caught_inside_its_branch_is_none(start):
    async def careful():
        try:
            return {}["sku"]
        except KeyError:
            return "default"

    assert start(workflow(lambda ctx: ctx.spawn(careful()), name="flow")()).result() == "default"


async def tidy():
    await echo("tidied")


child = workflow(lambda ctx: None, name="child")


@pytest.mark.parametrize(
    ("response", "status"),
    [
        (lambda ctx, early: echo("alert"), "failed"),
        (lambda ctx, early: early, "failed"),
        (lambda ctx, early: ctx.call(early), "failed"),
        (lambda ctx, early: ctx.gather(early), "failed"),
        (lambda ctx, early: ctx.race(early), "failed"),
        (lambda ctx, early: ctx.gather(tidy(), tidy(), limit=1), "failed"),
        (lambda ctx, early: ctx.spawn(tidy()), "failed"),
        (lambda ctx, early: child(), "failed"),
        (lambda ctx, early: ctx.send("it", "note"), "failed"),
        (lambda ctx, early: ctx.sleep(0), "blocked"),
        (lambda ctx, early: ctx.record(int), "blocked"),
    ],
)
def test_an_error_that_the_code_has_dealt_with_is_an_ordinary_one(start, response, status):
    @workflow
    async def flow(ctx):
        early = echo("made before the error")
        early.used = True
        try:
            {}["sku"]
        except KeyError:
            await response(ctx, early)
            raise

    reaches(start(flow(), child), status)


def test_dealing_with_one_error_does_not_excuse_the_next(start):
    @workflow
    def flow(ctx):
        try:
            {}["sku"]
        except KeyError:
            yield echo("alert")
            None.name  # noqa: B018

    with pytest.raises(Blocked, match="AttributeError"):
        start(flow()).result()


def test_cancelling_while_handling_an_error_does_not_deal_with_it(start, gates):
    @workflow
    async def flow(ctx):
        task = ctx.call(Gates.wait("a"))
        try:
            await ctx.receive("go")
            {}["sku"]
        finally:
            task.cancel()

    handle = start(flow())
    gates.reach("a")
    handle.send("go")
    reaches(handle, "blocked")
    assert not gates.told


@workflow
async def account(ctx, with_undo):
    async def deposit(is_good):
        await ctx.receive("book")
        await (echo if is_good else fail)("booking")

    if with_undo:
        ctx.undo(echo("refund"))
    ctx.on_signal("deposit", deposit)
    ctx.on_update("deposit", deposit)
    if await ctx.receive("close") == "continue":
        ctx.continue_as_new(account(with_undo))


@pytest.mark.parametrize(
    ("with_undo", "close"),
    [(False, None), (True, None), (False, "return"), (True, "return"), (False, "continue")],
)
def test_a_signal_handlers_failure_is_the_workflows(start, with_undo, close):
    handle = start(account(with_undo))
    handle.send("deposit", False)
    if close:
        handle.send("close", close)
    handle.send("book")
    with pytest.raises(WorkflowFailed) as raised:
        handle.result()
    assert raised.value.matches(ActivityFailed, ValueError)
    assert scheduled(handle) == ["booking", *["refund"] * with_undo]
    assert handle.info().notes == []


def test_a_handlers_failure_can_be_redriven(start):
    is_up = []
    book = activity(lambda: is_up[0], name="book")

    @workflow
    async def flow(ctx):
        booked = []

        async def deposit():
            booked.append(await book())

        ctx.on_signal("deposit", deposit)
        await ctx.wait_until(lambda: booked)
        return booked

    handle = start(flow(), book)
    handle.send("deposit")
    reaches(handle, "failed")
    is_up.append("booked")
    handle.redrive()
    assert handle.result() == ["booked"]


def test_an_update_handlers_failure_is_its_own(start):
    handle = start(account(True))
    handle.send("book")
    with pytest.raises(UpdateFailed):
        handle.update("deposit", False)
    handle.send("close")
    assert handle.result() is None


def test_a_handler_that_is_cancelled_with_its_run_is_no_failure(start):
    handle = start(account(True))
    handle.send("deposit", True)
    handle.cancel()
    with pytest.raises(WorkflowCancelled):
        handle.result()


@pytest.mark.parametrize("in_branch", [False, True])
@pytest.mark.parametrize(
    ("also", "status"), [(None, "cancelled"), (OSError(), "failed"), (KeyError(), "blocked")]
)
def test_cancellation_is_seen_through_a_group(start, in_branch, also, status):
    async def wait(ctx):
        try:
            await ctx.receive("never")
        except Cancelled as error:
            raise BaseExceptionGroup("", [error, *filter(None, [also])]) from None

    @workflow
    async def flow(ctx):
        task = ctx.spawn(wait(ctx)) if in_branch else wait(ctx)
        try:
            await task
        except Cancelled:
            await task

    handle = start(flow())
    handle.cancel()
    reaches(handle, status)


class Order(pydantic.BaseModel):
    paid: bool = False


class Line(pydantic.BaseModel):
    count: int
    part: "Line | None" = None


class Rounded(Order):
    @pydantic.field_serializer("paid")
    def misspelt(self, value):
        return value.rael


class Checked(Order, validate_assignment=True):
    pass


class Fixed(Order, frozen=True):
    pass


@pytest.mark.parametrize(
    ("act", "status"),
    [
        (lambda: setattr(Order(), "piad", True), "blocked"),
        (lambda: setattr(Checked(), "piad", True), "blocked"),
        (lambda: setattr(Fixed(), "paid", True), "blocked"),
        (lambda: Decimal(0) / 0, "blocked"),
        (lambda: Decimal(5) % 0, "blocked"),
        (lambda: compile("if", "late.py", "exec"), "blocked"),
        (lambda: [key for key, _ in [(1, 2, 3)]], "blocked"),
        (lambda: f"{1.5:d}", "blocked"),
        (lambda: "{:.2d}".format(5), "blocked"),  # noqa: UP032
        (lambda: [d.pop(key) for d in [{1: 1, 2: 2}] for key in d], "blocked"),
        (lambda: echo("sent") != "sent", "blocked"),
        (lambda: datetime.strptime("2030", "%Q"), "blocked"),
        (lambda: datetime.strptime("soon", "%Y"), "failed"),
        (lambda: struct.pack("<Z", 1), "blocked"),
        (lambda: struct.pack("<B", 999), "failed"),
        (lambda: pydantic.create_model("Receipt", line=("Lnie", ...))(line=1), "blocked"),
        (lambda: Rounded().model_dump(), "blocked"),
        (lambda: Line(cnt=1), "blocked"),
        (lambda: re.compile("("), "blocked"),
        (lambda: Line(**json.loads("{}")), "failed"),
        (lambda: Line.model_validate({}), "failed"),
        (lambda: Line(count=1, part={}), "failed"),
        (lambda: int("five"), "failed"),
        (lambda: setattr(Checked(), "paid", "perhaps"), "failed"),
        (lambda: Order(paid="perhaps"), "failed"),
        (lambda: Decimal("five"), "failed"),
    ],
)
def test_a_mistake_blocks_whatever_class_a_library_gives_it_and_bad_data_fails(start, act, status):
    @workflow
    def flow(ctx):
        act()

    handle = start(flow())
    with pytest.raises((Blocked, WorkflowFailed)):
        handle.result()
    assert handle.info().status == status


def test_a_bug_in_a_recorded_function_that_waits_in_a_gather_runs_again_once_fixed(open_engine):
    def release(name):
        @workflow(name="flow")
        async def flow(ctx):
            return await ctx.gather(ctx.record(lambda: getattr("a", name)()), echo(1))

        return flow

    handle = open_engine(buggy := release("uper"), echo).start(buggy(), id="a")
    reaches(handle, "blocked")
    assert open_engine(release("upper"), echo).get("a").result() == ["A", 1]


def test_a_fixed_instance_shows_as_running_while_it_works_off_its_backlog(open_engine):
    def release(name):
        @workflow(name="flow")
        async def flow(ctx):
            seen = []
            ctx.on_signal("reading", lambda value: getattr(seen, name)(value))
            await ctx.wait_until(lambda: len(seen) == 5_000)

        return flow

    handle = open_engine(buggy := release("apend")).start(buggy(), id="a")
    handle.send_many("reading", range(5_000))
    reaches(handle, "blocked")
    statuses, put = [], WritableTables.put_record
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            WritableTables,
            "put_record",
            lambda *given: statuses.append(given[-1].status) or put(*given),
        )
        reaches(open_engine(release("append")).get("a"), "completed")
    assert "running" in statuses
