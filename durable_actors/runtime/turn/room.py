"""Shares out the room of a store that is too full for all that a turn wants to write.

Nothing is weighed while commits fit. Once one has not, its turn is taken again *rationed*: each
result and step is weighed where it enters. One that is large and does not fit is left out, so the
rest can be committed. It becomes a *claim*, and is taken again when there is room. If that takes
long, its instance is blocked meanwhile. Small writes make no claims: if they do not fit, the store
is simply full, and all work rests.

Claims are only in memory. A worker keeps its result until that is acknowledged, and a step's input
and a message stay in the store, so the next engine comes to the same claims.

A cancel that sets off undos makes a claim too, unless all that have begun theirs have room to end.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from durable_actors.model import events
from durable_actors.model.errors import StoreFull
from durable_actors.model.info import Status
from durable_actors.model.limits import Urgency
from durable_actors.model.ports import Report
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.tables.writing import CHILD_BYTES, PART_BYTES, WritableTables
from durable_actors.store.room.accounts import cost_of

#: What takes this much room is large.
LARGE = 32 * 1024
#: The seconds for which a claim waits quietly, as retention or a fold may be about to make room.
PATIENCE = 2.0
#: The seconds for which turns stay rationed.
RATION_FOR = 10.0
#: Once the results that wait take this much memory, no more tasks go out.
MOST_WAITING_BYTES = 128 * 1024 * 1024
#: The shortest and longest time between two looks for room.
LOOK_EVERY = 0.01, 1.0
#: How long a size is not tried again that the store has refused against our estimate.
_DISTRUST_FOR = 60.0
#: The room that is allowed for one run's undos, with the failures of their attempts.
_UNDO_BYTES = 8 * 1024
#: Once the undos of so many runs in a row have failed, further ones leave room for redriving those:
#: an eighth of the store, up to so many bytes.
_OUTAGE, _REDRIVE_BYTES = 8, 8 * 1024 * 1024
#: The rows that a new instance has.
_INSTANCE_ROWS = 6

#: The keys of an actor's claims, besides the ids of its tasks.
STEP, MESSAGES, FIRING = "step", "messages", "firing"
#: How the reason of each block for lack of room begins.
NO_ROOM = "the store has no room for "

_encode = msgspec.msgpack.Encoder().encode


class RoomChanged(msgspec.Struct):
    """Tells an instance that a claim of its own has ended, or has waited too long."""


class Review(NamedTuple):
    """What is to be taken again in this turn."""

    reports: list[Report]
    #: The instances that are to hear of it.
    numbers: list[int]
    has_messages: bool


@dataclass(slots=True)
class _Claim:
    cost: int
    #: For the reason of a block. Without it, the instance is not blocked.
    what: str | None
    since: float
    report: Report | None
    is_overdue: bool = False
    #: It is taken again whether or not it fits, since it may no longer be wanted.
    is_in_doubt: bool = False
    #: It waits for its turn to run undos, and not for `cost`.
    is_for_undos: bool = False


class Largest:
    """A guess at the size of the largest table, or inbox, that an actor has written lately."""

    def __init__(self) -> None:
        self._table: object = None
        self.size = self._row_size = 0

    def note(self, table: object, length: int, written: Iterable[bytes | None]) -> None:
        sizes = [len(row) for row in written if row is not None]
        is_same = table == self._table
        row_size = sum(sizes) // len(sizes) if sizes else self._row_size * is_same
        if is_same or length * row_size > self.size:
            self._table, self._row_size, self.size = table, row_size, length * row_size


class StoreRoom:
    def __init__(self, tables: WritableTables) -> None:
        self._tables = tables
        self.is_rationed = False
        self.largest_table, self.largest_inbox = Largest(), Largest()
        #: That of this turn's commit.
        self.urgency = Urgency.PROGRESS
        #: By the number of an instance, and then by key.
        self.claims: dict[int, dict[object, _Claim]] = {}
        #: The uptime of the next review.
        self.due = math.inf
        self._uptime = self._rationed_until = self._last_let_in = self._last_claimed = -math.inf
        self._waiting_bytes = 0
        #: This turn's: what is left for steps, the most that was taken at once, the least refused.
        self._allowance = self._largest = 0
        self._least_refused = math.inf
        #: Free pages can be too scattered for a record that should fit. This is such a cost.
        self._ceiling, self._ceiling_until = math.inf, -math.inf
        #: The instances that are running their undos, and those of them that began in this turn.
        self._undoing, self._began_undoing = set[int](), list[int]()
        #: How many in a row have ended with undos left.
        self._failed_undos = 0

    def begin(self, uptime: float, urgency: Urgency) -> None:
        self._began_undoing.clear()
        self._uptime, self.urgency = uptime, urgency
        self._largest, self._least_refused = 0, math.inf
        self.is_rationed = False
        if uptime < self._rationed_until:
            self._ration()

    def _ration(self) -> None:
        self.is_rationed = True
        self._allowance = max(self._tables.store.free(self.urgency) // 2, LARGE)

    def tighten(self) -> bool:
        """Ration the coming turns. Returns whether this one was not rationed."""
        self._rationed_until = self._uptime + RATION_FOR
        return not self.is_rationed

    def blame_largest(self, cost: int) -> bool:
        """If one write was most of a refused commit of this cost, keep its like out for a while."""
        is_to_blame = self._largest >= max(cost // 2, LARGE)
        if is_to_blame:
            self._ceiling, self._ceiling_until = self._largest, self._uptime + _DISTRUST_FOR
        return is_to_blame

    def on_purged(self, has_owed_undos: bool) -> None:
        self._ceiling_until = -math.inf
        if has_owed_undos:
            self._failed_undos = 0

    @property
    def is_spent(self) -> bool:
        """Whether further steps are to wait for the next turn. Ask only in a rationed one."""
        return self._allowance <= 0 and self.urgency is Urgency.PROGRESS

    @property
    def allowance(self) -> int:
        """The bytes that are left for this turn's steps."""
        return max(self._allowance, 0) if self.is_rationed else sys.maxsize

    @property
    def holds_too_much(self) -> bool:
        return self._waiting_bytes >= MOST_WAITING_BYTES

    def take(self, cost: int, is_checked: bool = False, is_stopping: bool = False) -> bool:
        """Count a write towards this turn, if it fits. A small one does, unless `is_checked`."""
        if (is_checked or cost >= LARGE) and not self._fits(cost):
            if not (is_stopping and self._fits(cost, Urgency.STOPPING)):
                return False
            self.urgency = min(self.urgency, Urgency.STOPPING)
        self.spend(cost)
        if cost >= LARGE:
            self._largest, self._last_let_in = max(self._largest, cost), self._uptime
        return True

    def spend(self, cost: int) -> None:
        """Count a write towards this turn that cannot be left out."""
        self._tables.store.expect(cost)
        self._allowance -= cost

    def take_optional(self, cost: int) -> bool:
        """For a write that work can do without. Very many must not shut out the results."""
        store = self._tables.store
        if fits := self._tables.fits(cost + store.space.margin(Urgency.PURGING), Urgency.PROGRESS):
            store.expect(cost)
        return fits

    def _fits(self, cost: int, urgency: Urgency = Urgency.PROGRESS) -> bool:
        if cost >= self._ceiling and self._uptime < self._ceiling_until:
            return False
        if urgency is not Urgency.PROGRESS:
            return self._tables.fits(cost, urgency)
        # Whatever is weighed leaves some room for the small writes of the others.
        if cost < self._least_refused and self._tables.fits(cost + 2 * LARGE, urgency):
            return True
        self._least_refused = min(self._least_refused, cost)
        return False

    def take_step(
        self, number: int, record: Record, run_state: RunState, outputs: Sequence[object]
    ) -> bool:
        """Count the events of a step towards this turn, or else claim room for them."""
        size, cost, children = _weigh(record, run_state, outputs)
        if self.take(cost, is_stopping=run_state.stopping is not None):
            self.withdraw(number, STEP)
            return True
        what = f"its next step, which writes {size:,} bytes"
        if children:
            what += f" and starts {children:,} {'child' if children == 1 else 'children'}"
        self.claim(number, STEP, cost, what)
        return False

    def note_undoing(self, number: int, is_undoing: bool) -> None:
        if is_undoing:
            self._undoing.add(number)
            self._began_undoing.append(number)
        else:
            self._undoing.discard(number)

    def end_undoing(self, number: int, has_failed: bool) -> None:
        self._undoing.discard(number)
        self._failed_undos = self._failed_undos + 1 if has_failed else 0

    def roll_back(self) -> None:
        """Those that are undoing after all say so when they are loaded again."""
        self._undoing.difference_update(self._began_undoing)

    def may_begin_undos(self, number: int) -> bool:
        """If not, it has a claim. Were all to begin at once, none might have the room to end."""
        if self._has_room_for_undos(0):
            self.withdraw(number, STEP)
            return True
        self.claim(number, STEP, _UNDO_BYTES, None)
        self.claims[number][STEP].is_for_undos = True
        return False

    def admit_redrive(self, number: int) -> None:
        """Of undos. Raises `StoreFull` unless it and all that are under way have room to end."""
        if not self._has_room_for_undos(0, is_redrive=True):
            raise StoreFull(
                "the store has no room for more undos at once; redrive again once those under "
                "way have ended, and purge the instances that they have finished"
            )
        self.note_undoing(number, True)

    def _has_room_for_undos(self, others: int, is_redrive: bool = False) -> bool:
        store, count = self._tables.store, len(self._undoing) + others
        space = store.space
        if space.max_size is None and not space.obstacle:
            return True
        # Undos that fail free nothing. If they took all the room, none could be redriven.
        is_owed = not is_redrive and self._failed_undos >= _OUTAGE
        needed = (count + 1) * _UNDO_BYTES + is_owed * min(space.capacity // 8, _REDRIVE_BYTES)
        return not (count or is_owed) or store.free(Urgency.PROGRESS) + space.unallocated >= needed

    def claim(
        self, number: int, key: object, cost: int, what: str | None, report: Report | None = None
    ) -> None:
        old = self.withdraw(number, key)
        claim = _Claim(cost, what, old.since if old else self._uptime, report)
        self.claims.setdefault(number, {})[key] = claim
        self._waiting_bytes += len(report[2]) if report else 0
        self._last_claimed, self.due = self._uptime, min(self.due, self._uptime + LOOK_EVERY[0])

    def withdraw(self, number: int, key: object) -> _Claim | None:
        claim = self.claims.get(number, {}).pop(key, None)
        if claim is not None:
            self._waiting_bytes -= len(claim.report[2]) if claim.report else 0
            if not self.claims[number]:
                del self.claims[number]
        return claim

    def doubt(self, number: int) -> None:
        """The instance is stopping or has closed, and so may no longer want what it has claimed."""
        for claim in self.claims.get(number, {}).values():
            claim.is_in_doubt, claim.is_overdue, self.due = True, False, self._uptime

    def has_claim(self, number: int, key: object) -> bool:
        return key in self.claims.get(number, ())

    def reason_of(self, number: int) -> str | None:
        """Why an instance is to be blocked, if it is."""
        for claim in self.claims.get(number, {}).values():
            if claim.is_overdue:
                return (
                    f"{NO_ROOM}{claim.what}. That needs {claim.cost:,} free bytes. It carries on "
                    "by itself once you have purged instances, raised max_size or freed the disk"
                )
        return None

    def review(self) -> Review:
        """End the claims that fit, the smallest first, and note those that have waited too long."""
        reports, numbers, has_messages, total = list[Report](), list[int](), False, 0
        everyone = [(n, *each) for n, claims in self.claims.items() for each in claims.items()]
        undoing, may_undo = 0, True
        for number, key, claim in sorted(everyone, key=lambda each: each[2].cost):
            if claim.is_for_undos and not claim.is_in_doubt:
                if may_undo := may_undo and self._has_room_for_undos(undoing):
                    undoing += 1
                    self.withdraw(number, key)
                    numbers.append(number)
            # With a little to spare, or this turn's other writes would keep it out after all.
            elif claim.is_in_doubt or self._fits(total + claim.cost + LARGE):
                total += 0 if claim.is_in_doubt else claim.cost
                self.withdraw(number, key)
                reports += filter(None, [claim.report])
                has_messages |= key == MESSAGES
                numbers.append(number)
            elif claim.what and not claim.is_overdue and self._has_waited_enough(claim):
                claim.is_overdue = True
                numbers.append(number)
            elif claim.is_overdue:
                # A failed commit may have taken its block, or the redrive that made the claim.
                record = self._tables.record(number)
                if key == STEP and not (record and record.status.is_open):
                    self.withdraw(number, key)
                elif record and record.status is Status.RUNNING:
                    numbers.append(number)
        self._least_refused = math.inf
        if numbers:
            self._rationed_until = self._uptime + RATION_FOR
            self._ration()
        shortest, longest = LOOK_EVERY
        quiet_for = self._uptime - max(self._last_claimed, self._last_let_in)
        wait = min(max(quiet_for / 4, shortest), longest)
        self.due = self._uptime + wait if self.claims else math.inf
        return Review(reports, numbers, has_messages)

    def _has_waited_enough(self, claim: _Claim) -> bool:
        """While large writes get in one after another, its own turn may yet come."""
        since = min(max(claim.since, self._last_let_in), claim.since + 10 * PATIENCE)
        return self._uptime >= since + PATIENCE or claim.cost > self._tables.store.space.limit


def cost_of_instance(arguments: int) -> int:
    """The room for a new instance whose arguments have so many bytes."""
    return cost_of(arguments, _INSTANCE_ROWS) + CHILD_BYTES


def is_stored_ahead(command: events.ActivityScheduled) -> bool:
    """A call that is abandoned must be stored, and a terminate cannot wait for the room."""
    return command.options.on_parent_close == "abandon" and len(command.arguments) >= PART_BYTES


def _weigh(record: Record, run_state: RunState, outputs: Sequence[object]) -> tuple[int, int, int]:
    """The size of some commands, their cost with all that they set off, and their children."""
    size, copies, rows, children, promised = len(_encode(outputs)), 0, 1, 0, 0
    for output in outputs:
        if isinstance(output, events.ChildScheduled):
            copies, rows, children = copies + len(_encode(output)), rows + 1, children + 1
            promised += CHILD_BYTES + len(output.arguments)
        elif isinstance(output, events.SignalSent | events.ActorsCalled | events.WorkflowTold):
            copies, rows = copies + len(_encode(output)), rows + 1
        elif isinstance(output, events.ActivityScheduled):
            if output.options.queue_timeout is not None or is_stored_ahead(output):
                copies, rows = copies + len(output.arguments), rows + 1
        elif isinstance(output, events.Published):
            rows += 1
        elif isinstance(output, events.Closed):
            is_continued, rows = output.ending == "continued", rows + 6
            if is_continued or record.parent is not None or record.method is not None:
                copies += len(_encode(output))
            is_failed = output.failure is not None or run_state.stopping == "timeout"
            if is_continued or is_failed:  # these may move to the backlog
                copies += sum(len(signal.value) for signal in run_state.unread.values())
            if is_failed and run_state.created.options.retry is not None:
                copies += len(run_state.arguments) * (1 + (record.run == 1))
            elif is_continued and record.run == 1:  # the instance keeps its first arguments
                copies += len(run_state.arguments)
    return size, cost_of(size + copies, rows) + promised, children
