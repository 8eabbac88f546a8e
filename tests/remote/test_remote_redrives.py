"""A remote call that has failed is redriven with its caller, also as an undo."""

import os

import pytest

from durable_actors import (
    Engine,
    NonRetryable,
    Refused,
    Remotes,
    WorkflowFailed,
    activity,
    current_activity,
    maintenance,
    remote,
    workflow,
)
from durable_actors.codecs import Encrypt
from durable_actors.remotes import _RelayClient
from tests.waiting import until, waiting_on


class Bank:
    def __init__(self):
        self.is_up, self.seen = False, []

    @activity
    def look_up(self):
        self.seen.append("look_up")

    @activity
    def refund(self):
        self.seen.append(current_activity().key)
        if not self.is_up:
            raise NonRetryable("the bank is down")

    @activity
    def is_last(self) -> bool:
        return current_activity().last_attempt


@workflow
async def pay_back(ctx, how="plain"):
    await Bank.look_up()
    try:
        await Bank.refund()
    finally:
        if how == "audited":
            await Bank.look_up()
    if how == "waits":
        await ctx.receive("never")


@workflow
async def probe(ctx) -> bool:
    return await Bank.is_last()


@workflow
async def saga(ctx, how="plain"):
    ctx.undo(remote("server", probe() if how == "probe" else pay_back(how)))
    raise ValueError("no stock")


@workflow
async def direct(ctx, how="plain"):
    return await remote("server", probe() if how == "probe" else pay_back(how))


@workflow
async def on_word(ctx, cleans_up=False):
    await Bank.look_up()
    try:
        await ctx.receive("go")
    finally:
        if cleans_up:
            await Bank.look_up()
    await pay_back()


@workflow
async def with_sibling(ctx, cleans_up=False):
    task = ctx.call(remote("server", on_word(cleans_up)))
    await ctx.receive("go")
    await Bank.refund()
    await task


@workflow
async def hurried(ctx, is_undo):
    if is_undo:
        ctx.undo(remote("server", pay_back()), timeout=2)
        raise ValueError("no stock")
    await ctx.call(remote("server", pay_back()), timeout=2)


@workflow
async def nested(ctx):
    await Bank.refund()
    await pay_back()


@workflow
async def later(ctx):
    await ctx.receive("go")
    await remote("server", nested())


@pytest.fixture
def bank():
    return Bank()


@pytest.fixture
def server(tmp_path, bank):
    with Engine(tmp_path / "server", [pay_back, probe, on_word, bank]) as engine:
        yield engine


@pytest.fixture
def gateway(open_engine, tmp_path, bank):
    with Remotes({"server": (tmp_path / "server", None)}) as remotes:
        yield open_engine(saga, direct, with_sibling, hurried, bank, remotes)


def failed(handle):
    with pytest.raises(WorkflowFailed):
        handle.result(20)
    return handle.info()


def test_a_remote_undo_runs_again_from_its_failed_call_with_its_key(server, gateway, bank):
    handle = gateway.start(saga())
    assert failed(handle).has_undos_left
    handle.redrive()
    assert "the bank is down" in failed(handle).reason
    bank.is_up = True
    handle.redrive()
    assert not failed(handle).has_undos_left
    assert bank.seen == ["look_up", *[bank.seen[1]] * 3]
    until(lambda: not list(gateway.instances(status="running")))


def test_a_redrive_takes_the_result_that_the_other_side_has_mended(server, gateway, bank):
    handle = gateway.start(direct())
    failed(handle)
    bank.is_up = True
    far = server.get(next(server.instances()).id)
    far.redrive()
    far.result(20)
    handle.redrive()
    assert handle.result(20) is None
    assert len(bank.seen) == 3


def test_a_start_that_was_refused_is_made_again(gateway, bank, tmp_path):
    with Engine(tmp_path / "server", []):
        handle = gateway.start(saga())
        assert failed(handle).has_undos_left
    bank.is_up = True
    with Engine(tmp_path / "server", [pay_back, bank]):
        handle.redrive()
        assert not failed(handle).has_undos_left
    assert len(bank.seen) == 2


@pytest.mark.parametrize(
    ("how", "why"), [("audited", "followed the failure"), ("purged", "no longer has")]
)
def test_what_cannot_be_redriven_there_says_why_and_runs_nothing(server, gateway, bank, how, why):
    handle = gateway.start(saga(how))
    failed(handle)
    if how == "purged":
        server.purge(all=True)
    bank.is_up, seen = True, list(bank.seen)
    handle.redrive()
    assert why in failed(handle).reason
    assert bank.seen == seen


def test_a_terminate_still_follows_a_call_that_was_redriven(server, gateway, bank):
    handle = gateway.start(direct("waits"))
    failed(handle)
    bank.is_up = True
    handle.redrive()
    far = server.get(next(server.instances()).id)
    waiting_on(far, "signal")
    handle.terminate()
    until(lambda: far.info().status == "terminated")


