"""Finding instances by status, workflow, tag and time of creation, newest first.

One index gives the candidates, and their records decide. Numbers rise with time except when the
wall clock steps, so a span of time is first narrowed to a span of numbers.
"""

from __future__ import annotations

import contextlib
import heapq
from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

from durable_actors.model.errors import StoreDamaged
from durable_actors.model.info import Info, Status
from durable_actors.model.labels import tag_text
from durable_actors.model.requests import InfoPage, ListInstances
from durable_actors.runtime.clock import Now
from durable_actors.runtime.tables.reading import Tables
from durable_actors.runtime.tables.rows import Record
from durable_actors.runtime.visibility import describe

_PAGE = 200
#: A filter that matches little must not hold the engine up, so a page may come back short.
_PAGE_SCAN = 5_000
#: Nor must long histories, from which the waits of open instances are worked out.
_PAGE_ENTRIES = 20_000


def page(
    tables: Tables[Any], request: ListInstances, now: Now, is_offered: describe.IsOffered
) -> InfoPage:
    found, start = matching(tables, request, _PAGE)
    infos: list[Info] = []
    entries = 0
    for number, record in found:
        if entries > _PAGE_ENTRIES:
            return InfoPage(infos, number)
        infos.append(describe.describe_stored(tables, number, record, now, is_offered))
        if record.status.is_open:
            with contextlib.suppress(StoreDamaged):  # its description says so
                entries += tables.history_length(number, record.run)
    return InfoPage(infos, start)


def matching(
    tables: Tables[Any], request: ListInstances, most: int
) -> tuple[list[tuple[int, Record]], int | None]:
    """Some of the instances that match, and the number to go on from, or None at the end."""
    found: list[tuple[int, Record]] = []
    for seen, (number, record) in enumerate(islice(candidates(tables, request), _PAGE_SCAN), 1):
        if matches(record, request):
            found.append((number, record))
        if len(found) == most or seen == _PAGE_SCAN:
            return found, number - 1
    return found, None


def matches(record: Record, request: ListInstances) -> bool:
    return (
        (request.statuses is None or record.status in request.statuses)
        and request.workflow in (None, record.workflow)
        and (request.since is None or record.created >= request.since)
        and (request.until is None or record.created < request.until)
        and all(
            name in record.tags and tag_text(record.tags[name]) == tag_text(value)
            for name, value in request.tags.items()
        )
    )


def candidates(tables: Tables[Any], request: ListInstances) -> Iterator[tuple[int, Record]]:
    """All that match and, unless the request is by status alone, maybe others."""
    low, high = 0, 2**62 if request.start is None else request.start
    if request.since is not None or request.until is not None:
        low, top = tables.numbers_created(request.since, request.until)
        high = min(high, top)
    statuses = set(request.statuses) if request.statuses is not None else None
    if request.tags:
        name, value = next(iter(request.tags.items()))
        terms = [("tag", name, tag_text(value))]
    elif statuses is not None and (request.workflow is None or Status.COMPLETED not in statuses):
        terms = [("status", status.value, "") for status in statuses]
    elif request.workflow is not None:
        terms = [("workflow", request.workflow, "")]
    else:
        return takewhile(lambda found: found[0] >= low, tables.records(high))
    numbers = heapq.merge(*(tables.indexed(term, high) for term in terms), reverse=True)
    return ((n, describe.record_of(tables, n)) for n in takewhile(lambda n: n >= low, numbers))
