"""A `Connection` to a Temporal server, and the workers that go with it.

The SDK needs an event loop, so all of it runs on one, in a thread of its own.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, TLSConfig
from temporalio.service import RPCError, RPCStatusCode

from durable_actors.model import actor_requests, requests
from durable_actors.model.errors import BadValue, DurableError, NotFound, Refused, Unreachable
from durable_actors.model.limits import Duration, check_name, seconds
from durable_actors.model.ports import Reply
from durable_actors.model.queues import check_queues
from durable_actors.model.settings import GivenSettings, Settings
from durable_actors.temporal import attempts, limits, payloads
from durable_actors.temporal.client.actors import TemporalActors
from durable_actors.temporal.client.instances import TemporalInstances
from durable_actors.temporal.client.schedules import TemporalSchedules
from durable_actors.temporal.couriers import Couriers
from durable_actors.temporal.headroom import Headroom
from durable_actors.temporal.workers import Workers
from durable_actors.worker.stops import Stop
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import refuse_in_workflow

_CONNECT_TIMEOUT = 10.0
#: However short the grace, a close gives messages that nobody waits for this long to be accepted.
_FLUSH_TIMEOUT = 2.0
_NO_ANSWER = (RPCStatusCode.UNAVAILABLE, RPCStatusCode.DEADLINE_EXCEEDED, RPCStatusCode.CANCELLED)


@dataclass(frozen=True)
class Server:
    """Where an engine connects, and which work it takes there."""

    target: str | Client
    namespace: str
    task_queue: str
    tls: bool | TLSConfig | None
    api_key: str | None
    run_workflows: bool
    queues: Iterable[str] | None
    history_limit: limits.HistoryLimit


class TemporalConnection:
    def __init__(self, place: Server, code: Iterable[object], given: GivenSettings) -> None:
        self.registry, settings = Registry(code), Settings.checked(given)
        limits.check_settings(given)
        if given.get("max_value_size", 0) > payloads.MAX_VALUE_BYTES:
            raise limits.unsupported(f"a max_value_size over {payloads.MAX_VALUE_BYTES:,}")
        if settings.lease < 1:
            raise limits.unsupported("a lease under 1 s")
        size = min(settings.max_value_size, payloads.MAX_VALUE_BYTES)
        self._place, self._settings = place, replace(settings, max_value_size=size)
        for name, activity in self.registry.activities.items():
            limits.check_activity(name, activity.options)
        check_name(place.task_queue, "the task queue")
        self._queues = check_queues(place.queues)
        if not isinstance(place.target, Client):
            self.address = check_name(place.target, "the address of the Temporal server")
        elif (
            place.tls or place.api_key or place.namespace not in ("default", place.target.namespace)
        ):
            raise BadValue("a client brings its own namespace, tls and api_key; set them there")
        else:
            self.address = place.target.service_client.config.target_host
        #: Done once it is connected, and once it has stopped.
        self.ready: Future[None] = Future()
        self.ended: Future[None] = Future()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._stop, self._connected = asyncio.Event(), asyncio.Event()
        self._grace = 0.0
        self._process_stop = Stop()
        self._routes: dict[type, Callable[[Any], Awaitable[object]]] = {}
        self._asking: dict[object, asyncio.Task[None]] = {}

    def open(self, activity_loop: asyncio.AbstractEventLoop | None) -> None:
        """Begin to connect, unless that has been done."""
        with self._lock:
            if self._loop is None:
                self._loop = loop = asyncio.new_event_loop()
                if self._settings.threads and self.registry.activities:
                    self._process_stop.open(activity_loop)
                arguments = (loop, activity_loop or loop)
                threading.Thread(None, self._main, "temporal", arguments, daemon=True).start()
                atexit.register(self.close, 0)

    def close(self, grace: Duration) -> None:
        self._grace = seconds(grace, "grace")
        if self._loop is not None:
            with contextlib.suppress(RuntimeError):  # it has stopped already
                self._loop.call_soon_threadsafe(self._stop.set)
            self.ended.exception()
            self._process_stop.close()
            atexit.unregister(self.close)

    def submit(self, request: requests.Request[Any], reply: Reply) -> None:
        refuse_in_workflow()
        with self._lock:
            if self._loop is not None and not self._stop.is_set():
                self._loop.call_soon_threadsafe(self._begin, request, reply)
                return
        reply(requests.rejection(self._closed()))

    def _closed(self) -> DurableError:
        error = self.ready.exception() if self.ready.done() else None
        return error if isinstance(error, DurableError) else Refused("the engine is closed")

    def _main(self, loop: asyncio.AbstractEventLoop, activities: asyncio.AbstractEventLoop) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(self._serve(activities))
        except BaseException as error:
            self._process_stop.close()
            self.ended.set_exception(error)
        else:
            self.ended.set_result(None)

    async def _serve(self, activity_loop: asyncio.AbstractEventLoop) -> None:
        try:
            client = await self._connect()
            queue, size = self._place.task_queue, self._settings.max_value_size
            headroom = Headroom(client, self._place.history_limit)
            instances = TemporalInstances(client, queue, self.registry, size, headroom)
            schedules = TemporalSchedules(client, queue, instances.starts.check)
            actors = TemporalActors(client, queue, self.registry, size, headroom)
            self._routes = instances.routes | schedules.routes | actors.routes
            couriers = Couriers(client, queue, instances.starts, headroom)
            runner = attempts.Attempts(self._settings, activity_loop, self._process_stop, headroom)
            workers = Workers(
                client, queue, self.registry, self._settings, runner, headroom, couriers
            )
            workers.start(self._place.run_workflows, self._queues)
            self.ready.set_result(None)
            self._connected.set()
            stopped: asyncio.Future[Any] = asyncio.create_task(self._stop.wait())
            await asyncio.wait([stopped, workers.ended], return_when=asyncio.FIRST_COMPLETED)
            runner.begin_closing()
            await asyncio.gather(
                instances.messages.flush(_FLUSH_TIMEOUT), actors.flush(_FLUSH_TIMEOUT)
            )
            asyncio.get_running_loop().call_later(self._grace, runner.give_up)
            await workers.shut_down()
        except Exception as error:
            if not self.ready.done():
                self.ready.set_exception(error)
            raise
        finally:
            with self._lock:
                self._stop.set()
            await asyncio.sleep(0)  # lets in the requests that were on their way
            await asyncio.sleep(0)

    async def _connect(self) -> Client:
        place = self._place
        try:
            async with asyncio.timeout(_CONNECT_TIMEOUT):
                client = place.target
                if isinstance(client, str):
                    client = await Client.connect(
                        client, namespace=place.namespace, tls=place.tls, api_key=place.api_key
                    )
                asked = DescribeNamespaceRequest(namespace=client.namespace)
                await client.workflow_service.describe_namespace(asked)
                return client
        except RPCError as error:
            raise self._translated(error) from None
        except (RuntimeError, TimeoutError, ValueError) as error:
            raise self._unreachable(error) from None

    def _begin(self, request: requests.Request[Any], reply: Reply) -> None:
        if isinstance(request, requests.PeekOutcome) and request.ticket in self._asking:
            self._asking[request.ticket].cancel()
        if isinstance(request, requests.PeekOutcome) and request.ref == actor_requests.NOBODY:
            return reply(None)  # it only withdraws a wait for an actor
        # An update is sent however soon its caller stops waiting.
        is_update = isinstance(request, requests.AskUpdate)
        key = (
            request.ticket if isinstance(request, requests.Waiting) and not is_update else object()
        )
        self._asking[key] = task = asyncio.create_task(self._answer(request, reply))
        task.add_done_callback(lambda _: self._asking.pop(key, None))

    async def _answer(self, request: requests.Request[Any], reply: Reply) -> None:
        kind = type(request)
        try:
            await self._connected.wait()
            if (route := self._routes.get(kind)) is None:
                raise limits.unsupported(f"{request.operation()}()")
            reply(await route(request))
        except asyncio.CancelledError:
            reply(requests.rejection(self._closed()))
            raise
        except Exception as error:
            reply(requests.rejection(self._translated(error)))

    def _translated(self, error: Exception) -> DurableError:
        if isinstance(error, DurableError):
            return error
        if not isinstance(error, RPCError) or error.status in _NO_ANSWER:
            return self._unreachable(error)
        kind = NotFound if error.status is RPCStatusCode.NOT_FOUND else Refused
        return kind(f"the Temporal server at {self.address} says: {error.message}")

    def _unreachable(self, error: Exception) -> Unreachable:
        why = str(error) or type(error).__name__
        return Unreachable(f"no answer came from the Temporal server at {self.address}: {why}")
