"""Locks, `atomic`, and the deadlocks that they and calls could make."""

import contextlib
import random
import threading

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    BadValue,
    Deadlock,
    Refused,
    TimedOut,
    WorkflowFailed,
    method,
    workflow,
)
from durable_actors.runtime.instances.actors import waits
from durable_actors.runtime.instances.kind import INSTANCES
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.messages import ReportWaits
from durable_actors.runtime.turn import pacing
from tests.runtime.actors.bank import Account, ann, bob, cat, held, state
from tests.waiting import until, waiting_on


def info(engine, actor=ann):
    return engine.actor(actor).info()


def test_an_atomic_does_all_or_nothing(restart):
    engine = restart()
    engine.ask(ann.deposit(500))
    calls = ann.deposit(-200), bob.deposit(200), ann.deposit(-1), ann.total()
    assert engine.atomic(*calls, key="k") == [300, 200, 299, 299]
    engine = restart()
    assert engine.atomic(*calls, key="k") == [300, 200, 299, 299]
    with pytest.raises(ActorFailed, match="overdrawn"):
        engine.atomic(cat.deposit(300), bob.note("x"), ann.deposit(-300))
    with pytest.raises(BadValue, match="only def methods"):
        engine.atomic(bob.deposit(1), ann.hold())
    assert {each.id: each.state for each in engine.actors(Account)} == {
        "ann": {"balance": 299, "log": []},
        "bob": {"balance": 200, "log": []},
    }


def test_an_atomic_waits_for_its_actors_and_holds_none_meanwhile(restart):
    engine = restart()
    engine.tell_many([ann.hold(), ann.deposit(5)])
    with pytest.raises(TimeoutError):
        engine.atomic(ann.deposit(-5), bob.deposit(5), key="k", timeout=0.05)
    engine.tell(ann.deposit(100))
    engine = restart()
    assert engine.ask(bob.deposit(1)) == 1
    threading.Timer(0.05, held(engine).send, ["go"]).start()
    assert engine.atomic(ann.deposit(-5), bob.deposit(5), key="k") == [0, 6]


@workflow
async def locker(ctx, ids: list[str], ending: str = "return", timeout: float | None = None):
    first = Account.at(ids[0])
    ctx.tell(first.note("before"))
    async with ctx.lock(*map(Account.at, ids), timeout=timeout):
        await first.note("in")
        await ctx.receive("go")
        await ctx.atomic(first.note("atomic"), cat.deposit(1))
        ctx.tell(first.pay_out(1))
        ctx.tell(first.note("told"))
        if ending == "raise":
            raise ValueError
        if ending == "continue":
            ctx.continue_as_new(idle())
    await ctx.receive("end")


@workflow
async def idle(ctx):
    await ctx.receive("never")


def test_locked_actors_take_only_their_holders_messages(restart):
    engine = restart(locker)
    waiting_on(engine.start(locker(["ann", "bob"]), id="l"), "signal")
    engine.tell_many([ann.note("other"), bob.note("other")])
    engine = restart()
    assert (info(engine).status, info(engine).locked_by, info(engine, bob).inbox) == (
        "locked",
        "l",
        1,
    )
    assert engine.ask(ann.total()) == 0
    with pytest.raises(Refused, match="locked by instance 'l'"):
        engine.actor(bob).delete()
    engine.get("l").send("go")
    engine.ask(ann.deposit(1))
    assert state(engine)["log"] == ["before", "in", "atomic", "told", "other"]
    assert (state(engine, bob)["log"], info(engine).locked_by) == (["other"], None)


@pytest.mark.parametrize("ending", ["raise", "continue", "cancel", "terminate"])
def test_a_lock_is_freed_however_its_holder_ends(restart, ending):
    engine = restart(locker, idle)
    waiting_on(engine.start(locker(["ann", "bob"], ending), id="l"), "signal")
    waiting_on(engine.start(locker(["bob"]), id="next"), "lock")
    engine = restart()
    assert info(engine, bob).wanted_by == ["next"]
    handle = engine.get("l")
    getattr(handle, ending, lambda: handle.send("go"))()
    until(lambda: info(engine, bob).locked_by == "next")
    assert info(engine).locked_by is None


