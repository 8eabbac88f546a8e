"""What a history says about its run, worked out without the workflow's code.

Each event is applied in the same way when it is recorded and when it is read back. So a blocked
instance still keeps its accounts, and a reader can show what any instance waits for.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Created, Entry, Event, Input, SignalReceived
from durable_actors.runtime.clock import Credit, corrected


class RunState:
    __slots__ = (
        "arguments",
        "calls_done",
        "cancel_requested",
        "children",
        "created",
        "created_at",
        "deadline",
        "entries",
        "events",
        "had_children",
        "held",
        "is_reopened",
        "is_undoing",
        "last_input",
        "locks",
        "muted",
        "open",
        "recalled",
        "returned",
        "set_aside",
        "signals",
        "started_at",
        "starts_at",
        "stopping",
        "unread",
        "updates",
        "wanted",
        "written_at",
    )

    def __init__(self, created: Created, elapsed: float) -> None:
        self.created = created
        #: Those for another attempt, which must not be validated again.
        self.arguments = created.arguments
        self.created_at = elapsed
        self.starts_at = elapsed + created.delay
        self.started_at: float | None = None
        #: The time of the last entry that it was read from. Later ones do not change this.
        self.written_at = elapsed
        self.entries = 0
        self.events = 0
        #: Commands that wait for an input, by call, each with its time on the engine clock.
        self.open: dict[int, tuple[Any, float]] = {}
        #: Receives that no branch is blocked on.
        self.muted: set[int] = set()
        #: The locks that it has asked for and not given up.
        self.locks: set[int] | None = None
        self.children = 0
        self.had_children = False
        self.calls_done = 0
        #: The number of the latest signal.
        self.signals = created.last_signal
        #: These two lack the signals that are in the backlog, which keeps its own accounts.
        self.unread: dict[int, SignalReceived] = {}
        self.set_aside: dict[int, tuple[SignalReceived, str]] = {}
        #: The names of signals that were taken and are unread again. The history has their values.
        self.returned: dict[int, str] | None = None
        #: By their keys, the `Recalled` that no step has taken since.
        self.recalled: dict[int | str, events.Recalled] | None = None
        #: The last step has ended early, for a signal from the backlog.
        self.wanted: events.SignalWanted | None = None
        #: Updates whose handlers have not ended, by key.
        self.updates: dict[str, events.UpdateAccepted] = {}
        #: When `total_timeout` ends.
        self.deadline = created.deadline
        self.last_input: Input | None = None
        self.held: deque[Input] | tuple[()] = ()
        #: Why the workflow was told to stop, and whether a user asked for that at any time.
        self.stopping: Literal["cancel", "timeout"] | None = None
        self.cancel_requested = False
        #: It had closed, and was redriven for its undos.
        self.is_reopened = False
        self.is_undoing = False

    @classmethod
    def of(cls, history: Iterable[Entry], run_state: RunState | None = None) -> RunState:
        """With `run_state`, the history is the rest of the one that this was read from."""
        for entry in history:
            if run_state is None:
                assert isinstance(entry.events[0], Created)
                run_state = cls(entry.events[0], entry.elapsed)
            for event in entry.events:
                APPLY[type(event)](run_state, event, entry.elapsed)
            run_state.events += len(entry.events)
            run_state.entries += 1
            run_state.written_at = entry.elapsed
        if run_state is None:
            raise StoreDamaged("the history of an open instance is missing from the store")
        return run_state

    def correct(self, credits: Sequence[Credit]) -> RunState:
        """Move the waits that began before a downtime was counted, so that it does not end them.

        Not those of activities, whose tasks are known by their times.
        """
        if not credits:
            return self
        created, began = self.created, self.created_at
        if self.starts_at == began + created.delay:
            self.starts_at = corrected(began, credits) + created.delay
        if self.started_at is not None:
            self.started_at = corrected(self.started_at, credits)
        if self.deadline is not None and (total := created.options.total_timeout) is not None:
            if abs(began + created.delay + total - self.deadline) > 1e-3:  # an earlier run set it
                began = self.deadline - total
            self.deadline += corrected(began, credits) - began
        for call, (command, since) in self.open.items():
            if not isinstance(command, events.ActivityScheduled):
                self.open[call] = command, corrected(since, credits)
        return self

    @property
    def waits_to_retry(self) -> bool:
        return self.started_at is None and self.created.attempt > 1

    def held_cancel(self) -> events.CancelRequested | None:
        """It came after the input that the workflow is taking, so it is for the next run."""
        requests = (each for each in self.held if isinstance(each, events.CancelRequested))
        return next((each for each in requests if each.cause == "cancel"), None)

    @property
    def has_heard_cancel(self) -> bool:
        return self.cancel_requested and self.held_cancel() is None

    def times_out_at(self) -> float | None:
        """The earlier of the run's two timeouts. Neither applies once it is stopping."""
        if self.stopping or self.is_reopened:
            return None
        if self.started_at is None or (timeout := self.created.options.timeout) is None:
            return self.deadline
        return min(self.started_at + timeout, self.deadline or float("inf"))

    def untaken(self, history: Iterable[Entry]) -> dict[int, SignalReceived]:
        """By number, the signals outside the backlog that are unread or were set aside."""
        left = self.unread | {
            number: replace(signal, expected=events.NEVER_FITTED)
            for number, (signal, _) in self.set_aside.items()
        }
        if self.returned:
            left |= signals_in(history, self.returned.keys())
        return left

    def count_untaken(self) -> int:
        return len(self.unread) + len(self.set_aside) + len(self.returned or ())

    def unread_counts(self) -> dict[str, int]:
        names = (signal.name for signal in self.unread.values())
        return dict(Counter([*names, *(self.returned or {}).values()]))

    def set_aside_counts(self) -> dict[str, int]:
        return dict(Counter(signal.name for signal, _ in self.set_aside.values()))

    def set_aside_notes(self) -> list[str]:
        reasons = {signal.name: reason for signal, reason in self.set_aside.values()}
        return list(map(set_aside_note, reasons.values()))

    def _ignore(self, event: Event, elapsed: float) -> None:
        pass

    def _start(self, event: events.Started, elapsed: float) -> None:
        self.last_input, self.started_at = event, elapsed

    def _hasten(self, event: events.Hastened, elapsed: float) -> None:
        self.starts_at = elapsed

    def _reopen(self, event: events.UndosRedriven, elapsed: float) -> None:
        self.last_input, self.is_reopened = event, True

    def _recall(self, event: events.Recalled, elapsed: float) -> None:
        self.recalled = {**(self.recalled or {}), event.key: event}

    def _deliver(self, event: events.Delivered, elapsed: float) -> None:
        if self.recalled:
            self.recalled.pop(event.key, None)
        if event.key == 0 and event.value:
            self.arguments = event.value

    def _undo(self, event: events.Undoing, elapsed: float) -> None:
        self.is_undoing = True

    def _open(self, event: events.Opening, elapsed: float) -> None:
        self.open[event.call] = (event, elapsed)

    def _open_child(self, event: events.ChildScheduled, elapsed: float) -> None:
        self.open[event.call] = (event, elapsed)
        self.children += 1
        self.had_children = True

    def _open_actors(self, event: events.ActorsCalled, elapsed: float) -> None:
        self.open[event.call] = (event, elapsed)
        self.had_children |= event.kind == "ask"  # a method's instance is kept as a child is
        if event.kind == "lock":
            self.locks = self.locks or set()
            self.locks.add(event.call)

    def _settle(self, event: events.Settlement, elapsed: float) -> None:
        self.last_input = event
        if event.call not in self.open:  # a redrive has copied a late answer to a lock given up
            return
        kind = type(self.open.pop(event.call)[0])
        if kind is not events.SignalSent:
            self.calls_done += 1
        if kind is events.ChildScheduled:
            self.children -= 1
        elif self.locks and type(event) is events.CallFailed:
            self.locks.discard(event.call)

    def _fire(self, event: events.TimerFired, elapsed: float) -> None:
        self.last_input = event
        self._end_wait(event.call)

    def _cancel_call(self, event: events.CancelCall, elapsed: float) -> None:
        command, _ = self.open.get(event.call, (None, None))
        if isinstance(command, events.Timed):
            self._end_wait(event.call)
        elif self.locks and event.call in self.locks:
            self.locks.remove(event.call)
            self._end_wait(event.call)

    def _end_wait(self, call: int) -> None:
        self.open.pop(call, None)
        self.muted.discard(call)

    def _receive(self, event: SignalReceived, elapsed: float) -> None:
        if event.replaces:
            self.set_aside.pop(event.replaces, None)
        self.last_input = event
        self.signals += 1
        self.unread[self.signals] = event

    def _queue(self, event: events.SignalQueued, elapsed: float) -> None:
        self.last_input = event
        self.signals += 1

    def _want(self, event: events.SignalWanted, elapsed: float) -> None:
        self.wanted = event

    def _read(self, event: events.SignalRead, elapsed: float) -> None:
        self.last_input, self.wanted = event, None

    def _take(self, event: events.SignalTaken, elapsed: float) -> None:
        # This may be the corrected form of one that was set aside, so the run never gets that.
        for number, (signal, reason) in self.set_aside.items():
            if signal.name == event.name and signal.expected != events.NEVER_FITTED:
                self.set_aside[number] = replace(signal, expected=events.NEVER_FITTED), reason
        self.unread.pop(event.signal, None)
        self._end_wait(event.call)

    def _return(self, event: events.SignalReturned, elapsed: float) -> None:
        self.returned = self.returned or {}
        self.returned[event.signal] = event.name

    def _set_aside(self, event: events.SignalSetAside, elapsed: float) -> None:
        if event.signal in self.unread:
            self.set_aside[event.signal] = (self.unread.pop(event.signal), event.reason)

    def _end_condition(self, event: events.WaitEnded, elapsed: float) -> None:
        self._end_wait(event.call)

    def _accept_update(self, event: events.UpdateAccepted, elapsed: float) -> None:
        self.last_input = self.updates[event.key] = event

    def _complete_update(self, event: events.UpdateCompleted, elapsed: float) -> None:
        del self.updates[event.key]

    def _redrive(self, event: events.Redriven, elapsed: float) -> None:
        if self.started_at is not None:
            self.started_at = elapsed
        if (total := self.created.options.total_timeout) is not None:
            self.deadline = elapsed + total
        for call, (command, _) in self.open.items():
            if call in event.calls or isinstance(command, events.ActivityScheduled):
                self.open[call] = (command, elapsed)

    def _listen(self, event: events.Listening, elapsed: float) -> None:
        if event.active:
            self.muted.discard(event.call)
        elif event.call in self.open:
            self.muted.add(event.call)

    def _request_cancel(self, event: events.CancelRequested, elapsed: float) -> None:
        self.last_input = event
        self.stopping = self.stopping or event.cause
        self.cancel_requested |= event.cause == "cancel"

    def _hold(self, event: events.Held, elapsed: float) -> None:
        assert self.last_input is not None
        if not isinstance(self.held, deque):
            self.held = deque()  # made late: an empty one takes 600 bytes
        self.held.insert(0 if event.is_first else len(self.held), self.last_input)

    def _release(self, event: events.Released, elapsed: float) -> None:
        assert isinstance(self.held, deque)
        self.held.popleft()


