"""Checks that each instance in a store is whole, and rebuilds all that is derived from them.

`actors/checks.py` and `actors/salvaging.py` do the same for actors.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import ChildScheduled
from durable_actors.model.info import Status
from durable_actors.runtime.clock import Now
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.salvaging import ActorSalvage
from durable_actors.runtime.tables.backlog import MISSING, Backlog
from durable_actors.runtime.tables.keys import WALL, backlog_holder
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Meta, Record
from durable_actors.runtime.tables.writing import WritableTables

_COMMIT_EVERY = 1_000
#: A loss in these tables shows in the accounts of an actor, or in the history of a run.
_ACCOUNTED_FOR = (*keys.ACTOR_TABLES, keys.CLAIMS)
_BEHIND = "it was paused when its store was salvaged, as {}; check it, then resume it"


@dataclass
class Losses:
    """What is known of the rows that a salvage could not read."""

    #: The numbers of those that have lost a row.
    owners: set[int] = field(default_factory=set)
    #: The actors whose own record is among them.
    addresses: set[Address] = field(default_factory=set)
    #: Some row is lost whose key is not known, so anything may have lost one.
    is_incomplete: bool = False

    def note(self, key: bytes | None) -> None:
        if key is None:
            self.is_incomplete = True
        elif key.startswith(keys.ACTORS):
            self.addresses.add(keys.address_in(key[1:]))
        elif (owner := keys.owner_of(key)) is not None:
            self.owners.add(owner)
        elif key and not (keys.is_derived(key) or key.startswith(_ACCOUNTED_FOR)):
            self.is_incomplete = True

    def consequences(self, has_actors: bool) -> Iterator[str]:
        """Those that cannot be laid at any one actor's door."""
        if self.is_incomplete and has_actors:
            yield "any actor may lack its latest changes, as after a restore"
        if 0 in self.owners:
            yield "the key of a message to an actor is lost, so a repeat of it is taken again"


def is_worth_salvaging(key: bytes) -> bool:
    """The actors' addresses are rebuilt too, but first they name those that are lost."""
    return key.startswith(keys.ADDRESSES) or not keys.is_derived(key)


def flaw_of(tables: Tables[Any], number: int, record: Record) -> str | None:
    """What is wrong with an instance's histories, if anything."""
    try:
        for run in range(record.oldest_run, record.run + 1):
            RunState.of(tables.history(number, run))
            is_open = run == record.run and record.status.is_open
            if (tables.closing(number, run) is None) != is_open:
                return f"the history of its run {run} does not fit its status"
        if record.backlog is not None and not Backlog(tables, record.backlog).is_whole():
            return MISSING
    except StoreDamaged as damage:
        return str(damage)
    return None


def flaws(tables: Tables[Any]) -> Iterator[tuple[str, str]]:
    """The id and flaw of each instance that has one."""
    for number, record in tables.records():
        if flaw := flaw_of(tables, number, record):
            yield record.id, flaw
        elif tables.number_of(record.id) != number:
            yield record.id, "it cannot be found by its id"


def rebuild(
    tables: WritableTables,
    losses: Losses,
    on_lost: Callable[[str, str], None],
    on_paused: Callable[[str], None],
    on_actor: Callable[[str, str], None],
) -> tuple[int, int]:
    """Make a store that has only sound rows fit to run. Counts its instances and its actors."""
    kept, latest = 0, Now(0.0, 0.0, 0.0)
    damaged, is_incomplete = losses.owners, losses.is_incomplete
    owners, backlogs = tables.owners(), tables.backlogs()
    actors, paused = ActorSalvage(tables, on_actor), set[int]()
    for count, number in enumerate(sorted(owners, reverse=True), 1):
        record = tables.record(number)
        if record is None:
            on_lost(f"number {number}", "its record is lost")
            tables.drop_rows_of(number)
        elif (
            flaw := "a part of it is damaged"
            if number in damaged or record.backlog in damaged
            else flaw_of(tables, number, record)
        ):
            on_lost(record.id, flaw)
            tables.drop_rows_of(number)
        elif tables.number_of(record.id) is not None:  # its purge was lost, and its id is taken
            tables.drop_rows_of(number)
        else:
            kept += 1
            if record.status.is_open:
                history = list(tables.history(number, record.run))
                if history[-1].elapsed >= latest.elapsed:
                    latest = Now(history[-1].wall, history[-1].elapsed, 0.0)
                actors.note_run(number, record, run_state := RunState.of(history))
                if doubt := _doubt(tables, run_state, is_incomplete):
                    record = _paused(record, doubt)
                    paused.add(number)
                    on_paused(record.id)
            tables.put_record(number, None, record)
            actors.note_instance(number, record)
            _requeue_expiring(tables, number)
            tables.put_id(record.id, number)
            tables.note_created(number, number, record.created)
        if count % _COMMIT_EVERY == 0:
            tables.store.commit()
            tables.store.fold()
    schedules = tables.schedules()
    actors.rebuild(losses.addresses, max([0, *owners, *(each.number for each in schedules)]))
    if is_incomplete and not (owners or schedules or actors.kept):
        raise StoreDamaged("no instance, actor or schedule can be reached; restore a backup")
    for number, doubt in actors.doubts.items():
        record = tables.record(number)
        assert record is not None
        tables.put_record(number, record, _paused(record, doubt))
        if number not in paused:
            on_paused(record.id)
    for schedule in schedules:
        records = ((number, tables.record(number)) for number in schedule.running)
        schedule.running = [
            number for number, record in records if record and record.status.is_open
        ]
        schedule.due = None if schedule.is_paused else 0.0
        tables.move_alarm(WALL, schedule.number, None, schedule.due)
        tables.put_schedule_id(schedule.id, schedule.number)
        tables.put_schedule(schedule)
    holders = {number for number, _ in tables.records()} | {each.number for each in schedules}
    in_use = {record.backlog for _, record in tables.records() if record.backlog is not None}
    for number in backlogs - in_use:
        tables.drop_backlog(number)
    holders.update(map(backlog_holder, in_use))
    holders.update(actors.holders_of_blobs)
    BlobReferences(tables.store).recount({0, *holders})  # messages hold theirs as number 0
    if not latest.wall and actors.first_timer is not None:
        latest = Now(time.time(), actors.first_timer, 0.0)  # or all alarms would be due at once
    meta = tables.meta() or Meta(latest, 0)
    tables.put_meta(Meta(meta.now, actors.last_number))
    tables.store.commit()
    return kept, actors.kept


def _paused(record: Record, doubt: str) -> Record:
    """As the transition `SetPause` does, it ends no block."""
    status = record.status if record.status is Status.BLOCKED else Status.PAUSED
    notes = [*record.notes, _BEHIND.format(doubt)]
    return replace(record, is_paused=True, status=status, notes=notes)


def _requeue_expiring(tables: WritableTables, number: int) -> None:
    for kind in (keys.KEYS, keys.STREAMS):
        if (oldest := tables.store.get(kind + number.to_bytes(8), b"")) is not None:
            tables.move_expiring(kind, number, keys.uptime_in(oldest))


def _doubt(tables: Tables[Any], run_state: RunState, is_incomplete: bool) -> str | None:
    # Children have higher numbers, so those that are kept have their ids by now.
    for command, _ in run_state.open.values():
        if isinstance(command, ChildScheduled) and tables.number_of(command.id) is None:
            return f"its child {command.id!r} was lost"
    return "its latest events may be lost" if is_incomplete else None
