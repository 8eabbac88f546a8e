"""Carries messages from one actor to another, exactly once and in the order of their posting.

A message is mostly handled in the commit that posts it. But two instances that signal each other
for ever must not hold a commit up, so past a budget, messages are stored for later turns.
"""

from __future__ import annotations

from collections import deque
from itertools import islice

from durable_actors.runtime.tables.messages import Message
from durable_actors.runtime.tables.writing import WritableTables

MESSAGES_PER_TURN = 2_000


class Outbox:
    def __init__(self, tables: WritableTables, is_offline: bool) -> None:
        self._tables, self._is_offline = tables, is_offline
        #: Those to be handled in this turn.
        self.due: deque[Message] = deque()
        self._budget = 0
        self._last_stored = tables.last_message()

    @property
    def has_stored(self) -> bool:
        return self._last_stored > 0

    def begin(self, take_stored: bool) -> None:
        self._budget = 0 if self._last_stored or self._is_offline else MESSAGES_PER_TURN
        if self._last_stored and take_stored:
            for position, message in list(islice(self._tables.messages(), MESSAGES_PER_TURN)):
                self._tables.put_message(position, None)
                self.due.append(message)
                if position == self._last_stored:
                    self._last_stored = 0

    def post(self, message: Message) -> None:
        if self._budget:
            self._budget -= 1
            self.due.append(message)
        else:
            self._last_stored += 1
            self._tables.put_message(self._last_stored, message)

    def roll_back(self) -> None:
        self.due.clear()
        self._last_stored = self._tables.last_message()
