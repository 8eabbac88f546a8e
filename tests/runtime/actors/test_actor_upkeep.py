"""What verify, salvage, backups and an engine make of actors, sound or damaged."""

import contextlib
import shutil

import lmdb
import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    Blocked,
    Client,
    Context,
    Engine,
    NotFound,
    Retention,
    StoreDamaged,
    Table,
    maintenance,
    method,
    workflow,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.tables import keys
from durable_actors.store.store import Store
from tests.runtime.actors.bank import Account, Bank, ann, bob, cat, failed, held, state
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.no_audit

HOUR = 3600


class Device(Actor):
    notes: list[str] = []  # noqa: RUF012
    readings: Table[int, str]

    @method
    def note(self, ctx: Context, text: str) -> None:
        self.notes.append(text)

    @method
    def read(self, ctx: Context, key: int, text: str) -> None:
        self.readings[key] = text
        ctx.publish("read", key)

    @method
    def arm(self, ctx: Context, name: str, text: str, delay: float = HOUR) -> None:
        ctx.set_alarm(name, self.note(text), delay)

    @method
    def reject(self, ctx: Context, text: str) -> None:
        raise ValueError("rejected")

    @method(readonly=True)
    def reading(self, ctx: Context, key: int) -> str:
        return self.readings[key]

    @method
    async def hold(self, ctx: Context, text: str = "") -> None:
        await ctx.receive("go")
        self.readings[0] = "held"

    @method
    async def show(self, ctx: Context, text: str) -> None:
        ctx.publish("shown", text)


pump, valve = Device.at("pump"), Device.at("valve")


@workflow
async def guard(ctx: Context) -> None:
    async with ctx.lock(bob, cat):
        await bob.deposit(1)
        await ctx.receive("go")


@workflow
async def pay(ctx: Context, who: str) -> int:
    return await Account.at(who).deposit(1)


@workflow
async def move(ctx: Context) -> None:
    await ctx.atomic(bob.deposit(-1), cat.deposit(1))


CODE = [Account, Device, Bank(), guard, pay, move]


def fold(store):
    with contextlib.closing(Store(store)) as opened:
        opened.fold()


def populate(store, **settings):
    """A store with a row of each kind."""
    with Engine(store, CODE, **settings) as engine:
        engine.ask(pump.note("large state " * 200), key="first")
        engine.tell_many([pump.read(1, "one"), pump.read(2, "two"), pump.reject("it")])
        engine.tell_many([pump.arm("a", "alarm"), valve.note("small state"), bob.deposit(10)])
        engine.tell(pump.note("delayed"), delay=HOUR)
        engine.tell(ann.pay_out(1, waits=True), key="running")
        held(engine)
        engine.tell(ann.note("first"), key="waiting")
        waiting_on(engine.start(pay("ann"), id="pay"), "actor")
        engine.tell(ann.note("last"))
        waiting_on(engine.start(guard(), id="guard"), "signal")
        waiting_on(engine.start(move(), id="move"), "actor")
        waiting_on(engine.start(pay("cat"), id="locked-out"), "actor")
    fold(store)


def rows_of(store):
    with lmdb.open(str(store), max_dbs=3) as env:
        data = env.open_db(b"data")
        with env.begin(data) as txn:
            return dict(txn.cursor())


def spoil(store, key):
    with lmdb.open(str(store), max_dbs=3) as env:
        data = env.open_db(b"data")
        with env.begin(data, write=True) as txn:
            value = txn.get(key)
            txn.put(key, value[:-1] + bytes([value[-1] ^ 1]))


def spoil_word(store, table, word=b""):
    fold(store)
    rows = rows_of(store).items()
    spoil(store, next(key for key, value in rows if key.startswith(table) and word in value))


def forget(store, key):
    """The row is gone without a trace, as when the commit that wrote it is lost."""
    with lmdb.open(str(store), max_dbs=3) as env:
        trees = env.open_db(b"data"), env.open_db(b"keys")
        with env.begin(write=True) as txn:
            assert all(txn.delete(key, db=tree) for tree in trees)


def finish(engine):
    """Do as an operator would, and see that nothing waits for ever."""
    for info in [*engine.actors(Account), *engine.actors(Device)]:
        if info.status == "blocked":
            engine.actor(Actor.named(info.actor).at(info.id)).resume()
    for info in list(engine.instances(status=["running", "paused"])):
        with contextlib.suppress(Exception):  # it may have ended meanwhile
            engine.get(info.id).resume()
            engine.get(info.id).send("go")
    for actor in (ann, bob, cat):
        engine.ask(actor.deposit(1), timeout=20)
    until(lambda: not list(engine.instances(status=["running", "paused", "blocked"])))
    engine.ask(ann.note("first"), key="waiting", timeout=20)


