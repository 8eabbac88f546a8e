import os
import subprocess
import sys
from pathlib import Path

import pytest

from durable_actors.runtime.actors import arrivals, deadlocks, fitting, locks
from durable_actors.runtime.actors.live import LiveActor
from durable_actors.runtime.actors.steps import DirectStep
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances.actors import commands
from durable_actors.runtime.tables.actors.inboxes import Inbox
from durable_actors.workflow.machine import waits
from tests.simulation import world
from tests.simulation.actors.ledger import ALARMS, EXCLUSION, MONEY, ONCE, ORDER
from tests.simulation.actors.world import ActorWorld
from tests.simulation.test_simulation import failed_check

# The simulator audits for itself.
pytestmark = pytest.mark.no_audit


@pytest.mark.parametrize(
    "seed",
    [0, 1, 2, 50135, 51268, 400010, 401874, 606235, 608053, 612928, 701800, 702413]
    + [pytest.param(n, marks=pytest.mark.slow) for n in range(3, 36)],
)
def test_the_rules_of_actors_hold_under_faults(seed):
    ActorWorld(seed).run()


@pytest.mark.slow
@pytest.mark.parametrize("stress", ["codec", "blob outage", "max_size", "small bounds"])
def test_the_rules_of_actors_hold_with_each_feature(stress):
    ActorWorld(0, stress=[stress]).run()


@pytest.mark.slow
def test_a_seed_with_actors_gives_the_same_run_in_any_process():
    seeds = range(3)
    here = "".join(f"{seed} {ActorWorld(seed, lambda line: None).run().digest}\n" for seed in seeds)
    for hash_seed in ("1", "2"):
        there = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation", "--actors", "--seed", *map(str, seeds)],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert there == here


def atomic_stores_one_actor(monkeypatch):
    store = DirectStep._store

    def partly(step, done, effects):
        done.changes = dict(list(done.changes.items())[:1])
        store(step, done, effects)

    monkeypatch.setattr(DirectStep, "_store", partly)


def migration_keeps_the_version(monkeypatch):
    def adopt(actor):
        if actor.state is not None:
            actor.state = actor.fitted

    monkeypatch.setattr(fitting, "adopt", adopt)


def actors_outlive_a_failed_commit(monkeypatch):
    def forgetful(cache):
        touched = cache._touched.items()
        cache.evict([number for number, actor in touched if not isinstance(actor, LiveActor)])

    monkeypatch.setattr(Cache, "roll_back", forgetful)


def keys_are_ignored(monkeypatch):
    monkeypatch.setattr(arrivals, "_first_outcome", lambda *arguments: None)


def newest_message_goes_first(monkeypatch):
    monkeypatch.setattr(Inbox, "append", Inbox.put_back)


def delayed_message_is_dropped(monkeypatch):
    monkeypatch.setattr(Inbox, "delay", lambda *arguments: None)


def alarm_rings_early(monkeypatch):
    set_alarm = Inbox.set_alarm
    monkeypatch.setattr(Inbox, "set_alarm", lambda *given: set_alarm(*given[:-1], given[-1] / 2))


def closed_run_keeps_its_locks(monkeypatch):
    release = commands.release
    monkeypatch.setattr(commands, "release", lambda run, call=0: call and release(run, call))


def atomic_ignores_locks(monkeypatch):
    is_free = locks._is_free

    def careless(actor, claim, after):
        is_locked = actor.record.holder is not None and actor.record.running is None
        return (claim.kind == "atomic" and is_locked) or is_free(actor, claim, after)

    monkeypatch.setattr(locks, "_is_free", careless)


def cycles_are_not_looked_for(monkeypatch):
    monkeypatch.setattr(deadlocks, "_cycle_from", lambda *arguments: None)
    monkeypatch.setattr(world, "_CALM_SECONDS", 600)


def timeouts_close_cycles(monkeypatch):
    monkeypatch.setattr(waits, "_is_unbounded", lambda task: True)


def failed_message_is_not_counted(monkeypatch):
    add_failed = Inbox.add_failed

    def uncounted(inbox, failed):
        add_failed(inbox, failed)
        inbox._record.failed = 1

    monkeypatch.setattr(Inbox, "add_failed", uncounted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "stress", "check"),
    [
        (atomic_stores_one_actor, ["atomic"], MONEY),
        (migration_keeps_the_version, ["deploy"], MONEY),
        (actors_outlive_a_failed_commit, ["full disk"], "a method sees all rows before it"),
        (keys_are_ignored, ["repeat"], ONCE),
        (newest_message_goes_first, [], ORDER),
        (delayed_message_is_dropped, ["tell"], "an acknowledged message takes effect"),
        (alarm_rings_early, ["tell"], ALARMS),
        (closed_run_keeps_its_locks, ["terminate", "operate"], "no lock outlives its holder"),
        (atomic_ignores_locks, ["atomic"], EXCLUSION),
        (cycles_are_not_looked_for, [], "everything finishes"),
        (timeouts_close_cycles, [], "no deadlock is false"),
        (failed_message_is_not_counted, [], "accounts match their rows"),
    ],
)
def test_a_fault_planted_in_the_actors_is_found_by_its_own_check(plant, stress, check, monkeypatch):
    plant(monkeypatch)
    worlds = (ActorWorld(seed, stress=stress, is_lean=True) for seed in range(300))
    assert check in map(failed_check, worlds)
