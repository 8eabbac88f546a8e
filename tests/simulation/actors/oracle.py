"""Reads each commit back from LMDB, and gives the `Ledger` what it has to judge."""

import msgspec

from durable_actors.model import events
from durable_actors.model.values import ANY, UNTYPED
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.inboxes import FailedMessage
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.messages import MethodEnded, ReleaseLocks
from durable_actors.workflow.actors import row_keys
from tests.simulation.actors.code import cents_in, entry_of
from tests.simulation.actors.ledger import EXCLUSION, MONEY, Ledger
from tests.simulation.actors.waits import Waits
from tests.simulation.oracle import Oracle
from tests.simulation.violation import require

_decode_failed = msgspec.msgpack.Decoder(FailedMessage).decode


def entry_in(arguments):
    """That of a call, unless its method takes none."""
    values, named = UNTYPED.unpack(arguments)
    data = values[0] if values else named.get("data")
    return data and entry_of(data)


class _Attempts:
    """The simulation of workflows judges these. Workers only need to know what they were sent."""

    def __init__(self, outside):
        self._outside = outside

    def on_dispatch(self, worker_id, task_id, *details):
        self._outside.sent[worker_id, task_id] = 0, self._outside.restores

    def _ignore(self, worker_id, task_id):
        pass

    check_claim = on_acknowledged = on_cancel = _ignore


