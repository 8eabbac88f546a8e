"""A gateway between thousands of sensors and a server that it cannot always reach.

    python examples/gateway.py                   # 5,000 simulated sensors, until Ctrl-C
    python examples/gateway.py --broker HOST --upload URL           # this needs paho-mqtt

A sensor publishes `{"time": 1893456000.0, "value": 61.5}` to `sensors/ITS-ID`, with QoS 1. Its
shadow, a `Sensor`, raises an alert when it is too hot or falls silent. Readings and alerts wait in
the `Outbox` until the server has taken them.

A reading is acknowledged only once it is on disk, so none is lost. After a crash the server may get
some twice, and knows them by their sensor and time. If the outbox fills up, the gateway stops
acknowledging, and the broker keeps what comes meanwhile, as it does while the gateway is down.
Mosquitto keeps only 1,000 messages, unless you raise its `max_queued_messages`.
"""

import argparse
import itertools
import json
import logging
import math
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from durable_actors import (
    ActivityFailed,
    Actor,
    BadValue,
    Context,
    Engine,
    Refused,
    Retry,
    StoreFull,
    Table,
    activity,
    method,
)

#: A sensor is hot from the first value until it is back at the second, so a wobble is one alert.
HOT, COOLED = 80.0, 75.0
#: The seconds without a reading after which a sensor is silent.
SILENCE = 60
#: A shadow knows a repeat by so many of its latest times. An earlier time may be a clock's doing.
RECENT = 8
#: Readings are gathered for this long, and share one commit. That spares the flash.
GATHER = 0.5
#: The most readings in one commit, and the most parcels in one upload.
MOST_READINGS, MOST_PARCELS = 1_000, 25
#: The seconds between two uploads. They double while the uplink is down.
SHORTEST_PAUSE, LONGEST_PAUSE = 2, 120
MAX_SIZE = 2 * 2**30
#: This holds a day of 500 readings a second. It leaves room, since an upload needs some too.
MAX_BACKLOG = MAX_SIZE * 2 // 3

log = logging.getLogger("gateway")

#: A reading or an alert, as the server gets it.
Record = dict[str, Any]


class Reading(NamedTuple):
    sensor: str
    time: float
    value: float


def parcel(records: list[Record]) -> bytes:
    """Compressed together, readings take a small part of what a row for each would."""
    return zlib.compress(json.dumps(records).encode())


def room_for(data: bytes) -> int:
    """About the most that a row takes in the store, whose pages may be half empty."""
    return 2 * len(data) + 250


class Uplink:
    def __init__(self, send: Callable[[list[Record]], object]) -> None:
        self._send = send

    @activity(retry=Retry(attempts=1), timeout=30)
    def upload(self, parcels: list[bytes]) -> None:
        self._send([record for each in parcels for record in json.loads(zlib.decompress(each))])


class Outbox(Actor):
    """A queue. Whenever it has parcels, its alarm is set."""

    parcels: Table[int, bytes]
    added: int = 0
    size: int = 0
    pause: int = SHORTEST_PAUSE

    @method
    def add(self, ctx: Context, data: bytes) -> None:
        if not self.parcels:
            ctx.set_alarm("upload", self.upload(), self.pause)
        self.parcels[self.added] = data
        self.added += 1
        self.size += room_for(data)

    @method
    async def upload(self, ctx: Context) -> None:
        """It tries once. To retry in here would hold the actor, and fill its inbox with `add`s."""
        oldest = dict(itertools.islice(self.parcels.items(), MOST_PARCELS))
        try:
            await Uplink.upload(list(oldest.values()))
        except ActivityFailed as error:
            ctx.log.warning("the upload has failed, and will be tried again: %s", error.failure)
            self.pause = min(2 * self.pause, LONGEST_PAUSE)
            ctx.set_alarm("upload", self.upload(), self.pause)
            return
        for number, data in oldest.items():
            del self.parcels[number]
            self.size -= room_for(data)
        self.pause = SHORTEST_PAUSE
        if self.parcels:
            ctx.set_alarm("upload", self.upload(), 0)

    @method(readonly=True)
    def backlog(self, ctx: Context) -> int:
        return self.size


outbox = Outbox.at("server")


class Sensor(Actor):
    """A shadow: what the gateway knows of one sensor."""

    latest: Reading | None = None
    recent: tuple[float, ...] = ()
    is_hot: bool = False
    is_silent: bool = False

    @method
    def record(self, ctx: Context, reading: Reading) -> None:
        if reading.time in self.recent:
            return  # The broker has sent it again.
        self.latest, self.recent = reading, (reading.time, *self.recent[: RECENT - 1])
        self.watch(ctx)
        if self.is_silent:
            self.is_silent = False
            self.alert(ctx, "back")
        is_hot = reading.value > COOLED if self.is_hot else reading.value >= HOT
        if is_hot != self.is_hot:
            self.is_hot = is_hot
            self.alert(ctx, "hot" if is_hot else "cooled")

    def watch(self, ctx: Context) -> None:
        due = ctx.now().timestamp() + SILENCE
        ctx.set_alarm("watchdog", self.fall_silent(due), SILENCE)  # This replaces the last one.

    @method
    def fall_silent(self, ctx: Context, due: float) -> None:
        if ctx.now().timestamp() > due + SILENCE / 10:
            return self.watch(ctx)  # The gateway was down, so the silence may be its own.
        self.is_silent = True
        self.alert(ctx, "silent")

    def alert(self, ctx: Context, news: str) -> None:
        """The tell commits with the change of state, so each change gives exactly one alert."""
        record = {"sensor": self.id, "time": ctx.now().timestamp(), "alert": news}
        ctx.tell(outbox.add(parcel([record])))


