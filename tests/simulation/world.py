"""One seed: a storm of requests and faults, then a calm in which everything must finish."""

import logging
import os
import re
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import cache as cache_results
from functools import partial
from hashlib import blake2b
from pathlib import Path
from random import Random
from unittest.mock import patch

from durable_actors.model.errors import StoreFull
from durable_actors.model.info import Status
from durable_actors.model.settings import MIN_STORE_BYTES, Retention, Settings
from durable_actors.runtime.background import chores, code_check, strays
from durable_actors.runtime.hosting import cache, sizes
from durable_actors.runtime.instances import purging, replays, signals
from durable_actors.runtime.loop import expiry, loop
from durable_actors.runtime.tables import backlog, keys
from durable_actors.runtime.turn import alarms, loading, outbox, overflow, pacing
from durable_actors.store import blobs, fold, store
from durable_actors.workflow import expectations
from durable_broker import requester
from tests.simulation import indexes, releases
from tests.simulation.backups import Backups
from tests.simulation.blobs import Blobs
from tests.simulation.clients import WISHES, Client
from tests.simulation.clock import FaultyClock
from tests.simulation.disk import Crash
from tests.simulation.engine import Engine
from tests.simulation.oracle import Oracle
from tests.simulation.outside import Outside
from tests.simulation.violation import require
from tests.simulation.workers import Worker

_MEMORY = "/dev/shm" if Path("/dev/shm").is_dir() else None
#: Each boot has new functions with the same code, and reading that took a fifth of all the time.
_steps_of = cache_results(expectations.steps_of)
_STORM_STEPS = 300
#: Far more than the longest program needs, with every back-off at its cap.
_CALM_SECONDS, _CALM_ROUNDS = 5_000, 20_000
_OPERATOR_LOOKS_EVERY = 15
_PADDING = re.compile(r"\|[0-9a-f]{100,}")

#: The chance of each fault where it can happen. A seed scales each, often to nothing, because
#: some states are reached only in the absence of certain faults.
_CHANCES = {
    "crash": 0.008,
    "slow disk": 0.02,
    "full disk": 0.02,
    "late": 0.15,
    "give back": 0.05,
    "restart": 0.003,
    "broken connection": 0.02,
    "partition": 0.006,
    "worker death": 0.005,
    "worker shutdown": 0.003,
    "eviction": 0.03,
    "slow replay": 0.05,
    "stuck step": 0.01,
    "clock step": 0.008,
    "suspend": 0.0005,
    "deploy": 0.007,
    "backup": 0.005,
    "restore": 0.003,
    "wipe": 0.0007,
    "blob outage": 0.01,
    "failed put": 0.04,
    "unfit signal": 0.1,
    "failed undo": 0.25,
    "boot in the future": 0.08,
}
#: What only some seeds have.
_FEATURES = ["codec", "max_size", "key retention", "small bounds"]
STRESSES = [*_CHANCES, *WISHES, *_FEATURES]


def _draw_retention(random, stress):
    given = random.choice([{}, {}, {}, {"age": 3}, {"count": 1}])
    given |= random.choice([{}, {}, {"keys": 2}, {"streams": 2}, {"keys": 8, "streams": 0.5}])
    given |= {"keys": 8} if "key retention" in stress else {}
    return Retention(**given) if given else None


