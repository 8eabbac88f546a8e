"""The two items in which a peer describes itself, and the checks that they must pass."""

from __future__ import annotations

from typing import Any, NamedTuple

from durable_broker.errors import Malformed
from durable_broker.protocol import MAX_ENTRIES

MAX_TEXT = 255
MAX_LANES = 8
MAX_ABOUT = 16

#: How many at once, and how many in how many seconds. None is no limit.
Limits = tuple[int | None, tuple[int, float] | None]


class Hello(NamedTuple):
    #: The same on every connection of one peer.
    id: str
    consumer: bool
    #: The epoch of the broker that last welcomed it, or nothing.
    epoch: bytes
    #: The tasks that it runs or has results for: id, name and token.
    holding: tuple[tuple[bytes, str, bytes], ...]
    about: dict[str, str]

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Hello:
        hello = cls(*(fields.get(name) for name in cls._fields))  # type: ignore[arg-type]
        _require(
            _is_text(hello.id)
            and type(hello.consumer) is bool
            and type(hello.epoch) is bytes
            and type(hello.holding) is tuple
            and all(_is_claim(claim) for claim in hello.holding)
            and type(hello.about) is dict
            and len(hello.about) <= MAX_ABOUT
            and all(map(_is_text, [*hello.about, *hello.about.values()])),
            "hello",
        )
        return hello


class Offer(NamedTuple):
    #: The lane of each task name.
    lanes: dict[str, str]
    #: How many tasks of each lane it will hold at once.
    credits: dict[str, int]
    #: None is every queue.
    queues: tuple[str, ...] | None = None
    limits: dict[str, Limits] = {}  # noqa: RUF012
    #: For some lanes, how many bytes of payloads it will hold at once.
    sizes: dict[str, int] = {}  # noqa: RUF012
    #: The names of which it takes no more tasks for now.
    paused: tuple[str, ...] = ()

    @classmethod
    def read(cls, fields: dict[str, Any]) -> Offer:
        fields = {"sizes": {}, "paused": (), **fields}
        offer = cls(*(fields.get(name) for name in cls._fields))  # type: ignore[arg-type]
        _require(
            all(type(table) is dict for table in (offer.lanes, offer.credits, offer.limits))
            and (offer.queues is None or type(offer.queues) is tuple)
            and all(map(_is_text, [*offer.lanes, *offer.lanes.values(), *(offer.queues or ())]))
            and len(offer.credits) <= MAX_LANES
            and all(type(count) is int and count >= 0 for count in offer.credits.values())
            and sum(offer.credits.values()) <= MAX_ENTRIES
            and all(name in offer.lanes and _are_limits(of) for name, of in offer.limits.items())
            and type(offer.sizes) is dict
            and all(lane in offer.credits and type(n) is int for lane, n in offer.sizes.items())
            and type(offer.paused) is tuple
            and len(offer.paused) <= len(offer.lanes)
            and all(_is_text(name) and name in offer.lanes for name in offer.paused),
            "offer",
        )
        return offer


def _require(condition: bool, what: str) -> None:
    if not condition:
        raise Malformed(f"its {what} is not as the protocol specifies")


def _is_text(text: object) -> bool:
    return type(text) is str and len(text) <= MAX_TEXT


def _is_claim(claim: Any) -> bool:
    return (
        type(claim) is tuple
        and tuple(map(type, claim)) == (bytes, str, bytes)
        and all(len(field) <= MAX_TEXT for field in claim)
    )


def _are_limits(limits: Any) -> bool:
    if type(limits) is not tuple or len(limits) != 2:
        return False
    at_once, rate = limits
    return (at_once is None or (type(at_once) is int and at_once > 0)) and (
        rate is None
        or (
            type(rate) is tuple
            and tuple(map(type, rate)) in ((int, float), (int, int))
            and rate[0] > 0
            and 0 < rate[1] <= 1e10
        )
    )
