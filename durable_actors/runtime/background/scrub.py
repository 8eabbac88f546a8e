"""Checks a large store for damage in the background. A small one is checked when it is opened.

Reads notice damage by themselves, but only in the rows that they need. This finds it in the others,
while there are still backups from before it. It reads the file and not LMDB's map, so a bad page
cannot kill the engine, which would come back to the same page after every restart.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

import msgspec

from durable_actors.runtime.tables.keys import SCRUB
from durable_actors.runtime.turn.services import Services
from durable_actors.store import inspection, rows

INTERVAL = 7 * 24 * 3600.0
#: Storing the cursor is a commit, so it is done no more often than this.
_STORE_EVERY = 10.0
_RETRY = 60.0
#: No more problems than this are kept, or logged in one pass.
_MOST_PROBLEMS = 20

log = logging.getLogger("durable_actors.engine")


class _Cursor(msgspec.Struct, array_like=True):
    #: The uptime at which to go on.
    due: float = 0.0
    start: bytes = b""
    #: What this pass has found so far.
    problems: list[str] = []


class Scrub:
    def __init__(self, services: Services) -> None:
        self._services, self._tables = services, services.tables
        self.roll_back()
        if problems := self._tables.damage():
            self._report(problems[0])

    def roll_back(self) -> None:
        data = self._tables.cursor(SCRUB)
        self._cursor = msgspec.msgpack.decode(data, type=_Cursor) if data else _Cursor()
        self._stored_at = self._services.batch.now.uptime

    def due(self) -> float:
        is_large = self._tables.store.space.size > inspection.CHECKED_WHOLE
        return self._cursor.due if is_large or self._cursor.start else math.inf

    def work(self, has_time: Callable[[], bool]) -> None:
        cursor, now = self._cursor, self._services.batch.now.uptime
        while True:
            try:
                problems, start = rows.check_slice(self._tables.store.path, cursor.start)
            except OSError:  # such as having no descriptor to spare
                cursor.due = now + _RETRY
                return
            for problem in problems:
                self._note(problem)
            if start is None:
                return self._end_pass()
            cursor.start = start
            if not has_time():
                break
        if now >= self._stored_at + _STORE_EVERY:
            self._store()

    def _note(self, problem: str) -> None:
        found = self._cursor.problems
        if problem not in found and len(found) < _MOST_PROBLEMS:
            found.append(problem)
            known = dict.fromkeys([*found, *self._tables.damage()])
            self._tables.put_damage(list(known)[:_MOST_PROBLEMS])
            self._store()
            self._report(problem)

    def _end_pass(self) -> None:
        # What was not found again has been purged since.
        if self._tables.damage() != self._cursor.problems:
            self._tables.put_damage(self._cursor.problems)
        self._cursor = _Cursor(self._services.batch.now.uptime + INTERVAL)
        self._store()

    def _store(self) -> None:
        self._tables.put_cursor(SCRUB, msgspec.msgpack.encode(self._cursor))
        self._stored_at = self._services.batch.now.uptime

    def _report(self, problem: str) -> None:
        path = self._tables.store.path
        log.error("the store at %s is damaged: %s; %s", path, problem, inspection.ADVICE)
