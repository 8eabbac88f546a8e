"""Requests that the store alone can answer, whether or not an engine runs."""

from __future__ import annotations

from typing import Any

from durable_actors.model import actor_requests, requests
from durable_actors.model.errors import NotFound, Refused
from durable_actors.model.info import Status
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables.actors.records import ActorRecords
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.streams import Stream
from durable_actors.runtime.turn.pending import Deferred
from durable_actors.runtime.visibility import (
    actor_screens,
    actors,
    browsing,
    describe,
    history,
    listing,
)

_PAGE_VALUES = 1_000
_PAGE_BYTES = 4 * 1024 * 1024


def final_answer(tables: Tables[Any], request: requests.Request[Any], now: Now) -> object:
    """With no engine, a stream can bring no more, and nobody can tell what workers offer."""
    if not request.traits.is_offline:
        raise Refused(f"{request.operation()}() needs a running engine")
    found = answer(tables, request, now, is_offered=lambda name, queue: True)
    return requests.StreamPage([], True) if found == requests.StreamPage([], False) else found


def answer(
    tables: Tables[Any], request: requests.Request[Any], now: Now, is_offered: describe.IsOffered
) -> object:
    if (about_actors := _about_actors(tables, request, now)) is not NotImplemented:
        return about_actors
    if isinstance(request, requests.Addressed):
        record = describe.record_at(tables, request.ref)
    match request:
        case requests.Lookup():
            number = describe.lookup(tables, request.id)
            return describe.record_of(tables, number).ref(number)
        case requests.ReadResults():
            return describe.results(tables, request.refs)
        case requests.ListInstances():
            return listing.page(tables, request, now, is_offered)
        case requests.Browse():
            return browsing.instances(tables, request, now, is_offered)
        case requests.BrowseHistory():
            return browsing.screen_of_history(tables, request)
        case requests.ReadHistory():
            return history.read(tables, request)
        case requests.ReadEntries():
            return history.read_entries(tables, request)
        case requests.ListSchedules():
            return describe.schedules(tables)
        case requests.ReadStream():
            return _read_stream(tables, request.number, request, not record.status.is_open)
        case requests.GetStatus():
            return describe.status(tables)
        case requests.ListRuns():
            return describe.runs(tables, request.number)
        case requests.Describe():
            return describe.describe_stored(tables, request.number, record, now, is_offered)
        case requests.AwaitOutcome() | requests.PeekOutcome():
            return describe.stored_outcome(tables, request.number, record)
    raise Refused(
        f"the store alone cannot answer {request.operation()}(), and no actor has taken it"
    )


def _about_actors(tables: Tables[Any], request: requests.Request[Any], now: Now) -> object:
    match request:
        case actor_requests.DescribeActor():
            return actors.describe(tables, request, now)
        case actor_requests.ListActors():
            return actors.page(tables, request, now)
        case actor_requests.BrowseActors():
            return actor_screens.glances(tables, request)
        case actor_requests.BrowseActor():
            return actor_screens.screen(tables, request, now)
        case actor_requests.ListMessages():
            return actors.messages(tables, request, now)
        case actor_requests.ListRows():
            return actors.rows(tables, request)
        case actor_requests.AwaitAnswer():
            return actors.awaited(tables, request, now)
        case actor_requests.ReadActorStream():
            stored = ActorRecords(tables).get((request.actor, request.id))
            return _read_stream(tables, stored.record.number if stored else 0, request, False)
    return NotImplemented


def or_deferred(request: requests.Request[Any], answer: object) -> object:
    """What the store says now, unless the caller waits for more than that."""
    if isinstance(request, requests.AwaitOutcome) and isinstance(answer, requests.Outcome):
        return Deferred() if answer.status in (Status.RUNNING, Status.PAUSED) else answer
    if isinstance(request, requests.ReadStream) and answer == requests.StreamPage([], False):
        return Deferred(("stream", request.name))
    if isinstance(request, actor_requests.ReadActorStream) and answer == requests.StreamPage(
        [], False
    ):
        return Deferred(("streams", request.actor, request.id))
    if (
        isinstance(request, actor_requests.AwaitAnswer)
        and getattr(answer, "wait", 0) == request.ref
    ):
        return Deferred(actors.token_of(request))
    return answer


def stored_result(tables: Tables[Any], request: object, now: Now) -> requests.HandlerResult | None:
    """How the update that a request asks about has ended, if the store knows."""
    if not isinstance(request, requests.AskUpdate | requests.AwaitUpdate):
        return None
    record = tables.record(request.number)
    if record is None or record.created != request.ref.created:
        return None
    is_kept = isinstance(request, requests.AwaitUpdate) or request.is_kept
    return tables.handler_result(request.number, request.key, is_kept, now)


def _read_stream(
    tables: Tables[Any],
    number: int,
    request: requests.ReadStream | actor_requests.ReadActorStream,
    is_over: bool,
) -> requests.StreamPage:
    stream, start = Stream(tables, number, request.name), request.start
    if start < stream.first:
        return requests.StreamPage([], False, first=stream.first)
    if request.published is not None and start > stream.first:
        before = next(stream.items(start - 1), None)
        if before is None or before[0] != request.published:
            raise NotFound(
                f"what was read of stream {request.name!r} is no longer in it, as its store has "
                "been restored or its actor deleted; read it again from its start"
            )
    values: list[bytes] = []
    size, published = 0, None
    for uptime, value in stream.items(start):
        if len(values) == _PAGE_VALUES or size >= _PAGE_BYTES:
            return requests.StreamPage(values, False, published)
        values.append(value)
        size, published = size + len(value), uptime
    return requests.StreamPage(values, is_over, published)
