"""A `def` method is one step: all that it does commits together, or nothing does."""

import asyncio
import threading
from dataclasses import dataclass, field
from decimal import Decimal, getcontext
from functools import cached_property
from itertools import islice

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    AlreadyExists,
    AsyncEngine,
    BadValue,
    Engine,
    NotFound,
    Refused,
    Table,
    TimedOut,
    method,
    workflow,
)
from durable_actors.store.store import Store
from tests.runtime.actors.bank import Account, Bank, ann, bob, failed, held, state
from tests.waiting import until


@workflow
def greet(ctx, name: str) -> str:
    return f"hello {name}"


@dataclass
class Line:
    sku: str
    tags: list[str] = field(default_factory=list)


class Scripted(Actor):
    """Its one method does whatever the test has put in `SCRIPT`."""

    count: int = 0
    lines: dict[str, Line] = field(default_factory=dict)
    rows: Table[int, list[int]]

    @method
    def run(self, ctx):
        return SCRIPT[0](self, ctx)

    @method(readonly=True)
    def look(self, ctx):
        return SCRIPT[0](self, ctx)

    @method
    def add(self, ctx, amount: int = 1) -> int:
        self.count += amount
        return self.count

    @cached_property
    def doubled(self):
        return 2 * self.count


SCRIPT = [None]
it = Scripted.at("it")


@pytest.fixture
def run(restart):
    engine = restart(Scripted, greet)

    def run(script, name="run"):
        SCRIPT[0] = script
        return run.engine.ask(getattr(it, name)())

    run.engine = engine
    return run


def test_state_outlives_a_restart(restart):
    assert restart().ask(ann.deposit(5)) == 5
    engine = restart()
    assert [engine.ask(each.deposit(2)) for each in (ann, bob)] == [7, 2]
    assert not list(engine.instances())


def test_an_actor_exists_from_the_first_message_that_changes_it(restart):
    engine = restart()
    engine.ask(ann.total())
    engine.ask(ann.deposit(0))
    with pytest.raises(ActorFailed):
        engine.ask(ann.deposit(-1))
    engine = restart()
    assert not list(engine.actors(Account))
    with pytest.raises(NotFound, match="Account 'ann'"):
        engine.actor(ann).info()
    engine.ask(ann.deposit(1))
    assert [each.id for each in restart().actors(Account)] == ["ann"]


def test_changes_in_place_are_saved_and_share_nothing(run, restart):
    def first(self, ctx):
        self.lines["a"] = Line("bolt")
        self.rows[1] = [1]

    def second(self, ctx):
        self.lines["a"].tags.append("steel")
        self.rows[1].append(2)

    run(first), run(second)
    engine = restart()
    assert state(engine, it)["lines"] == {"a": Line("bolt", ["steel"])}
    assert list(engine.actor(it).rows("rows")) == [(1, [1, 2])]
    engine.ask(ann.note("a")), engine.ask(bob.deposit(1))
    assert (state(engine, bob)["log"], Account.log) == ([], [])


