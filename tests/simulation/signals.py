"""Follows every signal, by its value: it is taken once and in order, stays unread, or is handed on.

A history does not have the value of a signal that was queued. That is learnt from the row which the
same commit wrote to the backlog, and from then on the backlog must have just what is due.
"""

from collections import Counter
from dataclasses import dataclass, field

from durable_actors.model import events
from durable_actors.model.values import ANY
from tests.simulation import backlogs
from tests.simulation.backlogs import Signal
from tests.simulation.violation import require
from tests.simulation.workflows import label_of

_ONCE = "a signal is applied once"
_ORDER = "signals keep their order"
_INTACT = "a signal keeps its value"
_WHOLE = "a batch of signals arrives whole"


@dataclass
class Mailbox:
    """The signals of one run, by their numbers."""

    #: The number that names its backlog, and that of its latest signal.
    backlog: int
    last: int = 0
    inherited: dict = field(default_factory=dict)
    arrived: dict = field(default_factory=dict)
    #: Those that were set aside are unread too.
    unread: dict = field(default_factory=dict)
    #: The unread ones that the backlog must have.
    queued: set = field(default_factory=set)
    #: Those that it has taken since it last made a call or a send.
    without_effect: set = field(default_factory=set)
    #: For a redrive, the arrivals that it has yet to copy.
    owed: list = field(default_factory=list)
    wanted: events.SignalWanted | None = None
    #: The value of the signal that its instance was started with.
    first: str | None = None

    def inherit(self, signals):
        self.inherited, self.unread, self.queued = dict(signals), dict(signals), set(signals)


