"""Uploads readings in batches, for ever, over an uplink that may be down for days.

The store stays bounded, online or not: the backlog drops its oldest readings once it is full,
and a new run with an empty history takes over after every so many readings.

`python examples/telemetry.py` uploads a few made-up readings to the terminal.
"""

import queue
import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from durable_actors import Context, Engine, Retry, Signal, TimedOut, activity, workflow

BATCH = 20
LINGER = 2.0


class Reading(NamedTuple):
    sensor: str
    time: float
    value: float


# Send it without a `key`: an instance remembers its keys for as long as it lives.
reading = Signal("reading", Reading)


class Uplink:
    def __init__(self, send: Callable[[list[Reading]], object]) -> None:
        self._send = send

    @activity(retry=Retry(attempts=None, max_delay=300), timeout=60)
    def upload(self, batch: list[Reading]) -> None:
        """A batch may arrive twice, so the server should keep one reading per sensor and time.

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
) -> None:
    backlog, received = deque(carried), 0

    def keep(new: Reading) -> None:
        nonlocal received, dropped
        received += 1
        backlog.append(new)
        while len(backlog) > max_backlog:
            backlog.popleft()
            dropped += 1

    async def upload_one_batch() -> None:
        nonlocal uploaded
        await ctx.wait_until(lambda: backlog)
        with suppress(TimedOut):
            await ctx.wait_until(lambda: len(backlog) >= BATCH, timeout=LINGER)
        batch = [backlog.popleft() for _ in range(min(BATCH, len(backlog)))]
        upload = ctx.call(Uplink.upload(batch), on_parent_close="cancel")
        # Readings keep coming while the uplink is down, so the run must be able to end meanwhile.
        # That repeats the upload, so it is put off for longer than a healthy one takes.
        await ctx.wait_until(lambda: upload.done() or received >= 2 * readings_per_run)
        if upload.done():
            await upload
            uploaded += len(batch)
        else:
            backlog.extendleft(reversed(batch))

    ctx.on_signal(reading, keep)
    while received < readings_per_run:
        await upload_one_batch()
        ctx.set_progress({"uploaded": uploaded, "dropped": dropped})
    ctx.continue_as_new(telemetry(max_backlog, readings_per_run, tuple(backlog), uploaded, dropped))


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