class World:
    # `actors/` has other code and other judges under the same faults, and so replaces these.
    oracle_type, client_type, engine_type = Oracle, Client, Engine
    releases, indexes, usual_wishes = releases, indexes, WISHES

    def __init__(self, seed, trace=None, stress=(), is_lean=False):
        """The faults and wishes that are named in `stress` come often, whatever the seed.

        A lean world has trees, a codec or `max_size` only if they are named, and so is quicker.
        """
        self.random = random = Random(seed)
        choice = random.choice
        self.clock = FaultyClock(1_800_000_000.0)
        self.stress, self._is_lean = stress, is_lean
        self.blobs = Blobs(self)
        self.settings = Settings(
            codec=self.blobs.codec,
            max_size=MIN_STORE_BYTES if self.draws("max_size", 0.1) else None,
            keep_runs=choice([1, 3]),
            cache_size=choice([0, 2, 100, None]),
            cache_memory=choice([0, 20_000, Settings.cache_memory, Settings.cache_memory]),
            max_unread_signals=choice([3, 8, 100]),
            lease=choice([2.0, 10.0]),
            retention=_draw_retention(random, stress),
        )
        self.events, self.faults = Counter(), Counter()
        self.is_calm = False
        self.outside = Outside()
        self.oracle, self.backups = self.oracle_type(self), Backups(self)
        #: All that have been deployed, and the one that the latest engine has.
        self.release = self.releases.FIRST_RELEASE
        self._releases = [self.release]
        self.boots = 0
        self.engine = self.path = None
        self.workers, self.clients = [], [self.client_type(self), self.client_type(self)]
        self._chances, self._wishes = (
            {kind: n * (4 if kind in stress else choice([0, 1, 1, 3])) for kind, n in usual.items()}
            for usual in (_CHANCES, self.usual_wishes)
        )
        self._wishes["start"] = WISHES["start"]
        if "tree" in self._wishes:
            self._wishes["tree"] *= self.draws("tree", 0.7)
        self._has_own_worker = choice([True, False])
        self._trace, self._digest = trace, blake2b(digest_size=8)

    @property
    def digest(self):
        """Of everything that was noted, so equal for two runs only if they went the same way."""
        return self._digest.hexdigest()

    def note(self, *facts):
        if self._trace is not None:
            line = f"{self.clock.ticks():9.4f} " + " ".join(map(str, facts))
            line = _PADDING.sub("|...", line.replace(str(self.path), "STORE"))
            self._digest.update(line.encode())
            self._trace(line)

    def draws(self, feature, chance):
        return feature in self.stress or (self.random.random() < chance and not self._is_lean)

    def strikes(self, kind, name=None):
        if self.is_calm or self.random.random() >= self._chances[kind]:
            return False
        self.faults[name or kind] += 1
        self.note("FAULT", name or kind)
        return True

    def run(self):
        with ExitStack() as undo:
            self.path = Path(undo.enter_context(tempfile.TemporaryDirectory(dir=_MEMORY)), "store")
            self._shrink_bounds(undo)
            undo.enter_context(patch.object(requester, "_now", self.clock.ticks))
            undo.enter_context(patch.object(cache, "monotonic", self.clock.ticks))
            undo.enter_context(patch.object(sizes, "deep_size", self._some_size))
            entropy = Random(self.random.getrandbits(64))  # for salts, and the names of blobs
            undo.enter_context(patch.object(os, "urandom", entropy.randbytes))
            undo.enter_context(patch.object(blobs, "new_maker", self._new_maker))
            undo.callback(logging.disable, logging.root.manager.disable)
            logging.disable()
            undo.callback(lambda: self.engine and self.engine.stop())
            self._boot()
            self.workers += [Worker(self) for _ in range(self.random.randint(1, 2))]
            self._storm()
            self._calm()
            self._check_store()
            self._drain()
            self._check_store()
            self.indexes.check_empty(self.oracle)
        return self

    def _check_store(self):
        self.engine.turn(is_last=True)  # blobs that are deleted leave the trash in the next commit
        self.indexes.check(self.oracle)
        self.engine.store.fold()
        self.oracle.shadow.compare(self.engine.store)

    def _new_maker(self, owner):
        """Two engines may draw the same mark, and a blob would then wait for the daily look."""
        return f"{owner}{blobs.ENGINE_MARK}{self.boots:03x}"

    def _some_size(self, machine, shared):
        """The real size of an object depends on what else the process has done."""
        return self.random.choice([None, 2_000, 10_000])

    def _shrink_bounds(self, undo):
        """So that a few instances reach what otherwise takes thousands."""
        for module, name, small in [
            (store, "FOLD_RECORDS", [3, 10, 30]),
            (fold, "_SLICE_WRITES", [3, 20]),
            (fold, "_CHUNK_BYTES", [200]),
            (outbox, "MESSAGES_PER_TURN", [1, 3]),
            (alarms, "PAGE", [2]),
            (overflow, "MOST_INSTANCES", [1, 2]),
            (overflow, "LEAST_INSTANCES", [1]),
            (signals, "_MOST_IN_HISTORY", [1, 2]),
            (backlog, "_ROW_SIGNALS", [2]),
            (expiry, "SLICE", [1, 3]),
            (expiry, "_PER_NEW_ROW", [0]),
            (expiry, "_PAGE", [2]),
            (cache, "_LEAST_TURN", [0]),
            (pacing, "_LEAST_LOADED", [0]),
            (pacing, "LEAST_STEPS", [1]),
            (pacing, "MOST_STEPS", [1]),
            (loading, "EVENTS_PER_TURN", [0]),
            (loading, "LEAST_EVENTS", [1, 5]),
            (loop, "RECOVER_PER_TURN", [2]),
            (purging, "PAGE", [2]),
            (chores, "SLICE", [0]),
            (chores, "_LONGEST_REST", [1]),
            (code_check, "_PAGE", [2]),
            (code_check, "_STORE_EVERY", [0]),
        ]:
            usual = [] if name == "FOLD_RECORDS" else [getattr(module, name)]
            value = small[0] if "small bounds" in self.stress else self.random.choice(small + usual)
            self.note(name, value)
            undo.enter_context(patch.object(module, name, value))
        undo.enter_context(patch.object(expectations, "steps_of", _steps_of))
        if not loading.EVENTS_PER_TURN:
            undo.enter_context(patch.multiple(replays, AHEAD=3, MOST_FETCHED=1))
            undo.enter_context(patch.multiple(pacing, CROWD=1, SEATS=1))
        self.note(replace(self.settings, codec=self.blobs.codec and self.blobs.codec.name))

    def _boot(self):
        clock = self.clock
        if self.oracle.tables.meta() is None:
            clock.correct()  # a new store has nothing to doubt the clock by
        elif not clock.has_been_wrong and self.strikes("boot in the future"):
            # Only once, since the engine believes a clock that is wrong for ten minutes in all.
            clock.go_wrong(self.random.choice([1, 20, 400]))
        self.boots, self.release = self.boots + 1, self._releases[-1]
        self.note("boot", self.release)
        try:
            self.engine = self.engine_type(self)
        except (Crash, StoreFull):  # opening a store may write to it
            if self.is_calm:
                raise
            return
        if self._has_own_worker:
            self.workers.append(Worker(self, is_local=True))

    def _turn(self, is_last=False):
        try:
            self.engine.turn(is_last)
        except Crash:
            is_last = True
        if is_last:
            self._kill()

    def _kill(self):
        engine, self.engine = self.engine, None
        engine.stop()
        for wire in engine.broker.wires:
            wire.cut()
        self.workers = [worker for worker in self.workers if not worker.is_local]
        self.indexes.check(self.oracle)

    def _stop(self):
        if self.engine and self.random.random() < 0.5:
            self._turn(is_last=True)
        elif self.engine:
            self._kill()

    def _deploy(self, release):
        self._releases.append(release)
        self._stop()

    def _storm(self):
        random, clock = self.random, self.clock
        for _ in range(_STORM_STEPS):
            self._disturb()
            roll = random.random()
            if roll < 0.1:
                [kind] = random.choices(list(self._wishes), list(self._wishes.values()))
                random.choice(self.clients).wish(kind)
            elif roll < 0.22:
                clock.advance(random.choice([0.01, 0.1, 0.3, 1, 3]))
            elif roll < 0.6:
                due = [party for party in self._parties() if party.next_due() <= clock.ticks()]
                for party in random.sample(due, random.randint(bool(due), len(due))):
                    party.poll()
            elif self.engine is None:
                if random.random() < 0.4:
                    self._boot()
            elif self.engine.next_due() <= clock.ticks():
                self._turn()
        self.indexes.check(self.oracle)

    def _parties(self):
        return [*self.workers, *self.clients, *([self.engine.transfers] if self.engine else [])]

    def _disturb(self):
        random, clock = self.random, self.clock
        peers = *self.workers, *self.clients
        remote = [party for party in peers if party.wire and not party.is_local]
        if self.blobs.is_offloading and self.strikes("blob outage"):
            self.blobs.go_down(random.choice([0.2, 3, 30]))
        if remote and self.strikes("broken connection"):
            random.choice(remote).wire.cut()
        if remote and self.strikes("partition"):
            party = random.choice(remote)
            party.wire.cut()
            party.away_until = clock.ticks() + self.settings.lease * random.choice([0.1, 0.5, 2])
        for kind, end in (("worker death", Worker.die), ("worker shutdown", Worker.leave)):
            if self.strikes(kind):
                end(random.choice([worker for worker in self.workers if not worker.is_local]))
                self.workers.append(successor := Worker(self))
                successor.away_until = clock.ticks() + random.choice([0, 3])
        if self.strikes("clock step"):
            clock.step(random.choice([-120, -10, -1, 1, 10, 120]))
        if self.strikes("suspend"):
            clock.advance(random.choice([60, 400]))
        if self.engine and self.strikes("eviction"):
            self.engine.evict()
        if self.engine and self.strikes("restart"):
            self._turn(is_last=True)
        if self.strikes("deploy"):
            self._deploy(self.releases.draw(random, self._releases))
        if self.engine and self.strikes("backup"):
            self.backups.take()
        if self.backups and self.strikes("restore"):
            self._stop()
            self.backups.restore()
        if self.strikes("wipe"):
            self._stop()
            self.backups.wipe()

    def _mend_code(self):
        """Fix every bug, and go back to the arithmetic that blocked instances began with."""
        release = releases.fixed(self._releases[-1])
        for number, record in self.oracle.records.items():
            run = self.oracle.histories.runs[number][-1]
            if record.status is Status.BLOCKED and run.amount is not None:
                release[run.workflow] = release[run.workflow]._replace(amount=run.amount)
        if release != self._releases[-1]:
            self._deploy(release)
        if self.engine is None:
            self._boot()

    def _calm(self):
        self.is_calm = True
        self.note("calm")
        self._mend_code()
        self.clients[1].redrive_undos()
        self._settle(self._leftovers, self._unstick, "everything finishes")

    def _unstick(self):
        self._mend_code()
        self.clients[0].unstick()

    def _drain(self):
        self.note("drain")
        self._settle(self._remains, self.clients[0].purge_all, "the store drains")
        if self.settings.max_size is not None:
            self._check_room()
            self._settle(self._remains, self.clients[0].purge_all, "the store drains")
        if self.blobs.is_offloading:
            self._settle(partial(self._blobs_left, False), lambda: None, "no blob is left")
            for _ in range(2 * bool(self._blobs_left(True))):
                self.clock.advance(strays.INTERVAL + 1)
                until = self.clock.ticks() + _OPERATOR_LOOKS_EVERY
                self._settle(partial(self._is_before, until), lambda: None, "time passes")
            require(not self._blobs_left(True), "no stray blob is left", self._blobs_left(True))

    def _check_room(self):
        count = len(self.oracle.histories.runs)
        self.clients[0].start_large()
        self._settle(self._leftovers, lambda: None, "a drained store has room")
        new = [runs[-1].closed.ending for runs in self.oracle.histories.runs.values()][count:]
        require(new == ["completed"], "a drained store has room", new)

    def _is_before(self, time):
        return self.clock.ticks() < time

    def _blobs_left(self, with_strays):
        deed = self.engine.loop.services.blob_io.deed
        left = self.oracle.holdings.left((deed.owner, *deed.inherited), with_strays)
        return left or self._leftovers()

    def _remains(self):
        return self._leftovers() or list(self.oracle.records)

    def _settle(self, find_left, operate, check):
        """Run without faults until nothing is left. An operator looks now and then."""
        clock = self.clock
        look_at, give_up_at = clock.ticks(), clock.ticks() + _CALM_SECONDS
        for _ in range(_CALM_ROUNDS):
            for party in self._parties():
                if party.next_due() <= clock.ticks():
                    party.poll()
            if self.engine.next_due() <= clock.ticks():
                self._turn()
            due = min(each.next_due() for each in [self.engine, *self._parties()])
            if due > clock.ticks() >= look_at:
                if not find_left() or clock.ticks() > give_up_at:
                    break
                operate()
                look_at = clock.ticks() + _OPERATOR_LOOKS_EVERY
            else:
                clock.advance(min(due, look_at) - clock.ticks())
        require(not find_left(), check, find_left())

    def _leftovers(self):
        tables, retention = self.oracle.tables, self.settings.retention
        purges = self.oracle.retention.purges
        left = self.engine.leftovers() | {
            "open": [n for n, record in self.oracle.records.items() if record.done_at is None],
            "letters": tables.last_message(),
            "schedules": tables.schedules(),
            "over retention": purges and tables.done_count() > (retention.count or 0),
            "expiring": retention and retention.keys and list(tables.expiring(keys.KEYS)),
            "held": [task for worker in self.workers for task in worker.session._held],
            "unanswered": [c.asked[n - 1] for c in self.clients for n in sorted(c.unanswered)],
        }
        return {what: found for what, found in left.items() if found}
