"""One life of an engine: the real loop, turned only when its own thread would wake."""

import math
import traceback
from random import Random

from durable_actors.hosts.service import RequestService
from durable_actors.runtime.background import chores
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.turn.watchdog import Watchdog
from tests import audit
from tests.simulation import deploys, releases
from tests.simulation.blobs import Transfers
from tests.simulation.disk import FaultyStore
from tests.simulation.network import Switchboard
from tests.simulation.violation import Violation

#: The share of commits after which touched instances are replayed, which is most of a run's cost.
_AUDITED = 0.25


class Engine:
    store_type = FaultyStore

    def __init__(self, world):
        self._world = world
        self.store = self.store_type(world)
        try:
            world.oracle.shadow.compare(self.store)
            self.broker = Switchboard(world)
            random, watchdog = Random(world.random.getrandbits(64)), self._watchdog()
            registry = self._registry()
            with world.blobs.spared():
                self.loop = Loop(
                    self.store, self.broker, world.clock, registry, world.settings, watchdog, random
                )
        except BaseException:
            self.store.close()
            raise
        self.broker.service = RequestService(
            self.broker, lambda *asked: self.loop.requests.append(asked), self.loop
        )
        self.transfers = Transfers(world)
        if (blob_io := self.loop.services.blob_io) is not None:
            blob_io._pool, world.blobs.home = self.transfers, blob_io.home
            world.oracle.holdings.check_none_is_missing()
        self._wakes_at = self._replayed_for = 0.0
        self.loop.services.pacing._ticks = self._replay_time
        self._take_a_moment()

    def _watchdog(self):
        return Watchdog(None, lambda: None)

    def _registry(self):
        return releases.registry_of(self._world.release)

    def next_due(self):
        return 0 if self.broker.has_input else min(self._wakes_at, self.broker.next_probe())

    def turn(self, is_last=False):
        world, loop = self._world, self.loop
        world.events["turn"] += 1
        world.note("turn")
        began = world.clock.ticks()
        loop.drain()
        self._step()
        if is_committed := loop.commit(is_last):
            if world.random.random() < _AUDITED:
                self._audit()
            loop.act()
        if not is_committed or loop.is_backing_off:
            world.events["rest in a full store"] += world.is_calm and loop.is_backing_off
            self.store.failed_at = world.clock.ticks()
        has_rested = began > self.store.failed_at + chores._LONGEST_REST + 1
        self._take_a_moment()
        opens_in = self.broker.time_to_wait()
        wait = min(loop.time_to_wait(), math.inf if opens_in is None else opens_in)
        self._wakes_at = world.clock.ticks() + wait
        is_asleep = wait > 0 and not (self.transfers.jobs or self.broker._is_woken)
        is_asleep &= not loop.services.room.claims
        is_asleep &= loop._code_check._not_before <= loop.services.batch.now.uptime
        if is_asleep and has_rested and loop.services.pacing.earliest() == math.inf:
            self._check_asleep()

    def _step(self):
        world, loop = self._world, self.loop
        if world.strikes("stuck step"):  # as if another instance of that workflow had got stuck
            workflows = sorted(loop.services.registry.workflows)
            loop.services.pacing.on_stuck(world.random.choice(workflows))
        loop.step()

    def _check_asleep(self):
        deploys.check_statuses(self._world.oracle, self._world.release)
        self._world.oracle.retention.check_none_is_overdue()

    def evict(self):
        live = list(self.loop.cache.live)
        random = self._world.random
        self.loop.cache.evict(random.sample(live, random.randint(0, len(live))))

    def leftovers(self):
        broker, loop = self.broker, self.loop
        return {
            "tasks": list(broker._tasks),
            "stopping": list(broker._stopping),
            "withheld": list(broker._withheld),
            "running": {name: n for name, n in broker._assigner.running.items() if n},
            "credits": [peer.used for peer in broker.peers.values() if any(peer.used.values())],
            "parked": loop.services.overflow.depths(),
            "cache": [loop.cache.used] * bool(loop.cache.used),
            "waits": list(loop.services.pending.by_number),
            "claims": list(loop.services.room.claims),
            "transfers": self.transfers.jobs,
            "requests": list(loop.requests),
            "actors": list(loop.cache.live),
        }

    def stop(self):
        """Without another commit or answer."""
        try:
            self.loop.unload()
        finally:
            self.store.close()

    def _replay_time(self):
        self._replayed_for += self._world.strikes("slow replay")
        return self._replayed_for

    def _take_a_moment(self):
        """Never the same, or two lives of a restored store could read the very same time."""
        self._world.clock.advance(self._world.random.uniform(0.0001, 0.0003))

    def _audit(self):
        for instance in self.loop.cache.touched(Instance):
            if instance.state is not State.PURGED:
                self._world.events["replay"] += 1
                try:
                    with self._world.blobs.spared():
                        audit.check(instance)
                except Exception:
                    raise Violation("replay equals live", traceback.format_exc()) from None
