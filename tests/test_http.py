"""Activities over HTTP, against a real uvicorn server."""

import base64
import socket
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from email.utils import formatdate

import httpx
import msgspec
import pytest
import uvicorn

from durable_actors import (
    ActivityFailed,
    BadValue,
    Engine,
    Retry,
    RetryLater,
    TimedOut,
    WorkflowFailed,
    activity,
    current_activity,
    workflow,
)
from durable_actors.codecs import Combined, Encrypt, Offload
from durable_actors.http import ActivityApp, HttpRefused, HttpUnavailable, over_http, protocol
from tests.waiting import until

SECRET, OLD = "n" * 32, "o" * 32
QUICK = Retry(attempts=3, first_delay=0.001, never=(LookupError,))
ran = []


@dataclass
class Point:
    x: int


@activity(retry=QUICK)
def shift(point: Point, by: int = 1) -> Point:
    ran.append((current_activity().attempt, current_activity().key))
    return Point(point.x + by)


@activity(retry=QUICK)
async def flaky() -> tuple[str, bool]:
    current = current_activity()
    ran.append((current.attempt, current.key))
    if current.attempt < 3:
        raise OSError("not yet")
    return current.instance_id, current.last_attempt


@activity(retry=QUICK)
def fail(how: str) -> None:
    if how == "checkpoint":
        current_activity().heartbeat(1)
    raise {"key": KeyError("gone"), "later": RetryLater("busy", 3600), "exit": SystemExit()}[how]


@activity(retry=Retry(attempts=2, first_delay=0.001))
def hang() -> None:
    until(lambda: current_activity().cancelled)
    ran.append("stopped")


class Adder:
    @activity
    def add(self, a: int, b: int) -> int:
        return a + b


CALLS = {
    "shift": lambda: shift(Point(1), by=2),
    "flaky": flaky,
    "fail": fail,
    "hang": hang,
    "add": lambda: Adder.add(1, 2),
}
APP = ActivityApp([shift, flaky, fail, hang, Adder()], secret=[SECRET, OLD], max_body_size=2000)


@workflow
async def call(ctx, name, *args):
    return repr(await CALLS[name](*args))


class Gateway:
    """Gives the answers that it was told to, and then lets requests through."""

    def __init__(self):
        self.answers = []

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http" or not self.answers:
            return await APP(scope, receive, send)
        status, headers = self.answers.pop(0)
        await receive()
        await send({"type": "http.response.start", "status": status, "headers": headers.items()})
        await send({"type": "http.response.body"})


