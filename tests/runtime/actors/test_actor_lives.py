"""What time, deploys and a full store do to an actor."""

import os
import time
from dataclasses import dataclass

import pytest

from durable_actors import (
    Actor,
    Blocked,
    Client,
    NotFound,
    Retention,
    StoreFull,
    StreamTrimmed,
    Table,
    maintenance,
    method,
    workflow,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.hosts.offline import Offline
from durable_actors.hosts.reader import Reader
from tests.runtime.actors.bank import Account, ann, bob, failed, held, state
from tests.waiting import until, waiting_on

DAY = 24 * 3600


class Sensor(Actor, idle_ttl=DAY):
    fired: list[str] = []  # noqa: RUF012

    @method
    def arm(self, ctx, name: str, delay: float, text: str = "") -> None:
        ctx.set_alarm(name, self.fire(text or name), delay)

    @method
    def disarm(self, ctx, name: str) -> None:
        ctx.clear_alarm(name)

    @method
    def fire(self, ctx, text: str) -> None:
        self.fired.append(text)
        ctx.publish("fired", text)
        if text == "bad":
            raise ValueError

    @method
    def warn(self, ctx) -> None:
        ctx.set_alarm("warn", ann.note("warned"), 10)

    @method
    async def hold(self, ctx, clears: str = "none") -> None:
        await ctx.receive("go")
        ctx.clear_alarm(clears)

    @method
    def reset(self, ctx) -> None:
        self.fired.append("lost")
        ctx.delete_actor()


sensor = Sensor.at("s")


def fired(engine):
    engine.ask(sensor.disarm("none"))
    return state(engine, sensor)["fired"]


def test_an_alarm_replaces_its_namesake_and_fires_once_after_any_downtime(restart, clock):
    engine = restart(Sensor)
    engine.tell_many([sensor.arm("quiet", 50, "old"), sensor.arm("quiet", 300), sensor.warn()])
    engine.tell_many([sensor.arm("soon", 100), sensor.arm("never", 1), sensor.disarm("never")])
    engine.tell(sensor.fire("delayed"), delay=200)
    assert sorted(engine.actor(sensor).info().alarms) == ["quiet", "soon", "warn"]
    assert [each.alarm for each in engine.actor(sensor).messages("delayed")] == [
        *("warn", "soon", None, "quiet")
    ]
    clock.advance(60)
    assert fired(engine) == []
    engine.close()
    clock.advance(3 * DAY)
    engine = restart()
    assert (fired(engine), state(engine)["log"]) == (["soon", "delayed", "quiet"], ["warned"])
    assert (fired(restart()), restart().actor(sensor).info().alarms) == (
        ["soon", "delayed", "quiet"],
        {},
    )


def test_an_alarm_that_waits_in_the_inbox_can_still_be_cleared(restart, clock):
    engine = restart(Sensor)
    engine.tell_many([sensor.arm("a", 10), sensor.arm("bad", 10), sensor.hold(clears="a")])
    clock.advance(11)
    until(lambda: engine.actor(sensor).info().inbox == 2)
    held(engine := restart(), sensor).send("go")
    assert [each.method for each in failed(engine, sensor)] == ["fire"]
    assert fired(engine) == []


def test_after_its_deletion_an_actor_begins_afresh(restart):
    engine = restart(Sensor)
    engine.tell_many([sensor.fire("a"), sensor.arm("b", 100), sensor.reset()])
    assert not list(restart().actors(Sensor))
    restart().tell_many([sensor.fire("c"), sensor.fire("bad"), ann.pay_out(1)])
    engine = restart()
    assert (fired(engine), next(engine.actor(sensor).stream("fired"))) == (["c"], "c")
    engine.ask(ann.deposit(1))
    engine.actor(sensor).delete(), engine.actor(ann).delete()
    assert restart().status().actors == {}
    assert restart().ask(ann.pay_out(2)) == -2
    assert list(restart().actor(ann).rows("payouts")) == [(0, "sent 2")]


@pytest.mark.parametrize("had_failed", [False, True])
def test_a_message_that_fails_after_a_deletion_is_kept(restart, had_failed):
    class Till(Actor, name="Till"):
        cents: int = 0

        @method
        def add(self, ctx, cents: int) -> None:
            if cents < 0:
                raise ValueError(cents)
            self.cents += cents

    class Renamed(Actor, name="Till"):
        @method
        def add(self, ctx, cents: int) -> None:
            raise ValueError(cents)

    till = Till.at("a")
    restart(Till).tell_many([till.add(1), *([till.add(-1)] if had_failed else [])])
    engine = restart(Renamed)
    engine.tell_many([Renamed.at("a").add(7), Renamed.at("a").add(8)])
    assert engine.actor(Renamed.at("a")).info().status == "blocked"
    engine.actor(Renamed.at("a")).delete()
    kept = engine.actor(Renamed.at("a")).info().failed
    assert [each.failure.message for each in kept] == ["7", "8"]


@workflow
async def locker(ctx, id: str):
    async with ctx.lock(Sensor.at(id)):
        await ctx.receive("never")


def test_idle_ttl_counts_uptime_and_spares_whatever_is_in_use(restart, clock):
    engine = restart(Sensor, locker)
    ids = ["idle", "touched", "alarm", "delayed", "failed", "running", "locked"]
    engine.tell_many([Sensor.at(each).fire("x") for each in ids])
    engine.tell_many([Sensor.at("alarm").arm("a", 99 * DAY), Sensor.at("failed").fire("bad")])
    engine.tell(Sensor.at("delayed").fire("x"), delay=99 * DAY)
    engine.tell(Sensor.at("running").hold())
    waiting_on(engine.start(locker("locked")), "signal")
    engine.close()
    clock.advance(3 * DAY)
    engine = restart()
    clock.advance(DAY - 100)
    engine.ask(Sensor.at("touched").disarm("none"))
    assert len(list(engine.actors(Sensor))) == len(ids)
    clock.advance(200)
    until(lambda: [each.id for each in engine.actors(Sensor)] == sorted(ids[1:]))


def test_a_new_idle_ttl_reaches_the_actors_that_nobody_touches(open_engine, clock):
    class Brief(Account, name="Account", idle_ttl=100):
        pass

    open_engine(Account).tell_many([Account.at(str(n)).deposit(1) for n in range(250)])
    engine = open_engine(Brief)
    until(lambda: clock.advance(20) or not engine.status().actors)


def test_retention_deletes_old_keys_and_stream_items(restart, clock):
    engine = restart(Sensor, retention=Retention(keys=100, streams=100))
    engine.tell(bob.hold())
    for actor in (ann, bob):
        engine.tell(actor.deposit(1), key="k")
    engine.ask(sensor.fire("old"))
    engine = restart()
    clock.advance(200)
    until(lambda: engine.ask(ann.deposit(1), key="k") == 2)
    engine.tell(bob.deposit(1), key="k")
    assert engine.actor(bob).info().inbox == 1
    with pytest.raises(StreamTrimmed):
        until(lambda: not next(engine.actor(sensor).stream("fired")))


@dataclass
class Money:
    cents: int


def cart(fields, version=1, migrate=None, rows=int):
    @method
    def touch(self, ctx):
        self.rows.setdefault(1, 1 if rows is int else "a")

    @method
    async def hold(self, ctx):
        await ctx.receive("go")
        self.rows[2] = 2

    names = {name: default for name, (_, default) in fields.items()}
    annotations = {name: kind for name, (kind, _) in fields.items()} | {"rows": Table[int, rows]}
    names |= {"__annotations__": annotations, "touch": touch, "hold": hold}
    names |= {"migrate": classmethod(migrate)} if migrate else {}
    return type("Cart", (Actor,), names, version=version)


one, two = map(Actor.named("Cart").at, ("one", "two"))
OLD = {"total": (int, 5)}


def test_a_new_field_takes_its_default_and_a_new_default_changes_no_state(open_engine):
    open_engine(cart(OLD)).ask(one.touch())
    engine = open_engine(cart({"total": (int, 6), "note": (str, "new")}))
    engine.tell_many([one.touch(), two.touch()])
    assert [each.state for each in engine.actors("Cart")] == [
        {"total": 5, "note": "new"},
        {"total": 6, "note": "new"},
    ]


def test_migrate_is_called_once_and_waits_for_a_running_method(open_engine):
    calls = []

    def migrate(cls, state, version):
        calls.append(version)
        return {"price": {"cents": state["total"]}}

    new = cart({"price": (Money, Money(0))}, 3, migrate)
    open_engine(cart(OLD)).tell_many([one.touch(), two.touch(), two.hold()])
    engine = open_engine(new)
    engine.ask(one.touch())
    assert (calls, state(engine, one), state(engine, two)) == (
        [1],
        {"price": Money(5)},
        {"total": 5},
    )
    held(engine := open_engine(new), two).send("go")
    engine.ask(one.touch()), engine.ask(two.touch())
    assert (calls, state(engine, two)) == ([1, 1], {"price": Money(5)})
    assert engine.actor(two).info().rows == {"rows": 2}


@pytest.mark.parametrize(
    ("new", "reason"),
    [
        (lambda: cart({"total": (str, "")}, 2), "Cart.total: found int"),
        (lambda: cart({"sum": (int, 0)}, 2), "the stored field 'total'"),
        (lambda: cart(OLD, 2, rows=str), "a row of Cart.rows: found int"),
        (lambda: cart(OLD, 1), "stored by version 2"),
        (lambda: cart(OLD, 3, lambda *given: 1 / 0), "from version 2, raised ZeroDivisionError"),
        (lambda: cart(OLD, 3, lambda *given: None), "must return the state"),
        (lambda: cart(OLD, 3, lambda *given: {"total": "x"}), "does not fit"),
        (lambda: cart(OLD, 3, lambda *given: time.sleep(1)), "step_limit"),
    ],
)
def test_state_that_does_not_fit_blocks_that_actor_alone(open_engine, new, reason):
    open_engine(cart(OLD, 2)).ask(one.touch())
    engine = open_engine(new(), step_limit=0.2)
    engine.tell(one.touch(), key="k")
    with pytest.raises(Blocked, match=reason):
        engine.ask(one.touch(), key="k")
    for send in (engine.ask, engine.atomic):
        with pytest.raises(Blocked, match=reason):
            send(one.touch())
    engine.ask(two.touch())
    info = engine.actor(one).info()
    assert (info.status, info.inbox, engine.status().actors["Cart"].blocked) == ("blocked", 1, 1)
    engine = open_engine(cart(OLD, 2))
    until(lambda: engine.actor(one).info().status == "idle")
    assert (engine.actor(one).info().inbox, state(engine, one)) == (0, {"total": 5})


def test_messages_wait_for_a_class_that_is_missing(open_engine, store):
    open_engine().close()
    with Offline(store, [Account]) as offline:
        offline.tell_many([ann.deposit(1), ann.deposit(2)])
        assert offline.actor(ann).info().inbox == 2
    engine = open_engine()
    until(lambda: "not registered" in engine.actor(ann).info().reason)
    assert open_engine(Account).ask(ann.deposit(0)) == 3
    with Reader(store) as reader:
        assert [each.state["balance"] for each in reader.actors("Account")] == [3]


def test_a_failed_commit_leaves_nothing_of_a_message(restart, disk):
    engine = restart()
    engine.ask(ann.deposit(1))
    disk.is_full = lambda: True
    for send in (engine.ask, engine.tell, engine.atomic):
        with pytest.raises(StoreFull):
            send(ann.deposit(10), key="k")
    assert engine.ask(ann.total()) == 1
    disk.is_full = lambda: False
    assert engine.ask(ann.deposit(10), key="k") == 11


class Spool(Actor):
    rows: Table[int, bytes]

    @method
    def add(self, ctx, key: int, size: int) -> None:
        self.rows[key] = bytes(size)

    @method
    def empty(self, ctx) -> None:
        self.rows.clear()


def test_a_full_store_can_be_drained_and_a_large_write_waits_alone(restart):
    engine, spool, large = restart(Spool, max_size=8 * 2**20), Spool.at("s"), Spool.at("large")
    with pytest.raises(StoreFull):
        for key in range(1000):
            engine.ask(spool.add(key, 50_000))
    engine.tell(large.add(0, 2_000_000))
    until(lambda: "no room" in engine.actor(large).info().reason)
    assert engine.ask(ann.deposit(1)) == 1
    engine.ask(spool.empty())
    until(lambda: engine.actor(large).info().rows == {"rows": 1})


def test_a_codec_hides_all_of_an_actor_but_its_names_and_keys(restart, store, tmp_path):
    secret, key = "xyzzy" * 400, {"k": bytes(32)}
    codec = Combined(Encrypt(key, "k"), offload := Offload(tmp_path / "blobs", 100))
    engine = restart(Sensor, codec=codec)
    with Client(store, codec=codec) as client:
        client.tell_many([sensor.fire(secret), sensor.arm("a", 100, secret), ann.pay_out(1)])
        client.tell_many([sensor.hold(), sensor.fire(secret)])
        client.ask(bob.note(secret), key="k")
        assert client.ask(bob.deposit(987_654_321)) == 987_654_321
    engine.close()
    stored = (store / "data.mdb").read_bytes()
    assert not any(each in stored for each in (b"xyzzy", b"sent 1", (987_654_321).to_bytes(4)))
    with Reader(store) as reader:
        assert reader.actor(bob).info().state["log"] == "(encoded)"
    engine = restart(Sensor, codec=Combined(Encrypt({"j": bytes(32)}, "j"), offload))
    with pytest.raises(Blocked, match="key"):
        engine.ask(bob.deposit(1))
    held(engine := restart(Sensor, codec=codec), sensor).send("go")
    assert fired(engine) == [secret, secret]


def test_a_restore_gives_a_stored_message_the_same_keys(restart, store, tmp_path, bank):
    restart().tell_many([ann.hold(), ann.pay_out(5)])
    maintenance.backup(store, tmp_path / "copy")
    for _ in range(2):
        held(engine := restart()).send("go")
        engine.ask(ann.note("after"))
        engine.close()
        maintenance.restore(tmp_path / "copy", store)
    assert (len(bank.attempts), len(bank.transfers)) == (2, 1)
    with pytest.raises(NotFound):
        restart().actor(bob).info()


def test_a_method_whose_changes_do_not_fit_can_be_terminated(restart):
    class Hoard(Spool):
        @method
        async def gather(self, ctx) -> None:
            await ctx.receive("go")
            self.rows[-1] = bytes(300_000)

    engine, hoard = restart(Hoard, max_size=4 * 2**20), Hoard.at("h")
    outbox = engine._parts.driver.loop.services.outbox
    engine.tell(hoard.gather())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outbox, "post", outbox._store)
        patch.setattr(outbox, "_cost", lambda message: 2**30 * bool(getattr(message, "changes", 0)))
        held(engine, hoard).send("go")
        until(lambda: outbox._endings)
        engine.actor(hoard).terminate()
        until(lambda: not list(engine.actors(Hoard)))


