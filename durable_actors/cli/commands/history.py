"""`history`, `runs` and `export`: what an instance has done."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator

import click

from durable_actors.cli.following import follow
from durable_actors.cli.lookup import find
from durable_actors.cli.parsing import completion
from durable_actors.cli.parsing.options import engine_command, id_argument, run_option
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import phrases
from durable_actors.cli.rendering.output import Output
from durable_actors.cli.rendering.progress import working
from durable_actors.model.errors import Refused
from durable_actors.model.info import HistoryEvent, RunInfo

_HEADER = ("TIME", "CALL", "EVENT", "NAME", "LINE", "DETAIL")
#: For rows that are printed before the later ones are known.
_WIDTHS = (23, 4, 18, 16, 16, 0)
#: In place of a value, for the events that have none.
_MEANINGS = {
    "lock_completed": "granted",
    "lock_cancel_requested": "given up",
    "tell_completed": "accepted",
}


@engine_command()
@id_argument
@run_option
@click.option("--follow", "-f", "is_following", is_flag=True, help="Go on until the instance ends.")
def history(
    output: Output, place: Place, instance_id: str, run: int | None, is_following: bool
) -> None:
    """Print an instance's events, oldest first."""
    if is_following:
        with contextlib.closing(follow(place, instance_id, run)) as coming:
            return output.array(coming) if output.as_json else _print_live(output, coming)
    with place.reader() as reader:
        events = find(reader, instance_id).history(run)
        if output.as_json:
            output.document(list(events))
        else:
            output.table(_HEADER, map(_row, events))


@engine_command()
@id_argument
def runs(output: Output, place: Place, instance_id: str) -> None:
    """List an instance's runs whose histories are kept."""
    with place.reader() as reader:
        found = find(reader, instance_id).runs()
    if output.as_json:
        output.document(found)
    else:
        header = ("RUN", "WORKFLOW", "ATTEMPT", "CREATED", "CLOSED", "ENDING")
        output.table(header, map(_run_row, found))


@engine_command()
@id_argument
@run_option
@click.option(
    "--out",
    metavar="FILE",
    shell_complete=completion.files,
    help="A new file, which only you can read. The default is stdout.",
)
def export(
    output: Output, place: Place, instance_id: str, run: int | None, out: str | None
) -> None:
    """Write a run's history and values, for a replay test."""
    with place.reader() as reader, working("Exporting"):
        data = find(reader, instance_id).export(run)
    if out is None:
        return output.document(json.loads(data))
    path = os.path.expanduser(out)
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise Refused(f"{out} exists already; give a new file") from None
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
    except BaseException:
        os.unlink(path)
        raise
    news = f"Wrote {out}. It holds every argument and result, so share it with care."
    output.report(news, id=instance_id, file=out, bytes=len(data))


def _print_live(output: Output, events: Iterator[HistoryEvent]) -> None:
    for index, event in enumerate(events):
        for row in (_row(event),) if index else (_HEADER, _row(event)):
            output.line("  ".join(map(str.ljust, row, _WIDTHS)).rstrip())
        output.flush()


def _run_row(run: RunInfo) -> tuple[str, ...]:
    times = phrases.moment(run.created), phrases.moment(run.closed) if run.closed else "-"
    return str(run.number), run.workflow, str(run.attempt), *times, run.ending or "open"


def _row(event: HistoryEvent) -> tuple[str, ...]:
    call = "" if event.call is None else str(event.call)
    detail = phrases.brief(", ".join(_details(event)))
    return phrases.moment(event.time), call, event.kind, event.name, event.line, detail


def _details(event: HistoryEvent) -> Iterator[str]:
    if arguments := event.arguments:
        yield from phrases.arguments(*arguments)
    if event.failure:
        yield str(event.failure)
    elif event.kind in _MEANINGS:
        yield _MEANINGS[event.kind]
    elif event.packed_value is not None:
        yield phrases.value(event.value)
    if event.detail:
        yield event.detail
