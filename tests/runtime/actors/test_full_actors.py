"""An inbox or a table that fills the store can be worked off, and stops no other actor."""

import threading
from contextlib import suppress
from itertools import count, islice
from random import Random

import pytest

from durable_actors import Actor, StoreFull, Table, activity, method
from durable_actors.runtime.actors import turns
from durable_actors.runtime.actors.line import ActorLine
from tests.waiting import until

pytestmark = pytest.mark.no_audit

MIB = 1024 * 1024
online = threading.Event()


@pytest.fixture(autouse=True)
def offline():
    online.clear()
    yield
    online.set()


def noise(size):
    return Random(size).randbytes(size)


@activity
def upload(rows: list[bytes]) -> None:
    online.wait(50)


class Box(Actor):
    taken: int = 0
    rows: Table[int, bytes]

    @method
    def put(self, ctx, size: int) -> None:
        self.rows[self.taken] = noise(size)
        self.taken += 1

    @method
    def relay(self, ctx, size: int) -> None:
        ctx.tell(box.put(size))

    @method
    def count(self, ctx, value: bytes = b"") -> None:
        self.taken += 1

    @method
    async def send(self, ctx, value: bytes) -> None:
        await upload([value])
        self.taken += 1

    @method
    async def flush(self, ctx) -> None:
        batch = dict(islice(self.rows.scan(), 100))
        await upload(list(batch.values()))
        for key in batch:
            del self.rows[key]
        if self.rows:
            ctx.tell(self.flush())

    @method(readonly=True)
    def sizes(self, ctx) -> tuple[int, int]:
        return self.taken, len(self.rows)


box, other = Box.at("box"), Box.at("other")


def fill(send):
    with suppress(StoreFull):
        for sent in count():  # noqa: B007
            send()
    return sent


@pytest.mark.parametrize("way", ["ask", "tell", "through another"])
def test_a_table_that_has_filled_the_store_is_uploaded_in_large_batches(open_engine, way):
    engine = open_engine(Box, upload, max_size=4 * MIB)
    call = (other.relay if way == "through another" else box.put)(1_500)
    sent = fill(lambda: (engine.ask if way == "ask" else engine.tell)(call))
    assert sent > 800
    online.set()
    engine.ask(box.flush())
    until(lambda: engine.ask(box.sizes()) == (sent, 0))


@pytest.mark.parametrize("size", [50_000, 200_000])
def test_an_inbox_that_has_filled_the_store_is_worked_off_after_a_restart(open_engine, size):
    engine = open_engine(Box, upload, max_size=8 * MIB, threads=0)
    sent = fill(lambda: engine.tell(box.send(noise(size))))
    assert sent * size > 4 * MIB
    online.set()
    engine = open_engine(Box, upload, max_size=8 * MIB)
    until(lambda: engine.ask(box.sizes()) == (sent, 0))


def test_small_tells_whose_rows_do_not_fit_block_their_actor_alone(open_engine):
    engine = open_engine(Box, max_size=4 * MIB)
    engine.tell(other.count(), delay=0.5)
    engine.tell_many([box.put(10_000)] * 1_000)
    until(lambda: "no room" in engine.actor(box).info().reason)
    until(lambda: engine.ask(other.sizes()) == (1, 0))
    assert 100 < engine.ask(box.sizes())[1] < 1_000
    assert engine.actor(box).info().status == "blocked"
    engine = open_engine(Box, max_size=64 * MIB)
    until(lambda: engine.actor(box).info().status == "idle" and not engine.actor(box).info().inbox)
    assert engine.ask(box.sizes()) == (1_000, 1_000)


@pytest.mark.parametrize("actors", [1, 20])
def test_one_turn_does_not_load_all_the_large_messages_that_are_due(
    open_engine, clock, monkeypatch, actors
):
    fired = []
    monkeypatch.setattr(turns, "_MOST_TIMER_BYTES", 250_000)
    monkeypatch.setattr(ActorLine, "flush", lambda line: fired.append(line.fired))
    boxes, engine = [Box.at(str(n)) for n in range(actors)], open_engine(Box)
    for each in boxes * (20 // actors):
        engine.tell(each.count(noise(100_000)), delay=3_600)
    clock.advance(3_601)
    until(lambda: sum(engine.ask(each.sizes())[0] for each in boxes) == 20)
    assert 0 < max(fired) < 400_000
