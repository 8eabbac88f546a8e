"""The one worker of a virtual engine. It speaks the broker's protocol, and has no thread."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections import deque

from durable_actors.model import tasks
from durable_actors.model.errors import BadValue, TaskCancelled
from durable_actors.model.failures.failure import Failure
from durable_actors.testing.attempts import Called, Performance
from durable_actors.testing.clock import VirtualClock
from durable_actors.testing.faults import Injector
from durable_actors.testing.mocks import MockedRegistry
from durable_actors.testing.stage import Stage
from durable_actors.worker import lanes
from durable_actors.worker.attempt import Attempt
from durable_broker import Offer, protocol
from durable_broker.greetings import Hello
from durable_broker.protocol import Item

#: By the kind and name of what was called.
Calls = dict[tuple[str, str], list[Called]]


class InlineWorker:
    """It dies with its stage, as an engine's own worker does."""

    def __init__(
        self,
        stage: Stage,
        clock: VirtualClock,
        registry: MockedRegistry,
        injector: Injector,
        calls: Calls,
        loop: asyncio.Runner,
    ) -> None:
        self._stage = stage
        self._queues = stage.queues
        self._clock = clock
        self._registry = registry
        self._injector = injector
        self._calls = calls
        self._loop = loop
        self._unstarted: dict[bytes, Attempt] = {}
        #: What is still to be reported of each attempt that has run, with the time for it.
        self._running: dict[bytes, deque[tuple[float, Item]]] = {}
        self._peer, _ = self._queues.join(Hello("virtual", True, b"", (), {}), is_local=True)
        self._peer.take_offer(self._offer(stage.settings.threads))

    def _offer(self, threads: int) -> Offer:
        registry = self._registry
        offer = Offer({}, {lanes.LONG: threads, lanes.ASYNC: lanes.ASYNC_AT_ONCE}, None, {})
        for name, activity in registry.activities.items():
            if threads or name in registry.stands_for:
                offer.lanes[name] = lanes.ASYNC if name in registry.threadless else lanes.LONG
                offer.limits[name] = activity.options.concurrency, activity.options.rate
        return offer

    @property
    def is_taking_time(self) -> bool:
        return bool(self._running)

    def time_to_wait(self) -> float:
        if self._unstarted or self._peer in self._queues.sent:
            return 0
        due = min((reports[0][0] for reports in self._running.values()), default=math.inf)
        return max(due - self._clock.ticks(), 0)

    def work(self) -> None:
        """Read what the broker sent, run attempts, and report all that is due."""
        for kind, task_id, *rest in self._queues.sent.pop(self._peer, ()):
            if kind == protocol.TASK:
                activity, task = self._registry.activities[rest[0]], tasks.decode_task(rest[2])
                codec = self._stage.settings.codec
                is_child = activity.name in self._registry.stands_for
                interceptors = () if is_child else self._stage.settings.interceptors
                self._unstarted[task_id] = Attempt(
                    task_id, activity, task, task.checkpoint, interceptors, codec
                )
            elif kind == protocol.CANCEL:
                self._cancel(task_id)
        for task_id in self._injector.choose(list(self._unstarted)):
            self._start(self._unstarted.pop(task_id))
        now = self._clock.ticks()
        for task_id, reports in list(self._running.items()):
            while reports and reports[0][0] <= now:
                self._queues.handle(self._peer, [reports.popleft()[1]])
            if not reports:
                del self._running[task_id]

    def _cancel(self, task_id: bytes) -> None:
        if self._unstarted.pop(task_id, None) or self._running.pop(task_id, None):
            ending = Failure.of(TaskCancelled("the activity was cancelled"))
            self._queues.handle(self._peer, [(protocol.DONE, task_id, tasks.encode(ending))])

    def _start(self, attempt: Attempt) -> None:
        performance, task_id = Performance(attempt), attempt.task_id
        now, reports = self._clock.ticks(), deque[tuple[float, Item]]()
        attempt.on_validated = lambda _, note: reports.append((now, (protocol.NOTE, task_id, note)))
        if attempt.activity.name in self._registry.stands_for:
            self._perform(performance)  # with no faults: a child is started exactly once
            if (error := performance.error) is not None:
                self._registry.raised[attempt.task.run_id] = error, error.__traceback__
        else:
            self._injector.perform(self._stage, performance, self._perform)
        for time, checkpoint in performance.checkpoints.items():
            reports.append((now + time, (protocol.NOTE, task_id, checkpoint)))
        payload = None if performance.ending is None else tasks.encode(performance.ending)
        reports.append((now + performance.length, (protocol.DONE, task_id, payload)))
        self._running[task_id] = reports

    def _perform(self, performance: Performance) -> None:
        name = performance.attempt.activity.name
        child = self._registry.stands_for.get(name)
        key = ("activity", name) if child is None else ("workflow", child)
        if performance.attempt.codec is not None:
            try:
                performance.attempt.fetch()
            except tasks.WorkerCodecFailed as error:
                performance.ending = Failure.of(error)
                return
        size = self._stage.settings.max_value_size
        with contextlib.suppress(BadValue, tasks.WorkerUnfit):  # the attempt below reports it
            called = Called.of(performance.attempt, self._clock.now, size)
            self._calls.setdefault(key, []).append(called)
        performance.run(self._loop, size)
