"""What a cluster cannot keep is refused by name, and what only a cluster can meet."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import Refused, Unreachable, activity, workflow
from tests.conformance.hosts import PATIENCE, Temporal
from tests.conformance.test_messages import add, counter, double
from tests.waiting import until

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


def test_a_server_that_is_not_there_is_unreachable(dead_address):
    with pytest.raises(Unreachable, match=dead_address), Temporal(dead_address).client() as client:
        client.start(waiter())


def test_the_command_line_names_a_server_that_is_not_there(shell, dead_address):
    shell.write("app.py", "from durable_actors import workflow\n@workflow\ndef w(ctx): ...")
    process = shell.start("run", "app.py", "w", "--temporal", dead_address)
    assert dead_address in process.communicate()[1]
    assert process.returncode != 0
    assert not (shell.folder / "state").exists()
