"""Typed writes. They become durable with the store's next commit."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

import msgspec
from msgspec.structs import replace

from durable_actors.model.events import Entry
from durable_actors.model.info import Status
from durable_actors.model.limits import Urgency
from durable_actors.model.requests import HandlerResult
from durable_actors.runtime.clock import Credit, Now
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.runtime.tables import backlog, keys, repeats, usage
from durable_actors.runtime.tables.messages import Message, StopChildren
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import (
    KeptResult,
    Meta,
    Origin,
    PendingActivity,
    Record,
    Schedule,
)
from durable_actors.store.space import Reserve
from durable_actors.store.store import Store

#: What a cancel or a terminate adds to an instance, and the most that the pages take which that
#: splits.
_STOPPING_BYTES, _SPLIT_BYTES = 150, 2_400
#: About how much more a child takes than the message that starts it, with its part of the reserve.
CHILD_BYTES = 1_200
#: A value of a pending activity or a schedule that has this size gets a row of its own.
PART_BYTES = 4_096
#: The children that go back to retention's queue in the commit that closes or purges their parent.
_REQUEUED_AT_ONCE = 20

_OPEN = frozenset(str(status) for status in Status if status.is_open)
#: These are counted beside the statuses.
_STOPPING = "stopping"

_NO_ARGUMENTS = b"\x90"
_NO_RECORD = Record("", "", "", 0.0)

_encode = msgspec.msgpack.Encoder().encode


def _holder_of(pending: PendingActivity) -> int:
    """A stored call may outlast its run's history, so it holds its blobs as a run of its own."""
    return 1 << 63 | pending.run % 2**31 << 32 | pending.command.call


