"""`workers`: list an engine's workers, or drain some."""

from __future__ import annotations

import time

import click

from durable_actors.cli.parsing.options import engine_command
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.output import Output, say
from durable_actors.model.info import WorkerInfo

_INTERVAL = 0.1
_HEADER = ("ID", "STATE", "BUILD", "KEY", "TASKS", "QUEUES", "ACTIVITIES")


@engine_command()
@click.option("--drain", metavar="ID", help="Have this worker finish its tasks and leave.")
@click.option("--drain-build", metavar="LABEL", help="The same for every worker of this build.")
@click.option("--wait", is_flag=True, help="Return only once the drained workers have left.")
def workers(
    output: Output, place: Place, drain: str | None, drain_build: str | None, wait: bool
) -> None:
    """List the workers of a running engine, or drain some."""
    is_draining = drain is not None or drain_build is not None
    if drain is not None and drain_build is not None:
        raise click.UsageError("give --drain or --drain-build, not both")
    if wait and not is_draining:
        raise click.UsageError("--wait goes with --drain or --drain-build")
    with place.client() as client:
        found = client.drain(drain, build=drain_build) if is_draining else client.workers()
        if not output.as_json and not output.table(_HEADER, map(_row, found)):
            say("No workers.")
        output.flush()
        if wait:
            ids = {worker.id for worker in found}
            while any(worker.id in ids for worker in client.workers()):
                time.sleep(_INTERVAL)
            say("They have left.")
    if output.as_json:
        output.document(found)


def _row(worker: WorkerInfo) -> tuple[str, ...]:
    return (
        worker.id,
        f"{worker.state} (embedded)" if worker.embedded else worker.state,
        worker.build or "-",
        worker.key or "-",
        f"{worker.tasks:,}",
        "all" if worker.queues is None else ", ".join(worker.queues),
        ", ".join(worker.activities),
    )
