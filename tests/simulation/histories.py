"""Follows every history as it becomes durable, with accounts of its own that nothing purges."""

from dataclasses import dataclass, field

from durable_actors.model import events
from durable_actors.model.values import ANY
from tests.simulation.violation import require

_SIGNAL_ONCE = "a signal is applied once"


@dataclass
class Run:
    id: str
    is_redriven: bool
    #: Signals that it must take over from the run before it.
    owed: list
    #: Each open command, with the entry that has it.
    open: dict = field(default_factory=dict)
    signals: list = field(default_factory=list)
    unread: list = field(default_factory=list)
    settled: list = field(default_factory=list)
    closed: events.Closed | None = None
    is_cancelled: bool = False

    @property
    def has_ended(self):
        return self.closed is not None and self.closed.ending != "continued"


class Histories:
    def __init__(self, oracle, settings):
        self._oracle, self._settings = oracle, settings
        self.runs = {}
        #: The instance that received each signal, by the signal's value.
        self.signals = {}
        self.updates, self.verdicts = set(), {}
        self._results = set()
        self._opened = []
        #: Settlements by another instance, whose part may come later in the same commit.
        self._sent, self._returned = [], []

    def add(self, number, run_number, entry):
        runs = self.runs.setdefault(number, [])
        for event in entry.events:
            if isinstance(event, events.Created):
                require(run_number == len(runs) + 1, "runs follow each other", number, run_number)
                self._open(runs, event)
            else:
                run = runs[run_number - 1]
                require(not run.closed, "nothing follows a close", number, event)
                self._apply(number, run_number, run, entry, event)

    def end_commit(self):
        for token in self._sent:
            require(token in self.signals, "a send that succeeded was delivered", token)
        for value in self._returned:
            require(value in self._results, "a child's result is its own", value)
        for run in self._opened:
            require(not run.owed, "signals carry over", run.id, run.owed)
        self._sent, self._returned, self._opened = [], [], []

    def _open(self, runs, created):
        last = runs[-1] if runs else None
        require(last is None or last.closed, "runs follow each other", created)
        retry = created.options.retry
        require(created.attempt <= (retry.attempts if retry else 1), "retries are bounded", created)
        is_redriven = last is not None and last.id == created.run_id
        owed = [] if last is None else list(last.signals if is_redriven else last.unread)
        runs.append(Run(created.run_id, is_redriven, owed))
        self._opened.append(runs[-1])

    def _apply(self, number, run_number, run, entry, event):
        match event:
            case events.Closed():
                run.closed = event
                self._results.add(event.value)
            case events.CancelRequested("cancel"):
                run.is_cancelled = True
            case events.SignalReceived():
                self._receive(number, run, ANY.unpack(event.value))
            case events.SignalTaken():
                token = run.signals[event.signal - 1]
                require(token in run.unread, _SIGNAL_ONCE, number, token)
                run.unread.remove(token)
            case events.UpdateAccepted(key):
                require(run.is_redriven or key not in self.updates, "an update runs once", key)
                self.updates.add(key)
            case events.UpdateCompleted(key):
                self.verdicts.setdefault(key, []).append((event.value, event.failure))
            case events.TimerFired(call):
                self._fire(run, entry, *self._take(number, run, call))
            case _ if isinstance(event, events.Opening):
                run.open[event.call] = event, entry
                if isinstance(event, events.ActivityScheduled):
                    self._oracle.attempts.on_scheduled(number, run_number, event.call)
            case _ if isinstance(event, events.Settlement):
                self._settle(number, run_number, run, event)

    def _receive(self, number, run, token):
        if token in run.owed:
            run.owed.remove(token)
        else:
            require(token not in self.signals, _SIGNAL_ONCE, number, token)
            require(len(run.unread) < self._settings.max_unread_signals, "mailboxes are bounded")
            self.signals[token] = number
        run.signals.append(token)
        run.unread.append(token)

    def _take(self, number, run, call):
        require(call in run.open, "a result is applied once", number, call)
        return run.open.pop(call)

    def _fire(self, run, entry, command, start):
        if getattr(command, "wall", False):
            # A redrive repeats a firing at a time when the wall clock may have gone back.
            is_due = run.is_redriven or max(entry.wall, start.wall) >= command.seconds
        else:
            length = command.seconds if type(command) is events.TimerStarted else command.timeout
            is_due = entry.elapsed >= start.elapsed + length
        require(is_due, "no timer fires early", command, start.elapsed, entry.elapsed)

    def _settle(self, number, run_number, run, event):
        command, _ = self._take(number, run, event.call)
        run.settled.append(event)
        if run.is_redriven and event in self.runs[number][run_number - 2].settled:
            return
        if isinstance(command, events.ActivityScheduled):
            self._oracle.attempts.on_settled(number, run_number, run.id, event)
        elif isinstance(event, events.CallCompleted):
            if isinstance(command, events.ChildScheduled):
                self._returned.append(event.value)
            else:
                self._sent.append(ANY.unpack(command.value))
