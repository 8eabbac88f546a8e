"""`serve`: run an engine until it is told to stop."""

from __future__ import annotations

import contextlib
import time

import click

from durable_actors.cli import interrupts
from durable_actors.cli.app import App
from durable_actors.cli.exits import Interrupted
from durable_actors.cli.options import grace_option, store_command
from durable_actors.cli.output import Output, say, show_logs
from durable_actors.cli.place import Place
from durable_actors.engine import Engine
from durable_actors.model.errors import StoreLocked
from durable_actors.model.settings import GivenSettings

_LOCK_INTERVAL = 0.1


@store_command()
@click.argument("app_name", metavar="APP")
@click.option("--listen", metavar="tcp://HOST:PORT", help="Also serve peers that have a key.")
@click.option(
    "--threads",
    type=click.IntRange(0),
    metavar="N",
    help="Threads for activities. 0 leaves all activities to workers.",
)
@click.option("--standby", is_flag=True, help="If the store has an engine, wait and take over.")
@grace_option
def serve(
    output: Output,
    store: str,
    app_name: str,
    listen: str | None,
    threads: int | None,
    standby: bool,
    grace: float,
) -> None:
    """Run an engine for workers and clients.

    APP is a module name or a .py file. Ctrl-C or SIGTERM stops it.
    """
    output.reserve_stdout()
    place = Place(store)
    with contextlib.suppress(Interrupted):
        app = App.load(app_name)
        settings = app.settings.copy()
        if listen is not None:
            settings["listen"] = listen
        if threads is not None:
            settings["threads"] = threads
        show_logs()
        engine = _open(store, app, settings, standby)
        try:
            also = f" and listening on {engine.address}" if engine.address else ""
            say(f"Ready: serving {place}{also}")
            if output.as_json:
                output.document({"store": str(place), "address": engine.address})
                output.flush()
            interrupts.wait_for(engine.run)
        except Interrupted:
            say(interrupts.STOPPING)
        finally:
            engine.close(grace)
    say("Stopped.")
    if output.as_json:
        output.document({"stopped": True})


def _open(store: str, app: App, settings: GivenSettings, standby: bool) -> Engine:
    has_said = False
    while True:
        try:
            return Engine(store, app.code, **settings)
        except StoreLocked as error:
            if not standby:
                raise
            if not has_said:
                say(f"Standing by: {error}")
                has_said = True
        time.sleep(_LOCK_INTERVAL)
