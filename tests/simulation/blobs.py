"""A seed's codec: the real `Encrypt` and `Offload`, over a blob store in memory that can fail.

The oracle reads values through a codec of its own, which remembers every blob that there ever was.
"""

import math
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.model.payloads import encoding, homes, outages, threads

#: It is in the values of clients' signals and starts, and no encrypted store may show it.
SECRET = "s3cret"
#: What the reason of a block has, if the blob store could not be reached.
OUTAGE = "failed to reach its blobs"


class Blobs:
    """To `Offload` it is a file system."""

    def __init__(self, world):
        self._world = world
        self.live, self.archive = {}, {}
        #: The names of those that a commit has referred to, and whether any blob has gone of late.
        self.committed, self.has_deleted = set(), False
        #: That of the latest engine.
        self.home = homes.Home()
        self._down_until, self._is_spared = 0.0, False
        self._plain = {}
        choice = world.random.choice
        is_used = "blob outage" in world.stress or world.draws("codec", 0.25)
        threshold = choice([12, 30, 200, None]) if is_used else None
        self.is_encrypted = is_used and (threshold is None or choice([True, False]))
        self.is_offloading = threshold is not None
        self.codec = self._codec(self, threshold) if is_used else None
        self._reader = self._codec(_Archive(self), threshold) if is_used else None

    def _codec(self, files, threshold):
        parts = [Encrypt({"key": bytes(32)}, "key")] * self.is_encrypted
        if threshold is not None:
            parts.append(Offload("memory://blobs", threshold))
            parts[-1]._files = files
        return Combined(*parts)

    @property
    def peers_codec(self):
        return homes.at(self.codec, lambda: self.home)

    def plain(self, item):
        return item if self.codec is None else encoding.rewrite(item, self._plain_field)

    def _plain_field(self, field):
        if not encoding.is_encoded(field):
            return field
        if field not in self._plain:
            self._plain[field] = encoding.plain(self._reader, field)
        return self._plain[field]

    def go_down(self, seconds):
        self._down_until = self._world.clock.ticks() + seconds

    @contextmanager
    def spared(self):
        """For a caller that would sleep through an outage, in real time."""
        before, self._is_spared = self._is_spared, True
        try:
            yield
        finally:
            self._is_spared = before

    def _reach(self):
        """Reads and deletions fail all together, since their order is that of a set."""
        if not self._is_spared and self._world.clock.ticks() < self._down_until:
            raise ConnectionError("the simulated blob store is down")

    def makedirs(self, path, exist_ok):
        self._reach()

    def pipe_file(self, path, data):
        world, name = self._world, _name(path)
        if not self._is_spared and world.strikes("failed put"):
            self.live[name] = data[: len(data) // 2]
            raise ConnectionError("the simulated blob store broke off a write")
        world.events["blob"] += 1
        self.live[name] = self.archive[name] = data

    def cat_file(self, path):
        self._reach()
        if _name(path) not in self.live:
            raise FileNotFoundError(path)
        return self.live[_name(path)]

    def rm_file(self, path):
        self._reach()
        self.has_deleted |= self.live.pop(_name(path), None) is not None

    def invalidate_cache(self):
        pass

    def ls(self, path, detail):
        self._reach()
        return sorted(self.live)


class _Archive:
    def __init__(self, blobs):
        self._blobs = blobs

    def cat_file(self, path):
        return self._blobs.archive[_name(path)]


def _name(path):
    return path.rpartition("/")[2]


@dataclass(eq=False)
class _Job:
    due: float
    work: Any
    on_outage: Any
    future: Future = field(default_factory=Future)
    tries: int = 0


class Transfers:
    """Stands in for an engine's `BlobThreads`. Jobs run between its turns, in any order."""

    def __init__(self, world):
        self._world, self.jobs = world, []

    def submit(self, owner, work, on_outage=threads.unless_lasting, delay=0.0):
        self.jobs.append(job := _Job(self._world.clock.ticks() + delay, work, on_outage))
        return job.future

    def next_due(self):
        return min((job.due for job in self.jobs), default=math.inf)

    def poll(self):
        world = self._world
        due = [job for job in self.jobs if job.due <= world.clock.ticks()]
        for job in world.random.sample(due, world.random.randint(bool(due), len(due))):
            self.jobs.remove(job)
            if not job.future.cancelled():
                self._try(job)
        if world.blobs.has_deleted:
            world.oracle.holdings.check_none_is_missing()

    def _try(self, job):
        world = self._world
        try:
            outcome = job.work()
        except Exception as error:
            job.tries += 1
            if isinstance(error, outages.Outage) and job.on_outage(error, job.tries):
                job.due = world.clock.ticks() + outages.delay(job.tries, world.random.random())
                self.jobs.append(job)
            else:
                job.future.set_exception(error)
        else:
            job.future.set_result(outcome)
