"""Deploys under a running method, stuck migrations, a codec that refuses, and a full store."""

import threading

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    Blocked,
    CodecFailed,
    Table,
    WorkflowFailed,
    method,
    workflow,
)
from durable_actors.model.actors.changes import Changes, MethodCall
from durable_actors.model.events import ActorsCalled
from durable_actors.model.limits import Urgency
from durable_actors.runtime.actors import fitting
from durable_actors.runtime.loop.loop import Loop
from durable_actors.runtime.tables import opening
from durable_actors.runtime.tables.messages import CallActors, MethodEnded, ReleaseLocks
from durable_actors.runtime.tables.rows import CallRef, MethodRef
from durable_actors.runtime.turn import pacing
from durable_actors.runtime.turn.outbox import Outbox
from durable_actors.runtime.turn.room import StoreRoom
from durable_actors.store.store import Store
from tests.codecs.test_refusals import BAD, Picky
from tests.runtime.actors.bank import Bank, ann, failed, held, state
from tests.waiting import until, waiting_on

one = Actor.named("Till").at("one")


def till(field, version=1, migrate=None, default=0):
    """A class whose one field has this name."""

    @method
    def add(self, ctx, cents: int) -> None:
        setattr(self, field, getattr(self, field) + cents)

    @method
    async def take(self, ctx, cents: int) -> None:
        await ctx.receive("go")
        setattr(self, field, getattr(self, field) - cents)

    @method
    async def empty(self, ctx) -> None:
        await ctx.receive("go")
        setattr(self, field, 1)

    @method
    async def send(self, ctx) -> None:
        await Bank.transfer(self.id, 5)
        setattr(self, field, 5)

    names = {field: default, "add": add, "take": take, "empty": empty, "send": send}
    names |= {"migrate": classmethod(migrate)} if migrate else {}
    names |= {"__annotations__": {field: type(default)}}
    return type("Till", (Actor,), names, version=version)


@pytest.mark.parametrize(("name", "arguments", "left"), [("take", [30], 70), ("empty", [], 1)])
def test_a_running_method_gets_no_default_for_a_field_that_awaits_its_migration(
    restart, name, arguments, left
):
    new = till("cents", 2, lambda cls, state, version: {"cents": state["balance"]})
    restart(till("balance")).tell_many([one.add(100), getattr(one, name)(*arguments)])
    held(engine := restart(new), one).send("go")
    until(lambda: "has no Till.cents" in engine.actor(one).info().reason)
    restart(till("balance")).ask(one.add(0))
    (engine := restart(new)).ask(one.add(0))
    assert state(engine, one) == {"cents": left}


def test_a_redriven_method_that_makes_its_actor_stores_the_version(restart, bank):
    @workflow
    async def caller(ctx):
        await one.send()

    bank.is_up, versions = False, []
    engine = restart(till("cents", 2, lambda *given: versions.append(given)), caller)
    with pytest.raises(WorkflowFailed):
        engine.start(caller(), id="c").result(10)
    bank.is_up = True
    (engine := restart()).get("c").redrive()
    engine.get("c").result(10)
    engine.ask(one.add(1))
    assert (versions, state(engine, one)) == ([], {"cents": 6})


def test_the_loop_commits_between_stuck_migrations(restart, monkeypatch):
    tills, is_over = [Actor.named("Till").at(id) for id in "abc"], threading.Event()
    restart(till("cents", 2)).tell_many([each.add(1) for each in tills])
    engine = restart(till("cents", 1))
    for each in tills:
        with pytest.raises(Blocked):
            engine.ask(each.add(1))
    engine.close()
    log, commit, give_up = [], Loop.commit, fitting._Fitting.give_up
    monkeypatch.setattr(pacing, "SUSPICION", 0.01)
    monkeypatch.setattr(Loop, "commit", lambda *a, **k: (log.append("."), commit(*a, **k))[1])
    monkeypatch.setattr(fitting._Fitting, "give_up", lambda *a: (log.append("x"), give_up(*a)))
    try:
        restart(till("cents", 3, lambda *given: is_over.wait()), step_limit=0.1)
        until(lambda: log.count("x") == 3)
    finally:
        is_over.set()
    assert "xx" not in "".join(log)


class Talker(Actor):
    @method
    def complain(self, ctx) -> None:
        raise ValueError(BAD)


def test_an_error_that_the_codec_refuses_fails_its_message_alone(restart):
    engine, talker = restart(Talker, codec=Picky()), Talker.at("t")
    engine.tell_many([talker.complain(), ann.deposit(1)])
    assert failed(engine, talker)[0].failure.matches(CodecFailed)
    with pytest.raises(ActorFailed, match="not that"):
        engine.ask(talker.complain(), key="k")
    assert engine.ask(ann.deposit(1)) == 2


def complain(*given):
    raise ValueError(BAD)


