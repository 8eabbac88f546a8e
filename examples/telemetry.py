"""Uploads readings in batches, for ever, over an uplink that may be down for days.

The store stays bounded, online or not: the backlog drops its oldest readings once it is full,
and a new run with an empty history takes over after every so many readings. Each run gets the
whole backlog, so the default of 10,000 readings needs a `max_size` of 8 MiB.

A call cannot move to a new run: it would be made again there, under another idempotency key. So
the uploads belong to a second instance, which starts a new run only between two batches. A cancel
ends both instances. `terminate` runs no cleanup, so it leaves the uploader waiting.

`python examples/telemetry.py` uploads a few made-up readings to the terminal.
"""

import queue
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from durable_actors import (
    Cancelled,
    Context,
    Engine,
    InstanceClosed,
    NotFound,
    Retry,
    Signal,
    TimedOut,
    activity,
    workflow,
)

BATCH = 20
LINGER = 2.0


class Reading(NamedTuple):
    sensor: str
    time: float
    value: float


# Send it without a `key`: unless Retention(keys=) is set, keys are kept for ever.
reading = Signal("reading", Reading)
# Between `telemetry` and its uploader. An empty batch dismisses the uploader.
next_batch = Signal("next_batch", list[Reading])
delivered = Signal("delivered", str)


@workflow
async def uploader(ctx: Context, collector: str, batch: list[Reading]) -> None:
    """Each run uploads one batch, however long that takes, so that a batch has one key."""
    await Uplink.upload(batch)
    try:
        await ctx.send(collector, delivered, ctx.instance_id)
    except (InstanceClosed, NotFound):
        return
    if batch := await ctx.receive(next_batch):
        ctx.continue_as_new(uploader(collector, batch))


class Uplink:
    # Here so that registering the object registers it.
    _uploader = uploader

    def __init__(self, send: Callable[[list[Reading]], object]) -> None:
        self._send = send

    @activity(retry=Retry(attempts=None, max_delay=300), timeout=60)
    def upload(self, batch: list[Reading]) -> None:
        """Every attempt for a batch has the same `current_activity().key`, to tell repeats by.

        Retries add nothing to the history. `engine.retry_now()` ends their wait.
        """
        self._send(batch)


@workflow
async def telemetry(
    ctx: Context,
    max_backlog: int = 10_000,
    readings_per_run: int = 500,
    carried: tuple[Reading, ...] = (),
    uploaded: int = 0,
    dropped: int = 0,
    uploader_id: str = "",
    in_flight: int = 0,
) -> None:
    backlog, received = deque(carried), 0

    def keep(new: Reading) -> None:
        nonlocal received, dropped
        received += 1
        backlog.append(new)
        while len(backlog) > max_backlog:
            backlog.popleft()
            dropped += 1

    def count(sender: str) -> None:
        nonlocal uploaded, in_flight
        if sender == uploader_id:  # and not that of an earlier instance with our id
            uploaded, in_flight = uploaded + in_flight, 0
            ctx.set_progress({"uploaded": uploaded, "dropped": dropped})

    def can_upload() -> bool:
        return bool(backlog) and not in_flight

    async def hand_over_a_batch() -> None:
        nonlocal uploader_id, in_flight
        with suppress(TimedOut):
            await ctx.wait_until(lambda: len(backlog) >= BATCH, timeout=LINGER)
        batch = [backlog.popleft() for _ in range(min(BATCH, len(backlog)))]
        in_flight = len(batch)
        if uploader_id:
            await ctx.send(uploader_id, next_batch, batch)
        else:
            uploader_id = f"uploader-{ctx.uuid()}"
            ctx.call(uploader(ctx.instance_id, batch), id=uploader_id, on_parent_close="abandon")

    ctx.on_signal(reading, keep)
    ctx.on_signal(delivered, count)
    ctx.set_progress({"uploaded": uploaded, "dropped": dropped})
    try:
        while received < readings_per_run:
            await ctx.wait_until(lambda: can_upload() or received >= readings_per_run)
            if can_upload():
                await hand_over_a_batch()
    except Cancelled:
        if uploader_id:
            with suppress(InstanceClosed, NotFound):
                await ctx.send(uploader_id, next_batch, [])
        raise
    state = tuple(backlog), uploaded, dropped, uploader_id, in_flight
    ctx.continue_as_new(telemetry(max_backlog, readings_per_run, *state))


def main() -> None:
    batches: queue.Queue[list[Reading]] = queue.Queue()
    code = [telemetry, Uplink(batches.put)]
    with tempfile.TemporaryDirectory() as store, Engine(store, code) as engine:
        handle = engine.start(telemetry(), id="telemetry")
        for number in range(2 * BATCH + 5):
            handle.send(reading, Reading("boiler", time.time(), 60 + number / 10))
        for _ in range(3):
            print(f"Uploaded {len(batches.get())} readings.")


if __name__ == "__main__":
    main()