@pytest.mark.parametrize("error", [ValueError, KeyError, SystemExit, KeyboardInterrupt])
def test_nothing_remains_of_a_method_that_raises(run, restart, error):
    def script(self, ctx):
        self.count += 1
        self.lines["a"], self.rows[1] = Line("bolt"), [1]
        ctx.tell(bob.deposit(1))
        ctx.tell(greet("x"))
        ctx.set_alarm("later", self.add(), 0)
        ctx.publish("news", "lost")
        raise error

    run.engine.ask(it.add())
    with pytest.raises(ActorFailed) as caught:
        run(script)
    assert caught.value.matches(error)
    run(lambda self, ctx: ctx.publish("news", "kept"))
    engine = restart()
    info = engine.actor(it).info()
    assert (info.state, info.rows, info.alarms, info.failed) == (
        {"count": 1, "lines": {}},
        {},
        {},
        [],
    )
    assert not [*engine.actors(Account), *engine.instances()]
    assert next(engine.actor(it).stream("news")) == "kept"


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (lambda self, ctx: setattr(self, "cuont", 1), "no field 'cuont'.*count, lines, rows"),
        (lambda self, ctx: vars(self).update(other=1), "no field 'other'"),
        (lambda self, ctx: setattr(self, "count", "one"), "Scripted.count: found str"),
        (lambda self, ctx: self.lines.update(a=object()), r"Scripted.lines\[<key>\]"),
        (lambda self, ctx: setattr(self, "rows", {}), "use clear and update"),
        (lambda self, ctx: delattr(self, "count"), "assign its default"),
        (lambda self, ctx: self.rows.update({"a": []}), "a key of Scripted.rows: found str"),
        (lambda self, ctx: self.rows.update({1: "a"}), "a row of Scripted.rows: found str"),
        (lambda self, ctx: self.rows.setdefault(1, []).append("a"), "a row of Scripted.rows"),
        (
            lambda self, ctx: [self.add(5)].clear(),
            r"Scripted.add' at test_direct\w+.py:\d+ was dropped",
        ),
        (lambda self, ctx: ann.balance, "'balance' is state"),
        (lambda self, ctx: ann.helper(), "'helper' is a helper"),
        (lambda self, ctx: ctx.sleep(1), "no ctx.sleep; make it an async def"),
        (lambda self, ctx: ctx.call(ann.total()), "no ctx.call"),
        (lambda self, ctx: ctx.tell(Bank.transfer("a", 1)), "cannot be told"),
        (lambda self, ctx: ctx.tell(Actor.named("Acount").at("a").x()), "Account, Scripted"),
        (lambda self, ctx: ctx.tell(workflow.named("gret")()), "did you mean 'greet'"),
        (lambda self, ctx: ctx.set_alarm("a", greet("x"), 1), "a call of an actor's method"),
        (lambda self, ctx: object(), "the result of method 'Scripted.run'"),
        (lambda self, ctx: setattr(self, "count", 2 ** (8 * 2**24)), "max_value_size"),
    ],
)
def test_a_mistake_names_its_cause_and_changes_nothing(run, script, problem):
    with pytest.raises(ActorFailed, match=problem):
        run(lambda self, ctx: (self.lines.update(b=Line("nut")), script(self, ctx))[1])
    assert not list(run.engine.actors(Scripted))


def test_a_method_cannot_call_its_engine(run):
    with pytest.raises(ActorFailed, match="cannot call the engine"):
        run(lambda self, ctx: run.engine.ask(ann.total()))


def test_a_method_has_time_chance_and_helpers_of_its_own(run):
    def script(self, ctx):
        getcontext().prec = 3
        return [str(ctx.uuid()), str(ctx.uuid()), ctx.random.random(), self.id, self.doubled]

    first, second = run(script), run(script)
    assert len({*first[:3], *second[:3]}) == 6
    assert first[3:] == ["it", 0]
    assert run(lambda self, ctx: Decimal(1) / 3) == Decimal(1) / 3


def test_a_read_only_method_waits_for_nothing_and_writes_nothing(run, restart, monkeypatch):
    engine = run.engine
    engine.ask(ann.deposit(5))
    engine.tell_many([ann.pay_out(1, True), ann.deposit(10)])
    held(engine)
    engine = run.engine = restart()
    engine.ask(bob.deposit(1))
    commits, commit = [], Store.commit
    monkeypatch.setattr(Store, "commit", lambda *given: commits.append(commit(*given)))
    assert [engine.ask(each.total()) for each in (ann, Account.at("nobody"))] == [5, 0]
    run(lambda self, ctx: setattr(self, "count", 9), "look")
    assert run(lambda self, ctx: self.count, "look") == 0
    with pytest.raises(ActorFailed, match=r"read-only, so it cannot use ctx\.tell"):
        run(lambda self, ctx: ctx.tell(ann.deposit(1)), "look")
    assert not commits


def test_one_senders_messages_keep_their_order(restart):
    engine, texts = restart(), [str(n) for n in range(300)]
    engine.tell(ann.hold())
    engine.tell_many(map(ann.note, texts[:150]))
    engine = restart()
    held(engine).send("go")
    for text in texts[150:]:
        engine.tell(ann.note(text))
    engine.ask(ann.deposit(0))
    assert state(engine)["log"] == texts


def test_a_method_tells_actors_and_starts_workflows_with_its_changes(run, restart):
    def script(self, ctx):
        ctx.tell(ann.note("a")), ctx.tell(ann.note("a")), ctx.tell(self.add(3))
        ctx.tell(greet("ann"), id="hi"), ctx.tell(greet("ann"), id="hi")

    run(script), run(script)
    engine = run.engine = restart()
    assert (state(engine)["log"], state(engine, it)["count"]) == (["a"] * 4, 6)
    assert (engine.get("hi").result(10), engine.get("hi").info().parent_id) == ("hello ann", None)
    with pytest.raises(ActorFailed) as caught:
        run(lambda self, ctx: ctx.tell(greet("bob"), id="hi"))
    assert caught.value.matches(AlreadyExists)


