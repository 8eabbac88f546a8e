"""Runs each attempt to its ending.

`def` activities run on a pool of worker actors, and `async def` ones on an event loop. An attempt
ends once: whoever takes it out of `held` (its own thread, a timeout or a shutdown) reports it,
and later outcomes are dropped.

`timeout` and `heartbeat_timeout` are kept here, where the real start is known. They die with
the worker, so a lost attempt is never counted as a failed one. They end when the activity returns,
so a result that takes long to offload is not made again.

What an attempt raises during a stop is marked as such, and the engine loses the attempt. That
report is held back until the worker closes or the stop is over, so that the call is not started
again and again in a process that is about to end.

An attempt that the `ResultBudget` holds back is *parked*, and submitted again when there is room.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Awaitable, Iterator
from concurrent import futures
from concurrent.futures import Future
from contextvars import Context
from functools import partial
from time import monotonic
from types import CoroutineType
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.errors import CodecFailed, TaskCancelled
from durable_actors.model.failures.failure import Failure
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import MAX_VALUE_BYTES
from durable_actors.model.values.wire import ATOMS
from durable_actors.worker import blobs, lanes, stops
from durable_actors.worker.attempt import Attempt
from durable_actors.worker.blobs import BlobTransfers
from durable_actors.worker.budget import ResultBudget, paced
from durable_actors.worker.loop import LoopRunner
from durable_actors.worker.pool import Pool
from durable_actors.worker.results import Packer
from durable_actors.worker.timeouts import Timeouts
from durable_broker import Consumer, Link
from durable_broker.protocol import SMALL_BYTES

#: Each stored checkpoint is a synced write, so they are spaced by at least this much.
CHECKPOINT_INTERVAL = 0.1


class Executor:
    def __init__(
        self,
        consumer: Consumer,
        link: Link,
        intake: lanes.Lanes,
        budget: ResultBudget,
        threads: int,
    ) -> None:
        self._consumer = consumer
        self._budget, self._packer = budget, Packer(budget)
        self.transfers = BlobTransfers(threads, consumer.note, link.wake)
        self.parked: deque[Attempt] = deque()
        self._paused: set[Attempt] = set()
        self._offloading: set[Attempt] = set()
        self._wake, self._flush = link.wake, link.flush
        self._lanes = intake
        self._async = {name for name, lane in intake.by_name.items() if lane == lanes.ASYNC}
        self.pool = Pool(threads, self._run_apart)
        self.loop = LoopRunner(None)
        self.stop = stops.Stop()
        self._is_closing = False
        self.held: dict[bytes, Attempt] = {}
        self.max_value_size = MAX_VALUE_BYTES
        #: When a thread last came free.
        self.last_progress = monotonic()
        self._deadlines = Timeouts(self.held.__contains__)

    # On the thread that talks to the broker.

    def submit(self, attempt: Attempt) -> None:
        self.held[attempt.task_id] = attempt
        if attempt.activity.name in self._async:
            self.loop.submit(partial(self._run_async, attempt), Context())
        else:
            self.pool.submit(attempt)

    def take_parked(self) -> Iterator[Attempt]:
        for _ in range(len(self.parked)):
            attempt = self.parked.popleft()
            if self.held.get(attempt.task_id) is attempt:
                yield attempt

    def give_back(self, attempt: Attempt) -> None:
        """Return an attempt that was parked, or taken back from the pool."""
        if self.held.get(attempt.task_id) is attempt:
            del self.held[attempt.task_id]
            self._consumer.give_back(attempt.task_id)

    def cancel(self, task_id: bytes) -> None:
        if (attempt := self.held.get(task_id)) is not None:
            attempt.cancel()
            if attempt.failure is not None:
                self._report(attempt, attempt.failure)
            elif self.transfers.is_slow(attempt):
                self.transfers.cancel(attempt)

    def revoke(self, task_id: bytes) -> None:
        """Stop an attempt that is no longer ours, and say nothing of it."""
        if (attempt := self.held.get(task_id)) is not None:
            with attempt.ending:
                if self.held.pop(task_id, None) is None:
                    return
            self.pool.replace(attempt)
            attempt.cancel()
            self.transfers.cancel(attempt)

    def begin_closing(self) -> None:
        """From now on, no report waits for a stop to be over."""
        if not self._is_closing:
            self._is_closing = True
            for attempt in list(self.held.values()):
                if attempt.failure is not None:
                    self._report(attempt, attempt.failure)

    def give_up(self) -> None:
        """Stop every attempt, and report it as lost unless it has raised already."""
        for attempt in list(self.held.values()):
            failure = attempt.failure
            self._finish(attempt, failure and self.stop.judge(attempt.started, failure))
            attempt.cancel()

    def close(self) -> None:
        list(self.pool.take_back())
        for task_id in list(self.held):
            self.revoke(task_id)
        self.pool.close()
        self.transfers.close()
        self.loop.close()
        self.stop.close()

    def next_deadline(self) -> float | None:
        return self._deadlines.earliest()

    def check_deadlines(self, now: float) -> None:
        for task_id in self._deadlines.pop_due(now):
            # If the attempt has not started, the deadline is that of an earlier delivery.
            if (attempt := self.held.get(task_id)) is not None and attempt.started:
                self._check(attempt, now)

    def _check(self, attempt: Attempt, now: float) -> None:
        if attempt.sent + CHECKPOINT_INTERVAL <= now:
            with attempt.ending:  # or the attempt's outcome could overtake its last checkpoint
                self._send_checkpoint(attempt)
        if attempt.failure is not None:
            return self._report(attempt, attempt.failure)
        if attempt in self._paused or attempt in self._offloading:
            return
        if (failure := attempt.overrun(now)) is None:
            if attempt.due <= now:
                self._watch(attempt)
            return
        self._finish(attempt, failure)
        self.pool.replace(attempt)
        attempt.cancel()

    # On the threads that run activities.

    def _run_apart(self, attempt: Attempt) -> None:
        """Each attempt has its own context variables, and keeps them if it moves to the loop."""
        budget = self._budget
        if budget.is_spent and self._park(attempt):
            return
        is_reserving = bool(budget.expected) and not attempt.cancelled
        if is_reserving and not budget.reserve(attempt, attempt.activity.name):
            self.parked.append(attempt)
            return self._wake()
        variables = Context()
        awaitable = variables.run(self._run, attempt)
        if is_reserving:
            budget.end_reservation(attempt)
        if awaitable is not None:
            self.loop.submit(partial(self._run_async, attempt, awaitable), variables)

    def _run(self, attempt: Attempt) -> Awaitable[Any] | None:
        activity = attempt.activity
        try:
            if attempt.codec is not None and not self._fetch(attempt):
                return None
            result = self._begin(attempt)
            self.last_progress = now = monotonic()
            # Not `hasattr`, which a pydantic model takes microseconds to deny.
            if type(result) not in ATOMS and isinstance(result, Awaitable):
                self._lanes.move(activity.name, lanes.WRAPPED)
                self._wake()
                return result
            if now - attempt.started >= lanes.QUICK or self._lanes.scores[activity.name]:
                self._lanes.observe(activity.name, now - attempt.started)
            # Only the list has the value from here on, so that each copy replaces the last.
            value, result = [result], None
            if not self._packer.pack(attempt, value, self.max_value_size):
                self._offload(attempt, value.pop())
                return None
        except BaseException as error:  # even SystemExit, which would stop every Pykka actor
            self.last_progress = now = monotonic()
            self._lanes.observe(activity.name, now - attempt.started)
            self._fail(attempt, error)
            return None
        # While more tasks wait, their results are worth gathering into one batch.
        at_once = not (self.pool.has_backlog or self._lanes.changed)
        self._send(attempt, value, at_once)
        return None

    async def _run_async(self, attempt: Attempt, result: Awaitable[Any] | None = None) -> None:
        if result is None and self._budget.is_spent and self._park(attempt):
            return
        task = asyncio.current_task()
        assert task is not None
        attempt.interrupt = partial(self.loop.call_soon, task.cancel)
        try:
            if result is None:
                if attempt.codec is not None and (fetching := self.transfers.fetch(attempt)):
                    await asyncio.wrap_future(fetching)
                result = self._begin(attempt)
            elif attempt.cancelled:
                task.cancel()
            if type(result) is CoroutineType:
                result = paced(result, self._budget, partial(self._pause, attempt))
            value = [await result]
            if not self._packer.pack(attempt, value, self.max_value_size, may_wait=False):
                return self._offload(attempt, value.pop())
        except BaseException as error:
            if _is_shutdown(error, task, attempt):
                self._finish(attempt, None)  # a loss, not a failure
                if isinstance(error, KeyboardInterrupt):
                    # It reaches the loop's caller, so asyncio need not log it as unretrieved.
                    task.add_done_callback(asyncio.Task.exception)
                raise
            self._fail(attempt, error)
        else:
            self._send(attempt, value)

    def _fetch(self, attempt: Attempt) -> bool:
        """Returns whether the attempt can start. If not, it goes on without this thread."""
        if attempt.cancelled or (fetching := self.transfers.fetch(attempt)) is None:
            return True
        try:
            fetching.result(blobs.LONG_TRANSFER)
        except (futures.TimeoutError, futures.CancelledError):
            fetching.add_done_callback(partial(self._on_fetched, attempt))
            return False
        return True

    def _on_fetched(self, attempt: Attempt, fetching: Future[None]) -> None:
        if (error := _error_of(fetching)) is not None:
            self._fail(attempt, error)
        else:
            self.parked.append(attempt)
            self._wake()

    def _offload(self, attempt: Attempt, packed: bytes) -> None:
        self._offloading.add(attempt)
        self._budget.take(attempt, attempt.activity.name, len(packed))
        then = partial(self._on_offloaded, attempt)
        self.transfers.offload(attempt, packed, self.max_value_size, then)

    def _on_offloaded(self, attempt: Attempt, offloading: Future[bytes]) -> bool:
        self._budget.release(attempt)
        is_sent = False
        if (error := _error_of(offloading)) is None:
            is_sent = self._send(attempt, [offloading.result()])
        elif isinstance(error, CodecFailed):
            self._fail(attempt, tasks.WorkerCodecFailed(str(error)))
        else:
            self._fail(attempt, error)
        self._offloading.remove(attempt)
        return is_sent

    def _park(self, attempt: Attempt) -> bool:
        if attempt.cancelled or not self._budget.holds_back(attempt.activity.name):
            return False
        self.parked.append(attempt)
        self._wake()
        return True

    async def _pause(self, attempt: Attempt) -> None:
        """The time does not count towards the attempt's timeouts."""
        if not attempt.cancelled and self._budget.holds_back(attempt.activity.name):
            self._paused.add(attempt)
            began = monotonic()
            try:
                await self._budget.pause(attempt.activity.name)
            finally:
                pause = monotonic() - began
                attempt.started += pause
                attempt.heard += pause
                self._paused.remove(attempt)
                self._watch(attempt)

    def _begin(self, attempt: Attempt) -> Any:
        attempt.started = attempt.heard = monotonic()
        if attempt.cancelled:
            raise TaskCancelled("the activity was cancelled before it started")
        task = attempt.task
        if task.timeout or task.heartbeat_timeout:
            self._watch(attempt)
        return attempt.call(self._on_checkpoint, self.max_value_size)

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        failure, now = Failure.of(error), monotonic()
        attempt.started = attempt.started or now  # its codec may have failed before the start
        attempt.raised, attempt.due = now, now + self.stop.doubt()
        attempt.failure = failure
        self._report(attempt, failure)

    # On any thread.

    def _report(self, attempt: Attempt, raised: Failure) -> None:
        """Report what an attempt raised, or come back to that when it is due."""
        now = monotonic()  # first, so that the judgement is not older than this
        failure, due = self.stop.judge(attempt.started, raised), attempt.due
        if tasks.is_interrupted(failure):
            due = now if self._is_closing else attempt.raised + stops.LENGTH
        if due <= now or attempt.cancelled:
            self._finish(attempt, failure)
        elif self._deadlines.add(due, attempt.task_id):
            self._wake()

    def _finish(self, attempt: Attempt, failure: Failure | None) -> None:
        """Report that an attempt has failed, or with None that it is lost."""
        self._send(attempt, [None if failure is None else tasks.encode(failure)])

    def _send(self, attempt: Attempt, report: list[Any], at_once: bool = False) -> bool:
        """Send the encoded ending that is in `report`, unless the attempt has ended already."""
        # The outcome is queued before the attempt leaves `held`, or a shutdown could miss it.
        with attempt.ending:
            if is_held := self.held.get(attempt.task_id) is attempt:
                if attempt.is_unsent:
                    self._send_checkpoint(attempt)
                if attempt.cancelled and report[0] is not None:
                    report[0] = tasks.CANCELLED + report[0]
                if report[0] is not None and len(report[0]) > SMALL_BYTES:
                    self._budget.take(attempt.task_id, attempt.activity.name, len(report[0]))
                self._consumer.finish(attempt.task_id, report.pop())
                del self.held[attempt.task_id]
        self._flush() if at_once else self._wake()
        return is_held

    def _watch(self, attempt: Attempt) -> None:
        attempt.due = attempt.deadline()
        if attempt.due < float("inf") and self._deadlines.add(attempt.due, attempt.task_id):
            self._wake()

    def _on_checkpoint(self, attempt: Attempt) -> None:
        if not attempt.is_unsent:
            attempt.is_unsent = True
            if self._deadlines.add(attempt.sent + CHECKPOINT_INTERVAL, attempt.task_id):
                self._wake()

    def _send_checkpoint(self, attempt: Attempt) -> None:
        if attempt.is_unsent:
            attempt.sent, attempt.is_unsent = monotonic(), False
            assert attempt.checkpoint is not None
            self._consumer.note(attempt.task_id, attempt.checkpoint)


def _error_of(transfer: Future[Any]) -> BaseException | None:
    if transfer.cancelled():
        return TaskCancelled("the activity was cancelled while it waited for the blob store")
    return transfer.exception()


def _is_shutdown(error: BaseException, task: asyncio.Task[Any], attempt: Attempt) -> bool:
    """Whether `error` means that the application is taking its loop down."""
    if isinstance(error, KeyboardInterrupt):
        return threading.current_thread() is threading.main_thread()
    if isinstance(error, asyncio.CancelledError):
        # Only for this error: a TaskGroup whose child failed may leave `cancelling` raised.
        return task.cancelling() > 0 and not attempt.cancelled
    return task.get_loop().is_closed()
