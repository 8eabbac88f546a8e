"""`pause`, `resume`, `retry` and `redrive`: getting an instance to wait, or to go on."""

from __future__ import annotations

import click

from durable_actors.cli.lookup import find, info_after
from durable_actors.cli.parsing.options import engine_command, id_argument, optional_id_argument
from durable_actors.cli.place import Place
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output
from durable_actors.cli.rendering.progress import working
from durable_actors.hosts.offline import Offline
from durable_actors.model.errors import Blocked, InstanceClosed
from durable_actors.model.info import Status


@engine_command()
@id_argument
def pause(output: Output, place: Place, instance_id: str) -> None:
    """Hold an instance. What comes for it is kept."""
    with place.writer() as source:
        find(source, instance_id).pause()
    announce(output, source, f"Paused {instance_id!r}.", id=instance_id)


@engine_command()
@id_argument
def resume(output: Output, place: Place, instance_id: str) -> None:
    """End a pause, or try a blocked instance again."""
    output.subject = {"id": instance_id}
    with place.writer() as source:
        handle = find(source, instance_id)
        status = handle.info().status
        if not status.is_open:
            hint = _redrive_hint(place, instance_id, status)
            raise InstanceClosed(f"instance {instance_id!r} is {status}, so it cannot resume{hint}")
        if status is Status.RUNNING:
            news = f"Instance {instance_id!r} is neither paused nor blocked."
            return output.report(news, deferred=False)
        handle.resume()
        info = None if isinstance(source, Offline) else info_after(handle.info)
        if info is not None and info.status is Status.BLOCKED:
            raise Blocked(f"instance {instance_id!r} is still blocked: {info.reason}")
    announce(output, source, f"Resumed {instance_id!r}.")


@engine_command()
@optional_id_argument
@click.option("--all", "is_all", is_flag=True, help="Every instance, as when an uplink is back.")
def retry(output: Output, place: Place, instance_id: str | None, is_all: bool) -> None:
    """Make waiting retries happen now."""
    if is_all == (instance_id is not None):
        raise click.UsageError("give either an ID or --all")
    hint = ""
    with place.writer() as source:
        if instance_id is None:
            with working("Retrying"):
                count = source.retry_now()
        else:
            handle = find(source, instance_id)
            count, output.subject = handle.retry_now(), {"id": instance_id}
            hint = _redrive_hint(place, instance_id, handle.info().status)
    if count:
        announce(output, source, f"Retries brought forward: {count:,}.", count=count)
    else:
        output.report(f"No retry is waiting{hint or '.'}", count=0, deferred=False)


@engine_command()
@id_argument
def redrive(output: Output, place: Place, instance_id: str) -> None:
    """Run a failed instance again from its failed call."""
    with place.writer() as source:
        find(source, instance_id).redrive()
    announce(output, source, f"Redrove {instance_id!r}.", id=instance_id)


def _redrive_hint(place: Place, instance_id: str, status: Status) -> str:
    command = place.command("redrive", instance_id)
    return f"; to run it on from its failure: {command}" if status is Status.FAILED else ""
