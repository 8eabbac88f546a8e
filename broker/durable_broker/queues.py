"""Tasks, and the lines in which they wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

#: How many groups that are carrying on may go in a row while others wait.
_MOST_AHEAD = 31


class Route(NamedTuple):
    """Where a task may go, and how soon. Tasks with equal routes share a line."""

    name: str
    queue: str = "default"
    #: Higher goes first.
    priority: int = 0
    #: Limits on all tasks of this name: how many at once, and how many in how many seconds.
    concurrency: int | None = None
    rate: tuple[int, float] | None = None
    #: For a task that is to try every consumer: whose turn it is among those with room.
    turn: int | None = None


class Load(NamedTuple):
    """What waits on one route, for an owner that wants to bound it."""

    groups: Collection[Hashable]
    size: int
    #: The bytes on all routes, as of the last `flush`.
    total_size: int


class QueuedTask:
    __slots__ = (
        "follows",
        "holder",
        "id",
        "is_cancelled",
        "is_queued",
        "lane",
        "name",
        "payload",
        "reporter",
        "size",
        "watched",
    )

    def __init__(
        self, task_id: bytes, name: str, payload: bytes, watched: bool, follows: bool = False
    ) -> None:
        self.follows = follows
        self.id = task_id
        self.name = name
        self.payload = payload
        self.size = len(payload)
        self.watched = watched
        self.is_queued = True
        self.is_cancelled = False
        #: The peer that runs it, and the peer that keeps its result until told to forget it.
        self.holder: Any = None
        self.reporter: Any = None
        self.lane = ""


class Line:
    """Groups take turns, so that one with a million tasks does not starve one with a few.

    A group that is carrying on from an earlier task mostly goes ahead of the others. Otherwise a
    backlog of groups would all advance in step, and all stay unfinished until the very end.
    """

    __slots__ = ("_express", "_groups", "_streak", "_tidy_at", "_turns", "bytes", "size")

    def __init__(self) -> None:
        # A group's only task is kept bare, as a deque takes 600 bytes.
        self._groups: dict[Hashable, QueuedTask | deque[QueuedTask]] = {}
        self._turns: deque[Hashable] = deque()
        self._express: deque[Hashable] = deque()
        self._streak = 0
        #: Counts tasks that were withdrawn, too, until they are met or tidied away.
        self.size = self.bytes = 0
        self._tidy_at = 10_000

    def push(self, task: QueuedTask, group: Hashable) -> None:
        self.size += 1
        self.bytes += task.size
        waiting = self._groups.setdefault(group, task)
        if waiting is task:
            (self._express if task.follows else self._turns).append(group)
        elif isinstance(waiting, deque):
            waiting.append(task)
        else:
            self._groups[group] = deque((waiting, task))
        if self.size > self._tidy_at:
            self._tidy()

    def pop(self) -> QueuedTask | None:
        groups, turns = self._groups, self._turns
        while groups:
            self.size -= 1
            if self._express and (self._streak < _MOST_AHEAD or not turns):
                group, self._streak = self._express.popleft(), self._streak + 1
            else:
                group, self._streak = turns.popleft(), 0
            waiting = groups[group]
            if isinstance(waiting, deque):
                task = waiting.popleft()
                if waiting:
                    turns.append(group)
                else:
                    del groups[group]
            else:
                task = waiting
                del groups[group]
            self.bytes -= task.size
            if task.is_queued:
                return task
        return None

    @property
    def groups(self) -> Collection[Hashable]:
        """Those that have a task here."""
        return self._groups

    def count(self) -> int:
        """How many tasks really wait. It looks at each."""
        return sum(1 for _ in self.waiting())

    def waiting(self) -> Iterator[tuple[QueuedTask, Hashable]]:
        """The tasks that have not been withdrawn, each with its group, a group at a time."""
        for group in self._express + self._turns:
            tasks = self._groups[group]
            for task in tasks if isinstance(tasks, deque) else (tasks,):
                if task.is_queued:
                    yield task, group

    def _tidy(self) -> None:
        """Drop withdrawn tasks, which would pile up in a line that nobody serves."""
        waiting = list(self.waiting())
        self._groups, self._turns, self._express = {}, deque(), deque()
        self._tidy_at, self.size, self.bytes = 2 * self.size, 0, 0
        for task, group in waiting:
            self.push(task, group)
        self._tidy_at = 10_000 + 2 * self.size
