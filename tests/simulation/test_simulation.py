import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from durable_actors.runtime import routes
from durable_actors.runtime.activities import task_id
from durable_actors.runtime.directory import Directory
from durable_actors.runtime.loop import Loop
from durable_actors.runtime.messages import TaskReport
from durable_actors.runtime.receipts import Receipts
from durable_actors.store.store import Store
from tests.simulation.violation import Violation
from tests.simulation.world import World

# The simulator audits for itself.
pytestmark = pytest.mark.no_audit


@pytest.mark.parametrize("seed", [*range(50), 111072])
def test_the_guarantees_hold_under_faults(seed):
    World(seed).run()


def test_a_seed_gives_the_same_run_in_any_process():
    seeds = range(4)
    here = "".join(f"{seed} {World(seed, lambda line: None).run().digest}\n" for seed in seeds)
    assert len(set(here.split()[1::2])) == len(seeds)
    for hash_seed in ("1", "2"):
        there = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation", "--seed", *map(str, seeds)],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert there == here


def dispatch_before_commit(monkeypatch):
    commit = Loop.commit

    def hasty(loop, is_last=False):
        transport = loop.turn.transport
        for function, *arguments in loop.turn.effects:
            if function == transport.put:
                function(*arguments)
        transport.flush()
        return commit(loop, is_last)

    monkeypatch.setattr(Loop, "commit", hasty)


def no_fencing(monkeypatch):
    on_report = routes.RULES.messages[TaskReport]

    def trusting(instance, report):
        job = instance.jobs.get((report.run, report.call))
        if job is not None and report.kind == "done":
            report = replace(report, task_id=task_id(instance.number, job))
        elif job is not None and report.kind == "claimed":
            return  # or the broker would be told to drop the stale task
        on_report(instance, report)

    monkeypatch.setitem(routes.RULES.messages, TaskReport, trusting)


def no_rollback_of_live_state(monkeypatch):
    roll_back = Loop._roll_back

    def forgetful(loop, error):
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(Directory, "evict", lambda directory, numbers: None)
            roll_back(loop, error)

    monkeypatch.setattr(Loop, "_roll_back", forgetful)


def lost_receipts(monkeypatch):
    monkeypatch.setattr(Receipts, "recall", lambda *arguments: False)


def fold_that_trims_too_early(monkeypatch):
    fold_slice = Store.fold_slice

    def impatient(store):
        if (fold := store._fold) is not None and store._head.folded < fold.last_record:
            store._write(lambda txn: fold.trim(txn, store._journal), folded=fold.last_record)
        fold_slice(store)

    monkeypatch.setattr(Store, "fold_slice", impatient)


@pytest.mark.parametrize(
    ("plant", "checks"),
    [
        (dispatch_before_commit, {"dispatch follows its commit"}),
        (no_fencing, {"only a failure spends an attempt"}),
        (no_rollback_of_live_state, {"histories have no gaps", "replay equals live"}),
        (lost_receipts, {"a repeated request is harmless", "a signal is applied once"}),
        (fold_that_trims_too_early, {"the store keeps what it committed"}),
    ],
)
def test_a_planted_fault_is_found(plant, checks, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation) as found:
        for seed in range(300):
            World(seed).run()
    assert found.value.check in checks