@pytest.mark.no_audit
def test_idle_actors_expire_while_a_full_store_rests(restart, clock):
    class Session(Spool, idle_ttl=DAY): ...

    class Log(Actor):
        ticks: int = 0

        @method
        def tick(self, ctx) -> None:
            ctx.publish("log", os.urandom(3_000))
            self.ticks += 1
            if self.ticks < 400:
                ctx.set_alarm("tick", self.tick(), 0)

    engine, log = restart(Session, Log, max_size=4 * 2**20), Log.at("log")
    with pytest.raises(StoreFull):
        for number in range(1000):
            engine.ask(Session.at(str(number)).add(0, 20_000))
    for number in range(5):
        engine.actor(Session.at(str(number))).delete()
    engine.tell(log.tick())
    until(lambda: (status := engine.status()).is_full and status.refuses_work)
    clock.advance(2 * DAY)
    until(lambda: engine.actor(log).info().state == {"ticks": 400})


class Box(Actor):
    taken: int = 0

    @method
    async def hold(self, ctx) -> None:
        await ctx.receive("go")

    @method
    def take(self, ctx, data: bytes, fails: bool) -> None:
        if fails:
            raise ValueError
        self.taken += 1


def test_an_inbox_whose_messages_all_fail_drains_from_a_small_store_and_is_redriven(restart):
    engine, box = restart(Box, max_size=8 * 2**20), Box.at("b")
    engine.tell(box.hold())
    for _ in range(300):
        engine.tell(box.take(os.urandom(10_000), True))
    held(engine, box).send("go")
    until(lambda: engine.status().actors["Box"].failed_messages == 300)
    assert engine.ask(ann.deposit(1)) == 1
    assert engine.actor(box).redrive() == 300
    until(lambda: engine.status().actors["Box"].failed_messages == 300)
    assert engine.actor(box).discard() == 300


def test_delayed_messages_that_fall_due_together_reach_a_busy_actor_in_a_small_store(restart):
    engine, box = restart(Box, max_size=8 * 2**20), Box.at("b")
    engine.tell(box.hold())
    for _ in range(300):
        engine.tell(box.take(os.urandom(10_000), False), delay=2)
    engine.close()
    time.sleep(2)
    engine = restart(Box, max_size=8 * 2**20)
    until(lambda: engine.actor(box).info().inbox == 300)
    held(engine, box).send("go")
    until(lambda: state(engine, box)["taken"] == 300)
