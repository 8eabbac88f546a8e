import asyncio
import enum
import time
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

from durable_actors import (
    ActivityFailed,
    Flow,
    NonRetryable,
    Retry,
    RetryLater,
    TimedOut,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from tests.waiting import until

QUICKLY = Retry(attempts=3, first_delay=0.01)


class Colour(enum.Enum):
    RED = "red"


@dataclass
class Order:
    colour: Colour
    prices: dict[int, Decimal]


class Declined(ValueError):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


@activity
def echo(value):
    return value


@workflow
async def relay(ctx, value):
    return await echo(value)


@workflow
async def attempt(ctx, name, options):
    """What a workflow sees of an activity: its result, or how it failed."""
    try:
        return await ctx.call(activity.named(name)(), **options)
    except ActivityFailed as error:
        return "timed out" if error.matches(TimedOut) else (error.failure.type, error.attempts)


def outcome(host, definition, **options):
    return host.run(attempt(definition.name, options), definition)


def test_plain_values_keep_their_types(host):
    moment = datetime(2030, 1, 2, tzinfo=timezone(timedelta(hours=2)))
    values = [None, 2**80, b"\0", "caf\udce9", (1, 2), {3}, {(1,): 2.5}, moment, Decimal("1.10")]
    values += [UUID(int=7), Path("a/b"), timedelta(days=1)]
    assert repr(host.run(relay(values), echo)) == repr(values)


def test_classes_are_rebuilt_from_annotations(host):
    @activity
    def discount(order: Order) -> Order:
        return Order(order.colour, {key: price / 2 for key, price in order.prices.items()})

    @workflow
    async def sell(ctx, order: Order) -> list[Order]:
        return [order, await discount(order)]

    order = Order(Colour.RED, {1: Decimal(3)})
    assert host.run(sell(order), discount) == [order, Order(Colour.RED, {1: Decimal("1.5")})]


def test_a_generator_is_a_workflow(host):
    @workflow
    def generated(ctx) -> Flow[list]:
        return [(yield echo(1)), (yield [echo(2), echo(3)])]

    assert host.run(generated(), echo) == [1, [2, 3]]


def test_a_plain_function_is_a_workflow(host):
    @workflow
    def plain(ctx, number, factor=2):
        return number * factor

    assert host.run(plain(number=21)) == 42


def test_an_async_activity_runs_on_a_loop(host):
    @activity
    async def on_loop():
        return await asyncio.sleep(0, current_activity().attempt)

    assert outcome(host, on_loop) == 1


def test_a_method_activity_has_its_object(host):
    class Till:
        total = 40

        @activity
        def add(self, amount: int) -> int:
            return self.total + amount

    @workflow
    async def pay(ctx):
        return await Till.add(2)

    assert host.run(pay(), Till()) == 42


def test_an_activity_knows_who_called_it(host):
    @activity
    def caller():
        return current_activity().instance_id, current_activity().run_id

    @workflow
    async def ask(ctx):
        return await caller() == (ctx.instance_id, ctx.run_id)

    assert host.run(ask(), caller) is True


def test_there_is_no_retry_unless_asked_for(host):
    @activity
    def broken():
        raise KeyError

    assert outcome(host, broken) == ("KeyError", 1)


def test_retries_go_on_until_one_succeeds(host):
    seen = []

    @activity(retry=QUICKLY)
    def flaky():
        seen.append((current_activity().attempt, current_activity().last_attempt))
        if len(seen) < 3:
            raise OSError
        return "done"

    assert outcome(host, flaky) == "done"
    assert seen == [(1, False), (2, False), (3, True)]


def test_retries_run_out(host):
    @activity(retry=QUICKLY)
    def broken():
        raise OSError

    assert outcome(host, broken) == ("OSError", 3)


def test_never_stops_retries_for_subclasses_too(host):
    @activity(retry=Retry(first_delay=0.01, never=(ValueError,)))
    def charge():
        raise Declined(51)

    assert outcome(host, charge) == ("Declined", 1)


def test_non_retryable_stops_retries(host):
    @activity(retry=QUICKLY)
    def hopeless():
        raise NonRetryable("no")

    assert outcome(host, hopeless) == ("NonRetryable", 1)


def test_a_result_that_cannot_be_stored_is_not_retried(host):
    @activity(retry=QUICKLY)
    def odd():
        return object()

    assert outcome(host, odd) == ("BadValue", 1)


@pytest.mark.parametrize("limit", ["timeout", "total_timeout", "heartbeat_timeout"])
def test_a_stuck_activity_times_out(host, gate, limit):
    @activity
    def stuck():
        gate.wait()

    assert outcome(host, stuck, **{limit: 0.1}) == "timed out"


def test_total_timeout_ends_endless_retries(host):
    @activity(retry=Retry(attempts=None, first_delay=0.01))
    def broken():
        raise OSError

    assert outcome(host, broken, total_timeout=0.2) == "timed out"


def test_queue_timeout_ends_the_wait_for_a_worker(host):
    options = {"queue": "unserved", "queue_timeout": 0.1}
    assert host.run(attempt("elsewhere", options)) == "timed out"


def test_an_attempt_that_timed_out_is_told_and_retried(host):
    told = []

    @activity(retry=QUICKLY, timeout=0.5)
    def slow_at_first():
        this = current_activity()
        if this.attempt == 1:
            told.append(until(lambda: this.cancelled))
        return this.attempt

    assert outcome(host, slow_at_first) == 2
    until(lambda: told)


def test_heartbeats_keep_an_activity_alive_past_their_timeout(host):
    @activity(heartbeat_timeout=1)
    async def steady():
        for _ in range(26):
            current_activity().heartbeat()
            await asyncio.sleep(0.05)
        return "done"

    assert outcome(host, steady) == "done"


def test_a_retry_begins_at_the_last_checkpoint(host):
    seen = []

    @activity(retry=QUICKLY)
    def copy():
        this = current_activity()
        seen.append(this.checkpoint)
        this.heartbeat(("begun", this.attempt))
        this.heartbeat(("copied", this.attempt))
        raise OSError

    outcome(host, copy)
    assert seen == [None, ("copied", 1), ("copied", 2)]


def test_a_key_is_shared_by_attempts_and_not_by_calls(host):
    keys = []

    @activity(retry=QUICKLY)
    def charge():
        keys.append(current_activity().key)
        if current_activity().attempt == 1:
            raise OSError

    @workflow
    async def twice(ctx):
        await charge()
        await charge()

    host.run(twice(), charge)
    assert keys[0] == keys[1] != keys[2] == keys[3]


def test_a_failure_reaches_the_client_whole(host):
    @activity
    def charge():
        raise Declined(51) from KeyError("card")

    @workflow
    async def pay(ctx):
        await charge()

    with pytest.raises(WorkflowFailed) as raised:
        host.run(pay(), charge)
    assert raised.value.matches(ValueError)
    assert not raised.value.matches(OSError)
    failure = raised.value.failure.cause
    assert (failure.type, failure.message) == ("Declined", "declined with 51")
    assert (failure.data, failure.cause.type) == ({"code": 51}, "KeyError")
    assert "in charge" in failure.traceback


def test_an_activity_can_ask_for_a_longer_wait_than_its_policy_gives(host):
    times = []

    @activity(retry=Retry(attempts=2, first_delay=0.001))
    def busy():
        times.append(time.monotonic())
        if len(times) == 1:
            raise RetryLater("busy", after=1.5)

    @workflow
    async def patient(ctx):
        await busy()

    host.run(patient(), busy)
    assert times[1] - times[0] >= 1.4
