"""The messages that one actor keeps: those that wait for their turn or their time, or have failed.

The inbox has two *lanes*. While a run holds the actor's lock, its messages go in the held lane, and
all others wait in the open one. Each operation keeps the accounts in the actor's record.

An engine may be halfway through a change when it meets damage. So it gives an `on_damage` that does
not raise, and the operation then does what it can without the damaged row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Headers
from durable_actors.model.failures.failure import Failure
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.records import ActorRecord
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.store.store import Store
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View, covariant=True)

#: The first byte of a key. The held lane sorts first, as its messages go first.
_HELD, _OPEN, _RUNNING = b"\0", b"\1", b"\2"
#: A position may be negative, since messages can be put back in front.
_ZERO = 2**63

_encode = msgspec.msgpack.Encoder().encode


class ActorMessage(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    method: str
    arguments: bytes
    #: The ids and keys of all that it sets off follow from this. It is made at the first need.
    seed: bytes = b""
    #: Somebody waits for its outcome, so a failure is theirs to deal with.
    is_ask: bool = False
    #: The call that sent it, if a run did.
    sender: CallRef | None = None
    key: str | None = None
    #: The key is the user's. Any other only lets a client wait for the outcome.
    is_kept: bool = False
    headers: Headers = None
    #: If it is an alarm: its name, and the number of its timer.
    alarm: tuple[str, int] | None = None
    #: The class and id that an alarm is for, if that is another actor.
    target: tuple[str, str] | None = None
    #: Its async method has failed before, and is to go on from there.
    is_again: bool = False
    is_undo: bool = False
    #: If it was put off while a downtime had yet to be counted: when, and for how long.
    timing: tuple[float, float] | None = None


class FailedMessage(msgspec.Struct, array_like=True):
    message: ActorMessage
    failure: Failure
    wall: float
    #: The instance that has its history, if its method is async.
    instance_id: str | None


def _reraise(damage: StoreDamaged) -> None:
    raise damage


class Inbox(Generic[V]):
    __slots__ = ("_number", "_on_damage", "_pipeline", "_record", "_store")

    def __init__(
        self,
        tables: Tables[V],
        record: ActorRecord,
        on_damage: Callable[[StoreDamaged], None] = _reraise,
    ) -> None:
        self._store, self._pipeline, self._record = tables.store, tables.pipeline, record
        self._number, self._on_damage = record.number.to_bytes(8), on_damage

    def _read(self, kind: type[T], data: bytes | None) -> T:
        if data is None:
            raise StoreDamaged("a message of an actor is missing from the store")
        row: T = self._pipeline.reader(kind)(data)
        return row

    def _scan(self, table: bytes, kind: type[T], start: bytes | None) -> Iterator[tuple[bytes, T]]:
        rows = self._store.scan(table + self._number, start)
        return ((key, self._read(kind, data)) for key, data in rows)

    def _at(self, lane: bytes, position: int) -> ActorMessage | None:
        """None if it is damaged."""
        key = lane + (_ZERO + position).to_bytes(8)
        try:
            return self._read(ActorMessage, self._store.get(keys.INBOX + self._number, key))
        except StoreDamaged as damage:
            self._on_damage(damage)
            return None

    def _timer_of(self, alarm: str) -> bytes | None:
        """It is empty if it is damaged."""
        try:
            return self._store.get(keys.ALARMS + self._number, alarm.encode())
        except StoreDamaged as damage:
            self._on_damage(damage)
            return b""

    def positions(self) -> tuple[list[int], list[int], bool]:
        """What is really stored: in the held lane, in the open one, and as the running message."""
        lanes: dict[bytes, list[int]] = {_HELD: [], _OPEN: [], _RUNNING: []}
        for key, _ in self._store.scan(keys.INBOX + self._number):
            lanes[key[:1]].append(int.from_bytes(key[1:]) - _ZERO)
        return lanes[_HELD], lanes[_OPEN], bool(lanes[_RUNNING])

    def first(self) -> ActorMessage | None:
        """The next that the actor may take, if it is not running a method."""
        record = self._record
        if record.holder is not None:
            is_empty, place = record.held_head == record.held_tail, (_HELD, record.held_head)
        else:
            is_empty, place = record.head == record.tail, (_OPEN, record.head)
        return None if is_empty else self._at(*place)

    def waiting(self, start: bytes | None = None) -> Iterator[tuple[bytes, ActorMessage]]:
        record = self._record
        if record.held_head == record.held_tail:  # so as not to pass every deleted row
            start = max(start or b"", _OPEN + (_ZERO + record.head).to_bytes(8))
        rows = self._scan(keys.INBOX, ActorMessage, start)
        return (row for row in rows if not row[0].startswith(_RUNNING))

    def running(self) -> ActorMessage:
        """If it is damaged, a blank one stands for it."""
        return self._at(_RUNNING, 0) or ActorMessage("", b"\x92\x90\x80")

    def timers(self, start: bytes | None = None) -> Iterator[tuple[bytes, ActorMessage]]:
        """Alarms and delayed messages. A key is an `ALARM_KEY` of the time and the number."""
        earliest = keys.ALARM_KEY.pack(self._record.next_timer or 0.0, 0)
        return self._scan(keys.TIMERS, ActorMessage, max(start or b"", earliest))

    def alarms(self) -> Iterator[tuple[str, float]]:
        try:
            for name, timer in self._store.scan(keys.ALARMS + self._number):
                yield name.decode(), keys.ALARM_KEY.unpack(timer)[0]
        except StoreDamaged as damage:
            self._on_damage(damage)

    def is_set(self, alarm: tuple[str, int]) -> bool:
        """Whether an alarm that has fallen due has been neither replaced nor cleared."""
        timer = self._timer_of(alarm[0])
        return keys.ALARM_KEY.unpack(timer)[1] == alarm[1] if timer else False

    def failed(self, first: int = 0) -> Iterator[tuple[int, FailedMessage]]:
        rows = self._scan(keys.FAILED, FailedMessage, first.to_bytes(8))
        return ((int.from_bytes(key), failed) for key, failed in rows)

    # The rest needs a store that can be written.

    def _put(self: Inbox[Store], table: bytes, key: bytes, row: Any) -> None:
        data = None if row is None else _encode(self._pipeline.write(row, self._record.number))
        self._store.put(table + self._number, key, data)

    def _place(
        self: Inbox[Store], lane: bytes, position: int, message: ActorMessage | None
    ) -> None:
        self._put(keys.INBOX, lane + (_ZERO + position).to_bytes(8), message)

    def is_from_holder(self, sender: CallRef | None) -> bool:
        holder = self._record.holder
        if holder is None or sender is None:
            return False
        return holder.number == sender.number and holder.run == sender.run

    def append(self: Inbox[Store], message: ActorMessage) -> None:
        record = self._record
        record.queued += 1
        if self.is_from_holder(message.sender):
            self._place(_HELD, record.held_tail, message)
            record.held_tail += 1
        else:
            self._place(_OPEN, record.tail, message)
            record.tail += 1

    def put_back(self: Inbox[Store], message: ActorMessage) -> None:
        record = self._record
        record.queued += 1
        if self.is_from_holder(message.sender):
            record.held_head -= 1
            self._place(_HELD, record.held_head, message)
        else:
            record.head -= 1
            self._place(_OPEN, record.head, message)

    def remove_first(self: Inbox[Store]) -> None:
        record = self._record
        record.queued -= 1
        if record.holder is not None:
            self._place(_HELD, record.held_head, None)
            record.held_head += 1
        else:
            self._place(_OPEN, record.head, None)
            record.head += 1

    def withdraw(self: Inbox[Store], sender: CallRef) -> None:
        """Take a call's message out. Those behind it close the gap, and they are mostly few."""
        record, is_held = self._record, self.is_from_holder(sender)
        lane = _HELD if is_held else _OPEN
        head, tail = (record.held_head, record.held_tail) if is_held else (record.head, record.tail)
        for found in reversed(range(head, tail)):
            if (message := self._at(lane, found)) and message.sender == sender and message.is_ask:
                break
        else:
            return self._on_damage(StoreDamaged("a message of an actor is missing from the store"))
        for position in range(found + 1, tail):
            self._place(lane, position - 1, self._at(lane, position))
        self._place(lane, tail - 1, None)
        record.queued -= 1
        record.held_tail, record.tail = record.held_tail - is_held, record.tail - (not is_held)

    def unlock(self: Inbox[Store]) -> None:
        """What the holder has sent still goes before the others, and before any lock or atomic."""
        record = self._record
        if record.held_head < record.held_tail:
            record.front = record.head
        for position in reversed(range(record.held_head, record.held_tail)):
            record.head -= 1
            self._place(_OPEN, record.head, self._at(_HELD, position))
            self._place(_HELD, position, None)
        record.holder, record.held_head, record.held_tail = None, 0, 0

    def close_gaps(self: Inbox[Store]) -> None:
        """Make the lanes fit the messages that a salvage has kept."""
        record, (held, others, _) = self._record, self.positions()
        record.held_head, record.held_tail = self._close_gaps(_HELD, held, record.held_tail)
        record.head, record.tail = self._close_gaps(_OPEN, others, record.tail)
        record.queued = len(held) + len(others)

    def _close_gaps(
        self: Inbox[Store], lane: bytes, positions: list[int], tail: int
    ) -> tuple[int, int]:
        """They move towards the tail, since claims know the messages before them by that."""
        head = tail = max(tail, positions[-1] + 1) if positions else tail
        for position in reversed(positions):
            if position != (head := head - 1):
                self._place(lane, head, self._at(lane, position))
                self._place(lane, position, None)
        return head, tail

    def set_running(self: Inbox[Store], number: int | None, message: ActorMessage | None) -> None:
        self._record.running = number
        self._place(_RUNNING, 0, message)

    def _add_timer(self: Inbox[Store], due: float, message: ActorMessage) -> bytes:
        record = self._record
        record.serial += 1
        record.next_timer = due if record.next_timer is None else min(due, record.next_timer)
        self._put(keys.TIMERS, key := keys.ALARM_KEY.pack(due, record.serial), message)
        return key

    def delay(self: Inbox[Store], message: ActorMessage, due: float) -> None:
        self._record.delayed += 1
        self._add_timer(due, message)

    def set_alarm(self: Inbox[Store], name: str, message: ActorMessage, due: float) -> None:
        self.clear_alarm(name)
        self._record.alarms += 1
        message.alarm = name, self._record.serial + 1
        self._store.put(keys.ALARMS + self._number, name.encode(), self._add_timer(due, message))

    def clear_alarm(self: Inbox[Store], name: str) -> None:
        table, record = keys.ALARMS + self._number, self._record
        if record.alarms and (timer := self._timer_of(name)) is not None:
            self._store.put(table, name.encode(), None)
            if timer:  # or else it stays, and is dropped when it falls due
                self._put(keys.TIMERS, timer, None)
            record.alarms -= 1
            if not (record.alarms or record.delayed):
                record.next_timer = None

    def restore_alarm(self: Inbox[Store], alarm: tuple[str, int], due: float) -> None:
        """Its message could not be handled after all, so it can be cleared or replaced again."""
        self._record.alarms += 1
        timer = keys.ALARM_KEY.pack(due, alarm[1])
        self._store.put(keys.ALARMS + self._number, alarm[0].encode(), timer)

    def take_due(self: Inbox[Store], now: float, most: int, size: int) -> list[ActorMessage]:
        """An alarm keeps its name until its message is handled, so it can still be cleared.

        It stops at `most` messages, or once their arguments exceed `size`.
        """
        record, due = self._record, list[tuple[bytes, ActorMessage]]()
        try:
            for key, message in islice(self.timers(), most + 1):
                if (time := keys.ALARM_KEY.unpack(key)[0]) > now or len(due) == most or size < 0:
                    record.next_timer = time
                    break
                due.append((key, message))
                size -= len(message.arguments)
            else:
                record.next_timer = None
        except StoreDamaged as damage:
            self._on_damage(damage)
        for key, message in due:
            self._put(keys.TIMERS, key, None)
            record.delayed -= message.alarm is None
        return [message for _, message in due]

    def add_failed(self: Inbox[Store], failed: FailedMessage) -> None:
        self._record.serial += 1
        self._record.failed += 1
        self._put(keys.FAILED, self._record.serial.to_bytes(8), failed)

    def remove_failed(self: Inbox[Store], number: int) -> None:
        self._record.failed -= 1
        self._put(keys.FAILED, number.to_bytes(8), None)