def described(store):
    with Reader(store) as reader:
        infos = [*reader.actors(Account), *reader.actors(Device)]
        shown = [(i.id, i.status, i.state, i.rows, i.inbox, i.delayed, [*i.alarms]) for i in infos]
        ties = [(i.failed, i.instance_id, i.locked_by, i.wanted_by) for i in infos]
        return shown, ties, list(reader.actor(pump).rows("readings")), reader.status().actors


@pytest.mark.parametrize("copy", ["backup", "salvage", "compact", "restore"])
def test_each_kind_of_copy_keeps_actors_whole(store, tmp_path, copy):
    populate(store)
    before, new = described(store), tmp_path / "new"
    assert maintenance.verify(store) == []
    if copy == "salvage":
        assert maintenance.salvage(store, new) == maintenance.Salvaged(kept=5, actors=5)
    elif copy == "compact":
        maintenance.compact(new := store)
    else:
        maintenance.backup(store, new)
    if copy == "restore":
        maintenance.restore(new, new := tmp_path / "restored")
    assert (maintenance.verify(new), described(new)) == ([], before)
    with Engine(new, CODE) as engine:
        finish(engine)
        assert [info.status for info in engine.instances()] == ["completed"] * 4
        assert state(engine) == {"balance": 1, "log": ["first", "last"]}
        assert [state(engine, each)["balance"] for each in (bob, cat)] == [11, 3]


#: An actor's own tables, and those of the runs, keys and indexes that it is tied to.
@pytest.mark.parametrize("table", [*"ADRMTLFWKNsurh", "benE"])
@pytest.mark.parametrize("harm", [spoil, forget])
def test_whichever_row_is_lost_salvage_makes_a_sound_store_in_which_all_ends(
    store, tmp_path, table, harm
):
    populate(store)
    places = [key for key in rows_of(store) if chr(key[0]) in table]
    assert places
    for count, key in enumerate(places):
        harm(hurt := shutil.copytree(store, tmp_path / f"hurt-{count}"), key)
        if table in "ADRMTLFWKN":
            assert any("actor" in problem for problem in maintenance.verify(hurt)), key
        report = maintenance.salvage(hurt, new := tmp_path / f"new-{count}")
        assert maintenance.verify(new) == [], key
        if table in "ADRMTLF":
            assert len(report.damaged_actors) >= 1, key
        if table in ("N", "benE"):
            assert (report.damaged_actors, report.paused) == ({}, [])
            assert described(new) == described(store)
            assert key in rows_of(new) or key.startswith(keys.EXPIRING)
            continue
        with Engine(new, CODE) as engine:
            finish(engine)
        assert maintenance.verify(new) == [], key


@pytest.mark.parametrize(
    ("table", "problem"),
    [
        (keys.INBOX, "actor Account 'ann': it should have 3 messages in its inbox, and has 2"),
        (keys.ROWS, "actor Device 'pump': it should have 2 rows in 'readings', and has 1"),
        (keys.FAILED, "actor Device 'pump': it should have 1 failed messages, and has 0"),
        (keys.ELAPSED, "actor Device 'pump': no engine would wake it"),
        (keys.COUNTS + b"\0", "the counts of the actors of 'Account' are wrong"),
    ],
)
def test_verify_says_what_an_actor_lacks(store, table, problem):
    populate(store)
    rows = rows_of(store)
    word = b"first" if table == keys.INBOX else b""
    forget(store, next(key for key in rows if key.startswith(table) and word in rows[key]))
    assert maintenance.verify(store) == [problem]


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_a_lost_actor_is_not_taken_for_a_new_one_and_its_caller_fails(
    store, tmp_path, is_encrypted
):
    codec = Encrypt({"k": bytes(32)}, "k") if is_encrypted else None
    populate(store, codec=codec)
    spoil(store, keys.ACTORS + b"Account\0ann")
    report = maintenance.salvage(store, tmp_path / "new", codec=codec)
    assert report.damaged_actors == {"Account/ann": "it is lost, as its record is"}
    method_id = next(name for name in report.paused if name != "pay")
    assert (report.actors, len(report.paused), report.lost) == (4, 2, {})
    with Engine(tmp_path / "new", CODE, codec=codec) as engine:
        with pytest.raises(Blocked, match="all of it is lost"):
            engine.ask(ann.deposit(1))
        engine.get("pay").resume()
        until(lambda: "the call was lost" in engine.get("pay").info().reason)
        engine.get(method_id).terminate()
        assert engine.purge(status="terminated") == 1
        engine.actor(ann).delete()
        engine.ask(ann.note("again"), key="waiting")  # its message was lost, so its key is free
        assert state(engine) == {"balance": 0, "log": ["again"]}


