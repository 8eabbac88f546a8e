"""`list`: the instances of a store."""

from __future__ import annotations

import sys
from itertools import islice

import click

from durable_actors.cli.parsing.filters import Filter, filter_options
from durable_actors.cli.parsing.options import engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import phrases
from durable_actors.cli.rendering.output import Output, say
from durable_actors.model.info import Info


@engine_command("list")
@filter_options
@click.option(
    "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="Only the newest N."
)
def list_instances(output: Output, place: Place, matching: Filter, limit: int | None) -> None:
    """List instances, newest first."""
    with place.reader() as reader:
        infos = islice(matching.infos(reader), limit)
        if output.as_json:
            output.document(list(infos))
        elif not output.table(("ID", "WORKFLOW", "STATUS", "CREATED", "DETAIL"), map(_row, infos)):
            say(f"No instances{matching.hint(reader)}")


def _row(info: Info) -> tuple[str, ...]:
    failures = (f"retrying after {w.last_failure}" for w in info.waiting_on if w.last_failure)
    trouble = phrases.brief(next(failures, ""))
    state = filter(None, (phrases.progress(info), phrases.waits(info.waiting_on), trouble))
    detail = phrases.brief(info.reason) or "; ".join(state)
    workflow = info.workflow if info.version <= 1 else f"{info.workflow} v{info.version}"
    return info.id, workflow, phrases.status(info), phrases.moment(info.created), detail
