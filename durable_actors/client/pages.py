"""Reads that take several requests. Each holds its next `request`, or None after the last."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from durable_actors.client.operations import Target, ticket
from durable_actors.model import requests
from durable_actors.model.exports import Export
from durable_actors.model.info import HistoryEvent
from durable_actors.model.limits import check_count, check_name
from durable_actors.model.values import ANY


def _run(run: object) -> int | str | None:
    wanted = getattr(run, "number", run)
    if isinstance(wanted, str):
        return check_name(wanted, "the run's id")
    return None if wanted is None else check_count(wanted, "the run's number", 1)


class HistoryReading:
    """Pages through a history, and names each outcome after the command that it settles."""

    def __init__(self, target: Target, run: object) -> None:
        wanted = _run(run)
        self.request: requests.ReadHistory | None = requests.ReadHistory(target.ref, wanted)
        self._ref = target.ref
        self._open: dict[int, HistoryEvent] = {}

    def take(self, page: requests.HistoryPage) -> Iterator[HistoryEvent]:
        more = page.next is not None
        self.request = requests.ReadHistory(self._ref, page.run, page.next or 0) if more else None
        for event in page.events:
            if event.call is None:
                yield event
            elif event.kind.endswith(("_scheduled", "_started")):
                self._open[event.call] = HistoryEvent(event.kind, event.time, event.name)
                yield event
            elif (command := self._open.get(event.call)) is None:
                yield event
            else:
                subject = command.kind.partition("_")[0]
                kind = event.kind.replace("call_", f"{subject}_", 1)
                yield replace(event, kind=kind, name=command.name)


class Exporting:
    """Pages through a history as it is stored."""

    def __init__(self, target: Target, run: object) -> None:
        self.request: requests.ReadEntries | None = requests.ReadEntries(target.ref, _run(run))
        self.export = Export(target.id, [])
        self._ref = target.ref

    def take(self, page: requests.EntryPage) -> None:
        self.export.entries += page.entries
        self.request = requests.ReadEntries(self._ref, page.run, page.next) if page.next else None


class Following:
    """Pages through a stream."""

    def __init__(self, target: Target, name: str, start: int) -> None:
        name, start = check_name(name, "the stream's name"), check_count(start, "start", 0)
        self.request: requests.ReadStream | None = requests.ReadStream(
            target.ref, ticket(), name, start
        )

    def take(self, page: requests.StreamPage | None) -> Iterator[Any]:
        assert page is not None and self.request is not None
        start = self.request.start + len(page.values)
        self.request = None if page.is_last else replace(self.request, start=start, ticket=ticket())
        return map(ANY.unpack, page.values)


class Siblings:
    """Instances that were started together. Their results are most often read in turn.

    A round trip for each would cost more than running them did, so one fetches those that follow
    too. A completed instance's result never changes, and each is handed out from here only once.
    """

    _AHEAD = 500

    def __init__(self, refs: list[requests.Ref]) -> None:
        self._refs = refs
        self._fetched: dict[int, requests.Outcome] = {}

    def pop(self, index: int) -> requests.Outcome | None:
        return self._fetched.pop(index, None)

    def request(self, index: int) -> requests.ReadResults:
        return requests.ReadResults(self._refs[index : index + self._AHEAD])

    def take(self, index: int, outcomes: list[requests.Outcome] | None) -> None:
        self._fetched = dict(enumerate(outcomes or (), index))
