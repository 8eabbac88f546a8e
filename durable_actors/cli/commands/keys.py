"""`key`: who may reach an engine over TCP. A running engine notices changes by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import click

from durable_actors.cli.exits import suggestion
from durable_actors.cli.parsing.groups import Suggesting
from durable_actors.cli.parsing.options import store_command
from durable_actors.cli.place import existing_store
from durable_actors.cli.rendering.output import Output, say
from durable_actors.hosts.roles import ROLES, Grants
from durable_actors.model.errors import NotFound, Refused
from durable_actors.store.folder import KEYRING
from durable_broker import BrokerError, Keyring
from durable_broker.keys import Holder


@contextlib.contextmanager
def _keyring(store: str) -> Iterator[Keyring]:
    try:
        yield Keyring(existing_store(store) / KEYRING)
    except BrokerError as error:
        raise Refused(str(error)) from None


@store_command()
@click.argument("name")
@click.option("--role", type=click.Choice(ROLES, case_sensitive=False), required=True)
@click.option(
    "--workflow",
    "workflows",
    metavar="NAME",
    multiple=True,
    help="A workflow that a caller may start. Repeat it for more.",
)
@click.option(
    "--actor",
    "actors",
    metavar="CLASS",
    multiple=True,
    help="A class whose actors a caller may ask and tell. Repeat it for more.",
)
@click.option("--out", metavar="FILE", required=True, help="The key file to write. It must be new.")
def add(
    output: Output,
    store: str,
    name: str,
    role: str,
    workflows: tuple[str, ...],
    actors: tuple[str, ...],
    out: str,
) -> None:
    """Let a new key in, and write the file that its holder needs."""
    scope = Grants(workflows, actors).scope()
    if role == "caller" and not scope:
        raise click.UsageError(
            "a caller needs a --workflow for each workflow that it may start, "
            "or an --actor for each class that it may use"
        )
    if role != "caller" and scope:
        option = "--workflow" if workflows else "--actor"
        raise click.UsageError(f"{option} limits only a key with --role caller")
    for each in (each for each in (*workflows, *actors) if "," in each):
        raise click.UsageError(f"{each!r} looks like a list; repeat the option for each name")
    with _keyring(store) as keyring:
        keyring.add(name, role, out, scope)
    say(f"Wrote the {role} key {name!r} to {out}. Keep it secret, and give it as --key-file.")
    if output.as_json:
        output.document({"name": name, "role": role, "file": out})


def _document(holder: Holder) -> dict[str, object]:
    limits = Grants.of(holder.scope)._asdict() if holder.scope else {}
    return {"name": holder.name, "role": holder.role, "public": holder.public, **limits}


@store_command("list")
def list_keys(output: Output, store: str) -> None:
    """List the keys that are let in."""
    with _keyring(store) as keyring:
        holders = sorted(keyring.holders().values())
    rows = [(*holder[:3], *map(", ".join, Grants.of(holder.scope))) for holder in holders]
    if output.as_json:
        output.document([_document(holder) for holder in holders])
    elif not output.table(("NAME", "ROLE", "PUBLIC KEY", "WORKFLOWS", "ACTORS"), rows):
        say("No keys.")


@store_command()
@click.argument("name")
def revoke(output: Output, store: str, name: str) -> None:
    """Shut a key out, and cut its connections."""
    with _keyring(store) as keyring:
        names = [holder.name for holder in keyring.holders().values()]
        if name.lower() not in map(str.lower, names):
            raise NotFound(f"there is no key {name!r}{suggestion(name, names)}")
        keyring.revoke(name)
    say(f"Revoked the key {name!r}.")
    if output.as_json:
        output.document({"name": name, "revoked": True})


@click.group(cls=Suggesting, commands=[add, list_keys, revoke], no_args_is_help=False)
def key() -> None:
    """Add, list and revoke the keys for TCP."""
