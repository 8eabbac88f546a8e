"""Reads the state of a long run in slices, so that loading it holds up no turn.

An instance cannot take anything before it is loaded. A request or an alarm can wait for that, and
the loop puts it off. A report or another actor's message cannot, and has the rest read at once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from durable_actors.model.events import Entry
from durable_actors.runtime.clock import Credit
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.writing import WritableTables

#: How many events a turn reads for those that can wait, and how many each may read besides.
EVENTS_PER_TURN, LEAST_EVENTS = 50_000, 1_000
#: An event that a codec decodes takes about as long as this many others.
_DECODED = 10


class StillLoading(Exception):
    """Ask again in the next turn."""


class Loading:
    def __init__(self, tables: WritableTables) -> None:
        self._tables = tables
        #: Whether the one for whom an actor is being loaded can wait.
        self._can_wait = False
        #: By number. Only a loaded instance changes its history, so these stay right.
        self.unfinished: dict[int, RunState] = {}
        #: Those that have had their slice in this turn, so that no request overtakes another.
        self._put_off: set[int] = set()
        self._events_left = 0
        #: The downtimes that were counted late, as the clock has them.
        self.credits: Sequence[Credit] = ()

    def begin_turn(self, credits: Sequence[Credit]) -> None:
        self.credits = credits
        has_codec = self._tables.pipeline.codec is not None
        self._events_left = EVENTS_PER_TURN // _DECODED if has_codec else EVENTS_PER_TURN
        self._put_off.clear()

    def is_unfinished(self, load: Callable[[], object]) -> bool:
        """Call `load` for one who can wait. Returns whether it has to be called again."""
        self._can_wait = True
        try:
            load()
        except StillLoading:
            return True
        finally:
            self._can_wait = False
        return False

    def run_state(self, number: int, run: int) -> RunState:
        if self._can_wait and number in self._put_off:
            raise StillLoading
        begun = self.unfinished.pop(number, None)
        history = self._tables.history(number, run, begun.entries if begun else 0)
        if not self._can_wait:
            return RunState.of(history, begun).correct(self.credits)
        run_state = RunState.of(self._slice(number, history), begun)
        if number in self._put_off:
            self.unfinished[number] = run_state
            raise StillLoading
        return run_state.correct(self.credits)

    def _slice(self, number: int, history: Iterator[Entry]) -> Iterator[Entry]:
        count = 0
        for entry in history:
            if count >= LEAST_EVENTS and self._events_left <= 0:
                self._put_off.add(number)
                return
            count += len(entry.events)
            self._events_left -= len(entry.events)
            yield entry