class ActorOracle(Oracle):
    def __init__(self, world):
        super().__init__(world)
        self.settings, retention = world.settings, world.settings.retention
        self.attempts, self.waits = _Attempts(world.outside), Waits()
        self.ledger = Ledger(world.outside, retention and retention.key_seconds)
        #: By id, each account as it is stored. By number, every account that there has been.
        self.accounts, self._ids = {}, {}
        #: By number, each instance's entry if it runs a method, and how its runs sign theirs.
        self._methods, self._senders = {}, {}
        #: By number, the tokens of an instance's undos; and those that this commit calls done.
        self._undos, self._undone = {}, set()
        #: The runs that this commit closes or opens again.
        self._changes = []
        #: By id, the balances that it has had between two commits or within the latest.
        self.recent = {}

    def handle(self, number):
        return self.records[number].ref(number)

    def on_commit(self, layer, fleeting, writes):
        world, witness, ledger = self._world, self.outside, self.ledger
        for name, stretch in sorted((fleeting | layer.logs).items()):
            self._on_history(keys.HISTORY_NAME.unpack(name), self._entries(name, stretch))
        self.shadow.apply(layer)
        self.holdings.on_commit(layer)
        if b"" not in layer.rows.get(keys.META, ()):  # that of an opening
            return
        self._check_clocks(now := self.tables.meta().now)
        for _, message in self.tables.messages() if keys.OUTBOX in layer.rows else ():
            # A method whose changes wait for room can still be terminated.
            if isinstance(message, MethodEnded) and message.failure is not None:
                ledger.failed |= {entry.token for entry in [self._methods[message.number]] if entry}
        for number in map(int.from_bytes, layer.rows.get(keys.RECORDS, ())):
            self.records[number] = self.tables.record(number)
        self.records = {number: record for number, record in sorted(self.records.items()) if record}
        before = self.accounts
        self.accounts = {id: stored for (_, id), stored in ActorRecords(self.tables).scan()}
        self.recent = {id: {0, cents} for id, cents in ledger.balances.items()}
        entries = [entry for write in writes if (entry := self._on_write(*write, now))]
        ledger.end_commit(entries)
        undone, self._undone = self._undone, set()
        require(undone <= ledger.entries.keys(), MONEY, "a refund is missing", undone)
        for facts in witness.impossible:
            require(False, *facts)
        world.events["deadlock"] += len({n for n, _ in witness.deadlocks} - self.waits.judged)
        changes, self._changes = self._changes, []
        self.waits.on_commit(witness.ended, [label for label, _ in witness.deadlocks], changes)
        for _, tokens in witness.deadlocks:
            ledger.deny(tokens)
        witness.forget_turn()
        self._check_balances()
        self._check_holders(before, entries)

    def _on_history(self, name, entries):
        _, number, run = name
        for event in (event for entry in entries for event in entry.events):
            self._world.note("history", number, run, event)
            if isinstance(event, events.Created):
                self._senders[number, run] = event.run_id[-12:]
                self._methods[number] = event.actor and entry_in(event.arguments)
            elif isinstance(event, events.ActorsCalled) and event.is_undo:
                self._undos.setdefault(number, set()).add(entry_in(event.calls[0].arguments).token)
            elif isinstance(event, events.Redriven):
                self._changes.append((self._senders[number, run], True))
                self.count("redrive of a method" if self._methods[number] else "redrive")
            elif isinstance(event, events.Closed):
                self._changes.append((self._senders[number, run], False))
                self._on_closed(number, event)

    def _on_closed(self, number, closed):
        if not closed.has_undos_left:
            self._undone |= self._undos.pop(number, set())
        if entry := self._methods[number]:
            self.count(f"async method {closed.ending}")
            if closed.ending != "completed":
                self.ledger.failed.add(entry.token)
            if closed.ending in ("cancelled", "terminated"):  # it is kept only if it owes undos
                self.ledger.kept.discard((entry.token, entry.account))

    def _on_write(self, table, key, value, now):
        """Returns the entry, if it is one."""
        number = table[1:9]
        if table.startswith(keys.FAILED):
            self.count("failed message")
            if entry := entry_in(self.plain(_decode_failed(value)).message.arguments):
                self.ledger.failed.add(entry.token)
                self.ledger.kept.add((entry.token, entry.account))
            return None
        if key is None:
            self._world.note("deleted", self._ids[number])
            self.count("deletion")
            return self.ledger.delete(self._ids[number], now)
        row = ANY.unpack(self.plain(value))
        require(row, "a read-only method changes nothing", table)
        entry = entry_of(row[0])
        self._world.note("entry", entry)
        self.count("entry in an atomic" if entry.together else "entry")
        self._world.events["entry in a lock"] += bool(entry.section)
        require(self._ids.setdefault(number, entry.account) == entry.account, MONEY, entry)
        self.ledger.add(entry, row_keys.decode(key), now)
        self.recent.setdefault(entry.account, {0}).add(self.ledger.balances[entry.account])
        return entry

    def _check_balances(self):
        """Each cent that an account has is in its journal, and the other way round."""
        ledger = self.ledger
        for id in sorted({*self.accounts, *ledger.journals}):
            record, state = self.accounts.get(id, (None, None))
            cents = cents_in(state, record and record.version)
            rows = (record.lengths or {}).get("journal", 0) if record else 0
            wanted = ledger.balances[id], len(ledger.journals[id])
            require((cents, rows) == wanted, MONEY, id, cents, rows, wanted)

    def _check_holders(self, before, entries):
        on_the_way = None
        for id, (record, _) in self.accounts.items():
            holder = record.holder
            if holder is not None and id in before and before[id].record.holder == holder:
                senders = {entry.sender for entry in entries if entry.account == id}
                own = self._senders[holder.number, holder.run]
                require(senders <= {own, f"undo of {own}"}, EXCLUSION, id, senders, own)
            for number, run, check in [
                (holder and holder.number, holder and holder.run, "no lock outlives its holder"),
                (record.running, None, "no method outlives its run"),
            ]:
                known = self.records.get(number)
                if number and not (known and known.status.is_open and run in (None, known.run)):
                    on_the_way = self._endings() if on_the_way is None else on_the_way
                    require((number, run) in on_the_way, check, id, record)

    def _endings(self):
        """A busy turn stores its messages, in their order, for the next to deliver."""
        messages = [message for _, message in self.tables.messages()]
        releases = [each.holder for each in messages if isinstance(each, ReleaseLocks)]
        ended = {(each.number, None) for each in messages if isinstance(each, MethodEnded)}
        return ended | {(holder.number, holder.run) for holder in releases}
