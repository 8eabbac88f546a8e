"""asyncio and anyio block a workflow, whatever it does with their errors."""

import asyncio
import logging
import subprocess
import sys

import anyio
import pytest

from durable_actors import Blocked, workflow
from tests.workflow.scene import echo, scheduled

pytestmark = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")


async def price():
    return 100


async def run():
    asyncio.run(price())


async def on_a_new_loop():
    loop = asyncio.new_event_loop()
    try:
        loop.run_until_complete(price())
    finally:
        loop.close()


async def task_group():
    async with asyncio.TaskGroup():
        pass


async def anyio_group():
    async with anyio.create_task_group():
        pass


async def anyio_scope():
    with anyio.move_on_after(1):
        pass


async def anyio_run():
    anyio.run(price)


@pytest.mark.parametrize(
    "use", [run, on_a_new_loop, task_group, anyio_group, anyio_scope, anyio_run]
)
def test_a_swallowed_error_still_blocks_and_names_the_users_line(start, use):
    @workflow
    async def flow(ctx):
        ctx.undo(echo("refund"))
        try:
            await use()
        except BaseException:
            return "fallback"

    handle = start(flow())
    with pytest.raises(Blocked, match=r"asyncio was used at test_trap.py:\d+"):
        handle.result()
    assert scheduled(handle) == []


def test_a_log_record_may_ask_for_the_current_task(start, caplog):
    def name_the_task(record):
        record.task = asyncio.current_task()
        return True

    log = logging.getLogger("tasks")
    log.addFilter(name_the_task)
    flow = workflow(lambda ctx: log.error("hello"), name="flow")
    assert start(flow()).result() is None
    assert caplog.messages == ["hello"]


def test_asyncio_works_as_ever_outside_a_step(start):
    start(workflow(lambda ctx: None, name="flow")()).result()
    assert asyncio.run(price()) == anyio.run(price) == 100


LATE_IMPORT = """
import sys
from durable_actors import Blocked, Engine, workflow

@workflow
def flow(ctx):
    import asyncio
    try:
        return asyncio.run(asyncio.sleep(0, "ran a loop"))
    except Exception:
        return "fallback"

with Engine(sys.argv[1], [flow]) as engine:
    assert "asyncio" not in sys.modules
    try:
        print(engine.start(flow()).result())
    except Blocked as error:
        print(error)
"""


def test_so_does_the_step_that_first_imports_asyncio(store):
    command = [sys.executable, "-c", LATE_IMPORT, store]
    assert "asyncio was used at" in subprocess.run(command, capture_output=True, text=True).stdout
