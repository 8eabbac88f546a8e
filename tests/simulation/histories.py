"""Follows every history as it becomes durable, with accounts of its own that nothing purges."""

from dataclasses import dataclass, field

from durable_actors.model import events
from durable_actors.model.values import ANY
from tests.simulation import deploys
from tests.simulation.signals import Mailbox, Signals
from tests.simulation.undos import Undos
from tests.simulation.violation import require
from tests.simulation.workflows import FATAL

_ABOUT_SIGNALS = (
    events.SignalReceived
    | events.SignalQueued
    | events.SignalWanted
    | events.SignalRead
    | events.SignalSetAside
    | events.SignalReturned
)


@dataclass
class Run:
    id: str
    workflow: str
    is_redriven: bool
    #: Its entries so far are a redrive's copy of the run before it.
    is_copying: bool
    mailbox: Mailbox | None = None
    #: Each open command, with the entry that has it.
    open: dict = field(default_factory=dict)
    settled: list = field(default_factory=list)
    closed: events.Closed | None = None
    is_cancelled: bool = False
    has_failed_handler: bool = False
    #: How many inputs it holds.
    held: int = 0
    marks: set = field(default_factory=set)
    #: What each of its updates has added, and how many have.
    amount: int | None = None
    credits: int = 0
    undos: Undos = field(default_factory=Undos)

    @property
    def has_ended(self):
        return self.closed is not None and self.closed.ending != "continued"


class Histories:
    def __init__(self, oracle, settings):
        self._oracle = oracle
        self.runs = {}
        self.signals = Signals(oracle, settings)
        self.updates, self.verdicts = set(), {}
        self._results = set()
        #: Settlements by another instance, whose part may come later in the same commit.
        self._sent, self._returned = [], []
        #: For each activity of this commit: its run, and the signals that it is an effect of.
        self._scheduled = []

    def add(self, number, run_number, entry, release):
        runs = self.runs.setdefault(number, [])
        for step in _steps(entry):
            if isinstance(step[0], events.Created):
                require(run_number == len(runs) + 1, "runs follow each other", number, run_number)
                self._open(number, runs, step.pop(0))
            run = runs[run_number - 1]
            run.is_copying &= not isinstance(entry.events[0], events.Redriven)
            for event in step:
                require(not run.closed, "nothing follows a close", number, event)
                self._apply(number, run_number, run, entry, event)
                run.undos.add(event)
            if not run.is_copying:
                deploys.check_step(run, release, step)

    def end_commit(self):
        for token in self._sent:
            require(token in self.signals.holders, "a send that succeeded was delivered", token)
        for value in self._returned:
            require(value in self._results, "a child's result is its own", value)
        for run, positions in self._scheduled:
            run.mailbox.without_effect -= positions
        self._sent, self._returned, self._scheduled = [], [], []
        self.signals.end_commit()

    def _open(self, number, runs, created):
        last = runs[-1] if runs else None
        require(last is None or last.closed, "runs follow each other", created)
        retry = created.options.retry
        require(created.attempt <= (retry.attempts if retry else 1), "retries are bounded", created)
        is_redriven = last is not None and last.id == created.run_id
        is_retried = last is not None and not is_redriven and last.closed.ending == "failed"
        require(not (is_retried and last.undos.left), "no undo is lost in silence", created)
        if not is_redriven:
            self._oracle.attempts.forget(created.run_id)
        runs.append(Run(created.run_id, created.workflow, is_redriven, is_copying=is_redriven))
        self.signals.on_created(number, runs, created)

    def _apply(self, number, run_number, run, entry, event):
        match event:
            case events.Closed(ending) if not run.is_copying:
                is_lost = run.has_failed_handler and ending in ("completed", "continued")
                require(not is_lost, "a handler's failure ends its run", number, event)
                run.closed = event
                self._results.add(event.value)
            case events.CancelRequested("cancel"):
                run.is_cancelled = True
            case events.Held():
                run.held += 1
            case events.Released():
                run.held -= 1
            case events.PatchMarked(name):
                run.marks.add(name)
            case events.SignalTaken():
                self.signals.on_event(number, run, event)
                run.has_failed_handler |= event.name == FATAL
            case _ if isinstance(event, _ABOUT_SIGNALS):
                self.signals.on_event(number, run, event)
            case events.UpdateAccepted(key):
                may_repeat = run.is_redriven or self._oracle.retention.has_key_expired(key)
                require(may_repeat or key not in self.updates, "an update runs once", key)
                self.updates.add(key)
            case events.UpdateCompleted(key):
                self.verdicts.setdefault(key, []).append((event.value, event.failure))
                deploys.on_update_completed(run, event)
            case events.TimerFired(call):
                self._fire(run, entry, *self._take(number, run, call))
            case _ if isinstance(event, events.Opening):
                run.open[event.call] = event, entry
                if isinstance(event, events.SignalSent):
                    self.signals.on_sent(number, event)
                if isinstance(event, events.ActivityScheduled) and (
                    event.options.on_parent_close != "abandon"
                ):
                    # It can have an effect only once this commit is over.
                    self._scheduled.append((run, set(run.mailbox.without_effect)))
                elif not isinstance(event, events.Timed):
                    run.mailbox.without_effect.clear()
                if isinstance(event, events.ActivityScheduled):
                    self._oracle.attempts.on_scheduled(number, run_number, event.call)
            case _ if isinstance(event, events.Settlement):
                self._settle(number, run_number, run, event)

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


def _steps(entry):
    """Its events, split before each input."""
    steps = []
    for event in entry.events:
        if not steps or isinstance(event, events.Input | events.Released):
            steps.append([])
        steps[-1].append(event)
    return steps
