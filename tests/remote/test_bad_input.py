"""Requests and results that no client or worker of ours would send."""

import contextlib
import queue
import threading
from dataclasses import dataclass
from random import Random

import msgpack
import pytest

from durable_actors import BadValue, DurableError, Signal, activity, links, workflow
from durable_actors.client import arguments
from durable_actors.model import requests, tasks, wire
from durable_actors.model.events import SignalReceived
from durable_actors.model.failures.failure import Failure
from durable_actors.model.values import ANY
from durable_actors.worker.executor import Executor
from durable_broker import Requester
from tests.waiting import until
from tests.workflow.scene import echo

ODD = [
    *(None, True, -1, 0, 1, 2, 2**32, 2**62, 2**64 - 1, 1e300, float("nan"), float("inf")),
    *("", "it", "\0", "x" * 600, "replace", b"", b"\xc1", b"\x91" * 2000, b"x" * 12, [], {}),
    *([[]], {"a": "b"}, ANY.pack("\udc80"), ANY.pack({"\udc80": 1}), msgpack.ExtType(3, b"x")),
]


@dataclass
class Part:
    size: int

    def __post_init__(self):
        if self.size < 0:
            raise ValueError("no such file: \udc80")


@activity
def measure() -> Part:
    return Part(1)


@workflow
async def typed(ctx, parts: dict[str, Part]):
    return await ctx.receive(Signal("go", Part))


@workflow
async def measured(ctx):
    return await measure()


@workflow
async def healthy(ctx):
    return await echo(1)


def samples(ref):
    signal = SignalReceived("go", ANY.pack({"size": 1}))
    start = arguments.Starting([("it", typed({"a": Part(1)}))], "replace").request
    plain = (requests.Describe, requests.ListRuns, requests.Cancel, requests.Resume, requests.Purge)
    return [
        start,
        requests.Start(start.instances, "same", 1.0, signal),
        requests.Lookup("it"),
        requests.ListInstances(["running"], "typed", 0.0, 1e10, 5),
        requests.ListWorkers(),
        requests.DrainWorkers("a", "b"),
        requests.AwaitOutcome(ref, b"t"),
        requests.PeekOutcome(ref, b"t"),
        requests.ReadHistory(ref, 1, 0),
        requests.Send(ref, signal, "key"),
        requests.Terminate(ref, "why"),
        *(kind(ref) for kind in plain),
    ]


def scramble(random, data):
    at = random.randrange(len(data) + 1)
    return data[:at] + random.randbytes(random.randrange(3)) + data[at + random.randrange(3) :]


def distort(random, value):
    """Change one part of a decoded message."""
    if isinstance(value, list | dict) and value and random.random() < 0.95:
        at = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[at] = distort(random, value[at])
        return value
    if isinstance(value, bytes) and random.random() < 0.5:
        return scramble(random, value)
    return random.choice(ODD)


def spoil(random, data):
    if random.random() < 0.2:
        return scramble(random, data)
    return msgpack.packb(distort(random, msgpack.unpackb(data)))


@pytest.fixture
def ask(site):
    """Sends bytes as a request, and returns the queue that gets the answer."""
    link, release = links.open_link(site.place, None)
    requester = Requester(link.wake, "the engine", 20)
    thread = threading.Thread(target=link.run, args=[requester])
    thread.start()

    def ask(payload):
        answers = queue.SimpleQueue()
        requester.ask(payload, answers.put)
        return answers

    yield ask
    link.stop()
    thread.join()
    release()


def test_every_request_comes_back_from_its_bytes():
    for request in samples(requests.Ref(1, 1.5)):
        assert wire.decode_request(wire.encode_request(request, b"r" * 12)) == (request, b"r" * 12)


@pytest.mark.parametrize("seed", range(3))
def test_the_request_decoder_raises_only_bad_value(seed):
    random, valid = (
        Random(seed),
        [wire.encode_request(each, b"r" * 12) for each in samples(requests.Ref(1, 1.5))],
    )
    for _ in range(10_000):
        with contextlib.suppress(BadValue):
            decoded = wire.decode_request(spoil(random, random.choice(valid)))
            assert repr(wire.decode_request(wire.encode_request(*decoded))) == repr(decoded)


@pytest.mark.parametrize("seed", range(3))
def test_bad_requests_never_stop_the_engine(site, ask, seed):
    random, engine = Random(seed), site.open(typed, healthy, echo, threads=1)
    for _ in range(40):
        valid = samples(engine.start(typed({}))._ref)
        for request in random.choices(valid, k=60):
            ask(spoil(random, wire.encode_request(request, None)))
        ask(wire.encode_request(requests.ListWorkers(), None)).get(timeout=20)
    assert engine.start(healthy()).result(20) == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: workflow.named("typed")({"\udc80": 1}),
        lambda: workflow.named("typed")({"a": {"size": -1}}),
        lambda: workflow.named("typed")({}, **{"\udc80": 1}),
    ],
)
def test_the_refusal_of_text_that_is_not_utf8_reaches_the_client(site, call):
    site.open(typed)
    with pytest.raises(BadValue):
        site.client(timeout=5).start(call())


@pytest.mark.parametrize(
    "bad",
    [requests.Start([requests.NewInstance("a", "x" * 256, b"")]), requests.DrainWorkers()],
    ids=["a huge workflow name", "a drain of nothing in particular"],
)
def test_the_decoder_repeats_the_clients_checks(bad):
    with pytest.raises(BadValue):
        wire.decode_request(wire.encode_request(bad, None))


@pytest.mark.parametrize("seed", range(3))
def test_bad_results_never_stop_the_engine(site, monkeypatch, seed):
    def finish(executor, attempt, ending, at_once=False):
        valid = random.choice([ending, Failure.of(OSError(2, "no")), ANY.pack({"size": -1})])
        executor._consumer.note(attempt.task_id, random.randbytes(4))
        executor._consumer.finish(attempt.task_id, spoil(random, tasks.encode(valid)))
        del executor.held[attempt.task_id]
        executor._wake()

    random, engine, client = Random(seed), site.open(measured, healthy), site.client()
    with monkeypatch.context() as patch:
        patch.setattr(Executor, "_finish", finish)
        worker = site.worker(measure, threads=1)
        for handle in client.start_many([measured() for _ in range(150)]):
            with contextlib.suppress(DurableError):
                handle.result(20)
            assert handle.info().status != "running"
            assert list(handle.history())
        until(lambda: not worker.status().tasks)
    site.worker(echo)
    assert engine.start(healthy()).result(20) == 1