def test_a_failure_within_a_lock_is_not_redriven(restart):
    handle = restart(locker).start(locker(["ann"], "raise"), signal=("go", None))
    with pytest.raises(WorkflowFailed):
        handle.result(10)
    with pytest.raises(Refused, match="followed the failure"):
        handle.redrive()


@pytest.mark.parametrize("how", ["timeout", "terminate"])
def test_locks_are_taken_all_at_once_or_not_at_all(restart, how):
    engine = restart(locker)
    engine.tell(bob.hold())
    handle = engine.start(locker(["ann", "bob"], timeout=0.2 if how == "timeout" else None))
    assert engine.ask(ann.deposit(1)) == 1
    if how == "timeout":
        with pytest.raises(WorkflowFailed) as caught:
            handle.result(10)
        assert caught.value.matches(TimedOut)
    else:
        waiting_on(handle, "lock")
        handle.terminate()
    held(engine := restart(), bob).send("go")
    assert engine.ask(bob.deposit(1)) == 1
    assert (info(engine).locked_by, info(engine, bob).wanted_by) == (None, [])


@workflow
async def transfers(ctx, pairs: list[tuple[str, str]]):
    async def transfer(source, target):
        async with ctx.lock(source, target):
            if (balance := await source.total()) > 0:
                await source.pay_out(balance)
                await target.deposit(balance)

    await ctx.gather(*(transfer(Account.at(a), Account.at(b)) for a, b in pairs))


def test_many_locks_of_runs_and_of_their_branches_conserve_money(restart):
    ids, chance = list("abcd"), random.Random(1)
    engine = restart(transfers)
    engine.tell_many([Account.at(each).deposit(10) for each in ids])
    pairs = [[tuple(chance.sample(ids, 2)) for _ in range(6)] for _ in range(8)]
    engine.start_many({str(n): transfers(each) for n, each in enumerate(pairs)})
    engine = restart()
    for n in range(8):
        engine.get(str(n)).result(30)
    infos = list(engine.actors(Account))
    assert sum(each.state["balance"] for each in infos) == 40
    assert {each.status for each in infos} == {"idle"}


class Node(Actor):
    calls: int = 0

    @method
    def ping(self, ctx) -> str:
        self.calls += 1
        return "pong"

    @method
    async def visit(self, ctx, path: list[str], how: str = "await", waits: bool = False) -> str:
        """Calls along the path, whose last actor is only pinged."""
        if waits:
            await ctx.receive("go")
        target = Node.at(path[0])
        call = target.visit(path[1:], how) if path[1:] else target.ping()
        try:
            return await (call if path[1:] else last_call(ctx, call, target, how))
        except Deadlock as error:
            return str(error)


async def last_call(ctx, call, target, how):
    match how:
        case "await":
            return await call
        case "gather":
            return (await ctx.gather(call, ctx.sleep(0)))[0]
        case "late":
            task = ctx.call(call)
            await ctx.sleep(0.05)
            return await task
        case "atomic":
            return (await ctx.atomic(call))[0]
        case "race":
            await ctx.race(call, ctx.sleep(0.05))
        case "unawaited":
            ctx.call(call)
            await ctx.sleep(0.05)
        case "timeout":
            with contextlib.suppress(TimedOut):
                await ctx.call(call, timeout=0.05)
        case "grandchild":
            call.used = True
            return await relay(target.id, 1)
    return "gave up"


@workflow
async def relay(ctx, id: str, depth: int) -> str:
    if depth:
        return await relay(id, depth - 1)
    try:
        return await Node.at(id).ping()
    except Deadlock as error:
        return str(error)


a, b = Node.at("a"), Node.at("b")


@pytest.mark.parametrize("how", ["await", "gather", "late", "atomic", "grandchild"])
@pytest.mark.parametrize("path", [["a"], ["b", "c", "a"]])
def test_the_call_that_would_close_a_cycle_raises(restart, how, path):
    engine = restart(Node, relay)
    engine.tell(a.visit(path, how, True), key="k")
    held(engine := restart(), a).send("go")
    problem = engine.ask(a.visit(path, how), key="k", timeout=10)
    assert problem.startswith("this would be a deadlock")
    assert all(f"actor Node '{each}'" in problem for each in path)
    assert ("its child" in problem) is (how == "grandchild")
    assert engine.ask(a.ping()) == "pong"
    assert state(engine, a) == {"calls": 1}


