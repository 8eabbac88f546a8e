"""What a hosted run shows of itself: tags, memo, progress, streams, notes and unread signals."""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace
from temporalio import workflow

from durable_actors.model import events, labels
from durable_actors.model.info import Wait
from durable_actors.temporal import payloads
from durable_actors.temporal.payloads import Carried, InstanceView

_MAX_NOTES = 50
#: The size of a page of a stream, and what each item adds to its value.
_PAGE_BYTES, _ITEM_BYTES = 1_000_000, 5
#: Temporal's memo has a limit of 2 MiB, so it takes only this much of signals that have no place.
_LEFT_BYTES = 1_000_000
_SHOWN = (events.ProgressSet, events.TagsSet, events.MemoSet, events.Noted, events.SignalSetAside)

log = logging.getLogger("durable_actors.engine")


class RunMetadata:
    def __init__(self, carried: Carried) -> None:
        self._view, self._streams = carried.view, carried.streams
        self._signals = 0
        #: Signals that nothing has taken, by number. Those that were set aside are among them.
        self.unread: dict[int, events.SignalReceived] = {}
        self._set_aside: set[int] = set()
        #: Those that handlers have taken, and that a failure may yet return.
        self._handled: dict[int, events.SignalReceived] = {}
        #: The places of the signals that are on their way to the machine, and of those it has had.
        self._coming: deque[int | None] = deque()
        self._places: dict[int, int | None] = {}
        #: Those that were validated, and so differ from what their places hold.
        self._changed: set[int] = set()
        self.routes: dict[type, Callable[[Any], None]] = {
            events.ProgressSet: self._progress,
            events.TagsSet: self._tags,
            events.MemoSet: self._memo,
            events.Published: self._publish,
            events.Noted: lambda event: self.note(event.text),
            events.SignalTaken: self._taken,
            events.SignalSetAside: self._put_aside,
            events.SignalReturned: self._returned,
        }

    def view(self, waits: list[Wait]) -> InstanceView:
        unread: Counter[str] = Counter()
        aside: Counter[str] = Counter()
        for number, signal in self.unread.items():
            (aside if number in self._set_aside else unread)[signal.name] += 1
        return replace(self._view, waits=waits, unread=unread, set_aside=aside)

    def page(self, stream: str, start: int) -> list[bytes]:
        page: list[bytes] = []
        size = 0
        for value in self._streams.get(stream, [])[start:]:
            size += len(value) + _ITEM_BYTES
            if page and size > _PAGE_BYTES:
                break
            page.append(value)
        return page

    def store(self) -> None:
        """Put the view in Temporal's memo, where it can be read without a worker."""
        workflow.upsert_memo({payloads.MEMO: payloads.write(self.view([]))})

    def close(self, closed: events.Closed) -> None:
        """Store the view of an instance that ends here."""
        self._view.reason = closed.reason
        self._view.left = self._left()
        if closed.has_undos_left:
            self._view.tags = {**self._view.tags, labels.UNDO_TAG: "failed"}
        self.store()

    def _left(self) -> list[int | events.SignalReceived]:
        left: list[int | events.SignalReceived] = []
        room, following = _LEFT_BYTES, None
        for number, signal in self.unread.items():
            place, size = self._places[number], len(signal.name) + len(signal.value) + 8
            if (place is None or number in self._changed) and size <= room:
                left.append(signal)
                room, place = room - size, None
            elif place is not None and place != following:
                left.append(place)
            elif place is not None:
                last = left[-1]
                left[-1:] = [last - 1] if isinstance(last, int) and last < 0 else [last, -1]
            following = None if place is None else place + 1
        return left

    def most_bytes(self, outputs: Sequence[events.Output]) -> int:
        """The most that the stored view takes while these outputs of a step are carried out."""
        added: list[object] = [each for each in outputs if isinstance(each, _SHOWN)]
        size = min(len(msgspec.msgpack.encode(added)), 4 * labels.MAX_LABEL_BYTES)
        if isinstance(outputs[-1], events.Closed):
            size += len(msgspec.msgpack.encode([outputs[-1].notes, outputs[-1].reason]))
            size += len(msgspec.msgpack.encode(self._left()))
        return payloads.size(payloads.write(self.view([]))) + size * 4 // 3

    def expect(self, place: int | None) -> None:
        """`place` counts the run's inherited signals and then those in its history, from 0."""
        self._coming.append(place)

    def expect_inherited(self, count: int) -> None:
        self._coming.extendleft(reversed(range(count)))

    def arrived(self, signal: events.SignalReceived) -> None:
        self._signals += 1
        self.unread[self._signals] = signal
        self._places[self._signals] = self._coming.popleft()

    def note(self, text: str) -> None:
        self._view.notes = [*self._view.notes, text][-_MAX_NOTES:]
        if not workflow.unsafe.is_replaying():
            log.warning("instance %r: %s", workflow.info().workflow_id, text)

    def _taken(self, event: events.SignalTaken) -> None:
        signal = self.unread.pop(event.signal)
        if not event.call:
            self._handled[event.signal] = signal

    def validated(self, number: int, value: bytes) -> None:
        """If the signal is returned, it is in this form, which its place in the history lacks."""
        self.unread[number] = replace(self.unread[number], value=value)
        self._changed.add(number)

    def _returned(self, event: events.SignalReturned) -> None:
        self.unread = dict(
            sorted({**self.unread, event.signal: self._handled[event.signal]}.items())
        )

    def _put_aside(self, event: events.SignalSetAside) -> None:
        self._set_aside.add(event.signal)
        self.note(f"signal {event.name!r} was set aside: {event.reason}")

    def _progress(self, event: events.ProgressSet) -> None:
        self._view.progress = event.value

    def _publish(self, event: events.Published) -> None:
        self._streams.setdefault(event.stream, []).append(event.value)

    def _tags(self, event: events.TagsSet) -> None:
        merged = {**self._view.tags, **event.tags}
        tags = {name: value for name, value in merged.items() if value is not None}
        if len(tags) > labels.MAX_TAGS:
            self.note(f"set_tags was ignored: an instance has at most {labels.MAX_TAGS} tags")
        else:
            self._view.tags = tags
            self.store()

    def _memo(self, event: events.MemoSet) -> None:
        memo = {**self._view.memo, **event.memo}
        if labels.memo_size(memo) > labels.MAX_LABEL_BYTES:
            self.note(f"set_memo was ignored: a memo has at most {labels.MAX_LABEL_BYTES:,} bytes")
        else:
            self._view.memo = memo
            self.store()
