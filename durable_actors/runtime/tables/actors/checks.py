"""Checks that each actor is whole: that its accounts, its rows, its runs and its indexes agree."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from itertools import chain, takewhile
from typing import Any

from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.actors.info import ActorCounts
from durable_actors.model.errors import StoreDamaged
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys, messages
from durable_actors.runtime.tables.actors import table_rows
from durable_actors.runtime.tables.actors.claims import ActorClaim, Claims
from durable_actors.runtime.tables.actors.inboxes import ActorMessage, Inbox
from durable_actors.runtime.tables.actors.records import (
    ActorRecord,
    ActorRecords,
    DamagedState,
    StoredActor,
)
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import CallRef
from durable_actors.runtime.tables.streams import Stream, streams_of
from durable_actors.store.view import View

#: The length of a table's name: a letter and a number, and for rows a digest too.
_NAME_BYTES, _ROWS_NAME_BYTES = 9, 17


class InTransit:
    """What the outbox holds. A run and an actor may disagree until that has been delivered."""

    def __init__(self, tables: Tables[Any]) -> None:
        #: Calls that are on their way, or whose outcome is.
        self.calls: set[CallRef] = set()
        #: The instances of methods that have ended.
        self.ends: set[int] = set()
        self._releases: set[CallRef] = set()
        for _, message in tables.messages():
            match message:
                case messages.CallActors(sender=sender):
                    self.calls.add(sender)
                case messages.Settle(number=number, run=run, event=event):
                    self.calls.add(CallRef(number, run, event.call))
                case messages.MethodEnded(number=number):
                    self.ends.add(number)
                case messages.ReleaseLocks(holder=holder):
                    self._releases.add(holder)

    def releases(self, lock: CallRef) -> bool:
        return lock in self._releases or CallRef(lock.number, lock.run, 0) in self._releases


def tables_by_actor(store: View) -> dict[int, set[bytes]]:
    """The names of the tables that have rows, as far as damage lets them be read."""
    found: dict[int, set[bytes]] = defaultdict(set)
    last = max(keys.ACTOR_TABLES)
    with contextlib.suppress(StoreDamaged):
        for key, _ in takewhile(lambda row: row[0][:1] <= last, store.contents()):
            if key.startswith(keys.ACTOR_TABLES):
                length = _ROWS_NAME_BYTES if key.startswith(keys.ROWS) else _NAME_BYTES
                found[int.from_bytes(key[1:_NAME_BYTES])].add(key[:length])
    return dict(found)


def count(tables: Tables[Any], name: bytes) -> int:
    return sum(1 for _ in tables.store.scan(name))


def kept_messages(tables: Tables[Any], record: ActorRecord) -> Iterator[ActorMessage]:
    """Those that have not ended: the one that runs, and those that wait."""
    inbox = Inbox(tables, record)
    if record.running is not None:
        yield inbox.running()
    if record.queued:
        yield from (message for _, message in inbox.waiting())
    if record.delayed:
        yield from (message for _, message in inbox.timers())


def own_flaws(tables: Tables[Any], stored: StoredActor, names: Collection[bytes]) -> Iterator[str]:
    """Where an actor's record and its own rows disagree. `names` are its tables that have rows."""
    record, kinds = stored.record, {name[:1] for name in names}
    number = record.number.to_bytes(8)
    if isinstance(stored.state, DamagedState):
        yield stored.state.reason
    if record.queued or record.running or keys.INBOX in kinds:
        yield from _inbox_flaws(tables, record)
    if record.alarms or record.delayed or kinds & {keys.TIMERS, keys.ALARMS}:
        yield from _timer_flaws(tables, record)
    if record.failed or keys.FAILED in kinds:
        serials = [int.from_bytes(key) for key, _ in tables.store.scan(keys.FAILED + number)]
        yield from _compare("failed messages", len(serials), record.failed)
        if max(serials, default=0) > record.serial:
            yield "one of its failed messages is newer than its record"
    known = {table_rows.name_of(record.number, table): table for table in record.lengths or ()}
    for name, table in known.items():
        yield from _compare(
            f"rows in {table!r}", count(tables, name), (record.lengths or {})[table]
        )
    if any(name.startswith(keys.ROWS) and name not in known for name in names):
        yield "it has rows of a table that its record does not know"
    if record.has_streams and not has_whole_streams(tables, record.number):
        yield "a part of one of its streams is missing"


