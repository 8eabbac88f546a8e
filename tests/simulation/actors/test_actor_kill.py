"""The simulator's accounts and judges, in real processes that are killed.

Run as a module, this file is the program that is killed. It says what it has been answered and what
its code waits for, a line at a time. After each kill, the journals are read from the store.
"""

import itertools
import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest

from durable_actors import Actor, ActorFailed, Engine, activity
from durable_actors.hosts.reader import Reader
from durable_actors.model.values import ANY
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.tables.messages import ReleaseLocks
from durable_actors.store import store as store_module
from durable_actors.workflow.actors import row_keys
from tests import audit
from tests.simulation.actors.code import IDS, Entry, Release, address_of, cents_in, define, entry_of
from tests.simulation.actors.ledger import Ledger
from tests.simulation.actors.oracle import entry_in
from tests.simulation.actors.programs import Programs
from tests.simulation.actors.waits import Waits
from tests.simulation.workflows import Planned
from tests.waiting import until

_SECONDS = (0.001, 0.005, 0.02)
#: A life is killed only after so many requests have been answered.
_LEAST_ANSWERS = 15
_LIVES_PER_VERSION = 3


def say(*facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


@activity
def pause(seconds: float, failures: int) -> None:
    time.sleep(seconds)


class Speaker:
    """The witness within the program."""

    def __init__(self):
        self._random = Random()

    def next_place(self):
        return time.monotonic_ns()

    def on_direct(self, entry, has_bug):
        if self._random.random() < 0.02:
            raise Planned

    def on_wait(self, label, run, name, locks, wanted, is_lock):
        say("wait", label, run, name, list(locks), wanted, is_lock)

    def __getattr__(self, name):
        return lambda *facts: say(name.removeprefix("on_"), *facts)


def send_for_ever(engine, code, lane, has_keys):
    """A lane sends the same in each life that has it."""
    random = Random(lane)
    programs = Programs(random, _SECONDS)

    def at(id):
        return code[address_of(id)[0]].at(id)

    for place in itertools.count(1):
        token, other = f"{lane}/{place}", random.choice(IDS)
        entry = Entry(token, random.choice(IDS), random.randint(1, 99), lane, place)
        account, data, key = at(entry.account), tuple(entry), token if has_keys else None
        with suppress(ActorFailed, TimeoutError):
            match random.choice(["ask", "forward", "remind", "async", "atomic", "teller"]):
                case "ask":
                    engine.ask(account.deposit(data), key, timeout=0.02)
                    say("done", token)
                case "forward":
                    engine.tell(account.forward(data, other, random.choice([None, 0.01])), key)
                    say("told", token)
                case "remind":
                    target = random.choice([None, entry.account])
                    engine.tell(account.remind(data, target, 0.01), key)
                    say("told", token)
                case "async":
                    name, program = programs.body()
                    engine.tell(getattr(account, name)(data, program), key)
                    say("told", token)
                case "atomic":
                    credit = entry._replace(is_ordered=False, together=(f"{token}-",))
                    debit = Entry(
                        f"{token}-", other, -entry.cents, lane, place, False, "", (token,)
                    )
                    calls = account.deposit(tuple(credit)), at(other).deposit(tuple(debit))
                    engine.atomic(*calls, key=key, timeout=0.02)
                    say("done", token)
                case "teller":
                    is_doomed = random.random() < 0.3
                    handle = engine.start(code["teller"](programs.draw(), token), id=token)
                    if is_doomed:
                        handle.terminate()


def main(store, life, is_last):
    life, act = int(life), audit.audited(lambda text: say("impossible", text))
    Loop.act = lambda loop: (say("commit"), act(loop))
    store_module.FOLD_RECORDS = 20
    code = define(Release(1 + life // _LIVES_PER_VERSION), Speaker(), None, pause)
    engine = Engine(store, code.values(), cache_size=2)
    if is_last == "False":
        for lane, has_keys in (("again", True), (f"{life}a", False), (f"{life}b", False)):
            threading.Thread(target=send_for_ever, args=[engine, code, lane, has_keys]).start()
        threading.Event().wait()
    while True:  # the test gives up on a deadlock that was missed
        with Reader(store) as reader:
            if not is_working(reader):
                break
        time.sleep(0.02)
    engine.close()


def is_working(reader):
    tables = reader._tables
    records = [stored.record for _, stored in ActorRecords(tables).scan()]
    return (
        any(record.messages > record.failed or record.running for record in records)
        or any(info.status.is_open for info in reader.instances())
        or list(Claims(tables).all())
        or tables.last_message()
    )


class Judge:
    def __init__(self):
        self._witness = SimpleNamespace(loose=set(), keys={}, alarms={}, raised=set())
        self.ledger, self.waits = Ledger(self._witness, None), Waits()
        #: The tokens of the asks and atomics that have returned.
        self._done = set()
        # A journal has no times, so each entry counts as late enough for any alarm.
        self._times = (SimpleNamespace(elapsed=n, uptime=n) for n in itertools.count())

    def hear(self, lines):
        """What the code has said counts only if a commit has followed."""
        ended, deadlocks = [], []
        for word, *facts in map(json.loads, lines):
            assert word != "impossible", facts
            match word:
                case "told":
                    self.ledger.owed[facts[0]] = None
                case "done":
                    self._done.add(facts[0])
                case "alarm":
                    self._witness.alarms[facts[0]] = facts[1], 0
                case "wait":
                    self.waits.begin(*facts)
                case "wait_ended":
                    ended.append(facts)
                case "deadlock":
                    deadlocks.append(facts)
                case "commit":
                    self.waits.on_commit(ended, [label for label, _ in deadlocks])
                    self.ledger.deny([token for _, tokens in deadlocks for token in tokens])
                    ended, deadlocks = [], []

    def read(self, tables):
        """Returns the tokens of the failed messages."""
        ledger, unread, kept = self.ledger, {}, set()
        accounts = dict(ActorRecords(tables).scan())
        for address, (record, _) in accounts.items():
            audit.check_accounts(tables, address, record)
            self._check_holder(tables, record.holder)
            rows = tables.store.scan(TableRows(tables, record.number)._name("journal"))
            journal = [(row_keys.decode(key), entry_of(ANY.unpack(row)[0])) for key, row in rows]
            known = ledger.journals[address[1]]
            assert [entry.token for _, entry in journal[: len(known)]] == known
            unread[address] = journal[len(known) :][::-1]
            failed = Inbox(tables, record).failed()
            kept |= {entry_in(each.message.arguments).token for _, each in failed}
        new = [entry for journal in unread.values() for _, entry in journal]
        while left := [journal for journal in unread.values() if journal]:
            ready = (each for each in left if ledger.entries.keys() >= set(each[-1][1].after))
            key, entry = next(ready, left[0]).pop()
            ledger.add(entry, key, next(self._times))
        ledger.end_commit(new)
        assert self._done <= ledger.entries.keys()
        for (_, id), (record, state) in accounts.items():
            assert cents_in(state, record.version) == ledger.balances[id]
        return kept

    def _check_holder(self, tables, holder):
        if holder is not None:
            record = tables.record(holder.number)
            is_open = record is not None and record.status.is_open and record.run == holder.run
            stored = (each for _, each in tables.messages() if isinstance(each, ReleaseLocks))
            assert is_open or any(each.holder.number == holder.number for each in stored)


def live(store, life, random, is_last=False):
    """Returns the whole lines that one life of the program has written."""
    output = store.with_name("output")
    command = [sys.executable, "-m", __name__, store, str(life), str(is_last)]
    with output.open("w"), output.open("a") as file:
        process = subprocess.Popen(command, stdout=file, cwd=Path(__file__).parents[3])

    def has_been_busy():
        text = output.read_text()
        answers = sum(text.count(f'["{word}", "{life}') for word in ("told", "done"))
        return answers >= _LEAST_ANSWERS or process.poll() is not None

    try:
        if is_last:
            assert process.wait(200) == 0
        else:
            until(has_been_busy, 60)
            time.sleep(random.uniform(0, 0.15))  # the moment of the kill, not a wait
            assert process.poll() is None
    finally:
        process.kill()
        process.wait()
    return output.read_text().split("\n")[:-1]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("kills", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_the_rules_of_actors_hold_when_their_engine_is_killed_at_random(store, open_engine, kills):
    random, judge = Random(kills), Judge()
    for life in range(kills + 1):
        judge.hear(live(store, life, random, is_last=life == kills))
        with Reader(store) as reader:
            kept = judge.read(reader._tables)
    judge.ledger.check_nothing_is_lost(kept)
    entries = judge.ledger.entries.values()
    assert len(entries) >= kills * _LEAST_ANSWERS / 2
    if kills > 10:
        assert judge.waits.judged and any(entry.section for entry in entries)
        assert any(entry.together for entry in entries)

    engine = open_engine(*define(Release(), None, None, pause).values())
    for name, id in map(address_of, IDS):
        handle = engine.actor(Actor.named(name).at(id))
        for message in list(handle.messages("failed")):
            handle.discard(message.number)
        handle.delete()
    for info in list(engine.instances()):
        engine.get(info.id).purge()
    engine.close()
    lasting = keys.META, keys.COUNTS, keys.BLOCKS, keys.RECEIPTS, keys.DONE
    lasting += keys.MESSAGE_KEYS, keys.KEYS + bytes(8), keys.EXPIRING + keys.KEYS
    with Reader(store) as reader:
        assert [
            key for key, _ in reader._tables.store.contents() if not key.startswith(lasting)
        ] == []


if __name__ == "__main__":
    main(*sys.argv[1:])
