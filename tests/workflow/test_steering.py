import pytest

from durable_actors import InstanceClosed, Refused, Retry, activity, current_activity, workflow
from tests.waiting import until, waiting_on
from tests.workflow.scene import LONG, Gates, echo, reaches, recorded, scheduled

SLOWLY = Retry(attempts=2, first_delay=LONG, max_delay=LONG)


@activity(retry=SLOWLY)
def second_time():
    return 1 / (current_activity().attempt - 1)


@workflow
async def retrying(ctx):
    return await second_time()


def backs_off(handle):
    until(lambda: any(wait.attempt == 2 for wait in handle.info().waiting_on))


def test_a_paused_instance_keeps_what_comes_and_runs_no_code(start, gates):
    @workflow
    async def flow(ctx):
        return await echo([await Gates.wait("a"), await ctx.receive("go")])

    handle = start(flow())
    gates.reach("a")
    handle.pause()
    gates.opened.add("a")
    recorded(handle, "activity_completed")
    handle = start(flow())
    handle.send("go", 1)
    with pytest.raises(Refused, match="paused"):
        handle.update("any")
    assert (handle.info().status, scheduled(handle)) == ("paused", ["a"])
    handle.resume()
    assert handle.result() == ["a", 1]
    with pytest.raises(InstanceClosed):
        handle.pause()


def test_a_pause_holds_a_queued_activity_back(start, gates):
    flow = workflow(lambda ctx: Gates.wait("a"), name="flow")
    other = workflow(lambda ctx: Gates.wait("b"), name="other")
    gates.opened.update("ab")
    start(flow(), threads=0).pause()
    handle = start(flow(), other)
    start.engine.start(other()).result()
    assert gates.entered == ["b"]
    handle.resume()
    assert handle.result() == "a"


def test_a_cancel_waits_for_the_end_of_a_pause(start):
    handle = start(workflow(lambda ctx: ctx.receive("go"), name="flow")())
    handle.pause()
    handle.cancel()
    assert handle.info().status == "paused"
    handle.resume()
    reaches(handle, "cancelled")


def test_retry_now_ends_a_back_off(start):
    backs_off(start(retrying(), second_time))
    handle = start(retrying(), second_time)
    assert (handle.retry_now(), handle.result(), handle.retry_now()) == (1, 1, 0)


def test_retry_now_reaches_every_waiting_activity_and_run(start):
    failing = workflow(lambda ctx: int("x"), name="failing", retry=SLOWLY)
    code = failing(), retrying, second_time
    waiting_on(start(*code), "start")
    for handle in start.engine.start_many({name: retrying() for name in "ab"}):
        backs_off(handle)
    handle = start(*code)
    assert start.engine.retry_now() == 3
    assert [start.engine.get(name).result() for name in "ab"] == [1, 1]
    reaches(handle, "failed")
