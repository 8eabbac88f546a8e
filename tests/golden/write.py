"""Writes the golden store of this release's format: `python -m tests.golden.write`.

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
from tests.golden import flows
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


def anonymous(member):
    member.mtime, member.uid, member.gid, member.uname, member.gname = 0, 0, 0, "", ""
    return member


def main():
    logging.disable()
    # Stored tracebacks name files as they were compiled, and must not say where this tree is.
    exec(compile(Path(flows.__file__).read_text(), "flows.py", "exec"), vars(flows))
    target = Path(__file__).with_name(f"format-{FORMAT}.tar.xz")
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "state"))
        with tarfile.open(target, "x:xz") as archive:
            for name in ("format", "data.mdb"):
                archive.add(Path(folder, "state", name), name, filter=anonymous)


if __name__ == "__main__":
    main()
