"""Wires the store, the loop, the broker and a worker into an engine."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Self, Unpack

import zmq

from durable_actors import links
from durable_actors.client.channels import AsyncChannel, Channel
from durable_actors.client.instances import AsyncInstances, Instances
from durable_actors.hosts import service
from durable_actors.model.errors import Refused
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import Duration, seconds
from durable_actors.model.settings import EngineSettings, Settings
from durable_actors.runtime.clock import SystemClock
from durable_actors.runtime.loop.driver import Driver
from durable_actors.store import folder
from durable_actors.store.store import Store
from durable_actors.worker.runner import Runner
from durable_actors.workflow.registry import Registry
from durable_broker import Broker, BrokerError, Keyring, Link, addresses, protocol

StorePath = str | os.PathLike[str]

_INPROC = "inproc://tasks"


log = logging.getLogger("durable_actors.engine")


def _new_broker(
    context: zmq.Context[zmq.Socket[bytes]], settings: Settings, about: dict[str, object]
) -> Broker:
    """`about` is told to each worker and client. It may be added to until the loop starts."""
    size = settings.max_value_size
    max_item = max(protocol.MAX_ITEM_BYTES, 4 * size)
    about["max_value_size"] = size
    if settings.codec is not None:
        about["codec"] = settings.codec.name
    return Broker(context, settings.lease, max_item, about=about)


def _listen(broker: Broker, store: Path, listen: str | None) -> str | None:
    """Bind the engine's sockets, and return its TCP address if it has one."""
    broker.bind(_INPROC)
    try:
        broker.bind(links.socket_of(store))
    except BrokerError as error:
        # Some file systems, such as FAT, cannot hold a socket. The engine is of use without.
        log.warning("other processes cannot reach this engine through its store: %s", error)
    try:
        return (
            broker.bind(addresses.tcp(listen), Keyring(store / folder.KEYRING)) if listen else None
        )
    except BrokerError as error:
        raise Refused(str(error)) from None


class _Parts:
    """Everything that runs for one store."""

    def __init__(
        self,
        path: StorePath,
        code: Iterable[object],
        given: EngineSettings,
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self.registry, settings = Registry(code), Settings.checked(given)
        if settings.listen is not None:
            links.check_tcp(settings.listen)
        self.interceptors, self.codec = settings.interceptors, settings.codec
        self._pid = os.getpid()
        self._closing = threading.Lock()
        self._runner: Runner | None = None
        with contextlib.ExitStack() as undo:
            store = undo.enter_context(contextlib.closing(Store(path, settings.max_size)))
            context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
            undo.callback(context.term)
            sockets = undo.enter_context(contextlib.ExitStack())
            about: dict[str, object] = {}
            broker = _new_broker(context, settings, about)
            sockets.callback(broker.close)
            self.address = _listen(broker, store.path, settings.listen)
            self.driver = Driver(
                store,
                broker,
                SystemClock(),
                self.registry,
                settings,
                sockets.close,
                service.broker_requests(broker),
            )
            if (blob_io := self.driver.loop.services.blob_io) is not None:
                self.codec, about["blobs"] = blob_io.codec, tuple(blob_io.home)
            # Only a key has a role, and only TCP has keys.
            secret = Keyring(store.path / folder.KEYRING).server_secret() if self.address else ""
            broker.service = service.RequestService(
                broker, self.driver.enqueue, self.driver.loop, secret.encode()
            )
            if settings.threads:
                self._runner = Runner(
                    Link(context, _INPROC),
                    self.registry,
                    settings.threads,
                    self.interceptors,
                    settings.queues,
                    codec=self.codec,
                )
                self._runner.start(loop)
            self.driver.start()
            undo.callback(self.driver.stop)
            self._undo = undo.pop_all()
        atexit.register(self._close_at_exit)

    def close(self, grace: Duration) -> None:
        self.driver.check_caller()
        time = seconds(grace, "grace")
        try:
            if self._runner is not None:
                # An engine that has died takes no results, so there is nothing to wait for.
                self._runner.close(0 if self.driver.ended.done() else time)
        finally:
            with self._closing:
                if self._runner is not None:
                    self._runner.close(0)  # in case Ctrl-C cut the grace short
                self._undo.close()
                atexit.unregister(self._close_at_exit)

    def _close_at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.close(0)


class Engine(Instances):
    """Opens or creates the store at `path`, and runs it. Unfinished instances carry on.

    `code` lists workflows, activities, objects with activity methods, actors' classes, and
    modules. Any thread may use an engine.

    >>> with Engine("state", [rollout, flash]) as engine:
    ...     engine.start(rollout("pump-7")).result()
    """

    def __init__(
        self, path: StorePath, code: Iterable[object] = (), **settings: Unpack[EngineSettings]
    ) -> None:
        self._parts = _Parts(path, code, settings, None)
        self._channel = Channel(
            self._parts.driver, self._parts.registry, self._parts.interceptors, self._parts.codec
        )

    @property
    def address(self) -> str | None:
        """Where the engine listens on TCP, with its real port, if `listen` is set."""
        return self._parts.address

    def run(self) -> None:
        """Block until the engine is closed. Raises if an error has stopped it."""
        self._parts.driver.check_caller()
        self._parts.driver.ended.result()

    def close(self, grace: Duration = 10) -> None:
        """Give running activities `grace` to finish, then stop. The rest run again later."""
        self._parts.close(grace)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncEngine(AsyncInstances):
    """An `Engine` whose methods are awaited. Async activities run on the caller's loop.

    >>> async with AsyncEngine("state", [rollout, flash]) as engine:
    ...     handle = await engine.start(rollout("pump-7"))
    ...     await handle.result()
    """

    def __init__(
        self, path: StorePath, code: Iterable[object] = (), **settings: Unpack[EngineSettings]
    ) -> None:
        self._arguments = (path, code, settings)
        self._opened: tuple[_Parts, AsyncChannel] | None = None
        self._opening = threading.Lock()
        # One that is made outside a loop, as a module's global is, opens at its first use.
        if asyncio._get_running_loop() is not None:
            self._open()

    def _open(self) -> tuple[_Parts, AsyncChannel]:
        with self._opening:
            if self._opened is None:
                parts = _Parts(*self._arguments, asyncio.get_running_loop())
                self._opened = (
                    parts,
                    AsyncChannel(parts.driver, parts.registry, parts.interceptors, parts.codec),
                )
            return self._opened

    @property
    def _channel(self) -> AsyncChannel:  # type: ignore[override]
        return (self._opened or self._open())[1]

    @property
    def address(self) -> str | None:
        return self._open()[0].address

    async def run(self) -> None:
        driver = self._open()[0].driver
        driver.check_caller()
        await asyncio.shield(asyncio.wrap_future(driver.ended))

    async def close(self, grace: Duration = 10) -> None:
        """Give running activities `grace` to finish, then stop. The rest run again later."""
        if self._opened is not None:
            await asyncio.to_thread(self._opened[0].close, grace)

    async def __aenter__(self) -> Self:
        self._open()
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
