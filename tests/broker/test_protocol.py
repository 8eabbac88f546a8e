import contextlib
import random

import msgpack
import pytest

from durable_broker import Route, protocol
from durable_broker.dispatcher import Dispatcher
from durable_broker.errors import Malformed
from durable_broker.framing import Framer
from durable_broker.greetings import Hello
from durable_broker.protocol import DONE, FRAME_BYTES, HELLO, OFFER, PART, Decoder

GOOD_HELLO = {
    "id": "w",
    "consumer": True,
    "epoch": b"",
    "holding": [[b"t", "a", b""]],
    "about": {"build": "1"},
}
GOOD_OFFER = {
    "lanes": {"a": "long"},
    "credits": {"long": 2},
    "queues": ["default"],
    "limits": {"a": [2, [3, 1.5]]},
}
ODDITIES = [None, True, 0, -1, 2**64 - 1, 1e-320, float("nan"), float("inf"), "", "a", "x" * 300]
ODDITIES += [b"", b"x" * 300, [], [[]], {}, {"a": {}}, {b"a": 1}, msgpack.ExtType(1, b"")]
seeds = pytest.mark.parametrize("seed", range(10))


def frames_of(items):
    framer = Framer(None, may_be_slow=False)
    framer.post(items)
    return list(iter(framer.next_frame, None))


def spoil(rng, value):
    """The value with one part of it replaced."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.15:
        return rng.choice(ODDITIES)
    copy = value.copy()
    at = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    copy[at] = spoil(rng, value[at])
    return copy


@seeds
def test_items_of_any_size_come_through_in_bounded_frames(seed):
    rng = random.Random(seed)
    sizes = [0, 1, 1000, 3 * FRAME_BYTES, *(FRAME_BYTES - n for n in (0, 10, 11, 12, 600))]
    items = [(DONE, b"id", rng.randbytes(rng.choice(sizes))) for _ in range(20)]
    frames, decoder = frames_of(items), Decoder(4 * FRAME_BYTES)
    assert max(map(len, frames)) <= protocol.MAX_FRAME_BYTES
    assert [item for frame in frames for item in decoder.read(frame)] == items


@seeds
def test_damaged_bytes_are_read_or_called_malformed(seed):
    rng = random.Random(seed)
    whole = msgpack.packb((HELLO, GOOD_HELLO))
    good = protocol.frame([(OFFER, GOOD_OFFER), (DONE, b"t", None), (PART, whole, True)])
    for _ in range(1000):
        data = bytearray(good)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randint(0, 2)] = rng.randbytes(rng.randint(0, 2))
        with contextlib.suppress(Malformed):
            assert all(type(item[0]) is int for item in Decoder(1000).read(bytes(data)))


@seeds
def test_a_spoilt_hello_or_offer_is_called_malformed_or_does_no_harm(seed):
    rng = random.Random(seed)
    for _ in range(300):
        dispatcher = Dispatcher()
        for n in range(5):
            dispatcher.put(b"%d" % n, Route("a"), b"")
        pair = spoil(rng, [GOOD_HELLO, GOOD_OFFER])
        hello, offer = pair if isinstance(pair, list) and len(pair) == 2 else (pair, pair)
        with contextlib.suppress(Malformed):
            first, *rest = Decoder(None).read(protocol.frame([(HELLO, hello), (OFFER, offer)]))
            dispatcher.handle(dispatcher.join(Hello.read(first[1]))[0], rest)
        dispatcher.assign()
        for kind, _, memo in dispatcher.reports:
            if kind == "recovery":
                Dispatcher().restore(memo, float)


@pytest.mark.parametrize(
    "data", [b"", b"\xdd\xff\xff\xff\xff", b"\xdf\xff\xff\xff\xff", b"\x91" * 100_000], ids=len
)
def test_a_frame_that_claims_a_huge_or_deep_value_is_malformed(data):
    with pytest.raises(Malformed):
        Decoder(None).read(data)


def test_a_large_item_may_not_be_made_of_countless_small_values():
    decoder, item = Decoder(None), (HELLO, {"x": [[{}] * 50_000] * 20})
    with pytest.raises(Malformed, match="more than 500,000 values"):
        [decoder.read(frame) for frame in frames_of([item])]