def test_a_damaged_actor_keeps_the_rest_and_waits_to_be_resumed(store, tmp_path):
    populate(store)
    spoil_word(store, keys.ROWS, b"one")
    report = maintenance.salvage(store, new := tmp_path / "new")
    loss = "it should have 2 rows in 'readings', and has 1"
    assert (report.damaged_actors, report.paused) == ({"Device/pump": loss}, [])
    for _ in range(2):
        with Engine(new, CODE) as engine, pytest.raises(Blocked, match=loss):
            engine.ask(pump.note("x"))
    with Engine(new, CODE) as engine:
        assert engine.status().actors["Device"].blocked == 1
        engine.actor(pump).resume()
        assert engine.ask(pump.reading(2)) == "two"
        info = engine.actor(pump).info()
        assert (info.rows, info.delayed, [*info.alarms]) == ({"readings": 1}, 1, ["a"])


def test_actors_are_freed_of_a_lost_method_and_a_lost_lock(store, tmp_path):
    populate(store)
    for word in (b"Account.pay_out", b"guard"):
        spoil_word(store, keys.RECORDS, word)
    report = maintenance.salvage(store, tmp_path / "new")
    assert sorted(report.damaged_actors) == ["Account/ann", "Account/bob", "Account/cat"]
    with Engine(tmp_path / "new", CODE) as engine:
        assert [engine.get(name).result(20) for name in ("pay", "move")] == [1, None]
        assert "'pay_out' is lost" in failed(engine)[0].failure.message
        with pytest.raises(ActorFailed, match="is lost"):  # and nobody is paid twice
            engine.ask(ann.pay_out(1), key="running")


def test_a_store_of_only_actors_is_salvaged_without_its_clocks(store, tmp_path):
    with Engine(store, CODE) as engine:
        engine.tell_many([pump.arm("a", "soon", 1000), pump.arm("b", "late", 9000)])
        engine.ask(ann.deposit(5), key="k")
    fold(store)
    spoil(store, keys.META)
    report = maintenance.salvage(store, new := tmp_path / "new")
    assert (report.kept, report.actors, report.damaged_actors) == (0, 2, {})
    assert "any actor may lack its latest changes, as after a restore" in report.damage
    with Engine(new, CODE, retention=Retention(keys=0.001)) as engine:
        assert until(lambda: state(engine, pump)["notes"]) == ["soon"]
        assert engine.ask(bob.deposit(1)) == 1
        until(lambda: engine.ask(ann.deposit(5), key="k") == 10)  # the key still expires
    assert maintenance.verify(new) == []


def test_the_blobs_of_an_actors_stream_are_salvaged(store, tmp_path):
    codec = Combined(Encrypt({"k": bytes(32)}, "k"), Offload(tmp_path / "blobs", 100))
    with Engine(store, CODE, codec=codec) as engine:
        engine.ask(pump.show("x" * 5000))
    maintenance.salvage(store, tmp_path / "new", codec=codec)
    shutil.rmtree(tmp_path / "blobs")
    with Engine(tmp_path / "new", CODE, codec=codec) as engine:
        assert next(engine.actor(pump).stream("shown")) == "x" * 5000


def test_a_backup_has_nothing_of_a_deleted_actor(store, tmp_path):
    with Engine(store, CODE) as engine:
        for actor, times in ((pump, 1), (valve, 500)):
            text = "xyzzy" * times
            engine.tell_many([actor.note(text), actor.read(1, text), actor.arm("a", text)])
            engine.tell_many([actor.reject(text), actor.hold(text)])
            held(engine, actor).terminate()  # its instance began with a copy of the state
            engine.ask(actor.note("last"))
        maintenance.backup(store, tmp_path / "before")
        for actor in (pump, valve):
            engine.actor(actor).delete()
        maintenance.backup(store, tmp_path / "after")
    found = [b"xyzzy" in (tmp_path / n / "data.mdb").read_bytes() for n in ("before", "after")]
    assert found == [True, False]
    assert maintenance.verify(tmp_path / "after") == []


def is_blocked(engine, actor):
    return (info := engine.actor(actor).info()).status == "blocked" and info.reason


@pytest.mark.parametrize("table", [keys.STATES, keys.ROWS])
def test_an_actor_with_damaged_state_or_rows_is_blocked_and_can_be_deleted(
    store, open_engine, table
):
    populate(store)
    spoil_word(store, table)
    engine = open_engine(*CODE)
    with pytest.raises(Blocked, match="cannot be read"):
        engine.ask(pump.reading(1))
    engine.tell(pump.read(1, "kept"))
    engine = open_engine(*CODE)
    until(lambda: is_blocked(engine, pump))
    assert [info.status for info in engine.actors(Device)] == ["blocked", "idle"]
    engine.ask(valve.note("goes on"))
    engine.actor(pump).delete()
    engine.ask(pump.note("fresh"))
    assert (state(engine, pump)["notes"], engine.ask(pump.reading(1))) == (["fresh"], "kept")
    engine.close()
    maintenance.compact(store)
    assert maintenance.verify(store) == []


