"""`worker`: run activities for an engine, in this process or in several."""

from __future__ import annotations

import contextlib

import click

from durable_actors.cli import children, interrupts
from durable_actors.cli.app import App
from durable_actors.cli.exits import Interrupted
from durable_actors.cli.options import engine_command, grace_option
from durable_actors.cli.output import Output, say, show_logs
from durable_actors.cli.place import Place
from durable_actors.cli.supervisor import Supervisor
from durable_actors.model.settings import Settings
from durable_actors.worker.remote import Worker, WorkerSettings


@engine_command()
@click.argument("app_name", metavar="APP")
@click.option("--queue", "queues", multiple=True, metavar="Q", help="Only this queue. May repeat.")
@click.option(
    "--threads",
    type=click.IntRange(1),
    default=Settings.threads,
    show_default=True,
    metavar="N",
    help="Threads for activities, in each process.",
)
@click.option(
    "--processes", type=click.IntRange(1, 1024), metavar="N", help="Keep N worker processes alive."
)
@click.option("--build", metavar="LABEL", help="A label by which these workers can be drained.")
@grace_option
@click.option(children.OPTION, "supervised", type=(int, int), hidden=True)
def worker(
    output: Output,
    place: Place,
    app_name: str,
    queues: tuple[str, ...],
    threads: int,
    processes: int | None,
    build: str | None,
    grace: float,
    supervised: tuple[int, int] | None,
) -> None:
    """Run activities for an engine, which may start later.

    APP is a module name or a .py file. Ctrl-C or SIGTERM stops it.
    """
    settings = WorkerSettings(queues=queues or None, threads=threads, build=build)
    if supervised is not None:
        with children.supervised(*supervised):
            _work(place, app_name, settings, grace, is_alone=False)
        return
    output.reserve_stdout()
    with contextlib.suppress(Interrupted):
        say(f"Working for the engine at {place}, and waiting for it whenever it is not there.")
        if processes is None:
            _work(place, app_name, settings, grace, is_alone=True)
        else:
            Supervisor(processes, grace).run()
    say("Stopped.")
    if output.as_json:
        output.document({"stopped": True})


def _work(
    place: Place, app_name: str, settings: WorkerSettings, grace: float, is_alone: bool
) -> None:
    app = App.load(app_name)
    show_logs()
    settings["key_file"] = place.key_file
    running = Worker(place.target, app.code, **settings)
    try:
        interrupts.wait_for(running.run)
    except Interrupted:
        if is_alone:
            say(interrupts.STOPPING)
    finally:
        running.close(grace)
