"""Threads for blob I/O, which neither an outage nor one owner's calls can use up.

Work is for an *owner*, such as an instance, and owners take turns. Work that meets an outage waits
for its next try without a thread. A thread that is slow to return no longer counts, so another
starts beside it; but no owner ever has more threads than the pool's size.

The threads are daemons, since a call that hangs must not keep the process from ending.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import math
import random
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from durable_actors.model.payloads import outages
from durable_actors.model.payloads.outages import Outage

#: A call that has taken this long no longer counts towards the pool's size.
SLOW = 0.5
MAX_SLOW_THREADS = 64

#: Is told of an outage, and of how many tries there have been. Returns whether to try again.
OnOutage = Callable[[Outage, int], bool]


def unless_lasting(outage: Outage, tries: int) -> bool:
    return tries < outages.TRIES


def always(outage: Outage, tries: int) -> bool:
    return True


@dataclass(eq=False)
class _Job:
    owner: Hashable
    work: Callable[[], Any]
    on_outage: OnOutage
    #: It stays pending while the work runs, so that it can be cancelled between two tries.
    future: Future[Any] = field(default_factory=Future)
    tries: int = 0


class BlobThreads:
    def __init__(self, size: int, name: str) -> None:
        self._size, self._name = size, name
        self._changed = threading.Condition()
        self._ready: dict[Hashable, deque[_Job]] = {}
        self._delayed: list[tuple[float, int, _Job]] = []
        self._order = itertools.count()
        #: When each began.
        self._running: dict[_Job, float] = {}
        self._is_scheduling = self._is_closed = False

    def submit(
        self,
        owner: Hashable,
        work: Callable[[], Any],
        on_outage: OnOutage = unless_lasting,
        delay: float = 0.0,
    ) -> Future[Any]:
        """After `close`, the work is never done."""
        job = _Job(owner, work, on_outage)
        self._queue(job, delay)
        return job.future

    def wait_for_running(self, timeout: float) -> None:
        """Wait for the calls that are under way, whether or not their work has been cancelled."""
        with self._changed:
            running = set(self._running)
            self._changed.wait_for(lambda: running.isdisjoint(self._running), timeout)

    def close(self) -> None:
        """Work that waits is cancelled. Calls that are under way are not waited for."""
        with self._changed:
            self._is_closed = True
            waiting = [*itertools.chain(*self._ready.values()), *(job for *_, job in self._delayed)]
            self._ready.clear()
            self._delayed.clear()
            self._changed.notify_all()
        for job in waiting:
            job.future.cancel()

    def _queue(self, job: _Job, delay: float) -> None:
        with self._changed:
            if self._is_closed:
                return
            if delay:
                heapq.heappush(self._delayed, (monotonic() + delay, next(self._order), job))
            else:
                self._ready.setdefault(job.owner, deque()).append(job)
                self._start_ready()
            if self._is_scheduling:
                self._changed.notify_all()
            elif self._ready or self._delayed:
                self._is_scheduling = self._spawn(self._schedule)

    def _spawn(self, target: Callable[..., None], *arguments: object) -> bool:
        try:
            threading.Thread(target=target, args=arguments, name=self._name, daemon=True).start()
        except RuntimeError:  # Python is exiting, or the system has no thread to spare
            return False
        return True

    def _schedule(self) -> None:
        """It runs for as long as any work waits, for a thread or for its time."""
        with self._changed:
            while self._ready or self._delayed:
                now = monotonic()
                while self._delayed and self._delayed[0][0] <= now:
                    job = heapq.heappop(self._delayed)[2]
                    self._ready.setdefault(job.owner, deque()).append(job)
                self._start_ready()
                wait = self._delayed[0][0] - now if self._delayed else math.inf
                if self._ready or self._delayed:
                    self._changed.wait(min(wait, SLOW / 2) if self._ready else wait)
            self._is_scheduling = False

    def _start_ready(self) -> None:
        while (job := self._take()) is not None:
            if not self._spawn(self._serve, job):
                del self._running[job]
                self._ready.setdefault(job.owner, deque()).appendleft(job)
                return

    def _take(self) -> _Job | None:
        now, running = monotonic(), self._running
        recent = sum(began > now - SLOW for began in running.values())
        if recent >= self._size or len(running) >= self._size + MAX_SLOW_THREADS:
            return None
        busy = [job.owner for job in running]
        for owner, jobs in self._ready.items():
            if busy.count(owner) < self._size:
                job = jobs.popleft()
                del self._ready[owner]
                if jobs:
                    self._ready[owner] = jobs  # now the last in turn
                running[job] = now
                return job
        return None

    def _serve(self, job: _Job | None) -> None:
        while job is not None:
            if not job.future.cancelled():
                with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
                    self._try(job)
            with self._changed:
                del self._running[job]
                job = self._take()
                self._changed.notify_all()

    def _try(self, job: _Job) -> None:
        try:
            outcome = job.work()
        except BaseException as error:
            tries = job.tries + 1
            if isinstance(error, Outage) and job.on_outage(error, tries):
                again = _Job(job.owner, job.work, job.on_outage, job.future, tries)
                self._queue(again, outages.delay(tries, random.random()))
            else:
                job.future.set_exception(error)
        else:
            job.future.set_result(outcome)
