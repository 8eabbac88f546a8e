"""The operations that engines and clients have in common: starting and finding instances."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, ClassVar, Concatenate, ParamSpec, TypeVar

from durable_actors.client import arguments
from durable_actors.client.actors import ActorHandle, ActorOperations, AsyncActorHandle
from durable_actors.client.arguments import SignalAndValue, Starting, Statuses, Tags, Target
from durable_actors.client.faces import (
    AsyncFace,
    Awaited,
    ClientOperation,
    Exchanges,
    Paging,
    SyncFace,
    ask,
    operation,
    paged_operation,
)
from durable_actors.client.handles import AsyncHandle, Handle, ReadAhead
from durable_actors.client.schedules import AsyncSchedules, Schedules
from durable_actors.model import requests
from durable_actors.model.info import EngineStatus, Info, WorkerInfo
from durable_actors.model.limits import Duration
from durable_actors.model.requests import IfExists
from durable_actors.workflow.actors.classes import Actor
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition

P = ParamSpec("P")
T = TypeVar("T")


# These two are `operation`, but tell a type checker that the async face gives async handles.
def _handle_operation(
    steps: Callable[Concatenate[Any, P], Exchanges[Handle[T]]],
) -> ClientOperation[Callable[P, Handle[T]], Callable[P, Awaited[AsyncHandle[T]]]]:
    return ClientOperation(steps)


def _handles_operation(
    steps: Callable[Concatenate[Any, P], Exchanges[list[Handle[T]]]],
) -> ClientOperation[Callable[P, list[Handle[T]]], Callable[P, Awaited[list[AsyncHandle[T]]]]]:
    return ClientOperation(steps)


class EngineOperations:
    _channel: Any
    _handle_type: ClassVar[type]

    @_handle_operation
    def start(
        self,
        call: Call[T],
        id: str | None = None,
        if_exists: IfExists = "same",
        delay: Duration | None = None,
        tags: Tags | None = None,
        memo: Mapping[str, object] | None = None,
        signal: SignalAndValue | None = None,
        paused: bool = False,
        signal_key: str | None = None,
    ) -> Exchanges[Handle[T]]:
        """Start a workflow, and return once that is durable.

        If the id exists, `"same"` gives its handle when the workflow and arguments match,
        `"fail"` raises `AlreadyExists`, `"attach"` gives its handle, and `"replace"` replaces
        it if it is closed. `signal=(signal, value)` is sent in the same commit, once for each
        `signal_key`. With `paused`, a new instance runs nothing until it is resumed.
        """
        starting = Starting([(id, call)], if_exists, delay, signal, tags, memo, paused, signal_key)
        return (yield from self._start(starting))[0]

    @_handles_operation
    def start_many(
        self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]
    ) -> Exchanges[list[Handle[T]]]:
        """Start all of these in one commit, or none. With `{id: call}` it is safe to repeat."""
        return (yield from self._start(Starting.many(calls)))

    def _start(self, starting: Starting) -> Exchanges[list[Handle[Any]]]:
        channel = self._channel
        refs = yield from ask(starting.checked(channel.registry))
        ahead = ReadAhead(refs) if len(refs) > 1 else None
        targets = enumerate(starting.targets(refs))
        return [self._handle_type(channel, target, ahead, index) for index, target in targets]

    @_handle_operation
    def get(self, id: str) -> Exchanges[Handle[Any]]:
        """The instance with this id. Raises `NotFound`."""
        ref = yield from ask(arguments.lookup(id))
        handle: Handle[Any] = self._handle_type(self._channel, Target(id, ref))
        return handle

    @paged_operation
    def instances(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        tags: Tags | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Paging[Info]:
        """Instances, newest first. `since` and `until` bound the time of their creation."""
        request = arguments.list_instances(status, workflow, tags, since, until)
        while True:
            page = yield from ask(request)
            yield page.infos
            if page.next is None:
                return
            request.start = page.next

    @operation
    def retry_now(self) -> Exchanges[int]:
        """End the back-off of every waiting retry, as when an uplink is back, and count them."""
        tally, count = requests.Tally(0, 0), 0
        while tally.next is not None:
            tally = yield from ask(requests.RetryAll(tally.next))
            count += tally.count
        return count

    @operation
    def purge(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        tags: Tags | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
        closed_by: datetime | None = None,
        *,
        closed_since: datetime | None = None,
        all: bool = False,
    ) -> Exchanges[int]:
        """Delete the closed instances that match, and count them.

        `closed_since` and `closed_by` bound the time of the close. With no filter, `all=True` is
        needed. Children of a run that is still open are left, and so are instances that owe undos,
        unless `tags` asks for them. Each goes whole or not at all.
        """
        matching, count = arguments.list_instances(status, workflow, tags, since, until), 0
        request = arguments.purge_matching(matching, closed_by, closed_since, all)
        while True:
            tally = yield from ask(request)
            count, matching.start = count + tally.count, tally.next
            if tally.next is None:
                return count

    @operation
    def status(self) -> Exchanges[EngineStatus]:
        """Counts of instances, the store's size, queues and workers."""
        return (yield from ask(requests.GetStatus()))

    @operation
    def workers(self) -> Exchanges[list[WorkerInfo]]:
        """The workers that the engine knows, its own among them."""
        return (yield from ask(requests.ListWorkers()))

    @operation
    def drain(
        self, id: str | None = None, *, build: str | None = None
    ) -> Exchanges[list[WorkerInfo]]:
        """Have one worker, or all of one build, finish their tasks and leave."""
        return (yield from ask(arguments.drain_workers(id, build)))


class Instances(SyncFace, EngineOperations, ActorOperations):
    """The base of every sync engine and client."""

    _handle_type = Handle

    @property
    def schedules(self) -> Schedules:
        """Creates, lists and steers schedules."""
        return Schedules(self._channel)

    def actor(self, actor: Actor) -> ActorHandle:
        """A handle for looking at an actor and steering it, as in `actor(Account.at("ann"))`."""
        return ActorHandle(self._channel, actor)


class AsyncInstances(AsyncFace, EngineOperations, ActorOperations):
    """The base of every async engine and client."""

    _handle_type = AsyncHandle

    @property
    def schedules(self) -> AsyncSchedules:
        return AsyncSchedules(self._channel)

    def actor(self, actor: Actor) -> AsyncActorHandle:
        return AsyncActorHandle(self._channel, actor)
