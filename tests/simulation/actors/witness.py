"""What the code under test and the clients have said. No restore takes these accounts back."""

import math

from tests.simulation.outside import Outside
from tests.simulation.workflows import Planned

#: No inbox of a seed gets this long.
MANY_MESSAGES = 1_000


class Witness(Outside):
    def __init__(self, world):
        super().__init__()
        self._world, self._places = world, 0
        #: The tokens of messages that may come late: they have failed, been refused or repeated.
        self.loose = set()
        #: Those for which a `def` method has raised, or got stuck.
        self.raised = set()
        #: The accounts of which a client has asked for a deletion, and for a discarding.
        self.deleted, self.discarded = set(), set()
        #: By the token of a `remind`, the account that its alarm is for and the delay.
        self.alarms = {}
        #: By token, the key that a client has given it.
        self.keys = {}
        #: What the code has seen since the last commit. An error would not get out of the code.
        self.impossible, self.deadlocks, self.ended = [], [], []
        #: The code that runs now is to be given up by the watchdog.
        self.is_stuck = False

    def on_request(self, request):
        """`Client` notes what matters."""

    def __deepcopy__(self, memo):
        return self

    def forget_turn(self):
        self.deadlocks, self.ended = [], []

    def next_place(self):
        self._places += 1
        return self._places

    def on_direct(self, entry, has_bug):
        world = self._world
        self.is_stuck |= world.strikes("stuck step", "stuck method")
        has_failed = world.strikes("failed method")
        if self.is_stuck or has_failed or has_bug:
            self.loose.add(entry.token)
            self.raised.update((entry.token, *entry.together))
        if has_failed or has_bug:
            raise KeyError("total") if has_bug else Planned

    def on_migration(self):
        self._world.events["migration"] += 1
        if self._world.strikes("stuck migration"):
            self.is_stuck = self._world.has_stuck_migration = True

    def on_sending(self, token):
        """A `def` method fails if what it sends would overfill an inbox."""
        if self._world.settings.max_inbox < MANY_MESSAGES:
            self.raised.add(token)

    def on_alarm(self, token, target, delay):
        self.on_sending(token)
        self.alarms[token] = target, math.inf if target is None else delay

    def on_wait(self, *wait):
        self._world.oracle.waits.begin(*wait)

    def on_wait_ended(self, label, has_succeeded):
        self.ended.append((label, has_succeeded))

    def on_deadlock(self, label, tokens):
        self.deadlocks.append((label, tokens))

    def on_impossible(self, *facts):
        self.impossible.append(facts)