def _compare(what: str, found: int, expected: int) -> Iterator[str]:
    if found != expected:
        yield f"it should have {expected:,} {what}, and has {found:,}"


def _inbox_flaws(tables: Tables[Any], record: ActorRecord) -> Iterator[str]:
    held, others, is_running = Inbox(tables, record).positions()
    lanes = [*range(record.held_head, record.held_tail)], [*range(record.head, record.tail)]
    if len(held) + len(others) != record.queued:
        yield from _compare("messages in its inbox", len(held) + len(others), record.queued)
    elif (held, others) != lanes or (held and record.holder is None):
        yield "the messages in its inbox are not where its record has them"
    if record.running is not None and not is_running:
        yield "the message of its running method is missing"
    elif is_running and record.running is None:
        yield "it has the message of a method that does not run"


def _timer_flaws(tables: Tables[Any], record: ActorRecord) -> Iterator[str]:
    inbox, number = Inbox(tables, record), record.number.to_bytes(8)
    named = {name.decode(): key for name, key in tables.store.scan(keys.ALARMS + number)}
    timers = {key: message.alarm for key, message in all_timers(tables, record)}
    yield from _compare("alarms", len(named), record.alarms)
    delayed = sum(alarm is None for alarm in timers.values())
    yield from _compare("delayed messages", delayed, record.delayed)
    # An alarm that is due keeps its name while it waits in the inbox.
    due = {message.alarm for _, message in inbox.waiting()} if record.queued else set()
    for name, key in named.items():
        if key not in timers and (name, keys.ALARM_KEY.unpack(key)[1]) not in due:
            yield f"the message of its alarm {name!r} is missing"
    if any(alarm is not None and named.get(alarm[0]) != key for key, alarm in timers.items()):
        yield "it has the message of an alarm that is not set"
    first = keys.ALARM_KEY.unpack(min(timers))[0] if timers else None
    if first is not None and (record.next_timer is None or record.next_timer > first):
        yield "its record has passed over one of its alarms or delayed messages"


def all_timers(tables: Tables[Any], record: ActorRecord) -> Iterator[tuple[bytes, ActorMessage]]:
    """Whatever its record takes for the first."""
    return Inbox(tables, ActorRecord(record.number)).timers()


def has_whole_streams(tables: Tables[Any], number: int) -> bool:
    try:
        for digest in streams_of(tables, number):
            stream = Stream(tables, number, digest)
            if not stream.length:
                return False
            for _ in stream.items(stream.first):
                pass
    except StoreDamaged:
        return False
    return True


def flaws(tables: Tables[Any]) -> Iterator[str]:
    """All that is wrong with the actors of a store, each with the name of its actor."""
    return _Check(tables).flaws()


