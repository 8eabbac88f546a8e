"""Turns a stored history into the events that clients are shown."""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from typing import Any

import msgspec

from durable_actors.model import events
from durable_actors.model.errors import NotFound, StoreDamaged
from durable_actors.model.info import HistoryEvent
from durable_actors.model.requests import (
    BrowseHistory,
    EntryPage,
    HistoryPage,
    ReadEntries,
    ReadHistory,
)
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.visibility import describe

_PAGE_EVENTS = 2_000
_PAGE_BYTES = 4 * 1024 * 1024

Fields = dict[str, Any]


def _timer(event: events.TimerStarted) -> Fields:
    until = f"until {describe.moment(event.seconds).isoformat()}"
    return {"detail": until if event.wall else f"for {event.seconds:g} s"}


def _closed(event: events.Closed) -> Fields:
    value = {"completed": "packed_value", "continued": "packed_arguments"}.get(event.ending)
    return {"kind": event.ending, "detail": event.reason, **({value: event.value} if value else {})}


def _actors(event: events.ActorsCalled) -> Fields:
    arguments = _arguments(event.calls[0]) if event.kind in ("ask", "tell") else {}
    return {"kind": f"{event.kind}_scheduled", "detail": describe.actors_in(event), **arguments}


def _arguments(event: Any) -> Fields:
    return {"packed_arguments": event.arguments}


def _value(event: Any) -> Fields:
    return {"packed_value": event.value}


def _nothing(event: object) -> Fields:
    return {}


#: Each event's kind, and its fields besides `name`, `call`, `line` and `failure`. The kinds that
#: begin with "call_" get their subject and name from the client, which has seen the command.
_SHOWN: dict[type, tuple[str, Callable[[Any], Fields]]] = {
    events.Created: ("created", lambda event: {"name": event.workflow, **_arguments(event)}),
    events.Started: ("started", _nothing),
    events.CallCompleted: ("call_completed", _value),
    events.CallFailed: ("call_failed", lambda event: {"detail": f"attempt {event.attempts}"}),
    events.CallCancelled: ("call_cancelled", _nothing),
    events.TimerFired: ("timer_fired", _nothing),
    events.SignalReceived: ("signal_received", _value),
    events.SignalQueued: ("signal_queued", _nothing),
    events.SignalRead: ("signal_received", _value),
    events.CancelRequested: ("cancel_requested", lambda event: {"detail": event.cause}),
    events.ActivityScheduled: ("activity_scheduled", _arguments),
    events.ChildScheduled: (
        "child_scheduled",
        lambda event: {"detail": event.id, **_arguments(event)},
    ),
    events.TimerStarted: ("timer_started", _timer),
    events.ReceiveStarted: ("receive_started", _nothing),
    events.SignalSent: ("send_scheduled", lambda event: {"detail": event.target, **_value(event)}),
    events.ActorsCalled: ("", _actors),
    events.WorkflowTold: (
        "tell_scheduled",
        lambda event: {"detail": event.id or "", **_arguments(event)},
    ),
    events.ValueRecorded: ("value_recorded", _value),
    events.CancelCall: ("call_cancel_requested", _nothing),
    events.SignalTaken: ("signal_taken", _nothing),
    events.SignalSetAside: ("signal_set_aside", lambda event: {"detail": event.reason}),
    events.SignalReturned: ("signal_returned", _nothing),
    events.WaitStarted: ("condition_started", _nothing),
    events.WaitEnded: ("condition_met", _nothing),
    events.UpdateAccepted: (
        "update_accepted",
        lambda event: {"detail": event.key, **_arguments(event)},
    ),
    events.UpdateCompleted: (
        "update_completed",
        lambda event: {"detail": event.key, "packed_value": event.value or None},
    ),
    events.PatchMarked: ("patch_marked", _nothing),
    events.Undoing: ("undoing", _nothing),
    events.UndosRedriven: ("undos_redriven", _nothing),
    events.Redriven: ("redriven", _nothing),
    events.Closed: ("", _closed),
}


def shown(event: events.Event, time: datetime) -> HistoryEvent | None:
    """None for a mark that only the engine has a use for."""
    if type(event) not in _SHOWN or (isinstance(event, events.SignalRead) and not event.signal):
        return None
    kind, particulars = _SHOWN[type(event)]
    fields = {name: getattr(event, name) for name in _COMMON if hasattr(event, name)}
    return HistoryEvent(time=time, **{"kind": kind, **fields, **particulars(event)})


def read(tables: Tables[Any], request: ReadHistory) -> HistoryPage:
    run = run_number(tables, request)
    page: list[HistoryEvent] = []
    size = 0
    for index, entry in enumerate(tables.history(request.number, run, request.start)):
        if len(page) >= _PAGE_EVENTS or size >= _PAGE_BYTES:
            return HistoryPage(page, run, request.start + index)
        time = describe.moment(entry.wall)
        for event in entry.events:
            if (item := shown(event, time)) is not None:
                page.append(item)
                size += len(item.packed_value or item.packed_arguments or b"")
    if not page and not request.start:
        raise StoreDamaged(f"the history of run {run} is missing from the store")
    return HistoryPage(page, run, None)


def read_entries(tables: Tables[Any], request: ReadEntries) -> EntryPage:
    run = run_number(tables, request)
    entries: list[events.Entry] = []
    size = 0
    for entry in tables.history(request.number, run, request.start):
        if size >= _PAGE_BYTES:
            return EntryPage(entries, run, request.start + len(entries))
        entries.append(entry)
        size += len(msgspec.msgpack.encode(entry))
    return EntryPage(entries, run, None)


_COMMON = ("name", "call", "line", "failure")


def run_number(tables: Tables[Any], request: ReadHistory | ReadEntries | BrowseHistory) -> int:
    record, wanted = describe.record_of(tables, request.number), request.run
    if wanted is None:
        return record.run
    if isinstance(wanted, str):
        numbers = {run.run_id: run.number for run in describe.runs(tables, request.number)}
        wanted = numbers.get(wanted, 0)
    if not record.oldest_run <= wanted <= record.run:
        raise NotFound(
            f"instance {record.id!r} has no run {request.run!r}; it has the histories of runs "
            f"{record.oldest_run} to {record.run}"
        )
    return wanted
