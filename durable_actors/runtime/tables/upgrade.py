"""Brings the open instances of a format 1 store up to date, when an engine first opens it.

Format 1 kept unread signals in the history, and copied them into each new run. Many of them are
moved to the backlog here, so that no commit has to move them all at once. The history is rewritten
in place, a piece at a time, since a store that is nearly full has no room for a second copy.
Replay is not changed by that, because no step has seen those values.

Format 1 also kept no room for draining, so a run may have filled the store before it could come to
its end. A store that is short of that room gets back what draining has taken: values that a run has
passed on are stored only once, its history is compressed, and if need be its earlier runs go.

Each piece is one transaction, and leaves the store whole. After a kill, or if there was no room,
the next opening goes on.
"""

from __future__ import annotations

import contextlib
import logging
from collections import defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import product, takewhile

import msgspec
from msgspec.structs import replace

from durable_actors.model.errors import CodecFailed, StoreDamaged, StoreFull
from durable_actors.model.events import Entry, SignalQueued, SignalReceived, SignalTaken
from durable_actors.model.info import Status
from durable_actors.model.limits import Urgency
from durable_actors.runtime.run_state import RunState
from durable_actors.runtime.tables import keys, repeats
from durable_actors.runtime.tables.backlog import Backlog, Numbered, room_to_drain
from durable_actors.runtime.tables.writing import PART_BYTES, WritableTables
from durable_actors.store.layer import Stretch
from durable_actors.store.pieces.manifests import PAGE

#: Fewer unread signals than this, or bytes of them, stay where they are, if there is room.
MANY, MANY_BYTES = 200, 128 * 1024
_PIECE_BYTES = 64 * 1024
_NOTES_PER_COMMIT = 250
#: A command is compared with this many of the signals that were taken last.
_BASES = 4
_DONE = "upgrade"

_decode, _encode = msgspec.msgpack.Decoder(Entry).decode, msgspec.msgpack.Encoder().encode

log = logging.getLogger("durable_actors.engine")


def finish(tables: WritableTables) -> None:
    if tables.cursor(_DONE) is not None:
        return
    terms = [("status", status.value, "") for status in Status if status.is_open]
    numbers = [number for term in terms for number in tables.indexed(term, 2**62)]
    try:
        if tables.upgraded_at() is None:
            _begin_expiry(tables, numbers)
        numbers = [number for number in numbers if _is_old(tables, number)]
        _for_each(tables, numbers, _move_signals)
        _for_each(tables, tables.schedule_numbers(), _move_arguments)
        for remedy in (_condense, _drop_earlier_runs):
            _for_each(tables, takewhile(lambda _: _is_short(tables), numbers), remedy)
        tables.put_cursor(_DONE, b"")
        tables.store.commit(Urgency.PURGING)
    except StoreFull:
        log.warning("the store has no room to finish its upgrade. The next opening tries again.")


def _for_each(
    tables: WritableTables, numbers: Iterable[int], change: Callable[[WritableTables, int], None]
) -> None:
    for number in numbers:
        # Whoever loads it will say what is wrong.
        with contextlib.suppress(StoreDamaged, CodecFailed):
            change(tables, number)
        tables.store.rollback()


def _is_old(tables: WritableTables, number: int) -> bool:
    """Others may have been started since an opening that could not note the end of this."""
    with contextlib.suppress(StoreDamaged):
        record = tables.record(number)
        first = record and next(tables.history(number, record.oldest_run), None)
        return first is not None and first.version == 1
    return False


def _is_short(tables: WritableTables) -> bool:
    return not tables.fits(room_to_drain(tables.store), Urgency.NEW_WORK)


def _begin_expiry(tables: WritableTables, numbers: list[int]) -> None:
    """Keys and stream items of format 1 have no age, so theirs counts from now."""
    uptime = meta.now.uptime if (meta := tables.meta()) else 0.0
    kinds = {keys.KEYS: keys.KEYS, keys.UPDATES: keys.KEYS, keys.STREAMS: keys.STREAMS}
    for number, (table, kind) in product(numbers, kinds.items()):
        with contextlib.suppress(StoreDamaged):
            if any(tables.store.scan(table + number.to_bytes(8))):
                tables.note_expiring(kind, number, uptime)
                if tables.expiring_rows % _NOTES_PER_COMMIT == 0:
                    tables.store.commit(Urgency.PURGING)
    tables.put_upgraded(uptime)
    if numbers:
        tables.store.commit(Urgency.PURGING)


