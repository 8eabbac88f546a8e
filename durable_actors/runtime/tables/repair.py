"""Checks that each instance in a store is whole, and rebuilds all that is derived from them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from msgspec.structs import replace

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import ChildScheduled
from durable_actors.model.info import Status
from durable_actors.runtime.clock import Now
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.backlog import MISSING, Backlog
from durable_actors.runtime.tables.keys import WALL, backlog_holder
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Meta, Record
from durable_actors.runtime.tables.writing import WritableTables

_COMMIT_EVERY = 1_000
_BEHIND = "it was paused when its store was salvaged, as {}; check it, then resume it"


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
    damaged: set[int],
    is_incomplete: bool,
    on_lost: Callable[[str, str], None],
    on_paused: Callable[[str], None],
) -> int:
    """Make a store that has only sound rows fit to run. Returns how many instances it keeps.

    `damaged` are instances that are known to have lost a row. With `is_incomplete`, any may have.
    """
    kept, latest = 0, Now(0.0, 0.0, 0.0)
    owners, backlogs = tables.owners(), tables.backlogs()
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
                if doubt := _doubt(tables, RunState.of(history), is_incomplete):
                    notes = [*record.notes, _BEHIND.format(doubt)]
                    record = replace(record, is_paused=True, status=Status.PAUSED, notes=notes)
                    on_paused(record.id)
            tables.put_record(number, None, record)
            tables.put_id(record.id, number)
            tables.note_created(number, number, record.created)
        if count % _COMMIT_EVERY == 0:
            tables.store.commit()
            tables.store.fold()
    schedules = tables.schedules()
    if is_incomplete and not (owners or schedules):
        raise StoreDamaged("no instance or schedule in the store can be reached; restore a backup")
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
    BlobReferences(tables.store).recount({0, *holders})  # messages hold theirs as number 0
    meta = tables.meta() or Meta(latest, 0)
    numbers = chain(owners, (schedule.number for schedule in schedules), [meta.last_number])
    tables.put_meta(Meta(meta.now, max(numbers)))
    tables.store.commit()
    return kept


def _doubt(tables: Tables[Any], run_state: RunState, is_incomplete: bool) -> str | None:
    # Children have higher numbers, so those that are kept have their ids by now.
    for command, _ in run_state.open.values():
        if isinstance(command, ChildScheduled) and tables.number_of(command.id) is None:
            return f"its child {command.id!r} was lost"
    return "its latest events may be lost" if is_incomplete else None
