"""Typed writes. They become durable with the store's next commit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Set
from functools import partial
from typing import TypeVar

import msgspec

from durable_actors.model.events import Entry
from durable_actors.model.info import Status
from durable_actors.model.requests import HandlerResult
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables import keys, repeats
from durable_actors.runtime.tables.messages import Message
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Meta, Origin, PendingActivity, Record, Schedule, Term
from durable_actors.store.store import Store

T = TypeVar("T")

#: About what a cancel or a terminate adds to an instance, in pages that are half full.
_STOPPING_BYTES = 400

_encode = msgspec.msgpack.Encoder().encode


class WritableTables(Tables[Store]):
    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._recounts: dict[str, int] = defaultdict(int)
        self._bases = repeats.Bases()

    def _stored(self, item: T, number: int, run: int = 0) -> T:
        """The form in which a run, or an instance as a whole, stores `item`."""
        return item

    def _let_go(self, number: int, run: int | None = None) -> None:
        """What was `_stored` for a run, or for any, is gone."""

    def put_codec_name(self, name: str) -> None:
        self.store.put(keys.META, b"codec", name.encode())

    def admit(self, size: int) -> None:
        """Raise `StoreFull` unless new work fits, and leaves room to stop every open instance."""
        is_bounded = self.store.space.max_size is not None
        still_open = (
            sum(self.count(status) for status in Status if status.is_open) if is_bounded else 0
        )
        self.store.admit(size, spare=still_open * _STOPPING_BYTES)

    def put_meta(self, meta: Meta) -> None:
        """The last write of each commit."""
        for status, change in self._recounts.items():
            if change:
                self.store.put(
                    keys.COUNTS, status.encode(), (self.count(status) + change).to_bytes(8)
                )
        self._recounts.clear()
        self.store.put(keys.META, b"", _encode(meta))

    def put_recovery_state(self, memo: bytes) -> None:
        self.store.put(keys.META, b"memo", memo)

    def put_cursor(self, chore: str, cursor: bytes) -> None:
        self.store.put(keys.META, b"cursor " + chore.encode(), cursor)

    def put_damage(self, problems: list[str]) -> None:
        self.store.put(keys.META, b"damage", _encode(problems) if problems else None)

    def put_receipt(self, now: Now, request_id: bytes, answer: bytes) -> None:
        generation = keys.generation_of(now)
        stored = self.store.get(keys.META, b"receipts")
        latest = generation if stored is None else int.from_bytes(stored)
        if stored is None or latest != generation:
            self.store.put(keys.META, b"receipts", generation.to_bytes(8))
            for old in range(latest - 1, min(latest + 1, generation - 1)):
                self.store.drop(keys.receipts_of(old))
        self.store.put(keys.receipts_of(generation), request_id, answer)

    def put_id(self, instance_id: str, number: int) -> None:
        self.store.put(keys.IDS, instance_id.encode(), number.to_bytes(8))

    def put_record(self, number: int, record: Record) -> None:
        self.store.put(keys.RECORDS, number.to_bytes(8), _encode(self._stored(record, number)))

    def put_origin(self, number: int, origin: Origin) -> None:
        self.store.put(keys.ORIGINS, number.to_bytes(8), _encode(self._stored(origin, number)))

    def append(self, number: int, run: int, index: int, entry: Entry) -> None:
        name = keys.HISTORY_NAME.pack(keys.HISTORY, number, run)
        # Encoding is the quickest test for large values, unless the run is known to have some.
        data, stored = b"" if name in self._bases.runs else _encode(entry), entry
        if not data or len(data) >= repeats.LARGE or data.find(repeats.PREFIX) >= 0:
            fetch, seal = (
                partial(self._stored_entry, name),
                partial(self._stored, number=number, run=run),
            )
            source = repeats.StoredHistory(fetch, self._read.value, seal)
            stored = self._bases.condensed(name, index, entry, source)
        if (stored := self._stored(stored, number, run)) is not entry or not data:
            data = _encode(stored)
        self.store.append(name, index, data)

    def drop_history(self, number: int, run: int) -> None:
        self._let_go(number, run)
        self.store.drop(name := keys.HISTORY_NAME.pack(keys.HISTORY, number, run))
        self._bases.forget(name)

    def put_pending_activity(self, number: int, pending: PendingActivity) -> None:
        pending.is_stored = True
        key = keys.PENDING_KEY.pack(pending.run, pending.command.call)
        self.store.put(
            keys.PENDING + number.to_bytes(8), key, _encode(self._stored(pending, number))
        )

    def delete_pending_activity(self, number: int, pending: PendingActivity) -> None:
        self.store.put(
            keys.PENDING + number.to_bytes(8),
            keys.PENDING_KEY.pack(pending.run, pending.command.call),
            None,
        )

    def put_key(self, number: int, key: str) -> None:
        self.store.put(keys.KEYS + number.to_bytes(8), key.encode(), b"")

    def bequeath_keys(self, number: int, record: Record) -> int | None:
        """Take an instance's signal keys from it, and return the `legacy` of its replacement."""
        legacy, record.legacy = record.legacy, None
        for key, _ in list(self.store.scan(keys.KEYS + number.to_bytes(8))):
            legacy = legacy or number
            self.store.put(keys.LEGACY + legacy.to_bytes(8), key, b"")
        return legacy

    def put_handler_result(
        self, number: int, key: str, is_kept: bool, now: Now, handler_result: HandlerResult
    ) -> None:
        if is_kept:
            self.store.put(
                keys.UPDATES + number.to_bytes(8),
                key.encode(),
                _encode(self._stored(handler_result, number)),
            )
        else:
            data = _encode(self._stored(handler_result, number))
            self.put_receipt(now, keys.update_id(number, key), data)

    def put_progress(self, number: int, value: bytes) -> None:
        self.store.put(keys.PROGRESS, number.to_bytes(8), self._stored(value, number))

    def publish(self, number: int, name: str, value: bytes) -> None:
        table, prefix = keys.STREAMS + number.to_bytes(8), keys.digest(name)
        length = int.from_bytes(self.store.get(table, prefix) or b"")
        self.store.put(table, prefix + length.to_bytes(8), self._stored(value, number))
        self.store.put(table, prefix, (length + 1).to_bytes(8))

    def reindex(self, number: int, old: Set[Term], new: Set[Term]) -> None:
        key = number.to_bytes(8)
        for term in old ^ new:
            self.store.put(keys.index_of(term), key, b"" if term in new else None)
            if term[0] == "status":
                self._recounts[term[1]] += 1 if term in new else -1

    def note_created(self, first: int, last: int, wall: float) -> None:
        for block in range(first // keys.BLOCK, last // keys.BLOCK + 1):
            known = self.store.get(keys.BLOCKS, block.to_bytes(8))
            times = [wall, *(keys.SPAN.unpack(known) if known else ())]
            self.store.put(keys.BLOCKS, block.to_bytes(8), keys.SPAN.pack(min(times), max(times)))

    def put_schedule(self, schedule: Schedule) -> None:
        self.store.put(keys.SCHEDULE_IDS, schedule.id.encode(), schedule.number.to_bytes(8))
        self._let_go(schedule.number)
        data = _encode(self._stored(schedule, schedule.number))
        self.store.put(keys.SCHEDULES, schedule.number.to_bytes(8), data)

    def delete_schedule(self, schedule: Schedule) -> None:
        self.store.put(keys.SCHEDULE_IDS, schedule.id.encode(), None)
        self.store.put(keys.SCHEDULES, schedule.number.to_bytes(8), None)
        self._let_go(schedule.number)
        self.move_alarm(keys.WALL, schedule.number, schedule.due, None)

    def move_done(self, number: int, old: float | None, new: float | None) -> None:
        # One that was set aside has no row to remove.
        if old is not None and self.store.get(keys.DONE, keys.ALARM_KEY.pack(old, number)) is None:
            old = None
        self.move_alarm(keys.DONE, number, old, new)
        count = self.done_count() + (new is not None) - (old is not None)
        self.store.put(keys.DONE, b"", count.to_bytes(8))

    def set_aside(self, parent: int, number: int, done_at: float) -> None:
        self.move_done(number, done_at, None)
        self.store.put(
            keys.SET_ASIDE + parent.to_bytes(8), keys.ALARM_KEY.pack(done_at, number), b""
        )

    def requeue_children(self, parent: int) -> None:
        table = keys.SET_ASIDE + parent.to_bytes(8)
        if children := list(self.alarms(table)):
            self.store.drop(table)
        for done_at, number in children:
            if (record := self.record(number)) is not None and record.done_at == done_at:
                self.move_done(number, None, done_at)

    def drop_pending_activities(self, number: int) -> None:
        self.store.drop(keys.PENDING + number.to_bytes(8))

    def drop_rows_of(self, number: int, runs: range | None = None) -> None:
        """Delete what is an instance's own. Without `runs`, the journal must be folded."""
        key = number.to_bytes(8)
        self._let_go(number)
        for table in keys.OWNED_ROWS:
            self.store.put(table, key, None)
        for table in keys.OWNED_TABLES:
            self.store.drop(table + key)
        if runs is None:
            self.store.drop(keys.HISTORY + key)
        for run in runs or ():
            self.drop_history(number, run)

    def set_busy(self, number: int, busy: bool) -> None:
        self.store.put(keys.BUSY, number.to_bytes(8), b"" if busy else None)

    def move_alarm(self, clock: bytes, number: int, old: float | None, new: float | None) -> None:
        if old is not None:
            self.store.put(clock, keys.ALARM_KEY.pack(old, number), None)
        if new is not None:
            self.store.put(clock, keys.ALARM_KEY.pack(new, number), b"")

    def put_message(self, position: int, message: Message | None) -> None:
        self._let_go(0, position)  # no instance has the number 0
        data = None if message is None else _encode(self._stored(message, 0, position))
        self.store.put(keys.OUTBOX, position.to_bytes(8), data)

    def delete_instance(self, number: int, record: Record) -> None:
        self.drop_rows_of(number, range(record.oldest_run, record.run + 1))
        self.store.put(keys.IDS, record.id.encode(), None)
        if record.legacy is not None:
            self.store.drop(keys.LEGACY + record.legacy.to_bytes(8))
        self.set_busy(number, False)
        self.move_alarm(keys.ELAPSED, number, record.due, None)
        self.move_alarm(keys.WALL, number, record.due_wall, None)
        self.move_done(number, record.done_at, None)
