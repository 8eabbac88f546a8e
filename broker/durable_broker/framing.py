"""One side of a connection between processes: items become frames, and frames items.

There is no I/O here. Items wait until the *window* has room, so the order in which they leave
is still ours to choose. Large ones wait in a *bulk* queue. Once that has held up the others for a
moment, the two queues take turns. No item ever overtakes one about the same task or request,
and none in the bulk queue overtakes any other.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable
from time import monotonic

import msgpack

from durable_broker import protocol
from durable_broker.protocol import Decoder, Item

#: A frame of this size gets a receipt at once. Smaller ones share one, up to half a window.
RECEIPT_BYTES = 1024
MIN_WINDOW, MAX_WINDOW = 8 * 1024, 16 * 1024 * 1024
#: That of a link within one machine, where a receipt comes back at once.
LOCAL_WINDOW = 2 * 1024 * 1024
_MIN_FRAME = 2 * 1024
#: How long data may queue on the way, beyond two round trips.
_QUEUE_SECONDS = 0.5
_MAX_RECEIPTS = 4096
#: An item with a larger payload is bulk.
BULK_BYTES = 32 * 1024
#: For this long the bulk queue keeps its place, so a fast link keeps the order of all items.
_PATIENCE = 0.25
_NEVER = float("inf")


def _subject(item: Item) -> object:
    """Its task id or ticket. Items that have neither are about their kind."""
    return item[1] if len(item) > 1 and type(item[1]) in (bytes, int) else (item[0],)


class _Window:
    """How much may be on its way to the other side, as judged from that side's receipts.

    Whatever is handed to ZeroMQ queues up in buffers that nothing can overtake, and a frame that
    takes half a lease to cross ends the connection. So the window is about what the link has
    lately carried in a moment, and a frame is a fraction of the window.
    """

    def __init__(self, least: int, most: int, clock: Callable[[], float]) -> None:
        self._least, self._most, self._size = least, most, least
        self._clock = clock
        self._sent = self._received = 0
        #: For each frame on its way: the total that was sent with it, and when.
        self._flight: deque[tuple[int, float]] = deque()
        #: For each recent receipt: when it was written, and the total that was received before it.
        #: That is by the receiver's clock, as receipts that queue behind its data come in bursts.
        self._receipts: deque[tuple[float, int]] = deque()
        self._round_trip = float("inf")
        self._was_full = self._has_news = False

    @property
    def frame_bytes(self) -> int:
        return min(max(self._size // 8, _MIN_FRAME), protocol.FRAME_BYTES)

    @property
    def in_flight(self) -> int:
        return self._sent - self._received

    @property
    def progress(self) -> tuple[int, int]:
        return self._sent, self._received

    def has_room(self) -> bool:
        """Ask only when there is something to send."""
        # A window that was not used up says nothing about the link.
        if self._has_news and self._was_full:
            self._resize()
        self._has_news = False
        self._was_full = self._sent - self._received >= self._size
        return not self._was_full

    def on_sent(self, size: int, is_timed: bool) -> None:
        self._sent += size
        if is_timed and size >= RECEIPT_BYTES:  # the receipt for a smaller one may be put off
            self._flight.append((self._sent, self._clock()))

    def on_receipt(self, total: int, written: float) -> None:
        if not self._received < total <= self._sent:
            return
        now = self._clock()
        while self._flight and self._flight[0][0] <= total:
            self._round_trip = min(self._round_trip, now - self._flight.popleft()[1])
        self._receipts.append((written, self._received))
        self._received, self._has_news = total, True
        span = _QUEUE_SECONDS + (2 * self._round_trip if self._round_trip < float("inf") else 0)
        while self._receipts[0][0] < written - span or len(self._receipts) > _MAX_RECEIPTS:
            self._receipts.popleft()

    def _resize(self) -> None:
        size = self._received - self._receipts[0][1]
        if self._sent - self._received < RECEIPT_BYTES and size > self._size - RECEIPT_BYTES:
            # It all went through in a moment, so the window or a busy receiver set the pace.
            size = max(size, 2 * self._size)
        self._size = min(max(size, self._least), self._most)


class _Queue:
    def __init__(self, part_kind: int) -> None:
        self._part_kind = part_kind
        #: Each with its place in the order of posting, and the size of its payload. It stays
        #: until its last part has left.
        self.items: deque[tuple[int, Item, int]] = deque()
        self.payload_bytes = 0
        #: What is left of the first item, once it has been found too large for a frame.
        self._rest: memoryview | None = None
        self._pack = msgpack.Packer(buf_size=1024).pack

    @property
    def first(self) -> float:
        return self.items[0][0] if self.items else _NEVER

    def take(self, room: int, before: float) -> tuple[bytes, list[Item]]:
        """A frame of about `room` bytes at most, and the items that it completes."""
        items, packed, taken, left = self.items, list[bytes](), list[Item](), room
        while self._rest is None and items and items[0][0] < before:
            _, item, size = items[0]
            if packed and size > left:
                break
            # A packer keeps its buffer, so the lasting one gets only small items.
            data = self._pack(item) if size <= BULK_BYTES else msgpack.packb(item)
            if len(data) <= left:
                left -= len(data)
                packed.append(data)
                taken.append(items.popleft()[1])
                self.payload_bytes -= size
            elif packed:
                break
            else:
                self._rest = memoryview(data)
        if self._rest is None:
            return protocol.frame_of_packed(packed), taken
        part, rest = self._rest[:room], self._rest[room:]
        self._rest = rest or None
        frame = protocol.frame([(self._part_kind, part, not rest)])
        if rest:
            return frame, []
        _, item, size = items.popleft()
        self.payload_bytes -= size
        return frame, [item]


class Framer:
    def __init__(
        self, max_item: int | None, may_be_slow: bool, clock: Callable[[], float] = monotonic
    ) -> None:
        """A link that cannot be slow has a fixed window, and no bulk queue."""
        self._decoder = Decoder(max_item)
        sizes = (MIN_WINDOW, MAX_WINDOW) if may_be_slow else (LOCAL_WINDOW, LOCAL_WINDOW)
        self._window = _Window(*sizes, clock)
        self._may_be_slow = may_be_slow
        self._clock, self._began = clock, clock()
        #: Whether the other side knows receipts and bulk parts.
        self._is_paced = False
        self._read = self._receipted = 0
        self._is_holding = False
        #: What goes out next whatever the window says.
        self._urgent: dict[int, Item] = {}
        self._main, self._bulk = _Queue(protocol.PART), _Queue(protocol.BULK_PART)
        self._bulk_subjects = Counter[object]()
        self._bulk_since = 0.0
        self._is_bulks_turn = self._has_offered = False
        self._posted = 0

    @property
    def backlog_bytes(self) -> int:
        return self._main.payload_bytes + self._bulk.payload_bytes

    @property
    def backlog_items(self) -> int:
        return len(self._main.items) + len(self._bulk.items)

    @property
    def unread_bytes(self) -> int:
        """What waits for the other side, here and on the way."""
        return self.backlog_bytes + (self._window.in_flight if self._is_paced else 0)

    @property
    def progress(self) -> tuple[int, int]:
        """How many bytes of frames have been sent, and how many the other side has read."""
        return self._window.progress

    @property
    def partial_bytes(self) -> int:
        return self._decoder.partial_bytes

    @property
    def has_work(self) -> bool:
        return bool(self._urgent or self._main.items or self._bulk.items)

    def start_pacing(self) -> None:
        """The first receipt tells the other side to do the same."""
        self._is_paced = True
        self._send_receipt()

    def hold(self, is_holding: bool) -> None:
        """While it gets no receipts, the other side sends one window and no more."""
        was_holding, self._is_holding = self._is_holding, is_holding
        if was_holding and not is_holding and self._is_paced:
            self._send_receipt()

    def read(self, frame: bytes) -> list[Item]:
        """The items that a frame completes. Raises `Malformed`."""
        self._read += len(frame)
        items = self._decoder.read(frame)
        if receipts := [item for item in items if item[0] == protocol.RECEIPT]:
            self._is_paced = True
            self._window.on_receipt(*receipts[-1][1:])
            items = [item for item in items if item[0] != protocol.RECEIPT]
        is_due = len(frame) >= RECEIPT_BYTES or self._read - self._receipted >= MIN_WINDOW // 2
        if self._is_paced and is_due and not self._is_holding:
            self._send_receipt()
        return items

    def probe(self) -> None:
        self._urgent[protocol.PROBE] = (protocol.PROBE,)

    def post(self, items: Iterable[Item]) -> None:
        may_overtake = self._may_be_slow and self._is_paced
        for item in items:
            size = protocol.payload_size(item)
            queue = self._main
            if may_overtake and (size > BULK_BYTES or (self._bulk.items and self._follows(item))):
                if not self._bulk.items:
                    self._bulk_since = self._clock()
                queue = self._bulk
                self._bulk_subjects[_subject(item)] += 1
            self._posted += 1
            queue.items.append((self._posted, item, size))
            queue.payload_bytes += size
            if item[0] == protocol.OFFER:
                self._has_offered = True

    def next_frame(self, is_closing: bool = False) -> bytes | None:
        """The frame to send now, if any. A side that closes cannot wait for receipts."""
        if self._urgent:
            frame = protocol.frame(list(self._urgent.values()))
            self._urgent.clear()
        elif self.has_work and (is_closing or not self._is_paced or self._window.has_room()):
            frame = self._take()
        else:
            return None
        self._window.on_sent(len(frame), is_timed=self._is_paced)
        return frame

    def _send_receipt(self) -> None:
        self._receipted = self._read
        self._urgent[protocol.RECEIPT] = protocol.RECEIPT, self._read, self._clock() - self._began

    def _follows(self, item: Item) -> bool:
        """Whether a small item has to stay behind what is in the bulk queue."""
        # A connection's first offer says that all has been said about earlier tasks.
        is_first_offer = item[0] == protocol.OFFER and not self._has_offered
        is_last_word = item[0] in (protocol.DRAIN, protocol.BYE)
        return is_first_offer or is_last_word or _subject(item) in self._bulk_subjects

    def _take(self) -> bytes:
        main, bulk, room = self._main, self._bulk, self._window.frame_bytes
        if main.first < bulk.first:
            frame, taken = main.take(room, before=bulk.first)
        elif main.items and not self._is_bulks_turn and self._is_bulk_in_the_way():
            self._is_bulks_turn = True
            frame, taken = main.take(room, before=_NEVER)
        else:
            self._is_bulks_turn = False
            frame, taken = bulk.take(room, before=main.first)
            for subject in map(_subject, taken):
                self._bulk_subjects[subject] -= 1
                if not self._bulk_subjects[subject]:
                    del self._bulk_subjects[subject]
        return frame

    def _is_bulk_in_the_way(self) -> bool:
        return self._clock() - self._bulk_since > _PATIENCE