@pytest.mark.parametrize("how", ["race", "unawaited", "timeout"])
def test_a_wait_that_can_end_by_itself_closes_no_cycle(restart, how):
    engine = restart(Node)
    assert engine.ask(a.visit(["b", "a"], how), timeout=10) == "gave up"
    until(lambda: state(engine, a) == {"calls": 1})


def test_of_two_methods_that_call_each_other_the_later_call_raises(restart):
    engine = restart(Node, cache_size=0)
    engine.tell(a.visit(["b"], waits=True), key="k")
    engine.tell(b.visit(["a"], waits=True), key="k")
    (first := held(engine, a)).send("go")
    waiting_on(first, "actor")
    held(engine := restart(), b).send("go")
    assert "deadlock" in engine.ask(b.visit([]), key="k", timeout=10)
    assert engine.ask(a.visit([]), key="k", timeout=10) == "pong"


@workflow
async def nested(ctx, outer: str, inner: str) -> str:
    async with ctx.lock(Node.at(outer)):
        await ctx.receive("go")
        try:
            async with ctx.lock(Node.at(inner)):
                return await Node.at(inner).ping()
        except Deadlock as error:
            return str(error)


def test_the_lock_that_would_close_a_cycle_raises(restart):
    engine = restart(Node, nested)
    one, two, three = (engine.start(nested(*ids), id=ids) for ids in ("ab", "ba", "cc"))
    for handle in (one, two, three):
        waiting_on(handle, "signal")
    one.send("go")
    waiting_on(one, "lock")
    engine = restart()
    for id in ("ba", "cc"):
        engine.get(id).send("go")
        assert f"locked by instance '{id}'" in engine.get(id).result(10)
    assert engine.get("ab").result(10) == "pong"


@workflow
async def script(ctx, name: str):
    return await globals()[name](ctx)


async def tells_and_leaves(ctx):
    async with ctx.lock(ann):
        ctx.tell(ann.hold())
        ctx.tell(ann.note("told"))


def test_what_a_holder_has_told_goes_before_a_lock_that_has_waited_longer(restart):
    engine = restart(script)
    engine.tell(bob.hold())
    with pytest.raises(TimeoutError):
        engine.atomic(bob.note("atomic"), ann.note("atomic"), key="k", timeout=0.05)
    engine.tell_many([ann.pay_out(1), ann.note("one"), ann.note("two"), ann.note("three")])
    engine.ask(ann.deposit(1))
    engine.start(script("tells_and_leaves")).result(10)
    held(engine := restart(), bob).send("go")
    engine.ask(bob.deposit(1))
    held(engine).send("go")
    engine.atomic(bob.note("atomic"), ann.note("atomic"), key="k", timeout=10)
    assert state(engine)["log"][3:] == ["told", "atomic"]


async def awaits_an_earlier_atomic(ctx):
    async def holder():
        async with ctx.lock(ann):
            return await task

    branch = ctx.spawn(holder())
    await ctx.receive("go")
    task = ctx.atomic(ann.deposit(1))
    return await branch


def test_an_atomic_does_not_wait_for_a_lock_that_its_own_run_gets_meanwhile(restart):
    engine = restart(script)
    engine.tell(ann.hold())
    waiting_on(handle := engine.start(script("awaits_an_earlier_atomic"), id="s"), "lock")
    handle.send("go")
    until(lambda: info(engine).wanted_by == ["s", "s"])
    held(engine := restart()).send("go")
    assert engine.get("s").result(10) == [1]


def test_a_cycle_that_the_grant_of_a_lock_closes_is_found(restart):
    class Caller(Node):
        @method
        async def hold(self, ctx) -> None:
            await ctx.receive("go")

        @method
        async def call(self, ctx) -> str:
            await ctx.receive("go")
            return await Caller.at("a").ping()

    @workflow
    async def holder(ctx) -> str:
        task = ctx.call(Caller.at("b").ping())
        async with ctx.lock(Caller.at("a")):
            return await task

    engine, one, other = restart(Caller, holder), Caller.at("a"), Caller.at("b")
    engine.tell(one.hold())
    engine.tell(other.call(), key="k")
    waiting_on(engine.start(holder(), id="h"), "lock")
    (caller := held(engine, other)).send("go")
    waiting_on(caller, "actor")
    held(engine := restart(), one).send("go")
    with pytest.raises(ActorFailed, match="deadlock"):
        engine.ask(other.call(), key="k", timeout=10)
    assert engine.get("h").result(10) == "pong"


