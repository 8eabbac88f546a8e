"""What each turn takes in, and what becomes of that when its commit fails.

A turn that is too large for the store is taken again at once, and *narrower*: with fewer requests,
results, alarms and messages. If even the narrowest fails, the engine *backs off*: it answers
clients, but keeps the workers' results in hand, fires no timer and hands out no task until it is
time to try again. A cancel, terminate or purge that was in the failed turn gets a turn to itself,
which may use the room that the store keeps. So do the stored messages that carry a stop on.
"""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable

from durable_actors.model.limits import Urgency
from durable_actors.model.ports import Report
from durable_actors.runtime.turn.pending import Asked

#: How long the engine backs off after a commit has failed.
RETRY_COMMIT = 0.5
_LOG_EVERY = 60.0
_ALL = 2**31

log = logging.getLogger("durable_actors.engine")


class Intake:
    def __init__(self, waiting: deque[Asked]) -> None:
        self._waiting = waiting
        # The current turn's.
        self.asked: list[Asked] = []
        self.reports: list[Report] = []
        self.urgency = Urgency.PROGRESS
        self.is_backing_off = False
        #: It is one of those in which stored messages go on while the engine backs off.
        self.is_cascading = False
        self._may_cascade = True
        self._urgent: deque[Asked] = deque()
        self._in_hand: list[Report] = []
        #: How many things of each kind a turn takes. It grows whenever that many have fitted.
        self.width = _ALL
        self._backing_off_until = 0.0

    def rests_at(self, uptime: float) -> bool:
        return self._backing_off_until > uptime

    def time_to_wait(self, uptime: float, has_cascade: Callable[[], bool]) -> float | None:
        """How long the loop may sleep, or None if no request, report or back-off limits that."""
        if self._waiting or self._urgent:
            return 0
        if self.rests_at(uptime):
            return 0 if has_cascade() and self._may_cascade else self._backing_off_until - uptime
        return 0 if self._in_hand else None

    def take(
        self, reports: list[Report], arrived: int, uptime: float, has_cascade: Callable[[], bool]
    ) -> None:
        """Begin a turn with the first `arrived` requests, and these new reports."""
        self.is_backing_off = self.rests_at(uptime) or bool(self._urgent)
        if self._in_hand or self.is_backing_off or self.width < _ALL:
            self._in_hand += reports
            most = 0 if self.is_backing_off else self.width
            reports, self._in_hand = self._in_hand[:most], self._in_hand[most:]
        self.reports = reports
        # Requests and a cascade take turns.
        is_its_turn = not (self._urgent or (self.is_cascading and arrived))
        self._may_cascade |= not self.is_backing_off or bool(self._urgent)
        self.is_cascading = (
            self.is_backing_off and has_cascade() and self._may_cascade and is_its_turn
        )
        if self._urgent:
            self.asked = [self._urgent.popleft()]
            self.urgency = self.asked[0][0].traits.urgency
        elif self.is_cascading:
            self.asked, self.urgency = [], Urgency.STOPPING
        else:
            self.asked = [self._waiting.popleft() for _ in range(min(arrived, self.width))]
            self.urgency = Urgency.PROGRESS

    @property
    def may_dispatch(self) -> bool:
        """Tasks leave only once every earlier report is safe."""
        return not self.is_backing_off and not self._in_hand

    def succeed(self, others: Callable[[], int], is_proof: bool) -> None:
        """`others` gives the most that the turn had of any kind besides requests and reports.

        A turn that has only put its work off is no proof that so much fits.
        """
        may_grow = is_proof and self.width < _ALL
        if may_grow and max(len(self.asked), len(self.reports), others()) >= self.width:
            # Slowly, since each failure makes all the actors of its turn replay.
            self.width += self.width // 8 + 1
        self.asked, self.reports = [], []

    def narrow(self, others: int, share: float = 0.5) -> bool:
        """Cut a failed turn to a share of its width. Returns whether that changes anything."""
        was = min(max(len(self.asked), len(self.reports), others), self.width)
        if was > 1:
            self.width = max(int(was * min(share, 0.5)), 1)
        return was > 1

    def fail(self, why: str, uptime: float) -> list[Asked]:
        """Keep what can be tried again. Returns the requests that must be answered now."""
        self._may_cascade &= not self.is_cascading
        self._in_hand, self.reports = self.reports + self._in_hand, []
        self.back_off(why, uptime)
        asked, self.asked = self.asked, []
        if self.urgency is not Urgency.PROGRESS:
            return asked
        self._urgent += (each for each in asked if each[0].traits.urgency < Urgency.PROGRESS)
        return [each for each in asked if each[0].traits.urgency >= Urgency.PROGRESS]

    def put_off(self, must_wait: Callable[[object], bool]) -> None:
        """Leave some of this turn's requests to the next, in their order."""
        now, later = list[Asked](), list[Asked]()
        for each in self.asked:
            (later if must_wait(each[0]) else now).append(each)
        self.asked = now
        self._waiting.extendleft(reversed(later))

    def take_back(self) -> None:
        """Have the next turn take all that this one has."""
        self._in_hand, self.reports = self.reports + self._in_hand, []
        queue = self._waiting if self.urgency is Urgency.PROGRESS else self._urgent
        queue.extendleft(reversed(self.asked))
        self.asked = []

    def back_off(self, why: str, uptime: float) -> None:
        if not self._backing_off_until or uptime - self._backing_off_until > _LOG_EVERY:
            log.error("%s", why)
        self._backing_off_until = uptime + RETRY_COMMIT

    def extend_back_off(self, uptime: float) -> None:
        if self._may_cascade:
            self._backing_off_until = uptime + RETRY_COMMIT

    def abandon(self) -> list[Asked]:
        """Every request that has not been answered."""
        left, self.asked = [*self.asked, *self._urgent], []
        self._urgent.clear()
        while self._waiting:
            left.append(self._waiting.popleft())
        return left