def _move_signals(tables: WritableTables, number: int) -> None:
    record = tables.record(number)
    assert record is not None
    # What an earlier run has left unread is only a copy, and to delete that first makes room.
    for run in range(record.oldest_run, record.run + 1):
        name = keys.HISTORY_NAME.pack(keys.HISTORY, number, run)
        if not (unread := _many_unread(tables, number, run, name)):
            continue
        tables.store.fold()
        last_signal = tables.creation(number, run)[0].last_signal
        for piece in _pieces(tables, name):
            entries = _entries(piece)
            moved, last_signal = _take_out(entries, unread, last_signal)
            if not moved:
                continue
            if run == record.run:
                if record.backlog is None:
                    tables.put_record(number, record, record := replace(record, backlog=number))
                for signals in moved.values():
                    Backlog(tables, record.backlog or number).add(signals)
            _replace(tables, name, piece, entries)


def _move_arguments(tables: WritableTables, number: int) -> None:
    """A schedule's large arguments get their own row now, as that takes no room in place."""
    if (schedule := tables.schedule(number)) and len(schedule.arguments) >= PART_BYTES:
        tables.store.fold()
        tables.put_schedule(schedule)
        tables.pipeline.end_writes()
        tables.store.commit_in_place(len(schedule.arguments))


def _condense(tables: WritableTables, number: int) -> None:
    record = tables.record(number)
    assert record is not None
    name = keys.HISTORY_NAME.pack(keys.HISTORY, number, record.run)
    tables.store.fold()
    source = tables.stored_history(number, record.run)
    signal = tables.creation(number, record.run)[0].last_signal
    large: dict[int, repeats.Position] = {}
    taken = deque[repeats.Position](maxlen=_BASES)
    for piece in _pieces(tables, name):
        entries = _entries(piece)
        for index, entry in enumerate(entries, piece[0].first):
            for place, event in enumerate(entry.events):
                signal += isinstance(event, SignalReceived | SignalQueued)
                if isinstance(event, SignalReceived) and len(event.value) >= repeats.LARGE:
                    large[signal] = index, place
                elif isinstance(event, SignalTaken) and event.signal in large:
                    taken.appendleft(large.pop(event.signal))
            if entry.version == 1:
                repeats.condense_commands(entry, taken, source)
        if sum(map(_size, piece)) > PAGE:
            _replace(tables, name, piece, entries)


def _drop_earlier_runs(tables: WritableTables, number: int) -> None:
    """A run that has failed is evidence, and stays."""
    record = tables.record(number)
    assert record is not None
    while record.backlog is not None and (oldest := record.oldest_run) < record.run:
        closing = tables.closing(number, oldest)
        if closing is None or closing[0].ending != "continued":
            break
        tables.drop_history(number, oldest)
        tables.put_record(number, record, record := replace(record, oldest_run=oldest + 1))
        tables.store.commit(Urgency.PURGING)


def _many_unread(tables: WritableTables, number: int, run: int, name: bytes) -> set[int]:
    unread = RunState.of(tables.history(number, run)).unread
    size = sum(len(each.value) for each in unread.values())
    if len(unread) < MANY and size < MANY_BYTES and not (size > PAGE and _is_short(tables)):
        return set()
    # A delta may be made against any of them.
    return (
        set() if any(repeats.PREFIX in data for data in tables.store.entries(name)) else {*unread}
    )


def _pieces(tables: WritableTables, name: bytes) -> Iterator[list[Stretch]]:
    start, length = 0, tables.store.length(name)
    while start < length:
        piece: list[Stretch] = []
        for chunk in tables.store.chunks(name, start):
            piece.append(chunk)
            if sum(map(_size, piece)) >= _PIECE_BYTES:
                break
        start = piece[-1].first + len(piece[-1].entries)
        yield piece


def _size(chunk: Stretch) -> int:
    return sum(map(len, chunk.entries))


def _entries(piece: list[Stretch]) -> list[Entry]:
    """As they are stored, with no codec applied."""
    return [_decode(data) for chunk in piece for data in chunk.entries]


def _replace(
    tables: WritableTables, name: bytes, piece: list[Stretch], entries: list[Entry]
) -> None:
    for chunk in piece:
        tables.store.put(name, chunk.first.to_bytes(8), None)
    for index, entry in enumerate(entries, piece[0].first):
        tables.store.append(name, index, _encode(entry))
    tables.pipeline.end_writes()
    tables.store.commit_in_place(sum(map(_size, piece)))


def _take_out(
    entries: list[Entry], unread: Container[int], number: int
) -> tuple[dict[str, Numbered], int]:
    """Returns the signals that it has taken out, by name, and the number of the last of all."""
    moved: dict[str, Numbered] = defaultdict(list)
    for entry in entries:
        for place, event in enumerate(entry.events):
            number += isinstance(event, SignalReceived | SignalQueued)
            if isinstance(event, SignalReceived) and number in unread:
                moved[event.name].append((number, event))
                entry.events[place] = SignalQueued(event.name)
    return moved, number
