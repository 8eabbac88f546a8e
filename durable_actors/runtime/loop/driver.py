"""Runs the loop on a thread, and on a new one if workflow code gets that one stuck."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from random import Random
from typing import Any

from durable_actors.model.errors import Refused, StoreDamaged, Unreachable
from durable_actors.model.ports import Clock, Reply, Transport
from durable_actors.model.requests import Rejection, Request, rejection
from durable_actors.model.settings import Settings
from durable_actors.runtime.loop.loop import HostRequests, Loop
from durable_actors.runtime.turn.watchdog import Superseded, Watchdog
from durable_actors.store.store import Store
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import Halt, refuse_in_workflow

log = logging.getLogger("durable_actors.engine")


class Driver:
    def __init__(
        self,
        store: Store,
        transport: Transport,
        clock: Clock,
        registry: Registry,
        settings: Settings,
        hang_up: Callable[[], None],
        host_requests: HostRequests,
    ) -> None:
        """`hang_up` closes the transport if an error ends the loop, so that no peer waits on."""
        self._hang_up = hang_up
        self._transport = transport
        self._watchdog = Watchdog(settings.step_limit, self._spawn)
        self.loop = Loop(
            store, transport, clock, registry, settings, self._watchdog, Random(), host_requests
        )
        self._pid = os.getpid()
        self._stopping = False
        #: Done when the loop has ended, with the error that ended it, if any.
        self.ended: Future[None] = Future()
        #: Once the loop has ended, the answer to every request.
        self._farewell: Rejection | None = None
        self._dismissing = threading.Lock()

    def start(self) -> None:
        if self.loop.services.blob_io is not None:
            self.loop.services.blob_io.use_threads()
        self._watchdog.start()
        self._spawn()

    def submit(self, request: Request[Any], reply: Reply) -> None:
        """Safe from any thread. `reply` is called on the loop's."""
        self.check_caller()
        self.loop.requests.append((request, reply, None))
        if self._farewell is None:
            self._transport.wake()
        else:
            self._dismiss(self._farewell)

    def enqueue(self, request: Request[Any], reply: Reply, request_id: bytes | None) -> None:
        """Take a request that came through the transport, on the loop's thread."""
        self.loop.requests.append((request, reply, request_id))

    def check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise Refused(
                "an engine cannot be used after fork; open it in the process that uses it"
            )
        refuse_in_workflow()

    def stop(self) -> None:
        """Commit what has arrived, then end the loop."""
        self._stopping = True
        self._transport.wake()
        self.ended.exception()
        self._watchdog.close()
        if self.loop.services.blob_io is not None:
            self.loop.services.blob_io.close()

    def _spawn(self) -> None:
        threading.Thread(target=self._serve, name="durable-actors-engine", daemon=True).start()

    def _serve(self) -> None:
        self._watchdog.watched = threading.get_ident()
        try:
            self._run()
        except (Superseded, Halt):
            return  # another thread has the loop now, so this one must touch nothing
        except BaseException as error:
            kind = StoreDamaged if isinstance(error, StoreDamaged) else Unreachable
            failure = kind(f"the engine has stopped: {error!r}")
            failure.__cause__ = error
            with contextlib.suppress(Exception):  # the error may have come from a log's filter
                log.critical("the engine has stopped after an unexpected error", exc_info=error)
            try:
                self._dismiss(rejection(failure))
                self._hang_up()
            finally:
                self.ended.set_exception(failure)
        else:
            self.ended.set_result(None)

    def _run(self) -> None:
        loop, is_last = self.loop, False
        while True:
            loop.step()  # first, because a new thread starts in the middle of a turn
            if loop.commit(is_last):
                loop.act()
            if is_last:
                break
            self._transport.wait(0 if self._stopping else loop.time_to_wait())
            is_last = self._stopping
            loop.drain()
        loop.unload()
        # Last, because from here on callers empty the requests, and no turn may follow.
        self._dismiss(Rejection("Unreachable", "the engine was closed before it could answer"))
        self._farewell = Rejection("Refused", "the engine is closed")

    def _dismiss(self, rejected: Rejection) -> None:
        with self._dismissing:
            self._farewell = rejected
            self.loop.dismiss(rejected)
