"""Where each thing lives in the store. `docs/store-format.md` lists the same tables."""

from __future__ import annotations

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterator, Set
from functools import lru_cache, partial
from hashlib import blake2b
from typing import Generic, TypeVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Closed, Created, Entry
from durable_actors.model.info import Status
from durable_actors.model.requests import REPEATABLE_FOR, Verdict
from durable_actors.runtime import repeats
from durable_actors.runtime.clock import Now
from durable_actors.runtime.mail import Letter
from durable_actors.runtime.records import Job, Origin, Record, Schedule, Term
from durable_actors.runtime.rows import PLAIN, Readers
from durable_actors.store.store import Store
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View, covariant=True)

_META, _IDS, _RECORDS, _ORIGINS, _BUSY, _MAIL = b"m", b"i", b"r", b"o", b"b", b"p"
#: Alarms on the engine clock and on the wall clock.
ELAPSED, WALL = b"e", b"w"
#: Each of these is followed by an instance's number.
_JOBS, _KEYS, _HISTORY = b"j", b"k", b"h"

#: The signal keys that a line of replacements shares. Followed by the number of the first.
_LEGACY = b"l"
#: Followed by a generation.
_RECEIPTS = b"q"
#: The table's name, a digest and an instance's number.
_VERDICT_RECEIPT_BYTES = 9 + 16 + 8
_VERDICTS, _STREAMS = b"u", b"s"  # each followed by an instance's number
_PROGRESS, _SCHEDULES, _SCHEDULE_IDS = b"g", b"c", b"d"
#: Followed by the digest of a term.
_INDEX = b"x"
#: For each block of instance numbers, the earliest and latest time of creation.
_BLOCKS, _BLOCK = b"t", 1024
#: Instances that retention may purge, oldest first; and by parent, those that it has passed over.
_DONE, _SET_ASIDE = b"z", b"y"
#: Tables that belong to one instance, or whose keys do.
_OWNED_TABLES = (_JOBS, _KEYS, _VERDICTS, _STREAMS)
_OWNED_ROWS = (_RECORDS, _ORIGINS, _PROGRESS)
#: How many instances have each status.
_COUNTS = b"n"
_DERIVED = (_COUNTS, _IDS, _BUSY, ELAPSED, WALL, _INDEX, _BLOCKS, _DONE, _SET_ASIDE, _SCHEDULE_IDS)
#: The chore that looks for damage.
SCRUB = "scrub"
_FINDINGS = (_META + b"damage", _META + b"cursor " + SCRUB.encode())
#: About what a cancel or a terminate adds to an instance, in pages that are half full.
_STOPPING_BYTES = 400
_SPAN = struct.Struct(">dd")

_HISTORY_NAME = struct.Struct(">cQQ")
_JOB_KEY = struct.Struct(">QQ")
# Doubles that are not negative sort as their big-endian bytes do.
_ALARM_KEY = struct.Struct(">dQ")


class Meta(msgspec.Struct, array_like=True):
    now: Now
    last_number: int


_encode = msgspec.msgpack.Encoder().encode
_decode_meta = msgspec.msgpack.Decoder(Meta).decode


def is_derived(key: bytes) -> bool:
    """Whether the row or table with this key can be rebuilt from the others."""
    return key.startswith(_DERIVED)


def owner_of(key: bytes) -> int | None:
    """The number of the instance that a row belongs to."""
    is_owned = key.startswith((*_OWNED_TABLES, *_OWNED_ROWS, _HISTORY))
    return int.from_bytes(key[1:9]) if is_owned else None


def _digest(*words: object) -> bytes:
    return blake2b(_encode(words), digest_size=16).digest()


@lru_cache(maxsize=1024)
def _index(term: Term) -> bytes:
    return _INDEX + _digest(*term)


