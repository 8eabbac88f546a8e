"""Runs that began on Temporal under version 1 replay as they did, and finish."""

import asyncio
import json
import lzma
from pathlib import Path

import pytest

from durable_actors import Blocked, workflow
from durable_actors.model.settings import Settings
from durable_actors.workflow.registry import Registry
from tests.conformance import version_1
from tests.conformance.hosts import PATIENCE
from tests.conformance.version_1 import CODE, echo
from tests.waiting import waiting_on

pytestmark = pytest.mark.temporal


@pytest.fixture
def host(temporal):
    return temporal


def replay(code):
    """Whether each recorded history replays."""
    from temporalio.client import WorkflowHistory
    from temporalio.worker import Replayer, UnsandboxedWorkflowRunner

    from durable_actors.temporal.hosting.definitions import definition_of
    from durable_actors.temporal.hosting.host import HostServices
    from durable_actors.temporal.limits import HistoryLimit

    services = HostServices(
        Registry(code), Settings(), dict, lambda queue: None, HistoryLimit(), list
    )
    hosted = [definition_of(name, services) for name in services.registry.workflows]
    runs = json.loads(lzma.decompress(Path(__file__).with_name("version-1.json.xz").read_bytes()))

    async def check(run):
        replayer = Replayer(workflows=hosted, workflow_runner=UnsandboxedWorkflowRunner())
        history = WorkflowHistory.from_json(run["id"], run["history"])
        result = await replayer.replay_workflow(history, raise_on_replay_failure=False)
        return result.replay_failure is None

    return [asyncio.run(check(run)) for run in runs]


def test_recorded_histories_replay():
    assert replay(CODE) == [True, True, True]


def test_recorded_histories_do_not_replay_with_other_code():
    @workflow(name="retried")
    async def changed(ctx):
        await echo(1)

    code = [changed if each is version_1.retried else each for each in CODE]
    assert replay(code) == [True, False, False]


def begin_under_version_1(host, monkeypatch, call, *code):
    """With no journal, a run that does not use `ctx.record` has the history of version 1."""
    with monkeypatch.context() as patch:
        patch.setattr(
            "durable_actors.temporal.hosting.stepper._journal_begins", lambda position: False
        )
        handle = host.start(call, *code)
        handle.send("raise")
        waiting_on(handle, "signal", "go")
        host.close()
    return handle.id


@workflow
async def lenient(ctx, key):
    async def branch():
        version_1.tenant.set("the branch")

    ctx.on_signal("raise", lambda: int("no number"))
    await ctx.spawn(branch())
    await echo(1)
    await ctx.receive("go")
    await ctx.sleep(-1)
    recorded = await ctx.record(lambda: "recorded")
    await ctx.receive("end")
    return [recorded, {"tenant": version_1.tenant.get()}[key]]


def test_an_open_run_keeps_its_rules_through_new_steps_and_restarts(host, monkeypatch):
    name = begin_under_version_1(host, monkeypatch, lenient("tenant"), echo)
    handle = host.open(lenient, echo).get(name)
    handle.send("raise")
    handle.send("go")
    waiting_on(handle, "signal", "end")
    handle = host.open(lenient, echo).get(name)
    handle.send("end")
    assert handle.result(PATIENCE) == ["recorded", "the branch"]


def test_its_new_steps_block_on_bugs(host, monkeypatch):
    name = begin_under_version_1(host, monkeypatch, lenient("typo"), echo)
    handle = host.open(lenient, echo).get(name)
    handle.send("go")
    handle.send("end")
    with pytest.raises(Blocked, match="KeyError: 'typo'"):
        handle.result(PATIENCE)
