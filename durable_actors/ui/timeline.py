"""A screenful of history as rows: a call and its outcome are one bar, anything else is a mark."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NamedTuple

from durable_actors.model.info import HistoryEvent, Info, Wait
from durable_actors.model.requests import HistoryScreen

_CALLS = {
    "activity_scheduled": "activity",
    "child_scheduled": "child",
    "timer_started": "timer",
    "receive_started": "receive",
    "send_scheduled": "send",
    "condition_started": "condition",
    "ask_scheduled": "ask",
    "tell_scheduled": "tell",
    "atomic_scheduled": "atomic",
    "lock_scheduled": "lock",
}
_OUTCOMES = {
    "call_completed": "completed",
    "call_failed": "failed",
    "call_cancelled": "cancelled",
    "timer_fired": "completed",
    "signal_taken": "completed",
    "condition_met": "completed",
}
#: Calls that a cancel ends at once, with no further event.
_LOCAL = ("timer", "receive", "condition")
_ENDINGS = ("completed", "failed", "cancelled", "terminated")
#: In hundredths of the track, so that an instant can still be seen.
_THINNEST = 1.2


@dataclass
class Row:
    kind: str
    name: str
    events: list[HistoryEvent] = field(default_factory=list)
    #: "open", "held", "mark", "timed out" or an ending; "unsettled" if this screen does not tell.
    state: str = "mark"
    end: datetime | None = None
    #: The attempt of an activity that is still open.
    wait: Wait | None = None
    #: How long it took, if it is a call whose start and end are known.
    seconds: float | None = None
    left: float = 0
    width: float = 0

    @property
    def first(self) -> HistoryEvent:
        return self.events[0]


class Timeline(NamedTuple):
    rows: list[Row]
    start: datetime
    seconds: float


def build(screen: HistoryScreen, info: Info, is_latest: bool) -> Timeline:
    now, rows = datetime.now(UTC), _rows([*screen.commands, *screen.events])
    if not rows:
        return Timeline([], now, 0)
    is_live = is_latest and info.status.is_open
    start = min(row.first.time for row in rows)
    end = max(screen.events[-1].time, now if is_live else start)
    seconds = max((end - start).total_seconds(), 0.001)
    waits = [wait for wait in info.waiting_on if wait.kind == "activity"][-len(rows) :]
    for row in reversed(rows):
        if row.state == "unsettled" and is_live:
            row.state = "open"
            # Waits are in the order of their calls, and these rows are the latest calls.
            if row.kind == "activity" and waits and waits[-1].name == row.name:
                row.wait = waits.pop()
        elif row.state == "held" and is_latest and not is_live:
            row.state = "completed"  # the end of its run has freed it
        length = ((row.end or end) - row.first.time).total_seconds()
        if row.first.kind in _CALLS and row.state != "unsettled":
            row.seconds = length
        row.width = min(max(100 * length / seconds, _THINNEST), 100)
        row.left = min(100 * (row.first.time - start).total_seconds() / seconds, 100 - row.width)
    return Timeline(rows, start, seconds)


def _rows(events: list[HistoryEvent]) -> list[Row]:
    rows: list[Row] = []
    calls: dict[int | None, Row] = {}
    for event in events:
        if event.kind in _CALLS:
            row = calls[event.call] = Row(_CALLS[event.kind], event.name, state="unsettled")
            rows.append(row)
        elif event.call in calls:
            row = calls[event.call]
        elif event.call and event.kind in _OUTCOMES:
            row = calls[event.call] = Row("call", event.name or f"number {event.call}")
            rows.append(row)
        else:
            kind = "signal" if event.kind == "signal_received" else event.kind.replace("_", " ")
            state = event.kind if event.kind in _ENDINGS else "mark"
            rows.append(row := Row(kind, event.name, state=state, end=event.time))
        row.events.append(event)
        if row.kind == "lock" and event.kind == "call_completed":
            row.state = "held"  # its bar goes on until it is given up
        elif row.kind == "lock" and event.kind == "call_cancel_requested":
            row.state, row.end = "completed" if row.state == "held" else "cancelled", event.time
        elif event.call and event.kind in _OUTCOMES:
            is_late = event.kind == "timer_fired" and row.kind in ("receive", "condition")
            row.state, row.end = "timed out" if is_late else _OUTCOMES[event.kind], event.time
        elif event.kind == "call_cancel_requested" and row.kind in _LOCAL and row.end is None:
            row.state, row.end = "cancelled", event.time
    return rows
