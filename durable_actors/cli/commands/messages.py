"""`send`, `query` and `update`: talking to an instance."""

from __future__ import annotations

import uuid

import click

from durable_actors.cli.exits import StillOpen
from durable_actors.cli.lookup import find, info_after
from durable_actors.cli.parsing.arguments import TakesArguments, json_value
from durable_actors.cli.parsing.options import engine_command, id_argument, timeout_option
from durable_actors.cli.place import Place
from durable_actors.cli.rendering import advice
from durable_actors.cli.rendering.changes import announce
from durable_actors.cli.rendering.output import Output, say

_arguments = click.argument("words", metavar="[JSON]...", nargs=-1)


@engine_command(cls=TakesArguments)
@id_argument
@click.argument("signal")
@click.argument("word", metavar="[JSON]", default="null")
@click.option("--key", metavar="KEY", help="A signal with a key that was used before is ignored.")
def send(
    output: Output, place: Place, instance_id: str, signal: str, word: str, key: str | None
) -> None:
    """Send a signal to an instance."""
    value = json_value(word)
    with place.writer() as source:
        handle = find(source, instance_id)
        before = handle.info()
        handle.send(signal, value, key)
        after = info_after(handle.info)
    announce(output, source, f"Sent {signal!r} to {instance_id!r}.", id=instance_id, signal=signal)
    if after is None:
        return
    if after.set_aside_signals.get(signal, 0) > before.set_aside_signals.get(signal, 0):
        show = place.command("show", instance_id)
        say(f"Its value does not fit, so it was set aside. For the reason: {show}")
    elif signal in after.unread_signals and (meant := advice.near_miss(signal, before)):
        say(f"Nothing has read it; did you mean {meant!r}, which the instance waits for?")


@engine_command(cls=TakesArguments)
@id_argument
@click.argument("name")
@_arguments
def query(
    output: Output, place: Place, instance_id: str, name: str, words: tuple[str, ...]
) -> None:
    """Ask an instance something, without changing it."""
    values = [json_value(word) for word in words]
    output.subject = {"id": instance_id, "query": name}
    with place.client() as client:
        output.result(find(client, instance_id).query(name, *values))


@engine_command(cls=TakesArguments)
@id_argument
@click.argument("name")
@_arguments
@click.option("--key", metavar="KEY", help="A key that was used before gives the same answer.")
@timeout_option
def update(
    output: Output,
    place: Place,
    instance_id: str,
    name: str,
    words: tuple[str, ...],
    key: str | None,
    timeout: float | None,
) -> None:
    """Run an instance's update handler, and print its answer."""
    values = [json_value(word) for word in words]
    if key is None and timeout is not None:
        key = uuid.uuid4().hex  # or there would be no way to learn how it ended
    output.subject = {"id": instance_id, "update": name, "key": key}
    with place.client() as client:
        try:
            answer = find(client, instance_id).update(name, *values, key=key, timeout=timeout)
        except TimeoutError:
            raise StillOpen(
                f"update {name!r} has no answer yet; to wait again, repeat it with --key {key}"
            ) from None
    output.result(answer)
