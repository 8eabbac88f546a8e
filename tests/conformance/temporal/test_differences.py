"""What a cluster cannot keep is refused by name, and what only a cluster can meet."""

import asyncio
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from types import SimpleNamespace

import pytest

from durable_actors import (
    AlreadyExists,
    NotFound,
    Refused,
    Unreachable,
    UpdateRejected,
    activity,
    current_activity,
    workflow,
)
from tests.conformance.hosts import PATIENCE, Temporal
from tests.conformance.test_messages import add, counter, double
from tests.waiting import kinds, until, waiting_on

pytestmark = pytest.mark.temporal


@pytest.fixture
def host(temporal):
    return temporal


@pytest.fixture
def dead_address():
    """Bound, so that nothing else can take it, and not listening."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@workflow
async def waiter(ctx):
    await ctx.receive("go")


@pytest.mark.parametrize("method", ["pause", "redrive", "retry_now"])
def test_steering_that_temporal_lacks_is_refused(host, method):
    handle = host.start(waiter())
    with pytest.raises(Refused, match=method):
        getattr(handle, method)()
    assert handle.info().status == "running"


@pytest.mark.parametrize("option, value", [("concurrency", 1), ("rate", (1, 1))])
def test_limits_across_workers_are_refused_at_start_up(host, option, value):
    @activity(**{option: value})
    def limited():
        pass

    with pytest.raises(Refused, match=option):
        host.open(limited)


@pytest.mark.parametrize("setting, value", [("max_size", 1 << 30), ("keep_runs", 5)])
def test_a_stores_settings_are_refused_at_start_up(host, setting, value):
    with pytest.raises(Refused, match=setting):
        host.open(waiter, **{setting: value})


@pytest.mark.parametrize(
    "cron, what",
    [("0 0 13 * fri", "both a day"), ("0 0 L * *", "L or #"), ("0 0 * * mon#2", "L or #")],
)
def test_cron_that_temporal_reads_otherwise_is_refused(host, cron, what):
    with pytest.raises(Refused, match=what):
        host.open(waiter).schedules.create(host.id("odd"), waiter(), cron=cron)


@pytest.mark.parametrize(
    "plan, what",
    [
        ({"cron": "0,1 0 1 6 *", "overlap": "allow"}, "unevenly spaced"),
        ({"cron": "* * * * 1-5", "overlap": "queue"}, "unevenly spaced"),
        ({"cron": "0 9 * * *", "tz": "Europe/Oslo", "overlap": "allow"}, "unevenly spaced"),
        ({"every": 60, "catch_up": "all"}, "give overlap='queue'"),
        ({"cron": "30 2 * * *", "tz": "Europe/Oslo"}, "daylight saving"),
        ({"cron": "0 1 1 11 *", "tz": "America/New_York"}, "daylight saving"),
    ],
)
def test_a_schedule_that_would_fire_too_often_or_too_seldom_is_refused(host, plan, what):
    with pytest.raises(Refused, match=what):
        host.open(waiter).schedules.create(host.id("odd"), waiter(), **plan)


@pytest.mark.parametrize(
    "plan, least, most",
    [
        ({"cron": "0,1 0 1 6 *"}, timedelta(days=366), timedelta.max),
        ({"cron": "0 0 29 2 *", "overlap": "cancel"}, timedelta(days=8 * 366), timedelta.max),
        ({"cron": "0 3 * * *", "tz": "Europe/Oslo"}, timedelta(hours=25), timedelta.max),
        ({"cron": "0 */6 * * *", "overlap": "allow"}, timedelta(hours=6), timedelta(hours=6)),
        ({"cron": "@hourly", "catch_up": "none"}, timedelta(seconds=90), timedelta(seconds=90)),
    ],
)
def test_the_catch_up_window_holds_the_times_that_are_to_fire(host, plan, least, most):
    host.open(waiter).schedules.create(name := host.id("timed"), waiter(), **plan)
    found = host.with_sdk(lambda sdk: sdk.get_schedule_handle(name).describe())
    assert least <= found.schedule.policy.catchup_window <= most


def test_a_batch_whose_id_is_taken_while_it_starts_says_how_far_it_came(host, monkeypatch):
    from durable_actors.temporal.client.starts import Starts

    @workflow
    def rival(ctx):
        pass

    engine, create = host.open(waiter, rival), Starts._create
    first, last = host.id("first"), host.id("last")

    async def create_after_rival(self, new, *rest):
        if new.id == first:
            await asyncio.to_thread(engine.start, rival(), last)
        return await create(self, new, *rest)

    monkeypatch.setattr(Starts, "_create", create_after_rival)
    with pytest.raises(AlreadyExists, match=f"first 1 of the 2 instances .* up to '{first}'"):
        engine.start_many({first: waiter(), last: waiter()})


@pytest.mark.parametrize("trouble", ["refusal", "close"])
def test_a_batch_that_is_cut_short_names_the_ids_that_were_made_for_it(host, monkeypatch, trouble):
    from temporalio.service import RPCError, RPCStatusCode

    from durable_actors.temporal.client.starts import Starts

    create, tried = Starts._create, []

    async def create_three(self, new, *rest):
        tried.append(new.id)
        if len(tried) <= 3:
            return await create(self, new, *rest)
        if trouble == "refusal":
            raise RPCError("over the quota", RPCStatusCode.PERMISSION_DENIED, b"")
        return await asyncio.Future()

    monkeypatch.setattr(Starts, "_create", create_three)
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(host.open(waiter).start_many, [waiter() for _ in range(5)])
        until(lambda: len(tried) == 4)
        if trouble == "close":
            host.close()
        error = starting.exception()
    assert type(error) is (Refused if trouble == "refusal" else Unreachable)
    assert f"perhaps {tried[3]!r}. Their ids are {str(tried[:3])[1:-1]}" in str(error)
    engine = host.open(waiter)
    assert [engine.get(each).info().status for each in tried[:3]] == ["running"] * 3


def test_a_call_waits_while_the_only_worker_has_a_namesake(host, caplog):
    @workflow
    async def flow(ctx):
        return await twice(2)

    twice = double

    def elsewhere():
        def double(value):
            return "another result"

        double.__module__ = "another_module"
        return activity(double)

    with host.make([elsewhere()]):
        handle = host.open(flow, double, threads=0).start(flow())
        until(lambda: "has one in 'another_module' with other code" in caplog.text, PATIENCE)
    with host.make([double]):
        assert handle.result(PATIENCE) == 4


def test_an_instance_is_blocked_while_the_only_engine_has_a_namesake(host):
    def elsewhere():
        async def waiter(ctx):
            return "another result"

        waiter.__module__ = "another_module"
        return workflow(waiter)

    with host.client() as client:
        with host.make([elsewhere()]):
            handle = client.start(waiter(), signal=("go", None))
            until(lambda: "'another_module' with other code" in handle.info().reason, PATIENCE)
        host.open(waiter)
        until(lambda: handle.info().closed, PATIENCE)
        assert handle.result() is None


@pytest.mark.parametrize("cache_size", [0, 1])
def test_runs_that_drive_each_other_out_of_the_cache_keep_their_answers(host, cache_size):
    begun = []

    @workflow
    async def counted(ctx):
        begun.append(ctx.instance_id)
        added = []

        async def add_twice(amount: int) -> int:
            added.append(await double(amount))
            return sum(added)

        ctx.on_update(add, add_twice)
        await ctx.receive("stop")

    engine = host.open(counted, double, cache_size=cache_size)
    handles = [engine.start(counted()) for _ in range(16)]
    twice = [each for each in handles for _ in range(2)]
    with ThreadPoolExecutor(4) as pool:
        sums = pool.map(lambda each: each.update(add, 1, timeout=PATIENCE), twice * 3)
        assert sorted(sums) == sorted([2, 4, 6, 8, 10, 12] * len(handles))
    assert len(begun) > 2 * len(handles), "they were not replayed"


def test_a_late_cancel_of_a_marker_does_not_stop_a_worker_whose_warnings_are_errors(host):
    from temporalio.worker._activity import _ActivityWorker

    host.open(counter, double)
    idle = SimpleNamespace(_running_activities={})
    # No test can time the eviction that causes it, so this one calls the SDK as its core would.
    cancel = partial(_ActivityWorker._handle_cancel_activity_task, idle, cancel=None)
    cancel(b"local_act_\x07\x00\x00\x00")
    with pytest.raises(UserWarning, match="Cannot find activity"):
        cancel(b"any other")


def test_an_activity_sends_two_heartbeats_to_a_lease_however_often_it_beats(host, monkeypatch):
    from temporalio import activity as sdk

    sent, real, lease = [], sdk.heartbeat, 4
    monkeypatch.setattr(sdk, "heartbeat", lambda *details: (sent.append(1), real(*details)))

    @activity
    def busy() -> float:
        began = time.monotonic()
        until(lambda: current_activity().heartbeat(time.monotonic()) or len(sent) == 3)
        return time.monotonic() - began

    @workflow
    async def flow(ctx) -> float:
        await double(1)
        assert not sent
        return await busy()

    assert host.open(flow, busy, double, lease=lease).start(flow()).result(PATIENCE) > lease
    assert len(sent) == 3


def test_a_worker_that_closes_stores_the_checkpoint_that_no_heartbeat_has_carried(host):
    begun = threading.Event()

    @activity
    def resumed() -> str:
        this = current_activity()
        if this.checkpoint is None:
            this.heartbeat("half way")
            begun.set()
            until(lambda: this.cancelled)
        return this.checkpoint

    @workflow
    async def flow(ctx) -> str:
        return await resumed()

    handle = host.open(flow, resumed, lease=600).start(flow())
    until(begun.is_set)
    begun.clear()
    assert host.open(flow, resumed).get(handle.id).result(PATIENCE) == "half way"
    assert not begun.is_set()


def test_a_worker_with_only_async_activities_runs_many_at_once(host):
    everyone = asyncio.Barrier(130)

    @activity
    async def meet():
        await everyone.wait()

    @workflow
    async def flow(ctx):
        return len(await ctx.gather(*[meet() for _ in range(everyone.parties)]))

    assert host.run(flow(), meet) == everyone.parties


def is_admitted(address, instance_id, key):
    """Whether the server holds the update, which it does before any worker has seen it."""
    from temporalio.api.workflowservice.v1 import PollWorkflowExecutionUpdateRequest
    from temporalio.client import Client
    from temporalio.service import RPCError, RPCStatusCode

    async def ask():
        update = {"workflow_execution": {"workflow_id": instance_id}, "update_id": key}
        request = PollWorkflowExecutionUpdateRequest(namespace="default", update_ref=update)
        service = (await Client.connect(address)).workflow_service
        try:
            await service.poll_workflow_execution_update(request)
        except RPCError as error:
            if error.status is not RPCStatusCode.NOT_FOUND:
                raise
            return False
        return True

    return asyncio.run(ask())


def test_an_update_that_arrives_before_any_worker_is_answered(host):
    with ThreadPoolExecutor() as pool, host.client() as client:
        handle = client.start(counter())
        answer = pool.submit(handle.update, add, 1, key="early", timeout=PATIENCE)
        until(lambda: is_admitted(host.address, handle.id, "early"))
        host.open(counter, double)
        assert answer.result() == 2


@workflow
async def shop(ctx):
    def check():
        if not stock:
            raise ValueError("sold out")

    stock = []
    ctx.on_signal("stock", stock.append)
    ctx.on_update("buy", lambda: stock.pop(), validate=check)
    await ctx.receive("end")


def test_the_key_of_an_update_that_was_rejected_late_can_be_used_again(host):
    with ThreadPoolExecutor() as pool, host.client() as client:
        handle = client.start(shop())
        # Behind the start, it cannot be validated until Temporal has accepted it.
        early = pool.submit(handle.update, "buy", key="k", timeout=PATIENCE)
        until(lambda: is_admitted(host.address, handle.id, "k"))
        host.open(shop)
        with pytest.raises(UpdateRejected, match="sold out"):
            early.result()
        assert "update_accepted" in kinds(handle)
        with pytest.raises(NotFound):
            handle.update_result("k")
        with pytest.raises(UpdateRejected, match="sold out"):
            handle.update("buy", key="k")
        for item in ("milk", "tea"):
            handle.send("stock", item)
        assert list(pool.map(lambda _: handle.update("buy", key="k"), range(3))) == ["tea"] * 3
        host.open(shop)
        assert (handle.update_result("k"), handle.update("buy")) == ("tea", "milk")
        handle.send("end")
        handle.result(PATIENCE)
        assert handle.update("buy", key="k") == "tea"


def test_a_server_that_is_not_there_is_unreachable(dead_address):
    with pytest.raises(Unreachable, match=dead_address), Temporal(dead_address).client() as client:
        client.start(waiter())


def test_the_command_line_names_a_server_that_is_not_there(shell, dead_address):
    shell.write("app.py", "from durable_actors import workflow\n@workflow\ndef w(ctx): ...")
    process = shell.start("run", "app.py", "w", "--temporal", dead_address)
    assert dead_address in process.communicate()[1]
    assert process.returncode != 0
    assert not (shell.folder / "state").exists()


def test_after_a_reset_only_the_same_call_has_the_same_key(host):
    keys = []

    @activity
    def charge(who: str) -> None:
        keys.append((who, current_activity().key))

    @workflow
    async def till(ctx):
        for who in await ctx.receive("orders"):
            await charge(who)
        await ctx.receive("never")

    async def reset(client):
        history = await client.get_workflow_handle(handle.id).fetch_history()
        signalled = next(
            each.event_id
            for each in history.events
            if each.HasField("workflow_execution_signaled_event_attributes")
        )
        request = ResetWorkflowExecutionRequest(
            namespace=client.namespace,
            workflow_execution=WorkflowExecution(workflow_id=handle.id),
            reset_reapply_exclude_types=[RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL],
            request_id="once",
        )
        request.workflow_task_finish_event_id = next(
            each.event_id
            for each in reversed(history.events[:signalled])
            if each.HasField("workflow_task_completed_event_attributes")
        )
        await client.workflow_service.reset_workflow_execution(request)

    from temporalio.api.common.v1 import WorkflowExecution
    from temporalio.api.enums.v1.reset_pb2 import RESET_REAPPLY_EXCLUDE_TYPE_SIGNAL
    from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest

    handle = host.start(till(), charge)
    waiting_on(handle, "signal")
    handle.send("orders", ["alice", "bob"])
    until(lambda: len(keys) == 2)
    host.with_sdk(reset)
    handle.send("orders", ["bob", "carol"])
    until(lambda: len(keys) == 4)
    assert keys[2] == keys[1]
    assert len({key for _, key in keys}) == 3
