"""What clients and workers have done. No restore takes these accounts back."""

from durable_actors.model import requests
from durable_actors.model.values import ANY
from tests.simulation.workflows import label_of


class Outside:
    def __init__(self):
        #: How often the store has been restored or wiped.
        self.restores = 0
        #: Numbers that a client has asked to purge, ids to replace, and statuses to purge in bulk.
        self.purged, self.replaced, self.purged_statuses = set(), set(), set()
        #: The request and the id of each start, by the label in its arguments.
        self.starts = {}
        #: By its value: each signal's name, and the values of its `send_many`.
        self.names, self.batches = {}, {}
        #: The values of those that have a key.
        self.keyed = set()
        #: For each handle that a client has, the id of its instance's first run.
        self.handles = {}
        #: Activity calls have serial numbers. The engine's own numbers repeat after a restore.
        self.calls = 0
        #: By worker and task id: the serial number of what it was sent, and `restores` at the time.
        self.sent = {}
        #: And `restores` at the time when it was asked to stop, if it was.
        self.cancelled = {}
        #: Those of which it has no result to give: it could not fetch them, or they were revoked.
        self.void = set()
        #: What workers came to, by serial number and attempt.
        self.results, self.failures = {}, set()

    def on_request(self, request):
        match request:
            case requests.Purge(requests.Ref(number)):
                self.purged.add(number)
            case requests.Start(instances, if_exists):
                self.starts |= {label_of(new.arguments): (request, new.id) for new in instances}
                if if_exists == "replace":
                    self.replaced.update(new.id for new in instances)
                if (signal := request.signal) is not None:
                    self._on_signals(signal.name, [signal.value], request.signal_key)
            case requests.Send(_, signal, key):
                self._on_signals(signal.name, [signal.value], key)
            case requests.SendMany(_, name, values, key):
                self._on_signals(name, values, key)
            case requests.PurgeMatching(matching):
                self.purged_statuses.update(matching.statuses)

    def _on_signals(self, name, values, key):
        tokens = list(map(ANY.unpack, values))
        self.names |= dict.fromkeys(tokens, name)
        self.batches |= dict.fromkeys(tokens, tokens)
        self.keyed.update(tokens if key is not None else ())

    def on_ended(self, serial, attempt, ending):
        if isinstance(ending, bytes):
            self.results[serial, attempt] = ending
        else:
            self.failures.add((serial, attempt))
