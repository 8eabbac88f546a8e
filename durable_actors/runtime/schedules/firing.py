"""When a schedule fires, and what it does about runs that overlap or were missed.

`last` follows the clock, backwards too, so that a clock that was years ahead does not silence the
schedule, as one high-water mark would. No time fires twice, because `spent` covers all that have.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator
from itertools import islice, pairwise, takewhile
from typing import Any

from msgspec.structs import replace

from durable_actors.model import ids
from durable_actors.model.errors import BadValue
from durable_actors.model.events import Created
from durable_actors.model.info import Firing, Overlap
from durable_actors.model.logs import is_private
from durable_actors.model.options import NO_OPTIONS
from durable_actors.runtime.clock import Now
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import starts
from durable_actors.runtime.tables.messages import StopScheduled
from durable_actors.runtime.tables.rows import Record, Schedule
from durable_actors.runtime.turn.room import FIRING, cost_of_instance
from durable_actors.runtime.visibility import describe

MAX_QUEUED = 1_000
RECENT = 20
MAX_SPANS = 8
#: With `catch_up="none"`, a firing that is later than this was missed. The loop may take a minute
#: to notice a step of the clock.
ON_TIME = 90.0


class _NoRoom(Exception):
    """The store has no room for the schedule's next instance."""


def advance(cache: Cache, schedule: Schedule) -> None:
    """Start what waits its turn, fire what is due, and work out when to look again.

    Without room for an instance, the schedule alone waits. Its alarm stays overdue for the next
    engine, and its times are then caught up as if no engine had run.
    """
    services, now, due = cache.services, cache.services.batch.now.wall, schedule.due
    has_waited = services.room.withdraw(schedule.number, FIRING) is not None
    try:
        _advance(cache, schedule)
    except _NoRoom:
        schedule.due = min(due or now, now)
        services.room.claim(schedule.number, FIRING, _cost(schedule), None)
        if not has_waited:
            news = "schedule %r waits until the store has %s free bytes for its next instance"
            services.batch.log(logging.ERROR, news, schedule.id, f"{_cost(schedule):,}")


def _cost(schedule: Schedule) -> int:
    return cost_of_instance(len(schedule.arguments))


def _take_room(cache: Cache, schedule: Schedule) -> None:
    if cache.services.room.is_rationed and not cache.services.room.take(_cost(schedule)):
        raise _NoRoom


def _advance(cache: Cache, schedule: Schedule) -> None:
    services, schedule.due = cache.services, None
    if is_ahead(schedule, services.batch.now):
        schedule.last = services.batch.now.wall
    # With no engine nothing fires, since the workflow's options and version are not known.
    while schedule.queued and not schedule.running and not services.is_offline:
        _take_room(cache, schedule)
        _start(cache, schedule, schedule.queued.pop(0))
    try:
        if not schedule.is_paused:
            is_offline = services.is_offline
            schedule.due = (
                next(_unspent(schedule), None) if is_offline else _catch_up(cache, schedule)
            )
    except BadValue as error:
        schedule.is_paused = True
        services.batch.log(logging.ERROR, "schedule %r is paused: %s", schedule.id, error)


def is_ahead(schedule: Schedule, now: Now) -> bool:
    """Whether the wall clock has gone back to before the last time that it has dealt with."""
    if now.wall >= schedule.anchor:
        return now.wall < schedule.last
    # A time before its creation is not believed after a boot, as the clock may have no battery,
    # nor if a correction would then catch up on everything since.
    return now.wall < schedule.last and now.floor is None and schedule.catch_up != "all"


