"""`gather` and `race`."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from inspect import CORO_CREATED, getcoroutinestate
from types import CoroutineType
from typing import Any

from durable_actors.model.errors import TaskCancelled
from durable_actors.workflow.bugs import blame, failed_calls
from durable_actors.workflow.calls import Call
from durable_actors.workflow.machine.mailbox import Mailbox
from durable_actors.workflow.machine.tasks import Cause, Run, Task


def discard(thing: object, depth: int = 4) -> None:
    """Drop something that will never start, without a warning that it never did."""
    if isinstance(thing, Call):
        thing.used = True
    elif isinstance(thing, list | tuple) and depth:  # a list may hold itself
        for item in thing:
            discard(item, depth - 1)
    elif isinstance(thing, CoroutineType) and getcoroutinestate(thing) == CORO_CREATED:
        thing.close()


class _Combination(Task[Any]):
    """Passes on to the receives among its parts whether a branch is blocked on it."""

    def __init__(self, run: Run, line: str) -> None:
        super().__init__(run, line)
        self._watchers = 0

    def _listen(self, parts: Sequence[Task[Any] | None]) -> None:
        self._listening = [part for part in parts if part is not None and part._signals]
        self._signals = frozenset().union(*(part._signals for part in self._listening))

    def _watch(self, change: int) -> None:
        if not self._at:
            self._watchers += change
            for part in self._listening:
                part._watch(change)

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        if self._watchers:
            self._watch(-self._watchers)
        super()._settle(value, error, at)


class Gather(_Combination):
    def __init__(
        self,
        run: Run,
        line: str,
        things: Sequence[object],
        start: Callable[[object], Task[Any]],
        limit: int | None = None,
        return_exceptions: bool = False,
    ) -> None:
        most = run.max_outputs
        if len(things) > most and not limit and sum(type(each) is Call for each in things) > most:
            run.overflow()
        super().__init__(run, line)
        self._lineage = run.next_lineage()
        self._start = start
        self._limit = limit
        self._return_exceptions = return_exceptions
        self._parts: list[Task[Any] | None] = [None] * len(things)
        self._unstarted: deque[tuple[int, object]] = deque()
        self._open = 0
        self._latest = 0
        self._stopped = False
        self._handling = self._inherit_handling()
        #: What starts late has the context variables of the gather's own time.
        self._variables = run.copy_variables() if limit else None
        for index, thing in enumerate(things):
            if isinstance(thing, Task):
                self._adopt(index, thing)
            else:
                self._unstarted.append((index, thing))
        if limit:
            run.live[self] = None
        self._advance()
        self._listen(self._parts)  # only now is a nested list a task

    def _adopt(self, index: int, part: Task[Any]) -> None:
        self._parts[index] = part
        if part._at:
            self._count(part)
        else:
            self._open += 1
            if part._lost_race:
                part._rejoin()
            part._waiters.append(self)

    def _count(self, part: Task[Any]) -> None:
        if part._at > self._latest:
            self._latest = part._at
        if part._error is not None and not self._return_exceptions:
            self._stopped = bool(self._limit)
            if (records := self._run.failed_records) and part in records:
                records[part] = True

    def _on_settled(self, settled: Task[Any]) -> None:
        if not self._at:
            self._open -= 1
            self._count(settled)
            if self._unstarted and self._variables is not None:
                self._variables.copy().run(self._advance)
            elif self._unstarted or not self._open:
                self._advance()

    def _advance(self) -> None:
        run, limit = self._run, self._limit
        # What starts late belongs to the branch and shield that made the gather.
        running, run.branch = run.branch, self
        while self._unstarted and not self._stopped and (not limit or self._open < limit):
            index, thing = self._unstarted.popleft()
            try:
                part = self._start(thing)
            except Exception as error:
                part = Task(run, self._line)
                part._settle(error=error)
            self._adopt(index, part)
        run.branch = running
        if not self._open:
            self._conclude()

    def _conclude(self) -> None:
        cut_short = TaskCancelled(f"{self!r} was cancelled before it had started everything")
        errors = [cut_short if part is None else part._see_error() for part in self._parts]
        failures = [error for error in errors if error is not None]
        if failures and not self._return_exceptions:
            first = next((error for error in failures if error is not cut_short), cut_short)
            blame(first, [call for error in failures for call in failed_calls(error)])
            self._settle(error=first, at=self._latest)
        else:
            values = [
                error if error is not None or part is None else part._value
                for part, error in zip(self._parts, errors, strict=True)
            ]
            self._settle(values, at=self._latest)

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        self._dispose()
        self._run.live.pop(self, None)
        super()._settle(value, error, at)

    def _cancel(self) -> None:
        super()._cancel()
        for part in self._parts:
            if part is not None and not part._at:
                part._cancel()

    def _interrupt(self, cause: Cause) -> None:
        self._stopped = True

    def _dispose(self) -> None:
        while self._unstarted:
            discard(self._unstarted.pop()[1])


class Race(_Combination):
    def __init__(self, run: Run, line: str, mailbox: Mailbox, parts: Sequence[Task[Any]]) -> None:
        super().__init__(run, line)
        self._listen(parts)
        self._mailbox = mailbox
        self._parts = parts
        self._first: Task[Any] | None = None
        for part in parts:
            if not part._at:
                part._waiters.append(self)
        if finished := [part for part in parts if part._at]:
            self._on_settled(min(finished, key=lambda part: part._at))

    def _on_settled(self, settled: Task[Any]) -> None:
        if not self._at and (self._first is None or settled._at < self._first._at):
            self._first = settled
            self._mailbox.decide_at(self, settled._at)

    def _decide(self) -> None:
        assert self._first is not None
        for part in self._parts:
            if part is not self._first:
                part._lost_race = True
        self._settle(self._first, at=self._first._at)

    def _settle(self, value: Any = None, error: BaseException | None = None, at: int = 0) -> None:
        self._mailbox.withdraw(self)
        for part in self._parts:
            if self in part._waiters:  # a task that is raced in a loop must not collect them
                part._waiters.remove(self)
        super()._settle(value, error, at)
