"""Judges each `Deadlock` by what the programs themselves have said that they hold and wait for.

It is real only if its wait has been on a cycle of waits that have no timeout, all at one moment.
"""

import math
from dataclasses import dataclass

from tests.simulation.violation import require


@dataclass
class _Wait:
    run: str
    #: The account whose method waits, or else the name of the workflow.
    name: str
    locks: frozenset
    wanted: frozenset
    is_lock: bool
    #: These count commits.
    began: int
    ended: float = math.inf
    #: A redrive does not take it up again.
    has_succeeded: bool = False

    def is_held_up_by(self, other):
        is_let_in = other.run == self.run and not self.is_lock
        return other.name in self.wanted or (not is_let_in and bool(other.locks & self.wanted))


class Waits:
    def __init__(self):
        self._waits, self._commits = {}, 0
        self.judged = set()

    def begin(self, label, run, name, locks, wanted, is_lock):
        """A replay says the same again."""
        wait = _Wait(run, name, frozenset(locks), frozenset(wanted), is_lock, self._commits)
        known = self._waits.setdefault(label, wait)
        if (known.locks, known.wanted) != (wait.locks, wait.wanted):  # that step was not committed
            self._waits[label] = wait

    def on_commit(self, ended, deadlocked, changes=()):
        """`changes` has, in order, each run that has closed or has been opened again, and which."""
        self._commits += 1
        for label, has_succeeded in ended:
            if (wait := self._waits.get(label)) is not None:
                # One that fails and then succeeds has been redriven, perhaps in this very commit.
                is_redriven = has_succeeded and not wait.has_succeeded
                wait.ended = self._commits if is_redriven else min(wait.ended, self._commits)
                wait.has_succeeded = has_succeeded
        for run, is_open in changes:
            for wait in self._waits.values():
                if wait.run == run and not wait.has_succeeded:
                    wait.ended = math.inf if is_open else min(wait.ended, self._commits)
        for label in deadlocked:
            if label not in self.judged:
                self.judged.add(label)
                require(self._is_on_cycle(label), "no deadlock is false", self._waits.get(label))

    def _is_on_cycle(self, label):
        if (first := self._waits.get(label)) is None:
            return False
        waits = [wait for wait in self._waits.values() if wait.ended > first.began]
        moments = {max(wait.began, first.began) for wait in waits}
        return any(
            self._leads_back(first, [wait for wait in waits if wait.began <= moment < wait.ended])
            for moment in moments
        )

    def _leads_back(self, first, others):
        reached = [first]
        for wait in reached:  # which grows
            if wait.is_held_up_by(first):
                return True
            reached += [each for each in others if wait.is_held_up_by(each)]
            others = [each for each in others if not wait.is_held_up_by(each)]
        return False