def test_a_failed_tell_is_kept_and_the_actor_goes_on(restart):
    restart().tell_many([ann.deposit(-5), ann.deposit(-70), ann.deposit(1)])
    engine = restart()
    small, large = failed(engine, count=2)
    assert (small.method, small.arguments, small.failure.message) == (
        "deposit",
        ([-5], {}),
        "overdrawn",
    )
    assert engine.status().actors["Account"].failed_messages == 2
    engine.ask(ann.deposit(9))
    assert engine.actor(ann).redrive() == 2
    engine = restart()
    [again] = failed(engine)
    assert (state(engine)["balance"], again.arguments) == (5, large.arguments)
    with pytest.raises(NotFound, match="no failed message with the number"):
        engine.actor(ann).discard(large.number)
    assert engine.actor(ann).discard(again.number) == 1
    assert restart().status().actors["Account"].failed_messages == 0


def test_many_failed_messages_are_each_redriven_once(restart):
    engine = restart()
    engine.tell_many([ann.deposit(-1) for _ in range(250)])
    failed(engine, count=250)
    assert engine.actor(ann).redrive() == 250
    failed(engine, count=250)
    assert len(list(engine.actor(ann).messages("failed"))) == 250
    assert engine.actor(ann).discard() == 250
    assert engine.status().actors == {}


def test_a_key_belongs_to_its_actor_and_outlives_it(restart):
    engine = restart()
    assert [engine.ask(each.deposit(5), key="k") for each in (ann, ann, bob)] == [5, 5, 5]
    with pytest.raises(ActorFailed, match="overdrawn"):
        engine.ask(ann.deposit(-9), key="bad")
    engine.tell(ann.deposit(1), key="told")
    engine.actor(ann).delete()
    engine = restart()
    engine.tell(ann.deposit(1), key="told")
    assert (engine.ask(ann.deposit(1), key="k"), engine.ask(ann.deposit(1), key="told")) == (5, 6)
    engine.ask(ann.deposit(100))
    with pytest.raises(ActorFailed, match="overdrawn"):
        engine.ask(ann.deposit(-9), key="bad")
    assert state(engine)["balance"] == 100


def test_a_repeat_of_a_message_that_still_waits_gets_its_outcome(restart):
    engine = restart()
    engine.tell(ann.hold())
    with pytest.raises(TimeoutError, match="may still take effect"):
        engine.ask(ann.deposit(5), key="k", timeout=0.05)
    engine = restart()
    threading.Timer(0.05, held(engine).send, ["go"]).start()
    assert engine.ask(ann.deposit(5), key="k") == 5
    assert not engine._parts.driver.loop.services.pending.by_number


def test_a_wait_that_is_given_up_is_not_kept(restart):
    engine = restart()
    engine.tell(ann.hold())
    with pytest.raises(TimeoutError):
        engine.ask(ann.deposit(5), timeout=0.1)
    until(lambda: not engine._parts.driver.loop.services.pending.by_number)
    assert engine.actor(ann).info().inbox == 1


@pytest.mark.parametrize(
    ("call", "error", "problem"),
    [
        (lambda: Actor.named("Acount").at("a").deposit(1), NotFound, "there are Account"),
        (lambda: Actor.named("Account").at("a").depost(1), NotFound, "it has deposit, note"),
        (lambda: Actor.named("Account").at("a").deposit("x"), BadValue, "argument cents"),
        (lambda: Actor.named("Account").at("a").deposit(), BadValue, "do not match its parameters"),
        (lambda: ann.deposit("x"), BadValue, "argument cents"),
        (lambda: ann.depost(1), AttributeError, "it has deposit, note"),
        (lambda: ann.deposit, TypeError, "a method that was not called"),
        (lambda: Account.deposit(1), TypeError, r"Account.at\(id\).deposit"),
        (lambda: greet("x"), TypeError, "not of workflow 'greet'"),
        (lambda: Account.at(7), BadValue, "id must be a str"),
    ],
)
def test_bad_input_is_refused_whole(restart, call, error, problem):
    engine = restart()
    for send in (engine.ask, engine.tell):
        with pytest.raises(error, match=problem):
            send(call())
    with pytest.raises(error, match=problem):
        engine.tell_many(reversed([call(), bob.deposit(1)]))
    assert not list(engine.actors("Account"))


