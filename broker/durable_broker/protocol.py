"""The wire format, as `broker/README.md` specifies it.

Each ZeroMQ frame is the msgpack array `[VERSION, [item, ...]]`, and each item is
`[kind, *fields]`. Frames are small, so that a slow link still shows signs of life. An item
that does not fit in one is sent as a series of `PART`s.
"""

from __future__ import annotations

from collections.abc import Sequence, Sized
from typing import Any

import msgpack

from durable_broker.errors import Malformed

VERSION = 2

Item = tuple[Any, ...]

# Both ways.
PART = 0  # bytes, is the last
RECEIPT = 8  # how many bytes of frames have been read on this connection, and its age
BULK_PART = 9  # as PART, of another item that is under way at the same time
# From a peer.
HELLO = 1  # {id, consumer, epoch, holding, about, paced}
OFFER = 2  # {lanes, credits, queues, limits, sizes, paused}
DONE = 3  # task id, result or nil
NOTE = 4  # task id, payload
RETURN = 5  # task id
REQUEST = 6  # ticket, payload
BYE = 7
# From the broker.
WELCOME = 20  # {epoch, revoked, max_item, about}
REFUSED = 21  # reason
TASK = 22  # task id, name, token, payload
CANCEL = 23  # task id
ACK = 24  # task id
DRAIN = 25
REPLY = 26  # ticket, payload
AGAIN = 27  # ticket
PROBE = 28

#: An inproc peer receives under the routing id that it sends with, followed by this.
INBOX = b">"

FRAME_BYTES = 256 * 1024
#: What ZeroMQ lets through. A larger frame ends the connection.
MAX_FRAME_BYTES = 2 * FRAME_BYTES
_LOCAL_FRAME_BYTES = 4 * 1024 * 1024
MAX_ITEM_BYTES = 64 * 1024 * 1024
#: Payloads up to this size are bounded by their number alone, and larger ones in bytes too.
SMALL_BYTES = 4 * 1024
#: The most entries in any array or map, and so the most tasks that one consumer can hold.
MAX_ENTRIES = 50_000
_MAX_VALUES = 10 * MAX_ENTRIES

#: Tasks of this lane are fetched ahead of need. One with a rate takes `PROMPT_LANE` instead,
#: since its limit is on when it starts.
AHEAD_LANE, PROMPT_LANE = "short", "long"

_FIELDS: dict[int, list[tuple[type, ...]]] = {
    PART: [(bytes, bool)],
    RECEIPT: [(int, float)],
    BULK_PART: [(bytes, bool)],
    HELLO: [(dict,)],
    OFFER: [(dict,)],
    DONE: [(bytes, bytes), (bytes, type(None))],
    NOTE: [(bytes, bytes)],
    RETURN: [(bytes,)],
    REQUEST: [(int, bytes)],
    BYE: [()],
    WELCOME: [(dict,)],
    REFUSED: [(str,)],
    TASK: [(bytes, str, bytes, bytes)],
    CANCEL: [(bytes,)],
    ACK: [(bytes,)],
    DRAIN: [()],
    REPLY: [(int, bytes)],
    AGAIN: [(int,)],
    PROBE: [()],
}
_SHAPES = {kind: {(int, *fields) for fields in shapes} for kind, shapes in _FIELDS.items()}
#: An array of two, the version, and the mark of an array whose length follows in four bytes.
_FRAME_START = bytes([0x92, VERSION, 0xDD])


class OtherVersion(Malformed):
    def __init__(self, version: int) -> None:
        super().__init__(f"it speaks protocol version {version}, and this side speaks {VERSION}")
        self.version = version


def frame(items: Sequence[Item]) -> bytes:
    data: bytes = msgpack.packb((VERSION, items))
    return data


def frame_of_packed(items: list[bytes]) -> bytes:
    """Like `frame`, for items that are msgpack already."""
    return b"".join([_FRAME_START, len(items).to_bytes(4), *items])


def payload_size(item: Item) -> int:
    return len(item[-1]) if type(item[-1]) is bytes else 0


def take_frame(items: list[Item]) -> memoryview:
    """Take a frame for this same process out of `items`. It ends with its first large item.

    So the reader can stop after that, and no payload is kept once its frame is made.
    """
    end = size = 0
    for item in items:
        end += 1
        if type(item[-1]) is bytes and (size := size + len(item[-1])) > _LOCAL_FRAME_BYTES:
            break
    packer = msgpack.Packer(autoreset=False)  # its own buffer saves a copy
    packer.pack((VERSION, items[:end]))
    del items[:end]
    data: memoryview = packer.getbuffer()
    return data


def read_trusted(data: bytes | memoryview) -> Sequence[Item]:
    """The items of a frame that `frame` made in this same process."""
    items: Sequence[Item] = msgpack.unpackb(data, use_list=False)[1]
    return items


class Decoder:
    """Reads the frames of one connection. It raises only `Malformed`."""

    def __init__(self, max_item: int | None) -> None:
        self._max_item = max_item
        self._parts = {PART: bytearray(), BULK_PART: bytearray()}

    @property
    def partial_bytes(self) -> int:
        """How much has come of the items that are not yet whole."""
        return len(self._parts[PART]) + len(self._parts[BULK_PART])

    def read(self, data: bytes) -> list[Item]:
        message = _unpack(data)
        if type(message) is not tuple or not message or type(message[0]) is not int:
            raise Malformed("a frame does not begin with a protocol version")
        if message[0] != VERSION:
            raise OtherVersion(message[0])
        if len(message) != 2 or type(message[1]) is not tuple:
            raise Malformed("a frame does not hold a list of items")
        items = []
        for item in message[1]:
            if (parts := self._parts.get(_checked(item)[0])) is None:
                items.append(item)
                continue
            parts += item[1]
            if self._max_item is not None and len(parts) > self._max_item:
                raise Malformed(f"an item is over the limit of {self._max_item:,} bytes")
            if item[2]:
                whole, self._parts[item[0]] = _checked(_unpack_large(parts)), bytearray()
                if whole[0] in self._parts:
                    raise Malformed("a part holds another part")
                items.append(whole)
        return items


def _unpack_large(data: bytearray) -> Any:
    """A byte can decode to a map of 64, so a large item must be mostly payload."""
    left = _MAX_VALUES

    def count(container: Sized) -> Sized:
        nonlocal left
        if (left := left - len(container)) < 0:
            raise Malformed(f"an item holds more than {_MAX_VALUES:,} values")
        return container

    return _unpack(data, list_hook=count, object_hook=count)


def _unpack(data: bytes | bytearray, **hooks: Any) -> Any:
    # The bounds keep a few bytes that claim a huge array from reserving room for it.
    most = min(len(data), MAX_ENTRIES)
    try:
        return msgpack.unpackb(data, use_list=False, max_array_len=most, max_map_len=most, **hooks)
    except (ValueError, TypeError, OverflowError, msgpack.UnpackException) as error:
        raise Malformed(f"a frame is not valid msgpack ({type(error).__name__})") from None


def _checked(item: Any) -> Item:
    if type(item) is not tuple or not item or type(item[0]) is not int or item[0] not in _SHAPES:
        raise Malformed("an item is of no known kind")
    if tuple(map(type, item)) not in _SHAPES[item[0]]:
        raise Malformed(f"an item of kind {item[0]} has the wrong fields")
    return item