def set_aside_note(reason: str) -> str:
    return f"a signal was set aside: {reason}"


def signals_in(history: Iterable[Entry], numbers: Container[object]) -> dict[int, SignalReceived]:
    """Each in the form in which it was validated, so that it is not validated again."""
    found, number = {}, 0
    for event in (event for entry in history for event in entry.events):
        if isinstance(event, Created):
            number = event.last_signal
        elif isinstance(event, SignalReceived | events.SignalQueued):
            number += 1
            if isinstance(event, SignalReceived) and number in numbers:
                found[number] = event
        elif isinstance(event, events.SignalRead) and event.signal in numbers:
            found[event.signal] = event.as_received()
        elif isinstance(event, events.Delivered) and event.key in numbers and event.value:
            found[int(event.key)] = replace(found[int(event.key)], value=event.value)
    return found


#: What each kind of event does to a run's state.
APPLY: dict[type, Callable[[RunState, Any, float], None]] = {
    events.Created: RunState._ignore,
    events.Started: RunState._start,
    events.CallCompleted: RunState._settle,
    events.CallFailed: RunState._settle,
    events.CallCancelled: RunState._settle,
    events.TimerFired: RunState._fire,
    events.SignalReceived: RunState._receive,
    events.SignalQueued: RunState._queue,
    events.SignalRead: RunState._read,
    events.SignalWanted: RunState._want,
    events.CancelRequested: RunState._request_cancel,
    events.ActivityScheduled: RunState._open,
    events.ChildScheduled: RunState._open_child,
    events.TimerStarted: RunState._open,
    events.ReceiveStarted: RunState._open,
    events.SignalSent: RunState._open,
    events.ActorsCalled: RunState._open_actors,
    events.WorkflowTold: RunState._open,
    events.ValueRecorded: RunState._ignore,
    events.CancelCall: RunState._cancel_call,
    events.SignalTaken: RunState._take,
    events.SignalSetAside: RunState._set_aside,
    events.Closed: RunState._ignore,
    events.Listening: RunState._listen,
    events.WaitStarted: RunState._open,
    events.WaitEnded: RunState._end_condition,
    events.UpdateAccepted: RunState._accept_update,
    events.UpdateCompleted: RunState._complete_update,
    events.PatchMarked: RunState._ignore,
    events.Undoing: RunState._undo,
    events.Redriven: RunState._redrive,
    events.UndosRedriven: RunState._reopen,
    events.Hastened: RunState._hasten,
    events.Matched: RunState._ignore,
    events.Validated: RunState._ignore,
    events.Recalled: RunState._recall,
    events.Delivered: RunState._deliver,
    events.SignalReturned: RunState._return,
    events.Held: RunState._hold,
    events.Released: RunState._release,
}
