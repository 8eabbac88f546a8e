"""The code of the stores in `format-1-backlogs.tar.xz`, which the format 1 release wrote.

It was run there as `python backlog_flows.py ARCHIVE`.
"""

import contextlib
import logging
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from durable_actors import Context, Engine, Retry, StoreFull, activity, workflow

MAX_SIZE = 8 * 2**20
uplink = {"is_up": False}
uploaded = []


def batch(number):
    return number.to_bytes(4) + bytes([number % 251]) * 10_000


@activity(retry=Retry(attempts=None, first_delay=3600))
def upload(data: bytes) -> None:
    if not uplink["is_up"]:
        raise ConnectionError
    uploaded.append(data)


@workflow
async def outbox(ctx: Context) -> None:
    for _ in range(20):
        await upload(await ctx.receive("batch"))
    ctx.continue_as_new(outbox())


@workflow
async def meter(ctx: Context, total: int) -> int:
    ctx.publish("totals", total)
    for _ in range(1_000):
        if not (step := await ctx.receive("add")):
            return total
        total += step
    ctx.continue_as_new(meter(total))


CODE = [upload, outbox, meter]


def write_full(store):
    """One run with a backlog that has filled the store."""
    with Engine(store, CODE, max_size=MAX_SIZE) as engine, contextlib.suppress(StoreFull):
        handle = engine.start(outbox(), id="outbox")
        for number in range(10_000):
            handle.send("batch", batch(number))


def write_wedged(store):
    """The copies of a backlog have filled the store while it was being drained."""
    with Engine(store, CODE, max_size=MAX_SIZE) as engine:
        handle = engine.start(outbox(), id="outbox", paused=True)
        for number in range(200):
            handle.send("batch", batch(number))
        uplink["is_up"] = True
        handle.resume()
        time.sleep(3)
        assert len(uploaded) < 200


def write_small(store):
    """Many small signals, the first of them with keys."""
    with Engine(store, CODE, max_size=MAX_SIZE) as engine:
        handle = engine.start(meter(0), id="meter")
        handle.send("add", 1, key="first")
        handle.pause()
        for _ in range(4_999):
            handle.send("add", 1)


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:xz") as archive:
        for write in (write_full, write_wedged, write_small):
            name = write.__name__.removeprefix("write_")
            write(store := Path(folder, name))
            for file in ("format", "data.mdb"):
                info = tarfile.TarInfo(f"{name}/{file}")
                info.size = (store / file).stat().st_size
                with (store / file).open("rb") as data:
                    archive.addfile(info, data)