async def races_a_lock(ctx):
    async def twice():
        async with ctx.lock(ann), ctx.lock(ann):
            pass

    branch = ctx.spawn(twice())
    first = await ctx.race(branch, ctx.receive("go"))
    branch.cancel()
    return first is branch


def test_a_lock_of_a_branch_in_a_race_closes_no_cycle(restart):
    waiting_on(restart(script).start(script("races_a_lock"), id="s"), "lock")
    (handle := restart().get("s")).send("go")
    assert handle.result(10) is False


def test_a_run_that_could_not_say_what_it_awaits_says_so_to_the_next_engine(restart, monkeypatch):
    engine = restart(Node)
    engine.tell(a.visit(["b"], waits=True), key="k")
    engine.tell(b.visit(["a"], waits=True), key="k")
    (first := held(engine, a)).send("go")
    waiting_on(first, "actor")
    second, on_asked, asked = held(engine, b), waits.on_asked, []

    def on_asked_of_stuck_code(instance, message):
        asked.append(instance.services.pacing.on_stuck("Node.visit"))
        on_asked(instance, message)

    with monkeypatch.context() as meanwhile:
        meanwhile.setitem(INSTANCES.handlers, ReportWaits, on_asked_of_stuck_code)
        meanwhile.setattr(pacing, "SUSPICION", 1_000)
        second.send("go")
        until(lambda: asked)
        engine.close()
    assert "deadlock" in restart().ask(b.visit([]), key="k", timeout=10)


def test_an_atomic_of_several_methods_runs_however_short_the_turns_are(restart, monkeypatch):
    monkeypatch.setattr(pacing, "SLICE", 0)
    assert restart().atomic(ann.deposit(1), bob.note("x"), timeout=10) == [1, None]


async def fans_out_in_a_lock(ctx):
    async with ctx.lock(bob):
        await ctx.gather(*(ann.deposit(1) for _ in range(100)))


@pytest.mark.no_audit  # which reads them all
def test_a_holders_call_does_not_read_the_claims_of_its_other_calls(restart, monkeypatch):
    engine, reads, of_run = restart(script), [], Claims.of_run

    def counted(*given):
        reads.extend(found := of_run(*given))
        return found

    monkeypatch.setattr(Claims, "of_run", counted)
    engine.tell(ann.hold())
    engine.start(script("fans_out_in_a_lock"))
    until(lambda: info(engine).inbox == 100)
    assert len(reads) < 100


async def gives_up_a_lock(ctx):
    async def holder():
        async with ctx.lock(ann):
            pass

    branch = ctx.spawn(holder())
    await ctx.receive("go")
    branch.cancel()
    await ctx.sleep(0)
    return await bob.deposit(-1)


def test_a_run_is_redriven_whose_lock_was_granted_just_after_it_gave_that_up(restart):
    engine = restart(script)
    engine.tell_many([ann.note("x"), ann.hold()])
    waiting_on(handle := engine.start(script("gives_up_a_lock"), id="s"), "lock")
    handle.pause()
    handle.send("go")
    held(engine).send("go")
    until(lambda: info(engine).locked_by == "s")
    handle.resume()
    with pytest.raises(WorkflowFailed):
        handle.result(10)
    (engine := restart()).ask(bob.deposit(1))
    engine.get("s").redrive()
    assert engine.get("s").result(10) == 0


def test_a_failed_methods_wait_for_its_calls_before_its_undos_closes_a_cycle(restart):
    class Hasty(Actor):
        @method
        def ping(self, ctx) -> None:
            pass

        @method
        async def fail(self, ctx) -> None:
            ctx.undo(ann.note("undone"))
            ctx.call(self.ping())
            await ctx.receive("go")
            raise ValueError("too late")

    hasty = Hasty.at("h")
    restart(Hasty).tell(hasty.fail(), key="k")
    held(engine := restart(), hasty).send("go")
    with pytest.raises(ActorFailed, match="too late"):
        engine.ask(hasty.fail(), key="k", timeout=10)
    assert state(engine)["log"] == ["undone"]