def test_a_full_inbox_refuses_its_senders(run, restart):
    engine = run.engine = restart(Scripted, max_inbox=3)
    engine.tell_many([ann.deposit(-1), ann.hold(), ann.note("a")])
    engine.tell(ann.note("b"), delay=1000)
    engine = run.engine = restart()
    problem = "1 in its inbox, 1 delayed, 0 alarms and 1 failed"
    for send in (engine.ask, engine.tell, lambda call: engine.tell_many([bob.note("c"), call])):
        with pytest.raises(Refused, match=problem):
            send(ann.note("c"))
    with pytest.raises(ActorFailed, match=problem):
        run(lambda self, ctx: ctx.tell(ann.note("c")))
    with pytest.raises(ActorFailed, match="max_inbox"):
        run(lambda self, ctx: [ctx.set_alarm(name, self.add(), 9) for name in "abcd"])
    assert [each.id for each in engine.actors(Account)] == ["ann"]


def test_a_stuck_method_fails_alone(run, restart):
    def script(self, ctx):
        self.count = 100
        while True:
            pass

    engine, SCRIPT[0] = restart(Scripted, step_limit=0.1), script
    engine.tell_many([it.run(), it.add(), ann.deposit(1)])
    [stuck] = failed(engine, it)
    assert stuck.failure.matches(TimedOut)
    assert "test_direct_methods.py" in stuck.failure.message
    assert (engine.ask(it.add()), engine.ask(ann.total())) == (2, 1)


def test_an_actor_that_tells_itself_for_ever_holds_nobody_up(run, restart):
    def script(self, ctx):
        self.count += 1
        ctx.tell(self.run())

    run(script)
    engine = restart()
    count = state(engine, it)["count"]
    assert engine.ask(ann.deposit(1)) == 1
    until(lambda: state(engine, it)["count"] > count)


def test_a_stream_spans_methods_and_restarts(run, restart):
    run(lambda self, ctx: ctx.publish("news", 1))
    engine = run.engine = restart()
    threading.Timer(0.05, run, [lambda self, ctx: ctx.publish("news", 2)]).start()
    assert list(islice(engine.actor(it).stream("news"), 2)) == [1, 2]


def test_actors_are_listed_by_prefix_in_order(restart):
    ids = [f"{site}/{n:03}" for site in ("oslo", "os", "rome") for n in range(210)]
    restart().tell_many([Account.at(each).deposit(1) for each in ids])
    engine = restart()
    assert [each.id for each in engine.actors(Account)] == sorted(ids)
    assert [each.id for each in engine.actors("Account", "oslo/")] == ids[:210]
    assert engine.status().actors["Account"].count == 630


def test_the_async_engine_has_it_all(store):
    async def main():
        async with AsyncEngine(store, [Account]) as engine:
            assert await asyncio.gather(*(engine.ask(ann.deposit(1)) for _ in range(3))) == [
                1,
                2,
                3,
            ]
            await engine.tell(bob.deposit(1))
            assert await engine.atomic(ann.deposit(-3), bob.deposit(3)) == [0, 4]
            assert (await engine.actor(bob).info()).state["balance"] == 4
            return [each.id async for each in engine.actors(Account)]

    assert asyncio.run(main()) == ["ann", "bob"]


def test_a_subclass_has_its_own_actors(store):
    class Savings(Account, name="savings"):
        balance = 100
        rate: int = 2

        @method
        def deposit(self, ctx, cents: int) -> int:
            return super().deposit(ctx, cents * self.rate)

    with Engine(store, [Account, Savings]) as engine:
        assert engine.ask(Savings.at("ann").deposit(1)) == 102
        assert (engine.ask(Savings.at("ann").total()), engine.ask(ann.total())) == (102, 0)
        assert list(engine.status().actors) == ["savings"]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("count: int", "needs a default"),
        ("rows: Table[int, int] = {}", "takes no default"),
        ("id: str = ''", "which every actor has"),
        ("def __init__(self): ...", "would never run"),
        ("count: int = 'x'", "the default of A.count"),
        ("key: UUID = field(default_factory=uuid4)", "differs each time"),
        ("@method\n def f(self): ...", "for its Context"),
        ("@method(readonly=True)\n async def f(self, ctx): ...", "must be a plain def"),
        ("@method(timeout=1)\n def f(self, ctx): ...", "no timeout="),
    ],
)
def test_a_class_that_cannot_work_is_refused(store, body, problem):
    names = dict(globals())
    with pytest.raises((TypeError, BadValue), match=problem):
        exec(f"from uuid import *\nclass A(Actor):\n {body}", names)
        Engine(store, [names["A"]]).close()
