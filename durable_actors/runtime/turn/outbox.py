"""Carries messages from one actor to another, exactly once and in the order of their posting.

A message is mostly handled in the commit that posts it. But two instances that signal each other
for ever must not hold a commit up, so past a budget, messages are stored for later turns.

A stored message whose delivery does not fit in the store is *passed over*, and so are those that
must not overtake it. They keep their places, and the others go on.

The news that a child has been stopped goes ahead of the stored stops of its siblings, or a cascade
would need room for all that news at once. It never goes ahead of a signal.

A terminate goes ahead of all stored messages, or it would never catch a tree that is still growing.
So the start of a child may come after its stop, and must then see that the parent is terminated.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from durable_actors.model.actors.changes import Changes
from durable_actors.model.errors import WorkflowCancelled
from durable_actors.model.events import CallCompleted, CallFailed
from durable_actors.model.failures.failure import Failure
from durable_actors.model.info import Status
from durable_actors.model.limits import Urgency
from durable_actors.runtime.tables.messages import (
    CallActors,
    Deliver,
    Message,
    MethodEnded,
    PackedStop,
    Rejoin,
    ReleaseLocks,
    Settle,
    StartChild,
    StartTold,
    StopChild,
    StopChildren,
)
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.tables.writing import CHILD_BYTES, WritableTables
from durable_actors.runtime.turn.room import LARGE, MESSAGES, StoreRoom, cost_of_instance
from durable_actors.store.room.accounts import cost_of

MESSAGES_PER_TURN = 2_000
#: How many stops are stored in one row.
_STOPS_PER_ROW = 500
_READ_AHEAD = 100


class Outbox:
    def __init__(self, tables: WritableTables, room: StoreRoom, is_offline: bool) -> None:
        self._tables, self._room, self._is_offline = tables, room, is_offline
        #: Those to be handled in this turn, and how many that have been in all.
        self.due: deque[Message] = deque()
        self.count = 0
        self._budget = 0
        #: Whether `post` must look at a message before it lets it through.
        self._is_choosy = False
        #: How many stops this turn has taken from the store whose news has not been posted.
        self._news_budget = 0
        self._stops: list[StopChild] = []
        #: How many stops may still go ahead in this turn.
        self._terminate_budget = 0
        #: Those that could not, and the positions of their rows. After a restart they wait in line.
        self._late_terminates: list[StopChild] = []
        self._terminates: deque[int] = deque()
        #: In a full store all keep their order, since what is passed over relies on that.
        self._is_roomy = False
        self._last_stored = tables.last_message()
        #: No signal is stored after this position.
        self._last_signal = tables.last_signal()
        self._begin_pass()
        #: What a failed commit puts back: `_next`, and the starts that the turn has dropped.
        self._began_at = 1
        self._dropped: dict[str, tuple[int, CallRef]] = {}

    def _begin_pass(self) -> None:
        #: The position after which another pass begins, if one is wanted.
        self._again_after: int | None = None
        #: The first position that has not been looked at.
        self._next = 1
        #: Of those that were passed over: each start or redrive by the child's id, with its
        #: position and call; how many of them each parent has; and by target, who sent signals.
        self._starts: dict[str, tuple[int, CallRef]] = {}
        self._parents = Counter[int]()
        self._signals: dict[str, set[int]] = {}
        #: And the instances that have sent actors something.
        self._callers: set[int] = set()
        #: And by the number of its instance, the position of each method's ending.
        self._endings: dict[int, int] = {}
        self._has_passed_over = False

    def roll_back(self) -> None:
        self.due.clear()
        self._stops, self._last_stored = [], self._tables.last_message()
        self._terminates, self._late_terminates = deque(), []
        self._next = self._began_at
        if self._has_passed_over:  # positions are not used again in the middle of a pass
            self._last_stored = max(self._last_stored, self._next - 1)
        self._starts |= self._dropped
        self._parents.update(parent.number for _, parent in self._dropped.values())
        self._dropped = {}

    def look_again(self) -> None:
        """Try those that were passed over once more, but only after those that wait now.

        To begin again at once could keep the stops at the far end from ever being reached.
        """
        if self._has_passed_over and self._again_after is None:
            self._again_after = self._last_stored

    @property
    def has_stored(self) -> bool:
        return self._next <= self._last_stored or self._again_after is not None

    def begin(self, take_stored: bool, most: int) -> None:
        most, self.count, self._news_budget = min(most, MESSAGES_PER_TURN), 0, 0
        if not self._last_stored:
            self._last_signal = 0
        if self._has_passed_over:
            self._dropped = {}
            again_after = self._again_after
            if again_after is not None and self._next > min(again_after, self._last_stored):
                self._last_stored = self._tables.last_message()
                self._begin_pass()
        self._began_at = self._next
        self._budget = 0 if self._next <= self._last_stored or self._is_offline else most
        self._is_choosy = self._has_passed_over or self._room.urgency < Urgency.PROGRESS
        self._is_roomy = not (self._is_choosy or self._room.is_rationed or self._is_offline)
        self._terminate_budget = most
        if not self._is_roomy:
            self._terminates.clear()
        if take_stored and self._terminates:
            self._take_terminates(most)
        elif take_stored and self._next <= self._last_stored:
            self._take_stored(most)
            if self._next > self._last_stored and not (self._is_choosy or self._has_passed_over):
                self._budget = max(most - self.count, 0)  # or a long chain takes a commit a link

    def post(self, message: Message) -> None:
        if self._room.is_rationed and isinstance(message, Rejoin):
            self._budget = 0  # no step has weighed it, so it is stored and weighed on its way out
        if self._budget and not (self._is_choosy and self._must_wait(message)):
            self._budget -= 1
            self.count += 1
            self.due.append(message)
            return
        if self._news_budget and self._may_go_ahead(message):
            self._news_budget -= 1
            self.due.append(message)
            return
        self._budget = 0  # so that none overtakes it
        if isinstance(message, StopChild):
            self._stops.append(message)
            return
        self.flush()
        self._store(message)
        if isinstance(message, StartChild):
            self._tables.promise(CHILD_BYTES + len(message.command.arguments))

    def post_terminate(self, stop: StopChild) -> None:
        """For the child of an instance that has been terminated."""
        if self._budget or not self._is_roomy:
            self.post(stop)
        elif self._terminate_budget:
            self._terminate_budget -= 1
            self.due.append(stop)
        else:
            self._late_terminates.append(stop)

    def _take_terminates(self, most: int) -> None:
        while self._terminates and self.count < most:
            position, row = next(self._tables.messages(self._terminates.popleft()))
            assert isinstance(row, StopChildren)
            self._tables.put_message(position, None)
            self.due += self._unpacked(stops := row.stops())
            self.count += len(stops)

    def put_off(self, message: Message) -> None:
        """Have one that has been delivered come again in the next turn."""
        self._budget = 0
        self.post(message)

    def flush(self) -> None:
        """Store the stops that wait. They are packed, so that a wide cascade takes little room."""
        if self._stops:
            stops, self._stops = self._stops, []
            self._store_stops(stops)
        if self._late_terminates:
            stops, self._late_terminates = self._late_terminates, []
            self._terminates += self._store_stops(stops)

    def _store_stops(self, stops: list[StopChild]) -> range:
        """Returns the positions of their rows."""
        packed, before = list(map(self._packed, stops)), self._last_stored
        for first in range(0, len(packed), _STOPS_PER_ROW):
            self._store(StopChildren.of(packed[first : first + _STOPS_PER_ROW]))
        return range(before + 1, self._last_stored + 1)

    def _packed(self, stop: StopChild) -> PackedStop:
        number = self._tables.number_of(stop.id) or 0
        is_known = (record := self._tables.record(number)) and record.parent == stop.parent
        return PackedStop(stop.parent, number if is_known else stop.id, stop.terminate)

    def _unpacked(self, stops: list[PackedStop]) -> Iterator[StopChild]:
        for parent, child, terminate in stops:
            if isinstance(child, str):
                yield StopChild(parent, child, terminate)
            elif (record := self._tables.record(child)) is not None:
                yield StopChild(parent, record.id, terminate)

    def on_closed(self, instance_id: str) -> None:
        """A signal that waits for room needs none to be refused."""
        for sender in self._signals.get(instance_id, ()):
            self._room.doubt(sender)

    def fail_ending(self, number: int, failure: Failure) -> None:
        """Drop the changes of a method that has returned, if they have found no room."""
        if (position := self._endings.get(number)) is not None:
            _, ending = next(self._tables.messages(position))
            assert isinstance(ending, MethodEnded)
            if ending.changes is not None:
                self._tables.put_message(position, replace(ending, changes=None, failure=failure))
            self.look_again()

    def _store(self, message: Message | StopChildren) -> None:
        self._last_stored += 1
        self._tables.put_message(self._last_stored, message)
        if is_signal := isinstance(message, Deliver):
            self._last_signal = max(self._last_signal, self._last_stored)
            self._news_budget = 0
        if is_signal or self._last_stored == 1:
            self._tables.put_last_signal(self._last_signal)

    def _may_go_ahead(self, message: Message) -> bool:
        is_news = isinstance(message, Settle) and isinstance(message.event, CallFailed)
        return is_news and self._last_signal < self._next

    def _must_wait(self, message: Message) -> bool:
        if self._room.urgency < Urgency.PROGRESS and not _is_part_of_stopping(message):
            return True
        return self._is_behind(message)

    def _is_behind(self, message: Message) -> bool:
        """Whether it must not overtake one that was passed over."""
        match message:
            case Deliver(sender, target):
                return target in self._starts or sender.number in self._signals.get(target, ())
            case StartChild() | Rejoin():
                return message.command.id in self._starts
            case StopChild():
                return message.id in self._starts
        return _caller(message) in self._callers

    def _take_stored(self, most: int) -> None:
        for position, message in islice(self._stored(), MESSAGES_PER_TURN):
            if isinstance(message, StopChild):  # as format 1 stores them
                message = StopChildren.of([self._packed(message)])
            if isinstance(message, StopChildren):
                stops = message.stops()
                now, later = stops[: most - self.count], stops[most - self.count :]
                self._tables.put_message(position, StopChildren.of(later) if later else None)
                self.due += map(self._in_place_of, self._unpacked(now))
                self.count += len(now)
                self._news_budget += len(now)
                if later:
                    return
            elif self._has_passed_over and self._is_behind(message):
                self._pass_over(position, message)
            elif self._room.take(cost := self._cost(message), self._is_checked(message)):
                self._tables.put_message(position, None)
                self.due.append(message)
                self.count += 1
                if self._room.claims and self._room.has_claim(_claimant(message), MESSAGES):
                    self._room.doubt(_claimant(message))
            elif self.count:
                return  # it may fit at the head of the next turn
            else:
                self._pass_over(position, message)
                self._claim(message, cost)
            self._next = position + 1
            if self.count >= most:
                break
        if self._next > self._last_stored and not self._has_passed_over:
            self._next, self._last_stored = 1, 0

    def _stored(self) -> Iterator[tuple[int, Message | StopChildren]]:
        """They are read a few at a time, since making room for one may fold the store."""
        while self._next <= self._last_stored:
            page, size = [], 0
            for row in self._tables.messages(self._next):
                page.append(row)
                size += _size(row[1])
                if len(page) == _READ_AHEAD or size >= LARGE or row[0] == self._last_stored:
                    break
            if not page:
                self._next = self._last_stored + 1
            yield from page

    def _in_place_of(self, stop: StopChild) -> Message:
        """A child that has found no room to start needs none to stop: it is never started."""
        position, parent = self._starts.get(stop.id, (0, None))
        if parent is None or parent != stop.parent:
            return stop
        self._dropped[stop.id] = self._starts.pop(stop.id)
        self._tables.put_message(position, None)
        self._parents[parent.number] -= 1
        if not self._parents[parent.number]:
            self._room.doubt(parent.number)
        error = WorkflowCancelled(f"instance {stop.id!r} was cancelled before it started")
        return Settle(parent.number, parent.run, CallFailed(parent.call, Failure.of(error)))

    def _is_checked(self, message: Message) -> bool:
        is_urgent = self._room.urgency < Urgency.PROGRESS
        return isinstance(message, StartChild) or (is_urgent and not _is_part_of_stopping(message))

    def _cost(self, message: Message) -> int:
        size = _size(message)
        if isinstance(message, StartTold | CallActors):  # they wait or are refused at their target
            return 0
        if isinstance(message, StartChild):
            return cost_of_instance(size)
        if isinstance(message, Rejoin) and message.is_redriven and self._room.is_rationed:
            return cost_of(self._copied_by(message), 1)
        if (cost := cost_of(size, 1)) < LARGE or isinstance(message, MethodEnded):
            return cost
        number = message.number if isinstance(message, Settle) else None
        if isinstance(message, Deliver):
            number = self._tables.number_of(message.target)
        record = None if number is None else self._tables.record(number)
        return cost if record is not None and record.status.is_open else 0

    def _copied_by(self, message: Rejoin) -> int:
        """A child that is redriven gets a copy of its history, and keeps its first arguments."""
        number = self._tables.number_of(message.command.id) or 0
        if (record := self._tables.record(number)) is None or record.status.is_open:
            return 0
        kept = len(message.command.arguments) * (record.run == 1)
        return kept + self._tables.history_bytes(number, record.run)

    def _pass_over(self, position: int, message: Message) -> None:
        self._has_passed_over = self._is_choosy = True
        if isinstance(message, StartChild | Rejoin):
            if message.command.id not in self._starts and self._sets_going(message):
                self._starts[message.command.id] = position, message.parent
                self._parents[message.parent.number] += 1
        elif isinstance(message, Deliver):
            self._signals.setdefault(message.target, set()).add(message.sender.number)
        elif (caller := _caller(message)) is not None:
            self._callers.add(caller)
            if isinstance(message, MethodEnded):
                self._endings[caller] = position

    def _sets_going(self, message: StartChild | Rejoin) -> bool:
        if isinstance(message, StartChild):
            return True
        record = self._tables.record(self._tables.number_of(message.command.id) or 0)
        return record is not None and record.status in (Status.FAILED, Status.CANCELLED)

    def _claim(self, message: Message, cost: int) -> None:
        what, size = None, f"({_size(message):,} bytes)"
        if isinstance(message, StartChild):
            what = f"its child {message.command.id!r} {size}"
        elif isinstance(message, Rejoin) and cost >= LARGE:
            what = f"the redrive of its child {message.command.id!r}"
        elif isinstance(message, Deliver) and cost >= LARGE:
            what = f"its signal {message.signal.name!r} to {message.target!r} {size}"
        elif cost >= LARGE:
            what = f"the result of its child {size}"
        if not self._room.has_claim(number := _claimant(message), MESSAGES):
            self._room.claim(number, MESSAGES, cost, what)


def _claimant(message: Message) -> int:
    """The instance whose call waits for a message, or 0."""
    match message:
        case StartChild() | Rejoin():
            return message.parent.number
        case Deliver():
            return message.sender.number
    return message.number if isinstance(message, Settle) else 0


def _caller(message: Message) -> int | None:
    """The instance that a message for actors is from. All of those keep their order."""
    match message:
        case CallActors():
            return message.sender.number
        case ReleaseLocks():
            return message.holder.number
    return message.number if isinstance(message, MethodEnded) else None


def _size(message: Message | StopChildren) -> int:
    match message:
        case StartChild():
            return len(message.command.arguments)
        case Deliver():
            return len(message.signal.value)
        case StartTold():
            return len(message.command.arguments)
        case CallActors():
            return sum(len(call.arguments) for call in message.command.calls)
        case MethodEnded(changes=Changes() as changes):
            return len(msgspec.msgpack.encode(changes))
        case Settle(event=CallCompleted(value=value)):
            return len(value)
        case Settle(event=CallFailed(failure=failure)):
            return len(str(failure))
    return 0


def _is_part_of_stopping(message: Message) -> bool:
    if isinstance(message, Settle):
        return not isinstance(message.event, CallCompleted)
    return not isinstance(message, StartChild | Rejoin | Deliver | StartTold | CallActors)
