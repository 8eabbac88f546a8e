"""Once a store refuses work, drops the earlier runs that a lowered `keep_runs` no longer keeps.

An instance does that when it is loaded, but it may be asleep for months.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import islice

from durable_actors.model.info import Status
from durable_actors.model.requests import ListInstances
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.visibility import listing

_PAGE = 100
_OPEN = [status for status in Status if status.is_open]


class SurplusRuns:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._services = cache, cache.services
        #: The highest number that is still to be looked at, now and before the latest slice.
        self._next = self._before = cache.last_number
        self._is_needed = False

    def due(self) -> float:
        if self._next and not self._is_needed:
            self._is_needed = self._services.tables.store.has_refused
        return 0.0 if self._next and self._is_needed else math.inf

    def work(self, has_time: Callable[[], bool]) -> None:
        found = listing.candidates(self._services.tables, ListInstances(_OPEN, start=self._next))
        page = [(number, each.run - each.oldest_run) for number, each in islice(found, _PAGE)]
        self._before, self._next = self._next, page[-1][0] - 1 if len(page) == _PAGE else 0
        for number, earlier in page:
            if earlier >= self._services.settings.keep_runs and number not in self._cache.live:
                self._cache.wake(number)

    def roll_back(self) -> None:
        self._next = self._before
