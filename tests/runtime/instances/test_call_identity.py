"""After a restore, the same call has the same key whatever the order, and no other call has it."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import PositiveInt

from durable_actors import (
    Engine,
    Remotes,
    Retry,
    activity,
    current_activity,
    maintenance,
    remote,
    workflow,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.model import ids
from durable_actors.model.values import ANY, Parameters
from durable_actors.runtime.instances import lifecycle
from tests.waiting import until, waiting_on


class Bank:
    def __init__(self):
        self.charges = {}

    @activity
    def charge(self, order: dict) -> str:
        return self.charges.setdefault(current_activity().key, order["who"])


@workflow
async def pay(ctx, order: dict) -> str:
    return await Bank.charge(order)


@workflow
async def pay_own_id(ctx) -> str:
    return await Bank.charge({"who": "whoever"})


@workflow
async def pay_later(ctx, order: dict, rounds: int = 1) -> str:
    return ctx.continue_as_new(pay_later(order, 0)) if rounds else await pay(order)


@workflow
async def till(ctx, how: str) -> list[str]:
    async def serve(order):
        match how:
            case "activity":
                return await Bank.charge(order)
            case "child":
                return await pay(order)
            case "grandchild":
                return await pay_later(order)
            case "remote":
                return await remote("server", pay(order))
            case "uuid":
                return str(ctx.uuid())
            case "by id":
                return await ctx.call(pay_own_id(), id=order["who"])

    return await ctx.gather(*map(serve, await ctx.receive("orders")))


CODE = [till, pay, pay_own_id, pay_later]
WAYS = ["activity", "child", "grandchild", "remote"]


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture(params=["plain", "coded"])
def lives(request, bank, tmp_path):
    """Runs one instance from the same backup several times, each with its own orders."""
    store, copy, codec = tmp_path / "state", tmp_path / "copy", None
    if request.param == "coded":
        codec = Combined(Encrypt({"k": b"k" * 32}, "k"), Offload(tmp_path / "blobs", 100))

    def lives(how, *rounds):
        with Engine(store, CODE, codec=codec) as engine:
            engine.start(till(how), id="x")
        maintenance.backup(store, copy)
        with contextlib.ExitStack() as stack:
            if how == "remote":
                stack.enter_context(Engine(tmp_path / "server", [pay, bank]))
            for orders in rounds:
                remotes = Remotes({"server": (tmp_path / "server", None)})
                with Engine(store, [*CODE, bank, remotes], codec=codec) as engine, remotes:
                    engine.get("x").send("orders", orders)
                    yield engine.get("x").result(20)
                maintenance.restore(copy, store)

    return lambda *arguments: list(lives(*arguments))


def order(who):
    return {"who": who, "note": "large enough to be offloaded " * 5}


@pytest.mark.parametrize("how", WAYS)
def test_calls_that_come_in_another_order_keep_their_keys(lives, bank, how):
    first = [order(who) for who in ("alice", "bob", "alice")]
    second = [dict(reversed(order(who).items())) for who in ("bob", "alice", "alice")]
    assert lives(how, first, second) == [["alice", "bob", "alice"], ["bob", "alice", "alice"]]
    assert Counter(bank.charges.values()) == {"alice": 2, "bob": 1}


@pytest.mark.parametrize("how", [*WAYS, "by id"])
def test_another_call_in_the_same_place_has_another_key(lives, bank, how):
    names = ["alice", "bob", "alice"]
    results = lives(how, *([order(who)] for who in names))
    assert results == [["whoever" if how == "by id" else who] for who in names]
    assert len(bank.charges) == 2


def test_a_uuid_repeats_only_for_the_same_inputs(lives):
    alice, bob, again = lives("uuid", *([order(who)] for who in ("alice", "bob", "alice")))
    assert alice == again != bob


@workflow
async def drawing(ctx) -> list[str]:
    await ctx.race(ctx.receive("capture"), ctx.receive("refund"))
    return [str(ctx.uuid()), str(ctx.random.random())]


@pytest.mark.parametrize(
    "other",
    [
        [("refund", "x" * 9000 + "a")],
        [("capture", "x" * 9000 + "b")],
        [("capture", "x" * 4500 + "y" + "x" * 4499 + "a")],
    ],
    ids=["name", "tail", "middle"],
)
def test_a_run_that_takes_other_signals_draws_other_values(tmp_path, other):
    store, copy, drawn = tmp_path / "state", tmp_path / "copy", []
    first = [("capture", "x" * 9000 + "a")]
    with Engine(store, [drawing]) as engine:
        engine.start(drawing(), "it")
    maintenance.backup(store, copy)
    for signals in (first, [("unread", 1), *first], other):
        with Engine(store, [drawing]) as engine:
            for signal in signals:
                engine.get("it").send(*signal)
            drawn.append(engine.get("it").result(10))
        maintenance.restore(copy, store)
    assert drawn[0] == drawn[1]
    assert not {*drawn[0]} & {*drawn[2]}


@workflow
async def tokens(ctx, how: str) -> dict[str, str]:
    made = {}

    async def make(who: str) -> None:
        await ctx.sleep(0)
        made[who] = str(ctx.uuid())

    ctx.on_signal("note", lambda: None)
    if how == "handler":
        ctx.on_signal("order", make)
    elif how == "both":
        await ctx.receive("order"), await ctx.receive("order")
        await make("a"), await make("b")
    for _ in "ab" if how in ("loop", "branch") else "":
        who = await ctx.receive("order")
        await (make(who) if how == "loop" else ctx.gather(make(who)))
    await ctx.wait_until(lambda: len(made) == 2)
    return made


@pytest.mark.parametrize("how", ["handler", "loop", "branch", "both"])
def test_a_uuid_stays_with_its_request_however_that_and_others_come(tmp_path, how):
    store, copy, made = tmp_path / "state", tmp_path / "copy", []
    with Engine(store, [tokens]) as engine:
        engine.start(tokens(how), "it")
    maintenance.backup(store, copy)
    for sent in ("ab", "-b-a", "cd"):
        with Engine(store, [tokens]) as engine:
            for who in sent:
                engine.get("it").send(*(("note",) if who == "-" else ("order", who)))
            made.append(engine.get("it").result(10))
        maintenance.restore(copy, store)
    assert made[0] == made[1]
    assert len({*made[0].values(), *made[2].values()}) == 4


@pytest.mark.parametrize("how", ["update", "send", "send_many", "backlog"])
def test_equal_requests_with_other_keys_get_other_uuids(tmp_path, how):
    store, copy, made = tmp_path / "state", tmp_path / "copy", []

    @workflow
    async def wallet(ctx) -> str:
        drawn = []
        ctx.on_update("top", lambda cents: drawn.append(ctx.uuid()))
        await ctx.receive("go")
        ctx.on_signal("top", lambda cents: drawn.append(ctx.uuid()))
        await ctx.wait_until(lambda: drawn)
        return str(drawn[0])

    with Engine(store, [wallet]) as engine:
        handle = engine.start(wallet(), "it")
        if how == "backlog":
            handle.send_many("unread", range(40))
    maintenance.backup(store, copy)
    for key in ("monday", "monday", "tuesday"):
        with Engine(store, [wallet]) as engine:
            handle = engine.get("it")
            request = handle.send if how == "backlog" else getattr(handle, how)
            request("top", [1000] if how == "send_many" else 1000, key=key)
            handle.send("go")
            made.append(handle.result(10))
        maintenance.restore(copy, store)
    assert made[0] == made[1] != made[2]


@pytest.mark.parametrize("limit", [None, 2])
def test_a_uuid_stays_with_its_branch_whatever_the_results_and_their_order(tmp_path, limit):
    store, copy, drawn = tmp_path / "state", tmp_path / "copy", []

    @activity
    def screen(who: str) -> datetime:
        if who == last:
            until(lambda: engine.get("it").info().calls_done >= 2)
        return datetime.now(UTC)

    @workflow
    async def payroll(ctx) -> list[str]:
        async def one(who):
            await screen(who)
            return str(ctx.uuid())

        await ctx.receive("go")
        return [*await ctx.gather(*map(one, "abc"), limit=limit), str(ctx.uuid())]

    with Engine(store, [payroll]) as engine:
        engine.start(payroll(), "it")
    maintenance.backup(store, copy)
    for last in "ab":  # noqa: B007
        with Engine(store, [payroll, screen]) as engine:
            engine.get("it").send("go")
            drawn.append(engine.get("it").result(10))
        maintenance.restore(copy, store)
    assert drawn[0] == drawn[1]
    assert len({*drawn[0]}) == 4


@pytest.mark.parametrize("codec", [None, Encrypt({"k": b"k" * 32}, "k")])
def test_a_firing_that_a_restore_repeats_has_the_same_keys(tmp_path, bank, codec):
    store, copy, times = tmp_path / "state", tmp_path / "copy", []
    end = datetime.now(UTC)
    with Engine(store, CODE, codec=codec) as engine:
        engine.schedules.create("billing", pay_later(order("alice")), cron="0 0 1 1 *")
    maintenance.backup(store, copy)
    for _ in range(2):
        with Engine(store, [*CODE, bank], codec=codec) as engine:
            times.append(engine.schedules.backfill("billing", end - timedelta(days=800), end))
            until(lambda: len([*engine.instances("completed", "pay_later")]) == times[-1])
        maintenance.restore(copy, store)
    assert len(bank.charges) == times[0] == times[1] >= 2


@pytest.mark.parametrize("how", ["activity", "child"])
def test_a_call_keeps_its_key_through_a_restore_and_a_deploy(tmp_path, how):
    store, copy, keys = tmp_path / "state", tmp_path / "copy", []

    def old():
        @dataclass
        class Order:
            who: str
            cents: int

        def charge(order: Order):
            keys.append(current_activity().key)

        return Order, charge

    def new():
        @dataclass
        class Order:
            cents: int
            who: str
            currency: str = "EUR"

        def charge(order: Order, is_urgent: bool = False):
            keys.append(current_activity().key)

        return Order, charge

    def deploy(cls, fn):
        charge = activity(fn, name="charge")

        @workflow(name="child")
        async def child(ctx, order: cls):
            await charge(order)

        @workflow(name="flow")
        async def flow(ctx):
            await ctx.receive("go")
            await (charge if how == "activity" else child)(cls(who="alice", cents=5))

        return [flow, child, charge]

    with Engine(store, code := deploy(*old())) as engine:
        engine.start(code[0](), id="x")
    maintenance.backup(store, copy)
    for version in (old, new):
        with Engine(store, deploy(*version())) as engine:
            engine.get("x").send("go")
            engine.get("x").result(10)
        maintenance.restore(copy, store)
    assert len(keys) == 2
    assert keys[0] == keys[1]


def test_a_key_stays_if_parameters_change_places_between_attempts(open_engine):
    keys = []

    def deploy(fn):
        charge = activity(fn, name="charge", retry=Retry(first_delay=1000, max_delay=1000))
        return workflow(lambda ctx: charge(who="alice", cents=5), name="flow"), charge

    def old(who, cents):
        keys.append(current_activity().key)
        raise OSError

    code = deploy(old)
    first = open_engine(*code).start(code[0](), id="x")
    until(lambda: any(wait.attempt == 2 for wait in first.info().waiting_on))
    handle = open_engine(*deploy(lambda cents, who: current_activity().key)).get("x")
    handle.retry_now()
    assert [handle.result(10)] == keys


@pytest.mark.parametrize("how", ["child", "remote"])
def test_a_run_without_a_salt_gives_only_the_same_child_the_same_keys(
    lives, bank, monkeypatch, how
):
    """Such are the runs that began under format 1."""
    run_state = lifecycle.RunState

    def unsalted(created, elapsed):
        if created.workflow == "till":
            created.salt = None
        return run_state(created, elapsed)

    monkeypatch.setattr(lifecycle, "RunState", unsalted)
    names = ["alice", "bob", "alice"]
    assert lives(how, *([order(who)] for who in names)) == [[who] for who in names]
    assert len(bank.charges) == 2


def test_a_deploy_that_spells_arguments_otherwise_gives_no_key_twice(open_engine, bank):
    def deploy(is_by_keyword):
        @workflow(name="thrice")
        async def thrice(ctx):
            alice = {"who": "alice"}
            await (Bank.charge(order=alice) if is_by_keyword else Bank.charge(alice))
            await ctx.receive("go")
            await Bank.charge(alice)
            await Bank.charge(order=alice)

        return thrice

    old = deploy(False)
    waiting_on(open_engine(old, bank).start(old(), id="x"), "signal")
    handle = open_engine(deploy(True), bank).get("x")
    handle.send("go")
    handle.result(10)
    assert len(bank.charges) == 3


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_ids_confirm_no_guess_at_encrypted_arguments(open_engine, bank, is_encrypted):
    codec = Encrypt({"k": b"k" * 32}, "k") if is_encrypted else None
    engine = open_engine(*CODE, bank, codec=codec)
    handle = engine.start(till("child"))
    handle.send("orders", [{"who": "alice"}])
    handle.result(10)
    (child,) = engine.instances(workflow="pay")
    guess = ids.call_digest(repr(("pay", None)), ANY.pack([{"who": "alice"}]))
    parent = handle.info()
    assert (child.id == ids.child_id(parent.run_id, 1, guess)) is not is_encrypted
    assert (child.run_id == ids.run_after(parent.run_id, 1, guess)) is not is_encrypted


def test_a_firing_that_was_purged_takes_over_its_children(tmp_path, bank):
    start = datetime(2024, 1, 1, tzinfo=UTC)
    with Engine(tmp_path, [*CODE, bank]) as engine:
        engine.schedules.create("billing", pay_later(order("alice")), cron="0 0 1 1 *")
        for _ in range(2):
            assert engine.schedules.backfill("billing", start, start + timedelta(days=1)) == 1
            fired = engine.get("billing@2024-01-01T00:00:00Z")
            assert fired.result(10) == "alice"
            fired.purge()
    assert len(bank.charges) == 1


def test_a_check_on_a_parameter_does_not_change_a_key():
    def loose(cents: int): ...
    def checked(cents: PositiveInt): ...

    one, other = (Parameters(fn, "charge") for fn in (loose, checked))
    assert one.canonical(one.pack((5,), {})) == other.canonical(other.pack((5,), {}))


def test_a_uuid_stays_with_a_request_that_is_passed_on_to_the_next_run(tmp_path):
    @workflow
    async def till(ctx, who: str) -> str:
        return str(ctx.uuid()) if who else ctx.continue_as_new(till(await ctx.receive("order")))

    store, copy, made = tmp_path / "state", tmp_path / "copy", []
    with Engine(store, [till]) as engine:
        engine.start(till(""), "it")
    maintenance.backup(store, copy)
    for who in ("alice", "alice", "bobby"):
        with Engine(store, [till]) as engine:
            engine.get("it").send("order", who)
            made.append(engine.get("it").result(10))
        maintenance.restore(copy, store)
    assert made[0] == made[1] != made[2]
