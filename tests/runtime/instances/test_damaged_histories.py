"""Damage to one history reaches no other instance, and stops neither the engine nor a command."""

import contextlib
import os
import re
import sys

import pytest

from durable_actors import Engine, Refused, StoreDamaged, WorkflowFailed, maintenance, workflow
from durable_actors.store.store import Store
from tests.command import Shell
from tests.waiting import until, waiting_on

pytestmark = pytest.mark.no_audit

WORD = "word-of-the-child"
world = {"is_broken": True}


@workflow
async def child(ctx, word: str):
    await ctx.receive("go")
    ctx.continue_as_new(child("another"))


@workflow
async def parent(ctx, policy: str):
    task = ctx.call(child(""), id="kid", on_parent_close=policy)
    await ctx.receive("go")
    if world["is_broken"]:
        raise ValueError
    await task


@workflow
async def sender(ctx):
    with contextlib.suppress(Refused):
        await ctx.send("kid", "go")


CODE = [child, parent, sender]


def fold(store):
    with contextlib.closing(Store(store)) as opened:
        opened.fold()


def spoil(store):
    """In place, so that an engine that runs meets it too."""
    with (store / "data.mdb").open("r+b") as file:
        data = file.read()
        for found in re.finditer(WORD.encode(), data):
            file.seek(found.start())
            file.write(b"W")


def alone(store):
    with Engine(store, CODE) as engine:
        for id, word in (("a", ""), ("kid", WORD), ("z", "")):
            waiting_on(engine.start(child(word), id=id), "signal")
    fold(store)


def test_an_instance_in_memory_that_meets_it_is_blocked_alone(open_engine, store):
    alone(store)
    handle = (engine := open_engine(*CODE)).get("kid")
    handle.send("unread")
    spoil(store)
    with pytest.raises(StoreDamaged, match="'kid' is blocked"):
        handle.send("go")
    assert handle.info().status == "blocked"
    engine.start(sender()).result(10)


def test_commands_about_all_instances_go_past_it(store, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    alone(store)
    spoil(store)
    with contextlib.closing(Shell(store.parent)) as cli:
        at = "--store", str(store)
        assert "cannot be read" in cli("result", "kid", *at, code=7).stderr
        cli.write("app.py", f"from {__name__} import child")
        report = cli("check", "app", *at, code=7).stdout
        assert "'kid' would block: its history" in report and "checked: 3. Would block: 1" in report
        assert "Asked 2 instances" in cli("cancel", "--all", "--yes", *at, code=6).stderr


@pytest.mark.parametrize("policy", ["cancel", "abandon"])
def test_a_redriven_parent_hears_that_its_child_is_lost(open_engine, store, policy, monkeypatch):
    with Engine(store, CODE) as engine:
        waiting_on(handle := engine.start(parent(policy), id="p"), "signal")
        engine.get("kid").send("note", WORD)
        handle.send("go")
        with pytest.raises(WorkflowFailed):
            handle.result(10)
        until(lambda: policy == "abandon" or engine.get("kid").info().status == "cancelled")
    fold(store)
    spoil(store)
    monkeypatch.setitem(world, "is_broken", False)
    (engine := open_engine(*CODE)).get("p").redrive()
    engine.get("kid").terminate()
    with pytest.raises(WorkflowFailed, match=r"'kid' (was terminated|cannot be taken up)"):
        engine.get("p").result(10)


def test_one_that_a_listing_finds_damaged_is_counted_as_blocked_from_then_on(open_engine, store):
    alone(store)
    spoil(store)
    engine = open_engine(*CODE)
    assert [info.id for info in engine.instances() if info.status == "blocked"] == ["kid"]
    assert [info.id for info in engine.instances("blocked")] == ["kid"]
    with pytest.raises(Refused, match="is blocked; terminate it first"):
        engine.get("kid").purge()


def test_a_store_is_sound_again_once_the_damaged_instance_is_purged(store):
    alone(store)
    spoil(store)
    assert maintenance.verify(store)
    with Engine(store, CODE) as engine:
        engine.get("kid").terminate()
        engine.get("kid").purge()
    assert maintenance.verify(store) == []
