import pytest

from durable_actors import (
    BadValue,
    Blocked,
    Context,
    Refused,
    Retry,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from tests.waiting import until


@activity(retry=Retry(attempts=None))
def inflate(data: bytes, result: int, checkpoint: int) -> bytes:
    current_activity().heartbeat(bytes(checkpoint))
    return bytes(result)


@workflow
async def sized(ctx: Context, argument=0, result=0, checkpoint=0, own=0) -> bytes:
    await inflate(bytes(argument), result, checkpoint)
    return bytes(own)


@workflow
async def deaf(ctx: Context, data: bytes = b"") -> None:
    await ctx.receive("never")


@workflow
async def endless(ctx: Context) -> None:
    while True:
        await ctx.sleep(0)


CODE = (inflate, sized, deaf, endless)


@pytest.mark.parametrize("where", ["argument", "result", "checkpoint", "own"])
def test_a_value_over_the_limit_fails_and_is_not_retried(open_engine, where):
    handle = open_engine(*CODE, max_value_size=1000).start(sized(**{where: 2000}))
    with pytest.raises(WorkflowFailed, match="max_value_size") as caught:
        handle.result()
    assert caught.value.matches(BadValue)


def test_a_start_or_signal_over_the_limit_changes_nothing(open_engine):
    engine = open_engine(*CODE, max_value_size=1000)
    handle, big = engine.start(deaf()), bytes(2000)
    for action in (
        lambda: engine.start_many([deaf(), deaf(big)]),
        lambda: engine.start(deaf(), signal=("s", big)),
        lambda: handle.send("s", big),
    ):
        with pytest.raises(BadValue, match="max_value_size"):
            action()
    assert [info.unread_signals for info in engine.instances()] == [{}]


@pytest.mark.parametrize("limit", ["max_unread_signals", "max_events"])
@pytest.mark.parametrize(("stop", "status"), [("cancel", "cancelled"), ("terminate", "terminated")])
def test_a_limit_refuses_signals_but_no_cancel_terminate_or_purge(open_engine, limit, stop, status):
    engine = open_engine(*CODE, **{limit: 5})
    handle = engine.start(deaf())
    with pytest.raises(Refused, match=limit):
        for _ in range(6):
            handle.send("s")
    getattr(handle, stop)()
    assert handle.info().status == status
    handle.purge()
    assert not list(engine.instances())


@pytest.mark.parametrize("restart", [False, True])
def test_a_run_with_too_many_events_is_blocked_and_can_be_cancelled(open_engine, restart):
    handle = open_engine(*CODE, max_events=20).start(endless())
    with pytest.raises(Blocked, match="max_events"):
        handle.result()
    if restart:
        handle = open_engine(*CODE, max_events=20).get(handle.id)
    handle.cancel()
    until(lambda: handle.info().status == "cancelled")
