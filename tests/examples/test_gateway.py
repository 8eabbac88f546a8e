import random
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.error import HTTPError

import pytest

from durable_actors import StoreFull
from durable_actors.runtime.tables import backlog
from durable_actors.testing import VirtualEngine
from examples import gateway
from examples.gateway import LONGEST_PAUSE, SILENCE, Outbox, Reading, Sensor, Uplink, outbox, store
from tests.command import read_until

DAY = 24 * 3600
SMALLEST_STORE = 2 * 2**20


class Server:
    def __init__(self):
        self.is_online = True
        self.attempts = 0
        self.uploads = []

    def take(self, records):
        self.attempts += 1
        if not self.is_online:
            raise ConnectionError("no route")
        self.uploads.append(records)

    @property
    def readings(self):
        return [Reading(**each) for upload in self.uploads for each in upload if "value" in each]

    @property
    def alerts(self):
        return [each["alert"] for upload in self.uploads for each in upload if "alert" in each]


@pytest.fixture
def server():
    return Server()


@pytest.fixture
def engine(server):
    with VirtualEngine([Sensor, Outbox, Uplink(server.take)], max_size=SMALLEST_STORE) as engine:
        yield engine


def boiler(*values, start=1):
    return [Reading("boiler", float(time), float(each)) for time, each in enumerate(values, start)]


def of_all(sensors, time):
    chance = random.Random(time)
    return [
        Reading(f"sensor-{number}", time + number / 500, round(chance.uniform(55, 70), 1))
        for number in range(sensors)
    ]


def test_a_value_that_wobbles_round_a_threshold_gives_one_alert(engine, server):
    store(engine, boiler(79, 80, 79, 81))
    engine.restart()
    store(engine, boiler(76, 82, 75, 76, 79, 74, start=5))
    engine.advance(10)
    assert server.alerts == ["hot", "cooled"]


def test_a_reading_that_comes_again_does_not_change_the_shadow(engine, server):
    for _ in range(2):
        store(engine, boiler(90, 60))
        engine.restart()
    engine.advance(10)
    assert server.alerts == ["hot", "cooled"]


def test_a_sensor_whose_clock_was_far_ahead_is_still_heard(engine, server):
    store(engine, boiler(60, start=365 * DAY) + boiler(90))
    engine.advance(10)
    assert server.alerts == ["hot"]


def test_so_is_one_whose_clock_was_set_back_a_little(engine, server):
    store(engine, boiler(60, start=1_000) + boiler(90))
    engine.advance(10)
    assert server.alerts == ["hot"]


def test_the_gateways_own_downtime_is_no_silence(engine, server):
    store(engine, boiler(60))
    engine.restart(downtime=2 * SILENCE)
    engine.advance(SILENCE - 1)
    assert server.alerts == []
    engine.advance(10)
    assert server.alerts == ["silent"]


def test_a_redirect_is_no_receipt():
    class Portal(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(302)
            self.send_header("Location", "/login")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Portal) as portal:
        threading.Thread(target=portal.handle_request).start()
        with pytest.raises(HTTPError, match="302") as caught:
            gateway.post(f"http://127.0.0.1:{portal.server_port}/", [])
        caught.value.close()


def test_the_watchdog_reports_a_silence_once_and_then_its_end(engine, server):
    for time in range(3):
        store(engine, boiler(60, start=time))
        engine.advance(SILENCE - 1)
    assert server.alerts == []
    engine.restart()
    engine.advance(DAY)
    assert server.alerts == ["silent"]
    store(engine, boiler(60, start=DAY))
    engine.advance(10)
    assert server.alerts == ["silent", "back"]


def test_readings_go_up_in_batches_and_in_order(engine, server):
    readings = boiler(*[60] * (2 * gateway.MOST_PARCELS + 1))
    for reading in readings:
        store(engine, [reading])
    engine.advance(10)
    assert server.readings == readings
    assert [len(upload) for upload in server.uploads] == [*[gateway.MOST_PARCELS] * 2, 1]
    assert engine.ask(outbox.backlog()) == 0