class Signals:
    def __init__(self, oracle, settings):
        self._oracle, self._settings = oracle, settings
        #: The instances that have had each signal, or its key, in order.
        self.holders = {}
        #: The uptime at which each last arrived.
        self._arrivals = {}
        self._set_aside = set()
        #: The name under which workflows have sent each.
        self._names = {}
        #: The instances that have sent each. A firing that is purged and backfilled sends anew.
        self._senders, self._counts = {}, Counter()
        self._from_workflows = []
        #: The number of the instance that has each id.
        self._numbers = {}
        #: Keys that an instance lacks if a purge came just before it, each with its number.
        self._doubtful = set()
        #: In this commit: what was written to backlogs, what has arrived, and whose runs changed.
        self._written, self._new, self._touched = [], [], set()

    def begin_commit(self, backlog_rows):
        self._written = backlogs.written(self._oracle, backlog_rows)

    def on_created(self, number, runs, created):
        """The last of `runs` is new. Work out what it is owed."""
        run, check = runs[-1], "signals carry over"
        box = run.mailbox = Mailbox(number, created.last_signal)
        self._touched.add(number)
        if len(runs) > 1:
            before = runs[-2].mailbox
            box.backlog = before.backlog
            box.inherit(before.inherited if run.is_redriven else before.unread)
            box.owed = list(before.arrived.values()) if run.is_redriven else []
        elif (start := self._oracle.outside.starts.get(label_of(created.arguments))) is not None:
            request, instance_id = start
            old, self._numbers[instance_id] = self._numbers.get(instance_id), number
            if request.signal is not None:
                box.first = ANY.unpack(request.signal.value)
                if old is not None and request.if_exists == "replace":
                    self._replace(old, number, run)
                    check = "a replacement inherits unread signals"
        require(max(box.inherited, default=0) <= box.last, check, number, box)

    def _replace(self, old, number, run):
        outside, runs, box = self._oracle.outside, self._oracle.histories.runs[old], run.mailbox
        # Asked to, the engine may have purged it a moment before, and then nothing is replaced.
        may_be_gone = old in outside.purged
        if old in self.holders.get(box.first, ()) and not self._may_have_expired(box.first):
            # A repeat waits its turn in the old one's inbox, so any purge may come first.
            may_be_pruned = self._oracle.retention.purges or outside.purged_statuses
            require(may_be_gone or may_be_pruned, _ONCE, old, box.first)
            return
        if old in self.holders.get(box.first, ()):
            may_be_gone |= self._oracle.retention.purges or bool(outside.purged_statuses)
        is_stopped = runs[-1].closed and runs[-1].closed.ending in ("cancelled", "terminated")
        if is_stopped or run.workflow not in (runs[0].workflow, runs[-1].workflow):
            return
        if (left := runs[-1].mailbox).unread and (box.last or not may_be_gone):
            box.inherit(left.unread)
            box.backlog = left.backlog
            self._oracle.count("handover of signals")
        inherited = {signal.token for signal in box.inherited.values()}
        for token, holders in self.holders.items():
            if holders[-1] == old and (token in inherited or token in outside.keyed):
                holders.append(number)
                if may_be_gone or (token, old) in self._doubtful:
                    self._doubtful.add((token, number))

    def on_sent(self, number, event):
        self._names[token := ANY.unpack(event.value)] = event.name
        self._senders.setdefault(token, set()).add(number)

    def on_event(self, number, run, event):
        box = run.mailbox
        self._touched.add(number)
        match event:
            case events.SignalReceived(name, value):
                self._arrive(number, box, Signal(name, ANY.unpack(value)))
            case events.SignalQueued(name):
                self._arrive(number, box, box.owed[0] if box.owed else self._find(box, name))
                box.queued.add(box.last)
                self._oracle.count("signal queued")
            case events.SignalWanted():
                box.wanted = event
            case events.SignalRead():
                self._read(number, box, event)
            case events.SignalTaken(name=name, signal=position):
                self._take(number, box, name, position)
            case events.SignalSetAside(signal=position):
                signal = box.unread.get(position)
                is_unfit = signal is not None and not isinstance(signal.token, str)
                require(is_unfit, "only an unfit signal is set aside", number, event, signal)
                self._set_aside.add(signal.token)
                self._oracle.count("signal set aside")
            case events.SignalReturned(position):
                require(position in box.without_effect, _ONCE, number, position)
                box.without_effect.remove(position)
                box.unread[position] = (box.inherited | box.arrived)[position]

    def _find(self, box, name):
        """The signal that has just been queued."""
        place = box.backlog, box.last + 1
        found = next((signal for *at, signal in self._written if tuple(at) == place), None)
        require(found is not None and found.name == name, _INTACT, place, name, found)
        return found

    def _arrive(self, number, box, signal):
        if box.owed:
            require(signal == box.owed.pop(0), _ORDER, number, signal, box.owed)
        else:
            self._check_new(number, box, signal)
            self.holders.setdefault(signal.token, []).append(number)
            self._arrivals[signal.token] = self._oracle.uptime
            self._new.append((box, box.last + 1))
        box.last += 1
        box.arrived[box.last] = box.unread[box.last] = signal

    def _check_new(self, number, box, new):
        oracle, token = self._oracle, new.token
        is_fresh = all(token != signal.token for signal in box.arrived.values())
        self._counts[token] += 1
        if token in self._senders:  # whose history may come later in this commit
            self._from_workflows.append(token)
        elif holders := self.holders.get(token):
            # A key goes with its instance. After that, a repeated start is a new one.
            last = holders[-1]
            is_forgotten = last != number and oracle.histories.runs[last][-1].has_ended
            is_forgotten |= (token, number) in self._doubtful and is_fresh
            if not is_forgotten and (is_forgotten := self._may_have_expired(token)):
                oracle.count("repeat of an expired key")
            require(token in oracle.outside.keyed and is_forgotten, _ONCE, number, token)
        # A replacement takes its own signal, however many it has inherited.
        # Beyond the limit, it also takes one of each name that it waits for.
        names = {signal.name for signal in box.unread.values()}
        has_room = len(box.unread) < self._settings.max_unread_signals or new.name not in names
        require(has_room or (token == box.first and is_fresh), "mailboxes are bounded", number)

    def _may_have_expired(self, token):
        return self._oracle.retention.is_key_old(self._arrivals[token])

    def _read(self, number, box, read):
        wanted, box.wanted = box.wanted, None
        require(wanted and wanted.name == read.name, "only what is wanted is read", number, read)
        if read.signal:
            signal = Signal(read.name, ANY.unpack(read.value))
            require(read.signal in box.queued, _ONCE, number, read)
            require(box.unread[read.signal] == signal, _INTACT, number, read, box.unread)
            self._oracle.count("signal read from a backlog")
        passed_over = range(wanted.first, read.signal or wanted.last + 1)
        self._check_none_waits(number, box, read.name, box.queued.intersection(passed_over))

    def _take(self, number, box, name, position):
        require(position in box.unread, _ONCE, number, position)
        signal = box.unread.pop(position)
        require(signal.name == name, _INTACT, number, name, signal)
        self._check_none_waits(number, box, name, [at for at in box.unread if at < position])
        box.queued.discard(position)
        box.without_effect.add(position)
        # Numbers begin again once a backlog is empty, which may be in this very commit.
        self._written = [row for row in self._written if row != (box.backlog, position, signal)]

    def _check_none_waits(self, number, box, name, older):
        for signal in map(box.unread.get, older):
            require(signal.name != name or signal.token in self._set_aside, _ORDER, number, signal)

    def end_commit(self):
        while self._from_workflows:
            token = self._from_workflows.pop()
            require(self._counts[token] <= len(self._senders[token]), _ONCE, token)
        oracle = self._oracle
        for box, position in self._new:
            name, token = box.arrived[position]
            sent_as = oracle.outside.names.get(token) or self._names.get(token)
            require(name == sent_as, _INTACT, token, name, sent_as)
            if batch := oracle.outside.batches.get(token):
                first = position - batch.index(token)
                found = [box.arrived.get(first + index) for index in range(len(batch))]
                require(found == [(name, each) for each in batch], _WHOLE, batch, found)
        for number in sorted(self._touched):
            box = oracle.histories.runs[number][-1].mailbox
            require(not box.owed, "signals carry over", number, box.owed)
            if number in oracle.records:
                backlogs.check(oracle, number)
        self._new, self._touched = [], set()
        self._numbers = {record.id: number for number, record in oracle.records.items()}
