"""Workers for an engine in another process."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
from collections.abc import Iterable
from typing import Self, TypedDict, Unpack

from durable_actors.links import PathOrAddress, open_link
from durable_actors.model.errors import BadValue, Refused
from durable_actors.model.interceptors import Interceptor, check_interceptors
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import Duration, check_count, check_name, seconds
from durable_actors.model.payloads.codec import Codec, check_codec
from durable_actors.model.queues import check_queues
from durable_actors.model.settings import Settings
from durable_actors.worker.runner import Runner, WorkerStatus
from durable_actors.workflow.registry import Registry


class WorkerSettings(TypedDict, total=False):
    #: The queues to serve, or "*" for all. By default it is only "default".
    queues: Iterable[str] | None
    threads: int
    key_file: PathOrAddress | None
    #: A label for this version of the code, by which its workers can be drained together.
    build: str | None
    interceptors: Iterable[Interceptor]
    codec: Codec | None


class _WorkerParts:
    """What the sync and the async worker share: a runner that takes tasks from `start` on."""

    def __init__(
        self,
        place: PathOrAddress,
        code: Iterable[object],
        *,
        queues: Iterable[str] | None = None,
        threads: int = Settings.threads,
        key_file: PathOrAddress | None = None,
        build: str | None = None,
        interceptors: Iterable[Interceptor] = (),
        codec: Codec | None = None,
    ) -> None:
        registry = Registry(code)
        if not registry.activities:
            raise BadValue("the worker's code holds no activity, so it would have nothing to do")
        names = check_queues(queues)
        check_count(threads, "threads", 1)
        label = "" if build is None else check_name(build, "the build label")
        hooks = check_interceptors(interceptors)
        check_codec(codec)
        link, release = open_link(place, key_file)
        self._runner = Runner(link, registry, threads, hooks, names, label, release, codec)
        self._pid = os.getpid()
        self._starting = threading.Lock()

    @property
    def runner(self) -> Runner:
        if os.getpid() != self._pid:
            raise Refused("a worker cannot be used after fork; make it in the process that uses it")
        return self._runner

    def start(self, loop: asyncio.AbstractEventLoop | None) -> None:
        with self._starting:
            if not self.runner.is_started:
                self.runner.start(loop)
                atexit.register(self._close_at_exit)

    def close(self, grace: Duration) -> None:
        time = seconds(grace, "grace")
        self.runner.stop(time)
        self.start(None)  # one that never started still has a link to close
        self.runner.close(time)
        atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close(0)


class Worker:
    """Runs activities for the engine at `place`, from the moment that it is made.

    `place` is the store's folder, or `tcp://HOST:PORT` with a `key_file`. A worker may start
    before the engine, and keeps running its tasks while the engine restarts.

    >>> with Worker("state", [flash], queues=["lab"]) as worker:
    ...     worker.run()
    """

    def __init__(
        self, place: PathOrAddress, code: Iterable[object], **settings: Unpack[WorkerSettings]
    ) -> None:
        self._parts = _WorkerParts(place, code, **settings)
        self._parts.start(None)

    def run(self) -> None:
        """Block until the worker is closed or drained. Raises `Refused` if the engine is."""
        self._parts.runner.ended.result()

    def status(self) -> WorkerStatus:
        """Readiness and liveness, without I/O."""
        return self._parts.runner.status()

    def close(self, grace: Duration = 10) -> None:
        """Take no more tasks, and give running ones `grace`. The rest go to other workers."""
        self._parts.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncWorker:
    """A `Worker` whose async activities run on the caller's loop."""

    def __init__(
        self, place: PathOrAddress, code: Iterable[object], **settings: Unpack[WorkerSettings]
    ) -> None:
        self._parts = _WorkerParts(place, code, **settings)
        # One that is made outside a loop, as a module's global is, starts at its first use.
        with contextlib.suppress(RuntimeError):
            self._parts.start(asyncio.get_running_loop())

    async def run(self) -> None:
        self._parts.start(asyncio.get_running_loop())
        await asyncio.shield(asyncio.wrap_future(self._parts.runner.ended))

    def status(self) -> WorkerStatus:
        return self._parts.runner.status()

    async def close(self, grace: Duration = 10) -> None:
        await asyncio.to_thread(self._parts.close, grace)

    async def __aenter__(self) -> Self:
        self._parts.start(asyncio.get_running_loop())
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
