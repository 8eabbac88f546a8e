"""Clients of an engine in another process."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Iterable
from queue import Empty, SimpleQueue
from typing import Any, ClassVar, Self

from durable_actors.client import payloads
from durable_actors.client.arguments import accepted
from durable_actors.client.channels import AsyncChannel, BaseChannel, Channel
from durable_actors.client.instances import AsyncInstances, Instances
from durable_actors.links import PathOrAddress, open_link
from durable_actors.model import requests, wire
from durable_actors.model.errors import DurableError, Refused
from durable_actors.model.interceptors import Interceptor, check_interceptors
from durable_actors.model.lazy import asyncio
from durable_actors.model.limits import Duration, optional_seconds
from durable_actors.model.payloads import encoding, homes
from durable_actors.model.payloads.codec import Codec, check_codec, name_of
from durable_actors.model.payloads.homes import Home, NoEngine
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Rejection, Request
from durable_actors.workflow.registry import Registry
from durable_actors.workflow.run import refuse_in_workflow
from durable_broker import BrokerError, Key, NoAnswer, Requester
from durable_broker.requester import Callback

log = logging.getLogger("durable_actors.client")


class _EngineRequester(Requester):
    """A requester that remembers where the engine keeps its blobs, which its welcome says."""

    home: Home | None = None

    def on_welcome(self, welcome: dict[str, Any]) -> None:
        self.home = Home.announced(welcome["about"])
        super().on_welcome(welcome)


class _Remote:
    """A connection that is kept up by a thread of its own."""

    def __init__(
        self,
        place: PathOrAddress,
        key_file: PathOrAddress | None,
        timeout: Duration | None,
        codec: Codec | None,
    ) -> None:
        self._codec_name = name_of(check_codec(codec))
        patience = optional_seconds(timeout, "the client's timeout")
        local = codec and homes.local_folder(codec)
        # With no timeout, `home` could block a thread for as long as the engine is away. So it
        # gives up after a second, unless the codec needs the answer to find a relative folder.
        self._home_wait = None if patience is not None or (local and local.is_relative) else 1.0
        self._link, self._release = open_link(place, key_file)
        #: This is only what the key's file claims. The engine enforces its own record of the role.
        self.is_read_only = key_file is not None and Key.load(key_file).role == "reader"
        self._requester = _EngineRequester(self._link.wake, f"the engine at {place}", patience)
        #: The requester's ticket for each open wait that only reads, by the wait's own ticket.
        self._waits: dict[bytes, int] = {}
        self._noting_wait = threading.RLock()
        self._pid = os.getpid()
        #: Why the link has ended, or None while it runs.
        self._ending: BrokerError | None = None
        self._failing = threading.RLock()
        self._thread = threading.Thread(target=self._run, name="durable-actors-client", daemon=True)
        self._thread.start()

    def _readable(self, request: Request[Any], data: bytes) -> object:
        answer = wire.decode_answer(request, data)
        if self._codec_name is None and encoding.may_be_in(data):
            return payloads.masked(request, answer)
        return answer

    def submit(self, request: Request[Any], reply: Reply) -> None:
        self._check_caller()

        def on_answer(answer: bytes | BrokerError) -> None:
            if isinstance(answer, bytes):
                reply(self._readable(request, answer))
            else:
                kind = "Unreachable" if isinstance(answer, NoAnswer) else "Refused"
                reply(Rejection(kind, str(answer)))

        if isinstance(request, requests.PeekOutcome) and (
            ticket := self._forget_wait(request.ticket)
        ):
            # Or a wait that the engine does not have just now would be sent again after its end.
            self._requester.withdraw(ticket)
        if isinstance(request, requests.Waiting) and request.traits.is_read:
            self._submit_wait(request, on_answer)
        elif request.traits.is_read or getattr(request, "is_kept", False):
            self._requester.ask(wire.encode_request(request, None, self._codec_name), on_answer)
        else:
            payload = wire.encode_request(request, os.urandom(wire.RECEIPT_BYTES), self._codec_name)
            self._requester.ask(payload, on_answer, requests.REPEATABLE_FOR)
        if self._ending is not None:
            with self._failing:
                self._requester.fail_all(self._ending)

    def home(self) -> Home:
        """Where the engine keeps its blobs. It waits for a connection as any request would."""
        while (home := self._requester.home) is None:
            answers: SimpleQueue[object] = SimpleQueue()
            self.submit(requests.Lookup("anyone there?"), answers.put)
            try:
                answer = answers.get(timeout=self._home_wait)
            except Empty:
                return Home()
            if self._requester.home is None:
                try:
                    accepted(answer)
                except DurableError as error:
                    raise NoEngine(error) from None
        return home

    def close(self) -> None:
        self._check_caller()
        self._link.stop()
        self._thread.join()

    def _submit_wait(self, wait: requests.Waiting[Any], callback: Callback) -> None:
        def on_answer(answer: bytes | BrokerError) -> None:
            self._forget_wait(wait.ticket)
            callback(answer)

        payload = wire.encode_request(wait, None, self._codec_name)
        with self._noting_wait:  # the answer may come before `ask` has returned
            self._waits[wait.ticket] = self._requester.ask(payload, on_answer)

    def _forget_wait(self, ticket: bytes) -> int | None:
        with self._noting_wait:
            return self._waits.pop(ticket, None)

    def _check_caller(self) -> None:
        if os.getpid() != self._pid:
            raise Refused("a client cannot be used after fork; make it in the process that uses it")
        refuse_in_workflow()

    def _run(self) -> None:
        try:
            self._link.run(self._requester)
            with self._failing:
                self._end(NoAnswer("the client was closed before the engine answered"))
                self._ending = BrokerError("the client is closed")
        except BrokerError as error:
            self._end(error)
        except Exception as error:
            log.exception("the client has stopped after an unexpected error")
            self._end(NoAnswer(f"the client has stopped: {error!r}"))
        finally:
            self._release()

    def _end(self, error: BrokerError) -> None:
        with self._failing:
            self._ending = error
            self._requester.fail_all(error)


class _BaseClient:
    _channel_type: ClassVar[type[BaseChannel]]

    def __init__(
        self,
        place: PathOrAddress,
        key_file: PathOrAddress | None = None,
        *,
        timeout: Duration | None = 30,
        code: Iterable[object] = (),
        interceptors: Iterable[Interceptor] = (),
        codec: Codec | None = None,
    ) -> None:
        registry, hooks = Registry(code), check_interceptors(interceptors)
        self._remote = _Remote(place, key_file, timeout, codec)
        located = homes.at(codec, self._remote.home)
        self._channel: Any = self._channel_type(self._remote, registry, hooks, located)


class Client(Instances, _BaseClient):
    """Talks to an engine in another process, with the same methods as an `Engine`.

    `place` is the store's folder, or `tcp://HOST:PORT` with a `key_file`. A client may be made
    before the engine starts, and rides out its restart. A call raises `Unreachable` once there
    has been no connection for `timeout`. Results that `get` leads to are typed by `code`.

    >>> with Client("state") as client:
    ...     client.get("fw-2.0").send(approved, "ops")
    """

    _channel_type = Channel

    def close(self) -> None:
        """Let go of the connection. Instances carry on."""
        self._remote.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class AsyncClient(AsyncInstances, _BaseClient):
    """A `Client` whose methods are awaited."""

    _channel_type = AsyncChannel

    async def close(self) -> None:
        await asyncio.to_thread(self._remote.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.close()
