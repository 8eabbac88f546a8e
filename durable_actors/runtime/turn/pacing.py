"""Keeps slow workflow code from holding up a turn, by saying who must wait for a later one.

After a step has got stuck, no more workflow code runs in that turn, so the loop commits and answers
first. Other instances of the same workflow may well get stuck too. They wait a little longer, which
gives everyone else some turns of their own.

A workflow whose steps are only slow is treated alike, but the others still run in that turn, and it
waits for less. A long replay is done in slices, with a turn for each, and so is *catching up*: the
steps for held inputs and for a backlog. A replay that goes on in a later turn needs one of a few
*seats*, or else begins again when one is free.

Actors' methods share that slice. So that a flood of messages holds up only its own *lane*, each
lane has a little time after the slice. A class with very many actors that wait is *crowded*, and
clients' tells for it wait too.
"""

from __future__ import annotations

import heapq
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator

from durable_actors.model.settings import Settings

#: The seconds of replay in one turn, and the least that any replay gets, so that short ones finish.
SLICE = 0.1
LEAST_SLICE = 0.005
#: After a stuck step, the seconds for which the other instances of its workflow wait.
SUSPICION = 1.0
#: How many of those that wait are woken in one turn. It doubles while the turns stay short.
PER_TURN, MOST_PER_TURN = 20, 1_000
#: The steps of catching up that an instance may take in one turn: whatever the time, and at most.
LEAST_STEPS, MOST_STEPS = 8, 1_000
#: The bytes that one turn may move out of backlogs. A small store gets a share of its size.
_MOST_BYTES, _SHARE = 1024 * 1024, 256
SEATS = 16
#: A replay that has waited so long for a blob no longer counts towards those, up to so many.
_SLOW_BLOB, _MOST_SLOW = 0.5, 256
#: A class is crowded while this many of its actors wait.
CROWD = 10_000
_LEAST_LOADED = _MOST_SENT = 16 * 1024 * 1024
_WOKEN_SHARE = 8


