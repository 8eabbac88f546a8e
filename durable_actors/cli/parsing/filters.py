"""The options that pick instances, for `list` and for the commands that act on many."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import islice

import click

from durable_actors.cli.exits import suggestion
from durable_actors.cli.parsing.moments import Ago
from durable_actors.cli.parsing.options import MOMENT
from durable_actors.client.instances import Instances
from durable_actors.model.info import Info, Status

_CANDIDATES = 1_000


@dataclass(frozen=True)
class Filter:
    statuses: tuple[Status, ...]
    workflow: str | None
    tags: dict[str, str]
    since: datetime | None
    until: datetime | None
    closed_since: datetime | None = None
    closed_by: datetime | None = None

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise click.UsageError("--since is later than --until, so nothing can match")

    def __bool__(self) -> bool:
        return any((self.statuses, self.workflow is not None, self.tags, self.since, self.until))

    def infos(self, source: Instances) -> Iterator[Info]:
        statuses = self.statuses or None
        found = source.instances(statuses, self.workflow, self.tags, self.since, self.until)
        return filter(self._closed_in_span, found)

    def with_ages_from_close(self) -> Filter:
        """An instance that has run for a year and ended just now is not a year old to a purge."""
        since, until = self.since, self.until
        return replace(
            self,
            since=None if isinstance(since, Ago) else since,
            closed_since=since if isinstance(since, Ago) else None,
            closed_by=until if isinstance(until, Ago) else None,
        )

    def _closed_in_span(self, info: Info) -> bool:
        closed = info.closed
        return not closed or (self.closed_since or closed) <= closed <= (self.closed_by or closed)

    def hint(self, source: Instances) -> str:
        """The end of a sentence that says that nothing matches."""
        if self.workflow is None:
            return "."
        known = {info.workflow for info in islice(source.instances(), _CANDIDATES)}
        return "." if self.workflow in known else suggestion(self.workflow, known) or "."


def pairs(context: click.Context, option: click.Parameter, words: Iterable[str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for word in words:
        name, _, value = word.partition("=")
        if not name or not value:
            raise click.BadParameter(f"{word!r} is not NAME=VALUE")
        if found.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given two values, and an instance has one")
    return found


_OPTIONS = (
    click.option(
        "--status",
        type=click.Choice([status.value for status in Status], case_sensitive=False),
        multiple=True,
        help="Only this status. May be repeated.",
    ),
    click.option("--workflow", metavar="NAME", help="Only this workflow."),
    click.option(
        "--tag",
        metavar="NAME=VALUE",
        multiple=True,
        callback=pairs,
        help="Only those with this tag. May be repeated.",
    ),
    click.option("--since", type=MOMENT, help="Only those created from then on: 2h, yesterday."),
    click.option(
        "--until",
        type=MOMENT,
        help="Only those created before then: 30d, 2030-01-31. For purge, an age counts from "
        "the close.",
    ),
)


def filter_options(fn: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options of a `Filter`, which it gets as `matching`."""

    @functools.wraps(fn)
    def filtered(
        *given: object,
        status: tuple[str, ...],
        workflow: str | None,
        tag: dict[str, str],
        since: datetime | None,
        until: datetime | None,
        **rest: object,
    ) -> None:
        matching = Filter(tuple(map(Status, status)), workflow, tag, since, until)
        fn(*given, matching=matching, **rest)

    command: Callable[..., None] = filtered
    for option in reversed(_OPTIONS):
        command = option(command)
    return command
