"""Stores what a history repeats only once.

A workflow that passes a growing list to each call would otherwise store its square. So a large
value in an event is written as a *delta* against an earlier one of the same run, where that is much
smaller. Only the tables see deltas. A codec encodes only their patches.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from durable_actors.model import events
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Entry
from durable_actors.model.payloads import deltas, encoding

#: The index of an entry, and of an event in it.
Position = tuple[int, int]

LARGE = 2048
PREFIX = deltas.PREFIX
#: Reading one event in the middle of a history takes at most this many others.
_LONGEST_CHAIN = 256
#: A base that has left the memory is read again only through this many. Beyond, a whole value is
#: cheaper to write.
_LONGEST_REBUILT = 48
#: How many values of a run are tried as bases, and in how many entries they are looked for.
_BASES, _LOOK_BACK = 32, 128
#: A reader keeps so many values whatever their size, and more while they fit in the memory.
_LEAST_KNOWN = 10
_MOST_RUNS = 2_000
_MEMORY_BYTES = 16 * 1024 * 1024

#: Not `Created` and `Closed`, which are read without the rest.
_FIELDS: dict[type, str] = {
    **dict.fromkeys(
        (events.ActivityScheduled, events.ChildScheduled, events.UpdateAccepted), "arguments"
    ),
    **dict.fromkeys((events.CallCompleted, events.ValueRecorded, events.Delivered), "value"),
    **dict.fromkeys((events.SignalSent, events.SignalReceived, events.SignalRead), "value"),
    events.UpdateCompleted: "value",
    events.Validated: "arguments",
}
#: Format 1 did not guard against a value from outside that looks like a delta. So in its entries
#: only these can have one, which the upgrade has put there.
_FROM_WORKFLOW = events.ActivityScheduled, events.ChildScheduled, events.SignalSent


class _Delta(msgspec.Struct, array_like=True):
    base: Position | None
    #: How many deltas lead from a whole value to this one.
    chain: int
    patch: bytes


@dataclass(eq=False, slots=True)
class _Base:
    place: Position
    chain: int
    sketch: deltas.Sketch


_decode = msgspec.msgpack.Decoder(_Delta).decode


def _large_values(entry: Entry) -> list[tuple[int, Any, str, bytes]]:
    """Each with its event's index, the event and the field. A delta counts as large."""
    found = []
    for index, event in enumerate(entry.events):
        if name := _FIELDS.get(type(event)):
            value = getattr(event, name)
            if len(value) >= LARGE or value[:7] == PREFIX:
                found.append((index, event, name, value))
    return found


def _delta(value: bytes, place: Position) -> _Delta | None:
    if not value.startswith(PREFIX):
        return None
    with contextlib.suppress(msgspec.MsgspecError):
        delta = _decode(value[len(PREFIX) :])
        if delta.base is None or delta.base < place:
            return delta
    raise StoreDamaged("a value in a history does not fit those before it")


class StoredHistory(NamedTuple):
    """The history of one run, as it is stored."""

    fetch: Callable[[int], Entry]
    has_codec: bool
    decode: Callable[[bytes], bytes]
    encode: Callable[[bytes], bytes] = bytes

    def value_at(self, place: Position) -> bytes:
        for index, _, _, value in _large_values(self.fetch(place[0])):
            if index == place[1]:
                return value
        raise StoreDamaged("a value that a later one of its history repeats is missing")


def _whole(
    place: Position, value: bytes, known: dict[Position, bytes], source: StoredHistory
) -> bytes:
    patches = []
    while (delta := _delta(value, place)) is not None:
        patches.append(delta.patch)
        if delta.base is None or delta.base in known:
            value = b"" if delta.base is None else known.pop(delta.base)
            break
        value = source.value_at(place := delta.base)
    return reduce(encoding.patched, map(source.decode, reversed(patches)), value)


def expanded(
    stored: Iterable[bytes], start: int, read: Callable[[bytes], Entry], source: StoredHistory
) -> Iterator[Entry]:
    """Entries from the index `start` on, with their values whole."""
    known: dict[Position, bytes] = {}
    for position, data in enumerate(stored, start):
        entry = read(data)
        is_of_note = source.has_codec or len(data) >= LARGE or data.find(PREFIX) >= 0
        for index, event, name, value in _large_values(entry) if is_of_note else ():
            if entry.version == 1 and not isinstance(event, _FROM_WORKFLOW):
                continue
            known[position, index] = value = _whole((position, index), value, known, source)
            setattr(event, name, value)
            while len(known) > _LEAST_KNOWN and (
                len(known) > 2 * _BASES or sum(map(len, known.values())) > _MEMORY_BYTES
            ):
                del known[next(iter(known))]
        yield entry


def condense_commands(entry: Entry, bases: Iterable[Position], source: StoredHistory) -> None:
    """Change a stored entry of format 1, so that its commands do not repeat these whole values."""
    for _, event, name, stored in _large_values(entry):
        if not isinstance(event, _FROM_WORKFLOW) or (value := source.decode(stored))[:1] == b"\xc1":
            continue
        for place in bases:
            base = source.value_at(place)
            if base[:1] != b"\xc1" and (patch := deltas.diff(base, value)):
                delta = _Delta(place, 1, source.encode(patch))
                setattr(event, name, PREFIX + msgspec.msgpack.encode(delta))
                break


