"""Reads each commit back from LMDB, and judges the change that it makes."""

from copy import deepcopy

import msgspec

from durable_actors.model.events import Entry, UndosRedriven
from durable_actors.model.info import Status
from durable_actors.model.labels import UNDO_TAG
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import repeats
from durable_actors.runtime.tables.keys import HISTORY_NAME, META, PENDING, RECORDS
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.turn.room import NO_ROOM
from tests.simulation import deploys
from tests.simulation.attempts import Attempts
from tests.simulation.blobs import OUTAGE
from tests.simulation.clock import YEAR
from tests.simulation.histories import Histories
from tests.simulation.holdings import Holdings
from tests.simulation.retention import Retention
from tests.simulation.shadow import Shadow
from tests.simulation.violation import require

_decode_entry = msgspec.msgpack.Decoder(Entry).decode


class _Seeing(Pipeline):
    """Reads every value as it was given, whatever the codec has made of it."""

    def __init__(self, shadow, blobs):
        super().__init__(BlobReferences(shadow), blobs.codec)
        self.read = blobs.plain


class Oracle:
    def __init__(self, world):
        self._world, self.outside = world, world.outside
        self.shadow = Shadow()
        self.tables = self._tables_of(self.shadow)
        self.holdings = Holdings(self, world.blobs)
        self.records = {}
        self.histories, self.attempts = Histories(self, world.settings), Attempts(self)
        self.retention = Retention(self, world.settings.retention)
        self._clocks = self._life = None

    @property
    def uptime(self):
        """That of the latest commit."""
        return self._clocks.uptime if self._clocks else 0.0

    def _tables_of(self, shadow):
        return Tables(shadow, _Seeing(shadow, self._world.blobs))

    def plain(self, item):
        return self._world.blobs.plain(item)

    def count(self, event):
        self._world.events[event] += 1

    def copy(self):
        """For a backup. The copy shares the world, and what was done outside the store."""
        shadow, world = self.shadow.copy(), self._world
        memo = {id(each): each for each in (world, world.settings, world.blobs, self.outside)}
        for run in (run for runs in self.histories.runs.values() for run in runs):
            # Events never change, and copying them would take longer than the rest of a seed.
            memo |= {id(each): each for each in (*run.open.values(), *run.settled, run.closed)}
        memo |= {id(record): record for record in self.records.values()}
        memo |= {id(self.shadow): shadow, id(self.tables): self._tables_of(shadow)}
        return deepcopy(self, memo)

    def handle(self, number):
        """What a client keeps of an instance."""
        ref = self.records[number].ref(number)
        self.outside.handles[ref] = self.histories.runs[number][0].id
        return ref

    def is_own(self, ref):
        """Whether this store has or had the instance that the handle was made for."""
        runs = self.histories.runs.get(ref.number)
        return runs is not None and runs[0].id == self.outside.handles[ref]

    def on_commit(self, layer, fleeting, backlog_rows):
        world = self._world
        logs = sorted((fleeting | layer.logs).items())
        histories = [(name, self._entries(name, stretch)) for name, stretch in logs]
        self.shadow.apply(layer)
        self.holdings.on_commit(layer)
        if META in layer.rows and b"" in layer.rows[META]:  # not those of an opening
            self._check_clocks(self.tables.meta().now)
        self.histories.signals.begin_commit(backlog_rows)
        for name, entries in histories:
            _, number, run = HISTORY_NAME.unpack(name)
            for entry in entries:
                world.events["history event"] += len(entry.events)
                world.note("history", number, run, entry)
                world.events["redrive of undos"] += UndosRedriven() in entry.events[1:]
                self.histories.add(number, run, entry, world.release)
        before = dict(self.records)
        numbers = sorted(map(int.from_bytes, layer.rows.get(RECORDS, ())))
        for number in numbers:
            if (record := self.tables.record(number)) is None:
                self.records.pop(number, None)
            else:
                self._check_record(number, before.get(number), record)
                self.records[number] = record
        self.histories.end_commit()
        for number in numbers:
            if number not in self.records:
                self._check_purge(number, before)
        for table in sorted(layer.rows):
            number = int.from_bytes(table[1:9])
            if table.startswith(PENDING):
                for pending in self.tables.pending_activities(number):
                    world.note("job", number, pending)
                    self.attempts.on_job(number, pending)
        self.retention.on_commit(layer)

    def _entries(self, name, stretch):
        """Before the commit is applied, since that may delete what a delta builds on."""
        log = [*self.shadow.logs.get(name, [])[: stretch.first], *stretch.entries]

        def read(data):
            return self.plain(_decode_entry(data))

        has_codec = self._world.blobs.codec is not None
        past = repeats.StoredHistory(lambda index: read(log[index]), has_codec, self.plain)
        return list(repeats.expanded(stretch.entries, stretch.first, read, past))

    def _check_record(self, number, before, record):
        run, counts = self.histories.runs[number][-1], self._world.events
        counts["block by an outage"] += OUTAGE in record.reason
        counts["block for lack of room"] += NO_ROOM in record.reason
        deploys.check_record(run, self._world.release, before, record)
        is_told = (UNDO_TAG in record.tags) == run.undos.deserve_tag(record.status)
        require(is_told, "no undo is lost in silence", sorted(run.undos.left), record)
        if before and (before.status is Status.BLOCKED) != (record.status is Status.BLOCKED):
            is_by_check = record.is_blocked_by_check or before.is_blocked_by_check
            what = "block" if record.status is Status.BLOCKED else "end of a block"
            counts[what + " by the background check" * is_by_check] += 1

    def _check_clocks(self, now):
        last, self._clocks = self._clocks, now
        ahead = max(now.elapsed, now.wall - self._world.clock.true_wall())
        require(ahead < YEAR / 2, "a wrong clock ends no wait", last, now)
        if last is not None:
            elapsed, uptime = now.elapsed - last.elapsed, now.uptime - last.uptime
            require(min(elapsed, uptime) > -1e-6, "engine time never goes back", last, now)
            if self._life == self._world.boots and last.floor is None:
                require(abs(elapsed - uptime) < 1e-6, "a clock step moves no timer", last, now)
        self._life = self._world.boots

    def _check_purge(self, number, before):
        self._world.note("purged", number)
        require(self.histories.runs[number][-1].has_ended, "nothing open is purged", number)
        record = before.get(number)
        if record is None or number in self.outside.purged or record.id in self.outside.replaced:
            return
        is_wanted = self.retention.purges or record.status in self.outside.purged_statuses
        require(is_wanted, "nothing is purged unasked", record)
        if (link := record.parent) is not None:
            is_needed = all(
                parent is not None and parent.status.is_open and parent.run == link.run
                for parent in (before.get(link.number), self.records.get(link.number))
            )
            require(not is_needed, "an open parent keeps its children", record)
