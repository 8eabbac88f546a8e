"""The client API for threads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar, overload

from durable_actors.client import operations, pages
from durable_actors.client.asking import Asking
from durable_actors.client.connection import Channel
from durable_actors.client.operations import SignalAndValue, Starting, Statuses, Tags, Target
from durable_actors.client.schedules import Schedules
from durable_actors.model import requests
from durable_actors.model.info import EngineStatus, HistoryEvent, Info, RunInfo, WorkerInfo
from durable_actors.model.limits import Duration, optional_seconds
from durable_actors.model.requests import IfExists
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition
from durable_actors.workflow.names import Query, Signal, Update

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """One instance, across all its runs. It never reaches a later one with the same id."""

    def __init__(
        self,
        channel: Channel,
        target: Target,
        siblings: pages.Siblings | None = None,
        index: int = 0,
    ) -> None:
        self._siblings, self._index = siblings, index
        self._channel = channel.about(target.id)
        self._target = target
        self._ref = target.ref

    @property
    def id(self) -> str:
        """The instance's id."""
        return self._target.id

    def __repr__(self) -> str:
        return f"<Handle {self.id!r}>"

    def result(self, timeout: Duration | None = None) -> T_co:
        """Wait for the instance to end, and return its result.

        Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowTerminated` or `Blocked`, or
        `TimeoutError` if this wait runs out, which does not affect the instance.
        """
        limit = optional_seconds(timeout, "the timeout")
        outcome = self._read_ahead(limit) or self._await_outcome(limit)
        result: T_co = operations.result_of(self._target, outcome, self._channel.registry, limit)
        return result

    def _read_ahead(self, limit: float | None) -> requests.Outcome | None:
        siblings, self._siblings = self._siblings, None
        if siblings is None:
            return None
        if (outcome := siblings.pop(self._index)) is not None:
            return outcome
        siblings.take(self._index, self._channel.ask_within(siblings.request(self._index), limit))
        return siblings.pop(self._index)

    def _await_outcome(self, limit: float | None) -> requests.Outcome | None:
        ticket = operations.ticket()
        outcome = self._channel.wait(requests.AwaitOutcome(self._ref, ticket), limit)
        peek = requests.PeekOutcome(self._ref, ticket)
        return outcome or self._channel.ask_within(peek, operations.LAST_LOOK)

    def info(self) -> Info:
        """Its status, and what it waits for."""
        return self._channel.ask(requests.Describe(self._ref))

    @overload
    def send(self, signal: Signal[T], value: T, key: str | None = None) -> None: ...
    @overload
    def send(self, signal: Signal[None], *, key: str | None = None) -> None: ...
    @overload
    def send(self, signal: str, value: object = None, key: str | None = None) -> None: ...
    def send(self, signal: Signal[Any] | str, value: Any = None, key: str | None = None) -> None:
        """Send a signal, and return once it is durable. A repeated `key` is ignored."""
        self._channel.ask(operations.send(self._target, signal, value, key))

    def history(self, run: RunInfo | int | str | None = None) -> Iterator[HistoryEvent]:
        """The events of the current run, or of one given by its number or id."""
        return self._events(pages.HistoryReading(self._target, run))

    def _events(self, reading: pages.HistoryReading) -> Iterator[HistoryEvent]:
        while reading.request is not None:
            yield from reading.take(self._channel.ask(reading.request))

    def export(self, run: RunInfo | int | str | None = None) -> bytes:
        """The history of a run, with all its values, as JSON for `testing.replay`."""
        exporting = pages.Exporting(self._target, run)
        while exporting.request is not None:
            exporting.take(self._channel.ask(exporting.request))
        return exporting.export.encode()

    def stream(self, name: str, start: int = 0) -> Iterator[Any]:
        """What the workflow publishes, from the offset `start` on, until the instance ends."""
        return self._values(pages.Following(self._target, name, start))

    def _values(self, following: pages.Following) -> Iterator[Any]:
        while following.request is not None:
            yield from following.take(self._channel.wait(following.request, None))

    @overload
    def query(self, name: Query[T], *args: object) -> T: ...
    @overload
    def query(self, name: str, *args: object) -> Any: ...
    def query(self, name: Query[Any] | str, *args: object) -> Any:
        """Ask the workflow, open or closed, without changing it. Raises `QueryFailed`."""
        return self._ask(Asking.query(self._target, name, args), None)

    @overload
    def update(
        self,
        name: Update[T],
        *args: object,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> T: ...
    @overload
    def update(
        self, name: str, *args: object, key: str | None = None, timeout: Duration | None = None
    ) -> Any: ...
    def update(
        self,
        name: Update[Any] | str,
        *args: object,
        key: str | None = None,
        timeout: Duration | None = None,
    ) -> Any:
        """Run an update's handler and return its result. A repeated `key` gives the same again.

        Raises `UpdateRejected`, `UpdateFailed`, or `InstanceClosed` if the run closes first.
        """
        return self._ask(Asking.update(self._target, name, args, key), timeout)

    @overload
    def update_result(self, key: str, name: Update[T], timeout: Duration | None = None) -> T: ...
    @overload
    def update_result(
        self, key: str, name: None = None, timeout: Duration | None = None
    ) -> Any: ...
    def update_result(
        self, key: str, name: Update[Any] | None = None, timeout: Duration | None = None
    ) -> Any:
        """Wait for the outcome of the update that had this key. `name` gives it its type."""
        return self._ask(Asking.update_result(self._target, key, name), timeout)

    def _ask(self, asking: Asking, timeout: Duration | None) -> Any:
        limit = optional_seconds(timeout, "the timeout")
        return asking.result(self._channel.wait(asking.request, limit))

    def pause(self) -> None:
        """Run no more of its code and start no more attempts. What comes for it is kept."""
        self._channel.ask(requests.Pause(self._ref))

    def redrive(self) -> None:
        """Run a failed instance again from its failed call, with the same keys."""
        self._channel.ask(requests.Redrive(self._ref))

    def retry_now(self) -> int:
        """End the back-off of its waiting retries, and count them."""
        return self._channel.ask(requests.RetryNow(self._ref))

    def runs(self) -> list[RunInfo]:
        """The runs whose histories are kept, oldest first."""
        return self._channel.ask(requests.ListRuns(self._ref))

    def cancel(self) -> None:
        """Raise `Cancelled` in the workflow, so that it can clean up."""
        self._channel.ask(requests.Cancel(self._ref))

    def resume(self) -> None:
        """End a pause, or try a blocked instance again."""
        self._channel.ask(requests.Resume(self._ref))

    def terminate(self, reason: str = "") -> None:
        """End the instance at once, without running its code."""
        self._channel.ask(operations.terminate(self._target, reason))

    def purge(self) -> None:
        """Delete a closed instance, and free its id."""
        self._siblings = None
        self._channel.ask(requests.Purge(self._ref))


class Instances:
    """Starting and finding instances: what an engine and a client have in common."""

    _channel: Channel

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
    ) -> Handle[T]:
        """Start a workflow, and return once that is durable.

        If the id exists, `"same"` gives its handle when the workflow and arguments match,
        `"fail"` raises `AlreadyExists`, `"attach"` gives its handle, and `"replace"` replaces
        it if it is closed. `signal=(signal, value)` is sent in the same commit, once for each
        `signal_key`. With `paused`, a new instance runs nothing until it is resumed.
        """
        starting = Starting([(id, call)], if_exists, delay, signal, tags, memo, paused, signal_key)
        return self._start(starting)[0]

    def start_many(self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]) -> list[Handle[T]]:
        """Start all of these in one commit, or none. With `{id: call}` it is safe to repeat."""
        return self._start(Starting.many(calls))

    def get(self, id: str) -> Handle[Any]:
        """The instance with this id. Raises `NotFound`."""
        return Handle(self._channel, Target(id, self._channel.ask(operations.lookup(id))))

    def instances(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        tags: Tags | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Info]:
        """Instances, newest first. `since` and `until` bound the time of their creation."""
        return self._pages(operations.list_instances(status, workflow, tags, since, until))

    @property
    def schedules(self) -> Schedules:
        """Creates, lists and steers schedules."""
        return Schedules(self._channel)

    def retry_now(self) -> int:
        """End the back-off of every waiting retry, as when an uplink is back, and count them."""
        tally, count = requests.Tally(0, 0), 0
        while tally.next is not None:
            tally = self._channel.ask(requests.RetryAll(tally.next))
            count += tally.count
        return count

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
    ) -> int:
        """Delete the closed instances that match, and count them.

        `closed_since` and `closed_by` bound the time of the close. With no filter, `all=True` is
        needed. Children of a run that is still open are left. Each goes whole or not at all.
        """
        matching, count = operations.list_instances(status, workflow, tags, since, until), 0
        request = operations.purge_matching(matching, closed_by, closed_since, all)
        while True:
            tally = self._channel.ask(request)
            count, matching.start = count + tally.count, tally.next
            if tally.next is None:
                return count

    def status(self) -> EngineStatus:
        """Counts of instances, the store's size, queues and workers."""
        return self._channel.ask(requests.GetStatus())

    def workers(self) -> list[WorkerInfo]:
        """The workers that the engine knows, its own among them."""
        return self._channel.ask(requests.ListWorkers())

    def drain(self, id: str | None = None, *, build: str | None = None) -> list[WorkerInfo]:
        """Have one worker, or all of one build, finish their tasks and leave."""
        return self._channel.ask(operations.drain_workers(id, build))

    def _pages(self, request: requests.ListInstances) -> Iterator[Info]:
        while True:
            page = self._channel.ask(request)
            yield from page.infos
            if page.next is None:
                return
            request.start = page.next

    def _start(self, starting: Starting) -> list[Handle[Any]]:
        refs = self._channel.ask(starting.checked(self._channel.registry))
        siblings = pages.Siblings(refs) if len(refs) > 1 else None
        targets = enumerate(starting.targets(refs))
        return [Handle(self._channel, target, siblings, index) for index, target in targets]
