"""The real loop on a real store, turned by hand. It knows nothing of mocks or faults."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from random import Random

from durable_actors.hosts import service
from durable_actors.model.ports import Clock
from durable_actors.model.settings import Settings
from durable_actors.runtime.actors.line import ActorLine
from durable_actors.runtime.loop.loop import LONGEST_WAIT, Loop
from durable_actors.runtime.tables.keys import ELAPSED, WALL
from durable_actors.runtime.tables.rows import Meta
from durable_actors.runtime.turn.watchdog import Watchdog
from durable_actors.store.store import Store
from durable_actors.testing.queues import Queues
from durable_actors.workflow.registry import Registry


class Stage:
    """One life of an engine, from opening its store to its crash."""

    def __init__(
        self, path: Path, clock: Clock, registry: Registry, settings: Settings, random: Random
    ) -> None:
        self._clock = clock
        self.store = Store(path, settings.max_size)
        self.queues = Queues(settings.lease)
        watchdog = Watchdog(None, lambda: None)  # never started: a debugger may hold a step up
        settings = replace(settings, queues=None)  # its worker serves every queue
        host_requests = service.broker_requests(self.queues)
        self.loop = Loop(
            self.store, self.queues, clock, registry, settings, watchdog, random, host_requests
        )
        #: Their codec knows the store's blobs.
        self.settings = self.loop.services.settings
        self._turned_at = clock.ticks()
        self._rate_opens_in = math.inf
        #: How many methods of actors the latest turn has run.
        self.methods_run = 0

    def turn(self, may_commit: Callable[[], bool], after_commit: Callable[[], None]) -> bool:
        """Drain, step, commit, act. Both callbacks find the turn's actors in `touched`.

        Returns False if `may_commit` has. The turn is then lost, and the stage can only crash.
        """
        loop, self._turned_at = self.loop, self._clock.ticks()
        loop.drain()
        loop.step()
        self.methods_run = sum(line.steps for line in loop.cache.touched(ActorLine))
        if not may_commit():
            self._keep_only_the_time()
            return False
        if loop.commit():
            after_commit()
            loop.act()
        opens_in = self.queues.time_to_wait()
        self._rate_opens_in = math.inf if opens_in is None else opens_in
        return True

    def _keep_only_the_time(self) -> None:
        """A fault takes no time, so that since the last write must not turn into downtime."""
        services = self.loop.services
        self.store.rollback()
        services.tables.roll_back()
        services.tables.put_meta(Meta(services.batch.now, self.loop.cache.last_number))
        self.store.commit()

    def time_to_wait(self) -> float:
        """How long until a turn has something to do, which may be for ever."""
        if self.queues.reports:
            return 0
        services, waits = self.loop.services, [self._rate_opens_in]
        waits.append(self.loop.retention_due() - services.batch.now.uptime)
        # The loop's own answer is capped, and a year of empty minutes would take too long.
        for clock, time in ((ELAPSED, services.batch.now.elapsed), (WALL, services.batch.now.wall)):
            if (due := services.alarms[clock].earliest()) is not None:
                waits.append(due - time)
        wait = max(min(waits) - (self._clock.ticks() - self._turned_at), 0)
        capped = self.loop.time_to_wait()
        return min(wait, capped) if capped < LONGEST_WAIT else wait

    def crash(self) -> None:
        """Stop without another commit or answer."""
        try:
            self.loop.unload()
        finally:
            self.store.close()
