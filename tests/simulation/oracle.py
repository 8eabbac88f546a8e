"""Reads each commit back from LMDB, and judges the change that it makes."""

import msgspec

from durable_actors.model import requests
from durable_actors.model.events import Entry
from durable_actors.model.info import Status
from durable_actors.model.values import ANY
from durable_actors.runtime.catalog import _HISTORY_NAME, _JOBS, _RECORDS, _STREAMS, Catalog
from tests.simulation.attempts import Attempts
from tests.simulation.histories import Histories
from tests.simulation.shadow import Shadow
from tests.simulation.violation import require
from tests.simulation.workflows import ALARM

_decode_entry = msgspec.msgpack.Decoder(Entry).decode


class Oracle:
    def __init__(self, world):
        self._world = world
        self.shadow = Shadow()
        self.catalog = Catalog(self.shadow)
        self.records = {}
        self.histories, self.attempts = Histories(self, world.settings), Attempts(self)
        #: Numbers and ids that a client has asked to purge or replace, and statuses in bulk.
        self._doomed, self._doomed_statuses = set(), set()
        self._clocks = self._life = None

    def on_request(self, request):
        match request:
            case requests.Purge(requests.Ref(number)):
                self._doomed.add(number)
            case requests.Start(instances, "replace"):
                self._doomed.update(new.id for new in instances)
            case requests.PurgeMatching(matching):
                self._doomed_statuses.update(matching.statuses)

    def on_commit(self, layer, fleeting):
        world = self._world
        self.shadow.apply(layer)
        self._check_clocks(self.catalog.meta().now)
        for name, stretch in sorted((fleeting | layer.logs).items()):
            _, number, run = _HISTORY_NAME.unpack(name)
            for entry in map(_decode_entry, stretch.entries):
                world.events["history event"] += len(entry.events)
                world.note("history", number, run, entry)
                self.histories.add(number, run, entry)
        self.histories.end_commit()
        before = dict(self.records)
        numbers = sorted(map(int.from_bytes, layer.rows.get(_RECORDS, ())))
        for number in numbers:
            if (record := self.catalog.record(number)) is None:
                self.records.pop(number, None)
            else:
                require(record.status is not Status.BLOCKED, "nothing blocks", record)
                self.records[number] = record
        for number in numbers:
            if number not in self.records:
                self._check_purge(number, before)
        for table in sorted(layer.rows):
            number = int.from_bytes(table[1:9])
            if table.startswith(_JOBS):
                for job in self.catalog.jobs(number):
                    world.note("job", number, job)
                    self.attempts.on_job(number, job)
            elif table.startswith(_STREAMS):
                self._check_streams(number)

    def _check_clocks(self, now):
        last, self._clocks = self._clocks, now
        if last is not None:
            elapsed, uptime = now.elapsed - last.elapsed, now.uptime - last.uptime
            require(min(elapsed, uptime) > -1e-6, "engine time never goes back", last, now)
            if self._life is self._world.engine and last.floor is None:
                require(abs(elapsed - uptime) < 1e-6, "a clock step moves no timer", last, now)
        self._life = self._world.engine

    def _check_purge(self, number, before):
        self._world.note("purged", number)
        require(self.histories.runs[number][-1].has_ended, "nothing open is purged", number)
        record = before.get(number)
        if record is None or {number, record.id} & self._doomed:
            return
        is_wanted = self._world.settings.retention or record.status in self._doomed_statuses
        require(is_wanted, "nothing is purged unasked", record)
        if (link := record.parent) is not None:
            is_needed = all(
                parent is not None and parent.status.is_open and parent.run == link.run
                for parent in (before.get(link.number), self.records.get(link.number))
            )
            require(not is_needed, "an open parent keeps its children", record)

    def _check_streams(self, number):
        alarms = [ANY.unpack(value) for value in self.catalog.stream(number, ALARM, 0)]
        require(not alarms, "workflows see nothing impossible", number, alarms)
        values = list(self.catalog.stream(number, "out", 0))
        # A redrive runs the steps from the failure on again.
        if not any(run.is_redriven for run in self.histories.runs[number]):
            require(len(set(values)) == len(values), "a value is published once", number, values)
