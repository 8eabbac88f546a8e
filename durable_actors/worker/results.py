"""Turns what an activity has returned into the report that its worker sends.

Each step copies the value, and sixteen threads may be at it together. So the value travels in a
list of one, in which each copy replaces the last, and large values are copied one at a time.
"""

from __future__ import annotations

import threading
from typing import Any

from durable_actors.model import tasks
from durable_actors.model.limits import check_size
from durable_actors.model.payloads import allocator, encoding
from durable_actors.worker.attempt import Attempt
from durable_actors.worker.budget import ResultBudget

#: Packing can run the user's code, so the others go on without a turn if one lasts this long.
_LONGEST_TURN = 1.0


class Packer:
    def __init__(self, budget: ResultBudget) -> None:
        self._expected = budget.expected
        #: The activities whose last result was not large. They take no turns.
        self._modest: set[str] = set()
        self._turn = threading.Lock()
        self._turns = 0

    def pack(self, attempt: Attempt, value: list[Any], limit: int, may_wait: bool = True) -> bool:
        """Returns whether the report is made. If not, the packed value has to be offloaded."""
        activity = attempt.activity
        is_modest = activity.name in self._modest
        has_turn = not is_modest and may_wait and self._await_turn()
        try:
            value[0] = activity.result.pack(value[0], activity.result_label)
            size = len(value[0])
            if size >= allocator.LARGE_BYTES:
                allocator.expect(size)
                self._modest.discard(activity.name)
                self._expected[activity.name] = size
            elif not is_modest:
                self._modest.add(activity.name)
                self._expected.pop(activity.name, None)
            if attempt.codec is not None and encoding.has_large(attempt.codec, value[0]):
                return False
            if size > limit:
                check_size(value[0], limit, activity.result_label)
            value[0] = tasks.encode(value[0])
            return True
        finally:
            if has_turn:
                self._turn.release()

    def _await_turn(self) -> bool:
        seen = None
        while seen != self._turns:
            seen = self._turns
            if self._turn.acquire(timeout=_LONGEST_TURN):
                self._turns += 1
                return True
        return False