def test_a_day_offline_with_restarts_loses_nothing(engine, server):
    server.is_online, sent = False, []
    for hour in range(24):
        sent += (readings := of_all(10, hour * 3600))
        store(engine, readings)
        engine.advance(600)
        engine.restart(downtime=3000)
    assert server.attempts < 24 * (600 / LONGEST_PAUSE + 2)
    assert list(engine.instances()) == []
    server.is_online = True
    engine.advance(LONGEST_PAUSE + 1)
    assert server.readings == sent
    assert server.alerts.count("silent") == 24 * 10


def test_a_days_readings_fit_the_outbox():
    readings = of_all(int(500 * gateway.GATHER), time=1_893_456_000)
    room = gateway.room_for(gateway.parcel([each._asdict() for each in readings]))
    assert room * DAY / gateway.GATHER < gateway.MAX_BACKLOG


def test_a_full_outbox_holds_the_feed_back_and_then_drains(engine, server, monkeypatch):
    server.is_online, sent, pauses = False, [], []

    def sleep(seconds):
        pauses.append(len(sent))
        server.is_online = len(pauses) > 3
        engine.restart()
        engine.advance(LONGEST_PAUSE)

    def feed():
        while not pauses:
            sent.extend(readings := of_all(125, time=len(sent)))
            yield readings
        assert server.is_online

    monkeypatch.setattr(gateway, "time", SimpleNamespace(sleep=sleep))
    gateway.serve(engine, feed(), max_backlog=SMALLEST_STORE // 8)
    engine.advance(10)
    assert pauses == [len(sent)] * 4
    assert server.readings == sent


@pytest.mark.parametrize("size", [70, 1_300, 2_100, 4_100])
def test_the_outbox_takes_no_more_of_the_store_than_it_reckons(engine, server, size, monkeypatch):
    # The margins of so small a store are a larger share than all that the real one keeps free.
    monkeypatch.setattr(backlog, "_MOST_TO_DRAIN", 0)
    server.is_online, data = False, random.Random(0).randbytes(size)
    with pytest.raises(StoreFull):
        while True:
            engine.tell_many([outbox.add(data) for _ in range(10_000 // size)])
    assert engine.ask(outbox.backlog()) > SMALLEST_STORE * gateway.MAX_BACKLOG / gateway.MAX_SIZE


@pytest.mark.parametrize(
    ("sensor", "payload"),
    [
        ("a", b""),
        ("a", b"\xff"),
        ("a", b"[]"),
        ("a", b'{"time": 1}'),
        ("a", b'{"time": 1, "value": null}'),
        ("a", b'{"time": 1, "value": NaN}'),
        pytest.param("a", b'{"time": 1, "value": 1%s}' % (b"0" * 400), id="huge"),
        pytest.param("a", b"[" * 100_000, id="deep"),
        ("", b'{"time": 1, "value": 2}'),
        pytest.param("a" * 300, b'{"time": 1, "value": 2}', id="long-id"),
    ],
)
def test_what_is_no_reading_is_logged_and_passed_over(sensor, payload, caplog):
    messages = [
        SimpleNamespace(topic=f"sensors/{sensor}", payload=payload),
        SimpleNamespace(topic="sensors/b", payload=b'{"time": 1, "value": 2}'),
    ]
    assert list(gateway.parse(messages)) == [Reading("b", 1.0, 2.0)]
    assert "is no reading" in caplog.text


def test_it_runs_with_one_command_until_ctrl_c(tmp_path):
    command = [sys.executable, gateway.__file__]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert read_until(process.stdout, "sensor-0 is hot.").startswith("Uploaded ")
            process.send_signal(signal.SIGINT)
            assert process.wait() == 0
        finally:
            process.kill()