@pytest.mark.parametrize("is_undo", [False, True])
def test_a_call_that_timed_out_in_an_outage_runs_once_when_redriven(
    gateway, bank, tmp_path, is_undo
):
    handle = gateway.start(hurried(is_undo))
    relay = gateway.get(until(lambda: next(gateway.instances(workflow="remote.call"), None)).id)
    until(lambda: sum(each.name == "remote.prepare" for each in relay.history()) > 1)
    bank.is_up = True
    with Engine(tmp_path / "server", [pay_back, bank]):
        assert failed(handle).has_undos_left is is_undo
        assert bank.seen == []
        handle.redrive()
        until(lambda: not list(gateway.instances(status="running")))
        assert handle.info().status == ("failed" if is_undo else "completed")
        assert not handle.info().has_undos_left
    assert len(bank.seen) == 2


@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_call_that_the_failure_cancelled_goes_on_unless_it_cleaned_up(
    server, gateway, bank, cleans_up
):
    handle = gateway.start(with_sibling(cleans_up))
    far = server.get(until(lambda: next(server.instances(), None)).id)
    waiting_on(far, "signal")
    handle.send("go")
    failed(handle)
    until(lambda: not list(gateway.instances(status="running")))
    assert far.info().status == "cancelled"
    bank.is_up = True
    handle.redrive()
    if cleans_up:
        assert "followed the failure" in failed(handle).reason
    else:
        until(lambda: far.info().status == "running")
        far.send("go")
        handle.result(20)
    assert bank.seen.count("look_up") == 2


@pytest.mark.parametrize("where", ["server", "gateway"])
def test_a_call_that_an_operator_cancelled_stays_cancelled(server, gateway, bank, where):
    bank.is_up = True
    handle = gateway.start(direct("waits"))
    far = server.get(until(lambda: next(server.instances(), None)).id)
    waiting_on(far, "signal")
    relay = gateway.get(next(gateway.instances(workflow="remote.call")).id)
    (far if where == "server" else relay).cancel()
    failed(handle)
    if where == "server":
        handle.redrive()
        assert "cancelled from outside" in failed(handle).reason
    else:
        with pytest.raises(Refused, match="cancelled from outside"):
            handle.redrive()
    assert (far.info().status, far.info().run) == ("cancelled", 1)


@pytest.mark.parametrize("is_private", [False, True])
def test_a_restored_call_that_the_server_no_longer_has_keeps_its_keys(bank, tmp_path, is_private):
    codec = Encrypt({"k": os.urandom(32)}, current="k") if is_private else None
    bank.is_up = True
    for life in ("first", "second"):
        remotes = Remotes(
            {"server": (tmp_path / life, None)}, codecs={"server": codec} if codec else None
        )
        with (
            Engine(tmp_path / life, [nested, pay_back, bank], codec=codec),
            Engine(tmp_path / "gateway", [later, remotes]) as gateway,
            remotes,
        ):
            if life == "first":
                gateway.start(later(), id="it")
                maintenance.backup(tmp_path / "gateway", tmp_path / "backup")
            gateway.get("it").send("go")
            gateway.get("it").result(20)
        maintenance.restore(tmp_path / "backup", tmp_path / "gateway")
    assert len(set(bank.seen)) == 3
    assert bank.seen[:3] == bank.seen[3:]


@pytest.mark.parametrize("is_held", [False, True])
def test_a_server_restored_to_before_the_release_goes_on_unless_an_operator_paused(
    gateway, bank, tmp_path, monkeypatch, is_held
):
    store, backup, releases = tmp_path / "server", tmp_path / "backup", []
    find, release = Remotes._find, _RelayClient.release

    async def find_after_backup(self, target):
        if not backup.exists():
            if is_held:
                await (await find(self, target)).pause()
            maintenance.backup(store, backup)
        return await find(self, target)

    async def counted(self, ref):
        releases.append(await release(self, ref))

    monkeypatch.setattr(Remotes, "_find", find_after_backup)
    monkeypatch.setattr(_RelayClient, "release", counted)
    monkeypatch.setattr("durable_actors.remotes._RAREST_LOOK", 0.05)
    bank.is_up = True
    with Engine(store, [pay_back, bank]) as server:
        handle = gateway.start(direct("waits"))
        far_id = until(lambda: next(server.instances(), None)).id
        waiting_on(server.get(far_id), "signal")
        relay = gateway.get(next(gateway.instances(workflow="remote.call")).id)
        until(lambda: any(each.name == "remote.fetch" for each in relay.history()))
    maintenance.restore(backup, store)
    with Engine(store, [pay_back, bank]) as server:
        far = server.get(far_id)
        until(lambda: releases)
        assert far.info().is_paused is is_held
        if is_held:
            far.resume()
        far.send("never")
        handle.result(20)
    assert bank.seen[:2] == bank.seen[2:]


def test_a_call_that_a_restored_server_never_had_fails_and_does_not_run_again(
    gateway, bank, tmp_path
):
    store, bank.is_up = tmp_path / "server", True
    with Engine(store, [pay_back, bank]) as server:
        maintenance.backup(store, tmp_path / "backup")
        handle = gateway.start(direct("waits"))
        waiting_on(server.get(until(lambda: next(server.instances(), None)).id), "signal")
    maintenance.restore(tmp_path / "backup", store)
    with Engine(store, [pay_back, bank]):
        assert "NotFound" in failed(handle).reason
        handle.redrive()
        assert "no longer has" in failed(handle).reason
    assert len(bank.seen) == 2


def test_only_a_remote_undo_has_its_activities_retried(server, gateway):
    assert gateway.start(direct("probe")).result(20) is True
    failed(gateway.start(saga("probe")))
    assert server.get(next(server.instances()).id).result(20) is False
