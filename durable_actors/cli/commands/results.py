"""`result` and `stream`: what an instance gives back."""

from __future__ import annotations

import contextlib

import click

from durable_actors.cli.exits import StillOpen
from durable_actors.cli.lookup import find
from durable_actors.cli.parsing.options import engine_command, id_argument, timeout_option
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.output import Output, say
from durable_actors.cli.rendering.progress import Progress
from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import Blocked, DurableError, Unreachable
from durable_actors.model.info import Status


@engine_command()
@id_argument
@timeout_option
def result(output: Output, place: Place, instance_id: str, timeout: float | None) -> None:
    """Wait for an instance to end, and print its result."""
    with place.reader() as source:
        handle = find(source, instance_id)
        info = handle.info()
        output.subject = {"id": info.id, "workflow": info.workflow, "status": info.status}
        if isinstance(source, Reader) and info.status in (Status.RUNNING, Status.PAUSED):
            serve = place.command("serve", "APP")
            raise StillOpen(f"instance {info.id!r} is still open, and needs an engine: {serve}")
        if isinstance(source, Reader) and info.status is Status.BLOCKED:
            raise Blocked(f"instance {info.id!r} is blocked: {info.reason}")
        try:
            value = Progress().result(handle, timeout)
        except Unreachable:
            raise
        except DurableError:
            with contextlib.suppress(DurableError):
                output.subject["status"] = handle.info().status
            raise
    if output.as_json:
        output.document(output.subject | {"status": Status.COMPLETED, "result": value})
    else:
        output.value(value)


@engine_command()
@id_argument
@click.argument("name")
@click.option("--start", type=click.IntRange(0), default=0, metavar="N", help="Skip N values.")
def stream(output: Output, place: Place, instance_id: str, name: str, start: int) -> None:
    """Print what an instance publishes, until it ends."""
    with place.reader() as source:
        handle = find(source, instance_id)
        output.stream(handle.stream(name, start))
        if isinstance(source, Reader) and handle.info().status.is_open:
            say("That is all so far: the instance is open, and no engine is running.")
