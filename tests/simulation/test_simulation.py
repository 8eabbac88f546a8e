import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import astuple, replace

from durable_actors.model import requests
from durable_actors.model.payloads import outages
from durable_actors.model.settings import MIN_STORE_BYTES
from durable_actors.runtime import clock
from durable_actors.runtime.background.code_check import CodeCheck
from durable_actors.runtime.background.strays import Strays
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.hosting.router import Router
from durable_actors.runtime.instances import activities, signals, starts
from durable_actors.runtime.instances.activities import task_id
from durable_actors.runtime.instances.codecs import blocks
from durable_actors.runtime.instances.internal import TaskReport
from durable_actors.runtime.instances.kind import INSTANCES
from durable_actors.runtime.loop import loop
from durable_actors.runtime.loop.deduplication import Deduplication
from durable_actors.runtime.loop.expiry import Expiry
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.loop.rollbacks import Rollbacks
from durable_actors.runtime.payloads.blob_io import BlobIO
from durable_actors.runtime.payloads.pipeline import Pipeline
from durable_actors.runtime.payloads.references import BlobReferences
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.backlog import Backlog
from durable_actors.runtime.tables.messages import StopChild
from durable_actors.runtime.tables.writing import WritableTables
from durable_actors.runtime.turn.effects import PutTask
from durable_actors.runtime.turn.outbox import Outbox
from durable_actors.runtime.turn.overflow import Overflow
from durable_actors.runtime.turn.room import Review, StoreRoom
from durable_actors.store.space import Space
from durable_actors.store.store import Store
from durable_actors.workflow import bugs, replay
from durable_actors.workflow.machine import closing
from durable_actors.workflow.machine.branches import Starter
from durable_actors.workflow.machine.handlers import Handlers, _HandlerBranch
from durable_actors.workflow.machine.tasks import Run
from durable_actors.workflow.machine.undos import undo_all
from tests.simulation.attempts import Attempts
from tests.simulation.violation import Violation
from tests.simulation.world import World

# The simulator audits for itself.
pytestmark = [pytest.mark.no_audit, pytest.mark.slow]


@pytest.mark.parametrize(
    "seed",
    [
        *range(36),
        202039,
        204832,
        205704,
        301270,
        300364,
        300439,
        307119,
        308689,
        309340,
        317599,
        500357,
        504144,
        506547,
        507308,
        516448,
    ],
)
def test_the_guarantees_hold_under_faults(seed):
    World(seed).run()


@pytest.mark.parametrize("stress", ["tree", "codec", "blob outage", "max_size"])
def test_the_guarantees_hold_with_each_feature(stress):
    World(0, stress=[stress]).run()


def test_a_seed_gives_the_same_run_in_any_process():
    seeds, stress = range(3), ["codec", "max_size"]
    worlds = {seed: World(seed, lambda line: None, stress) for seed in seeds}
    here = "".join(f"{seed} {world.run().digest}\n" for seed, world in worlds.items())
    arguments = ["--seed", *map(str, seeds), "--stress", *stress]
    assert len(set(here.split()[1::2])) == len(seeds)
    for hash_seed in ("1", "2"):
        there = subprocess.check_output(
            [sys.executable, "-m", "tests.simulation", *arguments],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            text=True,
        )
        assert there == here


def dispatch_before_commit(monkeypatch):
    commit = Loop.commit

    def hasty(loop, is_last=False):
        transport = loop.services.transport
        for effect in loop.services.batch.effects:
            if isinstance(effect, PutTask):
                transport.put(*astuple(effect))
        transport.flush()
        return commit(loop, is_last)

    monkeypatch.setattr(Loop, "commit", hasty)


def no_fencing(monkeypatch):
    on_report = INSTANCES.handlers[TaskReport]

    def trusting(instance, report):
        pending = instance.activities.get((report.run, report.call))
        if pending is not None and report.kind == "done":
            report = replace(report, task_id=task_id(instance.number, pending))
        elif pending is not None and report.kind == "claimed":
            return  # or the broker would be told to drop the stale task
        on_report(instance, report)

    monkeypatch.setitem(INSTANCES.handlers, TaskReport, trusting)


def no_rollback_of_live_state(monkeypatch):
    roll_back = Rollbacks.roll_back

    def forgetful(rollbacks):
        with monkeypatch.context() as meanwhile:
            meanwhile.setattr(Cache, "evict", lambda cache, numbers: None)
            roll_back(rollbacks)

    monkeypatch.setattr(Rollbacks, "roll_back", forgetful)


def lost_receipts(monkeypatch):
    monkeypatch.setattr(Deduplication, "recall", lambda *arguments: False)


def fold_that_trims_too_early(monkeypatch):
    fold_slice = Store.fold_slice

    def impatient(store):
        if (fold := store._fold) is not None and store._head.folded < fold.last_record:
            store._trim(fold.last_record)
        fold_slice(store)

    monkeypatch.setattr(Store, "fold_slice", impatient)


