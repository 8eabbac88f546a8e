"""The gateway behind a real Mosquitto on loopback. `make test-mqtt` runs these."""

from contextlib import closing

import pytest

from benchmarks.actors import gateway as benchmark
from benchmarks.actors.surroundings import HOST, Sensors, mosquitto
from examples.gateway import MOST_READINGS, Reading, from_broker

pytestmark = pytest.mark.mqtt


@pytest.fixture
def port(tmp_path):
    with mosquitto(tmp_path) as port:
        yield port


@pytest.fixture(autouse=True)
def news(caplog):
    caplog.set_level("INFO", "gateway")


def subscribed(feed, caplog):
    caplog.clear()
    while "listening" not in caplog.text:
        assert next(feed) == []
    return feed


def publish(port, *times):
    with closing(Sensors(port)) as sensors:
        for sent in [sensors.report("boiler", time, 60) for time in times]:
            sent.wait_for_publish()


def first(feed):
    return next(filter(None, feed))


def times_up_to(feed, last):
    """The list that has the `last` is not acknowledged."""
    times = []
    while last not in times:
        times += [reading.time for reading in next(feed)]
    return times


def test_a_reading_comes_again_until_the_gateway_has_asked_for_the_next(port, caplog):
    with closing(subscribed(from_broker(HOST, port), caplog)) as feed:
        publish(port, 1)
        assert first(feed) == [Reading("boiler", 1, 60)]
    with closing(from_broker(HOST, port)) as feed:
        assert first(feed) == [Reading("boiler", 1, 60)]
        publish(port, 2)
        assert first(feed) == [Reading("boiler", 2, 60)]
    with closing(from_broker(HOST, port)) as feed:
        assert first(feed) == [Reading("boiler", 2, 60)]


def test_what_was_published_while_the_gateway_was_away_comes_in_order(port, caplog):
    subscribed(from_broker(HOST, port), caplog).close()
    publish(port, *range(2 * MOST_READINGS))
    with closing(from_broker(HOST, port)) as feed:
        assert times_up_to(feed, 2 * MOST_READINGS - 1) == list(range(2 * MOST_READINGS))


def test_what_is_no_reading_is_acknowledged_too(port, caplog):
    with closing(subscribed(from_broker(HOST, port), caplog)) as feed:
        with closing(Sensors(port)) as sensors:
            sensors.publish("boiler", "hello").wait_for_publish()
        for time in (1, 2):
            publish(port, time)
            assert times_up_to(feed, time) == [time]
    with closing(from_broker(HOST, port)) as feed:
        assert times_up_to(feed, 2) == [2]
    assert caplog.text.count("is no reading") == 1


def test_the_gateway_connects_again_to_a_broker_that_has_restarted(tmp_path, caplog):
    with mosquitto(tmp_path) as port:
        feed = subscribed(from_broker(HOST, port), caplog)
        publish(port, 1)
        assert times_up_to(feed, 1) == [1]
    with mosquitto(tmp_path, port), closing(subscribed(feed, caplog)):
        assert "no connection" in caplog.text
        publish(port, 2)
        assert times_up_to(feed, 2) == [2]


def test_a_broker_that_refuses_the_gateway_ends_it_with_the_reason(tmp_path):
    with (
        mosquitto(tmp_path, anonymous=False) as port,
        pytest.raises(SystemExit, match="refused the gateway: Not authorized"),
    ):
        first(from_broker(HOST, port))


@pytest.mark.timeout(240)
def test_the_server_gets_every_reading_through_an_outage_and_a_kill():
    assert benchmark.run(seconds=8, rate=100, sensors=50)["readings"] == 800
