"""`serve`: run an engine until it is told to stop."""

from __future__ import annotations

import contextlib
import resource
import time
from functools import partial
from typing import cast

import click

from durable_actors.cli.exits import Interrupted
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.cluster import Cluster, cluster_options
from durable_actors.cli.parsing.options import grace_option, queue_option, store_command
from durable_actors.cli.place import Place, once_unlocked
from durable_actors.cli.processes import interrupts, telemetry
from durable_actors.cli.processes.telemetry import Monitor, tell
from durable_actors.cli.rendering.output import Output, show_logs
from durable_actors.hosts.engine import Engine
from durable_actors.model.errors import StoreLocked
from durable_actors.model.settings import EngineSettings
from durable_actors.telemetry.health import Health

_LOCK_INTERVAL = 0.1
_DESCRIPTORS = 65_536


@store_command()
@click.argument("app_name", metavar="APP")
@click.option("--listen", metavar="tcp://HOST:PORT", help="Also serve peers that have a key.")
@click.option(
    "--threads",
    type=click.IntRange(0),
    metavar="N",
    help="Threads for activities. 0 leaves all activities to workers.",
)
@queue_option
@click.option("--standby", is_flag=True, help="If the store has an engine, wait and take over.")
@grace_option
@telemetry.options
@cluster_options
def serve(
    output: Output,
    store: str,
    app_name: str,
    listen: str | None,
    threads: int | None,
    queues: tuple[str, ...],
    standby: bool,
    grace: float,
    http: telemetry.Address | None,
    cluster: Cluster | None,
) -> None:
    """Run an engine for workers and clients.

    APP is a module name or a .py file. Ctrl-C or SIGTERM stops it.
    """
    output.reserve_stdout()
    _raise_descriptor_limit()
    place = cluster or Place(store)
    with contextlib.suppress(Interrupted), Monitor(http) as monitor:
        app = App.load(app_name)
        settings = cast(EngineSettings, app.settings.copy())
        if listen is not None:
            settings["listen"] = listen
        if threads is not None:
            settings["threads"] = threads
        if queues:
            settings["queues"] = queues
        given = settings.get("interceptors", ())
        settings["interceptors"], metrics = telemetry.measured(given, http is not None)
        show_logs()
        engine = (
            cluster.open(app.code, **settings)
            if cluster
            else _open(store, app, settings, standby, monitor)
        )
        try:
            serving, address = f"Serving {place}", None
            if metrics is not None:
                monitor.metrics = metrics.text
            if isinstance(engine, Engine):
                address = engine.address
                if metrics is not None:
                    metrics.watch(engine)
                monitor.ready(telemetry.engine_health(engine, serving), serving)
            else:
                monitor.ready(partial(Health, True, True, serving), serving)
            also = f" and listening on {address}" if address else ""
            tell(f"Ready: serving {place}{also}")
            if output.as_json:
                http_at = {"http": monitor.url} if monitor.url else {}
                where = {"temporal": cluster.target} if cluster else {"store": str(place)}
                output.document({**where, "address": address, **http_at})
                output.flush()
            interrupts.wait_for(engine.run)
        except Interrupted:
            monitor.stopping()
            tell(interrupts.STOPPING)
        finally:
            engine.close(grace)
    tell("Stopped.")
    if output.as_json:
        output.document({"stopped": True})


def _raise_descriptor_limit() -> None:
    """Each peer takes a descriptor, and the usual soft limit is only 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _DESCRIPTORS)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # the system may have a lower ceiling
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _open(
    store: str, app: App, settings: EngineSettings, standby: bool, monitor: Monitor
) -> Engine:
    attempt = partial(Engine, store, app.code, **settings)
    if not standby:
        return once_unlocked(attempt)
    has_said = False
    while True:
        try:
            return attempt()
        except StoreLocked as error:
            if not has_said:
                waiting = Health(True, False, f"Standing by: {error}")
                # It may wait for months, which systemd would take for a start that has failed.
                monitor.ready(partial(Health, *waiting), waiting.detail)
                tell(waiting.detail)
                has_said = True
        time.sleep(_LOCK_INTERVAL)
