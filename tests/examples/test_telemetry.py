import pytest

from durable_actors import current_activity
from durable_actors.testing import VirtualEngine, takes
from examples.telemetry import Reading, Uplink, reading, telemetry

HOUR = 3600


class Server:
    def __init__(self):
        self.is_reachable = True
        self.batches = []
        self.delay = 0
        #: The keys under which each reading was sent, whether or not that seemed to succeed.
        self.keys = {}

    def take(self, batch):
        for each in batch:
            self.keys.setdefault(each.time, set()).add(current_activity().key)
        takes(self.delay)
        if not self.is_reachable:
            raise ConnectionError("no route")
        self.batches.append([int(each.time) for each in batch])

    @property
    def times(self):
        return [time for batch in self.batches for time in batch]


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def engine(server):
    with VirtualEngine([telemetry, Uplink(server.take)]) as engine:
        yield engine


def measure(handle, times):
    for time in times:
        handle.send(reading, Reading("boiler", float(time), 60.0))


def test_a_batch_goes_at_twenty_readings_or_after_two_seconds(engine, server):
    handle = engine.start(telemetry())
    measure(handle, range(23))
    engine.advance(1.9)
    assert server.batches == [list(range(20))]
    engine.advance(0.2)
    assert server.batches[1:] == [[20, 21, 22]]


def test_days_offline_and_restarts_lose_nothing(engine, server):
    server.is_reachable = False
    handle = engine.start(telemetry(readings_per_run=10))
    for day in range(3):
        measure(handle, range(day * 30, day * 30 + 30))
        engine.advance(24 * HOUR)
        engine.restart()
    server.is_reachable = True
    assert engine.retry_now() == 1
    engine.advance(3)
    assert server.times == list(range(90))
    assert handle.info().progress == {"uploaded": 90, "dropped": 0}
    assert {len(keys) for keys in server.keys.values()} == {1}


def test_a_slow_upload_outlasts_many_runs_and_is_made_once(engine, server):
    server.delay = 50
    handle = engine.start(telemetry(readings_per_run=10))
    measure(handle, range(100))
    assert handle.info().run > 5
    engine.advance(HOUR)
    assert server.times == list(range(100))
    assert handle.info().progress == {"uploaded": 100, "dropped": 0}


@pytest.mark.parametrize("delay", [0, 50])
def test_a_cancel_ends_the_uploader_too(engine, server, delay):
    server.delay = delay
    handle = engine.start(telemetry(readings_per_run=10))
    measure(handle, range(20))
    handle.cancel()
    engine.advance(HOUR)
    assert server.times == list(range(20))
    assert sorted(info.status for info in engine.instances()) == ["cancelled", "completed"]


@pytest.mark.parametrize("is_reachable", [True, False])
def test_what_is_stored_stops_growing(engine, server, is_reachable):
    server.is_reachable = is_reachable
    handle = engine.start(telemetry(max_backlog=40, readings_per_run=20))
    sizes = []
    for start in range(0, 400, 10):
        measure(handle, range(start, start + 10))
        engine.advance(1)
        both = [engine.get(info.id) for info in engine.instances()]
        sizes.append(sum(len(each.export(run)) for each in both for run in each.runs()))
    assert max(sizes[20:]) < 1.1 * max(sizes[:20])
    assert len(both) == 2
    assert not handle.info().notes
    server.is_reachable = True
    engine.advance(HOUR)
    assert server.times[-40:] == list(range(360, 400))
    progress = handle.info().progress
    assert progress["uploaded"] + progress["dropped"] == 400
    assert (progress["dropped"] == 0) == is_reachable
