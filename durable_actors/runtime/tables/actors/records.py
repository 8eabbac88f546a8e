"""An actor's record and its state, which are read together, and the counts of each class."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

import msgspec

from durable_actors.model.actors.changes import Address
from durable_actors.model.actors.info import ActorCounts
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.payloads.fields import UserText
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.keys import address_in
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

PackedState = dict[str, bytes]

#: A larger state has a row of its own, so that a message which only waits does not rewrite it.
_MOST_INLINE = 1024
#: In the table of counts, this comes before the name of a class.
_CLASS = b"\0"

_encode = msgspec.msgpack.Encoder().encode
_decode_counts = msgspec.msgpack.Decoder(tuple[int, int, int]).decode


class ActorRecord(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    number: int
    #: That of the class which stored its state.
    version: int = 0
    #: It rises whenever the state or the rows change.
    revision: int = 0
    #: The uptime of its last message.
    active_at: float = 0.0
    #: When an engine is to wake it, on the engine clock. That may be early, never late.
    due: float | None = None
    #: How many rows each table has, if it has any. A change makes a new dict.
    lengths: dict[str, int] | None = None
    #: The tables that its last migration has left behind, and that its class need not declare.
    retired: tuple[str, ...] = ()
    #: The last number that was given to a timer or to a failed message.
    serial: int = 0
    #: No alarm or delayed message is due before this.
    next_timer: float | None = None
    alarms: int = 0
    delayed: int = 0
    failed: int = 0
    #: How many messages wait, and the span of positions that they have in each of the two lanes.
    queued: int = 0
    head: int = 0
    tail: int = 0
    held_head: int = 0
    held_tail: int = 0
    #: The instance that runs an async method, and the lock that holds it.
    running: int | None = None
    holder: CallRef | None = None
    #: How many locks and atomics wait for it.
    parked: int = 0
    #: An engine must look at it on opening: it has work that it could do, or is blocked.
    busy: bool = False
    has_streams: bool = False
    reason: UserText = ""
    #: Something of it is lost, so it stays blocked, whatever the code, until it is resumed.
    is_in_doubt: bool = False
    #: The messages before this position were sent within a lock that has ended since.
    front: int = 0

    @property
    def messages(self) -> int:
        """What counts towards `max_inbox`."""
        return self.queued + self.delayed + self.alarms + self.failed

    @property
    def is_in_use(self) -> bool:
        return bool(self.messages or self.running or self.holder or self.parked or self.is_in_doubt)


class _Apart(dict[str, bytes]):
    """A state that has a row of its own, whatever its size. It may have been read still encoded."""


class _Inline(dict[str, bytes]):
    """Likewise, one that is kept with its record."""


class DamagedState(_Apart):
    """It stands for a large state that is damaged, so that the rest of its actor can be used."""

    def __init__(self, damage: StoreDamaged) -> None:
        self.reason = f"its state cannot be read: {damage}"


class ActorRow(msgspec.Struct, array_like=True, omit_defaults=True, gc=False):
    record: ActorRecord
    state: PackedState | None = None
    is_state_apart: bool = False


_decode_row = msgspec.msgpack.Decoder(ActorRow).decode


class StoredActor(NamedTuple):
    record: ActorRecord
    #: None until a message has changed it, and after its deletion.
    state: PackedState | None


def key_of(address: Address) -> bytes:
    return f"{address[0]}\0{address[1]}".encode()


def _is_apart(state: PackedState | None) -> bool:
    if type(state) is not dict:
        return isinstance(state, _Apart)
    return sum(map(len, state.values())) > _MOST_INLINE


class ActorRecords(Generic[V]):
    def __init__(self, tables: Tables[V]) -> None:
        self._tables, self._store, self._pipeline = tables, tables.store, tables.pipeline
        self._row = tables.pipeline.reader(ActorRow)

    def get(self, address: Address) -> StoredActor | None:
        data = self._store.get(keys.ACTORS, key_of(address))
        return None if data is None else self._whole(self._row(data))

    def _whole(self, row: ActorRow) -> StoredActor:
        if not row.is_state_apart:
            state = row.state
            return StoredActor(row.record, _Inline(state) if state and _is_apart(state) else state)
        try:
            if (data := self._store.get(keys.STATES, row.record.number.to_bytes(8))) is None:
                raise StoreDamaged("the state of an actor is missing from the store")
        except StoreDamaged as damage:
            return StoredActor(row.record, DamagedState(damage))
        state = self._pipeline.reader(PackedState)(data)
        return StoredActor(row.record, state if _is_apart(state) else _Apart(state or {}))

    def address_of(self, number: int) -> Address | None:
        key = self._store.get(keys.ADDRESSES, number.to_bytes(8))
        return None if key is None else address_in(key)

    def scan(
        self, actor: str | None = None, prefix: str = "", start: str = ""
    ) -> Iterator[tuple[Address, StoredActor]]:
        """Those of one class, or of all, in the order of their ids."""
        within = b"" if actor is None else key_of((actor, prefix))
        first = b"" if actor is None else key_of((actor, start))
        for key, data in self._store.scan(keys.ACTORS, max(first, within), within=within):
            yield address_in(key), self._whole(self._row(data))

    def without_state(
        self, actor: str, prefix: str, start: str
    ) -> Iterator[tuple[str, ActorRecord]]:
        """As `scan`, with each id. It reads no large state and decodes none."""
        within = key_of((actor, prefix))
        first = max(key_of((actor, start)), within)
        for key, data in self._store.scan(keys.ACTORS, first, within=within):
            yield address_in(key)[1], self._pipeline.read(_decode_row(data).record)

    def counts(self) -> dict[str, ActorCounts]:
        rows = self._store.scan(keys.COUNTS, _CLASS, within=_CLASS)
        return {key[1:].decode(): ActorCounts(*_decode_counts(data)) for key, data in rows}

    # The rest needs a store that can be written.

    def put(
        self: ActorRecords[Store],
        address: Address,
        old: StoredActor | None,
        new: StoredActor | None,
    ) -> None:
        """`old` is what is stored, from which the indexes were made. None is no actor."""
        store, key = self._store, key_of(address)
        was, now = old.record if old else _NO_RECORD, new.record if new else _NO_RECORD
        number = (was.number or now.number).to_bytes(8)
        old_state, state = old and old.state, new and new.state
        is_apart = _is_apart(state)
        if state is not old_state and (is_apart or _is_apart(old_state)):
            data = _encode(self._pipeline.write(state, now.number)) if is_apart else None
            store.put(keys.STATES, number, data)
        row = ActorRow(now, None if is_apart else state, is_apart)
        store.put(keys.ACTORS, key, new and _encode(self._pipeline.write(row, now.number)))
        if old is None or new is None:
            store.put(keys.ADDRESSES, number, new and key)
        if was.busy != now.busy:
            store.put(keys.BUSY, number, b"" if now.busy else None)
        if was.due != now.due:
            for due, value in ((was.due, None), (now.due, b"")):
                if due is not None:
                    store.put(keys.ELAPSED, keys.ALARM_KEY.pack(due, int.from_bytes(number)), value)
        if old is None or new is None or was.failed != now.failed or was.reason != now.reason:
            self._recount(address[0], was, now)

    def _recount(self: ActorRecords[Store], actor: str, was: ActorRecord, now: ActorRecord) -> None:
        key = _CLASS + actor.encode()
        data = self._store.get(keys.COUNTS, key)
        count, blocked, failed = _decode_counts(data) if data else (0, 0, 0)
        count += bool(now.number) - bool(was.number)
        blocked += bool(now.reason) - bool(was.reason)
        failed += now.failed - was.failed
        self._store.put(keys.COUNTS, key, _encode((count, blocked, failed)) if count else None)


_NO_RECORD = ActorRecord(0)
