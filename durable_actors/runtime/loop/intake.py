"""What each turn takes in, and what becomes of that when its commit fails.

After a failure the engine *backs off*: it answers clients, but keeps the workers' results in hand,
fires no timer and hands out no task until it is time to try again. A cancel, terminate or purge
that was in the failed turn gets a turn to itself, which may use the room that the store keeps.
"""

from __future__ import annotations

import logging
from collections import deque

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
        self._urgent: deque[Asked] = deque()
        self._in_hand: list[Report] = []
        #: How many reports a turn takes. A failed commit halves it, as a smaller one may fit.
        self._most_reports = _ALL
        self._backing_off_until = 0.0

    def time_to_wait(self, uptime: float) -> float | None:
        """How long the loop may sleep, or None if no request, report or back-off limits that."""
        if self._waiting or self._urgent:
            return 0
        if self._backing_off_until > uptime:
            return self._backing_off_until - uptime
        return 0 if self._in_hand else None

    def take(self, reports: list[Report], arrived: int, uptime: float) -> None:
        """Begin a turn with the first `arrived` requests, and these new reports."""
        self.is_backing_off = self._backing_off_until > uptime or bool(self._urgent)
        if self._in_hand or self.is_backing_off:
            self._in_hand += reports
            most = 0 if self.is_backing_off else self._most_reports
            reports, self._in_hand = self._in_hand[:most], self._in_hand[most:]
        self.reports = reports
        if self._urgent:
            self.asked = [self._urgent.popleft()]
            self.urgency = self.asked[0][0].traits.urgency
        else:
            self.asked = [self._waiting.popleft() for _ in range(arrived)]
            self.urgency = Urgency.PROGRESS

    @property
    def may_dispatch(self) -> bool:
        """Tasks leave only once every earlier report is safe."""
        return not self.is_backing_off and not self._in_hand

    def succeed(self) -> None:
        if self.reports and self._most_reports < _ALL:
            self._most_reports *= 2
        self.asked, self.reports = [], []

    def fail(self, why: str, uptime: float) -> list[Asked]:
        """Keep what can be tried again. Returns the requests that must be answered now."""
        if self.reports:
            self._most_reports = max(len(self.reports) // 2, 1)
        self._in_hand, self.reports = self.reports + self._in_hand, []
        self.back_off(why, uptime)
        asked, self.asked = self.asked, []
        if self.urgency is not Urgency.PROGRESS:
            return asked
        self._urgent += (each for each in asked if each[0].traits.urgency < Urgency.PROGRESS)
        return [each for each in asked if each[0].traits.urgency >= Urgency.PROGRESS]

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

    def abandon(self) -> list[Asked]:
        """Every request that has not been answered."""
        left, self.asked = [*self.asked, *self._urgent], []
        self._urgent.clear()
        while self._waiting:
            left.append(self._waiting.popleft())
        return left
