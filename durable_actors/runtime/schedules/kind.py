"""Schedules as a kind of actor. One is a row with an alarm, so it has no history to grow."""

from __future__ import annotations

from itertools import islice, takewhile
from typing import Any

import msgspec

from durable_actors.model import requests
from durable_actors.model.errors import AlreadyExists, BadValue, DurableError, NotFound, Refused
from durable_actors.model.info import Firing
from durable_actors.model.limits import MAX_NAME_BYTES
from durable_actors.model.payloads import encoding
from durable_actors.model.ports import Reply
from durable_actors.runtime.hosting.cache import Cache, Kind
from durable_actors.runtime.hosting.protocol import Ask, Handlers, Hosted, Wake
from durable_actors.runtime.instances import starts
from durable_actors.runtime.schedules import firing
from durable_actors.runtime.tables.keys import WALL
from durable_actors.runtime.tables.messages import ScheduledRunEnded
from durable_actors.runtime.tables.rows import Schedule
from durable_actors.runtime.turn.effects import SetAlarm
from durable_actors.runtime.turn.room import FIRING, LARGE
from durable_actors.runtime.turn.services import Services
from durable_actors.runtime.visibility import describe

#: What an instance's id adds to its schedule's.
_SUFFIX_BYTES = len("@2000-01-01T00:00:00.000000Z")


class ScheduleActor(Hosted):
    def __init__(
        self, services: Services, handlers: Handlers, number: int, cache: Cache, schedule: Schedule
    ) -> None:
        super().__init__(services, handlers, number)
        self.cache, self.schedule, schedule.number = cache, schedule, number
        self.is_deleted = False
        self._stored, self._stored_due = msgspec.msgpack.encode(schedule), schedule.due
        self._stored_arguments = schedule.arguments

    def advance(self, message: object = None) -> None:
        if not self.is_deleted:
            firing.advance(self.cache, self.schedule)

    def flush(self) -> None:
        due = None if self.is_deleted else self.schedule.due
        if due != self._stored_due:
            self.tables.move_alarm(WALL, self.number, self._stored_due, due)
            self._stored_due = due
            if due is not None:
                self.batch.add(SetAlarm(WALL, due, self.number))
        if not self.is_deleted and (row := msgspec.msgpack.encode(self.schedule)) != self._stored:
            arguments = self.schedule.arguments
            self.tables.put_schedule(self.schedule, arguments != self._stored_arguments)
            self._stored, self._stored_arguments = row, arguments


def ahead_of_clock(services: Services) -> list[int]:
    """The schedules to wake because the wall clock has gone back."""
    now = services.batch.now
    return [each.number for each in services.tables.schedules() if firing.is_ahead(each, now)]


def _load(cache: Cache, number: int) -> ScheduleActor | None:
    schedule = cache.services.tables.schedule(number)
    return None if schedule is None else cache.build(ScheduleActor, number, cache, schedule)


def _route_request(cache: Cache, request: Any, reply: Reply) -> None:
    services, is_create = cache.services, isinstance(request, requests.CreateSchedule)
    if is_create:
        if len(request.id.encode()) > MAX_NAME_BYTES - _SUFFIX_BYTES:
            raise BadValue(f"a schedule's id has at most {MAX_NAME_BYTES - _SUFFIX_BYTES} bytes")
        call = requests.NewInstance(
            request.id, request.workflow, request.arguments, 0, request.home
        )
        starts.check_call(services, call)
        request.timetable = request.timetable.checked(services.batch.now.wall)
    number = services.tables.schedule_number(request.id)
    actor = None if number is None else cache.get(ScheduleActor, number)
    if actor is None and is_create:
        _admit(services, request.arguments)
        now, plan = round(services.batch.now.wall, 3), _plan(request)
        blank = Schedule(0, request.id, "", b"", *plan, now, now, spent=[(now, now)])
        blank.seed = services.random.randbytes(16)
        actor = cache.create(ScheduleActor, cache, blank)
        services.tables.put_schedule_id(request.id, actor.number)
    if actor is None:
        raise NotFound(f"there is no schedule {request.id!r}")
    actor.tell(Ask(request, reply))


def _admit(services: Services, arguments: bytes, copies: int = 1) -> None:
    """A request that writes much is refused before it can make the commit of others fail."""
    if (size := len(arguments) * copies) >= LARGE:
        services.tables.admit(size)


def _route_list(cache: Cache, request: requests.ListSchedules, reply: Reply) -> None:
    """The list shows all that was asked before it. One actor may pass a request to a new one."""
    while waiting := [actor for actor in cache.touched(ScheduleActor) if actor.inbox]:
        for actor in waiting:
            actor.run()
            actor.flush()
    cache.services.batch.answer(request, reply, describe.schedules(cache.services.tables))


