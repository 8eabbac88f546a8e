"""Screenfuls of instances and of history, whose cost does not grow with the store."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.actors.changes import MethodCall
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.info import HistoryEvent, Info
from durable_actors.model.requests import Browse, BrowseHistory, HistoryScreen, Position, Screen
from durable_actors.runtime.clock import Now
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import actor_screens, describe, history, listing

_INSTANCES = 50
_ID_SCAN = 5_000
#: Waits are worked out from a whole history, so a list has them only for one this short.
_SHORT_HISTORY = 200
_EVENTS = 200
#: Of the calls in a lock or an atomic, so many are shown, and arguments of up to this size.
_CALLS, _ARGUMENT_BYTES = 10, 2_000
_BYTES = 4 * 1024 * 1024
#: How many entries and events before a screen are searched for the commands that it settles.
_LOOK_BACK_ENTRIES, _LOOK_BACK_EVENTS = 300, 20_000


def instances(
    tables: Tables[Any], request: Browse, now: Now, is_offered: describe.IsOffered
) -> Screen:
    following: int | str | None
    if request.prefix:
        found, following = _by_id(tables, request)
    else:
        found, following = listing.matching(tables, request.filter, _INSTANCES)
    return Screen([_glance(tables, *each, now, is_offered) for each in found], following)


def _by_id(tables: Tables[Any], request: Browse) -> tuple[list[tuple[int, Record]], str | None]:
    found: list[tuple[int, Record]] = []
    for seen, (name, number) in enumerate(tables.ids(max(request.prefix, request.id or ""))):
        if not name.startswith(request.prefix):
            break
        if len(found) == _INSTANCES or seen == _ID_SCAN:
            return found, name
        if listing.matches(record := describe.record_of(tables, number), request.filter):
            found.append((number, record))
    return found, None


def _glance(
    tables: Tables[Any], number: int, record: Record, now: Now, is_offered: describe.IsOffered
) -> Info:
    run_state = None
    if record.status.is_open:
        with contextlib.suppress(StoreDamaged):  # describing that one instance reports it
            run_state = _short_run_state(tables.history(number, record.run))
    activities = (
        describe.activities_of(tables, number, record, run_state)
        if run_state and record.busy
        else []
    )
    return describe.describe(tables, number, record, run_state, activities, now, is_offered)


def _short_run_state(entries: Iterator[events.Entry]) -> RunState | None:
    read, count = [], 0
    for entry in entries:
        read.append(entry)
        if (count := count + len(entry.events)) > _SHORT_HISTORY:
            return None
    return RunState.of(read)


def screen_of_history(tables: Tables[Any], request: BrowseHistory) -> HistoryScreen:
    run = history.run_number(tables, request)
    actors: dict[int, list[MethodCall]] = {}
    backwards = _noting_actors(_backwards(tables, request.number, run, request.before), actors)
    shown: list[HistoryEvent] = []
    size, earlier = 0, None
    for position, event, wall in backwards:
        if (item := history.shown(event, describe.moment(wall))) is not None:
            shown.append(item)
            size += len(item.packed_value or item.packed_arguments or b"")
        if len(shown) == _EVENTS or size >= _BYTES:
            earlier = position if any(position) else None
            break
    shown.reverse()
    commands = _commands(shown, backwards, earlier[0]) if earlier else []
    calls = {each.call for each in (*shown, *commands)}
    actors = {call: each for call, each in actors.items() if call in calls}
    ties = actor_screens.ties_of(tables, request.number, describe.record_of(tables, request.number))
    return HistoryScreen(shown, commands, run, earlier, actors, ties)


_BLOCK = 8
_Backwards = Iterator[tuple[Position, events.Event, float]]


def _backwards(tables: Tables[Any], number: int, run: int, before: Position | None) -> _Backwards:
    end = tables.history_length(number, run), 0
    last, offset = min(before or end, end)
    block: list[events.Entry] = []
    for index in range(last if offset else last - 1, -1, -1):
        if not block:  # a large value is read from the one before it, so a few go together
            first = max(index - _BLOCK + 1, 0)
            block = list(islice(tables.history(number, run, first), index + 1 - first))
        entry = block.pop()
        count = min(offset, len(entry.events)) if index == last else len(entry.events)
        for place in reversed(range(count)):
            yield (index, place), entry.events[place], entry.wall


def _noting_actors(backwards: _Backwards, actors: dict[int, list[MethodCall]]) -> _Backwards:
    for item in backwards:
        if isinstance(event := item[1], events.ActorsCalled):
            most = _ARGUMENT_BYTES if event.kind == "atomic" else 0
            actors[event.call] = [
                call if len(call.arguments) <= most else replace(call, arguments=b"")
                for call in event.calls[:_CALLS]
            ]
        yield item


def _commands(shown: list[HistoryEvent], backwards: _Backwards, start: int) -> list[HistoryEvent]:
    begun = {event.call for event in shown if event.kind.endswith(("_scheduled", "_started"))}
    wanted = {event.call for event in shown if event.call and event.kind != "value_recorded"}
    wanted -= begun
    found: list[HistoryEvent] = []
    for (index, _), event, wall in islice(backwards, _LOOK_BACK_EVENTS):
        if not wanted or start - index > _LOOK_BACK_ENTRIES:
            break
        if isinstance(event, events.Opening) and event.call in wanted:
            wanted.remove(event.call)
            item = history.shown(event, describe.moment(wall))
            assert item is not None
            found.append(
                HistoryEvent(item.kind, item.time, item.name, item.call, item.line, item.detail)
            )
    return found[::-1]