@pytest.mark.parametrize(
    ("plant", "checks"),
    [
        (dispatch_before_commit, {"dispatch follows its commit"}),
        (lost_receipts, {"a repeated request is harmless", "a signal is applied once"}),
        (fold_that_trims_too_early, {"the store keeps what it committed"}),
    ],
)
def test_a_planted_fault_is_found(plant, checks, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation) as found:
        for seed in range(300):
            World(seed, is_lean=True).run()
    assert found.value.check in checks


def bugs_fail(monkeypatch):
    monkeypatch.setattr(bugs, "BUGS", frozenset())


def handler_error_eats_signal(monkeypatch):
    monkeypatch.setattr(Handlers, "_on_signal_handled", lambda handlers, *ending: None)


def handler_bug_eats_signal(monkeypatch):
    check_for_bug = Run.check_for_bug

    def only_outside_handlers(run, error, line):
        if not isinstance(run.branch, _HandlerBranch):
            check_for_bug(run, error, line)

    handler_error_eats_signal(monkeypatch)
    monkeypatch.setattr(Run, "check_for_bug", only_outside_handlers)


def update_results_not_compared(monkeypatch):
    monkeypatch.setattr(replay, "_compare_update", lambda *arguments: None)


def no_background_check(monkeypatch):
    monkeypatch.setattr(CodeCheck, "due", lambda check: math.inf)


def check_that_never_unmarks(monkeypatch):
    conclude = CodeCheck._conclude

    def unforgiving(check, trial, reason):
        conclude(check, trial, reason or trial.record.reason)

    monkeypatch.setattr(CodeCheck, "_conclude", unforgiving)


def task_ids_by_number_alone(monkeypatch):
    def numbers(number, pending):
        return task_id(number, replace(pending, since=0.0, run_id=""))

    monkeypatch.setattr(activities, "task_id", numbers)


def task_ids_by_number_alone_and_no_claim_judged(monkeypatch):
    """The claim would give the fault away before its result could."""
    task_ids_by_number_alone(monkeypatch)
    monkeypatch.setattr(Attempts, "check_claim", lambda *arguments: None)


def handles_by_number_alone(monkeypatch):
    route_request = Router.route_request

    def trusting(router, request, reply):
        if isinstance(request, requests.Addressed):
            record = router.cache.services.tables.record(request.number)
            request = replace(request, ref=record.ref(request.number)) if record else request
        route_request(router, request, reply)

    monkeypatch.setattr(Router, "route_request", trusting)


def replacement_drops_signals(monkeypatch):
    monkeypatch.setattr(starts, "_hands_over", lambda old, new: False)


def signal_key_ignored_by_replace(monkeypatch):
    is_replaced = starts._is_replaced

    def keyless(instance, request):
        return is_replaced(instance, replace(request, signal_key=None))

    monkeypatch.setattr(starts, "_is_replaced", keyless)


def redriven_undo_gets_new_key(monkeypatch):
    call = Starter.call

    def anew(starter, made, given=None, is_undo=False, earlier=None):
        return call(starter, made, given, is_undo)

    monkeypatch.setattr(Starter, "call", anew)


def failed_undo_is_forgotten(monkeypatch):
    def forgetful(starter, undos):
        yield from undo_all(starter, undos)
        undos.clear()

    monkeypatch.setattr(closing, "undo_all", forgetful)


def any_downtime_is_believed(monkeypatch):
    monkeypatch.setattr(clock, "PLAUSIBLE_DOWNTIME", math.inf)


def backlog_is_not_passed_on(monkeypatch):
    monkeypatch.setattr(signals, "pass_on", lambda *arguments: 0)


def backlog_drops_what_a_run_leaves(monkeypatch):
    monkeypatch.setattr(signals, "pass_on", lambda instance, run_state, untaken: run_state.signals)


def taken_signal_stays_in_backlog(monkeypatch):
    monkeypatch.setattr(Backlog, "remove", lambda *arguments: None)


def backlog_skips_a_signal(monkeypatch):
    row_from = Backlog._row_from
    monkeypatch.setattr(Backlog, "_row_from", lambda *arguments: row_from(*arguments)[::-1])


def batch_loses_its_last_signal(monkeypatch):
    hold_all = signals._hold_all
    monkeypatch.setattr(signals, "_hold_all", lambda it, all, key: hold_all(it, all[:-1], key))


def parked_call_is_never_refilled(monkeypatch):
    monkeypatch.setattr(loop, "route_refills", lambda cache: None)
    monkeypatch.setattr(Overflow, "has_room", lambda overflow: False)


def key_expires_early(monkeypatch):
    delete = Expiry._delete_keys
    monkeypatch.setattr(Expiry, "_delete_keys", lambda it, number, _: delete(it, number, math.inf))


def key_is_not_queued_to_expire(monkeypatch):
    monkeypatch.setattr(WritableTables, "note_expiring", lambda *arguments: None)


def closed_parent_stops_no_child(monkeypatch):
    post = Outbox.post

    def lossy(outbox, message):
        if not isinstance(message, StopChild):
            post(outbox, message)

    monkeypatch.setattr(Outbox, "post", lossy)


def purge_leaves_the_backlog(monkeypatch):
    monkeypatch.setattr(WritableTables, "drop_backlog", lambda *arguments: None)


