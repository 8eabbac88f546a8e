"""Runs the tasks that a broker hands out.

One thread talks to the broker and watches the clock. `def` activities run on a pool of worker
actors, and `async def` ones on an event loop. An attempt ends once: whoever takes it out of
`_held` (its own thread, a timeout or a shutdown) speaks for it, and later outcomes are dropped.

`timeout` and `heartbeat_timeout` are kept here, where the real start is known. They die with
the worker, so a lost attempt is never counted as a failed one.
"""

from __future__ import annotations

import asyncio
import inspect
import logging
import math
import os
import socket
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextvars import Context, copy_context
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.errors import Refused, TaskCancelled, TimedOut
from durable_actors.model.failure import Failure
from durable_actors.model.limits import MAX_VALUE_BYTES, check_size, printable
from durable_actors.worker import lanes
from durable_actors.worker.attempt import CURRENT, Attempt
from durable_actors.worker.deadlines import Deadlines
from durable_actors.worker.loop import LoopRunner
from durable_actors.worker.pool import Pool
from durable_actors.workflow.registry import Registry
from durable_broker import BrokerError, Consumer, Link, Offer

#: Each stored checkpoint is a synced write, so they are spaced by at least this much.
CHECKPOINT_INTERVAL = 0.1
#: If every thread is busy and none has finished for this long, unstarted tasks go back.
STALL = 0.1


log = logging.getLogger("durable_actors.worker")


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    #: It is connected and takes tasks.
    ready: bool
    #: It has not stopped. One that waits for its engine is alive and not ready.
    alive: bool
    connected: bool
    draining: bool
    #: How many tasks it holds.
    tasks: int
    #: Why it stopped, if it was not asked to.
    error: str | None


