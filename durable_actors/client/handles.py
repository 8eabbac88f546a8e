"""Handles: the operations on one instance."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar, overload

from msgspec.structs import replace

from durable_actors.client import arguments
from durable_actors.client.arguments import Target, ticket
from durable_actors.client.channels import BaseChannel
from durable_actors.client.faces import (
    AsyncFace,
    Awaited,
    ClientOperation,
    Exchanges,
    Paging,
    R,
    SyncFace,
    ask,
    ask_within,
    operation,
    paged_operation,
)
from durable_actors.model import requests
from durable_actors.model.actor_requests import ReadActorStream
from durable_actors.model.errors import InstanceClosed, StreamTrimmed
from durable_actors.model.exports import Export
from durable_actors.model.failures.failure import QueryFailed, UpdateFailed, UpdateRejected
from durable_actors.model.info import HistoryEvent, Info, RunInfo
from durable_actors.model.limits import Duration, check_count, check_name, optional_seconds
from durable_actors.model.requests import HandlerResult, Outcome
from durable_actors.model.values import ANY
from durable_actors.workflow.names import Query, Signal, Update

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

#: Once a wait has timed out, the engine has this many seconds to say how the instance stands.
_PEEK_TIMEOUT = 2.0
_READ_AHEAD = 500


class ReadAhead:
    """Fetches the results of instances that were started together, which are mostly read in turn.

    A round trip for each would cost more than running them did. So when a handle is asked right
    after the one before it, one request fetches the results that follow too. In any other order,
    as under `asyncio.gather`, each handle asks for its own.
    """

    def __init__(self, refs: list[requests.Ref]) -> None:
        self._refs = refs
        self._fetched: dict[int, Outcome] = {}
        #: The index that comes next, if they are being read in turn.
        self._next: int | None = None

    def outcome(self, index: int, timeout: float | None) -> Exchanges[Outcome | None]:
        is_in_turn, self._next = index == self._next, None
        try:
            if is_in_turn and index not in self._fetched:
                request = requests.ReadResults(self._refs[index : index + _READ_AHEAD])
                if (outcomes := (yield from ask_within(request, timeout))) is None:
                    timeout = 0  # it has been used up
                self._fetched = dict(enumerate(outcomes or (), index))
            return self._fetched.pop(index, None) or (yield from _wait(self._refs[index], timeout))
        finally:
            self._next = index + 1


def _wait(ref: requests.Ref, timeout: float | None) -> Exchanges[Outcome | None]:
    wait = requests.AwaitOutcome(ref, ticket())
    if outcome := (yield from ask_within(wait, timeout)):
        return outcome
    return (yield from ask_within(requests.PeekOutcome(ref, wait.ticket), _PEEK_TIMEOUT))


class _SendMethod(Protocol[T_co]):
    """The overloads of `send`. A decorator cannot carry overloads over, so they stand here."""

    @overload
    def __call__(self, signal: Signal[T], value: T, key: str | None = None) -> T_co: ...
    @overload
    def __call__(self, signal: Signal[None], *, key: str | None = None) -> T_co: ...
    @overload
    def __call__(self, signal: str, value: object = None, key: str | None = None) -> T_co: ...


def _send_operation(
    steps: Callable[..., Exchanges[None]],
) -> ClientOperation[_SendMethod[None], _SendMethod[Awaited[None]]]:
    return ClientOperation(steps)


class _SendManyMethod(Protocol[T_co]):
    def __call__(
        self, signal: Signal[T] | str, values: Iterable[T], key: str | None = None
    ) -> T_co: ...


def _send_many_operation(
    steps: Callable[..., Exchanges[None]],
) -> ClientOperation[_SendManyMethod[None], _SendManyMethod[Awaited[None]]]:
    return ClientOperation(steps)


class HandleOperations(Generic[T_co]):
    def __init__(
        self,
        channel: BaseChannel,
        target: Target,
        read_ahead: ReadAhead | None = None,
        index: int = 0,
    ) -> None:
        self._read_ahead, self._index = read_ahead, index
        self._channel: Any = channel.about(target.id)
        self._target = target
        self._ref = target.ref

    @property
    def id(self) -> str:
        """The instance's id."""
        return self._target.id

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id!r}>"

    @operation
    def result(self, timeout: Duration | None = None) -> Exchanges[T_co]:
        """Wait for the instance to end, and return its result.

        Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowTerminated` or `Blocked`, or
        `TimeoutError` if this wait runs out, which does not affect the instance.
        """
        limit = optional_seconds(timeout, "the timeout")
        outcome = yield from self._outcome(limit)
        result: T_co = arguments.result_of(self._target, outcome, self._channel.registry, limit)
        return result

    @operation
    def _packed_result(self) -> Exchanges[bytes]:
        """The result as it is stored, for a caller that only passes it on."""
        outcome = yield from self._outcome(None)
        arguments.result_of(self._target, outcome, self._channel.registry, None)  # may raise
        assert outcome is not None
        return outcome.value

    def _outcome(self, limit: float | None) -> Exchanges[Outcome | None]:
        ahead, self._read_ahead = self._read_ahead, None
        return _wait(self._ref, limit) if ahead is None else ahead.outcome(self._index, limit)

    @operation
    def info(self) -> Exchanges[Info]:
        """Its status, and what it waits for."""
        return (yield from ask(requests.Describe(self._ref)))

    @_send_operation
    def send(
        self, signal: Signal[Any] | str, value: Any = None, key: str | None = None
    ) -> Exchanges[None]:
        """Send a signal, and return once it is durable. A repeated `key` is ignored."""
        yield from ask(arguments.send(self._target, signal, value, key))

    @_send_many_operation
    def send_many(
        self, signal: Signal[Any] | str, values: Iterable[Any], key: str | None = None
    ) -> Exchanges[None]:
        """Send a signal for each value, in order and in one commit: all or none.

        If `key` is a repeat, all are ignored.
        """
        yield from ask(arguments.send_many(self._target, signal, values, key))

    @paged_operation
    def history(self, run: RunInfo | int | str | None = None) -> Paging[HistoryEvent]:
        """The events of the current run, or of one given by its number or id."""
        request = requests.ReadHistory(self._ref, _run(run))
        commands: dict[int, HistoryEvent] = {}
        while True:
            page = yield from ask(request)
            yield _named_after_commands(page.events, commands)
            if page.next is None:
                return
            request = requests.ReadHistory(self._ref, page.run, page.next)

    @operation
    def export(self, run: RunInfo | int | str | None = None) -> Exchanges[bytes]:
        """The history of a run, with all its values, as JSON for `testing.replay`."""
        request, export = requests.ReadEntries(self._ref, _run(run)), Export(self.id, [])
        while True:
            page = yield from ask(request)
            export.entries += page.entries
            if not page.next:
                return export.encode()
            request = requests.ReadEntries(self._ref, page.run, page.next)

    @paged_operation
    def stream(self, name: str, start: int = 0) -> Paging[Any]:
        """What the workflow publishes, from the offset `start` on, until the instance ends.

        Raises `StreamTrimmed` if retention has deleted the next item.
        """
        request = requests.ReadStream(self._ref, b"", name, start)
        yield from follow_stream(request, f"instance {self.id!r}")

    @operation
    def query(self, name: Query[R] | str, *args: object) -> Exchanges[R]:
        """Ask the workflow, open or closed, without changing it. Raises `QueryFailed`."""
        query = Query.of(name)
        request = requests.AskQuery(self._ref, ticket(), query.name, query.pack(args))
        return (yield from self._handler_result(query, request, None))

    @operation
    def update(
        self,
        name: Update[R] | str,
        *args: object,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> Exchanges[R]:
        """Run an update's handler and return its result. A repeated `key` gives the same again.

        Raises `UpdateRejected`, `UpdateFailed`, or `InstanceClosed` if the run closes first.
        """
        update = Update.of(name)
        checked = ticket().hex() if key is None else check_name(key, "the update's key")
        request = requests.AskUpdate(
            self._ref, ticket(), update.name, update.pack(args), checked, key is not None
        )
        return (yield from self._handler_result(update, request, timeout))

    @operation
    def update_result(
        self, key: str, name: Update[R] | str | None = None, timeout: Duration | None = None
    ) -> Exchanges[R]:
        """Wait for the outcome of the update that had this key. `name` gives it its type."""
        request = requests.AwaitUpdate(self._ref, ticket(), check_name(key, "the update's key"))
        return (yield from self._handler_result(Update.of(name or key), request, timeout))

    def _handler_result(
        self,
        name: Query[T] | Update[T],
        request: requests.Request[HandlerResult],
        timeout: Duration | None,
    ) -> Exchanges[T]:
        result = yield from ask_within(request, optional_seconds(timeout, "the timeout"))
        if result is None and isinstance(request, requests.AwaitUpdate):
            look = replace(request, ticket=ticket(), waits=False)
            result = yield from ask_within(look, _PEEK_TIMEOUT)
        subject = f"{name} of instance {self.id!r}"
        if result is None or result.ending == "running":
            raise TimeoutError(f"{subject} has not ended yet, and may still take effect")
        if result.ending == "cut off":
            raise InstanceClosed(f"{subject} was cut off, because its run closed")
        if result.failure is None:
            value: T = name.shape.unpack(result.value, "the result")
            return value
        if result.ending == "rejected":
            raise UpdateRejected(f"the validation of {subject}", result.failure)
        raise (QueryFailed if isinstance(name, Query) else UpdateFailed)(subject, result.failure)

    @operation
    def pause(self) -> Exchanges[None]:
        """Run no more of its code and start no more attempts. What comes for it is kept."""
        yield from ask(requests.Pause(self._ref))

    @operation
    def redrive(self) -> Exchanges[None]:
        """Run a failed instance again from its failed call, with the same keys."""
        yield from ask(requests.Redrive(self._ref))

    @operation
    def retry_now(self) -> Exchanges[int]:
        """End the back-off of its waiting retries, and count them."""
        return (yield from ask(requests.RetryNow(self._ref)))

    @operation
    def runs(self) -> Exchanges[list[RunInfo]]:
        """The runs whose histories are kept, oldest first."""
        return (yield from ask(requests.ListRuns(self._ref)))

    @operation
    def cancel(self) -> Exchanges[None]:
        """Raise `Cancelled` in the workflow, so that it can clean up."""
        yield from ask(requests.Cancel(self._ref))

    @operation
    def resume(self) -> Exchanges[None]:
        """End a pause, or try a blocked instance again."""
        yield from ask(requests.Resume(self._ref))

    @operation
    def terminate(self, reason: str = "") -> Exchanges[None]:
        """End the instance at once, without running its code."""
        yield from ask(arguments.terminate(self._target, reason))

    @operation
    def purge(self) -> Exchanges[None]:
        """Delete a closed instance, and free its id."""
        self._read_ahead = None
        yield from ask(requests.Purge(self._ref))


class Handle(SyncFace, HandleOperations[T_co]):
    """One instance, across all its runs. It never reaches a later one with the same id."""


class AsyncHandle(AsyncFace, HandleOperations[T_co]):
    """A `Handle` whose methods are awaited."""


def follow_stream(request: requests.ReadStream | ReadActorStream, owner: str) -> Paging[Any]:
    name = check_name(request.name, "the stream's name")
    start, published = check_count(request.start, "start", 0), None
    while True:
        page = yield from ask(
            replace(request, ticket=ticket(), name=name, start=start, published=published)
        )
        if page.first is not None:
            last = page.first - 1
            gone = f"item {last:,}" if last == start else f"items {start:,} to {last:,}"
            raise StreamTrimmed(
                f"retention has deleted {gone} of stream "
                f"{name!r} of {owner}; read on from the offset {page.first}",
                page.first,
            )
        yield map(ANY.unpack, page.values)
        if page.is_last:
            return
        start, published = start + len(page.values), page.published


def _run(run: object) -> int | str | None:
    wanted = getattr(run, "number", run)
    if isinstance(wanted, str):
        return check_name(wanted, "the run's id")
    return None if wanted is None else check_count(wanted, "the run's number", 1)


def _named_after_commands(
    events: list[HistoryEvent], commands: dict[int, HistoryEvent]
) -> Iterator[HistoryEvent]:
    """Names each outcome after the command that it settles. `commands` has those seen so far."""
    for event in events:
        if event.call is None:
            yield event
        elif event.kind.endswith(("_scheduled", "_started")):
            commands[event.call] = HistoryEvent(event.kind, event.time, event.name)
            yield event
        elif (command := commands.get(event.call)) is None:
            yield event
        else:
            subject = command.kind.partition("_")[0]
            kind = event.kind.replace("call_", f"{subject}_", 1)
            yield replace(event, kind=kind, name=command.name)
