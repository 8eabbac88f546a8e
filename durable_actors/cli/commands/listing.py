"""`list`: the instances of a store."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

import click

from durable_actors.cli.parsing.filters import Filter, filter_options
from durable_actors.cli.parsing.options import engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import phrases
from durable_actors.cli.rendering.output import Output, read_ahead, say
from durable_actors.hosts.reader import Reader
from durable_actors.model.info import Info


@engine_command("list")
@filter_options
@click.option(
    "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="Only the newest N."
)
def list_instances(output: Output, place: Place, matching: Filter, limit: int | None) -> None:
    """List instances, newest first."""
    with place.reader() as reader:
        infos: Iterator[Info] = islice(matching.infos(reader), limit)
        first = list(islice(infos, 1))
        hint = "" if first or output.as_json else matching.hint(reader)
        infos = chain(first, infos)
        rows: Iterable[Sequence[str]] = map(_row, infos)
        if output.as_json:
            document = list(infos)
        elif isinstance(reader, Reader):
            rows = read_ahead(rows)
        else:
            return _print_table(output, rows, hint)
    # A pager can hold the output up for days, and an open store's freed pages are not reused.
    if output.as_json:
        output.document(document)
    else:
        _print_table(output, rows, hint)


def _print_table(output: Output, rows: Iterable[Sequence[str]], hint: str) -> None:
    if not output.table(("ID", "WORKFLOW", "STATUS", "CREATED", "DETAIL"), rows):
        say(f"No instances{hint}")


def _row(info: Info) -> tuple[str, ...]:
    failures = (f"retrying after {w.last_failure}" for w in info.waiting_on if w.last_failure)
    trouble = phrases.brief(next(failures, ""))
    state = filter(None, (phrases.progress(info), phrases.waits(info.waiting_on), trouble))
    detail = phrases.brief(info.reason) or "; ".join(state)
    workflow = info.workflow if info.version <= 1 else f"{info.workflow} v{info.version}"
    return info.id, workflow, phrases.status(info), phrases.moment(info.created), detail