def store(engine: Engine, readings: list[Reading]) -> None:
    """One commit has the readings for their shadows and for the server, or none of that."""
    calls = [Sensor.at(each.sensor).record(each) for each in readings]
    engine.tell_many([*calls, outbox.add(parcel([each._asdict() for each in readings]))])


def serve(engine: Engine, feed: Iterable[list[Reading]], max_backlog: int = MAX_BACKLOG) -> None:
    """It asks the feed for more only when all that it was given is durable."""
    for readings in filter(None, feed):
        while True:
            try:
                if engine.ask(outbox.backlog()) >= max_backlog:
                    raise Refused("the outbox is full")
                store(engine, readings)
                break
            except (Refused, StoreFull) as error:
                log.warning("readings must wait: %s", error)
                time.sleep(SHORTEST_PAUSE)


def simulated(sensors: int = 5_000, rate: int = 500) -> Iterator[list[Reading]]:
    """The sensors report in turn. The first runs hot now and then, and the second breaks down."""
    turns = ((lap, number) for lap in itertools.count() for number in range(sensors))
    while True:
        time.sleep(GATHER)
        readings = []
        for lap, number in itertools.islice(turns, math.ceil(rate * GATHER)):
            value = 60 + (25 if number == 0 else 5) * math.cos(lap + number)
            if number != 1 or lap == 0:
                readings.append(Reading(f"sensor-{number}", round(time.time(), 3), round(value, 1)))
        yield readings


def parse(messages: Iterable[Any]) -> Iterator[Reading]:
    """What is no reading is dropped, or the broker would send it again for ever."""
    for message in messages:
        try:
            sensor, fields = Sensor.at(message.topic.split("/")[1]), json.loads(message.payload)
            reading = Reading(sensor.id, float(fields["time"]), float(fields["value"]))
            if not (math.isfinite(reading.time) and math.isfinite(reading.value)):
                raise ValueError("its numbers must be finite")
        except (BadValue, ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
            log.warning("a message to %.80r is no reading: %.200r", message.topic, error)
        else:
            yield reading


def from_broker(host: str, port: int, name: str = "gateway") -> Iterator[list[Reading]]:
    """Readings from MQTT. Those of one list are acknowledged when the next is asked for."""
    import paho.mqtt.client as mqtt

    def on_connect(client: mqtt.Client, _: Any, flags: Any, reason: Any, properties: Any) -> None:
        if reason.is_failure:
            raise SystemExit(f"the broker has refused the gateway: {reason}")
        client.subscribe("sensors/+", qos=1)

    def on_subscribe(client: mqtt.Client, _: Any, id: int, reasons: Any, properties: Any) -> None:
        if reasons[0].is_failure:
            raise SystemExit(f"the broker has refused the subscription: {reasons[0]}")
        log.info("listening to %s, port %d", host, port)

    messages: list[mqtt.MQTTMessage] = []
    client = mqtt.Client(
        mqtt.CallbackAPIVersion.VERSION2, name, protocol=mqtt.MQTTv5, manual_ack=True
    )
    client.on_connect, client.on_subscribe = on_connect, on_subscribe
    client.on_message = lambda client, _, message: messages.append(message)
    session = mqtt.Properties(mqtt.PacketTypes.CONNECT)
    session.SessionExpiryInterval = 7 * 24 * 3600  # The broker keeps our messages for so long.
    session.ReceiveMaximum = MOST_READINGS  # It sends so many without waiting for acknowledgements.
    try:
        while True:
            try:
                client.connect(host, port, clean_start=False, properties=session)
                while True:
                    ends = time.monotonic() + GATHER
                    while len(messages) < MOST_READINGS and (left := ends - time.monotonic()) > 0:
                        if problem := client.loop(left):
                            raise ConnectionError(mqtt.error_string(problem))
                    yield list(parse(messages))
                    for message in messages:
                        client.ack(message.mid, message.qos)
                    messages.clear()
            except OSError as error:
                log.warning("no connection to %s, port %d: %s", host, port, error)
                messages.clear()  # They will come again, and only then can be acknowledged.
                time.sleep(SHORTEST_PAUSE)
    finally:
        client.disconnect()


class NoRedirects(urllib.request.HTTPRedirectHandler):
    """It would be followed without the readings, and a login page's 200 is no receipt."""

    def redirect_request(self, *arguments: object) -> None:
        return None


def post(url: str, records: list[Record]) -> None:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(records).encode(), headers)
    urllib.request.build_opener(NoRedirects).open(request, timeout=20).close()


def show(records: list[Record]) -> None:
    alerts = [f"{each['sensor']} is {each['alert']}." for each in records if "alert" in each]
    print(f"Uploaded {len(records) - len(alerts):,} readings.", *alerts, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", default="gateway-state", help="default: %(default)s")
    parser.add_argument("--broker", metavar="HOST", help="default: simulated sensors")
    parser.add_argument("--port", type=int, default=1883, help="default: %(default)s")
    parser.add_argument("--upload", metavar="URL", help="default: print what would be posted")
    options = parser.parse_args()
    if options.upload and not options.upload.lower().startswith(("http://", "https://")):
        parser.error("--upload takes a URL that begins with http:// or https://")
    logging.basicConfig(format="%(message)s")
    log.setLevel(logging.INFO)

    feed = from_broker(options.broker, options.port) if options.broker else simulated()
    uplink = Uplink(partial(post, options.upload) if options.upload else show)
    engine = Engine(options.store, [Sensor, Outbox, uplink], max_size=MAX_SIZE)
    with engine, suppress(KeyboardInterrupt):
        serve(engine, feed)


if __name__ == "__main__":
    main()
