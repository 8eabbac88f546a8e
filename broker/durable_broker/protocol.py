"""The wire format: each ZeroMQ frame is the msgpack array `[VERSION, [item, ...]]`."""

from __future__ import annotations

from typing import Any

import msgpack

VERSION = 1

#: An item is `[kind, *fields]`.
Item = tuple[Any, ...]

# From a consumer.
OFFER = 1  # {name: lane}, {lane: credits}
DONE = 2  # task id, payload or nil for a task that is given up
NOTE = 3  # task id, payload
RETURN = 4  # task id
BYE = 5

# From the broker.
TASK = 20  # task id, name, payload
CANCEL = 21  # task id


def encode(items: list[Item]) -> bytes:
    frame: bytes = msgpack.packb((VERSION, items))
    return frame


def decode(frame: bytes) -> tuple[Item, ...]:
    version, items = msgpack.unpackb(frame, use_list=False)
    if version != VERSION:
        raise ValueError(f"the peer speaks protocol {version}, and we speak {VERSION}")
    return tuple(items)
