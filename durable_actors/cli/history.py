"""`history`: the events of one run."""

from __future__ import annotations

from collections.abc import Iterator

import click

from durable_actors.cli import phrases
from durable_actors.cli.lookup import find
from durable_actors.cli.options import engine_command
from durable_actors.cli.output import Output
from durable_actors.cli.place import Place
from durable_actors.model.info import HistoryEvent


@engine_command()
@click.argument("instance_id", metavar="ID")
@click.option("--run", type=int, metavar="N", help="An earlier run, counted from 1.")
def history(output: Output, place: Place, instance_id: str, run: int | None) -> None:
    """Print an instance's events, oldest first."""
    with place.reader() as reader:
        events = find(reader, instance_id).history(run)
        if output.as_json:
            output.document(list(events))
        else:
            output.table(("TIME", "CALL", "EVENT", "NAME", "LINE", "DETAIL"), map(_row, events))


def _row(event: HistoryEvent) -> tuple[str, ...]:
    call = "" if event.call is None else str(event.call)
    detail = phrases.brief(", ".join(_details(event)))
    return phrases.moment(event.time), call, event.kind, event.name, event.line, detail


def _details(event: HistoryEvent) -> Iterator[str]:
    if arguments := event.arguments:
        yield from map(phrases.value, arguments[0])
        yield from (f"{name}={phrases.value(value)}" for name, value in arguments[1].items())
    if event.failure:
        yield str(event.failure)
    elif event.packed_value is not None:
        yield phrases.value(event.value)
    if event.detail:
        yield event.detail
