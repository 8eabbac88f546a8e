"""Requests that the store alone can answer, whether or not an engine runs."""

from __future__ import annotations

from typing import Any

from durable_actors.model import requests
from durable_actors.model.errors import Refused
from durable_actors.runtime.clock import Now
from durable_actors.runtime.instances import metadata
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.visibility import browsing, describe, history, listing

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


def final_answer(tables: Tables[Any], request: requests.Request[Any], now: Now) -> object:
    """With no engine, a stream can bring no more, and nobody can tell what workers offer."""
    if not request.traits.is_offline:
        raise Refused(f"{type(request).__name__} needs a running engine")
    found = answer(tables, request, now, is_offered=lambda name, queue: True)
    return requests.StreamPage([], True) if found == requests.StreamPage([], False) else found


def answer(
    tables: Tables[Any], request: requests.Request[Any], now: Now, is_offered: describe.IsOffered
) -> object:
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
            return sorted(
                map(describe.describe_schedule, tables.schedules()), key=lambda info: info.id
            )
        case requests.ReadStream():
            return metadata.read_stream(tables, record, request)
        case requests.GetStatus():
            return describe.status(tables)
        case requests.ListRuns():
            return describe.runs(tables, request.number)
        case requests.Describe():
            return describe.describe_stored(tables, request.number, record, now, is_offered)
        case requests.AwaitOutcome() | requests.PeekOutcome():
            return describe.stored_outcome(tables, request.number, record)
    raise Refused(f"{type(request).__name__} needs a running engine")