class WritableTables(Tables[Store]):
    def __init__(self, store: Store, pipeline: Pipeline | None = None) -> None:
        super().__init__(store, pipeline)
        self._recounts: dict[str, int] = defaultdict(int)
        self._bases = repeats.Bases()
        store.accounts.explain = partial(usage.explain, self)
        #: How many keys and stream items have been written since it was opened.
        self.expiring_rows = 0
        #: Instances that this turn has queued with old rows, before their records are written.
        self.requeued: set[int] = set()
        #: How many instances have each status, if that has been read.
        self._counts: dict[str, int] | None = None
        self._promised = 0
        #: How many instances have joined retention's queue since it last looked.
        self.newly_done = 0
        #: No key of that queue is lower. A scan from its beginning would pass every deleted row.
        self._done_from = bytes(1)
        #: The blocks of numbers that this commit has deleted an instance from.
        self._thinned: set[int] = set()

    def _put(self, table: bytes, key: bytes, row: object, number: int, run: int = 0) -> None:
        self.store.put(table, key, _encode(self.pipeline.write(row, number, run)))

    def take_newly_done(self) -> int:
        count, self.newly_done = self.newly_done, 0
        return count

    def put_codec_name(self, name: str) -> None:
        self.store.put(keys.META, b"codec", name.encode())

    def admit(self, size: int, spare: Callable[[], int] = int) -> None:
        """Raise `StoreFull` unless new work fits, and leaves room to stop every open instance."""
        self._counted()
        self.store.admit(size, spare)

    def fits(self, cost: int, urgency: Urgency) -> bool:
        self._counted()
        return self.store.fits(cost, urgency)

    def promise(self, size: int) -> None:
        """Have the next commit fail unless it leaves room for this, which a later one writes."""
        self._promised += size

    def end_commit(self) -> None:
        if self._promised:
            self._promised = 0
            self._keep_reserve(self._counted())

    def _counted(self) -> dict[str, int]:
        if self._counts is None:
            self._counts = {str(each): self.count(each) for each in (*Status, _STOPPING)}
            self._keep_reserve(self._counts)
        return self._counts

    def _keep_reserve(self, counts: dict[str, int]) -> None:
        # One that is stopping gives up most of its share, or its undos could never be recorded.
        still_open = sum(map(counts.__getitem__, _OPEN)) - counts[_STOPPING] * 3 // 4
        self.store.accounts.reserve = Reserve(
            still_open * _STOPPING_BYTES + self._promised,
            still_open / ((sum(counts.values()) - counts[_STOPPING]) or 1),
            still_open * _SPLIT_BYTES,
        )

    def roll_back(self) -> None:
        """Forget what was worked out from writes that the store has not taken."""
        self._counts, self._promised, self._done_from = None, 0, bytes(1)
        self._recounts.clear()
        self._counted()

    def put_meta(self, meta: Meta) -> None:
        """The last write of each commit. Raises `CodecFailed` if an earlier one has failed."""
        counts = self._counted()  # so that even the first commit leaves the reserve
        if self._recounts or self._promised:
            for status, change in self._recounts.items():
                if change:
                    counts[status] += change
                    self.store.put(keys.COUNTS, status.encode(), counts[status].to_bytes(8))
            self._recounts.clear()
            self._keep_reserve(counts)
        while self._thinned:
            self._drop_block_if_empty(self._thinned.pop())
        self.store.put(keys.META, b"", _encode(meta))
        self.pipeline.end_writes()

    def put_credits(self, credits: Sequence[Credit]) -> None:
        self.store.put(keys.META, b"credits", _encode(credits))

    def put_recovery_state(self, state: bytes) -> None:
        self.store.put(keys.META, b"memo", state)

    def put_cursor(self, chore: str, cursor: bytes) -> None:
        self.store.put(keys.META, b"cursor " + chore.encode(), cursor)

    def put_damage(self, problems: list[str]) -> None:
        self.store.put(keys.META, b"damage", _encode(problems) if problems else None)

    def put_receipt(self, now: Now, request_id: bytes, answer: bytes) -> None:
        generation = keys.generation_of(now)
        if self.store.get(keys.META, b"receipts") != generation.to_bytes(8):
            self.drop_old_receipts(now)
            self.store.put(keys.META, b"receipts", generation.to_bytes(8))
        self.store.put(keys.receipts_of(generation), request_id, answer)

    def drop_old_receipts(self, now: Now) -> None:
        for table in self.old_receipts(now):
            self.store.drop(table)

    def put_id(self, instance_id: str, number: int) -> None:
        self.store.put(keys.IDS, instance_id.encode(), number.to_bytes(8))

    def put_record(self, number: int, old: Record | None, new: Record) -> None:
        """`old` is the record that is stored, from which all the indexes were made."""
        self._put(keys.RECORDS, number.to_bytes(8), new, number)
        self._index(number, old or _NO_RECORD, new)

    def _index(self, number: int, old: Record, new: Record) -> None:
        key = number.to_bytes(8)
        if old.busy != new.busy:
            self.store.put(keys.BUSY, key, b"" if new.busy else None)
        if old.is_stopping != new.is_stopping:
            self._recounts[_STOPPING] += new.is_stopping - old.is_stopping
        if old.due != new.due:
            self.move_alarm(keys.ELAPSED, number, old.due, new.due)
        if old.due_wall != new.due_wall:
            self.move_alarm(keys.WALL, number, old.due_wall, new.due_wall)
        if old.done_at != new.done_at:
            was_queued = self._move_done(number, old.done_at, new.done_at)
            if old.done_at is not None and old.parent is not None and not was_queued:
                aside = keys.SET_ASIDE + old.parent.number.to_bytes(8)
                self.move_alarm(aside, number, old.done_at, None)
        if new is _NO_RECORD:
            self._thinned.add(number // keys.BLOCK)
        terms = new.terms()
        for term in old.terms() ^ terms:
            self.store.put(keys.index_of(term), key, b"" if term in terms else None)
            if term[0] == "status":
                self._recounts[term[1]] += 1 if term in terms else -1

    def put_origin(self, number: int, origin: Origin) -> None:
        self._put(keys.ORIGINS, number.to_bytes(8), origin, number)

    def append(self, number: int, run: int, index: int, entry: Entry) -> None:
        name = keys.HISTORY_NAME.pack(keys.HISTORY, number, run)
        # Encoding is the quickest test for large values, unless the run is known to have some.
        data = b"" if name in self._bases.runs else _encode(entry)
        if not 0 < len(data) < repeats.LARGE or data.find(repeats.PREFIX) >= 0:
            past = self.stored_history(number, run)
            if (condensed := self._bases.condensed(name, index, entry, past)) is not entry:
                entry, data = condensed, b""
        if not data or self.pipeline.codec is not None:
            data = _encode(self.pipeline.write(entry, number, run))
        self.store.append(name, index, data)

    def stored_history(self, number: int, run: int) -> repeats.StoredHistory:
        past = self._past(keys.HISTORY_NAME.pack(keys.HISTORY, number, run))
        return past._replace(encode=partial(self.pipeline.write, number=number, run=run))

    def drop_history(self, number: int, run: int) -> None:
        self.pipeline.let_go(number, run)
        self.store.drop(name := keys.HISTORY_NAME.pack(keys.HISTORY, number, run))
        self._bases.forget(name)

    def put_pending_activity(self, number: int, pending: PendingActivity) -> None:
        """Its large values are written only when they change, and not with every attempt."""
        table = keys.PENDING + number.to_bytes(8)
        key = keys.PENDING_KEY.pack(pending.run, pending.command.call)
        if pending.is_cancelling and len(pending.command.arguments) >= PART_BYTES:
            # It never runs again, and a cancel must not need room for them.
            pending.command = replace(pending.command, arguments=_NO_ARGUMENTS)
            self.store.put(table, key + keys.ARGUMENTS, None)
        row, holder = pending, _holder_of(pending)
        for part, value in _parts(pending):
            stored = self.store.get(table, key + part) if pending.is_stored else None
            if len(value) >= PART_BYTES:
                if stored is None or self.pipeline.read(stored) != value:
                    self.store.put(table, key + part, self.pipeline.write(value, number, holder))
                row = _without(row, part)
            elif stored is not None:
                self.store.put(table, key + part, None)
        pending.is_stored = row.is_stored = True
        self._put(table, key, row, number, holder)

    def delete_pending_activity(self, number: int, pending: PendingActivity) -> None:
        key = keys.PENDING_KEY.pack(pending.run, pending.command.call)
        for part in (b"", *(part for part, _ in _parts(pending))):
            self.store.put(keys.PENDING + number.to_bytes(8), key + part, None)
        self.pipeline.let_go(number, _holder_of(pending))

    def put_upgraded(self, uptime: float) -> None:
        self.store.put(keys.META, b"upgraded", keys.stamp(uptime))

    def note_expiring(self, kind: bytes, number: int, uptime: float) -> None:
        """An instance has got a key or a stream item, which retention may delete one day."""
        self.expiring_rows += 1
        if self.store.get(kind + number.to_bytes(8), b"") is None:
            self.move_expiring(kind, number, uptime)

    def move_expiring(self, kind: bytes, number: int, uptime: float | None) -> None:
        table = kind + number.to_bytes(8)
        old = self.store.get(table, b"")
        if old is not None or uptime is not None:
            self.move_alarm(
                keys.EXPIRING + kind, number, keys.uptime_in(old) if old else None, uptime
            )
            self.store.put(table, b"", None if uptime is None else keys.stamp(uptime))

    def requeue_expiring(self, number: int) -> None:
        """An instance is open again. While it was closed, retention passed over what it has."""
        key = number.to_bytes(8)
        for kind, *others in ((keys.KEYS, keys.UPDATES), (keys.STREAMS,)):
            if any(any(self.store.scan(table + key)) for table in (kind, *others)):
                self.expiring_rows += 1
                self.move_expiring(kind, number, 0.0)
                self.requeued.add(number)

    def put_key(self, number: int, key: str, now: Now) -> None:
        self.store.put(keys.KEYS + number.to_bytes(8), key.encode(), keys.stamp(now.uptime))
        self.note_expiring(keys.KEYS, number, now.uptime)

    def bequeath_keys(self, number: int, legacy: int | None) -> tuple[int | None, float | None]:
        """Add an instance's signal keys to those that it inherited.

        Returns the new `legacy`, and the uptime from which retention is to count for it.
        """
        uptimes = []
        for key, stamp in list(self.store.scan(keys.KEYS + number.to_bytes(8))):
            if key:
                legacy = legacy or number
                self.store.put(keys.LEGACY + legacy.to_bytes(8), key, stamp)
            uptimes.append(keys.uptime_in(stamp) if stamp else 0.0)  # format 1 has no stamps
        return legacy, min(uptimes, default=None)

    def put_handler_result(
        self, number: int, key: str, is_kept: bool, now: Now, result: HandlerResult
    ) -> None:
        if is_kept:
            kept = KeptResult(result.value, result.failure, result.ending, now.uptime)
            self._put(keys.UPDATES + number.to_bytes(8), key.encode(), kept, number)
            self.note_expiring(keys.KEYS, number, now.uptime)
        else:
            data = _encode(self.pipeline.write(result, number))
            self.put_receipt(now, keys.update_id(number, key), data)

    def put_progress(self, number: int, value: bytes) -> None:
        self.store.put(keys.PROGRESS, number.to_bytes(8), self.pipeline.write(value, number))

    def note_created(self, first: int, last: int, wall: float) -> None:
        for block in range(first // keys.BLOCK, last // keys.BLOCK + 1):
            known = self.store.get(keys.BLOCKS, block.to_bytes(8))
            times = [wall, *(keys.SPAN.unpack(known) if known else ())]
            self.store.put(keys.BLOCKS, block.to_bytes(8), keys.SPAN.pack(min(times), max(times)))

    def _drop_block_if_empty(self, block: int) -> None:
        # The numbers that share seven bytes are scanned apart, so no scan runs on past the block.
        for first in reversed(range(block * keys.BLOCK, (block + 1) * keys.BLOCK, 256)):
            start = first.to_bytes(8)
            if next(self.store.scan(keys.RECORDS, start, within=start[:7]), None):
                return
        self.store.put(keys.BLOCKS, block.to_bytes(8), None)

    def put_schedule_id(self, schedule_id: str, number: int) -> None:
        self.store.put(keys.SCHEDULE_IDS, schedule_id.encode(), number.to_bytes(8))

    def put_schedule(self, schedule: Schedule, has_new_arguments: bool = False) -> None:
        """Large arguments are written only when they change, and not with every firing."""
        number, key = schedule.number, schedule.number.to_bytes(8)
        is_large = len(schedule.arguments) >= PART_BYTES
        if has_new_arguments or (
            is_large and self.store.get(keys.SCHEDULES, key + keys.ARGUMENTS) is None
        ):
            self.pipeline.let_go(number, 1)
            part = self.pipeline.write(schedule.arguments, number, 1) if is_large else None
            self.store.put(keys.SCHEDULES, key + keys.ARGUMENTS, part)
        self.pipeline.let_go(number, 0)
        row = replace(schedule, arguments=_NO_ARGUMENTS) if is_large else schedule
        self._put(keys.SCHEDULES, key, row, number)

    def delete_schedule(self, schedule: Schedule) -> None:
        self.store.put(keys.SCHEDULE_IDS, schedule.id.encode(), None)
        for part in (b"", keys.ARGUMENTS):
            self.store.put(keys.SCHEDULES, schedule.number.to_bytes(8) + part, None)
        self.pipeline.let_go(schedule.number)

    def _move_done(self, number: int, old: float | None, new: float | None) -> bool:
        """Returns whether it was in the queue. One that was set aside was not."""
        if old is not None and self.store.get(keys.DONE, keys.ALARM_KEY.pack(old, number)) is None:
            old = None
        self.move_alarm(keys.DONE, number, old, new)
        if new is not None:
            self.newly_done += 1
            self._done_from = min(self._done_from, keys.ALARM_KEY.pack(new, 0))
        count = self.done_count() + (new is not None) - (old is not None)
        self.store.put(keys.DONE, b"", count.to_bytes(8))
        return old is not None

    def oldest_done(self, most: int) -> list[tuple[float, int]]:
        found = [key for key, _ in islice(self.store.scan(keys.DONE, self._done_from), most)]
        self._done_from = found[0] if found else b"\xff"
        return [keys.ALARM_KEY.unpack(key) for key in found]

    def set_aside(self, parent: int, number: int, done_at: float) -> None:
        self._move_done(number, done_at, None)
        self.store.put(
            keys.SET_ASIDE + parent.to_bytes(8), keys.ALARM_KEY.pack(done_at, number), b""
        )

    def requeue_children(self, parent: int) -> None:
        """Put those that were set aside back in retention's queue. Many go a slice at a time."""
        if (rest := self._requeue(parent, b"", _REQUEUED_AT_ONCE)) is not None:
            self.store.put(keys.REQUEUING, parent.to_bytes(8), rest)

    def requeue_more(self, most: int) -> bool:
        """Go on with what `requeue_children` has left. Returns whether there was any."""
        parents = list(islice(self.store.scan(keys.REQUEUING), most // _REQUEUED_AT_ONCE + 1))
        for key, start in parents:
            rest = self._requeue(int.from_bytes(key), start, most // len(parents) + 1)
            self.store.put(keys.REQUEUING, key, rest)
        return bool(parents)

    def _requeue(self, parent: int, start: bytes, most: int) -> bytes | None:
        """Returns the key of the first child that is left."""
        table = keys.SET_ASIDE + parent.to_bytes(8)
        children = [key for key, _ in islice(self.store.scan(table, start), most + 1)]
        for key in children[:most]:
            self.store.put(table, key, None)
            done_at, number = keys.ALARM_KEY.unpack(key)
            if (record := self.record(number)) is not None and record.done_at == done_at:
                self._move_done(number, None, done_at)
        return children[most] if len(children) > most else None

    def drop_pending_activities(self, number: int) -> None:
        self.store.drop(keys.PENDING + number.to_bytes(8))

    def drop_rows_of(self, number: int, runs: range | None = None) -> None:
        """Delete what is an instance's own. Without `runs`, the journal must be folded."""
        key = number.to_bytes(8)
        self.pipeline.let_go(number)
        for table in keys.OWNED_ROWS:
            self.store.put(table, key, None)
        for kind in (keys.KEYS, keys.STREAMS):
            self.move_expiring(kind, number, None)
        for table in keys.OWNED_TABLES:
            self.store.drop(table + key)
        if runs is None:
            self.store.drop(keys.HISTORY + key)
        for run in runs or ():
            self.drop_history(number, run)

    def move_alarm(self, clock: bytes, number: int, old: float | None, new: float | None) -> None:
        if old is not None:
            self.store.put(clock, keys.ALARM_KEY.pack(old, number), None)
        if new is not None:
            self.store.put(clock, keys.ALARM_KEY.pack(new, number), b"")

    def put_message(self, position: int, message: Message | StopChildren | None) -> None:
        self.pipeline.let_go(0, position)  # no instance has the number 0
        data = None if message is None else _encode(self.pipeline.write(message, 0, position))
        self.store.put(keys.OUTBOX, position.to_bytes(8), data)

    def put_last_signal(self, position: int) -> None:
        self.store.put(keys.META, b"last signal", position.to_bytes(8))

    def delete_instance(self, number: int, stored: Record | None, record: Record) -> None:
        """`record` may have changed since it was `stored`."""
        self.drop_rows_of(number, range(record.oldest_run, record.run + 1))
        self.store.put(keys.IDS, record.id.encode(), None)
        if record.legacy is not None:
            self.store.drop(keys.LEGACY + record.legacy.to_bytes(8))
        if record.backlog is not None:
            self.drop_backlog(record.backlog)
        self._index(number, stored or _NO_RECORD, _NO_RECORD)

    def drop_backlog(self, number: int) -> None:
        self.pipeline.let_go(keys.backlog_holder(number))
        backlog.drop(self.store, number)


def _parts(pending: PendingActivity) -> Iterator[tuple[bytes, bytes]]:
    """The values that may have a row of their own."""
    if len(pending.command.arguments) >= PART_BYTES:
        yield keys.ARGUMENTS, pending.command.arguments
    if pending.checkpoint is not None:
        yield keys.CHECKPOINT, pending.checkpoint
    if pending.validated is not None:
        yield keys.VALIDATED, pending.validated


def _without(pending: PendingActivity, part: bytes) -> PendingActivity:
    if part == keys.ARGUMENTS:
        return replace(pending, command=replace(pending.command, arguments=_NO_ARGUMENTS))
    if part == keys.CHECKPOINT:
        return replace(pending, checkpoint=None)
    return replace(pending, validated=None)
