"""Writes the golden stores of this release's format: `python -m tests.golden.write`.

It is run once for each format. Its output is what later releases must open, so it is never redone.
"""

import contextlib
import logging
import tarfile
import tempfile
import time
from pathlib import Path
from unittest import mock

from durable_actors import Engine, maintenance
from durable_actors.model.errors import Blocked
from durable_actors.model.failures.failure import WorkflowFailed
from durable_actors.runtime.clock import SystemClock
from durable_actors.store.folder import FORMAT
from tests.golden import actor_flows, flows
from tests.waiting import until, waiting_on

#: 2025-01-01T00:00:00Z, which the clock says when the store is begun.
WRITTEN_AT = 1_735_689_600


def clock_at(wall):
    """Engines that open inside this context have a wall clock that starts at `wall`."""
    clock, offset = SystemClock(), wall - time.time()
    clock.wall = lambda: time.time() + offset
    return mock.patch("durable_actors.hosts.engine.SystemClock", lambda: clock)


def write_folded_part(engine):
    calls = {
        "activity": flows.fetching(flows.Order("bolt", 2)),
        "retry": flows.downloading(),
        "sleep": flows.sleeping(False),
        "update": flows.counting(),
        "condition": flows.counting(),
        "paused": flows.waiting(),
        "blocked": flows.drifting(),
        "cleanup": flows.tidying(),
        "redriven": flows.billing(),
        "failed": flows.billing(),
        "unpatched": flows.unpatched(),
        "rerun": flows.rerunning(),
        "completed": flows.echo(flows.VALUES),
        "cancelled": flows.waiting(),
        "terminated": flows.waiting(),
    }
    engine.start_many(calls)
    engine.start(flows.listening(), id="signal", tags={"site": "oslo"}, memo={"by": "Ada"})
    engine.schedules.create("weekly", flows.echo("tick"), every=7 * flows.DAY)
    waiting_on(engine.get("activity"), "activity", "Remote.fetch")
    waiting_on(engine.get("signal"), "signal", "go")
    waiting_on(engine.get("blocked"), "signal", "go")
    until(lambda: len(engine.get("rerun").runs()) == 2)
    until(lambda: waiting_on(engine.get("retry"), "activity").attempt == 2)
    for name in ("redriven", "failed"):
        with contextlib.suppress(WorkflowFailed):
            engine.get(name).result()
    engine.get("update").update("add", 3, False, key="answered")
    engine.get("cancelled").cancel()


def write_journal_part(engine):
    calls = {
        "sleep_until": flows.sleeping(True),
        "parent": flows.parent(),
        "race": flows.relaying(),
        "undos": flows.booking(),
        "continued": flows.continuing(5),
        "patched": flows.patching(),
    }
    engine.start_many(calls)
    engine.start(flows.echo("late"), id="delayed", delay=flows.DAY)
    waiting_on(engine.get("race"), "timer")
    engine.get("signal").send("early", "keyed", key="once")
    engine.get("paused").pause()
    engine.get("paused").send("go", "held")
    engine.get("blocked").send("go", "held")
    engine.get("cleanup").cancel()
    engine.get("redriven").redrive()
    engine.get("terminated").terminate("not needed")
    with contextlib.suppress(TimeoutError):
        engine.get("update").update("add", 7, True, key="under way", timeout=0.1)
    with contextlib.suppress(Blocked):
        engine.get("blocked").result()
    waiting_on(engine.get("undos"), "activity", "Remote.fetch")
    for name in ("continued", "patched", "redriven", "child"):
        waiting_on(engine.get(name), "signal", "go")


def write(store):
    with clock_at(WRITTEN_AT):
        code = [*flows.WORKFLOWS, flows.unpatched, flows.drifting, flows.Outside(is_up=False)]
        with Engine(store, code) as engine:
            write_folded_part(engine)
        maintenance.compact(store)
        code = [*flows.WORKFLOWS, flows.patching, flows.drifted, flows.Outside(is_up=True)]
        with Engine(store, code) as engine:
            write_journal_part(engine)


def write_actors(store):
    """With a backlog and a value in pieces, which format 1 did not have either."""
    ann, bob, cat, dan, eve = map(actor_flows.Account.at, ("ann", "bob", "cat", "dan", "eve"))
    code = [*actor_flows.CODE, flows.Outside(is_up=False)]
    with clock_at(WRITTEN_AT), Engine(store, code, max_size=actor_flows.MAX_SIZE) as engine:
        engine.ask(ann.deposit(100), key="once")
        engine.tell_many([ann.order(flows.Order("bolt", 2)), ann.pay(30), ann.deposit(5)])
        engine.tell_many([bob.deposit(-1), cat.deposit(7), eve.deposit(3), eve.bill()])
        engine.tell(bob.deposit(10), delay=flows.DAY)
        waiting_on(engine.start(actor_flows.sweep("cat", "dan"), id="holder"), "signal")
        waiting_on(engine.start(actor_flows.sweep("dan", "cat"), id="waiter"), "lock")
        engine.tell(dan.deposit(2))
        with contextlib.suppress(TimeoutError):
            engine.atomic(ann.deposit(-10), dan.deposit(10), key="move", timeout=0.1)
        waiting_on(engine.get(engine.actor(ann).info().instance_id), "signal")
        until(lambda: engine.status().actors["Account"].failed_messages == 2)
        tally = engine.start(actor_flows.tally(0), id="tally")
        tally.send_many("part", [*[b"x"] * 50, actor_flows.LARGE, b""])
        tally.send("go")
        until(lambda: len(tally.runs()) == 2)


def unpack(path, store):
    store.mkdir(mode=0o700)
    with tarfile.open(path) as archive:
        for member in archive:
            (store / member.name).write_bytes(archive.extractfile(member).read())


def anonymous(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


def main():
    logging.disable()
    # Stored tracebacks name files as they were compiled, and must not say where this tree is.
    for module in (flows, actor_flows):
        source = Path(module.__file__)
        exec(compile(source.read_text(), source.name, "exec"), vars(module))
    for suffix, fill in (("", write), ("-actors", write_actors)):
        target = Path(__file__).with_name(f"format-{FORMAT}{suffix}.tar.xz")
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder, "state"))
            with tarfile.open(target, "x:xz") as archive:
                for name in ("format", "data.mdb"):
                    archive.add(Path(folder, "state", name), name, filter=anonymous)


if __name__ == "__main__":
    main()
