"""Turns what is stored into what clients are shown."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from durable_actors.model import events, queues, tasks
from durable_actors.model.actors.changes import actor_label
from durable_actors.model.errors import NotFound, StoreDamaged
from durable_actors.model.events import Closed
from durable_actors.model.info import EngineStatus, Info, RunInfo, ScheduleInfo, Status, Wait
from durable_actors.model.payloads import encoding
from durable_actors.model.requests import Outcome, Ref
from durable_actors.runtime.clock import Now, corrected
from durable_actors.runtime.run_state import RunState, set_aside_note
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.backlog import Backlog
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import PendingActivity, Record, Schedule
from durable_actors.store import folder

#: Whether some worker offers an activity on a queue, or with "" on any.
IsOffered = Callable[[str, str], bool]


_RESULTS_BYTES = 1024 * 1024


def moment(wall: float) -> datetime:
    return datetime.fromtimestamp(min(max(wall, 0), 2.5e11), UTC)


def record_of(tables: Tables[Any], number: int) -> Record:
    if (record := tables.record(number)) is None:
        raise purged()
    return record


def record_at(tables: Tables[Any], ref: Ref) -> Record:
    if (record := record_of(tables, ref.number)).created != ref.created:
        raise purged()
    return record


def purged() -> NotFound:
    return NotFound("the instance has been purged or replaced, or its store has")


def lookup(tables: Tables[Any], instance_id: str) -> int:
    if (number := tables.number_of(instance_id)) is None:
        raise NotFound(f"there is no instance {instance_id!r}")
    return number


def outcome(record: Record, closed: Closed) -> Outcome:
    return Outcome(
        record.status,
        record.workflow,
        closed.value,
        closed.failure,
        record.reason,
        record.attempts,
        record.version,
    )


def stored_outcome(tables: Tables[Any], number: int, record: Record) -> Outcome:
    if record.status.is_open:
        return Outcome(record.status, record.workflow, reason=record.reason)
    if (closing := tables.closing(number, record.run)) is None:
        raise StoreDamaged(f"the end of instance {record.id!r} is missing from the store")
    return outcome(record, closing[0])


def results(tables: Tables[Any], refs: list[Ref]) -> list[Outcome]:
    found: list[Outcome] = []
    size = 0
    with contextlib.suppress(StoreDamaged):  # it is reported to whoever asks for that one
        for ref in refs:
            record = tables.record(ref.number)
            if record is None or record.created != ref.created:
                break
            if record.status is not Status.COMPLETED or size > _RESULTS_BYTES:
                break
            result = stored_outcome(tables, ref.number, record)
            if encoding.is_encoded(result.value):  # only its own reader is to fetch a blob
                break
            found.append(result)
            size += len(result.value)
    return found


def activities_of(
    tables: Tables[Any], number: int, record: Record, run_state: RunState | None
) -> list[PendingActivity]:
    """The pending activities of an instance: those stored, and those in its history alone."""
    activities = {
        (pending.run, pending.command.call): pending
        for pending in tables.pending_activities(number)
    }
    rules = run_state.created.rules if run_state else 0
    for call, (command, since) in run_state.open.items() if run_state else ():
        if isinstance(command, events.ActivityScheduled) and (record.run, call) not in activities:
            activities[record.run, call] = PendingActivity(
                record.run, record.run_id, command, since, rules=rules
            )
    return [activities[key] for key in sorted(activities)]


def describe(
    tables: Tables[Any],
    number: int,
    record: Record,
    run_state: RunState | None,
    activities: Iterable[PendingActivity],
    now: Now,
    is_offered: IsOffered,
) -> Info:
    waits = [_activity_wait(tables, pending, now, is_offered) for pending in activities]
    timeout = None
    if run_state is not None:
        waits += _waits(run_state, now)
        timeout = run_state.times_out_at() if record.status.is_open else None
    unread, set_aside, notes = signals_left(tables, record, run_state)
    return Info(
        id=record.id,
        workflow=record.workflow,
        status=record.status,
        reason=_legible(record.reason),
        run=record.run,
        run_id=record.run_id,
        created=moment(record.created),
        closed=None if record.closed is None else moment(record.closed),
        parent_id=record.parent_id,
        waiting_on=waits,
        unread_signals=unread,
        set_aside_signals=set_aside,
        notes=list(map(_legible, record.notes + notes)),
        calls_done=run_state.calls_done if run_state else record.calls_done,
        version=record.version,
        is_paused=record.is_paused,
        tags=dict(record.tags),
        packed_memo=dict(record.memo),
        packed_progress=tables.progress(number),
        deadline=None if timeout is None else moment(now.wall_of(timeout)),
    )


def _legible(text: str) -> str:
    return (
        "(this cannot be read without the store's codec and its key)"
        if encoding.is_encoded(text)
        else text
    )


def signals_left(
    tables: Tables[Any], record: Record, run_state: RunState | None
) -> tuple[dict[str, int], dict[str, int], list[str]]:
    """How many are unread and set aside, by name, and notes that the record does not have yet."""
    unread = run_state.unread_counts() if run_state else dict(record.unread)
    set_aside = run_state.set_aside_counts() if run_state else dict(record.set_aside)
    notes = run_state.set_aside_notes() if run_state else []
    for queue in () if record.backlog is None else Backlog(tables, record.backlog).queues():
        if queue.count > queue.set_aside:
            unread[queue.name] = unread.get(queue.name, 0) + queue.count - queue.set_aside
        if queue.set_aside:
            if queue.name not in set_aside:
                notes.append(set_aside_note(queue.reason))
            set_aside[queue.name] = set_aside.get(queue.name, 0) + queue.set_aside
    return unread, set_aside, notes


def unreadable(damage: StoreDamaged) -> str:
    return f"its history cannot be read: {damage}"


def describe_stored(
    tables: Tables[Any], number: int, record: Record, now: Now, is_offered: IsOffered
) -> Info:
    try:
        run_state = (
            RunState.of(tables.history(number, record.run)).correct(tables.credits())
            if record.status.is_open
            else None
        )
    except StoreDamaged as damage:
        tables.unreadable.add(number)
        run_state, record = None, replace(record, status=Status.BLOCKED, reason=unreadable(damage))
    activities = activities_of(tables, number, record, run_state) if record.busy else []
    return describe(tables, number, record, run_state, activities, now, is_offered)


def status(tables: Tables[Any]) -> EngineStatus:
    counts = {status: tables.count(status) for status in Status}
    size, actors = tables.store.file_size(), ActorRecords(tables).counts()
    most = folder.max_size_of(tables.store.path)
    return EngineStatus(False, counts, size, most, damage=tables.damage(), actors=actors)


def schedules(tables: Tables[Any]) -> list[ScheduleInfo]:
    return sorted(map(_schedule, tables.schedules()), key=lambda info: info.id)


def _schedule(schedule: Schedule) -> ScheduleInfo:
    timetable = schedule.timetable
    return ScheduleInfo(
        id=schedule.id,
        workflow=schedule.workflow,
        cron=timetable.cron,
        every=timetable.every,
        tz=timetable.zone,
        overlap=schedule.overlap,
        catch_up=schedule.catch_up,
        paused=schedule.is_paused,
        next=None if schedule.due is None else moment(schedule.due),
        running=len(schedule.running),
        queued=len(schedule.queued),
        recent=schedule.recent,
    )


def runs(tables: Tables[Any], number: int) -> list[RunInfo]:
    record, found = record_of(tables, number), []
    for run in range(record.oldest_run, record.run + 1):
        created, wall = tables.creation(number, run)
        closing = tables.closing(number, run)
        closed, ending = (moment(closing[1]), closing[0].ending) if closing else (None, None)
        found.append(
            RunInfo(
                run, created.run_id, created.workflow, created.attempt, moment(wall), closed, ending
            )
        )
    return found


def on_queue(name: str, queue: str, is_offered: IsOffered) -> str:
    """The end of "no worker offers it", with the cure, if the queue may be the reason."""
    if queue == queues.DEFAULT and not is_offered(name, ""):
        return ""
    return f" on the queue {queue!r}; give a worker that has it {queues.how_to_serve(queue)}"


def _activity_wait(
    tables: Tables[Any], pending: PendingActivity, now: Now, is_offered: IsOffered
) -> Wait:
    command, limit = pending.command, pending.command.options.total_timeout
    if pending.is_cancelling:
        detail = "it was asked to stop"
    elif not is_offered(command.name, queue := command.options.queue):
        detail = f"no worker offers this activity{on_queue(command.name, queue, is_offered)}"
    elif tasks.is_unfit(pending.failure):
        detail = "it does not fit the worker's code; start a worker with the caller's"
    else:
        detail = f"it was lost {pending.losses} times" if pending.losses > 1 else ""
    return Wait(
        "activity",
        command.name,
        command.line,
        None
        if limit is None
        else moment(now.wall_of(corrected(pending.since, tables.credits()) + limit)),
        detail,
        pending.attempt,
        None if pending.not_before is None else moment(now.wall_of(pending.not_before)),
        pending.failure,
    )


def actors_in(command: events.ActorsCalled) -> str:
    addresses = list(dict.fromkeys((call.actor, call.id) for call in command.calls))
    more = f" and {len(addresses) - 5:,} more" if len(addresses) > 5 else ""
    return ", ".join(map(actor_label, addresses[:5])) + more


def _waits(run_state: RunState, now: Now) -> Iterator[Wait]:
    if run_state.started_at is None:
        due = moment(now.wall_of(run_state.starts_at))
        yield Wait("start", run_state.created.workflow, "", due, attempt=run_state.created.attempt)
    for call, (command, since) in run_state.open.items():
        if isinstance(command, events.TimerStarted):
            wall = command.seconds if command.wall else now.wall_of(since + command.seconds)
            yield Wait("timer", "sleep", command.line, moment(wall))
        elif (
            isinstance(command, events.ReceiveStarted | events.WaitStarted)
            and call not in run_state.muted
        ):
            limit = command.timeout
            deadline = None if limit is None else moment(now.wall_of(since + limit))
            if isinstance(command, events.ReceiveStarted):
                yield Wait("signal", command.name, command.line, deadline)
            else:
                yield Wait("condition", "wait_until", command.line, deadline)
        elif isinstance(command, events.ChildScheduled):
            yield Wait("child", command.name, command.line, detail=f"instance {command.id!r}")
        elif isinstance(command, events.ActorsCalled):
            kind: Any = "lock" if command.kind == "lock" else "actor"
            yield Wait(kind, command.name, command.line, detail=actors_in(command))
        elif isinstance(command, events.WorkflowTold):
            yield Wait("send", command.name, command.line, detail="to start it")
        elif isinstance(command, events.SignalSent):
            yield Wait("send", command.name, command.line, detail=f"to {command.target!r}")
