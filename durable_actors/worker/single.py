"""One attempt with no engine or broker, for hosts that get their tasks some other way."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Iterable
from contextvars import Context
from time import monotonic
from typing import Any

from durable_actors.model.errors import BadValue
from durable_actors.model.failures.failure import Failure
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import MAX_VALUE_BYTES
from durable_actors.model.tasks import ActivityTask, AttemptEnding
from durable_actors.worker.attempt import Attempt
from durable_actors.worker.stops import Stop
from durable_actors.workflow.decorators import Activity
from durable_actors.workflow.registry import Registry


def activities_in(code: Iterable[object]) -> dict[str, Activity[..., Any]]:
    """The activities that a worker would find in `code`, by name."""
    return Registry(code).activities


async def run_attempt(
    activity: Activity[..., Any],
    arguments: bytes,
    *,
    instance_id: str,
    run_id: str,
    key: str,
    attempt: int = 1,
    last_attempt: bool = True,
) -> bytes | Failure:
    """Run an activity once on packed arguments, and return its packed result or its failure.

    The keywords are what `current_activity()` shows. A `def` activity runs on a thread. Cancelling
    this cancels an `async def` one, and turns `cancelled` true. No checkpoint can be stored.

    What the activity raises while the process is stopping comes wrapped in a failure of the type
    `AttemptInterrupted`. An activity that relays it is lost, and spends no attempt.
    """
    task = ActivityTask(
        instance_id, run_id, 0, arguments, attempt=attempt, last_attempt=last_attempt
    )
    started, stop = monotonic(), Stop()
    stop.open(asyncio.get_running_loop())
    try:
        stop.look(is_busy=True)
        ending = await _run(_Single(b"", activity, task, None, given_key=key))
        if isinstance(ending, bytes):
            return ending
        await asyncio.sleep(stop.doubt())
        return stop.judge(started, ending)
    finally:
        stop.close()


async def _run(single: _Single) -> AttemptEnding:
    variables = Context()
    try:
        if inspect.iscoroutinefunction(single.activity.fn):
            begun = variables.run(single.begin)
        else:
            begun = await asyncio.to_thread(variables.run, single.begin)
        if isinstance(begun, bytes | Failure):
            return begun
        return await asyncio.create_task(single.finish(begun), context=variables)
    except asyncio.CancelledError:
        single.cancel()
        raise


class _Single(Attempt):
    given_key: str = ""

    def key(self) -> str:
        return self.given_key

    def begin(self) -> AttemptEnding | Awaitable[bytes]:
        try:
            return self.run(_refuse_checkpoint, MAX_VALUE_BYTES)
        except BaseException as error:  # even SystemExit, which would stop the host
            return Failure.of(error)

    async def finish(self, result: Awaitable[bytes]) -> AttemptEnding:
        try:
            return await result
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, asyncio.CancelledError) and task and task.cancelling():
                raise
            return Failure.of(error)


def _refuse_checkpoint(attempt: Attempt) -> None:
    raise BadValue(f"{attempt.activity} cannot store a checkpoint here; run it on a worker")
