"""`verify`, `backup`, `compact` and `salvage`: looking after a store."""

from __future__ import annotations

import dataclasses

import click

from durable_actors import maintenance
from durable_actors.cli.options import store_command
from durable_actors.cli.output import Output, say
from durable_actors.cli.phrases import counted
from durable_actors.cli.progress import working
from durable_actors.model.errors import StoreDamaged
from durable_actors.store import folder
from durable_actors.store.inspection import ADVICE


def _named(path: str, what: str = "--store") -> str:
    if "://" in path:
        raise click.UsageError(f"{what} takes a folder; run this command on the engine's host")
    if not path.strip():
        raise click.UsageError(f"{what} is empty; give a folder")
    return str(folder.absolute(path))


@store_command()
def verify(output: Output, store: str) -> None:
    """Read the whole store and report damage. An engine may be running."""
    store = _named(store)
    with working("Verifying"):
        problems = maintenance.verify(store)
    output.subject |= {"store": store, "problems": problems}
    if not output.as_json:
        for problem in problems:
            output.line(problem)
        output.flush()
    if problems:
        raise StoreDamaged(f"found {counted(len(problems), 'problem')} in {store}; {ADVICE}")
    say(f"The store at {store} is sound.")
    if output.as_json:
        output.document(output.subject)


@store_command()
@click.argument("destination", metavar="DEST")
def backup(output: Output, store: str, destination: str) -> None:
    """Copy the store to DEST, a new or empty folder. An engine may be running."""
    store, destination = _named(store), _named(destination, "DEST")
    with working("Backing up"):
        maintenance.backup(store, destination)
    say(f"Backed up {store} to {destination}.")
    if output.as_json:
        output.document({"store": store, "destination": destination})


@store_command()
def compact(output: Output, store: str) -> None:
    """Give the store's free space back to the disk. Stop its engine first."""
    store = _named(store)
    with working("Compacting"):
        before, after = maintenance.compact(store)
    say(f"Compacted {store} from {before:,} to {after:,} bytes.")
    if output.as_json:
        output.document({"store": store, "before": before, "after": after})


@store_command()
@click.argument("destination", metavar="DEST")
def salvage(output: Output, store: str, destination: str) -> None:
    """Copy what is sound to a new store at DEST, and list what is not.

    Stop the store's engine first. The old store is left as it is.
    """
    store, destination = _named(store), _named(destination, "DEST")
    with working("Salvaging"):
        report = maintenance.salvage(store, destination)
    if output.as_json:
        output.document({"store": store, "destination": destination} | dataclasses.asdict(report))
    else:
        for problem in report.damage:
            output.line(f"damaged: {problem}")
        for instance_id, reason in report.lost.items():
            output.line(f"lost: {instance_id!r}: {reason}")
        for instance_id in report.paused:
            output.line(f"paused: {instance_id!r}")
        output.flush()
    say(f"Salvaged {counted(report.kept, 'instance')} to {destination}.")
    if report.paused:
        say("Paused instances may have lost their latest steps. Check each, then resume it.")
