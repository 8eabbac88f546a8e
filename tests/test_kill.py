"""Kills real processes. Run as a module, this file is the program that is killed."""

import asyncio
import contextlib
import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from random import Random

import pytest

from durable_actors import Context, Engine, Retry, activity, current_activity, workflow
from durable_actors.hosts.reader import Reader
from durable_actors.runtime.instances import activities
from durable_actors.runtime.loop.loop import Loop
from durable_actors.store import fold
from durable_actors.store import store as store_module
from tests.audit import audited
from tests.waiting import until

KILLS = 50
SIGNALS = 3


def say(*words):
    os.write(1, (" ".join(map(str, words)) + "\n").encode())


@activity(retry=Retry(attempts=2, first_delay=0.001))
def square(tag: str, n: int) -> int:
    say("ran", tag)
    if n == 1 and current_activity().attempt == 1:
        raise OSError("once")
    return n * n


@activity
async def negate(tag: str, n: int) -> int:
    say("ran", tag)
    await asyncio.sleep(0.002)
    return -n


@workflow
async def part(ctx: Context, tag: str) -> int:
    await ctx.sleep(0.002)
    return await negate(tag, 7)


@workflow
async def order(ctx: Context) -> list[int]:
    me = ctx.instance_id
    results = await ctx.gather(*(square(f"{me}/{n}", n) for n in range(3)), part(f"{me}/part"))
    for n in range(SIGNALS):
        results.append(await negate(f"{me}/signal{n}", await ctx.receive("n")))
    return results


@activity
def poison() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


@activity
def resumable() -> tuple[int, str]:
    me = current_activity()
    if me.checkpoint is None:
        me.heartbeat("half")
        threading.Event().wait()
    return me.attempt, me.checkpoint


@workflow
async def one(ctx: Context, name: str):
    return await activity.named(name)()


CODE = [square, negate, part, order, poison, resumable, one]


def be_busy(engine, life):
    def feed(client):
        for count in itertools.count():
            handle = engine.start(order(), id=f"{life}-{client}-{count}")
            say("started", handle.id)
            for n in range(SIGNALS):
                handle.send("n", n, key=str(n))
                say("sent", handle.id, n)
            if count:
                engine.get(f"{life}-{client}-{count - 1}").result()

    threading.Thread(target=feed, args=["a"]).start()
    feed("b")


def main(store, role):
    Loop.act = audited(lambda text: say("mismatch", repr(text)))
    store_module.FOLD_RECORDS, fold._SLICE_WRITES, fold._CHUNK_BYTES = 6, 8, 300
    if role == "poison":
        activities.FREE_LOSSES = 1
    engine = Engine(store, CODE, cache_size=2)
    if role in ("poison", "resumable"):
        engine.start(one(role), id=role)
        say("finished", engine.start(part("bystander"), id="bystander", delay=0.1).result())
        threading.Event().wait()
    be_busy(engine, role)


@contextlib.contextmanager
def program(store, role):
    """Yields the process, and a function for the lines that it has written. Kills it after."""
    output = store.with_name("output")

    def lines():
        return [line.split() for line in output.read_text().split("\n")[:-1]]

    command, root = (
        [sys.executable, "-m", "tests.test_kill", store, role],
        Path(__file__).parents[1],
    )
    with output.open("w"), output.open("a") as file:
        process = subprocess.Popen(command, stdout=file, cwd=root)
    try:
        yield process, lines
    finally:
        process.kill()
        process.wait()


def recorded_tags(history):
    tags = {e.call: e.arguments[0][0] for e in history if e.kind == "activity_scheduled"}
    return {tags[event.call] for event in history if event.kind == "activity_completed"}


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_a_busy_engine_loses_and_repeats_nothing_when_killed_at_random(store, open_engine, capfd):
    random, recorded, started, finished = Random(2), set(), set(), set()
    for life in range(KILLS):
        with program(store, str(life)) as (process, lines):
            until(lines)
            time.sleep(random.uniform(0, 0.08))  # the moment of the kill, not a wait
            assert process.poll() is None
        said = lines()
        assert not [line for line in said if line[0] == "mismatch"]
        assert not recorded & {line[1] for line in said if line[0] == "ran"}, f"life {life}"
        started |= {line[1] for line in said if line[0] == "started"}
        with Reader(store) as reader:
            infos = {info.id: info for info in reader.instances()}
            assert started <= infos.keys(), f"life {life}"
            for id in infos.keys() - finished:
                history = list(reader.get(id).history())
                recorded |= recorded_tags(history)
                stored = {event.value for event in history if event.kind == "signal_received"}
                assert {int(line[2]) for line in said if line[:2] == ["sent", id]} <= stored
            finished = {id for id, info in infos.items() if not info.status.is_open}
    assert len(started) >= KILLS // 2 and recorded

    engine = open_engine(*CODE)
    for info in list(engine.instances(workflow=order)):
        handle = engine.get(info.id)
        for n in range(SIGNALS):
            handle.send("n", n, key=str(n))
        assert handle.result(200) == [0, 1, 4, -7, 0, -1, -2]
        assert not handle.info().unread_signals
    assert not recorded & set(capfd.readouterr().out.split())


def test_a_checkpoint_survives_a_kill_which_spends_no_attempt(store, open_engine):
    def is_stored():
        with Reader(store) as reader:
            return any(pending.checkpoint for pending in reader._tables.pending_activities(1))

    with program(store, "resumable") as (_, lines):
        until(lines)
        until(is_stored)
    assert open_engine(*CODE).get("resumable").result() == (1, "half")


def test_an_activity_that_kills_its_process_does_not_hold_the_others_up(store):
    for _ in range(10):
        with program(store, "poison") as (process, lines):
            until(lambda: process.poll() or ["finished", "-7"] in lines())
        if ["finished", "-7"] in lines():
            break
    assert ["finished", "-7"] in lines()
    with Reader(store) as reader:
        (wait,) = reader.get("poison").info().waiting_on
    assert wait.attempt == 1 and "lost" in wait.detail


if __name__ == "__main__":
    main(*sys.argv[1:])
