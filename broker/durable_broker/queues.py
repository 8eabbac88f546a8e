"""Tasks, and the lines in which they wait."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple


class Route(NamedTuple):
    """Where a task may go, and how soon. Tasks with equal routes share a line."""

    name: str
    queue: str = "default"
    #: Higher goes first.
    priority: int = 0
    #: Limits on all tasks of this name: how many at once, and how many in how many seconds.
    concurrency: int | None = None
    rate: tuple[int, float] | None = None


class Task:
    __slots__ = (
        "holder",
        "id",
        "is_cancelled",
        "is_queued",
        "lane",
        "name",
        "payload",
        "reporter",
        "watched",
    )

    def __init__(self, task_id: bytes, name: str, payload: bytes, watched: bool) -> None:
        self.id = task_id
        self.name = name
        self.payload = payload
        self.watched = watched
        self.is_queued = True
        self.is_cancelled = False
        #: The peer that runs it, and the peer that keeps its result until told to forget it.
        self.holder: Any = None
        self.reporter: Any = None
        self.lane = ""


class Line:
    """Groups take turns, so that one with a million tasks does not starve one with a few."""

    __slots__ = ("_groups", "_tidy_at", "size", "turns")

    def __init__(self) -> None:
        # A group's only task is kept bare, as a deque takes 600 bytes.
        self._groups: dict[Hashable, Task | deque[Task]] = {}
        self.turns: deque[Hashable] = deque()
        #: Counts tasks that were withdrawn, too, until they are met or tidied away.
        self.size = 0
        self._tidy_at = 10_000

    def push(self, task: Task, group: Hashable) -> None:
        self.size += 1
        waiting = self._groups.setdefault(group, task)
        if waiting is task:
            self.turns.append(group)
        elif isinstance(waiting, deque):
            waiting.append(task)
        else:
            self._groups[group] = deque((waiting, task))
        if self.size > self._tidy_at:
            self._tidy()

    def pop(self) -> Task | None:
        groups, turns = self._groups, self.turns
        while turns:
            self.size -= 1
            group = turns.popleft()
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
            if task.is_queued:
                return task
        return None

    def _tidy(self) -> None:
        """Drop withdrawn tasks, which would pile up in a line that nobody serves."""
        groups, turns = self._groups, self.turns
        self._groups, self.turns, self._tidy_at, self.size = {}, deque(), 2 * self.size, 0
        for group in turns:
            waiting = groups[group]
            for task in waiting if isinstance(waiting, deque) else (waiting,):
                if task.is_queued:
                    self.push(task, group)
        self._tidy_at = 10_000 + 2 * self.size
