"""Which calls a run cannot get past, for its host to find deadlocks by.

A *goal* is something that others may wait for: the end of the run, which is goal 0, or the release
of a lock, which has the position of its call. A call is *awaited* for a goal if that cannot be
reached before the call ends. One in a race, or with a timeout, is not.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from durable_actors.workflow.machine.actor_calls import ActorCall
from durable_actors.workflow.machine.branches import Branch
from durable_actors.workflow.machine.combinators import Gather, Race
from durable_actors.workflow.machine.operations import Invocation
from durable_actors.workflow.machine.tasks import Task


def awaited_by(tasks: Iterable[Task[Any] | None]) -> list[int]:
    """The positions of the children, calls of actors and locks."""
    pending, seen, calls = list(tasks), set(), []
    while pending:
        if (task := pending.pop()) is None or task._at or task in seen:
            continue
        seen.add(task)
        if isinstance(task, Branch):
            pending.append(task._blocked_on)
        elif isinstance(task, Gather):
            pending += task._parts
        elif isinstance(task, ActorCall | Invocation) and _is_unbounded(task):
            calls.append(task._call)
    return sorted(calls)


def is_raced(branch: Task[Any]) -> bool:
    """Whether something waits for it in a race, and so can go on to cancel it."""
    pending, seen = [branch], set()
    while pending:
        if isinstance(task := pending.pop(), Race):
            return True
        if task not in seen:
            seen.add(task)
            pending += (each for each in task._waiters if isinstance(each, Task) and not each._at)
    return False


def _is_unbounded(task: ActorCall | Invocation) -> bool:
    if isinstance(task, ActorCall):
        return task._timer is None and task._command.kind != "tell"
    has_timeout = task._options.timeout is not None or task._options.total_timeout is not None
    return task._definition.kind == "workflow" and not has_timeout
