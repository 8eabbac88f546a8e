"""Follows every signal, by its value: it is taken once, stays unread, or is handed on."""

from durable_actors.model.values import ANY
from tests.simulation.violation import require
from tests.simulation.workflows import label_of

_ONCE = "a signal is applied once"


class Signals:
    def __init__(self, oracle, settings):
        self._oracle, self._settings = oracle, settings
        #: The instances that have had each signal, or its key, in order.
        self.holders = {}
        #: The number of the instance that has each id.
        self._numbers = {}
        self._opened = []
        #: Keys that an instance lacks if a purge came just before it, each with its number.
        self._doubtful = set()

    def on_created(self, number, runs, created):
        """The last of `runs` is new. Work out what it is owed."""
        run = runs[-1]
        self._opened.append(run)
        if len(runs) > 1:
            run.owed = list(runs[-2].signals if run.is_redriven else runs[-2].unread)
        elif (start := self._oracle.outside.starts.get(label_of(created.arguments))) is not None:
            request, instance_id = start
            old, self._numbers[instance_id] = self._numbers.get(instance_id), number
            if request.signal is not None:
                run.first_signal = ANY.unpack(request.signal.value)
                if old is not None and request.if_exists == "replace":
                    self._replace(old, number, run)

    def _replace(self, old, number, run):
        outside, runs = self._oracle.outside, self._oracle.histories.runs[old]
        # Asked to, the engine may have purged it a moment before, and then nothing is replaced.
        run.may_inherit_nothing = old in outside.purged
        if old in self.holders.get(run.first_signal, ()):
            # A repeat waits its turn in the old one's inbox, so any purge may come first.
            may_be_pruned = self._settings.retention or outside.purged_statuses
            require(run.may_inherit_nothing or may_be_pruned, _ONCE, old, run.first_signal)
            return
        is_stopped = runs[-1].closed and runs[-1].closed.ending in ("cancelled", "terminated")
        if not is_stopped and run.workflow in (runs[0].workflow, runs[-1].workflow):
            run.is_heir, run.owed = True, list(runs[-1].unread)
            for token, holders in self.holders.items():
                if holders[-1] == old and (token in run.owed or token in outside.keyed):
                    holders.append(number)
                    if run.may_inherit_nothing or (token, old) in self._doubtful:
                        self._doubtful.add((token, number))

    def on_received(self, number, run, token):
        if token in run.owed:
            require(token == run.owed[0], "signals keep their order", number, token, run.owed)
            del run.owed[0]
        else:
            self._check_new(number, run, token)
            self.holders.setdefault(token, []).append(number)
        run.signals.append(token)
        run.unread.append(token)

    def _check_new(self, number, run, token):
        oracle = self._oracle
        is_first = token == run.first_signal and token not in run.signals
        if holders := self.holders.get(token):
            # A key goes with its instance. After that, a repeated start is a new one.
            last = holders[-1]
            is_forgotten = last != number and oracle.histories.runs[last][-1].has_ended
            is_forgotten |= (token, number) in self._doubtful and token not in run.signals
            require(token in oracle.outside.keyed and is_forgotten, _ONCE, number, token)
        # A replacement takes its own signal, however many it has inherited.
        has_room = len(run.unread) < self._settings.max_unread_signals
        require(has_room or is_first, "mailboxes are bounded", number)

    def on_taken(self, number, run, position):
        token = run.signals[position - 1]
        require(token in run.unread, _ONCE, number, token)
        run.unread.remove(token)
        run.without_effect.add(position)

    def on_returned(self, number, run, position):
        require(position in run.without_effect, _ONCE, number, position)
        run.without_effect.remove(position)
        run.unread = sorted([*run.unread, run.signals[position - 1]], key=run.signals.index)

    def end_commit(self):
        for run in self._opened:
            if run.is_heir:
                is_whole = not run.owed or run.may_inherit_nothing
                require(is_whole, "a replacement inherits unread signals", run.id, run.owed)
                run.owed = []
            else:
                require(not run.owed, "signals carry over", run.id, run.owed)
        self._opened = []
        self._numbers = {record.id: number for number, record in self._oracle.records.items()}
