"""Lists instances, newest first, reading no further than the caller does.

Temporal lists open runs by their start and closed ones by their close, the latest first. An
instance was created no later than either, so the last run that was read from a list bounds all that
are still unread there. An instance is given out once it is newer than the bounds of both lists.
"""

from __future__ import annotations

import asyncio
import heapq
import math
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from itertools import count

from temporalio import client as sdk

from durable_actors.model import errors, requests
from durable_actors.model.info import Info, Status
from durable_actors.model.labels import Tag, tag_text
from durable_actors.temporal import mail
from durable_actors.temporal.client.chains import CLOSED, Chains, Run, stored_view

#: How many runs to list in one call.
_LISTED = 100
#: Each instance costs a call of its own, so the first page is short, and each later one longer.
_FIRST_PAGE, _LONGEST_PAGE = 4, 32
#: Seconds by which this clock may be ahead of the server's.
_SKEW = 60
_OPEN = "ExecutionStatus = 'Running'"
_ENDED = "ExecutionStatus != 'Running' AND ExecutionStatus != 'ContinuedAsNew'"
_NAMES = {
    Status.COMPLETED: ["Completed"],
    Status.FAILED: ["Failed", "TimedOut"],
    Status.CANCELLED: ["Canceled", "Failed"],  # Temporal fails a run that cancels itself
    Status.TERMINATED: ["Terminated"],
}


class Cursor(int):
    """Where the next page starts. It never leaves this process, so it can hold the listing."""

    listing: Listing


class _Source:
    """One of Temporal's lists."""

    def __init__(self, client: sdk.Client, query: str, is_ordered: bool = True) -> None:
        self._pages, self._is_ordered = client.list_workflows(query, page_size=_LISTED), is_ordered
        #: No instance that is still unread was created later than this.
        self.bound = math.inf
        self.reads = 0

    async def read(self) -> list[sdk.WorkflowExecution]:
        await self._pages.fetch_next_page()
        runs, self.reads = list(self._pages.current_page or ()), self.reads + 1
        if not self._pages.next_page_token:
            self.bound = -math.inf
        elif runs and self._is_ordered:
            self.bound = (runs[-1].close_time or runs[-1].start_time).timestamp()
        return runs


class Listing:
    def __init__(
        self,
        client: sdk.Client,
        task_queue: str,
        request: requests.ListInstances,
        info_of: Callable[[Run], Awaitable[Info]],
    ) -> None:
        self._client, self._chains, self._info_of = client, Chains(client), info_of
        self._request, self._began = request, time.time()
        self._query = f"TaskQueue = {quoted(task_queue)} AND WorkflowType != {quoted(mail.ENTITY)}"
        if request.workflow is not None:
            self._query += f" AND WorkflowType = {quoted(request.workflow)}"
        if (request.since or 0) > 0:
            self._query += f" AND StartTime >= {_moment((request.since or 0) - 1)}"
        wanted = set(Status if request.statuses is None else request.statuses)
        names = sorted({name for status in wanted for name in _NAMES.get(status, ())})
        ended = _ENDED
        if request.statuses is not None:
            ended = f"ExecutionStatus IN ({', '.join(map(quoted, names))})"
        # The open ones are read first, so that one which closes in between is not missed.
        self._open = self._source(_OPEN) if wanted - _NAMES.keys() else None
        self._sources = [*filter(None, [self._open]), *([self._source(ended)] if names else [])]
        #: What has been listed and not yet given out, with the newest on top.
        self._heap: list[tuple[float, int, sdk.WorkflowExecution]] = []
        self._order = count()
        self._given: set[str] = set()
        self._length = _FIRST_PAGE

    def _source(self, condition: str, is_ordered: bool = True) -> _Source:
        return _Source(self._client, f"{self._query} AND {condition}", is_ordered)

    async def page(self) -> requests.InfoPage:
        listed: list[sdk.WorkflowExecution] = []
        while len(listed) < self._length and (run := await self._next()) is not None:
            listed.append(run)
        infos = []
        for info in await asyncio.gather(*map(self._describe, listed)):
            if info is not None and info.id not in self._given:
                self._given.add(info.id)
                infos.append(info)
        if len(listed) < self._length:
            return requests.InfoPage(infos, None)
        self._length, cursor = min(2 * self._length, _LONGEST_PAGE), Cursor()
        cursor.listing = self
        return requests.InfoPage(infos, cursor)

    async def _next(self) -> sdk.WorkflowExecution | None:
        while self._sources:
            source = max(self._sources, key=lambda each: each.bound)
            if self._heap and -self._heap[0][0] >= source.bound:
                break
            await self._read(source)
        return heapq.heappop(self._heap)[-1] if self._heap else None

    async def _read(self, source: _Source) -> None:
        since, until = self._request.since or 0, self._request.until or math.inf
        for run in await source.read():
            view = await stored_view(run)
            created = view.created or run.start_time.timestamp()
            if since <= created < until and self._has_tags(view.tags):
                heapq.heappush(self._heap, (-created, next(self._order), run))
        if source.bound == -math.inf:
            self._sources.remove(source)
            if source is self._open and source.reads > 1:
                # A run that closed or continued meanwhile has moved to a page that is behind us.
                moved = f"CloseTime >= {_moment(self._began - _SKEW)}"
                self._sources.append(self._source(moved, is_ordered=False))

    def _has_tags(self, tags: dict[str, Tag]) -> bool:
        return all(
            name in tags and tag_text(tags[name]) == tag_text(value)
            for name, value in self._request.tags.items()
        )

    async def _describe(self, listed: sdk.WorkflowExecution) -> Info | None:
        if listed.id in self._given:
            return None
        try:
            run = await self._chains.run(listed.id)
        except errors.NotFound:
            return None
        if listed.status in CLOSED and run.run_id != listed.run_id:  # it has been replaced
            return None
        info, request = await self._info_of(run), self._request
        is_wanted = request.statuses is None or info.status in request.statuses
        is_wanted &= request.workflow in (None, info.workflow) and self._has_tags(info.tags)
        return info if is_wanted else None


def quoted(text: str) -> str:
    return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"


def _moment(seconds: float) -> str:
    return quoted(datetime.fromtimestamp(seconds, UTC).isoformat())
