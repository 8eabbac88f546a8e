"""Follows keys and stream items from their writing: none expires early, and none is forgotten."""

import math

from durable_actors.model.values import ANY
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.streams import Stream
from tests.simulation.violation import require
from tests.simulation.workflows import ALARM

_KEY_TABLES = (keys.KEYS, keys.LEGACY, keys.UPDATES)
#: Sums of uptimes are not exact.
_ROUNDING = 1e-6


class Retention:
    def __init__(self, oracle, given):
        self._oracle = oracle
        self.purges = given is not None and given.purges
        self._keys = (given and given.key_seconds) or math.inf
        self._streams = (given and given.stream_seconds) or math.inf
        self.expires_keys = self._keys < math.inf
        #: The uptime at which each key was written, whichever table has it by now.
        self._written = {}
        #: By instance, every value that it has published, with the uptime.
        self.published = {}

    def is_key_old(self, written):
        return self._oracle.uptime - written >= self._keys - _ROUNDING

    def has_key_expired(self, key):
        return key.encode() in self._written and self.is_key_old(self._written[key.encode()])

    def on_commit(self, layer):
        tables = sorted(layer.rows.items())
        # One commit may delete a key from one table, and then write it to another.
        for table, rows in tables:
            if table.startswith(_KEY_TABLES) and table not in layer.dropped:
                self._on_deleted(table, [key for key, data in rows.items() if key and data is None])
        for table, rows in tables:
            number = int.from_bytes(table[1:9])
            if table.startswith(_KEY_TABLES):
                self._on_written(table, rows)
            elif table.startswith(keys.STREAMS) and number in self._oracle.records:
                self._on_items(number)

    def _on_deleted(self, table, deleted):
        for key in deleted:
            written = self._written.get(key, self._oracle.uptime)
            require(self.is_key_old(written), "no key expires early", table, key, written)
            self._oracle.count("key expired")

    def _on_written(self, table, rows):
        for key, data in rows.items():
            if key and data is not None:
                is_inherited = table.startswith(keys.LEGACY)
                self._written[key] = keys.uptime_in(data) if is_inherited else self._oracle.uptime

    def _on_items(self, number):
        oracle = self._oracle
        alarms = [ANY.unpack(value) for _, value in Stream(oracle.tables, number, ALARM).items(0)]
        require(not alarms, "workflows see nothing impossible", number, alarms)
        stream, known = Stream(oracle.tables, number, "out"), self.published.setdefault(number, [])
        for when, _ in known[stream.first - 1 : stream.first] if stream.first else ():
            is_old = oracle.uptime - when >= self._streams - _ROUNDING
            require(is_old, "no stream item expires early", number, stream.first, when)
            oracle.count("trimmed stream")
        require(stream.first <= len(known), "no stream item expires early", number, stream.first)
        items = list(stream.items(stream.first))
        old, new = items[: len(known) - stream.first], items[len(known) - stream.first :]
        require(old == known[stream.first :], "a stream only grows", number, items, known)
        known += [(oracle.uptime, value) for _, value in new]
        # A redrive runs the steps from the failure on again.
        if not any(run.is_redriven for run in oracle.histories.runs[number]):
            values = {value for _, value in known}
            require(len(values) == len(known), "a value is published once", number, known)

    def _oldest(self, number):
        """By kind, the lifetime and the uptimes of the rows that an instance may not keep."""
        oracle, record = self._oracle, self._oracle.records[number]
        is_open = record.status.is_open
        names = [kind + number.to_bytes(8) for kind in (keys.KEYS, keys.UPDATES) if is_open]
        names += [] if record.legacy is None else [keys.LEGACY + record.legacy.to_bytes(8)]
        found = [key for name in names for key, _ in oracle.shadow.scan(name) if key]
        yield keys.KEYS, self._keys, [self._written[key] for key in found]
        first = Stream(oracle.tables, number, "out").first
        items = self.published.get(number, [])[first:] if is_open else []
        yield keys.STREAMS, self._streams, [when for when, _ in items]

    def check_queue(self):
        tables, records = self._oracle.tables, self._oracle.records
        for kind in (keys.KEYS, keys.STREAMS):
            stamps = ((tables.store.get(kind + n.to_bytes(8), b""), n) for n in records)
            noted = sorted((keys.uptime_in(stamp), number) for stamp, number in stamps if stamp)
            queue = list(tables.expiring(kind))
            require(queue == noted, "indexes agree with records", "expiry", kind, queue, noted)
        for number in records:
            for kind, _, uptimes in self._oldest(number):
                is_queued = tables.store.get(kind + number.to_bytes(8), b"") is not None
                require(is_queued or not uptimes, "what can expire is queued", kind, number)

    def check_none_is_overdue(self):
        """For an engine that has gone to sleep. A row may last a quarter longer than it must."""
        for number in self._oracle.records if min(self._keys, self._streams) < math.inf else ():
            for kind, lifetime, uptimes in self._oldest(number):
                age = self._oracle.uptime - min(uptimes, default=math.inf)
                require(
                    age <= 1.25 * lifetime + _ROUNDING, "what is old expires", kind, number, age
                )
