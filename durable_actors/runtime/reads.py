"""Requests that the store alone can answer, whether or not an engine runs."""

from __future__ import annotations

from typing import Any

from durable_actors.model import requests
from durable_actors.model.errors import Refused
from durable_actors.runtime import browsing, history, listing, notices, views
from durable_actors.runtime.catalog import Catalog
from durable_actors.runtime.clock import Now

#: An engine answers these without the instance's actor. It asks the actor for the other
#: reads, so that their answers reflect its own code.
READS = frozenset(
    {
        requests.Lookup,
        requests.ReadResults,
        requests.ListInstances,
        requests.Browse,
        requests.BrowseHistory,
        requests.ReadHistory,
        requests.ListRuns,
        requests.ReadEntries,
        requests.ListSchedules,
        requests.ReadStream,
    }
)
ACTOR_READS = frozenset({requests.Describe, requests.AwaitOutcome, requests.PeekOutcome})


def final_answer(catalog: Catalog[Any], request: requests.Request[Any], now: Now) -> object:
    """With no engine, a stream can bring no more, and nobody can tell what workers offer."""
    found = answer(catalog, request, now, is_offered=lambda name, queue: True)
    return requests.StreamPage([], True) if found == requests.StreamPage([], False) else found


def answer(
    catalog: Catalog[Any], request: requests.Request[Any], now: Now, is_offered: views.IsOffered
) -> object:
    if isinstance(request, requests.Addressed):
        record = views.record_at(catalog, request.ref)
    match request:
        case requests.Lookup():
            number = views.lookup(catalog, request.id)
            return views.record_of(catalog, number).ref(number)
        case requests.ReadResults():
            return views.results(catalog, request.refs)
        case requests.ListInstances():
            return listing.page(catalog, request, now, is_offered)
        case requests.Browse():
            return browsing.instances(catalog, request, now, is_offered)
        case requests.BrowseHistory():
            return browsing.screen_of_history(catalog, request)
        case requests.ReadHistory():
            return history.read(catalog, request)
        case requests.ReadEntries():
            return history.read_entries(catalog, request)
        case requests.ListSchedules():
            return sorted(
                map(views.describe_schedule, catalog.schedules()), key=lambda info: info.id
            )
        case requests.ReadStream():
            return notices.read_stream(catalog, record, request)
        case requests.GetStatus():
            return views.status(catalog)
        case requests.ListRuns():
            return views.runs(catalog, request.number)
        case requests.Describe():
            return views.describe_stored(catalog, request.number, record, now, is_offered)
        case requests.AwaitOutcome() | requests.PeekOutcome():
            return views.stored_outcome(catalog, request.number, record)
    raise Refused(f"{type(request).__name__} needs a running engine")