@pytest.mark.parametrize("migrate", [lambda *given: {"text": BAD}, complain])
def test_a_migration_that_the_codec_refuses_blocks_its_actor_alone(restart, migrate):
    restart(till("cents"), codec=Picky()).ask(one.add(1))
    engine = restart(till("text", 2, migrate, ""), codec=Picky())
    engine.tell_many([one.add(1), ann.deposit(1)])
    assert "not that" in engine.actor(one).info().reason
    assert engine.ask(ann.deposit(1)) == 2


def tell_from(number, call):
    command = ActorsCalled(call, "", "", "tell", [MethodCall("Till", "one", "add", b"")], 0, b"")
    return CallActors(CallRef(number, 1, call), command, b"", None, [])


def ending_of(number, size=0):
    changes = Changes({"cents": bytes(size)}, None, None, False)
    return MethodEnded(MethodRef(9, "Till", "one", 1, 1), number, None, changes, None, 1)


@pytest.fixture
def full_outbox(store, monkeypatch):
    """Has these messages stored in a store with no room. Gives a function that takes a turn."""
    opened = Store(store)
    tables = opening.writable(opened, None)
    outbox = Outbox(tables, room := StoreRoom(tables), is_offline=False)

    def turn(urgency, has_room, *posted):
        monkeypatch.setattr(tables, "fits", lambda *given: has_room)
        room.begin(0.0, urgency)
        outbox.begin(not posted, 0 if posted else 100)
        for message in posted:
            outbox.post(message)
        opened.commit(Urgency.PROGRESS)
        return [outbox.due.popleft() for _ in range(len(outbox.due))]

    yield outbox, turn
    opened.close()


def test_nothing_of_a_run_overtakes_its_message_that_waits_for_room(full_outbox):
    outbox, turn = full_outbox
    own = [tell_from(1, 1), ReleaseLocks(CallRef(1, 1, 0)), ending_of(1)]
    turn(Urgency.PROGRESS, False, *own, ending_of(2))
    assert turn(Urgency.STOPPING, False) == [ending_of(2)]
    turn(Urgency.PROGRESS, True, tell_from(1, 2))
    assert turn(Urgency.PROGRESS, True) == []
    outbox.look_again()
    assert turn(Urgency.PROGRESS, True) == [*own, tell_from(1, 2)]


def test_large_changes_of_a_method_wait_for_room_alone(full_outbox):
    outbox, turn = full_outbox
    turn(Urgency.PROGRESS, False, ending_of(1, 100_000), ending_of(2))
    assert turn(Urgency.PROGRESS, False) == [ending_of(2)]
    outbox.look_again()
    assert turn(Urgency.PROGRESS, True) == [ending_of(1, 100_000)]


def test_an_alarm_whose_message_has_blocked_its_actor_can_still_be_taken_back(restart):
    def diary(kind):
        class Diary(Actor):
            pages: Table[int, kind]

            @method
            def write(self, ctx) -> None:
                self.pages[0] = 0

            @method
            def remind(self, ctx) -> None:
                ctx.set_alarm("look", self.look(), 0)

            @method
            def look(self, ctx) -> None:
                self.pages[1] = self.pages.get(0, "fresh")

        return Diary

    book = Actor.named("Diary").at("d")
    restart(diary(int)).ask(book.write())
    (engine := restart(diary(str))).ask(book.remind())
    until(lambda: engine.actor(book).info().reason)
    (engine := restart()).actor(book).delete()
    assert list(engine.actors("Diary")) == []


def test_a_read_that_ends_a_block_lets_the_inbox_go_on(restart):
    problems = [OSError("not yet")]

    def migrate(cls, state, version):
        if problems:
            raise problems[0]
        return state

    class Later(till("cents"), name="Till", version=2):
        @method(readonly=True)
        def total(self, ctx) -> int:
            return self.cents

    Later.migrate = classmethod(migrate)
    restart(till("cents")).ask(one.add(1))
    (engine := restart(Later, cache_size=0)).tell(one.add(1))
    until(lambda: engine.actor(one).info().reason)
    problems.clear()
    until(lambda: engine.ask(Later.at("one").total()) == 2)


@workflow
async def refunds(ctx, cents: int):
    ctx.undo(ann.deposit(cents))
    raise ValueError


@pytest.mark.parametrize("is_redriven_first", [False, True])
@pytest.mark.parametrize("cents", [5, -5])
def test_an_undo_that_was_cut_short_takes_effect_once(restart, cents, is_redriven_first):
    engine = restart(refunds)
    engine.tell(ann.hold())
    waiting_on(handle := engine.start(refunds(cents), id="r"), "actor")
    handle.terminate()
    engine.tell(ann.deposit(10))
    handle = (engine := restart()).get("r")
    if is_redriven_first:
        handle.redrive()
    held(engine).send("go")
    engine.ask(ann.deposit(0))
    if not is_redriven_first:
        handle.redrive()
    until(lambda: not handle.info().status.is_open)
    info = engine.actor(ann).info()
    assert (info.state["balance"], info.failed, handle.info().tags) == (10 + cents, [], {})
