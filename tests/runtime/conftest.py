import threading

import pytest

from durable_actors import StoreFull
from durable_actors.hosts import engine as engine_module
from durable_actors.runtime.clock import SystemClock
from durable_actors.runtime.loop import intake
from durable_actors.store.store import Store


class ShiftedClock(SystemClock):
    """The real clock, moved by a test. An engine notices at its next request."""

    def __init__(self):
        self._shifts = (0.0, 0.0)
        self._read = threading.local()

    def wall(self):
        # An engine reads `ticks` next, and the two must not straddle a shift.
        self._read.shifts = self._shifts
        return super().wall() + self._read.shifts[0]

    def ticks(self):
        return super().ticks() + self._read.shifts[1]

    def advance(self, seconds):
        self._shifts = (self._shifts[0] + seconds, self._shifts[1] + seconds)

    def step_wall(self, seconds):
        self._shifts = (self._shifts[0] + seconds, self._shifts[1])


@pytest.fixture
def clock(monkeypatch):
    clock = ShiftedClock()
    monkeypatch.setattr(engine_module, "SystemClock", lambda: clock)
    return clock


class Disk:
    """Holds commits up, or fails those for which `is_full()` is true."""

    def __init__(self):
        self.is_full = lambda: False
        self.failures = 0
        self.is_holding = False
        self.flowing = threading.Event()
        self.flowing.set()

    def before_write(self):
        self.is_holding = not self.flowing.is_set()
        self.flowing.wait(20)
        if self.is_full():
            self.failures += 1
            raise StoreFull("the disk is full.")


@pytest.fixture
def disk(monkeypatch, open_engine):
    disk, write = Disk(), Store._write

    def guarded_write(store, change, **progress):
        disk.before_write()
        return write(store, change, **progress)

    monkeypatch.setattr(Store, "_write", guarded_write)
    monkeypatch.setattr(intake, "RETRY_COMMIT", 0.005)
    yield disk
    disk.flowing.set()
