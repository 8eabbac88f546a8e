"""The SDK's workers of one engine: for its workflows, its couriers, and each activity queue."""

from __future__ import annotations

import asyncio
import contextlib
import warnings
from datetime import timedelta

from temporalio.client import Client
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from durable_actors.model import queues
from durable_actors.model.settings import Settings
from durable_actors.temporal import attempts, limits, mail
from durable_actors.temporal.couriers import Couriers
from durable_actors.temporal.entities import entity
from durable_actors.temporal.entities.turns import Turns
from durable_actors.temporal.headroom import Headroom
from durable_actors.temporal.hosting import inheritance, journal
from durable_actors.temporal.hosting.definitions import definition_of
from durable_actors.temporal.hosting.host import HostServices
from durable_actors.temporal.hosting.originals import Originals
from durable_actors.workflow.registry import Registry

_NEVER = timedelta(days=365)
_COURIER_GRACE = timedelta(seconds=2)
#: Heartbeats are spaced out before the SDK gets them, so it is not to hold them back further.
_THROTTLE = timedelta(seconds=0.25)
#: The SDK evicts a run even while its marker is being written, and then takes the step again. With
#: room for one run or none, two can drive each other out until their tasks time out.
_LEAST_CACHE = 10
_USUAL_CACHE = 2_000


class Workers:
    """It must be made on the event loop of the client."""

    def __init__(
        self,
        client: Client,
        task_queue: str,
        registry: Registry,
        settings: Settings,
        runner: attempts.Attempts,
        headroom: Headroom,
        couriers: Couriers,
    ) -> None:
        self._couriers = couriers
        self._client, self._task_queue, self._registry = client, task_queue, registry
        self._settings, self._runner, self._headroom = settings, runner, headroom
        self._loop = asyncio.get_running_loop()
        self._running: dict[Worker, asyncio.Task[None]] = {}
        self._served: set[str] = set()
        self._serves_all = False
        #: Done once any of them has ended.
        self.ended: asyncio.Future[None] = self._loop.create_future()

    def start(self, run_workflows: bool, served: queues.Served) -> None:
        if run_workflows and (self._registry.workflows or self._registry.actors):
            self._serve_workflows()
            self._serve_couriers()
        if self._settings.threads and self._registry.activities:
            named = [each.options.queue for each in self._registry.activities.values()]
            queues.log_unserved(served, named)
            self._serves_all = served is None
            for queue in served or [queues.DEFAULT, *named]:
                self._serve(queue)

    async def shut_down(self) -> None:
        """Stop them all, and raise the error of any that has failed."""
        self._serves_all = False
        await asyncio.sleep(0)  # one that was just added has to begin before it can stop
        await asyncio.gather(*(each.shutdown() for each in self._running), *self._running.values())

    def _on_queue(self, queue: str) -> None:
        """Temporal polls queues only by name, so "*" learns of some from the calls made here."""

        def serve() -> None:
            if self._serves_all:
                self._serve(queue)

        if self._serves_all and queue not in self._served:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(serve)

    def _serve_workflows(self) -> None:
        # The SDK says this when such an eviction comes just after the marker. That does no harm,
        # but where warnings are errors it would stop the worker.
        warnings.filterwarnings(
            "ignore",
            "Cannot find activity to cancel for token b.local_act_",
            module=r"temporalio\.worker\.",
        )
        originals = Originals(self._client)
        services = HostServices(
            self._registry,
            self._settings,
            originals.read,
            self._on_queue,
            self._headroom.limit,
            self._headroom.reserve_all,
        )
        registry = self._registry
        turns = Turns(registry, self._settings, self._headroom, self._couriers.check_start)
        entities = entity.EntityServices(registry, turns, self._headroom.limit)
        names = {*registry.workflows, *(m.name for m in registry.methods.values() if m.is_async)}
        worker = Worker(
            self._client,
            task_queue=self._task_queue,
            workflows=[
                entity.definition_of(entities),
                *(definition_of(n, services) for n in names),
            ],
            activities=[journal.record, turns.take, *inheritance.ACTIVITIES],
            no_remote_activities=True,
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=_cache_size(self._settings),
            # How long the runs that a dead worker had cached wait before another takes them.
            sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
            graceful_shutdown_timeout=_NEVER,  # a marker that is being written is not cancelled
        )
        self._run(worker)

    def _serve_couriers(self) -> None:
        worker = Worker(
            self._client,
            task_queue=mail.courier_queue(self._task_queue),
            activities=self._couriers.activities,
            graceful_shutdown_timeout=_COURIER_GRACE,
        )
        self._run(worker)

    def _serve(self, queue: str) -> None:
        if queue in self._served:
            return
        self._served.add(queue)
        ours = self._registry.activities.values()
        worker = Worker(
            self._client,
            task_queue=limits.task_queue_of(self._task_queue, queue),
            activities=[self._runner.definition_of(each, self._registry) for each in ours],
            max_concurrent_activities=self._runner.places(ours),
            max_heartbeat_throttle_interval=_THROTTLE,
            default_heartbeat_throttle_interval=_THROTTLE,
            graceful_shutdown_timeout=_NEVER,  # `give_up` ends the grace
        )
        self._run(worker)

    def _run(self, worker: Worker) -> None:
        self._running[worker] = task = asyncio.create_task(worker.run())
        task.add_done_callback(self._on_end)

    def _on_end(self, task: asyncio.Task[None]) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


def _cache_size(settings: Settings) -> int:
    return _USUAL_CACHE if settings.cache_size is None else max(settings.cache_size, _LEAST_CACHE)
