"""Actors as entity workflows: what is refused, and what only a cluster can meet."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest

from durable_actors import (
    Actor,
    ActorFailed,
    BadValue,
    Blocked,
    Context,
    NotFound,
    Refused,
    StreamTrimmed,
    Table,
    Unreachable,
    method,
    workflow,
)
from tests.conformance.actors.ledgers import Ledger, ask, failed, held, info_once, noted, transfer
from tests.conformance.hosts import PATIENCE
from tests.waiting import until

pytestmark = pytest.mark.temporal


@pytest.fixture
def host(temporal):
    return temporal


@pytest.fixture
def ann(host):
    return Ledger.at(host.id("ann"))


def entity(sdk, actor):
    return sdk.get_workflow_handle(f"durable_actors.actor/{'/'.join(actor._address)}")


def run_of(host, actor):
    return host.with_sdk(lambda sdk: entity(sdk, actor).describe()).run_id


class Bin(Actor):
    rows: Table[int, bytes]
    taken: list[int] = []  # noqa: RUF012

    @method
    def put(self, ctx: Context, size: int, answer: int = 0) -> bytes:
        self.rows[len(self.rows)] = bytes(size)
        return bytes(answer)

    @method
    async def put_later(self, ctx: Context, size: int) -> None:
        self.rows[len(self.rows)] = bytes(size)

    @method
    def take(self, ctx: Context, number: int, data: bytes) -> None:
        self.taken.append(number)
        if number < 3:
            ctx.publish("data", data)

    @method
    def hoard(self, ctx: Context, how: str) -> None:
        data = bytes(500_001)
        if how == "alarm":
            ctx.set_alarm("big", self.spoil(data), 0)
        elif how == "tell":
            ctx.tell(self.spoil(data))
        else:
            ctx.publish("data", data)

    @method
    def spoil(self, ctx: Context, data: bytes) -> None:
        raise ValueError("spoilt")


def test_what_only_one_process_can_do_is_refused_by_name(host, ann):
    @workflow
    async def greedy(ctx, wants: str):
        if wants == "atomic":
            await ctx.atomic(ann.deposit(1))
        async with ctx.lock(ann):
            pass

    with pytest.raises(Refused, match="the setting max_inbox"):
        host.open(Ledger, max_inbox=5)
    engine = host.open(Ledger, transfer, greedy)
    with pytest.raises(Refused, match=r"atomic\(\) is not supported"):
        engine.atomic(ann.deposit(1))
    handles = {name: engine.start(greedy(name)) for name in ("atomic", "lock")}
    for name, handle in handles.items():
        with pytest.raises(Blocked, match=rf"ctx\.{name}, at test_entities\.py:\d+, is not supp"):
            handle.result(PATIENCE)
        handle.terminate()
    engine.tell(ann.pay_out(2_000))
    failed(engine, ann)
    with pytest.raises(Refused, match=r"redrive\(\) of an async method"):
        engine.actor(ann).redrive()
    assert (engine.actor(ann).info().failed_count, ask(engine, ann.total())) == (1, 0)


def test_an_entity_continues_as_new_and_loses_nothing(host, ann):
    engine = host.open(Ledger, transfer, history_events=400)
    assert ask(engine, ann.deposit(50), "first") == 50
    engine.tell_many([ann.deposit(-99), ann.remind("bell", "rang", 3600), ann.pay_out(1)])
    engine.tell(ann.note("much later"), delay=3600)
    engine.tell(ann.pay_out(20, waits=True), "paying")
    info_once(engine, ann, lambda info: info.running and info.rows)
    runs, texts = {run_of(host, ann)}, []
    while len(runs) < 3:
        texts.append(str(len(texts)))
        engine.tell(ann.note(texts[-1]), texts[-1])
        runs.add(run_of(host, ann))

    held(engine, ann).send("go")
    assert ask(engine, ann.pay_out(20), "paying") == 29
    engine.tell(ann.note("repeated"), "0")
    assert [ask(engine, ann.deposit(1), "first"), ask(engine, ann.deposit(0))] == [50, 29]
    info = engine.actor(ann).info()
    assert (info.state["notes"], info.rows) == (texts, {"payouts": 2})
    assert ([*info.alarms], info.delayed, info.failed_count) == (["bell"], 1, 1)


def test_a_backlog_that_fits_in_no_input_waits_for_a_worker(host):
    bin = Bin.at(host.id("bin"))
    with host.make((), history_bytes=6 * 1024 * 1024) as client:
        count = 0
        with pytest.raises(Refused, match="would take the run of actor Bin"):
            while True:
                client.tell(bin.take(count, bytes(400_000)))
                count += 1
    assert count > 10
    engine = host.open(Bin)
    info_once(engine, bin, lambda info: info.state["taken"] == [*range(count)])
    with pytest.raises(StreamTrimmed, match="from the offset 1"):
        next(engine.actor(bin).stream("data"))


def test_what_is_too_large_is_refused_and_changes_nothing(host):
    bin = Bin.at(host.id("bin"))

    @workflow
    async def sender(ctx):
        try:
            await bin.take(0, bytes(500_001))
        except BadValue:
            return len(await bin.put(1, 400_000))

    engine = host.open(Bin, sender)
    with pytest.raises(BadValue, match="at most 500,000"):
        engine.tell(bin.take(0, bytes(500_001)))
    with pytest.raises(BadValue, match="send fewer at a time"):
        engine.tell_many([bin.take(0, bytes(450_000))] * 5)
    for call in (bin.put(1, 500_001), *map(bin.hoard, ("alarm", "tell", "publish"))):
        with pytest.raises(ActorFailed, match="at most 500,000"):
            ask(engine, call)
    assert engine.start(sender()).result(PATIENCE) == 400_000
    ask(engine, bin.put(900_000))
    with pytest.raises(ActorFailed, match="at most 1,000,000"):
        ask(engine, bin.put(200_000))
    with pytest.raises(Blocked, match="at most 1,000,000"):
        ask(engine, bin.put_later(200_000))
    engine.actor(bin).terminate()
    ask(engine, bin.put_later(1))
    assert engine.actor(bin).info().rows == {"rows": 3}


def test_too_many_failed_messages_block_an_actor_until_they_are_discarded(host, monkeypatch):
    monkeypatch.setattr("durable_actors.temporal.entities.actor.FAILED_BYTES", 15_000)
    engine, bin = host.open(Bin), Bin.at(host.id("bin"))
    engine.tell_many([bin.spoil(bytes(10_000))] * 2)
    with pytest.raises(Blocked, match="redrive or discard them"):
        ask(engine, bin.put(1, 1), "k")
    assert engine.actor(bin).discard() == 2
    assert ask(engine, bin.put(1, 1), "k") == b"\0"


def test_keys_go_only_when_they_are_many_and_old(host, monkeypatch):
    monkeypatch.setattr("durable_actors.temporal.entities.outcomes.KEY_BYTES", 1_500)
    engine, bin = host.open(Bin), Bin.at(host.id("bin"))
    for key in "ab":
        ask(engine, bin.put(1, 1_000), key)
    with pytest.raises(Refused, match="the keys that actor Bin"):
        ask(engine, bin.put(1), "c")
    engine.tell_many([bin.put(1)])
    for _ in range(2):
        engine.tell(bin.put(1), "c")
    failed(engine, bin, 2)

    monkeypatch.setattr("durable_actors.temporal.entities.outcomes.KEY_AGE", 0)
    assert engine.actor(bin).redrive() == 2
    assert [ask(engine, bin.put(1), key) for key in "cb"] == [b"", bytes(1_000)]
    assert engine.actor(bin).info().rows == {"rows": 4}


def test_a_tell_that_no_client_could_check_is_kept(host, ann, monkeypatch):
    typo = Actor.named("Leger").at(ann.id)
    with host.client() as client:
        client.tell_many([Actor.named("Ledger").at(ann.id).depost(1), typo.deposit(1)])
        with monkeypatch.context() as patch, pytest.raises(Unreachable, match="no worker answered"):
            patch.setattr("durable_actors.temporal.client.entities._QUERY_TIMEOUT", timedelta(0, 1))
            client.actor(ann).info()
        host.open(Ledger)
        assert "no method 'depost'" in failed(client, ann)[0].failure.message
        info = info_once(client, typo, lambda info: info.status == "blocked")
        assert ("'Leger' is not registered" in info.reason, info.inbox) == (True, 1)


def test_a_stuck_method_fails_alone(host, ann, gate, monkeypatch):
    class Stuck(Ledger, name="Stuck"):
        @method
        def wait(self, ctx: Context) -> None:
            self.balance += 1
            gate.wait()

    monkeypatch.setattr(
        "durable_actors.temporal.connection.replace", partial(replace, step_limit=1)
    )
    engine, stuck = host.open(Stuck), Stuck.at(ann.id)
    with pytest.raises(ActorFailed, match="ran for 1 s"):
        ask(engine, stuck.wait())
    assert ask(engine, stuck.deposit(5)) == 5


def test_an_entity_that_keeps_nothing_ends_and_begins_again(host, ann, monkeypatch):
    monkeypatch.setattr("durable_actors.temporal.entities.outcomes.LINGER", 0.3)
    engine = host.open(Ledger)
    assert ask(engine, ann.total()) == 0
    host.with_sdk(lambda sdk: entity(sdk, ann).result())
    engine.tell(ann.note("back"))
    host.with_sdk(lambda sdk: entity(sdk, ann).cancel())
    engine.tell(ann.note("still here"))
    assert noted(engine, ann, 2) == ["back", "still here"]


def test_nobody_waits_for_ever_for_what_temporals_tools_have_terminated(host, ann, monkeypatch):
    monkeypatch.setattr("durable_actors.temporal.hosting.actor_calls.TRACE_AFTER", 0.3)
    monkeypatch.setattr("durable_actors.temporal.entities.entity.WATCH_EVERY", 0.3)

    @workflow
    async def patient(ctx):
        try:
            await ann.deposit(1)
        except NotFound as error:
            return str(error)

    engine = host.open(Ledger, transfer, patient, history_events=200)
    engine.tell_many([ann.pay_out(1, waits=True), ann.note("free"), ann.pay_out(1, waits=True)])
    instance, first = held(engine, ann), run_of(host, ann)
    until(lambda: engine.actor(ann).resume() or run_of(host, ann) != first)
    instance.terminate()
    assert noted(engine, ann, 1) == ["free"]

    handle = engine.start(patient())
    info_once(engine, ann, lambda info: info.running and info.inbox)
    host.with_sdk(lambda sdk: entity(sdk, ann).terminate())
    assert "no longer knows of the message" in handle.result(PATIENCE)
