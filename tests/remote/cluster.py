"""Engines and workers as real processes, and a load that shows what they did."""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from durable_actors import Client
from tests.remote.program import hold, squares
from tests.waiting import until

ROOT = Path(__file__).parents[2]


class Cluster:
    def __init__(self, folder):
        self.folder, self.store = folder, folder / "state"
        self.client = Client(self.store)
        self._processes = []

    def engine(self, prefix=(), **settings):
        return self._spawn(prefix, "engine", self.store, settings)

    def worker(self, prefix=(), place=None, **settings):
        return self._spawn(prefix, "worker", place or self.store, settings)

    def _spawn(self, prefix, role, place, settings):
        program = [sys.executable, "-m", "tests.remote.program"]
        command = [*prefix, *program, role, place, json.dumps(settings)]
        self._processes.append(subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE))
        return self._processes[-1]

    def kill(self, process):
        process.kill()
        process.wait()

    def close(self):
        for process in self._processes:
            self.kill(process)
            process.stdin.close()
        self.client.close()

    def starts(self, label):
        """The process of each start of an activity. A loss must never have spent an attempt."""
        path = self.folder / "starts"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        rows = [line.split() for line in lines]
        assert {attempt for _, _, attempt in rows} <= {"1"}
        return [int(pid) for name, pid, _ in rows if name == label]

    def state_of(self, worker):
        found = (each for each in self.client.workers() if f"-{worker.pid}-" in each.id)
        return next((each.state for each in found), None)

    def see_work_by(self, *workers, count=8):
        before = Counter(self.starts("square"))
        wanted = before + Counter({worker.pid: count for worker in workers})
        until(lambda: Counter(self.starts("square")) >= wanted)

    def hold(self):
        handle = self.client.start(hold(str(self.folder)))
        until(lambda: self.starts("held"))
        return handle

    def release(self):
        (self.folder / "go").touch()

    def load(self):
        return self.client.start_many([squares(str(self.folder)) for _ in range(6)])

    def check(self, load):
        """End the load, and see that each result is right and was recorded once."""
        for handle in load:
            handle.send("stop")
        for handle in load:
            results = handle.result(30)
            assert results
            assert results == [number * number for number in range(len(results))]
            recorded = [e.value for e in handle.history() if e.kind == "activity_completed"]
            assert sorted(recorded) == results
