"""Shell completion. The script that `completion` prints calls us back with a variable set."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Iterable
from itertools import islice

import click
from click.shell_completion import CompletionItem, get_completion_class, shell_complete

from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import DurableError
from durable_actors.workflow.actors.classes import Actor

_PROGRAM, _VARIABLE = "durable-actors", "_DURABLE_ACTORS_COMPLETE"
_CANDIDATES = 500


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.option("--json", is_flag=True, expose_value=False, help="Print one JSON document.")
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands in a shell.

    For bash, put this in ~/.bashrc: eval "$(durable-actors completion bash)"
    """
    kind = get_completion_class(shell)
    assert kind is not None
    script = kind(context.find_root().command, {}, _PROGRAM, _VARIABLE).source()
    if context.obj.as_json:
        context.obj.document({"shell": shell, "script": script})
    else:
        context.obj.lines(script)


def answer(commands: click.Command) -> int | None:
    """If a shell is asking, answer it and return the exit code."""
    if instruction := os.environ.get(_VARIABLE):
        return shell_complete(commands, {}, _PROGRAM, _VARIABLE, instruction)
    return None


def files(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="file")]


def folders(context: click.Context, parameter: click.Parameter, typed: str) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]


def ids(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    """The newest."""
    return _stored(context, typed, lambda reader: (info.id for info in reader.instances()))


def classes(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    return _stored(context, typed, lambda reader: reader.status().actors)


def actor_ids(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    name = context.params.get("name") or ""
    return _stored(context, typed, lambda reader: (info.id for info in reader.actors(name, typed)))


def tables(context: click.Context, parameter: click.Parameter, typed: str) -> list[str]:
    name, actor_id = (context.params.get(each) or "" for each in ("name", "actor_id"))
    return _stored(
        context, typed, lambda reader: reader.actor(Actor.named(name).at(actor_id)).info().rows
    )


def _stored(
    context: click.Context, typed: str, find: Callable[[Reader], Iterable[str]]
) -> list[str]:
    """From the store alone: a key press must not wait for a network, or run the user's code."""
    if context.params.get("address"):
        return []
    try:
        with Reader(context.params.get("store") or "state") as reader:
            found = list(islice(find(reader), _CANDIDATES))
    except (DurableError, OSError):
        return []
    # Bash puts a completion on the line unquoted, where an id could be a command.
    return [each for each in found if each.startswith(typed) and shlex.quote(each) == each]