def backlog_holds_no_blobs(monkeypatch):
    take = BlobReferences.take

    def careless(references, reference, number, run):
        if number < keys.backlog_holder(0):
            take(references, reference, number, run)

    monkeypatch.setattr(BlobReferences, "take", careless)


def trash_is_forgotten(monkeypatch):
    monkeypatch.setattr(BlobIO, "_delete_trash", lambda blob_io, own: list(own))


def strays_stay(monkeypatch):
    monkeypatch.setattr(Strays, "_look_at", lambda *arguments: None)


def outage_blocks_for_ever(monkeypatch):
    monkeypatch.setattr(outages, "TRIES", 1)
    monkeypatch.setattr(blocks, "reconsider", lambda instance: None)


def backlog_is_not_encrypted(monkeypatch):
    write = Pipeline.write

    def open_write(pipeline, item, number, run=0):
        stored = write(pipeline, item, number, run)
        return item if number > keys.backlog_holder(0) else stored

    monkeypatch.setattr(Pipeline, "write", open_write)


def claims_are_never_reviewed(monkeypatch):
    def idle(room):
        room.due = math.inf
        return Review([], [], False)

    monkeypatch.setattr(StoreRoom, "review", idle)


def max_size_is_ignored(monkeypatch):
    monkeypatch.setattr(Space, "limit", 2 * MIN_STORE_BYTES)


_SIGNALS = ["send", "send_many", "small bounds"]
_DEPLOYS, _RESTORES = ["deploy"], ["backup", "restore", "wipe"]


@pytest.mark.parametrize(
    ("plant", "stress", "check"),
    [
        (no_fencing, ["partition", "slow disk"], "only a failure spends an attempt"),
        (no_rollback_of_live_state, ["full disk"], "histories have no gaps"),
        (bugs_fail, _DEPLOYS, "a bug fails no instance"),
        (bugs_fail, _DEPLOYS, "a bug runs no undo"),
        (handler_bug_eats_signal, [*_DEPLOYS, "send"], "a bug consumes no signal"),
        (handler_error_eats_signal, ["send"], "a handler's failure ends its run"),
        (update_results_not_compared, [*_DEPLOYS, "update"], "what cannot be replayed is marked"),
        (no_background_check, _DEPLOYS, "what cannot be replayed is marked"),
        (check_that_never_unmarks, _DEPLOYS, "what is fixed is unmarked"),
        (task_ids_by_number_alone, _RESTORES, "claims are fenced"),
        (task_ids_by_number_alone_and_no_claim_judged, _RESTORES, "results are fenced"),
        (handles_by_number_alone, _RESTORES, "a handle reaches only its own instance"),
        (replacement_drops_signals, ["replace"], "a replacement inherits unread signals"),
        (signal_key_ignored_by_replace, ["replace", "terminate"], "a signal is applied once"),
        (redriven_undo_gets_new_key, ["failed undo"], "an undo keeps its key"),
        (failed_undo_is_forgotten, ["failed undo"], "no undo is lost in silence"),
        (any_downtime_is_believed, ["boot in the future"], "a wrong clock ends no wait"),
        (backlog_is_not_passed_on, _SIGNALS, "signals carry over"),
        (backlog_drops_what_a_run_leaves, _SIGNALS, "a backlog loses no signal"),
        (taken_signal_stays_in_backlog, _SIGNALS, "a taken signal leaves the backlog"),
        (backlog_skips_a_signal, _SIGNALS, "signals keep their order"),
        (batch_loses_its_last_signal, _SIGNALS, "a batch of signals arrives whole"),
        (parked_call_is_never_refilled, ["start", "small bounds"], "everything finishes"),
        (key_expires_early, [*_SIGNALS, "key retention"], "no key expires early"),
        (key_is_not_queued_to_expire, _SIGNALS, "what can expire is queued"),
        (closed_parent_stops_no_child, ["tree", "terminate"], "children stop with their parent"),
        (purge_leaves_the_backlog, _SIGNALS, "a purge leaves nothing"),
        (backlog_holds_no_blobs, ["codec", *_SIGNALS], "no blob that is needed is missing"),
        (trash_is_forgotten, ["codec"], "no blob is left"),
        (strays_stay, ["codec", "broken connection", "worker death"], "no stray blob is left"),
        (outage_blocks_for_ever, ["blob outage"], "everything finishes"),
        (backlog_is_not_encrypted, ["codec", *_SIGNALS], "what is private is encrypted"),
        (claims_are_never_reviewed, ["max_size"], "everything finishes"),
        (max_size_is_ignored, ["max_size", "fill"], "the file keeps to max_size"),
    ],
)
def test_a_planted_fault_is_found_by_its_own_check(plant, stress, check, monkeypatch):
    """These faults do harm of several kinds, so other checks may come first on other seeds."""
    plant(monkeypatch)
    worlds = (World(seed, stress=stress, is_lean=True) for seed in range(300))
    assert check in map(failed_check, worlds)


def failed_check(world):
    try:
        world.run()
    except Violation as violation:
        return violation.check
    except Exception as error:  # a planted fault may crash the engine before any check sees it
        return repr(error)
    return None