def _generation(now: Now) -> int:
    return int(now.uptime // (2 * REPEATABLE_FOR))


def _receipts(generation: int) -> bytes:
    return _RECEIPTS + generation.to_bytes(8, signed=True)


def _verdict_id(number: int, key: str) -> bytes:
    """It is longer than a request's id, and says whose the receipt is."""
    return _digest(number, key) + number.to_bytes(8)


class Catalog(Generic[V]):
    """Typed reads."""

    def __init__(self, store: V) -> None:
        self.store = store
        self._read = PLAIN

    def read_with(self, readers: Readers) -> None:
        self._read = readers

    def codec_name(self) -> str | None:
        return (self.store.get(_META, b"codec") or b"").decode() or None

    def meta(self) -> Meta | None:
        data = self.store.get(_META, b"")
        return None if data is None else _decode_meta(data)

    def count(self, status: str) -> int:
        return int.from_bytes(self.store.get(_COUNTS, status.encode()) or b"")

    def memo(self) -> bytes | None:
        return self.store.get(_META, b"memo")

    def cursor(self, chore: str) -> bytes | None:
        """How far a piece of background work has come."""
        return self.store.get(_META, b"cursor " + chore.encode())

    def damage(self) -> list[str]:
        """What the background check has found."""
        data = self.store.get(_META, b"damage")
        return msgspec.msgpack.decode(data, type=list[str]) if data else []

    def receipt(self, now: Now, request_id: bytes) -> bytes | None:
        generation = _generation(now)
        found = self.store.get(_receipts(generation), request_id)
        return found or self.store.get(_receipts(generation - 1), request_id)

    def is_worth_copying(self, key: bytes) -> bool:
        """Not what is known of this file's damage, nor an update's outcome after its purge."""
        if key.startswith(_RECEIPTS) and len(key) == _VERDICT_RECEIPT_BYTES:
            return self.store.get(_RECORDS, key[-8:]) is not None
        return key not in _FINDINGS

    def number_of(self, instance_id: str) -> int | None:
        data = self.store.get(_IDS, instance_id.encode())
        return None if data is None else int.from_bytes(data)

    def ids(self, start: str) -> Iterator[tuple[str, int]]:
        """Ids in order, from `start` on, with their numbers."""
        for key, data in self.store.scan(_IDS, start.encode()):
            yield key.decode(), int.from_bytes(data)

    def record(self, number: int) -> Record | None:
        data = self.store.get(_RECORDS, number.to_bytes(8))
        return None if data is None else self._read.record(data)

    def records(self, start: int | None = None) -> Iterator[tuple[int, Record]]:
        """Newest first, from the number `start` down."""
        first = None if start is None else start.to_bytes(8)
        for key, data in self.store.scan(_RECORDS, first, reverse=True):
            yield int.from_bytes(key), self._read.record(data)

    def history(self, number: int, run: int, start: int = 0) -> Iterator[Entry]:
        name = _HISTORY_NAME.pack(_HISTORY, number, run)
        source = repeats.Source(partial(self._stored_entry, name), self._read.value)
        return repeats.expanded(self.store.entries(name, start), start, self._read, source)

    def _stored_entry(self, name: bytes, index: int) -> Entry:
        if (data := next(self.store.entries(name, index), None)) is None:
            raise StoreDamaged("an entry of a history is missing from the store")
        return self._read.entry(data)

    def history_length(self, number: int, run: int) -> int:
        return self.store.length(_HISTORY_NAME.pack(_HISTORY, number, run))

    def creation(self, number: int, run: int) -> tuple[Created, float]:
        entry = next(self.history(number, run))
        assert isinstance(entry.events[0], Created)
        return entry.events[0], entry.wall

    def closing(self, number: int, run: int) -> tuple[Closed, float] | None:
        data = self.store.last_entry(_HISTORY_NAME.pack(_HISTORY, number, run))
        entry = None if data is None else self._read.entry(data)
        if entry is None or not isinstance(entry.events[-1], Closed):
            return None
        return entry.events[-1], entry.wall

    def stored_origin(self, number: int) -> Origin | None:
        data = self.store.get(_ORIGINS, number.to_bytes(8))
        return None if data is None else self._read.origin(data)

    def origin(self, number: int) -> Origin:
        if (origin := self.stored_origin(number)) is not None:
            return origin
        created, _ = self.creation(number, 1)
        return Origin(created.workflow, created.arguments)

    def jobs(self, number: int) -> list[Job]:
        return [self._read.job(data) for _, data in self.store.scan(_JOBS + number.to_bytes(8))]

    def has_key(self, number: int, record: Record, key: str) -> bool:
        tables = [_KEYS + number.to_bytes(8)]
        if record.legacy is not None:
            tables.append(_LEGACY + record.legacy.to_bytes(8))
        return any(self.store.get(table, key.encode()) is not None for table in tables)

    def verdict(self, number: int, key: str, is_kept: bool, now: Now) -> Verdict | None:
        if is_kept:
            data = self.store.get(_VERDICTS + number.to_bytes(8), key.encode())
        else:
            data = self.receipt(now, _verdict_id(number, key))
            data = data or self.receipt(now, _digest(number, key))  # as format 1 has it
        return None if data is None else self._read.verdict(data)

    def progress(self, number: int) -> bytes | None:
        return self._read.value(self.store.get(_PROGRESS, number.to_bytes(8)))

    def stream(self, number: int, name: str, start: int) -> Iterator[bytes]:
        table, prefix = _STREAMS + number.to_bytes(8), _digest(name)
        for offset in itertools.count(start):
            if (value := self.store.get(table, prefix + offset.to_bytes(8))) is None:
                return
            yield self._read.value(value)

    def indexed(self, term: Term, start: int) -> Iterator[int]:
        """The instances that have a term, from the number `start` down."""
        rows = self.store.scan(_index(term), start.to_bytes(8), reverse=True)
        return (int.from_bytes(key) for key, _ in rows)

    def numbers_created(self, since: float | None, until: float | None) -> tuple[int, int]:
        """The lowest and highest number that an instance created in this span can have."""
        blocks = []
        for key, span in self.store.scan(_BLOCKS):
            earliest, latest = _SPAN.unpack(span)
            if (since is None or latest >= since) and (until is None or earliest < until):
                blocks.append(int.from_bytes(key))
        return (blocks[0] * _BLOCK, (blocks[-1] + 1) * _BLOCK - 1) if blocks else (1, 0)

    def schedule(self, number: int) -> Schedule | None:
        data = self.store.get(_SCHEDULES, number.to_bytes(8))
        return None if data is None else self._read.schedule(data)

    def schedule_named(self, schedule_id: str) -> Schedule | None:
        data = self.store.get(_SCHEDULE_IDS, schedule_id.encode())
        return None if data is None else self.schedule(int.from_bytes(data))

    def schedules(self) -> list[Schedule]:
        return [self._read.schedule(data) for _, data in self.store.scan(_SCHEDULES)]

    def done(self) -> Iterator[tuple[float, int]]:
        return (_ALARM_KEY.unpack(key) for key, _ in self.store.scan(_DONE, bytes(1)))

    def done_count(self) -> int:
        return int.from_bytes(self.store.get(_DONE, b"") or b"")

    def owners(self) -> set[int]:
        """The numbers that have a record or a history. The journal must be folded."""
        keys = itertools.chain(self.store.scan(_RECORDS), self.store.scan(_HISTORY))
        return {int.from_bytes(key[:8]) for key, _ in keys}

    def busy(self, start: int) -> Iterator[int]:
        return (int.from_bytes(key) for key, _ in self.store.scan(_BUSY, start.to_bytes(8)))

    def alarms(self, clock: bytes) -> Iterator[tuple[float, int]]:
        return (_ALARM_KEY.unpack(key) for key, _ in self.store.scan(clock))

    def letters(self, start: int = 0) -> Iterator[tuple[int, Letter]]:
        for key, data in self.store.scan(_MAIL, start.to_bytes(8)):
            yield int.from_bytes(key), self._read.letter(data)

    def last_letter(self) -> int:
        return next((int.from_bytes(key) for key, _ in self.store.scan(_MAIL, reverse=True)), 0)


class WritableCatalog(Catalog[Store]):
    """Typed writes. They become durable with the store's next commit."""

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
        self.store.put(_META, b"codec", name.encode())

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
                self.store.put(_COUNTS, status.encode(), (self.count(status) + change).to_bytes(8))
        self._recounts.clear()
        self.store.put(_META, b"", _encode(meta))

    def put_memo(self, memo: bytes) -> None:
        self.store.put(_META, b"memo", memo)

    def put_cursor(self, chore: str, cursor: bytes) -> None:
        self.store.put(_META, b"cursor " + chore.encode(), cursor)

    def put_damage(self, problems: list[str]) -> None:
        self.store.put(_META, b"damage", _encode(problems) if problems else None)

    def put_receipt(self, now: Now, request_id: bytes, answer: bytes) -> None:
        generation = _generation(now)
        stored = self.store.get(_META, b"receipts")
        latest = generation if stored is None else int.from_bytes(stored)
        if stored is None or latest != generation:
            self.store.put(_META, b"receipts", generation.to_bytes(8))
            for old in range(latest - 1, min(latest + 1, generation - 1)):
                self.store.drop(_receipts(old))
        self.store.put(_receipts(generation), request_id, answer)

    def put_id(self, instance_id: str, number: int) -> None:
        self.store.put(_IDS, instance_id.encode(), number.to_bytes(8))

    def put_record(self, number: int, record: Record) -> None:
        self.store.put(_RECORDS, number.to_bytes(8), _encode(self._stored(record, number)))

    def put_origin(self, number: int, origin: Origin) -> None:
        self.store.put(_ORIGINS, number.to_bytes(8), _encode(self._stored(origin, number)))

    def append(self, number: int, run: int, index: int, entry: Entry) -> None:
        name = _HISTORY_NAME.pack(_HISTORY, number, run)
        # Encoding is the quickest test for large values, unless the run is known to have some.
        data, stored = b"" if name in self._bases.runs else _encode(entry), entry
        if not data or len(data) >= repeats.LARGE or data.find(repeats.PREFIX) >= 0:
            fetch, seal = (
                partial(self._stored_entry, name),
                partial(self._stored, number=number, run=run),
            )
            source = repeats.Source(fetch, self._read.value, seal)
            stored = self._bases.condensed(name, index, entry, source)
        if (stored := self._stored(stored, number, run)) is not entry or not data:
            data = _encode(stored)
        self.store.append(name, index, data)

    def drop_history(self, number: int, run: int) -> None:
        self._let_go(number, run)
        self.store.drop(name := _HISTORY_NAME.pack(_HISTORY, number, run))
        self._bases.forget(name)

    def put_job(self, number: int, job: Job) -> None:
        job.is_stored = True
        key = _JOB_KEY.pack(job.run, job.command.call)
        self.store.put(_JOBS + number.to_bytes(8), key, _encode(self._stored(job, number)))

    def delete_job(self, number: int, job: Job) -> None:
        self.store.put(_JOBS + number.to_bytes(8), _JOB_KEY.pack(job.run, job.command.call), None)

    def put_key(self, number: int, key: str) -> None:
        self.store.put(_KEYS + number.to_bytes(8), key.encode(), b"")

    def bequeath_keys(self, number: int, record: Record) -> int | None:
        """Take an instance's signal keys from it, and return the `legacy` of its replacement."""
        legacy, record.legacy = record.legacy, None
        for key, _ in list(self.store.scan(_KEYS + number.to_bytes(8))):
            legacy = legacy or number
            self.store.put(_LEGACY + legacy.to_bytes(8), key, b"")
        return legacy

    def put_verdict(self, number: int, key: str, is_kept: bool, now: Now, verdict: Verdict) -> None:
        if is_kept:
            self.store.put(
                _VERDICTS + number.to_bytes(8), key.encode(), _encode(self._stored(verdict, number))
            )
        else:
            data = _encode(self._stored(verdict, number))
            self.put_receipt(now, _verdict_id(number, key), data)

    def put_progress(self, number: int, value: bytes) -> None:
        self.store.put(_PROGRESS, number.to_bytes(8), self._stored(value, number))

    def publish(self, number: int, name: str, value: bytes) -> None:
        table, prefix = _STREAMS + number.to_bytes(8), _digest(name)
        length = int.from_bytes(self.store.get(table, prefix) or b"")
        self.store.put(table, prefix + length.to_bytes(8), self._stored(value, number))
        self.store.put(table, prefix, (length + 1).to_bytes(8))

    def reindex(self, number: int, old: Set[Term], new: Set[Term]) -> None:
        key = number.to_bytes(8)
        for term in old ^ new:
            self.store.put(_index(term), key, b"" if term in new else None)
            if term[0] == "status":
                self._recounts[term[1]] += 1 if term in new else -1

    def note_created(self, first: int, last: int, wall: float) -> None:
        for block in range(first // _BLOCK, last // _BLOCK + 1):
            known = self.store.get(_BLOCKS, block.to_bytes(8))
            times = [wall, *(_SPAN.unpack(known) if known else ())]
            self.store.put(_BLOCKS, block.to_bytes(8), _SPAN.pack(min(times), max(times)))

    def put_schedule(self, schedule: Schedule) -> None:
        self.store.put(_SCHEDULE_IDS, schedule.id.encode(), schedule.number.to_bytes(8))
        self._let_go(schedule.number)
        data = _encode(self._stored(schedule, schedule.number))
        self.store.put(_SCHEDULES, schedule.number.to_bytes(8), data)

    def delete_schedule(self, schedule: Schedule) -> None:
        self.store.put(_SCHEDULE_IDS, schedule.id.encode(), None)
        self.store.put(_SCHEDULES, schedule.number.to_bytes(8), None)
        self._let_go(schedule.number)
        self.move_alarm(WALL, schedule.number, schedule.due, None)

    def move_done(self, number: int, old: float | None, new: float | None) -> None:
        # One that was set aside has no row to remove.
        if old is not None and self.store.get(_DONE, _ALARM_KEY.pack(old, number)) is None:
            old = None
        self.move_alarm(_DONE, number, old, new)
        count = self.done_count() + (new is not None) - (old is not None)
        self.store.put(_DONE, b"", count.to_bytes(8))

    def set_aside(self, parent: int, number: int, done_at: float) -> None:
        self.move_done(number, done_at, None)
        self.store.put(_SET_ASIDE + parent.to_bytes(8), _ALARM_KEY.pack(done_at, number), b"")

    def requeue_children(self, parent: int) -> None:
        table = _SET_ASIDE + parent.to_bytes(8)
        if children := list(self.alarms(table)):
            self.store.drop(table)
        for done_at, number in children:
            if (record := self.record(number)) is not None and record.done_at == done_at:
                self.move_done(number, None, done_at)

    def drop_jobs(self, number: int) -> None:
        self.store.drop(_JOBS + number.to_bytes(8))

    def drop_rows_of(self, number: int, runs: range | None = None) -> None:
        """Delete what is an instance's own. Without `runs`, the journal must be folded."""
        key = number.to_bytes(8)
        self._let_go(number)
        for table in _OWNED_ROWS:
            self.store.put(table, key, None)
        for table in _OWNED_TABLES:
            self.store.drop(table + key)
        if runs is None:
            self.store.drop(_HISTORY + key)
        for run in runs or ():
            self.drop_history(number, run)

    def set_busy(self, number: int, busy: bool) -> None:
        self.store.put(_BUSY, number.to_bytes(8), b"" if busy else None)

    def move_alarm(self, clock: bytes, number: int, old: float | None, new: float | None) -> None:
        if old is not None:
            self.store.put(clock, _ALARM_KEY.pack(old, number), None)
        if new is not None:
            self.store.put(clock, _ALARM_KEY.pack(new, number), b"")

    def put_letter(self, position: int, letter: Letter | None) -> None:
        self._let_go(0, position)  # no instance has the number 0
        data = None if letter is None else _encode(self._stored(letter, 0, position))
        self.store.put(_MAIL, position.to_bytes(8), data)

    def delete_instance(self, number: int, record: Record) -> None:
        self.drop_rows_of(number, range(record.oldest_run, record.run + 1))
        self.store.put(_IDS, record.id.encode(), None)
        if record.legacy is not None:
            self.store.drop(_LEGACY + record.legacy.to_bytes(8))
        self.set_busy(number, False)
        self.move_alarm(ELAPSED, number, record.due, None)
        self.move_alarm(WALL, number, record.due_wall, None)
        self.move_done(number, record.done_at, None)
