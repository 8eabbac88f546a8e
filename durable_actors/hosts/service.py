"""Serves clients in other processes: reads their requests, checks their roles, and answers."""

from __future__ import annotations

import os
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from msgspec.structs import replace

from durable_actors.hosts import roles
from durable_actors.model import requests, wire
from durable_actors.model.errors import DurableError, NotFound
from durable_actors.model.info import EngineStatus, QueueInfo, WorkerInfo
from durable_actors.model.payloads import encoding
from durable_actors.model.payloads.codec import name_of
from durable_actors.model.ports import Reply
from durable_actors.model.requests import Request, rejection
from durable_actors.runtime.loop.loop import HostRequests, Loop
from durable_actors.runtime.visibility import describe
from durable_broker import Broker, Connection, Peer
from durable_broker.connection import Account
from durable_broker.dispatcher import Dispatcher

Enqueue = Callable[[Request[Any], Reply, bytes | None], None]

#: An instance, and the ticket of a wait for it.
WaitKey = tuple[requests.Ref, bytes]

#: How many waits of one key are kept, and how many bytes of them. Both are well below the
#: broker's limits on open requests, so waits never keep other requests out.
MAX_WAITS = 100_000
MAX_WAIT_BYTES = 32 * 1024 * 1024


class _Waits:
    """One account's waits. Beyond the limits they take turns, and the callers keep the rest."""

    def __init__(self) -> None:
        #: The size and caller of each, oldest first.
        self._kept: OrderedDict[WaitKey, tuple[int, Connection]] = OrderedDict()
        self._by_caller: defaultdict[Connection, dict[WaitKey, None]] = defaultdict(dict)
        self._bytes = 0

    def add(self, caller: Connection, wait: WaitKey, size: int) -> list[WaitKey]:
        """Returns those that have to make room."""
        self.remove(wait)
        self._kept[wait], self._by_caller[caller][wait] = (size, caller), None
        self._bytes += size
        evicted = []
        while len(self._kept) > MAX_WAITS or (self._bytes > MAX_WAIT_BYTES and len(self._kept) > 1):
            evicted.append(next(iter(self._kept)))
            self.remove(evicted[-1])
        return evicted

    def remove(self, wait: WaitKey) -> bool:
        """Returns whether it was still kept."""
        if (kept := self._kept.pop(wait, None)) is not None:
            self._bytes -= kept[0]
            del self._by_caller[kept[1]][wait]
        return kept is not None

    def remove_all(self, caller: Connection) -> list[WaitKey]:
        waits = list(self._by_caller[caller])
        for wait in waits:
            self.remove(wait)
        del self._by_caller[caller]
        return waits