@pytest.fixture(scope="module")
def running():
    gateway = Gateway()
    server = uvicorn.Server(uvicorn.Config(gateway, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        gateway.url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            until(lambda: server.started)
            yield gateway
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def gateway(running):
    ran.clear()
    running.answers.clear()
    return running


@pytest.fixture
def connect(gateway, open_engine):
    def connect(url=gateway.url, secret=SECRET, **options):
        code = [shift, flaky, fail, hang, Adder.add]
        return open_engine(call, *over_http(url, code, secret=secret, **options))

    return connect


def failure_of(handle):
    """The activity's failure, and how many attempts it had."""
    with pytest.raises(WorkflowFailed) as caught:
        handle.result(20)
    outer = caught.value.failure
    assert outer.type == ActivityFailed.__name__
    return outer.cause, outer.data["attempts"]


def signed(secret=SECRET, age=0, name="shift"):
    arguments = shift.parameters.pack((Point(1),), {})
    body = msgspec.json.encode(
        protocol.AttemptRequest(name, arguments, "i", "r", "the-key", 7, False)
    )
    return body, {protocol.HEADER: protocol.sign_request(secret.encode(), body, time.time() - age)}


def post(gateway, body, headers):
    return httpx.post(gateway.url, content=body, headers=headers, trust_env=False, verify=False)


@pytest.mark.parametrize("secret", [SECRET, OLD])
def test_typed_values_cross_under_either_secret(connect, secret):
    engine = connect(secret=secret)
    assert engine.start(call("shift")).result(20) == "Point(x=3)"
    assert engine.start(call("add")).result(20) == "3"


def test_attempts_are_numbered_and_share_a_key(connect):
    assert connect().start(call("flaky"), id="one").result(20) == "('one', True)"
    assert ran == [(attempt, ran[0][1]) for attempt in (1, 2, 3)]


@pytest.mark.parametrize(
    "how, kind, attempts",
    [("key", KeyError, 1), ("exit", SystemExit, 3), ("checkpoint", BadValue, 1)],
)
def test_a_failure_keeps_its_type(connect, how, kind, attempts):
    failure, made = failure_of(connect().start(call("fail", how)))
    assert (failure.type, made) == (kind.__name__, attempts)
    assert failure.matches(kind)


@pytest.mark.parametrize("status", [200, 429, 500, 503])
def test_a_busy_server_or_an_unsigned_reply_is_tried_again(connect, gateway, status):
    gateway.answers = [(status, {b"retry-after": b"soon"})]
    assert connect().start(call("shift")).result(20) == "Point(x=3)"
    assert [attempt for attempt, _ in ran] == [2]


@pytest.mark.parametrize("status", [307, 400, 403])
def test_other_statuses_are_final(connect, gateway, status):
    gateway.answers = [(status, {b"location": gateway.url.encode()})]
    failure, attempts = failure_of(connect().start(call("shift")))
    assert failure.matches(HttpRefused)
    assert (failure.data["status"], attempts, ran) == (status, 1, [])


@pytest.mark.parametrize("form", ["seconds", "date", "raised"])
def test_retry_after_delays_the_next_attempt_across_a_restart(connect, gateway, form):
    due = time.time() + 3600
    if form != "raised":
        header = "3600" if form == "seconds" else formatdate(due, usegmt=True)
        gateway.answers = [(429, {b"retry-after": header.encode()})]
    handle = connect().start(call("fail", "later") if form == "raised" else call("shift"))

    def deadlines():
        return [w.next_attempt.timestamp() for w in handle.info().waiting_on if w.next_attempt]

    until(deadlines)
    handle = connect().get(handle.id)
    assert until(deadlines) == [pytest.approx(due, abs=30)]
    assert not ran


def test_a_timeout_is_retried_and_stops_the_activity(connect):
    failure, attempts = failure_of(connect(timeout=0.5).start(call("hang")))
    assert failure.matches(TimedOut)
    assert attempts == 2
    until(lambda: ran == ["stopped", "stopped"])


def test_a_server_that_is_down_is_retried(connect):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        engine = connect(f"http://127.0.0.1:{held.getsockname()[1]}/")
        failure, attempts = failure_of(engine.start(call("shift")))
    assert failure.matches(HttpUnavailable)
    assert attempts == 3


@pytest.mark.parametrize("limit, what", [(10, "request"), (400, "reply")])
def test_the_caller_bounds_both_bodies(connect, limit, what):
    failure, _ = failure_of(connect(max_body_size=limit).start(call("fail", "key")))
    assert failure.matches(BadValue)
    assert what in failure.message


def test_an_unsigned_altered_or_stale_request_is_refused(gateway):
    body, headers = signed()
    stamp, digest = headers[protocol.HEADER].split(",")
    changes = [(b":7", b":8"), (b"the-key", b"another"), (b"shift", b"flaky")]
    for request in [
        (body, {}),
        (body, {protocol.HEADER: b"\xff"}),
        (body, {protocol.HEADER: f"t={int(stamp[2:]) + 1},{digest}"}),
        *((body.replace(*change), headers) for change in changes),
        signed("x" * 32),
        signed(age=400),
        signed(age=-400),
    ]:
        assert post(gateway, *request).status_code == 401
    assert not ran
    assert post(gateway, body, headers).status_code == 200
    assert ran == [(7, "the-key")]


def test_a_large_request_or_an_unknown_activity_is_refused(gateway):
    assert post(gateway, *signed(name="x" * 3000)).status_code == 413
    assert post(gateway, *signed(name="x")).status_code == 404


def test_the_lambda_handler_takes_both_event_formats(gateway):
    body, headers = signed()
    titled = {name.title(): value for name, value in headers.items()}
    first = {"httpMethod": "POST", "headers": titled, "body": body.decode()}
    second = {
        "requestContext": {"http": {"method": "POST"}},
        "headers": headers,
        "body": base64.b64encode(body).decode(),
        "isBase64Encoded": True,
    }
    for event in (first, second):
        reply = msgspec.json.decode(APP.lambda_handler(event)["body"], type=protocol.Reply)
        assert shift.result.unpack(reply.result) == Point(2)
    assert APP.lambda_handler(first | {"headers": None})["statusCode"] == 401
    assert APP.lambda_handler(first | {"body": first["body"] + " "})["statusCode"] == 401
    assert ran == [(7, "the-key")] * 2


def test_unsafe_settings_are_refused_before_anything_is_sent():
    for secret in ("short", [], [SECRET, "short"], None):
        with pytest.raises(BadValue, match="32 bytes"):
            ActivityApp([shift], secret=secret)
    with pytest.raises(BadValue, match="32 bytes"):
        over_http("https://host.invalid", [shift], secret="short")
    with pytest.raises(BadValue, match="allow_plain_http"):
        over_http("http://host.invalid", [shift], secret=SECRET)
    assert over_http("http://host.invalid", [shift], secret=SECRET, allow_plain_http=True)
    with pytest.raises(BadValue, match="heartbeat_timeout"):
        over_http("https://host.invalid", [activity(heartbeat_timeout=1)(shift.fn)], secret=SECRET)


def test_serving_needs_no_httpx():
    program = "import sys, durable_actors.http; assert 'httpx' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_calling_engine_may_have_a_codec(gateway, tmp_path):
    codec = Combined(Encrypt({"k": bytes(32)}, "k"), Offload(tmp_path / "blobs", threshold=0))
    code = [call, *over_http(gateway.url, [shift], secret=SECRET)]
    with Engine(tmp_path / "state", code, codec=codec) as engine:
        assert engine.start(call("shift")).result(20) == "Point(x=3)"
