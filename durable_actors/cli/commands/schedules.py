"""`schedule`: workflows that start by the wall clock."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from datetime import datetime
from typing import get_args

import click

from durable_actors.cli.exits import suggestion
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.arguments import TakesArguments, call_of
from durable_actors.cli.parsing.groups import Suggesting
from durable_actors.cli.parsing.options import DURATION, MOMENT, app_argument, engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import documents, phrases
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output, say
from durable_actors.client.instances import Instances
from durable_actors.model.errors import NotFound
from durable_actors.model.info import CatchUpPolicy, Overlap, ScheduleInfo

_OVERLAPS = click.Choice(get_args(Overlap), case_sensitive=False)
_id = click.argument("schedule_id", metavar="ID")
_overlap = click.option("--overlap", type=_OVERLAPS, help="In place of the schedule's own rule.")


@engine_command(cls=TakesArguments)
@_id
@app_argument
@click.argument("workflow")
@click.argument("words", metavar="[ARG]...", nargs=-1)
@click.option("--cron", metavar="EXPRESSION", help="Such as '30 2 * * *'.")
@click.option("--every", type=DURATION, help="Such as 15m or day, from now on.")
@click.option("--tz", default="UTC", show_default=True, metavar="ZONE", help="For --cron.")
@click.option(
    "--overlap", type=_OVERLAPS, default="skip", show_default=True, help="If the last is open."
)
@click.option(
    "--catch-up",
    type=click.Choice(get_args(CatchUpPolicy), case_sensitive=False),
    default="latest",
    show_default=True,
    help="Which missed times fire.",
)
@click.option("--replace", is_flag=True, help="Replace a different schedule that has this id.")
def create(
    output: Output,
    place: Place,
    schedule_id: str,
    app_name: str,
    workflow: str,
    words: tuple[str, ...],
    cron: str | None,
    every: float | None,
    tz: str,
    overlap: Overlap,
    catch_up: CatchUpPolicy,
    replace: bool,
) -> None:
    """Create a schedule. APP and each ARG are as for `run`."""
    if (cron is None) == (every is None):
        raise click.UsageError("give either --cron or --every")
    output.reserve_stdout()
    app = App.load(app_name)
    call = call_of(app.workflow(workflow), words)
    with place.writer(app.code, app.settings) as source:
        source.schedules.create(
            schedule_id,
            call,
            cron=cron,
            every=every,
            tz=tz,
            overlap=overlap,
            catch_up=catch_up,
            replace=replace,
        )
        due = next((each.next for each in source.schedules.list() if each.id == schedule_id), None)
    when = f" It is next due at {phrases.relative(due)}." if due else ""
    announce(output, source, f"Schedule {schedule_id!r} is set.{when}", id=schedule_id, next=due)


@engine_command("list")
def list_schedules(output: Output, place: Place) -> None:
    """List the schedules."""
    with place.reader() as reader:
        found = reader.schedules.list()
    if output.as_json:
        output.document(found)
    elif not output.table(("ID", "WORKFLOW", "WHEN", "NEXT", "OPEN", "QUEUED"), map(_row, found)):
        say("No schedules.")


@engine_command()
@_id
def pause(output: Output, place: Place, schedule_id: str) -> None:
    """Stop a schedule from firing."""
    with place.writer() as source, _suggesting(source, schedule_id):
        source.schedules.pause(schedule_id)
    announce(output, source, f"Paused the schedule {schedule_id!r}.", id=schedule_id)


@engine_command()
@_id
def resume(output: Output, place: Place, schedule_id: str) -> None:
    """Let it fire again. What it missed is not caught up."""
    with place.writer() as source, _suggesting(source, schedule_id):
        source.schedules.resume(schedule_id)
    announce(output, source, f"Resumed the schedule {schedule_id!r}.", id=schedule_id)


@engine_command()
@_id
@_overlap
def trigger(output: Output, place: Place, schedule_id: str, overlap: Overlap | None) -> None:
    """Fire a schedule now, even if it is paused."""
    with place.client() as client, _suggesting(client, schedule_id):
        firing = client.schedules.trigger(schedule_id, overlap)
    news = {
        "started": f"Started {firing.instance_id!r}.",
        "queued": "Queued behind an instance that is still open.",
        "skipped": "Skipped, since an instance is still open; --overlap allow starts one anyway.",
    }[firing.outcome]
    output.report(news, id=schedule_id, **documents.fields(firing))


@engine_command()
@_id
@click.option("--since", type=MOMENT, required=True, help="The first time: 3d, 2030-01-31.")
@click.option("--until", type=MOMENT, default="now", show_default=True, help="Up to this time.")
@_overlap
def backfill(
    output: Output,
    place: Place,
    schedule_id: str,
    since: datetime,
    until: datetime,
    overlap: Overlap | None,
) -> None:
    """Fire the past times that have no instance."""
    with place.client() as client, _suggesting(client, schedule_id):
        count = client.schedules.backfill(schedule_id, since, until, overlap)
    output.report(f"Fired {phrases.counted(count, 'time')}.", id=schedule_id, count=count)


@engine_command()
@_id
def delete(output: Output, place: Place, schedule_id: str) -> None:
    """Delete a schedule. Its instances stay."""
    with place.writer() as source, _suggesting(source, schedule_id):
        source.schedules.delete(schedule_id)
    announce(output, source, f"Deleted the schedule {schedule_id!r}.", id=schedule_id)


@contextlib.contextmanager
def _suggesting(source: Instances, schedule_id: str) -> Iterator[None]:
    try:
        yield
    except NotFound as error:
        known = [each.id for each in source.schedules.list()]
        if schedule_id in known:
            raise
        hint = suggestion(schedule_id, known) or "; `durable-actors schedule list` shows the ids"
        raise NotFound(f"{error}{hint}") from None


def _row(info: ScheduleInfo) -> tuple[str, ...]:
    when = f"{info.cron} {info.tz}" if info.every is None else f"every {phrases.span(info.every)}"
    due = "paused" if info.paused else phrases.relative(info.next) if info.next else "never"
    return info.id, info.workflow, when, due, f"{info.running:,}", f"{info.queued:,}"


@click.group(
    cls=Suggesting,
    commands=[create, list_schedules, pause, resume, trigger, backfill, delete],
    no_args_is_help=False,
)
def schedule() -> None:
    """Start workflows by the clock."""
