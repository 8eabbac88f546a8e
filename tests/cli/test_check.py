import re
import textwrap

import pytest

from durable_actors import Client, workflow
from tests.waiting import until

OLD = """
from dataclasses import dataclass
import time
from durable_actors import Retry, activity, workflow

@dataclass
class Order:
    number: int

@activity
def reserve(order: Order, items: set[str], prices: dict[str, int]) -> None:
    print("reserve", file=open("ran", "a"))

@activity
def charge(cents: int) -> None:
    print("charge", file=open("ran", "a"))

@workflow
async def NAME(ctx, order: Order):
    await reserve(order, {"a", "b", "c"}, {"a": 1, "b": 2})
    await charge(100)
    await ctx.receive("shipped", timeout=3600)
"""
RESERVE = '    await reserve(order, {"a", "b", "c"}, {"a": 1, "b": 2})\n'
CHARGE = "    await charge(100)\n"

HARMLESS = {
    "comment": (CHARGE, f"    # why\n{CHARGE}"),
    "moved": (CHARGE, "    async def pay():\n        await charge(100)\n    await pay()\n"),
    "options": ("charge(100)", "ctx.call(charge(100), retry=Retry(), timeout=5)"),
    "duration": ("3600", "60"),
    "parameter": ("cents: int", "cents: int, currency: str = 'EUR'"),
    "own_parameter": ("ctx, order: Order", "ctx, order: Order, gift: bool = False"),
    "field": ("number: int", "number: int\n    note: str = ''"),
    "keyword": ("charge(100)", "charge(cents=100)"),
    "set_order": ('{"a", "b", "c"}, {"a": 1, "b": 2}', '{"c", "b", "a"}, {"b": 2, "a": 1}'),
}
#: Each change, and what the line that is blamed holds.
HARMFUL = {
    "reordered": (RESERVE + CHARGE, CHARGE + RESERVE, "charge(100)"),
    "added": (CHARGE, f"{CHARGE}    await charge(5)\n", "charge(5)"),
    "removed": (CHARGE, "", "ctx.receive"),
    "reargued": ("charge(100)", "charge(101)", "charge(101)"),
    "raises": (CHARGE, "    raise KeyError('x')\n", "raise KeyError"),
    "sleeps": (CHARGE, "    time.sleep(600)\n", "time.sleep"),
    "spins": (CHARGE, "    while True: pass\n", "while True"),
}


def write_app(cli, name, changes, extra=""):
    """One module for each change, so that one command tries them all."""
    for case, (old, new, *_) in changes.items():
        assert old in OLD
        cli.write(f"{name}_{case}.py", OLD.replace(old, new).replace("NAME", case))
    lines = [f"from {name}_{case} import {case}" for case in changes]
    cli.write(f"{name}.py", "\n".join([*lines, textwrap.dedent(extra)]))


@pytest.fixture
def old_engine(cli, store):
    """Serves one waiting instance for each of the cases given."""

    def serve(cases):
        shared, flow = OLD.split("@workflow")
        flows = (f"@workflow{flow}".replace("NAME", case) for case in cases)
        cli.write("old.py", "\n".join([shared, *flows]))
        process, _ = cli.serve("old")
        with Client(store) as client:
            for case in cases:
                client.start(workflow.named(case)({"number": 1}), case)
            until(lambda: all(i.calls_done == 2 for i in client.instances()))
        return process

    return serve


def test_harmless_changes_pass_beside_the_old_engine_and_nothing_is_touched(cli, store, old_engine):
    old_engine(HARMLESS)
    write_app(cli, "new", HARMLESS, "print('importing')")
    files = (store / "data.mdb", cli.folder / "ran")
    before = [file.read_bytes() for file in files]
    assert cli.json("check", "new") == {"checked": len(HARMLESS), "blocked": []}
    assert [file.read_bytes() for file in files] == before


def test_each_harmful_change_is_named_with_its_line(cli, old_engine):
    old_engine({**HARMFUL, "comment": None, "gone": None}).kill()
    changes = {**HARMFUL, "comment": HARMLESS["comment"]}
    write_app(cli, "new", changes, "settings = {'step_limit': 1}")
    report = cli.json("check", "new", code=7)
    reasons = {each["id"]: each["reason"] for each in report["blocked"]}
    assert (report["checked"], set(reasons)) == (len(HARMFUL) + 2, {*HARMFUL, "gone"})
    assert "not registered" in reasons["gone"]
    for case, (*_, blamed) in HARMFUL.items():
        number = int(re.search(rf"new_{case}\.py:(\d+)", reasons[case])[1])
        assert blamed in (cli.folder / f"new_{case}.py").read_text().split("\n")[number - 1]


def test_held_inputs_and_delayed_starts_are_checked_and_closed_instances_are_not(cli, open_engine):
    @workflow
    async def job(ctx, number):
        await ctx.receive("go")

    engine = open_engine(job)
    engine.start(job("text"), "closed").terminate()
    engine.start(job("text"), "delayed", delay=3600)
    paused = engine.start(job(1), "paused")
    paused.pause()
    paused.send("go")
    source = """
        import asyncio
        from durable_actors import workflow

        @workflow
        async def job(ctx, number: int):
            await ctx.receive("go")
            await asyncio.sleep(1)
    """
    cli.write("new.py", source)
    first, second, total = cli("check", "new.py", code=7).stdout.splitlines()
    assert first.startswith("Instance 'paused' would block: asyncio was used at new.py:8")
    assert second.startswith("Instance 'delayed' would block: the stored arguments no longer fit")
    assert total == "Open instances checked: 2. Would block: 2."


def test_a_schedule_whose_call_no_longer_fits_is_named(cli, open_engine):
    @workflow
    async def job(ctx, number): ...

    @workflow
    async def gone(ctx): ...

    engine = open_engine(job, gone)
    for name, call in {"fits": job(1), "unfit": job("text"), "orphan": gone()}.items():
        engine.schedules.create(name, call, every=3600)
    source = """
        from durable_actors import workflow

        @workflow
        async def job(ctx, number: int): ...
    """
    cli.write("new.py", source)
    blocked = cli.json("check", "new.py", code=7)["blocked"]
    reasons = {each["id"]: each["reason"] for each in blocked if each["status"] == "schedule"}
    assert reasons.keys() == {"unfit", "orphan"}
    assert "argument number: found str" in reasons["unfit"]
    assert "not registered" in reasons["orphan"]


def test_a_missing_store_does_not_pass_and_is_not_created(cli, store):
    assert "does not exist" in cli("check", "app", code=4).stderr
    assert not store.exists()


RECORDING = """
from durable_actors import workflow
@workflow
async def flow(ctx):
    await ctx.receive("go")
    ctx.log.error("going")
    await ctx.record(lambda: open("ran", "w").close())
"""


def test_it_runs_no_recorded_function_for_an_input_that_is_held(cli, store):
    cli.write("app.py", RECORDING)
    process, _ = cli.serve("app")
    with Client(store) as client:
        client.start(workflow.named("flow")(), signal=("go", None), paused=True)
    process.kill()
    assert cli.json("check", "app") == {"checked": 1, "blocked": []}
    assert not (cli.folder / "ran").exists()
