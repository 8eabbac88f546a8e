"""Screenfuls of actors and of their ties to instances, whose cost does not grow with the store."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from msgspec.structs import replace

from durable_actors.model import actor_requests as asked
from durable_actors.model.actors.changes import Address
from durable_actors.model.actors.screens import ActorGlance, ActorScreen, GlanceScreen, Tie
from durable_actors.model.errors import StoreDamaged
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables.actors.claims import Claims
from durable_actors.runtime.tables.actors.records import ActorRecord, ActorRecords, StoredActor
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import actors

_ACTORS = 50
#: How many a filter looks at for one screen.
MOST_SCANNED = 5_000
_TIES = 20


def glances(tables: Tables[Any], request: asked.BrowseActors) -> GlanceScreen:
    found: list[ActorGlance] = []
    records = ActorRecords(tables).without_state(request.actor, request.prefix, request.start or "")
    for seen, (id, record) in enumerate(records):
        if len(found) == _ACTORS or seen == MOST_SCANNED:
            return GlanceScreen(found, id)
        if request.only == "failed" and not record.failed:
            continue
        if (reason := actors.reason_of(tables, record)) or request.only != "blocked":
            found.append(_glance(tables, id, record, reason))
    return GlanceScreen(found, None)


def _glance(tables: Tables[Any], id: str, record: ActorRecord, reason: str) -> ActorGlance:
    holder = record.running or (record.holder and record.holder.number)
    return ActorGlance(
        id,
        actors.status_of(record, reason),
        reason,
        record.queued,
        record.alarms + record.delayed,
        record.failed,
        sum((record.lengths or {}).values()),
        actors.id_of(tables, holder) if holder else None,
    )


def screen(tables: Tables[Any], request: asked.BrowseActor, now: Now) -> ActorScreen:
    address, (record, state) = (request.actor, request.id), actors.find(tables, request)
    brief = StoredActor(replace(record, failed=0, alarms=0), state)
    info = replace(actors.describe_stored(tables, address, brief, now), failed_count=record.failed)
    waiters, onward, running = list[Tie](), list[Tie](), None
    with suppress(StoreDamaged):  # its reason says so
        waiters += islice(_waiters(tables, address, record), _TIES)
    holders = record.running, record.holder.number if record.holder else None
    for number in filter(None, holders):
        if (instance := tables.record(number)) is not None:
            others = (t for t in ties_of(tables, number, instance) if (t.actor, t.id) != address)
            onward += others
            running = (number, instance.created) if number == record.running else running
    return ActorScreen(
        info, record.number, record.serial, record.alarms, running, record.parked, waiters, onward
    )


def _waiters(tables: Tables[Any], address: Address, record: ActorRecord) -> Iterator[Tie]:
    claims = Claims(tables)
    for _, owner in claims.parked_at(record) if record.parked else ():
        if (claim := claims.get(owner)) is not None:
            yield Tie(claim.kind, *address, actors.id_of(tables, owner.number))


def ties_of(tables: Tables[Any], number: int, record: Record) -> list[Tie]:
    """The actor whose method an instance runs, and the first that it holds or waits for."""
    method = record.method
    ties = [] if method is None else [Tie("method", method.actor, method.id, record.id)]
    with suppress(StoreDamaged):  # `verify` reports it
        for claim in Claims(tables).of_run(number, record.run, _TIES):
            kind: Any = "holds" if claim.is_granted else claim.kind
            ties += (Tie(kind, *address, record.id) for address in claim.actors[:_TIES])
    return ties[:_TIES] if record.status.is_open else ties[: method is not None]
