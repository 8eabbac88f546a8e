"""`worker`: run activities for an engine, in this process or in several."""

from __future__ import annotations

import contextlib
from functools import partial
from typing import TYPE_CHECKING

import click

from durable_actors.cli.exits import Interrupted
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.cluster import Cluster, cluster_options
from durable_actors.cli.parsing.options import engine_command, grace_option, queue_option
from durable_actors.cli.place import Place
from durable_actors.cli.processes import children, interrupts, telemetry
from durable_actors.cli.processes.supervisor import Supervisor
from durable_actors.cli.processes.telemetry import Monitor, tell
from durable_actors.cli.rendering.output import Output, show_logs
from durable_actors.model.settings import Settings
from durable_actors.telemetry.health import Health
from durable_actors.worker.remote import Worker, WorkerSettings

if TYPE_CHECKING:
    from durable_actors.temporal import TemporalEngine


@engine_command()
@click.argument("app_name", metavar="APP")
@queue_option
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
@telemetry.options
@cluster_options
@click.option(children.OPTION, "supervised", type=(int, int, int), hidden=True)
def worker(
    output: Output,
    place: Place,
    app_name: str,
    queues: tuple[str, ...],
    threads: int,
    processes: int | None,
    build: str | None,
    grace: float,
    http: telemetry.Address | None,
    supervised: tuple[int, int, int] | None,
    cluster: Cluster | None,
) -> None:
    """Run activities for an engine, which may start later.

    APP is a module name or a .py file. Ctrl-C or SIGTERM stops it.
    """
    settings = WorkerSettings(queues=queues or None, threads=threads, build=build)
    work = partial(_work, cluster or place, app_name, settings, grace, http is not None)
    if supervised is not None:
        monitor = Monitor(None)
        with children.supervised(*supervised, monitor):
            work(monitor, is_alone=False)
        return
    output.reserve_stdout()
    with contextlib.suppress(Interrupted), Monitor(http) as monitor:
        if cluster is None:
            tell(f"Working for the engine at {place}, and waiting for it whenever it is not there.")
        else:
            tell(f"Working for {cluster}.")
        if processes is None:
            work(monitor, is_alone=True)
        else:
            Supervisor(processes, grace, monitor).run()
    tell("Stopped.")
    if output.as_json:
        output.document({"stopped": True})


def _work(
    place: Place | Cluster,
    app_name: str,
    settings: WorkerSettings,
    grace: float,
    is_measured: bool,
    monitor: Monitor,
    is_alone: bool,
) -> None:
    app = App.load(app_name)
    show_logs()
    settings["codec"] = app.settings.get("codec")
    given = app.settings.get("interceptors", ())
    settings["interceptors"], metrics = telemetry.measured(given, is_measured)
    if metrics is not None:
        monitor.metrics = metrics.text
    running: Worker | TemporalEngine
    if isinstance(place, Cluster):
        wanted = {name: value for name, value in settings.items() if value is not None}
        running = place.open(app.code, run_workflows=False, **wanted)
    else:
        settings["key_file"] = place.key_file
        running = Worker(place.target, app.code, **settings)
    try:
        monitor.ready(partial(_health, running), _health(running).detail)
        interrupts.wait_for(running.run)
    except Interrupted:
        monitor.stopping()
        if is_alone:
            tell(interrupts.STOPPING)
    finally:
        running.close(grace)


def _health(running: Worker | TemporalEngine) -> Health:
    if not isinstance(running, Worker):
        return Health(True, True, "Working")
    status = running.status()
    if not status.alive:
        return Health(False, False, status.error or "Stopped")
    waiting = "Draining" if status.draining else "Waiting for the engine"
    return Health(True, status.ready, "Working" if status.ready else waiting)
