"""Typed reads of the store, for an engine or for a reader that has none."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Generic, TypeVar

import msgspec

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Closed, Created, Entry
from durable_actors.model.requests import HandlerResult
from durable_actors.runtime.clock import Credit, Now
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import keys, repeats
from durable_actors.runtime.tables.messages import Deliver, Message, StopChildren
from durable_actors.runtime.tables.rows import Meta, Origin, PendingActivity, Record, Schedule, Term
from durable_actors.store.view import View

T = TypeVar("T")
V = TypeVar("V", bound=View, covariant=True)

_decode_meta = msgspec.msgpack.Decoder(Meta).decode


class Tables(Generic[V]):
    def __init__(self, store: V, pipeline: Pipeline | None = None) -> None:
        self.store = store
        #: The instances whose histories a listing could not read. An engine blocks them.
        self.unreadable: set[int] = set()
        self.pipeline = pipeline = pipeline or Pipeline(BlobReferences(store))
        self._record: Callable[[bytes], Record] = pipeline.reader(Record)
        self._entry: Callable[[bytes], Entry] = pipeline.reader(Entry)

    def _row(self, kind: type[T], data: bytes) -> T:
        row: T = self.pipeline.reader(kind)(data)
        return row

    def codec_name(self) -> str | None:
        return (self.store.get(keys.META, b"codec") or b"").decode() or None

    def meta(self) -> Meta | None:
        data = self.store.get(keys.META, b"")
        return None if data is None else _decode_meta(data)

    def credits(self) -> list[Credit]:
        """The downtimes that were counted late."""
        data = self.store.get(keys.META, b"credits")
        return [] if data is None else msgspec.msgpack.decode(data, type=list[Credit])

    def count(self, status: str) -> int:
        return int.from_bytes(self.store.get(keys.COUNTS, status.encode()) or b"")

    def upgraded_at(self) -> float | None:
        """The uptime at which an engine first opened it in format 2."""
        data = self.store.get(keys.META, b"upgraded")
        return None if data is None else keys.uptime_in(data)

    def expiring(self, kind: bytes) -> Iterator[tuple[float, int]]:
        """Instances with keys or with streams, each with about the uptime of its oldest."""
        return self.alarms(keys.EXPIRING + kind)

    def recovery_state(self) -> bytes | None:
        return self.store.get(keys.META, b"memo")

    def cursor(self, chore: str) -> bytes | None:
        """How far a piece of background work has come."""
        return self.store.get(keys.META, b"cursor " + chore.encode())

    def damage(self) -> list[str]:
        """What the background check has found."""
        data = self.store.get(keys.META, b"damage")
        return msgspec.msgpack.decode(data, type=list[str]) if data else []

    def receipt(self, now: Now, request_id: bytes) -> bytes | None:
        generation = keys.generation_of(now)
        found = self.store.get(keys.receipts_of(generation), request_id)
        return found or self.store.get(keys.receipts_of(generation - 1), request_id)

    def old_receipts(self, now: Now) -> list[bytes]:
        """The tables of receipts that have rows, and that no repeat can need any more."""
        if (stored := self.store.get(keys.META, b"receipts")) is None:
            return []
        latest = int.from_bytes(stored)
        old = range(latest - 1, min(latest + 1, keys.generation_of(now) - 1))
        return [table for table in map(keys.receipts_of, old) if next(self.store.scan(table), None)]

    def is_worth_copying(self, key: bytes) -> bool:
        """Not what is known of this file's damage, nor an update's outcome after its purge."""
        if key.startswith(keys.RECEIPTS) and len(key) == keys.UPDATE_RECEIPT_BYTES:
            return self.store.get(keys.RECORDS, key[-8:]) is not None
        return key not in keys.FINDINGS

    def number_of(self, instance_id: str) -> int | None:
        data = self.store.get(keys.IDS, instance_id.encode())
        return None if data is None else int.from_bytes(data)

    def ids(self, start: str) -> Iterator[tuple[str, int]]:
        """Ids in order, from `start` on, with their numbers."""
        for key, data in self.store.scan(keys.IDS, start.encode()):
            yield key.decode(), int.from_bytes(data)

    def record(self, number: int) -> Record | None:
        data = self.store.get(keys.RECORDS, number.to_bytes(8))
        return None if data is None else self._record(data)

    def records(self, start: int | None = None) -> Iterator[tuple[int, Record]]:
        """Newest first, from the number `start` down."""
        first = None if start is None else start.to_bytes(8)
        for key, data in self.store.scan(keys.RECORDS, first, reverse=True):
            yield int.from_bytes(key), self._record(data)

    def history(self, number: int, run: int, start: int = 0) -> Iterator[Entry]:
        name = keys.HISTORY_NAME.pack(keys.HISTORY, number, run)
        return repeats.expanded(
            self.store.entries(name, start), start, self._entry, self._past(name)
        )

    def _past(self, name: bytes) -> repeats.StoredHistory:
        fetch, has_codec = partial(self._stored_entry, name), self.pipeline.codec is not None
        return repeats.StoredHistory(fetch, has_codec, self.pipeline.read)

    def _stored_entry(self, name: bytes, index: int) -> Entry:
        if (data := next(self.store.entries(name, index), None)) is None:
            raise StoreDamaged("an entry of a history is missing from the store")
        return self._entry(data)

    def history_length(self, number: int, run: int) -> int:
        return self.store.length(keys.HISTORY_NAME.pack(keys.HISTORY, number, run))

    def history_bytes(self, number: int, run: int) -> int:
        return sum(map(len, self.store.entries(keys.HISTORY_NAME.pack(keys.HISTORY, number, run))))

    def creation(self, number: int, run: int) -> tuple[Created, float]:
        entry = next(self.history(number, run))
        assert isinstance(entry.events[0], Created)
        return entry.events[0], entry.wall

    def closing(self, number: int, run: int) -> tuple[Closed, float] | None:
        data = self.store.last_entry(keys.HISTORY_NAME.pack(keys.HISTORY, number, run))
        entry = None if data is None else self._entry(data)
        if entry is None or not isinstance(entry.events[-1], Closed):
            return None
        return entry.events[-1], entry.wall

    def stored_origin(self, number: int) -> Origin | None:
        data = self.store.get(keys.ORIGINS, number.to_bytes(8))
        return None if data is None else self._row(Origin, data)

    def origin(self, number: int) -> Origin:
        if (origin := self.stored_origin(number)) is not None:
            return origin
        created, _ = self.creation(number, 1)
        return Origin(created.workflow, created.arguments)

    def pending_activities(self, number: int) -> list[PendingActivity]:
        found: dict[bytes, PendingActivity] = {}
        for key, data in self.store.scan(keys.PENDING + number.to_bytes(8)):
            call, part = key[: keys.PENDING_KEY.size], key[keys.PENDING_KEY.size :]
            if not part:
                found[call] = self._row(PendingActivity, data)
            elif call in found and part == keys.ARGUMENTS:
                found[call].command.arguments = self.pipeline.read(data)
            elif call in found and part == keys.CHECKPOINT:
                found[call].checkpoint = self.pipeline.read(data)
            elif call in found:
                found[call].validated = self.pipeline.read(data)
        return list(found.values())

    def has_key(self, number: int, record: Record, key: str) -> bool:
        tables = [keys.KEYS + number.to_bytes(8)]
        if record.legacy is not None:
            tables.append(keys.LEGACY + record.legacy.to_bytes(8))
        return any(self.store.get(table, key.encode()) is not None for table in tables)

    def handler_result(
        self, number: int, key: str, is_kept: bool, now: Now
    ) -> HandlerResult | None:
        if is_kept:
            data = self.store.get(keys.UPDATES + number.to_bytes(8), key.encode())
        else:
            data = self.receipt(now, keys.update_id(number, key))
            data = data or self.receipt(now, keys.digest(number, key))  # as format 1 has it
        return None if data is None else self._row(HandlerResult, data)

    def progress(self, number: int) -> bytes | None:
        return self.pipeline.read(self.store.get(keys.PROGRESS, number.to_bytes(8)))

    def indexed(self, term: Term, start: int) -> Iterator[int]:
        """The instances that have a term, from the number `start` down."""
        rows = self.store.scan(keys.index_of(term), start.to_bytes(8), reverse=True)
        return (int.from_bytes(key) for key, _ in rows)

    def numbers_created(self, since: float | None, until: float | None) -> tuple[int, int]:
        """The lowest and highest number that an instance created in this span can have."""
        blocks = []
        for key, span in self.store.scan(keys.BLOCKS):
            earliest, latest = keys.SPAN.unpack(span)
            if (since is None or latest >= since) and (until is None or earliest < until):
                blocks.append(int.from_bytes(key))
        return (blocks[0] * keys.BLOCK, (blocks[-1] + 1) * keys.BLOCK - 1) if blocks else (1, 0)

    def schedule(self, number: int) -> Schedule | None:
        data = self.store.get(keys.SCHEDULES, number.to_bytes(8))
        return None if data is None else self._schedule(number.to_bytes(8), data)

    def _schedule(self, key: bytes, data: bytes) -> Schedule:
        schedule = self._row(Schedule, data)
        if (arguments := self.store.get(keys.SCHEDULES, key + keys.ARGUMENTS)) is not None:
            schedule.arguments = self.pipeline.read(arguments)
        return schedule

    def schedule_number(self, schedule_id: str) -> int | None:
        data = self.store.get(keys.SCHEDULE_IDS, schedule_id.encode())
        return None if data is None else int.from_bytes(data)

    def schedule_numbers(self) -> list[int]:
        return [int.from_bytes(data) for _, data in self.store.scan(keys.SCHEDULE_IDS)]

    def schedules(self) -> list[Schedule]:
        rows = self.store.scan(keys.SCHEDULES)
        return [self._schedule(key, data) for key, data in rows if len(key) == 8]

    def done(self) -> Iterator[tuple[float, int]]:
        return (keys.ALARM_KEY.unpack(key) for key, _ in self.store.scan(keys.DONE, bytes(1)))

    def done_count(self) -> int:
        return int.from_bytes(self.store.get(keys.DONE, b"") or b"")

    def owners(self) -> set[int]:
        """The numbers that have a record or a history. The journal must be folded."""
        rows = itertools.chain(self.store.scan(keys.RECORDS), self.store.scan(keys.HISTORY))
        return {int.from_bytes(key[:8]) for key, _ in rows}

    def backlogs(self) -> set[int]:
        """The numbers that name a backlog. The journal must be folded."""
        return {int.from_bytes(key[:8]) for key, _ in self.store.scan(keys.BACKLOG)}

    def busy(self, start: int) -> Iterator[int]:
        return (int.from_bytes(key) for key, _ in self.store.scan(keys.BUSY, start.to_bytes(8)))

    def alarms(
        self, clock: bytes, start: tuple[float, int] = (0.0, 0)
    ) -> Iterator[tuple[float, int]]:
        return (
            keys.ALARM_KEY.unpack(key)
            for key, _ in self.store.scan(clock, keys.ALARM_KEY.pack(*start))
        )

    def messages(self, start: int = 0) -> Iterator[tuple[int, Message | StopChildren]]:
        for key, data in self.store.scan(keys.OUTBOX, start.to_bytes(8)):
            yield int.from_bytes(key), self.pipeline.reader(Message | StopChildren)(data)

    def last_signal(self) -> int:
        """No message after this position is a signal."""
        if (noted := self.store.get(keys.META, b"last signal")) is not None:
            return min(int.from_bytes(noted), self.last_message())
        signals = (position for position, each in self.messages() if isinstance(each, Deliver))
        return max(signals, default=0)  # format 1 has no such note

    def last_message(self) -> int:
        return next(
            (int.from_bytes(key) for key, _ in self.store.scan(keys.OUTBOX, reverse=True)), 0
        )