def _catch_up(cache: Cache, schedule: Schedule) -> float | None:
    """Fire what is due, and return when to look again."""
    now, timetable = cache.services.batch.now.wall, schedule.timetable
    if schedule.catch_up == "all":
        room = MAX_QUEUED - len(schedule.queued) - len(schedule.running)
        times = takewhile(lambda time: time <= now, _unspent(schedule))
        nominals = list(islice(times, max(room, 0)))
        for nominal in nominals:
            was_missed = len(nominals) > 1 or now - nominal > ON_TIME
            overlap = keeping_all(schedule.overlap) if was_missed else schedule.overlap
            _fire_by_clock(cache, schedule, nominal, overlap)
            _spend(schedule, nominal, now)
            schedule.last = nominal
        if room <= 0:
            return None  # the end of a run brings us back
    elif (latest := timetable.latest(schedule.last, now, schedule.anchor)) is not None:
        # A clock that went back and was corrected has missed nothing from before the schedule.
        was_missed = schedule.catch_up == "latest" and not latest < schedule.anchor <= now
        is_wanted = was_missed or now - latest <= ON_TIME
        if is_wanted and _spent_until(schedule, latest) is None:
            _fire_by_clock(cache, schedule, latest, schedule.overlap)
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


def keeping_all(overlap: Overlap) -> Overlap:
    """Whoever asks for many past firings wants them run, not skipped or cancelled."""
    return "allow" if overlap == "allow" else "queue"


def starts_at_once(schedule: Schedule, overlap: Overlap) -> bool:
    return overlap == "allow" or not (schedule.running or schedule.queued)


def _fire_by_clock(cache: Cache, schedule: Schedule, nominal: float, overlap: Overlap) -> None:
    if starts_at_once(schedule, overlap):
        _take_room(cache, schedule)
    fire(cache, schedule, nominal, overlap)


def fire(cache: Cache, schedule: Schedule, nominal: float, overlap: Overlap) -> None:
    if starts_at_once(schedule, overlap):
        _start(cache, schedule, nominal)
    elif overlap == "skip" or (overlap == "queue" and len(schedule.queued) >= MAX_QUEUED):
        _remember(cache, schedule, nominal, "skipped")
    else:
        if overlap == "cancel":
            for earlier in schedule.queued:
                _remember(cache, schedule, earlier, "skipped")
            schedule.queued.clear()
            for number in schedule.running:
                cache.services.outbox.post(StopScheduled(number))
        schedule.queued.append(nominal)
        _remember(cache, schedule, nominal, "queued")


def _start(cache: Cache, schedule: Schedule, nominal: float) -> None:
    services, instance_id = cache.services, _instance_id(schedule, nominal)
    if services.tables.number_of(instance_id) is not None:
        return _remember(cache, schedule, nominal, "skipped")
    # Without its workflow, the instance is blocked until an engine has it.
    known = services.registry.workflows.get(schedule.workflow)
    options, version = (known.options, known.version) if known else (NO_OPTIONS, 0)
    run_id = ids.scheduled_run(
        nominal, schedule.id, schedule.workflow, schedule.anchor, schedule.seed
    )
    created = Created(schedule.workflow, schedule.arguments, run_id, 0.0, options)
    created.version, created.expected = version, schedule.expected
    if schedule.seed and is_private(services.settings.codec):
        created.salt = schedule.seed
    record = Record(instance_id, schedule.workflow, created.run_id, services.batch.now.wall)
    tags = {"schedule": schedule.id, "scheduled_for": describe.moment(nominal).isoformat()}
    record = replace(record, schedule=schedule.number, tags=tags)
    schedule.running.append(starts.create(cache, record, created).number)
    _remember(cache, schedule, nominal, "started", instance_id)


def _remember(
    cache: Cache,
    schedule: Schedule,
    nominal: float,
    outcome: Any,
    instance_id: str | None = None,
) -> None:
    firing = Firing(
        describe.moment(nominal),
        describe.moment(cache.services.batch.now.wall),
        outcome,
        instance_id,
    )
    others = [known for known in schedule.recent if known.nominal != firing.nominal]
    schedule.recent = [*others, firing][-RECENT:]


def has_fired(cache: Cache, schedule: Schedule, nominal: float) -> bool:
    known = cache.services.tables.number_of(_instance_id(schedule, nominal))
    return known is not None or nominal in schedule.queued


def _instance_id(schedule: Schedule, nominal: float) -> str:
    return f"{schedule.id}@{describe.moment(nominal).isoformat().replace('+00:00', 'Z')}"
