"""Shell completion. The script that `completion` prints calls us back with a variable set."""

from __future__ import annotations

import os
import shlex
from itertools import islice

import click
from click.shell_completion import CompletionItem, get_completion_class, shell_complete

from durable_actors.hosts.reader import Reader
from durable_actors.model.errors import DurableError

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
    """The newest ids, from the store alone: a key press must not wait for a network."""
    if context.params.get("address"):
        return []
    try:
        with Reader(context.params.get("store") or "state") as reader:
            recent = [info.id for info in islice(reader.instances(), _CANDIDATES)]
    except (DurableError, OSError):
        return []
    # Bash puts a completion on the line unquoted, where an id could be a command.
    return [each for each in recent if each.startswith(typed) and shlex.quote(each) == each]
