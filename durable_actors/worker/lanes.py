"""How many tasks of each name a worker asks for.

Credits are not threads. Short tasks are fetched far ahead, or each would wait for a commit.
Long ones never are, or they would sit here while another worker is idle. An activity counts
as long until it has been seen to be quick.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from durable_actors.workflow.decorators import Activity

LONG, SHORT, ASYNC = "long", "short", "async"
#: Begins on a thread and ends on the loop, so it is of no use while every thread is busy.
WRAPPED = "wrapped"

PREFETCH = 1_000
ASYNC_AT_ONCE = 10_000
#: Credits are in bytes too: of the tasks that are fetched ahead, and of those that run at once.
PREFETCH_BYTES = 16 * 1024 * 1024
RUNNING_BYTES = 80 * 1024 * 1024
_BYTES_PER_THREAD = 5 * 1024 * 1024

QUICK = 0.002
_VERY_SLOW = 0.25
#: A slow run adds to a name's score and a quick one takes 1 off. The gap between 0 and
#: `_LONG_SCORE` keeps a run that merely lost the GIL from changing the lane.
_PENALTY, _LONG_SCORE = 4, 12


class Lanes:
    def __init__(self, activities: Mapping[str, Activity[..., Any]]) -> None:
        self.by_name = {
            name: ASYNC if is_async(activity.fn) else LONG for name, activity in activities.items()
        }
        self.scores = dict.fromkeys(activities, 1)
        #: Set from any thread when a name moves, and cleared by whoever tells the broker.
        self.changed = False

    def observe(self, name: str, seconds: float) -> None:
        score = self.scores[name]
        if seconds < QUICK:
            score = max(score - 1, 0)
        else:
            score = _LONG_SCORE if seconds > _VERY_SLOW else min(score + _PENALTY, _LONG_SCORE)
        self.scores[name] = score
        if score in (0, _LONG_SCORE) and self.by_name[name] != WRAPPED:
            self.move(name, LONG if score else SHORT)

    def move(self, name: str, lane: str) -> None:
        if self.by_name[name] != lane:
            self.by_name[name] = lane
            self.changed = True


def sizes(threads: int) -> dict[str, int]:
    return {
        LONG: max(RUNNING_BYTES, threads * _BYTES_PER_THREAD),
        SHORT: PREFETCH_BYTES,
        WRAPPED: RUNNING_BYTES,
        ASYNC: RUNNING_BYTES,
    }


def is_async(fn: Any) -> bool:
    """Whether calling `fn` surely just makes a coroutine.

    A plain wrapper is never looked through, since it may block. It runs on a thread, and
    if it returns an awaitable, that moves to the loop.
    """
    while isinstance(fn, functools.partial):
        fn = fn.func
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)
