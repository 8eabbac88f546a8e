"""The client API for threads."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import Any, Generic, TypeVar, overload

from durable_actors.client import operations
from durable_actors.client.connection import Asker
from durable_actors.client.operations import SignalAndValue, Starting, Statuses, Target
from durable_actors.model import requests
from durable_actors.model.info import HistoryEvent, Info, RunInfo, WorkerInfo
from durable_actors.model.limits import Duration, optional_seconds
from durable_actors.model.requests import IfExists
from durable_actors.workflow.calls import Call
from durable_actors.workflow.definitions import Definition, Signal

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Handle(Generic[T_co]):
    """One instance, across all its runs. It never reaches a later one with the same id."""

    def __init__(self, asker: Asker, target: Target) -> None:
        self._asker = asker
        self._target = target
        self._number = target.number

    @property
    def id(self) -> str:
        return self._target.id

    def __repr__(self) -> str:
        return f"<Handle {self.id!r}>"

    def result(self, timeout: Duration | None = None) -> T_co:
        """Wait for the instance to end, and return its result.

        Raises `WorkflowFailed`, `WorkflowCancelled`, `WorkflowTerminated` or `Blocked`, or
        `TimeoutError` if this wait runs out, which does not affect the instance.
        """
        limit, ticket = optional_seconds(timeout, "the timeout"), operations.ticket()
        wait = requests.AwaitOutcome(self._number, ticket)
        peek = requests.PeekOutcome(self._number, ticket)
        try:
            outcome = self._asker.ask_within(wait, limit)
        except KeyboardInterrupt:
            # Or the engine would keep this wait for as long as the instance lives.
            self._asker.connection.submit(peek, lambda answer: None)
            raise
        outcome = outcome or self._asker.ask_within(peek, operations.LAST_LOOK)
        result: T_co = operations.result_of(self._target, outcome, self._asker.registry, limit)
        return result

    def info(self) -> Info:
        return self._asker.ask(requests.Describe(self._number))

    @overload
    def send(self, signal: Signal[T], value: T, key: str | None = None) -> None: ...
    @overload
    def send(self, signal: Signal[None], *, key: str | None = None) -> None: ...
    @overload
    def send(self, signal: str, value: object = None, key: str | None = None) -> None: ...
    def send(self, signal: Signal[Any] | str, value: Any = None, key: str | None = None) -> None:
        """Send a signal, and return once it is durable. A repeated `key` is ignored."""
        self._asker.ask(operations.send(self._target, signal, value, key))

    def history(self, run: RunInfo | int | str | None = None) -> Iterator[HistoryEvent]:
        """The events of the current run, or of one given by its number or id."""
        return self._events(operations.HistoryReading(self._target, run))

    def _events(self, reading: operations.HistoryReading) -> Iterator[HistoryEvent]:
        while reading.request is not None:
            yield from reading.take(self._asker.ask(reading.request))

    def runs(self) -> list[RunInfo]:
        """The runs whose histories are kept, oldest first."""
        return self._asker.ask(requests.ListRuns(self._number))

    def cancel(self) -> None:
        """Raise `Cancelled` in the workflow, so that it can clean up."""
        self._asker.ask(requests.Cancel(self._number))

    def resume(self) -> None:
        """Try a blocked instance again."""
        self._asker.ask(requests.Resume(self._number))

    def terminate(self, reason: str = "") -> None:
        """End the instance at once, without running its code."""
        self._asker.ask(operations.terminate(self._target, reason))

    def purge(self) -> None:
        """Delete a closed instance, and free its id."""
        self._asker.ask(requests.Purge(self._number))


class Instances:
    """Starting and finding instances: what an engine and a client have in common."""

    _asker: Asker

    def start(
        self,
        call: Call[T],
        id: str | None = None,
        if_exists: IfExists = "same",
        delay: Duration | None = None,
        *,
        signal: SignalAndValue | None = None,
    ) -> Handle[T]:
        """Start a workflow, and return once that is durable.

        If the id exists, `"same"` gives its handle when the workflow and arguments match,
        `"fail"` raises `AlreadyExists`, `"attach"` gives its handle, and `"replace"` replaces
        it if it is closed. `signal=(signal, value)` is sent in the same commit.
        """
        return self._start(Starting([(id, call)], if_exists, delay, signal))[0]

    def start_many(self, calls: Iterable[Call[T]] | Mapping[str, Call[T]]) -> list[Handle[T]]:
        """Start all of these in one commit, or none. With `{id: call}` it is safe to repeat."""
        return self._start(Starting.many(calls))

    def get(self, id: str) -> Handle[Any]:
        """The instance with this id. Raises `NotFound`."""
        return Handle(self._asker, Target(id, self._asker.ask(operations.lookup(id))))

    def instances(
        self,
        status: Statuses = None,
        workflow: Definition | str | None = None,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Iterator[Info]:
        """Instances, newest first. `since` and `until` bound the time of their creation."""
        return self._pages(operations.list_instances(status, workflow, since, until))

    def workers(self) -> list[WorkerInfo]:
        """The workers that the engine knows, its own among them."""
        return self._asker.ask(requests.ListWorkers())

    def drain(self, id: str | None = None, *, build: str | None = None) -> list[WorkerInfo]:
        """Have one worker, or all of one build, finish their tasks and leave."""
        return self._asker.ask(operations.drain_workers(id, build))

    def _pages(self, request: requests.ListInstances) -> Iterator[Info]:
        while True:
            page = self._asker.ask(request)
            yield from page.infos
            if page.next is None:
                return
            request.start = page.next

    def _start(self, starting: Starting) -> list[Handle[Any]]:
        numbers = self._asker.ask(starting.request)
        return [Handle(self._asker, target) for target in starting.targets(numbers)]
