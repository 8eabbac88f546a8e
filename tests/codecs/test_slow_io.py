import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from durable_actors import (
    Engine,
    StoreFull,
)
from durable_actors.codecs import Offload
from durable_actors.store.store import Store
from tests.codecs.sample import (
    BIG,
    CODE,
    Gated,
    Slow,
    child,
    files,
    go,
    peek,
    relay,
    timed,
)
from tests.waiting import until, waiting_on


@pytest.mark.parametrize("interruption", ["none", "close", "pause"])
def test_slow_io_stalls_nobody_else_and_the_step_replays(store, blobs, interruption):
    codec = Gated(blobs)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG), id="a")
        assert codec.entered.wait(20)
        assert engine.start(child("x")).result(timeout=10) == "x!"
        assert handle.info().status == "running"
        if interruption == "pause":
            handle.pause()
            handle.resume()
        if interruption != "close":
            codec.gate.set()
            waiting_on(handle, "signal")
    codec.gate.set()
    with Engine(store, CODE, codec=codec) as engine:
        engine.get("a").send(go, "end")
        assert engine.get("a").result().endswith("end")


def test_queries_and_signals_wait_their_turn_with_no_cache(store, blobs):
    with Engine(store, CODE, codec=Slow(blobs, 1000), cache_size=0) as engine:
        handles = engine.start_many([relay(BIG + str(n)) for n in range(5)])
        for n, handle in enumerate(handles):
            assert handle.query(peek) == len(BIG) + 1
            handle.send(go, BIG)
            assert handle.query(peek) == len(BIG) + 1
            assert handle.result() == f"{BIG}{n}!{BIG}"
            assert handle.query(peek) == len(BIG) + 1


def test_a_step_that_is_terminated_while_it_offloads_leaves_no_command(store, blobs):
    codec = Gated(blobs)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG))
        assert codec.entered.wait(20)
        handle.terminate()
        codec.gate.set()
        assert handle.info().status == "terminated"
        assert not [event for event in handle.history() if event.name == "echo"]
        until(lambda: codec.deleted)
        handle.purge()
        until(lambda: not files(blobs))


def test_a_failed_commit_does_not_lose_an_offloaded_step(store, blobs, monkeypatch):
    codec, commit, failures = Gated(blobs), Store.commit, [StoreFull("no room")]

    def fail_once(self, *arguments):
        if failures and codec.gate.is_set():
            self.rollback()
            raise failures.pop()
        return commit(self, *arguments)

    monkeypatch.setattr(Store, "commit", fail_once)
    with Engine(store, CODE, codec=codec) as engine:
        handle = engine.start(timed(BIG))
        assert codec.entered.wait(20)
        handle.send(go, "end")
        codec.gate.set()
        assert handle.result(timeout=10).endswith("end")
        assert not failures


@pytest.mark.no_audit  # it would fetch blobs on the loop's thread, and wait at the gate
def test_a_query_that_waits_for_a_blob_outlasts_a_failed_commit(store, blobs, monkeypatch):
    codec, commit, get = Offload(blobs, threshold=1000), Store.commit, Offload.get
    entered, gate = threading.Event(), threading.Event()

    def gated_get(codec, reference):
        entered.set()
        gate.wait(20)
        return get(codec, reference)

    def failing_for_the_signal(store, urgency):
        if not store._pending.logs:
            return commit(store, urgency)
        store.rollback()
        raise StoreFull("no room")

    with Engine(store, CODE, codec=codec) as engine:
        waiting_on(engine.start(relay(BIG), id="a"), "signal")
    monkeypatch.setattr(Offload, "get", gated_get)
    with ThreadPoolExecutor() as pool, Engine(store, CODE, codec=codec) as engine:
        handle = engine.get("a")
        answer = pool.submit(handle.query, peek)
        assert entered.wait(20)
        monkeypatch.setattr(Store, "commit", failing_for_the_signal)
        with pytest.raises(StoreFull):
            handle.send(go, "lost")
        gate.set()
        assert answer.result(10) == len(BIG)