class Runner:
    def __init__(
        self,
        link: Link,
        registry: Registry,
        threads: int,
        queues: tuple[str, ...] | None = None,
        build: str = "",
        release: Callable[[], None] | None = None,
    ) -> None:
        """`release` is called once the link has stopped."""
        self.id = f"{printable(socket.gethostname())[:64]}-{os.getpid()}-{os.urandom(3).hex()}"
        self._link = link
        self._release = release
        self._consumer = Consumer(self, link.wake, self.id, {"build": build}, link.is_local)
        self._activities = registry.activities
        self._queues = queues
        self._limits = {
            name: (activity.options.concurrency, activity.options.rate)
            for name, activity in self._activities.items()
            if activity.options.concurrency or activity.options.rate
        }
        self._max_value_size = MAX_VALUE_BYTES
        self._lanes = lanes.Lanes(self._activities)
        self._async = {name for name, lane in self._lanes.by_name.items() if lane == lanes.ASYNC}
        self._pool = Pool(threads, lambda attempt: Context().run(self._run, attempt))
        self._loop = LoopRunner(None)
        self._held: dict[bytes, Attempt] = {}
        self._ending = threading.Lock()
        self._deadlines = Deadlines(self._held.__contains__)
        self._last_progress = monotonic()
        self._credits: dict[str, int] = {}
        #: When running attempts are given up, once it was asked to stop.
        self._closing_at: float | None = None
        self.ended: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, name="durable-actors-worker", daemon=True
        )

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._loop = LoopRunner(loop)
        self._offer(stalled=False)
        self._link.open(self._consumer)
        self._thread.start()

    def stop(self, grace: float) -> None:
        """Take no more, give running attempts `grace` seconds, and release the rest as lost."""
        self._closing_at = min(monotonic() + grace, self._closing_at or math.inf)
        self._link.wake()

    def close(self, grace: float) -> None:
        self.stop(grace)
        self.ended.exception()  # unlike `join`, this wait is safe to interrupt and repeat
        self._thread.join()

    def status(self) -> WorkerStatus:
        alive, draining = not self.ended.done(), self._closing_at is not None
        connected = self._link.is_connected
        error = None if alive else self.ended.exception()
        return WorkerStatus(
            self.id,
            ready=connected and not draining,
            alive=alive,
            connected=connected,
            draining=draining and alive,
            tasks=len(self._held),
            error=None if error is None else str(error),
        )

    # On the thread that talks to the broker.

    def _serve(self) -> None:
        failure: Exception | None = None
        try:
            self._link.run(self._consumer)
        except BrokerError as error:
            failure = Refused(str(error))
            log.error("the worker has stopped: %s", printable(str(error)))
        except Exception as error:
            failure = error
            log.critical("the worker has stopped after an unexpected error", exc_info=True)
        list(self._pool.take_back())
        for task_id in list(self._held):
            self.on_revoke(task_id)
        self._pool.close()
        self._loop.close()
        if self._release is not None:
            self._release()
        self.ended.set_result(None) if failure is None else self.ended.set_exception(failure)

    def on_welcome(self, about: dict[str, Any]) -> None:
        self._max_value_size = about.get("max_value_size", MAX_VALUE_BYTES)
        if not self._link.is_local:
            log.info("worker %s is connected to %s", self.id, printable(self._link.address))

    def on_revoke(self, task_id: bytes) -> None:
        with self._ending:
            attempt = self._held.pop(task_id, None)
        if attempt is not None:
            self._pool.replace(attempt)
            attempt.cancel()

    def on_drain(self) -> None:
        log.info("worker %s was asked to drain, and leaves once its tasks are done", self.id)
        self.stop(math.inf)

    def on_task(self, task_id: bytes, name: str, payload: bytes) -> None:
        if self._closing_at is not None:
            self._consumer.give_back(task_id)
            return
        attempt = Attempt(task_id, self._activities[name], tasks.decode_order(payload))
        self._held[task_id] = attempt
        if name in self._async:
            self._loop.submit(partial(self._run_async, attempt), Context())
        else:
            self._pool.submit(attempt)

    def on_cancel(self, task_id: bytes) -> None:
        if (attempt := self._held.get(task_id)) is not None:
            attempt.cancel()

    def on_idle(self) -> float | None:
        now = monotonic()
        for task_id in self._deadlines.pop_due(now):
            # One that has not started has inherited this entry from an earlier delivery.
            if (attempt := self._held.get(task_id)) is not None and attempt.started:
                self._check(attempt, now)
        if self._closing_at is not None:
            self._wind_down(self._closing_at - now)
        else:
            self._pool.grow()
            self._adjust_intake(now)
        stall = now + STALL if self._pool.has_backlog or not self._credits[lanes.LONG] else None
        times = [due for due in (self._deadlines.earliest(), self._closing_at, stall) if due]
        return min(times) - now if times else None

    def _adjust_intake(self, now: float) -> None:
        was_stalled = not self._credits[lanes.LONG]
        stalled = (
            now - self._last_progress >= STALL
            and (was_stalled or self._pool.has_backlog)
            and self._pool.is_full
        )
        moved, self._lanes.changed = self._lanes.changed, False
        if moved or stalled != was_stalled:
            self._offer(stalled)
        if moved or stalled:
            by_name = self._lanes.by_name
            for attempt in list(self._pool.take_back()):
                if stalled or by_name[attempt.activity.name] == lanes.LONG:
                    self._give_back(attempt)
                else:
                    self._pool.submit(attempt)

    def _offer(self, stalled: bool) -> None:
        self._credits = {
            lanes.LONG: 0 if stalled else self._pool.size,
            lanes.SHORT: 0 if stalled else lanes.PREFETCH,
            lanes.WRAPPED: 0 if stalled else lanes.ASYNC_AT_ONCE,
            lanes.ASYNC: 0 if self._closing_at else lanes.ASYNC_AT_ONCE,
        }
        self._consumer.offer(Offer(self._lanes.by_name, self._credits, self._queues, self._limits))

    def _give_back(self, attempt: Attempt) -> None:
        if self._held.get(attempt.task_id) is attempt:
            del self._held[attempt.task_id]
            self._consumer.give_back(attempt.task_id)

    def _wind_down(self, time_left: float) -> None:
        if any(self._credits.values()):
            self._offer(stalled=True)
        for attempt in self._pool.take_back():
            self._give_back(attempt)
        if time_left <= 0:
            for attempt in list(self._held.values()):
                self._finish(attempt, None)
                attempt.cancel()
        if not self._held and (time_left <= 0 or not self._consumer.has_unsafe_results):
            self._link.stop()

    def _check(self, attempt: Attempt, now: float) -> None:
        if attempt.sent + CHECKPOINT_INTERVAL <= now:
            with self._ending:  # or the attempt's outcome could overtake its last checkpoint
                self._send_checkpoint(attempt)
        order = attempt.order
        if order.timeout and attempt.started + order.timeout <= now:
            problem = f"ran for longer than its timeout of {order.timeout:g} s"
        elif order.heartbeat_timeout and attempt.heard + order.heartbeat_timeout <= now:
            problem = f"was silent for its heartbeat_timeout of {order.heartbeat_timeout:g} s"
        else:
            if attempt.due <= now:
                self._watch(attempt)
            return
        self._finish(attempt, Failure.of(TimedOut(f"the attempt {problem}")))
        self._pool.replace(attempt)
        attempt.cancel()

    # On the threads that run activities.

    def _run(self, attempt: Attempt) -> None:
        activity = attempt.activity
        try:
            result = self._begin(attempt)
            self._last_progress = now = monotonic()
            if hasattr(result, "__await__") and inspect.isawaitable(result):
                self._lanes.move(activity.name, lanes.WRAPPED)
                self._link.wake()
                self._loop.submit(partial(self._run_async, attempt, result), copy_context())
                return
            self._lanes.observe(activity.name, now - attempt.started)
            ending: tasks.Ending = self._pack(attempt, result)
        except BaseException as error:  # even SystemExit, which would stop every Pykka actor
            self._last_progress = now = monotonic()
            self._lanes.observe(activity.name, now - attempt.started)
            ending = Failure.of(error)
        self._finish(attempt, ending)

    async def _run_async(self, attempt: Attempt, result: Awaitable[Any] | None = None) -> None:
        task = asyncio.current_task()
        assert task is not None
        attempt.interrupt = partial(self._loop.call_soon, task.cancel)
        try:
            if result is None:
                result = self._begin(attempt)
            elif attempt.cancelled:
                task.cancel()
            ending: tasks.Ending = self._pack(attempt, await result)
        except BaseException as error:
            if _is_shutdown(error, task, attempt):
                self._finish(attempt, None)  # a loss, not a failure
                raise
            ending = Failure.of(error)
        self._finish(attempt, ending)

    def _begin(self, attempt: Attempt) -> Any:
        attempt.started = attempt.heard = monotonic()
        if attempt.cancelled:
            raise TaskCancelled("the activity was cancelled before it started")
        order, activity = attempt.order, attempt.activity
        if order.timeout or order.heartbeat_timeout:
            self._watch(attempt)
        CURRENT.set((attempt, self._on_checkpoint, self._max_value_size))
        args, kwargs = activity.parameters.unpack(order.arguments)
        return activity.fn(*args, **kwargs)

    def _pack(self, attempt: Attempt, result: object) -> bytes:
        what = attempt.activity.result_label
        return check_size(attempt.activity.result.pack(result, what), self._max_value_size, what)

    # On any thread.

    def _finish(self, attempt: Attempt, ending: tasks.Ending | None) -> None:
        """Report how an attempt ended, or with None that it is lost."""
        # The outcome is queued before the attempt leaves `_held`, or a shutdown could miss it.
        with self._ending:
            if self._held.get(attempt.task_id) is attempt:
                if attempt.is_unsent:
                    self._send_checkpoint(attempt)
                payload = None if ending is None else tasks.encode(ending)
                self._consumer.finish(attempt.task_id, payload)
                del self._held[attempt.task_id]
        self._link.wake()

    def _watch(self, attempt: Attempt) -> None:
        order = attempt.order
        limits = ((attempt.started, order.timeout), (attempt.heard, order.heartbeat_timeout))
        attempt.due = min((since + limit for since, limit in limits if limit), default=float("inf"))
        if attempt.due < float("inf") and self._deadlines.add(attempt.due, attempt.task_id):
            self._link.wake()

    def _on_checkpoint(self, attempt: Attempt) -> None:
        if not attempt.is_unsent:
            attempt.is_unsent = True
            if self._deadlines.add(attempt.sent + CHECKPOINT_INTERVAL, attempt.task_id):
                self._link.wake()

    def _send_checkpoint(self, attempt: Attempt) -> None:
        if attempt.is_unsent:
            attempt.sent, attempt.is_unsent = monotonic(), False
            assert attempt.checkpoint is not None
            self._consumer.note(attempt.task_id, attempt.checkpoint)


def _is_shutdown(error: BaseException, task: asyncio.Task[Any], attempt: Attempt) -> bool:
    """Whether `error` means that the application is taking its loop down."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    if isinstance(error, asyncio.CancelledError):
        # Only for this error: a TaskGroup whose child failed may leave `cancelling` raised.
        return task.cancelling() > 0 and not attempt.cancelled
    return task.get_loop().is_closed()
