"""A replay decodes and fetches its history bit by bit, so that it holds nobody up."""

from collections import Counter

import pytest

from durable_actors import Engine, workflow
from durable_actors.codecs import Encrypt, Offload
from durable_actors.hosts.offline import Offline
from durable_actors.runtime.background.code_check import CodeCheck
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.instances import replays
from durable_actors.runtime.turn import loading, pacing
from tests.codecs.sample import KEYS
from tests.waiting import until

pytestmark = pytest.mark.no_audit

log = []


@workflow
async def collect(ctx) -> int:
    total = 0
    ctx.on_query("total", lambda: total)
    while part := await ctx.receive("part"):
        log.append("step")
        total += len(part)
    return total


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE", 0)
    monkeypatch.setattr(pacing, "LEAST_SLICE", 0)
    monkeypatch.setattr(replays, "AHEAD", 5)
    monkeypatch.setattr(replays, "MOST_FETCHED", 3)
    monkeypatch.setattr(loading, "EVENTS_PER_TURN", 100)
    monkeypatch.setattr(loading, "LEAST_EVENTS", 1)
    monkeypatch.setattr(CodeCheck, "due", lambda check: float("inf"))


def fill(store, codec, size, is_closed):
    with Engine(store, [collect], codec=codec) as engine:
        handle = engine.start(collect(), id="a")
        for number in range(1, 61):
            handle.send("part", bytes([number]) * size)
            handle.query("total")
        if is_closed:
            handle.send("part", b"")
            handle.result()
    log.clear()


@pytest.mark.parametrize("is_closed", [False, True])
def test_it_is_decoded_over_many_turns(store, is_closed, monkeypatch):
    fill(store, codec := Encrypt(KEYS, "old"), 10, is_closed)
    decode, turns = Encrypt.decode, Counter()
    with Engine(store, [collect], codec=codec) as engine:
        batch = engine._parts.driver.loop.services.batch

        def counted(*arguments):
            turns[batch.now.elapsed] += 1
            return decode(*arguments)

        monkeypatch.setattr(Encrypt, "decode", counted)
        assert engine.get("a").query("total") == 600
    assert turns.total() >= 60
    assert max(turns.values()) < 20


@pytest.mark.parametrize("is_closed", [False, True])
def test_only_the_next_blobs_are_fetched_and_each_once(store, blobs, is_closed, monkeypatch):
    fill(store, codec := Offload(blobs, threshold=1000), 2000, is_closed)
    get = Offload.get
    monkeypatch.setattr(Offload, "get", lambda *given: log.append("get") or get(*given))
    with Engine(store, [collect], codec=codec) as engine:
        assert engine.get("a").query("total") == 120_000
        until(lambda: engine.status().cache.count == (not is_closed))
    assert Counter(log) == {"get": 60, "step": 60}
    assert "get" * 4 not in "".join(log)


def test_only_a_few_replays_are_in_memory_at_once(store, blobs, monkeypatch):
    codec, names, most = Offload(blobs, threshold=1000), [f"n{n}" for n in range(12)], []
    with Engine(store, [collect], codec=codec) as engine:
        for handle in engine.start_many({name: collect() for name in names}):
            for _ in range(3):
                handle.send("part", bytes(2000))
                handle.query("total")
    with Offline(store, codec=codec) as offline:
        for name in names:
            offline.get(name).send("part", b"")
    monkeypatch.setattr(pacing, "SEATS", 2)
    tidy = Cache.tidy

    def counted(cache):
        most.append(sum(bool(getattr(each, "unfinished", None)) for each in cache.live.values()))
        tidy(cache)

    monkeypatch.setattr(Cache, "tidy", counted)
    with Engine(store, [collect], codec=codec) as engine:
        assert [engine.get(name).result(20) for name in names] == [6000] * 12
    assert max(most) == 2