class _Check:
    def __init__(self, tables: Tables[Any]) -> None:
        self._tables, self._store = tables, tables.store
        self._records, self._claims = ActorRecords(tables), Claims(tables)
        self._names, self._transit = tables_by_actor(tables.store), InTransit(tables)
        #: The calls whose messages are in some inbox.
        self._asks: set[CallRef] = set()
        #: The actors that have flaws. What others expect of them says nothing new.
        self._flawed: set[Address] = set()

    def flaws(self) -> Iterator[str]:
        # Each part goes as far as it can. The damage that ends it is reported with its row.
        for part in (self._actors, self._indexes, self._all_claims, self._methods):
            with contextlib.suppress(StoreDamaged):
                yield from part()

    def _actors(self) -> Iterator[str]:
        meta = self._tables.meta()
        for key, value in self._store.scan(keys.ADDRESSES):
            number, address = int.from_bytes(key), keys.address_in(value)
            names, found = self._names.pop(number, set()), []
            try:
                stored = self._records.get(address)
                if stored is None or stored.record.number != number:
                    found.append("its record is missing")
                else:
                    found += own_flaws(self._tables, stored, names)
                    found += () if found else self._ties(address, stored.record, names)
            except StoreDamaged as damage:
                found.append(str(damage))
            if meta is None or number > meta.last_number:
                found.append("its number would be given out again")
            if found:
                self._flawed.add(address)
            yield from (f"{actor_label(address)}: {flaw}" for flaw in found)
        for number in self._names:
            yield f"there are rows of an actor with the number {number}, which cannot be found"

    def _ties(self, address: Address, record: ActorRecord, names: set[bytes]) -> Iterator[str]:
        store, key = self._store, record.number.to_bytes(8)
        if record.running is not None and record.running not in self._transit.ends:
            run = self._tables.record(record.running)
            if (
                not (run and run.status.is_open and run.method)
                or run.method.number != record.number
            ):
                yield "it is held by a method whose instance is closed or missing"
        if record.holder is not None:
            claim = self._claims.get(record.holder)
            if claim is None or not claim.is_granted or address not in claim.actors:
                yield "it is held by a lock that is missing"
        if record.parked or keys.PARKED + key in names:
            parked = list(self._claims.parked_at(record))
            yield from _compare("locks and atomics that wait", len(parked), record.parked)
            for place, owner in parked:
                if (claim := self._claims.get(owner)) is None or claim.parked != (address, place):
                    yield "a lock or an atomic that waits for it is missing"
        for message in kept_messages(self._tables, record):
            if message.is_ask and message.sender is not None:
                self._asks.add(message.sender)
                if self._claims.get(message.sender) is None:
                    yield "the claim of a run that waits for it is missing"
        is_indexed = record.due is not None and (
            store.get(keys.ELAPSED, keys.ALARM_KEY.pack(record.due, record.number)) is not None
        )
        needs_alarm = record.due is not None or (record.next_timer is not None and not record.busy)
        if (needs_alarm and not is_indexed) or (record.busy and store.get(keys.BUSY, key) is None):
            yield "no engine would wake it"

    def _indexes(self) -> Iterator[str]:
        tallies: dict[str, list[int]] = defaultdict(lambda: [0, 0, 0])
        for address, (record, _) in self._records.scan():
            if self._records.address_of(record.number) != address:
                self._flawed.add(address)
                yield f"{actor_label(address)}: it cannot be found by its number"
            for place, more in enumerate((1, bool(record.reason), record.failed)):
                tallies[address[0]][place] += more
        counts = self._records.counts()
        for name in dict.fromkeys(chain(tallies, counts)):
            if counts.get(name) != ActorCounts(*tallies[name]):
                yield f"the counts of the actors of {name!r} are wrong"

    def _all_claims(self) -> Iterator[str]:
        for claim in self._claims.all():
            for address in claim.actors:
                if address not in self._flawed and (flaw := self._claim_flaw(claim, address)):
                    yield f"{actor_label(address)}: {flaw}"

    def _claim_flaw(self, claim: ActorClaim, address: Address) -> str | None:
        owner, stored = claim.owner, self._records.get(address)
        if claim.kind == "ask":
            return None if owner in self._asks else "a message that a run waits for is missing"
        if claim.is_granted and (stored is None or stored.record.holder != owner):
            return "it has forgotten a lock that holds it"
        if claim.parked is not None and claim.parked[0] == address:
            table = keys.PARKED + (stored.record.number if stored else 0).to_bytes(8)
            if self._store.get(table, claim.parked[1]) is None:
                return "it has forgotten a lock or an atomic that waits for it"
        if claim.kind == "lock" and not (self._transit.releases(owner) or self._is_wanted(owner)):
            return "it has a lock whose run is closed or missing"
        return None

    def _is_wanted(self, lock: CallRef) -> bool:
        record = self._tables.record(lock.number)
        if record is None or not record.status.is_open or record.run != lock.run:
            return False
        return lock.call in (RunState.of(self._tables.history(lock.number, lock.run)).locks or ())

    def _methods(self) -> Iterator[str]:
        for number, record in self._tables.records():
            if (tie := record.method) is None or not (tie.is_kept and record.status.is_open):
                continue
            stored = self._records.get(address := (tie.actor, tie.id))
            if address not in self._flawed and (stored is None or stored.record.running != number):
                yield f"{actor_label(address)}: it has forgotten its running method {record.id!r}"
