"""What the gateway example talks to, on loopback: a Mosquitto, sensors and a server."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import paho.mqtt.client as mqtt

from benchmarks.peers.servers import free_ports

HOST = "127.0.0.1"
CONFIG = """
listener {port} {host}
allow_anonymous {anonymous}
max_queued_messages 1000000
set_tcp_nodelay true
"""


def wait_until(condition, what, seconds=30):
    ends = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > ends:
            raise TimeoutError(f"waited {seconds} s for {what}")
        time.sleep(0.01)


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextlib.contextmanager
def mosquitto(folder, port=None, anonymous=True):
    """Runs a broker, and gives its port."""
    # Debian puts it in a folder that only root has on its path.
    program = shutil.which("mosquitto") or shutil.which("mosquitto", path="/usr/sbin")
    if program is None:
        raise FileNotFoundError("this needs mosquitto; Debian and conda-forge have a package")
    port, config = port or free_ports(1)[0], Path(folder, "mosquitto.conf")
    config.write_text(CONFIG.format(port=port, host=HOST, anonymous=json.dumps(anonymous)))
    with (
        Path(folder, "mosquitto.log").open("a") as log,
        subprocess.Popen([program, "-c", os.fspath(config)], stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(lambda: _is_listening(port) or process.poll() is not None, "mosquitto")
            if process.poll() is not None:
                raise RuntimeError(f"mosquitto has ended:\n{Path(log.name).read_text()}")
            yield port
        finally:
            process.kill()


class Sensors:
    """One connection that publishes for them all."""

    def __init__(self, port):
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self._client.connect(HOST, port)
        self._client.loop_start()

    def publish(self, sensor, payload):
        """What it returns can `wait_for_publish`."""
        return self._client.publish(f"sensors/{sensor}", payload, qos=1)

    def report(self, sensor, time, value):
        return self.publish(sensor, json.dumps({"time": time, "value": value}))

    def close(self):
        self._client.disconnect()
        self._client.loop_stop()


class Server(http.server.HTTPServer):
    """Takes the gateway's uploads while it `is_online`."""

    def __init__(self):
        super().__init__((HOST, 0), _Upload)
        self.url = f"http://{HOST}:{self.server_port}/"
        self.is_online = True
        #: The sensor and time of each reading, and how many came more than once.
        self.readings, self.repeats = set(), 0
        self.refusals = 0
        threading.Thread(target=self.serve_forever, args=(0.05,)).start()

    def take(self, records):
        for record in records:
            if "value" in record:
                self.repeats += (reading := (record["sensor"], record["time"])) in self.readings
                self.readings.add(reading)

    def close(self):
        self.shutdown()
        self.server_close()


class _Upload(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        length = int(self.headers["Content-Length"])
        with contextlib.suppress(ConnectionError):  # The gateway may be killed at any moment.
            if len(body := self.rfile.read(length)) < length:
                return
            if is_online := self.server.is_online:
                self.server.take(json.loads(body))
            else:
                self.server.refusals += 1
            self.send_response(204 if is_online else 503)
            self.end_headers()

    def log_message(self, *arguments):
        pass
