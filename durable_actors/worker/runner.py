"""A worker's dealings with the broker: how many tasks it asks for, and how it leaves.

One thread talks to the broker and watches the clock. Each task goes to the `Executor`, which
runs it to its ending.
"""

from __future__ import annotations

import functools
import logging
import math
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from time import monotonic
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.errors import Refused
from durable_actors.model.interceptors import Interceptor
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import MAX_VALUE_BYTES, printable
from durable_actors.model.payloads import allocator, homes
from durable_actors.model.payloads.codec import Codec, mismatch, name_of
from durable_actors.model.queues import Served, log_unserved
from durable_actors.worker import lanes, stops
from durable_actors.worker.attempt import Attempt
from durable_actors.worker.budget import ResultBudget
from durable_actors.worker.executor import Executor
from durable_actors.worker.loop import LoopRunner
from durable_actors.workflow.registry import Registry
from durable_broker import BrokerError, Consumer, Link, Offer

#: If every thread is busy and none has finished for this long, unstarted tasks go back.
STALL = 0.1
#: If the engine has taken no result for this long, the tasks that wait for that go back.
PARKED_FOR = 0.5
_WIND_DOWN_LOOK = 0.005


log = logging.getLogger("durable_actors.worker")


@dataclass(frozen=True)
class WorkerStatus:
    """A worker at one moment, as it sees itself."""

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
        interceptors: tuple[Interceptor, ...],
        queues: Served,
        build: str = "",
        release: Callable[[], None] | None = None,
        codec: Codec | None = None,
    ) -> None:
        """`release` is called once the link has stopped."""
        self.id = f"{printable(socket.gethostname())[:64]}-{os.getpid()}-{os.urandom(3).hex()}"
        self._link = link
        self._codec = codec
        self._release = release
        self._budget = ResultBudget(link.wake)
        self._consumer = Consumer(
            self, link.wake, self.id, {"build": build}, link.is_local, self._budget.release
        )
        self._consumer.sends_revoked_results = codec is not None and codec.threshold is not None
        self._registry, self._activities = registry, registry.activities
        self._interceptors = interceptors
        self._queues = queues
        log_unserved(queues, (each.options.queue for each in self._activities.values()))
        self._limits = {
            name: (activity.options.concurrency, activity.options.rate)
            for name, activity in self._activities.items()
            if activity.options.concurrency or activity.options.rate
        }
        self._lanes = lanes.Lanes(self._activities)
        self._executor = Executor(self._consumer, link, self._lanes, self._budget, threads)
        self._pool = self._executor.pool
        self._credits: dict[str, int] = {}
        #: The activities of which it asks for no tasks, because the budget holds them back.
        self._paused: tuple[str, ...] = ()
        #: How many attempts wait for the blob store, and so should take no credit.
        self._slow_transfers = 0
        #: When running attempts are given up, once it was asked to stop.
        self._closing_at: float | None = None
        #: When to call `Stop.look` again, while attempts are held.
        self._look_at: float | None = None
        self.ended: Future[None] = Future()
        self._thread = threading.Thread(
            target=self._serve, name="durable-actors-worker", daemon=True
        )

    @property
    def is_started(self) -> bool:
        return self._thread.ident is not None

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        self._executor.loop = LoopRunner(loop)
        self._executor.stop.open(loop)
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
        self._executor.stop.close()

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
            tasks=len(self._executor.held),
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
        self._executor.close()
        if self._release is not None:
            self._release()
        self.ended.set_result(None) if failure is None else self.ended.set_exception(failure)

    def on_welcome(self, about: dict[str, Any]) -> None:
        if about.get("codec") != name_of(self._codec):
            raise BrokerError(mismatch(about.get("codec"), name_of(self._codec)))
        if not self._link.is_local:  # the engine's own worker is given the engine's codec
            home = homes.Home.announced(about)
            self._codec = homes.at(self._codec, lambda: home)
        self._executor.max_value_size = about.get("max_value_size", MAX_VALUE_BYTES)
        if not self._link.is_local:
            log.info("worker %s is connected to %s", self.id, printable(self._link.address))

    def on_revoke(self, task_id: bytes) -> None:
        self._executor.revoke(task_id)
        self._budget.release(task_id)

    def on_drain(self) -> None:
        log.info("worker %s was asked to drain, and leaves once its tasks are done", self.id)
        self.stop(math.inf)

    def on_task(self, task_id: bytes, name: str, payload: bytes) -> None:
        if self._closing_at is not None:
            self._consumer.give_back(task_id)
        else:
            if self._look_at is None:
                self._look(is_busy=True)
            if len(payload) >= allocator.LARGE_BYTES:
                allocator.expect(len(payload))
            task = tasks.decode_task(payload)
            activity, note = self._activities[name], self._consumer.note
            attempt = Attempt(
                task_id, activity, task, task.checkpoint, self._interceptors, self._codec, note
            )
            if task.home != self._registry.homes[name]:
                attempt.clash = self._registry.clash_with_home(activity, task.home)
            self._executor.submit(attempt)

    def on_cancel(self, task_id: bytes) -> None:
        self._executor.cancel(task_id)

    def on_idle(self) -> float | None:
        now = monotonic()
        self._executor.check_deadlines(now)
        if self._closing_at is not None:
            self._wind_down(self._closing_at - now)
        else:
            if self._executor.parked or self._paused:
                self._keep_to_budget(now)
            self._pool.grow()
            self._adjust_intake(now)
            if self._look_at is not None and self._look_at <= now:
                self._look(is_busy=bool(self._executor.held))
        # An attempt that ends may not wake this thread, so the thread polls while that matters.
        wait = math.inf
        if self._closing_at is not None:
            wait = _WIND_DOWN_LOOK
        elif self._pool.has_backlog or self._executor.parked or not self._credits[lanes.LONG]:
            wait = STALL
        elif self._look_at is not None:
            wait = self._look_at - now
        if self._codec is not None:
            wait = min(wait, self._watch_transfers(now))
        due = self._executor.next_deadline()
        return wait if due is None else min(wait, due - now)

    def _look(self, is_busy: bool) -> None:
        self._executor.stop.look(is_busy)
        self._look_at = monotonic() + stops.LOOK if is_busy else None

    def _watch_transfers(self, now: float) -> float:
        """Returns how soon to look again."""
        transfers = self._executor.transfers
        due = transfers.check(now)
        if (slow := min(transfers.slow_count, lanes.PREFETCH)) != self._slow_transfers:
            self._slow_transfers = slow
            self._offer(stalled=not self._credits[lanes.LONG])
        return math.inf if due is None else due - now

    def _keep_to_budget(self, now: float) -> None:
        executor, budget = self._executor, self._budget
        is_stuck = budget.is_spent and now - budget.last_progress >= PARKED_FOR
        names = self._activities if is_stuck else self._paused
        if (paused := tuple(filter(budget.holds_back, names))) != self._paused:
            self._paused = paused
            self._offer(stalled=not self._credits[lanes.LONG])
        may_reserve = functools.cache(budget.can_reserve)
        for attempt in executor.take_parked():
            name = attempt.activity.name
            if attempt.cancelled or (not budget.holds_back(name) and may_reserve(name)):
                executor.submit(attempt)
            elif is_stuck and budget.holds_back(name):
                executor.give_back(attempt)
            else:
                executor.parked.append(attempt)

    def _adjust_intake(self, now: float) -> None:
        was_stalled = not self._credits[lanes.LONG]
        stalled = (
            now - self._executor.last_progress >= STALL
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
                    self._executor.give_back(attempt)
                else:
                    self._pool.submit(attempt)

    def _offer(self, stalled: bool) -> None:
        self._credits = {
            lanes.LONG: 0 if stalled else self._pool.size + self._slow_transfers,
            lanes.SHORT: 0 if stalled else lanes.PREFETCH + self._slow_transfers,
            lanes.WRAPPED: 0 if stalled else lanes.ASYNC_AT_ONCE,
            lanes.ASYNC: 0 if self._closing_at else lanes.ASYNC_AT_ONCE,
        }
        offer = Offer(self._lanes.by_name, self._credits, self._queues, self._limits)
        self._consumer.offer(
            offer._replace(sizes=lanes.sizes(self._pool.size), paused=self._paused)
        )

    def _wind_down(self, time_left: float) -> None:
        self._executor.begin_closing()
        if any(self._credits.values()):
            self._offer(stalled=True)
        for attempt in (*self._pool.take_back(), *self._executor.take_parked()):
            self._executor.give_back(attempt)
        if time_left <= 0:
            self._executor.give_up()
        if not self._executor.held and (time_left <= 0 or not self._consumer.has_unsafe_results):
            self._link.stop()