def _route_end(cache: Cache, message: ScheduledRunEnded) -> None:
    if (actor := cache.get(ScheduleActor, message.schedule)) is not None:
        actor.tell(message)


def _on_ask(actor: ScheduleActor, ask: Ask) -> None:
    try:
        if actor.is_deleted:  # since it was told, so the id is free or another's
            return _route_request(actor.cache, ask.request, ask.reply)
        answer = _REQUESTS[type(ask.request)](actor, ask.request)
    except DurableError as error:
        answer = requests.rejection(error)
    actor.batch.answer(ask.request, ask.reply, answer)


def _plan(source: requests.CreateSchedule | Schedule) -> tuple[Any, Any, Any]:
    return source.timetable, source.overlap, source.catch_up


def _on_create(actor: ScheduleActor, request: requests.CreateSchedule) -> None:
    schedule, services = actor.schedule, actor.services
    if schedule.workflow:  # or it is new
        same = services.registry.workflows[request.workflow].parameters.same
        # The key or the blob of the old arguments may be lost, and a replacement is the cure.
        is_unsure = request.replace and encoding.is_encoded(schedule.arguments)
        if not is_unsure and (
            _plan(schedule) == _plan(request)
            and schedule.workflow == request.workflow
            and encoding.same(services.settings.codec, same, schedule.arguments, request.arguments)
        ):
            return
        if not request.replace:
            raise AlreadyExists(
                f"schedule {request.id!r} exists already and differs; "
                "pass replace=True to change it"
            )
        if schedule.arguments != request.arguments:
            _admit(services, request.arguments)
        if schedule.timetable != request.timetable:
            schedule.last = max(schedule.last, actor.batch.now.wall)
    schedule.workflow, schedule.arguments = request.workflow, request.arguments
    schedule.expected = services.registry.workflows[request.workflow].parameters.digest
    schedule.timetable, schedule.overlap, schedule.catch_up = _plan(request)
    actor.advance()


def _on_pause(actor: ScheduleActor, request: requests.PauseSchedule) -> None:
    schedule = actor.schedule
    if schedule.is_paused and not request.is_paused:
        schedule.last = max(schedule.last, actor.batch.now.wall)  # a pause is not caught up
    schedule.is_paused = request.is_paused
    actor.advance()


def _on_trigger(actor: ScheduleActor, request: requests.TriggerSchedule) -> Firing:
    schedule, nominal = actor.schedule, actor.batch.now.wall
    while firing.has_fired(actor.cache, schedule, nominal):
        nominal += 1e-6
    overlap = request.overlap or schedule.overlap
    _admit(actor.services, schedule.arguments, firing.starts_at_once(schedule, overlap))
    firing.fire(actor.cache, schedule, nominal, overlap)
    fired = schedule.recent[-1]
    actor.advance()
    return fired


def _on_backfill(actor: ScheduleActor, request: requests.BackfillSchedule) -> int:
    schedule, most = actor.schedule, firing.MAX_QUEUED
    if request.start >= (end := min(request.end, actor.batch.now.wall)):
        return 0
    times = schedule.timetable.after(request.start - 1e-6, schedule.anchor)
    nominals = list(islice(takewhile(lambda time: time < end, times), most + 1))
    if len(nominals) + len(schedule.queued) > most:
        raise Refused(f"a schedule queues at most {most:,} firings; backfill a shorter span")
    nominals = [time for time in nominals if not firing.has_fired(actor.cache, schedule, time)]
    overlap = request.overlap or firing.keeping_all(schedule.overlap)
    starts_now = len(nominals) if overlap == "allow" else firing.starts_at_once(schedule, overlap)
    _admit(actor.services, schedule.arguments, min(starts_now, len(nominals)))
    for nominal in nominals:
        firing.fire(actor.cache, schedule, nominal, overlap)
    actor.advance()
    return len(nominals)


def _on_delete(actor: ScheduleActor, request: requests.DeleteSchedule) -> None:
    actor.tables.delete_schedule(actor.schedule)
    actor.is_deleted = True
    actor.services.room.withdraw(actor.number, FIRING)


def _on_run_ended(actor: ScheduleActor, message: ScheduledRunEnded) -> None:
    if message.number in actor.schedule.running:
        actor.schedule.running.remove(message.number)
        actor.advance()


_REQUESTS: Handlers = {
    requests.CreateSchedule: _on_create,
    requests.PauseSchedule: _on_pause,
    requests.TriggerSchedule: _on_trigger,
    requests.BackfillSchedule: _on_backfill,
    requests.DeleteSchedule: _on_delete,
}

SCHEDULES = Kind(
    ScheduleActor,
    handlers={Ask: _on_ask, Wake: ScheduleActor.advance, ScheduledRunEnded: _on_run_ended},
    load=_load,
    requests={**dict.fromkeys(_REQUESTS, _route_request), requests.ListSchedules: _route_list},
    messages={ScheduledRunEnded: _route_end},
)
