"""`start`: begin an instance, and leave it to the engine."""

from __future__ import annotations

from typing import Any, get_args

import click

from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.arguments import TakesArguments, call_of
from durable_actors.cli.parsing.conversion import convert
from durable_actors.cli.parsing.filters import pairs
from durable_actors.cli.parsing.options import DURATION, app_argument, engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output
from durable_actors.client.instances import Instances
from durable_actors.model.errors import NotFound
from durable_actors.model.info import Info
from durable_actors.model.requests import IfExists


@engine_command(cls=TakesArguments)
@app_argument
@click.argument("workflow")
@click.argument("words", metavar="[ARG]...", nargs=-1)
@click.option("--id", "instance_id", metavar="ID", help="Makes the command safe to repeat.")
@click.option("--delay", type=DURATION, help="Begin this much later: 90s, 2h.")
@click.option("--tag", metavar="NAME=VALUE", multiple=True, callback=pairs, help="To find it by.")
@click.option("--memo", metavar="NAME=VALUE", multiple=True, callback=pairs, help="To show on it.")
@click.option(
    "--if-exists",
    type=click.Choice(get_args(IfExists), case_sensitive=False),
    default="same",
    show_default=True,
    help="What to do if the id is taken.",
)
def start(
    output: Output,
    place: Place,
    app_name: str,
    workflow: str,
    words: tuple[str, ...],
    instance_id: str | None,
    delay: float | None,
    tag: dict[str, str],
    memo: dict[str, str],
    if_exists: IfExists,
) -> None:
    """Start a workflow, and print its id without waiting.

    APP and each ARG are as for `run`.
    """
    output.reserve_stdout()
    app = App.load(app_name)
    call = call_of(app.workflow(workflow), words)
    notes = {name: convert(text, Any) for name, text in memo.items()}
    with place.writer(app.code, app.settings) as source:
        earlier = _existing(source, instance_id)
        handle = source.start(call, instance_id, if_exists, delay, tag, notes)
    output.subject = {"id": handle.id, "workflow": workflow}
    if earlier is None or (if_exists == "replace" and not earlier.status.is_open):
        announce(output, source, f"Started {handle.id!r}.", started=True)
    else:
        news = f"Instance {handle.id!r} exists already ({earlier.status}), and is left as it is."
        output.report(news, workflow=earlier.workflow, started=False, deferred=False)
    if not output.as_json:
        output.line(handle.id)


def _existing(source: Instances, instance_id: str | None) -> Info | None:
    try:
        return None if instance_id is None else source.get(instance_id).info()
    except NotFound:
        return None
