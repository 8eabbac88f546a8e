"""What becomes of a turn that cannot be committed.

The store may be full, the codec may refuse a value, or a step may have met damage halfway. In each
case the live state goes back to what the store holds. Then the turn is taken again in a way that
can succeed, or else its requests are refused and the engine backs off.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from durable_actors.model.errors import CodecFailed, StoreFull
from durable_actors.model.logs import loggable
from durable_actors.model.payloads import encoding
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.router import Router
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.internal import NEXT_RUN
from durable_actors.runtime.loop.intake import Intake
from durable_actors.runtime.turn.effects import WakeRequests

NO_ROOM = "{} Work rests until there is room."


class Rollbacks:
    def __init__(
        self, cache: Cache, router: Router, intake: Intake, others: Sequence[Callable[[], None]]
    ) -> None:
        """`others` roll back the parts of the loop that have state of their own."""
        self._cache, self._services = cache, cache.services
        self._router, self._intake, self._others = router, intake, others
        #: This turn has met damage halfway through a step.
        self.is_spoilt = False
        self._reloaded = set[int]()

    def blame_instance(self) -> bool:
        """After damage in a step. Returns whether it may be that of the stepped instance alone.

        One in memory finds its history damaged only when it reads that again. Loaded anew, it is
        blocked. If that has not helped, the damage is not only its own.
        """
        culprit = self._cache.ready[0] if self._cache.ready else None
        if not isinstance(culprit, Instance) or culprit.number in self._reloaded:
            return False
        self._reloaded.add(culprit.number)
        self.is_spoilt = True
        return True

    def on_spoilt(self) -> None:
        self.is_spoilt = False
        self._services.tables.store.rollback()
        self.roll_back()
        self._intake.take_back()

    def on_codec_failure(self, error: CodecFailed) -> None:
        """If screening has not helped, the codec cannot even encode why an instance is blocked."""
        services = self._services
        services.tables.store.rollback()
        self.roll_back()
        services.tables.pipeline.screen_from(services.batch.now.uptime)
        if services.tables.pipeline.is_screening:
            why = loggable(services.settings.codec, str(error))
            self.refuse(error, f"work rests until the codec can encode again: {why}")
        else:
            self._intake.take_back()

    def roll_back(self) -> None:
        """Put the live state back to what the store holds."""
        services = self._services
        self._cache.roll_back()
        for effect in services.batch.take()[0]:
            # These requests waited for a transfer or a replay, which the eviction has ended.
            if isinstance(effect, WakeRequests) and effect.topic == NEXT_RUN:
                services.pending.wake(effect.number, NEXT_RUN)
        services.tables.roll_back()
        services.outbox.roll_back()
        services.room.roll_back()
        if services.blob_io is not None:
            services.blob_io.roll_back()
        services.sweep.plan_soon(services.batch.now.uptime)
        for alarms in services.alarms.values():
            alarms.forget()
        for roll_back in self._others:
            roll_back()

    def refuse(self, error: StoreFull | CodecFailed, why: str) -> None:
        """Back off, and answer the requests that are not to be tried again."""
        blob_io, uptime = self._services.blob_io, self._services.batch.now.uptime
        for request, reply, request_id in self._intake.fail(why, uptime):
            self._router.answer_without_commit(request, reply, error)
            if blob_io is not None and request_id is None and request.traits.offloads:
                blob_io.release(encoding.references(request))
