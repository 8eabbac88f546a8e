"""`list`: the instances of a store."""

from __future__ import annotations

import sys
from itertools import islice

import click

from durable_actors.cli import phrases
from durable_actors.cli.options import engine_command
from durable_actors.cli.output import Output, say
from durable_actors.cli.place import Place
from durable_actors.model.info import Info, Status


@engine_command("list")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status], case_sensitive=False),
    multiple=True,
    help="Only this status. May be repeated.",
)
@click.option("--workflow", metavar="NAME", help="Only this workflow.")
@click.option(
    "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="Only the newest N."
)
def list_instances(
    output: Output, place: Place, status: tuple[str, ...], workflow: str | None, limit: int | None
) -> None:
    """List instances, newest first."""
    with place.reader() as reader:
        infos = islice(reader.instances(status or None, workflow), limit)
        if output.as_json:
            output.document(list(infos))
        elif not output.table(("ID", "WORKFLOW", "STATUS", "CREATED", "DETAIL"), map(_row, infos)):
            say("No instances.")


def _row(info: Info) -> tuple[str, ...]:
    detail = phrases.brief(info.reason) or phrases.waits(info.waiting_on)
    return info.id, info.workflow, info.status, phrases.moment(info.created), detail
