"""Schedules: starting a workflow at nominal times on the wall clock.

A schedule has a number from the same series as instances, and an alarm like theirs. `last` follows
the clock, backwards too, so that a clock that was years ahead does not silence the schedule. No
time fires twice, because `spent` covers all that have fired.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from itertools import islice, pairwise, takewhile
from typing import Any

from durable_actors.model import requests
from durable_actors.model.errors import AlreadyExists, BadValue, NotFound, Refused
from durable_actors.model.events import Created
from durable_actors.model.info import Firing, Overlap
from durable_actors.model.limits import MAX_NAME_BYTES
from durable_actors.model.options import NO_OPTIONS
from durable_actors.model.payloads import encoding
from durable_actors.model.requests import NewInstance
from durable_actors.runtime.clock import Now
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import starts
from durable_actors.runtime.tables.keys import WALL
from durable_actors.runtime.tables.messages import ScheduledRunEnded, StopScheduled
from durable_actors.runtime.tables.rows import Record, Schedule
from durable_actors.runtime.turn.services import Turn
from durable_actors.runtime.visibility import describe

MAX_QUEUED = 1_000
RECENT = 20
MAX_SPANS = 8
#: With `catch_up="none"`, a firing that is later than this was missed. The loop may take a minute
#: to notice a step of the clock.
ON_TIME = 90.0
#: What an instance's id adds to its schedule's.
_SUFFIX_BYTES = len("@2000-01-01T00:00:00.000000Z")

log = logging.getLogger("durable_actors.engine")


def create(cache: Cache, request: requests.CreateSchedule) -> None:
    turn = cache.turn
    if len(request.id.encode()) > MAX_NAME_BYTES - _SUFFIX_BYTES:
        raise BadValue(f"a schedule's id has at most {MAX_NAME_BYTES - _SUFFIX_BYTES} bytes")
    definition, _ = starts.check_call(
        turn, NewInstance(request.id, request.workflow, request.arguments, home=request.home)
    )
    plan = (request.timetable.checked(turn.now.wall), request.overlap, request.catch_up)
    schedule = turn.tables.schedule_named(request.id)
    if schedule is None:
        now = round(turn.now.wall, 3)
        schedule = Schedule(cache.new_number(), request.id, "", b"", *plan, now, now)
        schedule.spent = [(now, now)]
    elif (
        (schedule.timetable, schedule.overlap, schedule.catch_up) == plan
        and schedule.workflow == request.workflow
        and encoding.same(
            turn.settings.codec, definition.parameters.same, schedule.arguments, request.arguments
        )
    ):
        return
    elif not request.replace:
        raise AlreadyExists(
            f"schedule {request.id!r} exists already and differs; pass replace=True to change it"
        )
    elif schedule.timetable != plan[0]:
        schedule.last = max(schedule.last, turn.now.wall)
    schedule.workflow, schedule.arguments = request.workflow, request.arguments
    schedule.timetable, schedule.overlap, schedule.catch_up = plan
    _advance(cache, schedule)


def set_paused(cache: Cache, request: requests.PauseSchedule) -> None:
    schedule = _find(cache, request.id)
    if schedule.is_paused and not request.is_paused:
        schedule.last = max(schedule.last, cache.turn.now.wall)  # a pause is not caught up
    schedule.is_paused = request.is_paused
    _advance(cache, schedule)


def trigger(cache: Cache, request: requests.TriggerSchedule) -> Firing:
    schedule, nominal = _find(cache, request.id), cache.turn.now.wall
    while _has_fired(cache, schedule, nominal):
        nominal += 1e-6
    _fire(cache, schedule, nominal, request.overlap or schedule.overlap)
    firing = schedule.recent[-1]
    _advance(cache, schedule)
    return firing


def backfill(cache: Cache, request: requests.BackfillSchedule) -> int:
    schedule = _find(cache, request.id)
    end = min(request.end, cache.turn.now.wall)
    if request.start >= end:
        return 0
    times = schedule.timetable.after(request.start - 1e-6, schedule.anchor)
    nominals = list(islice(takewhile(lambda time: time < end, times), MAX_QUEUED + 1))
    if len(nominals) + len(schedule.queued) > MAX_QUEUED:
        raise Refused(f"a schedule queues at most {MAX_QUEUED:,} firings; backfill a shorter span")
    nominals = [time for time in nominals if not _has_fired(cache, schedule, time)]
    for nominal in nominals:
        _fire(cache, schedule, nominal, request.overlap or _keeping_all(schedule.overlap))
    _advance(cache, schedule)
    return len(nominals)


def delete(cache: Cache, request: requests.DeleteSchedule) -> None:
    cache.turn.tables.delete_schedule(_find(cache, request.id))


def wake(cache: Cache, number: int) -> None:
    if (schedule := cache.turn.tables.schedule(number)) is not None:
        _advance(cache, schedule)


def ahead_of_clock(turn: Turn) -> list[int]:
    """The schedules to wake because the wall clock has gone back."""
    return [each.number for each in turn.tables.schedules() if _is_ahead(each, turn.now)]


def _is_ahead(schedule: Schedule, now: Now) -> bool:
    if now.wall >= schedule.anchor:
        return now.wall < schedule.last
    # A time before its creation is not believed after a boot, as the clock may have no battery,
    # nor if a correction would then catch up on everything since.
    return now.wall < schedule.last and now.floor is None and schedule.catch_up != "all"


def on_run_ended(cache: Cache, message: ScheduledRunEnded) -> None:
    schedule = cache.turn.tables.schedule(message.schedule)
    if schedule is not None and message.number in schedule.running:
        schedule.running.remove(message.number)
        _advance(cache, schedule)


def _find(cache: Cache, schedule_id: str) -> Schedule:
    if (schedule := cache.turn.tables.schedule_named(schedule_id)) is None:
        raise NotFound(f"there is no schedule {schedule_id!r}")
    return schedule


def _advance(cache: Cache, schedule: Schedule) -> None:
    """Start what waits its turn, fire what is due, set the alarm, and store the schedule."""
    turn, due = cache.turn, None
    if _is_ahead(schedule, turn.now):
        schedule.last = turn.now.wall
    # With no engine nothing fires, since the workflow's options and version are not known.
    while schedule.queued and not schedule.running and not turn.is_offline:
        _start(cache, schedule, schedule.queued.pop(0))
    try:
        if not schedule.is_paused:
            is_offline = turn.is_offline
            due = next(_unspent(schedule), None) if is_offline else _catch_up(cache, schedule)
    except BadValue as error:
        schedule.is_paused = True
        turn.after_commit(log.error, "schedule %r is paused: %s", schedule.id, error)
    if due != schedule.due:
        turn.tables.move_alarm(WALL, schedule.number, schedule.due, due)
        schedule.due = due
        if due is not None:
            turn.after_commit(turn.alarms[WALL].add, due, schedule.number)
    turn.tables.put_schedule(schedule)


def _catch_up(cache: Cache, schedule: Schedule) -> float | None:
    """Fire what is due, and return when to look again."""
    now, timetable = cache.turn.now.wall, schedule.timetable
    if schedule.catch_up == "all":
        room = MAX_QUEUED - len(schedule.queued) - len(schedule.running)
        times = takewhile(lambda time: time <= now, _unspent(schedule))
        nominals = list(islice(times, max(room, 0)))
        for nominal in nominals:
            was_missed = len(nominals) > 1 or now - nominal > ON_TIME
            overlap = _keeping_all(schedule.overlap) if was_missed else schedule.overlap
            _fire(cache, schedule, nominal, overlap)
            _spend(schedule, nominal, now)
            schedule.last = nominal
        if room <= 0:
            return None  # the end of a run brings us back
    elif (latest := timetable.latest(schedule.last, now, schedule.anchor)) is not None:
        is_wanted = schedule.catch_up == "latest" or now - latest <= ON_TIME
        if is_wanted and _spent_until(schedule, latest) is None:
            _fire(cache, schedule, latest, schedule.overlap)
            _spend(schedule, latest, now)
        schedule.last = latest
    return next(_unspent(schedule), None)


def _unspent(schedule: Schedule) -> Iterator[float]:
    """The nominal times after `last` that have yet to fire."""
    times = schedule.timetable.after(schedule.last, schedule.anchor)
    while (nominal := next(times, None)) is not None:
        if (end := _spent_until(schedule, nominal)) is None:
            yield nominal
        else:
            times = schedule.timetable.after(end, schedule.anchor)


def _spent_until(schedule: Schedule, nominal: float) -> float | None:
    return next((end for start, end in schedule.spent if start <= nominal <= end), None)


def _spend(schedule: Schedule, nominal: float, now: float) -> None:
    """Joining spans gives up the times between them, so join the closest two that are past."""
    spans = schedule.spent = sorted([*schedule.spent, (nominal, nominal)])
    if len(spans) > MAX_SPANS:
        gaps = [b[0] - a[1] if b[0] <= now else math.inf for a, b in pairwise(spans)]
        index = gaps.index(min(gaps))
        spans[index : index + 2] = [(spans[index][0], spans[index + 1][1])]


def _keeping_all(overlap: Overlap) -> Overlap:
    """Whoever asks for many past firings wants them run, not skipped or cancelled."""
    return "allow" if overlap == "allow" else "queue"


def _fire(cache: Cache, schedule: Schedule, nominal: float, overlap: Overlap) -> None:
    if overlap == "allow" or not (schedule.running or schedule.queued):
        _start(cache, schedule, nominal)
    elif overlap == "skip" or (overlap == "queue" and len(schedule.queued) >= MAX_QUEUED):
        _remember(cache, schedule, nominal, "skipped")
    else:
        if overlap == "cancel":
            for earlier in schedule.queued:
                _remember(cache, schedule, earlier, "skipped")
            schedule.queued.clear()
            for number in schedule.running:
                cache.turn.post(StopScheduled(number))
        schedule.queued.append(nominal)
        _remember(cache, schedule, nominal, "queued")


def _start(cache: Cache, schedule: Schedule, nominal: float) -> None:
    turn, instance_id = cache.turn, _instance_id(schedule, nominal)
    if turn.tables.number_of(instance_id) is not None:
        return _remember(cache, schedule, nominal, "skipped")
    # Without its workflow, the instance is blocked until an engine has it.
    known = turn.registry.workflows.get(schedule.workflow)
    options, version = (known.options, known.version) if known else (NO_OPTIONS, 0)
    created = Created(schedule.workflow, schedule.arguments, turn.new_id(), 0.0, options)
    created.version = version
    record = Record(instance_id, schedule.workflow, created.run_id, turn.now.wall)
    record.schedule = schedule.number
    record.tags = {"schedule": schedule.id, "scheduled_for": describe.moment(nominal).isoformat()}
    schedule.running.append(cache.create(record, created).number)
    _remember(cache, schedule, nominal, "started", instance_id)


def _remember(
    cache: Cache,
    schedule: Schedule,
    nominal: float,
    outcome: Any,
    instance_id: str | None = None,
) -> None:
    firing = Firing(
        describe.moment(nominal), describe.moment(cache.turn.now.wall), outcome, instance_id
    )
    others = [known for known in schedule.recent if known.nominal != firing.nominal]
    schedule.recent = [*others, firing][-RECENT:]


def _has_fired(cache: Cache, schedule: Schedule, nominal: float) -> bool:
    known = cache.turn.tables.number_of(_instance_id(schedule, nominal))
    return known is not None or nominal in schedule.queued


def _instance_id(schedule: Schedule, nominal: float) -> str:
    return f"{schedule.id}@{describe.moment(nominal).isoformat().replace('+00:00', 'Z')}"


REQUESTS: dict[type, Callable[[Cache, Any], object]] = {
    requests.CreateSchedule: create,
    requests.PauseSchedule: set_paused,
    requests.TriggerSchedule: trigger,
    requests.BackfillSchedule: backfill,
    requests.DeleteSchedule: delete,
}
