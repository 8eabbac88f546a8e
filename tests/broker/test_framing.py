"""Two framers on a simulated link, in virtual time."""

import heapq
import itertools
import random

import pytest

from durable_broker import protocol
from durable_broker.dispatcher import LEASE
from durable_broker.framing import BULK_BYTES, Framer
from durable_broker.protocol import DONE, DRAIN, NOTE, OFFER, REQUEST

LARGE = (REQUEST, 0, bytes(2_000_000))


class Line:
    """Its buffers have no end. Each side reads only every `turn` seconds."""

    def __init__(self, rate, delay=0.05, turn=1e-6):
        self.rate, self.delay, self.turn, self.now = rate, delay, turn, 0.0
        self.sides = [Framer(None, True, lambda: self.now) for _ in range(2)]
        self.got, self.frames, self.longest = [[], []], 0, 0.0
        self._free, self._flight = [0.0, 0.0], []
        self.sides[1].start_pacing()
        self.run()

    def run_for(self, seconds):
        end = self.now + seconds
        self.run(lambda: self.now > end)

    def run(self, until=lambda: False):
        while not until():
            for side, framer in enumerate(self.sides):
                while (frame := framer.next_frame()) is not None:
                    assert len(frame) <= protocol.MAX_FRAME_BYTES
                    crossing = (len(frame) + 100) / self.rate
                    self.frames, self.longest = self.frames + 1, max(self.longest, crossing)
                    self._free[side] = max(self._free[side], self.now) + crossing
                    read_at = ((self._free[side] + self.delay) // self.turn + 1) * self.turn
                    heapq.heappush(self._flight, (read_at, self.frames, 1 - side, frame))
            if not self._flight:
                return
            self.now = self._flight[0][0]
            while self._flight and self._flight[0][0] == self.now:
                _, _, side, frame = heapq.heappop(self._flight)
                self.got[side] += self.sides[side].read(frame)


@pytest.mark.parametrize("rate", [4000, 32_000])
@pytest.mark.parametrize("delay", [0.01, 0.5])
@pytest.mark.parametrize("senders", [[0], [1], [0, 1]], ids=str)
def test_a_slow_link_is_kept_full_and_small_items_pass_a_large_one(rate, delay, senders):
    line, sender = Line(rate, delay), senders[0]
    for each in senders:
        line.sides[each].post([LARGE])
    got = line.got[1 - sender]
    for ticket in range(1, 6):
        line.run_for(5)
        posted = line.now
        line.sides[sender].post([(REQUEST, ticket, b"small")])
        line.run(lambda count=ticket: len(got) == count)
        assert got[-1][1] == ticket
        assert line.now - posted < 5 + 4 * delay
    line.run()
    assert got[-1] == LARGE
    assert line.longest < LEASE / 4
    assert len(LARGE[2]) / line.now > 0.75 * rate


def test_a_backlog_of_small_items_crosses_in_short_frames():
    line, items = Line(4000), [(REQUEST, n, bytes(1000)) for n in range(300)]
    line.sides[0].post(items)
    line.run()
    assert line.got[1] == items
    assert line.longest < LEASE / 4


@pytest.mark.parametrize(("delay", "turn"), [(0.0001, 1e-6), (0.3, 1e-6), (0.0001, 2)])
def test_a_fast_link_soon_has_large_frames_though_it_is_long_or_its_reader_busy(delay, turn):
    line = Line(100e6, delay, turn)
    line.sides[0].post([LARGE] * 10)
    line.run()
    assert len(line.got[1]) == 10
    assert line.frames < 500
    assert line.now < 1 + 16 * 2 * (delay + turn)


def test_a_fast_link_keeps_the_order_of_all_items():
    line, items = Line(100e6, 0.001), [LARGE, (REQUEST, 1, b""), LARGE, (REQUEST, 2, b"")]
    line.sides[0].post(items)
    line.run()
    assert line.got[1] == items


@pytest.mark.parametrize("seed", range(10))
def test_nothing_overtakes_an_item_that_it_depends_on(seed):
    rng, line = random.Random(seed), Line(20_000)
    sizes = [8, 3000, BULK_BYTES, BULK_BYTES + 1, 100_000]
    items = [
        (rng.choice([NOTE, DONE]), b"%d" % rng.randrange(8), rng.randbytes(rng.choice(sizes)))
        for _ in range(40)
    ]
    items[20], items[39] = (OFFER, {}), (DRAIN,)
    for item in items:
        line.sides[0].post([item])
        line.run_for(rng.random())
    line.run()
    places = [line.got[1].index(item) for item in items]
    assert sorted(places) == list(range(40)) != places
    for a, b in itertools.combinations(range(40), 2):
        if b in (20, 39) or items[a][1] == items[b][1]:
            assert places[a] < places[b]
    assert line.sides[0].backlog_bytes == 0


def test_a_side_that_never_sent_a_receipt_gets_plain_parts_in_order():
    framer, items = Framer(None, True), [LARGE, (REQUEST, 1, b"")]
    framer.post(items)
    carried = [
        item for each in iter(framer.next_frame, None) for item in protocol.read_trusted(each)
    ]
    assert {item[0] for item in carried[:-1]} == {protocol.PART}
    assert carried[-1] == items[-1]
