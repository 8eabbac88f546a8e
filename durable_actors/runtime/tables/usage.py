"""Says what takes the room in a full store, and what would free it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple, TypeVar

from durable_actors.model.errors import STORE_CONTENTS
from durable_actors.runtime.tables import keys
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.store.room.census import Sample
from durable_actors.store.store import Store

K = TypeVar("K")

#: The records that are read: so many of the largest holdings, and as many of the rest.
MOST_RECORDS = 150
#: Causes and instances with less than this share of the room are not named.
_LEAST_SHARE = 0.05
_MOST_NAMED = 3
#: An instance with fewer rows in the sample may have no others.
_ENOUGH_ROWS = 8


class _Cause(Enum):
    """What takes room, and what to do about it."""

    OPEN = (
        "open instances of {!r}",
        "Let those instances finish or terminate them, and then purge them. One that lives long "
        "should call ctx.continue_as_new",
    )
    EARLIER_RUNS = "earlier runs of {!r}", "Lower keep_runs, or terminate and purge those instances"
    CLOSED = "closed instances", "Purge closed instances, or set a shorter retention"
    CHILDREN = (
        "closed children of open instances of {!r}",
        "Children stay while their parent's run is open: terminate and purge the parent, or have "
        "it call ctx.continue_as_new",
    )
    SIGNALS = (
        "unread signals",
        "Let the instances take their signals (resume any that are paused or blocked), or "
        "terminate and purge them",
    )
    KEYS = "the keys of signals and updates", "Set a shorter Retention(keys=...)"
    STREAMS = "streams", "Set a shorter Retention(streams=...)"
    RECEIPTS = (
        "the stored answers to clients' requests",
        "Those answers are deleted within 40 minutes of uptime; send fewer and larger requests",
    )
    MESSAGES = (
        "messages between instances",
        "Run an engine to deliver them, or terminate the instances that they are for",
    )
    SCHEDULES = "schedules", "Delete schedules, or give them smaller arguments"


_UNOWNED = {
    keys.RECEIPTS: _Cause.RECEIPTS,
    keys.OUTBOX: _Cause.MESSAGES,
    keys.SCHEDULES: _Cause.SCHEDULES,
}
#: These are named for what they are while their instance is open.
_PARTS = {
    keys.BACKLOG: _Cause.SIGNALS,
    keys.KEYS: _Cause.KEYS,
    keys.UPDATES: _Cause.KEYS,
    keys.LEGACY: _Cause.KEYS,
    keys.STREAMS: _Cause.STREAMS,
}
_OWNED = {*_PARTS, *keys.OWNED_ROWS, *keys.OWNED_TABLES, keys.HISTORY}


class _Holding(NamedTuple):
    """The rows that one instance has in one table, or in the history of one run."""

    number: int
    table: bytes
    run: int


def explain(tables: Tables[Store], samples: Iterable[Sample], used: int) -> str | None:
    """`used` is all that the rows take. Indexes, and the slack in pages, are spread over them."""
    causes: dict[tuple[_Cause, str], float] = defaultdict(float)
    holdings: dict[_Holding, float] = defaultdict(float)
    seen: dict[int, float] = defaultdict(float)
    rows = Counter[int]()
    for key, size, weight in samples:
        if (table := key[:1]) in _UNOWNED:
            causes[_UNOWNED[table], ""] += size * weight
        elif table in _OWNED:
            number, run = int.from_bytes(key[1:9]), key[9:17] if table == keys.HISTORY else b""
            holdings[_Holding(number, table, int.from_bytes(run))] += size * weight
            seen[number] += size
            rows[number] += 1
    instances: dict[str, float] = defaultdict(float)
    for holding, size, weight in _thinned(holdings):
        record = tables.record(holding.number)
        if (cause := _cause_of(tables, holding, record)) is not None:
            causes[cause] += size * weight
        if record is not None:
            is_sure = rows[holding.number] >= _ENOUGH_ROWS
            total = instances[record.id] + size
            instances[record.id] = total if is_sure else min(total, seen[holding.number])
    if not (total := sum(causes.values())):
        return None
    named = _largest(causes, total) or _largest(causes, 0)
    shares = (
        f"{_size(size / total * used)} in {cause.value[0].format(name)}"
        for (cause, name), size in named
    )
    text = f"{STORE_CONTENTS} about {', '.join(shares)}."
    if largest := _largest(instances, total):
        sizes = (f"{name!r} ({_size(size)})" for name, size in largest)
        text += f" The largest instances: {', '.join(sizes)}."
    advice = dict.fromkeys(cause.value[1] for (cause, _), _ in named[:2])
    return f"{text} {'. '.join(advice)}."


def _thinned(holdings: dict[_Holding, float]) -> Iterator[tuple[_Holding, float, float]]:
    """Some holdings with their sizes, each with the number of holdings that it stands for."""
    ranked = sorted(holdings.items(), key=lambda each: -each[1])
    yield from ((holding, size, 1) for holding, size in ranked[:MOST_RECORDS])
    rest = ranked[MOST_RECORDS:]
    stride = len(rest) // MOST_RECORDS + 1
    for first in range(0, len(rest), stride):
        group = rest[first : first + stride]
        holding, size = group[len(group) // 2]
        yield holding, size, sum(size for _, size in group) / size


def _cause_of(
    tables: Tables[Store], holding: _Holding, record: Record | None
) -> tuple[_Cause, str] | None:
    # What a line of replacements shares is under the number of the first, which has gone.
    is_shared = holding.table in (keys.BACKLOG, keys.LEGACY)
    if record is None:
        return (_PARTS[holding.table], "") if is_shared else None
    if not record.status.is_open:
        link = record.parent
        parent = None if link is None else tables.record(link.number)
        if link and parent and parent.status.is_open and parent.run == link.run:
            return _Cause.CHILDREN, parent.workflow
        return _Cause.CLOSED, ""
    if holding.table in _PARTS:
        return _PARTS[holding.table], ""
    return _Cause.EARLIER_RUNS if 0 < holding.run < record.run else _Cause.OPEN, record.workflow


def _largest(sizes: dict[K, float], total: float) -> list[tuple[K, float]]:
    ranked = sorted(sizes.items(), key=lambda each: -each[1])[:_MOST_NAMED]
    return [each for each in ranked if each[1] >= _LEAST_SHARE * total]


def _size(size: float) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.0f} KB"
