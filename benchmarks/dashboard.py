"""How long the dashboard's pages take on a large store: `python -m benchmarks.dashboard`."""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from durable_actors import Actor, Context, Engine, Table, activity, method, workflow

PAGES = {
    "A page of the list": "",
    "A filter that finds none": "?id=i&status=failed",
    "A closed instance": "instance?id=closed",
    "An open instance": "instance?id=open",
    "A page of actors": "actors?id=s5",
    "No actor for a filter": "actors?only=blocked",
    "An actor with many rows": "actor?class=Sensor&id=large&key=500000",
}
_BATCH = 5_000


@activity
async def step(number: int) -> int:
    return number


@workflow
async def long(ctx: Context, calls: int) -> None:
    await ctx.gather(*(step(number) for number in range(calls)), limit=100)
    await ctx.receive("go")


@workflow
def tiny(ctx: Context) -> int:
    return 1


class Sensor(Actor):
    last: int = 0
    readings: Table[int, int]

    @method
    def read(self, ctx: Context, value: int) -> None:
        self.last = value

    @method
    def keep(self, ctx: Context, first: int, stop: int) -> None:
        self.readings.update((key, key) for key in range(first, stop))


def fill_actors(engine: Engine, count: int) -> None:
    for first in range(0, count, _BATCH):
        stop = min(first + _BATCH, count)
        engine.tell_many([Sensor.at(f"s{number}").read(1) for number in range(first, stop)])
        engine.ask(Sensor.at("large").keep(first, stop))


def fill(engine: Engine, instances: int, events: int) -> None:
    calls = events // 2
    waiting, closed = (engine.start(long(calls), id=name) for name in ("open", "closed"))
    closed.send("go")
    closed.result()
    while waiting.info().calls_done < calls:
        time.sleep(0.2)
    for first in range(0, instances, _BATCH):
        numbers = range(first, min(first + _BATCH, instances))
        engine.start_many({f"i{number}": tiny() for number in numbers})[-1].result()


def report(browser: httpx.Client, address: str, heading: str) -> None:
    print(heading)
    for name, page in PAGES.items():
        url = address.partition("?")[0] + page
        times = [browser.get(url).raise_for_status().elapsed.total_seconds() for _ in range(5)]
        print(f"  {name:<26}{statistics.median(times) * 1000:5.0f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--instances", type=int, default=350_000)
    parser.add_argument("--events", type=int, default=100_000, help="in each long history")
    parser.add_argument("--actors", type=int, default=1_000_000, help="and rows of one more")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Engine(store := Path(folder, "state"), [step, long, tiny, Sensor], step_limit=60) as engine,
        httpx.Client(follow_redirects=True, trust_env=False, timeout=60) as browser,
    ):
        fill(engine, options.instances, options.events)
        fill_actors(engine, options.actors)
        command = [sys.executable, "-m", "durable_actors", "ui", f"--store={store}", "--port=0"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as ui:
            try:
                assert ui.stdout is not None
                address = ui.stdout.readline().strip()
                browser.get(address)
                report(browser, address, "With an engine")
                engine.close()
                report(browser, address, "With none")
            finally:
                ui.terminate()


if __name__ == "__main__":
    main()
