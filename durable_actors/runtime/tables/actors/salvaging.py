"""Makes the actors that a salvage has copied fit to run, and ties them to their runs again.

An actor that has lost something of its own keeps the rest, and is blocked until it is resumed. One
that has lost its record or its state is left empty and blocked, so that no message takes it for a
new one. One that has only lost the run that held it is freed, as if that had been terminated.

A run whose call or lock is lost is paused. Such a call fails, as nobody would ever answer it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice

from msgspec.structs import replace

from durable_actors.model.actors.changes import Address, actor_label
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import ActorsCalled, CallFailed
from durable_actors.model.failures.failure import Failure
from durable_actors.runtime.clock import Now
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors import checks, outcomes, table_rows
from durable_actors.runtime.tables.actors.claims import ActorClaim, Claims
from durable_actors.runtime.tables.actors.inboxes import ActorMessage, FailedMessage, Inbox
from durable_actors.runtime.tables.actors.records import (
    ActorRecord,
    ActorRecords,
    DamagedState,
    StoredActor,
    key_of,
)
from durable_actors.runtime.tables.messages import Settle
from durable_actors.runtime.tables.rows import CallRef, Meta, MethodRef, Record
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.store.store import Store

_PAGE = 1_000
_IN_DOUBT = "it was damaged when its store was salvaged ({}); check it, then resume or delete it"
_LOST_CALL = "the call was lost when the store was salvaged, and may or may not have taken effect"


class ActorSalvage:
    """Tell it of each instance that is kept, and then call `rebuild`."""

    def __init__(self, tables: WritableTables, on_actor: Callable[[str, str], None]) -> None:
        self._tables, self._store, self._on_actor = tables, tables.store, on_actor
        self._records, self._claims = ActorRecords(tables), Claims(tables)
        self._transit = checks.InTransit(tables)
        self._meta = tables.meta() or Meta(Now(0.0, 0.0, 0.0), 0)
        self.kept, self.last_number = 0, self._meta.last_number
        self.holders_of_blobs: set[int] = set()
        #: When the earliest alarm or delayed message is due.
        self.first_timer: float | None = None
        #: The instances to pause, by number, each with the reason.
        self.doubts: dict[int, str] = {}
        #: Of the open runs: the calls of actors that no actor is known to have yet, and the locks.
        self._calls: dict[CallRef, str] = {}
        self._locks: set[CallRef] = set()
        #: The instances of methods that no actor is known to need yet, and whether each is open.
        self._methods: dict[int, tuple[MethodRef, bool]] = {}
        #: The locks and atomics that stand, and the keys of the messages that have not ended.
        self._standing: set[CallRef] = set()
        self._parked: dict[Address, list[ActorClaim]] = {}
        self._tokens: set[bytes] = set()

    def note_run(self, number: int, record: Record, run_state: RunState) -> None:
        for call, (command, _) in run_state.open.items():
            if isinstance(command, ActorsCalled):
                self._calls[CallRef(number, record.run, call)] = command.name
        self._locks.update(CallRef(number, record.run, call) for call in run_state.locks or ())

    def note_instance(self, number: int, record: Record) -> None:
        if record.method is not None and record.method.is_kept:
            self._methods[number] = record.method, record.status.is_open

    def rebuild(self, unread: set[Address], last_number: int) -> None:
        """`unread` are actors with a damaged record, and `last_number` is the highest of others."""
        self._save()
        names = checks.tables_by_actor(self._store)
        self.last_number = max([self.last_number, last_number, *names])
        lost = self._find_lost(unread)
        self._store.drop(keys.ADDRESSES)
        self._review_claims(lost)
        for address, stored in self._all():
            if address not in lost:
                self._mend(address, stored, names.pop(stored.record.number, set()))
                self.kept += 1
        for address, (number, why) in lost.items():
            self._drop_rows(number, names.pop(number, set()))
            self._on_actor("/".join(address), f"it is lost, as {why}")
            # Under a new number, so that no run of the old actor can be taken for one of this.
            record = ActorRecord(self._new_number())
            self._put_in_doubt(record, f"all of it is lost, as {why}")
            self._records.put(address, None, StoredActor(record, None))
        for number, rest in names.items():
            self._drop_rows(number, rest)
            self._on_actor(f"number {number}", "it is lost, as its record and its id are")
        self._release_runs()
        self._forget_keys()
        self._save()

    def _save(self) -> None:
        self._store.commit()
        self._store.fold()

    def _new_number(self) -> int:
        self.last_number += 1
        return self.last_number

    def _pages(self, table: bytes) -> Iterator[list[tuple[bytes, bytes]]]:
        """The store may be written to between two of them."""
        start = b""
        while page := list(islice(self._store.scan(table, start), _PAGE)):
            yield page
            start = page[-1][0] + b"\0"
            if self._store.has_changes:
                self._save()

    def _all(self) -> Iterator[tuple[Address, StoredActor]]:
        for page in self._pages(keys.ACTORS):
            for key, _ in page:
                stored = self._records.get(address := keys.address_in(key))
                assert stored is not None
                yield address, stored

    def _find_lost(self, unread: set[Address]) -> dict[Address, tuple[int, str]]:
        """Each with its number, or with 0 if that is lost too."""
        numbers = dict.fromkeys(sorted(unread), 0)
        for key, value in self._store.scan(keys.ADDRESSES):
            self.last_number = max(self.last_number, int.from_bytes(key))
            if self._store.get(keys.ACTORS, value) is None:
                numbers[keys.address_in(value)] = int.from_bytes(key)
        lost = {address: (number, "its record is") for address, number in numbers.items()}
        for address, (record, state) in self._records.scan():
            self.last_number = max(self.last_number, record.number)
            lost.pop(address, None)  # the journal had a newer record
            if isinstance(state, DamagedState):
                lost[address] = record.number, "its state is"
        return lost

    def _drop_rows(self, number: int, names: set[bytes]) -> None:
        for name in names:
            if name.startswith(keys.STATES):
                self._store.put(keys.STATES, name[1:], None)
            else:
                self._store.drop(name)
        if number:
            self._drop_streams(number)

    def _drop_streams(self, number: int) -> None:
        self._store.drop(keys.STREAMS + number.to_bytes(8))

    def _review_claims(self, lost: dict[Address, tuple[int, str]]) -> None:
        """Those of asks are made anew from their messages."""
        claims = list(self._claims.all())
        self.last_number = max([self.last_number, *(claim.order for claim in claims)])
        for claim in claims:
            if claim.kind == "ask":
                self._claims.delete(claim.owner)
            elif lost.keys().isdisjoint(claim.actors) and self._stands(claim):
                self._standing.add(claim.owner)
                if claim.parked is not None:
                    self._calls.pop(claim.owner, None)
                    self._parked.setdefault(claim.parked[0], []).append(claim)
                if claim.message is not None:
                    self._note_key(None, claim.message)
            else:
                self._claims.delete(claim.owner)

    def _stands(self, claim: ActorClaim) -> bool:
        owner, transit = claim.owner, self._transit
        if claim.kind == "lock" and not (owner in self._locks or transit.releases(owner)):
            return False
        if not claim.is_granted:
            return claim.parked is not None and self._records.get(claim.parked[0]) is not None
        if owner in self._calls and owner not in transit.calls:  # its run has never heard of it
            return False
        holders = (
            stored and stored.record.holder for stored in map(self._records.get, claim.actors)
        )
        return all(holder == owner for holder in holders)

    def _note_key(self, address: Address | None, message: ActorMessage) -> None:
        if message.key is not None:
            self._tokens.add(outcomes.token_of(address, message.key, message.is_kept))

    def _mend(self, address: Address, stored: StoredActor, names: set[bytes]) -> None:
        record, inbox = stored.record, Inbox(self._tables, stored.record)
        if flaws := list(checks.own_flaws(self._tables, stored, names)):
            self._recount(record, inbox, names)
            self._put_in_doubt(record, flaws[0])
        if record.running is not None:
            flaws += self._review_method(address, record, inbox)
        if record.holder is not None and record.holder not in self._standing:
            inbox.unlock()
            flaws.append("it is freed of a lock that is lost, whose work may be half done")
        if keys.PARKED + record.number.to_bytes(8) in names:
            self._store.drop(keys.PARKED + record.number.to_bytes(8))
        record.parked = 0
        for claim in self._parked.pop(address, ()):
            is_held = claim.kind == "atomic" and inbox.is_from_holder(claim.owner)
            self._claims.park(claim, address, record, is_held)
        self._note_messages(address, record, inbox)
        if record.has_streams or record.running:
            self.holders_of_blobs.add(record.number)
            if any(self._store.scan(keys.STREAMS + record.number.to_bytes(8))):
                self._tables.move_expiring(keys.STREAMS, record.number, 0.0)
        elif names:
            self.holders_of_blobs.add(record.number)
        if (timer := record.next_timer) is not None:
            self.first_timer = timer if self.first_timer is None else min(timer, self.first_timer)
            record.due = timer if record.due is None else min(timer, record.due)
        record.busy = record.busy or bool(flaws or record.queued or record.parked)
        if stored.state is not None or record.is_in_use:
            self._records.put(address, None, stored)
        else:
            self._store.put(keys.ACTORS, key_of(address), None)
            self.kept -= 1
        if flaws:
            self._on_actor("/".join(address), "; ".join(flaws))

    def _put_in_doubt(self, record: ActorRecord, why: str) -> None:
        record.is_in_doubt, record.busy, record.reason = True, True, _IN_DOUBT.format(why)

    def _recount(self, record: ActorRecord, inbox: Inbox[Store], names: set[bytes]) -> None:
        """Make the record say what its actor still has."""
        tables, store, number = self._tables, self._store, record.number.to_bytes(8)
        inbox.close_gaps()
        if record.holder is None:
            inbox.unlock()
        if record.running is None or not inbox.positions()[2]:
            inbox.set_running(None, None)
        self._recount_timers(record, inbox)
        serials = [int.from_bytes(key) for key, _ in store.scan(keys.FAILED + number)]
        record.failed, record.serial = len(serials), max([record.serial, *serials])
        known = {table_rows.name_of(record.number, name): name for name in record.lengths or ()}
        lengths = {table: checks.count(tables, name) for name, table in known.items()}
        record.lengths = {table: length for table, length in lengths.items() if length} or None
        for name in names - known.keys():
            if name.startswith(keys.ROWS):
                store.drop(name)
        if not checks.has_whole_streams(tables, record.number):
            self._drop_streams(record.number)
            tables.pipeline.references.let_go(record.number)
            record.has_streams = False
        record.revision += 1  # so that no failed method is redriven against other rows

    def _recount_timers(self, record: ActorRecord, inbox: Inbox[Store]) -> None:
        """The names of alarms are made anew from their messages, of which the latest counts."""
        store, number = self._store, record.number.to_bytes(8)
        timers = {key: each.alarm for key, each in checks.all_timers(self._tables, record)}
        due = [each.alarm for _, each in inbox.waiting() if each.alarm and inbox.is_set(each.alarm)]
        named = {name: keys.ALARM_KEY.pack(0.0, serial) for name, serial in due}
        for key, alarm in sorted(timers.items(), key=lambda each: each[0][8:]):
            record.serial = max(record.serial, keys.ALARM_KEY.unpack(key)[1])
            if alarm is not None:
                if (older := named.get(alarm[0])) in timers:
                    store.put(keys.TIMERS + number, older, None)
                named[alarm[0]] = key
        store.drop(keys.ALARMS + number)
        for name, key in named.items():
            store.put(keys.ALARMS + number, name.encode(), key)
        record.alarms, record.delayed = len(named), sum(not alarm for alarm in timers.values())
        record.next_timer = keys.ALARM_KEY.unpack(min(timers))[0] if timers else None

    def _review_method(
        self, address: Address, record: ActorRecord, inbox: Inbox[Store]
    ) -> list[str]:
        assert record.running is not None
        tie, is_open = self._methods.get(record.running, (None, False))
        if record.running in self._transit.ends or (
            tie is not None and tie.number == record.number and is_open
        ):
            self._methods.pop(record.running, None)
            if is_open and record.is_in_doubt:
                self.doubts[record.running] = f"its {actor_label(address)} was damaged"
            return []
        message, now = inbox.running(), self._meta.now
        inbox.set_running(None, None)
        lost = f"its running method {message.method!r} is lost, and its calls and tells stand"
        failure = Failure.of(StoreDamaged(f"{actor_label(address)} was salvaged: {lost}"))
        if message.key is not None:
            token = outcomes.token_of(address, message.key, message.is_kept)
            outcomes.write(self._tables, token, message.is_kept, now, failure)
        if not message.is_ask:
            # With its history lost, a redrive would repeat its calls. This one is refused.
            key = message.key if message.is_kept else None
            kept = replace(message, sender=None, key=key, is_again=True)
            inbox.add_failed(FailedMessage(kept, failure, now.wall, None))
        return [lost]

    def _note_messages(self, address: Address, record: ActorRecord, inbox: Inbox[Store]) -> None:
        asks = []
        for message in checks.kept_messages(self._tables, record):
            self._note_key(address, message)
            if message.is_ask and message.sender is not None:
                asks.append(message.sender)
        for sender in asks:
            self._calls.pop(sender, None)
            self._claims.put(ActorClaim(sender, "ask", self._new_number(), [address]))
        for _, failed in inbox.failed() if record.failed else ():
            number = self._tables.number_of(failed.instance_id) if failed.instance_id else None
            if number in self._methods and not self._methods[number][1]:
                del self._methods[number]

    def _release_runs(self) -> None:
        """Deal with all that still waits for an actor, or is kept for one, which has lost it."""
        tables, position = self._tables, self._tables.last_message()
        for number, (tie, is_open) in self._methods.items():
            record = tables.record(number)
            assert record is not None
            if is_open:
                self.doubts[number] = (
                    f"its {actor_label((tie.actor, tie.id))} has lost it, and will not get its "
                    "changes"
                )
            if is_open or not self._is_redriven(tie):
                tables.put_record(
                    number, record, replace(record, method=replace(tie, is_kept=False))
                )
        for lock in self._locks - self._standing - self._transit.calls:
            self.doubts[lock.number] = "its lock was lost, and no longer holds its actors"
        failure = Failure.of(StoreDamaged(_LOST_CALL))
        for call, name in self._calls.items():
            if call not in self._transit.calls:
                self.doubts[call.number] = f"its call of {name!r} was lost, and fails"
                settle = Settle(call.number, call.run, CallFailed(call.call, failure))
                tables.put_message(position := position + 1, settle)

    def _is_redriven(self, tie: MethodRef) -> bool:
        """Whether a failed method's message may be back in its actor's inbox."""
        stored = self._records.get((tie.actor, tie.id))
        waiting = checks.kept_messages(self._tables, stored.record) if stored else ()
        return any(message.is_again for message in waiting)

    def _forget_keys(self) -> None:
        """The key of a message that was lost while it waited is free, so a repeat is taken."""
        has_keys = False
        for page in self._pages(keys.MESSAGE_KEYS):
            for token, _ in page:
                known = outcomes.read(self._tables, token)
                if known and known.ending == "running" and token not in self._tokens:
                    self._store.put(keys.MESSAGE_KEYS, token, None)
                else:
                    has_keys = True
        self._tables.move_expiring(keys.KEYS, 0, 0.0 if has_keys else None)
