"""A real store whose transactions can be slow, fail, or be the last thing that its engine does."""

import math

from durable_actors.model.errors import StoreFull
from durable_actors.runtime.tables.keys import BACKLOG
from durable_actors.store.checksums import unseal
from durable_actors.store.folder import DATA
from durable_actors.store.layer import decode_layer
from durable_actors.store.store import Store
from tests.simulation.violation import require


class Crash(BaseException):
    pass


class FaultyStore(Store):
    def __init__(self, world):
        self._world = world
        self._failures_left = 0
        self.failed_at = -math.inf
        #: Entries that their own commit deletes, as when an instance ends and is purged at once.
        self._fleeting = {}
        #: Every row that is written to a backlog, as its own commit may delete that too.
        self.watched = []
        self._committing = {}, []
        super().__init__(world.path, world.settings.max_size)

    def put(self, table, key, value):
        if value is not None and table.startswith(BACKLOG):
            self.watched.append((table, key, value))
        super().put(table, key, value)

    def drop(self, name):
        if name in self._pending.logs:
            self._fleeting[name] = self._pending.logs[name]
        super().drop(name)

    def rollback(self):
        self._committing = self._fleeting, self.watched
        self._fleeting, self.watched = {}, []
        super().rollback()

    def _transact(self, change, progress):
        world = self._world
        what = "commit" if "last" in progress else "trim" if progress else "fold slice"
        if world.strikes("crash", f"crash before {what}"):
            raise Crash
        if world.strikes("slow disk", f"slow {what}"):
            world.clock.advance(world.random.choice([0.05, 0.5, 3, 12]))
        if not self._failures_left and world.strikes("full disk"):
            self._failures_left = world.random.choice([1, 2, 3, 8, 20])
        if self._failures_left and not world.is_calm:
            self._failures_left -= 1
            self.failed_at = world.clock.ticks()
            world.faults[f"failed {what}"] += 1
            world.note("failed", what)
            raise StoreFull("the simulated disk refused a write.")
        super()._transact(change, progress)
        size, most = (world.path / DATA).stat().st_size, world.settings.max_size or math.inf
        require(size <= most, "the file keeps to max_size", size)
        world.events[what] += 1
        if what == "commit":
            key = progress["last"].to_bytes(8)
            with self._env.begin(db=self._journal) as txn:
                layer = decode_layer(unseal(key, txn.get(key), self._whole))
            world.oracle.on_commit(layer, *self._committing)
        if world.strikes("crash", f"crash after {what}"):
            raise Crash
