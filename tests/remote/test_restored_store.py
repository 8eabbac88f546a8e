"""Workers and clients that outlive a restore, or a store that is made anew."""

import shutil
import threading

import pytest

from durable_actors import (
    Client,
    Engine,
    NotFound,
    Worker,
    activity,
    current_activity,
    maintenance,
    workflow,
)
from tests.waiting import until, waiting_on


class Bank:
    def __init__(self):
        self.charged, self.may_end = [], threading.Event()

    @activity
    def charge(self, who):
        self.charged.append(who)
        self.may_end.wait(20)
        return f"charged {who}"


@workflow
async def pay(ctx):
    return await Bank.charge(await ctx.receive("who"))


def engine_on(store):
    return Engine(store, [pay], threads=0, lease=0.5)


@pytest.mark.parametrize("how", ["restored", "restored with the instance", "wiped"])
@pytest.mark.parametrize("has_ended", [True, False], ids=["result", "claim"])
def test_nothing_of_the_lost_time_reaches_another_call(store, tmp_path, how, has_ended):
    bank = Bank()
    with engine_on(store) as engine:
        if how == "restored with the instance":
            waiting_on(engine.start(pay(), "order"), "signal")
    maintenance.backup(store, tmp_path / "backup")
    with Worker(store, [bank]) as worker, Client(store) as client:
        with engine_on(store):
            alice = client.start(pay(), "order", signal=("who", "alice"))
            until(lambda: bank.charged)
        if has_ended:
            bank.may_end.set()
            until(lambda: not worker.status().tasks)
        shutil.rmtree(store) if how == "wiped" else maintenance.restore(tmp_path / "backup", store)
        with engine_on(store) as engine:
            bob = engine.start(pay(), "order", signal=("who", "bob"))
            until(lambda: "bob" in bank.charged)
            bank.may_end.set()
            assert bob.result(20) == "charged bob"
            if how != "restored with the instance":
                for act in (alice.info, alice.result, alice.purge, lambda: list(alice.history())):
                    with pytest.raises(NotFound):
                        act()


@pytest.mark.parametrize("how", ["returns", "raises"])
def test_a_cancel_of_the_lost_time_cuts_no_call_short(store, tmp_path, how):
    attempts, may_end = [], threading.Event()

    @activity(name="flash")
    def flash():
        attempts.append(context := current_activity())
        if len(attempts) > 1:
            return "all of it"
        may_end.wait(20)
        if how == "raises":
            raise OSError("stopped")
        return "half of it" if context.cancelled else "all of it"

    @workflow(name="update")
    async def update(ctx):
        return await flash()

    with Engine(store, [update], threads=0, lease=0.5) as engine:
        waiting_on(engine.start(update(), "device"), "activity")
    maintenance.backup(store, tmp_path / "backup")
    with Worker(store, [flash]):
        with Engine(store, [update], threads=0, lease=0.5) as engine:
            until(lambda: attempts)
            engine.get("device").cancel()
            until(lambda: attempts[0].cancelled)
        may_end.set()
        maintenance.restore(tmp_path / "backup", store)
        with Engine(store, [update], threads=0) as engine:
            assert engine.get("device").result(20) == "all of it"
    assert [each.attempt for each in attempts] == [1, 1]


def test_results_that_are_read_ahead_are_not_those_of_a_later_store(store):
    quick = workflow(lambda ctx, n: n, name="quick")
    with Client(store) as client:
        with Engine(store, [quick]):
            old = client.start_many([quick(1), quick(2)])
        shutil.rmtree(store)
        with Engine(store, [quick]) as engine:
            assert [each.result() for each in engine.start_many([quick(3), quick(4)])] == [3, 4]
            with pytest.raises(NotFound):
                old[0].result()
            with pytest.raises(NotFound):
                old[1].result()
