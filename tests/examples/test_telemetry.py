import pytest

from durable_actors.testing import VirtualEngine
from examples.telemetry import Reading, Uplink, reading, telemetry

HOUR = 3600


class Server:
    def __init__(self):
        self.is_reachable = True
        self.batches = []

    def take(self, batch):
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


@pytest.mark.parametrize("is_reachable", [True, False])
def test_what_is_stored_stops_growing(engine, server, is_reachable):
    server.is_reachable = is_reachable
    handle = engine.start(telemetry(max_backlog=40, readings_per_run=20))
    sizes = []
    for start in range(0, 400, 10):
        measure(handle, range(start, start + 10))
        engine.advance(1)
        sizes.append(sum(len(handle.export(run)) for run in handle.runs()))
    assert max(sizes[20:]) < 1.1 * max(sizes[:20])
    assert not handle.info().notes
    server.is_reachable = True
    engine.advance(HOUR)
    assert server.times[-40:] == list(range(360, 400))
    progress = handle.info().progress
    assert progress["uploaded"] + progress["dropped"] == 400
    assert (progress["dropped"] == 0) == is_reachable
