"""The code of the stores in `format-1-wedges.tar.xz`, which the format 1 release wrote.

It was run there as `python wedge_flows.py ARCHIVE`. Each store was filled with signals, and then
its first runs drained them until no room was left.
"""

import contextlib
import itertools
import json
import logging
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path
from random import Random
from typing import NamedTuple

from durable_actors import Codec, Context, Engine, StoreFull, activity, workflow

MAX_SIZE = 2 * 2**20
#: No compression within a store finds the repeats in this, but that of the archive does.
NOISE = Random(1).randbytes(150_000)
uploaded, gate = [], threading.Event()
gate.set()


class Backwards(Codec):
    name = "backwards"

    def encode(self, data):
        return data[::-1]

    decode = encode


class Shape(NamedTuple):
    signal_bytes: int
    per_run: int
    instances: int = 1
    codec: Codec | None = None


SHAPES = {
    "small": Shape(1_500, 300),
    "medium": Shape(10_000, 50),
    "large": Shape(60_000, 50),
    "encoded": Shape(60_000, 50, codec=Backwards()),
    "many": Shape(10_000, 50, instances=12),
}


def batch(number, size):
    start = number * size % len(NOISE)
    return number.to_bytes(4) + (NOISE + NOISE)[start : start + size]


def numbers(batches):
    return [int.from_bytes(each[:4]) for each in batches]


@activity
def upload(data: bytes) -> None:
    gate.wait()
    uploaded.append(data)


@workflow
async def drain(ctx: Context, per_run: int) -> None:
    for _ in range(per_run):
        await upload(await ctx.receive("batch"))
    ctx.continue_as_new(drain(per_run))


CODE = [upload, drain]


def write(store, shape):
    """Returns how many signals were accepted."""
    uploaded.clear()
    gate.clear()
    with Engine(store, CODE, max_size=MAX_SIZE, codec=shape.codec) as engine:
        call = drain(shape.per_run)
        handles = [engine.start(call, id=str(n)) for n in range(shape.instances)]
        with contextlib.suppress(StoreFull):
            for number in itertools.count():
                handles[number % len(handles)].send("batch", batch(number, shape.signal_bytes))
        gate.set()
        time.sleep(3)
        assert engine.status().is_full
        assert 0 < len(uploaded) < number
    return number


if __name__ == "__main__":
    logging.disable(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder, tarfile.open(sys.argv[1], "w:xz") as archive:
        for name, shape in SHAPES.items():
            accepted = write(store := Path(folder, name), shape)
            (store / "progress").write_text(json.dumps([accepted, numbers(uploaded)]))
            for file in ("format", "data.mdb", "progress"):
                info = tarfile.TarInfo(f"{name}/{file}")
                info.size = (store / file).stat().st_size
                with (store / file).open("rb") as data:
                    archive.addfile(info, data)
