"""What runs and clients wait for of actors, and the locks that runs hold.

A lock or an atomic that cannot have all its actors is *parked* at one of them, which tries it again
once that actor is free. An ask has a claim only so that deadlocks can be found.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Generic, Literal, TypeVar

import msgspec

from durable_actors.model.actors.changes import Address, MethodCall
from durable_actors.model.payloads.fields import EngineBytes
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.inboxes import ActorMessage
from durable_actors.runtime.tables.actors.records import ActorRecord
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.store.store import Store
from durable_actors.store.view import View

V = TypeVar("V", bound=View, covariant=True)

_KEY = struct.Struct(">QQQ")
#: Whether it is not the holder's, the position in the inbox that it comes after, and its order.
_PLACE = struct.Struct(">?QQ")
_ZERO = 2**63

_encode = msgspec.msgpack.Encoder().encode


class ActorClaim(msgspec.Struct, array_like=True, omit_defaults=True):
    #: A client's has no instance, and its order in place of a call.
    owner: CallRef
    kind: Literal["ask", "atomic", "lock"]
    #: It rises with each claim.
    order: int
    actors: list[Address]
    #: For each actor, the end of its inbox at that time. Those messages go first.
    after: list[int] = []
    #: The actor at which it is parked, and its key there.
    parked: tuple[Address, EngineBytes] | None = None
    is_granted: bool = False
    #: For an atomic: its calls, and a message with no method that says who waits for them.
    calls: list[MethodCall] = []
    message: ActorMessage | None = None


def _key(owner: CallRef) -> bytes:
    return _KEY.pack(owner.number, owner.run, owner.call)


class Claims(Generic[V]):
    def __init__(self, tables: Tables[V]) -> None:
        self._store, self._pipeline = tables.store, tables.pipeline
        self._read = tables.pipeline.reader(ActorClaim)

    def get(self, owner: CallRef) -> ActorClaim | None:
        data = self._store.get(keys.CLAIMS, _key(owner))
        return None if data is None else self._read(data)

    def of_run(self, number: int, run: int) -> list[ActorClaim]:
        prefix = _KEY.pack(number, run, 0)[:16]
        return [
            self._read(data) for _, data in self._store.scan(keys.CLAIMS, prefix, within=prefix)
        ]

    def all(self) -> Iterator[ActorClaim]:
        return (self._read(data) for _, data in self._store.scan(keys.CLAIMS))

    def parked_at(
        self, record: ActorRecord, start: bytes | None = None
    ) -> Iterator[tuple[bytes, CallRef]]:
        for place, key in self._store.scan(keys.PARKED + record.number.to_bytes(8), start):
            yield place, CallRef(*_KEY.unpack(key))

    def next_at(self, record: ActorRecord, start: bytes | None) -> tuple[bytes, CallRef] | None:
        """The first that no longer waits for this actor, which runs no method, with its place."""
        if (first := next(self.parked_at(record, start), None)) is None:
            return None
        is_open, after, _ = _PLACE.unpack(first[0])
        if record.holder is not None:
            return None if is_open or record.held_head < record.held_tail else first
        return first if not is_open or has_passed(record, after - _ZERO) else None

    # The rest needs a store that can be written.

    def put(self: Claims[Store], claim: ActorClaim) -> None:
        self._store.put(keys.CLAIMS, _key(claim.owner), _encode(self._pipeline.write(claim, 0)))

    def delete(self: Claims[Store], owner: CallRef) -> None:
        self._store.put(keys.CLAIMS, _key(owner), None)

    def park(
        self: Claims[Store], claim: ActorClaim, address: Address, record: ActorRecord, is_held: bool
    ) -> bytes:
        """Returns its place."""
        after = claim.after[claim.actors.index(address)]
        place = _PLACE.pack(not is_held, _ZERO + after, claim.order)
        self._store.put(keys.PARKED + record.number.to_bytes(8), place, _key(claim.owner))
        claim.parked, record.parked = (address, place), record.parked + 1
        self.put(claim)
        return place

    def unpark(self: Claims[Store], claim: ActorClaim, record: ActorRecord) -> None:
        assert claim.parked is not None
        self._store.put(keys.PARKED + record.number.to_bytes(8), claim.parked[1], None)
        claim.parked, record.parked = None, record.parked - 1


def has_passed(record: ActorRecord, position: int) -> bool:
    """Whether the messages before a position, and those of an ended lock, have been taken."""
    return record.head >= max(position, record.front) or record.head == record.tail
