"""A program that hosts one activity in some way, until it is stopped: `stopping.py HOST NAME`.

The activity makes the file `begun`, and then waits for the stop to break it.
"""

import asyncio
import atexit
import contextlib
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from durable_actors import (
    AsyncEngine,
    AsyncWorker,
    BadValue,
    Engine,
    NonRetryable,
    Retry,
    Worker,
    activity,
    workflow,
)

BEGUN = Path("begun")
# It heeds Ctrl-C even where its parent ignores that, as ffmpeg does.
PROGRAM = [
    sys.executable,
    "-Sc",
    "import os, signal; signal.signal(2, signal.SIG_DFL); open('begun', 'w'); signal.pause()",
]
torn_down, has_raised = threading.Event(), threading.Event()
loops = []


@activity
def program() -> None:
    if subprocess.run(PROGRAM).returncode:
        raise RuntimeError("the program has failed")


@activity
async def async_program() -> None:
    process = await asyncio.create_subprocess_exec(*PROGRAM)
    raise RuntimeError(await process.wait())


@activity(retry=Retry(attempts=1, never=(LookupError,)))
def final(kind: str) -> None:
    subprocess.run(PROGRAM)
    errors = {"NonRetryable": NonRetryable, "BadValue": BadValue, "KeyError": KeyError}
    raise errors.get(kind, OSError)("no")


@activity
def connection() -> None:
    loops[0].call_soon_threadsafe(BEGUN.touch) if loops else BEGUN.touch()
    torn_down.wait()
    raise ConnectionError("the pool is closed")


@activity
def pool() -> None:
    try:
        with ThreadPoolExecutor(1) as threads:
            while True:
                threads.submit(BEGUN.touch).result()
    finally:
        has_raised.set()


@activity
async def rude() -> None:
    BEGUN.touch()
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        raise OSError("the transfer was cut off") from None


@activity
def on_the_loop() -> None:
    async def wait():
        BEGUN.touch()
        await asyncio.Event().wait()

    asyncio.run_coroutine_threadsafe(wait(), loops[0]).result()


@workflow
async def flow(ctx, name: str):
    name, *arguments = name.split(":")
    return await activity.named(name)(*arguments)


code = [flow, program, async_program, final, connection, pool, rude, on_the_loop]


def begun():
    while not BEGUN.exists():
        time.sleep(0.005)


def engine(name):
    with Engine("state", code) as running:
        running.start(flow(name), "it")
        running.run()


def worker(name):
    with Engine("state", [flow], threads=0) as running, Worker("state", code):
        running.start(flow(name), "it")
        running.run()


def later_handler(name):
    with Engine("state", code) as running:
        signal.signal(signal.SIGTERM, lambda *_: torn_down.set())
        running.start(flow(name), "it")
        while not torn_down.is_set():
            time.sleep(0.005)


def other_thread(name):
    with ThreadPoolExecutor(1) as thread, thread.submit(Engine, "state", code).result() as running:
        running.start(flow(name), "it")
        running.run()


async def async_engine(name):
    async with AsyncEngine("state", code) as running:
        await running.start(flow(name), "it")
        await running.run()


async def async_worker(name):
    async with AsyncEngine("state", [flow], threads=0) as running, AsyncWorker("state", code):
        await running.start(flow(name), "it")
        await running.run()


def handle_on_the_loop():
    stopped = asyncio.Event()
    loops.append(asyncio.get_running_loop())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
    return stopped


async def loop_handler(name):
    stopped = handle_on_the_loop()
    async with AsyncEngine("state", code) as running:
        await running.start(flow(name), "it")
        await stopped.wait()
        torn_down.set()


async def later_loop_handler(name):
    async with AsyncEngine("state", code) as running:
        stopped = handle_on_the_loop()
        await running.start(flow(name), "it")
        await stopped.wait()
        torn_down.set()


def later_loop(name):
    async def main():
        stopped = handle_on_the_loop()
        running.start(flow(name), "it")
        await stopped.wait()

    with Engine("state", code) as running:
        asyncio.run(main())


def exit_handler(name):
    running = Engine("state", code)
    running.start(flow(name), "it")
    begun()
    atexit.register(running.close)
    atexit.register(torn_down.set)


def surviving_thread(name):
    running = Engine("state", code)
    running.start(flow(name), "it")
    begun()
    threading.Thread(target=lambda: (has_raised.wait(), running.close())).start()


async def loop_ends(name):
    loops.extend([asyncio.get_running_loop(), asyncio.create_task(async_engine(name))])
    await asyncio.to_thread(begun)


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        if (coroutine := globals()[sys.argv[1]](sys.argv[2])) is not None:
            asyncio.run(coroutine)