def _spare(bases: list[_Base], position: int) -> list[_Base]:
    """The one to let go for a new one, if there is no room: a stale one, or else one of little use.

    Of those that are alike it is the newest. In a round of too many, the oldest is needed next.
    """
    if len(bases) < _BASES:
        return []
    is_stale = bases[-1].place[0] < position - _LOOK_BACK
    return [bases[-1] if is_stale else min(bases, key=_worth)]


def _worth(base: _Base) -> tuple[bool, int]:
    return (True, 0) if base.chain else (False, base.sketch[0].bit_length())


class Bases:
    """The latest large values of the runs that were written to last."""

    def __init__(self) -> None:
        self.runs: OrderedDict[bytes, list[_Base]] = OrderedDict()
        #: Fewer than there are bases. One that is not here is read again if it looks of use.
        self._values: OrderedDict[_Base, bytes] = OrderedDict()
        self._size = 0

    def forget(self, run: bytes) -> None:
        for base in self.runs.pop(run, ()):
            self._let_go(base)

    def condensed(self, run: bytes, position: int, entry: Entry, source: StoredHistory) -> Entry:
        """`entry`, which is not altered, as it is to be stored at `position`."""
        if any(base.place[0] >= position for base in self.runs.get(run, ())):
            self.forget(run)  # a commit has failed, and taken them back
        # A redrive stores entries of format 1 anew, and not every event of those may have a delta.
        if entry.version == 1 or not (found := _large_values(entry)):
            return entry
        bases = self.runs[run] = self.runs.pop(run, []) or self._look_back(position, source)
        changed = {}
        for index, event, name, value in found:
            if (delta := self._best_delta(value, bases, position, source)) is not None:
                delta.patch = source.encode(delta.patch)
                changed[index] = replace(event, **{name: PREFIX + msgspec.msgpack.encode(delta)})
            if not value.startswith(b"\xc1"):
                used = [base for base in bases if delta and base.place == delta.base]
                for base in used or _spare(bases, position):
                    bases.remove(base)
                    self._let_go(base)
                bases.insert(0, self._keep((position, index), delta, value))
        if len(self.runs) > _MOST_RUNS:
            self.forget(next(iter(self.runs)))
        if not changed:
            return entry
        return replace(entry, events=[changed.get(*each) for each in enumerate(entry.events)])

    def _best_delta(
        self, value: bytes, bases: list[_Base], end: int, source: StoredHistory
    ) -> _Delta | None:
        if value.startswith(PREFIX):  # a client can send any bytes
            return _Delta(None, 0, deltas.encode([value]))
        best, least = None, len(value)
        for base in bases:
            if base.chain >= _LONGEST_CHAIN or not deltas.resembles(base.sketch, value):
                continue
            old = self._values.get(base, b"")
            if not old and base.place[0] < end and base.chain <= _LONGEST_REBUILT:
                with contextlib.suppress(StoreDamaged):  # whoever needs it will say so
                    old = _whole(base.place, source.value_at(base.place), {}, source)
            if old and not encoding.is_encoded(old) and (patch := deltas.diff(old, value)):
                if len(patch) < least:
                    best, least = _Delta(base.place, base.chain + 1, patch), len(patch)
                if 20 * least < len(value):
                    break
        return best

    def _look_back(self, end: int, source: StoredHistory) -> list[_Base]:
        bases: list[_Base] = []
        superseded: set[Position | None] = set()
        with contextlib.suppress(StoreDamaged):
            for position in reversed(range(max(end - _LOOK_BACK, 0), end)):
                if (
                    len(bases) + len(superseded) > _BASES
                    or (entry := source.fetch(position)).version == 1
                ):
                    break
                for index, _, _, stored in reversed(_large_values(entry)):
                    delta = _delta(stored, place := (position, index))
                    is_near = delta is None or delta.chain <= _LONGEST_REBUILT
                    if is_near and place not in superseded and len(bases) < _BASES:
                        value = _whole(place, stored, {}, source)
                        if not value.startswith(b"\xc1"):
                            bases.append(self._keep(place, delta, value))
                    superseded.update([delta.base] if delta else [])
        return bases

    def _keep(self, place: Position, delta: _Delta | None, value: bytes) -> _Base:
        base = _Base(place, delta.chain if delta else 0, deltas.sketch(value))
        self._values[base] = value
        self._size += len(value)
        while self._size > _MEMORY_BYTES and len(self._values) > 1:
            self._let_go(next(iter(self._values)))
        return base

    def _let_go(self, base: _Base) -> None:
        self._size -= len(self._values.pop(base, b""))


def without_value(event: Any) -> Any:
    """For a reader that keeps many events, and has no use for what may be large in them."""
    name = _FIELDS.get(type(event))
    return event if name is None else msgspec.structs.replace(event, **{name: b""})
