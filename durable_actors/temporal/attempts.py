"""Runs our activities as Temporal's.

Temporal spends an attempt on a lost worker, and hears of a cancel only through heartbeats. So it
is told to deliver without end, and the worker does the rest: it beats for as long as an attempt
runs, keeps `timeout` and `heartbeat_timeout`, and applies the retry policy. The number of the
attempt travels in the heartbeat with the checkpoint, and rises only on a failure.

What an attempt raises while its process is stopping is no failure: that attempt is lost too.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import logging
import math
import random
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextvars import Context
from datetime import timedelta
from time import monotonic
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory

from durable_actors.model import tasks
from durable_actors.model.events import VERSION
from durable_actors.model.failures.failure import Failure
from durable_actors.model.options import Policy
from durable_actors.model.settings import Settings
from durable_actors.model.tasks import ActivityTask, AttemptEnding
from durable_actors.temporal import limits, payloads
from durable_actors.temporal.headroom import SMALL_RESULT_BYTES, Addition, Headroom
from durable_actors.temporal.heartbeats import Heartbeats
from durable_actors.temporal.payloads import ActivityDetails, Pulse
from durable_actors.worker import stops
from durable_actors.worker.attempt import Attempt
from durable_actors.workflow.decorators import Activity
from durable_actors.workflow.registry import Registry

#: A `def` activity that gets one of these waits for a thread, so beside such there are fewer.
_ASYNC_PLACES, _SHARED_PLACES = 1_000, 100
_LONGEST_UNFIT_DELAY = 10.0

log = logging.getLogger("durable_actors.worker")


class Attempts:
    def __init__(
        self,
        settings: Settings,
        loop: asyncio.AbstractEventLoop,
        stop: stops.Stop,
        headroom: Headroom,
    ) -> None:
        self._headroom = headroom
        self._size = settings.max_value_size
        self._threads = asyncio.Semaphore(settings.threads)
        #: Where async activities run.
        self._loop = loop
        self._count = settings.threads
        self._stop, self._running = stop, 0
        self._is_closing = self._given_up = False

    def places(self, activities: Iterable[Activity[..., Any]]) -> int:
        """How many tasks to take at once. Those that wait here are kept from other workers."""
        are_async = [inspect.iscoroutinefunction(each.fn) for each in activities]
        if all(are_async):
            return _ASYNC_PLACES
        return self._count + (_SHARED_PLACES if any(are_async) else 0)

    def begin_closing(self) -> None:
        """From now on, no lost attempt waits for a stop to be over."""
        self._is_closing = True

    def give_up(self) -> None:
        """Stop every attempt at once, and have it delivered again."""
        self._given_up = True

    def definition_of(self, ours: Activity[..., Any], registry: Registry) -> Callable[..., Any]:
        async def run(arguments: RawValue, raw_details: RawValue) -> RawValue:
            details = payloads.read(raw_details, ActivityDetails)
            clash = registry.clash_with_home(ours, details.home)
            self._running += 1
            try:
                self._stop.look(is_busy=True)
                return await self._deliver(ours, payloads.unwrap(arguments), details, clash)
            finally:
                self._running -= 1
                info = activity.info()
                self._headroom.release_checkpoint(info.workflow_run_id or "", info.activity_id)
                self._stop.look(is_busy=self._running > 0)

        return activity.defn(name=ours.name)(run)

    async def _deliver(
        self,
        ours: Activity[..., Any],
        arguments: bytes,
        details: ActivityDetails,
        clash: str | None,
    ) -> RawValue:
        info, options, retry = activity.info(), details.options, details.options.retry
        beats = info.heartbeat_details
        pulse = payloads.detail(beats[0], Pulse) if beats else Pulse()
        task = ActivityTask(info.workflow_id or "", details.run_id, details.call, arguments)
        if details.occurrence:
            task.rules, task.occurrence, task.digest = VERSION, details.occurrence, details.digest
        task.is_typed, task.validated = not details.is_named, pulse.validated
        task.is_own = bool(details.home)
        task.attempt, task.checkpoint = pulse.attempt, pulse.checkpoint
        task.last_attempt = retry is None or retry.is_last(pulse.attempt)
        task.timeout, task.heartbeat_timeout = options.timeout, options.heartbeat_timeout
        attempt = Attempt(info.task_token, ours, task, task.checkpoint, clash=clash)
        heartbeats = Heartbeats(attempt, pulse, self._headroom)
        try:
            ending = await self._watch(attempt, heartbeats, retry)
        except ApplicationError:  # the attempt is lost, however that came about
            await heartbeats.flush()
            raise
        if isinstance(ending, bytes):
            return await self._result(payloads.wrap(ending), pulse)
        error = payloads.error_of(ending, pulse.attempt)
        if tasks.is_unfit(ending):
            if not tasks.is_unfit(pulse.failure):
                log.warning("a call of %s waits for a worker with other code: %s", ours, ending)
            pulse.unfit_since = pulse.unfit_since or info.current_attempt_scheduled_time.timestamp()
            if time.time() - pulse.unfit_since > (options.queue_timeout or math.inf):
                late = tasks.unserved(options.queue_timeout).caused_by(ending)
                raise payloads.error_of(late, pulse.attempt)
            pulse.failure = ending
            await heartbeats.send()
            raise _retried(error, min(0.1 * info.attempt, _LONGEST_UNFIT_DELAY))
        if retry is None or not retry.allows(pulse.attempt, ending):
            raise error
        wait = max(retry.delay(pulse.attempt, random.random()), ending.retry_after, 0.001)
        pulse.attempt, pulse.failure, pulse.unfit_since = pulse.attempt + 1, ending, 0.0
        await heartbeats.send()
        raise _retried(error, wait)

    async def _result(self, result: RawValue, pulse: Pulse) -> RawValue:
        """Fail the call if its result would have the server terminate the instance."""
        info = activity.info()
        instance_id, size = info.workflow_id or "", payloads.size(result)
        addition = Addition(instance_id, size, limits.FOR_RESULTS, info.workflow_run_id)
        with contextlib.suppress(asyncio.CancelledError):  # it is too late to cancel the call
            if size > SMALL_RESULT_BYTES and (excess := await self._headroom.reserve(addition)):
                refusal = limits.no_room(instance_id, "the result", excess)
                raise payloads.error_of(Failure.of(refusal), pulse.attempt)
        return result

    async def _watch(
        self, attempt: Attempt, heartbeats: Heartbeats, retry: Policy | None
    ) -> AttemptEnding:
        running = asyncio.create_task(self._run(attempt))
        try:
            while not running.done():
                left = attempt.deadline() - monotonic() if attempt.started else stops.LOOK
                try:
                    await asyncio.wait([running], timeout=max(0, min(left, stops.LOOK)))
                    if not running.done():
                        await self._stay_alive(heartbeats)
                except asyncio.CancelledError:
                    attempt.cancel()
                    why = activity.cancellation_details()
                    if why is None or not why.cancel_requested or why.worker_shutdown:
                        raise _lost() from None
                if not running.done():
                    if self._given_up:
                        attempt.cancel()
                        raise _lost()
                    if attempt.started and (overrun := attempt.overrun(monotonic())):
                        attempt.cancel()
                        return overrun
        finally:
            running.cancel()
        if isinstance(ending := running.result(), bytes):
            return ending
        if attempt.cancelled:
            raise asyncio.CancelledError
        return await self._judge(attempt, heartbeats, retry, ending)

    async def _stay_alive(self, heartbeats: Heartbeats) -> None:
        self._stop.look(is_busy=True)
        await heartbeats.send_if_due()

    async def _judge(
        self, attempt: Attempt, heartbeats: Heartbeats, retry: Policy | None, raised: Failure
    ) -> Failure:
        """Return what the attempt raised, unless a stop has only cut it short."""
        await asyncio.sleep(self._stop.doubt())
        judged = self._stop.judge(attempt.started, raised)
        if (failure := tasks.counted_failure(judged, retry)) is not None:
            return failure
        # Delay the report, or Temporal would deliver the task again to this stopping process.
        until = monotonic() + stops.LENGTH
        await heartbeats.flush()
        while not self._is_closing and monotonic() < until:
            await asyncio.sleep(stops.LOOK)
            await self._stay_alive(heartbeats)
        raise _lost()

    async def _run(self, attempt: Attempt) -> AttemptEnding:
        ended: Future[AttemptEnding] = Future()
        ended.set_running_or_notify_cancel()
        if inspect.iscoroutinefunction(attempt.activity.fn):
            self._loop.call_soon_threadsafe(self._call, attempt, ended, context=Context())
            return await asyncio.wrap_future(ended)
        # A thread of its own, so that one that overran neither holds a place nor delays the exit.
        async with self._threads:
            arguments = (self._call, attempt, ended)
            threading.Thread(target=Context().run, args=arguments, daemon=True).start()
            return await asyncio.wrap_future(ended)

    def _call(self, attempt: Attempt, ended: Future[AttemptEnding]) -> None:
        attempt.started = attempt.heard = monotonic()
        try:
            if attempt.cancelled:
                raise asyncio.CancelledError
            result = attempt.run(lambda _: None, self._size)
            if isinstance(result, bytes):
                ended.set_result(result)
            else:
                asyncio.run_coroutine_threadsafe(self._await(attempt, result, ended), self._loop)
        except BaseException as error:
            ended.set_result(Failure.of(error))

    async def _await(
        self, attempt: Attempt, result: Awaitable[bytes], ended: Future[AttemptEnding]
    ) -> None:
        task = asyncio.current_task()
        assert task is not None

        def interrupt() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(task.cancel)

        attempt.interrupt = interrupt
        if attempt.cancelled:
            task.cancel()
        try:
            ended.set_result(await result)
        except BaseException as error:
            # A loop that is taken down loses the attempt, and does not fail it.
            if isinstance(error, asyncio.CancelledError) and task.cancelling() > attempt.cancelled:
                ended.set_exception(_lost())
                raise
            ended.set_result(Failure.of(error))


def _retried(error: ApplicationError, seconds: float) -> ApplicationError:
    delay = timedelta(seconds=seconds)
    return ApplicationError(error.message, *error.details, type=error.type, next_retry_delay=delay)


def _lost() -> ApplicationError:
    return ApplicationError(
        "the worker gave the attempt up", type="Lost", category=ApplicationErrorCategory.BENIGN
    )
