"""Stores what a history repeats only once.

A workflow that passes a growing list to each call would otherwise store its square. So a large
value in an event is written as a *delta* against an earlier one of the same run, where that is much
smaller. Only the catalog sees deltas. They are made before a codec seals the value.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from durable_actors.model import coding, deltas, events
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.events import Entry

#: The index of an entry, and of an event in it.
Place = tuple[int, int]
#: Reads one entry of the run as it is stored.
Fetch = Callable[[int], Entry]

_LARGE = 2048
#: No packed value begins with this.
_PREFIX = b"\xc1delta:"
#: Reading one event in the middle of a history takes at most this many others.
_LONGEST_CHAIN = 256
#: How many values of a run are tried as bases, and in how many entries they are looked for.
_BASES, _LOOK_BACK = 3, 64
_MEMORY_BYTES = 8 * 1024 * 1024

#: Not `Created` and `Closed`, which are read without the rest.
_FIELDS: dict[type, str] = {
    **dict.fromkeys(
        (events.ActivityScheduled, events.ChildScheduled, events.UpdateAccepted), "arguments"
    ),
    **dict.fromkeys((events.CallCompleted, events.ValueRecorded, events.Delivered), "value"),
    **dict.fromkeys((events.SignalSent, events.SignalReceived, events.UpdateCompleted), "value"),
}


class _Delta(msgspec.Struct, array_like=True):
    base: Place | None
    #: How many deltas lead from a whole value to this one.
    chain: int
    pieces: list[deltas.Piece]


class _Base(NamedTuple):
    place: Place
    chain: int
    value: bytes


_decode = msgspec.msgpack.Decoder(_Delta).decode


def _large_values(entry: Entry) -> list[tuple[int, Any, str, bytes]]:
    """Each with its event's index, the event and the field. A delta counts as large."""
    found = []
    for index, event in enumerate(entry.events):
        if name := _FIELDS.get(type(event)):
            value = getattr(event, name)
            if len(value) >= _LARGE or value[:7] == _PREFIX:
                found.append((index, event, name, value))
    return found


def _delta(value: bytes, place: Place) -> _Delta | None:
    if not value.startswith(_PREFIX):
        return None
    with contextlib.suppress(msgspec.MsgspecError):
        delta = _decode(value[len(_PREFIX) :])
        if delta.base is None or delta.base < place:
            return delta
    raise StoreDamaged("a value in a history does not fit those before it")


def _whole(place: Place, value: bytes, known: dict[Place, bytes], fetch: Fetch) -> bytes:
    chain = []
    while (delta := _delta(value, place)) is not None:
        chain.append(delta.pieces)
        if delta.base is None or delta.base in known:
            value = b"" if delta.base is None else known.pop(delta.base)
            break
        place = delta.base
        event = fetch(place[0]).events[place[1]]
        value = getattr(event, _FIELDS[type(event)])
    if not coding.is_coded(value):  # or it fails where it is needed, as its base does
        for pieces in reversed(chain):
            value = deltas.patched(value, pieces)
    return value


def expanded(entries: Iterable[Entry], start: int, fetch: Fetch) -> Iterator[Entry]:
    """Entries from the index `start` on, with their values whole."""
    known: dict[Place, bytes] = {}
    for position, entry in enumerate(entries, start):
        for index, event, name, stored in _large_values(entry) if entry.version > 1 else ():
            known[position, index] = value = _whole((position, index), stored, known, fetch)
            setattr(event, name, value)
            if len(known) > 2 * _BASES:
                del known[next(iter(known))]
        yield entry


class Bases:
    """The latest large values of the runs that were written to last."""

    def __init__(self) -> None:
        self.runs: OrderedDict[bytes, list[_Base]] = OrderedDict()
        self._size = 0

    def condensed(self, run: bytes, position: int, entry: Entry, fetch: Fetch) -> Entry:
        """`entry`, which is not altered, as it is to be stored at `position`."""
        # A commit that failed has taken its entries with it.
        if run in self.runs and any(base.place[0] >= position for base in self.runs[run]):
            self.forget(run)
        if not (found := _large_values(entry)):
            return entry
        bases = self.forget(run) or _look_back(position, fetch)
        entry = replace(entry, events=list(entry.events))
        for index, event, name, value in found:
            delta = _best_delta(value, bases)
            if delta is not None:
                stored = _PREFIX + msgspec.msgpack.encode(delta)
                entry.events[index] = replace(event, **{name: stored})
                bases = [base for base in bases if base.place != delta.base]
            if not value.startswith(b"\xc1"):
                new = _Base((position, index), delta.chain if delta else 0, value)
                bases = [new, *bases[: _BASES - 1]]
        self.runs[run] = bases
        self._size += _size_of(bases)
        while self._size > _MEMORY_BYTES and len(self.runs) > 1:
            self.forget(next(iter(self.runs)))
        return entry

    def forget(self, run: bytes) -> list[_Base]:
        bases = self.runs.pop(run, None)
        self._size -= 0 if bases is None else _size_of(bases)
        return bases or []


def _size_of(bases: list[_Base]) -> int:
    return 300 + sum(len(base.value) for base in bases)


def _best_delta(value: bytes, bases: list[_Base]) -> _Delta | None:
    if value.startswith(_PREFIX):  # a client can send any bytes
        return _Delta(None, 0, [value])
    best, least = None, len(value)
    for base in bases:
        if base.chain < _LONGEST_CHAIN and (pieces := deltas.diff(base.value, value)):
            size = sum(len(piece) + 5 if isinstance(piece, bytes) else 11 for piece in pieces)
            if size < least:
                best, least = _Delta(base.place, base.chain + 1, pieces), size
            if 20 * least < len(value):
                break
    return best


def _look_back(end: int, fetch: Fetch) -> list[_Base]:
    bases: list[_Base] = []
    superseded: set[Place | None] = set()
    with contextlib.suppress(StoreDamaged):  # whoever needs what is damaged will say so
        for position in reversed(range(max(end - _LOOK_BACK, 0), end)):
            if (entry := fetch(position)).version == 1 or len(bases) + len(superseded) > _BASES:
                break
            for index, _, _, stored in reversed(_large_values(entry)):
                delta = _delta(stored, place := (position, index))
                if place not in superseded and len(bases) < _BASES:
                    value = _whole(place, stored, {}, fetch)
                    if not value.startswith(b"\xc1"):
                        bases.append(_Base(place, delta.chain if delta else 0, value))
                superseded.update([delta.base] if delta else [])
    return bases
