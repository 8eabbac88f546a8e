"""Worker actors with a thread each, which compete for the attempts in one shared inbox."""

from __future__ import annotations

import queue
from collections.abc import Callable, Iterator
from typing import Any

from durable_actors.pykka_hooks import CompetingActor, Envelope
from durable_actors.worker.attempt import Attempt

#: How many threads may be stuck in timed-out attempts before they are no longer replaced.
MAX_REPLACED = 64

_STOP = object()


class _WorkerActor(CompetingActor):
    def __init__(self, inbox: queue.SimpleQueue[Any], run: Callable[[Attempt], None]) -> None:
        super().__init__(inbox)
        self._run = run
        self.attempt: Attempt | None = None
        self.is_replaced = False

    def on_receive(self, message: Any) -> None:
        if message is not _STOP:
            self.attempt = message
            self._run(message)
            self.attempt = None
        if message is _STOP or self.is_replaced:
            self.actor_stopped.set()


class Pool:
    """Apart from `run`, everything here happens on one thread."""

    def __init__(self, size: int, run: Callable[[Attempt], None]) -> None:
        self.size = size
        self._run = run
        self._inbox: queue.SimpleQueue[Envelope] = queue.SimpleQueue()
        self._actors: list[_WorkerActor] = []
        self._replaced: list[_WorkerActor] = []

    def submit(self, attempt: Attempt) -> None:
        self._inbox.put(Envelope(attempt))

    @property
    def has_backlog(self) -> bool:
        return not self._inbox.empty()

    @property
    def is_full(self) -> bool:
        return len(self._actors) >= self.size and all(actor.attempt for actor in self._actors)

    def grow(self) -> None:
        """Start threads for the attempts that no thread is free for."""
        if len(self._actors) < self.size and (waiting := self._inbox.qsize()):
            free = sum(actor.attempt is None for actor in self._actors)
            for _ in range(min(waiting - free, self.size - len(self._actors))):
                actor = _WorkerActor(self._inbox, self._run)
                actor.begin()
                self._actors.append(actor)

    def replace(self, attempt: Attempt) -> None:
        """Write off the thread that is stuck in `attempt`. It ends when that does."""
        self._replaced = [actor for actor in self._replaced if not actor.actor_stopped.is_set()]
        for actor in self._actors:
            if actor.attempt is attempt and len(self._replaced) < MAX_REPLACED:
                actor.is_replaced = True
                self._actors.remove(actor)
                self._replaced.append(actor)
                return

    def take_back(self) -> Iterator[Attempt]:
        """Empty the inbox."""
        try:
            while True:
                yield self._inbox.get_nowait().message
        except queue.Empty:
            return

    def close(self) -> None:
        """Stop the threads. One that is in an attempt stops after it, and is not waited for."""
        actors = self._actors + self._replaced
        idle = [actor for actor in actors if actor.attempt is None]
        for _ in actors:
            self._inbox.put(Envelope(_STOP))
        for actor in idle:
            actor.actor_stopped.wait(1 / len(idle))
