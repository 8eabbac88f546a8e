"""What the loop does about a store that is short of room.

`turn/room.py` says which writes wait, and `intake.py` how much a turn takes in. This decides
between a narrower turn and a back-off, and keeps a *cascade* going meanwhile: all that follows from
a cancel or a terminate that has been accepted.
"""

from __future__ import annotations

from itertools import islice

from durable_actors.model.limits import Urgency
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances.instance import Instance
from durable_actors.runtime.instances.states import State
from durable_actors.runtime.loop.intake import Intake
from durable_actors.runtime.turn.room import LARGE, RoomChanged


class Shortage:
    def __init__(self, cache: Cache, intake: Intake) -> None:
        self._cache, self._services, self._intake = cache, cache.services, intake
        #: Instances that were cancelled and postponed. They go on even while the engine backs off.
        self.stopping: set[int] = set()

    def has_cascade(self) -> bool:
        services = self._services
        return (services.outbox.has_stored or bool(self.stopping)) and not services.is_offline

    def put_off_retry(self, uptime: float) -> None:
        """A try that is bound to fail would only undo a slice of the cascade."""
        if self.has_cascade() and not self._services.tables.fits(LARGE, Urgency.PROGRESS):
            self._intake.extend_back_off(uptime)

    def take_stopping(self) -> list[int]:
        """Those to wake in a turn of the cascade. Evicting one ends its postponement."""
        numbers = list(islice(self.stopping, self._intake.width))
        self._cache.evict([number for number in numbers if number in self._cache.live])
        return numbers

    def note_stopping(self) -> None:
        """Call this after a commit."""
        for instance in self._cache.touched(Instance):
            run_state, number = instance.run_state, instance.number
            is_waiting = instance.state is State.POSTPONED and run_state and run_state.stopping
            if is_waiting and number not in self._services.room.claims:
                self.stopping.add(number)
            else:
                self.stopping.discard(number)

    def review_claims(self) -> None:
        reports, numbers, has_messages = self._services.room.review()
        self._intake.reports += reports
        if has_messages:
            self._services.outbox.look_again()
        for number in numbers:
            if (instance := self._cache.get(Instance, number)) is not None:
                instance.tell(RoomChanged())
            elif number and not self._cache.wake(number):
                self._services.room.doubt(number)  # the commit that was to create it has failed

    def narrow(self, breadth: int) -> bool:
        """After a refused commit. Returns whether its turn is worth taking again at once."""
        intake, room, tables = self._intake, self._services.room, self._services.tables
        if not (cost := tables.store.refused_cost):  # the disk has refused it
            intake.narrow(breadth)
            return False
        # A cascade need not squeeze into the last of this room, as it has its own.
        least = LARGE if intake.urgency is Urgency.PROGRESS and self.has_cascade() else 0
        has_any_room = tables.fits(least, intake.urgency)
        share = tables.store.free(intake.urgency) / cost if has_any_room else 0.5
        may_differ = room.tighten() or intake.narrow(breadth, share) or room.blame_largest(cost)
        return may_differ and has_any_room
