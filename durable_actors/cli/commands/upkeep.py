"""`verify`, `backup`, `restore`, `compact` and `salvage`: looking after a store."""

from __future__ import annotations

import dataclasses
import os

import click

from durable_actors import maintenance
from durable_actors.cli.parsing import completion
from durable_actors.cli.parsing.app import App
from durable_actors.cli.parsing.options import store_command
from durable_actors.cli.processes.children import die_with
from durable_actors.cli.rendering.output import Output, say
from durable_actors.cli.rendering.phrases import counted
from durable_actors.cli.rendering.progress import working
from durable_actors.model.errors import StoreDamaged
from durable_actors.model.payloads.codec import Codec
from durable_actors.store import folder
from durable_actors.store.inspection import ADVICE
from durable_actors.store.snapshot import is_process_id_taken

_MOST_FORKS = 8


def _named(path: str, what: str = "--store") -> str:
    if "://" in path:
        raise click.UsageError(f"{what} takes a folder; run this command on the engine's host")
    if not path.strip():
        raise click.UsageError(f"{what} is empty; give a folder")
    return str(folder.absolute(path))


_app_option = click.option(
    "--app",
    "app_name",
    envvar="DURABLE_ACTORS_APP",
    show_envvar=True,
    shell_complete=completion.files,
    metavar="APP",
    help="Use its codec, as blobs that are not in a local folder need.",
)


def _take_a_free_process_id(store: str) -> None:
    """Carry on in a child while an engine in another container has our id, as when both are 1.

    Call it before any thread is started, and so before APP is loaded.
    """
    for _ in range(_MOST_FORKS):
        if not is_process_id_taken(store):
            return
        parent = os.getpid()
        if child := os.fork():
            code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            raise SystemExit(code if code >= 0 else 128 - code)
        die_with(parent)


def _codec(app_name: str | None) -> Codec | None:
    return App.load(app_name).settings.get("codec") if app_name else None


@store_command()
@_app_option
def verify(output: Output, store: str, app_name: str | None) -> None:
    """Read the whole store and its blobs, and report damage. An engine may be running."""
    store = _named(store)
    _take_a_free_process_id(store)
    codec = _codec(app_name)
    with working("Verifying"):
        problems = maintenance.verify(store, codec=codec)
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
@_app_option
def backup(output: Output, store: str, destination: str, app_name: str | None) -> None:
    """Copy the store and its blobs to DEST, a new or empty folder. An engine may be running."""
    store, destination = _named(store), _named(destination, "DEST")
    _take_a_free_process_id(store)
    codec = _codec(app_name)
    with working("Backing up"):
        maintenance.backup(store, destination, codec=codec)
    say(f"Backed up {store} to {destination}.")
    if output.as_json:
        output.document({"store": store, "destination": destination})


@store_command()
@click.argument("source", metavar="BACKUP", shell_complete=completion.folders)
@click.option(
    "--with-keys",
    is_flag=True,
    help="Let in the backup's keys for TCP, even those that have been revoked since.",
)
@_app_option
def restore(output: Output, store: str, source: str, with_keys: bool, app_name: str | None) -> None:
    """Put a copy of BACKUP in the store's place. Stop its engine first.

    The backup is checked first. The old store is kept aside, and its keys for TCP stay in force.
    """
    store, source, codec = _named(store), _named(source, "BACKUP"), _codec(app_name)
    with working("Restoring"):
        report = maintenance.restore(source, store, codec=codec, with_keys=with_keys)
    say(f"Restored {store} from {source}.")
    if report.aside is not None:
        say(f"The old store is at {report.aside}. Delete it once you no longer need it.")
    if report.keys_left_out:
        say(
            f"These keys of the backup are not let in: {', '.join(report.keys_left_out)}. "
            "If none of them has been revoked, restore again with --with-keys."
        )
    if output.as_json:
        output.document({"store": store, "backup": source} | dataclasses.asdict(report))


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
@_app_option
def salvage(output: Output, store: str, destination: str, app_name: str | None) -> None:
    """Copy what is sound to a new store at DEST, and list what is not.

    Stop the store's engine first. The old store is left as it is.
    """
    store, destination, codec = _named(store), _named(destination, "DEST"), _codec(app_name)
    with working("Salvaging"):
        report = maintenance.salvage(store, destination, codec=codec)
    if output.as_json:
        output.document({"store": store, "destination": destination} | dataclasses.asdict(report))
    else:
        for problem in report.damage:
            output.line(f"damaged: {problem}")
        for instance_id, reason in report.lost.items():
            output.line(f"lost: {instance_id!r}: {reason}")
        for name, loss in report.damaged_actors.items():
            output.line(f"actor {name!r}: {loss}")
        for instance_id in report.paused:
            output.line(f"paused: {instance_id!r}")
        output.flush()
    actors = f" and {counted(report.actors, 'actor')}" if report.actors else ""
    say(f"Salvaged {counted(report.kept, 'instance')}{actors} to {destination}.")
    if report.paused:
        say("Paused instances may have lost their latest steps. Check each, then resume it.")
