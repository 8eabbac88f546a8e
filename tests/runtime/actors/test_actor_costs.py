"""What a call costs, in counts of work and never in time."""

import gc
import threading

import pytest

from durable_actors import Actor, Context, Table, method
from durable_actors.model.actor_requests import NOBODY
from durable_actors.runtime.actors import line
from durable_actors.runtime.hosting.cache import Cache
from durable_actors.runtime.tables.actors.table_rows import TableRows
from durable_actors.runtime.turn import pacing
from durable_actors.workflow.machine import Transaction
from tests.waiting import until


class Tally(Actor):
    counts: Table[str, int]

    @method
    def add(self, ctx: Context, word: str) -> int:
        self.counts[word] = self.counts.get(word, 0) + 1
        return self.counts[word]


def test_a_def_method_leaves_nothing_for_the_collector(open_engine):
    def transactions():
        return sum(type(each) is Transaction for each in gc.get_objects())

    engine = open_engine(Tally)
    gc.disable()
    try:
        before = transactions()
        assert [engine.ask(Tally.at("it").add("a")) for _ in range(3)] == [1, 2, 3]
        assert transactions() <= before
    finally:
        gc.enable()


def test_a_row_that_is_read_and_then_written_is_fetched_once(open_engine, monkeypatch):
    engine, fetched, get = open_engine(Tally), [], TableRows.get
    engine.ask(Tally.at("it").add("a"))
    monkeypatch.setattr(TableRows, "get", lambda *given: fetched.append(given) or get(*given))
    assert [engine.ask(Tally.at("it").add(word)) for word in "abab"] == [2, 1, 3, 2]
    assert len(fetched) == 4


@pytest.fixture
def one_step_a_lane(monkeypatch):
    monkeypatch.setattr(pacing, "SLICE", 0)
    monkeypatch.setattr(pacing, "LEAST_SLICE", 0)


def test_a_sender_that_outruns_the_loop_is_slowed(open_engine, one_step_a_lane, monkeypatch):
    monkeypatch.setattr(pacing, "CROWD", 10)
    engine = open_engine(Tally)
    waiting, most = engine._parts.driver.loop.services.pacing._waiting, 0
    for batch in range(10):
        engine.tell_many(Tally.at(f"{batch}-{n}").add("a") for n in range(20))
        most = max(most, len(waiting))
    assert most <= 30
    assert [engine.ask(Tally.at(f"{batch}-19").add("a")) for batch in range(10)] == [2] * 10


@pytest.mark.parametrize("is_ask", [True, False])
def test_a_flood_of_tells_holds_up_only_its_like(open_engine, one_step_a_lane, is_ask):
    order = []

    class Door(Actor):
        @method
        def knock(self, ctx: Context) -> None:
            order.append(self.id)
            if len(order) == 2:
                sender.start()
                until(lambda: engine._parts.driver.loop.requests)

    class Gate(Door): ...

    engine = open_engine(Door, Gate)
    send, kind = (engine.ask, Door) if is_ask else (engine.tell, Gate)
    sender = threading.Thread(target=send, args=[kind.at("x").knock()])
    engine.tell_many(Door.at(str(n)).knock() for n in range(50))
    until(lambda: len(order) == 51)
    sender.join()
    assert order.index("x") < 5


def test_a_turn_holds_only_so_many_bytes_of_state(open_engine, monkeypatch):
    class Album(Actor):
        photo: bytes = b""
        views: int = 0

        @method
        def view(self, ctx: Context) -> int:
            self.photo, self.views = self.photo or bytes(50_000), self.views + 1
            return self.views

    albums, live, written = [Album.at(str(n)) for n in range(60)], [], []
    engine = open_engine(Album, cache_memory=0)
    for each in albums:
        engine.ask(each.view())
    flush = Cache.flush

    def counted(cache):
        live.append(len(cache.live))
        written.append(getattr(cache.live.get(NOBODY.number), "written", 0))
        flush(cache)

    monkeypatch.setattr(pacing, "LEAST_SLICE", 0)
    monkeypatch.setattr(pacing, "MOST_PER_TURN", 5)
    monkeypatch.setattr(pacing, "PER_TURN", 5)
    monkeypatch.setattr(line, "_MOST_LOADED", 200_000)
    monkeypatch.setattr(line, "_MOST_WRITTEN", 200_000)
    monkeypatch.setattr(Cache, "flush", counted)
    engine.tell_many(each.view() for each in albums)
    assert [engine.ask(each.view()) for each in albums] == [3] * 60
    assert max(live) < 20 and max(written) < 400_000
