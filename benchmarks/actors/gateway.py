"""Runs the gateway example behind a real Mosquitto, through an outage and a kill. Linux only.

The server is down from 20% of the run to 60%, and the gateway is killed at 40%, with a backlog.
It fails unless the server ends up with every reading. The figures are those of the gateway's two
processes, from their start until that end. The broker, the sensors and the server do not count.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks import measures
from benchmarks.actors.surroundings import HOST, Sensors, Server, mosquitto, wait_until
from benchmarks.results import figure
from examples import gateway as example

OFFLINE, KILL, ONLINE = 0.2, 0.4, 0.6
#: The sensors publish this many times a second, and the gateway's memory is read as often.
TICKS = 50


class Gateway:
    def __init__(self, folder, port, url):
        self._log, self.store = Path(folder, "gateway.log"), Path(folder, "state")
        self._command = [sys.executable, example.__file__, f"--store={self.store}"]
        self._command += [f"--broker={HOST}", f"--port={port}", f"--upload={url}"]
        self.totals, self.peaks = Counter(), Counter()
        self.start()

    def start(self):
        environment = {**os.environ, "no_proxy": HOST}
        with self._log.open("w") as log:
            self._process = subprocess.Popen(self._command, stderr=log, env=environment)

    def is_listening(self):
        self.sample()
        return "listening" in self._log.read_text()

    def sample(self):
        if self._process.poll() is not None:
            raise SystemExit(f"the gateway has ended:\n{self._log.read_text()[-2000:]}")
        pid = self._process.pid
        self.peaks |= {
            "peak MB": measures.peak_megabytes(pid),
            "peak anonymous MB": measures.anonymous_megabytes(pid),
        }

    def account(self):
        self.sample()
        pid = self._process.pid
        self.totals["cpu"] += measures.cpu_seconds(pid)
        self.totals["written"] += measures.bytes_written(pid)
        self.totals["passed"] += measures.bytes_passed_to_write(pid)

    def close(self):
        self._process.kill()
        self._process.wait()


def readings(count, rate, sensors):
    """Each sensor's value wanders, so a few of them cross the alarm's thresholds."""
    chance, epoch = random.Random(0), int(time.time())
    values = [chance.uniform(55, 70) for _ in range(sensors)]
    for index in range(count):
        values[number := index % sensors] += chance.gauss(0, 1)
        yield f"sensor-{number}", round(epoch + index / rate, 3), round(values[number], 1)


def run(seconds=600, rate=500, sensors=5000):
    count, sent, is_killed = seconds * rate, set(), False
    with (
        tempfile.TemporaryDirectory() as folder,
        mosquitto(folder) as port,
        contextlib.closing(Server()) as server,
        contextlib.closing(Sensors(port)) as fleet,
        contextlib.closing(Gateway(folder, port, server.url)) as gateway,
    ):
        wait_until(gateway.is_listening, "the gateway to subscribe")
        began = time.monotonic()
        for index, (sensor, moment, value) in enumerate(readings(count, rate, sensors)):
            if index % max(rate // TICKS, 1) == 0:
                time.sleep(max(began + index / rate - time.monotonic(), 0))
                gateway.sample()
            server.is_online = not OFFLINE <= index / count < ONLINE
            if index / count >= KILL and not is_killed:
                gateway.account()
                gateway.close()
                gateway.start()
                is_killed = True
            fleet.report(sensor, moment, value)
            sent.add((sensor, moment))

        def has_all():
            gateway.sample()
            return len(server.readings) >= len(sent)

        with contextlib.suppress(TimeoutError):
            wait_until(has_all, "the uploads", example.LONGEST_PAUSE + 60)
        took = time.monotonic() - began
        gateway.account()
        if lost := sent - server.readings:
            raise SystemExit(f"{len(lost):,} of {count:,} readings were lost, such as {min(lost)}")
        return {
            "readings/s": count / took,
            # Over the time in which readings came, so that a wait for the last upload is no help.
            "% of a core": 100 * gateway.totals["cpu"] / seconds,
            **gateway.peaks,
            "bytes/reading": gateway.totals["written"] / count,
            "bytes/reading passed to write": gateway.totals["passed"] / count,
            "store MB": (gateway.store / "data.mdb").stat().st_size / 1e6,
            "uploads refused": server.refusals,
            "readings": len(server.readings),
            "repeated": server.repeats,
        }


def main():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.actors.gateway", description=__doc__
    )
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--rate", type=int, default=500, help="readings a second")
    parser.add_argument("--sensors", type=int, default=5000)
    options = vars(parser.parse_args())
    if min(options.values()) < 1 or options["rate"] > 1000 * options["sensors"]:
        parser.error("each number must be at least 1, and a sensor reports at most once in 1 ms")
    for unit, number in run(**options).items():
        print(f"{figure(number):>10} {unit}")


if __name__ == "__main__":
    main()