class RequestService:
    """All of this runs on the loop's thread."""

    def __init__(
        self, broker: Broker, enqueue: Enqueue, loop: Loop, secret: bytes | None = None
    ) -> None:
        """`secret` signs what callers must bring back, even after a restart."""
        self._loop, self._secret = loop, secret or os.urandom(32)
        self._codec = name_of(loop.services.settings.codec)
        self._broker = broker
        self._enqueue = enqueue
        self._waits: defaultdict[Account, _Waits] = defaultdict(_Waits)
        self._blob_io = loop.services.blob_io
        if self._blob_io is not None:
            broker.on_late_result = self._blob_io.release_result

    def on_request(self, caller: Connection, ticket: int, payload: bytes) -> None:
        reply = partial(self._answer, caller, ticket)
        request = None
        try:
            request, receipt = wire.decode_request(payload, self._codec)
            services = self._loop.services
            request = roles.as_read(request, services.registry, caller.role, b"read %d" % ticket)
            if caller.role not in (None, "operator", *request.traits.roles):
                raise roles.not_granted(caller.role, request)
            if caller.role == "caller" and caller.holder is not None:
                confined = roles.Caller(
                    caller.holder.name, caller.holder.scope, services.tables, self._secret
                )
                confined.confine(request)
                receipt = receipt and confined.receipt(receipt)
                reply = partial(self._show, caller, ticket, confined)
        except DurableError as error:
            if not isinstance(error, NotFound):
                self._broker.complain(f"refused a request of {caller}: {error}")
            blobs = encoding.references(request) if self._blob_io and request else set()
            return self._end_offloaded(caller, ticket, blobs, reply, rejection(error))
        if self._blob_io and request.traits.offloads and (blobs := encoding.references(request)):
            if any(map(self._blob_io.is_foreign, blobs)) and not self._was_carried_out(receipt):
                return reply(requests.FOREIGN_BLOB)
            reply = partial(self._end_offloaded, caller, ticket, blobs, reply)
        if isinstance(request, requests.Waiting | requests.PeekOutcome):
            # Or the end of a broken connection would end the same wait on its successor.
            request.ticket += caller.address
        if isinstance(request, requests.Waiting):
            wait = request.ref, request.ticket
            self._withdraw(self._waits[caller.account].add(caller, wait, len(payload)))
            reply = partial(self._end_wait, caller, ticket, wait)
        is_repeatable = request.traits.is_read or request.traits.is_idempotent
        self._enqueue(request, reply, None if is_repeatable else receipt)

    def on_gone(self, caller: Connection) -> None:
        self._withdraw(self._waits[caller.account].remove_all(caller))
        if not caller.account.connections:
            del self._waits[caller.account]

    def _was_carried_out(self, receipt: bytes | None) -> bool:
        services = self._loop.services
        return bool(receipt and services.tables.receipt(services.batch.now, receipt))

    def _withdraw(self, waits: Iterable[WaitKey]) -> None:
        for wait in waits:
            self._enqueue(requests.PeekOutcome(*wait), lambda answer: None, None)

    def _end_wait(self, caller: Connection, ticket: int, wait: WaitKey, answer: object) -> None:
        if caller.is_closed:
            return
        if self._waits[caller.account].remove(wait):
            self._answer(caller, ticket, answer)
        else:  # it was evicted, so this may be only the answer to its withdrawal
            caller.put_off(ticket)

    def _end_offloaded(
        self, caller: Connection, ticket: int, blobs: set[str], reply: Reply, answer: object
    ) -> None:
        """A refused request needs its blobs for as long as its client may send it again."""
        reply(answer)
        if isinstance(answer, requests.Rejection) and blobs and self._blob_io is not None:
            caller.after_reply(ticket, partial(self._blob_io.release, blobs))

    def _show(
        self, caller: Connection, ticket: int, confined: roles.Caller, answer: object
    ) -> None:
        self._answer(caller, ticket, confined.shown(answer))

    def _answer(self, caller: Connection, ticket: int, answer: object) -> None:
        if caller.role == "caller":
            answer = roles.without_contents(answer)
        # A closing engine says nothing, so that the client asks its successor.
        if not (isinstance(answer, requests.Rejection) and answer.error == "Unreachable"):
            caller.reply(ticket, wire.encode_answer(answer))


def broker_requests(broker: Dispatcher) -> HostRequests:
    """The requests that are about the broker's consumers, and how each is answered."""
    return {
        requests.ListWorkers: lambda loop, request: list(map(_describe, broker.peers.values())),
        requests.GetStatus: lambda loop, request: _status(broker, loop),
        requests.DrainWorkers: lambda loop, request: _drain(broker, request),
    }


def _status(broker: Dispatcher, loop: Loop) -> EngineStatus:
    depths = broker.depths() + loop.services.overflow.depths()
    return replace(
        describe.status(loop.services.tables),
        is_running=True,
        max_size=loop.services.settings.max_size,
        cache=loop.cache.info(),
        is_full=loop.is_backing_off,
        refuses_work=loop.is_backing_off or loop.services.tables.store.refuses_work(),
        queues=[
            QueueInfo(queue, name, count, broker.is_offered(name, queue))
            for (name, queue), count in sorted(depths.items())
        ],
        workers=[_describe(peer) for peer in broker.peers.values()],
    )


def _drain(broker: Dispatcher, request: requests.DrainWorkers) -> list[WorkerInfo]:
    found = [
        peer
        for peer in broker.peers.values()
        if not peer.is_local
        and request.id in (None, peer.id)
        and request.build in (None, peer.about.get("build"))
    ]
    if not found:
        wanted = f"the id {request.id!r}" if request.id else f"the build {request.build!r}"
        raise NotFound(f"no worker in another process has {wanted}")
    for peer in found:
        broker.drain(peer)
    return [_describe(peer) for peer in found]


def _describe(peer: Peer) -> WorkerInfo:
    queues = peer.offer.queues
    return WorkerInfo(
        id=peer.id,
        build=peer.about.get("build", ""),
        key=peer.key or None,
        state="away" if peer.patience is not None else "draining" if peer.is_draining else "ready",
        embedded=peer.is_local,
        activities=sorted(peer.offer.lanes),
        queues=None if queues is None else list(queues),
        tasks=len(peer.held),
    )
