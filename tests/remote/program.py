"""An engine or a worker as a process: `python -m tests.remote.program ROLE PLACE SETTINGS`.

Each start of an activity is noted in the file "starts", in the folder that the test names.
"""

import asyncio
import ctypes
import json
import os
import sys
import time
from pathlib import Path

from durable_actors import Engine, Worker, activity, current_activity, workflow


def note_start(folder, label):
    with open(Path(folder, "starts"), "a") as file:
        file.write(f"{label} {os.getpid()} {current_activity().attempt}\n")


@activity
def square(folder: str, number: int) -> int:
    note_start(folder, "square")
    time.sleep(0.01)
    return number * number


@activity
async def held(folder: str) -> int:
    note_start(folder, "held")
    while not os.path.exists(Path(folder, "go")):
        await asyncio.sleep(0.01)
    return os.getpid()


@activity
def busy(folder: str, how: str, seconds: int) -> None:
    note_start(folder, "busy")
    end = time.monotonic() + seconds
    if how == "gil":
        ctypes.PyDLL(None).sleep(seconds)
    while time.monotonic() < end:
        pass


@workflow
async def squares(ctx, folder: str) -> list[int]:
    """Goes on until it is told to stop, so that every fault strikes work in progress."""
    results: list[int] = []

    async def work():
        while not stop.done():
            batch = range(len(results), len(results) + 4)
            results.extend(await ctx.gather(*(square(folder, number) for number in batch)))

    stop = ctx.receive("stop")
    await ctx.gather(stop, work())
    return results


@workflow
async def hold(ctx, folder: str) -> int:
    return await held(folder)


@workflow
async def spin(ctx, folder: str, how: str, seconds: int) -> None:
    await busy(folder, how, seconds)


def main(role, place, settings):
    if role == "engine":
        node = Engine(place, [squares, hold, spin], threads=0, **json.loads(settings))
    else:
        node = Worker(place, [square, held, busy], threads=4, **json.loads(settings))
    with node:
        sys.stdin.read()  # ends with the test's process, however that ends


if __name__ == "__main__":
    main(*sys.argv[1:])
