import asyncio
from abc import ABC, abstractmethod
from dataclasses import dataclass

import pytest

from durable_actors import (
    ChildFailed,
    Context,
    NotFound,
    Refused,
    Retry,
    TimedOut,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.testing import Stuck, takes


@dataclass
class Image:
    version: str


@activity(retry=Retry(attempts=3, first_delay=10, jitter=0), timeout=600)
def flash(device: str, image: Image | None = None) -> str:
    raise AssertionError("the real one ran")


@workflow
async def update(ctx: Context, device: str, heartbeat_timeout: int | None = None) -> str:
    return await ctx.call(flash(device, image=Image("2")), heartbeat_timeout=heartbeat_timeout)


@workflow
async def fleet(ctx: Context, devices: list[str]) -> list[str]:
    return await ctx.gather(*(update(device) for device in devices))


def offsets(calls):
    return [(call.time - calls[0].time).total_seconds() for call in calls]


def slow(seconds):
    return lambda device, *rest, **more: takes(seconds) or device


def test_a_mock_keeps_the_options_and_types_and_each_attempt_is_recorded(virtual_engine):
    def flaky(device, image):
        if not current_activity().last_attempt:
            raise OSError("busy")
        return image.version

    engine = virtual_engine([update], mocks={flash: flaky})
    assert engine.start(update("a"), id="one").result() == "2"
    calls = engine.calls(flash)
    assert calls == engine.calls("flash") == [("a",)] * 3
    assert [call.attempt for call in calls] == [1, 2, 3]
    assert offsets(calls) == [0, 10, 30]
    assert len({call.key for call in calls}) == 1
    assert (calls[0].kwargs, calls[0].instance_id) == ({"image": Image("2")}, "one")


def test_an_async_mock_sees_its_activity(virtual_engine):
    async def mock(device, image):
        await asyncio.sleep(0)
        takes(5)
        return current_activity().key

    engine = virtual_engine([update, flash], mocks={"flash": mock})
    assert engine.start(update("a")).result() == engine.calls(flash)[0].key


def test_an_interface_and_names_without_code_can_be_mocked(virtual_engine):
    class Payments(ABC):
        @activity
        @abstractmethod
        def charge(self, amount: int) -> int: ...

    @workflow
    async def pay(ctx: Context) -> list[int]:
        return [
            await Payments.charge(1),
            await activity.named("far")(2),
            await workflow.named("away")(3),
        ]

    engine = virtual_engine([pay], mocks=dict.fromkeys([Payments.charge, "far", "away"], abs))
    assert engine.start(pay()).result() == [1, 2, 3]
    assert [engine.calls(it) for it in (Payments.charge, "far", "away")] == [[(1,)], [(2,)], [(3,)]]


def test_asking_for_calls_that_are_not_recorded_is_an_error(virtual_engine):
    engine = virtual_engine([update, flash])
    assert engine.calls(flash) == []
    for target in ("flsh", update):
        with pytest.raises(NotFound):
            engine.calls(target)


def test_a_mocked_child_runs_once_and_may_take_time(virtual_engine):
    engine = virtual_engine([fleet], mocks={update: slow(60)})
    start = engine.now
    assert engine.start(fleet(["a", "b"])).result() == ["a", "b"]
    assert engine.calls(update) == [("a",), ("b",)]
    assert (engine.now - start).seconds == 60


def test_a_parent_sees_the_error_of_a_mocked_child_as_the_childs_own(virtual_engine):
    @workflow
    async def careful(ctx: Context) -> tuple[str, int]:
        try:
            await ctx.call(update("a"), retry=Retry(attempts=2))
        except ChildFailed as error:
            return error.failure.type, error.attempts

    engine = virtual_engine([careful, update], mocks={"update": lambda device: {}[device]})
    assert engine.start(careful()).result() == ("KeyError", 2)


def test_a_slow_mock_times_out_and_goes_no_further(virtual_engine):
    def hang(device, image):
        takes(601)
        pytest.fail("it went on")

    engine = virtual_engine([update], mocks={flash: hang})
    with pytest.raises(WorkflowFailed, match="timeout of 600 s") as raised:
        engine.start(update("a")).result()
    assert raised.value.matches(TimedOut)
    assert offsets(engine.calls(flash)) == [0, 610, 1230]


def test_heartbeats_keep_an_attempt_alive_and_a_restart_resumes_at_its_checkpoint(virtual_engine):
    resumed = []

    def blocks(device, image):
        resumed.append(done := current_activity().checkpoint or 0)
        for block in range(done, 10):
            takes(60 if block == 7 and current_activity().attempt == 1 else 20)
            current_activity().heartbeat(block + 1)
        return "ok"

    engine = virtual_engine([update], mocks={flash: blocks})
    handle = engine.start(update("a", heartbeat_timeout=30))
    engine.advance(70)
    engine.restart()
    assert handle.result() == "ok"
    assert resumed == [0, 3, 7]
    assert [call.attempt for call in engine.calls(flash)] == [1, 1, 2]


@pytest.mark.parametrize(("seconds", "winner"), [(59, "flash"), (61, "timer")])
def test_a_mock_races_a_timer(virtual_engine, seconds, winner):
    @workflow
    async def hurry(ctx: Context) -> str:
        task = ctx.call(flash("a"))
        return "flash" if await ctx.race(task, ctx.sleep(60)) is task else "timer"

    engine = virtual_engine([hurry], mocks={flash: slow(seconds)})
    assert engine.start(hurry()).result() == winner


@pytest.mark.parametrize(
    ("limits", "settings", "starts"),
    [
        ({"concurrency": 2}, {}, [0, 0, 5, 5]),
        ({"rate": (3, 60)}, {}, [0, 0, 0, 60]),
        ({}, {"threads": 1}, [0, 5, 10, 15]),
    ],
)
def test_limits_hold(virtual_engine, limits, settings, starts):
    limited = activity(slow(5), name="limited", queue="radio", **limits)

    @workflow
    async def burst(ctx: Context) -> None:
        await ctx.gather(*(limited(n) for n in range(4)))

    engine = virtual_engine([burst, limited], **settings)
    engine.start(burst()).result()
    assert offsets(engine.calls(limited)) == starts


def test_a_mock_may_signal_and_may_not_wait(virtual_engine):
    @workflow
    async def ask(ctx: Context) -> str:
        await flash("a")
        return await ctx.receive("reply")

    def device(name):
        handle = engine.get(current_activity().instance_id)
        handle.send("reply", "pong")
        with pytest.raises(Stuck, match="cannot wait"):
            handle.result()
        with pytest.raises(Refused):
            engine.advance(1)
        return ""

    engine = virtual_engine([ask], mocks={flash: device})
    assert engine.start(ask()).result() == "pong"
    assert len(engine.calls(flash)) == 1


def test_a_mock_that_waits_for_a_cancel_is_stopped(virtual_engine):
    @activity
    def patient() -> None:
        while not current_activity().cancelled:
            takes(1)

    caller = workflow(lambda ctx: patient(), name="caller")
    with pytest.raises(Stuck, match="cannot wait for a cancel"):
        virtual_engine([caller, patient]).start(caller())


def test_takes_is_refused_outside_an_attempt():
    with pytest.raises(Refused):
        takes(1)
