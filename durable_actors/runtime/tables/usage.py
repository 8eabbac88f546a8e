"""Says what takes the room in a full store, and what would free it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple, TypeVar

from durable_actors.model.actors.changes import Address
from durable_actors.model.errors import STORE_CONTENTS
from durable_actors.model.labels import UNDO_TAG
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
    OWING = "instances that owe undos", "Redrive the instances that owe undos, and then purge them"
    CHILDREN = (
        "closed children of open instances of {!r}",
        "Children stay while their parent's run is open: terminate the parent and purge it and "
        "them, or have it call ctx.continue_as_new",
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
    STATE = (
        "the state of actors of {!r}",
        "Delete actors that are no longer needed, or give their class an idle_ttl",
    )
    ROWS = (
        "the rows of actors of {!r}",
        "Ask a def method that deletes rows, which needs no room if the inbox is empty, or delete "
        "those actors",
    )
    INBOXES = (
        "the inboxes of actors of {!r}",
        "Let the actors take their messages: resume any that are blocked, and terminate a method "
        "or a holder of their lock that does not end",
    )
    TIMERS = (
        "the alarms and delayed messages of actors of {!r}",
        "Those go when they are due, and alarms also when their actor is deleted",
    )
    FAILED = "the failed messages of actors of {!r}", "Discard the failed messages"
    MESSAGE_KEYS = "the keys of messages to actors", "Set a shorter Retention(keys=...)"
    CLAIMS = (
        "atomics and locks that wait for actors",
        "Resume the actors that are blocked, and terminate a method or a holder of their lock "
        "that does not end",
    )


_UNOWNED = {
    keys.RECEIPTS: _Cause.RECEIPTS,
    keys.OUTBOX: _Cause.MESSAGES,
    keys.SCHEDULES: _Cause.SCHEDULES,
    keys.CLAIMS: _Cause.CLAIMS,
}
_ACTOR_PARTS = {
    keys.STATES: _Cause.STATE,
    keys.ROWS: _Cause.ROWS,
    keys.INBOX: _Cause.INBOXES,
    keys.TIMERS: _Cause.TIMERS,
    keys.ALARMS: _Cause.TIMERS,
    keys.FAILED: _Cause.FAILED,
    keys.STREAMS: _Cause.STREAMS,
}
#: These are named for what they are while their instance is open.
_PARTS = {
    keys.BACKLOG: _Cause.SIGNALS,
    keys.KEYS: _Cause.KEYS,
    keys.UPDATES: _Cause.KEYS,
    keys.LEGACY: _Cause.KEYS,
    keys.STREAMS: _Cause.STREAMS,
}
_OWNED = {*_PARTS, *_ACTOR_PARTS, *keys.OWNED_ROWS, *keys.OWNED_TABLES, keys.HISTORY}


class _Holding(NamedTuple):
    """The rows that one instance or actor has in one table, or in the history of one run."""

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
        elif table == keys.ACTORS:
            causes[_Cause.STATE, keys.address_in(key[1:])[0]] += size * weight
        elif key.startswith(keys.MESSAGE_KEYS):
            causes[_Cause.MESSAGE_KEYS, ""] += size * weight
        elif table in _OWNED:
            number, run = int.from_bytes(key[1:9]), key[9:17] if table == keys.HISTORY else b""
            holdings[_Holding(number, table, int.from_bytes(run))] += size * weight
            seen[number] += size
            rows[number] += 1
    instances: dict[str, float] = defaultdict(float)
    actors: dict[str, float] = defaultdict(float)
    for holding, size, weight in _thinned(holdings):
        record = tables.record(holding.number)
        actor = None if record else tables.store.get(keys.ADDRESSES, holding.number.to_bytes(8))
        address = keys.address_in(actor) if actor else None
        if (cause := _cause_of(tables, holding, record, address)) is not None:
            causes[cause] += size * weight
        if name := record.id if record else "/".join(address or ()):
            owners = instances if record else actors
            is_sure = rows[holding.number] >= _ENOUGH_ROWS
            total = owners[name] + size
            owners[name] = total if is_sure else min(total, seen[holding.number])
    if not (total := sum(causes.values())):
        return None
    named = _largest(causes, total) or _largest(causes, 0)
    shares = (
        f"{_size(size / total * used)} in {cause.value[0].format(name)}"
        for (cause, name), size in named
    )
    text = f"{STORE_CONTENTS} about {', '.join(shares)}."
    for kind, owners in (("instances", instances), ("actors", actors)):
        if largest := _largest(owners, total):
            sizes = (f"{name!r} ({_size(size)})" for name, size in largest)
            text += f" The largest {kind}: {', '.join(sizes)}."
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
    tables: Tables[Store], holding: _Holding, record: Record | None, actor: Address | None
) -> tuple[_Cause, str] | None:
    if actor is not None and (cause := _ACTOR_PARTS.get(holding.table)):
        return cause, "" if cause is _Cause.STREAMS else actor[0]
    # What a line of replacements shares is under the number of the first, which has gone.
    is_shared = holding.table in (keys.BACKLOG, keys.LEGACY)
    if record is None:
        return (_PARTS[holding.table], "") if is_shared else None
    if not record.status.is_open:
        if UNDO_TAG in record.tags:
            return _Cause.OWING, ""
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
