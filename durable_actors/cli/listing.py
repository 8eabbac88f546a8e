"""`list`: the instances of a store."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from itertools import islice

import click

from durable_actors.cli import phrases
from durable_actors.cli.options import engine_command
from durable_actors.cli.output import Output, say
from durable_actors.cli.place import Place
from durable_actors.model.info import Info, Status


def _tags(context: click.Context, option: click.Parameter, words: Iterable[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for word in words:
        name, _, value = word.partition("=")
        if not name or not value:
            raise click.BadParameter(f"{word!r} is not NAME=VALUE")
        if tags.setdefault(name, value) != value:
            raise click.BadParameter(f"{name!r} is given two values, and an instance has one")
    return tags


@engine_command("list")
@click.option(
    "--status",
    type=click.Choice([status.value for status in Status], case_sensitive=False),
    multiple=True,
    help="Only this status. May be repeated.",
)
@click.option("--workflow", metavar="NAME", help="Only this workflow.")
@click.option(
    "--tag",
    "tags",
    metavar="NAME=VALUE",
    multiple=True,
    callback=_tags,
    help="Only those with this tag. May be repeated.",
)
@click.option(
    "--limit", type=click.IntRange(0, sys.maxsize), metavar="N", help="Only the newest N."
)
def list_instances(
    output: Output,
    place: Place,
    status: tuple[str, ...],
    workflow: str | None,
    tags: dict[str, str],
    limit: int | None,
) -> None:
    """List instances, newest first."""
    with place.reader() as reader:
        infos = islice(reader.instances(status or None, workflow, tags), limit)
        if output.as_json:
            output.document(list(infos))
        elif not output.table(("ID", "WORKFLOW", "STATUS", "CREATED", "DETAIL"), map(_row, infos)):
            say("No instances.")


def _row(info: Info) -> tuple[str, ...]:
    state = filter(None, (phrases.progress(info), phrases.waits(info.waiting_on)))
    detail = phrases.brief(info.reason) or "; ".join(state)
    workflow = info.workflow if info.version <= 1 else f"{info.workflow} v{info.version}"
    return info.id, workflow, phrases.status(info), phrases.moment(info.created), detail
