"""Runs the telemetry example under `max_size`, offline for part of every minute. Linux only.

`python -m benchmarks.soak` prints the highest reading of each minute. All should be flat.
"""

import argparse
import logging
import os
import tempfile
import time
from pathlib import Path

from benchmarks import measures
from durable_actors import Engine
from examples.telemetry import Reading, Uplink, reading, telemetry

#: The uplink is down for this share of each period, which is long enough to fill the backlog.
OFFLINE = 0.4
MAX_BACKLOG = 2_000


class Server:
    def __init__(self):
        self.is_online = True
        self.readings = 0

    def take(self, batch):
        if not self.is_online:
            raise ConnectionError("the uplink is down")
        self.readings += len(batch)


def sample(store):
    return {
        "resident MB": measures.resident_megabytes(),
        "anonymous MB": measures.anonymous_megabytes(),
        "threads": len(os.listdir("/proc/self/task")),
        "open files": len(os.listdir("/proc/self/fd")),
        "store MB": (store / "data.mdb").stat().st_size / 1e6,
    }


def one_period(engine, handle, server, store, rate, period):
    began, written, peaks = time.monotonic(), measures.bytes_passed_to_write(), {}
    for index in range(rate * period):
        time.sleep(max(0, began + index / rate - time.monotonic()))
        was_online, server.is_online = server.is_online, index >= rate * period * OFFLINE
        if server.is_online and not was_online:
            engine.retry_now()
        handle.send(reading, Reading("boiler", time.time(), index / 10))
        if index % rate == 0:
            peaks = {name: max(n, peaks.get(name, 0)) for name, n in sample(store).items()}
    return peaks | {"written MB": (measures.bytes_passed_to_write() - written) / 1e6}


def soak(periods, period, rate, max_size):
    """Yields a row for each period. A refused reading ends it with that error."""
    server = Server()
    with (
        tempfile.TemporaryDirectory() as store,
        Engine(store, [telemetry, Uplink(server.take)], max_size=max_size) as engine,
    ):
        handle = engine.start(telemetry(MAX_BACKLOG))
        for number in range(1, periods + 1):
            row = one_period(engine, handle, server, Path(store), rate, period)
            info = handle.info()
            measures.check(info.status, "running")
            counts = {"sent": number * period * rate, "uploaded": server.readings}
            yield {"second": number * period} | row | counts | {"dropped": info.progress["dropped"]}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--periods", type=int, default=10)
    parser.add_argument("--period", type=int, default=60, help="in seconds")
    parser.add_argument("--rate", type=int, default=100, help="readings a second")
    parser.add_argument("--max-size", type=int, default=8 * 2**20, help="in bytes")
    logging.getLogger("durable_actors").setLevel(logging.ERROR)  # every failed upload warns
    for index, row in enumerate(soak(**vars(parser.parse_args()))):
        if not index:
            print("".join(f"{name:>14}" for name in row))
        print("".join(f"{round(number, 1):>14,}" for number in row.values()), flush=True)


if __name__ == "__main__":
    main()