class Pacing:
    def __init__(
        self, elapsed: Callable[[], float], ticks: Callable[[], float], settings: Settings
    ) -> None:
        """`ticks` measures slices, as it is the quicker to read."""
        self._elapsed, self._ticks = elapsed, ticks
        #: Unless this is true, `must_wait` is false for every workflow.
        self.is_strict = False
        #: No more workflow code runs in this turn.
        self._is_over = False
        #: By workflow, the time until which its instances wait.
        self._suspects: dict[str, float] = {}
        #: By workflow, for how long a step of this turn was seen to run. The watchdog adds to it.
        self._slow: dict[str, float] = {}
        self._replayed_for = 0.0
        self._catching_up_ends: float | None = None
        #: By lane, when it ends and the steps so far. A virtual clock would never reach the end.
        self._overtimes: dict[object, tuple[float, int]] = {}
        self._bytes_per_turn = min(_MOST_BYTES, (settings.max_size or 2**62) // _SHARE)
        self._bytes_left = self._bytes_per_turn
        #: The cache lets go of actors only between turns, so one turn must not load too many.
        self._most_loaded, self._loaded = max(settings.cache_memory, _LEAST_LOADED), 0
        self._sent = self._replays = 0
        self._per_turn = PER_TURN
        self._was_cut_short = False
        #: The numbers of those that wait, each with any class, and in order of when they may go on.
        self._waiting: dict[int, str] = {}
        self._line: list[tuple[float, int]] = []
        self.seats: set[int] = set()
        #: Those of them that wait for a blob, and when that becomes slow.
        self._fetching: dict[int, float] = {}
        #: Those that wait for a seat, in place of a time.
        self._standing: OrderedDict[int, None] = OrderedDict()
        self._crowds: Counter[str] = Counter()
        #: As this turn began.
        self.crowded: set[str] = set()

    def begin_turn(self, now: float, is_urgent: bool = False) -> None:
        """An urgent turn replays to the end, as a full store may have no room for a later one."""
        was_long = self._was_cut_short or self.is_strict
        self._per_turn = PER_TURN if was_long else min(2 * self._per_turn, MOST_PER_TURN)
        self._replayed_for, self._is_over, self._was_cut_short = 0.0, False, False
        self._catching_up_ends, self._bytes_left = None, self._bytes_per_turn
        self._loaded = self._sent = self._replays = 0
        if self._waiting or self.crowded or self._overtimes:
            self.crowded = {name for name, count in self._crowds.items() if name and count >= CROWD}
            self._overtimes = {}
        if is_urgent:
            self._replayed_for = -math.inf
        if self.is_strict:
            slow, self._slow = self._slow.copy(), {}
            for name, seconds in slow.items():
                until = now + min(seconds / 4, SUSPICION)
                self._suspects[name] = max(until, self._suspects.get(name, 0))
            self._suspects = {name: until for name, until in self._suspects.items() if until > now}
            self.is_strict = bool(self._suspects)

    def on_stuck(self, workflow: str) -> None:
        self._suspects[workflow] = self._elapsed() + SUSPICION
        self.is_strict = self._is_over = True

    def on_slow(self, workflow: str, seconds: float) -> None:
        """This alone is called from the watchdog's thread while the loop's goes on."""
        self._slow[workflow] = seconds
        self.is_strict = True

    def must_wait(self, workflow: str) -> bool:
        return self._sent > _MOST_SENT or self.is_suspect(workflow)

    def is_suspect(self, workflow: str) -> bool:
        """Whether it must wait even with code that makes no calls."""
        return self._is_over or workflow in self._suspects or workflow in self._slow

    def note_sent(self, size: int) -> None:
        """A commit holds several copies of its calls' arguments, so it must not have too many."""
        self._sent += size
        if self._sent > _MOST_SENT:
            self.is_strict = True

    def note_loaded(self, size: int) -> None:
        self._loaded += size

    @property
    def has_loaded_enough(self) -> bool:
        """Whether no more are to be woken. Most is left for the replays of those that are."""
        return self._loaded > self._most_loaded // _WOKEN_SHARE

    @property
    def replayed_for(self) -> float:
        """The seconds that replays have taken in this turn."""
        return max(self._replayed_for, 0.0)

    def may_replay(self) -> bool:
        """The first of a turn always may."""
        self._replays += 1
        return self._replays == 1 or self._loaded <= self._most_loaded

    def note_read(self, size: int) -> None:
        self._bytes_left -= size

    def has_time(self) -> bool:
        """Whether the slice for catching up has some left. It begins when this is first asked."""
        now = self._ticks()
        self._catching_up_ends = ends = self._catching_up_ends or now + SLICE
        return now < ends

    def cut_short(self) -> None:
        """Have the next turn wake only a few of those that wait."""
        self._was_cut_short = True

    def has_overtime(self, lane: object) -> bool:
        """Once the slice has ended. The first to ask for a lane in a turn always has."""
        ends, steps = self._overtimes.get(lane) or (self._ticks() + LEAST_SLICE, 0)
        self._overtimes[lane] = ends, steps + 1
        return not steps or (steps < MOST_STEPS and self._ticks() < ends)

    def may_catch_up(self, steps: int) -> bool:
        """Whether an instance that has taken so many such steps in this turn may take another."""
        has_time = (self.has_time() and steps < MOST_STEPS) or steps < LEAST_STEPS
        may_go_on = not steps or (has_time and self._bytes_left > 0)
        self._was_cut_short |= not may_go_on
        return may_go_on

    def replay_slice(self, steps: Iterator[object]) -> bool:
        """Take steps until they end or the slice does. Returns whether they have ended."""
        began = self._ticks()
        ends = began + max(SLICE - self._replayed_for, LEAST_SLICE)
        try:
            return all(self._ticks() < ends for _ in steps)
        finally:
            self._replayed_for += self._ticks() - began
            self._was_cut_short |= self._replayed_for >= SLICE

    def postpone(self, number: int, workflow: str | None = None, actor_class: str = "") -> None:
        if number not in self._waiting:
            self._waiting[number] = actor_class
            self._crowds[actor_class] += 1
            until = None if workflow is None else self._suspects.get(workflow)
            heapq.heappush(self._line, (until or self._elapsed(), number))

    def _free_seats(self) -> int:
        now = self._elapsed() if self._fetching else 0.0
        slow = sum(time <= now for time in self._fetching.values())
        return SEATS - len(self.seats) + min(slow, _MOST_SLOW)

    def leave_seat(self, number: int) -> None:
        if number in self.seats:
            self.seats.remove(number)
            self._fetching.pop(number, None)

    def _has_seat_for(self, number: int) -> bool:
        """An urgent turn has no limit."""
        return number in self.seats or self._free_seats() > 0 or self._replayed_for == -math.inf

    def is_standing(self, number: int) -> bool:
        """Whether it waits, and would find no seat if it tried again now."""
        return number in self._waiting and not self._has_seat_for(number)

    def take_seat(self, number: int, needs_blob: bool) -> bool:
        """If there is none, it is postponed until there is. One that needs no blob goes first."""
        if self._has_seat_for(number):
            self.seats.add(number)
            if needs_blob:
                self._fetching[number] = self._elapsed() + _SLOW_BLOB
            else:
                self._fetching.pop(number, None)
            if number in self._standing:  # or it would wait for its own seat
                del self._standing[number]
                heapq.heappush(self._line, (-math.inf, number))
            return True
        if number not in self._waiting:
            self._waiting[number] = ""
            self._crowds[""] += 1
            self._standing[number] = None
            if self._fetching and not needs_blob:
                self._standing.move_to_end(number, last=False)
        return False

    def is_waiting(self, number: int) -> bool:
        return number in self._waiting

    def earliest(self) -> float:
        first = self._line[0][0] if self._line else math.inf
        if not self._standing:
            return first
        if self._free_seats() > 0:
            return -math.inf
        now = self._elapsed()
        return min([first, *(time for time in self._fetching.values() if time > now)])

    def pop_due(self, now: float, most: int) -> list[int]:
        numbers, most = list[int](), min(most, self._per_turn)
        for _ in range(min(len(self._standing), self._free_seats())):
            heapq.heappush(self._line, (-math.inf, self._standing.popitem(last=False)[0]))
        while self._line and self._line[0][0] <= now and len(numbers) < most:
            numbers.append(heapq.heappop(self._line)[1])
            self._crowds[self._waiting.pop(numbers[-1])] -= 1
        return numbers