def test_a_method_does_not_store_its_changes_over_a_damaged_state(store, open_engine):
    engine = open_engine(*CODE)
    engine.tell_many([pump.note("x" * 2000), pump.hold()])
    method_id = held(engine, pump).id
    engine.close()
    spoil_word(store, keys.STATES)
    engine = open_engine(*CODE)
    engine.get(method_id).send("go")
    assert "are dropped" in failed(engine, pump)[0].failure.message
    assert "its state cannot be read" in is_blocked(engine, pump)


@pytest.mark.parametrize("table", "AMTLFWs")
def test_no_damaged_row_of_an_actor_stops_the_engine(store, tmp_path, table):
    populate(store)
    for count, key in enumerate(key for key in rows_of(store) if chr(key[0]) == table):
        spoil(hurt := shutil.copytree(store, tmp_path / f"hurt-{count}"), key)
        with Engine(hurt, CODE) as engine:
            calls = pump.arm("a", "now", 0), pump.read(3, "x"), valve.note("x"), bob.note("x")
            for call in calls:
                with contextlib.suppress(StoreDamaged):
                    engine.tell(call)
            for info in list(engine.instances(status="running")):
                with contextlib.suppress(Exception):  # it may have ended meanwhile
                    engine.get(info.id).send("go")
            for actor in (ann, bob, cat, pump, valve):
                with contextlib.suppress(Blocked, StoreDamaged):
                    engine.ask(actor.note("x"), timeout=20)
            assert engine.ask(Account.at("other").deposit(1)) == 1, key
        maintenance.salvage(hurt, new := tmp_path / f"new-{count}")
        assert maintenance.verify(new) == [], key


def test_a_damaged_message_blocks_its_actor_and_none_overtakes_it(store, open_engine):
    populate(store)
    spoil_word(store, keys.INBOX, b"first")
    engine = open_engine(*CODE)
    held(engine).send("go")
    assert "its messages cannot be read" in until(lambda: is_blocked(engine, ann))
    assert (state(engine)["log"], engine.actor(ann).info().inbox) == ([], 3)


def test_a_damaged_timer_blocks_its_actor_once_and_the_engine_rests(store, open_engine, clock):
    populate(store)
    spoil_word(store, keys.TIMERS, b"delayed")
    engine = open_engine(*CODE)
    clock.advance(2 * HOUR)
    until(lambda: is_blocked(engine, pump))
    engine.close()
    with contextlib.closing(Store(store)) as opened:
        assert list(opened.scan(keys.ELAPSED)) == []


def test_an_actor_with_a_damaged_record_refuses_its_messages(store, open_engine, clock):
    populate(store)
    spoil(store, keys.ACTORS + b"Device\0pump")
    engine = open_engine(*CODE)
    clock.advance(2 * HOUR)  # its alarms fall due
    with pytest.raises(Blocked, match="its record cannot be read"):
        engine.ask(pump.note("x"))
    with pytest.raises(StoreDamaged, match="'pump'"):
        engine.tell_many([valve.note("x"), pump.note("x")])
    assert state(engine, valve)["notes"] == ["small state"]


def test_a_state_stays_in_its_row_whatever_size_a_codec_gives_it(store, tmp_path):
    right, wrong = (Encrypt({name: bytes(32)}, name) for name in "kj")
    text = "x" * 1010  # which is kept with the record, though it is over the limit once encrypted
    with Engine(store, CODE, codec=right) as engine:
        engine.ask(pump.note(text))
    maintenance.salvage(store, tmp_path / "new", codec=right)
    assert not any(key.startswith(keys.STATES) for key in rows_of(tmp_path / "new"))
    with Engine(store, CODE, codec=wrong) as engine, pytest.raises(Blocked):
        engine.ask(pump.note("more"))
    with Engine(store, CODE, codec=right) as engine:
        engine.ask(pump.note("more"))
        assert state(engine, pump)["notes"] == [text, "more"]


@pytest.mark.parametrize("action", ["discard", "redrive"])
def test_a_failed_message_from_before_a_restore_is_not_taken_for_another(store, tmp_path, action):
    Engine(store, [Account]).close()
    maintenance.backup(store, tmp_path / "backup")
    with Client(store) as client:
        with Engine(store, [Account]):
            client.tell(ann.deposit(-1))
            (lost,) = (handle := client.actor(ann)).info().failed
        maintenance.restore(tmp_path / "backup", store)
        with Engine(store, [Account]):
            client.tell(ann.deposit(-2))
            with pytest.raises(NotFound):
                getattr(handle, action)(lost.number)
            (kept,) = handle.info().failed
            assert (kept.number, handle.discard(kept.number)) == (lost.number, 1)
