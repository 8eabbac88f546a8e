"""An engine whose methods and migrations get stuck, and whose store shows its writes in order."""

import traceback

from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.tables import keys
from durable_actors.workflow.registry import Registry
from tests import audit
from tests.simulation.actors.code import define
from tests.simulation.disk import FaultyStore
from tests.simulation.engine import Engine
from tests.simulation.violation import Violation


class _Store(FaultyStore):
    """A commit tells neither the order of its writes nor those that it has deleted again."""

    def put(self, table, key, value):
        if value is not None and table.startswith((keys.ROWS, keys.FAILED)):
            self.watched.append((table, key, value))
        super().put(table, key, value)

    def drop(self, name):
        if name.startswith(keys.ROWS):
            self.watched.append((name, None, None))
        super().drop(name)


class _Stuck(BaseException):
    pass


class _Watchdog:
    """As the real one does, it leaves the stuck step behind and has the loop go on without it."""

    def __init__(self, witness):
        self._witness = witness

    def run(self, subject, step, *arguments):
        try:
            return step(*arguments)
        finally:
            if self._witness.is_stuck:
                self._witness.is_stuck = False
                raise _Stuck(subject)

    def leave(self, unwind):
        unwind()


class ActorEngine(Engine):
    store_type = _Store

    def _watchdog(self):
        return _Watchdog(self._world.outside)

    def _registry(self):
        return Registry(define(self._world.release, self._world.outside).values())

    def _step(self):
        self._world.outside.forget_turn()
        while True:
            try:
                return super()._step()
            except _Stuck as stuck:
                stuck.args[0].give_up("a line")

    def _audit(self):
        super()._audit()
        self._world.outside.is_stuck = False  # the audit's own replays have no watchdog
        for actor in self.loop.cache.touched(LiveActor):
            try:
                audit.check_actor(actor)
            except AssertionError:
                raise Violation("accounts match their rows", traceback.format_exc()) from None

    def _check_asleep(self):
        """What it has left undone shows once the faults have ended."""
